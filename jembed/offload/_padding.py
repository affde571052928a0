"""Host arrays in the few sizes that programs are compiled for."""

import math
from typing import Any

import numpy as np

from jembed._core._sizes import rounded_up

_SMALLEST = 256


def capacity_for(size: int) -> int:
    return rounded_up(size, _SMALLEST)


def room_for(size: int, row_shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    """It is not filled. It is aligned to 64 bytes, so that JAX need not copy it on a CPU."""
    shape = capacity_for(size), *row_shape
    nbytes = math.prod(shape) * np.dtype(dtype).itemsize
    buffer = np.empty(nbytes + 64, np.uint8)
    return buffer[-buffer.ctypes.data % 64 :][:nbytes].view(dtype).reshape(shape)


def padded(*arrays: np.ndarray, value: int = 0, dtype: Any = None) -> np.ndarray:
    """A copy of the arrays, one after the other, in a `room_for` them."""
    size, first = sum(map(len, arrays)), arrays[0]
    room = room_for(size, first.shape[1:], dtype or first.dtype)
    np.concatenate(arrays, out=room[:size], casting="unsafe")
    room[size:] = value
    return room


def halves_of(keys: np.ndarray) -> np.ndarray:
    """As uint32 [keys, 2], since JAX would cut 64 bits to 32."""
    return keys.view(np.uint32).reshape(-1, 2)
