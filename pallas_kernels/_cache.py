"""The cache of a `MappedTable`: picks victims for an update's misses, and swaps their rows.

The victims are the least recently updated among a stretch of slots, which is twice as long as the
batch and moves on with each update. So the work follows the batch, and not the cache or the table.
A victim is never in the batch, so no row has two teams. A miss that finds no victim stays staged.
"""

import functools

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jembed._core._kernel_types import NO_ROW
from jembed._core._mapped_table import CacheUsage
from jembed._kernels._xla_kernels import take
from jembed.pallas_kernels._table_rows import Rows
from jembed.pallas_kernels._tiling import BUSY_THREADS, lookup_tiling
from jembed.pallas_kernels.teams._launch import Task
from jembed.pallas_kernels.teams._team import Team, over_tiles

# Ages are sorted as 16-bit keys, in which the best victim is the least.
_FREE, _IN_USE = 0, 2**16 - 1


def admit(
    table: Rows, usage: CacheUsage, missing: Array, touched: Array, interpret: bool
) -> tuple[Rows, CacheUsage, Array]:
    """Swaps the `missing` rows, which `table.array` holds, with victims in the cache.

    `touched` has each of the batch's rows once, among NO_ROW. The last result says which row of
    the host's each of the new `table.array` is.
    """
    num_slots, width = table.cached.shape
    slots, clock = take(table.slot_of_row, touched), usage.clock.reshape(()) + np.uint32(1)
    is_hit, is_miss = ((touched != NO_ROW) & each for each in (slots != NO_ROW, slots == NO_ROW))
    last_used = usage.last_used.at[jnp.where(is_hit, slots, num_slots)].set(clock, mode="drop")

    most = min(missing.size, num_slots)
    victims = _victims(usage.row_of_slot, last_used, clock, min(2 * most, num_slots))[:most]
    counts = _add(usage.counts, jnp.stack([is_hit, is_miss]).sum(axis=1, dtype=np.int32))
    # Otherwise XLA may put off a read of the index until after the swap, and copy it for that.
    inputs, counts = lax.optimization_barrier(((missing, victims, clock[None]), counts))

    tiling = lookup_tiling(width, table.cached.dtype)
    num_teams = min(most, 2 * BUSY_THREADS // tiling.lanes)
    outputs = table, usage.row_of_slot, last_used, missing
    task = Task(functools.partial(_swap, num_teams), inputs, outputs, num_teams, tiling)
    table, rows, last_used, leaving = task.run("jembed_swap", interpret)
    return table, CacheUsage(rows, last_used, clock.reshape(usage.clock.shape), counts), leaving


def _victims(row_of_slot: Array, last_used: Array, clock: Array, count: int) -> Array:
    """A stretch of `count` slots, the best victim first, with NO_ROW for those in the batch."""
    num_slots = np.uint32(row_of_slot.size)
    start = lax.rem(clock * np.uint32(count), num_slots)
    slots = lax.rem(start + lax.iota(np.uint32, count), num_slots).astype(np.int32)
    ages = jnp.minimum(clock - last_used[slots], np.uint32(_IN_USE - 1))
    keys = jnp.where(row_of_slot[slots] == NO_ROW, _FREE, _IN_USE - ages).astype(np.uint16)
    keys, slots = lax.sort((keys, slots), num_keys=1)
    return jnp.where(keys == _IN_USE, NO_ROW, slots)


def _add(counts: Array, more: Array) -> Array:
    low = counts[0] + more.astype(np.uint32)
    return jnp.stack([low, counts[1] + (low < counts[0]).astype(np.uint32)])


def _swap(num_teams: int, team: Team, index: Array, inputs: tuple, outputs: tuple) -> None:
    (missing, victims, clock), (table, row_of_slot, last_used, leaving) = inputs, outputs

    def read(turn: Array) -> tuple[Array, Array, Array, Array]:
        inside = turn < victims.shape[0]
        row, slot = team.read(missing, turn, inside), team.read(victims, turn, inside)
        return inside & (row != NO_ROW) & (slot != NO_ROW), turn, row, slot

    def swap_one(state: tuple[Array, Array, Array, Array]) -> tuple[Array, Array, Array, Array]:
        _, turn, row, slot = state
        evicted = team.read(row_of_slot, slot)

        def swap_tile(tile: Array, _: None) -> None:
            incoming = team.load(table.array, turn, tile)
            team.store(table.array, turn, tile, team.load(table.cached, slot, tile))
            team.store(table.cached, slot, tile, incoming)

        over_tiles(team, swap_tile, None)
        team.write(table.slot_of_row, evicted, jnp.int32(NO_ROW), evicted != NO_ROW)
        team.write(table.slot_of_row, row, slot)
        team.write(row_of_slot, slot, row)
        team.write(leaving, turn, evicted)
        team.write(last_used, slot, team.read(clock, np.int32(0)))
        return read(turn + num_teams)

    lax.while_loop(lambda state: state[0], swap_one, read(index))
