"""The lookup functions."""

import dataclasses
import math
import operator
from collections.abc import Callable
from typing import Any, Literal, get_args

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from jembed import _bad_ids, _implementations
from jembed._bags import Bags, Numbers
from jembed._entries import side_by_side
from jembed._implementations import Implementation
from jembed._inputs import (
    HostOrDevice,
    as_any_integers,
    as_array,
    as_integers,
    as_weights,
    is_traced,
)
from jembed._kernel_types import MAX_ROWS, NO_ROW, IdPolicy, OutOfRange, Pooled, sum_dtype
from jembed._lookup_primitives import find_rows, locate, pool
from jembed._parts import has_parts, join_bags, unchecked_bags
from jembed._placement import Placement, chosen, placed
from jembed._quantized import is_quantized
from jembed.sharding._batches import dimensions_of, over_batch, over_parts
from jembed.sharding._mapping import open_mesh_of, retyped, spec_of, typed_axes
from jembed.sharding._shard import Shard
from jembed.sharding._sharded_table import ShardedTable, as_found, check_stored, is_sharded

Mode = Literal["sum", "mean", "sqrtn", "max"]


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
) -> Array:
    """Looks up one row for each id.

    Args:
        table: [rows, features], of float32, bfloat16 or float16, or a `QuantizedTable`.
        ids: integers of any shape. `Bags` give [capacity, features]: each id's row times its
            weight, and zeros for the spare ids. See `pad_sequences`.
        padding_id: an id that gives zeros and trains no row. It need not be a row.
        out_of_range: what a traced id that names no row does. With "warn" and "skip" it counts as
            padding, with and without a `BadIdWarning`; with "error" the call fails. A concrete one
            raises an IndexError, unless this is "skip". Negative ids never wrap around.
        dtype: of the result; the table's by default. The table itself is never cast.
        name: what errors call the table.
        implementation: "native", "pallas" or "xla"; by default the fastest on the device.
        placement: says how `table` is sharded, which its type does not on a mesh of Auto axes or
            inside `shard_map`. A plain array is cut into blocks of consecutive rows, as JAX does.

    Returns:
        [*ids.shape, features].
    """
    table, implementation = as_placed_table(table, placement, implementation, name)
    policy = id_policy(table.shape[0], padding_id, out_of_range, name)
    return look_up(table, ids, policy, dtype, implementation)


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
) -> Array:
    """Looks up each bag's rows and reduces them to one, in float32.

    With rows x and their weights w (1 by default), "sum" is Σwx, "mean" is Σwx / Σw, "sqrtn" is
    Σwx / √Σw², and "max" is the largest wx in each column. Padding and bad ids are not part of a
    bag. An empty bag, or one whose divisor is 0, gives zeros.

    Args:
        table: [rows, features].
        bags: `Bags`, or an integer array [..., length] with one bag along its last axis.
        mode: "sum", "mean", "sqrtn" or "max".
        weights: one for each id of an array. `Bags` carry their own.

    The other arguments are those of `embedding`.

    Returns:
        [bags, features], or [..., features] for an array.
    """
    table, implementation = as_placed_table(table, placement, implementation, name)
    policy = id_policy(table.shape[0], padding_id, out_of_range, name)
    return look_up_bags(table, bags, weights, mode, policy, dtype, implementation)


def segment_sum(
    rows: ArrayLike,
    *,
    offsets: Numbers,
    out_of_range: OutOfRange = "warn",
    implementation: Implementation | None = None,
) -> Array:
    """Sums `rows[offsets[b]:offsets[b + 1]]` for each b, in float32.

    Args:
        rows: [n, ...]. Those past `offsets[-1]` are left out.
        offsets: as in `Bags`. Unlike `jax.ops.segment_sum`, this takes no segment ids.

    Returns:
        [len(offsets) - 1, ...], of the dtype of `rows`.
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


def as_matrix(array: Array) -> Array:
    """The slices along the first axis, as rows."""
    if array.ndim == 2:
        return array
    if any((axes := typed_axes(array))[1:]):
        array = retyped(array, jax.typeof(array).sharding.mesh, spec_of(axes[0]))
    return array.reshape(array.shape[0], math.prod(array.shape[1:]))


def as_table(table: Any, what: str = "the table") -> Any:
    """An array, a `QuantizedTable` or a `ShardedTable`."""
    table = table.get_value() if isinstance(table, nnx.Variable) else table
    table = table if is_sharded(table) or is_quantized(table) else jnp.asarray(table)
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


def table_name_of(name: str | None) -> str:
    return "the table" if name is None else f"table {name!r}"


def id_policy(
    num_rows: int, padding_id: int | None, out_of_range: OutOfRange, name: str | None
) -> IdPolicy:
    table_name = table_name_of(name)
    if isinstance(num_rows, int) and num_rows > MAX_ROWS:
        raise ValueError(f"{table_name} has {num_rows:,} rows; split it into at most {MAX_ROWS:,}.")
    check_choice("out_of_range", out_of_range, get_args(OutOfRange))
    if padding_id is not None:
        try:
            padding_id = operator.index(padding_id)
        except TypeError:
            raise TypeError(f"padding_id must be a Python integer, not {padding_id!r}.") from None
    return IdPolicy(num_rows, padding_id, out_of_range, table_name)


def check_choice(argument: str, value: Any, choices: tuple) -> None:
    if not any(
        value is choice or (isinstance(value, str) and value == choice) for choice in choices
    ):
        raise ValueError(f"{argument} is {value!r}. Use one of {', '.join(map(repr, choices))}.")


def result_dtype(table: Any, dtype: DTypeLike | None) -> np.dtype:
    if dtype is None:
        return table.dtype
    if not jnp.issubdtype(dtype, jnp.floating):
        raise TypeError(f"dtype must be a float type, not {np.dtype(dtype)}.")
    return jax.dtypes.canonicalize_dtype(dtype)


def as_ids(ids: Any, policy: IdPolicy) -> tuple[HostOrDevice, IdPolicy]:
    """Signed ids, and the policy that goes with them."""
    ids = as_any_integers(ids, "ids")
    padding_id, limits = policy.padding_id, np.iinfo(ids.dtype)
    if padding_id is None:
        return as_integers(ids, "ids"), policy
    if not limits.min <= padding_id <= limits.max:
        return as_integers(ids, "ids"), dataclasses.replace(policy, padding_id=None)
    if limits.min < 0 or padding_id <= MAX_ROWS:
        return as_integers(ids, "ids"), policy
    # The largest unsigned number is a common padding, and has no signed twin.
    xp = jnp if is_traced(ids) else np
    padding = xp.asarray(ids) == np.array(padding_id, ids.dtype)
    signed = as_integers(xp.where(padding, np.zeros((), ids.dtype), ids), "ids")
    return xp.where(padding, NO_ROW, signed), dataclasses.replace(policy, padding_id=NO_ROW)


def check_if_concrete(ids: Any, offsets: Any, policy: IdPolicy) -> IdPolicy:
    """Raises for what can be seen to be wrong now. Returns the policy for the rest."""
    if isinstance(ids.size, int) and ids.size > MAX_ROWS:
        raise ValueError(f"there are {ids.size:,} ids; look up at most {MAX_ROWS:,} in one call.")
    if policy.out_of_range == "skip" or is_traced(offsets):
        return policy
    offsets = None if offsets is None else np.asarray(offsets)
    if is_traced(ids):
        if offsets is not None and isinstance(ids.size, int):
            _bad_ids.check_concrete_offsets(offsets, ids.size, policy)
        return policy
    _bad_ids.check_concrete(np.asarray(ids), offsets, policy)
    return dataclasses.replace(policy, out_of_range="skip")


def check_batch(ids: Any, policy: IdPolicy) -> tuple[Any, IdPolicy]:
    """`as_ids` and `check_if_concrete`, for an array or for `Bags`, which may be in parts."""
    if not isinstance(ids, Bags):
        ids, policy = as_ids(ids, policy)
        return ids, check_if_concrete(ids, None, policy)
    signed, policy = as_ids(ids.ids, policy)
    if not has_parts(ids):
        bags = Bags(signed, ids.offsets, ids.weights)
        return bags, check_if_concrete(bags.ids, bags.offsets, policy)
    offsets = as_integers(ids.offsets, "offsets")
    if signed.ndim != 2 or signed.shape[0] != offsets.shape[0]:
        raise ValueError(
            f"these Bags have ids of the shape {signed.shape} and offsets of {offsets.shape}."
            " Make Bags in parts with jembed.sharding.shard_batch."
        )
    bags = unchecked_bags(signed, offsets, ids.weights)
    if is_traced(signed) or is_traced(offsets):
        return bags, policy
    for part in zip(np.asarray(signed), np.asarray(offsets), strict=True):
        check_if_concrete(*part, policy)
    return bags, dataclasses.replace(policy, out_of_range="skip")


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

    dimensions = dimensions_of(table._layout.mesh, ids, rank)
    return over_batch(local, [table], (ids, weights), dimensions, (function, options, policy))


def _pool(table: Array | Shard, *batch: Any, features: int = 1, **params: Any) -> Pooled:
    if isinstance(table, Shard):
        return side_by_side(table.pool(*batch, **params), features)
    return pool(table, *batch, features=features, **params)


def look_up(
    table: Any,
    ids: Any,
    policy: IdPolicy,
    dtype: DTypeLike | None,
    implementation: Implementation | None,
    role: str = "table",
) -> Array:
    """`embedding`, for a checked table and policy."""
    _implementations.check_name(implementation)
    dtype = result_dtype(table, dtype)
    if is_sharded(table := as_found(table, ids)):
        return _on_mesh(look_up, (dtype, implementation, role), table, ids, None, policy)
    ids, policy = checked_whole(ids, policy, implementation)
    if isinstance(ids, Bags):
        return _look_up_each(table, ids, policy, dtype, implementation)
    shape = (*ids.shape, table.shape[1])
    if ids.size == 0 or table.shape[1] == 0:
        return _look_up_nothing(table, shape, dtype, implementation, role)
    _check_has_rows(policy)
    pooled = _pool(
        table, ids.reshape(-1), None, None,
        policy=policy, reduction="sum", dtype=dtype, implementation=implementation, role=role,
    )  # fmt: skip
    return pooled.values.reshape(shape)


def _look_up_nothing(
    table: Array | Shard,
    shape: tuple[int, ...],
    dtype: np.dtype,
    implementation: Implementation | None,
    role: str = "table",
) -> Array:
    """Zeros that come from a lookup. A constant's gradient would be dense, and touch every row."""
    if 0 in table.shape:
        return jnp.zeros(shape, dtype)
    pooled = _pool(
        table, jnp.full(1, NO_ROW, np.int32), None, None,
        policy=IdPolicy(table.shape[0]), reduction="sum", dtype=dtype,
        implementation=implementation, role=role,
    )  # fmt: skip
    return jnp.broadcast_to(pooled.values[0], shape)


def _look_up_each(
    table: Array | Shard,
    bags: Bags,
    policy: IdPolicy,
    dtype: np.dtype,
    implementation: Implementation | None,
) -> Array:
    """A row for each id of `bags`: each is made a bag by itself, and the spare ones are emptied."""
    if bags.capacity == 0:
        return _look_up_nothing(table, (0, table.shape[1]), dtype, implementation)
    rows = find_rows(bags.ids, bags.offsets, policy, implementation)
    screened = IdPolicy(policy.num_rows)
    if bags.weights is None:
        return look_up(table, rows, screened, dtype, implementation)
    singles = Bags(rows, lax.iota(np.int32, bags.capacity + 1), bags.weights)
    return reduce_bags(table, singles, "sum", screened, dtype, implementation)


def _check_has_rows(policy: IdPolicy) -> None:
    if policy.num_rows == 0:
        raise ValueError(f"{policy.table_name} has no rows, so no id can be looked up in it.")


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
) -> Array:
    """`embedding_bag`, for a checked table and policy."""
    check_choice("mode", mode, get_args(Mode))
    _implementations.check_name(implementation)
    if isinstance(bags, Bags) and weights is not None:
        raise ValueError("weights= is for an array of ids. Give these to the Bags instead.")
    dtype = result_dtype(table, dtype)
    if is_sharded(table := as_found(table, bags)):
        options = mode, dtype, implementation, role
        return _on_mesh(look_up_bags, options, table, bags, weights, policy)
    bags, layout, policy = as_bags(bags, weights, policy, implementation)
    pooled = reduce_bags(table, bags, mode, policy, dtype, implementation, role)
    return pooled.reshape(*layout, table.shape[1])


def reduce_bags(
    table: Array | Shard,
    bags: Bags,
    mode: Mode,
    policy: IdPolicy,
    dtype: np.dtype,
    implementation: Implementation | None,
    role: str = "table",
    features: int = 1,
) -> Array:
    """[bags, width], from checked arguments. `features` is as in `Kernels.pool`."""
    ids, offsets, weights = bags.ids, bags.offsets, bags.weights
    if bags.num_bags == 0 or bags.capacity == 0 or table.shape[1] == 0:
        return _look_up_nothing(table, (bags.num_bags, table.shape[1]), dtype, implementation, role)
    _check_has_rows(policy)
    wide = sum_dtype(table.dtype)
    weights = None if weights is None else jnp.asarray(weights).astype(wide)
    divides = mode in ("mean", "sqrtn")
    if divides and weights is not None:
        weights, totals = _weights_and_totals(
            weights, mode == "sqrtn", bags, policy, implementation
        )
    pooled = _pool(
        table, ids, offsets, weights,
        policy=policy, reduction="max" if mode == "max" else "sum",
        dtype=wide if divides else dtype, implementation=implementation, role=role,
        features=features,
    )  # fmt: skip
    if not divides:
        return pooled.values
    totals = pooled.counts.astype(wide) if weights is None else side_by_side(totals, features)
    return _divide(pooled.values, totals, mode == "sqrtn").astype(dtype)


def _divide(sums: Array, totals: Array, take_root: bool) -> Array:
    """Divides each row by its total or its root. A total of 0 gives zeros and a finite gradient."""
    nonzero = totals != 0
    totals = jnp.where(nonzero, totals, 1)
    divisors = jnp.sqrt(totals) if take_root else totals
    return jnp.where(nonzero[:, None], sums / divisors[:, None], 0)


def _weights_and_totals(
    weights: Array,
    squared: bool,
    bags: Bags,
    policy: IdPolicy,
    implementation: Implementation | None,
) -> tuple[Array, Array]:
    """The weights, with each bag's largest brought near 1, and each bag's Σw or Σw² of those.

    A bag's result does not depend on its weights' scale, but their squares could leave float32.
    """
    quiet = dataclasses.replace(policy, out_of_range="skip")
    rows, owners = locate(bags.ids, bags.offsets, policy=quiet, implementation=implementation)
    positions = jnp.where(rows == NO_ROW, NO_ROW, lax.iota(np.int32, rows.size))

    def reduce(values: Array, factors: Array | None, reduction: str) -> Array:
        return pool(
            values[:, None], positions, bags.offsets, factors,
            policy=IdPolicy(rows.size), reduction=reduction, dtype=values.dtype,
            implementation=implementation, role="rows",
        ).values[:, 0]  # fmt: skip

    scales = _power_of_two_below(reduce(jnp.abs(lax.stop_gradient(weights)), None, "max"))
    weights = weights / scales.at[owners].get(mode="clip")
    return weights, reduce(weights, weights if squared else None, "sum")


def _power_of_two_below(values: Array) -> Array:
    """A divisor that changes no digit. It and its inverse are normal numbers."""
    limits, bits = jnp.finfo(values.dtype), np.dtype(f"i{values.dtype.itemsize}")
    exponents = lax.bitcast_convert_type(values, bits) & np.array(np.inf, values.dtype).view(bits)
    powers = lax.bitcast_convert_type(exponents, values.dtype)
    return jnp.clip(powers, limits.tiny, values.dtype.type(1) / limits.tiny)
