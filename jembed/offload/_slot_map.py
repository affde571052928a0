"""Which key's row is in which slot of a device's cache."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from jembed.offload._native import ABSENT, ArrayIndex, Clock, KeyIndex, count_slots

_HIGHEST_SCORE = {"lru": 1, "lfu": 15}
_MOST_ROWS_FOR_EACH_SLOT = 16
"""Up to here, an index with an entry for every row takes about as much memory as a hash index."""


class Wanted(NamedTuple):
    """What the cache had of the distinct keys of a batch that waits."""

    slots: np.ndarray
    missing: np.ndarray
    """Where among the keys those without a slot are."""
    missing_keys: np.ndarray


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
        self._index: ArrayIndex | KeyIndex
        if num_rows is not None and num_rows <= _MOST_ROWS_FOR_EACH_SLOT * num_slots:
            self._index = ArrayIndex(num_rows)
        else:
            self._index = KeyIndex(num_slots)
        self._clock = Clock(num_slots, _HIGHEST_SCORE[policy])
        self.keys = np.zeros(num_slots, np.int64)
        self.headers = np.zeros((num_slots, 2), np.uint32)
        self.arrived_after = np.zeros(num_slots, np.int64)
        self.is_taken = np.zeros(num_slots, bool)
        self.has_row = np.zeros(num_slots, bool)
        self.is_changed = np.zeros(num_slots, bool)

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

    def want(self, keys: np.ndarray, likely: np.ndarray | None = None) -> Wanted:
        slots = self.find(keys, likely)
        missing = np.flatnonzero(slots == ABSENT)
        return Wanted(slots, missing, keys[missing])

    def room_beside(self, kept: Iterable[np.ndarray]) -> int:
        """Starts a swap that leaves these slots alone. Returns how many others there are."""
        self._clock.protect_none()
        for slots in kept:
            self._clock.protect(slots)
        return self._clock.num_unprotected

    def choose(self, count: int, hits: np.ndarray, wanted: Iterable[Wanted]) -> np.ndarray:
        """Slots for `count` new keys. The `wanted` keys stay, in order, as far as there is room."""
        self._clock.use(hits)
        for slots, _, missing_keys in wanted if count else ():
            self._clock.protect(slots, leaving=count)
            self._clock.protect(self.find(missing_keys), leaving=count)  # They may have come since.
        return self._clock.choose(count)

    def describe(self, slots: np.ndarray) -> Leaving:
        arrays = self.keys, self.headers, self.has_row, self.arrived_after
        return Leaving(slots, *(array.take(slots, axis=0) for array in arrays))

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
        self._clock.forget(slots)
        self.is_taken[slots] = self.is_changed[slots] = False

    def count_training(
        self, slots: np.ndarray, counts: np.ndarray, batch: int, admit_after: int
    ) -> int:
        """Returns how many of the keys get a row by it."""
        arrays = self.headers, self.has_row, self.is_changed
        return count_slots(*arrays, slots, counts, batch % 2**32, admit_after)
