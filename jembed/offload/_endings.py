"""Closes the tables that a program leaves open, so that their rows are kept as a file's are."""

import atexit
import contextlib
import itertools
import os
import sys
import weakref
from typing import Any, NamedTuple, Protocol

from jembed.offload._store import NOTHING_LOST, StoreError


class Closable(Protocol):
    label: str

    @property
    def needs_flush(self) -> bool: ...

    @property
    def num_parts(self) -> int: ...

    def close(self, flush: bool = True) -> None: ...


class _Entry(NamedTuple):
    table: "weakref.ref[Any]"
    process: int
    parts: tuple[Any, ...]
    """What a flush needs of the C++ objects. The collector would free them before `__del__`."""


_numbers = itertools.count()
_open: dict[int, _Entry] = {}
_dropped: dict[int, Closable] = {}
"""Tables with changes, which the program let go of without closing them."""


def note_opened(table: Closable, *parts: Any) -> int:
    _open[number := next(_numbers)] = _Entry(weakref.ref(table), os.getpid(), parts)
    return number


def note_closed(number: int) -> None:
    _open.pop(number, None)
    _dropped.pop(number, None)


def note_dropped(number: int, table: Closable) -> None:
    """The collector may run on any thread and within a trace, so the flush has to wait."""
    if number in _open and _open[number].process == os.getpid() and table.needs_flush:
        _dropped[number] = table
    else:
        note_closed(number)


def open_tables() -> list[Any]:
    """In the order in which they were opened, which is the same in all the processes of a job."""
    own = [(n, entry) for n, entry in list(_open.items()) if entry.process == os.getpid()]
    return [table for n, entry in own if (table := _dropped.get(n) or entry.table()) is not None]


def close_dropped() -> None:
    """Comes before a store is opened, which may be one of theirs."""
    for table in open_tables() if _dropped else ():
        # Other processes may not have collected theirs yet. A failure is reported at exit.
        if table in list(_dropped.values()) and table.num_parts == 1:
            with contextlib.suppress(StoreError):
                table.close()


def _has_failed() -> bool:
    """At a prompt, an exception does not end the program."""
    return getattr(sys, "last_value", None) is not None and not hasattr(sys, "ps1")


@atexit.register
def _close_at_exit() -> None:
    errors = []
    for table in open_tables():
        try:
            if table.needs_flush and not _has_failed():
                table.close()
        except Exception as error:
            cause = str(error).partition(NOTHING_LOST)[0]
            errors.append(f"{table.label} has lost its changes since its last flush: {cause}")
        with contextlib.suppress(StoreError):
            table.close(flush=False)
    if errors:
        raise StoreError("\n".join(errors))
