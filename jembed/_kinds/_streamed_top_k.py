"""Exact top-k retrieval from a table whose rows come from the host in blocks."""

import dataclasses
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jembed._core._inputs import is_tracing
from jembed._core._kernel_types import MAX_ROWS, NO_ROW, IdPolicy, Window
from jembed._core._sizes import padded_to_power_of_two
from jembed._ids._bad_ids import check_concrete_offsets
from jembed._ids._bags import Bags
from jembed._ids._keys import Keys, as_keys
from jembed._kinds._kind import TableKind
from jembed._scoring._arguments import as_bias, as_queries
from jembed._scoring._local_rows import LocalRows, score_dtype
from jembed._scoring._search import Pairs, search, search_among
from jembed._scoring._top_k import as_k, check_one_bag_each, check_result_size, padded_queries
from jembed._tables._any_size import on_device
from jembed._tables._layout import Location
from jembed.sharding._mapping import to_host

_VALUES_PER_BLOCK = 1 << 24

Found = tuple[np.ndarray, np.ndarray]
"""Scores and keys, with a row for each query."""


def best_streamed_rows(
    table: TableKind,
    share: Callable[[np.ndarray], Sequence[np.ndarray]],
    queries: Any,
    k: int,
    exclude: Any,
    include: Any,
    bias: Any,
) -> Found:
    """`top_k` of `table.iter_rows`. `share` gives an array of each process that stores keys."""
    cache, location = table.variable.get_raw_value(), table.location
    width, table_name = cache.shape[1], location.policy.table_name
    if is_tracing((queries, exclude, include, bias, cache)):
        raise TypeError(
            f"{table_name} is {table.description}, so its top_k runs on the host. Call it outside"
            " jit, or search the copy that jembed.for_serving makes."
        )
    queries = as_queries(on_device(queries, "queries"), width, table_name)
    k, batch = as_k(k, table.num_embeddings, table_name), queries.shape[:-1]
    check_result_size(k, math.prod(batch), table.count_keys, table_name)
    queries = to_host(queries).reshape(math.prod(batch), width)
    included = _as_pairs(include, "include", batch, table_name)
    excluded = _as_pairs(exclude, "exclude", batch, table_name)
    if bias is not None:
        if table.num_embeddings is None:
            raise TypeError(
                f"{table_name} is virtual, so it cannot take a bias by id. Store it as a column,"
                " and give the queries a 1 there."
            )
        whole = location._replace(window=Window(0, table.num_embeddings))
        bias = to_host(as_bias(bias, None, whole))
    scores = np.full((len(queries), k), -np.inf, score_dtype(queries, cache))
    best = scores, np.full(scores.shape, NO_ROW, np.int64)
    size = 1 << (max(_VALUES_PER_BLOCK // width, 1).bit_length() - 1)
    blocks = table.iter_rows(size) if included is None else _rows_of(table, included[1], size)
    for keys, rows in blocks if queries.size else ():
        order = np.argsort(keys)
        if table.padding_id is not None:
            order = order[keys[order] != as_keys(table.padding_id)]
        if order.size:
            own = _in_block(
                location, keys[order], rows[order], queries, k, included, excluded, bias
            )
            best = _merged([best, own], k)
    if table.num_embeddings is None and included is None and queries.size:
        bits = share(best[0].astype(np.float64).view(np.int64))
        all_scores = [each.view(np.float64).astype(scores.dtype) for each in bits]
        best = _merged(zip(all_scores, share(best[1]), strict=True), k)
    is_wide = table.num_embeddings is None or table.num_embeddings > MAX_ROWS
    ids = best[1].astype(np.int64 if is_wide else np.int32)
    return best[0].reshape(*batch, k), ids.reshape(*batch, k)


def _rows_of(table: TableKind, keys: np.ndarray, size: int) -> Iterator[Found]:
    """As `iter_rows`, for those of the `keys` that have a row. Every process gets them all."""
    keys = np.unique(keys)
    keys = keys[table.contains(keys)]
    for start in range(0, keys.size, size):
        yield (own := keys[start : start + size]), to_host(table.read(own))


def _as_pairs(bags: Any, what: str, batch: tuple[int, ...], table_name: str) -> Found | None:
    """Each key's query, and the keys."""
    if bags is None:
        return None
    offsets = getattr(bags, "offsets", None)
    if isinstance(bags, Keys | Bags):
        bags = bags.keys if isinstance(bags, Keys) else bags.ids
    keys = as_keys(bags)
    check_one_bag_each(keys.shape, None if offsets is None else len(offsets) - 1, batch, what)
    lengths: Any = keys.shape[-1]
    if offsets is not None:
        policy = IdPolicy(0, table_name=f"the keys to {what} from {table_name}")
        check_concrete_offsets(np.asarray(offsets), keys.size, policy)
        lengths = np.diff(offsets)
    owners = np.repeat(np.arange(math.prod(batch), dtype=np.int32), lengths)
    return owners, keys.reshape(-1)[: owners.size]


def _in_block(
    location: Location,
    keys: np.ndarray,
    rows: np.ndarray,
    queries: np.ndarray,
    k: int,
    included: Found | None,
    excluded: Found | None,
    bias: np.ndarray | None,
) -> Found:
    """The keys ascend. Sizes are rounded up, so that few programs are compiled."""

    def by_place(pairs: Found | None) -> Pairs | None:
        if pairs is None or not pairs[1].size:
            return None
        places = np.minimum(np.searchsorted(keys, pairs[1]), keys.size - 1)
        places = np.where(keys[places] == pairs[1], places, NO_ROW).astype(np.int32)
        return Pairs._make(padded_to_power_of_two(each, NO_ROW) for each in (pairs[0], places))

    size = len(padded_to_power_of_two(keys))
    rows = np.pad(rows, ((0, size - keys.size), (0, 0))) if size > keys.size else rows
    own_bias: Any = None if bias is None else np.pad(bias[keys], (0, size - keys.size))
    location = location._replace(window=Window(0, size), policy=IdPolicy(size))
    block, pairs = (
        LocalRows(rows, location, None, bias=own_bias),
        map(by_place, (included, excluded)),
    )
    with jax.set_mesh(None):  # Each process has blocks of its own.
        found = _search(block, keys.size, padded_queries(queries), k, *pairs)
    scores, places = (np.asarray(each)[: len(queries)] for each in found)
    return scores, np.where(places < 0, NO_ROW, keys[places])


@jax.jit(static_argnames="k")
def _search(
    rows: LocalRows,
    used: Array,
    queries: Array,
    k: int,
    included: Pairs | None,
    excluded: Pairs | None,
) -> tuple[Array, Array]:
    is_present = jnp.arange(rows.count, dtype=np.int32) < used
    rows = dataclasses.replace(rows, is_present=is_present)
    if included is None:
        return search(rows, queries, k, excluded)
    return search_among(rows, queries, k, included, excluded)


def _merged(results: Iterable[Found], k: int) -> Found:
    scores, keys = (np.concatenate(each, axis=1) for each in zip(*results, strict=True))
    order = np.lexsort((keys, -scores), axis=1)[:, :k]
    return np.take_along_axis(scores, order, axis=1), np.take_along_axis(keys, order, axis=1)
