"""Each rule's arithmetic on one row, which XLA and Pallas both trace.

cpu_kernels/update_loops.h restates those that have a fused name, and the tests hold the two alike.
"""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array

from jembed._kernel_types import RowMean, RowRule, Scalars, Slots

Direction = Callable[[Array, Slots, Scalars, RowMean], tuple[Array, Slots]]


def _descent(direction: Direction, fused_name: str | None = None) -> RowRule:
    """A step against `direction`, with both kinds of weight decay."""

    def step(row: Array, grad: Array, slots: Slots, s: Scalars, mean: RowMean) -> tuple:
        change, slots = direction(grad + s["l2"] * row, slots, s, mean)
        kept = 1 - s["learning_rate"] * s["weight_decay"]
        return kept * row - s["learning_rate"] * change, slots

    return RowRule(step, fused_name)


def _sgd(grad: Array, slots: Slots, s: Scalars, mean: RowMean) -> tuple:
    return grad, ()


def _momentum(grad: Array, slots: Slots, s: Scalars, mean: RowMean) -> tuple:
    velocity = s["momentum"] * slots[0] + grad
    return velocity, (velocity,)


def _nesterov(grad: Array, slots: Slots, s: Scalars, mean: RowMean) -> tuple:
    velocity, slots = _momentum(grad, slots, s, mean)
    return grad + s["momentum"] * velocity, slots


def _adagrad(grad: Array, slots: Slots, s: Scalars, mean: RowMean) -> tuple:
    squares = slots[0] + mean(grad * grad)
    return grad / (jnp.sqrt(squares) + s["eps"]), (squares,)


def _adam(grad: Array, slots: Slots, s: Scalars, mean: RowMean) -> tuple:
    first = s["b1"] * slots[0] + s["one_minus_b1"] * grad
    second = s["b2"] * slots[1] + s["one_minus_b2"] * mean(grad * grad)
    root = jnp.sqrt(second * s["correction2"])
    return first * s["correction1"] / (root + s["eps"]), (first, second)


def _for_each_element(rowwise: Direction) -> Direction:
    return lambda grad, slots, s, _: rowwise(grad, slots, s, lambda squares: squares)


def _norm(values: Array, mean: RowMean) -> Array:
    """Up to a factor that a ratio of two norms cancels."""
    return jnp.sqrt(mean(values * values))


def _ratio_or(above: Array, below: Array, otherwise: float) -> Array:
    """The ratio of two numbers that are not negative, unless one of them is 0."""
    ratio = above / jnp.where(below == 0, 1, below)
    return jnp.where(jnp.minimum(above, below) == 0, otherwise, ratio)


def _lamb(row: Array, grad: Array, slots: Slots, s: Scalars, mean: RowMean) -> tuple:
    change, slots = _for_each_element(_adam)(grad, slots, s, mean)
    change += s["weight_decay"] * row
    trust = _ratio_or(_norm(row, mean), _norm(change, mean), 1)
    return row - s["learning_rate"] * trust * change, slots


def _lars(row: Array, grad: Array, slots: Slots, s: Scalars, mean: RowMean) -> tuple:
    size = _norm(row, mean)
    trust = _ratio_or(
        s["trust_coefficient"] * size, _norm(grad, mean) + s["weight_decay"] * size, 1
    )
    change = s["learning_rate"] * trust * (grad + s["weight_decay"] * row)
    velocity = s["momentum"] * slots[0] + change
    return row - velocity, (velocity,)


def _ftrl(row: Array, grad: Array, slots: Slots, s: Scalars, mean: RowMean) -> tuple:
    before, linear = slots
    squares = before + grad * grad
    # √s' − √s, in a form that does not cancel.
    growth = _ratio_or(grad * grad, jnp.sqrt(squares) + jnp.sqrt(before), 0)
    moved = linear + grad - growth / s["learning_rate"] * row
    shrunk = jnp.where(moved < 0, -moved - s["l1"], s["l1"] - moved)
    curvature = (s["beta"] + jnp.sqrt(squares)) / s["learning_rate"] + s["l2"]
    solved = jnp.where(jnp.abs(moved) <= s["l1"], 0, shrunk / curvature)
    paused = s["learning_rate"] == 0
    return jnp.where(paused, row, solved), (squares, jnp.where(paused, linear, moved))


SGD = _descent(_sgd, "sgd")
MOMENTUM = _descent(_momentum, "momentum")
NESTEROV = _descent(_nesterov, "nesterov")
ADAGRAD = _descent(_for_each_element(_adagrad), "adagrad")
ROWWISE_ADAGRAD = _descent(_adagrad, "rowwise_adagrad")
ADAM = _descent(_for_each_element(_adam), "adam")
PARTIAL_ROWWISE_ADAM = _descent(_adam, "partial_rowwise_adam")
LAMB = RowRule(_lamb)
LARS = RowRule(_lars)
FTRL = RowRule(_ftrl)
