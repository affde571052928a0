"""Finds each id's row and bag, with a thread for each id."""

import dataclasses
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jembed._core._kernel_types import NO_ROW, IdPolicy
from jembed._kernels import _xla_kernels
from jembed.pallas_kernels._batch import NO_BAG, Batch
from jembed.pallas_kernels._tiling import THREAD
from jembed.pallas_kernels.teams._launch import Task, int32s, launch
from jembed.pallas_kernels.teams._team import NOWHERE, Ref, Scalar, Team

_IDS_PER_SIGNPOST = 32


def locate(
    ids: Array, offsets: Any, *, policy: IdPolicy, bag_size: int | None = None, interpret: bool
) -> tuple[Array, Array]:
    batch = Batch.of(ids, offsets, policy, bag_size, interpret)
    if batch.offsets is None and not batch.readers:  # XLA fuses this into whatever follows.
        rows, positions = _xla_kernels.locate(batch.ids, None, policy=batch.policy)
        return rows, positions // (bag_size or 1)
    signposts = None
    if tasks := batch.survey_tasks():
        # With the bag of every 32nd id, each id's own search is over a few bags.
        count = (batch.num_ids - 1) // _IDS_PER_SIGNPOST + 1
        tasks.append(Task(_signpost, batch, int32s(count), count, THREAD))
        survey, signposts = launch(tasks, "jembed_survey", interpret)
        batch = dataclasses.replace(batch, survey=survey)
    each = int32s(batch.num_ids)
    task = Task(
        _locate_id, (batch, signposts), (each, each), batch.num_ids, THREAD,
        prepare=lambda warp, inputs: (inputs[0].checked(warp), inputs[1]), readers=batch.readers,
    )  # fmt: skip
    return task.run("jembed_locate", interpret)


def _signpost(team: Team, index: Array, batch: Batch, signposts: Ref) -> None:
    team.write(signposts, index, batch.bag_at(team, index * _IDS_PER_SIGNPOST))


def _locate_id(team: Team, position: Array, inputs: tuple[Batch, Any], out: tuple) -> None:
    batch, signposts = inputs
    row, is_present, is_bad = batch.read_id(team, position)
    if batch.offsets is None:
        bag = batch.bag_at(team, position) if batch.bag_size else position
    else:
        num_good = jnp.clip(batch.first_bad_offset - 1, np.int32(0), np.int32(batch.num_bags))
        low: Scalar = np.int32(0)
        high = num_good
        if signposts is not None:
            before, trusted = lax.div(position, np.int32(_IDS_PER_SIGNPOST)), batch.has_good_offsets
            has_next = trusted & (before + 1 < signposts.shape[0])
            low = team.read(signposts, before, trusted)
            high = jnp.where(has_next, team.read(signposts, before + 1, has_next), high)
        bag = batch.bag_at(team, position, low, high, probes=1)
        is_present, is_bad = is_present & (bag < num_good), is_bad & (bag < num_good)
    team.write(out[0], position, jnp.where(is_present, row, np.int32(NO_ROW)))
    team.write(out[1], position, bag)
    has_bags = batch.offsets is not None or batch.bag_size
    batch.report_id(team, jnp.where(is_bad, position, NOWHERE), bag if has_bags else NO_BAG)
    batch.report_offset(team, position == 0)
