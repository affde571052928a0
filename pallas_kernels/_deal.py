"""Deals sorted rows to their owners' buckets, with a thread for each row and for each slot."""

import functools
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jembed._core._kernel_types import NO_ROW, Buckets
from jembed._kernels._xla_kernels import rank_rows
from jembed.pallas_kernels._tiling import THREAD
from jembed.pallas_kernels.teams._launch import Task, int32s, launch
from jembed.pallas_kernels.teams._team import Ref, Team, first_true


class _Sizes(NamedTuple):
    num_owners: Any
    rows_each: Any
    bucket: Any


def deal(
    rows: Array, *, num_owners: int, rows_each: int, bucket_size: int, interpret: bool
) -> Buckets:
    keys, order, ranks = inputs = rank_rows(rows, num_owners * rows_each)
    sizes = _Sizes._make(map(np.int32, (num_owners, rows_each, bucket_size)))
    find, fill = functools.partial(_find_slot, sizes), functools.partial(_fill_slot, sizes)
    num_slots = num_owners * bucket_size
    by_slot = [int32s(num_slots), int32s(num_owners), int32s(num_slots + 1)]
    tasks = [
        Task(find, inputs, int32s(rows.size), rows.size, THREAD),
        # Each bucket has one more thread, for the first row that does not fit.
        Task(fill, (keys, ranks), by_slot, num_slots + num_owners, THREAD),
    ]
    slots, (places, left_out, offsets) = launch(tasks, "jembed_deal", interpret)
    return Buckets(places, left_out, slots, order, offsets)


def _first_from(team: Team, keys: Ref, row: Array) -> Array:
    """The position of the first key that is at least `row`."""
    end = np.int32(keys.shape[0])
    return first_true(team, lambda *at: team.read(keys, *at) >= row, np.int32(0), end)


def _find_slot(sizes: _Sizes, team: Team, position: Array, inputs: tuple, slots: Ref) -> None:
    keys, order, ranks = inputs
    owner = lax.div(team.read(keys, position), sizes.rows_each)
    start = _first_from(team, keys, owner * sizes.rows_each)
    turn = team.read(ranks, position) - team.read(ranks, start)
    fits = (owner < sizes.num_owners) & (turn < sizes.bucket)
    slot = jnp.where(fits, owner * sizes.bucket + turn, np.int32(NO_ROW))
    team.write(slots, team.read(order, position), slot)


def _fill_slot(sizes: _Sizes, team: Team, index: Array, inputs: tuple, out: list[Ref]) -> None:
    (keys, ranks), (places, left_out, offsets) = inputs, out
    owner, turn = lax.div(index, sizes.bucket + 1), lax.rem(index, sizes.bucket + 1)
    first_row = owner * sizes.rows_each
    start, end = (_first_from(team, keys, row) for row in (first_row, first_row + sizes.rows_each))
    rank = team.read(ranks, start, start < end) + turn
    position = first_true(team, lambda *at: team.read(ranks, *at) >= rank, start, end)
    is_row, is_slot, slot = position < end, turn < sizes.bucket, index - owner
    place = team.read(keys, position, is_row) - first_row
    team.write(places, slot, jnp.where(is_row, place, np.int32(NO_ROW)), is_slot)
    team.write(left_out, owner, jnp.where(is_row, place, sizes.rows_each), ~is_slot)
    team.write(offsets, slot, position, is_slot | (owner == sizes.num_owners - 1))
