"""Evaluates the jaxpr of an ordinary gradient, and keeps the tables' gradients factored.

Whatever this module does not know how to do to a `Factored` value, it does to the dense array. So
it is always right, and only sometimes slow.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend import source_info_util
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal

from jembed import _entries
from jembed._factored import CarryWasRead, Factored, zero_after
from jembed._jaxprs import within
from jembed._kernel_types import sum_dtype
from jembed._lookup_primitives import gather_each, pool, scatter
from jembed._varying import vary_along
from jembed._warnings import warn_slow
from jembed.sharding import _gradients as sharded

_SMALLEST_COSTLY_TABLE = 4 << 20


def _makes_table_gradient(eqn: JaxprEqn) -> bool:
    return (
        eqn.primitive is scatter.primitive
        and eqn.params["of_table"]
        and eqn.params["into"] == "rows"
    )


def _gradient_shapes(eqn: JaxprEqn) -> set[tuple[int, ...]]:
    return {inner.outvars[0].aval.shape for inner in within(eqn) if _makes_table_gradient(inner)}  # type: ignore[attr-defined]


def _looks_up(eqn: JaxprEqn) -> bool:
    return any(
        inner.primitive in (pool.primitive, gather_each.primitive)
        and inner.params.get("role") != "rows"
        for inner in within(eqn)
    )


def _is_factored(value: Any) -> bool:
    return isinstance(value, Factored)


class Evaluator:
    """Evaluates jaxprs, whose values are arrays or `Factored`.

    Attributes:
        lookups_done: int32 zeros, each of which depends on a lookup. An update that does not
            depend on every read of its table makes XLA copy the table twice.
    """

    def __init__(self, table_shapes: set[tuple[int, ...]]) -> None:
        self.table_shapes = table_shapes
        self.lookups_done: list[Array] = []
        self._products: dict[int, Any] = {}

    def inner(self) -> "Evaluator":
        """For a body that is traced apart, and so has lookups of its own."""
        return Evaluator(self.table_shapes)

    def zero_after_lookups(self) -> Array:
        return functools.reduce(jnp.minimum, self.lookups_done, jnp.zeros((), np.int32))

    def run(self, jaxpr: Any, arguments: Sequence[Any]) -> list[Any]:
        consts = jaxpr.consts if isinstance(jaxpr, ClosedJaxpr) else ()
        jaxpr = jaxpr.jaxpr if isinstance(jaxpr, ClosedJaxpr) else jaxpr
        values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*consts, *arguments], strict=True))

        def read(atom: Any) -> Any:
            return atom.val if isinstance(atom, Literal) else values[atom]

        for eqn in jaxpr.eqns:
            names = source_info_util.current_name_stack() + eqn.source_info.name_stack
            where = source_info_util.user_context(eqn.source_info.traceback, name_stack=names)
            inputs = [read(atom) for atom in eqn.invars]
            with where, eqn.ctx.manager:
                results = self._equation(eqn, inputs)
            self._note_products(eqn, inputs, results)
            values.update(zip(eqn.outvars, results, strict=True))
        return [read(atom) for atom in jaxpr.outvars]

    def is_product(self, value: Any) -> bool:
        """Whether `value` comes from a matrix product with a whole table."""
        return id(value) in self._products

    def _note_products(self, eqn: JaxprEqn, inputs: Sequence[Any], results: Sequence[Any]) -> None:
        multiplies = any(inner.primitive.name == "dot_general" for inner in within(eqn))
        if multiplies or any(map(self.is_product, inputs)):
            for result in filter(_is_numbers, results):
                if {result.shape, result.shape[::-1]} & self.table_shapes:
                    self._products[id(result)] = result

    def dense(self, value: Any, reason: str | None, like: Any = None) -> Array:
        """The array that `value` stands for, varying as the aval `like` does."""
        if not _is_factored(value):
            return value
        value.require_whole()
        if not value.terms:
            zeros = jnp.zeros(value.shape, value.dtype)
            return zeros if like is None else vary_along(zeros, like.manual_axis_type.varying)
        if reason:
            self._warn(value.shape, reason)
        return scatter(
            value.entries(),
            num_rows=value.matrix_shape[0],
            dtype=value.dtype,
            implementation=value.implementation,
            into="rows",
            of_table=True,
        ).reshape(value.shape)

    def _warn(self, shape: tuple[int, ...], reason: str) -> None:
        if shape in self.table_shapes and math.prod(shape) * 4 >= _SMALLEST_COSTLY_TABLE:
            warn_slow(
                f"the gradient of the table of the shape {shape} is dense, so that every step"
                f" costs as much as the table is large: {reason}."
            )

    def _equation(self, eqn: JaxprEqn, inputs: list[Any]) -> Sequence[Any]:
        if _makes_table_gradient(eqn):
            (entries,) = eqn.params["tree"].unflatten(inputs_as_arrays(self, eqn, inputs, None))
            aval: Any = eqn.outvars[0].aval
            return [
                Factored(
                    aval.shape, aval.dtype, aval.shape, (entries,), eqn.params["implementation"]
                )
            ]
        rule = _RULES.get(eqn.primitive.name)
        if rule is not None and (results := rule(self, eqn, inputs)) is not None:
            return results
        return self._as_it_is(eqn, inputs)

    def _as_it_is(self, eqn: JaxprEqn, inputs: list[Any]) -> Sequence[Any]:
        name, line = eqn.primitive.name, source_info_util.summarize(eqn.source_info)
        for shape in _gradient_shapes(eqn):
            self._warn(shape, f"it is looked up inside {name}, at {line}")
        reason = (
            f"the lookup reads an array that is computed from the table ({name}, at {line})."
            " Apply that to the rows after the lookup"
        )
        arrays = inputs_as_arrays(self, eqn, inputs, reason)
        results = eqn.primitive.bind(*arrays, **eqn.primitive.get_bind_params(eqn.params))
        results = results if eqn.primitive.multiple_results else [results]
        if _looks_up(eqn):
            read = results[:1] if eqn.primitive is pool.primitive else results
            self.lookups_done += [zero_after(result) for result in read if _is_numbers(result)]
        return results


def _is_numbers(value: Any) -> bool:
    return isinstance(value, Array) and jnp.issubdtype(value.dtype, jnp.number) and value.size != 0


def inputs_as_arrays(
    evaluator: Evaluator, eqn: JaxprEqn, inputs: list[Any], reason: str | None
) -> list[Array]:
    return [
        evaluator.dense(value, reason, atom.aval)
        for value, atom in zip(inputs, eqn.invars, strict=True)
    ]


def _concerns_tables(eqn: JaxprEqn, inputs: list[Any]) -> bool:
    has_gradient = any(_is_factored(value) and (value.terms or value.carries) for value in inputs)
    return has_gradient or _looks_up(eqn) or bool(_gradient_shapes(eqn))


def _zeros(evaluator: Evaluator, eqn: JaxprEqn, inputs: list[Any]) -> list | None:
    """An unused table's gradient, or the start of a sum."""
    aval: Any = eqn.outvars[0].aval
    is_zero = isinstance(eqn.invars[0], Literal) and np.ndim(inputs[0]) == 0 and inputs[0] == 0
    is_plain = not aval.weak_type and not any(aval.sharding.spec)
    if is_zero and is_plain and aval.shape in evaluator.table_shapes:
        return (
            [Factored.zeros(aval.shape, aval.dtype)]
            if jnp.issubdtype(aval.dtype, jnp.floating)
            else None
        )
    return None


def _add(evaluator: Evaluator, eqn: JaxprEqn, inputs: list[Any]) -> list | None:
    aval: Any = eqn.outvars[0].aval
    if not any(map(_is_factored, inputs)) or any(np.shape(value) != aval.shape for value in inputs):
        return None
    if all(map(_is_factored, inputs)) and inputs[0].can_add(inputs[1]):
        return [inputs[0] + inputs[1]]
    reason = "the loss also uses the table without a lookup (in a penalty on all its rows, say)"
    if any(map(evaluator.is_product, inputs)):
        reason = ""  # Tied output weights cost as much as the table anyway, and are no accident.
    return [lax.add(*inputs_as_arrays(evaluator, eqn, inputs, reason))]


def _convert(evaluator: Evaluator, eqn: JaxprEqn, inputs: list[Any]) -> list | None:
    dtype = eqn.params["new_dtype"]
    if not _is_factored(inputs[0]) or not jnp.issubdtype(dtype, jnp.floating):
        return None
    inputs[0].require_whole()
    return [dataclasses.replace(inputs[0], dtype=dtype)]


def _scale(evaluator: Evaluator, eqn: JaxprEqn, inputs: list[Any]) -> list | None:
    """A product with a scalar, or a quotient by one."""
    divides = eqn.primitive.name == "div"
    gradient, scalar = inputs if divides or _is_factored(inputs[0]) else inputs[::-1]
    if not _is_factored(gradient) or not gradient.terms or np.shape(scalar) != ():
        return None
    gradient.require_whole()
    entries = gradient.entries()
    wide = sum_dtype(entries.values.dtype)
    values, scalar = entries.values.astype(wide), jnp.asarray(scalar).astype(wide)
    scaled = entries._replace(values=values / scalar if divides else values * scalar)
    return [gradient.with_entries(scaled)]


def _reshape(evaluator: Evaluator, eqn: JaxprEqn, inputs: list[Any]) -> list | None:
    """Also a sum over axes of size 1, which is the transpose of `table[:, None]`."""
    aval: Any = eqn.outvars[0].aval
    if (
        not _is_factored(inputs[0])
        or not inputs[0].terms
        or (eqn.params.get("dimensions") and eqn.primitive.name == "reshape")
    ):
        return None
    if aval.ndim == 0 or aval.size != math.prod(inputs[0].shape):
        return None
    inputs[0].require_whole()
    return [dataclasses.replace(inputs[0], shape=aval.shape)]


def _unchanged(evaluator: Evaluator, eqn: JaxprEqn, inputs: list[Any]) -> list | None:
    return inputs if _is_factored(inputs[0]) and inputs[0].terms else None


def _call(evaluator: Evaluator, eqn: JaxprEqn, inputs: list[Any]) -> list | None:
    if not _concerns_tables(eqn, inputs):
        return None
    if eqn.params.get("differentiated") and eqn.params["prevent_cse"]:
        # Without remat's barrier XLA would keep the values that were to be recomputed.
        held = [i for i, value in enumerate(inputs) if _is_numbers(value)]
        held = [i for i in held if inputs[i].shape not in evaluator.table_shapes]
        barred = dict(zip(held, lax.optimization_barrier([inputs[i] for i in held]), strict=True))
        inputs = [barred.get(i, value) for i, value in enumerate(inputs)]
    return evaluator.run(eqn.params.get("jaxpr") or eqn.params["call_jaxpr"], inputs)


def _scan(evaluator: Evaluator, eqn: JaxprEqn, inputs: list[Any]) -> list | None:
    """A carry that only sums a table's gradient becomes an output, with each step's terms."""
    shapes = _gradient_shapes(eqn)
    if not shapes or eqn.params["length"] == 0:
        return None
    body = eqn.params["jaxpr"]
    # Only the scanned inputs and the stacked outputs have one more axis outside the body.
    num_carries = sum(
        v.aval.ndim == a.ndim for v, a in zip(eqn.outvars, body.out_avals, strict=True)
    )  # type: ignore[attr-defined]
    first_scanned = sum(
        v.aval.ndim == a.ndim for v, a in zip(eqn.invars, body.in_avals, strict=True)
    )  # type: ignore[attr-defined]
    first_carry = first_scanned - num_carries
    sums = {
        object(): index
        for index, value in enumerate(inputs[first_carry:first_scanned])
        if _is_factored(value) and math.prod(value.shape) in map(math.prod, shapes)
    }
    while True:
        try:
            return _scan_with_sums(evaluator, eqn, inputs, first_carry, first_scanned, sums)
        except CarryWasRead as read:
            if read.carry not in sums:
                raise
            del sums[read.carry]


def _scan_with_sums(
    evaluator: Evaluator,
    eqn: JaxprEqn,
    inputs: list[Any],
    first_carry: int,
    first_scanned: int,
    sums: dict[object, int],
) -> list:
    body, reason = eqn.params["jaxpr"], "a scan carries or stacks the table or its gradient"
    summed = {index: marker for marker, index in sums.items()}
    arrays = [
        None if i - first_carry in summed else evaluator.dense(value, reason, atom.aval)
        for i, (value, atom) in enumerate(zip(inputs, eqn.invars, strict=True))
    ]
    num_carries = first_scanned - first_carry
    added: dict[int, Factored] = {}

    def step(carries: list, scanned: list) -> tuple[list, tuple]:
        inner, carries = evaluator.inner(), list(carries)
        for index, marker in summed.items():
            start = inputs[first_carry + index]
            carries[index] = dataclasses.replace(start, terms=(), carries=(marker,))
        results = inner.run(body, [*arrays[:first_carry], *carries, *scanned])
        for index, marker in summed.items():
            if not _is_factored(results[index]) or results[index].carries != (marker,):
                raise CarryWasRead(marker)
            if not inputs[first_carry + index].can_add(results[index]):
                raise CarryWasRead(marker)
            added[index] = dataclasses.replace(results[index], carries=())
        outputs = [
            None if index in summed else inner.dense(result, reason, aval)
            for index, (result, aval) in enumerate(zip(results, body.out_avals, strict=True))
        ]
        terms = {index: value.entries() for index, value in added.items() if value.terms}
        return outputs[:num_carries], (outputs[num_carries:], terms, inner.zero_after_lookups())

    carries, (stacked, terms, zeros) = lax.scan(
        step,
        arrays[first_carry:first_scanned],
        arrays[first_scanned:],
        **{name: eqn.params[name] for name in ("length", "reverse", "unroll")},
    )
    evaluator.lookups_done.append(zeros[0])
    for index in summed:
        carries[index] = inputs[first_carry + index]
        if index in terms:
            carries[index] += added[index].with_entries(_entries.flatten(terms[index]))
    return [*carries, *stacked]


def _psum(evaluator: Evaluator, eqn: JaxprEqn, inputs: list[Any]) -> list | None:
    if len(inputs) != 1 or not _is_factored(inputs[0]) or not inputs[0].terms:
        return None
    if eqn.params.get("axis_index_groups") is not None:
        return None
    inputs[0].require_whole()
    gathered = sharded.gather_entries(inputs[0].entries(), eqn.params["axes"])
    return [inputs[0].with_entries(gathered)]


def _shard_map(evaluator: Evaluator, eqn: JaxprEqn, inputs: list[Any]) -> list | None:
    if not _looks_up(eqn) and not _gradient_shapes(eqn):
        return None
    body, reason = eqn.params["jaxpr"], "it is sharded by a shard_map"
    kept: dict[int, Factored] = {}

    def on_each_shard(*arguments: Array) -> tuple[list, Any]:
        inner = evaluator.inner()
        results = inner.run(body, arguments)
        for index, (result, spec) in enumerate(zip(results, eqn.params["out_specs"], strict=True)):
            if _is_factored(result) and result.terms and sharded.is_replicated(spec):
                kept[index] = result
        arrays = [
            None if index in kept else inner.dense(result, reason, atom.aval)
            for index, (result, atom) in enumerate(zip(results, body.outvars, strict=True))
        ]
        terms = {index: value.entries() for index, value in kept.items()}
        return arrays, (terms, sharded.varying_at_most(inner.zero_after_lookups()))

    arrays, (terms, zero) = sharded.map_like(eqn, on_each_shard)(
        *inputs_as_arrays(evaluator, eqn, inputs, reason)
    )
    evaluator.lookups_done.append(zero)
    return [kept[i].with_entries(terms[i]) if i in kept else a for i, a in enumerate(arrays)]


_RULES: dict[str, Callable[[Evaluator, JaxprEqn, list[Any]], list | None]] = {
    "broadcast_in_dim": _zeros,
    "add_any": _add,
    "add": _add,
    "convert_element_type": _convert,
    "mul": _scale,
    "div": _scale,
    "reshape": _reshape,
    "squeeze": _reshape,
    "reduce_sum": _reshape,
    "copy": _unchanged,
    "name": _unchanged,
    "sharding_constraint": _unchanged,
    "jit": _call,
    "closed_call": _call,
    "remat2": _call,
    "scan": _scan,
    "psum": _psum,
    "psum_invariant": _psum,
    "shard_map": _shard_map,
}
