"""The value of a sharded table's parameter."""

import functools
import hashlib
from collections.abc import Sequence
from typing import Any, Self

import jax
import numpy as np
from flax import serialization
from jax import Array
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jembed._core._values import physical, value_of
from jembed.sharding._mapping import (
    AnyMesh,
    axes_by_dimension,
    manual_axes,
    mesh_in_context,
    not_manual,
    open_mesh_of,
    reshard,
    size_of,
    spec_of,
    typed_axes,
    without,
)
from jembed.sharding._row_order import RowOrder
from jembed.sharding._schemes import (
    Axes,
    Scheme,
    TableWise,
    Transport,
    column_axes,
    row_axes,
    transport_of,
)
from jembed.sharding._shard_layout import ShardLayout, check_scheme, name_axes


@jax.tree_util.register_pytree_with_keys_class
class ShardedTable:
    """The value of a sharded table's parameter, or its gradient: a pytree of one array.

    That array has its rows in the order that suits the shards, which need not be the order of the
    ids. `table[...]` gathers the table itself, in the order of the ids.

    Examples:
        >>> import jembed, jax, numpy as np
        >>> from flax import nnx
        >>> mesh = jax.make_mesh((jax.device_count(),), ("x",))
        >>> where = jembed.Placement(mesh, sharding=jembed.sharding.RowWise("x"))
        >>> rows = np.array([[1.0, 2.0], [3.0, 4.0], [5.0, 6.0]])
        >>> embed = jembed.Embed(3, 2, embedding_init=rows, placement=where, rngs=nnx.Rngs(0))
        >>> table = embed.embedding.get_value()
        >>> table[...].tolist()
        [[1.0, 2.0], [3.0, 4.0], [5.0, 6.0]]
    """

    __slots__ = ("_layout", "_stored")

    def __init__(self, stored: Any, layout: ShardLayout) -> None:
        self._stored = stored
        self._layout = layout

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of `table[...]`, without any padding that the shards have.

        Examples:
            >>> import jembed, jax, numpy as np
            >>> from flax import nnx
            >>> mesh = jax.make_mesh((jax.device_count(),), ("x",))
            >>> where = jembed.Placement(mesh, sharding=jembed.sharding.RowWise("x"))
            >>> rows = np.array([[1.0, 2.0], [3.0, 4.0], [5.0, 6.0]])
            >>> embed = jembed.Embed(3, 2, embedding_init=rows, placement=where, rngs=nnx.Rngs(0))
            >>> table = embed.embedding.get_value()
            >>> table.shape
            (3, 2)
        """
        return *self._stored.shape[:-2], sum(self._layout.order.sizes), self._layout.width

    @property
    def dtype(self) -> np.dtype:
        """The dtype of the rows.

        Examples:
            >>> import jembed, jax, numpy as np
            >>> from flax import nnx
            >>> mesh = jax.make_mesh((jax.device_count(),), ("x",))
            >>> where = jembed.Placement(mesh, sharding=jembed.sharding.RowWise("x"))
            >>> rows = np.array([[1.0, 2.0], [3.0, 4.0], [5.0, 6.0]])
            >>> embed = jembed.Embed(3, 2, embedding_init=rows, placement=where, rngs=nnx.Rngs(0))
            >>> table = embed.embedding.get_value()
            >>> table.dtype
            dtype('float32')
        """
        return self._stored.dtype

    @property
    def ndim(self) -> int:
        """The number of axes of `table[...]`.

        Examples:
            >>> import jembed, jax, numpy as np
            >>> from flax import nnx
            >>> mesh = jax.make_mesh((jax.device_count(),), ("x",))
            >>> where = jembed.Placement(mesh, sharding=jembed.sharding.RowWise("x"))
            >>> rows = np.array([[1.0, 2.0], [3.0, 4.0], [5.0, 6.0]])
            >>> embed = jembed.Embed(3, 2, embedding_init=rows, placement=where, rngs=nnx.Rngs(0))
            >>> table = embed.embedding.get_value()
            >>> table.ndim
            2
        """
        return len(self.shape)

    @property
    def spec(self) -> PartitionSpec:
        """The `PartitionSpec` with which to pass the table to `jax.shard_map`.

        Examples:
            >>> import jembed, jax, numpy as np
            >>> from flax import nnx
            >>> mesh = jax.make_mesh((jax.device_count(),), ("x",))
            >>> where = jembed.Placement(mesh, sharding=jembed.sharding.RowWise("x"))
            >>> rows = np.array([[1.0, 2.0], [3.0, 4.0], [5.0, 6.0]])
            >>> embed = jembed.Embed(3, 2, embedding_init=rows, placement=where, rngs=nnx.Rngs(0))
            >>> table = embed.embedding.get_value()
            >>> table.spec[0]
            'x'
        """
        layers = [None] * (len(getattr(self._stored, "shape", ())) - 2)
        return PartitionSpec(*layers, *self._layout.spec)

    @property
    def sharding(self) -> NamedSharding:
        """The `NamedSharding` of the stored array.

        `nnx.eval_shape` needs it, and would put a plain array in place of a value without one.

        Examples:
            >>> import jembed, jax, numpy as np
            >>> from flax import nnx
            >>> mesh = jax.make_mesh((jax.device_count(),), ("x",))
            >>> where = jembed.Placement(mesh, sharding=jembed.sharding.RowWise("x"))
            >>> rows = np.array([[1.0, 2.0], [3.0, 4.0], [5.0, 6.0]])
            >>> embed = jembed.Embed(3, 2, embedding_init=rows, placement=where, rngs=nnx.Rngs(0))
            >>> table = embed.embedding.get_value()
            >>> table.sharding.spec[0]
            'x'
        """
        return NamedSharding(self._layout.mesh, self.spec)

    def __getitem__(self, index: Any) -> Any:
        logical = value_of(self).to_logical()
        return logical if index is ... else logical[index]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self[...], dtype)

    def __repr__(self) -> str:
        layout = self._layout
        return (
            f"ShardedTable({sum(layout.order.sizes)} × {layout.width}, {layout.order.kind},"
            f" spec={self.spec}, mesh={dict(layout.mesh.shape)})"
        )

    def tree_flatten_with_keys(self) -> tuple[list, ShardLayout]:
        key = jax.tree_util.DictKey(_name_of(self._layout.order))
        return [(key, self._stored)], self._layout

    def tree_flatten(self) -> tuple[tuple, ShardLayout]:
        return (self._stored,), self._layout

    @classmethod
    def tree_unflatten(cls, layout: ShardLayout, leaves: Sequence[Any]) -> Self:
        return cls(leaves[0], layout)


@functools.cache
def _name_of(order: RowOrder) -> str:
    """What other libraries save the array as, so that they cannot load it in another order."""
    if order.is_logical:
        return "rows"
    homes = hashlib.sha256(repr(order.homes).encode()).hexdigest()[:8]
    return f"rows_{order.kind}_{order.num_shards}" + f"_{homes}" * bool(order.homes)


def _from_state_dict(table: ShardedTable, state: dict[str, Any]) -> ShardedTable:
    name = _name_of(table._layout.order)
    if set(state) != {name}:
        raise ValueError(
            f"a table was saved as {sorted(state)}, but is now stored as {name!r}."
            " To change its sharding, save it with jembed.save."
        )
    return with_stored(table, state[name])


serialization.register_serialization_state(
    ShardedTable, lambda table: {_name_of(table._layout.order): table._stored}, _from_state_dict
)


def is_sharded(value: Any) -> bool:
    return isinstance(value, ShardedTable)


def stored_array(table: Any) -> Any:
    """What a sharded table wraps: an array, a `QuantizedTable` or a `SparseGrad`. Else `table`."""
    return table._stored if is_sharded(table) else table


def with_stored(table: ShardedTable, stored: Any) -> ShardedTable:
    return ShardedTable(stored, table._layout)


def layout_of(table: ShardedTable) -> ShardLayout:
    return table._layout


def check_stored(table: ShardedTable, table_name: str) -> None:
    """A shard_map must have cut the table along its own axes, and along no others."""
    layout = table._layout
    mesh_in_context(layout.mesh, table_name)
    expected = tuple(
        local * size_of(layout.mesh, not_manual(axes))
        for local, axes in zip(layout.local_shape, (layout.rows, layout.columns), strict=True)
    )
    if table._stored.shape != expected:
        axes = layout.rows + layout.columns
        fix = f"Pass it to shard_map with {layout.spec}."
        raise ValueError(
            f"{table_name} is {f'sharded along {name_axes(axes)}' if axes else 'replicated'}, so"
            f" its array should have the shape {expected} here, not {table._stored.shape}. "
            + (fix if manual_axes() else "To change its sharding, use jembed.save and restore.")
        )


def block_sharded(
    array: Any, mesh: AnyMesh, rows: Axes, columns: Axes, transport: Transport | None = None
) -> ShardedTable:
    """A plain array as JAX shards it. Along a Manual axis it is one block already."""
    num_rows, width = (
        size * size_of(mesh, without(axes, not_manual(axes)))
        for size, axes in zip(array.shape, (rows, columns), strict=True)
    )
    order = RowOrder("contiguous", size_of(mesh, rows), (num_rows,))
    layout = ShardLayout(mesh.abstract_mesh, rows, columns, transport or Transport(), order, width)
    return ShardedTable(array, layout)


def from_scheme(array: Array, scheme: Scheme, mesh: AnyMesh, table_name: str) -> ShardedTable:
    """A plain array, of which the caller says how it is sharded."""
    if isinstance(scheme, TableWise):
        raise ValueError(
            f"{table_name} is a plain array, which cannot lie on one device along"
            f" {name_axes(row_axes(scheme))}. TableWise is for the tables of a collection."
        )
    if value_of(array).codec is not None and column_axes(scheme):
        raise ValueError(
            f"{table_name} is quantized, so a function cannot cut its columns along"
            f" {name_axes(column_axes(scheme))}. Quantize a module that has this placement."
        )
    width = array.shape[1] * size_of(mesh, set(column_axes(scheme)) & set(manual_axes()))
    check_scheme(table_name, scheme, mesh, width)
    if array.shape[0] % (count := size_of(mesh, not_manual(row_axes(scheme)))):
        raise ValueError(
            f"{table_name} has {array.shape[0]:,} rows, which do not divide among the {count}"
            f" devices along {name_axes(row_axes(scheme))}. Pad the array, or use a module, which"
            " takes any number of rows."
        )
    if isinstance(mesh, Mesh) and jax.sharding.get_abstract_mesh().empty:
        # Nothing else may tell the program which devices it runs on.
        array = reshard(array, mesh, spec_of(row_axes(scheme), column_axes(scheme)))
    return block_sharded(array, mesh, row_axes(scheme), column_axes(scheme), transport_of(scheme))


def known_axes(array: Any) -> tuple[Axes, ...]:
    """The axes along each dimension: all of a concrete array's, and a tracer's Explicit ones."""
    if value_of(array).codec is not None:  # Its bytes are not its columns.
        return known_axes(physical(array))[0], ()
    is_concrete = isinstance(array, Array) and not isinstance(array, jax.core.Tracer)
    if not is_concrete or not isinstance(array.sharding, NamedSharding):
        return typed_axes(array)
    axes = axes_by_dimension(array.sharding.spec)
    return axes + ((),) * (array.ndim - len(axes))


def from_array_sharding(matrix: Array, mesh: AnyMesh) -> ShardedTable:
    rows, columns = known_axes(matrix)
    return block_sharded(matrix, mesh, rows, columns)


def maybe_sharded(table: Any, *others: Any) -> Any:
    """A matrix on a mesh, or used beside arrays on one, as a `ShardedTable`. Else the matrix."""
    if is_sharded(table) or not isinstance(physical(table), Array) or 0 in table.shape:
        return table
    if (mesh := open_mesh_of(table, others)) is None:
        return table
    return from_array_sharding(table, mesh)
