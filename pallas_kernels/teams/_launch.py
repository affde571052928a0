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
from jembed.pallas_kernels._tiling import THREADS_PER_BLOCK, WARP, Tiling
from jembed.pallas_kernels.teams._cuda_team import CudaTeam
from jembed.pallas_kernels.teams._interpreted_team import InterpretedTeam
from jembed.pallas_kernels.teams._jax_compat import (
    call_in_place,
    for_every_card,
    ignore_varying_axes,
)
from jembed.pallas_kernels.teams._team import Team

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
    """Those for which its teams may write a fault record."""

    @property
    def num_blocks(self) -> int:
        return math.ceil(self.num_teams * self.tiling.lanes / THREADS_PER_BLOCK)

    def run(self, name: str, interpret: bool) -> Any:
        """Its outputs, from a launch of its own."""
        return launch([self], name, interpret)[0]


def launch(tasks: Sequence[Task], name: str, interpret: bool) -> list[Any]:
    """Runs independent tasks in one launch, and returns the outputs of each."""
    if not tasks:
        return []
    with ignore_varying_axes():
        return (_interpret if interpret else _run_on_gpu)(tasks, name)


def _run_on_gpu(tasks: Sequence[Task], name: str) -> list[Any]:
    *firsts, num_blocks = itertools.accumulate((task.num_blocks for task in tasks), initial=0)

    def run_block(task: Task, block: Array, inputs: Any, outputs: Any) -> None:
        inputs = task.prepare(CudaTeam(WARP, block), inputs)
        team = CudaTeam(task.tiling, block)
        pl.when(team.index < task.num_teams)(lambda: task.kernel(team, team.index, inputs, outputs))

    def body(inputs: list, outputs: list) -> None:
        block = lax.axis_index("block")
        for task, first, *refs in zip(tasks, firsts, inputs, _shared(outputs), strict=True):
            run = functools.partial(run_block, task, block - first, *refs)
            if len(tasks) == 1:
                run()
            else:
                pl.when((block >= first) & (block < first + task.num_blocks))(run)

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
    flat, inputs, outputs, tree = _flattened(body, tasks, [task.outputs for task in tasks])
    with for_every_card():
        if all(map(_is_new, outputs)):
            return tree.unflatten(plgpu.kernel(flat, out_type=outputs, **options)(*inputs))
        arrays = [lax.empty(each.shape, each.dtype) if _is_new(each) else each for each in outputs]
        return tree.unflatten(call_in_place(flat, inputs, arrays, **options))


def _interpret(tasks: Sequence[Task], name: str) -> list[Any]:
    """Pallas's interpreter makes an XLA loop of the teams, which cannot reach the fault log."""

    def run_teams(task: Task, inputs: Any, outputs: Any, records: list) -> None:
        inputs = task.prepare(InterpretedTeam(WARP, {}), inputs)
        team = InterpretedTeam(task.tiling, dict(zip(task.readers, records, strict=True)))

        def run_next(index: Array) -> Array:
            task.kernel(team, index, inputs, outputs)
            return index + 1

        lax.while_loop(lambda index: index < task.num_teams, run_next, jnp.int32(0))

    def body(inputs: list, results: tuple[list, list]) -> None:
        for each in zip(tasks, inputs, _shared(results[0]), results[1], strict=True):
            run_teams(*each)

    blank = [[jnp.zeros(RECORD_WORDS, np.int32) for _ in task.readers] for task in tasks]
    flat, inputs, outputs, tree = _flattened(body, tasks, ([task.outputs for task in tasks], blank))
    kept = [i for i, output in enumerate(outputs) if not _is_new(output)]
    call = pl.pallas_call(
        lambda *refs: flat(*refs[len(kept) :]),
        out_shape=[jax.ShapeDtypeStruct(output.shape, output.dtype) for output in outputs],
        input_output_aliases=dict(enumerate(kept)),
        interpret=True,
        name=name,
    )
    results, records = tree.unflatten(call(*(outputs[i] for i in kept), *inputs))
    if not (readers := [reader for task in tasks for reader in task.readers]):
        return results

    def deliver(records: np.ndarray) -> None:
        for index in np.flatnonzero(records[:, 0]):
            readers[index](records[index].tolist())

    records = jnp.stack(jax.tree.leaves(records))
    zero = report_if(records[:, 0].any(), deliver, records, fails=False)
    return jax.tree.map(lambda array: jnp.where(zero == 0, array, jnp.zeros_like(array)), results)


def _flattened(body: Callable[[Any, Any], None], tasks: Sequence[Task], outputs: Any) -> tuple:
    """`body` as a function of flat refs, the flat inputs and outputs, and the outputs' tree."""
    inputs, input_tree = jax.tree.flatten([task.inputs for task in tasks])
    outputs, tree = jax.tree.flatten(outputs)

    def flat(*refs: Any) -> None:
        body(input_tree.unflatten(refs[: len(inputs)]), tree.unflatten(refs[len(inputs) :]))

    return flat, inputs, outputs, tree


def _shared(outputs: list) -> list:
    return [outputs[0] if own is None else own for own in outputs]


def _is_new(output: Any) -> bool:
    return isinstance(output, jax.ShapeDtypeStruct)


def int32s(size: int) -> jax.ShapeDtypeStruct:
    """Stands for a new output."""
    return jax.ShapeDtypeStruct((size,), np.int32)
