"""Where each table of a variable, and the optimizer's state for its rows, lies in their arrays."""

import dataclasses
import functools
import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jembed._blocks._leaves import Leaf, sharding_of
from jembed._blocks._table_rows import ROWS, Field, Spec
from jembed._core import _codecs
from jembed._core._kernel_types import Window
from jembed._core._values import physical, value_of
from jembed._tables._owners import FoundTables, dotted
from jembed._tables._placement import Placement, device_for, mesh_for
from jembed.sharding._mapping import size_of, spec_of


def _unchanged(rows: np.ndarray) -> np.ndarray:
    return rows


@dataclasses.dataclass(frozen=True)
class Column:
    """One field of a table, within an array that may hold other tables too."""

    leaf: Leaf
    locate: Callable[[np.ndarray], np.ndarray]
    """From ids to the array's rows."""
    sharding: Callable[[], Any]
    """Where to make the array if the model has only its shape: a sharding, a device or None."""
    layer: tuple[int, ...] = ()
    """Where the table is along the array's leading axes, if `scan` or `vmap` has stacked it."""
    to_stored: Callable[[np.ndarray], np.ndarray] = _unchanged
    to_logical: Callable[[np.ndarray], np.ndarray] = _unchanged


@dataclasses.dataclass
class StoredTable:
    name: str
    spec: Spec
    columns: dict[str, Column]
    found: FoundTables
    part: int
    """Its place among the variable's tables."""
    window: Window


def locate(layout: Any, window: Window, outer: Window | None, ids: np.ndarray) -> np.ndarray:
    """Where a table's ids are in its array, or in the state of a rule for the `outer` window."""
    rows = ids + window.first_row
    if layout is None:
        return rows if outer is None else rows - outer.first_row
    order = layout.order
    return order.stored_rows(rows) if outer is None else order.state_rows(outer, rows)


class StoredStack:
    """The variable that stores one table, or a stack of them."""

    def __init__(self, found: FoundTables) -> None:
        variable, value = found.variable, value_of(found.variable.get_raw_value())

        def put(array: Any) -> None:
            variable.set_raw_value(value_of(variable.get_raw_value()).with_physical(array))

        self.leaf = Leaf(lambda: physical(variable.get_raw_value()), put, variable)
        self.layout, self.placement = value.layout, found.owner.placement if found.owner else None
        self._name = f"table {dotted(found.path_of(None))!r}"
        self._layers = value.table.shape[:-2]
        self.tables: list[StoredTable] = []
        # Each layer is a table of its own, so that a warm start may add layers or rows.
        for layer, (name, window) in itertools.product(
            np.ndindex(self._layers), found.windows.items()
        ):
            spec = Spec(window.num_rows, value.table.shape[-1], value.precision)
            rows = self._column(self.leaf, window, layer)
            if spec.codec is not None:
                count = size_of(self.layout.mesh, self.layout.columns) if self.layout else 1
                cut: Any = {"codec": spec.codec, "count": count}
                rows = dataclasses.replace(
                    rows,
                    to_stored=functools.partial(_codecs.cut_columns, **cut),
                    to_logical=functools.partial(_codecs.join_columns, **cut),
                )
            own = dotted((*found.path_of(name), *layer))
            self.tables.append(
                StoredTable(own, spec, {ROWS: rows}, found, len(self.tables), window)
            )

    def within(self, outer: Window) -> list[StoredTable]:
        return [
            table for table in self.tables if outer.first_row <= table.window.first_row < sum(outer)
        ]

    def add_state(
        self, table: StoredTable, name: str, leaf: Leaf, outer: Window | None = None
    ) -> None:
        """`leaf` is laid out as the rows are, or is a rule's state for the `outer` window."""
        layer, array = table.columns[ROWS].layer, leaf.get()
        field = Field(tuple(array.shape[len(layer) + 1 :]), np.dtype(array.dtype))
        table.spec = dataclasses.replace(table.spec, state={**table.spec.state, name: field})
        table.columns[name] = self._column(leaf, table.window, layer, outer)

    def _column(
        self, leaf: Leaf, window: Window, layer: tuple[int, ...], outer: Window | None = None
    ) -> Column:
        places = functools.partial(locate, self.layout, window, outer)
        return Column(leaf, places, functools.partial(self._sharding_for, leaf), layer)

    def has_rows(self, leaf: Leaf, outer: Window) -> bool:
        num_rows = outer.num_rows
        if self.layout is not None:
            order = self.layout.order
            num_rows = order.num_shards * order.local_window(outer).num_rows
        return np.shape(leaf.get())[: len(self._layers) + 1] == (*self._layers, num_rows)

    def _sharding_for(self, leaf: Leaf) -> Any:
        """`nnx.eval_shape` forgets the devices, but the placement has them."""
        array, layout = leaf.get(), self.layout
        if layout is None:
            of_rows = sharding_of(self.leaf.get())
            if isinstance(of_rows, NamedSharding) and array.shape[0] == self.leaf.get().shape[0]:
                of_rows = of_rows.update(spec=PartitionSpec(*of_rows.spec[: array.ndim]))
                return device_for(self.placement) or of_rows
            return device_for(self.placement) or sharding_of(array)
        mesh = getattr(sharding_of(self.leaf.get()), "mesh", None)
        mesh = mesh or mesh_for(self.placement or Placement(), self._name)
        if not isinstance(mesh, Mesh) or mesh.shape != layout.mesh.shape:
            raise ValueError(
                f"{self._name} needs the devices of its mesh {dict(layout.mesh.shape)}. Call this"
                " under jax.set_mesh(mesh)."
            )
        axes = *[()] * len(self._layers), layout.rows, layout.columns
        return NamedSharding(mesh, spec_of(*axes[: array.ndim]))
