"""Looks a batch's features up in a collection's stacks."""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jembed import _lookups
from jembed._inputs import common_dtype
from jembed._kernel_types import NO_ROW, IdPolicy
from jembed._layout import Layout
from jembed._packing import PackedFeatures, pack
from jembed._placement import implementation_for


class _Piece(NamedTuple):
    name: str
    group: int
    shape: tuple[int, ...]


def look_up_features(
    layout: Layout,
    stacks: Sequence[Array],
    features: Mapping[str, Any] | PackedFeatures,
    concat: bool,
) -> Any:
    packed = features if isinstance(features, PackedFeatures) else pack(layout, features, False)
    if packed.layout != layout:
        raise ValueError(
            "these features were packed by a collection with other tables or features."
            " Pack them with this one."
        )
    pooled = []
    pieces: dict[str, _Piece] = {}
    for index, (group, bags) in enumerate(zip(packed.groups, packed.bags, strict=True)):
        stack, array = layout.stacks[group.stack], stacks[group.stack]
        if array.shape != stack.shape:
            raise ValueError(
                f"the array that holds table {stack.tables[0][0]!r} has the shape {array.shape},"
                f" not {stack.shape}. It was saved from a collection with other tables."
            )
        bags, _, policy = _lookups.as_bags(bags, None, IdPolicy(array.shape[0], NO_ROW))
        implementation = implementation_for(stack.placement)
        pooled.append(
            _lookups.reduce_bags(array, bags, group.mode, policy, group.dtype, implementation)
        )
        pieces |= {name: _Piece(name, index, shape) for name, shape in group.shapes}
    ordered = [pieces[name] for name in layout.features if name in pieces]
    if concat:
        return _concatenate(pooled, ordered)
    blocks = _cut(pooled, [[piece] for piece in ordered])
    return {
        piece.name: block.reshape(*piece.shape, block.shape[1])
        for piece, block in zip(ordered, blocks, strict=True)
    }


def _cut(pooled: Sequence[Array], runs: Sequence[Sequence[_Piece]]) -> list[Array]:
    """The rows of each run of one group's consecutive features."""
    sizes: list[list[int]] = [[] for _ in pooled]
    for run in runs:
        sizes[run[0].group].append(sum(math.prod(piece.shape) for piece in run))
    # The gradient of one split is one concatenation; that of many slices is a sum of as many pads.
    blocks = [iter(lax.split(rows, own)) for rows, own in zip(pooled, sizes, strict=True)]
    return [next(blocks[run[0].group]) for run in runs]


def _concatenate(pooled: Sequence[Array], pieces: Sequence[_Piece]) -> Array:
    if not pieces:
        raise ValueError("concat=True needs at least one feature.")
    first = pieces[0]
    for piece in pieces:
        if piece.shape != first.shape:
            raise ValueError(
                f"concat=True needs one batch shape, but feature {first.name!r} has {first.shape}"
                f" and {piece.name!r} has {piece.shape}. Look those up in separate calls."
            )
    runs = [list(run) for _, run in itertools.groupby(pieces, key=lambda piece: piece.group)]
    dtype, batch = common_dtype(*(rows.dtype for rows in pooled)), math.prod(first.shape)
    columns = []
    for run, block in zip(runs, _cut(pooled, runs), strict=True):
        by_feature = block.astype(dtype).reshape(len(run), batch, block.shape[1])
        columns.append(by_feature.swapaxes(0, 1).reshape(*first.shape, len(run) * block.shape[1]))
    return jnp.concatenate(columns, axis=-1)
