"""Optimizer rules for the kernels' tests, written for `xp`, which is NumPy or jax.numpy."""

import functools

import jax.numpy as jnp

from jembed._core._kernel_types import RowRule

SCALARS = {"lr": 0.25, "eps": 0.125}


def sgd(xp, row, grad, slots, scalars, row_mean):
    return row - scalars["lr"] * grad, ()


def rowwise_adagrad(xp, row, grad, slots, scalars, row_mean):
    total = slots[0] + row_mean(grad * grad)
    return row - scalars["lr"] * grad / (xp.sqrt(total) + scalars["eps"]), (total,)


def adam(xp, row, grad, slots, scalars, row_mean):
    mean, square = 0.9 * slots[0] + 0.1 * grad, 0.99 * slots[1] + 0.01 * grad**2
    return row - scalars["lr"] * mean / (xp.sqrt(square) + scalars["eps"]), (mean, square)


def ftrl(xp, row, grad, slots, scalars, row_mean):
    square = slots[0] + xp.square(grad)
    linear = slots[1] + grad - (xp.sqrt(square) - xp.sqrt(slots[0])) / scalars["lr"] * row
    excess = xp.sign(linear) * xp.maximum(xp.abs(linear) - 0.5, 0)
    row = -excess * scalars["lr"] / (xp.sqrt(square) + scalars["eps"])
    return xp.where(xp.abs(linear) > 0.5, row, 0.0), (square, linear)


def rowwise_lamb(xp, row, grad, slots, scalars, row_mean):
    """Has both kinds of slot, and a mean that depends on an earlier one."""
    mean, square = 0.9 * slots[0] + 0.1 * grad, 0.99 * slots[1] + 0.01 * row_mean(grad * grad)
    step = mean / (xp.sqrt(square) + scalars["eps"]) + 0.01 * row
    row_norm, step_norm = xp.sqrt(row_mean(row * row)), xp.sqrt(row_mean(step * step))
    trust = xp.where((row_norm > 0) & (step_norm > 0), row_norm / step_norm, 1.0)
    return row - scalars["lr"] * trust * step, (mean, square)


SLOT_RANKS = {sgd: (), rowwise_adagrad: (1,), adam: (2, 2), ftrl: (2, 2), rowwise_lamb: (2, 1)}


def as_row_rule(step):
    return RowRule(functools.partial(step, jnp))
