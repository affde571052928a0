"""Works out which rule trains which rows, from what a user passed as `sparse`."""

import collections
import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from jembed._autodiff._sparse_grad import entries_of, is_sparse, with_entries
from jembed._core._kernel_types import NO_ROW, Window
from jembed.optim._base import Rule, init_window
from jembed.optim._chain import Chain, ThroughTx
from jembed.optim._dense_optimizer import DenseOnly
from jembed.optim._layers import Joined
from jembed.optim._sharded_gradients import keep_rows
from jembed.optim._state import RuleState
from jembed.optim._wrappers import Frozen
from jembed.sharding._sharded_table import is_sharded

Sparse = Rule | Literal["tx"] | Mapping[Any, Rule | Literal["tx"] | None] | None


class NamedTable(NamedTuple):
    """One table of a model."""

    path: tuple
    """Of the parameter that holds it."""
    window: Window
    names: tuple[Any, ...]
    """The keys that can stand for it, the most specific first. The first is a string."""
    has_layers: bool = False
    """Whether the parameter has leading axes, as `scan` adds. The window is then in each layer."""


class Assignment(NamedTuple):
    """Consecutive tables of one parameter that share a rule."""

    path: tuple
    window: Window
    rule: Rule
    label: str
    has_layers: bool = False


def assign(tables: Sequence[NamedTable], sparse: Sparse) -> tuple[Assignment, ...]:
    """The rules of the `tables`. Those that are left out go through the dense optimizer."""
    given: Mapping[Any, Any] = sparse if isinstance(sparse, Mapping) else {...: sparse}
    rules = {key: ThroughTx() if _is_tx(rule) else rule for key, rule in given.items()}
    _check(rules, tables, is_mapping=isinstance(sparse, Mapping))
    assignments = []
    for path, stacked in itertools.groupby(tables, key=lambda table: table.path):
        chosen = [(table, _rule_of(table, rules)) for table in stacked]
        dense = [table.names[0] for table, rule in chosen if rule is None]
        if dense and len(dense) < len(chosen):
            raise ValueError(
                f"table {dense[0]!r} is stored together with tables that have a sparse rule, so it"
                ' cannot go through tx as a whole. Give it "tx" in place of None.'
            )
        if chosen[0][0].has_layers and any(rule != chosen[0][1] for _, rule in chosen):
            raise ValueError(
                f"table {chosen[0][0].names[0]!r} has axes of layers, and shares its array with"
                " tables that have another rule. Give them one rule, or separate modules."
            )
        for rule, pairs in itertools.groupby(chosen, key=lambda pair: pair[1]):
            run = [table for table, _ in pairs]
            window = Window(run[0].window.first_row, sum(table.window.num_rows for table in run))
            if rule is not None:
                assignments.append(
                    Assignment(path, window, rule, run[0].names[0], run[0].has_layers)
                )
    return tuple(assignments)


def _is_tx(rule: Any) -> bool:
    return isinstance(rule, str) and rule == "tx"


def goes_through_tx(assignment: Assignment) -> bool:
    return isinstance(assignment.rule, ThroughTx)


def with_chain(
    assignments: Sequence[Assignment], tx: Any, params: Any, paths: Sequence[tuple]
) -> tuple[tuple[Assignment, ...], Chain | None]:
    """`params` are those that `tx` sees, and `paths` those of the parameter of each leaf."""
    labels = {a.path: a.label for a in reversed(assignments) if goes_through_tx(a)}
    if not labels:
        return tuple(assignments), None
    if isinstance(tx, DenseOnly):
        raise ValueError('tx is marked as dense_only, but sparse="tx" sends tables through it.')
    places = {path: place for place, path in enumerate(paths) if path in labels}
    layered = {places[a.path] for a in assignments if a.has_layers and a.path in places}
    chain = Chain.of(tx, params, {places[path]: label for path, label in labels.items()}, layered)
    return tuple(
        a._replace(rule=ThroughTx(chain, places[a.path])) if goes_through_tx(a) else a
        for a in assignments
    ), chain


def rules_by_name(names: Sequence[str], sparse: Sparse) -> dict[str, Rule | None]:
    tables = [NamedTable((name,), Window(0, 0), (name,)) for name in names]
    assignments = assign(tables, sparse)
    if any(map(goes_through_tx, assignments)):
        raise ValueError(
            'without tx, sparse="tx" does not say how much state a row has. Give a rule with the'
            " same state in its place, such as jembed.optim.adam for AdamW."
        )
    return dict.fromkeys(names) | {each.label: each.rule for each in assignments}


def _check(rules: Mapping[Any, Any], tables: Sequence[NamedTable], is_mapping: bool) -> None:
    labels = collections.Counter(table.names[0] for table in tables)
    for label in (label for label, count in labels.items() if count > 1):
        raise ValueError(
            f"two tables have the path {label!r}, and would share a state. Rename one."
        )
    known = {name for table in tables for name in table.names}
    for key, rule in rules.items():
        if rule is not None and not isinstance(rule, Rule):
            raise TypeError(
                f'sparse has a {type(rule).__name__}, but takes the rules of jembed.optim, or "tx".'
                " jembed.optim.from_optax makes one of an optax transformation."
            )
        if key is not ... and key not in known:
            listed = ", ".join(repr(table.names[0]) for table in tables) or "none"
            name = repr(key) if isinstance(key, str) else "something else"
            raise ValueError(f"sparse has a rule for {name}, but the trained tables are: {listed}.")
    if not tables and not is_mapping and rules[...] is not None:
        raise ValueError(
            "sparse is given, but the model has no table to train with it. Use jembed's modules,"
            " such as jembed.Embed in place of Flax's Embed, or leave sparse out."
        )


def _rule_of(table: NamedTable, rules: Mapping[Any, Rule | None]) -> Rule | None:
    for name in (*table.names, ...):
        if name in rules:
            return rules[name]
    raise ValueError(
        f"sparse has no rule for table {table.names[0]!r}. Give it one, or give all the other"
        " tables one under the key `...`. 'tx' stands for tx, jembed.optim.frozen() for no step."
    )


def trained_labels(paths: Sequence[tuple], assignments: Sequence[Assignment]) -> dict[int, str]:
    """By position among `paths`, the name of a table that a rule of its own changes."""
    own = (a for a in reversed(assignments) if not isinstance(a.rule, Frozen | ThroughTx))
    labels = {a.path: a.label for a in own}
    return {index: labels[path] for index, path in enumerate(paths) if path in labels}


def without_frozen_rows(grad: Any, assignments: Sequence[Assignment]) -> Any:
    """One parameter's gradient without what no rule will apply; None if that is all of it."""
    frozen = [
        assignment.window for assignment in assignments if isinstance(assignment.rule, Frozen)
    ]
    if len(frozen) == len(assignments):
        return None
    if not frozen:
        return grad

    def is_trained(rows: Array) -> Array:
        outside = ((rows < first) | (rows >= first + count) for first, count in frozen)
        return functools.reduce(jnp.logical_and, outside)

    if is_sharded(grad):
        return keep_rows(grad, is_trained)
    if not is_sparse(grad):
        return jnp.where(is_trained(jnp.arange(grad.shape[0], dtype=np.int32))[:, None], grad, 0)
    entries = entries_of(grad)
    targets = jnp.where(is_trained(entries.targets), entries.targets, NO_ROW)
    return with_entries(grad, entries._replace(targets=targets))


def init_state(assignment: Assignment, array: Any) -> RuleState:
    if assignment.has_layers:
        return Joined(array).first_state(assignment.rule)
    return init_window(assignment.rule, array, assignment.window)


class TableTrainer(NamedTuple):
    """The part of an NNX optimizer that offloading and checkpoints need."""

    assignments: tuple[Assignment, ...]
    states: Mapping[str, RuleState]
    """Of variables, by the assignments' labels."""
    tags: Mapping[str, nnx.Variable]
    step: nnx.Variable
    offloaded: tuple[tuple[Any, tuple], ...]
    """Each offloaded table of its model, and the path of its cache."""
    identity: object
    """The same in all the copies of that optimizer."""


@functools.singledispatch
def trainer_of(optimizer: Any) -> TableTrainer | None:
    """None for an optimizer that has no sparse rules. `jembed.Optimizer` registers itself."""
    return None
