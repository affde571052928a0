"""Pools rows that other devices own. Both ways are exact however the ids are skewed."""

import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jembed._core._entries import merge_first_axes
from jembed._core._kernel_types import MAX_ROWS, NO_ROW, IdPolicy, Pooled, sum_dtype
from jembed._core._varying import vary_alike
from jembed._kernels._xla_kernels import count_rows
from jembed._primitives._lookup_primitives import own_places, pool, take_rows
from jembed.sharding import _traffic
from jembed.sharding._collectives import Rounds, all_gather, all_to_all, gather_bags
from jembed.sharding._mapping import size_of, without
from jembed.sharding._route import Route


def pool_from_owners(
    route: Route, table: Array, rows: Array, offsets: Any, weights: Any, **params: Any
) -> Pooled:
    """`pool` of `rows` of the whole stored array, as `Kernels.join` gives them and the offsets."""
    del params["policy"]
    params["role"] = "rows"

    def pool_here(array: Array, places: Array) -> Pooled:
        return pool(array, places, offsets, weights, policy=IdPolicy(array.shape[0]), **params)

    if not route.owners:
        return pool_here(table, rows)
    transport = route.transport
    sends_sums = offsets is not None and transport.exchange != "all_to_all"
    stored = transport.narrowed(table.dtype)
    partial = transport.narrowed(sum_dtype(table.dtype)) if sends_sums else stored
    num_bags, width = offsets.size - 1 if sends_sums else rows.size, table.shape[1]
    gathered = _traffic.of_bags(rows.size, num_bags, width * partial.itemsize, weights is not None)
    if route.goes_in_buckets(rows.size, width * stored.itemsize, gathered):
        rounds = Rounds(route, table.shape[0], rows.size, params["implementation"])
        return _pool_in_rounds(rounds, table, rows, stored, pool_here)
    if offsets is not None and not sends_sums:
        fetched = take_rows(table, rows, stored, params["implementation"], route)
        return pool_here(fetched, own_places(rows))
    dtype = params.pop("dtype")
    values, argmax = _pool_everywhere(route, table, rows, offsets, weights, partial, params)
    return Pooled(values.astype(dtype), count_rows(rows, offsets, params.get("bag_size")), argmax)


def _pool_everywhere(
    route: Route,
    table: Array,
    rows: Array,
    offsets: Array | None,
    weights: Array | None,
    dtype: np.dtype,
    params: dict[str, Any],
) -> tuple[Array, Any]:
    """Each owner reduces its own rows of everybody's bags, and the sender reduces those."""
    split, unsplit = route.split, without(route.owners, route.split)
    count = size_of(route.mesh, split)
    all_rows, *bags = gather_bags(rows, offsets, weights, split, params.get("bag_size"))
    own = route.to_local_rows(all_rows, table.shape[0])
    partial = pool(table, own, *bags, policy=IdPolicy(table.shape[0]), dtype=dtype, **params)
    values = partial.values.reshape(count, -1, table.shape[1])
    if partial.argmax is not None:
        first_ids = rows.size * jnp.arange(count, dtype=np.int32)[:, None, None]
        argmax = partial.argmax.reshape(values.shape)
        argmax = jnp.where(argmax < 0, MAX_ROWS, argmax - first_ids)
        candidates = all_gather(all_to_all((values, argmax), split), unsplit)
        return _first_largest(*(each.reshape(-1, *values.shape[1:]) for each in candidates))
    if split and dtype.itemsize >= 4:
        sums = lax.psum_scatter(values, split)
    else:  # Narrow rows travel as they are, and are added up in float32.
        wide = sum_dtype(dtype) if jnp.issubdtype(dtype, jnp.floating) else dtype
        sums = all_to_all(values, split).sum(axis=0, dtype=wide)
    return (lax.psum(sums.astype(dtype), unsplit) if unsplit else sums), None


def _first_largest(values: Array, positions: Array) -> tuple[Array, Array]:
    """The max over the owners, of whom those with no row in a bag have the position MAX_ROWS."""
    values = jnp.where(positions == MAX_ROWS, -jnp.inf, values)
    largest = values.max(axis=0)
    wins = (values == largest[None]) | jnp.isnan(values)
    first = jnp.where(wins, positions, MAX_ROWS).min(axis=0)
    return jnp.where(first == MAX_ROWS, 0, largest), jnp.where(first == MAX_ROWS, NO_ROW, first)


def _pool_in_rounds(
    rounds: Rounds,
    table: Array,
    rows: Array,
    dtype: np.dtype,
    pool_here: Callable[[Array, Array], Pooled],
) -> Pooled:
    """Fetches each distinct row once. XLA can overlap the first round, which is in no loop."""
    owners = rounds.route.owners
    copy = functools.partial(take_rows, dtype=dtype, implementation=rounds.implementation)

    def fetch(rows: Array) -> tuple[Array, Array, Array]:
        buckets, limit = rounds.plan(rows, owners)
        asked = all_to_all(rounds.by_owner(buckets.places), owners).reshape(-1)
        answers = all_to_all(rounds.by_owner(copy(table, asked)), owners)
        return merge_first_axes(answers), buckets.slots, limit

    def one_more(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        fetched, left, _ = state
        answers, slots, limit = fetch(left)
        fetched = jnp.where((slots == NO_ROW)[:, None], fetched, copy(answers, slots))
        return fetched, jnp.where(slots == NO_ROW, left, NO_ROW), limit

    def after_more_rounds(answers: Array, slots: Array) -> Pooled:
        state = copy(answers, slots), jnp.where(slots == NO_ROW, rows, NO_ROW), limit
        fetched, _, _ = lax.while_loop(lambda state: rounds.go_on(state[2]), one_more, state)
        return pool_here(fetched, own_places(rows))

    rows = vary_alike(rows, table)
    answers, slots, limit = fetch(rows)
    if not rounds.can_overflow:
        return pool_here(answers, slots)
    return lax.cond(rounds.go_on(limit), after_more_rounds, pool_here, answers, slots)
