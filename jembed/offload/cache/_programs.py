"""The programs that take records out of caches and put records into them.

Each serves a group of caches of one kind. Their slots and records come in one array, in which
`starts` says where each cache's part begins, so a group costs one launch and one transfer. XLA
reads `window` entries for each cache, which is at least as many as the largest part has.

XLA takes and puts in separate programs, since one that did both would copy the caches.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import PartitionSpec

from jembed import cpu_kernels
from jembed._core._kernel_types import NO_ROW
from jembed._kernels import _xla_kernels
from jembed._kernels._implementations import Implementation
from jembed._primitives._update_primitives import set_rows
from jembed.offload._records import RecordFormat
from jembed.sharding._mapping import per_shard, spec_of
from jembed.sharding._rows import local_route
from jembed.sharding._shard_layout import ShardLayout

Caches = list[list[Array]]
"""For each cache: its rows, their state, and their tags if they have any."""


@dataclasses.dataclass(frozen=True)
class Kind:
    """All that is static about a cache."""

    format: RecordFormat
    layout: ShardLayout | None
    implementation: Implementation | None

    def places(self, slots: np.ndarray) -> np.ndarray:
        return slots if self.layout is None else self.layout.order.stored_rows(slots)


@functools.partial(jax.jit, donate_argnums=0)
def exchange(
    caches: Caches,
    starts: Array,
    leaving: Array,
    headers: Array,
    arriving: Array,
    words: Array,
    tags: list[Array],
) -> tuple[Array, Caches]:
    """`take` and then `put`, as one native kernel that copies each record once."""
    arrays, structure = jax.tree.flatten(caches)
    new_tags = tags[0] if tags else jnp.zeros(0, np.uint32)
    taken, arrays = cpu_kernels.exchange(
        arrays, starts, leaving, headers, arriving, words, new_tags
    )
    return taken, structure.unflatten(arrays)


@functools.partial(jax.jit, static_argnums=(0, 1))
def take(
    kind: Kind, window: int, caches: Caches, starts: Array, places: Array, headers: Array
) -> Array:
    layout = kind.layout

    def whole_rows(array: Array, places: Array) -> Array:
        if layout is None:
            return _xla_kernels.take(array, places)
        rows = _xla_kernels.take(array, local_route(layout).to_local_rows(places, len(array)))
        # Only one shard has each row. A sum of integers keeps its bits, as one of floats does not.
        bits = lax.bitcast_convert_type(rows, f"uint{8 * rows.dtype.itemsize}")
        if layout.rows:
            bits = lax.psum(bits, layout.rows)
        if layout.columns and bits.ndim == 2:
            bits = lax.all_gather(bits, layout.columns, axis=1, tiled=True)
        return lax.bitcast_convert_type(bits, rows.dtype)

    def local(caches: Caches, starts: Array, places: Array, headers: Array) -> Array:
        words = jnp.zeros((places.size, kind.format.width // 4), np.uint32)
        for index, arrays in enumerate(caches):
            first, is_own, cut = _part(starts, index, window, places.size)
            columns = [_to_words(whole_rows(array, cut(places))) for array in arrays]
            own = jnp.concatenate([cut(headers), *columns], axis=1)
            if len(caches) == 1:
                return own
            own = jnp.where(is_own[:, None], own, cut(words))
            words = lax.dynamic_update_slice_in_dim(words, own, first, 0)
        return words

    if layout is None:
        return local(caches, starts, places, headers)
    specs = [_specs(arrays, layout.rows, layout.columns) for arrays in caches]
    inputs = specs, *[PartitionSpec()] * 3
    on_shards = per_shard(local, layout.mesh, inputs, PartitionSpec(), checked=False)
    return on_shards(caches, starts, places, headers)


@functools.partial(jax.jit, static_argnums=(0, 1), donate_argnums=2)
def put(
    kind: Kind,
    window: int,
    caches: Caches,
    starts: Array,
    places: Array,
    words: Array,
    tags: list[Array],
) -> Caches:
    bounds = [start // 4 for start in kind.format.starts]

    def columns_of(words: Array) -> list[Array]:
        return [
            _from_words(words[:, start:end], column.shape, jnp.dtype(column.dtype))
            for column, start, end in zip(kind.format.columns, bounds, bounds[1:], strict=False)
        ]

    return _put_parts(kind, window, caches, starts, places, words, tags, columns_of)


@functools.partial(jax.jit, static_argnums=(0, 1), donate_argnums=2)
def put_initial_rows(
    kind: Kind,
    window: int,
    caches: Caches,
    starts: Array,
    places: Array,
    rows: Array,
    tags: list[Array],
) -> Caches:
    """Puts in rows that have never been trained."""

    def columns_of(rows: Array) -> list[Array]:
        state = kind.format.state
        return [rows, *(jnp.full((len(rows), *c.shape), c.initial_value, c.dtype) for c in state)]

    return _put_parts(kind, window, caches, starts, places, rows, tags, columns_of)


def _part(starts: Array, index: int, window: int, size: int) -> tuple[Array, Array, Callable]:
    """Where one cache's window begins, which of its entries are that cache's, and what cuts it."""
    first = jnp.minimum(starts[index], size - window)
    numbers = first + lax.iota(np.int32, window)
    is_own = (numbers >= starts[index]) & (numbers < starts[index + 1])
    if window == size:
        return first, is_own, lambda array: array
    return first, is_own, lambda array: lax.dynamic_slice_in_dim(array, first, window)


def _put_parts(
    kind: Kind,
    window: int,
    caches: Caches,
    starts: Array,
    places: Array,
    values: Array,
    tags: list[Array],
    columns_of: Callable[[Array], list[Array]],
) -> Caches:
    results = []
    for index, arrays in enumerate(caches):
        _, is_own, cut = _part(starts, index, window, places.size)
        own = jnp.where(is_own, cut(places), NO_ROW)
        results.append(_put_columns(kind, arrays, own, [*columns_of(cut(values)), *map(cut, tags)]))
    return results


def _put_columns(
    kind: Kind, arrays: list[Array], places: Array, values: list[Array]
) -> list[Array]:
    layout = kind.layout

    def local(arrays: list[Array], places: Array, values: list[Array]) -> list[Array]:
        if layout is not None:
            places = local_route(layout).to_local_rows(places, len(arrays[0]))
        return [
            set_rows(array, places, own, kind.implementation)
            if array.ndim == 2 and array.dtype.itemsize < 8
            else _xla_kernels.put(array, places, own)
            for array, own in zip(arrays, values, strict=True)
        ]

    if layout is None:
        return local(arrays, places, values)
    specs = _specs(arrays, layout.rows, layout.columns)
    inputs = specs, PartitionSpec(), _specs(values, (), layout.columns)
    return per_shard(local, layout.mesh, inputs, specs, checked=False)(arrays, places, values)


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
