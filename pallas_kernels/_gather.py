"""Kernels that read one row for each id: to copy it, or to multiply it with a cotangent."""

import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental import pallas as pl

from jembed._core._kernel_types import IdPolicy
from jembed.pallas_kernels._batch import NO_BAG, Batch
from jembed.pallas_kernels._table_rows import Rows
from jembed.pallas_kernels._tiling import Tiling, lookup_tiling
from jembed.pallas_kernels.teams._launch import TASKS_PER_LAUNCH, Task, launch
from jembed.pallas_kernels.teams._team import NOWHERE, Ref, Team, in_row, item_and_tile, over_tiles


def gather_each(
    tables: Sequence[Array], ids: Sequence[Array], *, policies: Sequence[IdPolicy], interpret: bool
) -> list[Array]:
    tasks, results = [], []
    for table, own, policy in zip(tables, ids, policies, strict=True):
        batch = Batch.of(own, None, policy, None, interpret)
        tiling = lookup_tiling(table.shape[1], table.dtype)
        tasks.append(copy_task(Rows(table), batch, table.dtype, tiling))
    for first in range(0, len(tasks), TASKS_PER_LAUNCH):
        results += launch(tasks[first : first + TASKS_PER_LAUNCH], "jembed_copy", interpret)
    return results


def copy_task(table: Rows, batch: Batch, dtype: np.dtype, tiling: Tiling) -> Task:
    """Its result is `table[ids]`, with zeros for the ids that name no row."""
    rows = jax.ShapeDtypeStruct((batch.num_ids, tiling.width), dtype)
    num_teams = math.ceil(batch.num_ids / tiling.rows_in_flight) * tiling.num_tiles
    return Task(_copy_several, (table, batch), rows, num_teams, tiling, readers=batch.readers)


def _copy_several(team: Team, index: Array, inputs: tuple[Rows, Batch], out: Ref) -> None:
    table, batch = inputs
    group, tile = item_and_tile(team, index)
    first = group * team.tiling.rows_in_flight
    places = [(first + i, first < batch.num_ids - i) for i in range(team.tiling.rows_in_flight)]
    ids = [batch.read_id(team, *place) for place in places]
    found = [table.find(team, each.row, each.is_present) for each in ids]
    loaded = table.load(team, found, tile)
    for values, (position, wanted) in zip(loaded, places, strict=True):
        if values.dtype != out.dtype:
            # There is no conversion between the two 16-bit types.
            values = values.astype(np.float32)
        pl.when(wanted)(functools.partial(team.store, out, position, tile, values))
    bad = [jnp.where(each.is_bad, first + i, NOWHERE) for i, each in enumerate(ids)]
    batch.report_id(team, functools.reduce(jnp.minimum, bad), NO_BAG, tile == 0)


def dots(
    table: Array, rows: Array, by_bag: Array, bags: Array, argmax: Array | None, interpret: bool
) -> Array:
    tiling = lookup_tiling(table.shape[1], table.dtype)
    out = jax.ShapeDtypeStruct(rows.shape, np.float32)
    task = Task(_dot, (table, rows, by_bag, bags, argmax), out, rows.size, tiling)
    return task.run("jembed_dots", interpret)


def _dot(team: Team, position: Array, inputs: tuple, out: Ref) -> None:
    table, rows, by_bag, bags, argmax = inputs
    row, bag = team.read(rows, position), team.read(bags, position)
    wanted = (row >= 0) & (row < table.shape[0]) & (bag >= 0) & (bag < by_bag.shape[0])

    def add_tile(tile: Array, total: Array) -> Array:
        values = team.load(table, row, tile, wanted).astype(np.float32)
        products = values * team.load(by_bag, bag, tile, wanted)
        if argmax is not None:
            has_won = team.load(argmax, bag, tile, wanted) == position
            products = jnp.where(has_won, products, np.float32(0))
        return total + in_row(team, tile, products)

    team.write(out, position, team.sum(over_tiles(team, add_tile, team.broadcast(np.float32(0)))))
