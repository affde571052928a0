"""Runs kernels on a GPU or in Pallas's interpreter."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jembed._core._fault_log import RECORD_WORDS, Reader
from jembed._core._host_reports import report_if
from jembed.pallas_kernels._cuda_team import CudaTeam
from jembed.pallas_kernels._interpreted_team import InterpretedTeam, TeamLog
from jembed.pallas_kernels._jax_compat import call_in_place, for_every_card, ignore_varying_axes
from jembed.pallas_kernels._team import Team
from jembed.pallas_kernels._tiling import THREADS_PER_BLOCK, WARP, Tiling

Kernel = Callable[[Team, Array, Any, Any], None]
"""`kernel(team, team_index, input_refs, output_refs)`"""
TASKS_PER_LAUNCH = 32
"""A launch has room for only so many arguments, and each task adds to the time of compiling."""


class Task(NamedTuple):
    """The teams that run one kernel, on pytrees of inputs and outputs."""

    kernel: Kernel
    inputs: Any
    outputs: Any
    """An array is updated in place, and a `ShapeDtypeStruct` stands for a new one.

    With None, it writes its own part of the outputs of the launch's first task.
    """
    num_teams: int
    tiling: Tiling
    prepare: Callable[[Team, Any], Any] = lambda warp, inputs: inputs
    """Each whole warp runs this first, and its teams get the result as their inputs."""
    readers: Sequence[Reader] = ()
    """Those to whom a team may write one record."""

    @property
    def num_blocks(self) -> int:
        return math.ceil(self.num_teams * self.tiling.lanes / THREADS_PER_BLOCK)


def launch(tasks: Sequence[Task], *, name: str, interpret: bool) -> list[Any]:
    """Runs independent tasks in one launch, and returns the outputs of each."""
    if not tasks:
        return []
    team_logs = [
        jax.ShapeDtypeStruct((task.num_teams * (1 + RECORD_WORDS),), np.int32)
        if interpret and task.readers else None
        for task in tasks
    ]  # fmt: skip
    inputs, input_tree = jax.tree.flatten([task.inputs for task in tasks])
    outputs, output_tree = jax.tree.flatten(([task.outputs for task in tasks], team_logs))

    def each_task(refs: Sequence[Any]) -> Any:
        input_refs = input_tree.unflatten(refs[: len(inputs)])
        output_refs, records = output_tree.unflatten(refs[len(inputs) :])
        output_refs = [output_refs[0] if own is None else own for own in output_refs]
        return zip(tasks, input_refs, output_refs, records, strict=True)

    def on_gpu(*refs: Any) -> None:
        block = lax.axis_index("block")
        firsts = itertools.accumulate((task.num_blocks for task in tasks), initial=0)
        for (task, *own, _), first in zip(each_task(refs), firsts, strict=False):
            run = functools.partial(_run_block, task, block - first, *own)
            if len(tasks) == 1:
                run()
            else:
                pl.when((block >= first) & (block < first + task.num_blocks))(run)

    def in_turn(*refs: Any) -> None:
        for own in each_task(refs):
            _interpret_teams(*own)

    with ignore_varying_axes():
        if interpret:
            results = _call_as_xla(in_turn, inputs, outputs, name)
            return _after_delivery(tasks, *output_tree.unflatten(results))
        num_blocks = sum(task.num_blocks for task in tasks)
        with for_every_card():
            results = _call_mosaic(on_gpu, inputs, outputs, num_blocks, name)
        return output_tree.unflatten(results)[0]


def _run_block(task: Task, block: Array, inputs: Any, outputs: Any) -> None:
    inputs = task.prepare(CudaTeam(WARP, block), inputs)
    team = CudaTeam(task.tiling, block)
    pl.when(team.index < task.num_teams)(lambda: task.kernel(team, team.index, inputs, outputs))


def _interpret_teams(task: Task, inputs: Any, outputs: Any, records: Any) -> None:
    inputs = task.prepare(InterpretedTeam(WARP), inputs)

    def run_next(index: Array) -> Array:
        team_log = None if records is None else TeamLog(records, index, task.readers)
        task.kernel(InterpretedTeam(task.tiling, team_log), index, inputs, outputs)
        return index + 1

    lax.while_loop(lambda index: index < task.num_teams, run_next, jnp.int32(0))


def _after_delivery(tasks: Sequence[Task], outputs: list, team_logs: list) -> list:
    """An interpreter cannot reach the fault log, so a callback gives each reader one record."""
    written = {
        number: records.reshape(tasks[number].num_teams, -1)
        for number, records in enumerate(team_logs)
        if records is not None
    }
    if not written:
        return outputs

    def deliver(written: dict[int, np.ndarray]) -> None:
        for task, records in written.items():
            for number, reader in enumerate(tasks[task].readers, 1):
                for record in records[records[:, 0] == number][:1]:
                    reader(record[1:].tolist())

    has_any = jnp.stack([records[:, 0].any() for records in written.values()]).any()
    zero = report_if(has_any, deliver, written, fails=False)
    return jax.tree.map(lambda array: jnp.where(zero == 0, array, jnp.zeros_like(array)), outputs)


def _is_new(output: Any) -> bool:
    return isinstance(output, jax.ShapeDtypeStruct)


def _call_as_xla(body: Callable[..., None], inputs: list, outputs: list, name: str) -> Any:
    """Pallas's interpreter makes an XLA loop of the kernel, without callbacks."""
    kept = [i for i, output in enumerate(outputs) if not _is_new(output)]
    return pl.pallas_call(
        lambda *refs: body(*refs[len(kept) :]),
        out_shape=[jax.ShapeDtypeStruct(output.shape, output.dtype) for output in outputs],
        input_output_aliases=dict(enumerate(kept)),
        interpret=True,
        name=name,
    )(*(outputs[i] for i in kept), *inputs)


def _call_mosaic(
    body: Callable[..., None], inputs: list, outputs: list, num_blocks: int, name: str
) -> Any:
    options: dict[str, Any] = {
        "grid": (num_blocks,),
        "grid_names": ("block",),
        "kernel_name": name,
        "compiler_params": plgpu.CompilerParams(
            lowering_semantics=plgpu.LoweringSemantics.Lane,
            # Teams branch apart, so a barrier for the whole block could hang.
            unsafe_no_auto_barriers=True,
            reduction_scratch_bytes=0,
        ),
    }
    if all(map(_is_new, outputs)):
        return plgpu.kernel(body, out_type=outputs, **options)(*inputs)
    arrays = [lax.empty(each.shape, each.dtype) if _is_new(each) else each for each in outputs]
    return call_in_place(body, inputs, arrays, **options)
