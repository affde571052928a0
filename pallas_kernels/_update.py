"""The fused update: a team sums one row's gradient and applies the optimizer's rule in place."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jembed._core._kernel_types import Entries, RowMean, RowRule, Scalars, Slots, Window
from jembed._core._mapped_table import is_mapped
from jembed._core._rounding import round_stochastically
from jembed.pallas_kernels._cache import admit
from jembed.pallas_kernels._launch import Crew, Interpret, launch
from jembed.pallas_kernels._runs import Runs, find_runs, for_each_run, sum_run, windows_of
from jembed.pallas_kernels._table_rows import find_row, load_rows, store_row
from jembed.pallas_kernels._team import FIRST_TILE, Ref, Scalar, Team, in_row, over_tiles
from jembed.pallas_kernels._tiling import choose_tiling

TileStep = Callable[[Scalar, RowMean], tuple[Array, Slots]]
"""Loads one tile of a row, of its slots and of its gradient, and runs the rule on them."""


def update_rows(
    table: Any,
    slots: Slots,
    entries: Entries,
    scalars: Scalars,
    seed: Array | None,
    tags: Array | None,
    rule: RowRule,
    window: Window,
    interpret: Interpret,
) -> tuple[Any, Slots]:
    """Applies `rule` once to each distinct target in the table's `window`, in place."""
    tiling = choose_tiling("gradient", table.shape[1], table.dtype)
    runs = find_runs(entries, window.num_rows, tiling.chunk, interpret)
    entries_each, num_teams = windows_of(runs, tiling)
    names = sorted(scalars)
    # Each array that XLA computes is a launch, so the scalars and the seed share one.
    words = [jnp.asarray(scalars[name], np.float32).view(np.uint32) for name in names]
    settings = jnp.stack([*words, np.uint32(0) if seed is None else seed])
    rounds = seed is not None

    def kernel(team: Team, index: Array, inputs: tuple, outputs: tuple) -> None:
        runs, settings, tags = inputs
        scalars = {
            name: lax.bitcast_convert_type(team.read(settings, np.int32(i)), np.float32)
            for i, name in enumerate(names)
        }
        seed = team.read(settings, np.int32(len(names))) if rounds else None
        step = functools.partial(
            _update_row, rule, window.first_row, team, runs, scalars, seed, tags, *outputs
        )
        for_each_run(team, runs, index, entries_each, step)

    inputs = runs, settings, tags if rounds else None

    def run(table: Any) -> tuple[Any, Slots]:
        crew = Crew(kernel, inputs, (table, tuple(slots)), num_teams, tiling)
        return launch([crew], name="jembed_update", interpret=interpret)[0]

    if not is_mapped(table) or table.cached is None:
        return run(table)
    table = admit(table, runs.targets, window, interpret)
    stepped, slots = run(table.without_usage())
    return dataclasses.replace(stepped, usage=table.usage), slots


def _update_row(
    rule: RowRule,
    first_row: int,
    team: Team,
    runs: Runs,
    scalars: Scalars,
    seed: Array | None,
    tags: Ref | None,
    table: Ref,
    slots: tuple[Ref, ...],
    row: Array,
    start: Array,
) -> None:
    tag = row.astype(np.uint32) if tags is None else team.read(tags, row)
    place = find_row(team, table, first_row + row)
    row_slots = {i: team.read(slot, row) for i, slot in enumerate(slots) if slot.ndim == 1}

    def step(tile: Scalar, row_mean: RowMean) -> tuple[Array, Slots]:
        # These loads are in flight while the gradient is summed.
        (values,) = load_rows(team, table, [place], tile)
        state = tuple(
            row_slots[i] if i in row_slots else team.load(slot, row, tile)
            for i, slot in enumerate(slots)
        )
        grad = sum_run(team, runs, row, start, tile)
        return rule.step(values.astype(np.float32), grad, state, scalars, row_mean)

    def update_tile(tile: Scalar, row_mean: RowMean) -> dict[int, Array]:
        values, state = step(tile, row_mean)
        if seed is not None:
            element = tag, team.columns(tile).astype(np.uint32)
            values = round_stochastically(team.broadcast(values), table.dtype, seed, *element)
        store_row(team, table, place, tile, values)
        for i, slot in enumerate(slots):
            if i not in row_slots:
                team.store(slot, row, tile, state[i])
        return {i: jnp.asarray(state[i], slots[i].dtype) for i in row_slots}

    if team.tiling.num_tiles == 1:
        stepped = update_tile(FIRST_TILE, lambda x: _mean(team, in_row(team, FIRST_TILE, x)))
    else:
        means = _means_over_tiles(team, step, _count_means(rule, slots, scalars))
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


def _count_means(rule: RowRule, slots: tuple[Ref, ...], scalars: Scalars) -> int:
    """How often the rule calls `row_mean`."""
    arguments: list[Array] = []
    row = jax.ShapeDtypeStruct((1,), np.float32)
    state = tuple(jax.ShapeDtypeStruct((1,) * (slot.ndim - 1), slot.dtype) for slot in slots)
    row_mean = _replay([], arguments)
    jax.eval_shape(lambda row, state: rule.step(row, row, state, scalars, row_mean), row, state)
    return len(arguments)


def _means_over_tiles(team: Team, step: TileStep, count: int) -> list[Array]:
    """The rule's means over a row too wide for registers.

    Each may depend on the ones before, so each takes a pass over the row, which stores nothing.
    """
    means: list[Array] = []

    def add_tile(tile: Array, total: Array) -> Array:
        arguments: list[Array] = []
        step(tile, _replay(means, arguments))
        return total + in_row(team, tile, arguments[len(means)])

    for _ in range(count):
        total = over_tiles(team, add_tile, team.broadcast(np.float32(0)))
        means.append(_mean(team, total))
    return means
