"""The C++ key indices, record slabs and cache policy of cpu_kernels/host_tables.cc."""

from typing import Any, NamedTuple

import numpy as np

from jembed._system._host_library import (
    NO_MEMORY,
    allocating,
    call,
    int64s,
    owned_by,
)
from jembed.offload._store import Records

ABSENT = -1


class Distinct(NamedTuple):
    keys: np.ndarray
    """In an order that follows from the keys that were given."""
    counts: np.ndarray
    numbers: np.ndarray
    """For each key that was given, where it is in `keys`."""


def distinct(keys: np.ndarray) -> Distinct:
    keys = int64s(keys)
    if keys.size >= 2**31:
        raise ValueError(f"there are {keys.size:,} keys, but one call takes fewer than 2³¹.")
    found = Distinct(*(np.empty(keys.size, dtype) for dtype in (np.int64, np.uint32, np.int32)))
    if (size := call("distinct", keys, keys.size, *found)) < 0:
        raise MemoryError(NO_MEMORY)
    return Distinct(found.keys[:size], found.counts[:size], found.numbers)


def take(values: np.ndarray, numbers: np.ndarray) -> np.ndarray:
    """`values[numbers]` for int32s, which NumPy would widen first."""
    values, numbers = (np.ascontiguousarray(each, np.int32) for each in (values, numbers))
    taken = np.empty(numbers.size, np.int32)
    call("take", values, values.size, numbers, numbers.size, taken)
    return taken


def count_slots(
    headers: np.ndarray,
    has_row: np.ndarray,
    is_changed: np.ndarray,
    slots: np.ndarray,
    counts: np.ndarray,
    batch: int,
    admit_after: int,
) -> int:
    """Changes those arrays of a `SlotMap` for a training batch."""
    slots, counts = int64s(slots), np.ascontiguousarray(counts, np.uint32).reshape(slots.size)
    arrays = headers, has_row, is_changed
    return call("count_slots", *arrays, len(headers), slots, counts, slots.size, batch, admit_after)


def count_ids(headers: np.ndarray, ids: np.ndarray, batch: int) -> int:
    """As `count_slots`, for slots that may repeat. Returns how many distinct ones there are."""
    ids = np.ascontiguousarray(ids, np.int32)
    return call("count_ids", headers, len(headers), ids, ids.size, batch)


class KeyIndex:
    """Maps keys to numbers that are not negative."""

    def __init__(self, room: int = 0) -> None:
        self._handle = owned_by(self, "index")
        allocating("index_reserve", self._handle, room)

    def __len__(self) -> int:
        return call("index_size", self._handle)

    def find(self, keys: np.ndarray) -> np.ndarray:
        """Each key's number, or ABSENT."""
        keys = int64s(keys)
        values = np.empty(keys.size, np.int64)
        call("index_find", self._handle, keys, keys.size, values)
        return values

    def set(self, keys: np.ndarray, values: np.ndarray | int) -> None:
        """ABSENT erases a key."""
        keys = int64s(keys)
        values = np.full(keys.size, values, np.int64)
        allocating("index_set", self._handle, keys, keys.size, values)


class ArrayIndex:
    """A `KeyIndex` for keys below `size`, and numbers below 2³¹."""

    def __init__(self, size: int) -> None:
        self._entries, self._count = np.zeros(size, np.uint32), 0

    def __len__(self) -> int:
        return self._count

    def find(self, keys: np.ndarray) -> np.ndarray:
        keys = int64s(keys)
        values = np.empty(keys.size, np.int64)
        call("array_find", self._entries, self._entries.size, keys, keys.size, values)
        return values

    def set(self, keys: np.ndarray, values: np.ndarray | int) -> None:
        keys = int64s(keys)
        values = np.full(keys.size, values, np.int64)
        self._count += call("array_set", self._entries, self._entries.size, keys, keys.size, values)


class Clock:
    """Chooses the slots of a cache whose rows have to go."""

    def __init__(self, num_slots: int, highest_score: int) -> None:
        # The last entries stand for ABSENT, which then need not be filtered out.
        self._scores = np.zeros(num_slots + 1, np.uint8)
        self._marks = np.zeros(num_slots + 1, np.uint8)
        self._size = num_slots
        self._highest_score = highest_score
        self._mark, self._hand, self.num_unprotected = 1, 0, num_slots

    def use(self, slots: np.ndarray) -> None:
        slots = int64s(slots)
        call("use_slots", self._scores, self._size, self._highest_score, slots, slots.size)

    def forget(self, slots: np.ndarray) -> None:
        self._scores[slots] = 0

    def protect_none(self) -> None:
        # A new mark costs nothing, where clearing the old ones costs as much as the cache is large.
        self._mark = self._mark % 255 + 1
        if self._mark == 1:
            self._marks.fill(0)
        self.num_unprotected = self._size

    def protect(self, slots: np.ndarray, leaving: int = 0) -> None:
        """Keeps `choose` from the slots, as far as that leaves it `leaving` others."""
        slots, marks, limit = int64s(slots), self._marks, self.num_unprotected - leaving
        self.num_unprotected -= call(
            "mark_slots", marks, self._size, self._mark, slots, slots.size, limit
        )

    def choose(self, count: int) -> np.ndarray:
        if count > self.num_unprotected:
            raise ValueError(f"{count} slots are needed, but only {self.num_unprotected} are left.")
        chosen, marks = np.empty(count, np.int64), self._marks
        self._hand = call(
            "choose_slots", self._scores, marks, self._size, self._mark, self._hand, chosen, count
        )
        self.num_unprotected -= count
        return chosen


class RecordMap:
    """Records by key. Each is marked as changed or not, and as recently used or not."""

    def __init__(self) -> None:
        self._handle = owned_by(self, "records")

    def __len__(self) -> int:
        return call("records_size", self._handle)

    @property
    def nbytes(self) -> int:
        return call("records_bytes", self._handle)

    def count(self, longer_than: int) -> int:
        return call("records_count", self._handle, longer_than)

    def get(self, keys: np.ndarray, width: int) -> Records:
        self.read(found := Records.empty(int64s(keys), width))
        return found

    def read(self, found: Records, *, is_use: bool = False) -> None:
        call("records_get", self._handle, *to_fill(found), is_use)

    def put(self, records: Records, *, is_change: bool = True) -> None:
        """The keys are distinct."""
        keys, data, lengths = to_read(records)
        width = data.shape[1]
        allocating("records_put", self._handle, keys, keys.size, data, width, lengths, is_change)

    def keys(self, *, only_changed: bool = False) -> np.ndarray:
        keys = np.empty(len(self), np.int64)
        return keys[: call("records_keys", self._handle, only_changed, keys)]

    def coldest(self, nbytes: int, limit: int) -> tuple[np.ndarray, np.ndarray]:
        """Up to `limit` keys whose records take `nbytes`, and which of them are changed."""
        keys, is_changed = np.empty(limit, np.int64), np.empty(limit, bool)
        size = call("records_coldest", self._handle, nbytes, limit, keys, is_changed)
        return keys[:size], is_changed[:size]


def to_read(records: Records) -> Records:
    """The records as C++ can read them."""
    keys, data = int64s(records.keys), np.ascontiguousarray(records.data, np.uint8)
    lengths, width = np.ascontiguousarray(records.lengths, np.int32), data.shape[1]
    if not keys.size == len(data) == lengths.size or ((lengths < 0) | (lengths > width)).any():
        raise ValueError("the records' keys, data and lengths do not fit together.")
    return Records(keys, data, lengths)


def to_fill(records: Records) -> tuple[Any, ...]:
    """The arguments by which C++ reads into these records."""
    keys, data, lengths = to_read(records)
    if data is not records.data or lengths is not records.lengths or not data.flags.writeable:
        raise ValueError("records can be read only into arrays like those of Records.empty.")
    return keys, keys.size, data, data.shape[1], lengths
