"""Calls the functions of libjembed_host.so, without the GIL."""

import ctypes
import functools
import weakref
from typing import Any

import numpy as np

from jembed._system._libraries import find

NO_MEMORY = "the host has no memory left for an offloaded table's keys and rows."

_FILE_NAME = "libjembed_host.so"
_TYPES: dict[str, Any] = {
    "p": ctypes.c_void_p,
    "i": ctypes.c_int64,
    "b": ctypes.c_bool,
    "u": ctypes.c_uint8,
}
_SIGNATURES = {
    "distinct": ("pippp", "i"),
    "take": ("pipip", None),
    "index_new": ("", "p"),
    "index_free": ("p", None),
    "index_size": ("p", "i"),
    "index_reserve": ("pi", "b"),
    "index_find": ("ppip", None),
    "index_set": ("ppip", "b"),
    "array_find": ("pipip", None),
    "array_set": ("pipip", "i"),
    "count_slots": ("pppippiii", "i"),
    "missing_ids": ("pipip", "i"),
    "count_ids": ("pipii", "i"),
    "use_slots": ("piupi", None),
    "mark_slots": ("piupii", "i"),
    "choose_slots": ("ppiuipi", "i"),
    "records_new": ("", "p"),
    "records_free": ("p", None),
    "records_size": ("p", "i"),
    "records_bytes": ("p", "i"),
    "records_count": ("pi", "i"),
    "records_get": ("ppipipb", None),
    "records_put": ("ppipipb", "b"),
    "records_keys": ("pbp", "i"),
    "records_coldest": ("piipp", "i"),
    "places_new": ("", "p"),
    "places_free": ("p", None),
    "places_reserve": ("pi", "b"),
    "places_set": ("ppppi", "b"),
    "files_get": ("ppppipipp", None),
    "files_read": ("ppppipipp", None),
    "files_append": ("ippippip", None),
    "hash_strings": ("pipip", "b"),
    "fingerprints": ("piiippp", None),
}


@functools.cache
def is_built() -> bool:
    return find(_FILE_NAME) is not None


@functools.cache
def _functions() -> dict[str, Any]:
    path = find(_FILE_NAME)
    if path is None:
        raise ImportError(
            "offloaded tables and Keys.from_strings need jembed's C++, but jembed was installed"
            " without a C++ compiler. Install GCC or Clang, then reinstall jembed."
        )
    library = ctypes.CDLL(str(path))
    try:
        functions = {name: library[f"jembed_{name}"] for name in _SIGNATURES}
    except AttributeError:
        raise ImportError(f"{path} is from another release. Reinstall jembed.") from None
    for name, (arguments, result) in _SIGNATURES.items():
        functions[name].argtypes = [_TYPES[letter] for letter in arguments]
        functions[name].restype = _TYPES[result] if result else None
    return functions


def call(name: str, *arguments: Any) -> Any:
    return _functions()[name](
        *[each.ctypes.data if isinstance(each, np.ndarray) else each for each in arguments]
    )


def allocating(name: str, *arguments: Any) -> Any:
    if not (result := call(name, *arguments)):
        raise MemoryError(NO_MEMORY)
    return result


def int64s(values: Any) -> np.ndarray:
    return np.ascontiguousarray(values, np.int64).reshape(-1)


class HostObject:
    """A new C++ object of one kind, at the address `handle`, which is freed with this one."""

    def __init__(self, kind: str) -> None:
        self.handle = allocating(f"{kind}_new")
        weakref.finalize(self, call, f"{kind}_free", self.handle).atexit = False
