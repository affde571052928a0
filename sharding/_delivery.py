"""Brings a gradient's entries to the devices that have their rows."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jembed._core import _entries
from jembed._core._kernel_types import NO_ROW, Entries, IdPolicy, sum_dtype
from jembed._core._varying import vary_alike, vary_along, varying_axes
from jembed._kernels._implementations import Implementation
from jembed._kernels._xla_kernels import take
from jembed._primitives._lookup_primitives import pool, scatter
from jembed._primitives._update_primitives import coalesce, set_rows
from jembed.sharding import _traffic
from jembed.sharding._collectives import Rounds, all_gather, all_to_all
from jembed.sharding._route import Route
from jembed.sharding._schemes import Axes

Carry = TypeVar("Carry")


def _bytes_of(entries: Entries, dtype: np.dtype) -> int:
    num_bags, width = entries.values.shape
    element_bytes = dtype.itemsize + 4 * (entries.argmax is not None)
    weighted = entries.weights is not None
    return _traffic.of_entries(entries.targets.size, num_bags, width * element_bytes, weighted)


def _to_dense(entries: Entries, num_rows: int, dtype: np.dtype, implementation: Any) -> Array:
    return scatter(
        entries,
        num_rows=num_rows, dtype=dtype, implementation=implementation, into="rows", of_table=False,
    )  # fmt: skip


def summed(entries: Entries, num_rows: int, implementation: Implementation | None) -> Entries:
    """One entry for each row that these touch."""
    return _entries.one_entry_each(
        *coalesce(entries, num_rows=num_rows, implementation=implementation)
    )


def sum_over(
    entries: Entries, axes: Axes, num_rows: int, implementation: Implementation | None
) -> Entries:
    """The psum of a gradient: everybody's entries, or the dense sum if that is smaller."""
    if not axes:
        return entries
    width = entries.values.shape[1]
    sparse_bytes = lax.axis_size(axes) * _bytes_of(entries, entries.values.dtype)
    if sparse_bytes <= _traffic.of_dense_sum(num_rows, width):
        return _entries.flatten(all_gather(entries, axes))
    # A lazy rule must leave the rows that nobody touched alone, so those are counted too.
    wide = sum_dtype(entries.values.dtype)
    ones = Entries(entries.targets, entries.sources, jnp.ones((entries.values.shape[0], 1), wide))
    sums, counts = (
        lax.psum(vary_along(_to_dense(each, num_rows, wide, implementation), axes), axes)
        for each in (entries, ones)
    )
    touched = jnp.where(counts[:, 0] > 0, lax.iota(np.int32, num_rows), NO_ROW)
    return _entries.one_entry_each(touched, sums)


def show_to_owners(route: Route, entries: Entries, rows_each: int) -> Entries:
    """All the entries along the owners' axes, of which each owner keeps those for its rows."""
    if route.split:
        values = entries.values.astype(route.transport.narrowed(entries.values.dtype))
        entries = _entries.flatten(all_gather(entries._replace(values=values), route.split))
    return entries._replace(targets=route.to_local_rows(entries.targets, rows_each))


def deliver_at_once(
    route: Route, entries: Entries, rows_each: int, implementation: Implementation | None
) -> Entries:
    entries = show_to_owners(route, entries, rows_each)
    return sum_over(entries, route.replicas, rows_each, implementation)


def goes_in_rounds(route: Route, entries: Entries) -> bool:
    narrowed, dtype = route.transport.narrowed, entries.values.dtype
    row_bytes = entries.values.shape[1] * narrowed(sum_dtype(dtype)).itemsize
    gathered = _bytes_of(entries, narrowed(dtype))
    return route.goes_in_buckets(entries.targets.size, row_bytes, gathered)


def deliver(
    route: Route,
    entries: Entries,
    rows_each: int,
    implementation: Implementation | None,
    consume: Callable[[Carry, Entries], Carry],
    carry: Carry,
) -> Carry:
    """Folds `consume` over entries of this device's shard, once or more.

    All that any device has for a row arrives in the same call, so a rule can be applied in each.
    """
    if not goes_in_rounds(route, entries):
        return consume(carry, deliver_at_once(route, entries, rows_each, implementation))

    rounds = Rounds(route, rows_each, entries.targets.size, implementation)
    if entries.argmax is not None:  # A pool cannot pick a max's columns out of an entry.
        entries = summed(entries, route.num_owners * rows_each, implementation)
    rows, sources, values, weights, _ = vary_alike(entries)
    dtype = route.transport.narrowed(sum_dtype(values.dtype))
    everywhere = route.in_mesh_order({*route.senders, *varying_axes(rows)})

    def one_round(rows: Array, carry: Carry) -> tuple[Array, Carry]:
        (places, _, slots, order, offsets), limit = rounds.plan(rows, everywhere)
        # Each slot is a bag of its row's entries.
        sums = pool(
            values, take(jnp.where(slots == NO_ROW, NO_ROW, sources), order), offsets,
            None if weights is None else take(weights, order),
            policy=IdPolicy(values.shape[0]), reduction="sum", dtype=dtype,
            implementation=implementation, role="rows",
        )  # fmt: skip
        # The round stops short of the first row that does not fit in somebody's bucket.
        places = rounds.by_owner(jnp.where(sums.counts > 0, places, NO_ROW))
        outgoing = jnp.where(places < limit, places, NO_ROW), rounds.by_owner(sums.values)
        arrived = _entries.one_entry_each(
            *map(_entries.merge_first_axes, all_to_all(outgoing, route.owners))
        )
        return limit, consume(carry, sum_over(arrived, route.replicas, rows_each, implementation))

    def one_more(state: tuple[Array, Carry]) -> tuple[Array, Carry]:
        limit, carry = state
        return one_round(jnp.where(rows % rows_each < limit, NO_ROW, rows), carry)

    # XLA can overlap the first round with other work, since it is in no loop.
    state = one_round(rows, carry)
    if rounds.can_overflow:
        state = lax.while_loop(lambda state: rounds.go_on(state[0]), one_more, state)
    return state[1]


def scatter_to_owners(
    route: Route, entries: Entries, *, num_rows: int, dtype: np.dtype, implementation: Any
) -> Array:
    """This device's shard of the dense gradient."""
    if not goes_in_rounds(route, entries):
        arrived = deliver_at_once(route, entries, num_rows, implementation)
        return _to_dense(arrived, num_rows, dtype, implementation)

    def fill(dense: Array, arrived: Entries) -> Array:
        rows, sums = coalesce(arrived, num_rows=num_rows, implementation=implementation)
        return set_rows(dense, rows, sums, implementation)

    axes = route.result_axes(varying_axes(vary_alike(entries).values), are_rows=True)
    zeros = vary_along(jnp.zeros((num_rows, entries.values.shape[1]), dtype), axes)
    return deliver(route, entries, num_rows, implementation, fill, zeros)
