"""Rules that have no formula of their own."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax

from jembed._autodiff._sparse_grad import SparseGrad, implementation_of
from jembed._core._jaxprs import equations
from jembed._core._kernel_types import NO_ROW, Window, sum_dtype
from jembed._core._values import value_of
from jembed._kernels._xla_kernels import narrow, take, take_rows
from jembed._pickled import pickled
from jembed._primitives._update_primitives import coalesce, expect_donated
from jembed.optim._base import (
    Rule,
    Scope,
    entries_in,
    rounding_seed,
    rows_in,
    unless_disabled,
    width_of,
)
from jembed.optim._state import RuleState
from jembed.optim._tx_program import HOLDING_BACK, has_state

_MIXING_PRIMITIVES = ("reduce_", "arg", "cum", "dot_general", "sort", "top_k", "conv_general")
_PROBE_SHAPE = (3, 5)


@pickled
class Frozen(Rule):
    def __repr__(self) -> str:
        return "jembed.optim.frozen()"

    def _first_slots(self, array: Array, window: Window) -> Any:
        return {}

    def _step(self, array: Array, *_: Any) -> tuple[Array, Any]:  # type: ignore[override]
        return array, {}


_FROZEN = Frozen()


def frozen() -> Rule:
    """Makes a rule that leaves a table as it is.

    The table's gradient does not count towards the optimizer's `clip_norm`.

    Returns:
        A `Rule`. Pass it to `jembed.Optimizer` as `sparse`, or call its `init` and `apply`.

    Examples:
        >>> import jembed, jax.numpy as jnp
        >>> rule = jembed.optim.frozen()
        >>> table, ids = jnp.ones((3, 2)), jnp.array([2, 0, 2])
        >>> grad = jembed.grad(lambda table: jembed.embedding(table, ids).sum())(table)
        >>> table, state = rule.apply(table, rule.init(table), grad)
        >>> [round(value, 3) for value in table[:, 0].tolist()]
        [1.0, 1.0, 1.0]
    """
    return _FROZEN


def from_optax(tx: optax.GradientTransformation, *, stochastic_rounding: bool = True) -> Rule:
    """Makes a rule that applies an element-wise optax transformation to the touched rows alone.

    The other rows keep their values and their state, so the result is the lazy form of `tx`. It is
    slower than a built-in rule, since it is not fused with the sum of the gradient.

    Args:
        tx: An optax transformation that treats each element by itself. If it takes extra arguments,
            such as `value`, it gets those of the optimizer's step.
        stochastic_rounding: Whether to round the updated rows of a 16-bit table up or down at
            random, so that steps too small for 16 bits still count on average. The draws depend
            only on the step, the row and the column, so runs repeat.

    Returns:
        A `Rule`. Pass it to `jembed.Optimizer` as `sparse`, or call its `init` and `apply`.

    Raises:
        ValueError: If `tx` mixes elements, as clipping by a norm does, or holds gradients back for
            a later step, as `optax.MultiSteps` does.

    Examples:
        >>> import jembed, jax.numpy as jnp, optax
        >>> rule = jembed.optim.from_optax(optax.sgd(0.5))
        >>> table, ids = jnp.ones((3, 2)), jnp.array([2, 0, 2])
        >>> grad = jembed.grad(lambda table: jembed.embedding(table, ids).sum())(table)
        >>> table, state = rule.apply(table, rule.init(table), grad)
        >>> [round(value, 3) for value in table[:, 0].tolist()]
        [0.5, 1.0, 0.0]
    """
    if has_state(jax.eval_shape(tx.init, _probe(_PROBE_SHAPE)), HOLDING_BACK):
        raise ValueError(
            "this transformation holds gradients back for a later step, which may not touch the"
            " same rows. Sum the gradients with jembed.optim.accumulate instead."
        )
    rule = _OptaxRule(tx, stochastic_rounding)
    rule.check_without_options(_PROBE_SHAPE)
    return rule


def _probe(shape: tuple[int, int]) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, np.float32)


def _not_element_wise(reason: str) -> ValueError:
    return ValueError(
        f"this transformation is not element-wise ({reason}), so it would be wrong on some of the"
        " rows alone. To clip by norm, pass sparse='tx' or clip_norm to jembed.Optimizer;"
        " jembed.optim has row-wise Adagrad, Adam, LAMB and LARS."
    )


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class _OptaxRule(Rule):
    tx: optax.GradientTransformation
    stochastic_rounding: bool

    def __repr__(self) -> str:
        return "jembed.optim.from_optax(...)"

    @property
    def _takes_options(self) -> bool:
        return isinstance(self.tx, optax.GradientTransformationExtraArgs)

    def check(self, shape: tuple[int, int], options: Mapping[str, Any]) -> None:
        """Raises unless it is element-wise on rows of this shape. Adafactor is, if they are few."""
        state, usual = (jax.eval_shape(self.tx.init, _probe(s)) for s in (shape, _PROBE_SHAPE))
        for own, other in zip(jax.tree.leaves(state), jax.tree.leaves(usual), strict=False):
            if own.shape != (shape if other.shape == _PROBE_SHAPE else other.shape):
                raise _not_element_wise(f"for rows of {shape} it has a state of {own.shape}")
        update = functools.partial(self.tx.update, **options)
        for eqn in equations(jax.make_jaxpr(update)(_probe(shape), state, _probe(shape)).jaxpr):
            if eqn.primitive.name.startswith(_MIXING_PRIMITIVES) and eqn.invars[0].aval.size > 1:  # type: ignore[attr-defined]
                raise _not_element_wise(f"it uses {eqn.primitive.name}")

    def check_without_options(self, shape: tuple[int, int]) -> None:
        try:
            self.check(shape, {})
        except TypeError:  # If it needs a step's arguments, the step checks it.
            if not self._takes_options:
                raise

    def _first_slots(self, array: Array, window: Window) -> Any:
        value_of(array).check_is_array(
            "be trained by from_optax. Use one of the other rules of jembed.optim"
        )
        self.check_without_options((window.num_rows, width_of(array)))
        # Under jit, a slice or a cast whose values are not used is not made.
        dtype = sum_dtype(array.dtype)
        return jax.jit(lambda array: self.tx.init(rows_in(array, window).astype(dtype)))(array)

    def _step(self, array: Array, state: RuleState, grad: Any, scope: Scope) -> tuple[Array, Any]:
        window, enabled = scope.window, scope.enabled
        first_row, num_rows = window
        if options := scope.options if self._takes_options else {}:
            self.check((num_rows, width_of(array)), options)
        array, slots = expect_donated((array, state.slots))
        implementation = implementation_of(grad) if isinstance(grad, SparseGrad) else "xla"
        if isinstance(grad, SparseGrad):
            entries = entries_in(grad, scope)
            rows, grads = coalesce(entries, num_rows=num_rows, implementation=implementation)
        else:
            every_row = lax.iota(np.int32, num_rows)
            rows = unless_disabled(enabled, every_row, jnp.full(num_rows, NO_ROW))
            grads = rows_in(grad, window)
        table_rows = jnp.where(rows == NO_ROW, NO_ROW, rows + first_row)

        def has_rows(leaf: Array) -> bool:
            return leaf.shape == (num_rows, width_of(array))

        dtype = sum_dtype(array.dtype)
        values = take_rows(array, table_rows, width_of(array)).astype(dtype)
        touched = jax.tree.map(lambda slot: take(slot, rows) if has_rows(slot) else slot, slots)
        changes, touched = self.tx.update(grads.astype(dtype), touched, values, **options)
        seed = rounding_seed(array, state.count, scope, self.stochastic_rounding)
        tags = rows if scope.tags is None else take(scope.tags, rows)
        values = narrow(optax.apply_updates(values, changes), array.dtype, tags, seed)

        def write(old: Array, new: Array) -> Array:
            if has_rows(old):
                return scope.set_rows(old, rows, new, implementation)
            return unless_disabled(enabled, new, old)

        array = scope.set_rows(array, table_rows, values, implementation)
        return array, jax.tree.map(write, slots, touched)
