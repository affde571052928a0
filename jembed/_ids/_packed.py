"""A collection's batch, joined into a few arrays."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

import jax
import numpy as np

from jembed._core._arguments import Mode
from jembed._ids._bags import Bags
from jembed._ids._slots import Lease, Leased
from jembed._pickled import pickled


@pickled
class Group(NamedTuple):
    """Features that one kernel call serves."""

    stack: int
    mode: Mode
    dtype: np.dtype
    home: int | None
    shapes: tuple[tuple[str, tuple[int, ...]], ...]
    """Each feature's name and the shape of its result, without the last axis."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class PackedFeatures:
    """A batch of features that `EmbeddingCollection.pack` has joined into a pytree of a few arrays.

    Pass it to `jit`, to `shard_batch` and to the collection that packed it.

    Examples:
        >>> import jembed, jax, numpy as np
        >>> from flax import nnx
        >>> rows = np.array([[1.0, 2.0], [3.0, 4.0], [5.0, 6.0]])
        >>> tables = {
        ...     "user": jembed.Table(3, 2, embedding_init=rows),
        ...     "item": jembed.Table(3, 2, embedding_init=10 * rows),
        ... }
        >>> collection = jembed.EmbeddingCollection(tables, rngs=nnx.Rngs(0))
        >>> packed = collection.pack({"user": np.array([0]), "item": np.array([[0, 1]])})
        >>> isinstance(packed, jembed.PackedFeatures), len(jax.tree.leaves(packed))
        (True, 2)
    """

    bags: tuple[Bags, ...]
    groups: tuple[Group, ...] = dataclasses.field(metadata={"static": True})
    layout: Any = dataclasses.field(metadata={"static": True}, repr=False)
    unpooled_bags: tuple[str, ...] = dataclasses.field(metadata={"static": True}, repr=False)
    offloaded: tuple[Any, ...] = dataclasses.field(
        default=(), metadata={"static": True}, repr=False
    )
    """The tables in whose caches some of the ids are slots."""
    read_only: frozenset[int] = dataclasses.field(
        default=frozenset(), metadata={"static": True}, repr=False
    )
    """The stacks whose slots are for evaluation."""


@jax.tree_util.register_pytree_with_keys_class
@dataclasses.dataclass(frozen=True, eq=False)
class PackedSlots(PackedFeatures):
    """Packed features of which some are `Slots`, and expire as those do."""

    leases: tuple[Lease, ...] = dataclasses.field(default=(), repr=False)
    rows: Mapping[str, Any] = dataclasses.field(default_factory=dict, repr=False)
    """Those that features bring along."""

    def use(self) -> None:
        for lease in self.leases:
            lease.use()

    def tree_flatten_with_keys(self) -> tuple[list, Leased]:
        self.use()
        static = self.groups, self.layout, self.unpooled_bags, self.offloaded, self.read_only
        name = jax.tree_util.GetAttrKey
        children = [(name("bags"), self.bags), (name("rows"), self.rows)]
        return children, Leased(static, self.leases)

    @classmethod
    def tree_unflatten(cls, leased: Leased, children: Sequence[Any]) -> Self:
        bags, rows = children
        return cls(bags, *leased.static, leases=leased.for_copy(bags), rows=rows)  # type: ignore[misc]


def with_leases_of(original: Any, copy: Any) -> Any:
    """For a copy that was made by way of other things than arrays, and so has lost them."""
    is_leased = isinstance(original, PackedSlots)
    return dataclasses.replace(copy, leases=original.leases) if is_leased else copy
