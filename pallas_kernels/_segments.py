"""Reduces segments of gathered rows: the bags of a lookup, or the runs of a sorted gradient.

No team takes more than `chunk` rows of one array. Each whole chunk of a segment, counted from the
segment's start, is first reduced to a row of partial results; whole chunks of those likewise, and
so on. A segment's own team then takes what is left over at each level. So the order of additions
depends on the segment's length alone, and not on where it lies or what else is in the batch.

Chunks do not overlap, so each starts in a different aligned window of `chunk` items, and the
window's number serves as its place. A segment of `length` items at `start` is therefore one of
`length // chunk` items at `start // chunk` on the next level.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl

from jembed._core._kernel_types import NO_ROW, Reduction
from jembed.pallas_kernels._launch import Interpret, launch
from jembed.pallas_kernels._team import FIRST_TILE, Scalar, Team, load_values
from jembed.pallas_kernels._tiling import Tiling

_NO_WINNER = np.int32(-1)


class Terms(NamedTuple):
    """Term p is `weights[p] * values[sources[p]]`, or nothing if its source is NO_ROW.

    With `winners`, it has only the columns where `winners[sources[p]] == positions[p]`.
    """

    values: Array
    sources: Array
    weights: Array | None = None
    winners: Array | None = None
    positions: Array | None = None


class Reduced(NamedTuple):
    """Sums; or maxima, with the position of the first term that has each."""

    values: Any
    winners: Any = None


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Segments:
    """Segment s is the terms from `offsets[s]` to `offsets[s + 1]`. In a kernel, these are refs."""

    terms: Terms
    offsets: Array
    partials: tuple[Reduced, ...]
    """The reduced chunks of the terms, then the reduced chunks of those, and so on."""
    reduction: Reduction = dataclasses.field(metadata={"static": True})


def split_segments(
    terms: Terms, offsets: Array, reduction: Reduction, tiling: Tiling, interpret: Interpret
) -> Segments:
    """Reduces the chunks of long segments. Offsets and sources must be safe to follow."""
    segments = Segments(terms, offsets, (), reduction)
    span = tiling.chunk
    while num_windows := terms.sources.size // span:
        # A chunk that starts in a window covers the window's last term.
        last_terms = lax.iota(np.int32, num_windows) * span + (span - 1)
        owners = jnp.searchsorted(offsets[1:-1], last_terms, side="right", method="scan_unrolled")
        partial = launch(
            _reduce_chunk,
            (segments, owners.astype(np.int32)),
            _result_type(reduction, num_windows, tiling.width, np.dtype(np.float32)),
            name=f"jembed_chunk_{reduction}",
            num_teams=num_windows * tiling.num_tiles,
            tiling=tiling,
            interpret=interpret,
        )
        segments = dataclasses.replace(segments, partials=(*segments.partials, partial))
        span *= tiling.chunk
    return segments


def reduce_segments(
    segments: Segments, dtype: np.dtype, tiling: Tiling, interpret: Interpret
) -> Reduced:
    """One row of `dtype` for each segment; zeros for one with no terms."""
    num_segments = segments.offsets.size - 1

    def kernel(team: Team, index: Array, segments: Segments, out: Reduced) -> None:
        segment, tile = item_and_tile(team, index)
        reduced = reduce_segment(team, segments, extent(team, segments, segment), tile)
        _store(team, out, segment, tile, reduced)

    return launch(
        kernel,
        segments,
        _result_type(segments.reduction, num_segments, tiling.width, dtype),
        name=f"jembed_segment_{segments.reduction}",
        num_teams=num_segments * tiling.num_tiles,
        tiling=tiling,
        interpret=interpret,
    )


def item_and_tile(team: Team, index: Array) -> tuple[Array, Scalar]:
    """A team's work, in a kernel with one team for each tile of each item."""
    if team.tiling.num_tiles == 1:
        return index, FIRST_TILE
    num_tiles = np.int32(team.tiling.num_tiles)
    return lax.div(index, num_tiles), lax.rem(index, num_tiles)


def extent(team: Team, segments: Segments, segment: Array) -> tuple[Array, Array]:
    """Where a segment's terms start, and how many they are."""
    start = team.read(segments.offsets, segment)
    return start, team.read(segments.offsets, segment + 1) - start


def reduce_segment(
    team: Team, segments: Segments, extent: tuple[Array, Array], tile: Scalar
) -> Reduced:
    """One float32 tile of the reduction of the segment with this `extent`."""
    chunk = np.int32(team.tiling.chunk)
    reduced = _empty(team, segments.reduction)
    # Higher levels hold earlier terms, and the first of equal maxima wins.
    for level in reversed(range(len(segments.partials) + 1)):
        start, length = _on_level(team, extent, level)
        left_over = lax.rem(length, chunk)
        first = start + length - left_over
        reduced = _accumulate(team, segments, level, first, left_over, tile, reduced)
    return reduced


def _reduce_chunk(team: Team, index: Array, inputs: tuple[Segments, Array], out: Reduced) -> None:
    segments, owners = inputs
    level, chunk = len(segments.partials), np.int32(team.tiling.chunk)
    window, tile = item_and_tile(team, index)
    start, length = _on_level(team, extent(team, segments, team.read(owners, window)), level)
    skipped = (window - lax.div(start, chunk)) * chunk

    @pl.when(length - skipped >= chunk)
    def _() -> None:
        # This is `chunk`. Given a constant, LLVM unrolls the whole loop and takes every register.
        count = chunk + jnp.minimum(start, np.int32(0))
        empty = _empty(team, segments.reduction)
        reduced = _accumulate(team, segments, level, start + skipped, count, tile, empty)
        _store(team, out, window, tile, reduced)


def _on_level(team: Team, extent: tuple[Array, Array], level: int) -> tuple[Array, Array]:
    span = np.int32(team.tiling.chunk**level)
    return lax.div(extent[0], span), lax.div(extent[1], span)


def _accumulate(
    team: Team,
    segments: Segments,
    level: int,
    first: Array,
    count: Scalar,
    tile: Scalar,
    reduced: Reduced,
) -> Reduced:
    """Takes `count` items of a level into `reduced`, in order, with several loads in flight."""
    in_flight = team.tiling.rows_in_flight
    combine = _add if segments.reduction == "sum" else _keep_larger

    def take_several(state: tuple[Scalar, Reduced]) -> tuple[Scalar, Reduced]:
        done, reduced = state
        places = [(first + done + i, done + i < count) for i in range(in_flight)]
        if level == 0:
            items = _load_terms(team, segments.terms, places, tile)
        else:
            items = [_load_partial(team, segments.partials[level - 1], *p, tile) for p in places]
        return done + in_flight, functools.reduce(combine, items, reduced)

    return lax.while_loop(lambda state: state[0] < count, take_several, (np.int32(0), reduced))[1]


def _load_terms(
    team: Team, terms: Terms, places: list[tuple[Array, Array]], tile: Scalar
) -> list[Reduced]:
    """The terms at these (position, wanted) places, each as the reduction of itself alone."""

    def read_each(ref: Array | None) -> list[Any]:
        return [None if ref is None else team.read(ref, *place) for place in places]

    sources, weights, positions = map(read_each, (terms.sources, terms.weights, terms.positions))
    present = [wanted & (row != NO_ROW) for row, (_, wanted) in zip(sources, places, strict=True)]

    def load_each(ref: Array | None) -> list[Any]:
        return [
            None if ref is None else load_values(team, ref, row, tile, where)
            for row, where in zip(sources, present, strict=True)
        ]

    rows, winners = load_each(terms.values), load_each(terms.winners)
    items, zero = [], np.float32(0)
    for i, (position, _) in enumerate(places):
        values = rows[i].astype(np.float32)
        if terms.weights is not None:
            values *= jnp.where(present[i], weights[i], zero)
        if terms.winners is not None:
            values = jnp.where(winners[i] == positions[i], values, zero)
        items.append(Reduced(values, team.broadcast(jnp.where(present[i], position, _NO_WINNER))))
    return items


def _load_partial(team: Team, partial: Reduced, row: Array, wanted: Array, tile: Scalar) -> Reduced:
    values = team.load(partial.values, row, tile, wanted)
    if partial.winners is None:
        return Reduced(values)
    winners = team.load(partial.winners, row, tile, wanted)
    return Reduced(values, jnp.where(wanted, winners, _NO_WINNER))


def _add(total: Reduced, item: Reduced) -> Reduced:
    return Reduced(total.values + item.values)


def _keep_larger(best: Reduced, item: Reduced) -> Reduced:
    # A NaN beats every number, and nothing beats a NaN.
    larger = ~(item.values <= best.values) & (best.values == best.values)
    wins = (item.winners != _NO_WINNER) & (larger | (best.winners == _NO_WINNER))
    return Reduced(
        jnp.where(wins, item.values, best.values), jnp.where(wins, item.winners, best.winners)
    )


def _empty(team: Team, reduction: Reduction) -> Reduced:
    zeros = team.broadcast(np.float32(0))
    return Reduced(zeros, team.broadcast(_NO_WINNER) if reduction == "max" else None)


def _result_type(reduction: Reduction, num_rows: int, width: int, dtype: np.dtype) -> Reduced:
    winners = jax.ShapeDtypeStruct((num_rows, width), np.int32) if reduction == "max" else None
    return Reduced(jax.ShapeDtypeStruct((num_rows, width), dtype), winners)


def _store(team: Team, out: Reduced, row: Array, tile: Scalar, reduced: Reduced) -> None:
    team.store(out.values, row, tile, reduced.values)
    if out.winners is not None:
        team.store(out.winners, row, tile, reduced.winners)
