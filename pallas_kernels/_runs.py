"""A table's gradient, sorted into runs of entries with the same target.

Runs are never compacted: a team looks at a window of sorted entries, and takes the runs that start
there. Each whole chunk of a long run, counted from the run's start, is first summed by a team of
its own; whole chunks of those likewise. So the order of additions depends on a run's length alone.
A chunk of `span` entries that starts at entry `s` has its sum in row `s // span` of its level.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl

from jembed._core._kernel_types import NO_ROW, Entries
from jembed.pallas_kernels._tiling import Tiling, gradient_tiling, lookup_tiling
from jembed.pallas_kernels.teams._launch import Task, int32s
from jembed.pallas_kernels.teams._team import ALWAYS, Ref, Scalar, Team, first_true, item_and_tile


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Runs:
    """Sorted entries. In a kernel, the arrays are refs."""

    targets: Any
    """Ascending. Entries that take no part come last, as `num_rows`."""
    payload: Any
    """Each one's source; or its position in the unsorted entries, if there are `sources`."""
    sources: Any
    values: Any
    weights: Any
    argmax: Any
    num_rows: int = dataclasses.field(metadata={"static": True})
    spans: tuple[int, ...] = dataclasses.field(default=(1,), metadata={"static": True})
    """How many entries an item of each level stands for."""
    chunks: tuple[Any, ...] = ()
    """The items of the levels above the entries."""

    @property
    def size(self) -> int:
        return self.targets.shape[0]

    def starts(self) -> Array:
        """Whether each entry is the first of a row. This is for XLA, and not for a kernel."""
        targets = self.targets.astype(np.int32)
        before = jnp.pad(targets[:-1], (1, 0), constant_values=NO_ROW)
        return (targets != before) & (targets < self.num_rows)

    def target(self, team: Team, position: Scalar, wanted: Scalar = ALWAYS) -> Array:
        return team.read(self.targets, position, wanted).astype(np.int32)

    def has(self, team: Team, row: Array, position: Array) -> Array:
        """Whether there is an entry at `position`, and it is one of `row`."""
        inside = (position >= 0) & (position < self.size)
        return inside & (self.target(team, position, inside) == row)


def find_runs(entries: Entries, num_rows: int, interpret: bool) -> Runs:
    """Sorts `entries`, and sums the chunks of long runs."""
    targets, sources, values, weights, argmax = entries
    valid = (targets >= 0) & (targets < num_rows) & (sources >= 0) & (sources < values.shape[0])
    # XLA's radix sort takes a pass for each byte of the keys' type, whatever their values are.
    keys = jnp.where(valid, targets, num_rows).astype(np.uint16 if num_rows < 2**16 else np.int32)
    needs_position = weights is not None or argmax is not None
    payload = lax.iota(np.int32, targets.size) if needs_position else sources
    keys, payload = lax.sort((keys, payload), num_keys=1)
    unsorted = sources if needs_position else None
    runs = Runs(keys, payload, unsorted, values, weights, argmax, num_rows)

    tiling = lookup_tiling(values.shape[1], values.dtype)
    if argmax is not None:  # It takes as many registers as the values.
        tiling = dataclasses.replace(tiling, rows_in_flight=math.ceil(tiling.rows_in_flight / 2))
    chunk = gradient_tiling(values.shape[1], values.dtype).chunk
    # The last level keeps the longest float32 sums accurate. Few batches are large enough for it.
    for span in (chunk, chunk**2, 2 * chunk**4):
        if count := runs.size // span:
            sums = jax.ShapeDtypeStruct((count, tiling.width), np.float32)
            kernel = functools.partial(_sum_chunk, span)
            task = Task(kernel, runs, sums, count * tiling.num_tiles, tiling)
            level = task.run("jembed_long_runs", interpret)
            runs = dataclasses.replace(
                runs, spans=(*runs.spans, span), chunks=(*runs.chunks, level)
            )
    return runs


def _sum_chunk(span: int, team: Team, index: Array, runs: Runs, out: Ref) -> None:
    window, tile = item_and_tile(team, index)
    # A chunk that starts in a window covers the window's last entry, and half a span on one side.
    last = window * span + (span - 1)
    row = runs.target(team, last)
    may_be_long = runs.has(team, row, last - span // 2) | runs.has(team, row, last + span // 2)

    @pl.when(may_be_long & (row < runs.num_rows))
    def _() -> None:
        # Over the same range, all teams' first probes are the same few, which the cache has.
        run_start = first_true(
            team, lambda *at: runs.target(team, *at) >= row, np.int32(0), np.int32(runs.size)
        )
        start = last - lax.rem(last - run_start, np.int32(span))

        @pl.when(runs.has(team, row, start + (span - 1)))
        def _() -> None:
            # Given a constant, LLVM unrolls the whole loop and takes every register.
            length, zeros = team.opaque(np.int32(span)), team.broadcast(np.float32(0))
            level = len(runs.chunks)
            _, total = _add(team, runs, level, lambda at: at - start < length, tile, (start, zeros))
            team.store(out, window, tile, total)


class Run(NamedTuple):
    """The entries of one row. A team that reads ahead also knows the last two fields."""

    row: Array
    start: Array
    first_payload: Array | None = None
    goes_on: Array | None = None
    """Whether it has a second entry."""


def for_each_run(
    team: Team, runs: Runs, index: Array, window: int, body: Callable[[Run], None]
) -> None:
    """Calls `body` for the runs that start in a window of entries."""

    def target_at(position: Array) -> Array:
        inside = (position >= 0) & (position < runs.size)
        return jnp.where(inside, runs.target(team, position, inside), np.int32(NO_ROW))

    def look_at(position: Array) -> tuple:
        row = runs.target(team, position)
        starts_run = ~runs.has(team, row, position - 1) & (row < runs.num_rows)
        pl.when(starts_run)(lambda: body(Run(row, position)))
        return (position + 1,)

    def look_ahead(
        position: Array, before: Array, row: Array, after: Array, payload: Array
    ) -> tuple:
        # The next turn then waits only for its rows. Loads that nobody uses are not dropped.
        following = (after, payload) if window == 1 else (
            target_at(position + 2), team.read(runs.payload, position + 1, after != NO_ROW)
        )  # fmt: skip
        run = Run(row, position, payload, after == row)
        pl.when((row != before) & (row < runs.num_rows))(lambda: body(run))
        return position + 1, row, after, *following

    first = index * window
    turn: Callable[..., tuple] = look_at
    state: tuple = (first,)
    if team.tiling.reads_ahead:
        around = target_at(first - 1), runs.target(team, first), target_at(first + 1)
        turn, state = look_ahead, (first, *around, team.read(runs.payload, first))
    if window == 1:
        turn(*state)
    else:
        end = first + jnp.minimum(runs.size - first, team.opaque(np.int32(window)))
        lax.while_loop(lambda state: state[0] < end, lambda state: turn(*state), state)


def sum_run(team: Team, runs: Runs, run: Run, tile: Scalar) -> Array:
    """One float32 tile of the sum of a run."""
    nothing = run.start, team.broadcast(np.float32(0))

    def add(state: tuple[Array, Array], level: int) -> tuple[Array, Array]:
        return _add(team, runs, level, functools.partial(runs.has, team, run.row), tile, state)

    def add_the_rest(short: tuple[Array, Array]) -> Array:
        """A long run starts again, since its first entry is in a chunk."""
        state = short
        if runs.chunks:
            state = lax.cond(
                runs.has(team, run.row, run.start + (runs.spans[1] - 1)),
                lambda: functools.reduce(add, range(len(runs.chunks), 0, -1), nothing),
                lambda: short,
            )
        return add(state, 0)[1]

    if run.first_payload is None:
        return add_the_rest(nothing)
    (first,) = _load_entries(team, runs, [run.first_payload], [ALWAYS], tile)
    return lax.cond(run.goes_on, lambda: add_the_rest((run.start + 1, first)), lambda: first)


def _add(
    team: Team,
    runs: Runs,
    level: int,
    belongs: Callable[[Array], Array],
    tile: Scalar,
    state: tuple[Array, Array],
) -> tuple[Array, Array]:
    """Takes a (position, total) past each item of a level whose last entry `belongs`."""
    span = np.int32(runs.spans[level])

    def add_several(state: tuple[Array, Array, Scalar]) -> tuple[Array, Array, Scalar]:
        position, total, _ = state
        starts = [position + i * span for i in range(team.tiling.rows_in_flight)]
        wanted = [belongs(start + (span - 1)) for start in starts]
        if level == 0:
            # These reads need not wait until it is known which entries are wanted.
            payload = [team.read(runs.payload, at, (at >= 0) & (at < runs.size)) for at in starts]
            items = _load_entries(team, runs, payload, wanted, tile)
        else:
            items = [
                team.load(runs.chunks[level - 1], lax.div(start, span), tile, where)
                for start, where in zip(starts, wanted, strict=True)
            ]
        for item, where in zip(items, wanted, strict=True):
            position, total = position + jnp.where(where, span, np.int32(0)), total + item
        return position, total, wanted[-1]

    return lax.while_loop(lambda state: state[2], add_several, (*state, np.True_))[:2]


def _load_entries(
    team: Team, runs: Runs, payload: list[Array], wanted: list[Scalar], tile: Scalar
) -> list[Array]:
    def read_each(ref: Ref, places: list[Array]) -> list[Array]:
        return [team.read(ref, *place) for place in zip(places, wanted, strict=True)]

    def load_each(ref: Ref) -> list[Array]:
        return [
            team.load(ref, row, tile, where) for row, where in zip(sources, wanted, strict=True)
        ]

    sources = payload if runs.sources is None else read_each(runs.sources, payload)
    weights = None if runs.weights is None else read_each(runs.weights, payload)
    rows = load_each(runs.values)
    argmax = None if runs.argmax is None else load_each(runs.argmax)
    items = [row.astype(np.float32) for row in rows]
    if weights is not None:
        items = [item * weight for item, weight in zip(items, weights, strict=True)]
    if argmax is not None:
        items = [
            jnp.where(won == position, item, np.float32(0))
            for item, won, position in zip(items, argmax, payload, strict=True)
        ]
    return items


def coalesce(entries: Entries, *, num_rows: int, interpret: bool) -> tuple[Array, Array]:
    tiling = gradient_tiling(entries.values.shape[1], entries.values.dtype)
    runs = find_runs(entries, num_rows, interpret)
    size = min(runs.size, num_rows)
    results = int32s(size), jax.ShapeDtypeStruct((size, tiling.width), np.float32)
    inputs = runs, jnp.cumsum(runs.starts(), dtype=np.int32)
    task = Task(_sum_or_pad, inputs, results, runs.size * tiling.num_tiles, tiling)
    return task.run("jembed_coalesce", interpret)


def _sum_or_pad(team: Team, index: Array, inputs: tuple[Runs, Ref], out: tuple[Ref, Ref]) -> None:
    (runs, runs_so_far), (rows, sums) = inputs, out
    position, tile = item_and_tile(team, index)

    def put(place: Array, row: Scalar, values: Array) -> None:
        team.write(rows, place, jnp.asarray(row), tile == 0)
        team.store(sums, place, tile, values)

    def put_run(run: Run) -> None:
        put(team.read(runs_so_far, run.start) - 1, run.row, sum_run(team, runs, run, tile))

    for_each_run(team, runs, position, 1, put_run)
    num_runs = team.read(runs_so_far, np.int32(runs.size - 1))

    @pl.when((position >= num_runs) & (position < rows.shape[0]))
    def _() -> None:
        put(position, np.int32(NO_ROW), team.broadcast(np.float32(0)))


def scatter(entries: Entries, *, num_rows: int, dtype: np.dtype, interpret: bool) -> Array:
    """Zeros, with each run's sum in its target's row."""
    tiling = gradient_tiling(entries.values.shape[1], entries.values.dtype)
    runs = find_runs(entries, num_rows, interpret)
    window, num_windows = windows_of(runs, tiling)

    def kernel(team: Team, index: Array, runs: Runs, out: Ref) -> None:
        index, tile = item_and_tile(team, index)

        def put_run(run: Run) -> None:
            team.store(out, run.row, tile, sum_run(team, runs, run, tile))

        for_each_run(team, runs, index, window, put_run)

    zeros = jnp.zeros((num_rows, tiling.width), dtype)
    task = Task(kernel, runs, zeros, num_windows * tiling.num_tiles, tiling)
    return task.run("jembed_scatter", interpret)


def windows_of(runs: Runs, tiling: Tiling) -> tuple[int, int]:
    """How many entries a team looks at, and how many such windows there are."""
    window = tiling.window_for(runs.size)
    return window, math.ceil(runs.size / window)
