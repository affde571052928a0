"""Reduces checked bags on one device, or on one shard, in each pooling mode."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jembed._core._arguments import Mode
from jembed._core._entries import interleave_features
from jembed._core._kernel_types import AVERAGES, NO_ROW, IdPolicy, Pooled, sum_dtype
from jembed._ids._bags import Bags
from jembed._kernels._implementations import Implementation
from jembed._primitives._lookup_primitives import average_of_sums, pool
from jembed.sharding._shard import Shard


def pool_table(table: Array | Shard, *batch: Any, **params: Any) -> Pooled:
    if not isinstance(table, Shard):
        return pool(table, *batch, **params)
    if params["reduction"] in AVERAGES:  # Only sums can be exchanged.
        return average_of_sums(pool_table, table, *batch, **params)
    features = params.pop("features", 1)
    return interleave_features(table.pool(*batch, **params), features)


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
    bag_size: int | None = None,
) -> Array:
    """[bags, width], from checked arguments. The last two are as in `Kernels.pool`."""
    ids, offsets, weights = bags.ids, bags.offsets, bags.weights
    if bags.num_bags == 0 or bags.capacity == 0 or table.shape[1] == 0:
        return look_up_nothing(table, (bags.num_bags, table.shape[1]), dtype, implementation, role)
    check_has_rows(policy)
    weights = None if weights is None else jnp.asarray(weights).astype(sum_dtype(table.dtype))
    return pool_table(
        table, ids, offsets, weights,
        policy=policy, reduction=mode, dtype=dtype, implementation=implementation, role=role,
        features=features, bag_size=bag_size,
    ).values  # fmt: skip
