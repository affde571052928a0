"""Operations on pytrees that hold dense and sparse gradients together."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jembed._autodiff._provenance import is_single_gradient, is_unused
from jembed._autodiff._sparse_grad import (
    SparseGrad,
    add_up,
    can_add_up,
    coalesced_rows,
    entries_of,
    is_sparse,
    parts_of,
    route_of,
    stacked_shape,
    with_entries,
)
from jembed._core._kernel_types import sum_dtype
from jembed.sharding import _gradients as sharded


def coalesced(grads: Any) -> Any:
    """Not those that would have to be shown to every device for it."""

    def one(grad: Any) -> Any:
        is_cheap = is_sparse(grad) and (
            stacked_shape(grad) or not sharded.goes_in_rounds(*parts_of(grad)[:2])
        )
        return grad.coalesce() if is_cheap else grad

    return jax.tree.map(one, grads, is_leaf=is_sparse)


def _reduce_each(grads: Any, of_values: Callable, of_unsent: Callable) -> list[Array]:
    """`of_values` sees an array that holds each element of a gradient once, and else zeros."""
    return [
        of_values(jnp.asarray(grad)) if not is_sparse(grad)
        else of_values(rows) if (rows := coalesced_rows(grad)) is not None
        else of_unsent(*parts_of(grad))
        for grad in jax.tree.leaves(coalesced(grads), is_leaf=is_sparse)
    ]  # fmt: skip


def global_norm(grads: Any) -> Array:
    """The norm of all the gradients together, as if they were dense, computed in float32."""

    def sum_of_squares(values: Array) -> Array:
        sizes = jnp.abs(values)
        return jnp.sum(jnp.square(sizes.astype(sum_dtype(sizes.dtype))))

    squares = _reduce_each(grads, sum_of_squares, sharded.sum_of_squares)
    return jnp.sqrt(sum(square.astype(float) for square in squares)).astype(float)


def all_finite(grads: Any) -> Array:
    """Whether no gradient holds an infinity or a NaN."""
    checks = _reduce_each(grads, lambda values: jnp.isfinite(values).all(), sharded.all_finite)
    return functools.reduce(operator.and_, checks, jnp.array(True))


def scale(grads: Any, factor: ArrayLike) -> Any:
    """Multiplies each gradient by a scalar, as undoing a loss scale does."""

    def one(grad: Any) -> Any:
        if is_sparse(grad):
            return grad * factor
        if is_unused(grad):
            return grad
        wide = _wide(grad)
        return (grad.astype(wide) * jnp.asarray(factor).astype(wide)).astype(grad.dtype)

    return jax.tree.map(one, grads, is_leaf=is_sparse)


def clip_by_global_norm(grads: Any, max_norm: ArrayLike) -> Any:
    """Scales the gradients down, if need be, so that their `global_norm` is `max_norm`."""
    grads = coalesced(grads)  # The norm needs that, and the update then has less to do.
    norm = global_norm(grads)
    return scale(grads, jnp.where(norm <= max_norm, 1, max_norm / norm))


def accumulate(*grads: Any, mean: bool = False) -> Any:
    """Adds up the gradients of microbatches, or averages them with `mean`.

    `accumulate(g1, g2, ...)` and `accumulate([g1, g2, ...])` add up separate gradients.
    `accumulate(stacked)` sums over the first axis of what `lax.scan` or `vmap` has stacked. Let a
    scan put its gradients out: a sum of `SparseGrad`s grows, so it cannot be the carry.

    Prefer the list where a group may have only one gradient. Once it has left `jit`, one without a
    `SparseGrad` looks like a stacked one, and is then refused, at the latest by the optimizer.
    """
    if len(grads) == 1 and isinstance(grads[0], list):
        return _add_separate(grads[0], mean)
    is_stacked = len(grads) == 1 and not _is_one_gradient(grads[0])
    return _add_stacked(grads[0], mean) if is_stacked else _add_separate(grads, mean)


def _is_one_gradient(tree: Any) -> bool:
    leaves = jax.tree.leaves(tree, is_leaf=is_sparse)
    return any(not stacked_shape(g) if is_sparse(g) else is_single_gradient(g) for g in leaves)


def _add_separate(trees: Any, mean: bool) -> Any:
    if not trees:
        raise ValueError("accumulate needs at least one gradient.")

    def add(*grads: Any) -> Any:
        if not (used := [grad for grad in grads if not is_unused(grad)]):
            return grads[0]
        if can_add_up(used) and not stacked_shape(used[0]):
            return add_up(used) / len(grads) if mean else add_up(used)
        if len(shapes := {grad.shape for grad in grads}) > 1:
            raise ValueError(f"accumulate got gradients of different shapes: {sorted(shapes)}.")
        total: Any = sum(grad.astype(_wide(grad)) for grad in used)
        return (total / len(grads) if mean else total).astype(grads[0].dtype)

    return jax.tree.map(add, *trees, is_leaf=is_sparse)


def _wide(grad: Any) -> np.dtype:
    return np.dtype(np.float32) if grad.dtype.itemsize < 4 else grad.dtype


def _add_stacked(tree: Any, mean: bool) -> Any:
    leaves = jax.tree.leaves(tree, is_leaf=is_sparse)
    counts = {(stacked_shape(leaf) if is_sparse(leaf) else leaf.shape)[:1] for leaf in leaves}
    if len(counts) > 1 or () in counts:
        raise ValueError(
            "accumulate got one gradient, whose arrays do not share a first axis to sum over."
            " Pass what scan or vmap stacked, or a list of gradients."
        )

    def add(grad: Any) -> Any:
        if not is_sparse(grad):
            total = grad.sum(axis=0, dtype=_wide(grad))
        else:
            flatten: Any = _flatten
            for _ in stacked_shape(grad)[1:]:
                flatten = jax.vmap(flatten, in_axes=1)
            total = flatten(grad)
        return (total / grad.shape[0] if mean else total).astype(grad.dtype)

    return jax.tree.map(add, tree, is_leaf=is_sparse)


def _flatten(stacked: SparseGrad) -> SparseGrad:
    return with_entries(stacked, sharded.flatten(route_of(stacked), entries_of(stacked)))
