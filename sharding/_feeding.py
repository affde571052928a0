"""Makes one global batch of each process's own examples."""

import dataclasses
import itertools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jembed._core._inputs import as_array, check_fits, is_tracing
from jembed._core._kernel_types import IdPolicy
from jembed._core._sizes import rounded_up
from jembed._ids import _bad_ids
from jembed._ids._bags import Bags
from jembed._ids._packed import PackedFeatures, PackedSlots, with_leases_of
from jembed._ids._parts import has_parts, unchecked_bags
from jembed._ids._slots import is_carried
from jembed._ids._split_keys import SplitKeys
from jembed.sharding._mapping import axes_in, size_of


def shard_batch(
    local_batch: Any,
    sharding: NamedSharding | PartitionSpec | Mesh,
    *,
    capacity: int | None = None,
    batch_size: int | None = None,
) -> Any:
    """Shards this process's examples over its devices, as its part of one global batch.

    All the processes call it together, outside `jit`, with batches of the same structure. They may
    have different numbers of examples and of ids.

    A short batch is padded at its end: `Bags` with empty bags, integer arrays with copies of the
    last example, and all other arrays with zeros. So a boolean or float column of ones comes out as
    the mask of the real examples.

    Args:
        local_batch: A pytree of `Bags`, `PackedFeatures` and arrays whose first axis is the batch.
            A scalar is replicated.
        sharding: The mesh axes to shard the batch along, as in `NamedSharding(mesh, P("data"))`. A
            bare `PartitionSpec` is for the current mesh, and a mesh stands for all its axes.
            Processes that hold the same part of the batch must pass the same examples.
        capacity: How many ids each device's part of a `Bags` has room for. Defaults to the power of
            two that the fullest part needs, and at least 64.
        batch_size: How many examples to pad each process's batch to, rounded up until they divide
            evenly among its devices. Defaults to the size of the largest process's batch.

    Returns:
        The same pytree, of global arrays. `Bags` come in parts: their arrays have a first axis with
        one entry for each part. A lookup treats them as the parts one after the other.

    Raises:
        ValueError: If `capacity` or `batch_size` is too small, `sharding` names a later axis of the
            batch, offsets are invalid, or `Bags` are in parts already.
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
    named, tree = jax.tree.flatten_with_path(local_batch, is_leaf=_is_ragged)
    names = [f"batch{jax.tree_util.keystr(path)}" for path, _ in named]
    leaves = [
        _Whole(leaf) if is_carried(path) else _on_host(leaf, name)
        for (path, leaf), name in zip(named, names, strict=True)
    ]

    sizes = [_batch_sizes(leaf) for leaf in leaves]
    wanted = [-(-max(size, batch_size or 1) // count) for size in itertools.chain(*sizes)]
    *agreed, largest = _largest_anywhere([*wanted, max(itertools.chain(*sizes), default=0)])
    if batch_size is not None and largest > batch_size:
        raise ValueError(f"batch_size is {batch_size:,}, but a process has {largest:,} examples.")
    shares = iter(agreed)
    cut = [
        _cut(leaf, count, [next(shares) for _ in own])
        for leaf, own in zip(leaves, sizes, strict=True)
    ]

    ragged, inner_tree = jax.tree.flatten(cut, is_leaf=lambda node: isinstance(node, _Parts))
    needs = [max(ids.size for ids in p.ids) if isinstance(p, _Parts) else 0 for p in ragged]
    needs = _largest_anywhere(needs)
    if capacity is not None and max(needs, default=0) > capacity:
        raise ValueError(
            f"capacity is {capacity:,}, but one device's part of the batch has {max(needs):,} ids."
            " Raise it, or leave it out."
        )
    arrays = [
        parts.stacked(capacity or rounded_up(need)) if isinstance(parts, _Parts) else parts
        for parts, need in zip(ragged, needs, strict=True)
    ]

    def to_devices(array: Any) -> jax.Array:
        everywhere = NamedSharding(target.mesh, PartitionSpec())
        if isinstance(array, _Whole):
            return jax.device_put(array.rows, everywhere)
        if array.ndim == 0:
            return jax.make_array_from_process_local_data(everywhere, array, ())
        shape = (len(array) // count * num_parts, *array.shape[1:])
        return jax.make_array_from_process_local_data(target, array, shape)

    sharded = jax.tree.map(to_devices, inner_tree.unflatten(arrays))
    return tree.unflatten(map(with_leases_of, (leaf for _, leaf in named), sharded))


@dataclasses.dataclass(frozen=True)
class _Whole:
    """The rows that a batch brings along, of which any device may need any."""

    rows: Any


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


def _is_ragged(node: Any) -> bool:
    has_bags = isinstance(node, SplitKeys) and node.offsets is not None
    return has_bags or isinstance(node, Bags | PackedFeatures)


def _on_host(leaf: Any, name: str) -> Any:
    if isinstance(leaf, PackedFeatures):
        for feature in leaf.unpooled_bags:
            raise ValueError(
                f"{name} has the feature {feature!r}, which is Bags that are not pooled. Leave it"
                " out of pack, so that its rows are cut as its bags are."
            )
        if isinstance(leaf, PackedSlots):
            leaf = dataclasses.replace(leaf, rows={k: _Whole(v) for k, v in leaf.rows.items()})
        return dataclasses.replace(leaf, bags=tuple(_on_host(bags, name) for bags in leaf.bags))
    if isinstance(leaf, SplitKeys):
        _on_host(leaf.ids, name)
        return jax.tree.map(np.asarray, leaf)
    if has_parts(leaf):
        raise ValueError(f"{name} is in parts already. Pass each batch to shard_batch once.")
    if isinstance(leaf, Bags):
        bags = jax.tree.map(np.asarray, leaf)
        _bad_ids.check_concrete_offsets(bags.offsets, bags.capacity, IdPolicy(0, table_name=name))
        return bags
    array = np.asarray(as_array(leaf, name))
    if not any(jnp.issubdtype(array.dtype, kind) for kind in (jnp.number, bool)):
        raise TypeError(f"{name} holds {array.dtype}, but only numbers and Bags can be sharded.")
    check_fits(array, name)
    return array.astype(jax.dtypes.canonicalize_dtype(array.dtype), copy=False)


def _batch_sizes(leaf: Any) -> list[int]:
    if isinstance(leaf, PackedFeatures):
        return [math.prod(shape[:1]) for group in leaf.groups for _, shape in group.shapes]
    if isinstance(leaf, _Whole):
        return []
    if isinstance(leaf, SplitKeys):
        return _batch_sizes(leaf.ids)
    return [leaf.num_bags] if isinstance(leaf, Bags) else list(leaf.shape[:1])


def _largest_anywhere(numbers: list[int]) -> list[int]:
    if jax.process_count() == 1 or not any(np.shape(numbers)):
        return numbers
    with jax.set_mesh(None):
        everyone = multihost_utils.process_allgather(np.array(numbers, np.int32))
    return np.max(everyone, axis=0).tolist()


class _Parts(NamedTuple):
    """Bags that have been cut, but do not have one capacity yet."""

    ids: list[np.ndarray]
    lengths: np.ndarray
    weights: list[np.ndarray] | None
    are_keys: bool = False

    def stacked(self, capacity: int) -> Bags | SplitKeys:
        def stack(arrays: list[np.ndarray]) -> np.ndarray:
            return np.stack([np.pad(array, (0, capacity - array.size)) for array in arrays])

        offsets = np.pad(np.cumsum(self.lengths, axis=1, dtype=np.int32), ((0, 0), (1, 0)))
        ids, weights = stack(self.ids), self.weights and stack(self.weights)
        if self.are_keys:
            return SplitKeys.tree_unflatten(None, (ids[..., None].view("<u4"), offsets, weights))
        return unchecked_bags(ids, offsets, weights)


def _cut(leaf: Any, count: int, shares: list[int]) -> Any:
    """`shares` say how many examples each of the `count` parts gets."""
    if isinstance(leaf, Bags):
        return _cut_bags(leaf, count, [(leaf.num_bags, shares[0])])
    if isinstance(leaf, SplitKeys):
        keys = np.ascontiguousarray(leaf.halves).view("<i8")[:, 0]
        parts = _cut(unchecked_bags(keys, leaf.offsets, leaf.weights), count, shares)
        return parts._replace(are_keys=True)
    if isinstance(leaf, PackedFeatures):
        groups, each = [], iter(shares)
        bags: list[Any] = []
        for group, own in zip(leaf.groups, leaf.bags, strict=True):
            shapes = tuple((name, (next(each), *shape[1:])) for name, shape in group.shapes)
            runs = [
                (math.prod(whole), math.prod(part))
                for (_, whole), (_, part) in zip(group.shapes, shapes, strict=True)
            ]
            groups.append(group._replace(shapes=shapes))
            bags.append(_cut_bags(own, count, runs))
        return dataclasses.replace(leaf, bags=tuple(bags), groups=tuple(groups))
    if isinstance(leaf, _Whole) or leaf.ndim == 0 or len(leaf) == count * shares[0]:
        return leaf
    widths = [(0, count * shares[0] - len(leaf))] + [(0, 0)] * (leaf.ndim - 1)
    # A repeated id touches no row that the batch does not touch anyway.
    repeats = len(leaf) and jnp.issubdtype(leaf.dtype, jnp.integer)
    return np.pad(leaf, widths, mode="edge") if repeats else np.pad(leaf, widths)


def _cut_bags(bags: Bags, count: int, runs: list[tuple[int, int]]) -> _Parts:
    """Each run of bags is a feature: how many bags it has, and how many each part gets."""
    lengths, spans, first = [], [], 0
    for num_bags, share in runs:
        own = np.asarray(bags.offsets[first : first + num_bags + 1])
        own = np.pad(own, (0, count * share - num_bags), mode="edge")
        lengths.append(np.diff(own).reshape(count, share))
        spans.append(own[np.arange(count + 1) * share])
        first += num_bags

    def cut(array: Any) -> list[np.ndarray]:
        return [np.concatenate([array[s[p] : s[p + 1]] for s in spans]) for p in range(count)]

    weights = None if bags.weights is None else cut(bags.weights)
    return _Parts(cut(bags.ids), np.concatenate(lengths, axis=1), weights)
