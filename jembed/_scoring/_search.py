"""Finds each query's best rows among those that one device has.

The native kernel selects as it multiplies. In XLA, selecting costs far more than multiplying, so
the walk over the table keeps only the largest score of each small group of rows. The k best rows
lie in the k best groups, which are then scored again.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct, lax

from jembed._core._entries import merge_first_axes
from jembed._core._kernel_types import MAX_ROWS, NO_ROW
from jembed._core._values import value_of
from jembed._core._varying import vary_alike
from jembed._kernels._implementations import scores_per_block
from jembed._primitives._row_primitive import RowPrimitive, int32s, one_by_one
from jembed._scoring._local_rows import LocalRows, score_dtype

_LARGEST_GROUP = 32
_MAXIMA_PER_ROUND = 1 << 22
"""So many are gathered for one selection."""
_EXCLUSIONS_AT_ONCE = 512


class Pairs(NamedTuple):
    """Query `queries[i]` and row `ids[i]`. A pair with NO_ROW in it is spare."""

    queries: Array
    ids: Array


def search(rows: LocalRows, queries: Array, k: int, excluded: Pairs | None) -> tuple[Array, Array]:
    """Scores and ids of the shape [queries, k], best first, and then -inf and NO_ROW."""
    queries = queries.astype(score_dtype(queries, rows.array))
    if excluded is not None:
        positions = jnp.where(excluded.queries < 0, NO_ROW, rows.positions_of(excluded.ids))
        positions = jnp.where(positions < 0, MAX_ROWS, positions)
        excluded = Pairs(*rows.like_scores((excluded.queries, positions)))
    if rows.column_axes or rows.order is not None or queries.dtype != np.float32:
        scores, positions = _search_by_groups(rows, queries, k, excluded)
    else:
        own = rows.by_position()
        scores, positions = _search(
            queries, own, excluded, k=k, implementation=rows.location.implementation
        )
    return scores, jnp.where(scores > -jnp.inf, rows.ids(positions), NO_ROW)


class _Search(RowPrimitive):
    """(queries, rows, excluded) -> (scores, positions), for rows that know of no mesh."""

    exports_as_xla = True

    def results(self, *operands: Any, **params: Any) -> Any:
        shape = operands[0].shape[0], params["k"]
        return ShapeDtypeStruct(shape, np.float32), int32s(*shape)

    def run(self, kernels: Any, *operands: Any, **params: Any) -> Any:
        (queries, rows, excluded), k = operands, params["k"]
        location, table = rows.location, value_of(rows.array)
        if not hasattr(kernels, "best_rows") or location.max_norm is not None:
            return _search_by_groups(rows, queries, k, excluded)
        positions = kernels.best_rows(
            table.physical, queries, rows.bias, rows.is_present, excluded,
            k=min(k, rows.count), window=location.window, padding_id=location.policy.padding_id,
            codec=table.codec,
        )  # fmt: skip
        # So a row has one score, whichever way and with however many queries it was found.
        return _ranked(_scores_at(rows, queries, positions), positions, k)

    def batch(self, size: int, operands: tuple, batched: tuple, **params: Any) -> Any:
        queries, rows, excluded = operands
        if any(jax.tree.leaves(batched[1])) or excluded is not None:
            return one_by_one(self, operands, batched, params)
        found = self(merge_first_axes(queries), rows, None, **params)
        return [each.reshape(*queries.shape[:2], -1) for each in found]


_search = _Search("search")


def _search_by_groups(
    rows: LocalRows, queries: Array, k: int, excluded: Pairs | None
) -> tuple[Array, Array]:
    # This balances the groups that are ranked against the rows that are scored again.
    group_size = min(_LARGEST_GROUP, 1 << max(rows.count // (8 * k), 1).bit_length() // 2)
    groups = jnp.sort(_best_groups(rows, queries, k, group_size, excluded), axis=1)
    positions = groups[:, :, None] * group_size + lax.iota(np.int32, group_size)[None, None]
    positions = positions.reshape(len(queries), -1)
    scores = _scores_at(rows, queries, positions)
    if excluded is not None:
        columns = _columns_of(excluded, groups, group_size)
        scores = scores.at[excluded.queries, columns].set(-jnp.inf, mode="drop")
    return _ranked(scores, positions, k)


def _ranked(scores: Array, positions: Array, k: int) -> tuple[Array, Array]:
    """The k best of each query's ascending `positions`."""
    scores, columns = lax.top_k(scores, min(k, scores.shape[1]))
    spare = (0, 0), (0, k - scores.shape[1])
    return (
        jnp.pad(scores, spare, constant_values=-jnp.inf),
        jnp.pad(jnp.take_along_axis(positions, columns, axis=1), spare, constant_values=NO_ROW),
    )


def search_among(
    rows: LocalRows,
    queries: Array,
    k: int,
    included: Pairs,
    excluded: Pairs | None,
    ties: Sequence[Array] = (),
) -> tuple[Array, Array]:
    """As `search`, but reads only the `included` rows. `ties` are by id, and outrank the ids."""
    queries, size = queries.astype(score_dtype(queries, rows.array)), len(queries)
    owners, ids = rows.like_scores(_distinct(included, excluded))
    scores = _scores_of_pairs(rows, queries, owners, rows.positions_of(ids))
    owners = jnp.where((owners >= 0) & (scores > -jnp.inf), owners, size)
    names = (tie.at[ids].get(mode="clip") for tie in ties)
    columns = vary_alike((owners, -scores, *names, ids))
    owners, worst, *_, ids = lax.sort(columns, num_keys=len(columns), is_stable=False)
    bounds = jnp.searchsorted(owners, vary_alike(lax.iota(np.int32, size + 1), owners))
    places = bounds[:-1, None] + lax.iota(np.int32, k)[None]
    is_found = places < bounds[1:, None]
    return (
        jnp.where(is_found, -worst.at[places].get(mode="clip"), -jnp.inf),
        jnp.where(is_found, ids.at[places].get(mode="clip"), NO_ROW),
    )


def _distinct(included: Pairs, excluded: Pairs | None) -> Pairs:
    """Each included pair once, unless it is excluded. The others become spare."""
    parts = [included] if excluded is None else [excluded, included]
    owners, ids = (jnp.concatenate(vary_alike(each)) for each in zip(*parts, strict=True))
    is_included = lax.iota(np.int32, len(ids)) >= len(ids) - len(included.ids)
    owners, ids, is_included = lax.sort(
        vary_alike((owners, ids, is_included)), num_keys=3, is_stable=False
    )
    repeats = jnp.pad((owners[1:] == owners[:-1]) & (ids[1:] == ids[:-1]), (1, 0))
    return Pairs(owners, jnp.where(is_included & ~repeats, ids, NO_ROW))


def _scores_of_pairs(rows: LocalRows, queries: Array, owners: Array, positions: Array) -> Array:
    def of_tile(tile: Array) -> Array:
        return _scores_at(rows, queries.at[tile[0]].get(mode="clip"), tile[1][:, None])

    count = len(owners)
    tile_size = min(max(scores_per_block() // queries.shape[1], 1), count)
    pairs = jnp.pad(jnp.stack([owners, positions]), ((0, 0), (0, -count % tile_size)))
    return lax.map(of_tile, pairs.reshape(2, -1, tile_size).swapaxes(0, 1)).reshape(-1)[:count]


def _without_negative_zeros(scores: Array) -> Array:
    """`lax.top_k` gives a tie to the first, but would rank 0.0 above -0.0."""
    return jnp.where(scores == 0, 0, scores)


def _best_groups(
    rows: LocalRows, queries: Array, k: int, group_size: int, excluded: Pairs | None
) -> Array:
    """The numbers of each query's k groups with the largest maxima, or of all the groups."""
    size, dtype = len(queries), queries.dtype
    num_groups = math.ceil(rows.count / group_size)
    groups_per_block = math.ceil(rows.block_size(size) / group_size)
    num_blocks, block_size = math.ceil(num_groups / groups_per_block), groups_per_block * group_size
    kept = min(k, num_groups)
    wanted = max(_MAXIMA_PER_ROUND // size, kept)
    num_rounds = math.ceil(num_blocks / max(wanted // groups_per_block, 1))
    blocks_per_round = math.ceil(num_blocks / num_rounds)
    groups_per_round = blocks_per_round * groups_per_block
    if excluded is not None:
        positions, owners = lax.sort((excluded.ids, excluded.queries), num_keys=1, is_stable=False)
        edges = np.arange(num_rounds * blocks_per_round + 1) * block_size
        bounds = jnp.searchsorted(positions, np.minimum(edges, rows.count).astype(np.int32))

    # The groups of a block are interleaved, so that their maxima are taken side by side.
    interleaved = lax.iota(np.int32, block_size).reshape(groups_per_block, group_size).T.reshape(-1)

    def maxima_of(block: Array) -> Array:
        own = block * block_size + interleaved
        values = rows.limited(rows.stored(own, dtype))
        values = jnp.where((rows.ids(own) == NO_ROW)[:, None], jnp.nan, values)
        scores = rows.over_columns(jnp.inner(queries, values, precision="highest"))
        scores = rows.biased(scores, own)
        if excluded is not None:
            pairs = Pairs(owners, positions)
            scores = _strike(scores, pairs, own[0], group_size, bounds[block], bounds[block + 1])
        maxima = jnp.full((size, groups_per_block), -jnp.inf, dtype)
        for members in jnp.split(scores, group_size, axis=1):
            maxima = jnp.where(members > maxima, members, maxima)  # This passes over a NaN.
        return _without_negative_zeros(maxima)

    def one_round(best: tuple[Array, Array], number: Array) -> tuple[tuple[Array, Array], None]:
        def add_block(maxima: Array, index: Array) -> tuple[Array, None]:
            own, start = maxima_of(number * blocks_per_round + index), index * groups_per_block
            return lax.dynamic_update_slice_in_dim(maxima, own, kept + start, axis=1), None

        maxima, _ = lax.scan(add_block, best[0], lax.iota(np.int32, blocks_per_round))
        scores, columns = lax.top_k(maxima, kept)
        earlier = jnp.take_along_axis(best[1], columns, axis=1, mode="clip")
        groups = jnp.where(columns < kept, earlier, number * groups_per_round + columns - kept)
        # The best so far come first, so that they win ties, and few of the others beat them.
        return (lax.dynamic_update_slice_in_dim(maxima, scores, 0, axis=1), groups), None

    nothing = (
        jnp.full((size, kept + groups_per_round), -jnp.inf, dtype),
        jnp.full((size, kept), NO_ROW, np.int32),
    )
    return lax.scan(one_round, rows.like_scores(nothing), lax.iota(np.int32, num_rounds))[0][1]


def _strike(
    scores: Array, pairs: Pairs, first: Array, group_size: int, start: Array, end: Array
) -> Array:
    """Sets the pairs from `start` to `end` to -inf, in the block from position `first` on."""
    step, block_size = min(_EXCLUSIONS_AT_ONCE, len(pairs.ids)), scores.shape[1]

    def some(state: tuple[Array, Array]) -> tuple[Array, Array]:
        start, scores = state
        owners, positions = (lax.dynamic_slice_in_dim(array, start, step) for array in pairs)
        group, member = jnp.divmod(positions - first, group_size)
        is_inside = (positions >= first) & (positions - first < block_size)
        columns = jnp.where(is_inside, member * (block_size // group_size) + group, block_size)
        return start + step, scores.at[owners, columns].set(-jnp.inf, mode="drop")

    return lax.while_loop(lambda state: state[0] < end, some, (start, scores))[1]


def _scores_at(rows: LocalRows, queries: Array, positions: Array) -> Array:
    """Each query's scores for its own row of `positions`, a few queries at a time."""
    (size, count), width = positions.shape, queries.shape[1]
    num_tiles = math.ceil(size / max(scores_per_block() // (count * width), 1))
    tile_size = math.ceil(size / num_tiles)

    def tiled(array: Array) -> Array:
        array = jnp.pad(array, ((0, num_tiles * tile_size - size), (0, 0)))
        return array.reshape(num_tiles, tile_size, array.shape[1])

    def of_tile(queries: Array, positions: Array) -> Array:
        values = rows.limited(rows.stored(positions.reshape(-1), queries.dtype))
        products = values.reshape(tile_size, count, width) * queries[:, None]
        scores = rows.biased(rows.over_columns(products.sum(axis=2)), positions)
        scores = _without_negative_zeros(scores)
        return jnp.where((rows.ids(positions) != NO_ROW) & ~jnp.isnan(scores), scores, -jnp.inf)

    scores = lax.map(lambda tile: of_tile(*tile), (tiled(queries), tiled(positions)))
    return scores.reshape(-1, count)[:size]


def _columns_of(pairs: Pairs, groups: Array, group_size: int) -> Array:
    """Where each pair is among the rows of its query's ascending `groups`, or past their end."""
    kept, (wanted, within) = groups.shape[1], jnp.divmod(pairs.ids, group_size)

    def group_at(index: Array) -> Array:
        return groups.at[pairs.queries, index].get(mode="clip")

    def narrow(index: Array, step: Array) -> tuple[Array, None]:
        further = jnp.minimum(index + step, kept - 1)
        return jnp.where(group_at(further) <= wanted, further, index), None

    steps = (1 << np.arange(kept.bit_length(), dtype=np.int32))[::-1]
    index, _ = lax.scan(narrow, jnp.zeros_like(wanted), jnp.asarray(steps))
    is_found = (group_at(index) == wanted) & (pairs.ids != MAX_ROWS)
    return jnp.where(is_found, index * group_size + within, kept * group_size)
