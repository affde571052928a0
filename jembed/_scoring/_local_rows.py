"""The rows of one table that one device scores, and how a batch of queries reaches them."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jembed._core._entries import merge_first_axes
from jembed._core._inputs import common_dtype
from jembed._core._kernel_types import NO_ROW, IdPolicy, Window, sum_dtype
from jembed._core._varying import vary_alike, vary_along, varying_axes
from jembed._kernels._implementations import scores_per_block
from jembed._ops._pooling import limit_norms
from jembed._primitives._lookup_primitives import take_rows
from jembed._tables._layout import Location
from jembed.sharding._collectives import all_gather
from jembed.sharding._mapping import (
    index_along,
    manual_axes,
    mesh_of,
    not_manual,
    per_shard,
    retyped,
    spec_of,
    tracks_varying_axes,
    typed_axes,
    without,
)
from jembed.sharding._rows import batch_beside, local_route, local_to_logical
from jembed.sharding._schemes import Axes
from jembed.sharding._shard_layout import ShardLayout
from jembed.sharding._sharded_table import (
    check_stored,
    from_array_sharding,
    is_sharded,
    layout_of,
    maybe_sharded,
    stored_array,
)

_FEWEST_ROWS_PER_BLOCK = 256
"""With fewer, reading the queries again for each block would take longer than the products."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class LocalRows:
    """They have positions from 0 to `count`, in the order in which ties are broken.

    A position may hold no candidate: a padding row, a shard's filler, or a row of another table.
    """

    array: Any
    """The array or the `QuantizedTable` that the device has, with any other tables in it."""
    location: Location = dataclasses.field(metadata={"static": True})
    layout: ShardLayout | None = dataclasses.field(metadata={"static": True})
    is_present: Array | None = None
    """By id, for a table in which only some rows are in use."""
    order: Array | None = None
    """The place in `window` of each position. By default they are the same, and ids ascend."""
    bias: Array | None = None
    """By id."""
    senders: Axes = dataclasses.field(default=(), metadata={"static": True})
    """The table's axes along which the batches of a caller's shard_map have been joined."""

    @property
    def row_axes(self) -> Axes:
        return () if self.layout is None else self.layout.rows

    @property
    def column_axes(self) -> Axes:
        return () if self.layout is None else self.layout.columns

    @property
    def window(self) -> Window:
        if self.layout is None:
            return self.location.window
        if len(self.layout.order.sizes) == 1 and self.layout.order.num_shards > 1:
            return Window(0, self.layout.order.rows_each)
        return self.layout.order.local_window(self.location.window)

    @property
    def count(self) -> int:
        return self.window.num_rows

    def places(self, positions: Array) -> Array:
        """The rows of `array`, with NO_ROW for a position past the end."""
        within = positions if self.order is None else self.order.at[positions].get(mode="clip")
        is_inside = (positions >= 0) & (positions < self.count)
        return jnp.where(is_inside, self.window.first_row + within, NO_ROW)

    def ids(self, positions: Array) -> Array:
        """NO_ROW where there is no candidate."""
        rows, (first_row, num_rows) = self.places(positions), self.location.window
        ids = (rows if self.layout is None else local_to_logical(self.layout, rows)) - first_row
        counts = (ids >= 0) & (ids < num_rows)
        if (padding_id := self.location.policy.padding_id) is not None and (
            0 <= padding_id < num_rows
        ):
            counts &= ids != padding_id
        if self.is_present is not None:
            counts &= self.is_present.at[ids].get(mode="clip")
        return jnp.where(counts, ids, NO_ROW)

    def positions_of(self, ids: Array) -> Array:
        """NO_ROW for an id whose row is not here."""
        first_row, num_rows = self.location.window
        rows = jnp.where((ids >= 0) & (ids < num_rows), ids + first_row, NO_ROW)
        if self.layout is not None:
            order = self.layout.order
            rows = local_route(self.layout).to_local_rows(order.stored_rows(rows), order.rows_each)
        within = rows - self.window.first_row
        if self.order is not None:
            inverse = jnp.zeros_like(self.order).at[self.order].set(lax.iota(np.int32, self.count))
            within = inverse.at[within].get(mode="clip")
        return jnp.where(rows == NO_ROW, NO_ROW, within)

    def sorted_by(self, *keys: Array) -> Self:
        """The same rows in the order of `keys`, each of which has an entry for each id."""
        positions = lax.iota(np.int32, self.count)
        own = [key.at[self.ids(positions)].get(mode="clip") for key in keys]
        order = lax.sort(vary_alike((*own, positions)), num_keys=len(keys))[-1]
        return dataclasses.replace(self, order=order)

    def by_position(self) -> "LocalRows":
        """The same rows as a table of their own, whose ids are their positions here."""
        if self.layout is None:
            return self
        positions, policy = lax.iota(np.int32, self.count), IdPolicy(self.count)
        return LocalRows(
            self.array,
            self.location._replace(window=self.window, policy=policy),
            None,
            is_present=self.ids(positions) != NO_ROW,
            bias=None if self.bias is None else self.bias_at(positions, np.dtype(np.float32)),
        )

    def stored(self, positions: Array, dtype: np.dtype) -> Array:
        """Decoded rows. A slice would make XLA cast a whole 16-bit table on a CPU."""
        places = vary_alike(self.places(positions), self.array)
        return take_rows(self.array, places, dtype, self.location.implementation)

    def bias_at(self, positions: Array, dtype: np.dtype) -> Array:
        assert self.bias is not None
        ids = self.ids(positions)
        bias, ids = vary_alike((self.bias.astype(dtype), ids))
        return bias.at[ids].get(mode="fill", fill_value=0, wrap_negative_indices=False)

    def biased(self, scores: Array, positions: Array) -> Array:
        """`positions` has the shape of the last axes of `scores`."""
        if self.bias is None:
            return scores
        return scores + lax.broadcast_to_rank(self.bias_at(positions, scores.dtype), scores.ndim)

    def limited(self, rows: Array) -> Array:
        return limit_norms(rows, self.location.max_norm, self.column_axes)

    def over_columns(self, partial_scores: Array) -> Array:
        return lax.psum(partial_scores, self.column_axes) if self.column_axes else partial_scores

    def like_scores(self, tree: Any) -> Any:
        """Constants, as the start of a loop that gathers scores in them."""
        axes = without(varying_axes(jax.tree.leaves(self.array)[0]), self.column_axes)
        return jax.tree.map(lambda array: vary_along(array, axes), tree)

    def block_size(self, num_queries: int) -> int:
        """How many rows to score at a time."""
        fitting = scores_per_block() // max(num_queries, self.array.shape[1])
        return min(max(fitting, _FEWEST_ROWS_PER_BLOCK), self.count)


def score_dtype(queries: Any, table: Any) -> np.dtype:
    return sum_dtype(common_dtype(queries.dtype, table.dtype))


def over_shards(
    function: Callable,
    options: tuple,
    table: Any,
    location: Location,
    queries: Array,
    each: Any,
    shared: Any = None,
    bias: Array | None = None,
) -> Any:
    """`function(rows, queries, each, shared, *options)` on every device, for its `LocalRows`.

    `each` has one entry for each query. The function gets those and the queries flat, and returns
    arrays with a first axis of queries, which are the same on all the shards of the table.
    """
    table = maybe_sharded(table, queries)
    arrays = [] if is_sharded(table) else jax.tree.leaves((table, queries, each, bias))
    if any(any(typed_axes(array)) for array in arrays):  # Explicit axes of size 1 are in types too.
        table = from_array_sharding(table, mesh_of(arrays))  # type: ignore[arg-type]
    if not is_sharded(table):
        return _on_one_device(function, options, location, None, table, queries, each, shared, bias)
    layout = layout_of(table)
    check_stored(table, location.policy.table_name)
    like_batch, beside = batch_beside(layout, queries)
    columns = () if already_manual(layout.columns) else layout.columns
    specs = layout.spec, spec_of(*beside, columns), spec_of(*beside), spec_of(), spec_of()
    local: Callable = functools.partial(_flat, function, options, location, layout)
    local = functools.partial(local, manual=already_manual(layout.rows + layout.columns))
    if manual_axes() and not_manual(layout.mesh.axis_names) and tracks_varying_axes():
        local = jax.checkpoint(local)  # JAX cannot lower the residuals of a nested shard_map.
    key = function, options, location, layout, specs
    results = per_shard(local, layout.mesh, specs, spec_of(*beside), key=key)(
        stored_array(table), queries, each, shared, bias
    )
    if like_batch == beside:
        return results
    return jax.tree.map(lambda array: retyped(array, layout.mesh, spec_of(*like_batch)), results)


def already_manual(axes: Axes) -> Axes:
    return without(axes, not_manual(axes))


def joined(tree: Any, axes: Axes) -> Any:
    """The arrays of all the devices along `axes`, end to end."""
    return jax.tree.map(merge_first_axes, all_gather(tree, axes)) if axes else tree


def _own_part(array: Array, axes: Axes, axis: int) -> Array:
    if not axes:
        return array
    size = array.shape[axis] // lax.axis_size(axes)
    return lax.dynamic_slice_in_dim(vary_along(array, axes), index_along(axes) * size, size, axis)


def _flat(
    function: Callable,
    options: tuple,
    location: Location,
    layout: ShardLayout | None,
    array: Any,
    queries: Array,
    each: Array,
    shared: Any,
    bias: Array | None,
    manual: Axes = (),
) -> Any:
    """`manual` are the axes along which the caller's own shard_map has cut the table."""
    *batch, width = queries.shape
    queries, each, senders = queries.reshape(math.prod(batch), width), each.reshape(-1), manual
    if layout is not None and manual:
        if tracks_varying_axes():
            varying = set().union(*map(varying_axes, jax.tree.leaves((queries, each, shared))))
            senders = tuple(axis for axis in manual if axis in varying)
        queries, each = joined((queries, each), senders)
        if set(manual) & set(layout.columns):
            queries = _own_part(queries, layout.columns, axis=1)
        if bias is not None and len(bias) < location.window.num_rows:
            bias = joined(bias, tuple(axis for axis in layout.rows if axis in manual))
    array, queries = vary_alike((array, queries), each, shared, bias)
    rows = LocalRows(array, location, layout, bias=bias, senders=senders)
    results = function(rows, queries, each, shared, *options)
    return jax.tree.map(
        lambda result: _own_part(result, senders, axis=0).reshape(*batch, *result.shape[1:]),
        results,
    )


_on_one_device = jax.jit(_flat, static_argnums=(0, 1, 2, 3))
