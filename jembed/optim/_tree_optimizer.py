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
    """`Optimizer` for parameters in any pytree: a dict, Linen's params, an Equinox module.

    A pytree has no types to say what a table is. So the tables are the arrays that `sparse` names
    by their path ("encoder.tokens.weight"), those that are called "embedding", and the tables of a
    Linen collection. The arguments are those of `Optimizer`.
    """

    tx: optax.GradientTransformation
    _: dataclasses.KW_ONLY
    sparse: Sparse = None
    clip_norm: float | None = None
    skip_nonfinite: bool = False

    def __post_init__(self) -> None:
        _step.check_settings(self.tx, self.clip_norm)

    def init(self, params: Any) -> TreeOptimizerState:
        assignments, paths = self._assign(params)
        dense, tables = _split(params, paths, assignments)
        states = {a.label: init_state(a, tables[a.path]) for a in assignments}
        opt_state, trained = self.tx.init(dense), trained_labels(paths, assignments)
        warn_of_what_tables_miss(self.tx, opt_state, params, trained, self.skip_nonfinite)
        return TreeOptimizerState(jnp.zeros((), np.uint32), opt_state, states)

    def apply(
        self, params: Any, state: TreeOptimizerState, grads: Any, **kwargs: Any
    ) -> tuple[Any, TreeOptimizerState]:
        """The new parameters and state. Donate both to the step, so that tables stay in place.

        `kwargs` go to `tx.update`, and to the rules of `from_optax`.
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
