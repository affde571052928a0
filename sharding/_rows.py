"""Reads and writes a sharded table's rows by their logical numbers, and is its `TableValue`."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import PartitionSpec

from jembed._core._kernel_types import NO_ROW, Codec, IdPolicy, sum_dtype
from jembed._core._values import TableValue, physical, value_of
from jembed._core._varying import vary_alike
from jembed._kernels._xla_kernels import take
from jembed.sharding._batches import batch_axes, dimensions_of, over_batch
from jembed.sharding._mapping import index_along, not_manual, per_shard, reshard, spec_of, without
from jembed.sharding._route import Route
from jembed.sharding._schemes import Axes
from jembed.sharding._shard_layout import ShardLayout, name_axes
from jembed.sharding._sharded_table import (
    ShardedTable,
    check_stored,
    layout_of,
    stored_array,
    with_stored,
)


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
        [value_of(table).in_full_precision()],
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


def batch_beside(layout: ShardLayout, queries: Array) -> tuple[tuple[Axes, ...], tuple[Axes, ...]]:
    """The axes of the queries' batch, and those that are left when each shard gets all of them."""
    like_batch = dimensions_of(layout.mesh, queries, queries.ndim - 1)
    return like_batch, tuple(without(own, layout.rows + layout.columns) for own in like_batch)


class ShardedValue(TableValue):
    """Its shards may be of floats or of codes."""

    @property
    def _inner(self) -> TableValue:
        return value_of(stored_array(self.table))

    @property
    def physical(self) -> Any:
        return self._inner.physical

    def with_physical(self, array: Any) -> ShardedTable:
        return with_stored(self.table, self._inner.with_physical(array))

    @property
    def differentiated(self) -> Any:
        return self._inner.differentiated

    def with_differentiated(self, array: Any) -> ShardedTable:
        return with_stored(self.table, self._inner.with_differentiated(array))

    def check_is_array(self, action: str) -> None:
        self._inner.check_is_array(action)

    @property
    def layout(self) -> ShardLayout:
        return layout_of(self.table)

    @property
    def codec(self) -> Codec | None:
        return self._inner.codec

    def encode(self, rows: Array) -> Array:
        return self._inner.encode(rows)

    def decode(self) -> ShardedTable:
        return with_stored(self.table, self._inner.decode())

    def validate(self, scheme: Any, table_name: str) -> None:
        check_stored(self.table, table_name)

    def in_full_precision(self) -> ShardedTable:
        transport = self.layout.transport._replace(wire_dtype=None)
        layout = dataclasses.replace(self.layout, transport=transport)
        return ShardedTable(stored_array(self.table), layout)

    def to_logical(self) -> Any:
        self.check_is_array("be used as one array. Use its `read`, `write` and `iter_rows`")
        stored = stored_array(self.table)
        return stored if self.layout.order.is_logical else to_logical(stored, self.layout)

    def assign(self, index: Any, rows: Any) -> ShardedTable:
        if index is not ...:
            raise TypeError("a sharded table is set whole, with [...], or by its module's write.")
        self.check_is_array("be assigned to. Use its `write`")
        table, layout = self.table, self.layout
        values = jnp.broadcast_to(jnp.asarray(rows, table.dtype), table.shape)

        def own(values: Array) -> Array:
            places = lax.iota(np.int32, layout.order.rows_each)
            return take(values, local_to_logical(layout, places))

        specs = (spec_of((), layout.columns),)
        return with_stored(table, per_shard(own, layout.mesh, specs, layout.spec)(values))

    def map_rows(self, change: Callable, rows: Array, values: Array) -> ShardedTable:
        def of_shard(shard: Any, places: Array, values: Array) -> Any:
            return value_of(shard).with_physical(change(physical(shard), places, values))

        return map_local_rows(of_shard, self.table, rows, self.encode(values))

    def attend(self, query: Array, out_sharding: Any) -> Array:
        logits = _products(stored_array(self.table), self.layout, query)
        return logits if out_sharding is None else jax.sharding.reshard(logits, out_sharding)


def _products(stored: Array, layout: ShardLayout, query: Array) -> Array:
    """`query @ table.T`. Contiguous rows leave the result cut by vocabulary, others by batch."""
    if query.shape[-1:] != (layout.width,):
        raise ValueError(
            f"query has the shape {query.shape}, but the rows are {layout.width} wide."
        )
    if (axes := layout.rows + layout.columns) != not_manual(axes):
        raise ValueError(
            f"attend needs all of the table, which is sharded along {name_axes(axes)}."
            " Call it outside shard_map."
        )
    like_batch, beside = batch_beside(layout, query)

    def local(shard: Array, query: Array) -> Array:
        shard, query = vary_alike((shard, query))
        if not layout.columns:
            return query @ shard.T
        partial = jnp.matmul(query, shard.T, preferred_element_type=sum_dtype(shard.dtype))
        return lax.psum(partial, layout.columns).astype(shard.dtype)

    specs = layout.spec, spec_of(*beside, layout.columns)
    logits = per_shard(local, layout.mesh, specs, spec_of(*beside, layout.rows))(stored, query)
    order = layout.order
    if order.is_logical:
        return logits
    logits = reshard(logits, layout.mesh, spec_of(*like_batch))
    if order.kind == "striped":
        by_shard = logits.reshape(*logits.shape[:-1], order.num_shards, order.rows_each)
        logits = by_shard.swapaxes(-1, -2).reshape(logits.shape)
    return logits[..., : order.sizes[0]]
