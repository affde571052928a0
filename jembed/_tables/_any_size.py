"""Lets calls outside `jit` share a few programs, whatever their sizes.

JAX compiles for each shape, and keeps the program. That holds even for a slice and for
`jnp.asarray`, so inputs are padded and results are cut on the host.
"""

import ctypes
import functools
import itertools
import math
import sys
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.sharding import NamedSharding, PartitionSpec

from jembed._core._inputs import as_array, is_traced

_SHAPES_BETWEEN_TRIMS = 32
_new_shapes = itertools.count(1)


def on_device(values: Any, what: str) -> Array:
    """As `jnp.asarray`."""
    if isinstance(array := as_array(values, what), Array):
        return array
    _note_shape(array.shape)
    return jax.device_put(array)


def trimmed(result: Array, batch: tuple[int, ...]) -> Array:
    """The first rows of the result for padded inputs, laid out as the `batch` was."""
    size, shape = math.prod(batch), (*batch, *result.shape[1:])
    if result.shape == shape:
        return result
    if is_traced(result) or not result.is_fully_replicated:
        return result[:size].reshape(shape)
    rows, where = np.asarray(result)[:size].reshape(shape), result.sharding
    if not result.committed:
        return on_device(rows, "rows")
    if isinstance(where, NamedSharding):
        where = where.update(spec=PartitionSpec())
    _note_shape(shape)
    return jax.make_array_from_callback(shape, where, lambda _: rows)


@functools.lru_cache(maxsize=2048)
def _note_shape(shape: tuple[int, ...]) -> None:
    """Now and then, gives the heap's free pages back to the system.

    JAX keeps a few small objects for each recent shape. With glibc, those end up between XLA's
    aligned buffers, whose room is then a little too small to be used again.
    """
    if next(_new_shapes) % _SHAPES_BETWEEN_TRIMS == 0 and sys.platform == "linux":
        getattr(ctypes.CDLL(None), "malloc_trim", lambda _: None)(ctypes.c_size_t(0))
