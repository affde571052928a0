"""The optimizer for plain pytrees of parameters."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from jembed._tables._leaves import describe_leaves
from jembed._tables._owners import path_names
from jembed.optim import _step
from jembed.optim._assignment import (
    Assignment,
    NamedTable,
    Sparse,
    assign,
    init_state,
    trained_labels,
)
from jembed.optim._base import RuleState
from jembed.optim._dense_optimizer import warn_of_what_tables_miss


class TreeOptimizerState(NamedTuple):
    step: Array
    opt_state: Any
    table_states: dict[str, RuleState]


@dataclasses.dataclass(frozen=True, eq=False)
class TreeOptimizer:
    """Trains the tables in any pytree with sparse rules, and the other parameters with optax.

    It is the functional form of `Optimizer`, for a dict, Linen's parameters or an Equinox module. A
    pytree has no types that mark a table. So the tables are the arrays that `sparse` names by their
    path, the matrices that are called "embedding", and the tables of a Linen collection.

    Args:
        tx: The optax transformation for every parameter that has no sparse rule. It does not see
            the other gradients, so a global norm inside it would leave the tables out. Use
            `clip_norm` for that.
        sparse: A rule of `jembed.optim` for all the tables, or a mapping from tables to rules. A
            key is a table's path, such as "encoder.tokens.weight", or its name, and `...` stands
            for all the other tables. `None` sends a table through `tx`, with a dense gradient.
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
            `tx`, and `table_states`, which has the rules' states by table.

        Raises:
            ValueError: If `sparse` names an unknown table or leaves one out, or is a single rule
                while `params` has no table.
            TypeError: If `sparse` holds something other than rules.

        Examples:
            >>> import jembed, jax.numpy as jnp, optax
            >>> params = {"items": jnp.ones((3, 2)), "bias": jnp.zeros(2)}
            >>> sparse = {"items": jembed.optim.sgd(0.5)}
            >>> optimizer = jembed.TreeOptimizer(optax.sgd(0.1), sparse=sparse)
            >>> int(optimizer.init(params).step)
            0
        """
        assignments, paths = self._assign(params)
        dense, tables = _split(params, paths, assignments)
        states = {a.label: init_state(a, tables[a.path]) for a in assignments}
        opt_state, trained = self.tx.init(dense), trained_labels(paths, assignments)
        warn_of_what_tables_miss(self.tx, opt_state, params, trained, self.skip_nonfinite)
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
        assignments, paths = self._assign(params)
        structure = jax.tree.structure(params, is_leaf=_step.is_table_grad)
        if jax.tree.structure(grads, is_leaf=_step.is_table_grad) != structure:
            raise ValueError("the gradients do not have the structure of the parameters.")
        dense, tables = _split(params, paths, assignments)
        prepared = _step.prepare(
            *_split(grads, paths, assignments),
            assignments,
            self.clip_norm,
            self.skip_nonfinite,
            kwargs,
        )
        dense, opt_state, step = _step.update_dense(
            self.tx, dense, state.opt_state, state.step, prepared
        )
        labels = [assignment.label for assignment in assignments]
        states = [state.table_states[label] for label in labels]
        tables, states = _step.update_tables(tables, states, assignments, prepared)
        leaves = [
            tables.get(path, leaf)
            for path, leaf in zip(paths, structure.flatten_up_to(dense), strict=True)
        ]
        new_state = TreeOptimizerState(step, opt_state, dict(zip(labels, states, strict=True)))
        return structure.unflatten(leaves), new_state

    def _assign(self, params: Any) -> tuple[tuple[Assignment, ...], list[tuple]]:
        named = self.sparse if isinstance(self.sparse, Mapping) else {}
        leaves, tables = describe_leaves(params), []
        for path, _, is_table, windows in leaves:
            if is_table or any(name in named for name in path_names(path)):
                for name, window in windows.items():
                    # A table goes by its module's path, as in NNX.
                    own = (
                        path if not is_table else (*path[:-1], name) if name else path[:-1] or path
                    )
                    holder = path[:-1] if name else path
                    names = (*path_names(own), own[-1], *path_names(holder))
                    tables.append(NamedTable(path, window, names))
        return assign(tables, self.sparse), [leaf.path for leaf in leaves]


def _split(tree: Any, paths: list[tuple], assignments: Any) -> tuple[Any, dict[tuple, Any]]:
    """The tree with None in place of the tables that have a rule, and those tables by path."""
    leaves, structure = jax.tree.flatten(tree, is_leaf=_step.is_table_grad)
    assigned = {assignment.path for assignment in assignments}
    pairs = list(zip(paths, leaves, strict=True))
    dense = structure.unflatten(None if path in assigned else leaf for path, leaf in pairs)
    return dense, {path: leaf for path, leaf in pairs if path in assigned}
