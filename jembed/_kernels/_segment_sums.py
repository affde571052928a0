"""Sums of consecutive rows in XLA, which keep their digits however long they are."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

CHUNK = 1024
"""A float32 sum drifts once it is far larger than its terms, so none has more than this many."""


def sum_segments(values: Array, segments: Array, is_present: Array, size: int) -> Array:
    """[size, width]: the sum of each segment's present rows. Segments from `size` on are dropped.

    `segments` never decrease. A long one is cut into chunks from its own start, so the order of
    its additions does not depend on what else is in the batch.
    """

    def at_once(values: Array) -> Array:
        return _add_at(values, jnp.where(is_present, segments, size), size)

    def in_chunks(values: Array) -> Array:
        values, owners = jnp.where(is_present[:, None], values, 0), segments
        for _ in range(2):  # Of 2³¹ rows, that leaves 2,048.
            values, owners = _sum_chunks(values, owners, size)
        return _add_at(values, owners, size)

    if isinstance(segments.size, int) and segments.size <= CHUNK:
        return at_once(values)
    chunk_before = lax.pad(segments, np.int32(-1), [(CHUNK, -CHUNK, 0)])
    has_long = jnp.any(is_present & (segments == chunk_before))
    return lax.cond(has_long, in_chunks, at_once, values)


def _add_at(values: Array, places: Array, size: int) -> Array:
    return jnp.zeros((size, values.shape[1]), values.dtype).at[places].add(values, mode="drop")


def _sum_chunks(values: Array, segments: Array, size: int) -> tuple[Array, Array]:
    """A row for each chunk, and its segment."""
    positions = lax.iota(np.int32, segments.size)
    starts = lax.cummax(jnp.where(jnp.diff(segments, prepend=segments[:1]) != 0, positions, 0))
    chunks = jnp.cumsum((positions - starts) % CHUNK == 0, dtype=np.int32) - 1
    count = size + segments.size // CHUNK + 1
    owners = jnp.full(count, size, np.int32).at[chunks].set(segments, mode="drop")
    return _add_at(values, chunks, count), owners
