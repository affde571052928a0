"""Which key's row is in which slot of a device's cache."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from jembed.offload._native import ABSENT, Clock, KeyIndex

_HIGHEST_SCORE = {"lru": 1, "lfu": 15}
_MOST_COUNTS = 2**32 - 1


class Wanted(NamedTuple):
    """The distinct keys of a batch that waits, and the slots in which they were last found."""

    keys: np.ndarray
    slots: np.ndarray


class SlotMap:
    """The arrays have an entry for each slot.

    Attributes:
        counts, last_seen: as in a record's header.
        has_row: false for a key that is only counted, or whose first value is only read.
        is_changed: whether the store's record is older.
    """

    def __init__(self, num_slots: int, policy: str) -> None:
        self._index = KeyIndex(num_slots)
        self._clock = Clock(num_slots, _HIGHEST_SCORE[policy])
        self.keys = np.zeros(num_slots, np.int64)
        self.counts = np.zeros(num_slots, np.uint32)
        self.last_seen = np.zeros(num_slots, np.uint32)
        self.is_taken = np.zeros(num_slots, bool)
        self.has_row = np.zeros(num_slots, bool)
        self.is_changed = np.zeros(num_slots, bool)

    def __len__(self) -> int:
        return len(self._index)

    def find(self, keys: np.ndarray) -> np.ndarray:
        """Each key's slot, or ABSENT."""
        return self._index.find(keys)

    def room_beside(self, kept: Iterable[np.ndarray]) -> int:
        """Starts a swap that leaves these slots alone. Returns how many others there are."""
        self._clock.protect_none()
        for slots in kept:
            self._clock.protect(slots)
        return self._clock.num_unprotected

    def choose(self, count: int, hits: np.ndarray, wanted: Iterable[Wanted]) -> np.ndarray:
        """Slots for `count` new keys. The `wanted` keys stay, in order, as far as there is room."""
        self._clock.use(hits)
        for keys, slots in wanted if count else ():
            missing = np.flatnonzero(slots == ABSENT)  # They may have come in since.
            slots[missing] = self.find(keys[missing])
            self._clock.protect(slots, leaving=count)
        return self._clock.choose(count)

    def give(self, slots: np.ndarray, keys: np.ndarray) -> None:
        self._index.set(self.keys[slots][self.is_taken[slots]], ABSENT)
        self._index.set(keys, slots)
        self.keys[slots], self.is_taken[slots], self.is_changed[slots] = keys, True, False

    def free(self, slots: np.ndarray) -> None:
        self._index.set(self.keys[slots], ABSENT)
        self._clock.forget(slots)
        self.is_taken[slots] = self.is_changed[slots] = False

    def count_training(
        self, slots: np.ndarray, counts: np.ndarray, batch: int, admit_after: int
    ) -> None:
        before = self.counts[slots]
        totals = before + np.minimum(counts, _MOST_COUNTS - before)
        self.counts[slots], self.last_seen[slots] = totals, batch % 2**32
        self.is_changed[slots] = True
        self.has_row[slots if admit_after == 1 else slots[totals >= admit_after]] = True
