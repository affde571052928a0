"""One device's view of a sharded table, in which it can look up any row."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jembed._core._kernel_types import IdPolicy, Pooled
from jembed._core._varying import vary_along, varying_axes
from jembed._kernels._xla_kernels import count_rows
from jembed._primitives._id_primitives import join_features
from jembed._primitives._lookup_primitives import find_rows, pool
from jembed.sharding._collectives import all_gather, all_to_all, gather_bags
from jembed.sharding._mapping import size_of, tracks_varying_axes, without
from jembed.sharding._route import Route
from jembed.sharding._schemes import Axes
from jembed.sharding._shard_layout import ShardLayout


@dataclasses.dataclass(frozen=True, eq=False)
class Shard:
    """It stands in for the table's array inside a shard_map."""

    local: Array
    layout: ShardLayout
    batch_axes: Axes
    """Those along which devices have different ids."""
    has_own_rows: bool = False
    """Whether the ids are places in this shard, and not logical rows."""

    @property
    def shape(self) -> tuple[int, int]:
        order = self.layout.order
        return order.rows_each if self.has_own_rows else sum(order.sizes), self.layout.width

    @property
    def dtype(self) -> np.dtype:
        return self.local.dtype

    def pool(self, ids: Array, offsets: Any, weights: Any, **params: Any) -> Pooled:
        """As the primitive, but with no argmax."""
        layout, policy, bag_size = self.layout, params.pop("policy"), params.get("bag_size")
        if offsets is None or bag_size:
            rows = find_rows(ids, offsets, policy, params["implementation"], bag_size)
        else:
            rows, offsets = join_features([ids], [offsets], [policy], [0], params["implementation"])
        counts = count_rows(rows, offsets, bag_size)
        bags = rows if self.has_own_rows else layout.order.stored_rows(rows), offsets, weights
        if not layout.columns:
            return Pooled(self._pool_own_columns(bags, params), counts, None)

        # Each device pools its columns for all those along the columns' axes.
        split = tuple(axis for axis in layout.columns if axis in self.batch_axes)
        unsplit, dtype = without(layout.columns, split), params["dtype"]
        params["dtype"] = layout.transport.narrowed(dtype)
        values = self._pool_own_columns(gather_bags(*bags, split, bag_size), params)
        values = values.reshape(size_of(layout.mesh, split), -1, values.shape[1])
        blocks = all_gather(all_to_all(values, split), unsplit)
        arrived = unsplit + split
        blocks = blocks.reshape(*(layout.mesh.shape[axis] for axis in arrived), *blocks.shape[2:])
        count = len(arrived)
        blocks = blocks.transpose(count, *map(arrived.index, layout.columns), count + 1)
        return Pooled(blocks.reshape(-1, layout.width).astype(dtype), counts, None)

    def _pool_own_columns(self, bags: tuple, params: dict) -> Array:
        layout, checked = self.layout, tracks_varying_axes()
        table = jax.tree.map(lambda a: vary_along(a, layout.rows + layout.columns), self.local)
        # Along these the devices have different columns, or different tables altogether.
        shared = {*layout.columns, *without(varying_axes(jax.tree.leaves(table)[0]), layout.rows)}
        senders = without(self.batch_axes, shared | {*layout.rows * self.has_own_rows})
        route = Route(
            layout.mesh, layout.rows, layout.columns, senders, self.has_own_rows,
            layout.transport, checked,
        )  # fmt: skip
        along = shared | {*senders, *layout.rows * self.has_own_rows}
        bags = jax.tree.map(lambda a: vary_along(jnp.asarray(a), along), bags)
        policy = IdPolicy(table.shape[0] * route.num_owners)
        return pool(table, *bags, policy=policy, route=route, **params).values
