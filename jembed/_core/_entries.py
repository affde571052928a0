"""Joins the entries of several gradients into those of their sum."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jembed._core._kernel_types import MAX_ROWS, NO_ROW, Entries, sum_dtype


def no_entries(width: int, dtype: np.dtype) -> Entries:
    """A zero gradient. It has one entry that takes no part, since kernels take no empty arrays."""
    nothing = jnp.full(1, NO_ROW, np.int32)
    return Entries(nothing, nothing, jnp.zeros((1, width), dtype))


def one_entry_each(targets: Array, values: Array) -> Entries:
    return Entries(targets, lax.iota(np.int32, targets.size), values)


def shift(indices: Array, by: Array | int, limit: int) -> Array:
    """Adds `by` to the indices in [0, limit). The others must not land in a neighbour's range."""
    return jnp.where((indices >= 0) & (indices < limit), indices + by, NO_ROW)


def stack_indices(indices: Array, limit: int) -> Array:
    """Makes `indices[t]`, which point into [0, limit), point into the t-th such range."""
    if isinstance(total := indices.shape[0] * limit, int) and total > MAX_ROWS:
        raise ValueError(
            f"{indices.shape[0]:,} arrays of {limit:,} rows are more than the {MAX_ROWS:,} rows"
            " that one kernel call can number. Map or scan over fewer of them at a time."
        )
    return shift(indices, lax.broadcasted_iota(np.int32, indices.shape, 0) * limit, limit)


def merge_first_axes(array: Array) -> Array:
    return array.reshape(array.shape[0] * array.shape[1], *array.shape[2:])


def interleave_features(tree: Any, features: int) -> Any:
    """Reorders rows that are some features' batches, so that each example's features follow."""

    def one(array: Array) -> Array:
        return merge_first_axes(array.reshape(features, -1, *array.shape[1:]).swapaxes(0, 1))

    return tree if features == 1 else jax.tree.map(one, tree)


def flatten(stacked: Entries) -> Entries:
    """The sum over a leading axis that all the arrays have."""
    targets, sources, values, weights, argmax = stacked
    return Entries(
        merge_first_axes(targets),
        merge_first_axes(stack_indices(sources, values.shape[1])),
        merge_first_axes(values),
        None if weights is None else merge_first_axes(weights),
        None if argmax is None else merge_first_axes(stack_indices(argmax, targets.shape[1])),
    )


def concatenate(parts: Sequence[Entries]) -> Entries:
    """The sum of `parts`, of which all or none have argmax."""
    if len(parts) == 1:
        return parts[0]
    dtypes = {part.values.dtype for part in parts}
    wide = max(map(sum_dtype, dtypes), key=lambda dtype: dtype.itemsize)
    dtype = dtypes.pop() if len(dtypes) == 1 else wide
    sources, weights, argmax = [], [], []
    values_before = entries_before = 0
    for part in parts:
        size, num_values = part.targets.size, part.values.shape[0]
        sources.append(shift(part.sources, values_before, num_values))
        weights.append(jnp.ones(size, wide) if part.weights is None else part.weights.astype(wide))
        if part.argmax is not None:
            argmax.append(shift(part.argmax, entries_before, size))
        values_before += num_values
        entries_before += size
    return Entries(
        jnp.concatenate([part.targets for part in parts]),
        jnp.concatenate(sources),
        jnp.concatenate([part.values.astype(dtype) for part in parts]),
        jnp.concatenate(weights) if any(part.weights is not None for part in parts) else None,
        jnp.concatenate(argmax) if argmax else None,
    )


def joined_types(ids: Sequence[Any], offsets: Sequence[Any]) -> tuple[Any, Any]:
    """The results of `Kernels.join`."""
    pairs = zip(ids, offsets, strict=True)
    num_bags = sum(own.shape[0] if own.ndim == 2 else ends.shape[0] - 1 for own, ends in pairs)
    sizes = sum(own.size for own in ids), num_bags + 1
    return tuple(jax.ShapeDtypeStruct((size,), np.int32) for size in sizes)  # type: ignore[return-value]
