"""All that depends on jax's version or on its private modules."""

import contextlib
import dataclasses
import sys
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax._src import config, state
from jax._src.pallas.mosaic_gpu import core as gpu_core
from jax._src.pallas.mosaic_gpu import lowering
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.core import Primitive
from jaxlib.mlir import ir

_OLDEST_COMPILING_JAX = (0, 11, 2)
_OLDEST_PYTHON_OF_THAT_JAX = (3, 12)
_OLDEST_COMPUTE_CAPABILITY = (8, 0)


def unsupported_reason(device_kind: str | None, compute_capability: str | None) -> str | None:
    """Why the kernels cannot run on this GPU with the installed jax, or None if they can.

    None for an argument means that it is unknown, as when compiling for an absent card.
    """
    if jax.__version_info__ < _OLDEST_COMPILING_JAX:
        needed = ".".join(map(str, _OLDEST_COMPILING_JAX))
        reason = f"the Pallas kernels need jax {needed} or later, and this is {jax.__version__}"
        if sys.version_info < _OLDEST_PYTHON_OF_THAT_JAX:
            return f"{reason}. That jax needs Python 3.12 or later, so install it with one"
        return reason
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


def ignore_varying_axes() -> contextlib.AbstractContextManager:
    """Suspends shard_map's bookkeeping of varying axes, which kernels do not support."""
    return config._check_vma(False)


@dataclasses.dataclass(frozen=True)
class _OldestCard(jax.sharding.AbstractDevice):
    compute_capability: str = ".".join(map(str, _OLDEST_COMPUTE_CAPABILITY))


def for_every_card() -> contextlib.AbstractContextManager:
    """Makes Mosaic keep to the oldest card's instructions, which are all that the kernels need.

    Otherwise it asks JAX's default device, which need not be the one that the program is for, and
    takes a CPU for an H100. Compiling that for an A100 aborts the process.
    """
    card = _OldestCard("any NVIDIA GPU", num_cores=None, platform="gpu")
    # Only a mesh with no axes goes with the arrays of any other.
    return jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), (), abstract_device=card))


def call_in_place(body: Callable[..., None], inputs: list, outputs: list, **options: Any) -> list:
    """Runs the Mosaic kernel `body(*input_refs, *output_refs)`, and returns the changed outputs."""
    # A ref may not vary over a mesh axis. These free reshapes drop that from the type.
    refs = [jax.new_ref(output[None].squeeze(0)) for output in outputs]
    plgpu.kernel(lambda *inputs: body(*inputs, *refs), out_type=(), **options)(*inputs)
    return [jax.freeze(ref) for ref in refs]


def inline(
    emit: Callable[..., Any], *args: Any, result: Any = None, has_effect: bool = False
) -> Any:
    """Like `plgpu.inline_mgpu`, but a ref counts as written only if there is no `result`.

    That one counts every ref as written, and jax 0.12 refuses to write to a kernel's inputs.
    `args` and `result` are pytrees, in which `emit` has refs as memrefs, scalars as MLIR values and
    arrays as `FragmentedArray`s. With `has_effect`, it is kept though it writes to no ref.
    """
    (leaves, tree), (types, result_tree) = jax.tree.flatten(args), jax.tree.flatten(result)

    def flat(*leaves: Any) -> list:
        return result_tree.flatten_up_to(emit(*tree.unflatten(leaves)))

    results = _inline_p.bind(*leaves, emit=flat, types=tuple(types), has_effect=has_effect)
    return result_tree.unflatten(results)


_inline_p = Primitive("jembed_inline")
_inline_p.multiple_results = True


@_inline_p.def_effectful_abstract_eval
def _inline_types(*avals: Any, emit: Any, types: tuple, has_effect: bool) -> tuple[list, set]:
    if has_effect:
        return [], {gpu_core._memory_effect}
    refs = [i for i, aval in enumerate(avals) if isinstance(aval, state.AbstractRef)]
    effect = state.ReadEffect if types else state.WriteEffect
    return [jax.core.ShapedArray(each.shape, each.dtype) for each in types], {*map(effect, refs)}


@lowering.register_lowering_rule(_inline_p, plgpu.LoweringSemantics.Lane)
def _lower_inline(ctx: Any, *args: Any, emit: Any, types: tuple, **_: Any) -> Sequence[Any]:
    values = emit(
        *(
            arg if aval.shape else lowering._ensure_ir_value(arg, aval.dtype)
            for arg, aval in zip(args, ctx.avals_in, strict=True)
        )
    )
    return [
        mgpu.FragmentedArray.splat(value, (), is_signed=mgpu.utils.is_signed(each.dtype))
        if isinstance(value, ir.Value) else value
        for value, each in zip(values, types, strict=True)
    ]  # fmt: skip


def from_registers(vectors: Sequence[ir.Value], layout: Any, dtype: Any) -> mgpu.FragmentedArray:
    """The 1-D array in a tiled `layout` of which each thread holds these vectors."""
    registers = np.empty((len(vectors), 1), object)
    for i, vector in enumerate(vectors):
        registers[i, 0] = vector
    return mgpu.FragmentedArray(
        _registers=registers, _layout=layout.to_mgpu(), _is_signed=mgpu.utils.is_signed(dtype)
    )
