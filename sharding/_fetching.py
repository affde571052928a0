"""Pools rows that other devices own. Both ways are exact however the ids are skewed."""

import functools
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jembed._core._kernel_types import MAX_ROWS, NO_ROW, IdPolicy, Pooled, sum_dtype
from jembed._core._varying import vary_alike, vary_along
from jembed._ids._bad_ids import sanitize_offsets
from jembed._ids._parts import join_bags
from jembed._kernels._xla_kernels import count_rows, take
from jembed._primitives._lookup_primitives import pool, take_rows
from jembed.sharding import _traffic
from jembed.sharding._collectives import all_gather, all_to_all
from jembed.sharding._mapping import size_of, without
from jembed.sharding._route import Route


@pool.register_exchange
def pool_from_owners(
    route: Route, table: Array, rows: Array, offsets: Any, weights: Any, **params: Any
) -> Pooled:
    """`pool` of `rows` of the whole stored array, which are in range or NO_ROW."""
    del params["policy"]
    params["role"] = "rows"
    if not route.owners:
        return pool(table, rows, offsets, weights, policy=IdPolicy(table.shape[0]), **params)
    offsets = None if offsets is None else sanitize_offsets(offsets, rows.size)
    stored = _traffic.wire_dtype(table.dtype, route.transport)
    partial = stored
    if offsets is not None:
        partial = _traffic.wire_dtype(sum_dtype(table.dtype), route.transport)
    num_bags, width = rows.size if offsets is None else offsets.size - 1, table.shape[1]
    if route.split == route.owners and _traffic.uses_buckets(
        _traffic.in_buckets(rows.size, route.num_owners, width * stored.itemsize, route.transport),
        route.num_owners
        * _traffic.of_bags(rows.size, num_bags, width * partial.itemsize, weights is not None),
        route.transport,
    ):
        fetched, places = _fetch_distinct(route, table, rows, stored, params["implementation"])
        return pool(fetched, places, offsets, weights, policy=IdPolicy(rows.size), **params)
    dtype = params.pop("dtype")
    values, winners = _pool_everywhere(route, table, rows, offsets, weights, partial, params)
    return Pooled(values.astype(dtype), count_rows(rows, offsets), winners)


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
    all_rows, *bags = join_bags(*all_gather((rows, offsets, weights), split))
    own = route.to_local_rows(all_rows, table.shape[0])
    partial = pool(table, own, *bags, policy=IdPolicy(table.shape[0]), dtype=dtype, **params)
    values = partial.values.reshape(count, -1, table.shape[1])
    if partial.winners is not None:
        first_ids = rows.size * jnp.arange(count, dtype=np.int32)[:, None, None]
        winners = partial.winners.reshape(values.shape)
        winners = jnp.where(winners < 0, MAX_ROWS, winners - first_ids)
        candidates = all_gather(all_to_all((values, winners), split), unsplit)
        return _first_largest(*(each.reshape(-1, *values.shape[1:]) for each in candidates))
    if split and dtype.itemsize >= 4:
        sums = lax.psum_scatter(values, split)
    else:  # Narrow rows travel as they are, and are added up in float32.
        sums = all_to_all(values, split).sum(axis=0, dtype=_wide(dtype))
    return (lax.psum(sums.astype(dtype), unsplit) if unsplit else sums), None


def _wide(dtype: np.dtype) -> np.dtype:
    return sum_dtype(dtype) if jnp.issubdtype(dtype, jnp.floating) else dtype


def _first_largest(values: Array, positions: Array) -> tuple[Array, Array]:
    """The max over the owners, of whom those with no row in a bag have the position MAX_ROWS."""
    values = jnp.where(positions == MAX_ROWS, -jnp.inf, values)
    largest = values.max(axis=0)
    wins = (values == largest[None]) | jnp.isnan(values)
    first = jnp.where(wins, positions, MAX_ROWS).min(axis=0)
    return jnp.where(first == MAX_ROWS, 0, largest), jnp.where(first == MAX_ROWS, NO_ROW, first)


def owner_starts(route: Route, sorted_rows: Array, rows_each: int) -> tuple[Array, Array]:
    """Each owner's first stored row, and where its `sorted_rows` start; both with an end."""
    firsts = rows_each * jnp.arange(route.num_owners + 1, dtype=np.int32)
    # On a GPU, each turn of a binary search is several launches.
    at_once = functools.partial(jnp.searchsorted, method="compare_all")
    starts = lax.platform_dependent(sorted_rows, firsts, cuda=at_once, default=jnp.searchsorted)
    return firsts, starts.astype(np.int32)


def _fetch_distinct(
    route: Route, table: Array, rows: Array, dtype: np.dtype, implementation: Any
) -> tuple[Array, Array]:
    """A small table with each distinct one of `rows` once, and each one's place in it."""
    size, rows_each = rows.size, table.shape[0]
    nothing, positions = route.num_owners * rows_each, lax.iota(np.int32, size)
    keys, order = lax.sort(vary_alike((jnp.where(rows < 0, nothing, rows), positions)), num_keys=1)
    runs = jnp.cumsum(jnp.diff(keys, prepend=keys[:1]) != 0, dtype=np.int32)
    distinct = jnp.full(size, nothing, np.int32).at[runs].set(keys, indices_are_sorted=True)
    places = jnp.zeros(size, np.int32).at[order].set(runs, unique_indices=True)

    firsts, starts = owner_starts(route, distinct, rows_each)
    bucket = _traffic.bucket_size(size, route.num_owners, route.transport)
    owners = distinct // rows_each
    turns = jnp.where(distinct == nothing, NO_ROW, positions - starts[owners])
    copy = functools.partial(take_rows, dtype=dtype, implementation=implementation)

    def one_round(state: tuple[Array, Array]) -> tuple[Array, Array]:
        done, fetched = state
        asked = starts[:-1, None] + done + jnp.arange(bucket, dtype=np.int32)[None]
        own = jnp.where(asked < starts[1:, None], take(distinct, asked) - firsts[:-1, None], NO_ROW)
        answers = copy(table, all_to_all(own, route.owners).reshape(-1))
        answers = all_to_all(answers.reshape(*own.shape, -1), route.owners).reshape(own.size, -1)
        is_due = (turns >= done) & (turns < done + bucket)
        arrived = copy(answers, jnp.where(is_due, owners * bucket + turns - done, NO_ROW))
        return done + bucket, jnp.where(is_due[:, None], arrived, fetched)

    longest = lax.pmax(jnp.diff(starts).max(), route.owners)
    start = vary_alike(jnp.zeros((size, table.shape[1]), dtype), rows, table)
    done = vary_alike(jnp.zeros((), np.int32), longest)
    _, fetched = lax.while_loop(lambda state: state[0] < longest, one_round, (done, start))
    return fetched, jnp.where(rows < 0, NO_ROW, vary_along(places, route.senders))
