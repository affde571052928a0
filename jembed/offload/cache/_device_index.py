"""A hash index on the device, which finds the slots of a batch's cached keys.

It only remembers what the host's `SlotMap` has answered, and the host checks each slot that it
names. So a stale entry costs time but is never wrong, and nothing has to be removed. A key's bucket
holds a few slots, and an entry counts while its slot still has a key of that bucket.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jembed._core._kernel_types import NO_ROW
from jembed._core._rounding import mix
from jembed._primitives._id_primitives import sort
from jembed.offload._padding import halves_of, padded

_WAYS = 8
_SLOTS_FOR_EACH_BUCKET = 2
"""About one bucket in 4,000 then overflows, and the host finds the keys that it has no room for."""


class _Arrays(NamedTuple):
    buckets: Array
    """int32 [B, ways]: slots, or NO_ROW."""
    keys: Array
    """uint32 [C, 2]: the halves of the key that each slot had last."""


class Groups(NamedTuple):
    """A batch's keys in groups: one for each slot that was found, and then one for each miss."""

    numbers: Array
    """Each key's group, or NO_ROW. This stays on the device."""
    sizes: Array
    """How many groups have a slot, and how many there are."""
    members: Array
    """[3, N]: each group's slot, the position of one of its keys, and how many keys it has."""


class DeviceIndex:
    def __init__(self, num_slots: int, device: Any) -> None:
        self._device, num_buckets = device, -(-num_slots // _SLOTS_FOR_EACH_BUCKET)
        with jax.set_mesh(None), jax.default_device(device):
            buckets = jnp.full((num_buckets, _WAYS), NO_ROW, np.int32)
            self._arrays = _Arrays(buckets, jnp.zeros((num_slots, 2), np.uint32))

    def probe(self, keys: np.ndarray, is_usable: np.ndarray) -> Groups:
        """Starts to find the keys, of which there is at least one. They must not change."""
        with jax.set_mesh(None), jax.default_device(self._device):
            groups = _probe(self._arrays, halves_of(keys), is_usable)
        groups.sizes.copy_to_host_async()
        groups.members.copy_to_host_async()
        return groups

    def remember(self, keys: np.ndarray, slots: np.ndarray, wrong_slots: np.ndarray) -> None:
        """Notes the slots of distinct keys, for which it had named none or the `wrong_slots`."""
        if keys.size:
            slots, wrong = (
                padded(own, value=NO_ROW, dtype=np.int32) for own in (slots, wrong_slots)
            )
            with jax.set_mesh(None), jax.default_device(self._device):
                self._arrays = _insert(self._arrays, halves_of(padded(keys)), slots, wrong)

    def slots_of(
        self, groups: Groups, slots: np.ndarray, shapes: Sequence[tuple[int, ...]]
    ) -> list[Array]:
        """Each key's slot, given each group's, as arrays of these shapes."""
        with jax.set_mesh(None), jax.default_device(self._device):
            return _spread(groups.numbers, padded(slots, dtype=np.int32), tuple(shapes))


def _bucket_of(halves: Array, index: _Arrays) -> Array:
    mixed = mix(halves[..., 0] ^ mix(halves[..., 1] + np.uint32(0x9E3779B9)))
    return lax.rem(mixed, np.uint32(len(index.buckets))).astype(np.int32)


def _is_first(ascending: Array) -> Array:
    return jnp.pad(ascending[1:] != ascending[:-1], (1, 0), constant_values=True)


@jax.jit
def _probe(index: _Arrays, halves: Array, is_usable: Array) -> Groups:
    size, missed, unusable = len(halves), *(np.uint32(len(index.keys) + i) for i in (0, 1))
    ways = index.buckets[_bucket_of(halves, index)]
    matches = (index.keys[jnp.maximum(ways, 0)] == halves[:, None]).all(axis=2)
    slots = jnp.where(matches, ways, NO_ROW).max(axis=1)
    kinds = jnp.where(is_usable, jnp.where(slots < 0, missed, slots.astype(np.uint32)), unusable)
    kinds, order = sort(kinds, implementation=None)
    is_used = kinds != unusable
    starts_group = is_used & (_is_first(kinds) | (kinds == missed))
    numbers = jnp.cumsum(starts_group, dtype=np.int32) - 1
    starts = jnp.full(size + 1, is_used.sum(dtype=np.int32))
    places = jnp.where(starts_group, numbers, size + 1)
    starts = starts.at[places].set(lax.iota(np.int32, size), mode="drop")
    firsts = [own.at[starts[:-1]].get(mode="clip").astype(np.int32) for own in (kinds, order)]
    return Groups(
        jnp.zeros_like(order)
        .at[order]
        .set(jnp.where(is_used, numbers, NO_ROW), unique_indices=True),
        jnp.stack([jnp.sum(starts_group & (kinds < missed), dtype=np.int32), numbers[-1] + 1]),
        jnp.stack([*firsts, jnp.diff(starts)]),
    )


@functools.partial(jax.jit, donate_argnums=0)
def _insert(index: _Arrays, halves: Array, slots: Array, wrong_slots: Array) -> _Arrays:
    dropping: Any = {"mode": "drop", "wrap_negative_indices": False}
    keys = index.keys.at[wrong_slots].set(~halves, **dropping).at[slots].set(halves, **dropping)
    # Sorted by bucket, each new key takes another of its bucket's free ways.
    past_the_last = len(index.buckets)
    buckets = jnp.where(slots < 0, past_the_last, _bucket_of(halves, index))
    buckets, order = sort(buckets, implementation=None)
    positions = lax.iota(np.int32, buckets.size)
    ranks = positions - lax.cummax(jnp.where(_is_first(buckets), positions, 0))
    ways = index.buckets.at[buckets].get(mode="clip")
    is_free = (ways < 0) | (_bucket_of(keys[jnp.maximum(ways, 0)], index) != buckets[:, None])
    way = jnp.sum(jnp.cumsum(is_free, axis=1, dtype=np.int32) <= ranks[:, None], 1, np.int32)
    # A slot that comes back to its bucket is in it already.
    slots = slots[order]
    way = jnp.where((ways == slots[:, None]).any(axis=1), _WAYS, way)
    return _Arrays(index.buckets.at[buckets, way].set(slots, mode="drop"), keys)


@functools.partial(jax.jit, static_argnums=2)
def _spread(numbers: Array, slots: Array, shapes: tuple[tuple[int, ...], ...]) -> list[Array]:
    found = slots.at[numbers].get(mode="fill", fill_value=NO_ROW, wrap_negative_indices=False)
    parts = lax.split(found, [int(np.prod(shape)) for shape in shapes])
    return [part.reshape(shape) for part, shape in zip(parts, shapes, strict=True)]
