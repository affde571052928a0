"""Stochastic rounding to 16 bits. cpu_kernels/loops/vectors.h draws the same bits."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

_SMALLEST_NORMAL_FLOAT16 = 2.0**-14


def mix(bits: Array) -> Array:
    """MurmurHash3's 32-bit finalizer."""
    bits = (bits ^ (bits >> np.uint32(16))) * np.uint32(0x85EBCA6B)
    bits = (bits ^ (bits >> np.uint32(13))) * np.uint32(0xC2B2AE35)
    return bits ^ (bits >> np.uint32(16))


def round_stochastically(
    values: Array, dtype: DTypeLike, seed: Array, rows: Array, columns: Array
) -> Array:
    """Rounds float32 `values` up or down to a 16-bit `dtype`, so that the mean is exact.

    The outcome depends only on the uint32 `seed` and on each value's uint32 row and column. A
    row's noise is the high bits of a progression with a random start and a random step. That makes
    any two columns independent, for one multiplication each.
    """
    start = mix(seed ^ rows)
    noise = start + columns * mix(start + np.uint32(0x9E3779B9))
    if np.dtype(dtype) == jnp.bfloat16:
        rounded = _carry_and_cut(values, noise, dropped_bits=16)
    else:
        # Subnormals are spaced like the smallest normal numbers, so they are rounded among those.
        smallest = np.float32(_SMALLEST_NORMAL_FLOAT16)
        lift = jnp.where(values < 0, -smallest, smallest)
        lift = jnp.where(jnp.abs(values) < smallest, lift, np.float32(0))
        rounded = _carry_and_cut(values + lift, noise, dropped_bits=13) - lift
    return jnp.where(values == values, rounded, values).astype(dtype)


def _carry_and_cut(values: Array, noise: Array, dropped_bits: int) -> Array:
    bits = lax.bitcast_convert_type(values, jnp.uint32) + (noise >> np.uint32(32 - dropped_bits))
    return lax.bitcast_convert_type(bits & np.uint32(2**32 - 2**dropped_bits), jnp.float32)
