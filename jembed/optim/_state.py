"""A rule's state for one table, as the rule has it and as users hold it."""

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import serialization
from jax import Array
from jax.tree_util import GetAttrKey

from jembed._core._values import value_of
from jembed._pickled import pickled


@pickled
class RuleState(NamedTuple):
    """A rule's state for one table."""

    count: Array  # type: ignore[assignment]
    """How many steps have been taken."""
    slots: Any
    """The arrays that have an entry or a row for each of the table's rows, by name."""


@pickled
@jax.tree_util.register_pytree_with_keys_class
class OpaqueState:
    """A `RuleState` whose slots are not in the order of the ids, and so are not shown.

    As a pytree it has the same keys, under which other libraries have saved it.
    """

    __slots__ = ("_state",)

    def __init__(self, state: RuleState) -> None:
        self._state = state

    @property
    def count(self) -> Any:
        return self._state.count

    @property
    def slots(self) -> NoReturn:
        raise TypeError(
            "this table is sharded or offloaded, so its state is not stored in the order of its"
            " ids. Use read_state and write_state of jembed.Optimizer or jembed.TreeOptimizer."
        )

    def __repr__(self) -> str:
        return f"OpaqueState(count={self.count!r})"

    def tree_flatten_with_keys(self) -> tuple[list, None]:
        return [*zip(map(GetAttrKey, RuleState._fields), self._state, strict=True)], None

    def tree_flatten(self) -> tuple[tuple, None]:
        return tuple(self._state), None

    @classmethod
    def tree_unflatten(cls, _: None, children: Sequence[Any]) -> Self:
        return cls(RuleState(*children))


def opened(state: Any) -> RuleState:
    return state._state if isinstance(state, OpaqueState) else state


def for_users(state: RuleState, table: Any) -> Any:
    """It is opaque if the table's shards have its rows in an order of their own."""
    layout = value_of(table).layout
    return state if layout is None or layout.order.is_logical else OpaqueState(state)


def held_like(old: Any, state: RuleState) -> Any:
    return OpaqueState(state) if isinstance(old, OpaqueState) else state


serialization.register_serialization_state(
    OpaqueState,
    lambda state: serialization.to_state_dict(opened(state)),
    lambda state, saved: OpaqueState(serialization.from_state_dict(opened(state), saved)),
)


def is_count(path: Sequence[Any], array: Any) -> bool:
    """Whether a leaf of a rule's or of optax's state counts steps."""
    is_integer = jnp.issubdtype(getattr(array, "dtype", float), jnp.integer)
    return tuple(path[-1:]) == ("count",) and is_integer and array.shape == ()


def as_step(step: Any) -> int:
    if not 0 <= (step := operator.index(step)) <= np.iinfo(np.int32).max:
        raise ValueError(f"step is {step:,}, but must be from 0 to 2**31 - 1.")
    return step


def count_like(old: Any, step: int) -> Array:
    """With the type and the place of `old`, so that the step is not compiled again."""
    if isinstance(old, jax.ShapeDtypeStruct):
        return jnp.full((), step, old.dtype)
    return old * 0 + old.dtype.type(step)
