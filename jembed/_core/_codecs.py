"""Turns rows of floats into quantized rows, and back. `_float8.py` has those with float codes."""

import functools
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jembed._core import _float8
from jembed._core._kernel_types import Codec

_FBGEMM_ALIGNMENTS = (1, 4, 8, 16)


def encode(rows: ArrayLike, codec: Codec) -> Array:
    """Float [..., width] as uint8 [..., row_bytes]. A row's integer codes span its own range.

    On a CPU the bytes are those of PyTorch's `embedding_bag_byte_prepack` and
    `embedding_bag_4bit_prepack`. A constant row comes back exactly with 8 bits, and to within
    float16's rounding with 4. A row that the format cannot hold decodes to NaN in every column,
    where PyTorch's bytes are arbitrary; `holds` finds such rows.
    """
    values = jnp.asarray(rows).astype(np.float32)
    if values.shape[-1:] != (codec.width,):
        raise ValueError(f"rows of the shape {values.shape} do not have {codec.width} columns.")
    if codec.is_float:
        return _float8.encode(values, codec)
    scale, bias, steps_per_unit, is_held = _grid(values, codec)
    steps = jnp.round((values - bias.astype(np.float32)) * steps_per_unit)
    codes = jnp.where(is_held, jnp.clip(steps, 0, 2**codec.bits - 1), 0).astype(np.uint8)
    codes = _to_bytes(codes, codec)
    ends = [jnp.where(is_held, each, np.nan)[..., 0] for each in (scale, bias)]
    return jnp.concatenate([codes, *(lax.bitcast_convert_type(x, np.uint8) for x in ends)], -1)


def holds(rows: ArrayLike, codec: Codec) -> Array:
    """Whether each row can be encoded.

    Its values must be finite, and so must their range in float32. With 4 bits, its least value and
    a fifteenth of its range must also fit in float16, which ends at 65,504.
    Float codes end at about 3e38.
    """
    values = jnp.asarray(rows).astype(np.float32)
    return _float8.holds(values, codec) if codec.is_float else _grid(values, codec)[-1][..., 0]


def decode(packed: ArrayLike, codec: Codec) -> Array:
    """uint8 [..., row_bytes] as float32 [..., width]."""
    packed = jnp.asarray(packed)
    codec.check(packed)
    if codec.is_float:
        return _float8.decode(packed, codec)
    codes, ends = jnp.split(packed, [codec.code_bytes], axis=-1)
    codes = _to_codes(codes, codec)
    # A bitcast to a wider type cannot be exported with a symbolic batch size.
    size = codec.scale_dtype.itemsize
    ends = ends.reshape(*ends.shape[:-1], 2, size).astype(f"u{size}")
    words = functools.reduce(jnp.bitwise_or, (ends[..., i] << 8 * i for i in range(size)))
    ends = lax.bitcast_convert_type(words, codec.scale_dtype).astype(np.float32)
    return ends[..., :1] * codes.astype(np.float32) + ends[..., 1:]


def cut_columns(packed: Any, codec: Codec, count: int) -> Any:
    """Each row as `count` narrower ones side by side, with copies of its scales and its bias."""
    if count == 1:
        return packed
    xp, part = _namespace(packed), codec.part(count)
    if codec.is_float:
        return _float8.cut_columns(xp, packed, codec, count)
    codes = _to_codes(packed[:, : codec.code_bytes], codec).reshape(-1, count, part.width)
    ends = xp.repeat(packed[:, None, codec.code_bytes :], count, axis=1)
    return xp.concatenate([_to_bytes(codes, part), ends], -1).reshape(-1, count * part.row_bytes)


def join_columns(packed: Any, codec: Codec, count: int) -> Any:
    """The inverse of `cut_columns`."""
    if count == 1:
        return packed
    if codec.is_float:
        return _float8.join_columns(_namespace(packed), packed, codec, count)
    part = codec.part(count)
    parts = packed.reshape(-1, count, part.row_bytes)
    codes = _to_codes(parts[..., : part.code_bytes], part).reshape(-1, codec.width)
    ends = parts[:, 0, part.code_bytes :]
    return _namespace(packed).concatenate([_to_bytes(codes, codec), ends], -1)


def _namespace(array: Any) -> Any:
    return jnp if isinstance(array, Array) else np


def _to_bytes(codes: Any, codec: Codec) -> Any:
    if codec.bits == 8:
        return codes
    codes = _namespace(codes).pad(codes, [(0, 0)] * (codes.ndim - 1) + [(0, codec.width % 2)])
    return codes[..., ::2] | (codes[..., 1::2] << np.uint8(4))


def _to_codes(data: Any, codec: Codec) -> Any:
    if codec.bits == 8:
        return data
    nibbles = _namespace(data).stack([data & np.uint8(15), data >> np.uint8(4)], axis=-1)
    return nibbles.reshape(*data.shape[:-1], 2 * codec.code_bytes)[..., : codec.width]


def fbgemm_paddings(num_bytes: int) -> set[int]:
    """A row's size with each padding that FBGEMM may add."""
    return {-(-num_bytes // step) * step for step in _FBGEMM_ALIGNMENTS}


def from_fbgemm(rows: np.ndarray, codec: Codec) -> np.ndarray:
    """FBGEMM's inference rows in PyTorch's layout, with the same values."""
    if rows.shape[1] not in fbgemm_paddings(codec.code_bytes + 4):
        raise ValueError(
            f"FBGEMM's {codec.bits}-bit rows of width {codec.width:,} have {codec.code_bytes + 4:,}"
            f" bytes and some padding, but these have {rows.shape[1]:,}."
        )
    ends = np.ascontiguousarray(rows[:, :4]).view("<f2").astype(codec.scale_dtype)
    return np.hstack([rows[:, 4 : 4 + codec.code_bytes], ends.view(np.uint8)])


def _grid(values: Array, codec: Codec) -> tuple[Array, Array, Array, Array]:
    """Each row's stored scale and bias, the scale's inverse, and whether all that is finite."""
    # Without the barriers, XLA multiplies in place of dividing and may skip a cast to float16.
    exactly = lax.optimization_barrier
    top = exactly(jnp.full((*values.shape[:-1], 1), 2**codec.bits - 1, np.float32))
    bias = exactly(values.min(axis=-1, keepdims=True).astype(codec.scale_dtype))
    span = values.max(axis=-1, keepdims=True) - bias.astype(np.float32)
    scale = exactly((span / top).astype(codec.scale_dtype))
    if codec.bits == 8:
        inverse = top / (span + np.float32(1e-8))
    else:
        scale = jnp.where(scale == 0, 1, scale)
        inverse = 1 / scale.astype(np.float32)
    is_finite = jnp.isfinite(values).all(axis=-1, keepdims=True)
    return scale, bias, inverse, is_finite & jnp.isfinite(scale) & jnp.isfinite(bias)
