"""One optimizer step on plain arrays, which the NNX and Linen front ends share."""

import collections
import itertools
from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

import jax
import numpy as np
import optax
from jax import Array

from jembed._autodiff._provenance import shapes_judged_dense
from jembed._autodiff._sparse_grad import is_sparse
from jembed._core._values import is_table_value
from jembed._core._warnings import LARGE_TABLE_BYTES, warn_slow
from jembed.optim import _gradients
from jembed.optim._assignment import Assignment, goes_through_tx, without_frozen_rows
from jembed.optim._base import Scope, apply_rules, checked_gradient, takes_options, unless_disabled
from jembed.optim._chain import Chain
from jembed.optim._layers import Joined
from jembed.optim._sharded_gradients import routed
from jembed.optim._state import RuleState
from jembed.optim._touched_rows import TableRows, Touched
from jembed.sharding._sharded_table import is_sharded, stored_array


class Prepared(NamedTuple):
    """Gradients that are ready to be applied."""

    dense: Any
    tables: dict[tuple, Any]
    enabled: Array | None
    """Whether to take the step, if it may be skipped."""
    options: Mapping[str, Any]
    """The step's keyword arguments."""
    rules_take_options: bool


def check_settings(tx: Any, clip_norm: float | None) -> None:
    if not (hasattr(tx, "init") and hasattr(tx, "update")):
        raise TypeError(
            f"tx is {tx!r}, but must be an optax transformation."
            " The rules of jembed.optim are passed as sparse=."
        )
    if clip_norm is not None and not clip_norm > 0:
        raise ValueError(f"clip_norm is {clip_norm!r}, but must be positive, or None for no limit.")


def prepare(
    dense: Any,
    tables: Mapping[tuple, Any],
    assignments: Sequence[Assignment],
    clip_norm: float | None,
    skip_nonfinite: bool,
    options: Mapping[str, Any],
) -> Prepared:
    """Clips the gradients together. `dense` may hold sparse ones, which are made dense."""
    dense = jax.tree.map(
        lambda g: routed(g) if is_sharded(g) and g.ndim == 2 else g, dense, is_leaf=is_table_grad
    )
    dense = jax.tree.map(lambda g: g.to_dense() if is_sparse(g) else g, dense, is_leaf=is_sparse)
    paths, sparse = [], []
    for path, own in itertools.groupby(assignments, key=lambda assignment: assignment.path):
        if path not in tables:
            raise ValueError(
                f"the gradients have none for the table at {'.'.join(map(str, path))}. To leave it"
                " untrained, give it jembed.optim.frozen(), or leave it out of wrt."
            )
        paths.append(path)
        sparse.append(without_frozen_rows(tables[path], list(own)))
    grads, enabled = (dense, sparse), None
    if clip_norm is not None or skip_nonfinite:
        grads = _gradients.coalesced(grads)
    if clip_norm is not None:
        grads = _gradients.clip_by_global_norm(grads, clip_norm)
    if skip_nonfinite:
        enabled = _gradients.all_finite(grads)
    is_taken = any(takes_options(assignment.rule) for assignment in assignments)
    return Prepared(grads[0], dict(zip(paths, grads[1], strict=True)), enabled, options, is_taken)


class Trained(NamedTuple):
    """All that a step changes."""

    dense: Any
    opt_state: Any
    step: Array
    tables: Mapping[tuple, Any]
    """The parameters that have a rule, by path."""
    states: Sequence[RuleState]
    """One for each assignment."""


def take_step(
    tx: Any,
    chain: Chain | None,
    assignments: Sequence[Assignment],
    old: Trained,
    grads: Prepared,
    tags: Mapping[tuple, Array] = MappingProxyType({}),
) -> Trained:
    """`tags` are by path; see `Scope`."""
    arrays, states, given = dict(old.tables), list(old.states), dict(grads.tables)
    scopes = [
        Scope(a.window, grads.enabled, tags.get(a.path), options=grads.options) for a in assignments
    ]
    joined: dict[tuple, Joined] = {}
    for number, (path, _, _, label, has_layers) in enumerate(assignments):
        if has_layers and given[path] is not None:
            joined[path] = one = Joined(arrays[path], given[path])
            arrays[path], given[path] = one.matrix(arrays[path]), one.gradient(given[path], label)
            states[number] = one.state(states[number])
            scopes[number] = scopes[number]._replace(window=one.window, layers=one.layers.shape)

    def numbers_by_path(through_tx: bool) -> dict[tuple, list[int]]:
        numbers = collections.defaultdict(list)
        for number, a in enumerate(assignments):
            if goes_through_tx(a) == through_tx and grads.tables[a.path] is not None:
                numbers[a.path].append(number)
        return numbers

    def keep(path: tuple, numbers: list[int], stepped: tuple[Any, list[RuleState]]) -> None:
        _warn_if_dense_by_mistake(stored_array(grads.tables[path]), assignments[numbers[0]].label)
        arrays[path] = joined[path].table_of(stepped[0]) if path in joined else stepped[0]
        for number, state in zip(numbers, stepped[1], strict=True):
            states[number] = joined[path].state_of(state) if path in joined else state

    in_chain = numbers_by_path(through_tx=True)
    tables = [
        TableRows(
            arrays[path],
            checked_gradient(arrays[path], given[path]),
            [scopes[number] for number in numbers],
            [states[number] for number in numbers],
            assignments[numbers[0]].label,
        )
        for path, numbers in in_chain.items()
    ]
    touched = [table.take() for table in tables]
    dense, opt_state, step, touched = _update_dense(tx, chain, old, grads, touched)
    for (path, numbers), table, rows in zip(in_chain.items(), tables, touched, strict=True):
        keep(path, numbers, table.put(rows))
    for path, numbers in numbers_by_path(through_tx=False).items():
        rules = [(assignments[number].rule, scopes[number]) for number in numbers]
        own = [states[number] for number in numbers]
        keep(path, numbers, apply_rules(arrays[path], rules, own, given[path]))
    return Trained(dense, opt_state, step, arrays, states)


def _update_dense(
    tx: Any, chain: Chain | None, old: Trained, grads: Prepared, touched: list[Touched]
) -> tuple[Any, Any, Array, list[Touched]]:
    """The new dense parameters, state of `tx`, step count, and rows that go through `tx`."""
    # Some transformations take a gradient for each example, and reduce those themselves.
    _check_shapes(old.dense, grads.dense, may_be_stacked=True)
    tx = optax.with_extra_args_support(tx) if grads.rules_take_options else tx
    arguments = grads.dense, old.opt_state, old.dense
    if chain is None:
        changes, state = tx.update(*arguments, **grads.options)
    else:
        changes, state, touched = chain.update(tx, arguments, touched, grads.options)
    _check_shapes(old.dense, changes, may_be_stacked=False)
    stepped = optax.apply_updates(old.dense, changes), state, old.step + 1
    dense, state, step = unless_disabled(grads.enabled, stepped, tuple(old[:3]))
    return dense, state, step, touched


def _check_shapes(params: Any, grads: Any, *, may_be_stacked: bool) -> None:
    """optax would broadcast a gradient that has an axis too few or too many."""
    shapes = {path: np.shape(param) for path, param in jax.tree.leaves_with_path(params)}
    for path, grad in jax.tree.leaves_with_path(grads):
        shape = np.shape(grad)
        expected = shapes.get(path, shape) if shape or may_be_stacked else shape
        if shape[max(len(shape) - len(expected), 0) * may_be_stacked :] != expected:
            name = jax.tree_util.keystr(path, simple=True, separator=".")
            raise ValueError(
                f"the gradient of {name} has the shape {shape}, but the parameter has {expected}."
                " Give jembed.optim.accumulate either a list of gradients, or one that is stacked."
            )


def is_table_grad(value: Any) -> bool:
    return is_sparse(value) or is_table_value(value)


def _warn_if_dense_by_mistake(grad: Any, label: str) -> None:
    if is_sparse(grad) or grad.shape in shapes_judged_dense or grad.size * 4 < LARGE_TABLE_BYTES:
        return
    warn_slow(
        f"table {label!r} has a sparse rule but a dense gradient, so every step rewrites all its"
        " rows. Take the gradient with jembed.grad or jembed.value_and_grad."
    )
