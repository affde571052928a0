"""Reads and writes a sharded table's rows by their logical numbers."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import PartitionSpec

from jembed._core._kernel_types import NO_ROW, IdPolicy, sum_dtype
from jembed._core._varying import vary_alike
from jembed._kernels._xla_kernels import take
from jembed.sharding._batches import batch_axes, dimensions_of, over_batch
from jembed.sharding._mapping import index_along, not_manual, per_shard, reshard, spec_of, without
from jembed.sharding._route import Route
from jembed.sharding._shard_layout import ShardLayout, name_axes
from jembed.sharding._sharded_table import ShardedTable, layout_of, stored_array, with_stored


def local_route(layout: ShardLayout) -> Route:
    """That of rows which all the devices name alike."""
    return Route(layout.mesh, layout.rows, layout.columns, transport=layout.transport)


def local_to_logical(layout: ShardLayout, places: Array) -> Array:
    """The logical rows at `places` of this device's shard, or NO_ROW."""
    rows_each = layout.order.rows_each
    stored = index_along(layout.rows) * rows_each + places
    return layout.order.logical_rows(
        jnp.where((places < 0) | (places >= rows_each), NO_ROW, stored)
    )


def without_wire_cast(table: ShardedTable) -> ShardedTable:
    """The same table, whose rows travel as they are stored."""
    layout = layout_of(table)
    transport = layout.transport._replace(wire_dtype=None)
    return ShardedTable(stored_array(table), dataclasses.replace(layout, transport=transport))


@functools.singledispatch
def to_logical(stored: Any, layout: ShardLayout) -> Any:
    """What a sharded table wraps, with its rows in order. `SparseGrad` registers its own way."""
    if stored.ndim > 2:
        return jax.vmap(lambda one: to_logical(one, layout))(stored)
    table = ShardedTable(stored, layout)

    def look_up(shards: list, rows: Array) -> Array:
        return shards[0].pool(
            rows, None, None,
            policy=IdPolicy(table.shape[0]), reduction="sum", dtype=table.dtype,
            implementation=None, role="rows",
        ).values  # fmt: skip

    rows = np.arange(table.shape[0], dtype=np.int32)
    return over_batch(
        look_up,
        [without_wire_cast(table)],
        rows,
        [batch_axes(layout.mesh, [rows])],
        (to_logical, table.dtype),
    )


def map_local_rows(
    change: Callable[[Array, Array, Array], Array], table: ShardedTable, rows: Array, values: Array
) -> ShardedTable:
    """`change(shard, places, values)` on each device, where the others' `rows` are NO_ROW."""
    layout = layout_of(table)

    def local(shard: Array, rows: Array, values: Array) -> Array:
        places = local_route(layout).to_local_rows(layout.order.stored_rows(rows), shard.shape[0])
        return change(shard, places, values)

    specs = layout.spec, PartitionSpec(), spec_of((), layout.columns)
    return with_stored(
        table, per_shard(local, layout.mesh, specs, layout.spec)(stored_array(table), rows, values)
    )


def from_logical(table: ShardedTable, values: Any) -> ShardedTable:
    """A table like this one, with these values."""
    layout = layout_of(table)
    values = jnp.broadcast_to(jnp.asarray(values, table.dtype), table.shape)

    def own(values: Array) -> Array:
        return take(values, local_to_logical(layout, lax.iota(np.int32, layout.order.rows_each)))

    return with_stored(
        table, per_shard(own, layout.mesh, (spec_of((), layout.columns),), layout.spec)(values)
    )


def products_with_rows(table: ShardedTable, query: Array) -> Array:
    """`query @ table.T`. Contiguous rows leave the result cut by vocabulary, others by batch."""
    layout = layout_of(table)
    if query.shape[-1:] != (layout.width,):
        raise ValueError(
            f"query has the shape {query.shape}, but the rows are {layout.width} wide."
        )
    if (axes := layout.rows + layout.columns) != not_manual(axes):
        raise ValueError(
            f"attend needs all of a table that is sharded along {name_axes(axes)}."
            " Call it outside shard_map."
        )
    like_batch = dimensions_of(layout.mesh, query, query.ndim - 1)
    beside = [without(own, axes) for own in like_batch]

    def local(shard: Array, query: Array) -> Array:
        shard, query = vary_alike((shard, query))
        if not layout.columns:
            return query @ shard.T
        partial = jnp.matmul(query, shard.T, preferred_element_type=sum_dtype(shard.dtype))
        return lax.psum(partial, layout.columns).astype(shard.dtype)

    specs = layout.spec, spec_of(*beside, layout.columns)
    logits = per_shard(local, layout.mesh, specs, spec_of(*beside, layout.rows))(
        stored_array(table), query
    )
    order = layout.order
    if order.is_logical:
        return logits
    logits = reshard(logits, layout.mesh, spec_of(*like_batch))
    if order.kind == "striped":
        by_shard = logits.reshape(*logits.shape[:-1], order.num_shards, order.rows_each)
        logits = by_shard.swapaxes(-1, -2).reshape(logits.shape)
    return logits[..., : order.sizes[0]]
