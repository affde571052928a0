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
from jembed._pickled import pickled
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
    """Stochastic gradient descent on the rows that the gradient touches.

    For a row `w` with gradient `g`:

        w -= learning_rate * g

    Args:
        learning_rate: A number, or an optax schedule.
        l2: L2 regularization: adds `l2 * w` to `g` before anything else.
        weight_decay: Decoupled weight decay: first multiplies `w` by
            `1 - learning_rate * weight_decay`. Only touched rows decay.
        stochastic_rounding: Whether to round the updated rows of a 16-bit table up or down at
            random, so that steps too small for 16 bits still count on average. The draws depend
            only on the step, the row and the column, so runs repeat.

    Returns:
        A `Rule`. Pass it to `jembed.Optimizer` as `sparse`, or call its `init` and `apply`.

    Raises:
        ValueError: If a setting is negative or not finite.

    Examples:
        >>> import jembed, jax.numpy as jnp
        >>> rule = jembed.optim.sgd(0.5)
        >>> table, ids = jnp.ones((3, 2)), jnp.array([2, 0, 2])
        >>> grad = jembed.grad(lambda table: jembed.embedding(table, ids).sum())(table)
        >>> table, state = rule.apply(table, rule.init(table), grad)
        >>> [round(value, 3) for value in table[:, 0].tolist()]
        [0.5, 1.0, 0.0]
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
    """SGD with momentum. Only the rows that the gradient touches move, or lose momentum.

    For a row `w` with gradient `g` and velocity `m`:

        m = momentum * m + g
        w -= learning_rate * m

    Args:
        learning_rate: A number, or an optax schedule.
        momentum: The decay rate of the velocity.
        nesterov: Whether to use Nesterov's momentum, whose step is
            `learning_rate * (g + momentum * m)`.
        l2: L2 regularization: adds `l2 * w` to `g` before anything else.
        weight_decay: Decoupled weight decay: first multiplies `w` by
            `1 - learning_rate * weight_decay`. Only touched rows decay.
        stochastic_rounding: Whether to round the updated rows of a 16-bit table up or down at
            random, so that steps too small for 16 bits still count on average. The draws depend
            only on the step, the row and the column, so runs repeat.

    Returns:
        A `Rule`. Pass it to `jembed.Optimizer` as `sparse`, or call its `init` and `apply`.

    Raises:
        ValueError: If a setting is negative or not finite, or `momentum` is 1 or more.

    Examples:
        >>> import jembed, jax.numpy as jnp
        >>> rule = jembed.optim.momentum(0.1, nesterov=True)
        >>> table, ids = jnp.ones((3, 2)), jnp.array([2, 0, 2])
        >>> grad = jembed.grad(lambda table: jembed.embedding(table, ids).sum())(table)
        >>> table, state = rule.apply(table, rule.init(table), grad)
        >>> [round(value, 3) for value in table[:, 0].tolist()]
        [0.81, 1.0, 0.62]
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
    """Adagrad with one accumulator for each element. Only touched rows change.

    For a row `w` with gradient `g` and accumulators `s`:

        s += g**2
        w -= learning_rate * g / (sqrt(s) + eps)

    Args:
        learning_rate: A number, or an optax schedule.
        eps: Added outside the square root, as in FBGEMM and PyTorch and unlike in `optax.adagrad`.
        initial_accumulator_value: The starting value of `s`. The default is that of FBGEMM and
            PyTorch, and not optax's.
        l2: L2 regularization: adds `l2 * w` to `g` before anything else.
        weight_decay: Decoupled weight decay: first multiplies `w` by
            `1 - learning_rate * weight_decay`. Only touched rows decay.
        stochastic_rounding: Whether to round the updated rows of a 16-bit table up or down at
            random, so that steps too small for 16 bits still count on average. The draws depend
            only on the step, the row and the column, so runs repeat.

    Returns:
        A `Rule`. Pass it to `jembed.Optimizer` as `sparse`, or call its `init` and `apply`.

    Raises:
        ValueError: If a setting is negative or not finite, or `eps` and `initial_accumulator_value`
            are both 0.

    Examples:
        >>> import jembed, jax.numpy as jnp
        >>> rule = jembed.optim.adagrad(0.5)
        >>> table, ids = jnp.ones((3, 2)), jnp.array([2, 0, 2])
        >>> grad = jembed.grad(lambda table: jembed.embedding(table, ids).sum())(table)
        >>> table, state = rule.apply(table, rule.init(table), grad)
        >>> [round(value, 3) for value in table[:, 0].tolist()]
        [0.5, 1.0, 0.5]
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
    """Adagrad with one accumulator for each row. Only the rows that the gradient touches change.

    For a row `w` with gradient `g` and accumulator `s`, where the mean is over the row:

        s += mean(g**2)
        w -= learning_rate * g / (sqrt(s) + eps)

    Args:
        learning_rate: A number, or an optax schedule.
        eps: Added outside the square root, as in FBGEMM and PyTorch and unlike in `optax.adagrad`.
        initial_accumulator_value: The starting value of `s`. The default is that of FBGEMM and
            PyTorch, and not optax's.
        l2: L2 regularization: adds `l2 * w` to `g` before anything else.
        weight_decay: Decoupled weight decay: first multiplies `w` by
            `1 - learning_rate * weight_decay`. Only touched rows decay.
        stochastic_rounding: Whether to round the updated rows of a 16-bit table up or down at
            random, so that steps too small for 16 bits still count on average. The draws depend
            only on the step, the row and the column, so runs repeat.

    Returns:
        A `Rule`. Pass it to `jembed.Optimizer` as `sparse`, or call its `init` and `apply`.

    Raises:
        ValueError: If a setting is negative or not finite, or `eps` and `initial_accumulator_value`
            are both 0.

    Examples:
        >>> import jembed, jax.numpy as jnp
        >>> rule = jembed.optim.rowwise_adagrad(0.5)
        >>> table, ids = jnp.ones((3, 2)), jnp.array([2, 0, 2])
        >>> grad = jembed.grad(lambda table: jembed.embedding(table, ids).sum())(table)
        >>> table, state = rule.apply(table, rule.init(table), grad)
        >>> [round(value, 3) for value in table[:, 0].tolist()]
        [0.5, 1.0, 0.5]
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
    """Lazy Adam: a row that the gradient does not touch keeps its value and its moments.

    For a row `w` with gradient `g`, where `t` counts the table's steps, and not the row's:

        m = b1 * m + (1 - b1) * g
        v = b2 * v + (1 - b2) * g**2
        w -= learning_rate * (m / (1 - b1**t)) / (sqrt(v / (1 - b2**t)) + eps)

    Args:
        learning_rate: A number, or an optax schedule.
        b1: The decay rate of the first moment `m`.
        b2: The decay rate of the second moment `v`.
        eps: Added outside the square root.
        l2: L2 regularization: adds `l2 * w` to `g` before anything else.
        weight_decay: Decoupled weight decay: first multiplies `w` by
            `1 - learning_rate * weight_decay`. Only touched rows decay.
        stochastic_rounding: Whether to round the updated rows of a 16-bit table up or down at
            random, so that steps too small for 16 bits still count on average. The draws depend
            only on the step, the row and the column, so runs repeat.

    Returns:
        A `Rule`. Pass it to `jembed.Optimizer` as `sparse`, or call its `init` and `apply`.

    Raises:
        ValueError: If a setting is negative or not finite, `eps` is 0, or `b1` or `b2` is 1 or
            more.

    Examples:
        >>> import jembed, jax.numpy as jnp
        >>> rule = jembed.optim.adam(0.1)
        >>> table, ids = jnp.ones((3, 2)), jnp.array([2, 0, 2])
        >>> grad = jembed.grad(lambda table: jembed.embedding(table, ids).sum())(table)
        >>> table, state = rule.apply(table, rule.init(table), grad)
        >>> [round(value, 3) for value in table[:, 0].tolist()]
        [0.9, 1.0, 0.9]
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
    """Lazy Adam with one second moment for each row, which about halves its state.

    For a touched row `w` with gradient `g`, where the mean is over the row and `t` counts the
    table's steps:

        m = b1 * m + (1 - b1) * g
        v = b2 * v + (1 - b2) * mean(g**2)
        w -= learning_rate * (m / (1 - b1**t)) / (sqrt(v / (1 - b2**t)) + eps)

    Args:
        learning_rate: A number, or an optax schedule.
        b1: The decay rate of the first moment `m`.
        b2: The decay rate of the second moment `v`.
        eps: Added outside the square root.
        l2: L2 regularization: adds `l2 * w` to `g` before anything else.
        weight_decay: Decoupled weight decay: first multiplies `w` by
            `1 - learning_rate * weight_decay`. Only touched rows decay.
        stochastic_rounding: Whether to round the updated rows of a 16-bit table up or down at
            random, so that steps too small for 16 bits still count on average. The draws depend
            only on the step, the row and the column, so runs repeat.

    Returns:
        A `Rule`. Pass it to `jembed.Optimizer` as `sparse`, or call its `init` and `apply`.

    Raises:
        ValueError: If a setting is negative or not finite, `eps` is 0, or `b1` or `b2` is 1 or
            more.

    Examples:
        >>> import jembed, jax.numpy as jnp
        >>> rule = jembed.optim.partial_rowwise_adam(0.1)
        >>> table, ids = jnp.ones((3, 2)), jnp.array([2, 0, 2])
        >>> grad = jembed.grad(lambda table: jembed.embedding(table, ids).sum())(table)
        >>> table, state = rule.apply(table, rule.init(table), grad)
        >>> [round(value, 3) for value in table[:, 0].tolist()]
        [0.9, 1.0, 0.9]
    """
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
    """LAMB with a trust ratio for each row. Only the rows that the gradient touches change.

    For a row `w` with gradient `g`, where the norms are over the row and `t` counts the table's
    steps:

        m = b1 * m + (1 - b1) * g
        v = b2 * v + (1 - b2) * g**2
        u = (m / (1 - b1**t)) / (sqrt(v / (1 - b2**t)) + eps) + weight_decay * w
        w -= learning_rate * (norm(w) / norm(u)) * u

    The ratio counts as 1 if either norm is 0.

    Args:
        learning_rate: A number, or an optax schedule.
        b1: The decay rate of the first moment `m`.
        b2: The decay rate of the second moment `v`.
        eps: Added outside the square root.
        weight_decay: The factor of `w` in the update `u`.
        stochastic_rounding: Whether to round the updated rows of a 16-bit table up or down at
            random, so that steps too small for 16 bits still count on average. The draws depend
            only on the step, the row and the column, so runs repeat.

    Returns:
        A `Rule`. Pass it to `jembed.Optimizer` as `sparse`, or call its `init` and `apply`.

    Raises:
        ValueError: If a setting is negative or not finite, `eps` is 0, or `b1` or `b2` is 1 or
            more.

    Examples:
        >>> import jembed, jax.numpy as jnp
        >>> rule = jembed.optim.lamb(0.1)
        >>> table, ids = jnp.ones((3, 2)), jnp.array([2, 0, 2])
        >>> grad = jembed.grad(lambda table: jembed.embedding(table, ids).sum())(table)
        >>> table, state = rule.apply(table, rule.init(table), grad)
        >>> [round(value, 3) for value in table[:, 0].tolist()]
        [0.9, 1.0, 0.9]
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
    """LARS with a trust ratio for each row. Only the rows that the gradient touches change.

    For a row `w` with gradient `g` and velocity `m`, where the norms are over the row:

        a = trust_coefficient * norm(w) / (norm(g) + weight_decay * norm(w))
        m = momentum * m + learning_rate * a * (g + weight_decay * w)
        w -= m

    The ratio `a` counts as 1 if its numerator or its denominator is 0.

    Args:
        learning_rate: A number, or an optax schedule.
        momentum: The decay rate of the velocity.
        trust_coefficient: The factor of the trust ratio.
        weight_decay: The factor of `w` that is added to the gradient.
        stochastic_rounding: Whether to round the updated rows of a 16-bit table up or down at
            random, so that steps too small for 16 bits still count on average. The draws depend
            only on the step, the row and the column, so runs repeat.

    Returns:
        A `Rule`. Pass it to `jembed.Optimizer` as `sparse`, or call its `init` and `apply`.

    Raises:
        ValueError: If a setting is negative or not finite, or `momentum` is 1 or more.

    Examples:
        >>> import jembed, jax.numpy as jnp
        >>> rule = jembed.optim.lars(1.0, trust_coefficient=0.1)
        >>> table, ids = jnp.ones((3, 2)), jnp.array([2, 0, 2])
        >>> grad = jembed.grad(lambda table: jembed.embedding(table, ids).sum())(table)
        >>> table, state = rule.apply(table, rule.init(table), grad)
        >>> [round(value, 3) for value in table[:, 0].tolist()]
        [0.9, 1.0, 0.9]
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
    """FTRL-Proximal, whose L1 penalty sets elements to exactly 0. Only touched rows change.

    For a row `w` with gradient `g`, accumulators `s` and linear terms `z`:

        z += g - (sqrt(s + g**2) - sqrt(s)) * w / learning_rate
        s += g**2
        w = (sign(z) * l1 - z) / ((beta + sqrt(s)) / learning_rate + l2)

    An element is 0 instead where `abs(z) <= l1`. While the learning rate is 0, `w` and `z` stay as
    they are.

    `z` starts at `-w * (beta + sqrt(s)) / learning_rate`, and not at 0 as in TensorFlow, so that
    training goes on from the row's initial value and does not discard it. With a constant learning
    rate, the same holds for a row that has been written since its last step.

    Args:
        learning_rate: A number, or an optax schedule.
        l1: The strength of the L1 penalty.
        l2: The strength of the L2 penalty. TensorFlow's is half of this one.
        beta: Added to `sqrt(s)`, which damps the first steps.
        initial_accumulator_value: The starting value of `s`.
        stochastic_rounding: Whether to round the updated rows of a 16-bit table up or down at
            random, so that steps too small for 16 bits still count on average. The draws depend
            only on the step, the row and the column, so runs repeat.

    Returns:
        A `Rule`. Pass it to `jembed.Optimizer` as `sparse`, or call its `init` and `apply`.

    Raises:
        ValueError: If a setting is negative or not finite.

    Examples:
        >>> import jembed, jax.numpy as jnp
        >>> rule = jembed.optim.ftrl(0.5, l1=1.2, initial_accumulator_value=0.0)
        >>> table, ids = jnp.ones((3, 2)), jnp.array([2, 0, 2])
        >>> grad = jembed.grad(lambda table: jembed.embedding(table, ids).sum())(table)
        >>> table, state = rule.apply(table, rule.init(table), grad)
        >>> [round(value, 3) for value in table[:, 0].tolist()]
        [0.0, 1.0, 0.2]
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


@pickled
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


def _accumulator(initial_value: float, eps: float, is_one_per_row: bool) -> Slot:
    _check_not_negative(initial_accumulator_value=initial_value)
    if initial_value == 0:
        _check_eps(eps)
    return Slot("accumulator", is_one_per_row, initial_value)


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
