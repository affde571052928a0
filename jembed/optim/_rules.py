"""The sparse optimizers.

In the formulas, w is a row and g its gradient, summed over the batch. Means and norms are over one
row. Only touched rows change, and so only they decay.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jembed._core._inputs import is_traced
from jembed._core._kernel_types import RowRule
from jembed.optim import _formulas
from jembed.optim._base import FormulaRule, Rule, Slot

LearningRate = ArrayLike | Callable[[Any], ArrayLike]


def sgd(
    learning_rate: LearningRate,
    *,
    l2: float = 0.0,
    weight_decay: float = 0.0,
    stochastic_rounding: bool = True,
) -> Rule:
    """w −= lr·g.

    Args:
        learning_rate: a number, or an optax schedule.
        l2: adds l2·w to g before anything else.
        weight_decay: decoupled decay; w is first multiplied by 1 − lr·weight_decay.
        stochastic_rounding: rounds the new rows of a 16-bit table up or down at random, so that
            steps too small for 16 bits still count on average. The draws depend only on the step,
            the row and the column.
    """
    settings = {"l2": l2, "weight_decay": weight_decay}
    return _rule("sgd", _formulas.SGD, (), learning_rate, stochastic_rounding, settings)


def momentum(
    learning_rate: LearningRate,
    momentum: float = 0.9,
    *,
    nesterov: bool = False,
    l2: float = 0.0,
    weight_decay: float = 0.0,
    stochastic_rounding: bool = True,
) -> Rule:
    """m = momentum·m + g; w −= lr·m, or lr·(g + momentum·m) with `nesterov`.

    The other arguments are those of `sgd`.
    """
    _check_fractions(momentum=momentum)
    formula = _formulas.NESTEROV if nesterov else _formulas.MOMENTUM
    settings = {"momentum": momentum, "l2": l2, "weight_decay": weight_decay}
    slots = (Slot("velocity"),)
    return _rule("momentum", formula, slots, learning_rate, stochastic_rounding, settings)


def adagrad(
    learning_rate: LearningRate,
    *,
    eps: float = 1e-8,
    initial_accumulator_value: float = 0.0,
    l2: float = 0.0,
    weight_decay: float = 0.0,
    stochastic_rounding: bool = True,
) -> Rule:
    """s += g²; w −= lr·g / (√s + eps).

    As in FBGEMM and PyTorch, and unlike in optax, eps is outside the root and s starts at 0. The
    other arguments are those of `sgd`.
    """
    slots = (_accumulator(initial_accumulator_value, eps, is_one_per_row=False),)
    settings = {"eps": eps, "l2": l2, "weight_decay": weight_decay}
    return _rule("adagrad", _formulas.ADAGRAD, slots, learning_rate, stochastic_rounding, settings)


def rowwise_adagrad(
    learning_rate: LearningRate,
    *,
    eps: float = 1e-8,
    initial_accumulator_value: float = 0.0,
    l2: float = 0.0,
    weight_decay: float = 0.0,
    stochastic_rounding: bool = True,
) -> Rule:
    """s += mean(g²); w −= lr·g / (√s + eps), with one s for each row.

    The arguments are those of `adagrad`.
    """
    slots = (_accumulator(initial_accumulator_value, eps, is_one_per_row=True),)
    settings = {"eps": eps, "l2": l2, "weight_decay": weight_decay}
    formula = _formulas.ROWWISE_ADAGRAD
    return _rule("rowwise_adagrad", formula, slots, learning_rate, stochastic_rounding, settings)


def adam(
    learning_rate: LearningRate,
    b1: float = 0.9,
    b2: float = 0.999,
    eps: float = 1e-8,
    *,
    l2: float = 0.0,
    weight_decay: float = 0.0,
    stochastic_rounding: bool = True,
) -> Rule:
    """Lazy Adam: m = b1·m + (1 − b1)·g; v = b2·v + (1 − b2)·g²; w −= lr·m̂ / (√v̂ + eps).

    m̂ and v̂ are corrected for their bias by the table's step count. A row that a step does not
    touch keeps its value and its moments. The other arguments are those of `sgd`.
    """
    settings = {"b1": b1, "b2": b2, "eps": eps, "l2": l2, "weight_decay": weight_decay}
    slots = _moments(settings, one_square_per_row=False)
    return _rule("adam", _formulas.ADAM, slots, learning_rate, stochastic_rounding, settings)


def partial_rowwise_adam(
    learning_rate: LearningRate,
    b1: float = 0.9,
    b2: float = 0.999,
    eps: float = 1e-8,
    *,
    l2: float = 0.0,
    weight_decay: float = 0.0,
    stochastic_rounding: bool = True,
) -> Rule:
    """`adam` with one v for each row, which is fed by mean(g²)."""
    settings = {"b1": b1, "b2": b2, "eps": eps, "l2": l2, "weight_decay": weight_decay}
    slots = _moments(settings, one_square_per_row=True)
    name, formula = "partial_rowwise_adam", _formulas.PARTIAL_ROWWISE_ADAM
    return _rule(name, formula, slots, learning_rate, stochastic_rounding, settings)


def lamb(
    learning_rate: LearningRate,
    b1: float = 0.9,
    b2: float = 0.999,
    eps: float = 1e-8,
    *,
    weight_decay: float = 0.0,
    stochastic_rounding: bool = True,
) -> Rule:
    """u = m̂ / (√v̂ + eps) + weight_decay·w, with `adam`'s moments; w −= lr·(‖w‖ / ‖u‖)·u.

    The ratio counts as 1 if either norm is 0.
    """
    settings = {"b1": b1, "b2": b2, "eps": eps, "weight_decay": weight_decay}
    slots = _moments(settings, one_square_per_row=False)
    return _rule("lamb", _formulas.LAMB, slots, learning_rate, stochastic_rounding, settings)


def lars(
    learning_rate: LearningRate,
    momentum: float = 0.9,
    *,
    trust_coefficient: float = 0.001,
    weight_decay: float = 0.0,
    stochastic_rounding: bool = True,
) -> Rule:
    """a = trust_coefficient·‖w‖ / (‖g‖ + wd·‖w‖); m = momentum·m + lr·a·(g + wd·w); w −= m.

    wd is `weight_decay`. The ratio a counts as 1 if either of its sides is 0.
    """
    _check_fractions(momentum=momentum)
    settings = {
        "momentum": momentum,
        "trust_coefficient": trust_coefficient,
        "weight_decay": weight_decay,
    }
    slots = (Slot("velocity"),)
    return _rule("lars", _formulas.LARS, slots, learning_rate, stochastic_rounding, settings)


def ftrl(
    learning_rate: LearningRate,
    *,
    l1: float = 0.0,
    l2: float = 0.0,
    beta: float = 0.0,
    initial_accumulator_value: float = 0.1,
    stochastic_rounding: bool = True,
) -> Rule:
    """FTRL-Proximal: s' = s + g²; z += g − (√s' − √s)·w / lr; then w is solved for anew.

    w = 0 if |z| ≤ l1, and else (sign(z)·l1 − z) / ((beta + √s') / lr + l2). While lr is 0, w and z
    stay as they are. TensorFlow's l2 is half of this one.

    z starts at −w·(beta + √s) / lr, and not at 0 as in TensorFlow, so that training goes on from
    the row's first value and does not discard it. With a constant lr, the same holds for a row
    that has been written since its last step.
    """
    _check_not_negative(initial_accumulator_value=initial_accumulator_value)
    slots = (Slot("accumulator", False, initial_accumulator_value), Slot("linear"))
    settings = {"l1": l1, "l2": l2, "beta": beta}
    return _rule("ftrl", _formulas.FTRL, slots, learning_rate, stochastic_rounding, settings)


def _rule(
    name: str,
    formula: RowRule,
    slots: tuple[Slot, ...],
    learning_rate: LearningRate,
    stochastic_rounding: bool,
    settings: dict[str, float],
) -> Rule:
    _check_not_negative(**settings)
    if not callable(learning_rate) and not is_traced(learning_rate):
        _check_not_negative(learning_rate=learning_rate)

    scalars = functools.partial(_scalars, name, learning_rate, settings)
    return FormulaRule(name, formula, slots, scalars, stochastic_rounding)


def _scalars(
    name: str,
    learning_rate: LearningRate,
    settings: dict[str, float],
    count: Array,
    dtype: DTypeLike = np.float32,
) -> dict[str, Any]:
    rate = learning_rate(count) if callable(learning_rate) else learning_rate
    values: dict[str, Any] = {"learning_rate": rate, **settings}
    for i in (1, 2) if "b1" in settings else ():
        # float32 cannot hold 0.999 well enough to be subtracted from 1.
        decay = float(settings[f"b{i}"])
        values[f"one_minus_b{i}"] = 1 - decay
        log = math.log(decay) if decay else -math.inf
        values[f"correction{i}"] = -1 / jnp.expm1((count.astype(float) + 1) * log)
    if name == "ftrl":
        # How far a row may be from what its state implies. A schedule can take it anywhere.
        limits = jnp.finfo(dtype)
        values["relative_gap"] = 1e30 if callable(learning_rate) else 2 * float(limits.eps) + 1e-5
        values["absolute_gap"] = 2 * float(limits.smallest_subnormal)
    return values


def _accumulator(first_value: float, eps: float, is_one_per_row: bool) -> Slot:
    _check_not_negative(initial_accumulator_value=first_value)
    if first_value == 0:
        _check_eps(eps)
    return Slot("accumulator", is_one_per_row, first_value)


def _moments(settings: dict[str, float], one_square_per_row: bool) -> tuple[Slot, ...]:
    _check_fractions(b1=settings["b1"], b2=settings["b2"])
    _check_eps(settings["eps"])
    return Slot("first_moment"), Slot("second_moment", one_square_per_row)


def _check_eps(eps: float) -> None:
    if eps < np.finfo(np.float32).tiny:
        raise ValueError(f"eps is {eps}, so a gradient of 0 would give 0 / 0. Make it positive.")


def _check_not_negative(**settings: Any) -> None:
    for name, value in settings.items():
        is_number = np.ndim(value) == 0 and np.asarray(value).dtype.kind in "fiuV"
        if not is_number or not 0 <= value < math.inf:
            raise ValueError(f"{name} is {value!r}, but must be a finite number, 0 or more.")


def _check_fractions(**settings: float) -> None:
    for name, value in settings.items():
        if not 0 <= value < 1:
            raise ValueError(f"{name} is {value!r}, but must be at least 0 and less than 1.")
