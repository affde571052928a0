"""The cache of a `MappedTable`: finds an update's misses, picks victims, and swaps their rows.

The victims are the least recently updated among a stretch of slots, which is twice as long as the
batch and moves on with each update. So the work follows the batch, and not the cache or the table.
A victim is never in the batch, so no row has two teams. A miss that finds no victim stays on the
host, and is updated there.
"""

import dataclasses
import functools

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl

from jembed._core._kernel_types import NO_ROW, Entries, Window
from jembed._core._mapped_table import CacheUsage, MappedTable
from jembed.pallas_kernels._launch import Crew, Interpret, launch
from jembed.pallas_kernels._table_rows import find_row, store_row
from jembed.pallas_kernels._team import Ref, Team, item_and_tile, over_tiles
from jembed.pallas_kernels._tiling import BUSY_THREADS, choose_tiling

# Ages are sorted as 16-bit keys, in which the best victim is the least.
_FREE, _IN_USE = 0, 2**16 - 1


def admit(table: MappedTable, targets: Array, window: Window, interpret: Interpret) -> MappedTable:
    """Brings a window's rows into the cache. `targets` ascend, and end with those of no row."""
    usage, num_slots = table.usage, table.cache_rows
    assert usage is not None
    targets, clock = targets.astype(np.int32), usage.clock + np.uint32(1)
    is_first = targets != jnp.pad(targets[:-1], (1, 0), constant_values=NO_ROW)
    is_first &= targets < window.num_rows
    rows = jnp.where(is_first, targets, 0) + window.first_row
    slots = table.slot_of_row[rows]
    is_hit, is_miss = is_first & (slots != NO_ROW), is_first & (slots == NO_ROW)
    last_used = usage.last_used.at[jnp.where(is_hit, slots, num_slots)].set(clock, mode="drop")

    most = min(targets.size, num_slots)
    misses_so_far = jnp.cumsum(is_miss, dtype=np.int32)
    places = jnp.where(is_miss, misses_so_far - 1, most)
    missing = jnp.full(most, NO_ROW, np.int32).at[places].set(rows, mode="drop")
    victims = _victims(usage.row_of_slot, last_used, clock, min(2 * most, num_slots))[:most]
    counts = _add(usage.counts, jnp.stack([is_hit.sum(dtype=np.int32), misses_so_far[-1]]))
    # Otherwise XLA may put off a read of the index until after the swap, and copy it for that.
    inputs, counts = lax.optimization_barrier(((missing, victims, clock[None]), counts))

    tiling = choose_tiling("pool", table.shape[1], table.dtype)
    num_teams = min(most, 2 * BUSY_THREADS // tiling.lanes)
    outputs = table.without_usage(), usage.row_of_slot, last_used
    crew = Crew(functools.partial(_swap, num_teams), inputs, outputs, num_teams, tiling)
    ((table, row_of_slot, last_used),) = launch([crew], name="jembed_swap", interpret=interpret)
    return dataclasses.replace(table, usage=CacheUsage(row_of_slot, last_used, clock, counts))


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
    (missing, victims, clock), (table, row_of_slot, last_used) = inputs, outputs

    def read(turn: Array) -> tuple[Array, Array, Array, Array]:
        inside = turn < missing.shape[0]
        row, slot = team.read(missing, turn, inside), team.read(victims, turn, inside)
        return inside & (row != NO_ROW) & (slot != NO_ROW), turn, row, slot

    def swap_one(state: tuple[Array, Array, Array, Array]) -> tuple[Array, Array, Array, Array]:
        _, turn, row, slot = state
        evicted = team.read(row_of_slot, slot)

        def swap_tile(tile: Array, _: None) -> None:
            incoming = team.load(table.rows, row, tile)
            outgoing = team.load(table.cached, slot, tile)
            pl.when(evicted != NO_ROW)(lambda: team.store(table.rows, evicted, tile, outgoing))
            team.store(table.cached, slot, tile, incoming)

        over_tiles(team, swap_tile, None)
        team.write(table.slot_of_row, evicted, jnp.int32(NO_ROW), evicted != NO_ROW)
        team.write(table.slot_of_row, row, slot)
        team.write(row_of_slot, slot, row)
        team.write(last_used, slot, team.read(clock, np.int32(0)))
        return read(turn + num_teams)

    lax.while_loop(lambda state: state[0], swap_one, read(index))


def put_rows(table: MappedTable, entries: Entries, interpret: Interpret) -> MappedTable:
    """Sets distinct targets to their values, wherever they lie."""
    tiling = choose_tiling("pool", table.shape[1], table.dtype)
    inputs = entries.targets, entries.sources, entries.values
    num_teams = entries.targets.size * tiling.num_tiles
    crew = Crew(_put_row, inputs, table.without_usage(), num_teams, tiling)
    (written,) = launch([crew], name="jembed_put", interpret=interpret)
    return dataclasses.replace(written, usage=table.usage)


def _put_row(team: Team, index: Array, inputs: tuple[Ref, Ref, Ref], table: MappedTable) -> None:
    targets, sources, values = inputs
    entry, tile = item_and_tile(team, index)
    row, source = team.read(targets, entry), team.read(sources, entry)

    @pl.when((row >= 0) & (row < table.shape[0]) & (source >= 0) & (source < values.shape[0]))
    def _() -> None:
        store_row(team, table, find_row(team, table, row), tile, team.load(values, source, tile))
