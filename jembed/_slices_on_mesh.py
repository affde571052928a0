"""Selects and adds the slices of an array that lies on a mesh."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jembed import _lookups
from jembed._implementations import Implementation
from jembed._inputs import as_any_integers
from jembed._kernel_types import IdPolicy
from jembed._lookup_primitives import find_rows
from jembed._placement import Placement, placed
from jembed._xla_kernels import take
from jembed.sharding._collectives import gather
from jembed.sharding._mapping import everywhere, per_shard, retyped, spec_of, typed_axes
from jembed.sharding._rows import on_own_rows, own_route
from jembed.sharding._sharded_table import ShardedTable, as_found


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
        matrix = _lookups.as_matrix(jnp.moveaxis(x, axis, 0) if axis else x)
        return cls(x, axis, as_found(placed(matrix, placement, policy.table_name), others), policy)

    def shape_of(self, ids: Any) -> tuple[int, ...]:
        shape = as_any_integers(ids, "ids").shape
        return *self.x.shape[: self.axis], *shape, *self.x.shape[self.axis + 1 :]

    def _other_sizes(self) -> tuple[int, ...]:
        return self.x.shape[: self.axis] + self.x.shape[self.axis + 1 :]

    def _rows_of(self, ids: Any) -> Array:
        """Flat, and alike on all the devices."""
        ids, policy = _lookups.check_batch(ids, self.policy)
        flat = jnp.asarray(everywhere(ids)).reshape(-1)
        return find_rows(flat, None, policy, None) if flat.size else flat.astype(np.int32)

    def select(self, ids: Any, implementation: Implementation | None) -> Array:
        rank = as_any_integers(ids, "ids").ndim
        if jnp.issubdtype(self.x.dtype, jnp.floating):
            rows = _lookups.look_up(self.table, ids, self.policy, None, implementation)
        else:
            rows = self._select_any_dtype(self._rows_of(ids))
        shape = (*np.shape(ids), *self._other_sizes())
        slices = rows if rows.shape == shape else rows.reshape(shape)
        return jnp.moveaxis(slices, range(rank), range(self.axis, self.axis + rank))

    def _select_any_dtype(self, rows: Array) -> Array:
        layout = self.table._layout

        def local(shard: Array, rows: Array) -> Array:
            own = take(shard, own_route(layout).own_rows(rows, shard.shape[0]))
            if layout.rows:  # All but one of the terms are zero.
                wide = own.astype(np.int8) if own.dtype == bool else own
                own = lax.psum(wide, layout.rows).astype(own.dtype)
            return gather(own, layout.columns).swapaxes(0, 1).reshape(rows.size, layout.width)

        mapped = per_shard(local, layout.mesh, (layout.spec, spec_of()), spec_of())
        return mapped(self.table._stored, rows)

    def add(self, ids: Any, slices: Array, add_rows: Callable) -> Array:
        rows, rank = self._rows_of(ids), np.ndim(ids)
        if rows.size == 0:
            return self.x
        slices = jnp.moveaxis(everywhere(slices), range(self.axis, self.axis + rank), range(rank))
        values = slices.reshape(rows.size, math.prod(self._other_sizes()))
        matrix = on_own_rows(add_rows, self.table, rows, values)._stored
        if self.x.ndim != 2:
            matrix = matrix.reshape(matrix.shape[0], *self._other_sizes())
        added = jnp.moveaxis(matrix, 0, self.axis)
        return retyped(added, jax.typeof(added).sharding.mesh, spec_of(*typed_axes(self.x)))
