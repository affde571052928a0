"""Cuts a batch over a mesh, and runs a lookup on each device's part."""

import itertools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import numpy as np

from jembed._core._varying import varying_axes
from jembed._ids._bags import Bags
from jembed._ids._parts import has_parts
from jembed.sharding._mapping import (
    AnyMesh,
    manual_axes,
    mesh_in_context,
    per_shard,
    size_of,
    spec_of,
    tracks_varying_axes,
    typed_axes,
    without,
)
from jembed.sharding._schemes import Axes
from jembed.sharding._shard import Shard
from jembed.sharding._sharded_table import ShardedTable, layout_of, stored_array


def _first_array(value: Any) -> Any:
    """The one whose first axis can be cut; flat `Bags` have none."""
    if isinstance(value, Bags):
        return value.offsets if has_parts(value) else None
    return value if np.ndim(value) else None


def batch_axes(mesh: AnyMesh, values: Sequence[Any]) -> Axes:
    """The axes to cut the first dimension of all these ids along.

    Explicit axes are used as the ids' type says. An Auto axis is used if it divides the batch,
    since nothing tells how the batch lies, and moving it costs little.
    """
    mesh, arrays = mesh_in_context(mesh), [*map(_first_array, values)]
    if not arrays or any(array is None for array in arrays):
        return ()
    size = math.gcd(*(array.shape[0] for array in arrays))
    typed = [typed_axes(array)[0] for array in arrays]
    fitting = [axes for axes in typed if size % size_of(mesh, axes) == 0]
    explicit = max(fitting, key=lambda axes: size_of(mesh, axes), default=())
    subsets = itertools.chain.from_iterable(
        itertools.combinations(mesh.auto_axes, count) for count in range(len(mesh.auto_axes) + 1)
    )
    choices = [explicit + axes for axes in subsets if size % size_of(mesh, explicit + axes) == 0]
    return max(choices, key=lambda axes: size_of(mesh, axes)) if size else ()


def dimensions_of(mesh: AnyMesh, ids: Any, rank: int) -> tuple[Axes, ...]:
    """The axes along each of the first `rank` dimensions of the ids, and so of the result."""
    later = () if isinstance(ids, Bags) else typed_axes(ids)[1:rank]
    return (batch_axes(mesh, [ids]), *later)[:rank]


def over_batch(
    function: Callable[[list[Shard], Any], Any],
    tables: Sequence[ShardedTable],
    batch: Any,
    dimensions: Sequence[Axes],
    key: Hashable,
) -> Any:
    """`function(shards, part of batch)`. The batch and the results are cut along `dimensions`.

    `key` stands for all that `function` closes over.
    """
    layouts = [layout_of(table) for table in tables]
    mesh = layouts[0].mesh
    cut = {axis for axes in dimensions for axis in axes}
    if tracks_varying_axes():
        cut = cut.union(*map(varying_axes, jax.tree.leaves(batch)))
    unknown = () if tracks_varying_axes() else manual_axes()

    def local(arrays: list, batch: Any) -> Any:
        shards = []
        for array, layout in zip(arrays, layouts, strict=True):
            # In an unchecked shard_map the caller sums gradients along all but the table's axes.
            own = without(unknown, without(unknown, layout.rows + layout.columns))
            senders = tuple(axis for axis in mesh.axis_names if axis in cut or axis in own)
            shards.append(Shard(array, layout, senders))
        return function(shards, batch)

    spec = spec_of(*dimensions)
    specs = [layout.spec for layout in layouts], spec
    mapped = per_shard(local, mesh, specs, spec, key=(key, *layouts, spec))
    return mapped([stored_array(table) for table in tables], batch)


def over_parts(function: Callable, mesh: AnyMesh | None, rows: Any, bags: Bags) -> Any:
    """`function(rows, bags)` of each part of `bags`, which has as large a part of the `rows`."""

    def local(rows: Any, bags: Bags) -> Any:
        rows = rows.reshape(bags.offsets.shape[0], -1, *rows.shape[1:])
        results = jax.vmap(function)(rows, bags)
        return jax.tree.map(lambda each: each.reshape(-1, *each.shape[2:]), results)

    if mesh is None:
        return local(rows, bags)
    spec = spec_of(batch_axes(mesh, [bags]))
    return per_shard(local, mesh, (spec, spec), spec)(rows, bags)
