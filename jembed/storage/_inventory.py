"""Sorts the arrays of a model and its optimizer into tables and the rest.

No name that it gives depends on how tables are stacked or placed.
"""

import collections
from collections.abc import Collection
from typing import Any, NamedTuple

import jax
import numpy as np
from flax import nnx

from jembed import offload
from jembed._blocks._leaves import Leaf
from jembed._blocks._stored_tables import StoredStack
from jembed._blocks._table_rows import TableRows
from jembed._kinds._kind import TableKind, kind_of
from jembed._tables._key_index import KeyIndex
from jembed._tables._owners import FoundTables, dotted, find_tables
from jembed._tables._readers import other_readers
from jembed._tables._table_param import FrozenTable
from jembed.optim._assignment import trainer_of
from jembed.storage import _setups

Path = tuple[Any, ...]


class Inventory(NamedTuple):
    tables: dict[str, TableRows]
    arrays: dict[str, Leaf]
    """Called "model.<path>" or "optimizer.<path>"."""
    batches: int | None
    """How many `prefetch` has yielded for training."""
    setups: dict[str, _setups.Setup]
    variables: list[Any]
    """The model's, with any arrays outside them, in the order in which JAX flattens them."""

    def is_being_served(self) -> bool:
        """Whether all its tables are frozen, and other threads may be looking up in them."""
        is_frozen = [table.is_frozen for table in self.tables.values()]
        return bool(is_frozen) and all(is_frozen) and bool(other_readers())


def take_inventory(
    model: Any, optimizer: Any = None, saved_arrays: Collection[str] = ()
) -> Inventory:
    """0.1.0 saved a table that has axes of layers as a dense array, among the `saved_arrays`."""
    if not isinstance(model, nnx.Pytree):
        raise TypeError(
            f"model is a {type(model).__name__}, but must be an NNX module. Orbax itself saves"
            " Linen's parameters and other pytrees."
        )
    if optimizer is not None and not isinstance(optimizer, nnx.Pytree):
        raise TypeError(f"optimizer is a {type(optimizer).__name__}, not a jembed.Optimizer.")
    offload.offloaded_tables(model, optimizer)
    variables = dict(nnx.to_flat_state(nnx.state(model)))
    tables = (each for each in find_tables(model) if not _is_dense(each, saved_arrays))
    holders = {each.path: StoredStack(each) for each in tables}
    arrays: dict[str, Leaf] = {}
    for path, variable in variables.items():
        if path not in holders and not isinstance(variable, KeyIndex):
            arrays |= _by_name("model", _leaves_of(model, path, variable), arrays)
    stored = [table for stack in holders.values() for table in stack.tables]
    for name, count in collections.Counter(table.name for table in stored).items():
        if count > 1:
            raise ValueError(f"two tables have the path {name!r}. Rename one.")
    setups = {
        table.name: _setups.of_placement(stack.placement, stack.layout and stack.layout.mesh)
        for stack in holders.values()
        for table in stack.tables
    }
    if optimizer is not None:
        arrays |= _sort_optimizer(optimizer, holders, set(variables), setups)
    rows = {table.name: _kind_of(table.found).rows_in(table) for table in stored}
    return Inventory(rows, arrays, offload.batches_yielded(model), setups, [*variables.values()])


def _is_dense(found: FoundTables, saved_arrays: Collection[str]) -> bool:
    rank, own = found.variable.get_raw_value().ndim, dotted(("model", *found.path, ""))
    return rank < 2 or (rank > 2 and any(f"{name}.".startswith(own) for name in saved_arrays))


def _kind_of(found: FoundTables) -> TableKind:
    return kind_of(found.variable, found.owner.key_index if found.owner else None)


def _sort_optimizer(
    optimizer: Any,
    holders: dict[Path, StoredStack],
    model_paths: set[Path],
    setups: dict[str, _setups.Setup],
) -> dict[str, Leaf]:
    """Gives each table its state, notes its rule in `setups`, and returns the other arrays."""
    assignments = () if (trainer := trainer_of(optimizer)) is None else trainer.assignments
    by_label = {assignment.label: assignment for assignment in assignments}
    for path, holder in holders.items():
        own_rules = (each for each in assignments if each.path == path)
        rules = {t.name: each.rule for each in own_rules for t in holder.within(each.window)}
        for table in holder.tables:
            if not isinstance(table.found.variable, FrozenTable):
                setups[table.name] |= _setups.of_rule(rules.get(table.name))
    arrays: dict[str, Leaf] = {}
    for outer_path, variable in nnx.to_flat_state(nnx.state(optimizer)):
        if isinstance(variable, offload.CacheVariable):
            continue
        for path, leaf in _leaves_of(optimizer, outer_path, variable).items():
            assignment = by_label.get(path[1]) if path[0] == "table_states" else None
            if assignment is not None and assignment.path in holders:
                holder, outer = holders[assignment.path], assignment.window
                for table in holder.within(outer):
                    if holder.has_rows(leaf, outer):
                        holder.add_state(table, dotted(("rule", *path[3:])), leaf, outer)
                    else:
                        own = {("table_states", table.name, *path[2:]): leaf}
                        arrays |= _by_name("optimizer", own, arrays)
                continue
            # The state of tx has a copy of the model's tree for each of its moments.
            cut = next((n for n in range(len(outer_path)) if outer_path[n:] in model_paths), 0)
            mirrored = holders.get(outer_path[cut:])
            if mirrored and np.shape(leaf.get()) == np.shape(mirrored.leaf.get()):
                for table in mirrored.tables:
                    mirrored.add_state(table, dotted(("tx", *outer_path[1:cut])), leaf)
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

        def replace(value: Any) -> None:
            nnx.update(root, nnx.from_flat_state([(path, value)]))

        return {path: Leaf(lambda: variable, replace)}

    def leaf_at(index: int) -> Leaf:
        def put(value: Any) -> None:
            leaves, structure = jax.tree.flatten(variable.get_raw_value())
            leaves[index] = value
            variable.set_raw_value(structure.unflatten(leaves))

        return Leaf(lambda: jax.tree.leaves(variable.get_raw_value())[index], put, variable)

    return {
        (*path, *(jax.tree_util.keystr((key,), simple=True) for key in keys)): leaf_at(index)
        for index, (keys, _) in enumerate(jax.tree.leaves_with_path(variable.get_raw_value()))
    }
