"""Moves arrays between pinned host memory and the device, and checks that they fit there."""

import math
import os
from typing import Any

import jax
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import ad, mlir

from jembed._core._warnings import warn_slow

_SPACES = {"device": jax.memory.Space.Device, "pinned_host": jax.memory.Space.Host}
_LIMIT, _DEFAULT_LIMIT_GIB = "XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB", 64
_MOST_SPARE_GIB = 8


@jax.jit
def _copy_to_device(array: Array) -> Array:
    return jax.device_put(array, _SPACES["device"])


def move_to(kind: str, leaf: Any) -> Any:
    if not isinstance(leaf, Array) or jax.typeof(leaf).memory_space == _SPACES[kind]:
        return leaf
    if isinstance(leaf, jax.core.Tracer):
        return jax.device_put(leaf, _SPACES[kind])
    if kind == "device":  # On a CPU, jax 0.12 can move a program's result back only under jit.
        return _copy_to_device(leaf)
    return jax.device_put(leaf, leaf.sharding.with_memory_kind(kind))


def check_pool_can_hold(num_bytes: int) -> None:
    """XLA's pool grows by a power of two, or by what is left of its limit, and never shrinks."""
    size, limit = num_bytes / 2**30, int(os.environ.get(_LIMIT, _DEFAULT_LIMIT_GIB))
    block = min(2 ** (num_bytes - 1).bit_length() / 2**30, limit)
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30
    needs = f"a table or its optimizer's state needs {size:,.1f} GiB of pinned memory"
    advice = (
        f"Before JAX starts, set {_LIMIT} to just above what all pinned arrays need together, which"
        f" for this one alone is {math.floor(size) + 1}."
    )
    if size > memory:
        raise ValueError(f'{needs}, but the host has {memory:,.0f} GiB. Use memory="ssd".')
    if size > limit:
        raise ValueError(f"{needs}, but XLA pins at most {limit:,} GiB. {advice}")
    rounding = f"{needs}, which XLA rounds up to {block:,.0f} GiB"
    if block > memory:
        raise ValueError(f"{rounding}, but the host has {memory:,.0f} GiB. {advice}")
    if block - size > _MOST_SPARE_GIB:
        warn_slow(f"{rounding}. {advice}")


def typed_as_on_device(array: Array) -> Array:
    """Moves nothing. JAX's rules disagree on where the cotangent of an array on the host lies."""
    return _retyped.bind(array)


def _jvp(arrays: tuple, tangents: tuple) -> tuple:
    result, (tangent,) = typed_as_on_device(*arrays), tangents
    is_retyped = isinstance(result, jax.core.Tracer)
    return result, move_to("device", tangent) if is_retyped else tangent


_retyped = Primitive("jembed_typed_as_on_device")
_retyped.def_impl(lambda array: array)
_retyped.def_abstract_eval(lambda array: array.update(memory_space=_SPACES["device"]))
mlir.register_lowering(_retyped, lambda context, array: [array])
ad.primitive_jvps[_retyped] = _jvp
