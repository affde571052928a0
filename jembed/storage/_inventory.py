"""Sorts the arrays of a model and its optimizer into tables and the rest.

No name that it gives depends on how tables are stacked or placed.
"""

import collections
import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from flax import nnx
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jembed import offload
from jembed._core import _codecs
from jembed._core._kernel_types import Window
from jembed._core._mapped_table import is_mapped
from jembed._core._values import value_of
from jembed._nn._pinned import is_pinned
from jembed._tables._key_index import KeyIndex
from jembed._tables._owners import FoundTables, dotted, find_tables
from jembed._tables._placement import Placement, device_for, mesh_for
from jembed._tables._readers import other_readers
from jembed._tables._table_param import FrozenTable, offloaded_of
from jembed.optim._assignment import trainer_of
from jembed.sharding._mapping import size_of, spec_of
from jembed.storage import _setups
from jembed.storage._dense import Leaf, sharding_of
from jembed.storage._keyed import KeyedRows
from jembed.storage._mapped import MappedRows
from jembed.storage._offloaded import OffloadedRows
from jembed.storage._resident import Column, ResidentRows
from jembed.storage._tables import ROWS, Field, Spec, TableRows
from jembed.storage._unfilled import rebuild

Path = tuple[Any, ...]


class Home(NamedTuple):
    """The objects that hold a table, by which it is recognized later."""

    holder: Any
    """Its variable, or its `OffloadedTable`."""
    part: int
    """Its place in a stack."""
    arrays: Callable[[], list[Any]]
    """Those that hold all its rows now. The last is replaced by every change."""
    version: Callable[[], Any] = lambda: None
    """For a table without such arrays: something that changes when it is trained."""


class Inventory(NamedTuple):
    tables: dict[str, TableRows]
    arrays: dict[str, Leaf]
    """Called "model.<path>" or "optimizer.<path>"."""
    batches: int | None
    """How many `prefetch` has yielded for training."""
    homes: dict[str, Home]
    setups: dict[str, _setups.Setup]
    variables: list[Any]
    """The model's, with any arrays outside them, in the order in which JAX flattens them."""

    def is_being_served(self) -> bool:
        """Whether all its tables are frozen, and other threads may be looking up in them."""
        is_frozen = [table.is_frozen for table in self.tables.values()]
        return bool(is_frozen) and all(is_frozen) and bool(other_readers())


def take_inventory(model: Any, optimizer: Any = None) -> Inventory:
    if not isinstance(model, nnx.Pytree):
        raise TypeError(
            f"model is a {type(model).__name__}, but must be an NNX module. Orbax itself saves"
            " Linen's parameters and other pytrees."
        )
    if optimizer is not None and not isinstance(optimizer, nnx.Pytree):
        raise TypeError(f"optimizer is a {type(optimizer).__name__}, not a jembed.Optimizer.")
    offload.offloaded_tables(model, optimizer)
    variables = dict(nnx.to_flat_state(nnx.state(model)))
    tables = (each for each in find_tables(model) if each.variable.get_raw_value().ndim == 2)
    holders = {each.path: _Holder(each) for each in tables}
    arrays: dict[str, Leaf] = {}
    for path, variable in variables.items():
        if path not in holders and not isinstance(variable, KeyIndex):
            arrays |= _by_name("model", _leaves_of(model, path, variable), arrays)
    if optimizer is not None:
        arrays |= _sort_optimizer(optimizer, holders, set(variables))
    found = [named for holder in holders.values() for named in holder.named_rows()]
    for name, count in collections.Counter(name for name, _ in found).items():
        if count > 1:
            raise ValueError(f"two tables have the path {name!r}. Rename one.")
    homes = {name: home for holder in holders.values() for name, home in holder.homes().items()}
    setups = {t.name: t.setup for holder in holders.values() for t in holder.tables.values()}
    batches = offload.batches_yielded(model)
    return Inventory(dict(found), arrays, batches, homes, setups, [*variables.values()])


@dataclasses.dataclass
class _Table:
    name: str
    spec: Spec
    columns: dict[str, Column]
    is_frozen: bool
    setup: _setups.Setup

    def add_state(self, name: str, column: Column) -> None:
        array = column.leaf.get()
        state = {**self.spec.state, name: Field(tuple(array.shape[1:]), np.dtype(array.dtype))}
        self.spec = dataclasses.replace(self.spec, state=state)
        self.columns[name] = column

    def rows(self) -> ResidentRows:
        kind = MappedRows if is_mapped(self.columns[ROWS].leaf.get()) else ResidentRows
        return kind(self.name, self.spec, self.columns, self.is_frozen)


class _Holder:
    """The variable that stores one table, or a stack of them."""

    def __init__(self, found: FoundTables) -> None:
        self._found, (path, variable, _, _, owner) = found, found
        (leaf,) = _leaves_of(None, path, variable).values()
        self.leaf, value = leaf, value_of(variable.get_raw_value())
        self._layout = value.layout
        self._placement = owner.placement if owner else None
        self._name = f"table {dotted(found.path_of(None))!r}"
        self.tables: dict[Window, _Table] = {}
        for name, window in found.windows.items():
            spec = Spec(window.num_rows, value.table.shape[1], value.precision)
            rows = self.column(leaf, window)
            if spec.codec is not None:
                count = (
                    1 if self._layout is None else size_of(self._layout.mesh, self._layout.columns)
                )
                cut: Any = {"codec": spec.codec, "count": count}
                rows = dataclasses.replace(
                    rows,
                    to_stored=functools.partial(_codecs.cut_columns, **cut),
                    to_logical=functools.partial(_codecs.join_columns, **cut),
                )
            own = dotted(found.path_of(name))
            setup = _setups.of_placement(self._placement, self._layout and self._layout.mesh)
            is_frozen = isinstance(variable, FrozenTable)
            self.tables[window] = _Table(own, spec, {ROWS: rows}, is_frozen, setup)

    def named_rows(self) -> list[tuple[str, TableRows]]:
        first, owner = next(iter(self.tables.values())), self._found.owner
        if (offloaded := offloaded_of(self._found.variable)) is not None:
            rows = OffloadedRows(offloaded, bool(first.spec.state), first.rows().has_values)
            return [(first.name, rows)]
        if owner is None or (index := owner.key_index) is None:
            return [(table.name, table.rows()) for table in self.tables.values()]

        def resize(capacity: int) -> ResidentRows:
            policy = dataclasses.replace(owner.policies[0], num_rows=capacity)
            rebuild(owner, [policy], first.spec.precision, owner.placement)
            return next(iter(_Holder(self._found).tables.values())).rows()

        return [(first.name, KeyedRows(first.rows(), index, resize))]

    def homes(self) -> dict[str, Home]:
        variable, owner = self._found.variable, self._found.owner
        names = [table.name for table in self.tables.values()]
        if (offloaded := offloaded_of(variable)) is not None:
            return {names[0]: Home(offloaded, 0, list, offloaded.version)}
        index = None if owner is None else owner.key_index

        def arrays() -> list[Any]:
            return jax.tree.leaves((variable, index))

        return {name: Home(variable, part, arrays) for part, name in enumerate(names)}

    def within(self, outer: Window) -> dict[Window, _Table]:
        inside = range(outer.first_row, sum(outer))
        return {window: table for window, table in self.tables.items() if window[0] in inside}

    def column(self, leaf: Leaf, window: Window, outer: Window | None = None) -> Column:
        """`leaf` is laid out as the rows are, or is a rule's state for the `outer` window."""

        def locate(ids: np.ndarray) -> np.ndarray:
            rows = ids + window.first_row
            if self._layout is None:
                return rows if outer is None else rows - outer.first_row
            order = self._layout.order
            return order.stored_rows(rows) if outer is None else order.state_rows(outer, rows)

        return Column(leaf, locate, functools.partial(self._sharding_for, leaf))

    def has_rows(self, leaf: Leaf, outer: Window) -> bool:
        num_rows = outer.num_rows
        if self._layout is not None:
            order = self._layout.order
            num_rows = order.num_shards * order.local_window(outer).num_rows
        return np.shape(leaf.get())[:1] == (num_rows,)

    def _sharding_for(self, leaf: Leaf) -> Any:
        """`nnx.eval_shape` forgets the devices, but the placement has them."""
        array, layout = leaf.get(), self._layout
        if layout is None:
            of_rows = sharding_of(self.leaf.get())
            if isinstance(of_rows, NamedSharding) and array.shape[0] == self.leaf.get().shape[0]:
                of_rows = of_rows.update(spec=PartitionSpec(*of_rows.spec[: array.ndim]))
                return device_for(self._placement) or of_rows
            return device_for(self._placement) or sharding_of(array)
        mesh = getattr(sharding_of(self.leaf.get()), "mesh", None)
        mesh = mesh or mesh_for(self._placement or Placement(), self._name)
        if not isinstance(mesh, Mesh) or mesh.shape != layout.mesh.shape:
            raise ValueError(
                f"{self._name} needs the devices of its mesh {dict(layout.mesh.shape)}. Call this"
                " under jax.set_mesh(mesh)."
            )
        return NamedSharding(mesh, spec_of(*(layout.rows, layout.columns)[: array.ndim]))


def _sort_optimizer(
    optimizer: Any, holders: dict[Path, _Holder], model_paths: set[Path]
) -> dict[str, Leaf]:
    """Gives each table its state, and returns the rest."""
    assignments = () if (trainer := trainer_of(optimizer)) is None else trainer.assignments
    by_label = {assignment.label: assignment for assignment in assignments}
    for path, holder in holders.items():
        own_rules = (each for each in assignments if each.path == path)
        rules = {window: each.rule for each in own_rules for window in holder.within(each.window)}
        for window, table in holder.tables.items():
            table.setup |= {} if table.is_frozen else _setups.of_rule(rules.get(window))
    arrays: dict[str, Leaf] = {}
    for outer_path, variable in nnx.to_flat_state(nnx.state(optimizer)):
        if isinstance(variable, offload.CacheVariable):
            continue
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
                    table.add_state(
                        dotted(("tx", *outer_path[1:cut])), mirrored.column(leaf, window)
                    )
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
                is_in_variable=False,
            )
        }

    if is_mapped(variable.get_raw_value()):
        return {path: Leaf(variable.get_raw_value, variable.set_raw_value)}

    def leaf_at(index: int) -> Leaf:
        def put(value: Any) -> None:
            leaves, structure = jax.tree.flatten(variable.get_raw_value())
            leaves[index] = value
            variable.set_raw_value(structure.unflatten(leaves))

        return Leaf(lambda: jax.tree.leaves(variable.get_raw_value())[index], put, on_device)

    @contextlib.contextmanager
    def on_device() -> Iterator[None]:
        if is_pinned(variable):
            variable.set_raw_value(variable.get_value())
        try:
            yield
        finally:
            if is_pinned(variable):
                variable.set_value(variable.get_raw_value())

    return {
        (*path, *(jax.tree_util.keystr((key,), simple=True) for key in keys)): leaf_at(index)
        for index, (keys, _) in enumerate(jax.tree.leaves_with_path(variable.get_raw_value()))
    }
