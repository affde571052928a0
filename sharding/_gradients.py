"""What can be done to a gradient whose entries lie on many devices. No route means on one."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import PartitionSpec

from jembed._core import _entries
from jembed._core._kernel_types import NO_ROW, Entries, sum_dtype
from jembed._core._varying import vary_alike, vary_along, varying_axes
from jembed._kernels._implementations import Implementation
from jembed._primitives._lookup_primitives import scatter
from jembed._primitives._update_primitives import coalesce
from jembed.sharding import _delivery
from jembed.sharding._collectives import all_gather
from jembed.sharding._delivery import summed
from jembed.sharding._mapping import (
    index_along,
    not_manual,
    per_shard,
    size_of,
    spec_of,
    tracks_varying_axes,
    without,
)
from jembed.sharding._route import Route


def each_shard(
    function: Callable, route: Route | None, out_spec: Any = None, num_stacked: int = 0
) -> Callable:
    """Runs a function of one pytree of entries on each device's. It returns entries by default."""
    if route is None:
        return function
    spec = spec_of(route.entry_axes)
    in_spec = spec_of(*[()] * num_stacked, route.entry_axes)
    return per_shard(function, route.mesh, (in_spec,), spec if out_spec is None else out_spec)


def rows_named(route: Route | None, num_rows: int) -> int:
    """How many rows one device's entries can name, in an array that has `num_rows` here."""
    return num_rows if route is None else route.local_rows(num_rows) * route.num_owners


def rows_in_all(route: Route, num_rows: int) -> int:
    return route.local_rows(num_rows) * size_of(route.mesh, route.rows)


def to_dense(
    route: Route | None,
    entries: Entries,
    num_rows: int,
    dtype: np.dtype,
    implementation: Implementation | None,
    of_table: bool,
) -> Array:
    rows_each = num_rows if route is None else route.local_rows(num_rows)

    def local(entries: Entries) -> Array:
        checked = route and dataclasses.replace(route, checked=tracks_varying_axes())
        return scatter(
            entries,
            num_rows=rows_each, dtype=dtype, implementation=implementation, into="rows",
            of_table=of_table, route=checked,
        )  # fmt: skip

    return each_shard(local, route, route and route.table_spec)(entries)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def added_to(
    route: Route | None, implementation: Implementation | None, dense: Array, entries: Entries
) -> Array:
    """`dense + to_dense(...)`, which changes only the rows of the entries, in place."""

    def add(dense: Array, arrived: Entries) -> Array:
        rows, sums = coalesce(arrived, num_rows=len(dense), implementation=implementation)
        dense, rows, sums = vary_alike((dense, rows, sums))
        sums = sums.astype(dense.dtype)
        total = dense.at[rows].add(sums, mode="drop", wrap_negative_indices=False)
        # XLA would move a rule's weight decay before the scatter, and into an array of its own.
        return lax.optimization_barrier(total)

    if route is None:
        return add(dense, entries)

    def local(shard: Array, entries: Entries) -> Array:
        checked = dataclasses.replace(route, checked=tracks_varying_axes())
        return _delivery.deliver(checked, entries, len(shard), implementation, add, shard)

    specs = route.table_spec, spec_of(route.entry_axes)
    return per_shard(local, route.mesh, specs, route.table_spec)(dense, entries)


@added_to.defjvp
def _added_to_jvp(route: Route | None, implementation: Any, primals: tuple, tangents: tuple) -> Any:
    """The rounds of a delivery have no transpose, but `to_dense` has."""

    def plain(dense: Array, entries: Entries) -> Array:
        return dense + to_dense(route, entries, len(dense), dense.dtype, implementation, True)

    return jax.jvp(plain, primals, tangents)


def flatten(route: Route | None, stacked: Entries) -> Entries:
    return each_shard(_entries.flatten, route, num_stacked=1)(stacked)


def join(
    route: Route | None,
    parts: Sequence[Entries],
    num_rows: int,
    implementation: Implementation | None,
) -> Entries:
    """The entries of the sum of `parts`."""
    limit = rows_named(route, num_rows)

    def local(parts: Sequence[Entries]) -> Entries:
        if any(part.argmax is None for part in parts):
            # A mask is for all the entries or for none, so max's gradient is summed up first.
            parts = [
                part if part.argmax is None else summed(part, limit, implementation)
                for part in parts
            ]
        return _entries.concatenate(parts)

    return parts[0] if len(parts) == 1 else each_shard(local, route)(parts)


def coalesced(
    route: Route | None, entries: Entries, num_rows: int, implementation: Implementation | None
) -> tuple[Route | None, Entries]:
    """One entry for each touched row, on the device that has the row."""
    if route is None:
        return None, summed(entries, num_rows, implementation)
    rows_each, after = route.local_rows(num_rows), route.after_delivery()

    def local(entries: Entries) -> Entries:
        arrived = _delivery.deliver_at_once(route, entries, rows_each, implementation)
        return summed(arrived, rows_each, implementation)

    return after, each_shard(local, route, spec_of(after.entry_axes))(entries)


def goes_in_rounds(route: Route | None, entries: Entries) -> bool:
    if route is None:
        return False
    count = size_of(route.mesh, not_manual(route.entry_axes))
    local = jax.tree.map(
        lambda a: jax.ShapeDtypeStruct((a.shape[0] // count, *a.shape[1:]), a.dtype), entries
    )
    return _delivery.goes_in_rounds(route, local)


def sum_of_squares(
    route: Route, entries: Entries, num_rows: int, implementation: Implementation | None
) -> Array:
    rows_each, shards = route.local_rows(num_rows), route.rows + route.columns

    def add(total: Array, arrived: Entries) -> Array:
        return total + jnp.square(summed(arrived, rows_each, implementation).values).sum()

    def local(entries: Entries) -> Array:
        zero = jnp.zeros((), sum_dtype(entries.values.dtype))
        zero = vary_along(zero, {*varying_axes(entries.values), *shards} - {*route.replicas})
        total = _delivery.deliver(route, entries, rows_each, implementation, add, zero)
        return lax.psum(total, shards) if shards else total

    return each_shard(local, route, PartitionSpec())(entries)


def all_finite(
    route: Route, entries: Entries, num_rows: int, implementation: Implementation | None
) -> Array:
    """With no exchange of rows: each sender's sums must leave room for all the others'."""
    limit, axes = rows_named(route, num_rows), route.entry_axes

    def local(entries: Entries) -> Array:
        sums = summed(entries, limit, implementation).values
        sums = sums * size_of(route.mesh, route.senders)
        if route.transport.wire_dtype is not None:
            sums = sums.astype(route.transport.wire_dtype)
        finite = jnp.isfinite(sums).all().astype(np.int32)
        return (lax.pmin(vary_along(finite, axes), axes) if axes else finite) > 0

    return each_shard(local, route, PartitionSpec())(entries)


def gathered(route: Route, entries: Entries, num_rows: int) -> Entries:
    """The same gradient of the whole stored array, with all its entries on every device."""
    rows_each, count = route.local_rows(num_rows), size_of(route.mesh, route.columns)

    def widened(array: Array, fill: int) -> Array:
        is_own = lax.iota(np.int32, count)[None, :, None] == index_along(route.columns)
        return jnp.where(is_own, array[:, None], fill).reshape(array.shape[0], -1)

    def local(entries: Entries) -> Entries:
        targets, _, values, _, argmax = entries
        if route.delivered:
            targets = _entries.shift(targets, index_along(route.rows) * rows_each, rows_each)
        argmax = None if argmax is None else widened(argmax, NO_ROW)
        entries = entries._replace(targets=targets, values=widened(values, 0), argmax=argmax)
        return _entries.flatten(all_gather(entries, route.entry_axes))

    return each_shard(local, route, PartitionSpec())(entries)


def common_route(routes: Sequence[Route | None]) -> Route | None:
    """One that all these gradients of an array can be brought to; see `can_reroute`."""
    known = [route for route in routes if route is not None]
    if len(set(routes)) == 1:
        return routes[0]
    delivered = len(known) < len(routes) or any(route.delivered for route in known)
    senders = known[0].in_mesh_order({axis for route in known for axis in route.senders})
    senders = without(senders, known[0].rows) if delivered else senders
    return dataclasses.replace(known[0], senders=senders, delivered=delivered)


def can_reroute(routes: Sequence[Route | None]) -> bool:
    return len({(route.rows, route.columns) for route in routes if route is not None}) <= 1


def rerouted(entries: Entries, old: Route | None, new: Route | None, num_rows: int) -> Entries:
    if old == new or new is None:
        return entries
    rows_each = new.local_rows(num_rows)
    whole = Route(new.mesh, not_manual(new.rows), ())
    columns = not_manual(new.columns) if old is None else ()
    source = old or whole

    def own_columns(array: Any) -> Any:
        width = array.shape[1] // size_of(new.mesh, columns)
        return lax.dynamic_slice_in_dim(array, index_along(columns) * width, width, axis=1)

    def local(entries: Entries) -> Entries:
        values, argmax = jax.tree.map(own_columns, (entries.values, entries.argmax))
        entries = entries._replace(values=values, argmax=argmax)
        if new.delivered:
            entries = _delivery.show_to_owners(source, entries, rows_each)
        # What all the devices along an axis have must be sent by only one of them.
        if copies := without(new.senders, source.senders):
            targets = jnp.where(index_along(copies) == 0, entries.targets, NO_ROW)
            entries = entries._replace(targets=targets)
        return jax.tree.map(lambda array: vary_along(array, new.entry_axes), vary_alike(entries))

    return each_shard(local, source, spec_of(new.entry_axes))(entries)
