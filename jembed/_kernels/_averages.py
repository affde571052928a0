"""The pooling modes that divide a sum, for whatever cannot do that in its own kernel."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jembed._core._entries import interleave_features
from jembed._core._kernel_types import NO_ROW, IdPolicy, Pooled, Reduction, sum_dtype


def average(
    pool_table: Callable[..., Pooled],
    pool_weights: Callable[..., Pooled],
    locate: Callable[..., tuple[Array, Array]],
    table: Any,
    ids: Array,
    offsets: Any,
    weights: Array | None,
    *,
    policy: IdPolicy,
    reduction: Reduction,
    dtype: np.dtype,
    features: int = 1,
) -> Pooled:
    """`Kernels.pool` for "mean" and "sqrtn", from operations that know only "sum" and "max"."""
    wide, squared = sum_dtype(table.dtype), reduction == "sqrtn"
    scales = totals = None
    if weights is not None:
        located = locate(ids, offsets, policy=dataclasses.replace(policy, out_of_range="skip"))
        weights, *each_bag = _scaled_weights(pool_weights, *located, offsets, weights, squared)
        scales, totals = interleave_features(each_bag, features)
    pooled = pool_table(
        table, ids, offsets, weights, policy=policy, reduction="sum", dtype=wide, features=features
    )._replace(scales=scales, totals=totals)
    return pooled._replace(values=average_of(pooled.values, pooled, reduction).astype(dtype))


def average_of(sums: Array, pooled: Pooled, reduction: Reduction) -> Array:
    totals = pooled.counts.astype(sums.dtype) if pooled.totals is None else pooled.totals
    return divide(sums, totals[:, None], reduction == "sqrtn")


def divide(sums: Array, totals: Array, take_root: bool) -> Array:
    """Divides by the totals or their roots. A total of 0 gives zeros and a finite gradient."""
    nonzero = totals != 0
    totals = jnp.where(nonzero, totals, np.ones((), totals.dtype))
    divisors = jnp.sqrt(totals) if take_root else totals
    return jnp.where(nonzero, sums / divisors, np.zeros((), sums.dtype))


def _scaled_weights(
    pool: Callable[..., Pooled],
    rows: Array,
    owners: Array,
    offsets: Array,
    weights: Array,
    squared: bool,
) -> tuple[Array, Array, Array]:
    """The weights, with each bag's largest brought near 1, and `Pooled`'s scales and totals.

    A bag's result does not depend on its weights' scale, but their squares could leave float32.
    """
    positions = jnp.where(rows == NO_ROW, NO_ROW, lax.iota(np.int32, rows.size))

    def reduce(values: Array, factors: Array | None, reduction: str) -> Array:
        return pool(
            values[:, None], positions, offsets, factors,
            policy=IdPolicy(rows.size), reduction=reduction, dtype=values.dtype,
        ).values[:, 0]  # fmt: skip

    scales = _power_of_two_below(reduce(jnp.abs(lax.stop_gradient(weights)), None, "max"))
    weights = weights / scales.at[owners].get(mode="clip")
    return weights, scales, reduce(weights, weights if squared else None, "sum")


def _power_of_two_below(values: Array) -> Array:
    """A divisor that changes no digit. It and its inverse are normal numbers."""
    limits, bits = jnp.finfo(values.dtype), np.dtype(f"i{values.dtype.itemsize}")
    exponents = lax.bitcast_convert_type(values, bits) & np.array(np.inf, values.dtype).view(bits)
    powers = lax.bitcast_convert_type(exponents, values.dtype)
    return jnp.clip(powers, limits.tiny, values.dtype.type(1) / limits.tiny)
