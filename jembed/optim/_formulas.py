"""Each rule's arithmetic on one row, which XLA and Pallas both trace.

cpu_kernels/loops/update_loops.h restates those with a fused name. The tests hold the two alike.
"""

import functools
from collections.abc import Callable

import jax.numpy as jnp
from jax import Array

from jembed._core._kernel_types import RowMean, RowRule, RowState, Scalars
from jembed._pickled import pickled

Direction = Callable[[Array, RowState, Scalars, RowMean], tuple[Array, RowState]]


@pickled
def _descend(
    direction: Direction, row: Array, grad: Array, slots: RowState, s: Scalars, mean: RowMean
) -> tuple:
    """A step against `direction`, with both kinds of weight decay."""
    change, slots = direction(grad + s["l2"] * row, slots, s, mean)
    kept = 1 - s["learning_rate"] * s["weight_decay"]
    return kept * row - s["learning_rate"] * change, slots


def _descent(direction: Direction, fused_name: str | None = None) -> RowRule:
    return RowRule(functools.partial(_descend, direction), fused_name)


@pickled
def _sgd(grad: Array, slots: RowState, s: Scalars, mean: RowMean) -> tuple:
    return grad, ()


@pickled
def _momentum(grad: Array, slots: RowState, s: Scalars, mean: RowMean) -> tuple:
    velocity = s["momentum"] * slots[0] + grad
    return velocity, (velocity,)


@pickled
def _nesterov(grad: Array, slots: RowState, s: Scalars, mean: RowMean) -> tuple:
    velocity, slots = _momentum(grad, slots, s, mean)
    return grad + s["momentum"] * velocity, slots


@pickled
def _adagrad(grad: Array, slots: RowState, s: Scalars, mean: RowMean) -> tuple:
    squares = slots[0] + mean(grad * grad)
    return grad / (jnp.sqrt(squares) + s["eps"]), (squares,)


@pickled
def _adam(grad: Array, slots: RowState, s: Scalars, mean: RowMean) -> tuple:
    first = s["b1"] * slots[0] + s["one_minus_b1"] * grad
    second = s["b2"] * slots[1] + s["one_minus_b2"] * mean(grad * grad)
    root = jnp.sqrt(second * s["correction2"])
    return first * s["correction1"] / (root + s["eps"]), (first, second)


@pickled
def _without_means(
    rowwise: Direction, grad: Array, slots: RowState, s: Scalars, _: RowMean
) -> tuple:
    return rowwise(grad, slots, s, lambda squares: squares)


def _for_each_element(rowwise: Direction) -> Direction:
    return functools.partial(_without_means, rowwise)


def _norm(values: Array, mean: RowMean) -> Array:
    """Up to a factor that a ratio of two norms cancels."""
    return jnp.sqrt(mean(values * values))


def _ratio_or(above: Array, below: Array, otherwise: float) -> Array:
    """The ratio of two numbers that are not negative, unless one of them is 0."""
    ratio = above / jnp.where(below == 0, 1, below)
    return jnp.where(jnp.minimum(above, below) == 0, otherwise, ratio)


@pickled
def _lamb(row: Array, grad: Array, slots: RowState, s: Scalars, mean: RowMean) -> tuple:
    change, slots = _for_each_element(_adam)(grad, slots, s, mean)
    change += s["weight_decay"] * row
    trust = _ratio_or(_norm(row, mean), _norm(change, mean), 1)
    return row - s["learning_rate"] * trust * change, slots


@pickled
def _lars(row: Array, grad: Array, slots: RowState, s: Scalars, mean: RowMean) -> tuple:
    size = _norm(row, mean)
    trust = _ratio_or(
        s["trust_coefficient"] * size, _norm(grad, mean) + s["weight_decay"] * size, 1
    )
    change = s["learning_rate"] * trust * (grad + s["weight_decay"] * row)
    velocity = s["momentum"] * slots[0] + change
    return row - velocity, (velocity,)


@pickled
def _ftrl(row: Array, grad: Array, slots: RowState, s: Scalars, mean: RowMean) -> tuple:
    def pull(squares: Array) -> Array:
        return (s["beta"] + jnp.sqrt(squares)) / s["learning_rate"]

    def solve(linear: Array, squares: Array) -> Array:
        shrunk = jnp.where(linear < 0, -linear - s["l1"], s["l1"] - linear)
        return jnp.where(jnp.abs(linear) <= s["l1"], 0, shrunk / (pull(squares) + s["l2"]))

    before, linear = slots
    # The new row follows from the state alone, which must first learn of a row that it did not set.
    implied = solve(linear, before)
    was_set = jnp.abs(row - implied) > s["relative_gap"] * jnp.abs(implied) + s["absolute_gap"]
    start = jnp.where(was_set, -row * pull(before), linear)
    squares = before + grad * grad
    # √s' − √s, in a form that does not cancel.
    growth = _ratio_or(grad * grad, jnp.sqrt(squares) + jnp.sqrt(before), 0)
    moved = start + grad - growth / s["learning_rate"] * row
    paused = jnp.minimum(s["learning_rate"], s["beta"] + squares) == 0
    return jnp.where(paused, row, solve(moved, squares)), (
        squares,
        jnp.where(paused, linear, moved),
    )


SGD = _descent(_sgd, "sgd")
MOMENTUM = _descent(_momentum, "momentum")
NESTEROV = _descent(_nesterov, "nesterov")
ADAGRAD = _descent(_for_each_element(_adagrad), "adagrad")
ROWWISE_ADAGRAD = _descent(_adagrad, "rowwise_adagrad")
ADAM = _descent(_for_each_element(_adam), "adam")
PARTIAL_ROWWISE_ADAM = _descent(_adam, "partial_rowwise_adam")
LAMB = RowRule(_lamb, "lamb")
LARS = RowRule(_lars, "lars")
FTRL = RowRule(_ftrl, "ftrl")
