"""A table that rests in pinned host memory, and visits its device while a program uses it."""

import functools
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np
from flax import nnx

from jembed._autodiff._sparse_grad import is_sparse
from jembed._blocks._resident_rows import ResidentRows
from jembed._blocks._stored_tables import StoredTable
from jembed._blocks._table_rows import Block, TableRows
from jembed._core._memory_spaces import move_to
from jembed._core._warnings import LARGE_TABLE_BYTES, warn_slow
from jembed._kinds._device import DeviceKind
from jembed._kinds._kind import NewVariable, TableKind
from jembed._pickled import pickled


class PinnedKind(DeviceKind, name="pinned_host", is_memory=True):
    description = "in pinned_host"
    check_dense_update = TableKind.check_dense_update

    @classmethod
    def make(cls, new: NewVariable) -> Any:
        variable, placement = super().make(new), new.table.placement
        nbytes = sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(variable))
        assert placement is not None
        if nbytes >= LARGE_TABLE_BYTES and placement.resolve().implementation == "pallas":
            warn_slow(
                f"{new.label} is in pinned_host, so every step moves all of it to the device and"
                ' back. With cache_rows, or memory="dram", only the rows that are not cached move.'
            )
        return _pin(variable)

    def new_state(self, value: Any) -> nnx.OptState:
        return _pin(nnx.OptState(value)) if np.ndim(value) else nnx.OptState(value)

    def rows_in(self, stored: StoredTable) -> TableRows:
        return _PinnedRows(stored)


class _PinnedRows(ResidentRows):
    def update(self, blocks: Iterable[Block], removed: Iterable[np.ndarray] = ()) -> None:
        variables = [column.leaf.variable for column in self._columns.values()]
        try:
            for variable in variables:
                variable.set_raw_value(variable.get_value())
            super().update(blocks)
        finally:
            for variable in variables:
                variable.set_value(variable.get_raw_value())


def to_device_memory(tree: Any) -> Any:
    return jax.tree.map(functools.partial(move_to, "device"), tree, is_leaf=is_sparse)


@pickled
def _to_device(_: nnx.Variable, value: Any) -> Any:
    return to_device_memory(value)


@pickled
def _to_host(_: nnx.Variable, value: Any) -> Any:
    return jax.tree.map(functools.partial(move_to, "pinned_host"), value, is_leaf=is_sparse)


def _pin(variable: Any) -> Any:
    """From now on `get_value` gives a copy on the device, and `set_value` takes one."""
    value = variable.get_value()
    variable.set_metadata(on_get_value=_to_device, on_set_value=_to_host)
    variable.set_value(value)
    return variable
