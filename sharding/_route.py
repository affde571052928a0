"""Where a table's rows are, as seen from the devices that hold a batch."""

import dataclasses
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.sharding import AbstractMesh, PartitionSpec

from jembed._core._kernel_types import NO_ROW
from jembed._pickled import pickled
from jembed.sharding._mapping import index_along, not_manual, size_of, spec_of, without
from jembed.sharding._schemes import Axes, Transport
from jembed.sharding._traffic import choose_exchange


@pickled
@dataclasses.dataclass(frozen=True)
class Route:
    """Each device along `senders` has ids, or a gradient's entries, of its own.

    They name rows of the whole stored array, unless they are `delivered` already, and then rows of
    the device's own shard. Along `columns` they are always where they belong.
    """

    mesh: AbstractMesh
    rows: Axes
    columns: Axes
    senders: Axes = ()
    delivered: bool = False
    transport: Transport = dataclasses.field(default_factory=Transport)
    checked: bool = True
    """Whether the enclosing shard_map tracks what arrays vary along."""

    @property
    def owners(self) -> Axes:
        """The axes along which an id's row may be on another device."""
        return () if self.delivered else self.rows

    @property
    def split(self) -> Axes:
        """The owners that each have a part of the batch too."""
        return tuple(axis for axis in self.owners if axis in self.senders)

    @property
    def replicas(self) -> Axes:
        """The senders that all have the same rows."""
        return without(self.senders, self.rows)

    @property
    def num_owners(self) -> int:
        return size_of(self.mesh, self.owners)

    @property
    def table_spec(self) -> PartitionSpec:
        return spec_of(self.rows, self.columns)

    @property
    def entry_axes(self) -> Axes:
        """Outside shard_map, each array of the entries is all the devices' arrays end to end."""
        varying = {*self.senders, *self.columns, *(self.rows if self.delivered else ())}
        return self.in_mesh_order(varying)

    def in_mesh_order(self, axes: Any) -> Axes:
        return tuple(axis for axis in self.mesh.axis_names if axis in axes)

    def local_rows(self, num_rows: int) -> int:
        """How many of the `num_rows` that are seen here each shard has."""
        return num_rows // size_of(self.mesh, not_manual(self.rows))

    def whole_shape(self, shard_shape: tuple[int, int]) -> tuple[int, int]:
        rows, columns = shard_shape
        return rows * size_of(self.mesh, self.rows), columns * size_of(self.mesh, self.columns)

    def to_local_rows(self, rows: Array, rows_each: int) -> Array:
        """The places in this device's shard of those `rows` that it has; NO_ROW for the others."""
        if not self.owners:
            return rows
        places = rows - index_along(self.owners) * rows_each
        return jnp.where((rows >= 0) & (places >= 0) & (places < rows_each), places, NO_ROW)

    def goes_in_buckets(self, num_ids: int, row_bytes: int, gathered_bytes: int) -> bool:
        """Buckets need each owner to have a batch of its own."""
        if not self.owners or self.split != self.owners:
            return False
        sizes = self.num_owners, num_ids, row_bytes, gathered_bytes
        return choose_exchange(self.transport, *sizes)[0]

    def after_delivery(self) -> "Route":
        return dataclasses.replace(self, senders=(), delivered=True)

    def result_axes(self, operand_axes: frozenset, are_rows: bool) -> frozenset:
        """What a result varies along, which is a shard's rows or a sender's bags."""
        if not self.checked:
            return frozenset()
        shared = operand_axes - {*self.owners, *self.senders}
        return shared | {*(self.owners if are_rows else self.senders)}
