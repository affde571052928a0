"""`Bags` in parts: each array has a first axis, along which a batch can be sharded."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jembed._core._kernel_types import NO_ROW
from jembed._ids._bad_ids import sanitize_offsets
from jembed._ids._bags import Bags
from jembed._ids._ragged import Ragged, offsets_of


def has_parts(value: Any) -> bool:
    return isinstance(value, Ragged) and np.ndim(value.offsets) == 2


def unchecked_bags(ids: Any, offsets: Any, weights: Any, payload: Any = None) -> Bags:
    """`Bags` of any rank."""
    return Bags.tree_unflatten(None, (ids, offsets, weights, payload))


def layout_of_bags(batch: Any) -> Bags:
    """The bags of any ragged batch, without weights or payload. Their ids mean nothing."""
    offsets = offsets_of(batch)
    return unchecked_bags(getattr(batch.ids, "ids", batch.ids), offsets, None)


def join_bags(rows: Array, offsets: Array | None, weights: Array | None) -> tuple:
    """The parts as one batch. Spare ids join their part's last bag, as NO_ROW."""
    capacity = rows.shape[1]
    if offsets is not None:
        safe = jax.vmap(lambda own: sanitize_offsets(own, capacity))(offsets)
        rows = jnp.where(jnp.arange(capacity, dtype=np.int32)[None] < safe[:, -1:], rows, NO_ROW)
        offsets = join_offsets(safe, capacity)
    return rows.reshape(-1), offsets, None if weights is None else weights.reshape(-1)


def join_offsets(safe: Array, capacity: int) -> Array:
    """The offsets of all the parts, from each one's, which are known to be good."""
    starts = safe[:, :-1] + capacity * jnp.arange(safe.shape[0], dtype=np.int32)[:, None]
    return jnp.pad(starts.reshape(-1), (0, 1), constant_values=safe.shape[0] * capacity)
