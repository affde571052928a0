"""Reads and writes a sharded table's rows by their logical numbers."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import PartitionSpec

from jembed import _sparse_grad
from jembed._kernel_types import NO_ROW, IdPolicy, sum_dtype
from jembed._sparse_grad import is_sparse
from jembed._varying import vary_alike
from jembed._xla_kernels import take
from jembed.sharding import _gradients
from jembed.sharding._batches import batch_axes, dimensions_of, over_batch
from jembed.sharding._mapping import index_along, moved, not_manual, per_shard, spec_of, without
from jembed.sharding._route import Route
from jembed.sharding._shard_layout import ShardLayout, name_axes
from jembed.sharding._sharded_table import ShardedTable


def own_route(layout: ShardLayout) -> Route:
    """That of rows which all the devices name alike."""
    return Route(layout.mesh, layout.rows, layout.columns, transport=layout.transport)


def logical_of_own(layout: ShardLayout, places: Array) -> Array:
    """The logical rows at `places` of this device's shard, or NO_ROW."""
    rows_each = layout.order.rows_each
    stored = index_along(layout.rows) * rows_each + places
    return layout.order.logical_rows(
        jnp.where((places < 0) | (places >= rows_each), NO_ROW, stored)
    )


def exact(table: ShardedTable) -> ShardedTable:
    """The same table, whose rows travel as they are stored."""
    layout = table._layout
    transport = layout.transport._replace(wire_dtype=None)
    return ShardedTable(table._stored, dataclasses.replace(layout, transport=transport))


def whole(table: ShardedTable) -> Any:
    """The table, or its `SparseGrad`, with its rows in order."""
    stored, layout = table._stored, table._layout
    if layout.order.is_logical:
        return stored
    if is_sparse(stored):
        return _sparse_grad.renumbered(stored, layout.order.logical_rows, table.shape[-2])
    if stored.ndim > 2:
        return jax.vmap(whole)(table)

    def look_up(shards: list, rows: Array) -> Array:
        return shards[0].pool(
            rows, None, None,
            policy=IdPolicy(table.shape[0]), reduction="sum", dtype=table.dtype,
            implementation=None, role="rows",
        ).values  # fmt: skip

    rows = np.arange(table.shape[0], dtype=np.int32)
    return over_batch(
        look_up, [exact(table)], rows, [batch_axes(layout.mesh, [rows])], (whole, table.dtype)
    )


def on_own_rows(
    change: Callable[[Array, Array, Array], Array], table: ShardedTable, rows: Array, values: Array
) -> ShardedTable:
    """`change(shard, places, values)` on each device, where the others' `rows` are NO_ROW."""
    layout = table._layout

    def local(shard: Array, rows: Array, values: Array) -> Array:
        places = own_route(layout).own_rows(layout.order.stored_rows(rows), shard.shape[0])
        return change(shard, places, values)

    specs = layout.spec, PartitionSpec(), spec_of((), layout.columns)
    return table._with(
        per_shard(local, layout.mesh, specs, layout.spec)(table._stored, rows, values)
    )


def keep_rows(grad: ShardedTable, is_kept: Callable[[Array], Array]) -> ShardedTable:
    """The gradient of only those logical rows that `is_kept`."""
    layout, stored = grad._layout, grad._stored
    if not is_sparse(stored):

        def mask(shard: Array) -> Array:
            rows = logical_of_own(layout, lax.iota(np.int32, shard.shape[0]))
            return jnp.where(is_kept(rows)[:, None], shard, 0)

        return grad._with(per_shard(mask, layout.mesh, (layout.spec,), layout.spec)(stored))

    route = _sparse_grad.route_of(stored)

    def drop(entries: Any) -> Any:
        if route is not None and route.delivered:
            rows = logical_of_own(layout, entries.targets)
        else:
            rows = layout.order.logical_rows(entries.targets)
        return entries._replace(targets=jnp.where(is_kept(rows), entries.targets, NO_ROW))

    entries = _gradients.each_shard(drop, route)(_sparse_grad.entries_of(stored))
    return grad._with(_sparse_grad.with_entries(stored, entries))


def routed(grad: ShardedTable) -> ShardedTable:
    """A gradient that knows its table's shards, as that of an unused table does not."""
    stored, wanted = grad._stored, own_route(grad._layout)
    if not is_sparse(stored):
        return grad
    route = _sparse_grad.route_of(stored)
    if route is not None and _gradients.can_reroute([route, wanted]):
        return grad
    return grad._with(_sparse_grad.rerouted(_sparse_grad.gathered(stored), wanted.after_delivery()))


def holding(table: ShardedTable, values: Any) -> ShardedTable:
    """A table like this one, with these values."""
    layout = table._layout
    values = jnp.broadcast_to(jnp.asarray(values, table.dtype), table.shape)

    def own(values: Array) -> Array:
        return take(values, logical_of_own(layout, lax.iota(np.int32, layout.order.rows_each)))

    return table._with(
        per_shard(own, layout.mesh, (spec_of((), layout.columns),), layout.spec)(values)
    )


def products_with_rows(table: ShardedTable, query: Array) -> Array:
    """`query @ table.T`. Contiguous rows leave the result cut by vocabulary, others by batch."""
    layout = table._layout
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
        table._stored, query
    )
    order = layout.order
    if order.is_logical:
        return logits
    logits = moved(logits, layout.mesh, spec_of(*like_batch))
    if order.kind == "striped":
        by_shard = logits.reshape(*logits.shape[:-1], order.num_shards, order.rows_each)
        logits = by_shard.swapaxes(-1, -2).reshape(logits.shape)
    return logits[..., : order.sizes[0]]
