"""Runs a function on each shard, whatever the mesh's axes are: Auto, Explicit or already Manual."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Hashable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

from jembed._core._varying import varying_axes
from jembed.sharding._schemes import Axes

AnyMesh = Mesh | AbstractMesh


def manual_axes() -> Axes:
    """Those of the enclosing shard_maps."""
    return tuple(jax.sharding.get_abstract_mesh().manual_axes)


def not_manual(axes: Iterable[str]) -> Axes:
    manual = manual_axes()
    return tuple(axis for axis in axes if axis not in manual)


def without(axes: Iterable[str], others: Iterable[str]) -> Axes:
    others = set(others)
    return tuple(axis for axis in axes if axis not in others)


def size_of(mesh: AnyMesh, axes: Iterable[str]) -> int:
    return math.prod(mesh.shape[axis] for axis in axes)


def index_along(axes: Axes) -> Any:
    return lax.axis_index(axes) if axes else 0


def axes_in(entry: Any) -> Axes:
    """Of one entry of a PartitionSpec."""
    return () if entry is None else entry if isinstance(entry, tuple) else (entry,)


def axes_by_dimension(spec: PartitionSpec) -> tuple[Axes, ...]:
    """A spec with reduced axes refuses to be iterated over."""
    return tuple(map(axes_in, spec.update(reduced=frozenset(), unreduced=frozenset())))


def spec_of(*dimensions: Axes) -> PartitionSpec:
    while dimensions and not dimensions[-1]:
        dimensions = dimensions[:-1]
    return PartitionSpec(*(axes or None for axes in dimensions))


def typed_axes(array: Any) -> tuple[Axes, ...]:
    """The Explicit axes along each of an array's dimensions."""
    if not isinstance(array, Array):
        return ((),) * jnp.ndim(array)
    return axes_by_dimension(jax.typeof(array).sharding.spec)


def mesh_of(*trees: Any) -> AbstractMesh | None:
    """The mesh of the context, or else of the first array that lies on one."""
    if not (current := jax.sharding.get_abstract_mesh()).empty:
        return current
    arrays = (leaf for leaf in jax.tree.leaves(trees) if isinstance(leaf, Array))
    meshes = (jax.typeof(array).sharding.mesh for array in arrays)
    return next((mesh for mesh in meshes if not mesh.empty), None)


def open_mesh_of(*trees: Any) -> AbstractMesh | None:
    """`mesh_of`, unless what runs here already sees one device's arrays."""
    mesh = mesh_of(*trees)
    if mesh is None or size_of(mesh, without(mesh.axis_names, mesh.manual_axes)) == 1:
        return None
    return mesh


def on_mesh_of(array: Array) -> contextlib.AbstractContextManager:
    """For tracing. With no current mesh, `zeros_like` would drop an array's Explicit axes."""
    mesh = mesh_of(array) if any(typed_axes(array)) else None
    return contextlib.nullcontext() if mesh is None else jax.sharding.use_abstract_mesh(mesh)


def tracks_varying_axes() -> bool:
    """False inside a shard_map with check_vma=False."""
    manual = manual_axes()
    return not manual or bool(varying_axes(lax.axis_index(manual[0])))


def keeping(spec: PartitionSpec, axes: Iterable[str]) -> PartitionSpec:
    return spec_of(*(tuple(a for a in own if a in axes) for own in axes_by_dimension(spec)))


def retyped(array: Any, mesh: AnyMesh, spec: PartitionSpec) -> Any:
    """Moves `array` to where `spec` says along the Explicit axes."""
    if not mesh.explicit_axes:
        return array
    array, spec = jnp.asarray(array), keeping(spec, mesh.explicit_axes)
    now = jax.typeof(array).sharding
    is_plain = not (now.mesh.empty or now.spec.reduced or now.spec.unreduced)
    if is_plain and spec_of(*typed_axes(array)) == spec:
        return array
    return jax.sharding.reshard(array, NamedSharding(mesh, spec))


def mesh_in_context(mesh: AnyMesh, table_name: str = "a table") -> AnyMesh:
    current = jax.sharding.get_abstract_mesh()
    if current.empty or current == mesh.abstract_mesh:
        return mesh
    if current.shape != mesh.shape:
        raise ValueError(
            f"{table_name} lies on the mesh {dict(mesh.shape)}, but the current one is"
            f" {dict(current.shape)}. Make the table on the mesh that the program runs on."
        )
    return current


def reshard(array: Any, mesh: AnyMesh, spec: PartitionSpec) -> Array:
    """Moves `array` to where `spec` says, along all the axes that are not Manual."""
    mesh = mesh_in_context(mesh)
    array = retyped(array, mesh, spec)
    if not mesh.auto_axes:
        return array
    return lax.with_sharding_constraint(array, NamedSharding(mesh, keeping(spec, mesh.auto_axes)))


@dataclasses.dataclass(frozen=True)
class _Keyed:
    key: Hashable
    function: Callable = dataclasses.field(compare=False)


@functools.lru_cache(maxsize=256)
def _compiled(keyed: _Keyed) -> Callable:
    return jax.jit(keyed.function)


def per_shard(
    function: Callable,
    mesh: AnyMesh,
    in_specs: Any,
    out_specs: Any,
    *,
    checked: bool = True,
    key: Hashable = None,
) -> Callable:
    """`shard_map` over the axes that are not Manual yet. The specs may name the others too.

    Calls with an equal `key` must do the same, and share one compilation outside jit.
    """

    def mapped(*arguments: Any) -> Any:
        used = mesh_in_context(mesh)
        free = without(used.axis_names, used.manual_axes)
        if not free:
            return function(*arguments)
        arguments = jax.tree.map(
            lambda spec, tree: jax.tree.map(lambda array: retyped(array, used, spec), tree),
            in_specs,
            arguments,
        )
        inputs, outputs = jax.tree.map(lambda spec: keeping(spec, free), (in_specs, out_specs))
        return jax.shard_map(
            function,
            mesh=used,
            in_specs=inputs,
            out_specs=outputs,
            axis_names=frozenset(free),
            check_vma=tracks_varying_axes() if used.manual_axes else checked,
        )(*arguments)

    def call(*arguments: Any) -> Any:
        if manual_axes():
            return mapped(*arguments)
        # Outside jit, shard_map would compile each operation by itself.
        compiled = jax.jit(mapped) if key is None else _compiled(_Keyed((key, mesh), mapped))
        return compiled(*arguments)

    return call


def replicate(array: Any) -> Any:
    """`array`, whole on each device along the Explicit axes."""
    if not any(typed_axes(array)):
        return array
    return per_shard(_same, mesh_of(array), (PartitionSpec(),), PartitionSpec())(array)  # type: ignore[arg-type]


def to_host(array: Any) -> np.ndarray:
    """A copy. If other processes have parts of `array`, they must all call this."""
    if not array.is_fully_addressable and not array.is_fully_replicated:
        whole = NamedSharding(array.sharding.mesh, PartitionSpec())
        array = jax.jit(_same, out_shardings=whole)(array)
    return np.array(array)


def _same(array: Array) -> Array:
    return array


def as_matrix(array: Array) -> Array:
    """The slices along the first axis, as rows."""
    if array.ndim == 2:
        return array
    if any((axes := typed_axes(array))[1:]):
        array = retyped(array, jax.typeof(array).sharding.mesh, spec_of(axes[0]))
    return array.reshape(array.shape[0], math.prod(array.shape[1:]))


def dependency_token(array: Array) -> Array:
    """An int32 0 that XLA cannot know until `array` has been computed."""
    corner = tuple(slice(None if axes else 1) for axes in typed_axes(array))
    return jnp.minimum(jnp.any(array[corner] == 0).astype(np.int32), 0)
