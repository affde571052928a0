"""Moves arrays between pinned host memory and the device."""

from typing import Any

import jax
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import ad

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


def with_tangent_on_device(array: Array) -> Array:
    """For an array that is being differentiated. A scan puts every cotangent on the device."""
    return _same.bind(array)


_same = Primitive("jembed_tangent_on_device")
_same.def_impl(lambda array: array)
ad.primitive_jvps[_same] = lambda arrays, tangents: (*arrays, move_to("device", *tangents))
