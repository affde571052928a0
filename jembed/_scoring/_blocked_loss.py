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
from jembed._kernels._implementations import xla_copies_to_write
from jembed._primitives._lookup_primitives import scatter
from jembed._scoring._local_rows import LocalRows
from jembed.sharding._mapping import tracks_varying_axes

_MOST_QUERIES_PER_TILE = 2048
"""The backward pass adds to a tile's gradient for each block, so small tiles allow long blocks."""
_NARROWEST_TO_KEEP = 256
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


class _Targets(NamedTuple):
    positions: Array
    """Those of the labels, or NO_ROW for one on another shard."""
    counts: Array
    """False for a masked query, which may hold anything."""


class _Block(NamedTuple):
    positions: Array
    counts: Array
    """Which of them are candidates, and in no other block."""
    values: Array
    through_limit: Callable


def losses_on_device(rows: LocalRows, queries: Array, labels: Array, _: None, head: Head) -> Array:
    counts, bias = labels != NO_ROW, None
    if rows.bias is not None:
        bias = rows.like_scores(rows.bias_at(lax.iota(np.int32, rows.count), sum_dtype(head.dtype)))
    targets = rows.like_scores(_Targets(rows.positions_of(labels), counts))
    head = head._replace(is_checked=tracks_varying_axes())
    losses = _losses(
        head, dataclasses.replace(rows, bias=None), head.factor(queries), bias, targets
    )
    return jnp.where(counts, losses, 0)


def _starts(count: int, size: int) -> Array:
    return lax.iota(np.int32, math.ceil(count / size)) * size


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
    head: Head, rows: LocalRows, queries: Array, bias: Any, targets: _Targets
) -> tuple[Array, tuple]:
    """`bias` is by position."""
    size, dtype, labels = rows.block_size(len(queries)), sum_dtype(head.dtype), targets.positions

    def add_block(sums: tuple, start: Array) -> tuple[tuple, Any]:
        peak, total, right, mean = sums
        block = _block(head, rows, start, size)
        unmasked = _logits(head, rows, queries, bias, block)
        logits = jnp.where(block.counts[None], unmasked, -jnp.inf)
        new_peak = jnp.maximum(peak, logits.max(axis=1))
        total = total * jnp.exp(peak - new_peak) + jnp.exp(logits - new_peak[:, None]).sum(axis=1)
        columns = (labels - block.positions[0])[:, None]
        own = jnp.take_along_axis(unmasked, columns, axis=1, mode="clip")[:, 0]
        right = jnp.where((labels >= start) & (labels - start < size), own, right)
        if head.smoothing:
            mean += jnp.where(block.counts[None], unmasked, 0).sum(axis=1) / _num_candidates(rows)
        return (new_peak, total, right, mean), unmasked if keeps else None

    zeros, keeps = jnp.zeros(len(queries), dtype), _keeps_logits(head, rows, queries)
    nothing = rows.like_scores((zeros + jnp.finfo(dtype).min, zeros, zeros, zeros))
    (peak, total, right, mean), kept = lax.scan(add_block, nothing, _starts(rows.count, size))
    if axes := rows.row_axes:
        own_peak, peak = peak, lax.pmax(peak, axes)
        total, right, mean = lax.psum((total * jnp.exp(own_peak - peak), right, mean), axes)
    losses = peak - right
    if head.smoothing:
        losses = (1 - head.smoothing) * losses + head.smoothing * (peak - mean)
    losses += jnp.log(total)
    if head.z_loss:
        losses += head.z_loss * jnp.square(peak + jnp.log(total))
    return losses, (rows, queries, bias, targets, peak, total, kept)


def _slopes(head: Head, rows: LocalRows, logits: Array, block: _Block, *of_queries: Array) -> Array:
    """The gradient of the scores."""
    labels, counts, peak, total, cotangent = (each[:, None] for each in of_queries)
    factors = cotangent / total
    if head.z_loss:
        factors += 2 * head.z_loss * factors * (peak + jnp.log(total))
    slopes = jnp.exp(logits - peak) * factors
    slopes -= jnp.where(labels == block.positions[None], (1 - head.smoothing) * cotangent, 0)
    if head.smoothing:
        slopes -= head.smoothing / _num_candidates(rows) * cotangent
    if head.soft_cap is not None:
        slopes *= 1 - jnp.square(logits / head.soft_cap)
    return jnp.where(counts & block.counts[None], slopes, 0)


def _block_gradients(
    head: Head, saved: tuple, cotangent: Array, block: _Block, kept: Any, of_queries: Array
) -> tuple[Array, Array, Array]:
    """`of_queries` with the block's share added, and the gradients of its values and its bias."""
    rows, queries, bias, targets, peak, total, _ = saved
    size, dtype = _tile_size(queries, kept), peak.dtype

    def add_tile(sums: tuple, start: Any) -> tuple[tuple, None]:
        of_queries, of_values, of_bias = sums
        first = jnp.minimum(start, len(queries) - size)
        own, so_far, labels, counts, *others = (
            lax.dynamic_slice_in_dim(each, first, size)
            for each in (queries, of_queries, *targets, peak, total, cotangent)
        )
        counts &= first + lax.iota(np.int32, size) >= start
        own = jnp.where(counts[:, None], own, 0)
        logits = _logits(head, rows, own, bias, block) if kept is None else kept
        slopes = _slopes(head, rows, logits, block, labels, counts, *others)
        of_bias += slopes.sum(axis=0)
        slopes = slopes.astype(queries.dtype)
        so_far += jnp.matmul(slopes, block.values, preferred_element_type=dtype)
        of_values += jnp.einsum("qr,qd->rd", slopes, own, preferred_element_type=dtype)
        return (
            lax.dynamic_update_slice_in_dim(of_queries, so_far, first, 0),
            of_values,
            of_bias,
        ), None

    of_values, of_bias = jnp.zeros(block.values.shape, dtype), jnp.zeros(len(block.values), dtype)
    sums = of_queries, vary_alike(of_values, queries), rows.like_scores(of_bias)
    if size == len(queries):
        return add_tile(sums, 0)[0]
    return lax.scan(add_tile, sums, _starts(len(queries), size))[0]


def _tile_size(queries: Array, kept: Any) -> int:
    num_tiles = math.ceil(len(queries) / _MOST_QUERIES_PER_TILE) if kept is None else 1
    return math.ceil(len(queries) / num_tiles)


def _backward(head: Head, saved: tuple, cotangent: Array) -> tuple:
    rows, queries, bias, targets, peak, _, kept = saved
    # A tile's slopes and the block's gradient are held beside the logits.
    crowd = 2 * max(_tile_size(queries, kept), queries.shape[1])
    size, dtype = rows.block_size(crowd) if kept is None else kept.shape[2], peak.dtype
    if not head.is_checked and (axes := rows.row_axes + rows.column_axes):
        cotangent = lax.psum(cotangent, axes)  # Such a shard_map has divided it among the shards.
    trains_table = value_of(rows.array).codec is None
    bits = np.dtype("u2") if xla_copies_to_write(rows.array.dtype) else None

    def add_block(gradients: tuple, step: tuple[Array, Any]) -> tuple[tuple, None]:
        (of_queries, of_rows, of_bias), (start, logits) = gradients, step
        block = _block(head, rows, start, size)
        of_queries, of_values, own_bias = _block_gradients(
            head, saved, cotangent, block, logits, of_queries
        )
        first = block.positions[0]
        if bias is not None:
            of_bias = lax.dynamic_update_slice_in_dim(of_bias, own_bias, first, axis=0)
        if trains_table:
            (own,) = block.through_limit(of_values)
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
        (_starts(rows.count, size), kept),
        reverse=True,
    )
    if bias is not None and not head.is_checked and rows.column_axes:
        of_bias /= lax.axis_size(rows.column_axes)  # Each has all of it, and they will be summed.
    if trains_table:
        of_rows = of_rows if bits is None else lax.bitcast_convert_type(of_rows, rows.array.dtype)
        of_rows = _within_array(rows, of_rows) if head.shares_array else of_rows
    of_rows = jax.tree.map(lambda _: of_rows, rows) if trains_table else None
    of_queries = jnp.where(targets.counts[:, None], of_queries, 0)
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
def _losses(head: Head, rows: LocalRows, queries: Array, bias: Any, targets: _Targets) -> Any:
    return _forward(head, rows, queries, bias, targets)[0]


_losses.defvjp(_forward, _backward)
