"""The keys that stand for a table in a user's mapping, such as `sparse`."""

from collections.abc import Mapping, Sequence
from typing import Any

from flax import nnx

from jembed._nn._collection import CollectionTable, rows_of
from jembed._tables._leaves import Leaf
from jembed._tables._owners import FoundTables, path_names
from jembed.optim._assignment import NamedTable


def key_of(table: Any) -> Any:
    if isinstance(table, CollectionTable):
        return rows_of(table)
    return id(table) if isinstance(table, nnx.Module) else table


def named_variables(found: Sequence[FoundTables]) -> list[NamedTable]:
    tables = []
    for each in found:
        path, variable, module_path, module, _ = each
        module_name = getattr(module, "name", None) if module_path != path else None
        for name, window in each.windows.items():
            names = (
                *path_names(each.path_of(name)),
                (id(variable), window),
                name or module_name,
                id(module),
                *path_names(module_path),
            )
            tables.append(NamedTable(path, window, tuple(filter(None, names)), variable.ndim > 2))
    return tables


def named_leaves(leaves: Sequence[Leaf], by_table: Any) -> list[NamedTable]:
    """An array that the mapping `by_table` names counts as a table too."""
    named, tables = by_table if isinstance(by_table, Mapping) else {}, []
    for path, _, is_table, has_layers, windows, *_ in leaves:
        is_table |= has_layers
        if is_table or any(name in named for name in path_names(path)):
            for name, window in windows.items():
                # A table goes by its module's path, as in NNX.
                own = path if not is_table else (*path[:-1], name) if name else path[:-1] or path
                holder = path[:-1] if name else path
                names = (*path_names(own), own[-1], *path_names(holder))
                tables.append(NamedTable(path, window, names, has_layers))
    return tables
