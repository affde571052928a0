"""Trains a table that `scan` or `vmap` has stacked as one table, with every layer's rows.

Its state has the same leading axes, so that it is sharded and saved as the table is.
"""

from collections.abc import Callable
from typing import Any

import jax

from jembed._autodiff._layered_grad import (
    has_rows_of_layers,
    of_each_layer,
    route_of_layers,
    with_layers_joined,
)
from jembed._autodiff._sparse_grad import is_sparse, stacked_shape
from jembed._core._kernel_types import Window
from jembed._kernels._implementations import prepare_for_random_access
from jembed._tables._layers import Layers, check_layers
from jembed.optim._base import Rule, check_shapes_match, init_window
from jembed.optim._state import RuleState
from jembed.sharding._mapping import mesh_of
from jembed.sharding._sharded_table import (
    block_sharded,
    is_sharded,
    known_axes,
    layout_of,
    stored_array,
    with_stored,
)


class Joined:
    """One such table as a matrix, and the way back. Under `jit`, neither copies it."""

    def __init__(self, table: Any, grad: Any = None) -> None:
        self._table, self._shape = table, stored_array(table).shape
        cut: Any = layout_of(table) if is_sharded(table) else route_of_layers(grad)
        if cut is None:
            self.layers = Layers(self._shape[:-2], mesh_of(table), *known_axes(table)[-2:])
        else:
            self.layers = Layers(self._shape[:-2], cut.mesh, cut.rows, cut.columns)
        self._transport = cut and cut.transport
        self.window = Window(0, stored_array(table).size // self._shape[-1])
        check_layers(self.window.num_rows // self._shape[-2], self._shape[-2])

    def matrix(self, table: Any) -> Any:
        return self._on_mesh(self.layers.join(stored_array(table)))

    def gradient(self, grad: Any, name: str) -> Any:
        check_shapes_match(self._table, grad)
        if not is_sparse(grad := stored_array(grad)):
            return self.matrix(grad)
        if stacked_shape(grad):  # jembed.grad was taken inside the vmap of an ensemble.
            grad = of_each_layer(grad)
        if not has_rows_of_layers(grad):
            raise ValueError(
                f"table {name!r} has the shape {self._shape}, and so counts as layers of rows, but"
                " is looked up along its first axis. Store it as a matrix, or give it another name"
                ' than "embedding".'
            )
        return self._on_mesh(with_layers_joined(grad, self.layers))

    def state(self, state: RuleState) -> RuleState:
        return _map_rows(self.layers.join, state, self._shape[:-1])

    def table_of(self, matrix: Any) -> Any:
        array = self.layers.split(stored_array(matrix))
        return with_stored(self._table, array) if is_sharded(self._table) else array

    def state_of(self, state: RuleState) -> RuleState:
        return _map_rows(self.layers.split, state, (self.window.num_rows,))

    def first_state(self, rule: Rule) -> RuleState:
        def make(table: Any) -> RuleState:
            return self.state_of(init_window(rule, self.matrix(table), self.window))

        state = jax.jit(make, keep_unused=True)(self._table)
        for large in jax.tree.leaves((self._table, state.slots)):
            prepare_for_random_access(large)
        return state

    def _on_mesh(self, matrix: Any) -> Any:
        _, mesh, rows, columns = self.layers
        return (
            block_sharded(matrix, mesh, rows, columns, self._transport)
            if rows + columns
            else matrix
        )


def _map_rows(change: Callable, state: RuleState, rows: tuple[int, ...]) -> RuleState:
    slots = jax.tree.map(lambda a: change(a) if a.shape[: len(rows)] == rows else a, state.slots)
    return state._replace(slots=slots)
