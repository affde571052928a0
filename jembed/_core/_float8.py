"""Turns rows of floats into float8 codes with a power of two for each group, and back."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jembed._core._kernel_types import GROUP, Codec

CODE = np.dtype(jnp.float8_e4m3fn)
_LARGEST_EXPONENT, _NOT_HELD = 246, 255


def encode(values: Array, codec: Codec) -> Array:
    """Each group gets the least scale at which none of its float32 values is clipped."""
    exponents = _exponents(values, codec)
    is_held = (exponents <= _LARGEST_EXPONENT).all(axis=-1, keepdims=True)
    scaled = values * _by_column(_power_of_two(254 - exponents), codec)
    codes = lax.bitcast_convert_type(_rounded(scaled).astype(CODE), np.uint8)
    exponents = jnp.where(is_held, exponents, _NOT_HELD).astype(np.uint8)
    return joined(jnp, jnp.where(is_held, codes, np.uint8(0)), exponents, codec)


def holds(values: Array, codec: Codec) -> Array:
    return (_exponents(values, codec) <= _LARGEST_EXPONENT).all(axis=-1)


def decode(packed: Array, codec: Codec) -> Array:
    """As the kernels do it. A code's bits, moved into a float16, are its value over 256."""
    codes, exponents = split(packed, codec)
    halves = (lax.bitcast_convert_type(codes, np.int8).astype(np.int16) << 7) & np.int16(~0x4000)
    values = lax.bitcast_convert_type(halves, np.float16).astype(np.float32)
    return values * _by_column(_power_of_two(exponents.astype(np.int32)) * 256, codec)


def split(packed: Any, codec: Codec) -> tuple[Any, Any]:
    """The bytes of the codes, and those of the scales."""
    return packed[..., : codec.width], packed[..., codec.width : codec.width + codec.num_groups]


def joined(xp: Any, codes: Any, exponents: Any, codec: Codec) -> Any:
    padding = codec.row_bytes - codec.width - codec.num_groups
    return xp.concatenate([codes, exponents, xp.zeros((*codes.shape[:-1], padding), "u1")], -1)


def cut_columns(xp: Any, packed: Any, codec: Codec, count: int) -> Any:
    part, (codes, exponents) = codec.part(count), split(packed, codec)
    groups = (np.arange(count)[:, None] * part.width // GROUP) + np.arange(part.num_groups)
    parts = joined(xp, codes.reshape(-1, count, part.width), exponents[:, groups], part)
    return parts.reshape(-1, count * part.row_bytes)


def join_columns(xp: Any, packed: Any, codec: Codec, count: int) -> Any:
    part = codec.part(count)
    codes, exponents = split(packed.reshape(-1, count, part.row_bytes), part)
    owners, columns = np.divmod(np.arange(codec.num_groups) * GROUP, part.width)
    return joined(xp, codes.reshape(-1, codec.width), exponents[:, owners, columns // GROUP], codec)


def _exponents(values: Array, codec: Codec) -> Array:
    """int32 [..., groups]. That of an infinity or a NaN is too large."""
    magnitudes = lax.bitcast_convert_type(values, np.int32) & 0x7FFF_FFFF
    padding = [(0, 0)] * (values.ndim - 1) + [(0, -codec.width % GROUP)]
    largest = jnp.pad(magnitudes, padding).reshape(*values.shape[:-1], codec.num_groups, GROUP)
    largest = largest.max(axis=-1)
    # The largest code is 1.75 × 2⁸. A scale below 2⁻¹²⁶ would be flushed to zero.
    return jnp.maximum((largest >> 23) - 8 + ((largest & 0x7F_FFFF) > 0x60_0000).astype("i4"), 1)


def _rounded(scaled: Array) -> Array:
    """To the nearest code. Some devices cast by way of float16, and so round twice."""
    exponents = jnp.maximum(lax.bitcast_convert_type(scaled, np.int32) >> 23 & 255, 127 - 6) - 3
    return jnp.round(scaled * _power_of_two(254 - exponents)) * _power_of_two(exponents)


def _power_of_two(exponents: Array) -> Array:
    return lax.bitcast_convert_type(exponents << 23, np.float32)


def _by_column(of_groups: Array, codec: Codec) -> Array:
    spread = jnp.broadcast_to(of_groups[..., None], (*of_groups.shape, GROUP))
    return spread.reshape(*of_groups.shape[:-1], codec.num_groups * GROUP)[..., : codec.width]
