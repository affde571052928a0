"""Finds each id's row and bag, with a thread for each id."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jembed._core._kernel_types import NO_ROW
from jembed.pallas_kernels._batch import NO_BAG, Batch, survey_tasks
from jembed.pallas_kernels._launch import Task, launch
from jembed.pallas_kernels._team import NOWHERE, Ref, Scalar, Team
from jembed.pallas_kernels._tiling import THREAD

_IDS_PER_SIGNPOST = 32


def locate_ids(batch: Batch, interpret: bool) -> tuple[Array, Array]:
    """As `Kernels.locate`."""
    signposts = None
    if tasks := survey_tasks(batch):
        # With the bag of every 32nd id, each id's own search is over a few bags.
        count = (batch.num_ids - 1) // _IDS_PER_SIGNPOST + 1
        tasks.append(
            Task(_signpost, batch, jax.ShapeDtypeStruct((count,), np.int32), count, THREAD)
        )
        survey, signposts = launch(tasks, name="jembed_survey", interpret=interpret)
        batch = dataclasses.replace(batch, survey=survey)
    each = jax.ShapeDtypeStruct((batch.num_ids,), np.int32)
    task = Task(
        _locate_id, (batch, signposts), (each, each), batch.num_ids, THREAD,
        prepare=lambda warp, inputs: (inputs[0].checked(warp), inputs[1]), readers=batch.readers,
    )  # fmt: skip
    return launch([task], name="jembed_locate", interpret=interpret)[0]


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
