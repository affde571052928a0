"""Lets a compiled program call Python when, and only when, something is wrong."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

from jembed._core import _fault_log
from jembed._core._deferred import is_deferring, lower_placeholder
from jembed._core._varying import vary_alike, varying_axes, without_varying_axes

FaultRecord = tuple[_fault_log.Reader, Sequence[Any]]
"""A reader and four int32 scalars, of which the first is 0 if there is nothing to tell."""

find_record_writer: Any = None
"""`_kernels`, a layer above, sets this function. It gives the GPU's kernel, if that can run."""


def report_if(
    faulty: Array,
    report: Callable[..., None],
    *arrays: Any,
    fails: bool,
    records: Callable[..., Sequence[FaultRecord]] | None = None,
    summary: str = "an input of this request is out of the range that the model allows.",
) -> Array:
    """Calls `report(*arrays)` on the host if `faulty`. The int32 zero it returns must be used.

    `arrays` is a pytree of integers. `fails` says that `report` raises, and does not just warn.
    The host must wait for a GPU to learn whether to call, so a GPU that only warns writes the
    traced `records(*arrays)` to the fault log instead. A `Server` has no `report`, and so raises
    or warns with the `summary`.
    """
    leaves, tree = jax.tree.flatten(arrays)
    if fails and (axes := tuple(sorted(varying_axes(faulty), key=str))):
        # If one device failed alone, the others would wait for it in their next collective.
        own, nobody = lax.axis_index(axes), lax.axis_size(axes)
        first = lax.pmin(jnp.where(faulty, own, nobody), axes)
        faulty = first < nobody
        leaves = [lax.psum(jnp.where(own == first, leaf, 0), axes) for leaf in leaves]

    def on_host(*leaves: np.ndarray) -> None:
        report(*tree.unflatten(leaves))

    write = None if fails or records is None else lambda *leaves: records(*tree.unflatten(leaves))
    operands = vary_alike([faulty, *leaves])
    return _report.bind(*operands, report=on_host, fails=fails, records=write, summary=summary)


def can_report(context: mlir.LoweringRuleContext, fails: bool) -> bool:
    """A program for another machine has no Python to call, so it cannot warn, or fail by choice."""
    is_for_here = _is_for_this_process(context)
    if fails and not is_for_here:
        raise ValueError(
            'an exported program has no Python to call, so it cannot honour "error" for what is out'
            ' of range. Export it with "skip", or keep= for pad_sequences, and check the input'
            " before the call."
        )
    if is_for_here and not fails and _may_write(context):
        _fault_log.tie_to_this_process(context.module_context)
    return is_for_here


def _is_for_this_process(context: mlir.LoweringRuleContext) -> bool:
    if context.module_context.lowering_parameters.for_export:
        return False
    try:
        return context.module_context.get_backend() is not None
    except RuntimeError:  # It is being compiled for a device that is not here.
        return False


def _may_write(context: mlir.LoweringRuleContext) -> bool:
    return "cuda" in context.module_context.platforms and find_record_writer() is not None


def _at_once(faulty: Array, *arrays: Array, report: Callable, **_: Any) -> Array:
    if faulty:
        report(*map(np.asarray, arrays))
    return jnp.zeros((), np.int32)


def _lower(
    context: mlir.LoweringRuleContext, *values: Any, report: Callable, records: Any, **told: Any
) -> Any:
    if is_deferring(context):
        return lower_placeholder(context, values, "report", lambda x, *_: {"faulty": x, **told})
    reports = can_report(context, told["fails"])
    if reports and records and _may_write(context) and _fault_log.for_gpus():
        write: Any = find_record_writer()
        context = context.replace(
            avals_in=[*map(without_varying_axes, context.avals_in)],
            avals_out=[*map(without_varying_axes, context.avals_out)],
        )
        return mlir.lower_fun(lambda _, *arrays: write(records(*arrays)), False)(context, *values)

    def check(faulty: Array, *arrays: Array) -> Array:
        zero = vary_alike(jnp.zeros((), np.int32), faulty)
        if not reports:
            return zero
        return lax.cond(faulty, lambda: zero + _call.bind(*arrays, report=report), lambda: zero)

    return mlir.lower_fun(check, multiple_results=False)(context, *values)


def _lower_call(context: mlir.LoweringRuleContext, *values: Any, report: Callable) -> Any:
    """JAX's own callbacks need a CPU device, and one with an effect leaves jit's fast dispatch."""

    def on_host(*arrays: np.ndarray) -> tuple[np.ndarray]:
        report(*arrays)
        return (np.zeros((), np.int32),)

    avals: Any = context.avals_in, context.avals_out
    return mlir.emit_python_callback(
        context, on_host, None, values, *avals, has_side_effect=False, returns_token=False
    )[0]


def _batch(
    operands: Sequence, axes: Sequence, *, report: Callable, records: Any, **told: Any
) -> tuple:
    """A batched cond would call the host every time."""
    size = next(a.shape[axis] for a, axis in zip(operands, axes, strict=True) if axis is not None)
    faulty, *arrays = (
        batching.bdim_at_front(array, axis, size)
        for array, axis in zip(operands, axes, strict=True)
    )

    def of_first(function: Callable, faulty: Any, *arrays: Any) -> Any:
        return function(*(array[faulty.argmax()] for array in arrays))

    zero = _report.bind(
        faulty.any(), faulty, *arrays, report=functools.partial(of_first, report), **told,
        records=records and functools.partial(of_first, records),
    )  # fmt: skip
    return zero, None


_report = Primitive("jembed_report")
_report.def_impl(_at_once)
_report.def_abstract_eval(lambda faulty, *_, **__: faulty.update(dtype=np.dtype(np.int32)))
mlir.register_lowering(_report, _lower)
batching.primitive_batchers[_report] = _batch

_call = Primitive("jembed_call_host")
_call.def_abstract_eval(
    lambda first, *_, **__: first.update(
        shape=(), dtype=np.dtype(np.int32), sharding=first.sharding.update(spec=jax.P())
    )
)
mlir.register_lowering(_call, _lower_call, cacheable=False)
