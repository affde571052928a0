"""Which axes of an enclosing shard_map an array varies along."""

from collections.abc import Iterable
from typing import Any

import jax
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir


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


def varying_at_most(array: Array, allowed: Iterable = ()) -> Array:
    """An array that is known to be equal along the other axes, typed so with no communication."""
    axes = tuple(sorted(varying_axes(array) - set(allowed), key=str))
    return _equal.bind(array, axes=axes) if axes else array


def _equal_type(aval: Any, *, axes: tuple) -> Any:
    varying = aval.manual_axis_type.varying - set(axes)
    return aval.update(manual_axis_type=aval.manual_axis_type.update(varying=varying))


_equal = Primitive("jembed_equal_along")
_equal.def_impl(lambda array, *, axes: array)
_equal.def_abstract_eval(_equal_type)
mlir.register_lowering(_equal, lambda context, array, *, axes: [array])
ad.defjvp(_equal, lambda tangent, array, *, axes: lax.pmean(tangent, axes))
batching.defvectorized(_equal)
