"""How a table's rows are stored: as plain floats, or as a subclass of `TableValue` says.

A `TableValue` is a passing view. It never enters a pytree, so it is no part of what is saved.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import NamedSharding, PartitionSpec

from jembed._core._inputs import is_tracing
from jembed._core._kernel_types import Codec, IdPolicy, Kernels


@dataclasses.dataclass(frozen=True, eq=False)
class TableValue:
    """A view of a plain array. A subclass registers the type that it views with `value_of`."""

    table: Any

    @property
    def physical(self) -> Any:
        """The one array that holds the rows."""
        return self.table

    def with_physical(self, array: Any) -> Any:
        """A table like this one, in another array."""
        return array

    @property
    def differentiated(self) -> Any:
        """The array whose gradient is that of the table."""
        return self.physical

    def with_differentiated(self, array: Any) -> Any:
        return self.with_physical(array)

    def as_gradient(self, gradient: Any) -> Any:
        """That of `differentiated`, as users get it."""
        return self.with_physical(gradient)

    @property
    def layout(self) -> Any:
        """Its `ShardLayout`, or None if it does not know of a mesh."""
        return None

    @property
    def codec(self) -> Codec | None:
        """That of a whole row, or None for floats."""
        return None

    @property
    def precision(self) -> str:
        return np.dtype(self.table.dtype).name if self.codec is None else self.codec.precision

    def encode(self, rows: Array) -> Array:
        """Rows of floats, as `physical` would hold them."""
        return rows

    def decode(self) -> Any:
        """The same table of floats, in the same place."""
        return self.table

    def validate(self, scheme: Any, table_name: str) -> None:
        """Raises unless it is stored as a module with this sharding scheme needs it."""
        if scheme is not None:
            raise ValueError(
                f"{table_name} is sharded {scheme}, but its parameter is a plain array. Set its"
                " rows with `.embedding[...] = rows` or `write`, or load them with jembed.restore."
            )

    def check_is_array(self, action: str) -> None:
        """Raises unless XLA's own operations, which `action` needs, can read the rows."""

    def check_reachable(self, kernels: Kernels) -> None:
        """Raises unless these kernels can read and write the rows."""

    def staged(
        self, kernels: Kernels, rows: Array, policy: IdPolicy
    ) -> tuple[Any, Array, IdPolicy]:
        """What a lookup reads in place of the table, if an update of the same rows follows."""
        return self.table, rows, policy

    def new_slot(self, shape: tuple[int, ...], value: float, dtype: Any) -> Array:
        """A rule's state for the rows, in the same place as those."""
        own = None if is_tracing(self.table) else getattr(self.table, "sharding", None)
        device = None
        if isinstance(own, NamedSharding) and own.is_fully_replicated and self.table.committed:
            # `full_like` would keep the table's spec, though a slot may have an axis less.
            device = own.update(spec=PartitionSpec(*own.spec[: len(shape)]))
        return jnp.full_like(self.table, value, dtype, shape, device=device)

    def in_full_precision(self) -> Any:
        """The same table, whose rows are not rounded on their way between devices."""
        return self.table

    def to_logical(self) -> Any:
        """The table with its rows in the order of their ids."""
        return self.table

    def assign(self, index: Any, rows: Any) -> Any:
        """The table after `table[index] = rows`, or None to leave that to its variable."""
        return None

    def map_rows(self, change: Callable, rows: Array, values: Array) -> Any:
        """The table after `change(array, places, values)` wherever the logical `rows` lie."""
        return self.with_physical(change(self.physical, rows, self.encode(values)))

    def attend(self, query: Array, out_sharding: Any) -> Array:
        """`query @ table.T`, for a table of floats."""
        return jnp.dot(query, self.table.T, out_sharding=out_sharding)


@functools.singledispatch
def value_of(table: Any) -> TableValue:
    return TableValue(table)


def physical(table: Any) -> Any:
    return value_of(table).physical


def is_table_value(node: Any) -> bool:
    """Whether it is a pytree that stands for one array of tables."""
    return type(value_of(node)) is not TableValue
