"""Finds the features of a batch by name, and puts the batch together again once they are cut."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jembed._core._arguments import names_along
from jembed._core._inputs import as_array, check_fits
from jembed._core._kernel_types import NO_ROW, IdPolicy
from jembed._ids import _bad_ids
from jembed._ids._bags import Bags
from jembed._ids._packed import Group, PackedFeatures
from jembed._ids._parts import has_parts, unchecked_bags
from jembed._ids._ragged import RaggedArrays, with_arrays
from jembed._ids._slots import Slots
from jembed._ids._split_keys import SplitKeys
from jembed.sharding._cutting import Parts, cut_array, cut_bags, rows_as_parts


@dataclasses.dataclass(eq=False)
class Feature:
    """An array with a first axis of examples, or bags. `shard_batch` fills in the later fields."""

    path: tuple
    value: Any
    in_group: tuple[int, Any] | None = None
    """For a packed array: how many bags an example has, and the dtype of the group's weights."""
    share: int = 0
    capacity: int | None = None
    """The one that was given for it by name."""
    cut: Any = None

    @property
    def label(self) -> str:
        return label_of(self.path)

    @property
    def names(self) -> list[str]:
        return names_along(tuple(jax.tree_util.keystr((key,), simple=True) for key in self.path))

    @property
    def is_ragged(self) -> bool:
        return isinstance(self.value, RaggedArrays)

    @property
    def size(self) -> int:
        return self.value.num_bags if self.is_ragged else len(self.value)

    def cut_into(self, count: int, order: np.ndarray | None) -> None:
        if self.is_ragged:
            self.cut = cut_bags(self.value, count, self.share, order)
        elif self.in_group is None:
            self.cut = cut_array(self.value, count * self.share, order, 0)
        else:
            rows = cut_array(self.value, count * self.share, order, NO_ROW)
            self.cut = rows_as_parts(rows, count, *self.in_group)


@dataclasses.dataclass(eq=False)
class Room:
    """One array of ids, and the features that share it."""

    features: list[Feature]
    capacity: int = 0

    def stacked(self) -> tuple:
        first, *others = parts = [feature.cut for feature in self.features]
        return (Parts.join(parts) if others else first).stacked(self.capacity)


class Features:
    """The features of a batch.

    `to_devices(array, is_cut)` is called for each array when the batch is put together.
    """

    def __init__(self, batch: Any, to_devices: Callable[[Any, bool], Any]) -> None:
        self.all: list[Feature] = []
        self.rooms: list[Room] = []
        self._to_devices = to_devices
        self.put_together = self._of_tree(batch, ())

    def _of_tree(self, tree: Any, path: tuple) -> Callable[[], Any]:
        named, structure = jax.tree.flatten_with_path(tree, is_leaf=_is_one_thing)
        makers = [self._of_node(node, (*path, *own)) for own, node in named]
        return lambda: structure.unflatten([make() for make in makers])

    def _of_node(self, node: Any, path: tuple) -> Callable[[], Any]:
        if isinstance(node, PackedFeatures):
            return self._of_packed(node, path)
        if isinstance(node, Slots):
            (ids, rows), static = node.tree_flatten()
            make = self._of_node(ids, path)
            # Any device may need any of the rows that a batch brings along.
            return lambda: Slots.tree_unflatten(static, (make(), self._moved(rows, is_cut=False)))
        if isinstance(node, SplitKeys) and node.offsets is None:
            make = self._of_node(node.halves, path)
            return lambda: with_arrays(node, make(), None, None)
        value = _on_host(node, label_of(path))
        if isinstance(value, np.ndarray) and value.ndim == 0:
            return lambda: self._moved(value, is_cut=False)
        self.all.append(feature := Feature(path, value))
        if not feature.is_ragged:
            return lambda: self._moved(feature.cut)
        self.rooms.append(room := Room([feature]))
        return lambda: with_arrays(value, *self._moved(room.stacked()))

    def _of_packed(self, packed: PackedFeatures, path: tuple) -> Callable[[], Any]:
        rooms = [
            Room(_members(group, _on_host(bags, label_of(path)), path))
            for group, bags in zip(packed.groups, packed.bags, strict=True)
        ]
        self.all += [feature for room in rooms for feature in room.features]
        self.rooms += rooms
        make_apart = self._of_tree(packed.apart, path)
        return lambda: PackedFeatures(
            tuple(unchecked_bags(*self._moved(room.stacked())) for room in rooms),
            tuple(map(_group_of_a_part, packed.groups, rooms)),
            packed.layout,
            make_apart(),
        )

    def _moved(self, tree: Any, is_cut: bool = True) -> Any:
        return jax.tree.map(lambda array: self._to_devices(array, is_cut), tree)


def given_for(given: Any, what: str, features: list[Feature]) -> list[Any]:
    """What a mapping by name gives each of the `features`. `...` stands for all the others."""
    if not isinstance(given, Mapping):
        return [given] * len(features)
    known = {name: None for feature in features for name in feature.names}
    for name in given.keys() - known.keys() - {...}:
        some = ", ".join(map(repr, list(known)[:30])) or "none"
        raise KeyError(f"{what} names {name!r}, but the features that it can name are: {some}.")
    return [
        next((given[name] for name in (*feature.names, ...) if name in given), None)
        for feature in features
    ]


def label_of(path: tuple) -> str:
    return f"batch{jax.tree_util.keystr(path)}"


def _is_one_thing(node: Any) -> bool:
    return isinstance(node, RaggedArrays | Slots | PackedFeatures)


def _on_host(node: Any, label: str) -> Any:
    if has_parts(node):
        raise ValueError(f"{label} is in parts already. Pass each batch to shard_batch once.")
    if isinstance(node, Bags | SplitKeys):
        bags = jax.tree.map(np.asarray, node)
        _bad_ids.check_concrete_offsets(bags.offsets, bags.capacity, IdPolicy(0, table_name=label))
        return bags
    array = np.asarray(as_array(node, label))
    if not any(jnp.issubdtype(array.dtype, kind) for kind in (jnp.number, bool)):
        raise TypeError(f"{label} holds {array.dtype}, but only numbers and Bags can be sharded.")
    check_fits(array, label)
    return array.astype(jax.dtypes.canonicalize_dtype(array.dtype), copy=False)


def _members(group: Group, joined: Bags, path: tuple) -> list[Feature]:
    """The features of a packed array, as rows of their stack."""
    features = []
    for name, shape, span, form in group.members():
        offsets = joined.offsets[span.start : span.stop + 1]
        start = int(offsets[0])
        own = slice(start, offsets[-1] if form.capacity is None else start + form.capacity)
        where, rows = (*path, jax.tree_util.DictKey(name)), joined.ids[own]
        weights = None if joined.weights is None else joined.weights[own]
        if form.shape is None and len(shape) == 1:
            features.append(Feature(where, unchecked_bags(rows, offsets - start, weights)))
        else:
            size = math.prod(shape[:1])
            width = math.prod(form.shape[1:]) if form.shape else rows.size // max(size, 1)
            in_group = math.prod(shape[1:]), None if weights is None else weights.dtype
            features.append(Feature(where, rows.reshape(size, width), in_group))
    return features


def _group_of_a_part(group: Group, room: Room) -> Group:
    shapes, forms = [], []
    for (name, shape, _, form), feature in zip(group.members(), room.features, strict=True):
        shapes.append((name, (feature.share, *shape[1:])))
        own = None if form.shape is None else (feature.share, *form.shape[1:])
        forms.append(form._replace(shape=own, capacity=feature.capacity))
    return group._replace(shapes=tuple(shapes), forms=tuple(forms))
