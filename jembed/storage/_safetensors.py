"""The safetensors format: a header's length, the header in JSON, and the arrays' bytes.

The library of that name needs all of a file's arrays in memory to write it.
"""

import json
import math
from collections.abc import Mapping
from typing import IO, Any, NamedTuple

import jax.numpy as jnp
import numpy as np

_DTYPES = {
    "BOOL": np.dtype(bool),
    "BF16": np.dtype(jnp.bfloat16),
    "F8_E4M3": np.dtype(jnp.float8_e4m3fn),
    "F8_E8M0": np.dtype(jnp.float8_e8m0fnu),
    "F8_E5M2": np.dtype(jnp.float8_e5m2),
    **{f"F{8 * size}": np.dtype(f"<f{size}") for size in (2, 4, 8)},
    **{f"I{8 * size}": np.dtype(f"<i{size}") for size in (1, 2, 4, 8)},
    **{f"U{8 * size}": np.dtype(f"<u{size}") for size in (1, 2, 4, 8)},
}
_NAMES = {dtype: name for name, dtype in _DTYPES.items()}
_LONGEST_HEADER = 100_000_000


class Entry(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype | None
    """None for one that NumPy lacks."""
    start: int
    """Counted from the start of the file."""


def has_signature(start: bytes) -> bool:
    return start[8:9] == b"{" and int.from_bytes(start[:8], "little") <= _LONGEST_HEADER


def read_header(file: IO[bytes], size: int) -> tuple[dict[str, Entry], dict[str, str]]:
    """The arrays by name, and the metadata. Raises ValueError unless they fill the file exactly."""
    length = int.from_bytes(file.read(8), "little")
    if 8 + length > size:
        raise ValueError("it ends within its header")
    try:
        header = json.loads(file.read(length))
        metadata = dict(header.pop("__metadata__", None) or {})
        spans = sorted((each["data_offsets"], name) for name, each in header.items())
        entries, end = {}, 0
        for (start, stop), name in spans:
            shape, dtype = tuple(header[name]["shape"]), _DTYPES.get(header[name]["dtype"])
            fits = dtype is None or math.prod(shape) * dtype.itemsize == stop - start
            is_counted = all(type(n) is int and n >= 0 for n in (*shape, start, stop - start))
            if start != end or not fits or not is_counted:
                raise ValueError(f"{name!r} does not fit its place")
            entries[name], end = Entry(shape, dtype, 8 + length + start), stop
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise ValueError(f"its header is not valid ({error})") from error
    if 8 + length + end != size:
        raise ValueError(f"it has {size:,} bytes, but its header says {8 + length + end:,}")
    return entries, metadata


def make_header(
    arrays: Mapping[str, Any], metadata: Mapping[str, str] | None = None
) -> tuple[bytes, dict[str, int]]:
    """For what has a shape and a dtype. Also where each array starts, in the file's order."""
    header: dict[str, Any] = {"__metadata__": dict(metadata)} if metadata else {}
    starts, end = {}, 0
    # The widest go first, so that all are aligned.
    for name, array in sorted(arrays.items(), key=lambda item: -item[1].dtype.itemsize):
        starts[name], end = end, end + math.prod(array.shape) * array.dtype.itemsize
        header[name] = {
            "dtype": _NAMES[array.dtype],
            "shape": list(array.shape),
            "data_offsets": [starts[name], end],
        }
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    head = len(text).to_bytes(8, "little") + text
    return head, {name: len(head) + start for name, start in starts.items()}


def bytes_of(array: np.ndarray) -> memoryview:
    """Python's buffers do not know bfloat16."""
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
