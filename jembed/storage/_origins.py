"""Remembers which save each table of a model is at.

This is kept beside the model. As a variable it would be part of `nnx.state`, and as a static
attribute each delta would cause a compilation. It is noted for a table's arrays, which `nnx.clone`
shares, and for its variable, which `nnx.jit` keeps. Arrays never change, so a note on them is
proof. A variable that has other arrays by now must show by its digest that the rows are the same.
"""

import contextlib
import dataclasses
import functools
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from jax import Array

from jembed._blocks._digests import Digest, digest_of
from jembed._blocks._table_rows import TableRows
from jembed._system._interrupts import uninterrupted
from jembed._tables._readers import guard, without_readers
from jembed.storage._inventory import Inventory
from jembed.storage.checkpoints._manifest import CheckpointError


@dataclasses.dataclass(frozen=True)
class Origin:
    """Where a table's rows came from."""

    saves: frozenset[str] = frozenset()
    """The identities of saves that have these rows."""
    digests: frozenset[Digest] = frozenset()
    """Of the rows, at each precision that they have had."""
    passed: frozenset[str] = frozenset()
    """The identities of the saves that came before."""
    stored: int | None = None
    """`Digest.rows` of the table as it is stored, if that is known."""
    unfinished: str | None = None
    """The save that was being put into the table when that failed."""


class _Note(NamedTuple):
    origin: Origin
    arrays: tuple[Callable[[], Any], ...]
    version: Any

    def is_about(self, table: TableRows) -> bool:
        arrays = table.arrays()
        is_same = [now is then() for now, then in zip(arrays, self.arrays, strict=False)]
        if len(is_same) != len(arrays) or not all(is_same):
            return False
        return bool(self.origin.unfinished) or self.version == table.version()


_notes: dict[int, dict[int, _Note]] = {}
"""By the id of a variable or an array, which cannot be hashed, and by a table's place in it."""


def _note_on(owner: Any, part: int) -> _Note | None:
    return _notes.get(id(owner), {}).get(part)


def _put_note(owner: Any, part: int, note: _Note) -> None:
    if id(owner) not in _notes:
        weakref.finalize(owner, _notes.pop, id(owner), None).atexit = False
    _notes.setdefault(id(owner), {})[part] = note


def _new_note(table: TableRows, origin: Origin) -> _Note:
    # A NumPy array may change in place, so it proves nothing.
    arrays = (weakref.ref(a) if isinstance(a, Array) else lambda: None for a in table.arrays())
    return _Note(origin, tuple(arrays), None if origin.unfinished else table.version())


class Standing:
    """What is known of one table. It reads the rows at most once, and only if it must."""

    def __init__(self, table: TableRows) -> None:
        self._table = table
        notes = [_note_on(owner, table.part) for owner in (table.holder, *table.arrays()[-1:])]
        current = next((note for note in notes if note and note.is_about(table)), None)
        note = current or notes[0]
        self._noted, self._is_current = note and note.origin, current is not None
        self.is_proven = self._is_current and bool(table.arrays())
        """False for an offloaded table, whose store may have been written to."""

    @functools.cached_property
    def digest(self) -> Digest:
        return digest_of(self._table)

    @property
    def unfinished(self) -> str | None:
        return self._noted.unfinished if self._noted else None

    def origin(self, *, trusts_store: bool = False) -> Origin | None:
        noted = self._noted
        if noted is None or noted.unfinished or not self._table.has_values:
            return None
        if self.is_proven or (trusts_store and self._is_current):
            return noted
        return noted if noted.stored is not None and noted.stored == self.digest.rows else None


def standings_of(inventory: Inventory, finishes: str | None = None) -> dict[str, Standing]:
    """Refuses a half-changed model, unless the caller `finishes` the save that left it so."""
    standings = {n: Standing(table) for n, table in inventory.tables.items()}
    for name, standing in standings.items():
        if standing.unfinished not in (None, finishes):
            raise CheckpointError(
                f"table {name!r} is half changed, since a call of restore, apply_delta or"
                " load_tables did not finish. Make that call again, or restore a checkpoint."
            )
    return standings


def passed_by(inventory: Inventory, origins: Iterable[Origin | None]) -> frozenset[str]:
    """The saves that the whole model has left behind. A delta may change only dense arrays."""
    origins = list(origins)
    if None in origins:
        return frozenset()
    notes = (_note_on(leaf.get(), 0) for leaf in inventory.arrays.values())
    known = [*filter(None, origins), *(note.origin for note in notes if note)]
    return frozenset().union(*{origin.passed for origin in known})


def record(inventory: Inventory, origins: Mapping[str, Origin]) -> None:
    for name, origin in origins.items():
        table = inventory.tables[name]
        note = _new_note(table, origin)
        _put_note(table.holder, table.part, note)
        for array in table.arrays()[-1:]:
            if (old := _note_on(array, table.part)) and old.is_about(table):
                # A clone that shares this array has not moved on.
                digests = origin.digests | old.origin.digests
                shared = dataclasses.replace(origin, digests=digests, passed=old.origin.passed)
                note = note._replace(origin=shared)
            if isinstance(array, Array):
                _put_note(array, table.part, note)


def record_dense(inventory: Inventory, passed: frozenset[str]) -> None:
    """For arrays that have just been made."""
    for leaf in inventory.arrays.values() if passed else ():
        if isinstance(array := leaf.get(), Array | np.ndarray):
            _put_note(array, 0, _Note(Origin(passed=passed), (), None))


@contextlib.contextmanager
def changing(inventory: Inventory, names: Iterable[str], identity: str) -> Iterator[None]:
    """Ctrl-C and lookups wait for the body. If that fails, the tables count as half changed."""
    # Locks are taken in the order in which `prefetch` takes them.
    names = sorted(names, key=lambda name: id(inventory.tables[name].holder))
    tables = [inventory.tables[name] for name in names]
    if inventory.is_being_served():
        guard(inventory.variables)
    with without_readers(inventory.variables), uninterrupted(may_hang=True):
        for table in tables:
            _notes.get(id(table.holder), {}).pop(table.part, None)
        try:
            with contextlib.ExitStack() as stores:
                for name in names:
                    stores.enter_context(inventory.tables[name].changing())
                yield
        except BaseException as error:
            for table in tables:
                _put_note(table.holder, table.part, _new_note(table, Origin(unfinished=identity)))
            error.add_note(
                "The model is half changed. Make this call again, or restore a checkpoint, before"
                " you use it."
            )
            raise
