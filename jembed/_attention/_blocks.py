"""Which blocks of a jagged batch attend to which, and in what order they are taken."""

from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jembed._core._varying import varying_axes
from jembed._ids._ragged import NO_BAG, locate

_FAR = np.iinfo(np.int32).max


class Tiling(NamedTuple):
    """Each step scores `group` blocks of `block` queries against one block of keys each."""

    block: int
    group: int

    @classmethod
    def choose(cls, capacity: Any, heads: int, max_length: int) -> Self:
        """A step stays in a CPU's cache. On a GPU it is larger, since each is several launches."""
        block = 32 if max_length <= 256 else 64
        scores = 1 << (17 if jax.default_backend() == "cpu" else 21)
        group = max(scores // (heads * block * block), 1)
        if isinstance(capacity, int):
            # All the blocks of a group take as many steps as the one that sees the most.
            num_blocks = -(-capacity // block)
            group = min(group, num_blocks, max(num_blocks // 8, 4))
        return cls(block, group)


class Schedule(NamedTuple):
    """All the arrays have a first axis of parts."""

    first: Array
    """[blocks, block]: the first place that each query sees."""
    last: Array
    """The last one, which is -1 for a place that is left out."""
    groups: Array
    """[groups, group]: the blocks of queries, those that see the most first."""
    reach: Array
    """[groups, 2]: how many blocks before and after its own any query of a group sees."""


def schedule_of(
    offsets: Array, capacity: Any, max_length: int, causal: bool, tiling: Tiling
) -> Schedule:
    """For one part."""
    block, group = tiling
    num_blocks = -(-capacity // block)
    bags, positions = locate(offsets, capacity)
    places = jnp.arange(capacity, dtype=np.int32)
    first, last = places - positions, places
    if not causal:
        lengths = jnp.diff(offsets).astype(np.int32)[bags]
        last = first + jnp.minimum(lengths, max_length) - 1
    is_in = (bags != NO_BAG) & (positions < max_length)

    def blocked(array: Array, filler: int) -> Array:
        array = jnp.where(is_in, array, filler)
        array = jnp.pad(array, (0, num_blocks * block - capacity), constant_values=filler)
        return array.reshape(num_blocks, block)

    first, last = blocked(first, _FAR), blocked(last, -1)
    own = jnp.arange(num_blocks, dtype=np.int32)
    # A block with no query has a negative reach, and takes no step.
    before = jnp.maximum(own - first.min(axis=1) // block, -1)
    after = jnp.maximum(last.max(axis=1) // block - own, -1)
    _, *by_work = lax.sort((-(before + after), own, before, after), num_keys=2)
    num_groups = -(-num_blocks // group)

    def grouped(array: Array, filler: Any) -> Array:
        array = jnp.pad(array, (0, num_groups * group - num_blocks), constant_values=filler)
        return array.reshape(num_groups, group)

    groups, before, after = map(grouped, by_work, (_FAR, -1, -1))
    return Schedule(first, last, groups, jnp.stack([before.max(axis=1), after.max(axis=1)], axis=1))


def common_reach(schedule: Schedule, in_step: bool) -> Array:
    """The parts take the same steps. With `in_step`, so do the devices of a `shard_map`."""
    reach = schedule.reach.max(axis=0)
    axes = tuple(sorted(varying_axes(reach), key=str)) if in_step else ()
    return lax.pmax(reach, axes) if axes else reach


class Pairs(NamedTuple):
    """The blocks of one step, in one part."""

    queries: Array
    keys: Array
    """It is past the end where there is no such block."""

    @classmethod
    def at(cls, queries: Array, distance: Array) -> Self:
        """One distance for all makes the blocks of keys distinct, and so each sum's order fixed."""
        is_block = (queries != _FAR) & (queries + distance >= 0)
        return cls(queries, jnp.where(is_block, queries + distance, _FAR))

    def places(self, block: int) -> tuple[Array, Array]:
        """[group, block] of the queries and of the keys, with -1 where there is no block."""
        within = jnp.arange(block, dtype=np.int32)[None]
        queries, keys = (
            jnp.where(own[:, None] == _FAR, -1, own[:, None] * block + within) for own in self
        )
        return queries, keys

    def mask(self, schedule: Schedule) -> Array:
        """[group, 1, keys, queries]"""
        keys = self.places(schedule.first.shape[1])[1][:, :, None]
        first, last = (
            take(own, self.queries)[:, None, :] for own in (schedule.first, schedule.last)
        )
        return ((first <= keys) & (keys <= last))[:, None]


def take(array: Array, blocks: Array) -> Array:
    return array.at[blocks].get(mode="clip", wrap_negative_indices=False)


def rows_of(array: Array, blocks: Array, schedule: Schedule) -> Array:
    """[group, heads, block, width], with zeros for what is left out, which may be NaN."""
    is_in = take(schedule.last, blocks)[:, :, None, None] >= 0
    return jnp.where(is_in, take(array, blocks), 0).swapaxes(1, 2)


def add_rows(array: Array, blocks: Array, rows: Array) -> Array:
    """The inverse of `rows_of`."""
    where = array.at[blocks]
    return where.add(
        rows.swapaxes(1, 2).astype(array.dtype), mode="drop", wrap_negative_indices=False
    )
