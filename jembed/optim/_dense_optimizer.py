"""Fits a user's optax transformation to a model whose tables it does not train."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import optax
from jax.extend.core import Literal

HOLDING_BACK = (optax.MultiStepsState, optax.ApplyEvery)


def has_state(state: Any, kinds: type | tuple[type, ...]) -> bool:
    """Whether a part of an optax state is of one of these types."""
    parts = jax.tree.leaves(state, is_leaf=lambda part: isinstance(part, kinds))
    return any(isinstance(part, kinds) for part in parts)


def warn_of_what_tables_miss(
    tx: Any, state: Any, params: Any, tables: Mapping[int, str], skip_nonfinite: bool
) -> None:
    """Warns where `tx` seems meant for tables too, which it never sees.

    `params` is the whole model's tree, and `tables` has the names of those among its leaves that a
    rule trains.
    """
    if not tables:
        return
    name = f"table {next(iter(tables.values()))!r}"
    if has_state(state, HOLDING_BACK):
        _warn(
            f"tx holds gradients back for a later step, but the sparse rule trains {name} at every"
            " update. To accumulate for both, sum the gradients with jembed.optim.accumulate."
        )
    if has_state(state, optax.ApplyIfFiniteState) and not skip_nonfinite:
        _warn(
            f"tx skips gradients that are not finite, but the sparse rule of {name} would apply"
            " them. Pass skip_nonfinite=True, which skips the whole step."
        )
    if has_state(state, optax.MaskedState):
        for index in _frozen_by(tx, params, list(tables)):
            _warn(
                f"tx freezes table {tables[index]!r}, but its sparse rule trains it all the same."
                " To freeze it, give it the rule jembed.optim.frozen(). To train it, leave it out"
                " of what tx freezes."
            )


def _warn(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=4)


def _frozen_by(tx: Any, params: Any, leaves: Sequence[int]) -> list[int]:
    """Those of the `leaves` whose change would not depend on their gradient."""

    def changes(grads: Any, params: Any) -> Any:
        return tx.update(grads, tx.init(params), params)[0]

    try:
        jaxpr = jax.make_jaxpr(changes)(params, params).jaxpr
    except Exception:  # Its labels are for the dense parameters alone, so it says nothing of these.
        return []

    def is_frozen(index: int) -> bool:
        moved = {jaxpr.invars[index]}
        for eqn in jaxpr.eqns:
            if any(not isinstance(atom, Literal) and atom in moved for atom in eqn.invars):
                moved.update(eqn.outvars)
        return isinstance(change := jaxpr.outvars[index], Literal) or change not in moved

    return list(filter(is_frozen, leaves))


def seen_through(tx: Any, widen: Callable[[Any], Any], narrow: Callable[[Any], Any]) -> Any:
    """`tx`, which is shown each tree as `widen` makes it."""

    def update(grads: Any, state: Any, params: Any, **options: Any) -> tuple[Any, Any]:
        changes, state = tx.update(widen(grads), state, widen(params), **options)
        return narrow(changes), state

    return optax.GradientTransformationExtraArgs(lambda params: tx.init(widen(params)), update)  # type: ignore[arg-type]
