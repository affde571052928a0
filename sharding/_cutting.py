"""Cuts one feature of a batch into the parts that a process's devices get, in NumPy."""

import heapq
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from jembed._ids._ragged import RaggedArrays, arrays_of


class Parts(NamedTuple):
    """Bags that have been cut, but do not have one capacity yet."""

    arrays: list[tuple]
    """Each part's ids, weights and payload."""
    lengths: np.ndarray

    @classmethod
    def join(cls, features: Sequence[Self]) -> Self:
        """In each part, one feature's bags follow another's."""
        arrays = [
            jax.tree.map(lambda *each: np.concatenate(each), *part)
            for part in zip(*(feature.arrays for feature in features), strict=True)
        ]
        return cls(arrays, np.concatenate([feature.lengths for feature in features], axis=1))

    def stacked(self, capacity: int) -> tuple:
        """The ids, offsets, weights and payload, with a first axis of parts."""

        def stack(*each: np.ndarray) -> np.ndarray:
            room = np.zeros((len(each), capacity, *each[0].shape[1:]), each[0].dtype)
            for row, own in zip(room, each, strict=True):
                row[: len(own)] = own
            return room

        ids, weights, payload = jax.tree.map(stack, *self.arrays)
        offsets = np.pad(np.cumsum(self.lengths, axis=1, dtype=np.int32), ((0, 0), (1, 0)))
        return ids, offsets, weights, payload


def fullest(features: Sequence[Parts]) -> int:
    """The most ids that these features have together in one part."""
    return int(np.max(sum(feature.lengths.sum(axis=1) for feature in features)))


def cut_array(array: np.ndarray, size: int, order: np.ndarray | None, filler: int) -> np.ndarray:
    """`size` examples, which are to be cut evenly. `filler` pads where none can be repeated."""
    if len(array) < size:
        widths = [(0, size - len(array))] + [(0, 0)] * (array.ndim - 1)
        # A repeated id touches no row that the batch does not touch anyway.
        repeats = len(array) and jnp.issubdtype(array.dtype, jnp.integer)
        array = (
            np.pad(array, widths, "edge")
            if repeats
            else np.pad(array, widths, constant_values=filler)
        )
    return array if order is None else array[order]


def cut_bags(bags: RaggedArrays, count: int, share: int, order: np.ndarray | None) -> Parts:
    """`count` parts of `share` bags. `order` lists the bags, and the empty ones that pad them."""
    ids, offsets, weights, payload = arrays_of(bags)
    arrays = ids, weights, payload
    offsets = np.pad(offsets, (0, count * share - bags.num_bags), mode="edge")
    lengths = np.diff(offsets)
    if order is not None:
        starts, lengths = offsets[order], lengths[order]
        offsets = np.pad(np.cumsum(lengths), (1, 0))
        places = np.repeat(starts - offsets[:-1], lengths) + np.arange(offsets[-1])
        arrays = jax.tree.map(lambda array: array[places], arrays)
    ends = offsets[::share]

    def part(index: int) -> tuple:
        return jax.tree.map(lambda array: array[ends[index] : ends[index + 1]], arrays)

    return Parts([*map(part, range(count))], lengths.reshape(count, share))


def balanced_order(lengths: np.ndarray, count: int, share: int) -> np.ndarray:
    """Each bag, from the longest on, goes to the part with the fewest ids that still has room."""
    lengths = np.pad(lengths, (0, count * share - lengths.size))
    by_length = np.argsort(-lengths, kind="stable")
    members: list[list[int]] = [[] for _ in range(count)]
    loads = [(0, part) for part in range(count)]
    for bag, length in zip(by_length.tolist(), lengths[by_length].tolist(), strict=True):
        load, part = heapq.heappop(loads)
        members[part].append(bag)
        if len(members[part]) < share:
            heapq.heappush(loads, (load + length, part))
    return np.sort(members, axis=1).reshape(-1)


def rows_as_parts(rows: Any, count: int, bags_each: int, weight_dtype: Any) -> Parts:
    """A matrix with a row for each example, as `bags_each` even bags in each row."""
    lengths = np.full((count, len(rows) // count * bags_each), rows.shape[1] // max(bags_each, 1))
    parts = rows.reshape(count, rows.size // count)
    weights = None if weight_dtype is None else np.ones(parts.shape[1], weight_dtype)
    return Parts([(ids, weights, None) for ids in parts], lengths)
