"""Walks and evaluates jaxprs."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from jax.extend import source_info_util
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, jaxprs_in_params


def equations(jaxpr: Jaxpr) -> Iterator[JaxprEqn]:
    """All the equations, also those of inner jaxprs."""
    for eqn in jaxpr.eqns:
        yield from within(eqn)


def within(eqn: JaxprEqn) -> Iterator[JaxprEqn]:
    """`eqn` itself, and all the equations inside it."""
    yield eqn
    for inner in jaxprs_in_params(eqn.params):
        yield from equations(inner)


def evaluate(
    jaxpr: Jaxpr | ClosedJaxpr,
    arguments: Sequence[Any],
    handle: Callable[[JaxprEqn, list[Any]], Sequence[Any]],
) -> list[Any]:
    """Runs a jaxpr, with `handle(eqn, inputs)` for the results of each equation."""
    consts = jaxpr.consts if isinstance(jaxpr, ClosedJaxpr) else ()
    jaxpr = jaxpr.jaxpr if isinstance(jaxpr, ClosedJaxpr) else jaxpr
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*consts, *arguments], strict=True))

    def read(atom: Any) -> Any:
        return atom.val if isinstance(atom, Literal) else values[atom]

    for eqn in jaxpr.eqns:
        results = handle(eqn, [read(atom) for atom in eqn.invars])
        values.update(zip(eqn.outvars, results, strict=True))
    return [read(atom) for atom in jaxpr.outvars]


def bind(eqn: JaxprEqn, inputs: Sequence[Any]) -> Sequence[Any]:
    """The results of the equation as it is."""
    results = eqn.primitive.bind(*inputs, **eqn.primitive.get_bind_params(eqn.params))
    return results if eqn.primitive.multiple_results else [results]


def in_context(handle: Callable) -> Callable:
    """What `handle(eqn, inputs)` traces has the equation's source line, names and settings."""

    def with_context(eqn: JaxprEqn, inputs: list[Any]) -> Sequence[Any]:
        names = source_info_util.current_name_stack() + eqn.source_info.name_stack
        where = source_info_util.user_context(eqn.source_info.traceback, name_stack=names)
        with where, eqn.ctx.manager:
            return handle(eqn, inputs)

    return with_context


def trace(function: Callable, arguments: Sequence[Any]) -> tuple[ClosedJaxpr, Callable]:
    """Its jaxpr, and what makes its result, which may hold strings and such, of the jaxpr's."""
    traced: dict[str, Any] = {}

    def flat(*arguments: Any) -> list:
        traced["leaves"], traced["tree"] = jax.tree.flatten(function(*arguments))
        return [leaf for leaf in traced["leaves"] if isinstance(leaf, jax.core.Tracer)]

    def rebuild(results: Sequence[Any]) -> Any:
        own, leaves = iter(results), traced["leaves"]
        return traced["tree"].unflatten(
            next(own) if isinstance(x, jax.core.Tracer) else x for x in leaves
        )

    return jax.make_jaxpr(flat)(*arguments), rebuild
