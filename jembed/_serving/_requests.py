"""Pads a request to one of a few sizes, so that a server compiles only a few programs."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from jembed._core._inputs import as_any_integers, as_weights
from jembed._core._sizes import padded_size, padded_to
from jembed._ids._bags import Bags
from jembed._ids._parts import unchecked_bags
from jembed._ids._split_keys import SplitKeys


class Ids(NamedTuple):
    """One input of a lookup, made flat."""

    ids: np.ndarray
    """Or the halves of keys."""
    offsets: np.ndarray | None
    weights: np.ndarray | None
    batch: tuple[int, ...]
    """The result has a row for each place of this."""
    is_pooled: bool

    @property
    def sizes(self) -> tuple[int, int]:
        num_bags = 0 if self.offsets is None else self.offsets.size - 1
        return padded_size(len(self.ids)), padded_size(num_bags)

    def padded(self, capacity: int, num_bags: int) -> Any:
        ids, offsets, weights = padded_to(self.ids, capacity), self.offsets, self.weights
        if offsets is not None:
            offsets = padded_to(offsets, num_bags + 1, offsets[-1])
            weights = None if weights is None else padded_to(weights, capacity)
        if ids.ndim == 2:
            return SplitKeys.tree_unflatten(None, (ids, offsets, weights))
        return ids if offsets is None else unchecked_bags(ids, offsets, weights)

    def cut(self, rows: np.ndarray) -> np.ndarray:
        """The result for the input as it was given."""
        return rows[: math.prod(self.batch)].reshape(*self.batch, rows.shape[-1])


def flattened(inputs: Any, weights: Any, is_pooled: bool, *, in_collection: bool) -> Ids | None:
    """None for what must reach the module as it is, mostly so that its error is the same."""
    if any(isinstance(x, jax.Array) and not x.is_fully_replicated for x in jax.tree.leaves(inputs)):
        return None
    ids: np.ndarray
    if isinstance(inputs, SplitKeys):
        ids, shape = np.asarray(inputs.halves).reshape(-1, 2), inputs.halves.shape[:-1]
    else:
        ids = np.asarray(as_any_integers(inputs.ids if isinstance(inputs, Bags) else inputs, "ids"))
        ids, shape = ids.reshape(-1), ids.shape
    if isinstance(inputs, Bags | SplitKeys) and inputs.offsets is not None:
        offsets = np.asarray(inputs.offsets)
        if weights is not None or offsets.ndim != 1 or offsets.max() > len(ids):
            return None
        weights = None if inputs.weights is None else np.asarray(inputs.weights)
        return Ids(ids, offsets, weights, (offsets.size - 1,) if is_pooled else shape, is_pooled)
    if not is_pooled or (in_collection and len(shape) == 1):
        return Ids(ids, None, None, shape, False) if weights is None else None
    if len(shape) < 2:
        return None
    offsets = np.arange(math.prod(shape[:-1]) + 1, dtype=np.int32) * np.int32(shape[-1])
    weights = None if weights is None else np.asarray(as_weights(weights, shape)).reshape(-1)
    return Ids(ids, offsets, weights, shape[:-1], True)


class Padding:
    """Chooses the sizes of a request's inputs together.

    If each were rounded by itself, many features would have too many combinations. So among the
    requests whose largest input rounds to one size, each input gets the most that it has had.
    """

    def __init__(self) -> None:
        self._most: dict[Any, np.ndarray] = {}

    def __call__(self, inputs: Mapping[Any, Ids], *, is_joined: bool = False) -> dict[Any, Any]:
        """With `is_joined`, the results all get one number of rows."""
        names = sorted(inputs)
        sizes = np.array([inputs[name].sizes for name in names])
        kind = int(sizes.max()), is_joined, *names
        self._most[kind] = sizes = np.maximum(sizes, self._most.get(kind, 0))
        if is_joined:
            rows = np.arange(len(names)), [int(inputs[name].is_pooled) for name in names]
            sizes = sizes.copy()
            sizes[rows] = sizes[rows].max()
        return {n: inputs[n].padded(*own) for n, own in zip(names, sizes.tolist(), strict=True)}
