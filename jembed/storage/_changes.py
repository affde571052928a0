"""Finds the rows that differ from an earlier save.

They are found by comparing, so a training step does nothing to keep track of them.
"""

import functools
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np

from jembed.storage import _block_files, _processes
from jembed.storage._digests import Digest, fingerprints
from jembed.storage._manifest import BlockFile, Manifest, SavedTable
from jembed.storage._restoring import read_ahead
from jembed.storage._saving import Piece
from jembed.storage._tables import HAS_ROW, ROWS, Block, TableRows

_WITNESSES = 64
"""Of each kind: changed rows, rows that were saved last, and older rows."""


class Save(NamedTuple):
    path: Path
    manifest: Manifest

    @property
    def folder(self) -> Path:
        return self.path / self.manifest.folder_name

    def rows(self, name: str, file: BlockFile) -> Block:
        fields = self.manifest.tables[name].spec.fields
        wanted = {field: fields[field] for field in (ROWS, HAS_ROW) if field in fields}
        return _block_files.read_block(self.folder, file, wanted).only_rows()


class _Known:
    """The ids that a chain of saves ends with, in order, and their rows' fingerprints."""

    def __init__(self, name: str, chain: list[Save]) -> None:
        self.ids, self.prints = np.empty(0, np.int64), np.empty(0, np.uint64)
        self.latest = self.ids
        """Those of the last save that has any rows of this table."""
        for save in chain:
            table = save.manifest.tables[name]
            ids, prints = [self.ids[:0]], [self.prints[:0]]
            for block in read_ahead(functools.partial(save.rows, name), table.blocks):
                ids.append(block.ids.copy())  # A view would keep the whole block in memory.
                prints.append(fingerprints(block.arrays[ROWS]))
            new = np.concatenate(ids)
            self.latest = new if new.size else self.latest
            removed = (_block_files.read_block(save.folder, f, {}).ids for f in table.removed)
            kept = ~np.isin(self.ids, np.concatenate([new, *removed]))
            self.ids = np.concatenate([self.ids[kept], new])
            self.prints = np.concatenate([self.prints[kept], *prints])
            if (self.ids[1:] < self.ids[:-1]).any():
                order = np.argsort(self.ids, kind="stable")
                self.ids, self.prints = self.ids[order], self.prints[order]

    def find(self, ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Which of the `ids` it has, and where those are."""
        places = np.searchsorted(self.ids, ids)
        is_known = places < self.ids.size
        is_known[is_known] = self.ids[places[is_known]] == ids[is_known]
        return is_known, places[is_known]


class _Sample:
    """Each row that is offered draws a number, and those with the least so far are kept."""

    def __init__(self) -> None:
        self.blocks: list[Block] = []
        self._draws, self._rng = np.empty(0), np.random.default_rng(0)

    def offer(self, block: Block, mask: np.ndarray) -> None:
        places = np.flatnonzero(mask)
        draws = self._rng.random(places.size)
        least = np.argpartition(draws, _WITNESSES)[:_WITNESSES] if draws.size > _WITNESSES else ...
        draws = np.concatenate([self._draws, draws[least]])
        order = np.argsort(draws)[:_WITNESSES]
        self.blocks = [_join([*self.blocks, block.select(places[least])]).select(order)]
        self._draws = draws[order]


def changes(name: str, table: TableRows, chain: list[Save], saved: SavedTable) -> Iterator[Piece]:
    """What a delta holds of one table. At the end it sets the digests in `saved`."""
    with _processes.all_or_none():
        known = _Known(name, chain)
    is_recent, is_seen, has_changed = np.zeros((3, known.ids.size), bool)
    is_recent[known.find(known.latest)[1]] = True
    recent, older, digest, waiting = _Sample(), _Sample(), Digest(table.spec.precision), []
    for block in table.share():
        block = block.only_rows()
        prints = fingerprints(block.arrays[ROWS])
        digest = digest.plus_fingerprints(block.ids, prints)
        is_known, places = known.find(block.ids)
        is_same, was_just_saved = is_known.copy(), is_known.copy()
        is_same[is_known] = known.prints[places] == prints[is_known]
        was_just_saved[is_known] = is_recent[places]
        is_seen[places], has_changed[places] = True, ~is_same[is_known]
        # A copy that missed a save before this one is wrong in just the recent rows.
        recent.offer(block, is_same & was_just_saved)
        older.offer(block, is_same & ~was_just_saved)
        waiting.append(block.select(~is_same))
        if sum(part.ids.size for part in waiting) >= table.spec.rows_per_block:
            yield Piece(name, "blocks", _join(waiting))
            waiting = []
    if waiting:
        yield Piece(name, "blocks", _join(waiting))
    with _processes.all_or_none():
        witnesses = [*recent.blocks, *older.blocks, *_old_rows(name, chain, known, has_changed)]
    if witnesses:
        yield Piece(name, "witnesses", _join(witnesses))
    if table.spec.num_rows is None:
        is_seen = _processes.merge_bytes(is_seen)
        if jax.process_index() == 0:
            yield Piece(name, "removed", Block(known.ids[~is_seen], {}))
    # Two larger tables may store different rows and still be equal, in their first values.
    if table.spec.num_rows is None or table.spec.is_complete:
        saved.parent = Digest(table.spec.precision).plus_fingerprints(known.ids, known.prints)
        saved.digests = [digest.over_processes()]


def _old_rows(name: str, chain: list[Save], known: _Known, has_changed: np.ndarray) -> list[Block]:
    """Some changed rows as they were, from the latest block that has any."""

    def changed(ids: np.ndarray) -> np.ndarray:
        mask, places = known.find(ids)
        mask[mask.copy()] = has_changed[places]
        return mask

    for save in reversed(chain) if has_changed.any() else ():
        for file in save.manifest.tables[name].blocks:
            if changed(_block_files.read_ids(save.folder, file)).any():
                block, sample = save.rows(name, file), _Sample()
                sample.offer(block, changed(block.ids))
                return sample.blocks
    return []


def _join(blocks: list[Block]) -> Block:
    rows = np.concatenate([block.arrays[ROWS] for block in blocks])
    return Block(np.concatenate([block.ids for block in blocks]), {ROWS: rows})
