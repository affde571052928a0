"""The primitives of a lookup and of its derivatives.

`scatter` multiplies by a sparse matrix, so it is its own transpose. From rows to bags it is the
tangent of `pool`; from bags to rows it is a table's gradient, which `jembed.grad` keeps factored.

Both take a `route` inside a shard_map. The table is then one shard, the rows count through all the
shards, and the route does the exchange when the primitive is lowered.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct
from jax.core import ShapedArray
from jax.interpreters import ad

from jembed._core._entries import interleave_features, merge_first_axes, stack_indices
from jembed._core._kernel_types import (
    AVERAGES,
    NO_ROW,
    Entries,
    IdPolicy,
    Kernels,
    Pooled,
    sum_dtype,
)
from jembed._core._memory_spaces import move_to
from jembed._core._values import is_table_value, physical, value_of
from jembed._core._varying import varying_axes
from jembed._ids._bad_ids import sanitize_ids, sanitize_offsets
from jembed._kernels import _xla_kernels
from jembed._kernels._averages import average, average_of
from jembed._primitives import _donation
from jembed._primitives._row_primitive import (
    RowPrimitive,
    int32s,
    jvp_of,
    one_by_one,
    with_batch_axis,
)


class _Locate(RowPrimitive):
    """(ids, offsets) -> (rows, bags), as Kernels.locate."""

    is_deferred = True

    def results(self, ids: Any, offsets: Any, **params: Any) -> Any:  # type: ignore[override]
        return int32s(*ids.shape), int32s(*ids.shape)


class _Pool(RowPrimitive):
    """(table, ids, offsets, weights) -> Pooled, as Kernels.pool.

    The table is an array, or a pytree that has a `TableValue`.

    `role` is "table" for a lookup, "trained" for one that is being differentiated, and "rows"
    where the array is no table, so that its gradient stays dense.
    """

    is_deferred = True

    def results(self, *operands: Any, **params: Any) -> Any:
        table, ids, offsets, weights = operands
        shape = (ids.shape[0] if offsets is None else offsets.shape[0] - 1, table.shape[1])
        argmax = int32s(*shape) if params["reduction"] == "max" else None
        weighs = params["reduction"] in AVERAGES and weights is not None
        total = ShapeDtypeStruct(shape[:1], weights.dtype) if weighs else None
        values = ShapeDtypeStruct(shape, params["dtype"])
        return Pooled._make((values, int32s(shape[0]), argmax, total, total))

    def run(self, kernels: Kernels, *operands: Any, **params: Any) -> Any:
        table, *batch = operands
        value_of(table).check_reachable(kernels)
        if params.pop("role") == "trained":
            table, batch[0], params["policy"] = value_of(table).staged(
                kernels, batch[0], params["policy"]
            )
        codec = value_of(table).codec
        return kernels.pool(physical(table), *batch, **params, codec=codec)  # type: ignore[call-arg, misc]

    def before_routing(self, context: Any, operands: tuple, route: Any, params: dict) -> None:
        if params["role"] != "rows":
            whole = ShapedArray(route.whole_shape(operands[0].shape), operands[0].dtype)
            if params["role"] == "table":
                _donation.check_lookup(context, whole)
            if whole.shape == operands[0].shape and route.mesh.size > 1 and not route.rows:
                _donation.check_not_gathered(context, whole)

    def before_lowering(self, context: Any, operands: tuple, params: dict) -> None:
        if params["role"] == "table":
            _donation.check_lookup(context, physical(operands[0]))

    def jvp(self, operands: tuple, tangents: tuple, **params: Any) -> tuple[Any, Any]:
        table, ids, offsets, weights = operands
        table_tangent, _, _, weights_tangent = tangents
        divides = params["reduction"] in AVERAGES
        if divides and weights_tangent is not None:
            return jvp_of(functools.partial(average_of_sums, self, **params), operands, tangents)
        policy, role = params["policy"], params["role"]
        # Here locate reports the bad ids, since a gradient may not need the pooled values at all.
        rows, bags = _locate_for(ids, offsets, params)
        screened: dict[str, Any] = {
            "policy": IdPolicy(policy.num_rows),
            "role": role if role == "rows" else "trained",
        }
        pooled = self(table, rows, offsets, weights, **{**params, **screened})

        to_bags = functools.partial(
            scatter,
            num_rows=pooled.values.shape[0],
            dtype=sum_dtype(table.dtype) if divides else params["dtype"],
            implementation=params["implementation"],
            into="bags",
            of_table=role != "rows",
            route=params.get("route"),
        )
        if pooled.scales is not None:
            weights = weights / pooled.scales.at[bags].get(mode="clip")
        entries = Entries(bags, rows, table, weights, pooled.argmax)
        terms = []
        if not is_table_value(table):
            terms.append(_product_rule(to_bags, entries, table_tangent, weights_tangent))
        elif (moved := value_of(table_tangent).differentiated) is not None:
            terms.append(to_bags(entries._replace(values=move_to("device", moved))))
        if is_table_value(table) and weights_tangent is not None:
            # No scatter can read such a table, so its rows are taken.
            route, implementation = params.get("route"), params["implementation"]
            values = take_rows(table, rows, table.dtype, implementation, route, screened["role"])
            places = own_places(rows)
            taken = Entries(bags, places, values, weights_tangent, pooled.argmax)
            terms.append(to_bags(taken, of_table=False, route=None))
        total = functools.reduce(jax.lax.add, terms) if terms else None
        if divides and total is not None:
            total = average_of(total, pooled, params["reduction"]).astype(params["dtype"])
        return pooled, Pooled(total, None, None)  # type: ignore[arg-type]

    def transpose(self, cotangent: Array, operands: tuple, **params: Any) -> Array:
        """Only for jax.linear_transpose: differentiation never leaves a pool to transpose."""
        if params["reduction"] == "max":
            raise ValueError('a lookup with mode="max" is not linear, so it has no transpose')
        table, ids, offsets, weights = operands
        if params["reduction"] in AVERAGES:
            transposed = jax.linear_transpose(
                lambda table: average_of_sums(self, table, ids, offsets, weights, **params).values,
                table.aval,
            )
            return transposed(cotangent)[0]
        implementation = params["implementation"]
        rows, bags = _locate_for(ids, offsets, params)
        return scatter.transpose(
            cotangent,
            (Entries(bags, rows, table, weights),),
            implementation=implementation,
            into="bags",
            of_table=params["role"] != "rows",
            route=params.get("route"),
        )

    def batch(self, size: int, operands: tuple, batched: tuple, **params: Any) -> Any:
        params.pop("bag_size", None)
        if (features := params.pop("features", 1)) > 1:
            pooled = self.batch(size, operands, batched, **params)
            return jax.vmap(lambda one: interleave_features(one, features))(pooled)
        table, policy = operands[0], params["policy"]
        batched = (any(jax.tree.leaves(batched[0])), *batched[1:])
        if batched[0]:
            value_of(table).check_is_array("be stacked for vmap")
        if batched[0] and "route" in params:
            has_axis = jax.tree.map(lambda _: True, table), *batched[1:]
            return one_by_one(self, operands, has_axis, params)
        ids, offsets, weights = with_batch_axis(size, operands[1:], batched[1:])
        num_ids = ids.shape[1]
        rows, _ = locate.batch(
            size, (ids, offsets), (True, None if offsets is None else True),
            policy=policy, implementation=params["implementation"],
        )  # fmt: skip
        if batched[0]:
            rows = stack_indices(rows, policy.num_rows)
            table = jax.tree.map(merge_first_axes, table)
        starts = jnp.arange(size, dtype=np.int32) * num_ids
        if offsets is not None:
            # Each lookup gets one more bag, which holds its spare capacity.
            safe = jax.vmap(functools.partial(sanitize_offsets, num_ids=num_ids))(offsets)
            offsets = jnp.pad(
                (safe + starts[:, None]).reshape(-1), (0, 1), constant_values=size * num_ids
            )
        pooled = self(
            table,
            rows.reshape(-1),
            offsets,
            None if weights is None else weights.reshape(-1),
            **{**params, "policy": IdPolicy(table.shape[0] if batched[0] else policy.num_rows)},
        )
        end = None if offsets is None else -1
        pooled = jax.tree.map(lambda a: a.reshape(size, -1, *a.shape[1:])[:, :end], pooled)
        if (argmax := pooled.argmax) is not None:
            argmax = jnp.where(argmax < 0, NO_ROW, argmax - starts[:, None, None])
        return pooled._replace(argmax=argmax)


class _GatherEach(RowPrimitive):
    """(tables, ids) -> the rows of each table, as Kernels.gather_each."""

    is_deferred = True

    def results(self, *operands: Any, **params: Any) -> Any:
        return [
            ShapeDtypeStruct((ids.shape[0], table.shape[1]), table.dtype)
            for table, ids in zip(*operands, strict=True)
        ]

    def jvp(self, operands: tuple, tangents: tuple, **params: Any) -> tuple[Any, Any]:
        (tables, ids), implementation = operands, params["implementation"]
        located = [
            locate(own, None, policy=policy, implementation=implementation)
            for own, policy in zip(ids, params["policies"], strict=True)
        ]
        screened = tuple(IdPolicy(table.shape[0]) for table in tables)
        all_rows = tuple(rows for rows, _ in located)
        return self(tables, all_rows, policies=screened, implementation=implementation), [
            None if tangent is None else scatter(
                Entries(places, rows, tangent), num_rows=rows.size, dtype=tangent.dtype,
                implementation=implementation, into="bags", of_table=True,
            )
            for tangent, (rows, places) in zip(tangents[0], located, strict=True)
        ]  # fmt: skip

    def batch(self, size: int, operands: tuple, batched: tuple, **params: Any) -> Any:
        each = zip(*operands, params["policies"], *batched, strict=True)
        return [
            pool.batch(
                size, (table, ids, None, None), (*has_axis, None, None),
                policy=policy, reduction="sum", dtype=table.dtype,
                implementation=params["implementation"], role="table",
            ).values
            for table, ids, policy, *has_axis in each
        ]  # fmt: skip


class _Scatter(RowPrimitive):
    """(entries,) -> a dense array, as Kernels.scatter.

    `into` is "rows" or "bags", whichever the targets are; argmax always belong to the bags.
    With `of_table`, a result "into" rows is a table's gradient.
    """

    def results(self, *operands: Any, **params: Any) -> Any:
        return ShapeDtypeStruct((params["num_rows"], operands[0].values.shape[1]), params["dtype"])

    def run(self, kernels: Kernels, *operands: Any, **params: Any) -> Any:
        (entries,) = operands
        if params["into"] == "bags" and entries.argmax is not None:
            return _winning_values(entries).astype(params["dtype"])
        return kernels.scatter(entries, num_rows=params["num_rows"], dtype=params["dtype"])

    def run_routed(self, route: Any, *operands: Any, **params: Any) -> Any:
        (entries,), implementation = operands, params["implementation"]
        if params["into"] == "rows":
            del params["into"], params["of_table"]
            return self.exchange(route, entries, **params)
        table, rows = entries.values, entries.sources
        fetched = take_rows(table, rows, table.dtype, implementation, route=route)
        places = own_places(rows)
        return self(entries._replace(sources=places, values=fetched), **params)

    def jvp(self, operands: tuple, tangents: tuple, **params: Any) -> tuple[Any, Any]:
        (entries,), (moved,) = operands, tangents
        product = functools.partial(self, **params)
        return product(entries), _product_rule(product, entries, moved.values, moved.weights)

    def transpose(self, cotangent: Array, operands: tuple, **params: Any) -> Array:
        ((targets, sources, values, weights, argmax),) = operands
        implementation, into, route = params["implementation"], params["into"], params.get("route")
        if ad.is_undefined_primal(values):
            if weights is not None:
                weights = weights.astype(sum_dtype(cotangent.dtype))
            return self(
                Entries(sources, targets, cotangent, weights, argmax),
                num_rows=values.aval.shape[0],
                dtype=values.aval.dtype,
                implementation=implementation,
                into="rows" if into == "bags" else "bags",
                of_table=params["of_table"],
                route=route,
            )

        rows, bags = (sources, targets) if into == "bags" else (targets, sources)
        by_row, by_bag = (values, cotangent) if into == "bags" else (cotangent, values)
        operands = by_row, rows, by_bag.astype(weights.aval.dtype), bags, argmax
        role = "trained" if params["of_table"] else "rows"
        if route is None:
            return dots(*operands, role=role, implementation=implementation)
        return _dots_of_lookup(*operands, role=role, implementation=implementation, route=route)

    def batch(self, size: int, operands: tuple, batched: tuple, **params: Any) -> Any:
        if "route" in params:
            return one_by_one(self, operands, batched, params)
        (entries,), (has_axis,) = operands, batched
        num_rows = params["num_rows"]
        # Values that all share, such as one table's tangent, are not repeated.
        shared = not has_axis.values and (entries.argmax is None or params["into"] == "bags")
        targets, sources, values, weights, argmax = with_batch_axis(
            size, entries, has_axis._replace(values=has_axis.values or shared)
        )
        if not shared:
            sources, values = stack_indices(sources, values.shape[1]), merge_first_axes(values)
        flat = Entries(
            stack_indices(targets, num_rows).reshape(-1),
            sources.reshape(-1),
            values,
            None if weights is None else weights.reshape(-1),
            None if argmax is None else merge_first_axes(stack_indices(argmax, targets.shape[1])),
        )
        return self(flat, **{**params, "num_rows": size * num_rows}).reshape(size, num_rows, -1)


class _Dots(RowPrimitive):
    """(table, rows, by_bag, bags, argmax) -> the gradient of per-id weights, as Kernels.dots.

    Its own derivatives are those of a lookup, which holds a row for each id.
    """

    exports_as_xla = True

    def results(self, *operands: Any, **params: Any) -> Any:
        return ShapeDtypeStruct(operands[1].shape, operands[2].dtype)

    def run(self, kernels: Kernels, *operands: Any, **params: Any) -> Any:
        return kernels.dots(*operands)

    def jvp(self, operands: tuple, tangents: tuple, **params: Any) -> tuple[Any, Any]:
        return jvp_of(functools.partial(_dots_of_lookup, **params), operands, tangents)

    def transpose(self, cotangent: Array, operands: tuple, **params: Any) -> Array:
        at = next(i for i, operand in enumerate(operands) if ad.is_undefined_primal(operand))

        def of_one(value: Array) -> Array:
            return _dots_of_lookup(*operands[:at], value, *operands[at + 1 :], **params)

        return jax.linear_transpose(of_one, operands[at].aval)(cotangent)[0]

    def batch(self, size: int, operands: tuple, batched: tuple, **params: Any) -> Any:
        return one_by_one(self, operands, batched, params)


def _dots_of_lookup(table: Array, rows: Array, *others: Any, **params: Any) -> Array:
    policy, dtype = _any_row_of(table, params.get("route")), others[0].dtype
    found = pool(table, rows, None, None, policy=policy, reduction="sum", dtype=dtype, **params)
    return _xla_kernels.dots_of_rows(found.values, found.counts > 0, *others)


def average_of_sums(
    pool_table: Callable[..., Pooled], *operands: Any, role: str, implementation: Any, **params: Any
) -> Pooled:
    """`pool` for a mode that divides, from primitives that are linear in the table."""
    shared = {"implementation": implementation, "bag_size": params.pop("bag_size", None)}
    return average(
        functools.partial(pool_table, role=role, **shared),
        functools.partial(pool, role="rows", **shared),
        functools.partial(locate, **shared),
        *operands,
        **params,
    )


def _locate_for(ids: Array, offsets: Any, params: dict) -> tuple[Array, Array]:
    """Each id's row of the table, and its row of the result of a pool with these `params`."""
    shared = {
        name: params[name] for name in ("policy", "implementation", "bag_size") if name in params
    }
    rows, bags = locate(ids, offsets, **shared)
    if (features := params.get("features", 1)) == 1:
        return rows, bags
    batch_size = np.int32((offsets.size - 1) // features)
    feature = jax.lax.div(bags, batch_size)
    return rows, (bags - feature * batch_size) * features + feature


def _any_row_of(table: Array, route: Any) -> IdPolicy:
    return IdPolicy(table.shape[0] * (1 if route is None else route.num_owners))


def take_rows(
    table: Any, rows: Any, dtype: Any, implementation: Any, route: Any = None, role: str = "rows"
) -> Array:
    """`table[rows]` as `dtype`, with zeros for NO_ROW."""
    return pool(
        table, rows, None, None,
        policy=_any_row_of(table, route), reduction="sum", dtype=np.dtype(dtype),
        implementation=implementation, role=role, route=route,
    ).values  # fmt: skip


def own_places(rows: Array) -> Array:
    """Where each of `rows` is in the result of `take_rows`, or NO_ROW."""
    return jnp.where(rows < 0, NO_ROW, jax.lax.iota(np.int32, rows.size))


def find_rows(
    ids: Any, offsets: Any, policy: IdPolicy, implementation: Any, bag_size: int | None = None
) -> Array:
    """Each id's row, or NO_ROW. Inside a shard_map, an error stops all the devices."""
    if policy.out_of_range == "error" and varying_axes(ids):
        return sanitize_ids(ids, offsets, policy)[0]
    return locate(ids, offsets, policy=policy, implementation=implementation, bag_size=bag_size)[0]


def _product_rule(
    product: Any, entries: Entries, values_tangent: Array | None, weights_tangent: Array | None
) -> Array:
    terms = []
    if values_tangent is not None:
        terms.append(product(entries._replace(values=values_tangent)))
    if weights_tangent is not None:
        terms.append(product(entries._replace(weights=weights_tangent)))
    return functools.reduce(jax.lax.add, terms)


def _winning_values(entries: Entries) -> Array:
    """In each column of each bag, the value of the entry that won it."""
    _, sources, values, weights, argmax = entries
    assert argmax is not None
    columns = jax.lax.broadcasted_iota(np.int32, argmax.shape, 1)
    won = values[_xla_kernels.take(sources, argmax), columns]
    if weights is not None:
        won = won.astype(weights.dtype) * _xla_kernels.take(weights, argmax)
    return jnp.where(argmax < 0, 0, won)


locate = _Locate("locate")
pool = _Pool("pool")
gather_each = _GatherEach("gather_each")
scatter = _Scatter("scatter")
dots = _Dots("dots")
