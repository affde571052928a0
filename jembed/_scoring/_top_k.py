"""Exact top-k retrieval from a table whose rows are on its devices."""

import dataclasses
import math
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jembed._core._deferred import deferred
from jembed._core._inputs import as_any_integers, as_integers, is_traced, is_tracing, namespace
from jembed._core._kernel_types import MAX_ROWS, NO_ROW, IdPolicy
from jembed._core._sizes import padded_size, padded_to, rounded_up
from jembed._core._varying import vary_alike
from jembed._ids._bad_ids import sanitize_offsets, screen_offsets
from jembed._ids._bags import Bags, Numbers
from jembed._ids._checking import check_if_concrete
from jembed._ids._parts import has_parts, join_bags
from jembed._kernels._implementations import Implementation
from jembed._scoring._arguments import as_bias, as_queries, located
from jembed._scoring._local_rows import LocalRows, joined, over_shards, score_dtype
from jembed._scoring._search import Pairs, search, search_among
from jembed._tables._any_size import on_device, trimmed
from jembed._tables._key_index import RowKeys, served_ids
from jembed._tables._layout import Location
from jembed._tables._placement import Placement
from jembed.sharding._collectives import all_gather
from jembed.sharding._mapping import index_along, replicate
from jembed.sharding._sharded_table import ShardedTable

_MANY_QUERIES = 64
_MOST_EMPTY_PLACES = 1 << 22
"""In all the results of one call, where k is more than a virtual table's keys."""


def top_k(
    queries: ArrayLike,
    table: ArrayLike | ShardedTable,
    k: int,
    *,
    exclude: Bags | Numbers | None = None,
    include: Bags | Numbers | None = None,
    bias: ArrayLike | None = None,
    padding_id: int | None = None,
    max_norm: float | None = None,
    name: str | None = None,
    implementation: Implementation | None = None,
    placement: Placement | None = None,
) -> tuple[Array, Array]:
    """Finds the rows of a table that have the largest dot products with each query.

    The search is exact. It walks the table in blocks, so its memory does not grow with the number
    of rows. Of rows with equal scores, the one with the lowest id comes first. A row whose score is
    NaN or -inf is left out. The results have no gradient.

    Args:
        queries: Float array of shape `[..., features]`.
        table: Float array of shape `[rows, features]`, a `QuantizedTable` or a `ShardedTable`.
        k: How many rows to find for each query, as a Python integer.
        exclude: The ids that each query must not get: `Bags` with one bag for each query, or an
            integer array of shape `[..., length]`. An id that is not a row, such as -1, is ignored.
        include: Each query's candidates, in the same form. Only their rows are read. An id that
            repeats counts once, and one that is also in `exclude` is left out.
        bias: Float array of shape `[rows]`, in the order of the ids, which is added to the scores.
        padding_id: An id that is never returned.
        max_norm: A row with a larger Euclidean norm is scored as if it were scaled down to this.
        name: What errors call the table.
        implementation: The kernels that read the rows: "native", "pallas" or "xla". Defaults to the
            fastest on the device.
        placement: A `Placement` that says how `table` is sharded. Pass it on a mesh of Auto axes
            and inside `shard_map`, where the array's type does not have its sharding.

    Returns:
        `(scores, ids)`, both of shape `[..., k]` with the best row first. The scores are float32,
        or float64 for such inputs, and the ids are int32. If fewer than `k` rows remain for a
        query, its last places have the score -inf and the id -1.

    Raises:
        ValueError: If `k` is less than 1 or more than the number of rows, the queries have another
            width than the rows, `exclude` or `include` does not have one bag for each query, or
            `bias` does not have one number for each row.
        TypeError: If `k` is not a Python integer, or the queries, the table or the bias do not hold
            floats.

    Examples:
        >>> import jembed, jax.numpy as jnp
        >>> table = jnp.array([[1.0, 2.0], [3.0, 4.0], [5.0, 6.0]])
        >>> scores, ids = jembed.top_k(jnp.array([[1.0, 1.0]]), table, 2, exclude=[[1]])
        >>> scores.tolist(), ids.tolist()
        ([[11.0, 3.0]], [[2, 0]])
        >>> bias = jnp.array([5.0, 0.0, 0.0])
        >>> scores, ids = jembed.top_k(jnp.ones((1, 2)), table, 2, include=[[1, 0]], bias=bias)
        >>> scores.tolist(), ids.tolist()
        ([[8.0, 7.0]], [[0, 1]])
    """
    table, location = located(table, padding_id, "warn", max_norm, name, implementation, placement)
    return search_rows(table, location, queries, k, exclude, include=include, bias=bias)


def best_rows(
    table: Any,
    location: Location,
    queries: Any,
    k: int,
    exclude: Any,
    keys: RowKeys | None = None,
    *,
    include: Any = None,
    bias: Any = None,
) -> tuple[Array, Array]:
    """`top_k`. With `keys`, it breaks ties by those, and returns their halves in place of ids."""
    policy = location.policy
    queries = as_queries(on_device(queries, "queries"), table.shape[1], policy.table_name)
    k = as_k(k, policy.num_rows if keys is None else None, policy.table_name)
    batch = queries.shape[:-1]
    check_result_size(k, math.prod(batch), lambda: policy.num_rows, policy.table_name)
    excluded = _as_pairs(exclude, "exclude", batch, policy)
    included, bias = _as_pairs(include, "include", batch, policy), as_bias(bias, table, location)
    if include is not None and included is None:
        included = Pairs(*jnp.full((2, 1), NO_ROW, np.int32))
    if 0 in batch:
        ids = jnp.zeros((*batch, k), np.int32) if keys is None else jnp.zeros((*batch, k, 2), "u4")
        return jnp.zeros((*batch, k), score_dtype(queries, table)), ids
    if is_padded := not is_tracing((table, queries)) and queries.is_fully_replicated:
        queries = padded_queries(np.asarray(queries))
    table, queries, bias = lax.stop_gradient((table, queries, bias))
    shape = queries.shape[:-1]
    numbers = np.arange(size := math.prod(shape), dtype=np.int32).reshape(shape)
    shared = included, excluded, keys
    found = over_shards(_on_device, (k, size), table, location, queries, numbers, shared, bias)
    return (trimmed(found[0], batch), trimmed(found[1], batch)) if is_padded else found


def _types_of_best(table: Any, queries: Any, k: int, keys: Any = None, **_: Any) -> tuple:
    queries = jnp.asarray(queries)
    shape = (*queries.shape[:-1], as_k(k, None, ""))
    ids = (shape, np.int32) if keys is None else ((*shape, 2), np.uint32)
    return jax.ShapeDtypeStruct(shape, score_dtype(queries, table)), jax.ShapeDtypeStruct(*ids)


search_rows = deferred("top_k", _types_of_best)(best_rows)


def padded_queries(queries: np.ndarray) -> np.ndarray:
    """Flat, and with the first one repeated, since zeros would tie every row."""
    flat = queries.reshape(-1, queries.shape[-1])
    return padded_to(flat, padded_size(len(flat), smallest=1, many=_MANY_QUERIES), flat[0])


def as_k(k: Any, num_rows: int | None, table_name: str) -> int:
    try:
        k = operator.index(k)
    except TypeError:
        raise TypeError(
            f"k must be a Python integer, not {k!r}. Under jit, make it static."
        ) from None
    if k < 1:
        raise ValueError(f"k is {k}, but must be 1 or more.")
    if num_rows is not None and k > num_rows:
        raise ValueError(f"k is {k:,}, but {table_name} has only {num_rows:,} rows. Ask for fewer.")
    return k


def check_result_size(k: int, size: int, count_rows: Callable[[], int], table_name: str) -> None:
    """For `size` queries. XLA ends the process if it cannot even count a result's bytes."""
    places = k * max(size, 1)
    if places > _MOST_EMPTY_PLACES and (k - count_rows()) * max(size, 1) > _MOST_EMPTY_PLACES:
        raise ValueError(
            f"k is {k:,}, but {table_name} has at most {count_rows():,} keys. Ask for no more than"
            " its num_keys."
        )
    if places > MAX_ROWS:
        raise ValueError(
            f"k is {k:,} for {size:,} queries, but one call gives at most {MAX_ROWS:,} results. Ask"
            " for fewer, or split the queries."
        )


def check_one_bag_each(
    shape: tuple[int, ...], num_bags: int | None, batch: tuple, what: str
) -> None:
    """`shape` is that of the ids, which are an array if they have no `num_bags`."""
    if num_bags is None and (not shape or shape[:-1] != batch):
        raise ValueError(
            f"{what} has the shape {shape}, but needs a row of ids for each query:"
            f" [{''.join(f'{size}, ' for size in batch)}length]. Pad with -1, or pass Bags."
        )
    if num_bags is not None and num_bags != math.prod(batch):
        raise ValueError(
            f"{what} has {num_bags:,} bags, but there are {math.prod(batch):,} queries. Give each"
            " query a bag, which may be empty."
        )


def _as_pairs(bags: Any, what: str, batch: tuple[int, ...], policy: IdPolicy) -> Pairs | None:
    """The queries are numbered in row-major order."""
    if bags is None:
        return None
    is_bags = isinstance(bags := served_ids(None, bags), Bags)
    ids = replicate(as_any_integers(bags.ids if is_bags else bags, what))
    offsets = replicate(as_integers(bags.offsets, "offsets")) if is_bags else None
    xp = namespace(ids, offsets)
    ids = xp.asarray(ids)
    is_row = (ids >= 0) & (ids <= min(policy.num_rows - 1, np.iinfo(ids.dtype).max))
    ids = xp.where(is_row, ids.astype(np.int32), NO_ROW)
    if has_parts(bags):
        xp, (ids, offsets, _) = jnp, join_bags(ids, offsets, None)
    check_one_bag_each(ids.shape, None if offsets is None else offsets.size - 1, batch, what)
    if ids.size == 0:
        return None
    places = np.arange(ids.size, dtype=np.int32)
    if offsets is None:
        owners: Any = places // np.int32(ids.shape[-1])
    else:
        offsets = _checked_offsets(offsets, ids.size, what, policy)
        owners = xp.searchsorted(offsets, places, side="right").astype(np.int32) - 1
        owners = xp.where(places < offsets[-1], owners, NO_ROW)
    pairs = owners, ids.reshape(-1)
    if xp is np:  # So that calls outside jit share a few compilations.
        spare = 0, rounded_up(ids.size) - ids.size
        return Pairs._make(np.pad(array, spare, constant_values=NO_ROW) for array in pairs)
    return Pairs(*pairs)


def _checked_offsets(offsets: Any, size: int, what: str, policy: IdPolicy) -> Any:
    policy = IdPolicy(1, None, policy.out_of_range, f"the ids to {what} from {policy.table_name}")
    ids = np.zeros(size, np.int32)
    policy = check_if_concrete(ids, offsets, policy)
    if not is_traced(offsets):
        return sanitize_offsets(np.asarray(offsets), size, np)
    return screen_offsets(offsets, size, policy)


def _on_device(
    rows: LocalRows, queries: Array, numbers: Array, shared: tuple, k: int, size: int
) -> tuple[Array, Array]:
    """`numbers` says which of the `size` queries these are."""
    *pairs, keys = shared
    included, excluded = (each and _renumbered(rows, each, numbers, size) for each in pairs)
    if included is not None:
        ties = () if keys is None else (keys.high, keys.low)
        scores, ids = search_among(rows, queries, k, included, excluded, ties)
    elif keys is None:
        scores, ids = search(rows, queries, k, excluded)
    else:
        scores, ids = _search_by_key(rows, queries, k, excluded, keys)
    if keys is None:
        return _merged(rows, k, scores, ids) if rows.row_axes else (scores, ids)
    high, low = (jnp.where(ids < 0, ~half.dtype.type(0), half[ids]) for half in keys[:2])
    scores, high, low = _merged(rows, k, scores, high, low)
    return scores, jnp.stack([low, lax.bitcast_convert_type(high, np.uint32)], axis=-1)


def _renumbered(rows: LocalRows, pairs: Pairs, numbers: Array, size: int) -> Pairs:
    """The pairs of the queries that this device has, which count from 0."""
    count = len(numbers) // (lax.axis_size(rows.senders) if rows.senders else 1)
    owners = pairs.queries
    if count < size:
        own = jnp.full(size, NO_ROW, np.int32).at[numbers[:count]].set(lax.iota(np.int32, count))
        owners = jnp.where(owners < 0, NO_ROW, own[owners])
    owners = jnp.where(owners < 0, NO_ROW, owners + index_along(rows.senders) * count)
    return joined(Pairs(owners, pairs.ids), rows.senders)


def _search_by_key(
    rows: LocalRows, queries: Array, k: int, pairs: Pairs | None, keys: RowKeys
) -> tuple[Array, Array]:
    """Sorting all the keys is slow, and only needed if a tie runs past the k-th place."""
    rows = dataclasses.replace(rows, is_present=keys.is_present)
    scores, ids = search(rows, queries, k + 1, pairs)
    return lax.cond(
        jnp.any((scores[:, k - 1] == scores[:, k]) & (ids[:, k] != NO_ROW)),
        lambda: search(rows.sorted_by(keys.high, keys.low), queries, k, pairs),
        lambda: (scores[:, :k], ids[:, :k]),
    )


def _merged(rows: LocalRows, k: int, scores: Array, *names: Array) -> Any:
    """The best of all the shards' results, in the order of the scores and then of the names."""
    gathered = all_gather((-scores, *names), rows.row_axes)
    columns = jax.tree.map(lambda each: each.swapaxes(0, 1).reshape(len(scores), -1), gathered)
    worst, *others = lax.sort(vary_alike(columns), dimension=1, num_keys=len(columns))
    return -worst[:, :k], *(each[:, :k] for each in others)
