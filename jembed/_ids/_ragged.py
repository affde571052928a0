"""What every batch of bags can tell about itself, whatever it holds and wherever it has been."""

import math
from collections.abc import Sequence
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np

from jembed._core._inputs import HostOrDevice, as_array, as_weights, is_traced, namespace
from jembed._core._sizes import rounded_up
from jembed._ids._bad_ids import sanitize_offsets

NO_BAG = -1


class Ragged:
    """The base of `Bags`, `Keys`, `SplitKeys` and `Slots`.

    After `shard_batch`, each of their arrays has a first axis of parts. These methods hide it.
    """

    offsets: Any
    weights: Any
    _payload: Any = None

    @property
    def _places(self) -> tuple[int, ...]:
        """The shape of the weights."""
        raise NotImplementedError

    def _with_weights(self, weights: Any) -> Self:
        raise NotImplementedError

    @property
    def num_bags(self) -> int:
        """The number of bags, in all the parts of a sharded batch.

        Examples:
            >>> import jembed
            >>> jembed.Bags.from_lists([[4, 7], [], [1]]).num_bags
            3
        """
        *parts, size = offsets_of(self).shape
        return math.prod(parts) * (size - 1)

    @property
    def capacity(self) -> int:
        """The number of places for ids, which is the number of rows of an unpooled lookup.

        Examples:
            >>> import jembed
            >>> jembed.Bags.from_lists([[4, 7], [], [1]], capacity=8).capacity
            8
        """
        return math.prod(self._places)

    @property
    def lengths(self) -> HostOrDevice:
        """The number of ids in each bag, as an array of shape `[num_bags]`.

        Examples:
            >>> import jembed
            >>> jembed.Bags.from_lists([[4, 7], [], [1]]).lengths.tolist()
            [2, 0, 1]
        """
        offsets = offsets_of(self)
        return (offsets[..., 1:] - offsets[..., :-1]).reshape(self.num_bags)

    @property
    def mask(self) -> HostOrDevice:
        """Whether each place is in a bag, as a boolean array of shape `[capacity]`.

        A place that holds a table's `padding_id` is in its bag too.

        Examples:
            >>> import jembed
            >>> jembed.Bags.from_lists([[4, 7], [], [1]], capacity=4).mask.tolist()
            [True, True, True, False]
        """
        return self._locate()[2]

    @property
    def positions(self) -> HostOrDevice:
        """How many ids come before each place in its bag, as an array of shape `[capacity]`.

        A spare place has the position 0.

        Examples:
            >>> import jembed
            >>> jembed.Bags.from_lists([[4, 7], [], [1]], capacity=4).positions.tolist()
            [0, 1, 0, 0]
        """
        return self._locate()[1]

    @property
    def segment_ids(self) -> HostOrDevice:
        """The number of each place's bag, as an array of shape `[capacity]`.

        A spare place has `num_bags`, which `jax.ops.segment_sum` and `.at[...].add` leave out.

        Examples:
            >>> import jembed
            >>> jembed.Bags.from_lists([[4, 7], [], [1]], capacity=4).segment_ids.tolist()
            [0, 0, 2, 3]
        """
        return self._locate()[0]

    @property
    def payload(self) -> dict[str, HostOrDevice]:
        """The arrays that stay beside the ids, by name. Each has the shape `[capacity, ...]`.

        Examples:
            >>> import jembed
            >>> bags = jembed.Bags([4, 7, 1], [0, 2, 3], payload={"time": [30, 45, 10]})
            >>> bags.with_capacity(4).payload["time"].tolist()
            [30, 45, 10, 0]
        """
        stored = self._payload or {}
        if not stored or (rank := len(self._places)) == 1:
            return dict(stored)
        return {name: own.reshape(self.capacity, *own.shape[rank:]) for name, own in stored.items()}

    def with_weights(self, weights: Any) -> Self:
        """Returns the same bags with other weights, which may be traced and learned.

        Args:
            weights: One factor for each place, of shape `[capacity]`, or `None` for no weights.
                They replace those that the bags have.

        Returns:
            A batch of the same type, with the same ids and payload.

        Raises:
            ValueError: If `weights` has another shape.

        Examples:
            >>> import jembed, numpy as np
            >>> bags = jembed.Bags.from_lists([[4, 7], [1]])
            >>> bags.with_weights(np.array([1.0, 0.5])[bags.positions]).weights.tolist()
            [1.0, 0.5, 1.0]
        """
        offsets_of(self)
        if weights is not None:
            weights = by_place(as_array(weights, "weights"), self)
            weights = as_weights(weights, (self.capacity,)).reshape(self._places)
        return self._with_weights(weights)

    def _locate(self) -> list[Any]:
        """Each place's bag and position, and whether it has any."""
        *parts, size = offsets_of(self).shape
        xp, count, capacity = namespace(self.offsets), math.prod(parts), self._places[-1]
        if any(map(jax.export.is_symbolic_dim, (count, capacity))):
            xp = jnp
        offsets = xp.asarray(self.offsets).reshape(count, size)
        if xp is np:
            bags, positions = np.stack([locate(own, capacity) for own in offsets], axis=1)
        else:
            bags, positions = jax.vmap(lambda own: locate(own, capacity))(offsets)
        first = xp.arange(count, dtype=np.int32)[:, None] * (size - 1)
        is_used = bags != NO_BAG
        bags = xp.where(is_used, bags + first, count * (size - 1))
        return [array.reshape(count * capacity) for array in (bags, positions, is_used)]


class RaggedArrays(Ragged):
    """A pytree of ids or keys, offsets, weights and, only if there is one, a payload."""

    _VALUES: ClassVar[str]
    """The attribute that has the ids or keys."""

    @property
    def _places(self) -> tuple[int, ...]:
        return getattr(self, self._VALUES).shape[: offsets_of(self).ndim]

    def _with_weights(self, weights: Any) -> Self:
        values, offsets, _, payload = arrays_of(self)
        return with_arrays(self, values, offsets, weights, payload)

    def with_capacity(self, capacity: int) -> Self:
        """Returns the same bags with room for another number of ids. No id is ever dropped.

        Args:
            capacity: The new capacity. If the offsets are traced, it cannot be less than the old
                one.

        Returns:
            A batch of the same type, whose ids, weights and payload are padded with zeros or lose
            spare places.

        Raises:
            ValueError: If the bags hold more ids than `capacity`, the offsets run past the ids, or
                the batch has been through `shard_batch`.

        Examples:
            >>> import jembed
            >>> jembed.Bags.from_lists([[4, 7], [1]]).with_capacity(5).ids.tolist()
            [4, 7, 1, 0, 0]
        """
        needed = self._ids_in_use()
        if capacity < needed:
            raise ValueError(
                f"capacity is {capacity:,}, but the bags hold {needed:,} ids."
                " Raise the capacity, or shorten the bags."
            )
        if needed > self.capacity:
            raise ValueError(f"offsets[-1] is {needed:,}, past the end of {self.capacity:,} ids.")
        spare = max(capacity - self.capacity, 0)

        def resize(array: HostOrDevice) -> HostOrDevice:
            widths = [(0, spare)] + [(0, 0)] * (array.ndim - 1)
            return namespace(array).pad(array[:capacity], widths)

        values, offsets, weights, payload = arrays_of(self)
        values, weights, payload = jax.tree.map(resize, (values, weights, payload))
        return with_arrays(self, values, offsets, weights, payload)

    def round_capacity(self) -> Self:
        """Returns the same bags with a capacity that is a power of two, and at least 64.

        A stream of batches with different numbers of ids then compiles only a few times.

        Returns:
            A batch of the same type, with the smallest such capacity that holds its ids.

        Examples:
            >>> import jembed
            >>> jembed.Bags.from_lists([range(100), [1]]).round_capacity().capacity
            128
        """
        return self.with_capacity(rounded_up(self._ids_in_use()))

    def _ids_in_use(self) -> int:
        if offsets_of(self).ndim > 1:
            raise ValueError("these bags are in parts. Give their capacity to shard_batch.")
        return self.capacity if is_traced(self.offsets) else int(self.offsets[-1])

    def __eq__(self, other: object) -> bool:
        """Whether they have the same bags, with all that is in them, whatever their capacity."""
        if not isinstance(other, type(self)):
            return NotImplemented
        if self is other:
            return True
        (own, tree), (others, other_tree) = (jax.tree.flatten(_in_use(x)) for x in (self, other))
        return tree == other_tree and all(map(np.array_equal, own, others))

    def __hash__(self) -> int:
        return hash(getattr(self.offsets, "shape", None))

    def __repr__(self) -> str:
        children, _ = self.tree_flatten_with_keys()
        given = (f"{key.name}={value!r}" for key, value in children if value is not None)
        return f"{type(self).__name__}({', '.join(given)})"

    def tree_flatten_with_keys(self) -> tuple[list, Any]:
        children, static = self.tree_flatten()
        keys = map(jax.tree_util.GetAttrKey, (self._VALUES, "offsets", "weights", "payload"))
        return list(zip(keys, children, strict=False)), static

    def tree_flatten(self) -> tuple[tuple, Any]:
        children = getattr(self, self._VALUES), self.offsets, self.weights
        return children if self._payload is None else (*children, self._payload), None

    @classmethod
    def tree_unflatten(cls, _: Any, leaves: Sequence[Any]) -> Self:
        # JAX also builds trees of axes, shardings and stacked arrays, which __init__ would refuse.
        made = object.__new__(cls)
        values, made.offsets, made.weights, *payload = leaves
        setattr(made, cls._VALUES, values)
        made._payload = payload[0] if payload else None
        return made


def arrays_of(batch: RaggedArrays) -> tuple[Any, Any, Any, Any]:
    """The ids or keys, the offsets, the weights and the payload, as they are stored."""
    return getattr(batch, batch._VALUES), batch.offsets, batch.weights, batch._payload


def with_arrays(batch: Any, *arrays: Any) -> Any:
    """A batch of the same type, for the same table. Nothing is checked."""
    return batch.tree_unflatten(batch.tree_flatten()[1], arrays)


def offsets_of(batch: Any) -> Any:
    if not isinstance(batch, Ragged):
        raise TypeError(
            f"bags is a {type(batch).__name__}, but must be Bags, SplitKeys or the Slots of bags."
        )
    if batch.offsets is None:
        raise ValueError(
            f"these {type(batch).__name__} have no offsets, so they are an array and have no bags"
            " or capacity. Make the Keys with from_lists or from_padded."
        )
    return batch.offsets


def by_place(array: Any, bags: Ragged) -> Any:
    """`array` with one first axis, if it is laid out as the ids of a sharded batch are."""
    rank = len(bags._places)
    if rank == 1 or array.shape[:rank] != bags._places or (array.shape[0] == bags.capacity):
        return array
    return array.reshape(bags.capacity, *array.shape[rank:])


def locate(offsets: Any, capacity: int) -> tuple[Any, Any]:
    """The bag and the position of each place of one part. Bags from a bad offset on are empty."""
    xp = np if isinstance(offsets, np.ndarray) else jnp
    offsets = sanitize_offsets(offsets, capacity, xp)
    places = xp.arange(capacity, dtype=np.int32)
    if xp is np:
        ends: Any = np.bincount(offsets[1:], minlength=capacity)[:capacity]
    else:
        ends = jnp.zeros_like(places).at[offsets[1:]].add(1, mode="drop", indices_are_sorted=True)
    bags, is_used = xp.cumsum(ends, dtype=np.int32), places < offsets[-1]
    return xp.where(is_used, bags, NO_BAG), xp.where(is_used, places - offsets[bags], 0)


def _in_use(batch: RaggedArrays) -> Any:
    """The batch without its spare places, to compare it."""
    values, offsets, weights, payload = arrays = arrays_of(batch)
    if any(map(is_traced, jax.tree.leaves(arrays))):
        raise TypeError("traced ids have no values to compare with ==. Compare their arrays.")
    if np.ndim(offsets) == 0:  # There are none, or this is a tree of axes or shardings.
        return batch
    is_used = np.arange(batch._places[-1]) < np.asarray(offsets)[..., -1:]
    values, weights, payload = jax.tree.map(
        lambda array: np.asarray(array)[is_used], (values, weights, payload)
    )
    return with_arrays(batch, values, offsets, weights, payload)
