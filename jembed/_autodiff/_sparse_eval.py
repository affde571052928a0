"""Evaluates the jaxpr of an ordinary gradient, and keeps the tables' gradients factored.

Whatever no rule knows how to do to a `Factored` value is done to the dense array. So the result
is always right, and only sometimes slow.
"""

import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend import source_info_util
from jax.extend.core import JaxprEqn, Literal

from jembed._autodiff._factored import Factored
from jembed._autodiff._sparse_grad import split_layers
from jembed._core import _jaxprs
from jembed._core._jaxprs import within
from jembed._core._varying import vary_along
from jembed._core._warnings import LARGE_TABLE_BYTES, warn_slow
from jembed._primitives._lookup_primitives import dots, gather_each, pool, scatter
from jembed.sharding._gradients import added_to, to_dense
from jembed.sharding._mapping import axes_by_dimension, dependency_token, retyped, spec_of

Rules = Mapping[str, Callable[["Evaluator", JaxprEqn, list[Any]], list | None]]
"""By primitive: its results, or None to leave the equation as it is."""


def _makes_table_gradient(eqn: JaxprEqn) -> bool:
    return (
        eqn.primitive is scatter.primitive
        and eqn.params["of_table"]
        and eqn.params["into"] == "rows"
    )


def gradient_shapes(eqn: JaxprEqn) -> set[tuple[int, ...]]:
    """Of the tables' gradients that are made inside `eqn`, whole or shard by shard."""
    shapes = set()
    for inner in within(eqn):
        is_mapped = inner.primitive.name == "shard_map"
        if any(map(_makes_table_gradient, within(inner) if is_mapped else [inner])):
            shapes |= {var.aval.shape for var in inner.outvars}  # type: ignore[attr-defined]
    return shapes


def looks_up(eqn: JaxprEqn) -> bool:
    return any(
        inner.primitive in (pool.primitive, gather_each.primitive, dots.primitive)
        and inner.params.get("role") != "rows"
        for inner in within(eqn)
    )


def is_factored(value: Any) -> bool:
    return isinstance(value, Factored)


class Evaluator:
    """Evaluates jaxprs, whose values are arrays or `Factored`.

    Attributes:
        lookups_done: int32 zeros, each of which depends on a lookup. An update that does not
            depend on every read of its table makes XLA copy the table twice.
    """

    def __init__(self, rules: Rules, table_shapes: set[tuple[int, ...]]) -> None:
        self.rules = rules
        self.table_shapes = table_shapes
        self.lookups_done: list[Array] = []
        self._products: dict[int, Any] = {}

    def inner(self, more_shapes: Iterable[tuple[int, ...]] = ()) -> "Evaluator":
        """For a body that is traced apart, and so has lookups of its own."""
        return Evaluator(self.rules, self.table_shapes | set(more_shapes))

    def zero_after_lookups(self) -> Array:
        return functools.reduce(jnp.minimum, self.lookups_done, jnp.zeros((), np.int32))

    def run(self, jaxpr: Any, arguments: Sequence[Any]) -> list[Any]:
        return _jaxprs.evaluate(jaxpr, arguments, _jaxprs.in_context(self._evaluate))

    def _evaluate(self, eqn: JaxprEqn, inputs: list[Any]) -> Sequence[Any]:
        results = self._equation(eqn, inputs)
        if eqn.primitive.name == "scan":
            results = _with_unchanged_inputs(eqn, inputs, results)
        self._note_products(eqn, inputs, results)
        return results

    def is_product(self, value: Any) -> bool:
        """Whether `value` comes from a matrix product with a whole table."""
        return id(value) in self._products

    def _note_products(self, eqn: JaxprEqn, inputs: Sequence[Any], results: Sequence[Any]) -> None:
        multiplies = any(inner.primitive.name == "dot_general" for inner in within(eqn))
        if multiplies or any(map(self.is_product, inputs)):
            for result in filter(is_numbers, results):
                if {result.shape, result.shape[::-1]} & self.table_shapes:
                    self._products[id(result)] = result

    def dense(self, value: Any, reason: str | None, like: Any = None) -> Array:
        """The array that `value` stands for, varying as the aval `like` does."""
        if not is_factored(value):
            return value
        value.require_whole()
        if not value.terms:
            if like is None:
                return jnp.zeros(value.shape, value.dtype)
            sharding = like.sharding if any(axes_by_dimension(like.sharding.spec)) else None
            zeros = jnp.zeros(value.shape, value.dtype, out_sharding=sharding)
            return vary_along(zeros, like.manual_axis_type.varying)
        if reason:
            self._warn(value.shape, reason)
        array = to_dense(
            value.route, value.entries(), value.matrix_shape[0], value.dtype, value.implementation,
            of_table=True,
        )  # fmt: skip
        array = split_layers(array, value.layers, value.route).reshape(value.shape)
        return array if like is None else retyped(array, like.sharding.mesh, like.sharding.spec)

    def added_to(self, dense: Array, value: Factored, reason: str, like: Any) -> Array:
        """`dense + self.dense(value)`, with no second array of that size."""
        value.require_whole()
        if reason:
            self._warn(value.shape, reason)
        route, mesh = value.route, like.sharding.mesh
        dense = retyped(dense, mesh, route.table_spec if route else spec_of())
        total = added_to(route, value.implementation, dense, value.entries())
        return retyped(total, mesh, like.sharding.spec)

    def arrays(self, eqn: JaxprEqn, inputs: list[Any], reason: str | None) -> list[Array]:
        """The inputs of `eqn`, all dense."""
        return [
            self.dense(value, reason, atom.aval)
            for value, atom in zip(inputs, eqn.invars, strict=True)
        ]

    def _warn(self, shape: tuple[int, ...], reason: str) -> None:
        if shape in self.table_shapes and math.prod(shape) * 4 >= LARGE_TABLE_BYTES:
            warn_slow(
                f"the gradient of the table of the shape {shape} is dense, so that every step"
                f" costs as much as the table is large: {reason}."
            )

    def _equation(self, eqn: JaxprEqn, inputs: list[Any]) -> Sequence[Any]:
        if _makes_table_gradient(eqn):
            (entries,) = eqn.params["tree"].unflatten(self.arrays(eqn, inputs, None))
            aval: Any = eqn.outvars[0].aval
            route, implementation = eqn.params.get("route"), eqn.params["implementation"]
            return [
                Factored(aval.shape, aval.dtype, aval.shape, (entries,), implementation, (), route)
            ]
        rule = self.rules.get(eqn.primitive.name)
        if rule is not None and (results := rule(self, eqn, inputs)) is not None:
            return results
        return self._as_it_is(eqn, inputs)

    def _as_it_is(self, eqn: JaxprEqn, inputs: list[Any]) -> Sequence[Any]:
        name, line = eqn.primitive.name, source_info_util.summarize(eqn.source_info)
        for shape in gradient_shapes(eqn):
            self._warn(shape, f"it is looked up inside {name}, at {line}")
        reason = (
            f"the lookup reads an array that is computed from the table ({name}, at {line})."
            " Apply that to the rows after the lookup"
        )
        results = _jaxprs.bind(eqn, self.arrays(eqn, inputs, reason))
        if looks_up(eqn):
            read = results[:1] if eqn.primitive is pool.primitive else results
            self.lookups_done += [dependency_token(result) for result in read if is_numbers(result)]
        return results


def _with_unchanged_inputs(scan: JaxprEqn, inputs: list[Any], results: Sequence[Any]) -> list[Any]:
    """`nnx.scan` stacks its layers' variables again. Those that it left alone must not look new."""
    body = scan.params["jaxpr"].jaxpr
    scanned = {
        inner: value
        for inner, outer, value in zip(body.invars, scan.invars, inputs, strict=True)
        if _is_stacked(inner, outer) and isinstance(value, Array)
    }
    results = list(results)
    for place, (inner, outer) in enumerate(zip(body.outvars, scan.outvars, strict=True)):
        if not isinstance(inner, Literal) and inner in scanned and _is_stacked(inner, outer):
            results[place] = scanned[inner]
    return results


def _is_stacked(inner: Any, outer: Any) -> bool:
    return getattr(inner.aval, "ndim", 0) != getattr(outer.aval, "ndim", 0)


def concerns_tables(eqn: JaxprEqn, inputs: list[Any]) -> bool:
    has_gradient = any(is_factored(value) and (value.terms or value.carries) for value in inputs)
    return has_gradient or looks_up(eqn) or bool(gradient_shapes(eqn))


def is_numbers(value: Any) -> bool:
    return isinstance(value, Array) and jnp.issubdtype(value.dtype, jnp.number) and value.size != 0
