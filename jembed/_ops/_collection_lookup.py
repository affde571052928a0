"""Looks a batch's features up in a collection's stacks."""

import functools
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jembed._core._arguments import table_name_of
from jembed._core._inputs import common_dtype
from jembed._core._kernel_types import NO_ROW, IdPolicy
from jembed._ids._bags import Bags
from jembed._ids._packed import PackedFeatures
from jembed._ids._parts import has_parts
from jembed._ops._packing import check_features, pack_checked
from jembed._ops._pooling import Lookup, without_parts
from jembed._tables._layout import Layout
from jembed._tables._placement import check_matches, implementation_for
from jembed.sharding._batches import batch_axes, over_batch
from jembed.sharding._homes import pool_tablewise
from jembed.sharding._mapping import open_mesh_of
from jembed.sharding._sharded_table import from_array_sharding, is_sharded, layout_of


class _Piece(NamedTuple):
    name: str
    group: int
    shape: tuple[int, ...]


def look_up_features(
    layout: Layout,
    stacks: Sequence[Any],
    features: Mapping[str, Any] | PackedFeatures,
    concat: bool,
) -> Any:
    for stack, array in zip(layout.stacks, stacks, strict=True):
        check_matches(array, stack.placement, table_name_of(stack.tables[0][0]))
        if array.shape != stack.shape:
            raise ValueError(
                f"the array that holds table {stack.tables[0][0]!r} has the shape {array.shape},"
                f" not {stack.shape}. It was saved from a collection with other tables."
            )
    policies: dict[str, IdPolicy] = {}
    if not isinstance(features, PackedFeatures):
        features, policies = check_features(layout, features)
    elif features.layout != layout:
        raise ValueError(
            "these features were packed by a collection with other tables or features."
            " Pack them with this one."
        )

    def local(stacks: Sequence[Any], batch: Any) -> Any:
        is_packed = isinstance(batch, PackedFeatures)
        return _look_up(
            stacks, batch if is_packed else pack_checked(layout, batch, policies), concat
        )

    meshes = (layout_of(stack).mesh for stack in stacks if is_sharded(stack))
    if (mesh := next(meshes, None) or open_mesh_of(stacks, features)) is None:
        return local(stacks, features)
    tables = [s if is_sharded(s) else from_array_sharding(s, mesh) for s in stacks]
    values = features.bags if isinstance(features, PackedFeatures) else list(features.values())
    key = layout, concat, frozenset(policies.items())
    results = over_batch(local, tables, features, [batch_axes(mesh, values)], key)
    return (
        results if concat else {name: results[name] for name in layout.features if name in results}
    )


def _look_up(stacks: Sequence[Any], packed: PackedFeatures, concat: bool) -> Any:
    count = next((bags.offsets.shape[0] for bags in packed.bags if has_parts(bags)), 1)
    pieces = {
        name: _Piece(name, index, (count * shape[0], *shape[1:]) if shape else shape)
        for index, group in enumerate(packed.groups)
        for name, shape in group.shapes
    }
    ordered = [pieces[name] for name in packed.layout.features if name in pieces]
    runs = [list(run) for _, run in itertools.groupby(ordered, key=lambda piece: piece.group)]
    # The kernel can write a group's features side by side, which saves a pass over the result.
    features = [1] * len(packed.groups)
    if concat:
        _check_concatenable(ordered)
        for run in runs:
            group = packed.groups[run[0].group]
            if len(run) == len(group.shapes) and count == 1 and group.home is None:
                features[run[0].group] = len(run)
    pooled = [
        rows.reshape(count, rows.shape[0] // count, rows.shape[1])
        for rows in _pool(stacks, packed, features)
    ]
    if concat:
        return _concatenate(pooled, runs, features)
    blocks = _cut(pooled, [[piece] for piece in ordered])
    return {
        piece.name: block.reshape(*piece.shape, block.shape[2])
        for piece, block in zip(ordered, blocks, strict=True)
    }


def _pool(stacks: Sequence[Any], packed: PackedFeatures, features: Sequence[int]) -> list[Array]:
    """Each group's rows."""
    pooled: dict[int, Array] = {}
    by_kind: dict[tuple, dict[int | None, int]] = {}
    for index, group in enumerate(packed.groups):
        by_kind.setdefault((group.stack, group.mode, group.dtype), {})[group.home] = index
    for (stack, mode, dtype), groups in by_kind.items():
        stored = packed.layout.stacks[stack]
        policy = IdPolicy(stacks[stack].shape[0], NO_ROW)
        lookup = Lookup(
            policy, dtype, implementation_for(stored.placement), "table", stored.max_norm
        )
        bags = {
            home: without_parts(packed.bags[index], policy, lookup.implementation)[0]
            for home, index in groups.items()
        }
        if None in bags:
            index = groups[None]
            pooled[index] = lookup.pooled(stacks[stack], bags[None], mode, features=features[index])
        else:
            reduce = functools.partial(_pool_at_home, lookup, mode)
            at_homes = pool_tablewise(reduce, stacks[stack], bags, dtype)
            pooled |= {groups[home]: rows for home, rows in at_homes.items()}
    return [pooled[index] for index in range(len(packed.groups))]


def _pool_at_home(lookup: Lookup, mode: Any, table: Any, bags: Bags, dtype: np.dtype) -> Array:
    own = lookup._replace(policy=IdPolicy(table.shape[0], NO_ROW), dtype=dtype)
    return own.pooled(table, bags, mode)


def _cut(pooled: Sequence[Array], runs: Sequence[Sequence[_Piece]]) -> list[Array]:
    """The rows of each run of one group's consecutive features, as [parts, rows, width]."""
    sizes: list[list[int]] = [[] for _ in pooled]
    for run in runs:
        sizes[run[0].group].append(sum(math.prod(piece.shape) for piece in run) // len(pooled[0]))
    # The gradient of one split is one concatenation; that of many slices is a sum of as many pads.
    blocks = [iter(lax.split(rows, own, axis=1)) for rows, own in zip(pooled, sizes, strict=True)]
    return [next(blocks[run[0].group]) for run in runs]


def _check_concatenable(pieces: Sequence[_Piece]) -> None:
    if not pieces:
        raise ValueError("concat=True needs at least one feature.")
    first = pieces[0]
    for piece in pieces:
        if piece.shape != first.shape:
            raise ValueError(
                f"concat=True needs one batch shape, but feature {first.name!r} has {first.shape}"
                f" and {piece.name!r} has {piece.shape}. Look those up in separate calls."
            )


def _concatenate(
    pooled: Sequence[Array], runs: Sequence[Sequence[_Piece]], features: Sequence[int]
) -> Array:
    first = runs[0][0]
    dtype, batch = common_dtype(*(rows.dtype for rows in pooled)), math.prod(first.shape)
    columns = []
    for run, block in zip(runs, _cut(pooled, runs), strict=True):
        count, _, width = block.shape
        if features[run[0].group] == 1:
            block = block.reshape(count, len(run), batch // count, width).swapaxes(1, 2)
        columns.append(block.astype(dtype).reshape(*first.shape, len(run) * width))
    return jnp.concatenate(columns, axis=-1)
