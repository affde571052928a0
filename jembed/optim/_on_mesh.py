"""Runs rules on each shard of a table. A row's state lies on the same device as the row."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import PartitionSpec

from jembed._autodiff import _sparse_grad
from jembed._autodiff._sparse_grad import is_sparse
from jembed._core import _entries
from jembed._core._kernel_types import NO_ROW, Entries, Window
from jembed._core._values import is_table_value
from jembed._core._varying import varying_at_most
from jembed._primitives._update_primitives import expect_donated
from jembed._tables._layers import reshaped_like
from jembed.optim._sharded_gradients import routed
from jembed.sharding._delivery import deliver
from jembed.sharding._mapping import (
    as_matrix,
    dependency_token,
    index_along,
    not_manual,
    per_shard,
    size_of,
    spec_of,
)
from jembed.sharding._rows import local_to_logical
from jembed.sharding._shard_layout import ShardLayout
from jembed.sharding._sharded_table import (
    ShardedTable,
    block_sharded,
    check_stored,
    is_sharded,
    known_axes,
    layout_of,
    maybe_sharded,
    stored_array,
    with_stored,
)


def sharded_view(array: Any, grad: Any) -> ShardedTable | None:
    """`array` as a sharded matrix, if it or its gradient is cut over a mesh."""
    if is_sharded(array):
        check_stored(array, "a table")
        return array
    if is_table_value(array):
        return None
    if is_sparse(grad) and (route := _sparse_grad.route_of(grad)) is not None:
        matrix = as_matrix(array)
        return block_sharded(matrix, route.mesh, route.rows, route.columns, route.transport)
    if any(known_axes(array)) and is_sharded(table := maybe_sharded(as_matrix(array))):
        return table
    return None


def _has_rows(leaf: Any, num_rows: int) -> bool:
    return leaf.shape[:1] == (num_rows,) and jnp.issubdtype(leaf.dtype, jnp.floating)


def _specs_of(state: Any, layout: ShardLayout, num_rows: int) -> Any:
    axes = layout.rows, layout.columns
    return jax.tree.map(lambda leaf: spec_of(*axes[: leaf.ndim * _has_rows(leaf, num_rows)]), state)


def init_state(make: Callable[[Array, Window], Any], table: ShardedTable, window: Window) -> Any:
    layout = layout_of(table)
    local = layout.order.local_window(window)
    shard = jax.ShapeDtypeStruct(layout.local_shape, table.dtype)
    specs = _specs_of(jax.eval_shape(lambda s: make(s, local), shard), layout, local.num_rows)

    def of_shard(shard: Array) -> Any:
        state = make(shard, local)
        # jit drops an argument that is not used, and would then not know the devices.
        return state._replace(
            count=state.count + varying_at_most(dependency_token(_on_the_device(shard)))
        )

    return per_shard(of_shard, layout.mesh, (layout.spec,), specs, checked=False)(
        stored_array(table)
    )


def _on_the_device(shard: Any) -> Array:
    """One of a shard's arrays that XLA can read, or else any number."""
    arrays = jax.tree.leaves(shard)
    own = (each for each in arrays if jax.typeof(each).memory_space == jax.memory.Space.Device)
    return next(own, jnp.zeros(1))


def stored_gradient(table: ShardedTable, grad: Any) -> Any:
    """That of the stored array. A sparse one knows the table's shards."""
    if not is_sharded(grad):
        grad = with_stored(table, grad if is_sparse(grad) else as_matrix(grad))
    elif (layout_of(grad).order, grad.spec) != (layout_of(table).order, table.spec):
        raise ValueError(f"the gradient is that of a {grad!r}, but the table is a {table!r}.")
    return stored_array(routed(grad))


def rounding_shard(layout: ShardLayout, tags: Array | None) -> Any:
    """`Scope.shard`. Rows that have tags are told apart by those."""
    apart = layout.columns if tags is not None else layout.rows + layout.columns
    return index_along(apart) if size_of(layout.mesh, apart) > 1 else None


def step(
    table: ShardedTable, rules: Sequence[tuple[Callable, Any]], states: Sequence[Any], grad: Any
) -> tuple[ShardedTable, list]:
    """The table and each rule's slots. One exchange brings the gradient for all the rules.

    Each rule is given as its step on one array, and its `Scope`.
    """
    layout, order = layout_of(table), layout_of(table).order
    grad = stored_gradient(table, grad)
    route = _sparse_grad.route_of(grad) if is_sparse(grad) else None
    implementation = _sparse_grad.implementation_of(grad) if is_sparse(grad) else None
    windows = [order.local_window(scope.window) for _, scope in rules]
    # The shards of a table-wise array have different tables in the same places.
    windows_overlap = order.kind == "tablewise" and len(rules) > 1

    def local(shard: Array, states: list, grad: Any, options: list) -> tuple[Array, list]:
        def one_round(carry: tuple[Array, list], arrived: Any) -> tuple[Array, list]:
            carry = reshaped_like(start, carry)
            shard, stepped = carry[0], []
            for index, ((step_rule, scope), window) in enumerate(zip(rules, windows, strict=True)):
                own = _only(arrived, layout, scope.window) if windows_overlap else arrived
                if isinstance(own, Entries):
                    own = _sparse_grad.from_entries(
                        own, shard.shape, len(shard), shard.dtype, implementation
                    )
                # A step count in the slots must not advance with each round.
                slots = jax.tree.map(
                    lambda now, first, n=window.num_rows: now if _has_rows(now, n) else first,
                    carry[1][index],
                    states[index].slots,
                )
                enabled, tags = options[index]
                scope = scope._replace(
                    window=window, enabled=enabled, tags=tags, columns=layout.columns,
                    shard=rounding_shard(layout, tags),
                )  # fmt: skip
                shard, slots = step_rule(shard, states[index]._replace(slots=slots), own, scope)
                stepped.append(slots)
            return first.layered((shard, stepped))

        start = shard, [state.slots for state in states]
        first = rules[0][1]._replace(window=windows[0])
        if route is not None:
            rounds = functools.partial(deliver, route, grad, len(shard), implementation, one_round)
            return first.in_layers(rounds, start)
        if windows_overlap:
            grad = _entries.one_entry_each(lax.iota(np.int32, len(shard)), grad)
        return first.in_layers(lambda start: one_round(start, grad), start)

    count = size_of(layout.mesh, not_manual(layout.rows))
    state_specs = [
        _specs_of(state, layout, count * window.num_rows)
        for state, window in zip(states, windows, strict=True)
    ]
    stored, states = expect_donated((stored_array(table), list(states)))
    specs = (
        layout.spec,
        state_specs,
        layout.spec if route is None else spec_of(route.entry_axes),
        [(PartitionSpec(), spec_of(layout.rows))] * len(rules),
    )
    stored, slots = per_shard(
        local, layout.mesh, specs, (layout.spec, [s.slots for s in state_specs])
    )(
        stored,
        states,
        grad if route is None else _sparse_grad.entries_of(grad),
        [(scope.enabled, scope.tags) for _, scope in rules],
    )
    return with_stored(table, stored), slots


def _only(entries: Entries, layout: ShardLayout, window: Window) -> Entries:
    rows = local_to_logical(layout, entries.targets)
    is_inside = (rows >= window.first_row) & (rows < sum(window))
    return entries._replace(targets=jnp.where(is_inside, entries.targets, NO_ROW))
