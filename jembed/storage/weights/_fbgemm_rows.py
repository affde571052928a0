"""Reads the bytes of FBGEMM's inference tables, which do not say what type their rows have."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from jembed._core import _codecs
from jembed._core._kernel_types import Codec
from jembed.storage.weights._stored_arrays import StoredArray

_BYTES_AT_ONCE = 16 << 20
_ROWS_SAMPLED = 4096


class _RowType(NamedTuple):
    name: str
    bits: int

    @property
    def has_codes(self) -> bool:
        return self.name.startswith("INT")

    def num_bytes(self, width: int) -> int:
        """Without padding. Codes follow a float16 scale and a float16 bias."""
        return -(-width * self.bits // 8) + 4 * self.has_codes


_CODES = {bits: _RowType(f"INT{bits}", bits) for bits in (8, 4, 2)}
_FP8 = _RowType("FP8", 8)
_TYPES = (*_CODES.values(), _RowType("FP16", 16), _RowType("FP32", 32), _FP8)
_FP8_VALUES = np.arange(256, dtype=np.uint8).view(jnp.float8_e4m3fn).astype(np.float32)
_FP8_VALUES[[127, 255]] = 480, -480  # FBGEMM has no code for NaN.


def converted(array: StoredArray, width: int, what: str, is_fp8: bool) -> StoredArray | None:
    """The rows as floats or in PyTorch's layout. None if no type of row has their size."""
    possible = [_FP8] if is_fp8 else _TYPES if array.bits is None else [_CODES[array.bits]]
    types = [
        each
        for each in possible
        if array.shape[1] in _codecs.fbgemm_paddings(each.num_bytes(width))
        and (each.bits != 2 or width % 4 == 0)
    ]
    if not types:
        return None
    row_type = types[0] if len(types) == 1 else _tell_apart(array, types, width, what)
    if row_type == _FP8 and not is_fp8:
        raise ValueError(
            f"{what} seems to hold FP8 rows, whose exponent's size and bias are not stored. If"
            " those are FBGEMM's default of 4 and 7, pass fused='fbgemm_fp8'. Otherwise convert the"
            " rows to floats first."
        )
    if next(array.blocks(_ROWS_SAMPLED), np.zeros((0, 0)))[:, row_type.num_bytes(width) :].any():
        raise ValueError(
            f"{what} would be read as {row_type.name} rows of width {width:,}, but has bytes after"
            " those that are not FBGEMM's padding of zeros. Check the table's features. If they are"
            f" right, cut the array to its first {row_type.num_bytes(width):,} columns."
        )
    if is_fp8:
        return _mapped(array, width, _FP8_VALUES.dtype, lambda rows: _FP8_VALUES[rows[:, :width]])
    if not row_type.has_codes:
        dtype = np.dtype(f"<f{row_type.bits // 8}")
        return _mapped(array, width, dtype, lambda rows: _floats(rows, row_type, width))
    codec = Codec(max(row_type.bits, 4), width)

    def convert(rows: np.ndarray) -> np.ndarray:
        rows = rows[:, : row_type.num_bytes(width)]
        return _codecs.from_fbgemm(_with_four_bits(rows) if row_type.bits == 2 else rows, codec)

    return _mapped(array, codec.row_bytes, np.dtype(np.uint8), convert)


def joined(
    codes: StoredArray, scales: StoredArray, biases: StoredArray, width: int, what: str
) -> StoredArray:
    """Whole rows from the three arrays into which TorchRec can split them."""
    num_rows, num_bytes = codes.shape
    possible = _CODES if codes.bits is None else [codes.bits]
    bits = next((bits for bits in possible if width * bits == 8 * num_bytes), None)
    ends = (np.ascontiguousarray(each.whole()) for each in (scales, biases))
    halves = [each.reshape(-1).view(np.uint8) for each in ends]
    if bits is None or any(each.size != 2 * num_rows for each in halves):
        raise ValueError(
            f"{what} should have {width:,} codes of 8, 4 or 2 bits in a row, beside a float16 scale"
            " and a float16 bias. Check the table's features."
        )
    heads = np.hstack([each.reshape(-1, 2) for each in halves])

    def stream(size: int) -> Iterator[np.ndarray]:
        for number, rows in enumerate(codes.blocks(size)):
            yield np.hstack([heads[number * size : (number + 1) * size], rows])

    def whole() -> np.ndarray:
        return np.hstack([heads, codes.whole()])

    return StoredArray((num_rows, num_bytes + 4), codes.dtype, whole, stream, "fbgemm", bits)


def _tell_apart(array: StoredArray, types: list[_RowType], width: int, what: str) -> _RowType:
    """FBGEMM pads with zeros, so the last byte that any row uses says where the rows end."""
    used, no_floats, has_negative_scale = 0, set(), False
    for rows in array.blocks(max(_BYTES_AT_ONCE // array.shape[1], 1)):
        used = max(used, int(np.flatnonzero(rows.any(axis=0)).max(initial=-1)) + 1)
        has_negative_scale |= bool((rows[:, 1] >= 128).any())
        for each in types:
            if each.bits > 8 and not np.isfinite(_floats(rows, each, width)).all():
                no_floats.add(each)
    possible = [each for each in types if each not in no_floats]
    if used <= 4:  # Constant rows have only a bias.
        possible = [each for each in possible if each != _FP8]
    if holding := [each for each in possible if each.num_bytes(width) >= used]:
        least = min(each.num_bytes(width) for each in holding)
        possible = [each for each in holding if each.num_bytes(width) == least]
    if not (has_negative_scale and holding):  # No quantizer makes one.
        possible = [each for each in possible if each != _FP8] or possible
    if len(possible) != 1:
        raise ValueError(
            f"the rows of {what} could be {' or '.join(each.name for each in possible or types)}."
            " Pass floats as floats, as with rows.view(np.float16), and FP8 rows with"
            " fused='fbgemm_fp8'. Read integer codes with QuantizedTable.from_fbgemm."
        )
    return possible[0]


def _floats(rows: np.ndarray, row_type: _RowType, width: int) -> np.ndarray:
    unpadded = np.ascontiguousarray(rows[:, : row_type.num_bytes(width)])
    return unpadded.view(f"<f{row_type.bits // 8}")


def _with_four_bits(rows: np.ndarray) -> np.ndarray:
    """INT2 rows as INT4 rows of the same values. A byte's first column is in its lowest bits."""
    pairs = np.stack([rows[:, 4:] & 15, rows[:, 4:] >> 4], axis=-1).reshape(len(rows), -1)
    return np.hstack([rows[:, :4], (pairs & 3) | (pairs >> 2 << 4)])


def _mapped(
    array: StoredArray, width: int, dtype: np.dtype, convert: Callable[[np.ndarray], np.ndarray]
) -> StoredArray:
    return StoredArray(
        (array.shape[0], width),
        dtype,
        lambda: convert(array.whole()),
        lambda size: map(convert, array.blocks(size)),
        "pytorch",
    )
