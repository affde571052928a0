"""The "xla" implementation: the readable statement of what the other kernels compute."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jembed._core._codecs import decode
from jembed._core._entries import interleave_features, shift
from jembed._core._kernel_types import (
    ASSIGN,
    AVERAGES,
    NO_ROW,
    Buckets,
    Codec,
    Entries,
    IdPolicy,
    Pooled,
    Reduction,
    RowRule,
    RowState,
    Scalars,
    Window,
    sum_dtype,
)
from jembed._core._rounding import round_stochastically
from jembed._ids._bad_ids import sanitize_each, sanitize_ids
from jembed._kernels._averages import average
from jembed._kernels._segment_sums import sum_segments


def take(array: Array, rows: Any) -> Array:
    """`array[rows]`, with zeros for NO_ROW."""
    return array.at[rows].get(mode="fill", fill_value=0, wrap_negative_indices=False)


def put(array: Array, rows: Any, values: Array) -> Array:
    """Sets the distinct `rows` of `array`, and passes over NO_ROW."""
    return array.at[rows].set(values.astype(array.dtype), mode="drop", wrap_negative_indices=False)


def _index_of_rows(table: Array, rows: Array, width: int) -> tuple[Array, ...]:
    """The index of `table.reshape(-1, width)[rows]`. XLA would copy a table that is reshaped."""
    index, axis = [rows], 1
    while math.prod(table.shape[axis:]) != width:
        axis += 1
    for size in reversed(table.shape[1:axis]):
        index[:1] = jnp.divmod(index[0], size)
    return tuple(index)


def take_rows(table: Array, rows: Array, width: int) -> Array:
    """`take` from a table of any rank, seen as rows of `width`."""
    return take(table, _index_of_rows(table, rows, width)).reshape(rows.size, width)


def put_rows(table: Array, rows: Array, values: Array) -> Array:
    index = _index_of_rows(table, rows, values.shape[1])
    return put(table, index, values.reshape(rows.size, *table.shape[len(index) :]))


def bag_of_each_id(offsets: Array, num_ids: int) -> Array:
    """Spare ids, past the last of the screened `offsets`, get a bag past the last."""
    bags_ending_here = jnp.zeros(num_ids, np.int32).at[offsets[1:]].add(1, mode="drop")
    return jnp.cumsum(bags_ending_here, dtype=np.int32)


def count_rows(rows: Array, offsets: Array | None, bag_size: int | None = None) -> Array:
    """How many of each bag's screened `rows` are not NO_ROW."""
    present = (rows != NO_ROW).astype(np.int32)
    if offsets is None:
        return present
    if bag_size:
        return present.reshape(-1, bag_size).sum(axis=1, dtype=np.int32)
    return jnp.diff(jnp.pad(jnp.cumsum(present, dtype=np.int32), (1, 0))[offsets])


def locate(
    ids: Array, offsets: Array | None, *, policy: IdPolicy, bag_size: int | None = None
) -> tuple[Array, Array]:
    rows, offsets = sanitize_ids(ids, offsets, policy)
    if offsets is None:
        return rows, lax.iota(np.int32, rows.size)
    return rows, bag_of_each_id(offsets, rows.size)


def pool(
    table: Array,
    ids: Array,
    offsets: Array | None,
    weights: Array | None,
    *,
    policy: IdPolicy,
    reduction: Reduction,
    dtype: np.dtype,
    codec: Codec | None = None,
    features: int = 1,
    bag_size: int | None = None,
) -> Pooled:
    if reduction in AVERAGES:
        return average(
            functools.partial(pool, codec=codec), pool, locate, table, ids, offsets, weights,
            policy=policy, reduction=reduction, dtype=dtype, features=features,
        )  # fmt: skip
    rows, offsets = sanitize_ids(ids, offsets, policy)
    counts = count_rows(rows, offsets)
    values = take(table, rows) if codec is None else decode(take(table, rows), codec)
    if offsets is None:
        return Pooled(values.astype(dtype), counts, None)

    values = values.astype(sum_dtype(values.dtype))
    if weights is not None:
        values *= weights[:, None]
    bags = bag_of_each_id(offsets, rows.size)
    if reduction == "sum":
        sums = sum_segments(values, bags, rows != NO_ROW, counts.size)
        return interleave_features(Pooled(sums.astype(dtype), counts, None), features)

    shape, bags = (counts.size, values.shape[1]), jnp.where(rows == NO_ROW, counts.size, bags)
    # XLA may compute the values twice, once with a fused multiply-add, and then none might equal
    # the largest. It does so in spite of an optimization_barrier, but not through a scatter.
    places = jnp.where(rows == NO_ROW, NO_ROW, lax.iota(np.int32, rows.size))
    values = put(jnp.zeros_like(values), places, values)
    largest = jnp.full(shape, -jnp.inf, values.dtype).at[bags].max(values, mode="drop")
    wins = (values == take(largest, bags)) | jnp.isnan(values)
    positions = jnp.where(wins, lax.broadcasted_iota(np.int32, values.shape, 0), rows.size)
    argmax = jnp.full(shape, rows.size, np.int32).at[bags].min(positions, mode="drop")
    filled = (counts > 0)[:, None]
    largest, argmax = jnp.where(filled, largest, 0), jnp.where(filled, argmax, -1)
    return interleave_features(Pooled(largest.astype(dtype), counts, argmax), features)


def gather_each(
    tables: Sequence[Array], ids: Sequence[Array], *, policies: Sequence[IdPolicy]
) -> list[Array]:
    return [
        pool(table, own, None, None, policy=policy, reduction="sum", dtype=table.dtype).values
        for table, own, policy in zip(tables, ids, policies, strict=True)
    ]


def join(
    ids: Sequence[Array],
    offsets: Sequence[Array | None],
    *,
    policies: Sequence[IdPolicy],
    first_rows: Sequence[int],
) -> tuple[Array, Array]:
    screened = sanitize_each([own.reshape(-1) for own in ids], offsets, policies)
    rows, starts, size = [], [], jnp.zeros((), np.int32)
    for own, (own_rows, safe), first_row in zip(ids, screened, first_rows, strict=True):
        rows.append(jnp.where(own_rows == NO_ROW, own_rows, own_rows + first_row))
        starts.append(
            size + (lax.iota(np.int32, own.shape[0]) * own.shape[1] if own.ndim == 2 else safe[:-1])
        )
        size += jnp.asarray(own.size, np.int32)
    return jnp.concatenate(rows), jnp.concatenate([*starts, size[None]])


def sort(keys: Array) -> tuple[Array, Array]:
    ascending, order = lax.sort((keys, lax.iota(np.int32, keys.size)), num_keys=1)
    return ascending, order


def rank_rows(rows: Array, num_rows: int, sort: Callable = sort) -> tuple[Array, Array, Array]:
    """`sort`, with `num_rows` for what is no row, and how many distinct keys are less than each."""
    keys, order = sort(jnp.where((rows >= 0) & (rows < num_rows), rows, num_rows))
    return keys, order, jnp.cumsum(jnp.diff(keys, prepend=keys[:1]) != 0, dtype=np.int32)


def deal(
    rows: Array, *, num_owners: int, rows_each: int, bucket_size: int, sort: Callable = sort
) -> Buckets:
    keys, order, ranks = rank_rows(rows, num_owners * rows_each, sort)
    firsts = rows_each * lax.iota(np.int32, num_owners + 1)
    starts = jnp.searchsorted(keys, firsts).astype(np.int32)
    first_ranks, owners = take(ranks, starts), keys // rows_each
    turns = ranks - first_ranks[owners]
    slots = jnp.where(
        (owners < num_owners) & (turns < bucket_size), owners * bucket_size + turns, NO_ROW
    )

    # A bucket has one more column here, for the first row that does not fit.
    ends = jnp.broadcast_to(starts[1:, None], (num_owners, bucket_size + 1))
    positions = ends.at[owners, turns].min(lax.iota(np.int32, rows.size), mode="drop")
    places = jnp.where(positions < ends, take(keys, positions) - firsts[:-1, None], NO_ROW)
    return Buckets(
        places[:, :-1].reshape(-1),
        jnp.where(places[:, -1] == NO_ROW, rows_each, places[:, -1]),
        put(jnp.empty_like(slots), order, slots),
        order,
        jnp.append(positions[:, :-1], positions[-1, -1]),
    )


def dots(table: Array, rows: Array, by_bag: Array, bags: Array, argmax: Array | None) -> Array:
    return dots_of_rows(
        take(table, rows), (rows >= 0) & (rows < table.shape[0]), by_bag, bags, argmax
    )


def dots_of_rows(
    values: Array, is_row: Array, by_bag: Array, bags: Array, argmax: Array | None
) -> Array:
    """`dots`, from the rows themselves."""
    products = values.astype(by_bag.dtype) * take(by_bag, bags)
    if argmax is not None:
        positions = jnp.arange(bags.size, dtype=np.int32)[:, None]
        products = jnp.where(take(argmax, bags) == positions, products, 0)
    return jnp.where(is_row & (bags >= 0) & (bags < by_bag.shape[0]), products.sum(axis=1), 0)


def coalesce(entries: Entries, *, num_rows: int) -> tuple[Array, Array]:
    has_source = (entries.sources >= 0) & (entries.sources < entries.values.shape[0])
    targets, order, run = rank_rows(jnp.where(has_source, entries.targets, NO_ROW), num_rows)
    sources = entries.sources[order]
    values = take(entries.values, sources).astype(sum_dtype(entries.values.dtype))
    if entries.weights is not None:
        values *= entries.weights[order][:, None]
    if entries.argmax is not None:
        values = jnp.where(take(entries.argmax, sources) == order[:, None], values, 0)

    size = min(targets.size, num_rows)
    run = jnp.where(targets < num_rows, run, size)
    rows = jnp.full(size, NO_ROW, np.int32).at[run].set(targets, mode="drop")
    return rows, sum_segments(values, run, targets < num_rows, size)


def scatter(entries: Entries, *, num_rows: int, dtype: np.dtype) -> Array:
    rows, sums = coalesce(entries, num_rows=num_rows)
    return put(jnp.zeros((num_rows, sums.shape[1]), dtype), rows, sums)


def narrow(values: Array, dtype: np.dtype, rows: Array, seed: Array | None) -> Array:
    """Rounds the new [n, D] `values` of a table's `rows` to its dtype."""
    if seed is None:
        return values.astype(dtype)
    columns = lax.broadcasted_iota(np.uint32, values.shape, 1)
    return round_stochastically(values, dtype, seed, rows.astype(np.uint32)[:, None], columns)


def step_rows(
    values: Array,
    slots: RowState,
    grads: Array,
    rows: Array,
    scalars: Scalars,
    seed: Array | None,
    rule: RowRule,
) -> tuple[Array, RowState]:
    """Runs `rule` on [n, D] `values` and their slots, which are the table's `rows`."""

    def row_mean(values: Array) -> Array:
        mean = jnp.mean(values, axis=-1, keepdims=True)
        return lax.pmean(mean, rule.mean_axes) if rule.mean_axes else mean

    dtype = sum_dtype(values.dtype)
    stepped, stepped_slots = rule.step(
        values.astype(dtype),
        grads.astype(dtype),
        tuple(slot[:, None] if slot.ndim == 1 else slot for slot in slots),
        scalars,
        row_mean,
    )
    return narrow(stepped, values.dtype, rows, seed), tuple(
        new.reshape(old.shape).astype(old.dtype)
        for new, old in zip(stepped_slots, slots, strict=True)
    )


def update(
    table: Array,
    slots: RowState,
    entries: Entries,
    scalars: Scalars,
    seed: Array | None,
    *,
    rule: RowRule,
    window: Window,
    tags: Array | None = None,
    coalesce: Callable[..., tuple[Array, Array]] = coalesce,
    take_rows: Callable[[Array, Array, int], Array] = take_rows,
    put_rows: Callable[[Array, Array, Array], Array] = put_rows,
) -> tuple[Array, RowState]:
    """Another implementation may bring its own parts, for a rule that it cannot fuse."""
    if rule is ASSIGN:  # A sum would lose a zero's sign and the subnormals.
        rows = shift(entries.targets, window.first_row, window.num_rows)
        return put_rows(table, rows, entries.values), slots
    rows, grads = coalesce(entries, num_rows=window.num_rows)
    table_rows = jnp.where(rows == NO_ROW, NO_ROW, rows + window.first_row)
    values = take_rows(table, table_rows, grads.shape[1])
    widths = [1 if slot.size == window.num_rows else grads.shape[1] for slot in slots]
    row_slots = tuple(take_rows(slot, rows, n) for slot, n in zip(slots, widths, strict=True))
    row_tags = rows if tags is None else take(tags, rows)
    values, row_slots = step_rows(values, row_slots, grads, row_tags, scalars, seed, rule)
    return put_rows(table, table_rows, values), tuple(
        put_rows(slot, rows, new) for slot, new in zip(slots, row_slots, strict=True)
    )
