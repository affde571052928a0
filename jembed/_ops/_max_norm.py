"""Lookups in which each row that is read is scaled down to a largest norm."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jembed._core._arguments import Mode
from jembed._core._kernel_types import NO_ROW, IdPolicy, sum_dtype
from jembed._ids._bags import Bags
from jembed._kernels._implementations import Implementation
from jembed._ops._pooling import check_has_rows, pool_table, reduce_bags
from jembed._primitives._lookup_primitives import find_rows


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


def reduce_limited_bags(
    table: Any,
    bags: Bags,
    mode: Mode,
    policy: IdPolicy,
    dtype: np.dtype,
    implementation: Implementation | None,
    role: str = "table",
    features: int = 1,
    bag_size: int | None = None,
    max_norm: float | None = None,
) -> Array:
    """`reduce_bags` of the scaled rows. Those are gathered first, and then pooled."""
    if max_norm is None or 0 in (bags.num_bags, bags.capacity, table.shape[1]):
        return reduce_bags(
            table, bags, mode, policy, dtype, implementation, role, features, bag_size
        )
    check_has_rows(policy)
    ids = find_rows(bags.ids, bags.offsets, policy, implementation)
    rows = pool_table(
        table, ids, None, None,
        policy=IdPolicy(policy.num_rows), reduction="sum", dtype=sum_dtype(table.dtype),
        implementation=implementation, role=role,
    ).values  # fmt: skip
    places = jnp.where(ids == NO_ROW, NO_ROW, lax.iota(np.int32, bags.capacity))
    return reduce_bags(
        limit_norms(rows, max_norm), Bags(places, bags.offsets, bags.weights), mode,
        IdPolicy(bags.capacity), dtype, implementation, "rows", features, bag_size,
    )  # fmt: skip
