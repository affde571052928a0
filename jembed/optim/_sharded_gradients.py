"""Prepares a sharded table's gradient for its rules."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jembed._autodiff import _sparse_grad
from jembed._autodiff._sparse_grad import is_sparse
from jembed._core._kernel_types import NO_ROW
from jembed.sharding import _gradients
from jembed.sharding._mapping import per_shard
from jembed.sharding._rows import local_route, local_to_logical
from jembed.sharding._sharded_table import ShardedTable, layout_of, stored_array, with_stored


def keep_rows(grad: ShardedTable, is_kept: Callable[[Array], Array]) -> ShardedTable:
    """The gradient of only those logical rows that `is_kept`."""
    layout, stored = layout_of(grad), stored_array(grad)
    if not is_sparse(stored):

        def mask(shard: Array) -> Array:
            rows = local_to_logical(layout, lax.iota(np.int32, shard.shape[0]))
            return jnp.where(is_kept(rows)[:, None], shard, 0)

        return with_stored(grad, per_shard(mask, layout.mesh, (layout.spec,), layout.spec)(stored))

    route = _sparse_grad.route_of(stored)

    def drop(entries: Any) -> Any:
        if route is not None and route.delivered:
            rows = local_to_logical(layout, entries.targets)
        else:
            rows = layout.order.logical_rows(entries.targets)
        return entries._replace(targets=jnp.where(is_kept(rows), entries.targets, NO_ROW))

    entries = _gradients.each_shard(drop, route)(_sparse_grad.entries_of(stored))
    return with_stored(grad, _sparse_grad.with_entries(stored, entries))


def routed(grad: ShardedTable) -> ShardedTable:
    """A gradient that knows its table's shards, as that of an unused table does not."""
    stored, wanted = stored_array(grad), local_route(layout_of(grad))
    if not is_sparse(stored):
        return grad
    route = _sparse_grad.route_of(stored)
    if route is not None and _gradients.can_reroute([route, wanted]):
        return grad
    return with_stored(
        grad, _sparse_grad.rerouted(_sparse_grad.gathered(stored), wanted.after_delivery())
    )
