"""Rounds sizes up, since each shape is a compilation."""

from typing import Any

import numpy as np


def rounded_up(size: int, smallest: int = 64) -> int:
    """A power of two. There are few of those, so few programs are compiled."""
    return max(smallest, 1 << (size - 1).bit_length())


def padded_size(size: int, smallest: int = 64, many: int = 1 << 16) -> int:
    """A power of two. Above `many`, where work counts for more, it adds at most a quarter."""
    power = rounded_up(size, smallest)
    step = power if size <= many else power // 8
    return -(-max(size, 1) // step) * step


def padded_to(array: np.ndarray, size: int, value: Any = 0) -> np.ndarray:
    """Along the first axis."""
    if len(array) == size:
        return array
    room = np.empty((size, *array.shape[1:]), array.dtype)
    room[: len(array)], room[len(array) :] = array, value
    return room


def padded_to_power_of_two(array: np.ndarray, value: int = 0) -> np.ndarray:
    return padded_to(array, rounded_up(len(array)), value)
