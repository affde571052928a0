"""Reads and writes an optimizer's state for one table by id, however its rows are stored."""

import dataclasses
import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from flax.core.meta import AxisMetadata

from jembed._blocks._leaves import Leaf
from jembed._blocks._stored_tables import Column, StoredTable, locate
from jembed._blocks._table_rows import ROWS, Block, Field, Spec, TableRows
from jembed._core._inputs import is_tracing
from jembed._core._kernel_types import Window
from jembed._core._values import is_table_value, physical, value_of
from jembed._ids._keys import as_keys
from jembed._kinds._kind import kind_called
from jembed._pickled import pickled
from jembed._system._interrupts import uninterrupted
from jembed._tables._leaves import TableStack
from jembed._tables._owners import FoundTables, dotted
from jembed.optim._assignment import Assignment
from jembed.optim._state import as_step, count_like, is_count
from jembed.sharding._mapping import to_host


@pickled
@dataclasses.dataclass(frozen=True)
class KnownTable:
    """What an optimizer must know of a table to find a row's state."""

    names: tuple[str, ...] = dataclasses.field(hash=False)
    path: tuple
    """Of the parameter that holds it."""
    window: Window = dataclasses.field(hash=False)
    stored_shape: tuple[int, ...] = dataclasses.field(hash=False)
    layout: Any = dataclasses.field(hash=False)
    kind: str = dataclasses.field(hash=False)

    @classmethod
    def of(cls, names: Sequence[Any], path: tuple, window: Window, value: Any, kind: str) -> Any:
        own = tuple(name for name in names if isinstance(name, str))
        return cls(own, path, window, tuple(physical(value).shape), value_of(value).layout, kind)

    def assignment_among(self, assignments: Sequence[Assignment]) -> Assignment | None:
        own = (a for a in assignments if a.path == self.path)
        return next((a for a in own if a.window[0] <= self.window[0] < sum(a.window)), None)


def table_called(name: Any, tables: Sequence[KnownTable]) -> KnownTable:
    by_path = [table for table in tables if table.names[0] == name]
    found = by_path or [table for table in tables if name in table.names]
    if len(found) != 1:
        listed = ", ".join(repr(table.names[0]) for table in (found or tables)[:20]) or "none"
        cause = "stands for several tables" if found else "is none of the tables"
        raise ValueError(f"{name!r} {cause}: {listed}. Pass the path of one.")
    return found[0]


class StateTree:
    """A pytree of state, as leaves that can be replaced. Its variables are changed in place."""

    def __init__(self, tree: Any) -> None:
        pairs, self._structure = jax.tree.flatten_with_path(tree, is_leaf=_is_holder)
        self._paths = [_as_strings(keys) for keys, _ in pairs]
        self._holders = [holder for _, holder in pairs]

    def result(self) -> Any:
        return self._structure.unflatten(self._holders)

    def under(self, *first: str) -> Iterator[tuple[tuple[str, ...], Leaf]]:
        """The leaves whose paths start so, with the rest of each path."""
        for index, path in enumerate(self._paths):
            if path[: len(first)] == first and jax.tree.leaves(self._holders[index]):
                yield path[len(first) :], self._leaf(index)

    def set_step(self, step: Any) -> None:
        step = as_step(step)
        leaves = [x for path, x in self.under() if path == ("step",) or is_count(path, x.get())]
        counts = [count_like(leaf.get(), step) for leaf in leaves]
        for leaf, count in zip(leaves, counts, strict=True):
            leaf.set(count)

    def _leaf(self, index: int) -> Leaf:
        holders = self._holders
        variable = holders[index] if isinstance(holders[index], nnx.Variable) else None

        def put(array: Any) -> None:
            if variable is None:
                holders[index] = jax.tree.map(lambda _: array, holders[index])
            else:
                variable.set_raw_value(jax.tree.map(lambda _: array, variable.get_raw_value()))

        return Leaf(lambda: jax.tree.leaves(holders[index])[0], put, variable)


def _is_holder(node: Any) -> bool:
    return isinstance(node, nnx.Variable | AxisMetadata | TableStack) or is_table_value(node)


def _as_strings(keys: Sequence[Any]) -> tuple[str, ...]:
    return tuple(jax.tree_util.keystr((key,), simple=True) for key in keys)


class _Slot(NamedTuple):
    field: Field
    layers: list[TableRows]
    """The slot as a table of its own, for each of the table's layers."""


class ResidentState:
    """The state of a table that has all its rows in one array.

    `state` has "table_states" and "opt_state". Without an `assignment`, `tx` trains the whole
    table, and its state has a copy of the parameters' tree for each of its moments.
    """

    def __init__(self, table: KnownTable, assignment: Assignment | None, state: StateTree) -> None:
        self._table, self._layers = table, table.stored_shape[:-2]
        if assignment is not None and not assignment.has_layers:
            self._layers = ()
        if assignment is None:
            own, outer = tuple(map(str, table.path)), None
            leaves = {
                path[: -len(own)]: leaf
                for path, leaf in state.under("opt_state")
                if path[-len(own) :] == own and leaf.get().shape == table.stored_shape
            }
        else:
            outer = assignment.window
            slots = state.under("table_states", assignment.label, "slots")
            leaves = {path: leaf for path, leaf in slots if leaf.get().ndim > len(self._layers)}
        self._slots = {dotted(path): self._slot(leaf, outer) for path, leaf in leaves.items()}

    def _slot(self, leaf: Leaf, outer: Window | None) -> _Slot:
        table, array = self._table, leaf.get()
        if is_tracing(array):
            raise TypeError("state is read and written by id on the host. Do this outside jit.")
        places = functools.partial(locate, table.layout, table.window, outer)
        spec, layers = Spec(table.window.num_rows, 1, array.dtype.name), []
        found = FoundTables(table.path, leaf.variable, (), None, None)
        for layer in np.ndindex(self._layers):
            columns = {ROWS: Column(leaf, places, lambda: None, layer)}
            stored = StoredTable(table.names[0], spec, columns, found, 0, table.window)
            layers.append(kind_called(table.kind).rows_in(stored))
        return _Slot(Field(array.shape[len(self._layers) + 1 :], array.dtype), layers)

    def read(self, ids: Any) -> dict[str, np.ndarray]:
        ids = checked_ids(ids, self._table.window.num_rows, self._table.names[0])
        return {
            name: np.stack([layer.read(ids.reshape(-1)) for layer in slot.layers]).reshape(
                (*self._layers, *ids.shape, *slot.field.shape)
            )
            for name, slot in self._slots.items()
        }

    def write(self, ids: Any, state: Mapping[str, Any]) -> None:
        name, fields = self._table.names[0], {n: slot.field for n, slot in self._slots.items()}
        ids = checked_ids(ids, self._table.window.num_rows, name)
        ids, arrays = checked_state(ids, state, fields, name, self._layers)
        with uninterrupted():
            for slot, array in arrays.items() if ids.size else ():
                for layer, own in zip(self._slots[slot].layers, array, strict=True):
                    layer.update([Block(ids, {ROWS: own})])


class OffloadedState:
    """The state of a table that keeps it in its records. `trainer` is None if it is frozen."""

    def __init__(self, table: Any, trainer: Any, name: str) -> None:
        self._table, self._trainer, self._name = table, trainer, name
        columns = () if trainer is None else trainer.training.state
        self._columns = {column.name.replace("/", "."): column for column in columns}

    def read(self, ids: Any) -> dict[str, np.ndarray]:
        ids = checked_ids(ids, self._table.num_embeddings, self._name)
        state = self._table.read_state(ids.reshape(-1)) if self._columns else {}
        return {
            name: state[column.name].reshape((*ids.shape, *column.shape))
            for name, column in self._columns.items()
        }

    def write(self, ids: Any, state: Mapping[str, Any]) -> None:
        fields = {n: Field(c.shape, jnp.dtype(c.dtype)) for n, c in self._columns.items()}
        ids = checked_ids(ids, self._table.num_embeddings, self._name)
        ids, arrays = checked_state(ids, state, fields, self._name)
        if ids.size and arrays:
            by_column = {self._columns[name].name: array for name, (array,) in arrays.items()}
            self._table.write_state(ids, by_column, self._trainer)


def checked_ids(ids: Any, num_rows: int | None, name: str) -> np.ndarray:
    keys = as_keys(ids)
    if num_rows is not None and (is_bad := (keys < 0) | (keys >= num_rows)).any():
        raise IndexError(
            f"table {name!r} has {num_rows:,} rows, so the id {keys[is_bad][0]:,} has no state."
        )
    return keys


def checked_state(
    ids: np.ndarray,
    state: Mapping[str, Any],
    fields: Mapping[str, Field],
    name: str,
    layers: tuple[int, ...] = (),
) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """Each id once, and for each slot `[layers, ids, ...]` with the id's last value."""
    if not isinstance(state, Mapping):
        raise TypeError(f"state is a {type(state).__name__}, but must be a dict by slot.")
    distinct, from_the_end = np.unique(ids.reshape(-1)[::-1], return_index=True)
    arrays = {}
    for slot, values in state.items():
        if slot not in fields:
            raise ValueError(f"state has {slot!r}, but table {name!r} has the slots {[*fields]}.")
        array = to_host(values) if isinstance(values, jax.Array) else np.asarray(values)
        shape, dtype = fields[slot]
        if array.shape != (*layers, *ids.shape, *shape):
            raise ValueError(
                f"state[{slot!r}] has the shape {array.shape}, but ids of the shape {ids.shape} in"
                f" table {name!r} need {(*layers, *ids.shape, *shape)}."
            )
        array = array.reshape(math.prod(layers), ids.size, *shape)
        arrays[slot] = array[:, ids.size - 1 - from_the_end].astype(dtype, copy=False)
    return distinct, arrays
