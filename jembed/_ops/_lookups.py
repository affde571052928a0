"""The lookup functions."""

import dataclasses
import math
from typing import Any, get_args

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from jembed._core._arguments import Mode, check_choice, id_policy, result_dtype, table_name_of
from jembed._core._inputs import as_array, as_integers, as_weights
from jembed._core._kernel_types import OutOfRange
from jembed._core._values import is_table_value
from jembed._ids._bags import Bags, Numbers
from jembed._ids._checking import check_batch
from jembed._ids._parts import has_parts, unchecked_bags
from jembed._kernels import _implementations
from jembed._kernels._implementations import Implementation
from jembed._ops._pooling import Lookup, without_parts
from jembed._tables._placement import Placement, chosen, placed
from jembed._tables._table import as_max_norm
from jembed.sharding._batches import dimensions_of, over_batch, over_parts
from jembed.sharding._mapping import as_matrix, open_mesh_of
from jembed.sharding._shard import Shard
from jembed.sharding._sharded_table import (
    ShardedTable,
    check_stored,
    is_sharded,
    layout_of,
    maybe_sharded,
)


def embedding(
    table: ArrayLike | ShardedTable,
    ids: Bags | Numbers,
    *,
    padding_id: int | None = None,
    out_of_range: OutOfRange = "warn",
    dtype: DTypeLike | None = None,
    name: str | None = None,
    implementation: Implementation | None = None,
    placement: Placement | None = None,
    max_norm: float | None = None,
) -> Array:
    """Looks up one row of a table for each id.

    It works under `jit`, `vmap` and `jax.grad`. Under `jembed.grad`, the table's gradient is
    sparse.

    Args:
        table: Float array of shape `[rows, features]`, a `QuantizedTable` or a `ShardedTable`. The
            kernels take float32, bfloat16 and float16, and float64 runs on XLA.
        ids: Integers of any shape, or `Bags`.
        padding_id: An id that gives zeros and trains no row. It need not be a row of the table.
        out_of_range: What to do about an id that is neither a row nor the padding id. With "warn"
            and "skip", a traced id counts as padding, with and without a `BadIdWarning`. With
            "error", the compiled call fails. A concrete id raises an `IndexError`, unless this is
            "skip". Negative ids never wrap around.
        dtype: The float dtype of the result. Defaults to the table's. The table itself is never
            cast.
        name: What errors and warnings call the table.
        implementation: "native", "pallas" or "xla". Defaults to the fastest on the device.
        placement: A `Placement` that says how `table` is sharded. Pass it on a mesh of Auto axes
            and inside `shard_map`, where the array's type does not have its sharding. A plain array
            is sharded into blocks of consecutive rows, as JAX does.
        max_norm: A row with a larger Euclidean norm is scaled down to this as it is read, before
            any weight. The table itself is not changed, and the gradient is that of the scaled row.

    Returns:
        Array of shape `[*ids.shape, features]`. For `Bags`, the shape is `[capacity, features]`,
        with each id's row times its weight, and zeros for the spare capacity. `pad_sequences` lays
        that out by bag.

    Raises:
        IndexError: If a concrete id is out of range, unless `out_of_range` is "skip".
        TypeError: If the ids are not integers, or the table does not hold floats.
        ValueError: If the table is not a matrix, concrete offsets are invalid, an id does not fit
            in int32 while x64 is off, or the implementation that was asked for cannot run.

    Examples:
        >>> import jembed, jax.numpy as jnp
        >>> table = jnp.array([[1.0, 2.0], [3.0, 4.0], [5.0, 6.0]])
        >>> jembed.embedding(table, [2, 0]).tolist()
        [[5.0, 6.0], [1.0, 2.0]]
        >>> jembed.embedding(table, [2, -1], padding_id=-1).tolist()
        [[5.0, 6.0], [0.0, 0.0]]
    """
    table, implementation = as_placed_table(table, placement, implementation, name)
    policy = id_policy(table.shape[0], padding_id, out_of_range, name)
    return look_up(
        table, ids, Lookup(policy, dtype, implementation, "table", as_max_norm(max_norm))
    )


def embedding_bag(
    table: ArrayLike | ShardedTable,
    bags: Bags | Numbers,
    *,
    mode: Mode = "sum",
    padding_id: int | None = None,
    out_of_range: OutOfRange = "warn",
    weights: Numbers | None = None,
    dtype: DTypeLike | None = None,
    name: str | None = None,
    implementation: Implementation | None = None,
    placement: Placement | None = None,
    max_norm: float | None = None,
) -> Array:
    """Looks up the rows of each bag of ids, and pools them into one row.

    Sums are accumulated in at least float32. Padding ids and skipped ids are not part of their bag.

    Args:
        table: Float array of shape `[rows, features]`, a `QuantizedTable` or a `ShardedTable`. The
            kernels take float32, bfloat16 and float16, and float64 runs on XLA.
        bags: `Bags`, or an integer array of shape `[..., length]` with a bag along its last axis.
        mode: How to pool a bag's rows `x` with their weights `w`. "sum" is `sum(w * x)`, "mean"
            divides that by `sum(w)`, "sqrtn" divides it by `sqrt(sum(w**2))`, and "max" takes the
            largest `w * x` in each column.
        padding_id: An id that is left out of its bag and trains no row. It need not be a row of the
            table.
        out_of_range: What to do about an id that is neither a row nor the padding id. With "warn"
            and "skip", a traced id counts as padding, with and without a `BadIdWarning`. With
            "error", the compiled call fails. A concrete id raises an `IndexError`, unless this is
            "skip". Negative ids never wrap around.
        weights: One weight for each id of an array. They default to 1. `Bags` carry their own.
        dtype: The float dtype of the result. Defaults to the table's. The table itself is never
            cast.
        name: What errors and warnings call the table.
        implementation: "native", "pallas" or "xla". Defaults to the fastest on the device.
        placement: A `Placement` that says how `table` is sharded. Pass it on a mesh of Auto axes
            and inside `shard_map`, where the array's type does not have its sharding. A plain array
            is sharded into blocks of consecutive rows, as JAX does.
        max_norm: A row with a larger Euclidean norm is scaled down to this as it is read, before
            any weight. The table itself is not changed, and the gradient is that of the scaled row.

    Returns:
        Array of shape `[num_bags, features]` for `Bags`, and `[..., features]` for an array. An
        empty bag, or one whose divisor is 0, gives zeros.

    Raises:
        IndexError: If a concrete id is out of range, unless `out_of_range` is "skip".
        TypeError: If the ids are not integers, or the table does not hold floats.
        ValueError: If `mode` is unknown, an array of ids is flat, `weights` has the wrong shape or
            comes with `Bags`, concrete offsets are invalid, or the implementation that was asked
            for cannot run.

    Examples:
        >>> import jembed, jax.numpy as jnp
        >>> table = jnp.array([[1.0, 2.0], [3.0, 4.0], [5.0, 6.0]])
        >>> bags = jembed.Bags.from_lists([[0, 1], [], [2]])
        >>> jembed.embedding_bag(table, bags, mode="mean").tolist()
        [[2.0, 3.0], [0.0, 0.0], [5.0, 6.0]]
        >>> jembed.embedding_bag(table, [[0, 1], [2, -1]], padding_id=-1).tolist()
        [[4.0, 6.0], [5.0, 6.0]]
    """
    table, implementation = as_placed_table(table, placement, implementation, name)
    policy = id_policy(table.shape[0], padding_id, out_of_range, name)
    check_choice("mode", mode, get_args(Mode))
    lookup = Lookup(policy, dtype, implementation, max_norm=as_max_norm(max_norm))
    return look_up(table, bags, lookup, mode, weights)


def segment_sum(
    rows: ArrayLike,
    *,
    offsets: Numbers,
    out_of_range: OutOfRange = "warn",
    implementation: Implementation | None = None,
) -> Array:
    """Sums consecutive segments of rows, accumulating in at least float32.

    Unlike `jax.ops.segment_sum`, it takes the boundaries of the segments, and not segment ids.

    Args:
        rows: Float array of shape `[n, ...]`. Rows from `offsets[-1]` on are ignored.
        offsets: The boundaries, starting at 0. Segment `b` is `rows[offsets[b]:offsets[b + 1]]`.
        out_of_range: What to do about invalid traced offsets. "warn" and "skip" empty the segments
            from there on, with and without a `BadIdWarning`. With "error", the compiled call fails.
        implementation: "native", "pallas" or "xla". Defaults to the fastest on the device.

    Returns:
        Array of shape `[len(offsets) - 1, ...]` with the dtype of `rows`. An empty segment gives
        zeros.

    Raises:
        ValueError: If `rows` is a scalar. Unless `out_of_range` is "skip", also if concrete offsets
            do not start at 0, decrease or run past the rows.
        TypeError: If `rows` does not hold floats, or the offsets are not integers.

    Examples:
        >>> import jembed, jax.numpy as jnp
        >>> jembed.segment_sum(jnp.array([1.0, 2.0, 4.0]), offsets=[0, 2, 2, 3]).tolist()
        [3.0, 0.0, 4.0]
    """
    rows = jnp.asarray(rows)
    if rows.ndim == 0:
        raise ValueError("rows is a scalar, but needs a first axis to sum along.")
    _implementations.check_name(implementation)
    mesh = open_mesh_of(rows, offsets)
    if as_array(offsets, "offsets").ndim == 2:

        def one_part(rows: Array, bags: Bags) -> Array:
            return segment_sum(
                rows, offsets=bags.offsets, out_of_range=out_of_range, implementation=implementation
            )

        parts = unchecked_bags(None, as_integers(offsets, "offsets"), None)
        return over_parts(one_part, mesh, rows, parts)

    matrix = as_table(as_matrix(rows), "rows")
    policy = id_policy(rows.shape[0], None, out_of_range, None)
    policy = dataclasses.replace(policy, table_name="segment_sum's rows")
    bags = Bags(lax.iota(np.int32, rows.shape[0]), offsets)
    sums = look_up(matrix, bags, Lookup(policy, None, implementation, "rows"), "sum")
    return sums.reshape(bags.num_bags, *rows.shape[1:])


def as_table(table: Any, what: str = "the table") -> Any:
    """An array, or a pytree that stands for one."""
    table = table.get_value() if isinstance(table, nnx.Variable) else table
    table = table if is_table_value(table) else jnp.asarray(table)
    if table.ndim != 2:
        hint = " Reach stacked layers through scan or vmap." * (table.ndim > 2)
        raise ValueError(f"{what} has the shape {table.shape}, but must be [rows, features].{hint}")
    if not jnp.issubdtype(table.dtype, jnp.floating):
        raise TypeError(f"{what} must hold floats, not {table.dtype}.")
    return table


def as_placed_table(
    table: Any, placement: Placement | None, implementation: Implementation | None, name: str | None
) -> tuple[Any, Implementation | None]:
    table = as_table(table)
    return placed(table, placement, table_name_of(name)), chosen(placement, implementation)


def look_up(
    table: Any, ids: Any, lookup: Lookup, mode: Mode | None = None, weights: Any = None
) -> Array:
    """`embedding`, or with a `mode` `embedding_bag`. This is the one place that checks `ids`."""
    _implementations.check_name(lookup.implementation)
    ids, policy = check_batch(ids, lookup.policy)
    lookup = lookup._replace(policy=policy, dtype=result_dtype(table, lookup.dtype))
    if isinstance(ids, Bags):
        if weights is not None:
            raise ValueError("weights= is for an array of ids. Give these to the Bags instead.")
    elif mode is not None and ids.ndim < 2:
        raise ValueError(
            f"ids has the shape {ids.shape}, but needs a row for each bag."
            " For flat ids, pass Bags(ids, offsets)."
        )
    elif weights is not None:
        weights = as_weights(weights, ids.shape)
    if not is_sharded(table := maybe_sharded(table, ids)):
        return _on_one_device(lookup, mode, table, ids, weights)

    def local(shards: list[Shard], batch: tuple) -> Array:
        return _on_one_device(lookup, mode, shards[0], *batch)

    check_stored(table, policy.table_name)
    rank = int(has_parts(ids)) if isinstance(ids, Bags) else ids.ndim - (mode is not None)
    dimensions = dimensions_of(layout_of(table).mesh, ids, rank)
    return over_batch(local, [table], (ids, weights), dimensions, (lookup, mode))


def _on_one_device(lookup: Lookup, mode: Mode | None, table: Any, ids: Any, weights: Any) -> Array:
    if isinstance(ids, Bags):
        bags, policy = without_parts(ids, lookup.policy, lookup.implementation)
        lookup = lookup._replace(policy=policy)
        return lookup.pooled(table, bags, mode) if mode else lookup.rows_of_bags(table, bags)
    if mode is None:
        return lookup.rows(table, ids)
    *batch, length = ids.shape
    offsets = lax.iota(np.int32, math.prod(batch) + 1) * length
    bags = unchecked_bags(
        ids.reshape(-1), offsets, None if weights is None else weights.reshape(-1)
    )
    bag_size = length if isinstance(ids.size, int) else None
    return lookup.pooled(table, bags, mode, bag_size=bag_size).reshape(*batch, table.shape[1])
