"""Decides what of a checkpoint goes into a model that has changed, and notes each difference."""

import collections
import dataclasses
from collections.abc import Collection, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from jembed._blocks._leaves import Leaf
from jembed._blocks._table_rows import Spec, TableRows
from jembed.storage import _setups
from jembed.storage._inventory import Inventory
from jembed.storage.checkpoints import _dense
from jembed.storage.checkpoints._manifest import Manifest, SavedArray, SavedTable
from jembed.storage.checkpoints._remapping import Remapping, by_table
from jembed.storage.checkpoints._renaming import MODEL, RULE_STATE, TX_STATE, Renaming, split_mirror

OPTIMIZER = "(optimizer)"
"""What the report calls it. No attribute has such a name."""


class Misfit(Exception):
    """A change that cannot be meant."""


class Matching:
    """`alone` is the inventory of the model, and `trained` that with its optimizer, if it has one.

    `manifest` and `inventory` hold only what is to be loaded, under the model's names.
    """

    def __init__(
        self,
        saved: Manifest,
        alone: Inventory,
        trained: Inventory | None,
        renaming: Renaming,
        remap: Mapping[str, Any],
    ) -> None:
        self._saved, self._alone, self._trained = saved, alone, trained
        self.manifest = dataclasses.replace(saved, tables={}, arrays={})
        self.inventory = alone._replace(tables={}, arrays={})
        self.differences: dict[str, list[str]] = collections.defaultdict(list)

        old, new = _model_paths(saved), _model_paths(alone)
        try:
            self._sources = renaming.sources(old, new)
            specs = {
                name: (saved.tables[source].spec, alone.tables[name].spec)
                for name, source in self._sources.items()
                if name in alone.tables and source in saved.tables
            }
            self.remappings = {
                name: Remapping(old_ids, *specs[name], name)
                for name, old_ids in by_table(remap, specs).items()
            }
        except ValueError as error:
            raise Misfit(error) from None
        if not self._sources:
            raise Misfit(
                f"they have no path in common. It has {min(old, default=None)!r}, and the model"
                f" {min(new, default=None)!r}. Pass rename if those are the same"
            )
        self.added = sorted(set(new) - self._sources.keys())
        self.dropped = sorted(set(old) - set(self._sources.values()))
        for path in self.dropped:
            self.differences[path].append(f"the saved {old[path]} is left out")
        for path in self.added:
            self.differences[path].append(f"a new {new[path]} keeps its initial values")

        self._loads_state = trained is not None and saved.has_optimizer
        self._has_same_tx = self._loads_state and _moments(saved) == _moments(trained)
        for path, source in self._sources.items():
            if path != source:
                self.differences[path].append(f"it was saved as {source!r}")
            if (source in saved.tables) != (path in alone.tables):
                raise self._refusal(path, f"a {old[source]}", f"a {new[path]}")
            if path in alone.tables:
                self._match_table(path, saved.tables[source])
            elif not self._take_array(MODEL + path, MODEL + source, alone.arrays, path):
                raise self._refusal(path, f"a {old[source]}", f"a {new[path]}")
        if trained is not None:
            self._match_optimizer(trained)

    @property
    def unfilled(self) -> list[str]:
        """What would keep its values, but has none."""
        whole, loaded = self._trained or self._alone, self.inventory
        names = [
            name
            for name, table in whole.tables.items()
            if not table.has_values
            and (loaded.tables.get(name) is not table or self._has_grown(name))
        ]
        return names + [
            name
            for name, leaf in whole.arrays.items()
            if name not in loaded.arrays and isinstance(leaf.get(), jax.ShapeDtypeStruct)
        ]

    def _has_grown(self, name: str) -> bool:
        old, new = self.manifest.tables[name].spec, self.inventory.tables[name].spec
        if name in self.remappings:
            return bool(self.remappings[name].num_new) or not old.is_complete
        if old.num_rows is None or (new.num_rows is None and self.manifest.tables[name].notes):
            return False
        return new.num_rows is None or new.num_rows > old.num_rows or not old.is_complete

    def _refusal(self, path: str, old: Any, new: Any) -> Misfit:
        return Misfit(
            f"{path!r} was saved as {old}, but is {new}. To start it afresh, pass"
            f" rename={{{self._sources[path]!r}: None}}"
        )

    def _match_table(self, name: str, saved: SavedTable) -> None:
        table, notes = self._alone.tables[name], saved.notes
        old, new, note = saved.spec, table.spec, self.differences[name].append
        remapping = self.remappings.get(name)
        loses_keys = old.num_rows is None and new.num_rows is not None and remapping is None
        if old.features != new.features or loses_keys:
            raise self._refusal(name, old, new)
        if remapping is not None:
            lacking = ", as do those whose keys were not saved" * (old.num_rows is None)
            note(
                f"its rows are remapped, and {remapping.num_new:,} new ones keep their initial"
                f" values{lacking}"
            )
            notes = notes and notes | {"seed": None}  # Those follow from this model's seed.
        elif old.num_rows is not None and new.num_rows is None:
            ids = "ids" if old.is_complete else "saved ids"
            note(f"it is virtual now, and its {saved.num_saved:,} {ids} are its keys")
        elif old.num_rows is not None and new.num_rows is not None:
            change = f"from {old.num_rows:,} to {new.num_rows:,} rows"
            if new.num_rows < old.num_rows:
                note(f"it shrank {change}, and the rest are left out")
            elif new.num_rows > old.num_rows:
                note(f"it grew {change}, and the new ones keep their initial values")
                if notes and old.is_complete:  # Those follow from this model's seed.
                    notes = notes | {"seed": None}
        if old.leaves_rows_out and not (
            old.num_rows == new.num_rows and remapping is None and table.has_initial_values(notes)
        ):
            rest = "have no row" if new.num_rows is None else "take this table's initial values"
            note(f"only its trained rows were saved, and the other ids {rest}")
        if old.precision != new.precision:
            note(f"its rows are converted from {old.precision} to {new.precision}")
        setup = dict((self._trained or self._alone).setups[name])
        if _is_offloaded(old) != _is_offloaded(new):
            note("it is offloaded now" if _is_offloaded(new) else "it is no longer offloaded")
            del setup["memory"]
        self.differences[name] += _setups.differences(saved.setup, setup)
        self.manifest.tables[name] = dataclasses.replace(saved, notes=notes)
        self.inventory.tables[name] = self._with_state(name, old) or table

    def _with_state(self, name: str, old: Spec) -> TableRows | None:
        """The table with its optimizer's state, if all of that fits."""
        if self._trained is None or not self._loads_state:
            return None
        table, source = self._trained.tables[name], self._sources[name]
        # These are the rule's count of steps and the like, which are not by row.
        old_rest = _under(f"{RULE_STATE}{source}.", self._saved.arrays)
        new_rest = _under(f"{RULE_STATE}{name}.", self._trained.arrays)
        states = old.optimizer_state, table.spec.optimizer_state
        fits = states[0] == states[1] and old_rest.keys() == new_rest.keys()
        fits &= all(old_rest[part][:2] == _type_of(leaf) for part, leaf in new_rest.items())
        if not fits or (not self._has_same_tx and any(f.startswith("tx.") for f in states[1])):
            was, now = (", ".join(state) or "none" for state in states)
            self.differences[name].append(
                f"its optimizer state starts afresh (it was {was}, and is {now})"
            )
            return None
        for part in new_rest:
            own, saved = (f"{RULE_STATE}{each}.{part}" for each in (name, source))
            self._take_array(own, saved, self._trained.arrays)
        return table

    def _match_optimizer(self, trained: Inventory) -> None:
        if not self._loads_state:
            self.differences[OPTIMIZER].append("none was saved, so it starts afresh")
            return
        if not self._has_same_tx:
            self.differences[OPTIMIZER].append("tx has another kind of state, which starts afresh")
        parameters = _under(MODEL, trained.arrays)
        for name in trained.arrays:
            source, about = name, OPTIMIZER
            if name.startswith((MODEL, RULE_STATE)):
                continue
            if name.startswith(TX_STATE):
                moment, parameter = split_mirror(name, parameters)
                if not self._has_same_tx or (parameter and parameter not in self._sources):
                    continue
                if parameter:
                    source, about = f"{TX_STATE}{moment}.{self._sources[parameter]}", parameter
            if not self._take_array(name, source, trained.arrays):
                self.differences[about].append(f"{name} starts afresh")

    def _take_array(
        self, name: str, source: str, leaves: Mapping[str, Leaf], path: str | None = None
    ) -> bool:
        """Whether it fits. A change of precision is noted under `path`."""
        saved, leaf = self._saved.arrays.get(source), leaves[name]
        shape, dtype = _type_of(leaf)
        if saved is None or saved.shape != shape:
            return False
        if saved.dtype != dtype:
            if not (_is_float(saved.dtype) and _is_float(dtype) and hasattr(leaf.get(), "dtype")):
                return False
            put = leaf.set
            leaf = dataclasses.replace(leaf, set=lambda value: put(value.astype(dtype)))
            if path is not None:
                self.differences[path].append(f"it is converted from {saved.dtype} to {dtype}")
        self.manifest.arrays[name], self.inventory.arrays[name] = saved, leaf
        return True


def _under(prefix: str, arrays: Mapping[str, Any]) -> dict[str, Any]:
    return {name[len(prefix) :]: each for name, each in arrays.items() if name.startswith(prefix)}


def _type_of(array: Leaf | SavedArray) -> tuple[tuple[int, ...], str]:
    return _dense.type_of(array.get(), "a variable") if isinstance(array, Leaf) else array[:2]


def _is_float(dtype: str) -> bool:
    return not dtype.startswith("key<") and jnp.issubdtype(jnp.dtype(dtype), jnp.floating)


def _is_offloaded(spec: Spec) -> bool:
    return any(field.startswith("history.") for field in spec.state)


def _model_paths(contents: Manifest | Inventory) -> dict[str, str]:
    """Its tables and its other arrays, each with a description."""
    tables = {name: f"table of {table.spec}" for name, table in contents.tables.items()}
    types = {name: _type_of(array) for name, array in _under(MODEL, contents.arrays).items()}
    return tables | {name: f"{dtype}{list(shape)} array" for name, (shape, dtype) in types.items()}


def _moments(contents: Any) -> Collection[str]:
    """What optax's state consists of, whichever parameters the model has."""
    parameters = _under(MODEL, contents.arrays)
    found = {split_mirror(name, parameters)[0] for name in _under(TX_STATE, contents.arrays)}
    return found.union(*(_under("tx.", table.spec.state) for table in contents.tables.values()))
