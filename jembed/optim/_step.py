"""One optimizer step on plain arrays, which the NNX and Linen front ends share."""

import itertools
from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

import jax
import numpy as np
import optax
from jax import Array

from jembed._autodiff._provenance import shapes_judged_dense
from jembed._autodiff._sparse_grad import is_sparse, sparse_if_unused
from jembed._core._mapped_table import is_mapped
from jembed._core._warnings import LARGE_TABLE_BYTES, warn_slow
from jembed.optim import _gradients
from jembed.optim._assignment import Assignment, without_frozen_rows
from jembed.optim._base import RuleState, Scope, apply_rules, takes_options, unless_disabled
from jembed.optim._sharded_gradients import routed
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
    dense = jax.tree.map(lambda g: routed(g) if is_sharded(g) else g, dense, is_leaf=is_table_grad)
    dense = jax.tree.map(lambda g: g.to_dense() if is_sparse(g) else g, dense, is_leaf=is_sparse)
    paths, sparse = [], []
    for path, own in itertools.groupby(assignments, key=lambda assignment: assignment.path):
        if path not in tables:
            raise ValueError(
                f"the gradients have none for the table at {'.'.join(map(str, path))}. To leave it"
                " untrained, give it jembed.optim.frozen(), or leave it out of wrt."
            )
        paths.append(path)
        sparse.append(without_frozen_rows(sparse_if_unused(tables[path]), list(own)))
    grads, enabled = (dense, sparse), None
    if clip_norm is not None or skip_nonfinite:
        grads = _gradients.coalesced(grads)
    if clip_norm is not None:
        grads = _gradients.clip_by_global_norm(grads, clip_norm)
    if skip_nonfinite:
        enabled = _gradients.all_finite(grads)
    is_taken = any(takes_options(assignment.rule) for assignment in assignments)
    return Prepared(grads[0], dict(zip(paths, grads[1], strict=True)), enabled, options, is_taken)


def update_dense(
    tx: Any, params: Any, state: Any, step: Array, grads: Prepared
) -> tuple[Any, Any, Array]:
    """The new parameters, state of `tx` and step count."""
    # Some transformations take a gradient for each example, and reduce those themselves.
    _check_shapes(params, grads.dense, may_be_stacked=True)
    tx = optax.with_extra_args_support(tx) if grads.rules_take_options else tx
    changes, new_state = tx.update(grads.dense, state, params, **grads.options)
    _check_shapes(params, changes, may_be_stacked=False)
    stepped = optax.apply_updates(params, changes), new_state, step + 1
    return unless_disabled(grads.enabled, stepped, (params, state, step))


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


def update_tables(
    arrays: Mapping[tuple, Array],
    states: Sequence[RuleState],
    assignments: Sequence[Assignment],
    grads: Prepared,
    tags: Mapping[tuple, Array] = MappingProxyType({}),
) -> tuple[dict[tuple, Any], list[RuleState]]:
    """The new parameters, and each assignment's new state. `tags` are by path; see `Scope`."""
    arrays, new_states = dict(arrays), []
    pairs = zip(assignments, states, strict=True)
    for path, run in itertools.groupby(pairs, key=lambda pair: pair[0].path):
        own, own_states = zip(*run, strict=True)
        if (grad := grads.tables[path]) is None:
            new_states += own_states
            continue
        _warn_if_dense_by_mistake(stored_array(grad), own[0].label)
        rules = [
            (a.rule, Scope(a.window, grads.enabled, tags.get(path), options=grads.options))
            for a in own
        ]
        arrays[path], stepped = apply_rules(arrays[path], rules, own_states, grad)
        new_states += stepped
    return arrays, new_states


def is_table_grad(value: Any) -> bool:
    return is_sparse(value) or is_sharded(value) or is_mapped(value)


def _warn_if_dense_by_mistake(grad: Any, label: str) -> None:
    if is_sparse(grad) or grad.shape in shapes_judged_dense or grad.size * 4 < LARGE_TABLE_BYTES:
        return
    warn_slow(
        f"table {label!r} has a sparse rule but a dense gradient, so every step rewrites all its"
        " rows. Take the gradient with jembed.grad or jembed.value_and_grad."
    )
