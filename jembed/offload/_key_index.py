"""Finds keys, by the loops of cpu_kernels/host/host_tables.cc."""

from typing import NamedTuple

import numpy as np

from jembed._system._host_library import NO_MEMORY, HostObject, allocating, call, int64s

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


class KeyIndex(HostObject):
    """Maps keys to numbers that are not negative."""

    def __init__(self, room: int = 0) -> None:
        super().__init__("index")
        allocating("index_reserve", self.handle, room)

    def __len__(self) -> int:
        return call("index_size", self.handle)

    def find(self, keys: np.ndarray) -> np.ndarray:
        """Each key's number, or ABSENT."""
        keys = int64s(keys)
        values = np.empty(keys.size, np.int64)
        call("index_find", self.handle, keys, keys.size, values)
        return values

    def set(self, keys: np.ndarray, values: np.ndarray | int) -> None:
        """ABSENT erases a key."""
        keys = int64s(keys)
        values = np.full(keys.size, values, np.int64)
        allocating("index_set", self.handle, keys, keys.size, values)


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
