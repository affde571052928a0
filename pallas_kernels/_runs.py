"""A table's gradient, as sorted runs of entries with the same target."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl

from jembed._core._kernel_types import NO_ROW, Entries
from jembed._kernels._xla_kernels import put, sort_entries
from jembed.pallas_kernels._launch import Interpret, launch
from jembed.pallas_kernels._segments import (
    Segments,
    Terms,
    extent,
    item_and_tile,
    reduce_segment,
    reduce_segments,
    split_segments,
)
from jembed.pallas_kernels._team import Ref, Team
from jembed.pallas_kernels._tiling import Tiling, choose_tiling


class Runs(NamedTuple):
    """The distinct targets in ascending order, padded with NO_ROW, and a segment for each."""

    rows: Array
    segments: Segments


def find_runs(entries: Entries, num_rows: int, tiling: Tiling, interpret: Interpret) -> Runs:
    """Sorts `entries` into `min(N, num_rows)` runs, of which the last may be empty."""
    targets, order = sort_entries(entries, num_rows)
    size = min(targets.size, num_rows)
    valid = targets < num_rows
    starts_run = valid & (targets != jnp.pad(targets[:-1], (1, 0), constant_values=NO_ROW))
    run = jnp.where(starts_run, jnp.cumsum(starts_run, dtype=np.int32) - 1, NO_ROW)
    rows = put(jnp.full(size, NO_ROW, np.int32), run, targets)
    # Entries that take no part are sorted last, past the end of every run.
    end = jnp.sum(valid, dtype=np.int32)
    offsets = put(jnp.full(size + 1, end), run, lax.iota(np.int32, targets.size))
    terms = Terms(
        entries.values,
        entries.sources[order],
        None if entries.weights is None else entries.weights[order],
        entries.winners,
        None if entries.winners is None else order,
    )
    return Runs(rows, split_segments(terms, offsets, "sum", tiling, interpret))


def sum_runs(entries: Entries, num_rows: int, interpret: Interpret) -> tuple[Array, Array]:
    """The distinct targets and their float32 sums."""
    tiling = choose_tiling("gradient", entries.values.shape[1], entries.values.dtype)
    rows, segments = find_runs(entries, num_rows, tiling, interpret)
    return rows, reduce_segments(segments, np.dtype(np.float32), tiling, interpret).values


def scatter_runs(entries: Entries, num_rows: int, dtype: np.dtype, interpret: Interpret) -> Array:
    """Zeros, with each run's sum in its target's row."""
    tiling = choose_tiling("gradient", entries.values.shape[1], entries.values.dtype)
    runs = find_runs(entries, num_rows, tiling, interpret)
    return launch(
        _scatter_run,
        runs,
        jnp.zeros((num_rows, tiling.width), dtype),
        name="jembed_scatter",
        num_teams=runs.rows.size * tiling.num_tiles,
        tiling=tiling,
        interpret=interpret,
    )


def _scatter_run(team: Team, index: Array, runs: Runs, out: Ref) -> None:
    run, tile = item_and_tile(team, index)
    row, terms = team.read(runs.rows, run), extent(team, runs.segments, run)

    @pl.when(row != NO_ROW)
    def _() -> None:
        team.store(out, row, tile, reduce_segment(team, runs.segments, terms, tile).values)
