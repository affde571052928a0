"""Moves arrays between pinned host memory and the device."""

from typing import Any

import jax
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import ad, mlir

_SPACES = {"device": jax.memory.Space.Device, "pinned_host": jax.memory.Space.Host}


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
