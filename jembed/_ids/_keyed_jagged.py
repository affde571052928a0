"""Cuts the arrays of TorchRec's KeyedJaggedTensor into features."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jembed._core._inputs import as_any_integers, as_weights, is_traced

Feature = tuple[np.ndarray, np.ndarray, np.ndarray | None, int | None]
"""Flat ids, each bag's length, flat weights and the capacity."""


def split(
    keys: Sequence[str],
    ids: Any,
    lengths: Any,
    weights: Any,
    capacity: int | Mapping[str, int] | None,
    batch_sizes: Sequence[int] | None,
) -> dict[str, Feature]:
    """All of the first key's bags come first, then all of the second's."""
    if any(map(is_traced, (ids, lengths, weights))):
        raise TypeError("each feature's shape depends on the lengths, so cut them outside jit.")
    if isinstance(keys, str) or len(set(keys)) != len(keys):
        raise ValueError(f"keys is {keys!r}, but must be a list of distinct names.")
    ids = np.asarray(as_any_integers(ids, "ids"))
    lengths = np.asarray(as_any_integers(lengths, "lengths")).astype(np.int64)
    if ids.ndim != 1 or lengths.ndim != 1:
        raise ValueError(
            f"ids and lengths have the shapes {ids.shape} and {lengths.shape}, but must be flat."
        )
    if (lengths < 0).any() or lengths.sum() != ids.size:
        raise ValueError(
            f"lengths must add up to the {ids.size:,} ids, and none can be negative, but their sum"
            f" is {lengths.sum():,}. If these are offsets, pass np.diff of them."
        )
    if batch_sizes is None:
        batch_sizes = [lengths.size // max(len(keys), 1)] * len(keys)
    if (
        len(batch_sizes) != len(keys)
        or sum(batch_sizes) != lengths.size
        or min(batch_sizes, default=0) < 0
    ):
        raise ValueError(
            f"{lengths.size:,} lengths do not make batches of {list(batch_sizes)} for"
            f" {len(keys)} keys. Pass stride_per_key() as batch_sizes."
        )
    weights = None if weights is None else np.asarray(as_weights(weights, ids.shape))
    room = capacity if isinstance(capacity, Mapping) else dict.fromkeys(keys, capacity)
    first_bags = np.cumsum([0, *batch_sizes])
    first_ids = np.pad(np.cumsum(lengths), (1, 0))[first_bags]
    features = {}
    for index, key in enumerate(keys):
        own, bags = slice(*first_ids[index : index + 2]), slice(*first_bags[index : index + 2])
        own_weights = None if weights is None else weights[own]
        features[key] = ids[own], lengths[bags], own_weights, room.get(key)
    return features
