"""The kind of table whose rows a GPU's kernels reach in the host's pinned memory."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.sharding import Mesh, NamedSharding

from jembed._blocks._digests import fingerprints
from jembed._blocks._resident_rows import ResidentRows, lacks_values
from jembed._blocks._stored_tables import Column, StoredTable
from jembed._blocks._table_rows import TableRows
from jembed._core._inputs import is_tracing
from jembed._core._kernel_types import NO_ROW
from jembed._core._mapped_table import DESCRIPTION, MappedTable, full_on_host, with_empty_cache
from jembed._core._memory_spaces import move_to
from jembed._core._sizes import padded_to_power_of_two
from jembed._core._values import physical
from jembed._core._warnings import LARGE_TABLE_BYTES, warn_slow
from jembed._kernels import _implementations
from jembed._kinds._device import DeviceKind
from jembed._kinds._kind import NewVariable, TableKind
from jembed._kinds._streamed_top_k import best_streamed_rows
from jembed._primitives._lookup_primitives import take_rows
from jembed._primitives._update_primitives import set_rows
from jembed._tables._initial_rows import NotRowByRow, rowwise_initializer
from jembed._tables._initial_values import BLOCK_BYTES, Part, blocks_of, make_array
from jembed._tables._new_tables import make_tables
from jembed._tables._placement import scheme_of
from jembed._tables._table_param import new_param
from jembed.offload import TierStats
from jembed.sharding._mapping import per_shard, to_host
from jembed.sharding._shard_layout import ShardLayout


class MappedKind(DeviceKind, name="pinned_with_cache"):
    description = DESCRIPTION
    as_array, check_dense_update = TableKind.as_array, TableKind.check_dense_update

    @classmethod
    def make(cls, new: NewVariable) -> Any:
        return new_param(new.initial_value(make_mapped_table), **new.metadata)

    def top_k(
        self, queries: Any, k: int, exclude: Any, include: Any, bias: Any
    ) -> tuple[np.ndarray, np.ndarray]:
        return best_streamed_rows(self, lambda own: [own], queries, k, exclude, include, bias)

    def stats(self) -> dict[str, TierStats]:
        """The hits and misses are those of the updates, for all the tables that share the cache."""
        table = physical(self.variable.get_raw_value())
        row_bytes = table.shape[1] * table.dtype.itemsize
        counts = np.zeros((2, 2), int) if table.usage is None else to_host(table.usage.counts)
        words = counts.reshape(-1, 2, 2).sum(axis=0, dtype=np.int64)  # of all the shards
        hits, misses = (int(low) + (int(high) << 32) for low, high in words.T)
        return {
            "device": TierStats(hits, misses, bytes_held=table.cache_rows * row_bytes),
            "dram": TierStats(hits=misses, bytes_held=self.location.window.num_rows * row_bytes),
        }

    def rows_in(self, stored: StoredTable) -> TableRows:
        return _MappedRows(stored)


class _MappedRows(ResidentRows):
    """The columns of two axes are on the host. The others are ordinary arrays."""

    def fingerprints(self, ids: np.ndarray) -> np.ndarray:
        return fingerprints(self.read(ids))

    def _fill_if_empty(self, column: Column) -> None:
        value = column.leaf.get()
        if value.ndim != 2:
            super()._fill_if_empty(column)
        elif lacks_values(_as_table(value).rows):
            place = column.sharding() or jax.local_devices()[0]
            new: Any = full_on_host(value.shape, 0, value.dtype, place)
            if isinstance(value, MappedTable):
                shards = value.usage.clock.shape if value.usage else ()
                new = with_empty_cache(new, value.cache_rows, *shards)
            column.leaf.set(new)

    def _take_local(self, part: Any, rank: int, rows: np.ndarray) -> np.ndarray:
        if part.ndim != 2:
            return super()._take_local(part, rank, rows)
        padded = padded_to_power_of_two(rows.astype(np.int32), NO_ROW)
        with jax.set_mesh(None):
            return np.asarray(take_rows(_as_table(part), padded, part.dtype, "pallas"))[: rows.size]

    def _put_local(
        self, part: Any, rows: np.ndarray, values: np.ndarray, is_committed: bool
    ) -> Any:
        if part.ndim != 2:
            return super()._put_local(part, rows, values, is_committed)
        is_large = part.size * part.dtype.itemsize >= LARGE_TABLE_BYTES
        with jax.set_mesh(None):
            table = (_set_in_place if is_large else _set_in_copy)(
                _as_table(part),
                padded_to_power_of_two(rows.astype(np.int32), NO_ROW),
                padded_to_power_of_two(values, 0),
            )
        return jax.block_until_ready(table if isinstance(part, MappedTable) else table.rows)


def _as_table(value: Any) -> Any:
    return value if isinstance(value, MappedTable) else MappedTable(value)


def _set(table: Any, rows: Array, values: Array) -> Any:
    return set_rows(table, rows, values.astype(table.dtype), "pallas")


_set_in_copy = jax.jit(_set)
_set_in_place = jax.jit(_set, donate_argnums=0)


def make_mapped_table(tables: Sequence[tuple[str, Part, Any]], width: int, dtype: Any) -> Any:
    """The tables share one cache, to which each brings its own placement's `cache_rows`."""
    _, parts, placements = zip(*tables, strict=True)
    cache_rows = sum(min(placement.cache_rows, part.num_rows) for _, part, placement in tables)
    if scheme_of(placements[0]) is not None:
        zeros = functools.partial(_sharded_zeros, cache_rows, is_tracing([p.key for p in parts]))
        return make_tables(tables, width, dtype, zeros)
    dtype, device = jax.dtypes.canonicalize_dtype(dtype), placements[0].resolve().device
    num_rows = sum(part.num_rows for part in parts)
    if is_tracing([part.key for part in parts]) or num_rows * width * dtype.itemsize < BLOCK_BYTES:
        rows = move_to("pinned_host", make_array(parts, width, dtype, device))
    else:
        table, first_row = MappedTable(full_on_host((num_rows, width), 0, dtype, device)), 0
        with jax.default_device(device):
            for name, part, _ in tables:
                for start, block in _first_blocks(part, width, dtype, name):
                    table = jax.block_until_ready(_set_block(table, first_row + start, block))
                first_row += part.num_rows
        rows = table.rows
    return with_empty_cache(rows, cache_rows)


def _sharded_zeros(
    cache_rows: int, is_traced: bool, layout: ShardLayout, mesh: Any, dtype: np.dtype
) -> MappedTable:
    cache_rows, count = min(cache_rows, layout.order.rows_each), layout.order.num_shards
    if isinstance(mesh, Mesh) and not is_traced:
        rows = full_on_host(layout.stored_shape, 0, dtype, NamedSharding(mesh, layout.spec))
        return with_empty_cache(rows, count * cache_rows, count)

    def one() -> MappedTable:
        return with_empty_cache(full_on_host(layout.local_shape, 0, dtype, None), cache_rows, 1)

    return per_shard(one, mesh, (), layout.spec)()


def _first_blocks(part: Part, width: int, dtype: np.dtype, name: str) -> Iterator[tuple[int, Any]]:
    if part.source is jax.nn.initializers.zeros:
        return
    step = max(1, BLOCK_BYTES // (width * dtype.itemsize))
    if not callable(part.source):
        yield from blocks_of(part, width, dtype, whole=False)
    elif part.num_rows <= step:
        yield 0, make_array([part], width, dtype, None)
    else:
        assert part.key is not None
        try:
            draw = rowwise_initializer(part.source, part.key, (part.num_rows, width), dtype)
        except NotRowByRow as reason:
            warn_slow(
                f"{name} is made whole on its device first, since its embedding_init cannot be run"
                f" row by row: {reason}. Use an element-wise one, or a memmap."
            )
            yield 0, make_array([part], width, dtype, None)
            return
        draw = jax.jit(draw, compiler_options=_implementations.options_for_unchanged_arithmetic())
        for start in range(0, part.num_rows, step):
            start = min(start, part.num_rows - step)  # The last block overlaps, to be as large.
            yield start, draw(part.key, np.arange(start, start + step, dtype=np.int32))


@functools.partial(jax.jit, donate_argnums=0)
def _set_block(table: Any, first_row: Array, block: Array) -> MappedTable:
    rows = (first_row + jax.lax.iota(np.int32, block.shape[0])).astype(np.int32)
    return set_rows(table, rows, block.astype(table.dtype), "pallas")
