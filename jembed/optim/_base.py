"""What all sparse optimizers share."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax

from jembed import _xla_kernels
from jembed._implementations import prepare_for_random_access
from jembed._kernel_types import NO_ROW, Entries, RowRule, Window, sum_dtype
from jembed._rounding import mix
from jembed._sparse_grad import SparseGrad, entries_of, has_whole_rows, implementation_of
from jembed._update_primitives import update
from jembed._warnings import warn_slow


class RuleState(NamedTuple):
    """A rule's state for one table."""

    count: Array  # type: ignore[assignment]
    """How many steps have been taken."""
    slots: Any
    """The arrays that have an entry or a row for each of the table's rows, by name."""


class Rule:
    """A sparse optimizer: it changes only the rows that a gradient touches."""

    def init(self, array: Array) -> RuleState:
        """The state for the table `array`, whose rows are its slices along the first axis."""
        return self._init(array, Window(0, array.shape[0] if array.ndim else 0))

    def apply(
        self, array: Array, state: RuleState, grad: SparseGrad | Array
    ) -> tuple[Array, RuleState]:
        """Takes one step. Under `jit` with `array` and `state` donated, it works in place.

        A row's gradient is summed over the whole batch first. A dense `grad` touches every row.
        """
        return self._apply(jnp.asarray(array), state, grad, Window(0, array.shape[0]), None)

    def _init(self, array: Array, window: Window) -> RuleState:
        if array.ndim == 0 or not jnp.issubdtype(array.dtype, jnp.floating):
            raise ValueError(
                f"a rule updates rows of floats, not {array.dtype}{list(array.shape)}."
                " Use optax for other parameters."
            )
        state = RuleState(jnp.zeros((), np.int32), self._first_slots(array, window))
        for large in jax.tree.leaves((array, state.slots)):
            prepare_for_random_access(large)
        return state

    def _apply(
        self, array: Array, state: RuleState, grad: Any, window: Window, enabled: Array | None
    ) -> tuple[Array, RuleState]:
        """`apply` on a window of the rows. Where `enabled` is false, nothing changes."""
        if grad.shape != array.shape:
            hint = " Sum stacked gradients with jembed.optim.accumulate." * (grad.ndim > array.ndim)
            raise ValueError(
                f"the gradient has the shape {grad.shape}, but the table has {array.shape}.{hint}"
            )
        if isinstance(grad, SparseGrad) and not has_whole_rows(grad):
            warn_slow("a gradient that was selected along a later axis is applied to every row.")
            grad = grad.to_dense()
        expected = jax.eval_shape(lambda a: self._first_slots(a, window), array)
        if not isinstance(state, RuleState) or _types(state.slots) != _types(expected):
            raise ValueError(
                f"this state was not made by this rule for a table of {array.shape}."
                " Make it with rule.init(table)."
            )
        array, slots = self._step(array, state, grad, window, enabled)
        count = unless_disabled(enabled, optax.safe_increment(state.count), state.count)
        return array, RuleState(count, slots)

    def _first_slots(self, array: Array, window: Window) -> Any:
        raise NotImplementedError

    def _step(
        self, array: Array, state: RuleState, grad: Any, window: Window, enabled: Array | None
    ) -> tuple[Array, Any]:
        raise NotImplementedError


def width_of(array: Array) -> int:
    return math.prod(array.shape[1:])


def rows_in(array: Array, window: Window) -> Array:
    """The window's rows, as a matrix."""
    rows = lax.slice_in_dim(array, window.first_row, window.first_row + window.num_rows)
    return rows.reshape(window.num_rows, width_of(array))


def _types(tree: Any) -> Any:
    leaves, structure = jax.tree.flatten(tree)
    return structure, [(leaf.shape, leaf.dtype) for leaf in leaves]


def unless_disabled(enabled: Array | None, new: Any, old: Any) -> Any:
    if enabled is None:
        return new
    return jax.tree.map(
        lambda new, old: jnp.where(enabled, new, jnp.asarray(old, new.dtype)), new, old
    )


def entries_in(grad: SparseGrad, window: Window, enabled: Array | None) -> Entries:
    """The gradient's entries, with targets that count from the window's first row."""
    entries = entries_of(grad)
    targets = entries.targets - window.first_row if window.first_row else entries.targets
    if enabled is not None:
        targets = jnp.where(enabled, targets, NO_ROW)
    return entries._replace(targets=targets)


def rounding_seed(array: Array, count: Array, stochastic: bool) -> Array | None:
    """Differs from step to step, and is the same whenever a step is repeated."""
    if not stochastic or array.dtype.itemsize != 2:
        return None
    return mix(count.astype(np.uint32) + np.uint32(0x9E3779B9))


class Slot(NamedTuple):
    name: str
    is_one_per_row: bool = False
    first_value: float = 0.0


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class FormulaRule(Rule):
    """A rule whose arithmetic the kernels run while they sum the gradient."""

    name: str
    formula: RowRule
    slots: tuple[Slot, ...]
    scalars: Callable[[Array], Mapping[str, Any]]
    """The settings for the step after `count` others."""
    stochastic_rounding: bool

    def __repr__(self) -> str:
        return f"jembed.optim.{self.name}(...)"

    def _first_slots(self, array: Array, window: Window) -> dict[str, Array]:
        rows, dtype = window.num_rows, sum_dtype(array.dtype)
        return {
            name: jnp.full_like(
                array, value, dtype, (rows,) if per_row else (rows, width_of(array))
            )
            for name, per_row, value in self.slots
        }

    def _step(
        self, array: Array, state: RuleState, grad: Any, window: Window, enabled: Array | None
    ) -> tuple[Array, Any]:
        names = [slot.name for slot in self.slots]
        slots = tuple(state.slots[name] for name in names)
        scalars = {
            name: jnp.asarray(value).astype(sum_dtype(array.dtype))
            for name, value in self.scalars(state.count).items()
        }
        seed = rounding_seed(array, state.count, self.stochastic_rounding)
        if isinstance(grad, SparseGrad):
            array, slots = update(
                array, slots, entries_in(grad, window, enabled), scalars, seed,
                rule=self.formula, window=window, implementation=implementation_of(grad),
                trains=True,
            )  # fmt: skip
        else:
            values, grads = rows_in(array, window), rows_in(grad, window)
            rows = lax.iota(np.int32, window.num_rows)
            stepped = _xla_kernels.step_rows(
                values, slots, grads, rows, scalars, seed, self.formula
            )
            values, slots = unless_disabled(enabled, stepped, (values, slots))
            values = values.reshape(window.num_rows, *array.shape[1:])
            array = lax.dynamic_update_slice_in_dim(array, values, window.first_row, 0)
        return array, dict(zip(names, slots, strict=True))
