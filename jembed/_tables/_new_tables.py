"""Makes an array of tables where their placement says. A sharded one is never anywhere whole."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import PartitionSpec

from jembed._core._inputs import is_tracing
from jembed._core._kernel_types import NO_ROW
from jembed._core._values import is_table_value
from jembed._core._warnings import LARGE_TABLE_BYTES, warn_slow
from jembed._kernels import _implementations
from jembed._kernels._xla_kernels import put
from jembed._primitives._update_primitives import set_rows
from jembed._tables._initial_rows import DrawRows, NotRowByRow, rowwise_initializer
from jembed._tables._initial_values import BLOCK_BYTES, Part, blocks_of, make_array
from jembed._tables._placement import Placement, device_for, mesh_for, scheme_of
from jembed.sharding._mapping import index_along, per_shard
from jembed.sharding._rows import local_to_logical, map_local_rows
from jembed.sharding._shard_layout import Member, ShardLayout, lay_out_shards
from jembed.sharding._sharded_table import ShardedTable, layout_of, stored_array, with_stored


def _zeros(layout: ShardLayout, mesh: Any, dtype: np.dtype) -> Array:
    zeros = functools.partial(jnp.zeros, layout.local_shape, dtype)
    return per_shard(zeros, mesh, (), layout.spec, key=("zeros", layout, dtype))()


def make_tables(
    tables: Sequence[tuple[str, Part, Placement | None]],
    width: int,
    dtype: Any,
    zeros_of: Callable = _zeros,
) -> Array | ShardedTable:
    """Each table comes with its name for errors. The placements differ at most in a home."""
    names, parts, placements = zip(*tables, strict=True)
    if scheme_of(placements[0]) is None:
        return make_array(parts, width, dtype, device_for(placements[0]))
    mesh = mesh_for(placements[0], names[0])
    placements[0].resolve()
    members = [Member(name, part.num_rows, scheme_of(own)) for name, part, own in tables]  # type: ignore[arg-type]
    layout, dtype = lay_out_shards(members, mesh, width), jax.dtypes.canonicalize_dtype(dtype)
    table = ShardedTable(zeros_of(layout, mesh, dtype), layout)
    for index, (name, part) in enumerate(zip(names, parts, strict=True)):
        if part.source is not jax.nn.initializers.zeros:
            table = _fill(table, index, part, name)
    _implementations.prepare_for_random_access(stored_array(table))
    return table


def _fill(table: ShardedTable, index: int, part: Part, name: str) -> ShardedTable:
    shape = part.num_rows, table.shape[1]
    if callable(part.source):
        assert part.key is not None
        try:
            draw = rowwise_initializer(part.source, part.key, shape, table.dtype)
        except NotRowByRow as reason:
            if shape[0] * shape[1] * table.dtype.itemsize >= LARGE_TABLE_BYTES:
                warn_slow(
                    f"{name} is made whole before it is sharded, since its embedding_init cannot"
                    f" be run row by row: {reason}. Use an element-wise one, or a memmap."
                )
            part = part._replace(source=make_array([part], shape[1], table.dtype, None))
        else:
            fill = functools.partial(_draw_own_rows, draw, index)
            if is_tracing((table, part.key)):
                return fill(table, part.key)
            options = _implementations.options_for_unchanged_arithmetic()
            return jax.jit(fill, donate_argnums=0, compiler_options=options)(table, part.key)
    first_row = layout_of(table).order.firsts[index]
    for start, block in blocks_of(part, shape[1], table.dtype, is_tracing(table)):
        rows = np.arange(len(block), dtype=np.int32) + first_row + start
        table = jax.block_until_ready(_copy_own_rows(table, rows, block))
    return table


def _set(shard: Array, places: Array, values: Array) -> Array:
    if is_table_value(shard):
        return set_rows(shard, places, values.astype(shard.dtype), "pallas")
    if _implementations.xla_copies_to_write(shard.dtype):
        return set_rows(shard, places, values.astype(shard.dtype), None)
    return put(shard, places, values)


@functools.partial(jax.jit, donate_argnums=0)
def _copy_own_rows(table: ShardedTable, rows: Array, values: Array) -> ShardedTable:
    return map_local_rows(_set, table, rows, values)


def _draw_own_rows(draw: DrawRows, index: int, table: ShardedTable, key: Any) -> ShardedTable:
    layout, order = layout_of(table), layout_of(table).order
    share, width = order.share(index), layout.local_shape[1]
    step = min(share, max(1, BLOCK_BYTES // (8 * width)))

    def local(shard: Array, key: Array) -> Array:
        columns = index_along(layout.columns) * width + lax.iota(np.int32, width)

        def one_block(block: Array, shard: Array) -> Array:
            places = order.starts[index] + block * step + lax.iota(np.int32, step)
            rows = local_to_logical(layout, places) - order.firsts[index]
            is_own = (rows >= 0) & (rows < order.sizes[index])
            values = draw(key, jnp.where(is_own, rows, 0), columns)
            return _set(shard, jnp.where(is_own, places, NO_ROW), values)

        return lax.fori_loop(np.int32(0), np.int32(-(-share // step)), one_block, shard)

    specs = layout.spec, PartitionSpec()
    return with_stored(
        table,
        per_shard(local, layout.mesh, specs, layout.spec, checked=False)(stored_array(table), key),
    )
