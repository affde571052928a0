"""Finds a model's tables, for the layers that do not know its modules' types."""

import abc
import dataclasses
import functools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from flax import nnx

from jembed._core._kernel_types import IdPolicy
from jembed._tables._key_index import KeyIndex
from jembed._tables._placement import Placement
from jembed._tables._table_param import (
    FrozenTable,
    TableParam,
    Windows,
    check_can_have_layers,
    windows_of,
)


@dataclasses.dataclass(frozen=True, eq=False)
class TableOwner(abc.ABC):
    """A module's place for one variable of tables. A module registers them with `owners_in`."""

    module: Any

    @property
    @abc.abstractmethod
    def variable(self) -> Any: ...

    @property
    @abc.abstractmethod
    def placement(self) -> Placement | None: ...

    @property
    @abc.abstractmethod
    def key_index(self) -> KeyIndex | None:
        """That of a frozen virtual table."""

    @abc.abstractmethod
    def set_key_index(self, index: KeyIndex) -> None: ...

    @property
    @abc.abstractmethod
    def policies(self) -> list[IdPolicy]:
        """One for each table, in the variable's order."""

    @abc.abstractmethod
    def describe(self, policies: Sequence[IdPolicy], placement: Placement | None) -> None:
        """Tells the module that the variable has a new value, with these tables."""

    def split(self, groups: Sequence[Sequence[int]], values: Sequence[Any]) -> None:
        """Gives each group of the frozen variable's tables a variable with its own value."""
        raise NotImplementedError

    @abc.abstractmethod
    def input_names(self, module_path: tuple) -> list[str]:
        """By which a batch may refer to the variable's tables."""

    @abc.abstractmethod
    def names_in_pytorch(self, module_path: tuple) -> dict[str, str]:
        """By each table's path, its name in a state dict of PyTorch or TorchRec."""


@functools.singledispatch
def owners_in(node: Any) -> Sequence[TableOwner]:
    """One for each variable of tables that a module has, or that a collection's table is in."""
    return ()


def find_owners(model: Any) -> list[tuple[tuple, TableOwner]]:
    """With their modules' paths. Several may share a variable."""
    modules = (each for each in nnx.iter_graph(model) if isinstance(each[1], nnx.Module))
    return [(path, owner) for path, module in modules for owner in owners_in(module)]


class FoundTables(NamedTuple):
    """A variable of tables in a model."""

    path: tuple
    variable: Any
    module_path: tuple
    """Users know a table by its module, and not by its variable."""
    module: Any
    owner: TableOwner | None
    """None if the variable is not in one of jembed's modules."""

    @property
    def windows(self) -> Windows:
        """In each layer, if the variable has axes of layers."""
        stacked, value = self.variable.get_metadata("tables", None), self.variable.get_raw_value()
        return windows_of(value.shape[-2:], stacked)

    def path_of(self, name: str | None) -> tuple:
        """Of one of `windows`. It does not depend on how the tables are stacked."""
        return self.module_path or self.path if name is None else (*self.module_path, name)


def find_tables(model: Any) -> list[FoundTables]:
    """Each `TableParam` and `FrozenTable` once, in the order of `nnx.state`."""
    nodes, found = dict(nnx.iter_graph(model)), []
    for path, variable in nnx.to_flat_state(nnx.state(model, (TableParam, FrozenTable))):
        check_can_have_layers(variable)
        if variable.get_metadata("tables", None):
            module_path = path[:-2]
        else:
            module_path = path[:-1] if path[-1:] == ("embedding",) else path
        module = nodes.get(module_path)
        owner = next((each for each in owners_in(module) if each.variable is variable), None)
        found.append(FoundTables(path, variable, module_path, module, owner))
    return found


def dotted(path: Iterable[Any]) -> str:
    return ".".join(map(str, path))


def path_names(path: Iterable[Any]) -> tuple[str, ...]:
    parts = [str(part) for part in path]
    return tuple(dict.fromkeys((".".join(parts), "/".join(parts)))) if parts else ()
