"""Keeps a table's gradient factored through a scan or a cond."""

import dataclasses
import functools
import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn

from jembed._autodiff._factored import CarryWasRead, Factored
from jembed._autodiff._sparse_eval import Evaluator, concerns_tables, gradient_shapes, is_factored
from jembed._core import _jaxprs
from jembed._core._kernel_types import NO_ROW, Entries
from jembed._core._varying import vary_along, varying_at_most
from jembed.sharding._gradients import flatten

_IN_ONE_BRANCH = "a branch of a cond uses the table without a lookup"


def scan(evaluator: Evaluator, eqn: JaxprEqn, inputs: list[Any]) -> list | None:
    """A carry that only sums a table's gradient becomes an output, with each step's terms."""
    shapes = gradient_shapes(eqn)
    if not shapes or eqn.params["length"] == 0:
        return None
    first_carry, first_scanned = scan_layout(eqn)
    sums = {
        object(): index
        for index, value in enumerate(inputs[first_carry:first_scanned])
        if is_factored(value) and math.prod(value.shape) in map(math.prod, shapes)
    }
    while True:
        try:
            return _scan_with_sums(evaluator, eqn, inputs, first_carry, first_scanned, sums)
        except CarryWasRead as read:
            if read.carry not in sums:
                raise
            del sums[read.carry]


def scan_layout(eqn: JaxprEqn) -> tuple[int, int]:
    """Where among a scan's inputs its carries start, and where what it scans over does."""
    body = eqn.params["jaxpr"]
    first_scanned = _count_of_same_rank(eqn.invars, body.in_avals)
    return first_scanned - _count_of_same_rank(eqn.outvars, body.out_avals), first_scanned


def _count_of_same_rank(outside: Sequence[Any], inside: Sequence[Any]) -> int:
    """Only the scanned inputs and the stacked outputs have one more axis outside the body."""
    return sum(atom.aval.ndim == aval.ndim for atom, aval in zip(outside, inside, strict=True))


def _scan_with_sums(
    evaluator: Evaluator,
    eqn: JaxprEqn,
    inputs: list[Any],
    first_carry: int,
    first_scanned: int,
    sums: dict[object, int],
) -> list:
    body, reason = eqn.params["jaxpr"], "a scan changes the table that it carries"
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
            if not is_factored(results[index]) or results[index].carries != (marker,):
                raise CarryWasRead(marker)
            if not inputs[first_carry + index].can_add(results[index]):
                raise CarryWasRead(marker)
            added[index] = dataclasses.replace(results[index], carries=())
        for index, result in enumerate(results[num_carries:], num_carries):
            if is_factored(result) and result.terms:  # That of one layer of a table.
                result.require_whole()
                added[index] = result
        outputs = [
            None if index in added else inner.dense(result, reason, aval)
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
            carries[index] += added[index].with_entries(flatten(added[index].route, terms[index]))
    for index in added.keys() - summed.keys():
        stacked[index - num_carries] = added[index].stacked(terms[index], 0, eqn.params["length"])
    return [*carries, *stacked]


def cond(evaluator: Evaluator, eqn: JaxprEqn, inputs: list[Any]) -> list | None:
    """Each branch returns its own terms, and blanks in place of the other branches'."""
    index, *operands = inputs
    if not concerns_tables(eqn, inputs) or eqn.params.get("branches_platforms") is not None:
        return None
    branches, avals = eqn.params["branches"], [var.aval for var in eqn.outvars]
    seen: dict[int, list] = {}

    def terms_of(number: int) -> tuple[list, Evaluator]:
        inner = evaluator.inner()
        seen[number] = results = inner.run(branches[number], operands)
        return [
            each.entries() if is_factored(each) and each.terms else None for each in results
        ], inner

    # A first trace shows which results stay factored in every branch, and their terms' types.
    traces = [_jaxprs.trace(lambda n=n: terms_of(n)[0], ()) for n in range(len(branches))]
    types = [rebuild(jaxpr.out_avals) for jaxpr, rebuild in traces]
    kept = {i: own for i, own in enumerate(zip(*seen.values(), strict=True)) if _can_join(own)}
    forwarded = forwarding(branches)

    def run(number: int) -> tuple:
        own, inner = terms_of(number)
        arrays = [
            None if i in kept or i in forwarded else inner.dense(each, _IN_ONE_BRANCH, avals[i])
            for i, each in enumerate(seen[number])
        ]
        terms = [
            {i: own[i] if n == number else _blank(other[i]) for i in kept if other[i] is not None}
            for n, other in enumerate(types)
        ]
        return arrays, terms, varying_at_most(inner.zero_after_lookups())

    results, terms, zero = lax.switch(index, [functools.partial(run, n) for n in seen])
    evaluator.lookups_done.append(zero)
    for i, own in kept.items():
        parts = [
            dataclasses.replace(each, terms=(entries[i],) if i in entries else (), carries=())
            for each, entries in zip(own, terms, strict=True)
        ]
        results[i] = dataclasses.replace(
            functools.reduce(operator.add, parts), carries=own[0].carries
        )
    return [operands[forwarded[i]] if i in forwarded else each for i, each in enumerate(results)]


def forwarding(branches: Sequence[Any]) -> dict[int, int]:
    """The results that every branch takes from one of its operands, and that operand's place."""
    own = [
        {
            (i, at)
            for i, out in enumerate(b.jaxpr.outvars)
            for at, var in enumerate(b.jaxpr.invars)
            if out is var
        }
        for b in branches
    ]
    return dict(set.intersection(*own))


def _can_join(results: Sequence[Any]) -> bool:
    if not all(map(is_factored, results)) or len({each.carries for each in results}) > 1:
        return False
    return all(first.can_add(second) for first, second in itertools.combinations(results, 2))


def _blank(types: Entries) -> Entries:
    """Entries that take no part."""

    def full(like: Any) -> Any:
        aval = like if isinstance(like, jax.core.ShapedArray) else jax.typeof(like)
        sharding = aval.sharding if any(aval.sharding.spec) else None
        value = NO_ROW if jnp.issubdtype(aval.dtype, jnp.integer) else 0
        zeros = jnp.zeros(aval.shape, aval.dtype, out_sharding=sharding)
        return vary_along(zeros + value, aval.manual_axis_type.varying)

    return jax.tree.map(full, types)
