"""Makes one global batch of each process's own examples."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jembed._core._inputs import is_tracing
from jembed._core._sizes import rounded_up
from jembed.sharding._cutting import balanced_order, fullest
from jembed.sharding._features import Features, given_for
from jembed.sharding._mapping import axes_in, size_of

ByFeature = int | Mapping[Any, int] | None


def shard_batch(
    local_batch: Any,
    sharding: NamedSharding | PartitionSpec | Mesh,
    *,
    capacity: ByFeature = None,
    batch_size: ByFeature = None,
    balance: str | None = None,
) -> Any:
    """Shards this process's examples over its devices, as its part of one global batch.

    All the processes call it together, outside `jit`, with batches of the same structure. They may
    have different numbers of examples and of ids.

    A short batch is padded at its end: `Bags` with empty bags, integer arrays with copies of the
    last example, and all other arrays with zeros. So a boolean or float column of ones comes out as
    the mask of the real examples.

    A feature is named by a key or a field on the way to it, such as `"history"`, or by several, as
    in `"request.history"`. The innermost name counts, and `...` stands for all the others.

    Args:
        local_batch: A pytree of `Bags`, `PackedFeatures` and arrays whose first axis is the batch.
            A scalar is replicated. An array with an entry for each id belongs in the `payload` of
            its `Bags`.
        sharding: The mesh axes to shard the batch along, as in `NamedSharding(mesh, P("data"))`. A
            bare `PartitionSpec` is for the current mesh, and a mesh stands for all its axes.
            Processes that hold the same part of the batch must pass the same examples.
        capacity: How many ids each device's part of a `Bags` has room for, as one number or by
            feature. For packed features, one number is the room that they share. Defaults to the
            power of two that the fullest part needs, and at least 64.
        batch_size: How many examples to pad each process's batch to, as one number or by feature.
            It is rounded up until they divide evenly among the process's devices. Defaults to the
            most examples that a process has of that feature.
        balance: The name of a feature of bags. Each process then reorders its examples, and those
            that pad them, so that its devices get about equally many of that feature's ids. All
            the features must have the same number of examples.

    Returns:
        The same pytree, of global arrays. `Bags` come in parts: their `ids`, `offsets` and
        `weights` have a first axis with one entry for each part. A lookup treats them as the parts
        one after the other, and so do `num_bags`, `positions`, `payload` and the other properties.

    Raises:
        ValueError: If `capacity` or `batch_size` is too small, `sharding` names a later axis of the
            batch, offsets are invalid, or `Bags` are in parts already. Also if an array has an
            entry for each id of some `Bags`, unless `batch_size` names it.
        KeyError: If an argument names no feature.
        TypeError: If it is called under `jit`, or a leaf does not hold numbers.

    Examples:
        >>> import jembed, jax, numpy as np
        >>> mesh = jax.make_mesh((jax.device_count(),), ("x",))
        >>> local = {"history": jembed.Bags.from_lists([[0, 1], [2]]), "is_real": np.ones(2, bool)}
        >>> batch = jembed.sharding.shard_batch(local, mesh, batch_size=8)
        >>> batch["is_real"].tolist()
        [True, True, False, False, False, False, False, False]
    """
    target = _as_sharding(sharding)
    if is_tracing(local_batch):
        raise TypeError("shard_batch works on the host. Call it outside jit.")
    num_parts = size_of(target.mesh, axes_in(target.spec[0]))
    own = target.addressable_devices_indices_map((num_parts,)).values()
    count = len({index[0].start for index in own if index})

    def to_devices(array: Any, is_cut: bool) -> jax.Array:
        if is_cut:
            shape = (len(array) // count * num_parts, *array.shape[1:])
            return jax.make_array_from_process_local_data(target, array, shape)
        everywhere = NamedSharding(target.mesh, PartitionSpec())
        return jax.make_array_from_process_local_data(everywhere, np.asarray(array), array.shape)

    features = Features(local_batch, to_devices)
    if num_parts > 1:
        _refuse_arrays_of_ids(features, batch_size)
    _choose_shares(features, batch_size, count)
    order = None if balance is None else _order(features, balance, count)
    for feature in features.all:
        feature.cut_into(count, order)
    _choose_capacities(features, capacity)
    return features.put_together()


def _as_sharding(sharding: Any) -> NamedSharding:
    if isinstance(sharding, PartitionSpec):
        if jax.sharding.get_mesh().empty:
            raise ValueError(f"there is no current mesh for {sharding}. Pass a NamedSharding.")
        sharding = NamedSharding(jax.sharding.get_mesh(), sharding)
    if isinstance(sharding, Mesh):
        sharding = NamedSharding(sharding, PartitionSpec(sharding.axis_names))
    if not isinstance(sharding, NamedSharding):
        raise TypeError(f"sharding is {sharding!r}. Give a NamedSharding, a spec or a mesh.")
    first, *later = *sharding.spec, None
    if any(later):
        raise ValueError(f"a batch is cut along its first axis alone, not as {sharding.spec}.")
    return NamedSharding(sharding.mesh, PartitionSpec(first))


def _refuse_arrays_of_ids(features: Features, batch_size: ByFeature) -> None:
    """They would be cut evenly, and their bags' ids would not."""
    bags = [feature for feature in features.all if feature.is_ragged]
    sizes = {feature.size for feature in bags}
    by_capacity = {own.value.capacity: own for own in bags if own.value.capacity not in sizes}
    named = batch_size.keys() if isinstance(batch_size, Mapping) else set()
    for feature in features.all:
        is_plain = not feature.is_ragged and feature.in_group is None and feature.size > 0
        if is_plain and feature.size in by_capacity and not named & {*feature.names}:
            beside = by_capacity[feature.size].label
            raise ValueError(
                f"{feature.label} has {feature.size:,} entries, as {beside} has ids, but would not"
                " be cut where those are. Put it in the payload of the Bags. If it is a batch of"
                " its own, give its size by name in batch_size."
            )


def _choose_shares(features: Features, batch_size: ByFeature, count: int) -> None:
    limits = given_for(batch_size, "batch_size", features.all)
    largest = _largest_anywhere([feature.size for feature in features.all])
    for feature, limit, size in zip(features.all, limits, largest, strict=True):
        if limit is not None and size > limit:
            raise ValueError(
                f"batch_size is {limit:,}, but a process has {size:,} examples of {feature.label}."
                " Raise it, or give it by feature."
            )
        feature.share = -(-max(size, limit or 1) // count)


def _order(features: Features, name: str, count: int) -> np.ndarray:
    bags = [feature for feature in features.all if feature.is_ragged]
    is_named = given_for({name: True}, "balance", bags)
    chosen, *others = (feature for feature, own in zip(bags, is_named, strict=True) if own)
    for other in others:
        raise ValueError(f"balance names both {chosen.label} and {other.label}. Name one of them.")
    for other in features.all:
        if (other.size, other.share) != (chosen.size, chosen.share):
            raise ValueError(
                f"balance reorders the {chosen.size:,} examples of {chosen.label}, but"
                f" {other.label} has {other.size:,}, or another batch_size. Make it Bags with a bag"
                " for each example. If it belongs to no example, shard it in a call of its own."
            )
    return balanced_order(chosen.value.lengths, count, chosen.share)


def _choose_capacities(features: Features, capacity: ByFeature) -> None:
    """A feature that is named gets its own room. The others of an array share theirs."""
    bags = [feature for feature in features.all if feature.is_ragged]
    shared: Any = None if isinstance(capacity, Mapping) else capacity
    if shared is None:
        for feature, own in zip(bags, given_for(capacity, "capacity", bags), strict=True):
            feature.capacity = own
    claims = []
    for room in features.rooms:
        claims += [(room, [own], own.capacity) for own in room.features if own.capacity is not None]
        if others := [feature for feature in room.features if feature.capacity is None]:
            claims.append((room, others, shared))
    needs = _largest_anywhere([fullest([own.cut for own in some]) for _, some, _ in claims])
    for (room, some, limit), need in zip(claims, needs, strict=True):
        if limit is not None and need > limit:
            label = some[0].label + " and the features that are packed with it" * (len(some) > 1)
            raise ValueError(
                f"capacity is {limit:,}, but one device's part of {label} has {need:,} ids. Raise"
                " it, or leave it out."
            )
        room.capacity += limit or rounded_up(need)


def _largest_anywhere(numbers: list[int]) -> list[int]:
    if jax.process_count() == 1 or not any(np.shape(numbers)):
        return numbers
    with jax.set_mesh(None):
        everyone = multihost_utils.process_allgather(np.array(numbers, np.int32))
    return np.max(everyone, axis=0).tolist()
