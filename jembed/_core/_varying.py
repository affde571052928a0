"""Which axes of an enclosing shard_map an array varies along."""

from collections.abc import Iterable
from typing import Any

import jax
from jax import Array, lax


def varying_axes(array: Any) -> frozenset:
    return jax.typeof(array).manual_axis_type.varying


def without_varying_axes(aval: Any) -> Any:
    return aval.update(manual_axis_type=aval.manual_axis_type.update(varying=frozenset()))


def vary_along(array: Array, axes: Iterable) -> Array:
    missing = tuple(sorted(set(axes) - varying_axes(array), key=str))
    return lax.pcast(array, missing, to="varying") if missing else array


def vary_alike(tree: Any, *others: Any) -> Any:
    """Marks each array in `tree` as varying wherever one of them, or one in `others`, does."""
    axes = frozenset().union(*map(varying_axes, jax.tree.leaves((tree, others))))
    return jax.tree.map(lambda array: vary_along(array, axes), tree) if axes else tree
