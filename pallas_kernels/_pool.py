"""Lookups: pooled bags, and one row for each id."""

import functools
import math

import jax
import numpy as np
from jax import Array
from jax.experimental import pallas as pl

from jembed._core._kernel_types import NO_ROW, Reduction
from jembed.pallas_kernels._launch import Interpret, launch
from jembed.pallas_kernels._segments import (
    Reduced,
    Terms,
    item_and_tile,
    reduce_segments,
    split_segments,
)
from jembed.pallas_kernels._team import Ref, Team, load_values
from jembed.pallas_kernels._tiling import Tiling


def pool_rows(
    table: Array,
    rows: Array,
    offsets: Array,
    weights: Array | None,
    reduction: Reduction,
    dtype: np.dtype,
    tiling: Tiling,
    interpret: Interpret,
) -> Reduced:
    """Reduces each bag of screened `rows`."""
    segments = split_segments(Terms(table, rows, weights), offsets, reduction, tiling, interpret)
    return reduce_segments(segments, dtype, tiling, interpret)


def copy_rows(
    table: Array, rows: Array, dtype: np.dtype, tiling: Tiling, interpret: Interpret
) -> Array:
    """`table[rows]` for screened `rows`, with zeros for NO_ROW."""
    return launch(
        _copy_several,
        (table, rows),
        jax.ShapeDtypeStruct((rows.size, tiling.width), dtype),
        name="jembed_copy",
        num_teams=math.ceil(rows.size / tiling.rows_in_flight) * tiling.num_tiles,
        tiling=tiling,
        interpret=interpret,
    )


def _copy_several(team: Team, index: Array, inputs: tuple[Ref, Ref], out: Ref) -> None:
    table, rows = inputs
    group, tile = item_and_tile(team, index)
    first = group * team.tiling.rows_in_flight
    places = [(first + i, first < rows.shape[0] - i) for i in range(team.tiling.rows_in_flight)]
    sources = [team.read(rows, *place) for place in places]
    loaded = [
        load_values(team, table, row, tile, wanted & (row != NO_ROW))
        for row, (_, wanted) in zip(sources, places, strict=True)
    ]
    for values, (position, wanted) in zip(loaded, places, strict=True):
        if values.dtype != out.dtype:
            # There is no conversion between the two 16-bit types.
            values = values.astype(np.float32)
        pl.when(wanted)(functools.partial(team.store, out, position, tile, values))
