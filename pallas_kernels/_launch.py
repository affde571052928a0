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

from jembed._core._host_reports import report_if
from jembed._core._mailbox import LETTER_WORDS, Reader
from jembed.pallas_kernels._cuda_team import CudaTeam
from jembed.pallas_kernels._interpreted_team import InterpretedTeam, Outbox
from jembed.pallas_kernels._jax_compat import call_in_place, for_every_card, ignore_varying_axes
from jembed.pallas_kernels._team import Team
from jembed.pallas_kernels._tiling import THREADS_PER_BLOCK, WARP, Tiling

Kernel = Callable[[Team, Array, Any, Any], None]
"""`kernel(team, team_index, input_refs, output_refs)`"""
CREWS_PER_LAUNCH = 32
"""A launch has room for only so many arguments, and each crew adds to the time of compiling."""


class Crew(NamedTuple):
    """The teams that run one kernel, on pytrees of inputs and outputs."""

    kernel: Kernel
    inputs: Any
    outputs: Any
    """An array is updated in place, and a `ShapeDtypeStruct` stands for a new one.

    With None, it writes its own part of the outputs of the launch's first crew.
    """
    num_teams: int
    tiling: Tiling
    prepare: Callable[[Team, Any], Any] = lambda warp, inputs: inputs
    """Each whole warp runs this first, and its teams get the result as their inputs."""
    readers: Sequence[Reader] = ()
    """Those to whom a team may post one letter."""

    @property
    def num_blocks(self) -> int:
        return math.ceil(self.num_teams * self.tiling.lanes / THREADS_PER_BLOCK)


def launch(crews: Sequence[Crew], *, name: str, interpret: bool) -> list[Any]:
    """Runs independent crews in one launch, and returns the outputs of each."""
    if not crews:
        return []
    outboxes = [
        jax.ShapeDtypeStruct((crew.num_teams * (1 + LETTER_WORDS),), np.int32)
        if interpret and crew.readers else None
        for crew in crews
    ]  # fmt: skip
    inputs, input_tree = jax.tree.flatten([crew.inputs for crew in crews])
    outputs, output_tree = jax.tree.flatten(([crew.outputs for crew in crews], outboxes))

    def each_crew(refs: Sequence[Any]) -> Any:
        input_refs = input_tree.unflatten(refs[: len(inputs)])
        output_refs, letters = output_tree.unflatten(refs[len(inputs) :])
        output_refs = [output_refs[0] if own is None else own for own in output_refs]
        return zip(crews, input_refs, output_refs, letters, strict=True)

    def on_gpu(*refs: Any) -> None:
        block = lax.axis_index("block")
        firsts = itertools.accumulate((crew.num_blocks for crew in crews), initial=0)
        for (crew, *own, _), first in zip(each_crew(refs), firsts, strict=False):
            run = functools.partial(_run_block, crew, block - first, *own)
            if len(crews) == 1:
                run()
            else:
                pl.when((block >= first) & (block < first + crew.num_blocks))(run)

    def in_turn(*refs: Any) -> None:
        for own in each_crew(refs):
            _interpret_teams(*own)

    with ignore_varying_axes():
        if interpret:
            results = _call_as_xla(in_turn, inputs, outputs, name)
            return _after_delivery(crews, *output_tree.unflatten(results))
        num_blocks = sum(crew.num_blocks for crew in crews)
        with for_every_card():
            results = _call_mosaic(on_gpu, inputs, outputs, num_blocks, name)
        return output_tree.unflatten(results)[0]


def _run_block(crew: Crew, block: Array, inputs: Any, outputs: Any) -> None:
    inputs = crew.prepare(CudaTeam(WARP, block), inputs)
    team = CudaTeam(crew.tiling, block)
    pl.when(team.index < crew.num_teams)(lambda: crew.kernel(team, team.index, inputs, outputs))


def _interpret_teams(crew: Crew, inputs: Any, outputs: Any, letters: Any) -> None:
    inputs = crew.prepare(InterpretedTeam(WARP), inputs)

    def run_next(index: Array) -> Array:
        outbox = None if letters is None else Outbox(letters, index, crew.readers)
        crew.kernel(InterpretedTeam(crew.tiling, outbox), index, inputs, outputs)
        return index + 1

    lax.while_loop(lambda index: index < crew.num_teams, run_next, jnp.int32(0))


def _after_delivery(crews: Sequence[Crew], outputs: list, outboxes: list) -> list:
    """An interpreter cannot reach the mailbox, so a callback hands each reader its first letter."""
    posted = {
        number: letters.reshape(crews[number].num_teams, -1)
        for number, letters in enumerate(outboxes)
        if letters is not None
    }
    if not posted:
        return outputs

    def deliver(posted: dict[int, np.ndarray]) -> None:
        for crew, letters in posted.items():
            for number, reader in enumerate(crews[crew].readers, 1):
                for letter in letters[letters[:, 0] == number][:1]:
                    reader(letter[1:].tolist())

    has_any = jnp.stack([letters[:, 0].any() for letters in posted.values()]).any()
    zero = report_if(has_any, deliver, posted, fails=False)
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
