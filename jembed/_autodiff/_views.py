"""Runs a function so that its lookups read their tables where those lie.

XLA would copy a table to cast it, to scale it or to take one layer of it, since a kernel needs its
operand whole. So such a result is kept as a `View`. A lookup of that reads the table itself, and
then does the same to the rows. Any other use gets the array, so the result is always right.
"""

import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import JaxprEqn
from jax.sharding import PartitionSpec

from jembed._autodiff._sparse_eval import looks_up
from jembed._autodiff._sparse_scan import forwarding, scan_layout
from jembed._autodiff._sparse_shard_map import own_specs
from jembed._core import _jaxprs
from jembed._core._kernel_types import IdPolicy
from jembed._core._values import physical
from jembed._core._varying import vary_along
from jembed._primitives._lookup_primitives import find_rows, own_places, pool, take_rows
from jembed._tables._layers import in_layer

_STATIC = {"static": True}
_COPIES = ("convert_element_type", "mul", "div", "slice", "dynamic_slice")


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class View:
    """The block number `layer` of `table`, after each of the `steps` with its scalar."""

    table: Array
    shape: tuple[int, ...] = dataclasses.field(metadata=_STATIC)
    layer: Any = None
    scalars: tuple = ()
    steps: tuple[Callable, ...] = dataclasses.field(default=(), metadata=_STATIC)
    scans: tuple[object, ...] = dataclasses.field(default=(), metadata=_STATIC)
    """A mark from each scan that has passed it in as a view."""

    @property
    def is_table(self) -> bool:
        return self.layer is None and not self.steps and self.shape == self.table.shape

    def then(self, step: Callable, scalar: Any = None) -> "View":
        return dataclasses.replace(self, steps=(*self.steps, step), scalars=(*self.scalars, scalar))

    def at(self, index: Any, shape: tuple[int, ...]) -> "View":
        """One slice along its first axis."""
        index = jnp.asarray(index).astype(np.int32)
        layer = index if self.layer is None else self.layer * self.shape[0] + index
        return dataclasses.replace(self, layer=layer, shape=shape)

    def changed(self, rows: Array) -> Array:
        for step, scalar in zip(self.steps, self.scalars, strict=True):
            rows = step(rows, scalar)
        return rows


def may_copy_tables(jaxpr: Any) -> bool:
    """Whether `in_place` could find anything to do."""
    is_table = _Views(jaxpr).is_table_shaped
    for eqn in _jaxprs.equations(jaxpr.jaxpr):
        changed: Sequence[Any] = eqn.outvars if eqn.primitive.name in _COPIES else ()
        if eqn.primitive.name == "scan":
            changed = eqn.invars[scan_layout(eqn)[0] :]
        if any(is_table(var.aval) for var in changed):
            return True
    return False


def in_place(function: Callable, *arguments: Any) -> Any:
    """`function(*arguments)`, for arrays. Its result may hold anything."""
    jaxpr, rebuild = _jaxprs.trace(function, arguments)
    views = _Views(jaxpr)
    return rebuild([*map(views.array, views.run(jaxpr, arguments))])


class _WasCopied(Exception):
    """Abandons the trace of a scan, whose body needs as an array what it was given as a view."""


class _Views:
    def __init__(self, jaxpr: Any) -> None:
        self._shapes: set[tuple[int, ...]] = set()
        self._copied: set[object] = set()
        """The marks of the views that had to be made into arrays."""
        for eqn in filter(looks_up, _jaxprs.equations(jaxpr.jaxpr)):
            if eqn.primitive is pool.primitive or eqn.primitive.name == "shard_map":
                tables: Any = eqn.invars[:1] if eqn.primitive is pool.primitive else eqn.invars
                self._shapes |= {var.aval.shape[-2:] for var in tables if _has_rows(var.aval)}

    def is_table_shaped(self, value: Any) -> bool:
        if isinstance(value, View) or not _has_rows(value):
            return isinstance(value, View)
        return not self._shapes.isdisjoint({value.shape[-2:], _as_matrix(value.shape)})

    def run(self, jaxpr: Any, arguments: Sequence[Any]) -> list[Any]:
        return _jaxprs.evaluate(jaxpr, arguments, _jaxprs.in_context(self._equation))

    def array(self, view: Any) -> Any:
        if not isinstance(view, View) or view.is_table:
            return view.table if isinstance(view, View) else view
        self._copied.update(view.scans)
        if view.layer is None:
            return view.changed(view.table.reshape(view.shape))
        blocks = view.table.reshape(-1, *view.shape)
        return view.changed(lax.dynamic_index_in_dim(blocks, view.layer, keepdims=False))

    def _equation(self, eqn: JaxprEqn, inputs: list[Any]) -> Sequence[Any]:
        name, results = eqn.primitive.name, None
        has_view = any(isinstance(value, View) for value in inputs)
        if eqn.primitive is pool.primitive:
            results = self._pool(eqn, inputs)
        elif name in _CONTROL and (has_view or looks_up(eqn)):
            results = getattr(self, _CONTROL[name])(eqn, inputs)
        elif has_view or (name in _COPIES and self.is_table_shaped(eqn.outvars[0].aval)):
            results = _as_view(eqn, inputs)
        return _jaxprs.bind(eqn, [*map(self.array, inputs)]) if results is None else results

    def _pool(self, eqn: JaxprEqn, inputs: list[Any]) -> list | None:
        params = dict(eqn.params)
        if not isinstance(view := inputs[0], View) or view.is_table:
            return None
        table, ids, offsets, weights = params.pop("tree").unflatten(
            [view.table.reshape(-1, view.shape[1]), *map(self.array, inputs[1:])]
        )
        if view.layer is None and isinstance(ids.size, int) and view.shape[0] <= ids.size:
            return None  # The table is smaller than its rows would be.
        policy, implementation, route = (
            params["policy"],
            params["implementation"],
            params.get("route"),
        )
        rows = (
            ids
            if route
            else find_rows(ids, offsets, policy, implementation, params.get("bag_size"))
        )
        num_layers, shards = len(physical(table)) // view.shape[0], route.num_owners if route else 1
        if view.layer is not None:
            rows = in_layer(rows, view.layer, num_layers, view.shape[0], shards)
        params["policy"] = IdPolicy(policy.num_rows * num_layers)
        if view.steps:
            found = take_rows(table, rows, table.dtype, implementation, route, params["role"])
            table, rows = view.changed(found), own_places(rows)
            params |= {"policy": IdPolicy(rows.size), "role": "rows", "route": None}
        results = jax.tree.leaves(pool(table, rows, offsets, weights, **params))
        pairs: Any = zip(results, eqn.outvars, strict=True)
        return [vary_along(result, var.aval.manual_axis_type.varying) for result, var in pairs]

    def _call(self, eqn: JaxprEqn, inputs: list[Any]) -> list:
        return self.run(eqn.params.get("jaxpr") or eqn.params["call_jaxpr"], inputs)

    def _remat(self, eqn: JaxprEqn, inputs: list[Any]) -> list | None:
        if eqn.params["differentiated"]:
            return None
        options = {
            "policy": eqn.params["policy"],
            "prevent_cse": bool(np.any(eqn.params["prevent_cse"])),
        }
        passed_on: dict[int, Any] = {}

        def body() -> list:
            results = self.run(eqn.params["jaxpr"], inputs)
            passed_on.update(_among(results, dict(enumerate(inputs)), inputs))
            return [None if i in passed_on else self.array(each) for i, each in enumerate(results)]

        results = jax.checkpoint(body, **options)()
        return [passed_on.get(i, result) for i, result in enumerate(results)]

    def _cond(self, eqn: JaxprEqn, inputs: list[Any]) -> list | None:
        if eqn.params.get("branches_platforms") is not None:
            return None
        index, *operands = inputs
        passed_on = {i: operands[at] for i, at in forwarding(eqn.params["branches"]).items()}

        def run(branch: Any) -> list:
            results = enumerate(self.run(branch, operands))
            return [None if i in passed_on else self.array(each) for i, each in results]

        results = lax.switch(
            index, [functools.partial(run, each) for each in eqn.params["branches"]]
        )
        return [passed_on.get(i, result) for i, result in enumerate(results)]

    def _while(self, eqn: JaxprEqn, inputs: list[Any]) -> list | None:
        goes_on, body = eqn.params["cond_jaxpr"], eqn.params["body_jaxpr"]
        if goes_on.out_avals[0].shape:  # Under vmap, each element has a loop of its own.
            return None
        arrays, count = [*map(self.array, inputs)], len(eqn.outvars)
        first = len(goes_on.in_avals) - count
        return lax.while_loop(
            lambda carry: self.run(goes_on, [*arrays[:first], *carry])[0],
            lambda carry: [*map(self.array, self.run(body, [*arrays[first:-count], *carry]))],
            arrays[-count:],
        )

    def _scan(self, eqn: JaxprEqn, inputs: list[Any]) -> list | None:
        """A table that it scans over, or carries unchanged, stays outside the loop."""
        first_scanned = scan_layout(eqn)[1]
        marks = {
            place: object()
            for place, value in enumerate(inputs)
            if self.is_table_shaped(value) and (place < first_scanned or len(value.shape) > 2)
        }
        while eqn.params["length"]:
            try:
                return self._scan_around(eqn, inputs, marks)
            except _WasCopied:
                marks = {place: mark for place, mark in marks.items() if mark not in self._copied}
        return None

    def _scan_around(self, eqn: JaxprEqn, inputs: list[Any], marks: dict[int, object]) -> list:
        first_carry, first_scanned = scan_layout(eqn)
        num_carries, passed_on = first_scanned - first_carry, {}
        views = {place: _view_of(inputs[place]) for place in marks}
        views = {p: dataclasses.replace(v, scans=(*v.scans, marks[p])) for p, v in views.items()}
        arrays = [None if p in marks else self.array(value) for p, value in enumerate(inputs)]

        def step(carries: list, scanned: tuple) -> tuple[list, list]:
            own = dict(enumerate([*arrays[:first_carry], *carries, *scanned[1]]))
            for place, view in views.items():
                own[place] = view if place < first_scanned else view.at(scanned[0], view.shape[1:])
            results = self.run(eqn.params["jaxpr"], [*own.values()])
            stacked = {place: own[place] for place in range(first_scanned, len(inputs))}
            outputs = _among(results, stacked, inputs)
            passed_on.update({i: value for i, value in outputs.items() if i >= num_carries})
            for index in range(num_carries):
                if (place := first_carry + index) in marks:
                    passed_on[index] = inputs[place]
                    if results[index] is not own[place]:
                        self._copied.add(marks[place])
            results = [None if i in passed_on else self.array(r) for i, r in enumerate(results)]
            if not self._copied.isdisjoint(marks.values()):
                raise _WasCopied
            return results[:num_carries], results[num_carries:]

        carries, stacked = lax.scan(
            step,
            arrays[first_carry:first_scanned],
            (lax.iota(np.int32, eqn.params["length"]), arrays[first_scanned:]),
            **{name: eqn.params[name] for name in ("length", "reverse", "unroll")},
        )
        return [passed_on.get(i, result) for i, result in enumerate([*carries, *stacked])]

    def _shard_map(self, eqn: JaxprEqn, inputs: list[Any]) -> list:
        params, body = eqn.params, eqn.params["jaxpr"]
        in_specs, out_specs = own_specs(eqn)
        inputs = [x if _is_matrix_of_layers(x) and looks_up(eqn) else self.array(x) for x in inputs]

        def specs_of(value: Any, spec: PartitionSpec) -> Any:
            if not isinstance(value, View):
                return spec
            whole = jax.tree.map(lambda _: PartitionSpec(), value)
            return dataclasses.replace(whole, table=_with_layers(spec, value))

        def on_each_shard(*arguments: Any) -> list:
            own = [
                dataclasses.replace(x, shape=var.aval.shape) if isinstance(x, View) else x
                for x, var in zip(arguments, body.invars, strict=True)
            ]
            return [*map(self.array, self.run(body, own))]

        return jax.shard_map(
            on_each_shard,
            mesh=params["mesh"],
            in_specs=tuple(map(specs_of, inputs, in_specs)),
            out_specs=out_specs,
            axis_names=params["newly_manual_axes"],
            check_vma=params["check_vma"],
        )(*inputs)


_CONTROL = {
    "jit": "_call",
    "closed_call": "_call",
    "remat2": "_remat",
    "cond": "_cond",
    "while": "_while",
    "scan": "_scan",
    "shard_map": "_shard_map",
}


def _as_view(eqn: JaxprEqn, inputs: list[Any]) -> list[View] | None:
    """The result of an equation, if a view can stand for it."""
    name, params = eqn.primitive.name, eqn.params
    if name == "mul" and not getattr(inputs[0], "shape", ()):
        inputs = inputs[::-1]
    if len(eqn.outvars) != 1 or any(isinstance(value, View) for value in inputs[1:]):
        return None
    aval: Any = eqn.outvars[0].aval
    if not _has_rows(aval) or not (isinstance(inputs[0], View) or _has_rows(inputs[0])):
        return None
    view, is_float = _view_of(inputs[0]), jnp.issubdtype(aval.dtype, jnp.floating)
    is_float &= jnp.issubdtype(view.table.dtype, jnp.floating)
    if name == "convert_element_type" and is_float:
        return [view.then(lambda rows, _: rows.astype(aval.dtype))]
    if name in ("mul", "div") and is_float and np.shape(inputs[1]) == ():
        return [view.then(operator.mul if name == "mul" else operator.truediv, inputs[1])]
    if name == "stop_gradient" and is_float:
        return [view.then(lambda rows, _: lax.stop_gradient(rows))]
    if name in ("slice", "dynamic_slice") and aval.ndim > 2 and aval.shape == (1, *view.shape[1:]):
        index = params["start_indices"][0] if name == "slice" else inputs[1]
        return [view.at(jnp.clip(index, 0, view.shape[0] - 1), aval.shape)]
    is_regrouped = name == "squeeze" or (name == "reshape" and not params["dimensions"])
    if is_regrouped and aval.shape[-1] == view.shape[-1] and not any(aval.sharding.spec[:-2]):
        return [dataclasses.replace(view, shape=aval.shape)]
    if name in ("copy", "name", "pvary"):
        return [dataclasses.replace(view, table=_jaxprs.bind(eqn, [view.table])[0])]
    if name in ("sharding_constraint", "reshard") and _is_matrix_of_layers(view):
        is_hint = name == "sharding_constraint"
        if hasattr(sharding := params["sharding" if is_hint else "dst_sharding"], "spec"):
            move = lax.with_sharding_constraint if is_hint else jax.sharding.reshard
            table = move(view.table, sharding.update(spec=_with_layers(sharding.spec, view)))
            return [dataclasses.replace(view, table=table)]
    return None


def _view_of(value: Any) -> View:
    return value if isinstance(value, View) else View(jnp.asarray(value), value.shape)


def _has_rows(array: Any) -> bool:
    """Of floats, or of the bytes of quantized ones."""
    if len(getattr(array, "shape", ())) < 2 or 0 in array.shape:
        return False
    return array.dtype == np.uint8 or jnp.issubdtype(array.dtype, jnp.floating)


def _as_matrix(shape: tuple[int, ...]) -> tuple[int, int]:
    return math.prod(shape[:-1]), shape[-1]


def _is_matrix_of_layers(view: Any) -> bool:
    return isinstance(view, View) and view.shape == view.table.shape[-len(view.shape) :]


def _with_layers(spec: PartitionSpec, view: View) -> PartitionSpec:
    """That of the view's whole table."""
    return spec.update(partitions=(*[None] * (view.table.ndim - len(view.shape)), *spec))


def _among(results: Sequence[Any], given: dict[int, Any], inputs: Sequence[Any]) -> dict[int, Any]:
    """By its place, the input for each result that is one of the `given` values itself."""
    pairs = (
        (i, place) for i, result in enumerate(results) for place in given if given[place] is result
    )
    return {i: inputs[place] for i, place in pairs}
