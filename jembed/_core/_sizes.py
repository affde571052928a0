"""Rounds sizes up, since each shape is a compilation."""

import numpy as np


def rounded_up(size: int, smallest: int = 64) -> int:
    """A power of two. There are few of those, so few programs are compiled."""
    return max(smallest, 1 << (size - 1).bit_length())


def padded_to_power_of_two(array: np.ndarray, value: int = 0) -> np.ndarray:
    """Along the first axis, so that blocks of all sizes share a few compilations."""
    missing = rounded_up(len(array)) - len(array)
    widths = [(0, missing)] + [(0, 0)] * (array.ndim - 1)
    return np.pad(array, widths, constant_values=array.dtype.type(value)) if missing else array
