"""The `SparseGrad` of a table that `scan` or `vmap` has stacked, as that of one joined table."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jembed._autodiff._sparse_grad import (
    SparseGrad,
    from_entries,
    gathered,
    is_sparse,
    is_zero,
    layers_of,
    parts_of,
    route_of,
    stacked_shape,
    zero_gradient,
)
from jembed._core._kernel_types import NO_ROW, Entries
from jembed._tables._layers import Layers, in_layer
from jembed.sharding import _gradients as sharded
from jembed.sharding._mapping import not_manual, size_of
from jembed.sharding._route import Route


def with_layers_joined(grad: SparseGrad, layers: Layers) -> SparseGrad:
    """The gradient of `layers.join` of its table."""
    (num_rows, width), count = grad.shape[-2:], math.prod(layers.shape)
    shards = size_of(layers.mesh, not_manual(layers.rows))
    shape = count * num_rows, width
    if is_zero(grad):
        return zero_gradient(shape, grad.dtype)
    is_in_other_order = shards > 1 and (route_of(grad) is None or layers_of(grad) != count)
    route, entries, _, implementation = parts_of(gathered(grad) if is_in_other_order else grad)
    if is_in_other_order:
        layer, rows = jnp.divmod(entries.targets, num_rows)
        rows = jnp.where((layer >= 0) & (layer < count), rows, NO_ROW)
        entries = entries._replace(targets=in_layer(rows, layer, count, num_rows // shards, shards))
    return from_entries(entries, shape, shape[0], grad.dtype, implementation, route)


def route_of_layers(grad: Any) -> Route | None:
    """That of a sparse gradient whose shards each have their rows of several layers."""
    return route_of(grad) if is_sparse(grad) and layers_of(grad) > 1 else None


def has_rows_of_layers(grad: SparseGrad) -> bool:
    """Whether its entries are for slices along the last axis but one, as a stacked table's are."""
    return is_zero(grad) or parts_of(grad)[2] == math.prod(grad.shape[:-1])


def of_each_layer(stacked: SparseGrad) -> SparseGrad:
    """One gradient of a stacked table, from those of its layers that `vmap` has stacked."""
    if len(stacked_shape(stacked)) > 1:
        stacked = jax.vmap(of_each_layer)(stacked)
    (route, entries, num_rows, implementation), count = parts_of(stacked), stacked.shape[0]
    entries = join_entries(route, entries, num_rows, 0, count)
    static = stacked.shape, count * num_rows, stacked.dtype, implementation
    return from_entries(entries, *static, route, count * layers_of(stacked) if route else 1)


def join_entries(
    route: Route | None, stacked: Entries, num_rows: int, first: Any, count: int
) -> Entries:
    """The entries for a table of `count` layers, of those of each one from the `first` on."""
    layers = first + lax.iota(np.int32, len(stacked.targets))[:, None]
    rows_each, shards = (route.local_rows(num_rows), route.num_owners) if route else (num_rows, 1)
    targets = in_layer(stacked.targets, layers, count, rows_each, shards)
    return sharded.flatten(route, stacked._replace(targets=targets))
