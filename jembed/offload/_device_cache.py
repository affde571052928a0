"""Moves records between the host and the arrays of a cache: its rows, their state and their tags.

Rows are taken out and put in by separate programs, since one that did both would copy the cache.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array, lax
from jax.sharding import PartitionSpec

from jembed._core._kernel_types import NO_ROW
from jembed._core._values import value_of
from jembed._kernels._implementations import Implementation
from jembed._kernels._xla_kernels import put, take
from jembed._primitives._update_primitives import set_rows
from jembed.offload._first_values import padded
from jembed.offload._format import HEADER_BYTES, RecordFormat
from jembed.sharding._mapping import dependency_token, per_shard, spec_of, to_host
from jembed.sharding._rows import local_route
from jembed.sharding._shard_layout import ShardLayout
from jembed.sharding._sharded_table import stored_array


class CacheVariable(nnx.Variable):
    """Describes the rows that are in a cache at the moment, so checkpoints leave it out."""


@dataclasses.dataclass(frozen=True)
class _Kind:
    """All that is static about a cache."""

    format: RecordFormat
    layout: ShardLayout | None
    implementation: Implementation | None


@dataclasses.dataclass
class DeviceCache:
    """The variables of one table's cache.

    Attributes:
        state: the optimizer's, one for each column of `format.state`.
        tags: the optimizer's too. A 16-bit row's stochastic rounding follows from its tag.
    """

    param: nnx.Variable
    format: RecordFormat
    implementation: Implementation | None
    state: Sequence[nnx.Variable] = ()
    tags: nnx.Variable | None = None

    @property
    def variables(self) -> list[nnx.Variable]:
        return [self.param, *self.state, *([] if self.tags is None else [self.tags])]

    @property
    def arrays(self) -> list[Any]:
        return [stored_array(variable.get_raw_value()) for variable in self.variables]

    def _kind(self) -> _Kind:
        layout = value_of(self.param.get_raw_value()).layout
        return _Kind(self.format, layout, self.implementation)

    def _places(self, slots: np.ndarray) -> np.ndarray:
        places, layout = padded(slots.astype(np.int32), NO_ROW), self._kind().layout
        return places if layout is None else layout.order.stored_rows(places).astype(np.int32)

    def take(self, slots: np.ndarray) -> Callable[[], np.ndarray]:
        """Starts to copy records out, with blank headers. The result waits for them."""
        arrays = self.arrays[: len(self.format.columns)]
        words = _take(self._kind(), arrays, self._places(slots))
        words.copy_to_host_async()
        return lambda: np.asarray(words.addressable_data(0))[: slots.size].view(np.uint8).copy()

    def put(self, slots: np.ndarray, keys: np.ndarray, data: np.ndarray) -> None:
        """A slot that is NO_ROW is passed over."""
        self._run(_put_records, slots, keys, padded(data[:, : self.format.width].view(np.uint32)))

    def put_first(self, slots: np.ndarray, keys: np.ndarray, padded_rows: Any) -> None:
        """Puts in rows that have never been trained."""
        self._run(_put_first_rows, slots, keys, padded_rows)

    def _run(self, program: Callable, slots: np.ndarray, keys: np.ndarray, values: Any) -> None:
        tags = [] if self.tags is None else [padded(_tags_of(keys))]
        arrays = program(self._kind(), self.arrays, self._places(slots), values, tags)
        for variable, array in zip(self.variables, arrays, strict=True):
            old = variable.get_raw_value()
            # A table's own `set_value` refuses new rows in its cache.
            nnx.Variable.set_value(variable, value_of(old).with_physical(array))

    def changed_slots(self, table: Any, slots: np.ndarray) -> np.ndarray:
        """Those of the `slots` in which `table`, a new value for the cache, has other rows."""
        old, new = self.arrays[0], stored_array(table)
        if (old.shape, old.dtype) != (new.shape, new.dtype):
            return slots
        if isinstance(new, Array) and new.sharding.device_set != old.sharding.device_set:
            new = jax.device_put(new, old.sharding)
        return slots[to_host(_rows_differ(old, new))[self._places(slots)[: slots.size]]]


@jax.jit
def _rows_differ(old: Array, new: Array) -> Array:
    bits = f"uint{8 * old.dtype.itemsize}"
    return (lax.bitcast_convert_type(old, bits) != lax.bitcast_convert_type(new, bits)).any(axis=1)


def _tags_of(keys: np.ndarray) -> np.ndarray:
    """A key that could be a row's number rounds as that row of a resident table does."""
    return keys.astype(np.uint32) ^ (keys >> 32).astype(np.uint32) * np.uint32(0x9E3779B9)


def first_tags(table: Any) -> Array | None:
    """The tags of an empty cache, if its rows are rounded."""
    if table.dtype.itemsize != 2:
        return None
    if (layout := value_of(table).layout) is None:
        return jnp.zeros_like(table[:, 0], np.uint32)

    def zeros(shard: Array) -> Array:
        # jit drops an argument that is not used, and would then not know the devices.
        return jnp.full(len(shard), dependency_token(shard).astype(np.uint32))

    specs = (layout.spec,), spec_of(layout.rows)
    make = per_shard(zeros, layout.mesh, *specs, checked=False, key=("tags", layout))
    return make(stored_array(table))


def _to_words(values: Array) -> Array:
    matrix, per_word = values.reshape(len(values), -1), 4 // values.dtype.itemsize
    if per_word > 1:
        matrix = lax.bitcast_convert_type(matrix, f"uint{32 // per_word}")
        matrix = jnp.pad(matrix, ((0, 0), (0, -matrix.shape[1] % per_word)))
        matrix = matrix.reshape(len(values), -1, per_word)
    return lax.bitcast_convert_type(matrix, np.uint32).reshape(len(values), -1)


def _from_words(words: Array, shape: tuple[int, ...], dtype: np.dtype) -> Array:
    size = len(words)
    words = words.reshape(size, -1, 2) if dtype.itemsize == 8 else words
    matrix = lax.bitcast_convert_type(words, dtype).reshape(size, -1)
    return matrix[:, : shape[0]] if shape else matrix[:, 0]


def _specs(arrays: Sequence[Array], *axes: tuple[str, ...]) -> list[PartitionSpec]:
    return [spec_of(*axes[: array.ndim]) for array in arrays]


@functools.partial(jax.jit, static_argnums=0)
def _take(kind: _Kind, arrays: list[Array], places: Array) -> Array:
    layout = kind.layout

    def whole_rows(array: Array, places: Array) -> Array:
        if layout is None:
            return take(array, places)
        rows = take(array, local_route(layout).to_local_rows(places, len(array)))
        # Only one shard has each row. A sum of integers keeps its bits, as one of floats does not.
        bits = lax.bitcast_convert_type(rows, f"uint{8 * rows.dtype.itemsize}")
        if layout.rows:
            bits = lax.psum(bits, layout.rows)
        if layout.columns and bits.ndim == 2:
            bits = lax.all_gather(bits, layout.columns, axis=1, tiled=True)
        return lax.bitcast_convert_type(bits, rows.dtype)

    def local(arrays: list[Array], places: Array) -> Array:
        header = jnp.zeros((places.size, HEADER_BYTES // 4), np.uint32)
        columns = [_to_words(whole_rows(array, places)) for array in arrays]
        return jnp.concatenate([header, *columns], axis=1)

    if layout is None:
        return local(arrays, places)
    specs = _specs(arrays, layout.rows, layout.columns), PartitionSpec()
    return per_shard(local, layout.mesh, specs, PartitionSpec(), checked=False)(arrays, places)


def _put(kind: _Kind, arrays: list[Array], places: Array, values: list[Array]) -> list[Array]:
    layout = kind.layout

    def local(arrays: list[Array], places: Array, values: list[Array]) -> list[Array]:
        if layout is not None:
            places = local_route(layout).to_local_rows(places, len(arrays[0]))
        return [
            set_rows(array, places, own, kind.implementation)
            if array.ndim == 2 and array.dtype.itemsize < 8
            else put(array, places, own)
            for array, own in zip(arrays, values, strict=True)
        ]

    if layout is None:
        return local(arrays, places, values)
    specs = _specs(arrays, layout.rows, layout.columns)
    inputs = specs, PartitionSpec(), _specs(values, (), layout.columns)
    return per_shard(local, layout.mesh, inputs, specs, checked=False)(arrays, places, values)


@functools.partial(jax.jit, static_argnums=0, donate_argnums=1)
def _put_records(
    kind: _Kind, arrays: list[Array], places: Array, words: Array, tags: list[Array]
) -> list[Array]:
    starts = [start // 4 for start in kind.format.starts]
    values = [
        _from_words(words[:, start:end], column.shape, jnp.dtype(column.dtype))
        for column, start, end in zip(kind.format.columns, starts, starts[1:], strict=False)
    ]
    return _put(kind, arrays, places, values + tags)


@functools.partial(jax.jit, static_argnums=0, donate_argnums=1)
def _put_first_rows(
    kind: _Kind, arrays: list[Array], places: Array, rows: Array, tags: list[Array]
) -> list[Array]:
    state = [
        jnp.full((places.size, *column.shape), column.first_value, column.dtype)
        for column in kind.format.state
    ]
    return _put(kind, arrays, places, [rows, *state, *tags])
