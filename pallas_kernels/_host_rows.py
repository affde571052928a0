"""Moves a batch's rows between a `MappedTable` in the host's memory and the device.

A row that the cache lacks is staged on the device once, for a trained lookup and its update alike:
each asks for it, and XLA merges the two. A launch that writes to the host has no other result,
since before jax 0.12.1 XLA takes all the results of such a launch to be on the host.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl

from jembed._core._entries import shift
from jembed._core._kernel_types import NO_ROW, Entries, IdPolicy, RowState
from jembed._core._mapped_table import MappedTable
from jembed._kernels._xla_kernels import take
from jembed.pallas_kernels._cache import admit
from jembed.pallas_kernels._deal import deal
from jembed.pallas_kernels._table_rows import Rows
from jembed.pallas_kernels._tiling import lookup_tiling
from jembed.pallas_kernels._update import Update
from jembed.pallas_kernels.teams._launch import Task
from jembed.pallas_kernels.teams._team import Ref, Team, item_and_tile


class _Staged(NamedTuple):
    values: Array
    missing: Array
    """Their rows: distinct, ascending, and then NO_ROW."""
    places: Array
    """Where each of the batch's rows is among them, or NO_ROW."""


def rows_of(table: MappedTable) -> Rows:
    return Rows(table.rows, table.cached, table.slot_of_row)


def _slots_of(table: Rows, rows: Array) -> Array:
    if table.cached is None:
        return jnp.full_like(rows, NO_ROW)
    return jnp.where(rows == NO_ROW, NO_ROW, take(table.slot_of_row, rows))


# Kernels that are traced twice differ in their debug information, and XLA would not merge those.
@functools.partial(jax.jit, static_argnums=2)
def _stage(table: Rows, rows: Array, interpret: bool) -> _Staged:
    num_rows = table.array.shape[0]
    absent = jnp.where(_slots_of(table, rows) == NO_ROW, rows, NO_ROW)
    size = min(rows.size, num_rows)
    dealt = deal(absent, num_owners=1, rows_each=num_rows, bucket_size=size, interpret=interpret)
    return _Staged(_fetch(table.array, dealt.places, interpret), dealt.places, dealt.slots)


def stage(table: MappedTable, rows: Array, interpret: bool) -> tuple[Any, Array, IdPolicy]:
    """What to give `pool` in place of a table that is about to be updated, and of its rows."""
    values, missing, places = _stage(rows_of(table), shift(rows, 0, table.shape[0]), interpret)
    if table.cached is None:
        return values, places, IdPolicy(missing.size)
    # After the staged rows, each position has an id of its own that leads to its slot.
    slots = _slots_of(rows_of(table), shift(rows, 0, table.shape[0]))
    ids = jnp.where(slots == NO_ROW, places, missing.size + lax.iota(np.int32, rows.size))
    index = jnp.pad(slots, (missing.size, 0), constant_values=NO_ROW)
    return MappedTable(values, table.cached, index), ids, IdPolicy(index.size)


def staged_update(
    update: Update, table: MappedTable, slots: RowState, targets: Array, interpret: bool
) -> tuple[MappedTable, RowState]:
    """Applies `update` to copies on the device, and writes those of the host's rows back.

    The copy of a slot of the table's size has a row's state at the start of the row's run.
    """
    values, missing, _ = _stage(rows_of(table), shift(targets, *update.window), interpret)
    touched = jnp.where(update.runs.starts(), update.runs.targets.astype(np.int32), NO_ROW)

    own, usage, leaving = rows_of(table)._replace(array=values), table.usage, missing
    if usage is not None:
        own, usage, leaving = admit(own, usage, missing, shift(touched, *update.window), interpret)
    staged = tuple(slot if slot.ndim == 1 else _fetch(slot, touched, interpret) for slot in slots)
    own, staged = dataclasses.replace(update, missing=missing).apply(own, staged, interpret)

    rows = _put(table.rows, leaving, own.array, None, interpret)
    return MappedTable(rows, own.cached, own.slot_of_row, usage), tuple(
        new if old.ndim == 1 else _put(old, touched, new, None, interpret)
        for old, new in zip(slots, staged, strict=True)
    )


def put_rows(table: MappedTable, entries: Entries, interpret: bool) -> MappedTable:
    """Sets distinct targets to their values, wherever they lie."""
    targets, given = shift(entries.targets, 0, table.shape[0]), (entries.values, entries.sources)
    slots = _slots_of(rows_of(table), targets)
    rows = _put(table.rows, jnp.where(slots == NO_ROW, targets, NO_ROW), *given, interpret)
    cached = None if table.cached is None else _put(table.cached, slots, *given, interpret)
    return dataclasses.replace(table, rows=rows, cached=cached)


def _fetch(array: Array, rows: Array, interpret: bool) -> Array:
    """`array[rows]`, with anything for NO_ROW."""
    fetched = jax.ShapeDtypeStruct((rows.size, array.shape[1]), array.dtype)
    return _put(fetched, None, array, rows, interpret, name="jembed_fetch")


def _put(
    into: Any, targets: Any, values: Array, sources: Any, interpret: bool, name: str = "jembed_put"
) -> Array:
    """Sets `into[targets]` to `values[sources]`. None stands for 0, 1, 2 and so on."""
    tiling = lookup_tiling(into.shape[1], into.dtype)
    num_teams = (sources if targets is None else targets).size * tiling.num_tiles
    task = Task(_put_row, (targets, sources, values), into, num_teams, tiling)
    return task.run(name, interpret)


def _put_row(team: Team, index: Array, inputs: tuple[Any, Any, Ref], into: Ref) -> None:
    *indices, values = inputs
    entry, tile = item_and_tile(team, index)
    row, source = (entry if each is None else team.read(each, entry) for each in indices)

    @pl.when((row >= 0) & (row < into.shape[0]) & (source >= 0) & (source < values.shape[0]))
    def _() -> None:
        team.store(into, row, tile, team.load(values, source, tile))
