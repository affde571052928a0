"""The C++ key index, record slabs and cache policy of cpu_kernels/host_tables.cc."""

import ctypes
import functools
import weakref
from typing import Any, NamedTuple

import numpy as np

from jembed.cpu_kernels._library import find
from jembed.offload._store import Records

ABSENT = -1

_TYPES: dict[str, Any] = {
    "p": ctypes.c_void_p,
    "i": ctypes.c_int64,
    "b": ctypes.c_bool,
    "u": ctypes.c_uint8,
}
_SIGNATURES = {
    "distinct": ("pipippp", "i"),
    "index_new": ("", "p"),
    "index_free": ("p", None),
    "index_size": ("p", "i"),
    "index_reserve": ("pi", "b"),
    "index_find": ("ppip", None),
    "index_set": ("ppip", "b"),
    "mark_slots": ("piupii", "i"),
    "choose_slots": ("ppiuipi", "i"),
    "records_new": ("", "p"),
    "records_free": ("p", None),
    "records_size": ("p", "i"),
    "records_bytes": ("p", "i"),
    "records_get": ("ppipipb", None),
    "records_put": ("ppipipb", "b"),
    "records_keys": ("pbp", "i"),
    "records_coldest": ("piipp", "i"),
}


@functools.cache
def _functions() -> dict[str, Any]:
    path = find("libjembed_host.so")
    if path is None:
        raise ImportError(
            "offloaded tables need jembed's key index, but jembed was installed without a C++"
            " compiler. Install GCC or Clang, then reinstall jembed."
        )
    library = ctypes.CDLL(str(path))
    functions = {name: library[f"jembed_{name}"] for name in _SIGNATURES}
    for name, (arguments, result) in _SIGNATURES.items():
        functions[name].argtypes = [_TYPES[letter] for letter in arguments]
        functions[name].restype = _TYPES[result] if result else None
    return functions


def _call(name: str, *arguments: Any) -> Any:
    return _functions()[name](
        *(each.ctypes.data if isinstance(each, np.ndarray) else each for each in arguments)
    )


def _allocating(name: str, *arguments: Any) -> Any:
    if not (result := _call(name, *arguments)):
        raise MemoryError("the host has no memory left for an offloaded table's keys and rows.")
    return result


def _int64s(values: Any) -> np.ndarray:
    return np.ascontiguousarray(values, np.int64).reshape(-1)


class Distinct(NamedTuple):
    keys: np.ndarray
    """In the order of their first appearance."""
    counts: np.ndarray
    numbers: np.ndarray
    """For each key that was given, where it is in `keys`."""


def distinct(keys: np.ndarray) -> Distinct:
    keys = _int64s(keys)
    if keys.size >= 2**31:
        raise ValueError(f"there are {keys.size:,} keys, but one call takes fewer than 2³¹.")
    table = np.zeros(1 << (keys.size + keys.size // 2).bit_length(), np.int32)
    found = Distinct(*(np.empty(keys.size, dtype) for dtype in (np.int64, np.uint32, np.int32)))
    size = _call("distinct", keys, keys.size, table, table.size, *found)
    return Distinct(found.keys[:size], found.counts[:size], found.numbers)


class KeyIndex:
    """Maps keys to numbers that are not negative."""

    def __init__(self, room: int = 0) -> None:
        self._handle = _allocating("index_new")
        weakref.finalize(self, _call, "index_free", self._handle).atexit = False
        _allocating("index_reserve", self._handle, room)

    def __len__(self) -> int:
        return _call("index_size", self._handle)

    def find(self, keys: np.ndarray) -> np.ndarray:
        """Each key's number, or ABSENT."""
        keys = _int64s(keys)
        values = np.empty(keys.size, np.int64)
        _call("index_find", self._handle, keys, keys.size, values)
        return values

    def set(self, keys: np.ndarray, values: np.ndarray | int) -> None:
        """ABSENT erases a key."""
        keys = _int64s(keys)
        values = np.full(keys.size, values, np.int64)
        _allocating("index_set", self._handle, keys, keys.size, values)


class Clock:
    """Chooses the slots of a cache whose rows have to go."""

    def __init__(self, num_slots: int, highest_score: int) -> None:
        # The last entries stand for ABSENT, which then need not be filtered out.
        self._scores = np.zeros(num_slots + 1, np.uint8)
        self._marks = np.zeros(num_slots + 1, np.uint8)
        self._size = num_slots
        self._highest_score = np.uint8(highest_score)
        self._mark, self._hand, self.num_unprotected = 1, 0, num_slots

    def use(self, slots: np.ndarray) -> None:
        if self._highest_score == 1:
            self._scores[slots] = 1
        else:
            self._scores[slots] = np.minimum(self._scores[slots] + 1, self._highest_score)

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
        slots, marks, limit = _int64s(slots), self._marks, self.num_unprotected - leaving
        self.num_unprotected -= _call(
            "mark_slots", marks, self._size, self._mark, slots, slots.size, limit
        )

    def choose(self, count: int) -> np.ndarray:
        if count > self.num_unprotected:
            raise ValueError(f"{count} slots are needed, but only {self.num_unprotected} are left.")
        chosen, marks = np.empty(count, np.int64), self._marks
        self._hand = _call(
            "choose_slots", self._scores, marks, self._size, self._mark, self._hand, chosen, count
        )
        self.num_unprotected -= count
        return chosen


class RecordMap:
    """Records by key. Each is marked as changed or not, and as recently used or not."""

    def __init__(self) -> None:
        self._handle = _allocating("records_new")
        weakref.finalize(self, _call, "records_free", self._handle).atexit = False

    def __len__(self) -> int:
        return _call("records_size", self._handle)

    @property
    def nbytes(self) -> int:
        return _call("records_bytes", self._handle)

    def get(self, keys: np.ndarray, width: int, *, is_use: bool = False) -> Records:
        found = Records.empty(_int64s(keys), width)
        _call(
            "records_get", self._handle, found.keys, found.size, found.data, width, found.lengths,
            is_use,
        )  # fmt: skip
        return found

    def put(self, records: Records, *, is_change: bool = True) -> None:
        keys, data = _int64s(records.keys), np.ascontiguousarray(records.data, np.uint8)
        lengths, width = np.ascontiguousarray(records.lengths, np.int32), data.shape[1]
        if not keys.size == len(data) == lengths.size or ((lengths < 0) | (lengths > width)).any():
            raise ValueError("the records' keys, data and lengths do not fit together.")
        _allocating("records_put", self._handle, keys, keys.size, data, width, lengths, is_change)

    def keys(self, *, only_changed: bool = False) -> np.ndarray:
        keys = np.empty(len(self), np.int64)
        return keys[: _call("records_keys", self._handle, only_changed, keys)]

    def coldest(self, nbytes: int, limit: int) -> tuple[np.ndarray, np.ndarray]:
        """Up to `limit` keys whose records take `nbytes`, and which of them are changed."""
        keys, is_changed = np.empty(limit, np.int64), np.empty(limit, bool)
        size = _call("records_coldest", self._handle, nbytes, limit, keys, is_changed)
        return keys[:size], is_changed[:size]
