"""Moves arrays between pinned host memory and the device."""

from typing import Any

import jax
from jax import Array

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
