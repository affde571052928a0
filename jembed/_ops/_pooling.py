"""Reduces checked bags on one device, or on one shard, in each pooling mode."""

import dataclasses
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jembed._core._arguments import Mode
from jembed._core._entries import interleave_features
from jembed._core._kernel_types import NO_ROW, IdPolicy, Pooled, sum_dtype
from jembed._ids._bags import Bags
from jembed._kernels._implementations import Implementation
from jembed._primitives._lookup_primitives import locate, pool
from jembed.sharding._shard import Shard


def pool_table(table: Array | Shard, *batch: Any, features: int = 1, **params: Any) -> Pooled:
    if isinstance(table, Shard):
        return interleave_features(table.pool(*batch, **params), features)
    return pool(table, *batch, features=features, **params)


def look_up_nothing(
    table: Array | Shard,
    shape: tuple[int, ...],
    dtype: np.dtype,
    implementation: Implementation | None,
    role: str = "table",
) -> Array:
    """Zeros that come from a lookup. A constant's gradient would be dense, and touch every row."""
    if 0 in table.shape:
        return jnp.zeros(shape, dtype)
    pooled = pool_table(
        table, jnp.full(1, NO_ROW, np.int32), None, None,
        policy=IdPolicy(table.shape[0]), reduction="sum", dtype=dtype,
        implementation=implementation, role=role,
    )  # fmt: skip
    return jnp.broadcast_to(pooled.values[0], shape)


def check_has_rows(policy: IdPolicy) -> None:
    if policy.num_rows == 0:
        raise ValueError(f"{policy.table_name} has no rows, so no id can be looked up in it.")


def reduce_bags(
    table: Array | Shard,
    bags: Bags,
    mode: Mode,
    policy: IdPolicy,
    dtype: np.dtype,
    implementation: Implementation | None,
    role: str = "table",
    features: int = 1,
) -> Array:
    """[bags, width], from checked arguments. `features` is as in `Kernels.pool`."""
    ids, offsets, weights = bags.ids, bags.offsets, bags.weights
    if bags.num_bags == 0 or bags.capacity == 0 or table.shape[1] == 0:
        return look_up_nothing(table, (bags.num_bags, table.shape[1]), dtype, implementation, role)
    check_has_rows(policy)
    wide = sum_dtype(table.dtype)
    weights = None if weights is None else jnp.asarray(weights).astype(wide)
    divides = mode in ("mean", "sqrtn")
    if divides and weights is not None:
        weights, totals = _weights_and_totals(
            weights, mode == "sqrtn", bags, policy, implementation
        )
    pooled = pool_table(
        table, ids, offsets, weights,
        policy=policy, reduction="max" if mode == "max" else "sum",
        dtype=wide if divides else dtype, implementation=implementation, role=role,
        features=features,
    )  # fmt: skip
    if not divides:
        return pooled.values
    totals = (
        pooled.counts.astype(wide) if weights is None else interleave_features(totals, features)
    )
    return _divide(pooled.values, totals, mode == "sqrtn").astype(dtype)


def _divide(sums: Array, totals: Array, take_root: bool) -> Array:
    """Divides each row by its total or its root. A total of 0 gives zeros and a finite gradient."""
    nonzero = totals != 0
    totals = jnp.where(nonzero, totals, 1)
    divisors = jnp.sqrt(totals) if take_root else totals
    return jnp.where(nonzero[:, None], sums / divisors[:, None], 0)


def _weights_and_totals(
    weights: Array,
    squared: bool,
    bags: Bags,
    policy: IdPolicy,
    implementation: Implementation | None,
) -> tuple[Array, Array]:
    """The weights, with each bag's largest brought near 1, and each bag's Σw or Σw² of those.

    A bag's result does not depend on its weights' scale, but their squares could leave float32.
    """
    quiet = dataclasses.replace(policy, out_of_range="skip")
    rows, owners = locate(bags.ids, bags.offsets, policy=quiet, implementation=implementation)
    positions = jnp.where(rows == NO_ROW, NO_ROW, lax.iota(np.int32, rows.size))

    def reduce(values: Array, factors: Array | None, reduction: str) -> Array:
        return pool(
            values[:, None], positions, bags.offsets, factors,
            policy=IdPolicy(rows.size), reduction=reduction, dtype=values.dtype,
            implementation=implementation, role="rows",
        ).values[:, 0]  # fmt: skip

    scales = _power_of_two_below(reduce(jnp.abs(lax.stop_gradient(weights)), None, "max"))
    weights = weights / scales.at[owners].get(mode="clip")
    return weights, reduce(weights, weights if squared else None, "sum")


def _power_of_two_below(values: Array) -> Array:
    """A divisor that changes no digit. It and its inverse are normal numbers."""
    limits, bits = jnp.finfo(values.dtype), np.dtype(f"i{values.dtype.itemsize}")
    exponents = lax.bitcast_convert_type(values, bits) & np.array(np.inf, values.dtype).view(bits)
    powers = lax.bitcast_convert_type(exponents, values.dtype)
    return jnp.clip(powers, limits.tiny, values.dtype.type(1) / limits.tiny)
