"""Takes the rows that a gradient touches out of a table, with their state, and puts them back."""

import functools
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import PartitionSpec

from jembed._autodiff._sparse_grad import entries_of, implementation_of, is_sparse, route_of
from jembed._core._kernel_types import NO_ROW, Window, sum_dtype
from jembed._core._varying import varying_at_most, varying_axes
from jembed._kernels import _xla_kernels
from jembed._primitives._lookup_primitives import take_rows
from jembed._primitives._update_primitives import expect_donated
from jembed.optim import _on_mesh
from jembed.optim._base import Scope, next_state, rounding_seed
from jembed.optim._state import RuleState
from jembed.sharding._mapping import manual_axes, per_shard, spec_of
from jembed.sharding._rows import local_to_logical
from jembed.sharding._shard_layout import name_axes
from jembed.sharding._sharded_table import is_sharded, layout_of, stored_array, with_stored


class Touched(NamedTuple):
    """Each touched row once, and spare rows of zeros. On a mesh, each shard has its own."""

    values: Array
    grads: Array
    slots: dict[str, Array]
    rows: list[Array]
    """For each window, the rows' places in it; NO_ROW for the others."""


class TableRows:
    """Some windows of one array, whose states have the same slots, in one step."""

    def __init__(
        self, array: Any, grad: Any, scopes: Sequence[Scope], states: Sequence[RuleState], name: str
    ) -> None:
        self._array, self._scopes, self._states = array, scopes, states
        self._table = _on_mesh.sharded_view(array, grad)
        self._layout = None if self._table is None else layout_of(self._table)
        self._windows = [scope.window for scope in scopes]
        if self._table is not None:
            layout = layout_of(self._table)
            if axes := tuple(a for a in layout.rows + layout.columns if a in manual_axes()):
                raise ValueError(
                    f"inside shard_map, tx would see only one shard of table {name!r} along"
                    f' {name_axes(axes)}. With sparse="tx", update outside shard_map.'
                )
            grad = _on_mesh.stored_gradient(self._table, grad)
            self._windows = [*map(layout.order.local_window, self._windows)]
        self._grad = grad.coalesce() if is_sparse(grad) else grad
        self._implementation = implementation_of(grad) if is_sparse(grad) else "xla"
        stored = array if self._table is None else stored_array(self._table)
        self._stored, self._slots = expect_donated((stored, [state.slots for state in states]))

    def take(self) -> Touched:
        is_dense = not is_sparse(self._grad)
        grad = (None, self._grad) if is_dense else operator.itemgetter(0, 2)(entries_of(self._grad))
        if (layout := self._layout) is None:
            return self._take(self._stored, self._slots, grad)
        route: Any = None if is_dense else route_of(self._grad)
        of_grad = layout.spec if is_dense else spec_of(route.entry_axes)
        in_specs = layout.spec, self._specs(self._slots), of_grad
        out_specs = Touched(layout.spec, layout.spec, in_specs[1][0], spec_of(layout.rows))  # type: ignore[arg-type]
        return per_shard(self._take, layout.mesh, in_specs, out_specs)(
            self._stored, self._slots, grad
        )

    def put(self, touched: Touched) -> tuple[Any, list[RuleState]]:
        """The new array, and the windows' new states."""
        counts, scope = [state.count for state in self._states], self._scopes[0]
        arguments = self._stored, self._slots, touched, counts[0], scope.enabled, scope.tags
        array: Any
        if (layout := self._layout) is None or self._table is None:
            array, slots = self._put(*arguments)
        else:
            specs, whole = (layout.spec, self._specs(self._slots)), PartitionSpec()
            in_specs = *specs, self._specs(touched), whole, whole, spec_of(layout.rows)
            array, slots = per_shard(self._put, layout.mesh, in_specs, specs)(*arguments)
            array = with_stored(self._table, array) if is_sharded(self._array) else array
        return array, [*map(next_state, self._states, slots, self._scopes)]

    def _specs(self, tree: Any) -> Any:
        assert self._layout is not None
        axes = self._layout.rows, self._layout.columns
        return jax.tree.map(lambda leaf: spec_of(*axes[: leaf.ndim]), tree)

    def _take(self, array: Array, slots: list, grad: tuple) -> Touched:
        targets, grads = grad
        if targets is None:
            targets = lax.iota(np.int32, len(array))
        elif self._layout is not None and self._layout.columns:
            # They are equal already, but their type must say so.
            targets = varying_at_most(targets, varying_axes(targets) - {*self._layout.columns})
        # Shards have padding, and those of a table-wise array other tables in the same places.
        logical = targets if self._layout is None else local_to_logical(self._layout, targets)
        rows = [
            jnp.where((logical >= outer[0]) & (logical < sum(outer)), targets - own[0], NO_ROW)
            for outer, own in zip((s.window for s in self._scopes), self._windows, strict=True)
        ]
        in_array, wide = _in_array(rows, self._windows), sum_dtype(array.dtype)

        def take(slot: Array, rows: Array) -> Array:
            if slot.ndim == 1:
                return _xla_kernels.take(slot, rows)
            return take_rows(slot, rows, slot.dtype, self._implementation)

        def of_windows(*own: Array) -> Array:
            return functools.reduce(jnp.add, map(take, own, rows))

        return Touched(
            take_rows(array, in_array, wide, self._implementation),
            jnp.where((in_array != NO_ROW)[:, None], grads.astype(wide), 0),
            jax.tree.map(of_windows, *slots),
            rows,
        )

    def _put(
        self, array: Array, slots: list, touched: Touched, count: Array, enabled: Any, tags: Any
    ) -> tuple[Array, list]:
        rows = [own if enabled is None else jnp.where(enabled, own, NO_ROW) for own in touched.rows]
        in_array = _in_array(rows, self._windows)
        scope = self._scopes[0]._replace(window=self._windows[0])
        if self._layout is not None:
            scope = scope._replace(shard=_on_mesh.rounding_shard(self._layout, tags))
        tags = in_array if tags is None else _xla_kernels.take(tags, in_array)
        seed = rounding_seed(array, count, scope, stochastic=True)
        values = _xla_kernels.narrow(touched.values, array.dtype, tags, seed)

        def put(rows: Array, slot: Array, new: Array) -> Array:
            new = new.astype(slot.dtype).reshape(rows.size, -1)
            return scope.set_rows(slot, rows, new, self._implementation)

        return scope.set_rows(array, in_array, values, self._implementation), [
            jax.tree.map(functools.partial(put, places), own, touched.slots)
            for places, own in zip(rows, slots, strict=True)
        ]


def _in_array(rows: Sequence[Array], windows: Sequence[Window]) -> Array:
    pairs = zip(rows, windows, strict=True)
    places = (jnp.where(own == NO_ROW, NO_ROW, own + window.first_row) for own, window in pairs)
    return functools.reduce(jnp.maximum, places)
