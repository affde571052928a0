"""What marks a parameter as a table."""

from typing import Any, NamedTuple

import jax
from flax import nnx, struct
from flax.core.meta import AxisMetadata
from flax.nnx.bridge.wrappers import current_linen_module
from jax import Array

from jembed._kernel_types import Window
from jembed._quantized import as_floats, is_quantized
from jembed.sharding._rows import holding
from jembed.sharding._sharded_table import is_sharded

Windows = dict[str | None, Window]

# Storage notes which save a table is at, under a weak reference to its variable.
_WEAK_SLOT = () if hasattr(nnx.Variable, "__weakref__") else ("__weakref__",)
_AS_ONE_ARRAY = (
    "be used as one array. Use its `read`, `write` and `iter_rows`, and leave it out of what works"
    " on every parameter, as in nnx.EMA(model, 0.99, only=nnx.Not(jembed.TableParam))"
)


class TableParam(nnx.Param):
    """A [rows, features] parameter that `jembed.Optimizer` updates with its `sparse` rule.

    If it is sharded, its value is a `ShardedTable`. `param[...]` is the logical table either way.
    That of an offloaded table is only its cache, and cannot be indexed.
    """

    __slots__ = _WEAK_SLOT

    def __getitem__(self, index: Any) -> Any:
        refuse_offloaded(self, _AS_ONE_ARRAY)
        return super().__getitem__(index)

    def __jax_array__(self) -> Array:
        return self[...]

    def __setitem__(self, index: Any, value: Any) -> None:
        refuse_offloaded(self, _AS_ONE_ARRAY)
        table = self.get_value()
        if not is_sharded(table):
            return super().__setitem__(index, value)
        if index is not ...:
            raise TypeError("a sharded table is set whole, with [...], or by its module's write.")
        return self.set_value(holding(table, value))

    def set_value(self, value: Any, **options: Any) -> None:
        self._check_new(value)
        super().set_value(value, **options)

    def set_raw_value(self, value: Any, **options: Any) -> None:
        self._check_new(value)
        super().set_raw_value(value, **options)

    def update_from_state(self, variable_state: nnx.Variable) -> None:
        if offloaded_of(variable_state) is offloaded_of(self):
            self._check_new(variable_state.get_raw_value())
        super().update_from_state(variable_state)

    def _check_new(self, value: Any) -> None:
        if (table := offloaded_of(self)) is not None:
            table.check_new_cache(self, value)


def new_param(value: Any, **metadata: Any) -> Any:
    """A table's parameter. `nnx.bridge.to_linen` puts only a plain `Param` among "params"."""
    if current_linen_module() is None:
        return TableParam(value, **metadata)
    if "offloaded" in metadata:
        raise TypeError(
            f"{metadata['offloaded'].label} is offloaded, which a table inside a Linen module"
            " cannot be. Use it in an NNX model."
        )
    return nnx.Param(value, **metadata)


def offloaded_of(param: nnx.Variable) -> Any:
    """The `OffloadedTable` whose cache `param` is, or None."""
    return param.get_metadata("offloaded", None)


def refuse_offloaded(param: nnx.Variable, action: str) -> None:
    if (table := offloaded_of(param)) is not None:
        raise TypeError(
            f"{table.label} is offloaded, so only some of its rows are on the device, and it cannot"
            f" {action}."
        )


class FrozenTable(nnx.Variable):
    """A table of `quantize` or `for_serving`. It is no `Param`, so nothing trains it."""

    __slots__ = _WEAK_SLOT

    def __jax_array__(self) -> Array:
        return as_floats(self[...])


class TableStack(struct.PyTreeNode):
    """A Linen parameter that holds several tables, with their names and numbers of rows."""

    value: Array
    tables: tuple[tuple[str, int], ...] = struct.field(pytree_node=False)


def windows_of(array: Any, stacked: tuple[tuple[str, int], ...] | None) -> Windows:
    """The tables in `array` by name. One that has the array to itself has no name."""
    if stacked is None:
        return {None: Window(0, array.shape[0] if getattr(array, "ndim", 0) else 0)}
    windows: Windows = {}
    first_row = 0
    for name, num_rows in stacked:
        windows[name] = Window(first_row, num_rows)
        first_row += num_rows
    return windows


class Leaf(NamedTuple):
    path: tuple[str, ...]
    array: Any
    is_table: bool
    windows: Windows


def is_table_value(node: Any) -> bool:
    """Whether it is a pytree that stands for one array of tables."""
    return is_sharded(node) or is_quantized(node)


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
            is_named = path[-1:] == ("embedding",) and getattr(array, "ndim", 0) == 2
            is_table = isinstance(node, TableParam) or is_sharded(array) or stacked is not None
            is_table |= is_named and not isinstance(node, nnx.Variable)
            windows = windows_of(array, stacked)
            own_path = path if len(inside) == 1 else (*path, str(index))
            leaves.append(Leaf(own_path, array, is_table, windows))
    return leaves
