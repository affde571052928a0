"""Moves a batch's rows between a `MappedTable` in the host's memory and the device.

A row that the cache lacks is staged on the device once, for a trained lookup and its update alike:
each asks for it, and XLA merges the two. A launch that writes to the host has no other result,
since before jax 0.12.1 XLA takes all the results of such a launch to be on the host.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl

from jembed._core._entries import shift
from jembed._core._kernel_types import NO_ROW, Entries, RowState, Window
from jembed._core._mapped_table import MappedTable
from jembed._kernels._xla_kernels import take
from jembed.pallas_kernels._cache import admit
from jembed.pallas_kernels._deal import deal_rows
from jembed.pallas_kernels._launch import Task, launch
from jembed.pallas_kernels._team import Ref, Team, item_and_tile
from jembed.pallas_kernels._tiling import lookup_tiling


class _Staged(NamedTuple):
    values: Array
    missing: Array
    """Their rows: distinct, ascending, and then NO_ROW."""
    places: Array
    """Where each of the batch's rows is among them, or NO_ROW."""


def _slots_of(table: MappedTable, rows: Array) -> Array:
    if table.cached is None:
        return jnp.full_like(rows, NO_ROW)
    return jnp.where(rows == NO_ROW, NO_ROW, take(table.slot_of_row, rows))


# Kernels that are traced twice differ in their debug information, and XLA would not merge those.
@functools.partial(jax.jit, static_argnums=2)
def _stage(table: MappedTable, rows: Array, interpret: bool) -> _Staged:
    num_rows = table.shape[0]
    absent = jnp.where(_slots_of(table, rows) == NO_ROW, rows, NO_ROW)
    dealt = deal_rows(absent, 1, num_rows, min(rows.size, num_rows), interpret)
    return _Staged(_fetch(table.rows, dealt.places, interpret), dealt.places, dealt.slots)


def staged_lookup(table: MappedTable, rows: Array, interpret: bool) -> tuple[Any, Array, int]:
    """A table on the device that has these `rows`, their ids in it, and its number of ids."""
    values, missing, places = _stage(
        table.without_usage(), shift(rows, 0, table.shape[0]), interpret
    )
    if table.cached is None:
        return values, places, missing.size
    # After the staged rows, each position has an id of its own that leads to its slot.
    slots = _slots_of(table, shift(rows, 0, table.shape[0]))
    ids = jnp.where(slots == NO_ROW, places, missing.size + lax.iota(np.int32, rows.size))
    index = jnp.pad(slots, (missing.size, 0), constant_values=NO_ROW)
    return MappedTable(values, table.cached, index), ids, index.size


def staged_update(
    update: Callable[[MappedTable, RowState, Array], tuple[MappedTable, RowState]],
    table: MappedTable,
    slots: RowState,
    targets: Array,
    sorted_targets: Array,
    window: Window,
    interpret: bool,
) -> tuple[MappedTable, RowState]:
    """Runs `update(table, slots, missing)` on the device's arrays, and writes the host's back.

    That table's `rows` are the `missing` ones. A slot of the table's size has a row's state at
    the row's first position among the `sorted_targets`.
    """
    values, missing, _ = _stage(table.without_usage(), shift(targets, *window), interpret)
    ascending = sorted_targets.astype(np.int32)
    is_first = ascending != jnp.pad(ascending[:-1], (1, 0), constant_values=NO_ROW)
    touched = jnp.where(is_first & (ascending < window.num_rows), ascending, NO_ROW)

    own, leaving = dataclasses.replace(table, rows=values), missing
    if table.cached is not None:
        own, leaving = admit(own, missing, shift(touched, *window), interpret)
    staged = tuple(slot if slot.ndim == 1 else _fetch(slot, touched, interpret) for slot in slots)
    stepped, staged = update(own.without_usage(), staged, missing)

    rows = _put(table.rows, leaving, stepped.rows, None, interpret)
    return dataclasses.replace(stepped, rows=rows, usage=own.usage), tuple(
        new if old.ndim == 1 else _put(old, touched, new, None, interpret)
        for old, new in zip(slots, staged, strict=True)
    )


def put_rows(table: MappedTable, entries: Entries, interpret: bool) -> MappedTable:
    """Sets distinct targets to their values, wherever they lie."""
    targets, given = shift(entries.targets, 0, table.shape[0]), (entries.values, entries.sources)
    slots = _slots_of(table, targets)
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
    return launch([task], name=name, interpret=interpret)[0]


def _put_row(team: Team, index: Array, inputs: tuple[Any, Any, Ref], into: Ref) -> None:
    *indices, values = inputs
    entry, tile = item_and_tile(team, index)
    row, source = (entry if each is None else team.read(each, entry) for each in indices)

    @pl.when((row >= 0) & (row < into.shape[0]) & (source >= 0) & (source < values.shape[0]))
    def _() -> None:
        team.store(into, row, tile, team.load(values, source, tile))
