"""Fits a user's optax transformation to a model whose tables it does not train."""

import functools
import operator
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

import jax
import optax

from jembed.optim._tx_program import (
    DENSE_ONLY_SCOPE,
    HOLDING_BACK,
    Program,
    Value,
    has_state,
    trace,
    updating,
    with_stand_ins,
)


class DenseOnly(optax.GradientTransformationExtraArgs):
    """What `dense_only` returns."""


def dense_only(tx: optax.GradientTransformation) -> optax.GradientTransformation:
    """Says that an optax transformation is meant to leave out the tables that have a rule.

    Such a table never goes through `tx`. So an optimizer refuses a `tx` that looks as if it were
    for the whole model: one that couples parameters, holds gradients back, skips steps or freezes
    the table. With this mark it is accepted, and acts on the other parameters alone.

    Args:
        tx: The optimizer's whole transformation.

    Returns:
        A transformation that computes the same, with the same state.

    Examples:
        >>> import jembed, jax.numpy as jnp, optax
        >>> tx = optax.chain(optax.clip_by_global_norm(1.0), optax.sgd(0.1))
        >>> dense_tx = jembed.optim.dense_only(tx)
        >>> optimizer = jembed.TreeOptimizer(dense_tx, sparse=jembed.optim.sgd(0.5))
        >>> list(optimizer.init({"embedding": jnp.ones((3, 2)), "bias": jnp.zeros(2)}).table_states)
        ['embedding']
    """
    takes_options = optax.with_extra_args_support(tx)

    def update(grads: Any, state: Any, params: Any = None, **options: Any) -> tuple[Any, Any]:
        with jax.named_scope(DENSE_ONLY_SCOPE):  # This marks it inside a chain too.
            return takes_options.update(grads, state, params, **options)

    return DenseOnly(tx.init, update)  # type: ignore[arg-type]


def check_beside_rules(
    tx: Any,
    whole: Any,
    dense: Any,
    tables: Mapping[int, str],
    skip_nonfinite: bool,
    options: Mapping[str, Any] | None = None,
) -> bool:
    """Refuses a `tx` that would do something else if it saw the tables too.

    `whole` and `dense` are the shapes of all the parameters, and of those that `tx` gets. `tables`
    has the names of those among the leaves of `whole` that a rule trains. It returns False if it
    cannot tell without a step's `options`.
    """
    if not tables or isinstance(tx, DenseOnly):
        return True

    def first_step(params: Any) -> Program | None:
        def attempt(options: Mapping[str, Any]) -> Program:
            update = updating(tx, options)
            return trace(
                lambda grads, params: update(grads, tx.init(params), params), *[params] * 2
            )

        return with_stand_ins(attempt) if options is None else attempt(options)

    first, places = next(iter(tables.values())), tables
    try:
        program = first_step(whole)
    except Exception:  # Its masks or labels are for the dense parameters alone.
        places = {}
        try:
            program = first_step(dense)
        except Exception:  # It needs more than one gradient, such as one for each example.
            return options is not None
    if program is None:
        return False

    changes, state = program.results
    if has_state(state, HOLDING_BACK):
        _refuse("holds gradients back for a later step", first)
    skips = has_state(state, optax.ApplyIfFiniteState) and not skip_nonfinite
    if skips or has_state(state, optax.ConditionallyMaskState):
        _refuse("skips steps", first)
    sources, reduced = _gradients_behind(program, ignores_finiteness=skip_nonfinite)
    couples = "couples the parameters, as clipping by the global norm does"
    if (1 << len(jax.tree.leaves(program.arguments[0]))) - 1 in reduced:
        _refuse(couples, first)
    results = {sources.get(result, 0) for result in jax.tree.leaves(program.results)}
    moved = [sources.get(change, 0) for change in jax.tree.leaves(changes)]
    # A tx that moves nothing at all, and has no mask, says nothing about the tables.
    is_selective = any(moved) or has_state(state, optax.MaskedState)
    for place, name in places.items():
        own = 1 << place
        if any(behind & own and behind != own for behind in results):
            _refuse(couples, name)
        if is_selective and not moved[place] & own:
            _refuse("freezes a table", name)
    return True


def _gradients_behind(
    program: Program, ignores_finiteness: bool
) -> tuple[dict[Value, int], set[int]]:
    """As a bit for each leaf: those on which each value depends, and each scalar made of arrays."""
    gradients = jax.tree.leaves(program.arguments[0])
    sources = {value: 1 << place for place, value in enumerate(gradients)}
    reduced: set[int] = set()
    of_arrays: set[Value] = set()
    for name, _, inputs, outputs, is_dense_only in program.operations:
        reduces = any(value.shape for value in inputs) and not any(out.shape for out in outputs)
        is_zero = name == "mul" and any(value.constant == 0 for value in inputs)
        if is_zero or (reduces and is_dense_only) or (name == "is_finite" and ignores_finiteness):
            continue
        behind = functools.reduce(operator.or_, (sources.get(value, 0) for value in inputs), 0)
        sources |= dict.fromkeys(outputs, behind)
        if behind and (reduces or not of_arrays.isdisjoint(inputs)):
            of_arrays.update(scalars := [out for out in outputs if not out.shape])
            reduced.update([behind] if scalars else [])
    return sources, reduced


def _refuse(fault: str, table: str) -> NoReturn:
    raise ValueError(
        f"tx {fault}, but table {table!r} has a rule of its own, and so never goes through tx."
        ' Pass sparse="tx" to train the tables with tx too. Or take that part out of tx: to act on'
        " all the parameters there are clip_norm=, skip_nonfinite=True and jembed.optim.accumulate,"
        " and jembed.optim.frozen() freezes a table. If tx is meant for the other parameters alone,"
        " pass jembed.optim.dense_only(tx)."
    )


def seen_through(tx: Any, widen: Callable[[Any], Any], narrow: Callable[[Any], Any]) -> Any:
    """`tx`, which is shown each tree as `widen` makes it."""

    def update(grads: Any, state: Any, params: Any, **options: Any) -> tuple[Any, Any]:
        changes, state = tx.update(widen(grads), state, widen(params), **options)
        return narrow(changes), state

    return optax.GradientTransformationExtraArgs(lambda params: tx.init(widen(params)), update)  # type: ignore[arg-type]
