"""Pooled lookups: a team reduces one bag.

Each whole chunk of a long bag, counted from the bag's start, is reduced by a team of the launch
before. So the order of additions depends on a bag's length alone, and not on where it lies or on
what else is in the batch. Chunks do not overlap, so each starts in a different aligned window of
`chunk` ids, and the window's number serves as the place of its result.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl

from jembed._core._kernel_types import AVERAGES, Codec, IdPolicy, Pooled, Reduction
from jembed._ids._bad_ids import mask_invalid_ids
from jembed._kernels._averages import divide
from jembed._kernels._xla_kernels import count_rows
from jembed.pallas_kernels import _reduced
from jembed.pallas_kernels._batch import Batch
from jembed.pallas_kernels._gather import copy_task
from jembed.pallas_kernels._reduced import NO_ARGMAX, Reduced
from jembed.pallas_kernels._table_rows import Rows
from jembed.pallas_kernels._tiling import Tiling, lookup_tiling
from jembed.pallas_kernels.teams._launch import Task, launch
from jembed.pallas_kernels.teams._team import Scalar, Team, item_and_tile

Places = list[tuple[Array, Array]]
"""Positions, each with whether it is wanted."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Lookup:
    """In a kernel, the arrays are refs."""

    table: Rows
    batch: Batch
    weights: Any
    reduction: Reduction = dataclasses.field(metadata={"static": True})
    features: int = dataclasses.field(metadata={"static": True})
    chunks: Reduced | None = None

    @property
    def needs(self) -> Reduced:
        """Which fields its reductions have."""
        weighs = self.reduction in AVERAGES and self.weights is not None
        return Reduced(
            True, self.reduction == "max", True, bool(self.batch.readers), weighs, weighs
        )

    def join(self, earlier: Reduced, later: Reduced) -> Reduced:
        return _reduced.join(earlier, later, squared=self.reduction == "sqrtn")


def pool(
    table: Rows,
    ids: Array,
    offsets: Array | None,
    weights: Array | None,
    *,
    policy: IdPolicy,
    reduction: Reduction,
    dtype: np.dtype,
    codec: Codec | None = None,
    features: int = 1,
    bag_size: int | None = None,
    interpret: bool,
) -> Pooled:
    if codec is not None:
        codec.check(table.array)
    width = codec.width if codec else table.array.shape[1]
    ids_in_a_bag = math.inf if offsets is None else ids.size / (offsets.size - 1)
    tiling = lookup_tiling(width, table.array.dtype, codec, ids_in_a_bag)
    # A row that may lie in two places needs registers for both, and so do codes and their argmax.
    if table.cached is not None or (codec and reduction == "max"):
        tiling = dataclasses.replace(tiling, rows_in_flight=max(1, tiling.rows_in_flight // 2))
    batch = Batch.of(ids, offsets, policy, bag_size, interpret)
    if offsets is not None:
        lookup = Lookup(table, batch, weights, reduction, features)
        return _pool_bags(lookup, dtype, tiling, interpret)
    values = copy_task(table, batch, dtype, tiling).run("jembed_copy", interpret)
    rows, _, _ = mask_invalid_ids(jnp, ids, None, policy)
    return Pooled(values, count_rows(rows, None), None)


def _pool_bags(lookup: Lookup, dtype: np.dtype, tiling: Tiling, interpret: bool) -> Pooled:
    lookup = _with_survey_and_chunks(lookup, tiling, interpret)
    num_bags = lookup.batch.num_bags
    needs = lookup.needs._replace(first_bad=False)
    task = Task(
        _pool_bag, lookup, _reduced.array_types(needs, num_bags, tiling.width, dtype),
        num_bags * tiling.num_tiles, tiling,
        prepare=lambda warp, own: dataclasses.replace(own, batch=own.batch.checked(warp)),
        readers=lookup.batch.readers,
    )  # fmt: skip
    pooled = task.run(f"jembed_pool_{lookup.reduction}", interpret)
    scales = None if pooled.scale is None else lax.bitcast_convert_type(pooled.scale, np.float32)
    return Pooled(pooled.values, pooled.count, pooled.argmax, scales, pooled.weight)


def _with_survey_and_chunks(lookup: Lookup, tiling: Tiling, interpret: bool) -> Lookup:
    batch = lookup.batch
    surveyors, chunkers = batch.survey_tasks(), []
    if (batch.bag_size or batch.num_ids) >= tiling.chunk:
        count = batch.num_ids // tiling.chunk
        chunks = _reduced.array_types(lookup.needs, count, tiling.width, np.dtype(np.float32))
        chunkers.append(Task(_reduce_chunk, lookup, chunks, count * tiling.num_tiles, tiling))
    results = launch(surveyors + chunkers, "jembed_long_bags", interpret)
    batch = dataclasses.replace(batch, survey=results[0] if surveyors else None)
    return dataclasses.replace(lookup, batch=batch, chunks=results[-1] if chunkers else None)


def _reduce_chunk(team: Team, index: Array, lookup: Lookup, out: Reduced) -> None:
    batch, chunk = lookup.batch, np.int32(team.tiling.chunk)
    window, tile = item_and_tile(team, index)
    # A chunk that starts in a window covers the window's last id.
    bag = jnp.minimum(batch.bag_at(team, window * chunk + (chunk - 1)), batch.num_bags - 1)
    start, length = batch.extent(team, bag)
    skipped = (window - lax.div(start, chunk)) * chunk

    @pl.when((skipped >= 0) & (length - skipped >= chunk))
    def _() -> None:
        # This is `chunk`. Given a constant, LLVM unrolls the whole loop and takes every register.
        count = team.opaque(chunk)
        reduced = _reduce_ids(team, lookup, start + skipped, count, tile)
        _reduced.store(team, out, window, tile, reduced)


def _pool_bag(team: Team, index: Array, lookup: Lookup, out: Reduced) -> None:
    batch = lookup.batch
    bag, tile = item_and_tile(team, index)
    start, length = batch.extent(team, bag)
    reduce = _reduce_ids if lookup.chunks is None else _reduce_long_bag
    reduced = reduce(team, lookup, start, length, tile)
    if lookup.reduction in AVERAGES:
        total = reduced.count.astype(np.float32) if reduced.weight is None else reduced.weight
        values = divide(reduced.values, total, lookup.reduction == "sqrtn")
        reduced = reduced._replace(values=values)
    row = bag
    if lookup.features > 1:
        batch_size = np.int32(batch.num_bags // lookup.features)
        row = lax.rem(bag, batch_size) * lookup.features + lax.div(bag, batch_size)
    _reduced.store(team, out, row, tile, reduced)
    batch.report_id(team, reduced.first_bad, bag, tile == 0)
    batch.report_offset(team, index == 0)


def _reduce_long_bag(
    team: Team, lookup: Lookup, start: Array, length: Array, tile: Scalar
) -> Reduced:
    """Joins up to `chunk` chunks at a time, so that no float32 sum gets too many terms."""
    chunk = np.int32(team.tiling.chunk)

    def take_part(state: tuple[Scalar, Reduced]) -> tuple[Scalar, Reduced]:
        done, total = state
        num_chunks = jnp.minimum(lax.div(length - done, chunk), chunk)
        num_ids = jnp.minimum(length - done, chunk)
        # Among bad offsets, a chunk's team may not have found its bag.
        takes_chunks = (num_chunks > 0) & lookup.batch.has_good_offsets
        part = lax.cond(
            takes_chunks,
            lambda: _join_chunks(team, lookup, lax.div(start + done, chunk), num_chunks, tile),
            lambda: _reduce_ids(team, lookup, start + done, num_ids, tile),
        )
        return done + jnp.where(takes_chunks, num_chunks * chunk, num_ids), lookup.join(total, part)

    nothing = np.int32(0), _reduced.empty(team, lookup.needs)
    return lax.while_loop(lambda state: state[0] < length, take_part, nothing)[1]


def _join_chunks(team: Team, lookup: Lookup, first: Array, count: Array, tile: Scalar) -> Reduced:
    def take(total: Reduced, places: Places) -> Reduced:
        assert lookup.chunks is not None
        chunks = [_reduced.load(team, lookup.chunks, row, tile, wanted) for row, wanted in places]
        return functools.reduce(lookup.join, chunks, total)

    # Every bag pays for the registers of this loop, so it has fewer rows in flight.
    in_flight = max(1, team.tiling.rows_in_flight // 2)
    return _fold(take, _reduced.empty(team, lookup.needs), first, count, in_flight)


def _reduce_ids(team: Team, lookup: Lookup, first: Array, count: Array, tile: Scalar) -> Reduced:
    def take(total: Reduced, places: Places) -> Reduced:
        ids = [lookup.batch.read_id(team, *place) for place in places]
        weights = [
            None if lookup.weights is None else team.read(lookup.weights, *place)
            for place in places
        ]
        for (position, _), each in zip(places, ids, strict=True):
            total = _reduced.with_id(total, position, each.is_present, each.is_bad)
        found = [lookup.table.find(team, each.row, each.is_present) for each in ids]
        rows = lookup.table.load(team, found, tile)
        for (position, _), each, weight, row in zip(places, ids, weights, rows, strict=True):
            values = row.astype(np.float32)
            if weight is not None:
                weight = jnp.where(each.is_present, weight, np.float32(0))
                if total.scale is not None:
                    weight *= _reduced.inverse(total.scale)
                    term = weight * weight if lookup.reduction == "sqrtn" else weight
                    total = total._replace(weight=total.weight + term)
                values *= weight
            argmax = team.broadcast(jnp.where(each.is_present, position, NO_ARGMAX))
            total = _reduced.with_values(total, values, argmax)
        return total

    nothing = _reduced.empty(team, lookup.needs)
    if nothing.scale is not None:
        nothing = nothing._replace(scale=_scale_of_weights(team, lookup, first, count))
    return _fold(take, nothing, first, count, team.tiling.rows_in_flight)


def _scale_of_weights(team: Team, lookup: Lookup, first: Array, count: Array) -> Array:
    def negated_exponent(turn: Array, wanted: Scalar) -> Array:
        is_present = lookup.batch.read_id(team, first + turn, wanted).is_present
        bits = _reduced.exponent_bits(team.read(lookup.weights, first + turn, wanted))
        return jnp.where(is_present, -bits, np.int32(0))

    return _reduced.scale_for(-team.least(count, negated_exponent))


def _fold(
    take: Callable[[Reduced, Places], Reduced],
    total: Reduced,
    first: Array,
    count: Array,
    step: int,
) -> Reduced:
    """Takes `count` places from `first` on into `total`, in order and `step` at a time."""
    end = first + count

    def take_several(state: tuple[Array, Reduced]) -> tuple[Array, Reduced]:
        left, total = state
        return left - step, take(total, [(end - left + i, left > i) for i in range(step)])

    return lax.while_loop(lambda state: state[0] > 0, take_several, (count, total))[1]
