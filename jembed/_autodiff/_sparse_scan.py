"""Keeps a table's gradient factored through a scan."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

from jax import lax
from jax.extend.core import JaxprEqn

from jembed._autodiff._factored import CarryWasRead, Factored
from jembed._autodiff._sparse_eval import Evaluator, gradient_shapes, is_factored
from jembed.sharding._gradients import flatten


def scan(evaluator: Evaluator, eqn: JaxprEqn, inputs: list[Any]) -> list | None:
    """A carry that only sums a table's gradient becomes an output, with each step's terms."""
    shapes = gradient_shapes(eqn)
    if not shapes or eqn.params["length"] == 0:
        return None
    body = eqn.params["jaxpr"]
    num_carries = _count_of_same_rank(eqn.outvars, body.out_avals)
    first_scanned = _count_of_same_rank(eqn.invars, body.in_avals)
    first_carry = first_scanned - num_carries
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
            if not is_factored(results[index]) or results[index].carries != (marker,):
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
            carries[index] += added[index].with_entries(flatten(added[index].route, terms[index]))
    return [*carries, *stacked]
