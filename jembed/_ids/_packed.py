"""A collection's batch, joined into a few arrays."""

import dataclasses
import math
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple, Self

import jax
import numpy as np

from jembed._core._arguments import Mode
from jembed._core._inputs import namespace
from jembed._core._kernel_types import MAX_ROWS, NO_ROW
from jembed._ids._bags import Bags
from jembed._ids._parts import unchecked_bags
from jembed._pickled import pickled


@pickled
class Form(NamedTuple):
    """How a feature was given, so that it can be taken out again."""

    shape: tuple[int, ...] | None
    """That of an array of ids. `Bags` have none."""
    capacity: int | None = None
    """That of `Bags`. It is None where it would make `jit` compile for each batch."""
    is_weighted: bool = False


@pickled
class Group(NamedTuple):
    """Features that one kernel call serves. After `shard_batch`, the sizes are those of a part."""

    stack: int
    mode: Mode
    dtype: np.dtype
    home: int | None
    shapes: tuple[tuple[str, tuple[int, ...]], ...]
    """Each feature's name and the shape of its result, without the last axis."""
    forms: tuple[Form, ...] = ()

    def members(self) -> Iterator[tuple[str, tuple[int, ...], slice, Form]]:
        """Each feature's name and shape, which of the bags are its own, and its form."""
        first, forms = 0, iter(self.forms)
        for name, shape in self.shapes:
            span = slice(first, first := first + math.prod(shape))
            yield name, shape, span, next(forms, Form(None, is_weighted=True))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class PackedFeatures:
    """A batch of features that `EmbeddingCollection.pack` has joined into a pytree of a few arrays.

    Pass it to `jit`, to `shard_batch` and to the collection that packed it. As with the dict that
    it stands for, `packed[name]` is one feature, and `packed | {name: ids}` is a batch in which
    that feature is replaced or added. Both work under `jit`.

    With `round_capacity`, and after `shard_batch`, a feature's `Bags` come out with the capacity
    of the array that they share. With `round_capacity`, a pooled matrix comes out as `Bags`.

    Examples:
        >>> import jembed, jax, numpy as np
        >>> from flax import nnx
        >>> rows = np.array([[1.0, 2.0], [3.0, 4.0], [5.0, 6.0]])
        >>> tables = {
        ...     "user": jembed.Table(3, 2, embedding_init=rows),
        ...     "item": jembed.Table(3, 2, embedding_init=10 * rows),
        ... }
        >>> collection = jembed.EmbeddingCollection(tables, rngs=nnx.Rngs(0))
        >>> items = jembed.Bags.from_lists([[0, 1]])
        >>> packed = collection.pack({"user": np.array([0]), "item": items})
        >>> len(jax.tree.leaves(packed)), packed["item"] == items
        (2, True)
        >>> weighted = packed | {"item": packed["item"].with_weights([1.0, 0.0])}
        >>> collection(weighted, concat=True).tolist()
        [[1.0, 2.0, 10.0, 20.0]]
    """

    bags: tuple[Bags, ...]
    """One for each group. Only their ends have spare places."""
    groups: tuple[Group, ...] = dataclasses.field(metadata={"static": True})
    layout: Any = dataclasses.field(metadata={"static": True}, repr=False)
    apart: dict[str, Any] | None = None
    """The features that stay as they were given, and are joined when they are looked up."""

    def keys(self) -> list[str]:
        """Returns the names of the features.

        Returns:
            The names, in the collection's order.

        Examples:
            >>> import jembed
            >>> from flax import nnx
            >>> tables = {"user": jembed.Table(3, 2), "item": jembed.Table(3, 2)}
            >>> jembed.EmbeddingCollection(tables, rngs=nnx.Rngs(0)).pack({"item": [1]}).keys()
            ['item']
        """
        own = {name for group in self.groups for name, _ in group.shapes}.union(self.apart or ())
        return [name for name in self.layout.features if name in own]

    def __iter__(self) -> Iterator[str]:
        return iter(self.keys())

    def __getitem__(self, name: str) -> Any:
        if name in (self.apart or ()):
            return self.apart[name]  # type: ignore[index]
        for group, bags in zip(self.groups, self.bags, strict=True):
            for own, _, span, form in group.members():
                if own == name:
                    return _taken_out(bags, span, form, self.layout.features[name].table)
        raise KeyError(f"the batch has no feature {name!r}, but only {self.keys()}.")

    def __or__(self, features: Mapping[str, Any]) -> Self:
        if not isinstance(features, Mapping):
            return NotImplemented
        each = (_without(*own, features) for own in zip(self.groups, self.bags, strict=True))
        kept = [(group, bags) for group, bags in each if group.shapes]
        return type(self)(
            tuple(bags for _, bags in kept),
            tuple(group for group, _ in kept),
            self.layout,
            {**(self.apart or {}), **features} or None,
        )


def _taken_out(joined: Bags, span: slice, form: Form, table: Any) -> Any:
    xp, parts = namespace(joined.ids, joined.offsets), joined.offsets.shape[:-1]
    offsets = joined.offsets[..., span.start : span.stop + 1]
    size = form.capacity if form.shape is None else math.prod(form.shape)
    places = xp.arange(joined.ids.shape[-1] if size is None else size, dtype=np.int32)
    places = places.reshape(*(1 for _ in parts), places.size) + offsets[..., :1]
    is_own = places < offsets[..., -1:]
    rows = xp.where(is_own, _take(joined.ids, places), table.window.first_row)
    # What was left out becomes an id that the next lookup leaves out too.
    padding_id = table.policy.padding_id
    nothing = padding_id if padding_id is not None and abs(padding_id) <= MAX_ROWS else NO_ROW
    ids = xp.where(rows == NO_ROW, nothing, rows - table.window.first_row)
    if form.shape is not None:
        whole = (math.prod(parts) * form.shape[0], *form.shape[1:]) if form.shape else ()
        return ids.reshape(whole)
    is_weighted = form.is_weighted and joined.weights is not None
    weights = xp.where(is_own, _take(joined.weights, places), 0) if is_weighted else None
    return unchecked_bags(ids, offsets - offsets[..., :1], weights)


def _without(group: Group, joined: Bags, names: Collection[str]) -> tuple[Group, Bags]:
    """The ids of the other features move up, so that no bag gains a spare place."""
    kept = [((name, shape), form) for name, shape, _, form in group.members() if name not in names]
    if len(kept) == len(group.shapes):
        return group, joined
    xp, offsets = namespace(joined.ids, joined.offsets), joined.offsets
    moved = xp.arange(joined.ids.shape[-1], dtype=np.int32)[(None,) * (offsets.ndim - 1)]
    places, gone, ends = moved, offsets[..., :1], [offsets[..., :1]]
    for name, _, span, _ in group.members():
        start, end = offsets[..., span.start, None], offsets[..., span.stop, None]
        if name in names:
            places = places + xp.where(moved >= start - gone, end - start, 0)
            gone = gone + end - start
        else:
            ends.append(offsets[..., span.start + 1 : span.stop + 1] - gone)
    shapes, forms = tuple(shape for shape, _ in kept), tuple(form for _, form in kept)
    is_weighted = any(form.is_weighted for form in forms) and joined.weights is not None
    weights = _take(joined.weights, places) if is_weighted else None
    rest = unchecked_bags(_take(joined.ids, places), xp.concatenate(ends, axis=-1), weights)
    return group._replace(shapes=shapes, forms=forms), rest


def _take(array: Any, places: Any) -> Any:
    """Along the last axis. A place past the end gives any value."""
    xp = namespace(array, places)
    if array.shape[-1] == 0:
        return xp.zeros_like(places, array.dtype)
    return xp.take_along_axis(xp.asarray(array), xp.minimum(places, array.shape[-1] - 1), axis=-1)
