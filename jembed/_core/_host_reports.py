"""Lets a compiled program call Python when, and only when, something is wrong."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

from jembed._core._varying import vary_alike, varying_axes


def report_if(faulty: Array, report: Callable[..., None], *arrays: Any, fails: bool) -> Array:
    """Calls `report(*arrays)` on the host if `faulty`. The int32 zero it returns must be used.

    `arrays` is a pytree of integers. `fails` says that `report` raises, and does not just warn.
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

    return _report.bind(*vary_alike([faulty, *leaves]), report=on_host, fails=fails)


def can_report(context: mlir.LoweringRuleContext, fails: bool) -> bool:
    """A program for another machine has no Python to call, so it cannot warn, or fail by choice."""
    is_for_here = not context.module_context.lowering_parameters.for_export
    try:
        is_for_here = is_for_here and context.module_context.get_backend() is not None
    except RuntimeError:  # It is being compiled for a device that is not here.
        is_for_here = False
    if fails and not is_for_here:
        raise ValueError(
            'an exported program has no Python to call, so it cannot honour "error" for what is out'
            ' of range. Export it with "skip", and check the input before the call.'
        )
    return is_for_here


def _at_once(faulty: Array, *arrays: Array, report: Callable, fails: bool) -> Array:
    if faulty:
        report(*map(np.asarray, arrays))
    return jnp.zeros((), np.int32)


def _lower(context: mlir.LoweringRuleContext, *values: Any, report: Callable, fails: bool) -> Any:
    reports = can_report(context, fails)

    def on_host(*arrays: Array) -> np.ndarray:
        report(*map(np.asarray, arrays))
        return np.zeros((), np.int32)

    def check(faulty: Array, *arrays: Array) -> Array:
        zero = vary_alike(jnp.zeros((), np.int32), faulty)
        if not reports:
            return zero
        # Unlike a debug callback, a pure one has no effect, which would leave jit's fast dispatch.
        result = jax.ShapeDtypeStruct((), np.int32)
        return lax.cond(
            faulty, lambda: zero + jax.pure_callback(on_host, result, *arrays), lambda: zero
        )

    return mlir.lower_fun(check, multiple_results=False)(context, *values)


def _batch(operands: Sequence, axes: Sequence, *, report: Callable, fails: bool) -> tuple:
    """A batched cond would call the host every time."""
    size = next(a.shape[axis] for a, axis in zip(operands, axes, strict=True) if axis is not None)
    faulty, *arrays = (
        batching.bdim_at_front(array, axis, size)
        for array, axis in zip(operands, axes, strict=True)
    )

    def report_first(faulty: np.ndarray, *arrays: np.ndarray) -> None:
        report(*(array[faulty.argmax()] for array in arrays))

    return _report.bind(faulty.any(), faulty, *arrays, report=report_first, fails=fails), None


_report = Primitive("jembed_report")
_report.def_impl(_at_once)
_report.def_abstract_eval(lambda faulty, *_, **__: faulty.update(dtype=np.dtype(np.int32)))
mlir.register_lowering(_report, _lower)
batching.primitive_batchers[_report] = _batch
