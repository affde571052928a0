"""Which key's row is in which slot of a device's cache, and which rows go to make room.

The policy is CLOCK. Its loops are in cpu_kernels/host/host_tables.cc.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from jembed._system._host_library import call, int64s
from jembed.offload._key_index import ABSENT, ArrayIndex, KeyIndex

_HIGHEST_SCORE = {"lru": 1, "lfu": 15}
_MOST_ROWS_FOR_EACH_SLOT = 16
"""Up to here, an index with an entry for every row takes about as much memory as a hash index."""


class Leaving(NamedTuple):
    """Slots whose records are on their way out, with all that the host knew of them."""

    slots: np.ndarray
    keys: np.ndarray
    headers: np.ndarray
    has_row: np.ndarray
    arrived_after: np.ndarray


class SlotMap:
    """The arrays have an entry for each slot.

    Attributes:
        headers: as in a record.
        has_row: false for a key that is only counted, or whose first value is only read.
        is_changed: whether the store's record is older.
        arrived_after: how many reads ahead had been started when the key came.
    """

    def __init__(self, num_slots: int, policy: str, num_rows: int | None = None) -> None:
        self.size, self._highest_score, self._num_rows = num_slots, _HIGHEST_SCORE[policy], num_rows
        self.clear()

    def clear(self) -> None:
        size, num_rows = self.size, self._num_rows
        self._index: ArrayIndex | KeyIndex
        if num_rows is not None and num_rows <= _MOST_ROWS_FOR_EACH_SLOT * size:
            self._index = ArrayIndex(num_rows)
        else:
            self._index = KeyIndex(size)
        self.keys, self.arrived_after = np.zeros((2, size), np.int64)
        self.headers = np.zeros((size, 2), np.uint32)
        self.is_taken, self.has_row, self.is_changed = np.zeros((3, size), bool)
        # The last entries stand for ABSENT, which then need not be filtered out.
        self._scores, self._marks = np.zeros((2, size + 1), np.uint8)
        self._mark, self._hand, self._num_unprotected = 1, 0, size

    def __len__(self) -> int:
        return len(self._index)

    def find(self, keys: np.ndarray, likely: np.ndarray | None = None) -> np.ndarray:
        """Each key's slot, or ABSENT. A key that is in its `likely` slot is not looked up."""
        if likely is None:
            return self._index.find(keys)
        slots = likely.copy()
        others = np.flatnonzero(
            (self.keys.take(likely) != keys) | ~self.is_taken.take(likely) | (likely == ABSENT)
        )
        slots[others] = self._index.find(keys[others])
        return slots

    def room_beside(self, kept: Iterable[np.ndarray]) -> int:
        """Starts a swap that leaves these slots alone. Returns how many others there are."""
        # A new mark costs nothing, where clearing the old ones costs as much as the cache is large.
        self._mark = self._mark % 255 + 1
        if self._mark == 1:
            self._marks.fill(0)
        self._num_unprotected = self.size
        for slots in kept:
            self._protect(slots, 0)
        return self._num_unprotected

    def _protect(self, slots: np.ndarray, others: int) -> None:
        """Keeps `choose` from the slots, as far as that leaves it so many `others`."""
        slots, limit = int64s(slots), self._num_unprotected - others
        self._num_unprotected -= call(
            "mark_slots", self._marks, self.size, self._mark, slots, slots.size, limit
        )

    def choose(self, count: int, hits: np.ndarray, wanted: Iterable[np.ndarray]) -> np.ndarray:
        """Slots for `count` new keys. The `wanted` ones stay, in order, as far as there is room."""
        if count > self._num_unprotected:
            raise ValueError(f"{count} slots are needed, but {self._num_unprotected} are left.")
        call("use_slots", self._scores, self.size, self._highest_score, int64s(hits), hits.size)
        for slots in wanted if count else ():
            self._protect(slots, count)
        chosen, clock = np.empty(count, np.int64), (self._scores, self._marks, self.size)
        self._hand = call("choose_slots", *clock, self._mark, self._hand, chosen, count)
        self._num_unprotected -= count
        return chosen

    def describe(self, slots: np.ndarray) -> Leaving:
        arrays = self.keys, self.headers, self.has_row, self.arrived_after
        return Leaving(slots, *[array.take(slots, axis=0) for array in arrays])

    def give(self, slots: np.ndarray, keys: np.ndarray, reads_so_far: int = 0) -> None:
        self._index.set(self.keys[slots][self.is_taken[slots]], ABSENT)
        self._index.set(keys, slots)
        self.keys[slots], self.is_taken[slots], self.is_changed[slots] = keys, True, False
        self.arrived_after[slots] = reads_so_far

    def set_headers(self, slots: np.ndarray, headers: np.ndarray, has_row: np.ndarray) -> None:
        # NumPy moves one number for each slot several times as fast as a row of two.
        self.headers.view(np.uint64)[:, 0][slots] = headers.view(np.uint64)[:, 0]
        self.has_row[slots] = has_row

    def free(self, slots: np.ndarray) -> None:
        self._index.set(self.keys[slots], ABSENT)
        self._scores[slots] = 0
        self.is_taken[slots] = self.is_changed[slots] = False

    def count_training(
        self, slots: np.ndarray, counts: np.ndarray, batch: int, admit_after: int
    ) -> int:
        """Returns how many of the keys get a row by it."""
        slots, counts = int64s(slots), np.ascontiguousarray(counts, np.uint32).reshape(slots.size)
        arrays = self.headers, self.has_row, self.is_changed, self.size
        return call("count_slots", *arrays, slots, counts, slots.size, batch % 2**32, admit_after)
