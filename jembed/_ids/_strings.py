"""Hashes strings to 64-bit keys, from lists, NumPy, pandas and Arrow."""

import itertools
import sys
import uuid
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from jembed._ids import _arrow
from jembed._system import _host_library


class Hashed(NamedTuple):
    keys: np.ndarray
    """Flat, with any value for a missing string."""
    is_missing: np.ndarray | None
    lengths: np.ndarray | None
    """Of each bag, with its missing strings. None if the strings came flat."""


def hash_strings(strings: Any) -> Hashed:
    is_one = isinstance(strings, str | bytes) or getattr(strings, "ndim", 1) == 0
    if is_one or isinstance(strings, Mapping | set) or hasattr(strings, "columns"):
        raise TypeError(
            f"strings is a {type(strings).__name__}, but must be one list or column of strings, or"
            " of lists of them."
        )
    column = as_arrow(strings)
    return _of_lists(_as_list(strings)) if column is None else _of_arrow(column)


def as_arrow(column: Any) -> Any:
    """None unless Arrow can read it as it is."""
    if hasattr(column, "infer_objects"):  # Only some of pandas's columns are Arrow's.
        is_arrow = hasattr(getattr(column, "array", None), "__arrow_array__")
        return column.array.__arrow_array__() if is_arrow and "pyarrow" in sys.modules else None
    is_arrow = hasattr(column, "__arrow_c_stream__") or hasattr(column, "__arrow_c_array__")
    return column if is_arrow else None


def _as_list(items: Any) -> list:
    return items.tolist() if hasattr(items, "tolist") else list(items)


def _of_arrow(column: Any) -> Hashed:
    import pyarrow as pa

    column, lengths = _arrow.flatten(column, "the strings")
    if column.null_count == len(column):
        column = pa.nulls(len(column), pa.large_binary())
    elif not any(name in str(column.type).partition("<")[0] for name in ("string", "binary")):
        raise _not_a_string(f"the column holds {column.type}")
    keys, start = np.empty(len(column), np.int64), 0
    for chunk in getattr(column, "chunks", [column]):
        if len(chunk):
            _, offsets, data = (chunk := chunk.cast(pa.large_binary())).buffers()
            bounds = np.frombuffer(offsets, np.int64, len(chunk) + 1, 8 * chunk.offset)
            _hash(data or b"", bounds, keys[start : start + len(chunk)])
            start += len(chunk)
    is_missing = column.is_null().to_numpy(zero_copy_only=False) if column.null_count else None
    return Hashed(keys, is_missing, lengths)


def flatten_lists(items: list, what: str) -> tuple[list, np.ndarray | None]:
    """The plain items, and each list's length if they came in lists. A missing list is empty."""
    if not _is_bag(next((item for item in items if not is_missing_item(item)), "")):
        return items, None
    for item in (item for item in items if not _is_bag(item) and not is_missing_item(item)):
        raise TypeError(f"{what} holds both lists and {item!r}. Put that in a list too.")
    bags = [_as_list(item) if _is_bag(item) else [] for item in items]
    lengths = np.fromiter(map(len, bags), np.int64, len(bags))
    return list(itertools.chain.from_iterable(bags)), lengths


def _of_lists(items: list) -> Hashed:
    items, lengths = flatten_lists(items, "strings")
    is_missing = np.zeros(len(items), bool)

    def other(place: int, item: Any) -> bytes:
        if isinstance(item, bytes):
            return item
        if isinstance(item, uuid.UUID):
            return item.bytes
        if not is_missing_item(item):
            raise _not_a_string(f"one is {item!r}")
        is_missing[place] = True
        return b""

    data = [x.encode() if isinstance(x, str) else other(i, x) for i, x in enumerate(items)]
    bounds = np.zeros(len(data) + 1, np.int64)
    np.cumsum(np.fromiter(map(len, data), np.int64, len(data)), out=bounds[1:])
    _hash(b"".join(data), bounds, keys := np.empty(len(data), np.int64))
    return Hashed(keys, is_missing if is_missing.any() else None, lengths)


def _is_bag(item: Any) -> bool:
    return isinstance(item, list | tuple) or getattr(item, "ndim", 0) > 0


def is_missing_item(item: Any) -> bool:
    if isinstance(item, float | np.floating):
        return bool(np.isnan(item))
    return item is None or item is getattr(sys.modules.get("pandas"), "NA", None)


def _not_a_string(cause: str) -> TypeError:
    return TypeError(
        f"the keys must be strings or bytes, but {cause}. Integers are keys already, so give them"
        " to Keys, or make them strings."
    )


def _hash(data: Any, bounds: np.ndarray, keys: np.ndarray) -> None:
    text, bounds = np.frombuffer(data, np.uint8), np.require(bounds, requirements="A")
    if not _host_library.call("hash_strings", text, text.size, bounds, keys.size, keys):
        raise ValueError("the Arrow column's offsets lie outside its data, so it is damaged.")
