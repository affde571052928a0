"""The `SparseGrad` of a table that `scan` or `vmap` has stacked, as that of one joined table."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jembed._autodiff._sparse_grad import (
    SparseGrad,
    entries_of,
    from_entries,
    gathered,
    is_sparse,
    stacked_shape,
    with_entries,
    zero_gradient,
)
from jembed._core._kernel_types import NO_ROW, Entries
from jembed._tables._layers import Layers, in_layer
from jembed.sharding import _gradients as sharded
from jembed.sharding._mapping import not_manual, size_of
from jembed.sharding._route import Route


def with_layers_joined(grad: SparseGrad, layers: Layers) -> SparseGrad:
    """The gradient of `layers.join` of its table."""
    (num_rows, width), count = grad._table_shape[-2:], math.prod(layers.shape)
    shards = size_of(layers.mesh, not_manual(layers.rows))
    shape = count * num_rows, width
    if grad._is_zero:
        return zero_gradient(shape, grad.dtype)
    if shards > 1 and (grad._route is None or grad._layers != count):
        grad = gathered(grad)
        layer, rows = jnp.divmod((entries := entries_of(grad)).targets, num_rows)
        rows = jnp.where((layer >= 0) & (layer < count), rows, NO_ROW)
        targets = in_layer(rows, layer, count, num_rows // shards, shards)
        grad = with_entries(grad, entries._replace(targets=targets))
    return dataclasses.replace(grad, _table_shape=shape, _layers=1)


def route_of_layers(grad: Any) -> Route | None:
    """That of a sparse gradient whose shards each have their rows of several layers."""
    return grad._route if is_sparse(grad) and grad._layers > 1 else None


def has_rows_of_layers(grad: SparseGrad) -> bool:
    """Whether its entries are for slices along the last axis but one, as a stacked table's are."""
    return grad._is_zero or grad._num_rows == math.prod(grad._table_shape[:-1])


def of_each_layer(stacked: SparseGrad) -> SparseGrad:
    """One gradient of a stacked table, from those of its layers that `vmap` has stacked."""
    if len(layers := stacked_shape(stacked)) > 1:
        stacked = jax.vmap(of_each_layer)(stacked)
    shape, route, count = stacked._table_shape, stacked._route, layers[0]
    entries = join_entries(route, entries_of(stacked), stacked._num_rows, 0, count)
    static = (count, *shape), count * stacked._num_rows, stacked.dtype, stacked._implementation
    return from_entries(entries, *static, route, count * stacked._layers if route else 1)


def join_entries(
    route: Route | None, stacked: Entries, num_rows: int, first: Any, count: int
) -> Entries:
    """The entries for a table of `count` layers, of those of each one from the `first` on."""
    layers = first + lax.iota(np.int32, len(stacked.targets))[:, None]
    rows_each, shards = (route.local_rows(num_rows), route.num_owners) if route else (num_rows, 1)
    targets = in_layer(stacked.targets, layers, count, rows_each, shards)
    return sharded.flatten(route, stacked._replace(targets=targets))
