"""The arrays of a model or an optimizer, as things that can be read and replaced."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
from jax import Array


@dataclasses.dataclass(frozen=True)
class Leaf:
    """An array, a Python number or a ShapeDtypeStruct in a model or an optimizer."""

    get: Callable[[], Any]
    set: Callable[[Any], None]
    variable: Any = None
    """The one that it is in, if any."""


def check_concrete(value: Any, name: str) -> None:
    if isinstance(value, jax.ShapeDtypeStruct | jax.core.Tracer):
        raise TypeError(f"{name} has no values. Use a real model, outside jit and eval_shape.")


def sharding_of(value: Any) -> Any:
    """Where an array is committed to, or where a ShapeDtypeStruct asks to be; else None."""
    sharding = getattr(value, "sharding", None)
    if isinstance(value, Array) and not value.committed:
        return None
    if isinstance(getattr(sharding, "mesh", None), jax.sharding.AbstractMesh):
        assert sharding is not None
        mesh = jax.sharding.get_mesh()
        fits = not mesh.empty and mesh.shape == sharding.mesh.shape
        return jax.sharding.NamedSharding(mesh, sharding.spec) if fits else None
    return sharding
