"""Looks a batch's features up in a collection's stacks."""

import dataclasses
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
    packed_for: Layout | None = None,
) -> Any:
    """`packed_for` is the collection's own layout, if this batch has added stacks to it."""
    for stack, array in zip(layout.stacks, stacks, strict=True):
        check_matches(array, stack.placement, table_name_of(stack.tables[0][0]))
        if array.shape != stack.shape:
            raise ValueError(
                f"the array that holds table {stack.tables[0][0]!r} has the shape {array.shape},"
                f" not {stack.shape}. It was saved from a collection with other tables."
            )
    packed = PackedFeatures((), (), layout)
    if isinstance(features, PackedFeatures):
        packed, features = dataclasses.replace(features, apart=None), features.apart or {}
        if packed.layout != (layout if packed_for is None else packed_for):
            raise ValueError(
                "these features were packed by a collection with other tables or features."
                " Pack them with this one."
            )
    features, policies = check_features(layout, features)

    def local(stacks: Sequence[Any], batch: tuple) -> Any:
        early, late = batch[0], pack_checked(layout, batch[1], policies)
        both = PackedFeatures(early.bags + late.bags, early.groups + late.groups, layout)
        return _look_up(stacks, both, concat)

    meshes = (layout_of(stack).mesh for stack in stacks if is_sharded(stack))
    if (mesh := next(meshes, None) or open_mesh_of(stacks, packed, features)) is None:
        return local(stacks, (packed, features))
    tables = [s if is_sharded(s) else from_array_sharding(s, mesh) for s in stacks]
    values = [*packed.bags, *features.values()]
    key = layout, concat, frozenset(policies.items())
    results = over_batch(local, tables, (packed, features), [batch_axes(mesh, values)], key)
    return (
        results if concat else {name: results[name] for name in layout.features if name in results}
    )


def _look_up(stacks: Sequence[Any], packed: PackedFeatures, concat: bool) -> Any:
    counts = [bags.offsets.shape[0] if has_parts(bags) else 1 for bags in packed.bags]
    pieces = {
        name: _Piece(name, index, (counts[index] * shape[0], *shape[1:]) if shape else shape)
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
            if len(run) == len(group.shapes) and counts[run[0].group] == 1 and group.home is None:
                features[run[0].group] = len(run)
    pooled = [
        rows.reshape(count, rows.shape[0] // count, rows.shape[1])
        for rows, count in zip(_pool(stacks, packed, features), counts, strict=True)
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
        kind = group.stack, group.mode, group.dtype
        # What was packed on the host may share all this with what was left apart.
        is_second = group.home in by_kind.get((*kind, False), ())
        by_kind.setdefault((*kind, is_second), {})[group.home] = index
    for (stack, mode, dtype, _), groups in by_kind.items():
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
        group = run[0].group
        sizes[group].append(sum(math.prod(piece.shape) for piece in run) // len(pooled[group]))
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
