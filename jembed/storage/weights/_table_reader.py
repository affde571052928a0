"""Reads one table's rows and their state from a source, as blocks."""

import dataclasses
from collections.abc import Iterator, Mapping

import jax.numpy as jnp
import numpy as np

from jembed._blocks import _precision
from jembed._blocks._table_rows import ROWS, Block, Spec
from jembed._core._kernel_types import Codec
from jembed.storage.weights import _fbgemm_rows, _float8_rows, _virtual_keys
from jembed.storage.weights._names import Arrays, readable
from jembed.storage.weights._state_names import holds_squares
from jembed.storage.weights._stored_arrays import StoredArray

_SCALES, _BIASES = "_qscale", "_qbias"
"""TorchRec can keep these apart from the codes."""


class Reader:
    """`key` names the array of the rows, and `state` that of each field of the state."""

    def __init__(
        self,
        name: str,
        spec: Spec,
        arrays: Arrays,
        key: str,
        fused: str | None,
        state: Mapping[str, str],
    ) -> None:
        self._name, self._target, self._array = name, spec, readable(arrays, key)
        self._what = f"{key!r}" if key else "the array"
        self._fused = self._array.fused or fused
        self._keys = self._read_keys(arrays, key)
        if _float8_rows.is_float8(self._array):
            self._array = _float8_rows.with_scales(arrays, key)
        elif self._array.dtype == np.uint8 and len(self._array.shape) == 2:
            ends = key + _SCALES, key + _BIASES
            self._convert_fbgemms(*(readable(arrays, n) if n in arrays else None for n in ends))
        self._source = dataclasses.replace(spec, precision=self._find_precision())
        self._state = {field: (own, readable(arrays, own)) for field, own in state.items()}
        for field, (own, array) in self._state.items():
            check_fits_slot(own, array, self._array.shape[0], spec, field, name)

    def blocks(self) -> Iterator[Block]:
        start, codec, size = 0, self._source.codec, self._target.rows_per_block
        state = [array.blocks(size) for _, array in self._state.values()]
        for rows, *slots in zip(self._array.blocks(size), *state, strict=True):
            own = slice(start, start := start + len(rows))
            arrays = dict(zip(self._state, map(self._as_slot, self._state, slots), strict=True))
            arrays[ROWS] = rows.astype(rows.dtype.newbyteorder("="), copy=False)
            if self._keys is None:
                block = Block(np.arange(own.start, own.stop), arrays)
            else:
                block = Block(self._keys.keys[own], arrays).select(self._keys.is_taken[own])
            if block.ids.size:
                if codec is not None:
                    self._check_scales(block.arrays[ROWS], block.ids, codec)
                yield _precision.convert(block, self._source, self._target, self._what)

    def _as_slot(self, field: str, values: np.ndarray) -> np.ndarray:
        shape, dtype = self._target.state[field]
        if holds_squares(field) and (values < 0).any():
            raise ValueError(
                f"{self._state[field][0]!r} has negative values, so it is not the sum or the mean"
                f" of squares that table {self._name!r} needs. Was it trained with another rule?"
            )
        return values.astype(dtype, copy=False).reshape(-1, *shape)

    def _read_keys(self, arrays: Arrays, key: str) -> _virtual_keys.RowKeys | None:
        name, is_virtual = _virtual_keys.name_of_keys(arrays, key), self._target.num_rows is None
        if name is None and is_virtual:
            wanted = key + _virtual_keys.KEYS
            raise ValueError(f"table {self._name!r} is virtual, so it needs keys in {wanted!r}.")
        if name is not None and not is_virtual:
            raise ValueError(
                f"{self._what} has keys in {name!r}, but table {self._name!r} is not virtual. Give"
                " it num_embeddings=None."
            )
        return None if name is None else _virtual_keys.read_keys(arrays, name)

    def _convert_fbgemms(self, scales: StoredArray | None, biases: StoredArray | None) -> None:
        array, width = self._array, self._target.features
        if scales is not None and biases is not None:
            array = _fbgemm_rows.joined(array, scales, biases, width, self._what)
            self._fused = "fbgemm"
        if self._fused in ("fbgemm", "fbgemm_fp8") and array.shape[0] == self._num_rows:
            is_fp8 = self._fused == "fbgemm_fp8"
            self._array = _fbgemm_rows.converted(array, width, self._what, is_fp8) or array

    @property
    def _num_rows(self) -> int | None:
        return self._target.num_rows if self._keys is None else self._keys.keys.size

    def _find_precision(self) -> str:
        shape, dtype, target = self._array.shape, self._array.dtype, self._target
        num_rows = self._num_rows
        if dtype == np.uint8 and len(shape) == 2 and shape[0] == num_rows:
            if self._fused is None:
                raise ValueError(
                    f"{self._what} holds bytes. If those are quantized rows, pass fused='pytorch'"
                    " (codes, scale, bias) or fused='fbgemm' (scale, bias, codes; TorchRec's too)."
                )
            if "pytorch" in (self._fused, self._array.fused):
                for bits in (8, 4):
                    if shape[1] == Codec(bits, target.features).row_bytes:
                        return f"int{bits}"
        is_float = dtype is not None and jnp.issubdtype(dtype.newbyteorder("="), jnp.floating)
        if is_float and shape == (num_rows, target.features):
            return np.dtype(dtype).name
        raise ValueError(
            f"{self._what} is {dtype or 'of a type that cannot be read'} {list(shape)}, which does"
            f" not fit table {self._name!r} ({target})."
        )

    def _check_scales(self, rows: np.ndarray, ids: np.ndarray, codec: Codec) -> None:
        ends = np.ascontiguousarray(rows[:, codec.code_bytes :]).view(codec.scale_dtype)
        if not (is_finite := np.isfinite(ends).all(axis=1)).all():
            raise ValueError(
                f"row {ids[is_finite.argmin()]:,} of {self._what} has a scale or a bias that is not"
                f" finite. Is fused={self._fused!r} its layout?"
            )


def check_fits_slot(
    key: str, array: StoredArray, num_rows: int, spec: Spec, field: str, name: str
) -> None:
    """A row-wise slot may be a column, as in TorchRec's `RowWiseAdagrad`."""
    shape, dtype = (num_rows, *spec.state[field].shape), array.dtype
    is_float = dtype is not None and jnp.issubdtype(dtype.newbyteorder("="), jnp.floating)
    if not is_float or array.shape not in (shape, shape + (1,) * (len(shape) == 1)):
        raise ValueError(
            f"{key!r} is {dtype} {list(array.shape)}, but the slot {field.partition('.')[2]!r} of"
            f" table {name!r} is floats of {list(shape)}. Use the rule that made that state. If it"
            " is row-wise and its table's columns were sharded, average the shards' states first."
        )
