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

from jembed._autodiff._provenance import is_single_gradient
from jembed._autodiff._sparse_grad import (
    add_up,
    can_add_up,
    coalesced_rows,
    is_sparse,
    is_zero,
    parts_of,
    stacked_shape,
    summed_over_first_axis,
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
    """Computes the Euclidean norm of dense and sparse gradients together.

    Args:
        grads: A pytree of arrays and `SparseGrad`s.

    Returns:
        A scalar, which is the norm that the gradients would have if they were all dense. It is
        computed in at least float32.

    Examples:
        >>> import jembed, jax.numpy as jnp
        >>> table, ids = jnp.ones((3, 2)), jnp.array([2, 0, 2])
        >>> grad = jembed.grad(lambda table: jembed.embedding(table, ids).sum())(table)
        >>> round(float(jembed.optim.global_norm({"table": grad, "bias": jnp.ones(6)})), 3)
        4.0
    """

    def sum_of_squares(values: Array) -> Array:
        sizes = jnp.abs(values)
        return jnp.sum(jnp.square(sizes.astype(sum_dtype(sizes.dtype))))

    squares = _reduce_each(grads, sum_of_squares, sharded.sum_of_squares)
    return jnp.sqrt(sum(square.astype(float) for square in squares)).astype(float)


def all_finite(grads: Any) -> Array:
    """Tells whether dense and sparse gradients are free of infinities and NaNs.

    Args:
        grads: A pytree of arrays and `SparseGrad`s.

    Returns:
        A boolean scalar array.

    Examples:
        >>> import jembed, jax.numpy as jnp
        >>> table, ids = jnp.ones((3, 2)), jnp.array([2, 0, 2])
        >>> grad = jembed.grad(lambda table: jembed.embedding(table, ids).sum())(table)
        >>> bool(jembed.optim.all_finite(grad)), bool(jembed.optim.all_finite(grad * jnp.inf))
        (True, False)
    """
    checks = _reduce_each(grads, lambda values: jnp.isfinite(values).all(), sharded.all_finite)
    return functools.reduce(operator.and_, checks, jnp.array(True))


def scale(grads: Any, factor: ArrayLike) -> Any:
    """Multiplies dense and sparse gradients by a scalar, for example to undo a loss scale.

    Args:
        grads: A pytree of arrays and `SparseGrad`s.
        factor: The scalar. The products are computed in at least float32.

    Returns:
        A pytree of the same structure and dtypes. Sparse gradients stay sparse.

    Examples:
        >>> import jembed, jax.numpy as jnp
        >>> table, ids = jnp.ones((3, 2)), jnp.array([2, 0, 2])
        >>> grad = jembed.grad(lambda table: jembed.embedding(table, ids).sum())(table)
        >>> jembed.optim.scale({"table": grad}, 0.5)["table"].to_dense().tolist()
        [[0.5, 0.5], [0.0, 0.0], [1.0, 1.0]]
    """

    def one(grad: Any) -> Any:
        if is_sparse(grad):
            return grad * factor
        wide = _wide(grad)
        return (grad.astype(wide) * jnp.asarray(factor).astype(wide)).astype(grad.dtype)

    return jax.tree.map(one, grads, is_leaf=is_sparse)


def clip_by_global_norm(grads: Any, max_norm: ArrayLike) -> Any:
    """Scales dense and sparse gradients down together if their `global_norm` exceeds a limit.

    Unlike `optax.clip_by_global_norm`, it is a plain function and not a transformation.

    Args:
        grads: A pytree of arrays and `SparseGrad`s.
        max_norm: The limit.

    Returns:
        A pytree of the same structure, whose global norm is at most `max_norm`.

    Examples:
        >>> import jembed, jax.numpy as jnp
        >>> table, ids = jnp.ones((3, 2)), jnp.array([2, 0, 2])
        >>> grad = jembed.grad(lambda table: jembed.embedding(table, ids).sum())(table)
        >>> clipped = jembed.optim.clip_by_global_norm({"table": grad, "bias": jnp.ones(6)}, 2.0)
        >>> clipped["table"].to_dense().round(3).tolist()
        [[0.5, 0.5], [0.0, 0.0], [1.0, 1.0]]
    """
    grads = coalesced(grads)  # The norm needs that, and the update then has less to do.
    norm = global_norm(grads)
    return scale(grads, jnp.where(norm <= max_norm, 1, max_norm / norm))


def accumulate(*grads: Any, mean: bool = False) -> Any:
    """Adds up or averages the gradients of microbatches, and keeps sparse ones sparse.

    `accumulate(g1, g2, ...)` and `accumulate([g1, g2, ...])` add up separate gradients.
    `accumulate(stacked)` sums over the first axis of what `lax.scan` or `vmap` has stacked. Let a
    scan return its gradients as outputs: a sum of `SparseGrad`s grows, so it cannot be the carry.

    Prefer the list where a group may have only one gradient. Once it has left `jit`, a single
    gradient without a `SparseGrad` looks like a stacked one, and is then refused, at the latest by
    the optimizer.

    Args:
        *grads: Several pytrees of gradients with the same structure, one list of them, or one
            pytree of stacked gradients.
        mean: Whether to divide the sum by the number of microbatches.

    Returns:
        One pytree of gradients.

    Raises:
        ValueError: If there is no gradient, separate gradients differ in shape, or stacked ones do
            not share a first axis.

    Examples:
        >>> import jembed, jax.numpy as jnp
        >>> table, ids = jnp.ones((3, 2)), jnp.array([2, 0, 2])
        >>> grad = jembed.grad(lambda table: jembed.embedding(table, ids).sum())(table)
        >>> jembed.optim.accumulate([grad, 3 * grad], mean=True).to_dense().tolist()
        [[2.0, 2.0], [0.0, 0.0], [4.0, 4.0]]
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
        if not (used := [grad for grad in grads if not is_zero(grad)]):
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
        total = summed_over_first_axis(grad) if is_sparse(grad) else grad.sum(0, _wide(grad))
        return (total / grad.shape[0] if mean else total).astype(grad.dtype)

    return jax.tree.map(add, tree, is_leaf=is_sparse)
