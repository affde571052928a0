"""Looks table-wise tables up: bags go to the device that has their table, and sums come back."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jembed._core._kernel_types import NO_ROW, sum_dtype
from jembed._core._varying import vary_along
from jembed._ids._bags import Bags
from jembed._ids._parts import join_bags
from jembed.sharding._collectives import all_gather, all_to_all
from jembed.sharding._mapping import index_along, without
from jembed.sharding._shard import Shard


def pool_tablewise(
    reduce: Callable[[Shard, Bags, np.dtype], Array],
    shard: Shard,
    bags: Mapping[Any, Bags],
    dtype: np.dtype,
) -> dict[int, Array]:
    """`reduce` of each home's `bags` of logical rows, on that home."""
    layout, order = shard.layout, shard.layout.order
    capacity = max(each.capacity for each in bags.values())
    num_bags = max(each.num_bags for each in bags.values())
    is_weighted = any(each.weights is not None for each in bags.values())
    # Shardy crashes on an empty constant in jax 0.11.2.
    nothing = Bags(jnp.zeros(0, np.int32), jnp.zeros(1, np.int32))

    def padded(home: int) -> tuple:
        own = bags.get(home, nothing)
        ids, offsets, weights = own.ids, own.offsets, own.weights
        wide = sum_dtype(shard.dtype)
        weights = jnp.ones(ids.size, wide) if weights is None else weights.astype(wide)
        spare = (0, capacity - ids.size)
        return (
            jnp.pad(ids.astype(np.int32), spare, constant_values=NO_ROW),
            jnp.pad(offsets.astype(np.int32), (0, num_bags + 1 - offsets.size), mode="edge"),
            jnp.pad(weights, spare) if is_weighted else None,
        )

    outgoing = jax.tree.map(lambda *each: jnp.stack(each), *map(padded, range(order.num_shards)))
    split = tuple(axis for axis in layout.rows if axis in shard.batch_axes)
    unsplit = without(layout.rows, split)
    sizes = [layout.mesh.shape[axis] for axis in layout.rows]
    by_kind = [layout.rows.index(axis) for axis in unsplit + split]
    homes = np.arange(order.num_shards).reshape(sizes).transpose(by_kind).reshape(-1)

    def for_own_group(array: Array) -> Array:
        """Devices that have the same batch need not send it to each other."""
        groups = array[homes].reshape(lax.axis_size(unsplit) if unsplit else 1, -1, array.shape[1])
        return lax.dynamic_index_in_dim(groups, index_along(unsplit), keepdims=False)

    rows, offsets, weights = join_bags(*all_to_all(jax.tree.map(for_own_group, outgoing), split))
    stored = order.stored_rows(rows)
    places = jnp.where(stored < 0, NO_ROW, stored - index_along(layout.rows) * order.rows_each)
    own = dataclasses.replace(shard, has_own_rows=True)
    wire = layout.transport.narrowed(dtype)
    pooled = vary_along(reduce(own, Bags(places, offsets, weights), wire), layout.rows)
    if num_bags:
        pooled = all_gather(all_to_all(pooled.reshape(-1, num_bags, layout.width), split), unsplit)
    pooled = pooled.reshape(order.num_shards, num_bags, layout.width).astype(dtype)
    blocks = dict(zip(homes.tolist(), jnp.unstack(pooled), strict=True))
    return {home: blocks[home][: each.num_bags] for home, each in bags.items()}
