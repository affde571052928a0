"""Selects and adds the slices of an array that lies on a mesh."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jembed._core._inputs import as_any_integers
from jembed._core._kernel_types import IdPolicy
from jembed._ids._checking import check_batch
from jembed._kernels._implementations import Implementation
from jembed._kernels._xla_kernels import take
from jembed._ops import _lookups
from jembed._ops._pooling import Lookup
from jembed._primitives._lookup_primitives import find_rows
from jembed._tables._placement import Placement, placed
from jembed.sharding._collectives import all_gather
from jembed.sharding._mapping import as_matrix, per_shard, replicate, retyped, spec_of, typed_axes
from jembed.sharding._rows import local_route, map_local_rows
from jembed.sharding._sharded_table import ShardedTable, layout_of, maybe_sharded, stored_array


class SlicesOnMesh(NamedTuple):
    """The slices of `x` along `axis`, as the rows of a sharded table."""

    x: Array
    axis: int
    table: ShardedTable
    policy: IdPolicy

    @classmethod
    def of(
        cls, x: Array, axis: int, policy: IdPolicy, placement: Placement | None, others: Any
    ) -> Self:
        matrix = as_matrix(jnp.moveaxis(x, axis, 0) if axis else x)
        return cls(
            x, axis, maybe_sharded(placed(matrix, placement, policy.table_name), others), policy
        )

    def shape_of(self, ids: Any) -> tuple[int, ...]:
        shape = as_any_integers(ids, "ids").shape
        return *self.x.shape[: self.axis], *shape, *self.x.shape[self.axis + 1 :]

    def _other_sizes(self) -> tuple[int, ...]:
        return self.x.shape[: self.axis] + self.x.shape[self.axis + 1 :]

    def _rows_of(self, ids: Any) -> Array:
        """Flat, and alike on all the devices."""
        ids, policy = check_batch(ids, self.policy)
        flat = jnp.asarray(replicate(ids)).reshape(-1)
        return find_rows(flat, None, policy, None) if flat.size else flat.astype(np.int32)

    def select(self, ids: Any, implementation: Implementation | None) -> Array:
        rank = as_any_integers(ids, "ids").ndim
        if jnp.issubdtype(self.x.dtype, jnp.floating):
            rows = _lookups.look_up(self.table, ids, Lookup(self.policy, None, implementation))
        else:
            rows = self._select_any_dtype(self._rows_of(ids))
        shape = (*np.shape(ids), *self._other_sizes())
        slices = rows if rows.shape == shape else rows.reshape(shape)
        return jnp.moveaxis(slices, range(rank), range(self.axis, self.axis + rank))

    def _select_any_dtype(self, rows: Array) -> Array:
        layout = layout_of(self.table)

        def local(shard: Array, rows: Array) -> Array:
            own = take(shard, local_route(layout).to_local_rows(rows, shard.shape[0]))
            if layout.rows:  # All but one of the terms are zero.
                wide = own.astype(np.int8) if own.dtype == bool else own
                own = lax.psum(wide, layout.rows).astype(own.dtype)
            return all_gather(own, layout.columns).swapaxes(0, 1).reshape(rows.size, layout.width)

        mapped = per_shard(local, layout.mesh, (layout.spec, spec_of()), spec_of())
        return mapped(stored_array(self.table), rows)

    def add(self, ids: Any, slices: Array, add_rows: Callable) -> Array:
        rows, rank = self._rows_of(ids), np.ndim(ids)
        if rows.size == 0:
            return self.x
        slices = jnp.moveaxis(replicate(slices), range(self.axis, self.axis + rank), range(rank))
        values = slices.reshape(rows.size, math.prod(self._other_sizes()))
        matrix = stored_array(map_local_rows(add_rows, self.table, rows, values))
        if self.x.ndim != 2:
            matrix = matrix.reshape(matrix.shape[0], *self._other_sizes())
        added = jnp.moveaxis(matrix, 0, self.axis)
        return retyped(added, jax.typeof(added).sharding.mesh, spec_of(*typed_axes(self.x)))
