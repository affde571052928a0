"""Lookups without pooling: one row for each id."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental import pallas as pl

from jembed.pallas_kernels._batch import NO_BAG, Batch
from jembed.pallas_kernels._launch import Task
from jembed.pallas_kernels._table_rows import find_row, load_rows
from jembed.pallas_kernels._team import NOWHERE, Ref, Team, item_and_tile
from jembed.pallas_kernels._tiling import Tiling


def copy_task(table: Array, batch: Batch, dtype: np.dtype, tiling: Tiling) -> Task:
    """Its result is `table[ids]`, with zeros for the ids that name no row."""
    rows = jax.ShapeDtypeStruct((batch.num_ids, tiling.width), dtype)
    num_teams = math.ceil(batch.num_ids / tiling.rows_in_flight) * tiling.num_tiles
    return Task(_copy_several, (table, batch), rows, num_teams, tiling, readers=batch.readers)


def _copy_several(team: Team, index: Array, inputs: tuple[Ref, Batch], out: Ref) -> None:
    table, batch = inputs
    group, tile = item_and_tile(team, index)
    first = group * team.tiling.rows_in_flight
    places = [(first + i, first < batch.num_ids - i) for i in range(team.tiling.rows_in_flight)]
    ids = [batch.read_id(team, *place) for place in places]
    found = [find_row(team, table, each.row, each.is_present) for each in ids]
    loaded = load_rows(team, table, found, tile)
    for values, (position, wanted) in zip(loaded, places, strict=True):
        if values.dtype != out.dtype:
            # There is no conversion between the two 16-bit types.
            values = values.astype(np.float32)
        pl.when(wanted)(functools.partial(team.store, out, position, tile, values))
    bad = [jnp.where(each.is_bad, first + i, NOWHERE) for i, each in enumerate(ids)]
    batch.report_id(team, functools.reduce(jnp.minimum, bad), NO_BAG, tile == 0)
