"""Finds the rows that differ from an earlier save, by the fingerprints that saves keep.

An offloaded table says which keys may differ, and a resident one works out its fingerprints where
its rows are. Then only the suspects are read. Any other table is read whole.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np

from jembed._blocks import _processes
from jembed._blocks._digests import Digest, fingerprints
from jembed._blocks._table_rows import ROWS, Block, TableRows
from jembed.storage.checkpoints._manifest import SavedTable
from jembed.storage.checkpoints._saving import Piece
from jembed.storage.deltas._history import NOWHERE, Entries, History, IdSet, Save

_SAMPLED_ROWS = 64
"""Of each kind: changed rows, rows that were saved last, and older rows."""


class _Comparison(NamedTuple):
    now: Block
    before: Entries
    """For the same ids."""
    removed: Entries


def changes(
    name: str, table: TableRows, chain: Sequence[Save], saved: SavedTable
) -> Iterator[Piece]:
    """What a delta holds of one table. At the end it sets the digests in `saved`."""
    history, spec = History(name, chain), table.spec
    with _processes.all_or_none():
        # A copy that missed a save before this one is wrong in just the recent rows.
        sampled = IdSet(history.some_ids(_SAMPLED_ROWS))
    gained = lost = Digest(spec.precision)
    waiting: list[Block] = []
    unchanged, changed = [], Entries.joined([])
    for now, before, removed in _compare(table, history, chain[-1].manifest.identity, sampled):
        prints, is_known = fingerprints(now.arrays[ROWS]), before.places != NOWHERE
        differs = ~is_known | (prints != before.prints)
        old = before.select(differs & is_known)
        gained = gained.plus_fingerprints(now.ids[differs], prints[differs])
        lost = lost.plus_fingerprints(*old[:2]).plus_fingerprints(*removed[:2])
        changed = _some_of(Entries.joined([changed, old]))
        at = sampled.find(now.ids)[0]
        unchanged.append(before.select(at[~differs[at]]))
        waiting.append(now.select(differs))
        if sum(part.ids.size for part in waiting) >= spec.rows_per_block:
            yield Piece(name, "blocks", _join(waiting))
            waiting = []
        yield Piece(name, "removed", Block(removed.ids, {}))
    if waiting:
        yield Piece(name, "blocks", _join(waiting))
    with _processes.all_or_none():
        sampled_rows = history.rows(Entries.joined([changed, *unchanged]))
        saved.parent = history.digest()
    yield Piece(name, "sampled_rows", sampled_rows)
    saved.digests = [saved.parent.plus_digest(gained.plus_digest(lost, -1).over_processes())]


def _compare(
    table: TableRows, history: History, parent: str, sampled: IdSet
) -> Iterator[_Comparison]:
    if jax.process_count() == 1:
        if (written := table.written_since(parent)) is not None:
            return _compare_some(table, _look_up(history, np.union1d(written, sampled.ids)))
        if table.has_fingerprints:
            return _compare_some(table, _differing(table, history, sampled))
    return _compare_all(table, history)


def _look_up(history: History, ids: np.ndarray) -> Iterator[Entries]:
    wanted, found = IdSet(ids), Entries.absent(ids)
    for entries in history.entries(wanted):
        at = np.searchsorted(ids, entries.ids)
        found.prints[at], found.places[at] = entries.prints, entries.places
    yield found


def _differing(table: TableRows, history: History, sampled: IdSet) -> Iterator[Entries]:
    for entries in history.entries():
        is_suspect = table.fingerprints(entries.ids) != entries.prints
        is_suspect[sampled.find(entries.ids)[0]] = True
        yield entries.select(np.flatnonzero(is_suspect))


def _compare_some(table: TableRows, suspects: Iterable[Entries]) -> Iterator[_Comparison]:
    for before in _in_blocks(suspects, table.spec.rows_per_block):
        rows, has_row = table.read_present(before.ids)
        now = Block(before.ids, {ROWS: rows}).select(has_row)
        removed = before.select(~has_row & (before.places != NOWHERE))
        yield _Comparison(now, before.select(has_row), removed)


def _in_blocks(parts: Iterable[Entries], size: int) -> Iterator[Entries]:
    waiting, count = [], 0
    for part in parts:
        waiting.append(part)
        if (count := count + part.ids.size) >= size:
            joined, count = Entries.joined(waiting), count % size
            for start in range(0, joined.ids.size - count, size):
                yield joined.select(slice(start, start + size))
            waiting = [joined.select(slice(joined.ids.size - count, None))]
    if count:
        yield Entries.joined(waiting)


def _compare_all(table: TableRows, history: History) -> Iterator[_Comparison]:
    with _processes.all_or_none():
        known = Entries.joined(list(history.entries()))
    known, nothing = known.select(np.argsort(known.ids)), known.select(np.zeros(0, int))
    known_ids, is_seen = IdSet(known.ids), np.zeros(known.ids.size, bool)
    for block in table.share():
        before = Entries.absent((block := block.only_rows()).ids)
        at, own = known_ids.find(block.ids)
        before.prints[at], before.places[at] = known.prints[own], known.places[own]
        is_seen[own] = True
        yield _Comparison(block, before, nothing)
    if table.spec.is_complete:
        return
    unseen = known.select(~_processes.merge_bytes(is_seen))
    rest: Iterable[_Comparison] = [_Comparison(history.rows(nothing), nothing, unseen)]
    if table.spec.num_rows is not None:  # A row that is no longer stored has its initial values.
        rest = _compare_some(table, [unseen])
    yield from (each for each in rest if jax.process_index() == 0)


def _some_of(entries: Entries) -> Entries:
    """Those that were saved last, which few files hold."""
    if entries.ids.size <= _SAMPLED_ROWS:
        return entries
    return entries.select(np.argpartition(-entries.places, _SAMPLED_ROWS)[:_SAMPLED_ROWS])


def _join(blocks: list[Block]) -> Block:
    rows = np.concatenate([block.arrays[ROWS] for block in blocks])
    return Block(np.concatenate([block.ids for block in blocks]), {ROWS: rows})
