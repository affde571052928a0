"""The softmax loss over the rows that one device has, a block of logits at a time.

The forward pass keeps a running maximum and sum, and the backward pass computes each block's logits
again, as in Wijmans et al., "Cut Your Losses in Large-Vocabulary Language Models" (2024).
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jembed._core._kernel_types import NO_ROW, Entries, sum_dtype
from jembed._core._values import value_of
from jembed._core._varying import vary_alike
from jembed._primitives._lookup_primitives import scatter
from jembed._scoring._local_rows import LocalRows
from jembed.sharding._mapping import tracks_varying_axes

_NARROWEST_TO_KEEP = 128
_MOST_KEPT_BYTES = 1 << 29


class Head(NamedTuple):
    """All that is static about the loss."""

    dtype: np.dtype
    """That of the products' factors."""
    soft_cap: float | None
    z_loss: float
    smoothing: float
    shares_array: bool
    """Whether the array holds other tables too."""
    is_checked: bool = True
    """Whether the enclosing shard_map tracks what arrays vary along."""

    def factor(self, array: Array) -> Array:
        """bfloat16 is multiplied as it is. float16 would lose small probabilities."""
        array = array.astype(self.dtype)
        return array if self.dtype == jnp.bfloat16 else array.astype(sum_dtype(self.dtype))


class _Block(NamedTuple):
    positions: Array
    counts: Array
    """Which of them are candidates, and in no other block."""
    values: Array
    through_limit: Callable


def losses_on_device(rows: LocalRows, queries: Array, labels: Array, _: None, head: Head) -> Array:
    counts, bias = labels != NO_ROW, None
    queries = jnp.where(counts[:, None], head.factor(queries), 0)
    if rows.bias is not None:
        bias = rows.like_scores(rows.bias_at(lax.iota(np.int32, rows.count), sum_dtype(head.dtype)))
    targets = rows.like_scores(rows.positions_of(labels))
    head = head._replace(is_checked=tracks_varying_axes())
    losses = _losses(head, dataclasses.replace(rows, bias=None), queries, bias, targets)
    return jnp.where(counts, losses, 0)


def _block_starts(rows: LocalRows, size: int) -> Array:
    return lax.iota(np.int32, math.ceil(rows.count / size)) * size


def _block(head: Head, rows: LocalRows, start: Array, size: int) -> _Block:
    """The last one is moved back to fit."""
    positions = jnp.minimum(start, rows.count - size) + lax.iota(np.int32, size)
    counts = (rows.ids(positions) != NO_ROW) & (positions >= start)
    stored = jnp.where(counts[:, None], rows.stored(positions, head.dtype), 0)
    values, through_limit = jax.vjp(rows.limited, stored.astype(sum_dtype(head.dtype)))
    return _Block(positions, counts, head.factor(values), through_limit)


def _logits(head: Head, rows: LocalRows, queries: Array, bias: Any, block: _Block) -> Array:
    """Also where there is no candidate."""
    products = jnp.inner(queries, block.values, preferred_element_type=sum_dtype(head.dtype))
    scores = rows.over_columns(products)
    if bias is not None:
        scores += lax.dynamic_slice_in_dim(bias, block.positions[0], len(block.positions))[None]
    return scores if head.soft_cap is None else head.soft_cap * jnp.tanh(scores / head.soft_cap)


def _num_candidates(rows: LocalRows) -> int:
    num_rows, padding_id = rows.location.window.num_rows, rows.location.policy.padding_id
    return max(num_rows - (padding_id is not None and 0 <= padding_id < num_rows), 1)


def _keeps_logits(head: Head, rows: LocalRows, queries: Array) -> bool:
    """A CPU reads the logits of wide rows much faster than it computes them again."""
    size = len(queries) * rows.count * sum_dtype(head.dtype).itemsize
    is_wide = queries.shape[1] >= _NARROWEST_TO_KEEP
    return jax.default_backend() == "cpu" and is_wide and size <= _MOST_KEPT_BYTES


def _forward(
    head: Head, rows: LocalRows, queries: Array, bias: Any, targets: Array
) -> tuple[Array, tuple]:
    """`bias` is by position. `targets` are the labels' positions, or NO_ROW on other shards."""
    size, dtype = rows.block_size(len(queries)), sum_dtype(head.dtype)

    def add_block(sums: tuple, start: Array) -> tuple[tuple, Any]:
        peak, total, right, mean = sums
        block = _block(head, rows, start, size)
        unmasked = _logits(head, rows, queries, bias, block)
        logits = jnp.where(block.counts[None], unmasked, -jnp.inf)
        new_peak = jnp.maximum(peak, logits.max(axis=1))
        total = total * jnp.exp(peak - new_peak) + jnp.exp(logits - new_peak[:, None]).sum(axis=1)
        columns = (targets - block.positions[0])[:, None]
        own = jnp.take_along_axis(unmasked, columns, axis=1, mode="clip")[:, 0]
        right = jnp.where((targets >= start) & (targets - start < size), own, right)
        if head.smoothing:
            mean += jnp.where(block.counts[None], unmasked, 0).sum(axis=1) / _num_candidates(rows)
        return (new_peak, total, right, mean), unmasked if keeps else None

    zeros, keeps = jnp.zeros(len(queries), dtype), _keeps_logits(head, rows, queries)
    nothing = rows.like_scores((zeros + jnp.finfo(dtype).min, zeros, zeros, zeros))
    (peak, total, right, mean), kept = lax.scan(add_block, nothing, _block_starts(rows, size))
    if axes := rows.row_axes:
        own_peak, peak = peak, lax.pmax(peak, axes)
        total, right, mean = lax.psum((total * jnp.exp(own_peak - peak), right, mean), axes)
    # The total is 0 only if no row is a candidate, and then every label is masked.
    total = jnp.where(total == 0, 1, total)
    losses = peak - right
    if head.smoothing:
        losses = (1 - head.smoothing) * losses + head.smoothing * (peak - mean)
    losses += jnp.log(total)
    if head.z_loss:
        losses += head.z_loss * jnp.square(peak + jnp.log(total))
    return losses, (rows, queries, bias, targets, peak, total, kept)


def _backward(head: Head, saved: tuple, cotangent: Array) -> tuple:
    rows, queries, bias, targets, peak, total, kept = saved
    size, dtype = rows.block_size(len(queries)), peak.dtype
    if not head.is_checked and (axes := rows.row_axes + rows.column_axes):
        cotangent = lax.psum(cotangent, axes)  # Such a shard_map has divided it among the shards.
    factors = cotangent / total
    if head.z_loss:
        factors += 2 * head.z_loss * factors * (peak + jnp.log(total))
    trains_table = value_of(rows.array).codec is None
    # On a CPU, XLA may cast a whole 16-bit float array to write a part of it.
    bits = np.dtype(f"u{rows.array.dtype.itemsize}") if rows.array.dtype.itemsize == 2 else None

    def slopes_of(logits: Array, block: _Block) -> Array:
        """The gradient of the scores."""
        slopes = jnp.exp(logits - peak[:, None]) * factors[:, None]
        is_label = targets[:, None] == block.positions[None]
        slopes -= jnp.where(is_label, (1 - head.smoothing) * cotangent[:, None], 0)
        if head.smoothing:
            slopes -= head.smoothing / _num_candidates(rows) * cotangent[:, None]
        if head.soft_cap is not None:
            slopes *= 1 - jnp.square(logits / head.soft_cap)
        return jnp.where(block.counts[None], slopes, 0)

    def add_block(gradients: tuple, step: tuple[Array, Any]) -> tuple[tuple, None]:
        (of_queries, of_rows, of_bias), (start, logits) = gradients, step
        block = _block(head, rows, start, size)
        logits = _logits(head, rows, queries, bias, block) if logits is None else logits
        slopes, first = slopes_of(logits, block), block.positions[0]
        if bias is not None:
            of_bias = lax.dynamic_update_slice_in_dim(of_bias, slopes.sum(axis=0), first, axis=0)
        slopes = slopes.astype(queries.dtype)
        of_queries += jnp.matmul(slopes, block.values, preferred_element_type=dtype)
        if trains_table:
            (own,) = block.through_limit(
                jnp.einsum("qr,qd->rd", slopes, queries, preferred_element_type=dtype)
            )
            own = jnp.where(block.counts[:, None], own, 0).astype(rows.array.dtype)
            own = own if bits is None else lax.bitcast_convert_type(own, bits)
            of_rows = lax.dynamic_update_slice_in_dim(of_rows, own, first, axis=0)
        return (of_queries, of_rows, of_bias), None

    shape = rows.count, rows.array.shape[1]
    zeros = (
        jnp.zeros(queries.shape, dtype),
        jnp.zeros(shape, bits or rows.array.dtype) if trains_table else None,
    )
    no_bias = None if bias is None else rows.like_scores(jnp.zeros(rows.count, dtype))
    # The last block goes first, so that what it overlaps is then overwritten.
    (of_queries, of_rows, of_bias), _ = lax.scan(
        add_block,
        (*vary_alike(zeros, queries), no_bias),
        (_block_starts(rows, size), kept),
        reverse=True,
    )
    if bias is not None and not head.is_checked and rows.column_axes:
        of_bias /= lax.axis_size(rows.column_axes)  # Each has all of it, and they will be summed.
    if trains_table:
        of_rows = of_rows if bits is None else lax.bitcast_convert_type(of_rows, rows.array.dtype)
        of_rows = _within_array(rows, of_rows) if head.shares_array else of_rows
    of_rows = jax.tree.map(lambda _: of_rows, rows) if trains_table else None
    return of_rows, of_queries.astype(queries.dtype), of_bias, None


def _within_array(rows: LocalRows, gradient: Array) -> Array:
    """As a lookup's gradient, which `jembed.grad` keeps sparse: the other tables take no step."""
    positions = lax.iota(np.int32, rows.count)
    targets = jnp.where(rows.ids(positions) == NO_ROW, NO_ROW, rows.places(positions))
    return scatter(
        vary_alike(Entries(targets, positions, gradient)),
        num_rows=rows.array.shape[0], dtype=gradient.dtype, into="rows", of_table=True,
        implementation=rows.location.implementation, route=None,
    )  # fmt: skip


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _losses(head: Head, rows: LocalRows, queries: Array, bias: Any, targets: Array) -> Any:
    return _forward(head, rows, queries, bias, targets)[0]


_losses.defvjp(_forward, _backward)
