"""Closes the tables that a program leaves open, so that their rows are kept as a file's are.

Only a table with a path or a url is known here, and the first one registers the handler at exit.
"""

import atexit
import contextlib
import functools
import os
import sys
import weakref
from typing import Any

from jembed.offload.stores._base import NOTHING_LOST, StoreError

_open: list["Registration"] = []


class Registration:
    def __init__(self, table: Any, *parts: Any) -> None:
        """The `parts` own C++ objects, which the collector would free before the table's flush."""
        self._table, self._parts, self.process = weakref.ref(table), parts, os.getpid()
        self.dropped: Any = None
        """The table, if it has changes and the program has let go of it without closing it."""
        _close_at_exit()
        _open.append(self)

    @property
    def table(self) -> Any:
        return self.dropped or self._table()

    def end(self) -> None:
        with contextlib.suppress(ValueError):
            _open.remove(self)
        self.dropped, self._parts = None, ()

    def note_dropped(self, table: Any) -> None:
        """The collector may run on any thread and within a trace, so the flush has to wait."""
        if self.process == os.getpid() and table.needs_flush:
            self.dropped = table
        else:
            self.end()


def _own() -> list[Registration]:
    return [each for each in list(_open) if each.process == os.getpid()]


def open_tables() -> list[Any]:
    """In the order in which they were opened, which is the same in all the processes of a job."""
    return [table for each in _own() if (table := each.table) is not None]


def close_dropped() -> None:
    """Comes before a store is opened, which may be one of theirs."""
    for each in _own():
        # Other processes may not have collected theirs yet. A failure is reported at exit.
        if (table := each.dropped) is not None and table.peers.count == 1:
            with contextlib.suppress(StoreError):
                table.close()


@functools.cache
def _close_at_exit() -> None:
    atexit.register(_close_all)


def _close_all() -> None:
    # At a prompt, an exception does not end the program.
    has_failed = getattr(sys, "last_value", None) is not None and not hasattr(sys, "ps1")
    errors = []
    for table in open_tables():
        try:
            if table.needs_flush and not has_failed:
                table.close()
        except Exception as error:
            cause = str(error).partition(NOTHING_LOST)[0]
            errors.append(f"{table.label} has lost its changes since its last flush: {cause}")
        with contextlib.suppress(StoreError):
            table.close(flush=False)
    if errors:
        raise StoreError("\n".join(errors))
