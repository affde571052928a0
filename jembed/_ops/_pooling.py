"""Looks up a batch that has been checked, on one device or on one shard."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jembed._core._arguments import Mode
from jembed._core._entries import interleave_features
from jembed._core._kernel_types import AVERAGES, NO_ROW, IdPolicy, Pooled, sum_dtype
from jembed._ids._bags import Bags
from jembed._ids._parts import has_parts, join_bags, unchecked_bags
from jembed._kernels._implementations import Implementation
from jembed._primitives._lookup_primitives import average_of_sums, find_rows, own_places, pool
from jembed.sharding._shard import Shard


class Lookup(NamedTuple):
    """The settings of one lookup. Its methods take a table or a `Shard`."""

    policy: IdPolicy
    dtype: Any
    """That of the result. `look_up` takes None for the table's."""
    implementation: Implementation | None
    role: str = "table"
    max_norm: float | None = None

    def rows(self, table: Any, ids: Array) -> Array:
        """[*ids.shape, width]"""
        shape = (*ids.shape, table.shape[1])
        if 0 in shape:
            return self._nothing(table, shape)
        wide = self if self.max_norm is None else self._replace(dtype=sum_dtype(table.dtype))
        rows = limit_norms(wide._pool(table, ids.reshape(-1)), self.max_norm)
        return rows.astype(self.dtype).reshape(shape)

    def rows_of_bags(self, table: Any, bags: Bags) -> Array:
        """[capacity, width]: each id is made a bag by itself, and the spare ones are emptied."""
        if bags.capacity == 0:
            return self._nothing(table, (0, table.shape[1]))
        rows, screened = self._screen(bags)
        if bags.weights is None:
            return screened.rows(table, rows)
        singles = unchecked_bags(rows, lax.iota(np.int32, bags.capacity + 1), bags.weights)
        return screened.pooled(table, singles, "sum")

    def pooled(self, table: Any, bags: Bags, mode: Mode, **layout: Any) -> Array:
        """[bags, width]. `layout` may have `features` and `bag_size`, as in `Kernels.pool`."""
        if 0 in (bags.num_bags, bags.capacity, table.shape[1]):
            return self._nothing(table, (bags.num_bags, table.shape[1]))
        wide, ids, lookup = sum_dtype(table.dtype), bags.ids, self
        if self.max_norm is not None:  # The rows are gathered and scaled first, and then pooled.
            rows, screened = self._screen(bags)
            table, ids = screened._replace(dtype=wide).rows(table, rows), own_places(rows)
            lookup = self._replace(policy=IdPolicy(bags.capacity), role="rows")
        weights = None if bags.weights is None else jnp.asarray(bags.weights).astype(wide)
        return lookup._pool(table, ids, bags.offsets, weights, mode, **layout)

    def _screen(self, bags: Bags) -> tuple[Array, "Lookup"]:
        """Each id's row or NO_ROW, and the lookup of those."""
        rows = find_rows(bags.ids, bags.offsets, self.policy, self.implementation)
        policy = IdPolicy(self.policy.num_rows, table_name=self.policy.table_name)
        return rows, self._replace(policy=policy)

    def _nothing(self, table: Any, shape: tuple[int, ...]) -> Array:
        """Zeros from a lookup. A constant's gradient would be dense, and touch every row."""
        if 0 in table.shape:
            return jnp.zeros(shape, self.dtype)
        lookup = self._replace(policy=IdPolicy(table.shape[0]))
        return jnp.broadcast_to(lookup._pool(table, jnp.full(1, NO_ROW, np.int32))[0], shape)

    def _pool(
        self,
        table: Any,
        ids: Any,
        offsets: Any = None,
        weights: Any = None,
        reduction: Mode = "sum",
        **layout: Any,
    ) -> Array:
        check_has_rows(self.policy)
        return _pool(
            table, ids, offsets, weights, policy=self.policy, reduction=reduction, dtype=self.dtype,
            implementation=self.implementation, role=self.role, **layout,
        ).values  # fmt: skip


def _pool(table: Array | Shard, *batch: Any, **params: Any) -> Pooled:
    if not isinstance(table, Shard):
        return pool(table, *batch, **params)
    if params["reduction"] in AVERAGES:  # Only sums can be exchanged.
        return average_of_sums(_pool, table, *batch, **params)
    features = params.pop("features", 1)
    return interleave_features(table.pool(*batch, **params), features)


def check_has_rows(policy: IdPolicy) -> None:
    if policy.num_rows == 0:
        raise ValueError(f"{policy.table_name} has no rows, so no id can be looked up in it.")


def without_parts(
    ids: Any, policy: IdPolicy, implementation: Implementation | None
) -> tuple[Any, IdPolicy]:
    """A checked batch as one, if it is `Bags` in parts."""
    if not has_parts(ids):
        return ids, policy
    if ids.offsets.shape[0] == 1:
        return jax.tree.map(lambda array: array[0], ids), policy
    rows = ids.ids
    if ids.capacity:
        rows = jax.vmap(lambda own, offsets: find_rows(own, offsets, policy, implementation))(
            rows, ids.offsets
        )
    screened = IdPolicy(policy.num_rows, table_name=policy.table_name)
    return unchecked_bags(*join_bags(rows, ids.offsets, ids.weights)), screened


def limit_norms(rows: Array, max_norm: float | None, column_axes: tuple[str, ...] = ()) -> Array:
    """Rows within the limit keep every bit. Devices along `column_axes` have other columns."""
    if max_norm is None:
        return rows
    wide = rows.astype(sum_dtype(rows.dtype))
    squares = jnp.square(wide).sum(axis=-1, keepdims=True)
    squares = lax.psum(squares, column_axes) if column_axes else squares
    is_long = squares > max_norm**2
    factors = jnp.where(is_long, max_norm / jnp.sqrt(jnp.where(is_long, squares, 1)), 1)
    return (wide * factors).astype(rows.dtype)
