"""Walks jaxprs."""

from collections.abc import Iterator

from jax.extend.core import Jaxpr, JaxprEqn, jaxprs_in_params


def equations(jaxpr: Jaxpr) -> Iterator[JaxprEqn]:
    """All the equations, also those of inner jaxprs."""
    for eqn in jaxpr.eqns:
        yield from within(eqn)


def within(eqn: JaxprEqn) -> Iterator[JaxprEqn]:
    """`eqn` itself, and all the equations inside it."""
    yield eqn
    for inner in jaxprs_in_params(eqn.params):
        yield from equations(inner)
