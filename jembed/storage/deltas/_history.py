"""A table as a checkpoint and its deltas leave it. Rows are read only where they are asked for."""

import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from jembed._blocks._digests import Digest
from jembed._blocks._table_rows import ROWS, Block, is_range
from jembed.storage.checkpoints import _block_files
from jembed.storage.checkpoints._manifest import Manifest
from jembed.storage.checkpoints._restoring import read_ahead

NOWHERE = -1
_SAMPLED_FILES = 4


class Save(NamedTuple):
    path: Path
    manifest: Manifest

    @property
    def folder(self) -> Path:
        return self.path / self.manifest.folder_name


class Entries(NamedTuple):
    """Some saved rows, without their values."""

    ids: np.ndarray
    prints: np.ndarray
    places: np.ndarray
    """The number of a file in the upper 32 bits and of its row in the lower ones, or NOWHERE."""

    @classmethod
    def absent(cls, ids: np.ndarray) -> "Entries":
        return cls(ids, np.zeros(ids.size, np.uint64), np.full(ids.size, NOWHERE))

    @classmethod
    def joined(cls, parts: Sequence["Entries"]) -> "Entries":
        nothing = cls.absent(np.zeros(0, np.int64))
        return cls(*map(np.concatenate, zip(nothing, *parts, strict=True)))

    def select(self, index: np.ndarray | slice) -> "Entries":
        return Entries(*(array[index] for array in self))


class IdSet:
    """Ids in order. It is quick to search for many ids of which few are in it."""

    def __init__(self, ids: np.ndarray) -> None:
        self.ids, self._bits = ids, min(ids.size.bit_length() + 6, 24)
        self._may_have = np.zeros(1 << self._bits, bool)
        self._may_have[self._hashes(ids)] = True

    def _hashes(self, ids: np.ndarray) -> np.ndarray:
        hashes = ids.view(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
        hashes >>= np.uint64(64 - self._bits)
        return hashes.view(np.int64)

    def find(self, ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Where those that it has are, in `ids` and in itself."""
        if not (ids.size and self.ids.size):
            return np.zeros(0, int), np.zeros(0, int)
        if is_range(ids):
            own = np.arange(self.ids.searchsorted(ids[0]), self.ids.searchsorted(ids[-1], "right"))
            return self.ids[own] - ids[0], own
        at = np.flatnonzero(self._may_have.take(self._hashes(ids), mode="clip"))
        own = np.searchsorted(self.ids, ids[at])
        is_found = self.ids.take(own, mode="clip") == ids[at]
        return at[is_found], own[is_found]


class History:
    def __init__(self, name: str, chain: Sequence[Save]) -> None:
        self._folders = [save.folder for save in chain]
        self._tables = [save.manifest.tables[name] for save in chain]
        self._spec = self._tables[0].spec
        self._files = [(n, file) for n, table in enumerate(self._tables) for file in table.blocks]
        starts = [0, *itertools.accumulate(len(table.blocks) for table in self._tables)]
        self._numbers = list(itertools.starmap(range, itertools.pairwise(starts)))
        """Of each save's files."""

    def entries(self, among: IdSet | None = None) -> Iterator[Entries]:
        """Each id once, in the checkpoint's blocks as far as it has them. Only those `among`."""
        later = self._of_deltas(among)
        later_ids, is_left = IdSet(later.ids), later.places != NOWHERE
        for entries in read_ahead(lambda n: self._of_file(n, among), self._numbers[0]):
            at, own = later_ids.find(entries.ids)
            entries.prints[at], entries.places[at] = later.prints[own], later.places[own]
            has_lost_none, is_left[own] = is_left[own].all(), False
            yield entries if has_lost_none else entries.select(entries.places != NOWHERE)
        left, step = later.select(is_left), self._spec.rows_per_block
        for start in range(0, left.ids.size, step):
            yield left.select(slice(start, start + step))

    def _of_file(self, number: int, among: IdSet | None) -> Entries:
        save, file = self._files[number]
        ids, prints, has_row = _block_files.read_index(
            self._folders[save], file, self._tables[save].spec
        )
        at = np.arange(ids.size) if among is None else among.find(ids)[0]
        at = at if has_row is None else at[has_row[at]]
        if at.size < ids.size:
            ids, prints = ids[at], prints[at]
        return Entries(ids, prints, at + (number << 32))

    def _of_deltas(self, among: IdSet | None) -> Entries:
        """The last word of the deltas on each id, in the order of the ids."""
        parts = [Entries.joined([])]
        for save, table in enumerate(self._tables[1:], 1):
            for file in table.removed:
                ids = _block_files.read_block(self._folders[save], file, {}).ids
                parts.append(Entries.absent(ids if among is None else ids[among.find(ids)[0]]))
            parts += (self._of_file(number, among) for number in self._numbers[save])
            if sum(part.ids.size for part in parts) > 4 * parts[0].ids.size:
                parts = [_last_of_each(parts)]
        return _last_of_each(parts)

    def rows(self, entries: Entries) -> Block:
        field = self._spec.fields[ROWS]
        rows = np.empty((entries.ids.size, *field.shape), field.dtype)
        order = np.argsort(entries.places, kind="stable")
        numbers = entries.places[order] >> 32
        for own in np.split(order, np.flatnonzero(np.diff(numbers)) + 1) if order.size else ():
            save, file = self._files[entries.places[own[0]] >> 32]
            at, prints = entries.places[own] & 0xFFFFFFFF, entries.prints[own]
            rows[own] = _block_files.read_rows(self._folders[save], file, field, at, prints)
        return Block(entries.ids, {ROWS: rows})

    def digest(self) -> Digest:
        last, digest = self._tables[-1], Digest(self._spec.precision)
        if len(self._tables) > 1 and last.digests:
            return last.digests[0]
        if len(self._tables) == 1 and all(file.summary for file in last.blocks):
            for _, keys, rows in (file.summary for file in last.blocks if file.summary):
                digest = digest.plus_digest(Digest(digest.precision, keys, rows))
            return digest
        for ids, prints, _ in self.entries():
            digest = digest.plus_fingerprints(ids, prints)
        return digest

    def some_ids(self, count: int) -> np.ndarray:
        """Up to `count` of the checkpoint, and as many of the last delta that has any rows."""
        rng, found = np.random.default_rng(0), [np.zeros(0, np.int64)]
        for numbers in [self._numbers[0], *[each for each in self._numbers[1:] if each][-1:]]:
            chosen = rng.permutation(numbers)[:_SAMPLED_FILES].tolist()
            ids = np.concatenate([found[0], *(self._of_file(n, None).ids for n in chosen)])
            found.append(rng.choice(ids, min(count, ids.size), replace=False))
        return np.unique(np.concatenate(found))


def _last_of_each(parts: list[Entries]) -> Entries:
    backwards = Entries.joined(parts).select(slice(None, None, -1))
    return backwards.select(np.unique(backwards.ids, return_index=True)[1])
