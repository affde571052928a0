"""The row operations as calls of the C++ handlers."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct

from jembed._core._entries import interleave_features, joined_types
from jembed._core._kernel_types import (
    AVERAGES,
    NO_ROW,
    Codec,
    Entries,
    IdPolicy,
    Pooled,
    Reduction,
    RowRule,
    RowState,
    Scalars,
    Window,
)
from jembed._kernels import _xla_kernels
from jembed._kernels._averages import average
from jembed.cpu_kernels._library import unhook_at_exit

# In the order of Rule and Settings in loops/row_loops.h.
_RULES = (
    "assign",
    "sgd",
    "momentum",
    "nesterov",
    "adagrad",
    "rowwise_adagrad",
    "adam",
    "partial_rowwise_adam",
    "lamb",
    "lars",
    "ftrl",
)
_SETTINGS = (
    "learning_rate",
    "l2",
    "weight_decay",
    "eps",
    "momentum",
    "b1",
    "b2",
    "one_minus_b1",
    "one_minus_b2",
    "correction1",
    "correction2",
    "trust_coefficient",
    "l1",
    "beta",
    "relative_gap",
    "absolute_gap",
)


def _or_empty(array: Array | None, dtype: type) -> Array:
    return jnp.zeros(0, dtype) if array is None else array


def _out_of_range(policy: IdPolicy) -> str:
    if policy.out_of_range != "skip":
        unhook_at_exit()
    return policy.out_of_range


def _policy_attributes(policy: IdPolicy) -> dict[str, Any]:
    return {
        "num_rows": np.int64(policy.num_rows),
        "has_padding": policy.padding_id is not None,
        "padding_id": np.int64(policy.padding_id or 0),
        "out_of_range": _out_of_range(policy),
        "table_name": policy.table_name,
    }


def _lines_of(policies: Sequence[IdPolicy]) -> str:
    return "".join(f"{_out_of_range(each)}\n{each.table_name}\n" for each in policies)


def _operands(entries: Entries) -> tuple[Array, ...]:
    weights, argmax = _or_empty(entries.weights, np.float32), _or_empty(entries.argmax, np.int32)
    return entries.targets, entries.sources, entries.values, weights, argmax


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
    if features > 1 and reduction == "max":
        options: Any = {"policy": policy, "reduction": reduction, "dtype": dtype, "codec": codec}
        return interleave_features(pool(table, ids, offsets, weights, **options), features)
    if codec is not None:
        codec.check(table)  # The handler tells the integer codecs by the two widths.
    width = table.shape[1] if codec is None else codec.width
    shape = (ids.size if offsets is None else offsets.size - 1, width)
    results = (
        ShapeDtypeStruct(shape, dtype),
        ShapeDtypeStruct(shape[:1], np.int32),
        ShapeDtypeStruct(shape if reduction == "max" else (0,), np.int32),
    )
    values, counts, argmax = jax.ffi.ffi_call("jembed_pool", results)(
        table,
        ids,
        _or_empty(offsets, np.int32),
        _or_empty(weights, np.float32),
        policy=_policy_attributes(policy),
        features=np.int64(features),
        **({"is_float8": True} if codec and codec.is_float else {}),
    )
    return Pooled(values, counts, argmax if reduction == "max" else None)


def gather_each(
    tables: Sequence[Array], ids: Sequence[Array], *, policies: Sequence[IdPolicy]
) -> list[Array]:
    results = [
        ShapeDtypeStruct((own.size, table.shape[1]), table.dtype)
        for table, own in zip(tables, ids, strict=True)
    ]
    call = jax.ffi.ffi_call("jembed_gather_each", results)
    return list(call(*tables, *ids, policies=_lines_of(policies)))


def locate(
    ids: Array, offsets: Array | None, *, policy: IdPolicy, bag_size: int | None = None
) -> tuple[Array, Array]:
    each = ShapeDtypeStruct(ids.shape, np.int32)
    rows, bags = jax.ffi.ffi_call("jembed_locate", (each, each))(
        ids, _or_empty(offsets, np.int32), policy=_policy_attributes(policy)
    )
    return rows, bags


def join(
    ids: Sequence[Array],
    offsets: Sequence[Array | None],
    *,
    policies: Sequence[IdPolicy],
    first_rows: Sequence[int],
) -> tuple[Array, Array]:
    numbers = [
        (policy.num_rows, policy.padding_id is not None, policy.padding_id or 0, first_row)
        for policy, first_row in zip(policies, first_rows, strict=True)
    ]
    rows, starts = jax.ffi.ffi_call("jembed_join", joined_types(ids, offsets))(
        *ids,
        *(_or_empty(own, np.int32) for own in offsets),
        numbers=np.array(numbers, np.int64).ravel(),
        policies=_lines_of(policies),
    )
    return rows, starts


def sort(keys: Array) -> tuple[Array, Array]:
    wide = keys.astype(np.int32) if keys.dtype.itemsize < 4 else keys
    results = ShapeDtypeStruct(wide.shape, wide.dtype), ShapeDtypeStruct(wide.shape, np.int32)
    ascending, order = jax.ffi.ffi_call("jembed_sort", results)(wide)
    return ascending.astype(keys.dtype), order


deal = functools.partial(_xla_kernels.deal, sort=sort)


def dots(table: Array, rows: Array, by_bag: Array, bags: Array, argmax: Array | None) -> Array:
    call = jax.ffi.ffi_call("jembed_dots", ShapeDtypeStruct(rows.shape, np.float32))
    return call(table, rows, by_bag, bags, _or_empty(argmax, np.int32))


def best_rows(
    table: Array,
    queries: Array,
    bias: Array | None,
    is_present: Array | None,
    excluded: tuple[Array, Array] | None,
    *,
    k: int,
    window: Window,
    padding_id: int | None,
    codec: Codec | None,
) -> Array:
    """Each query's k best rows of the window, in ascending order, and then NO_ROW.

    `bias` and `is_present` have an entry for each row of the window. `excluded` are queries and the
    rows that they must not get. A tie goes to the first row, and NaN and -inf are left out.
    """
    call = jax.ffi.ffi_call("jembed_best_rows", ShapeDtypeStruct((len(queries), k), np.int32))
    return call(
        table,
        queries,
        _or_empty(bias, np.float32).astype(np.float32),
        _or_empty(is_present, np.bool_),
        *(excluded or [_or_empty(None, np.int32)] * 2),
        first_row=np.int64(window.first_row),
        num_rows=np.int64(window.num_rows),
        padding_row=np.int64(NO_ROW if padding_id is None else padding_id),
        is_float8=bool(codec and codec.is_float),
    )


def random_bits(key: Array, starts: Array, width: int) -> Array:
    """Threefry's bits for `width` counters from each start on, which is two words, low first."""
    result = ShapeDtypeStruct((len(starts), width), np.uint32)
    call = jax.ffi.ffi_call("jembed_random_bits", result, vmap_method="broadcast_all")
    return call(jnp.broadcast_to(key, starts.shape), starts)


def coalesce(entries: Entries, *, num_rows: int) -> tuple[Array, Array]:
    shape = (min(entries.targets.size, num_rows), entries.values.shape[1])
    results = (ShapeDtypeStruct(shape[:1], np.int32), ShapeDtypeStruct(shape, np.float32))
    rows, sums = jax.ffi.ffi_call("jembed_coalesce", results)(
        *_operands(entries), num_rows=np.int64(num_rows)
    )
    return rows, sums


def scatter(entries: Entries, *, num_rows: int, dtype: np.dtype) -> Array:
    dense = ShapeDtypeStruct((num_rows, entries.values.shape[1]), dtype)
    return jax.ffi.ffi_call("jembed_scatter", dense)(*_operands(entries))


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
) -> tuple[Array, RowState]:
    if rule.fused_name is None:
        return _xla_kernels.update(
            table,
            slots,
            entries,
            scalars,
            seed,
            rule=rule,
            window=window,
            tags=tags,
            coalesce=coalesce,
            take_rows=_take_rows,
            put_rows=_put_rows,
        )
    settings = jnp.stack([scalars.get(name, np.float32(0)) for name in _SETTINGS])
    inputs = (*_operands(entries), settings, _or_empty(seed, np.uint32), _or_empty(tags, np.uint32))
    arrays = (table, *slots)
    table, *new_slots = jax.ffi.ffi_call(
        "jembed_update",
        [ShapeDtypeStruct(array.shape, array.dtype) for array in arrays],
        input_output_aliases={len(inputs) + i: i for i in range(len(arrays))},
    )(
        *inputs,
        *arrays,
        rule=np.int32(_RULES.index(rule.fused_name)),
        first_row=np.int64(window.first_row),
        num_rows=np.int64(window.num_rows),
    )
    return table, tuple(new_slots)


def _take_rows(table: Array, rows: Array, width: int) -> Array:
    results = (
        ShapeDtypeStruct((rows.size, width), table.dtype),
        *[ShapeDtypeStruct((0,), np.int32)] * 2,
    )
    unused = jnp.zeros(0, np.int32), jnp.zeros(0, np.float32)
    attributes = {
        "policy": _policy_attributes(IdPolicy(table.size // width)),
        "features": np.int64(1),
    }
    return jax.ffi.ffi_call("jembed_pool", results)(table, rows, *unused, **attributes)[0]


def _put_rows(table: Array, rows: Array, values: Array) -> Array:
    result = ShapeDtypeStruct(table.shape, table.dtype)
    put = jax.ffi.ffi_call("jembed_put", result, input_output_aliases={0: 0})
    return put(table, rows, values.astype(table.dtype))


def exchange(
    arrays: Sequence[Array],
    starts: Array,
    leaving: Array,
    headers: Array,
    arriving: Array,
    records: Array,
    tags: Array,
) -> tuple[Array, list[Array]]:
    """Returns the records of the `leaving` slots, and the arrays with `records` in `arriving`.

    `starts` is [2, caches + 1], and says where each cache's part of those two lists starts.
    """
    inputs = starts, leaving, headers, arriving, records, tags
    taken, *results = jax.ffi.ffi_call(
        "jembed_exchange",
        [
            ShapeDtypeStruct((leaving.size, records.shape[1]), np.uint32),
            *(ShapeDtypeStruct(array.shape, array.dtype) for array in arrays),
        ],
        input_output_aliases={len(inputs) + i: 1 + i for i in range(len(arrays))},
    )(*inputs, *arrays)
    return taken, results
