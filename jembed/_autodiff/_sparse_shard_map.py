"""Keeps a table's gradient factored through shard_map and its psum."""

import dataclasses
import itertools
import math
from typing import Any

import jax
from jax import Array
from jax.extend.core import JaxprEqn
from jax.sharding import PartitionSpec

from jembed._autodiff._factored import Factored
from jembed._autodiff._sparse_eval import Evaluator, gradient_shapes, is_factored, looks_up
from jembed._core._varying import varying_at_most
from jembed.sharding._delivery import sum_over
from jembed.sharding._mapping import (
    axes_in,
    keeping,
    manual_axes,
    spec_of,
    without,
)
from jembed.sharding._route import Route
from jembed.sharding._schemes import Axes


def psum(evaluator: Evaluator, eqn: JaxprEqn, inputs: list[Any]) -> list | None:
    if len(inputs) != 1 or not is_factored(inputs[0]) or not inputs[0].terms:
        return None
    if eqn.params.get("axis_index_groups") is not None:
        return None
    (gradient,), axes = inputs, tuple(eqn.params["axes"])
    gradient.require_whole()
    if (route := gradient.route) is None:
        summed = sum_over(
            gradient.entries(), axes, gradient.matrix_shape[0], gradient.implementation
        )
        return [gradient.with_entries(summed)]
    if without(axes, route.rows + route.entry_axes) != axes:
        return None
    senders = route.in_mesh_order(route.senders + axes)
    return [dataclasses.replace(gradient, route=dataclasses.replace(route, senders=senders))]


def _seen_from_outside(
    gradient: Factored, spec: PartitionSpec, mesh: Any, mapped: frozenset, outer: Axes, aval: Any
) -> Factored | None:
    """The gradient that the shards make up along the `mapped` axes, if it can stay factored."""
    route = gradient.route
    if spec.unreduced or spec.reduced:
        return None
    if route is None and not any(spec):
        return gradient
    *layers, rows, columns = map(axes_in, (*spec, *[None] * aval.ndim)[: max(aval.ndim, 2)])
    if any(layers) or aval.ndim < 2 or gradient.shape[-1] != gradient.matrix_shape[1]:
        return None
    if route is None:
        route = Route(mesh, rows, columns, delivered=True)
    # An outer shard_map puts the shards of an inner one end to end, so its axes must come first.
    for axes in (route.rows, route.columns, route.entry_axes):
        depths = [0 if axis in outer else 1 if axis in mapped else 2 for axis in axes]
        if depths != sorted(depths):
            return None
    if (rows, columns) != tuple(_among(axes, mapped) for axes in (route.rows, route.columns)):
        return None
    count = math.prod(aval.shape[:-2])
    matrix_shape = count * aval.shape[-2], aval.shape[-1]
    return dataclasses.replace(
        gradient, shape=aval.shape, matrix_shape=matrix_shape, route=route, layers=count
    )


def _among(axes: Axes, others: frozenset) -> Axes:
    return tuple(axis for axis in axes if axis in others)


def own_specs(eqn: JaxprEqn) -> list[list[PartitionSpec]]:
    """Its in and out specs. Differentiation leaves the outer axes in those of a nested one."""
    mapped = eqn.params["newly_manual_axes"]
    return [
        [keeping(spec, mapped) if manual_axes() else spec for spec in eqn.params[name]]
        for name in ("in_specs", "out_specs")
    ]


def shard_map(evaluator: Evaluator, eqn: JaxprEqn, inputs: list[Any]) -> list | None:
    if not looks_up(eqn) and not gradient_shapes(eqn):
        return None
    params, reason = eqn.params, "a shard_map cuts it in another way than its lookup does"
    body, mesh, mapped = params["jaxpr"], params["mesh"], params["newly_manual_axes"]
    outer, (in_specs, out_specs) = manual_axes(), own_specs(eqn)
    pairs = zip([*eqn.invars, *eqn.outvars], [*body.invars, *body.outvars], strict=True)
    shards = [part.aval.shape for all_, part in pairs if all_.aval.shape in evaluator.table_shapes]  # type: ignore[attr-defined]
    kept: dict[int, Factored] = {}
    # The specs are needed before the routes are known, so there is a place for every choice.
    axes = _among(mesh.axis_names, mapped)
    choices = [each for n in range(len(axes) + 1) for each in itertools.combinations(axes, n)]

    def on_each_shard(*arguments: Array) -> tuple[list, dict, Array]:
        inner = evaluator.inner(shards)
        arrays: list[Array | None] = []
        terms: dict[Axes, dict] = {choice: {} for choice in choices}
        for index, result in enumerate(inner.run(body, arguments)):
            spec, aval, outside = out_specs[index], eqn.outvars[index].aval, None
            if is_factored(result) and result.terms:
                outside = _seen_from_outside(result, spec, mesh.abstract_mesh, mapped, outer, aval)
            if outside is None:
                arrays.append(inner.dense(result, reason, body.outvars[index].aval))
                continue
            kept[index] = outside
            along = _among(outside.route.entry_axes, mapped) if outside.route else ()
            terms[along][index] = result.entries()
            arrays.append(None)
        return arrays, terms, varying_at_most(inner.zero_after_lookups(), outer)

    arrays, terms, zero = jax.shard_map(
        on_each_shard,
        mesh=mesh,
        in_specs=tuple(in_specs),
        out_specs=(out_specs, {c: spec_of(c) for c in choices}, PartitionSpec()),
        axis_names=mapped,
        check_vma=params["check_vma"],
    )(*evaluator.arrays(eqn, inputs, reason))
    evaluator.lookups_done.append(zero)
    entries = {index: each for found in terms.values() for index, each in found.items()}
    return [kept[i].with_entries(entries[i]) if i in kept else a for i, a in enumerate(arrays)]
