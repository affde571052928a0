"""Sorts the arrays of a model and its optimizer into tables and the rest.

No name that it gives depends on how tables are stacked or placed.
"""

import collections
import dataclasses
from typing import Any, NamedTuple

import jax
import numpy as np
from flax import nnx

from jembed._kernel_types import Window
from jembed._optimizer import Optimizer
from jembed._table_param import TableParam, windows_of
from jembed.storage._dense import Leaf
from jembed.storage._resident import Column, ResidentRows
from jembed.storage._tables import ROWS, Field, Spec, TableRows

Path = tuple[Any, ...]


class Inventory(NamedTuple):
    tables: dict[str, TableRows]
    arrays: dict[str, Leaf]
    """Called "model.<path>" or "optimizer.<path>"."""


def take_inventory(model: Any, optimizer: Any = None) -> Inventory:
    if not isinstance(model, nnx.Pytree):
        raise TypeError(
            f"model is a {type(model).__name__}, but must be an NNX module. Orbax itself saves"
            " Linen's parameters and other pytrees."
        )
    if optimizer is not None and not isinstance(optimizer, nnx.Pytree):
        raise TypeError(f"optimizer is a {type(optimizer).__name__}, not a jembed.Optimizer.")
    variables = dict(nnx.to_flat_state(nnx.state(model)))
    holders = {}
    arrays: dict[str, Leaf] = {}
    for path, variable in variables.items():
        leaves = _leaves_of(model, path, variable)
        if isinstance(variable, TableParam) and variable.get_value().ndim == 2:
            holders[path] = _Holder(path, variable, *leaves.values())
        else:
            arrays |= _by_name("model", leaves, arrays)
    if optimizer is not None:
        arrays |= _sort_optimizer(optimizer, holders, set(variables))
    found = [table for holder in holders.values() for table in holder.tables.values()]
    for name, count in collections.Counter(table.name for table in found).items():
        if count > 1:
            raise ValueError(f"two tables have the path {name!r}. Rename one.")
    return Inventory({table.name: table.rows() for table in found}, arrays)


def dotted(path: Path) -> str:
    return ".".join(map(str, path))


@dataclasses.dataclass
class _Table:
    name: str
    spec: Spec
    columns: dict[str, Column]

    def add_state(self, name: str, column: Column) -> None:
        array = column.leaf.get()
        state = {**self.spec.state, name: Field(tuple(array.shape[1:]), np.dtype(array.dtype))}
        self.spec = dataclasses.replace(self.spec, state=state)
        self.columns[name] = column

    def rows(self) -> TableRows:
        return ResidentRows(self.name, self.spec, self.columns, False)


class _Holder:
    """The variable that stores one table, or a stack of them."""

    def __init__(self, path: Path, variable: nnx.Variable, leaf: Leaf) -> None:
        self.leaf, value = leaf, variable.get_value()
        stacked = variable.get_metadata().get("tables")
        module = path[:-2] if stacked else path[:-1] if path[-1:] == ("embedding",) else path
        self.tables: dict[Window, _Table] = {}
        for name, window in windows_of(value, stacked).items():
            spec = Spec(window.num_rows, value.shape[1], np.dtype(value.dtype).name)
            own = (*module, name) if stacked else module or path
            self.tables[window] = _Table(dotted(own), spec, {ROWS: self.column(leaf, window)})

    def within(self, outer: Window) -> dict[Window, _Table]:
        inside = range(outer.first_row, sum(outer))
        return {window: table for window, table in self.tables.items() if window[0] in inside}

    def column(self, leaf: Leaf, window: Window, outer: Window | None = None) -> Column:
        """`leaf` has an entry for each row of the `outer` window, or of the whole variable."""
        first_row = window.first_row - (outer.first_row if outer else 0)
        return Column(leaf, lambda ids: ids + first_row, lambda: None)

    def has_rows(self, leaf: Leaf, outer: Window) -> bool:
        return np.shape(leaf.get())[:1] == (outer.num_rows,)


def _sort_optimizer(
    optimizer: Any, holders: dict[Path, _Holder], model_paths: set[Path]
) -> dict[str, Leaf]:
    """Gives each table its state, and returns the rest."""
    assignments = optimizer._assignments if isinstance(optimizer, Optimizer) else ()
    by_label = {assignment.label: assignment for assignment in assignments}
    arrays: dict[str, Leaf] = {}
    for outer_path, variable in nnx.to_flat_state(nnx.state(optimizer)):
        for path, leaf in _leaves_of(optimizer, outer_path, variable).items():
            assignment = by_label.get(path[1]) if path[0] == "table_states" else None
            if assignment is not None and assignment.path in holders:
                holder, outer = holders[assignment.path], assignment.window
                for window, table in holder.within(outer).items():
                    if holder.has_rows(leaf, outer):
                        column = holder.column(leaf, window, outer)
                        table.add_state(dotted(("rule", *path[3:])), column)
                    else:
                        own = {("table_states", table.name, *path[2:]): leaf}
                        arrays |= _by_name("optimizer", own, arrays)
                continue
            # The state of tx has a copy of the model's tree for each of its moments.
            cut = next((n for n in range(len(outer_path)) if outer_path[n:] in model_paths), 0)
            mirrored = holders.get(outer_path[cut:])
            if mirrored and np.shape(leaf.get()) == np.shape(mirrored.leaf.get()):
                for window, table in mirrored.tables.items():
                    table.add_state(dotted(("tx", *path[1:cut])), mirrored.column(leaf, window))
            else:
                arrays |= _by_name("optimizer", {path: leaf}, arrays)
    return arrays


def _by_name(root: str, leaves: dict[Path, Leaf], taken: dict[str, Leaf]) -> dict[str, Leaf]:
    named = {dotted((root, *path)): leaf for path, leaf in leaves.items()}
    for name in named:
        if name in taken:
            raise ValueError(f"two arrays have the path {name!r}. Rename one.")
    return named


def _leaves_of(root: Any, path: Path, variable: Any) -> dict[Path, Leaf]:
    """A variable may hold a pytree, and an array need not be in a variable."""
    if not isinstance(variable, nnx.Variable):
        return {
            path: Leaf(
                lambda: variable,
                lambda value: nnx.update(root, nnx.from_flat_state([(path, value)])),
            )
        }

    def leaf_at(index: int) -> Leaf:
        def put(value: Any) -> None:
            leaves, structure = jax.tree.flatten(variable.get_raw_value())
            leaves[index] = value
            variable.set_raw_value(structure.unflatten(leaves))

        return Leaf(lambda: jax.tree.leaves(variable.get_raw_value())[index], put)

    return {
        (*path, *(jax.tree_util.keystr((key,), simple=True) for key in keys)): leaf_at(index)
        for index, (keys, _) in enumerate(jax.tree.leaves_with_path(variable.get_raw_value()))
    }
