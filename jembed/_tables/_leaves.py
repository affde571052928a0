"""Finds the tables in a plain pytree, such as Linen's parameters."""

from typing import Any, NamedTuple

import jax
from flax import nnx, struct
from flax.core.meta import AxisMetadata
from jax import Array

from jembed._core._values import is_table_value
from jembed._pickled import pickled
from jembed._tables._table_param import TableParam, Windows, windows_of
from jembed.sharding._sharded_table import is_sharded


@pickled
class TableStack(struct.PyTreeNode):
    """A Linen parameter that holds several tables, with their names and numbers of rows."""

    value: Array
    tables: tuple[tuple[str, int], ...] = struct.field(pytree_node=False)


class Leaf(NamedTuple):
    path: tuple[str, ...]
    array: Any
    is_table: bool
    has_layers: bool
    """Whether it would be a table, but for first axes such as `nn.scan` adds."""
    windows: Windows
    """In one layer, if it has layers."""
    is_dense: bool
    """Whether its type says that it is no table. A plain array may be one."""
    box: Any
    """What holds the array, such as a variable, or else the array itself."""


def _stacked_in(box: Any) -> tuple[tuple[str, int], ...] | None:
    if isinstance(box, nnx.bridge.NNXMeta):
        return box.metadata.get("tables")
    return getattr(box, "tables", None) if isinstance(box, TableStack | TableParam) else None


def describe_leaves(tree: Any) -> list[Leaf]:
    """Each leaf of a pytree, and whether its box or its name says that it is a table."""

    def is_box(node: Any) -> bool:
        return isinstance(node, TableStack | AxisMetadata | nnx.Variable) or is_table_value(node)

    leaves = []
    for keys, node in jax.tree.leaves_with_path(tree, is_leaf=is_box):
        path = tuple(jax.tree_util.keystr((key,), simple=True) for key in keys)
        inside = jax.tree.leaves(node, is_leaf=is_table_value)
        stacked = _stacked_in(node)
        for index, array in enumerate(inside):
            ndim = getattr(array, "ndim", 0)
            is_named = path[-1:] == ("embedding",) and not isinstance(node, nnx.Variable)
            is_marked = isinstance(node, TableParam) or is_sharded(array) or stacked is not None
            is_table = is_marked or (is_named and ndim == 2)
            has_layers = (is_marked or is_named) and ndim > 2
            shape = getattr(array, "shape", ())
            windows = windows_of(shape[-2:] if has_layers else shape, stacked)
            is_dense = isinstance(node, nnx.Variable) and not is_table
            own_path = path if len(inside) == 1 else (*path, str(index))
            leaves.append(Leaf(own_path, array, is_table, has_layers, windows, is_dense, node))
    return leaves
