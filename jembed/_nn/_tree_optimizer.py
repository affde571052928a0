"""The optimizer for plain pytrees of parameters."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax.core.meta import Partitioned
from jax import Array

from jembed._core._mapped_table import MappedTable
from jembed._core._values import physical, value_of
from jembed._nn._table_names import named_leaves
from jembed._nn._table_state import KnownTable, ResidentState, StateTree, table_called
from jembed._pickled import pickled
from jembed._tables._leaves import describe_leaves
from jembed.optim import _step
from jembed.optim._assignment import (
    Assignment,
    Sparse,
    assign,
    goes_through_tx,
    init_state,
    trained_labels,
    with_chain,
)
from jembed.optim._chain import Chain, logical_shapes
from jembed.optim._dense_optimizer import check_beside_rules
from jembed.optim._state import RuleState, for_users, opened


class _Plan(NamedTuple):
    """How one kind of pytree is trained."""

    assignments: tuple[Assignment, ...]
    paths: list[tuple]
    """Of all its leaves."""
    chain: Chain | None
    is_checked: bool = False


@pickled
class TreeOptimizerState(NamedTuple):
    step: Array
    opt_state: Any
    table_states: dict[str, RuleState]


@dataclasses.dataclass(frozen=True, eq=False)
class TreeOptimizer:
    """Trains the tables in any pytree with sparse rules, and the other parameters with optax.

    It is the functional form of `Optimizer`, for a dict, Linen's parameters or an Equinox module. A
    pytree has no types that mark a table. So the tables are the arrays that `sparse` names by their
    path, the arrays that are called "embedding", and the tables of a Linen collection. One that
    `scan` or `vmap` has stacked is one table, with the rows of all the layers.

    Args:
        tx: The optax transformation for every parameter that has no rule of its own. Beside a rule,
            one that couples parameters, holds gradients back, skips steps or freezes the table is
            refused, unless `jembed.optim.dense_only` marks it.
        sparse: How to train the tables, as one value for all or as a mapping by table. "tx" sends
            the touched rows through `tx`, together with the dense parameters. A rule of
            `jembed.optim` trains them in a fused kernel, which is faster. `None` sends the whole
            table through `tx`, with a dense gradient. A key is a table's path, such as
            "encoder.tokens.weight", or its name, and `...` stands for all the other tables.
        clip_norm: The largest norm that all the gradients together, dense and sparse, may have.
            Larger ones are scaled down to it. `None` sets no limit.
        skip_nonfinite: Whether to skip a step whose gradients hold an infinity or a NaN. The
            parameters and the state then stay as they are, including the count of steps.

    Raises:
        TypeError: If `tx` is not an optax transformation.
        ValueError: If `clip_norm` is not positive.

    Examples:
        >>> import jembed, jax.numpy as jnp, optax
        >>> params = {"items": jnp.ones((3, 2)), "bias": jnp.zeros(2)}
        >>> sparse = {"items": jembed.optim.sgd(0.5)}
        >>> optimizer = jembed.TreeOptimizer(optax.sgd(0.1), sparse=sparse)
        >>> list(optimizer.init(params).table_states)
        ['items']
    """

    tx: optax.GradientTransformation
    _: dataclasses.KW_ONLY
    sparse: Sparse = None
    clip_norm: float | None = None
    skip_nonfinite: bool = False

    def __post_init__(self) -> None:
        _step.check_settings(self.tx, self.clip_norm)

    def init(self, params: Any) -> TreeOptimizerState:
        """Makes the initial state for some parameters.

        Args:
            params: The pytree of parameters.

        Returns:
            A named tuple of `step`, which counts the steps, `opt_state`, which is the state of
            `tx`, and `table_states`, which has the rules' states by table. That of a sharded table
            shows only its `count`; `read_state` and `write_state` work for all.

        Raises:
            ValueError: If `sparse` names an unknown table or leaves one out, or is a single rule
                while `params` has no table; or if `tx` does not suit `sparse`.
            TypeError: If `sparse` holds something other than rules.

        Examples:
            >>> import jembed, jax.numpy as jnp, optax
            >>> params = {"items": jnp.ones((3, 2)), "bias": jnp.zeros(2)}
            >>> sparse = {"items": jembed.optim.sgd(0.5)}
            >>> optimizer = jembed.TreeOptimizer(optax.sgd(0.1), sparse=sparse)
            >>> int(optimizer.init(params).step)
            0
        """
        plan = self._plan(params)
        dense, tables = _split(params, plan)
        if (chain := plan.chain) is None:
            opt_state = self.tx.init(dense)
        else:
            opt_state = chain.without_slots(
                self.tx.init(chain.with_tables(dense, chain.few_rows()))
            )
        boxes = {leaf.path: leaf.box for leaf in describe_leaves(params)}
        states = {
            a.label: for_users(
                _boxed_like(boxes[a.path], init_state(a, tables[a.path])), tables[a.path]
            )
            for a in plan.assignments
        }
        return TreeOptimizerState(jnp.zeros((), np.uint32), opt_state, states)

    def apply(
        self, params: Any, state: TreeOptimizerState, grads: Any, **kwargs: Any
    ) -> tuple[Any, TreeOptimizerState]:
        """Takes one step, and returns the new parameters and state.

        Donate `params` and `state` to the compiled step, so that the tables are updated in place.

        Args:
            params: The pytree of parameters.
            state: The state from `init`, or from the last step.
            grads: The gradients of `params`, as `jembed.grad` returns them.
            **kwargs: Extra arguments, such as `value=loss`, for `tx.update` and for the rules of
                `from_optax`.

        Returns:
            A pair of the new parameters and the new state.

        Raises:
            ValueError: If the gradients do not have the structure or the shapes of the parameters.

        Examples:
            >>> import jembed, jax.numpy as jnp, optax
            >>> params = {"items": jnp.ones((3, 2)), "bias": jnp.zeros(2)}
            >>> sparse = {"items": jembed.optim.sgd(0.5)}
            >>> optimizer = jembed.TreeOptimizer(optax.sgd(0.1), sparse=sparse)
            >>> def loss(params):
            ...     return jembed.embedding(params["items"], [2, 0, 2]).sum()
            >>> grads = jembed.grad(loss)(params)
            >>> params, state = optimizer.apply(params, optimizer.init(params), grads)
            >>> params["items"].tolist()
            [[0.5, 0.5], [1.0, 1.0], [0.0, 0.0]]
        """
        plan = self._plan(params, kwargs)
        structure = jax.tree.structure(params, is_leaf=_step.is_table_grad)
        if jax.tree.structure(grads, is_leaf=_step.is_table_grad) != structure:
            raise ValueError("the gradients do not have the structure of the parameters.")
        prepared = _step.prepare(
            *_split(grads, plan), plan.assignments, self.clip_norm, self.skip_nonfinite, kwargs
        )
        dense, tables = _split(params, plan)
        labels = [assignment.label for assignment in plan.assignments]
        boxed = [state.table_states[label] for label in labels]
        states = jax.tree.map(lambda x: x.value if _is_box(x) else x, boxed, is_leaf=_is_box)
        states = [*map(opened, states)]
        old = _step.Trained(dense, state.opt_state, state.step, tables, states)
        new = _step.take_step(self.tx, plan.chain, plan.assignments, old, prepared)
        leaves = structure.flatten_up_to(new.dense)
        leaves = [new.tables.get(*pair) for pair in zip(plan.paths, leaves, strict=True)]
        states = jax.tree.structure(boxed).unflatten(jax.tree.leaves(new.states))
        table_states = dict(zip(labels, states, strict=True))
        return structure.unflatten(leaves), TreeOptimizerState(
            new.step, new.opt_state, table_states
        )

    def read_state(
        self, params: Any, state: TreeOptimizerState, table: str, ids: Any
    ) -> dict[str, np.ndarray]:
        """Reads the state of some of a table's rows by id, as `Optimizer.read_state` does.

        Args:
            params: The pytree of parameters.
            state: The state from `init`, or from the last step.
            table: The table's path or its name, as in `sparse`.
            ids: Integers of any shape.

        Returns:
            A NumPy array for each slot.

        Raises:
            IndexError: If an id is out of range.
            ValueError: If `table` is not exactly one of the tables.
            TypeError: If it is called under `jit`.

        Examples:
            >>> import jembed, jax.numpy as jnp, optax
            >>> params = {"items": jnp.ones((3, 2)), "bias": jnp.zeros(2)}
            >>> sparse = {"items": jembed.optim.rowwise_adagrad(0.5)}
            >>> optimizer = jembed.TreeOptimizer(optax.sgd(0.1), sparse=sparse)
            >>> optimizer.read_state(params, optimizer.init(params), "items", [2, 0])
            {'accumulator': array([0., 0.], dtype=float32)}
        """
        return self._state_of(params, StateTree(state), table).read(ids)

    def write_state(
        self, params: Any, state: TreeOptimizerState, table: str, ids: Any, slots: Mapping[str, Any]
    ) -> TreeOptimizerState:
        """Sets the state of some of a table's rows by id, as `Optimizer.write_state` does.

        An array of 4 MiB or more is written in place, as by a donated step, so go on with the
        result alone.

        Args:
            params: The pytree of parameters.
            state: The state from `init`, or from the last step.
            table: The table's path or its name, as in `sparse`.
            ids: Integers of any shape. If an id repeats, its last state counts.
            slots: Arrays for some or all of the slots, as `read_state` returns them.

        Returns:
            The new state.

        Raises:
            IndexError: If an id is out of range.
            ValueError: If `table` is not exactly one of the tables, or a slot is unknown or has the
                wrong shape.
            TypeError: If it is called under `jit`.

        Examples:
            >>> import jembed, jax.numpy as jnp, optax
            >>> params = {"items": jnp.ones((3, 2)), "bias": jnp.zeros(2)}
            >>> sparse = {"items": jembed.optim.rowwise_adagrad(0.5)}
            >>> optimizer = jembed.TreeOptimizer(optax.sgd(0.1), sparse=sparse)
            >>> state = optimizer.init(params)
            >>> state = optimizer.write_state(params, state, "items", [2], {"accumulator": [9.0]})
            >>> optimizer.read_state(params, state, "items", [2, 0])["accumulator"].tolist()
            [9.0, 0.0]
        """
        tree = _own_tree(state)
        self._state_of(params, tree, table).write(ids, slots)
        return tree.result()

    def set_step(self, state: TreeOptimizerState, step: int) -> TreeOptimizerState:
        """Sets all the counts of steps, as `Optimizer.set_step` does.

        Args:
            state: The state from `init`, or from the last step.
            step: The number of steps that have been taken.

        Returns:
            The new state.

        Raises:
            ValueError: If `step` is negative, or does not fit in an int32.

        Examples:
            >>> import jembed, jax.numpy as jnp, optax
            >>> params = {"items": jnp.ones((3, 2)), "bias": jnp.zeros(2)}
            >>> sparse = {"items": jembed.optim.rowwise_adagrad(0.5)}
            >>> optimizer = jembed.TreeOptimizer(optax.sgd(0.1), sparse=sparse)
            >>> int(optimizer.set_step(optimizer.init(params), 500).step)
            500
        """
        (tree := _own_tree(state)).set_step(step)
        return tree.result()

    def _state_of(self, params: Any, state: StateTree, name: str) -> ResidentState:
        leaves = describe_leaves(params)
        arrays, tables = {leaf.path: leaf.array for leaf in leaves}, []
        for path, window, names, _ in named_leaves(leaves, self.sparse):
            kind = (
                "pinned_with_cache" if isinstance(physical(arrays[path]), MappedTable) else "device"
            )
            tables.append(KnownTable.of(names, path, window, arrays[path], kind))
        table = table_called(name, tables)
        return ResidentState(table, table.assignment_among(self._plan(params).assignments), state)

    def _plan(self, params: Any, options: Mapping[str, Any] | None = None) -> _Plan:
        """Checking `tx` takes a trace or two, so each kind of pytree is checked once."""
        whole = logical_shapes(params)
        shapes, structure = jax.tree.flatten(whole)
        plans = vars(self).setdefault("_plans", {})
        plan = plans.get(key := (structure, *shapes)) or self._new_plan(params)
        if not plan.is_checked:
            tables = trained_labels(plan.paths, plan.assignments)
            dense = _split(whole, plan)[0]
            is_checked = check_beside_rules(
                self.tx, whole, dense, tables, self.skip_nonfinite, options
            )
            is_checked &= plan.chain is None or plan.chain.check(options)
            plans[key] = plan = plan._replace(is_checked=is_checked)
        return plan

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_plans"}

    def _new_plan(self, params: Any) -> _Plan:
        leaves = describe_leaves(params)
        assignments = assign(named_leaves(leaves, self.sparse), self.sparse)
        by_path = {leaf.path: leaf for leaf in leaves}
        for assignment in (a for a in assignments if by_path[a.path].is_dense):
            raise TypeError(
                f"sparse names {assignment.label!r}, whose NNX variable says that it is no table."
                " Make it a jembed.TableParam."
            )
        for leaf in (x for x in leaves if all(a.path != x.path for a in assignments)):
            value_of(leaf.array).check_is_array("be trained by tx. Give it a rule, with `sparse`")
        paths = list(by_path)

        # The tables that have only rules of their own are not shown to tx.
        in_tx = {a.path for a in assignments if goes_through_tx(a)}
        hidden = tuple(a for a in assignments if a.path not in in_tx)
        shown = _split(params, _Plan(hidden, paths, None))[0]
        shown_paths = [path for path in paths if all(a.path != path for a in hidden)]
        assignments, chain = with_chain(assignments, self.tx, shown, shown_paths)
        return _Plan(assignments, paths, chain)


def _split(tree: Any, plan: _Plan) -> tuple[Any, dict[tuple, Any]]:
    """The tree with None in place of the tables that have a rule, and those tables by path."""
    leaves, structure = jax.tree.flatten(tree, is_leaf=_step.is_table_grad)
    assigned = {assignment.path for assignment in plan.assignments}
    pairs = list(zip(plan.paths, leaves, strict=True))
    dense = structure.unflatten(None if path in assigned else leaf for path, leaf in pairs)
    return dense, {path: leaf for path, leaf in pairs if path in assigned}


def _own_tree(state: TreeOptimizerState) -> StateTree:
    """Any NNX variables in it are new ones, so that the caller's stay as they are."""
    return StateTree(jax.tree.map(lambda leaf: leaf, state))


def _is_box(node: Any) -> bool:
    return isinstance(node, Partitioned)


def _boxed_like(box: Any, state: RuleState) -> RuleState:
    """State that has an entry for each row takes the names of its table's axes in Linen."""

    def boxed(slot: Array) -> Any:
        has_rows = _is_box(box) and slot.ndim and slot.shape == box.value.shape[: slot.ndim]
        return box.replace(value=slot, names=box.names[: slot.ndim]) if has_rows else slot

    return state._replace(slots=jax.tree.map(boxed, state.slots))
