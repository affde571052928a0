"""The lookup functions."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, get_args

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from jembed._core._arguments import Mode, check_choice, id_policy, result_dtype, table_name_of
from jembed._core._inputs import (
    as_array,
    as_integers,
    as_weights,
)
from jembed._core._kernel_types import IdPolicy, OutOfRange, sum_dtype
from jembed._core._values import is_table_value
from jembed._ids._bags import Bags, Numbers
from jembed._ids._checking import as_ids, check_batch, check_if_concrete
from jembed._ids._parts import has_parts, join_bags, unchecked_bags
from jembed._kernels import _implementations
from jembed._kernels._implementations import Implementation
from jembed._ops._max_norm import limit_norms, reduce_limited_bags
from jembed._ops._pooling import check_has_rows, look_up_nothing, pool_table
from jembed._primitives._lookup_primitives import find_rows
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
    return look_up(table, ids, policy, dtype, implementation, max_norm=as_max_norm(max_norm))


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
    max_norm = as_max_norm(max_norm)
    return look_up_bags(
        table, bags, weights, mode, policy, dtype, implementation, "table", max_norm
    )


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
    sums = look_up_bags(matrix, bags, None, "sum", policy, None, implementation, role="rows")
    return sums.reshape(bags.num_bags, *rows.shape[1:])


def as_table(table: Any, what: str = "the table") -> Any:
    """An array, or a pytree that stands for one."""
    table = table.get_value() if isinstance(table, nnx.Variable) else table
    table = table if is_table_value(table) else jnp.asarray(table)
    if table.ndim != 2:
        raise ValueError(f"{what} has the shape {table.shape}, but must be [rows, features].")
    if not jnp.issubdtype(table.dtype, jnp.floating):
        raise TypeError(f"{what} must hold floats, not {table.dtype}.")
    return table


def as_placed_table(
    table: Any, placement: Placement | None, implementation: Implementation | None, name: str | None
) -> tuple[Any, Implementation | None]:
    table = as_table(table)
    return placed(table, placement, table_name_of(name)), chosen(placement, implementation)


def checked_whole(
    ids: Any, policy: IdPolicy, implementation: Implementation | None
) -> tuple[Any, IdPolicy]:
    """`check_batch`, after which parts are joined."""
    ids, policy = check_batch(ids, policy)
    if not has_parts(ids):
        return ids, policy
    if ids.offsets.shape[0] == 1:
        return jax.tree.map(lambda array: array[0], ids), policy
    rows = ids.ids
    if ids.capacity:
        rows = jax.vmap(lambda own, offsets: find_rows(own, offsets, policy, implementation))(
            rows, ids.offsets
        )
    screened = IdPolicy(policy.num_rows, table_name=policy.table_name)
    return Bags(*join_bags(rows, ids.offsets, ids.weights)), screened


def _on_mesh(
    function: Callable,
    options: tuple,
    table: ShardedTable,
    ids: Any,
    weights: Any,
    policy: IdPolicy,
) -> Array:
    """`look_up` or `look_up_bags`, with its last arguments, for each device's part of the batch."""
    pools = function is look_up_bags
    check_stored(table, policy.table_name)
    ids, policy = check_batch(ids, policy)
    if isinstance(ids, Bags):
        rank = int(has_parts(ids))
    else:
        rank = max(ids.ndim - pools, 0)
        weights = None if weights is None else as_weights(weights, ids.shape)

    def local(shards: list[Shard], batch: tuple) -> Array:
        if pools:
            return function(shards[0], *batch, options[0], policy, *options[1:])
        return function(shards[0], batch[0], policy, *options)

    dimensions = dimensions_of(layout_of(table).mesh, ids, rank)
    return over_batch(local, [table], (ids, weights), dimensions, (function, options, policy))


def look_up(
    table: Any,
    ids: Any,
    policy: IdPolicy,
    dtype: DTypeLike | None,
    implementation: Implementation | None,
    role: str = "table",
    max_norm: float | None = None,
) -> Array:
    """`embedding`, for a checked table and policy."""
    _implementations.check_name(implementation)
    dtype = result_dtype(table, dtype)
    if is_sharded(table := maybe_sharded(table, ids)):
        return _on_mesh(look_up, (dtype, implementation, role, max_norm), table, ids, None, policy)
    ids, policy = checked_whole(ids, policy, implementation)
    if isinstance(ids, Bags):
        return _look_up_each(table, ids, policy, dtype, implementation, max_norm)
    shape = (*ids.shape, table.shape[1])
    if ids.size == 0 or table.shape[1] == 0:
        return look_up_nothing(table, shape, dtype, implementation, role)
    check_has_rows(policy)
    pooled = pool_table(
        table, ids.reshape(-1), None, None,
        policy=policy, reduction="sum", dtype=dtype if max_norm is None else sum_dtype(table.dtype),
        implementation=implementation, role=role,
    )  # fmt: skip
    return limit_norms(pooled.values, max_norm).astype(dtype).reshape(shape)


def _look_up_each(
    table: Array | Shard,
    bags: Bags,
    policy: IdPolicy,
    dtype: np.dtype,
    implementation: Implementation | None,
    max_norm: float | None,
) -> Array:
    """A row for each id of `bags`: each is made a bag by itself, and the spare ones are emptied."""
    if bags.capacity == 0:
        return look_up_nothing(table, (0, table.shape[1]), dtype, implementation)
    rows = find_rows(bags.ids, bags.offsets, policy, implementation)
    screened = IdPolicy(policy.num_rows)
    if bags.weights is None:
        return look_up(table, rows, screened, dtype, implementation, max_norm=max_norm)
    singles = Bags(rows, lax.iota(np.int32, bags.capacity + 1), bags.weights)
    return reduce_limited_bags(
        table, singles, "sum", screened, dtype, implementation, max_norm=max_norm
    )


def as_bags(
    bags: Any, weights: Any, policy: IdPolicy, implementation: Implementation | None
) -> tuple[Bags, tuple[int, ...], IdPolicy]:
    """Checked `Bags`, the shape in which they are laid out, and the policy for what is traced."""
    if isinstance(bags, Bags):
        bags, policy = checked_whole(bags, policy, implementation)
        return bags, (bags.num_bags,), policy
    ids, policy = as_ids(bags, policy)
    if ids.ndim < 2:
        raise ValueError(
            f"ids has the shape {ids.shape}, but needs a row for each bag."
            " For flat ids, pass Bags(ids, offsets)."
        )
    if weights is not None:
        weights = as_weights(weights, ids.shape).reshape(-1)
    *layout, length = ids.shape
    offsets = lax.iota(np.int32, math.prod(layout) + 1) * length
    return (
        Bags(ids.reshape(-1), offsets, weights),
        tuple(layout),
        check_if_concrete(ids, None, policy),
    )


def look_up_bags(
    table: Any,
    bags: Any,
    weights: Any,
    mode: Mode,
    policy: IdPolicy,
    dtype: DTypeLike | None,
    implementation: Implementation | None,
    role: str = "table",
    max_norm: float | None = None,
) -> Array:
    """`embedding_bag`, for a checked table and policy."""
    check_choice("mode", mode, get_args(Mode))
    _implementations.check_name(implementation)
    if isinstance(bags, Bags) and weights is not None:
        raise ValueError("weights= is for an array of ids. Give these to the Bags instead.")
    dtype = result_dtype(table, dtype)
    if is_sharded(table := maybe_sharded(table, bags)):
        options = mode, dtype, implementation, role, max_norm
        return _on_mesh(look_up_bags, options, table, bags, weights, policy)
    is_array = not isinstance(bags, Bags)
    bags, layout, policy = as_bags(bags, weights, policy, implementation)
    is_even = is_array and isinstance(bags.capacity, int) and bags.capacity > 0
    bag_size = bags.capacity // bags.num_bags if is_even else None
    pooled = reduce_limited_bags(
        table, bags, mode, policy, dtype, implementation, role, 1, bag_size, max_norm
    )
    return pooled.reshape(*layout, table.shape[1])
