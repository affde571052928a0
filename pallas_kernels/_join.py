"""Joins features into one batch, with a task for each feature and a thread for each id."""

import dataclasses
import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental import pallas as pl

from jembed._core._entries import joined_types
from jembed._core._kernel_types import NO_ROW, IdPolicy
from jembed._kernels import _xla_kernels
from jembed.pallas_kernels._batch import NO_BAG, Batch, xla_must_check
from jembed.pallas_kernels._tiling import THREAD
from jembed.pallas_kernels.teams._launch import TASKS_PER_LAUNCH, Task, launch
from jembed.pallas_kernels.teams._team import ALWAYS, Ref, Team


class _Part(NamedTuple):
    """A feature's place in the joined batch."""

    first_row: int
    first_id: int
    first_bag: int
    num_bags: int
    bag_size: int | None


def join(
    ids: Sequence[Array],
    offsets: Sequence[Array | None],
    *,
    policies: Sequence[IdPolicy],
    first_rows: Sequence[int],
    interpret: bool,
) -> tuple[Array, Array]:
    if any(own.size == 0 for own in ids) or any(xla_must_check(p, interpret) for p in policies):
        return _xla_kernels.join(ids, offsets, policies=policies, first_rows=first_rows)
    features, first_id, first_bag = [], 0, 0
    for own, ends, policy, first_row in zip(ids, offsets, policies, first_rows, strict=True):
        num_bags, bag_size = own.shape if ends is None or own.ndim == 2 else (ends.size - 1, None)
        part = _Part(first_row, first_id, first_bag, num_bags, bag_size)
        features.append((part, Batch(own.reshape(-1), ends, policy, None)))
        first_id, first_bag = first_id + own.size, first_bag + num_bags

    joined: Any = joined_types(ids, offsets)
    for first in range(0, len(features), TASKS_PER_LAUNCH):
        parts, batches = zip(*features[first : first + TASKS_PER_LAUNCH], strict=True)
        tasks = [*map(_task, parts, _surveyed(batches, interpret))]
        tasks[0] = tasks[0]._replace(outputs=joined)
        joined = launch(tasks, "jembed_join", interpret)[0]
    return joined


def _surveyed(batches: Sequence[Batch], interpret: bool) -> list[Batch]:
    tasks = [batch.survey_tasks() for batch in batches]
    surveys = iter(launch([*itertools.chain(*tasks)], "jembed_survey", interpret))
    return [
        dataclasses.replace(batch, survey=next(surveys)) if own else batch
        for batch, own in zip(batches, tasks, strict=True)
    ]


def _task(part: _Part, batch: Batch) -> Task:
    return Task(
        functools.partial(_join_one, part), batch, None, max(batch.num_ids, part.num_bags), THREAD,
        prepare=lambda warp, batch: batch.checked(warp), readers=batch.readers,
    )  # fmt: skip


def _join_one(part: _Part, team: Team, index: Array, batch: Batch, out: tuple[Ref, Ref]) -> None:
    """Writes one id's row, and where one bag starts."""
    (rows, starts), is_id, is_bag = out, index < batch.num_ids, index < part.num_bags

    def safe_offset(bag: Any, wanted: Any = ALWAYS) -> Array:
        at = jnp.minimum(bag, batch.first_bad_offset - 1)
        return team.read(batch.offsets, at, wanted & (at >= 0)).astype(np.int32)

    in_use = is_id if batch.offsets is None else index < safe_offset(np.int32(batch.num_bags))
    row, is_present, is_bad = batch.read_id(team, index, in_use)
    row = jnp.where(is_present, row + part.first_row, np.int32(NO_ROW))
    team.write(rows, index + part.first_id, row, is_id)

    start = safe_offset(index, is_bag) if part.bag_size is None else index * part.bag_size
    team.write(starts, index + part.first_bag, start + part.first_id, is_bag)
    if (end := part.first_id + batch.num_ids) == rows.shape[0]:
        team.write(starts, np.int32(starts.shape[0] - 1), jnp.int32(end), index == 0)

    def report() -> None:
        bag = NO_BAG if batch.offsets is None else batch.bag_at(team, index, probes=1)
        batch.report_id(team, index, bag)

    if batch.readers:
        pl.when(is_bad)(report)
        batch.report_offset(team, index == 0)
