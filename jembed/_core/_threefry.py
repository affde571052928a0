"""JAX's default random bits, computed so that XLA can fuse them into one loop.

On a CPU, JAX runs Threefry's rounds as a loop over whole arrays, which takes three to eight times
the result's memory. The rounds are unrolled here, and give the same bits.
"""

import math

import jax
import jax.extend.random
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_KEY_PARITY = np.uint32(0x1BD11BDA)


def _random_bits(key: Array, bit_width: int, shape: tuple[int, ...]) -> Array:
    with jax.enable_x64(True):
        return _bits_at(key, bit_width, lax.iota(np.uint64, math.prod(shape)).reshape(shape))


def bits_of_rows(key: Array, bit_width: int, width: int, rows: Array, columns: Array) -> Array:
    """Some rows and columns of what a key's data draws for a matrix that is `width` wide."""
    with jax.enable_x64(True):
        starts = rows.astype(np.uint64)[:, None] * np.uint64(width)
        return _bits_at(key, bit_width, starts + columns.astype(np.uint64)[None, :])


def first_counters(width: int, rows: Array) -> Array:
    """Those of some rows of such a matrix, as uint32 [rows, 2] with the low word first."""
    with jax.enable_x64(True):
        return lax.bitcast_convert_type(rows.astype(np.uint64) * np.uint64(width), np.uint32)


def fold_in(key: Array, number: Array) -> Array:
    """`jax.random.fold_in`, for a key's data and a uint32."""
    return jnp.stack(_threefry(key, jnp.zeros_like(number), number))


def _bits_at(key: Array, bit_width: int, counter: Array) -> Array:
    halves = (counter >> np.uint64(32)).astype(np.uint32), counter.astype(np.uint32)
    high, low = _threefry(key, *halves)
    if bit_width == 64:
        return (high.astype(np.uint64) << np.uint64(32)) | low.astype(np.uint64)
    return (high ^ low).astype(f"uint{bit_width}")


def _threefry(key: Array, high: Array, low: Array) -> tuple[Array, Array]:
    keys = (key[0], key[1], key[0] ^ key[1] ^ _KEY_PARITY)
    high, low = high + keys[0], low + keys[1]
    for block in range(1, 6):
        for rotation in _ROTATIONS[(block - 1) % 2]:
            high += low
            low = ((low << np.uint32(rotation)) | (low >> np.uint32(32 - rotation))) ^ high
        high += keys[block % 3]
        low += keys[(block + 1) % 3] + np.uint32(block)
    return high, low


_STANDARD = jax.extend.random.threefry_prng_impl
_UNROLLED = jax.extend.random.define_prng_impl(
    key_shape=_STANDARD.key_shape,
    seed=_STANDARD.seed,
    split=_STANDARD.split,
    fold_in=_STANDARD.fold_in,
    random_bits=_random_bits,  # type: ignore[arg-type]
    name="jembed_unrolled_threefry",
    tag="fry",
)


def fusable(key: Array) -> Array:
    """A key that draws what `key` does, with no temporary arrays."""
    is_typed = jnp.issubdtype(key.dtype, jax.dtypes.prng_key)
    typed = key if is_typed else jax.random.wrap_key_data(key)
    partitionable = jax.config.values["jax_threefry_partitionable"]
    if jax.random.key_impl(typed) != "threefry2x32" or not partitionable:
        return key
    return jax.random.wrap_key_data(jax.random.key_data(typed), impl=_UNROLLED)  # type: ignore[arg-type]
