"""The softmax loss over all the rows of a table, which never holds more than a block of logits.

The forward pass keeps a running maximum and sum, and the backward pass computes each block's logits
again, as in Wijmans et al., "Cut Your Losses in Large-Vocabulary Language Models" (2024).
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jembed._core._kernel_types import NO_ROW, Entries, OutOfRange
from jembed._core._values import value_of
from jembed._core._varying import vary_alike
from jembed._ids._bags import Numbers
from jembed._kernels._implementations import Implementation
from jembed._primitives._lookup_primitives import scatter
from jembed._scoring._arguments import as_labels, as_queries, located
from jembed._scoring._local_rows import LocalRows, over_shards, score_dtype
from jembed._tables._layout import Location
from jembed._tables._placement import Placement
from jembed.sharding._mapping import tracks_varying_axes
from jembed.sharding._sharded_table import ShardedTable


def softmax_cross_entropy(
    queries: ArrayLike,
    table: ArrayLike | ShardedTable,
    labels: Numbers,
    *,
    where: ArrayLike | None = None,
    padding_id: int | None = None,
    out_of_range: OutOfRange = "warn",
    max_norm: float | None = None,
    name: str | None = None,
    implementation: Implementation | None = None,
    placement: Placement | None = None,
) -> Array:
    """Computes the cross-entropy of a softmax over all the rows of a table, for each query.

    The logits are `queries @ table.T`, but only one block of them exists at a time, in the backward
    pass too. The table's gradient is dense. There is no forward-mode derivative.

    Args:
        queries: Float array of shape `[..., features]`. Divide it by any temperature first.
        table: Float array of shape `[rows, features]`, a `QuantizedTable` or a `ShardedTable`.
        labels: The id of each query's right row, of shape `[...]`.
        where: Booleans of the shape of `labels`. Where it is false, the loss and the gradient are
            0, whatever the query and the label are.
        padding_id: A label that is masked in the same way. If it is a row, that row is left out of
            every softmax. PyTorch's `ignore_index` is `where=labels != ignore_index`.
        out_of_range: What to do about a label that is neither a row nor the padding id. With "warn"
            and "skip", a traced label is masked, with and without a `BadIdWarning`. With "error",
            the compiled call fails. A concrete one raises an `IndexError`, unless this is "skip".
        max_norm: A row with a larger Euclidean norm is scaled down to this before it is scored.
        name: What errors and warnings call the table.
        implementation: The kernels that read the rows: "native", "pallas" or "xla". Defaults to the
            fastest on the device.
        placement: A `Placement` that says how `table` is sharded. Pass it on a mesh of Auto axes,
            where the array's type does not have its sharding.

    Returns:
        The losses, of the shape of `labels`. They are float32, or float64 for such inputs. A NaN
        among a query's logits makes its loss NaN.

    Raises:
        IndexError: If a concrete label is out of range, unless `out_of_range` is "skip".
        ValueError: If the queries have another width than the rows, or `labels` or `where` has the
            wrong shape.
        TypeError: If the labels are not integers, or the queries or the table do not hold floats.

    Examples:
        >>> import jembed, jax.numpy as jnp
        >>> table = jnp.array([[1.0, 0.0], [0.0, 1.0], [1.0, 1.0]])
        >>> queries = jnp.array([[2.0, 0.0], [0.0, 2.0]])
        >>> losses = jembed.softmax_cross_entropy(queries, table, [0, -100], padding_id=-100)
        >>> [round(loss, 3) for loss in losses.tolist()]
        [0.759, 0.0]
    """
    table, location = located(
        table, padding_id, out_of_range, max_norm, name, implementation, placement
    )
    return full_losses(table, location, queries, labels, where)


def full_losses(table: Any, location: Location, queries: Any, labels: Any, where: Any) -> Array:
    """`softmax_cross_entropy`, for a checked table."""
    queries = as_queries(queries, table.shape[1], location.policy.table_name)
    labels = as_labels(labels, where, queries, location)
    if labels.size == 0:
        return jnp.zeros(labels.shape, score_dtype(queries, table))
    shares_array = location.window.num_rows < table.shape[0]
    return over_shards(_on_device, (shares_array,), table, location, queries, labels)


def _on_device(rows: LocalRows, queries: Array, labels: Array, _: None, shares: bool) -> Array:
    counts = labels != NO_ROW
    # Two bfloat16 factors are multiplied as they are. float16 would lose small probabilities.
    if not queries.dtype == rows.array.dtype == jnp.bfloat16:
        queries = queries.astype(score_dtype(queries, rows.array))
    queries = jnp.where(counts[:, None], queries, 0)
    targets = rows.like_scores(rows.positions_of(labels))
    losses = _losses(shares, tracks_varying_axes(), rows, queries, targets)
    return jnp.where(counts, losses, 0)


def _block_starts(rows: LocalRows, size: int) -> Array:
    return lax.iota(np.int32, math.ceil(rows.count / size)) * size


def _logits(rows: LocalRows, queries: Array, values: Array, counts: Array) -> Array:
    products = jnp.inner(queries, values, preferred_element_type=score_dtype(queries, values))
    return jnp.where(counts[None], rows.over_columns(products), -jnp.inf)


def _forward(
    shares: bool, is_checked: bool, rows: LocalRows, queries: Array, targets: Array
) -> tuple[Array, tuple]:
    """`targets` are the positions of the labels, or NO_ROW for those on other shards."""
    size, dtype = rows.block_size(len(queries)), score_dtype(queries, rows.array)

    def add_block(sums: tuple[Array, Array, Array], start: Array) -> tuple[tuple, None]:
        peak, total, right = sums
        positions = start + lax.iota(np.int32, size)
        values = rows.limited(rows.stored(positions, queries.dtype))
        logits = _logits(rows, queries, values, rows.ids(positions) != NO_ROW)
        new_peak = jnp.maximum(peak, logits.max(axis=1))
        total = total * jnp.exp(peak - new_peak) + jnp.exp(logits - new_peak[:, None]).sum(axis=1)
        own = jnp.take_along_axis(logits, (targets - start)[:, None], axis=1, mode="clip")[:, 0]
        is_here = (targets >= start) & (targets - start < size)
        return (new_peak, total, jnp.where(is_here, own, right)), None

    zeros = jnp.zeros(len(queries), dtype)
    nothing = rows.like_scores((zeros + jnp.finfo(dtype).min, zeros, zeros))
    (peak, total, right), _ = lax.scan(add_block, nothing, _block_starts(rows, size))
    if axes := rows.row_axes:
        own_peak, peak = peak, lax.pmax(peak, axes)
        total, right = lax.psum((total * jnp.exp(own_peak - peak), right), axes)
    return (peak - right) + jnp.log(total), (rows, queries, targets, peak, total)


def _backward(shares: bool, is_checked: bool, saved: tuple, cotangent: Array) -> tuple:
    rows, queries, targets, peak, total = saved
    size, dtype = rows.block_size(len(queries)), peak.dtype
    if not is_checked and (axes := rows.row_axes + rows.column_axes):
        cotangent = lax.psum(cotangent, axes)  # Such a shard_map has divided it among the shards.
    # The total is 0 only if no row is a candidate, and then every label is masked.
    factors = cotangent / jnp.where(total == 0, 1, total)
    trains_table = value_of(rows.array).codec is None
    # On a CPU, XLA may cast a whole 16-bit float array to write a part of it.
    bits = np.dtype(f"u{rows.array.dtype.itemsize}") if rows.array.dtype.itemsize == 2 else None

    def add_block(gradients: tuple[Array, Any], start: Array) -> tuple[tuple, None]:
        of_queries, of_rows = gradients
        # The last block is moved back to fit. It goes first, so its overlap is then overwritten.
        positions = jnp.minimum(start, rows.count - size) + lax.iota(np.int32, size)
        counts = (rows.ids(positions) != NO_ROW) & (positions >= start)
        stored = jnp.where(counts[:, None], rows.stored(positions, queries.dtype), 0)
        values, through_limit = jax.vjp(rows.limited, stored.astype(dtype))
        values = values.astype(queries.dtype)
        logits = _logits(rows, queries, values, counts)
        is_label = (targets[:, None] == positions[None]) & counts[None]
        slopes = jnp.exp(logits - peak[:, None]) * factors[:, None]
        slopes = (slopes - jnp.where(is_label, cotangent[:, None], 0)).astype(queries.dtype)
        of_queries += jnp.matmul(slopes, values, preferred_element_type=dtype)
        if trains_table:
            (own,) = through_limit(
                jnp.einsum("qr,qd->rd", slopes, queries, preferred_element_type=dtype)
            )
            own = jnp.where(counts[:, None], own, 0).astype(rows.array.dtype)
            own = own if bits is None else lax.bitcast_convert_type(own, bits)
            of_rows = lax.dynamic_update_slice_in_dim(of_rows, own, positions[0], axis=0)
        return (of_queries, of_rows), None

    shape = rows.count, rows.array.shape[1]
    zeros = (
        jnp.zeros(queries.shape, dtype),
        jnp.zeros(shape, bits or rows.array.dtype) if trains_table else None,
    )
    (of_queries, of_rows), _ = lax.scan(
        add_block, vary_alike(zeros, queries), _block_starts(rows, size), reverse=True
    )
    if trains_table:
        of_rows = of_rows if bits is None else lax.bitcast_convert_type(of_rows, rows.array.dtype)
        of_rows = _within_array(rows, of_rows) if shares else of_rows
    of_rows = jax.tree.map(lambda _: of_rows, rows) if trains_table else None
    return of_rows, of_queries.astype(queries.dtype), None


def _within_array(rows: LocalRows, gradient: Array) -> Array:
    """As a lookup's gradient, which `jembed.grad` keeps sparse: the other tables take no step."""
    positions = lax.iota(np.int32, rows.count)
    targets = jnp.where(rows.ids(positions) == NO_ROW, NO_ROW, rows.places(positions))
    return scatter(
        vary_alike(Entries(targets, positions, gradient)),
        num_rows=rows.array.shape[0], dtype=gradient.dtype, into="rows", of_table=True,
        implementation=rows.location.implementation, route=None,
    )  # fmt: skip


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _losses(shares: bool, is_checked: bool, rows: LocalRows, queries: Array, targets: Array) -> Any:
    return _forward(shares, is_checked, rows, queries, targets)[0]


_losses.defvjp(_forward, _backward)
