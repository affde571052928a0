"""The fused update: a team sums one row's gradient and applies the optimizer's rule in place."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jembed._core._kernel_types import RowMean, RowRule, RowState, Scalars, Window
from jembed._core._rounding import round_stochastically
from jembed.pallas_kernels._runs import Run, Runs, for_each_run, sum_run, windows_of
from jembed.pallas_kernels._table_rows import Rows, find_staged
from jembed.pallas_kernels._tiling import gradient_tiling
from jembed.pallas_kernels.teams._launch import Task
from jembed.pallas_kernels.teams._team import FIRST_TILE, Scalar, Team, in_row, over_tiles

TileStep = Callable[[Scalar, RowMean], tuple[Array, RowState]]
"""Loads one tile of a row, of its slots and of its gradient, and runs the rule on them."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Update:
    """A sorted gradient, and the rule to apply. In a kernel, the arrays are refs."""

    runs: Runs
    settings: Any
    """The bits of the scalars and of the seed. Each array that XLA computes would be a launch."""
    tags: Any
    rule: RowRule = dataclasses.field(metadata={"static": True})
    window: Window = dataclasses.field(metadata={"static": True})
    scalar_names: tuple[str, ...] = dataclasses.field(metadata={"static": True})
    has_seed: bool = dataclasses.field(metadata={"static": True})
    means: tuple[Any, ...] = ()
    """For each mean over several devices that is known, its value at the start of each run."""
    missing: Any = None
    """For a table in the host's memory: which of its rows have been staged on the device."""

    @classmethod
    def of(
        cls, runs: Runs, scalars: Scalars, seed: Any, tags: Any, rule: RowRule, window: Window
    ) -> Self:
        names, has_seed = tuple(sorted(scalars)), seed is not None
        words = [jnp.asarray(scalars[name], np.float32).view(np.uint32) for name in names]
        settings = jnp.stack([*words, seed if has_seed else np.uint32(0)])
        return cls(runs, settings, tags if has_seed else None, rule, window, names, has_seed)

    def count_means(self, slots: RowState) -> int:
        scalars: Any = dict.fromkeys(self.scalar_names, np.float32(0))
        return self.rule.count_means(len(slots), scalars)

    def apply(self, table: Rows, slots: RowState, interpret: bool) -> tuple[Rows, RowState]:
        """Runs the rule once on each distinct target in the table's window, in place."""
        tiling = gradient_tiling(table.array.shape[1], table.array.dtype)
        entries_each, num_teams = windows_of(self.runs, tiling)
        kernel, update = functools.partial(_update_rows, entries_each), self
        # No kernel can wait for other devices, so each of their means takes a launch before.
        for _ in range(self.count_means(slots) if self.rule.mean_axes else 0):
            out = jax.ShapeDtypeStruct((self.runs.size,), np.float32)
            task = Task(kernel, (update, (table, slots)), out, num_teams, tiling)
            mean = lax.pmean(task.run("jembed_means", interpret), self.rule.mean_axes)
            update = dataclasses.replace(update, means=(*update.means, mean))
        task = Task(kernel, (update, None), (table, tuple(slots)), num_teams, tiling)
        return task.run("jembed_update", interpret)


def _update_rows(count: int, team: Team, index: Array, inputs: tuple, outputs: Any) -> None:
    update, only_read = inputs
    scalars = {
        name: lax.bitcast_convert_type(team.read(update.settings, np.int32(i)), np.float32)
        for i, name in enumerate(update.scalar_names)
    }
    seed = team.read(update.settings, np.int32(len(scalars))) if update.has_seed else None
    arrays: Any = (*only_read, outputs) if only_read else (*outputs, None)
    step = functools.partial(_update_row, team, update, scalars, seed, arrays)
    for_each_run(team, update.runs, index, count, step)


def _update_row(
    team: Team, update: Update, scalars: Scalars, seed: Array | None, arrays: tuple, run: Run
) -> None:
    """With `next_means`, it changes nothing, and only writes the first mean that is not known."""
    (table, slots, next_means), row = arrays, run.row
    means = [team.read(known, run.start) for known in update.means]
    tag = row.astype(np.uint32) if update.tags is None else team.read(update.tags, row)
    place, state_row = table.find(team, update.window.first_row + row), row
    if update.missing is not None:
        place, state_row = find_staged(team, place, update.missing), run.start
    row_slots = {i: team.read(slot, row) for i, slot in enumerate(slots) if slot.ndim == 1}

    def step(tile: Scalar, row_mean: RowMean) -> tuple[Array, RowState]:
        # These loads are in flight while the gradient is summed.
        (values,) = table.load(team, [place], tile)
        state = tuple(
            row_slots[i] if i in row_slots else team.load(slot, state_row, tile)
            for i, slot in enumerate(slots)
        )
        grad = sum_run(team, update.runs, run, tile)
        return update.rule.step(values.astype(np.float32), grad, state, scalars, row_mean)

    def update_tile(tile: Scalar, row_mean: RowMean) -> dict[int, Array]:
        values, state = step(tile, row_mean)
        if seed is not None:
            element = tag, team.columns(tile).astype(np.uint32)
            values = round_stochastically(team.broadcast(values), table.array.dtype, seed, *element)
        table.store(team, place, tile, values)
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
        while len(means) < update.count_means(slots):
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
