"""What all sparse optimizers share."""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax

from jembed._autodiff._sparse_grad import (
    SparseGrad,
    entries_of,
    has_whole_rows,
    implementation_of,
)
from jembed._core._kernel_types import NO_ROW, Entries, RowRule, Window, sum_dtype
from jembed._core._rounding import mix
from jembed._core._values import is_table_value, value_of
from jembed._core._varying import varying_at_most, varying_axes
from jembed._core._warnings import warn_slow
from jembed._kernels import _xla_kernels
from jembed._kernels._implementations import prepare_for_random_access
from jembed._pickled import pickled
from jembed._primitives._update_primitives import set_rows, update
from jembed._tables._layers import reshaped_like
from jembed.optim import _on_mesh
from jembed.optim._state import RuleState, for_users, held_like, opened
from jembed.sharding._sharded_table import is_sharded, stored_array


class Scope(NamedTuple):
    """The rows that one step of a rule is for."""

    window: Window
    enabled: Array | None = None
    """Where this is false, nothing changes."""
    tags: Array | None = None
    """A uint32 for each row of the window, from which its stochastic rounding follows."""
    shard: Any = None
    """Inside a shard_map: a number that tells this shard's rounding from the others'."""
    columns: tuple[str, ...] = ()
    """Inside a shard_map: the axes along which the rest of each row lies."""
    options: Mapping[str, Any] = MappingProxyType({})
    """The keyword arguments of the step, for a rule that takes any."""
    layers: tuple[int, ...] = ()
    """The leading axes that the table had before its layers were joined."""

    def in_layers(self, write: Callable, arrays: Any) -> Any:
        """`write(arrays)`, on their first shapes. XLA copies a reshaped array to write to it."""
        if not self.layers:
            return write(arrays)
        return reshaped_like(arrays, write(self.layered(arrays)))

    def layered(self, arrays: Any) -> Any:
        def split(array: Array) -> Array:
            has_rows = array.shape[:1] == (self.window.num_rows,)
            return array.reshape(*self.layers, -1, *array.shape[1:]) if has_rows else array

        return jax.tree.map(split, arrays) if self.layers else arrays

    def set_rows(self, array: Any, rows: Array, values: Array, implementation: Any) -> Any:
        return self.in_layers(lambda own: set_rows(own, rows, values, implementation), array)


class Rule:
    """A sparse optimizer for a table, which changes only the rows that a gradient touches.

    The functions of `jembed.optim`, such as `sgd` and `rowwise_adagrad`, make rules. Pass one to
    `jembed.Optimizer` as `sparse`, or call its `init` and `apply` on a single array. A row's
    gradient is summed over the whole batch before the rule sees it.

    Examples:
        >>> import jembed, jax.numpy as jnp
        >>> rule = jembed.optim.sgd(0.5)
        >>> table, ids = jnp.ones((3, 2)), jnp.array([2, 0, 2])
        >>> grad = jembed.grad(lambda table: jembed.embedding(table, ids).sum())(table)
        >>> table, state = rule.apply(table, rule.init(table), grad)
        >>> [round(value, 3) for value in table[:, 0].tolist()]
        [0.5, 1.0, 0.0]
    """

    def init(self, array: Any) -> RuleState:
        """Makes the initial state for one table.

        Args:
            array: The table: a float array whose rows are its slices along the first axis, or a
                `ShardedTable`.

        Returns:
            A named tuple of `count`, which is the number of steps taken, and `slots`, which holds
            the arrays that have a number or a row for each row of the table, by name. A table
            whose shards have its rows in another order shows only `count`; reach its slots through
            `jembed.TreeOptimizer`.

        Raises:
            ValueError: If `array` is a scalar, is quantized or does not hold floats.

        Examples:
            >>> import jembed, jax.numpy as jnp
            >>> state = jembed.optim.rowwise_adagrad(0.5).init(jnp.ones((3, 2)))
            >>> int(state.count), state.slots["accumulator"].shape
            (0, (3,))
        """
        return for_users(self._init(array, Window(0, array.shape[0] if array.ndim else 0)), array)

    def apply(
        self, array: Any, state: RuleState, grad: Any, **kwargs: Any
    ) -> tuple[Any, RuleState]:
        """Takes one step on one table.

        Under `jit`, with `array` and `state` donated, it works in place.

        Args:
            array: The table.
            state: The state from `init`, or from the last step.
            grad: The table's gradient. Each row's gradient is summed over the whole batch first. A
                `SparseGrad` touches the rows that were looked up, and a dense array touches every
                row.
            **kwargs: Extra arguments for the transformation of `from_optax`.

        Returns:
            A pair of the new table and the new state.

        Raises:
            ValueError: If `grad` does not have the table's shape, or `state` does not fit this rule
                and table.
            TypeError: If there are `kwargs`, and the rule takes none.

        Examples:
            >>> import jembed, jax.numpy as jnp
            >>> rule = jembed.optim.sgd(0.5)
            >>> table, ids = jnp.ones((3, 2)), jnp.array([2, 0, 2])
            >>> grad = jembed.grad(lambda table: jembed.embedding(table, ids).sum())(table)
            >>> table, state = rule.apply(table, rule.init(table), grad)
            >>> table.tolist(), int(state.count)
            ([[0.5, 0.5], [1.0, 1.0], [0.0, 0.0]], 1)
        """
        array = array if is_table_value(array) else jnp.asarray(array)
        scope = Scope(Window(0, array.shape[0]), options=kwargs)
        if kwargs and not self._takes_options:
            raise TypeError(f"{self} takes no arguments of its own, but got {', '.join(kwargs)}.")
        array, (new,) = apply_rules(array, [(self, scope)], [opened(state)], grad)
        return array, held_like(state, new)

    @property
    def _takes_options(self) -> bool:
        """Whether a step's keyword arguments mean something to it."""
        return False

    def _init(self, array: Any, window: Window) -> RuleState:
        if value_of(array).codec is not None:
            raise ValueError("a quantized table cannot be trained. Train the table of floats.")
        if array.ndim == 0 or not jnp.issubdtype(array.dtype, jnp.floating):
            raise ValueError(
                f"a rule updates rows of floats, not {array.dtype}{list(array.shape)}."
                " Use optax for other parameters."
            )

        def of_one_array(array: Array, window: Window) -> RuleState:
            return RuleState(jnp.zeros((), np.int32), self._first_slots(array, window))

        table = _on_mesh.sharded_view(array, None)
        state = (
            of_one_array(array, window)
            if table is None
            else _on_mesh.init_state(of_one_array, table, window)
        )
        for large in jax.tree.leaves((array, state.slots)):
            prepare_for_random_access(large)
        return state

    def _check_state(self, array: Any, state: Any, window: Window) -> None:
        expected = jax.eval_shape(lambda array: self._init(array, window), array)
        if not isinstance(state, RuleState) or _types(state.slots) != _types(expected.slots):
            raise ValueError(
                f"this state was not made by this rule for a table of {array.shape}."
                " Make it with rule.init(table)."
            )

    def _first_slots(self, array: Array, window: Window) -> Any:
        raise NotImplementedError

    def _step(self, array: Array, state: RuleState, grad: Any, scope: Scope) -> tuple[Array, Any]:
        raise NotImplementedError


def init_window(rule: Rule, array: Any, window: Window) -> RuleState:
    """`rule.init`, for some of the rows of an array."""
    return rule._init(array, window)


def takes_options(rule: Rule) -> bool:
    return rule._takes_options


def apply_rules(
    array: Any, rules: Sequence[tuple[Rule, Scope]], states: Sequence[RuleState], grad: Any
) -> tuple[Any, list[RuleState]]:
    """One step of each rule on its own window of an array or a `ShardedTable`."""
    grad = checked_gradient(array, grad)
    for (rule, scope), state in zip(rules, states, strict=True):
        rule._check_state(array, state, scope.window)

    if (table := _on_mesh.sharded_view(array, grad)) is not None:
        if len(rules) == 1 and rules[0][1].window.num_rows == array.shape[0]:
            # Inside a shard_map, a plain array is only one block of the table.
            rules = [(rules[0][0], rules[0][1]._replace(window=Window(0, table.shape[0])))]
        table, slots = _on_mesh.step(table, [(r._step, s) for r, s in rules], states, grad)
        array = table if is_sharded(array) else stored_array(table).reshape(array.shape)
    else:
        slots = []
        for (rule, scope), state in zip(rules, states, strict=True):
            array, own = rule._step(array, state, grad, scope)
            slots.append(own)
    return array, [*map(next_state, states, slots, (scope for _, scope in rules))]


def check_shapes_match(array: Any, grad: Any) -> None:
    if is_sharded(array) != is_sharded(grad):
        raise ValueError(
            "only one of a table and its gradient is a ShardedTable. Pass both as they came, and"
            " not `table[...]` or `grad[...]`."
        )
    if grad.shape != array.shape:
        hint = " Sum stacked gradients with jembed.optim.accumulate." * (grad.ndim > array.ndim)
        raise ValueError(
            f"the gradient has the shape {grad.shape}, but the table has {array.shape}.{hint}"
        )


def checked_gradient(array: Any, grad: Any) -> Any:
    check_shapes_match(array, grad)
    if isinstance(grad, SparseGrad) and not has_whole_rows(grad):
        warn_slow(
            "a gradient that was selected along a later axis is applied to every row. If the first"
            ' axis is one of layers, call the array "embedding" or make it a jembed.TableParam, and'
            " train it with an optimizer."
        )
        grad = grad.to_dense()
    if not isinstance(stored_array(grad), SparseGrad):
        value_of(array).check_is_array(
            "take a dense gradient. Use jembed.grad, and read the table only by lookups"
        )
    return grad


def next_state(state: RuleState, slots: Any, scope: Scope) -> RuleState:
    count = state.count
    return RuleState(unless_disabled(scope.enabled, optax.safe_increment(count), count), slots)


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


def entries_in(grad: SparseGrad, scope: Scope) -> Entries:
    """The gradient's entries, with targets that count from the window's first row."""
    entries, window, enabled = entries_of(grad), scope.window, scope.enabled
    targets = entries.targets - window.first_row if window.first_row else entries.targets
    if enabled is not None:
        targets = jnp.where(enabled, targets, NO_ROW)
    return entries._replace(targets=targets)


def rounding_seed(array: Array, count: Array, scope: Scope, stochastic: bool) -> Array | None:
    """Differs from step to step, and is the same whenever a step is repeated."""
    if not stochastic or array.dtype.itemsize != 2:
        return None
    seed = mix(count.astype(np.uint32) + np.uint32(0x9E3779B9))
    return seed if scope.shard is None else mix(seed + jnp.asarray(scope.shard).astype(np.uint32))


@pickled
class Slot(NamedTuple):
    name: str
    is_one_per_row: bool = False
    initial_value: float = 0.0


@pickled
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class FormulaRule(Rule):
    """A rule whose arithmetic the kernels run while they sum the gradient."""

    name: str
    formula: RowRule
    slots: tuple[Slot, ...]
    scalars: Callable[..., Mapping[str, Any]]
    """`scalars(count, dtype)` are the settings for the step after `count` others."""
    stochastic_rounding: bool

    def __repr__(self) -> str:
        return f"jembed.optim.{self.name}(...)"

    def __setstate__(self, state: dict[str, Any]) -> None:
        """The first release's pickles lack the fused names of LAMB, LARS and FTRL."""
        vars(self).update(state)
        if self.name in ("lamb", "lars", "ftrl"):
            vars(self)["formula"] = dataclasses.replace(self.formula, fused_name=self.name)

    def _first_slots(self, array: Any, window: Window) -> dict[str, Array]:
        shape, dtype = (window.num_rows, width_of(array)), sum_dtype(array.dtype)
        return {
            name: value_of(array).new_slot(shape[:1] if per_row else shape, value, dtype)
            for name, per_row, value in self.slots
        }

    def _step(self, array: Array, state: RuleState, grad: Any, scope: Scope) -> tuple[Array, Any]:
        names = [slot.name for slot in self.slots]
        slots = tuple(state.slots[name] for name in names)
        scalars = {
            name: jnp.asarray(value).astype(sum_dtype(array.dtype))
            for name, value in self.scalars(state.count, array.dtype).items()
        }
        seed = rounding_seed(array, state.count, scope, self.stochastic_rounding)
        window, formula = scope.window, self.formula
        if scope.columns and formula.count_means(len(slots), scalars):
            formula = RowRule(formula.step, mean_axes=scope.columns)

        if not isinstance(grad, SparseGrad):
            values, every_row = rows_in(array, window), lax.iota(np.int32, window.num_rows)
            tags = every_row if scope.tags is None else scope.tags
            stepped = _xla_kernels.step_rows(
                values, slots, rows_in(grad, window), tags, scalars, seed, formula
            )
            values, slots = unless_disabled(scope.enabled, stepped, (values, slots))
            values = values.reshape(window.num_rows, *array.shape[1:])
            array = lax.dynamic_update_slice_in_dim(array, values, window.first_row, 0)
        else:
            inputs = entries_in(grad, scope), scalars, seed, scope.tags
            options = {"rule": formula, "window": window, "implementation": implementation_of(grad)}
            array, stepped_slots = scope.in_layers(
                lambda arrays: update(*arrays, *inputs, **options, trains=True), (array, slots)
            )
            # State with one number for each row is the same beside all of the row's columns.
            slots = tuple(
                varying_at_most(new, varying_axes(new) - {*scope.columns}) if new.ndim == 1 else new
                for new in stepped_slots
            )
        return array, dict(zip(names, slots, strict=True))
