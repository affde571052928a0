"""The fused update: a team sums one row's gradient and applies the optimizer's rule in place."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jembed._core._kernel_types import Entries, RowMean, RowRule, RowState, Scalars, Window
from jembed._core._mapped_table import is_mapped
from jembed._core._rounding import round_stochastically
from jembed.pallas_kernels._host_rows import staged_update
from jembed.pallas_kernels._launch import Task, launch
from jembed.pallas_kernels._runs import Run, Runs, find_runs, for_each_run, sum_run, windows_of
from jembed.pallas_kernels._table_rows import find_row, find_staged, load_rows, store_row
from jembed.pallas_kernels._team import FIRST_TILE, Ref, Scalar, Team, in_row, over_tiles
from jembed.pallas_kernels._tiling import gradient_tiling

TileStep = Callable[[Scalar, RowMean], tuple[Array, RowState]]
"""Loads one tile of a row, of its slots and of its gradient, and runs the rule on them."""


class _Shared(NamedTuple):
    """What all of an update's kernels read."""

    runs: Runs
    settings: Any
    tags: Any
    means: list[Any]
    """For each mean over several devices that is known, its value at the start of each run."""
    missing: Any
    """For a table in the host's memory, as `staged_update` gives it."""


def update_rows(
    table: Any,
    slots: RowState,
    entries: Entries,
    scalars: Scalars,
    seed: Array | None,
    tags: Array | None,
    rule: RowRule,
    window: Window,
    interpret: bool,
) -> tuple[Any, RowState]:
    """Applies `rule` once to each distinct target in the table's `window`, in place."""
    tiling = gradient_tiling(table.shape[1], table.dtype)
    runs = find_runs(entries, window.num_rows, tiling.chunk, interpret)
    entries_each, num_teams = windows_of(runs, tiling)
    names = sorted(scalars)
    # Each array that XLA computes is a launch, so the scalars and the seed share one.
    words = [jnp.asarray(scalars[name], np.float32).view(np.uint32) for name in names]
    settings = jnp.stack([*words, np.uint32(0) if seed is None else seed])
    rounds = seed is not None

    def run(table: Any, slots: RowState, missing: Array | None = None) -> tuple[Any, RowState]:
        shared = _Shared(runs, settings, tags if rounds else None, [], missing)
        # No kernel can wait for other devices, so each of their means takes a launch before.
        for _ in range(rule.count_means(len(slots), scalars) if rule.mean_axes else 0):
            means = jax.ShapeDtypeStruct((runs.size,), np.float32)
            task = Task(kernel, (shared, (table, slots)), means, num_teams, tiling)
            (own,) = launch([task], name="jembed_means", interpret=interpret)
            shared = shared._replace(means=[*shared.means, lax.pmean(own, rule.mean_axes)])
        task = Task(kernel, (shared, None), (table, tuple(slots)), num_teams, tiling)
        return launch([task], name="jembed_update", interpret=interpret)[0]

    def kernel(team: Team, index: Array, inputs: tuple, outputs: Any) -> None:
        shared, only_read = inputs
        scalars = {
            name: lax.bitcast_convert_type(team.read(shared.settings, np.int32(i)), np.float32)
            for i, name in enumerate(names)
        }
        seed = team.read(shared.settings, np.int32(len(names))) if rounds else None
        arrays: Any = (*only_read, outputs) if only_read else (*outputs, None)
        step = functools.partial(
            _update_row, rule, window.first_row, team, shared, scalars, seed, *arrays
        )
        for_each_run(team, shared.runs, index, entries_each, step)

    if is_mapped(table):
        return staged_update(run, table, slots, entries.targets, runs.targets, window, interpret)
    return run(table, slots)


def _update_row(
    rule: RowRule,
    first_row: int,
    team: Team,
    shared: _Shared,
    scalars: Scalars,
    seed: Array | None,
    table: Ref,
    slots: tuple[Ref, ...],
    next_means: Ref | None,
    run: Run,
) -> None:
    """With `next_means`, it changes nothing, and only writes the first mean that is not known."""
    row, runs, tags = run.row, shared.runs, shared.tags
    means = [team.read(known, run.start) for known in shared.means]
    tag = row.astype(np.uint32) if tags is None else team.read(tags, row)
    place, state_row = find_row(team, table, first_row + row), row
    if shared.missing is not None:
        place, state_row = find_staged(team, place, shared.missing), run.start
    row_slots = {i: team.read(slot, row) for i, slot in enumerate(slots) if slot.ndim == 1}

    def step(tile: Scalar, row_mean: RowMean) -> tuple[Array, RowState]:
        # These loads are in flight while the gradient is summed.
        (values,) = load_rows(team, table, [place], tile)
        state = tuple(
            row_slots[i] if i in row_slots else team.load(slot, state_row, tile)
            for i, slot in enumerate(slots)
        )
        grad = sum_run(team, runs, run, tile)
        return rule.step(values.astype(np.float32), grad, state, scalars, row_mean)

    def update_tile(tile: Scalar, row_mean: RowMean) -> dict[int, Array]:
        values, state = step(tile, row_mean)
        if seed is not None:
            element = tag, team.columns(tile).astype(np.uint32)
            values = round_stochastically(team.broadcast(values), table.dtype, seed, *element)
        store_row(team, table, place, tile, values)
        for i, slot in enumerate(slots):
            if i not in row_slots:
                team.store(slot, state_row, tile, state[i])
        return {i: jnp.asarray(state[i], slots[i].dtype) for i in row_slots}

    if next_means is not None:
        team.write(next_means, run.start, _next_mean(team, step, means))
        return
    if team.tiling.num_tiles == 1 and not means:
        stepped = update_tile(FIRST_TILE, lambda x: _mean(team, in_row(team, FIRST_TILE, x)))
    else:
        while len(means) < rule.count_means(len(slots), scalars):
            means.append(_next_mean(team, step, means))
        stepped = over_tiles(team, lambda tile, _: update_tile(tile, _replay(means, [])), row_slots)
    for i, value in stepped.items():
        team.write(slots[i], row, value)


def _mean(team: Team, values: Array) -> Array:
    return team.sum(values) / np.float32(team.tiling.width)


def _replay(means: list[Array], arguments: list[Array]) -> RowMean:
    """A `row_mean` that notes its `arguments`, and answers with `means` and then with zeros."""

    def row_mean(values: Array) -> Array:
        call = len(arguments)
        arguments.append(values)
        return means[call] if call < len(means) else jnp.zeros((), np.float32)

    return row_mean


def _next_mean(team: Team, step: TileStep, means: list[Array]) -> Array:
    """A mean may depend on the ones before, so each takes a pass over the row's tiles."""

    def add_tile(tile: Array, total: Array) -> Array:
        arguments: list[Array] = []
        step(tile, _replay(means, arguments))
        return total + in_row(team, tile, arguments[len(means)])

    return _mean(team, over_tiles(team, add_tile, team.broadcast(np.float32(0))))
