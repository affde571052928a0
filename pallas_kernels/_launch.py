"""Runs a kernel on a GPU or in an interpreter. All that depends on jax's version is here."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array, lax
from jax._src import config
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jembed.pallas_kernels._team import InterpretedTeam, Team
from jembed.pallas_kernels._tiling import THREADS_PER_BLOCK, Tiling

Interpret = Any
"""False, True or an `InterpretGPUParams`, as in Pallas."""
Kernel = Callable[[Team, Array, Any, Any], None]
"""`kernel(team, team_index, input_refs, output_refs)`"""

_OLDEST_COMPILING_JAX = (0, 11, 2)
_OLDEST_COMPUTE_CAPABILITY = (8, 0)
# Mosaic's interpreter sees races between the threads of a block, but not between blocks.
_INTERPRETER_THREADS = 3


def unsupported_reason(device_kind: str | None, compute_capability: str | None) -> str | None:
    """Why the kernels cannot run on this GPU with the installed jax, or None if they can.

    None for an argument means that it is unknown, as when compiling for an absent card.
    """
    if jax.__version_info__ < _OLDEST_COMPILING_JAX:
        needed = ".".join(map(str, _OLDEST_COMPILING_JAX))
        return f"the Pallas kernels need jax {needed} or later, and this is {jax.__version__}"
    if compute_capability is None:
        return None
    card = device_kind or "this GPU"
    major, _, minor = compute_capability.partition(".")
    if not (major.isdigit() and minor.isdigit()):
        return f"the Pallas kernels need an NVIDIA GPU, and {card} is a {compute_capability}"
    if (int(major), int(minor)) < _OLDEST_COMPUTE_CAPABILITY:
        needed = ".".join(map(str, _OLDEST_COMPUTE_CAPABILITY))
        return (
            f"the Pallas kernels need compute capability {needed} or later,"
            f" and {card} has {compute_capability}"
        )
    return None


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
        kernel(team, index, input_tree.unflatten(input_refs), output_tree.unflatten(output_refs))

    def on_gpu(*refs: Any) -> None:
        from jembed.pallas_kernels._cuda_team import CudaTeam

        team = CudaTeam(tiling, lax.axis_index("block"))
        pl.when(team.index < num_teams)(lambda: run_team(team, team.index, refs))

    def in_turn(refs: Sequence[Any], first: Any, stride: int) -> None:
        def run_next(index: Array) -> Array:
            run_team(InterpretedTeam(tiling), index, refs)
            return index + stride

        lax.while_loop(lambda index: index < num_teams, run_next, first)

    def in_threads(*refs: Any) -> None:
        in_turn(refs, lax.axis_index("thread"), _INTERPRETER_THREADS)

    # Kernels run below shard_map's bookkeeping of varying axes, which refs do not support.
    with config._check_vma(False):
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
    return output_tree.unflatten(results)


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
    if not _in_place(outputs):
        return plgpu.kernel(body, out_type=outputs, **mesh, **options)(*inputs)
    if jax.__version_info__ < _OLDEST_COMPILING_JAX:

        def on_refs(refs: list) -> None:
            pl.core_map(plgpu.Mesh(**mesh), **options)(lambda: body(*refs))

        return pl.run_state(on_refs)(inputs + outputs)[len(inputs) :]
    refs = [jax.new_ref(output) for output in outputs]
    plgpu.kernel(lambda *inputs: body(*inputs, *refs), out_type=(), **mesh, **options)(*inputs)
    return [jax.freeze(ref) for ref in refs]
