"""Runs a kernel on a GPU or in an interpreter."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.tree import unflatten

from jembed.pallas_kernels._cuda_team import CudaTeam
from jembed.pallas_kernels._jax_compat import call_in_place, ignore_varying_axes
from jembed.pallas_kernels._team import InterpretedTeam, Team
from jembed.pallas_kernels._tiling import THREADS_PER_BLOCK, Tiling

Interpret = Any
"""False, True or an `InterpretGPUParams`, as in Pallas."""
Kernel = Callable[[Team, Array, Any, Any], None]
"""`kernel(team, team_index, input_refs, output_refs)`"""

# Mosaic's interpreter runs blocks in turn but threads at once, so teams are dealt out to threads.
_INTERPRETER_THREADS = 3


def launch(
    kernel: Kernel,
    inputs: Any,
    outputs: Any,
    *,
    name: str,
    num_teams: int,
    tiling: Tiling,
    interpret: Interpret,
) -> Any:
    """Runs `kernel` once for each team, on pytrees of inputs and outputs, and returns the outputs.

    The outputs are either all arrays, which are updated in place, or all `ShapeDtypeStruct`s.
    """
    flat_inputs, input_tree = jax.tree.flatten(inputs)
    flat_outputs, output_tree = jax.tree.flatten(outputs)

    def run_team(team: Team, index: Array, refs: Sequence[Any]) -> None:
        input_refs, output_refs = refs[: len(flat_inputs)], refs[len(flat_inputs) :]
        kernel(team, index, unflatten(input_tree, input_refs), unflatten(output_tree, output_refs))

    def on_gpu(*refs: Any) -> None:
        team = CudaTeam(tiling, lax.axis_index("block"))
        pl.when(team.index < num_teams)(lambda: run_team(team, team.index, refs))

    def in_turn(refs: Sequence[Any], first: Any, stride: int) -> None:
        def run_next(index: Array) -> Array:
            run_team(InterpretedTeam(tiling), index, refs)
            return index + stride

        lax.while_loop(lambda index: index < num_teams, run_next, first)

    def in_threads(*refs: Any) -> None:
        in_turn(refs, lax.axis_index("thread"), _INTERPRETER_THREADS)

    with ignore_varying_axes():
        if interpret is True:
            results = _call_as_xla(
                lambda *refs: in_turn(refs, np.int32(0), 1), flat_inputs, flat_outputs, name
            )
        elif interpret:
            mesh = {"num_threads": _INTERPRETER_THREADS, "thread_name": "thread"}
            results = _call_mosaic(in_threads, flat_inputs, flat_outputs, mesh, interpret=interpret)
        else:
            num_blocks = math.ceil(num_teams * tiling.lanes / THREADS_PER_BLOCK)
            results = _call_mosaic(
                on_gpu,
                flat_inputs,
                flat_outputs,
                {"grid": (num_blocks,), "grid_names": ("block",), "kernel_name": name},
                compiler_params=plgpu.CompilerParams(
                    lowering_semantics=plgpu.LoweringSemantics.Lane,
                    # Teams branch apart, so a barrier for the whole block could hang.
                    unsafe_no_auto_barriers=True,
                    reduction_scratch_bytes=0,
                ),
            )
    return unflatten(output_tree, results)


def _in_place(outputs: Sequence[Any]) -> bool:
    return not isinstance(outputs[0], jax.ShapeDtypeStruct)


def _call_as_xla(body: Callable[..., None], inputs: list, outputs: list, name: str) -> Any:
    """Pallas's generic interpreter makes an XLA loop of the kernel, without callbacks."""
    initial = outputs if _in_place(outputs) else []
    return pl.pallas_call(
        lambda *refs: body(*refs[len(initial) :]),
        out_shape=[jax.ShapeDtypeStruct(output.shape, output.dtype) for output in outputs],
        input_output_aliases={i: i for i in range(len(initial))},
        interpret=True,
        name=name,
    )(*initial, *inputs)


def _call_mosaic(
    body: Callable[..., None], inputs: list, outputs: list, mesh: dict[str, Any], **options: Any
) -> Any:
    if _in_place(outputs):
        return call_in_place(body, inputs, outputs, mesh, **options)
    return plgpu.kernel(body, out_type=outputs, **mesh, **options)(*inputs)
