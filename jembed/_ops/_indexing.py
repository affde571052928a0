"""Selects and adds slices of arrays of any rank, as rows of a matrix."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.custom_derivatives import SymbolicZero
from jax.typing import ArrayLike
from numpy.lib.array_utils import normalize_axis_index

from jembed._core._arguments import id_policy
from jembed._core._entries import one_entry_each, stack_indices
from jembed._core._kernel_types import IdPolicy, OutOfRange, RowRule, Window, sum_dtype
from jembed._core._varying import vary_alike
from jembed._ids._bags import Numbers
from jembed._ids._checking import check_batch
from jembed._kernels import _implementations, _xla_kernels
from jembed._kernels._implementations import Implementation
from jembed._ops import _lookups
from jembed._ops._pooling import Lookup
from jembed._ops._slices_on_mesh import SlicesOnMesh
from jembed._primitives._lookup_primitives import gather_each, locate, scatter
from jembed._primitives._update_primitives import update
from jembed._tables._placement import Placement, chosen, scheme_of
from jembed.sharding._mapping import open_mesh_of

_ADD = RowRule(lambda row, grad, slots, *_: (row + grad, slots), fused_name="sgd")


class _Selection(NamedTuple):
    """Slices of an array as rows of a matrix, which is the array reshaped and so is no copy."""

    matrix: Array
    ids: Any
    policy: IdPolicy
    shape: tuple[int, ...]
    """Of the slices, laid out as `jnp.take` does."""


def _policy_along(size: int, axis: int, out_of_range: OutOfRange, name: str) -> IdPolicy:
    policy = id_policy(size, None, out_of_range, None)
    return dataclasses.replace(policy, table_name=f"axis {axis} of {name}" if axis else name)


def _on_mesh(
    x: Any, others: Any, axis: int, out_of_range: OutOfRange, placement: Any, name: str
) -> SlicesOnMesh | None:
    x = jnp.asarray(x)
    if x.size == 0 or (scheme_of(placement) is None and open_mesh_of(x, others) is None):
        return None
    axis = normalize_axis_index(axis, x.ndim)
    policy = _policy_along(x.shape[axis], axis, out_of_range, name)
    return SlicesOnMesh.of(x, axis, policy, placement, others)


def _select(
    x: Any,
    ids: Any,
    axis: int,
    out_of_range: OutOfRange,
    implementation: Implementation | None,
    name: str,
) -> _Selection:
    _implementations.check_name(implementation)
    x = jnp.asarray(x)
    axis = normalize_axis_index(axis, x.ndim)
    before, size, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    ids, policy = check_batch(ids, _policy_along(size, axis, out_of_range, name))
    shape, ids, repeats = (*before, *ids.shape, *after), ids.reshape(-1), math.prod(before)
    if math.prod(shape) and size == 0:
        raise ValueError(f"{policy.table_name} is empty, so no id can be in range.")
    if math.prod(shape) and repeats > 1:
        rows, _ = locate(ids, None, policy=policy, implementation=implementation)
        ids = stack_indices(jnp.broadcast_to(rows, (repeats, rows.size)), size).reshape(-1)
        policy = IdPolicy(repeats * size)
    return _Selection(x.reshape(repeats * size, math.prod(after)), ids, policy, shape)


def _has_kernels(selection: _Selection) -> bool:
    return math.prod(selection.shape) != 0 and jnp.issubdtype(selection.matrix.dtype, jnp.floating)


def _take(selection: _Selection, implementation: Implementation | None) -> Array:
    matrix, ids, policy, shape = selection
    if matrix.size and jnp.issubdtype(matrix.dtype, jnp.floating):
        return _lookups.look_up(matrix, ids, Lookup(policy, None, implementation)).reshape(shape)
    if math.prod(shape) == 0:
        return jnp.zeros(shape, matrix.dtype)
    rows, _ = locate(ids, None, policy=policy, implementation=implementation)
    return _xla_kernels.take(matrix, rows).reshape(shape)


def index_select(
    x: ArrayLike,
    ids: Numbers,
    *,
    axis: int = 0,
    out_of_range: OutOfRange = "warn",
    implementation: Implementation | None = None,
    placement: Placement | None = None,
) -> Array:
    """Takes slices of an array as `jnp.take` does, with a sparse gradient under `jembed.grad`.

    Args:
        x: The array to select from.
        ids: Integers of any shape, which index `axis`.
        axis: The axis to select along.
        out_of_range: What to do about an id that is out of range. With "warn" and "skip", a traced
            id is left out, with and without a `BadIdWarning`. With "error", the compiled call
            fails. A concrete id raises an `IndexError`, unless this is "skip". Negative ids never
            wrap around.
        implementation: "native", "pallas" or "xla". Defaults to the fastest on the device.
        placement: A `Placement` that says how `x` is sharded, where the slices along `axis` count
            as the rows. Pass it on a mesh of Auto axes and inside `shard_map`, where the array's
            type does not have its sharding.

    Returns:
        Array of the shape of `x`, with `ids.shape` in place of `axis`. An id that is left out gives
        zeros.

    Raises:
        IndexError: If a concrete id is out of range, unless `out_of_range` is "skip".
        TypeError: If the ids are not integers.

    Examples:
        >>> import jembed, jax.numpy as jnp
        >>> table = jnp.array([[1.0, 2.0], [3.0, 4.0], [5.0, 6.0]])
        >>> jembed.index_select(table, [2, 0]).tolist()
        [[5.0, 6.0], [1.0, 2.0]]
        >>> jembed.index_select(table, [1], axis=1).tolist()
        [[2.0], [4.0], [6.0]]
    """
    implementation = chosen(placement, implementation)
    if table := _on_mesh(x, ids, axis, out_of_range, placement, "x"):
        return table.select(ids, implementation)
    return _take(_select(x, ids, axis, out_of_range, implementation, "x"), implementation)


def batch_index_select(
    tables: Sequence[ArrayLike],
    ids: Sequence[Numbers],
    *,
    out_of_range: OutOfRange = "warn",
    implementation: Implementation | None = None,
) -> list[Array]:
    """Selects rows from each of several arrays.

    The result is that of `[index_select(t, i) for t, i in zip(tables, ids)]`. The native kernels
    make it in one call, and a GPU in one launch for every 32 tables.

    Args:
        tables: The arrays. They may differ in size, width and dtype, and none of them is copied.
        ids: For each table, integers of any shape that index its first axis.
        out_of_range: What to do about an id that is out of range. With "warn" and "skip", a traced
            id is left out, with and without a `BadIdWarning`. With "error", the compiled call
            fails. A concrete id raises an `IndexError`, unless this is "skip". Negative ids never
            wrap around.
        implementation: "native", "pallas" or "xla". Defaults to the fastest on the device.

    Returns:
        A list with the selected rows of each table. An id that is left out gives zeros.

    Raises:
        IndexError: If a concrete id is out of range, unless `out_of_range` is "skip".
        ValueError: If `tables` and `ids` differ in length.

    Examples:
        >>> import jembed, jax.numpy as jnp
        >>> table = jnp.array([[1.0, 2.0], [3.0, 4.0], [5.0, 6.0]])
        >>> first, second = jembed.batch_index_select([table, jnp.eye(3)], [[2], [1, 0]])
        >>> first.tolist(), second.tolist()
        ([[5.0, 6.0]], [[0.0, 1.0, 0.0], [1.0, 0.0, 0.0]])
    """
    if len(tables) != len(ids):
        raise ValueError(
            f"there are {len(tables)} tables but {len(ids)} arrays of ids. Give one for each table."
        )
    if open_mesh_of(tables, ids) is not None:
        options: Any = {"out_of_range": out_of_range, "implementation": implementation}
        return [index_select(*pair, **options) for pair in zip(tables, ids, strict=True)]
    selections = [
        _select(table, own, 0, out_of_range, implementation, f"tables[{index}]")
        for index, (table, own) in enumerate(zip(tables, ids, strict=True))
    ]
    together = [selection for selection in selections if _has_kernels(selection)]
    gathered = iter(())
    if together:
        matrices, flat_ids, policies, _ = zip(*together, strict=True)
        gathered = iter(
            gather_each(matrices, flat_ids, policies=policies, implementation=implementation)
        )
    return [
        next(gathered).reshape(each.shape) if _has_kernels(each) else _take(each, implementation)
        for each in selections
    ]


def index_add(
    x: ArrayLike,
    ids: Numbers,
    rows: ArrayLike,
    *,
    axis: int = 0,
    out_of_range: OutOfRange = "warn",
    implementation: Implementation | None = None,
    placement: Placement | None = None,
) -> Array:
    """Adds rows to slices of an array, in place if the array is donated to `jit`.

    Float rows with the same id are summed in at least float32 and in a fixed order, and the result
    is rounded once.

    Args:
        x: The array to add to.
        ids: Integers of any shape, which index `axis`. They may repeat.
        rows: What to add. It has the shape of `index_select(x, ids, axis=axis)`.
        axis: The axis that `ids` index.
        out_of_range: What to do about an id that is out of range. With "warn" and "skip", a traced
            id is left out, with and without a `BadIdWarning`. With "error", the compiled call
            fails. A concrete id raises an `IndexError`, unless this is "skip". Negative ids never
            wrap around.
        implementation: "native", "pallas" or "xla". Defaults to the fastest on the device.
        placement: A `Placement` that says how `x` is sharded, where the slices along `axis` count
            as the rows. Pass it on a mesh of Auto axes and inside `shard_map`, where the array's
            type does not have its sharding.

    Returns:
        Array of the shape and dtype of `x`. An id that is left out adds nothing.

    Raises:
        IndexError: If a concrete id is out of range, unless `out_of_range` is "skip".
        ValueError: If `rows` has the wrong shape.
        TypeError: If floats are added to integers, or complex numbers to real ones.

    Examples:
        >>> import jembed, jax.numpy as jnp
        >>> jembed.index_add(jnp.zeros((3, 2)), [2, 0, 2], jnp.ones((3, 2))).tolist()
        [[1.0, 1.0], [0.0, 0.0], [2.0, 2.0]]
    """
    x, rows, implementation = jnp.asarray(x), jnp.asarray(rows), chosen(placement, implementation)
    if table := _on_mesh(x, (ids, rows), axis, out_of_range, placement, "x"):
        _check_rows(rows, table.shape_of(ids), x.dtype)
        return table.add(ids, rows, functools.partial(_add_to_rows, implementation))
    matrix, ids, policy, shape = _select(x, ids, axis, out_of_range, implementation, "x")
    _check_rows(rows, shape, x.dtype)
    if math.prod(shape) == 0:
        return x
    targets, _ = locate(ids, None, policy=policy, implementation=implementation)
    return _add_to_rows(implementation, x, targets, rows.reshape(targets.size, matrix.shape[1]))


def _check_rows(rows: Array, shape: tuple[int, ...], dtype: np.dtype) -> None:
    if rows.shape != shape:
        raise ValueError(f"rows has the shape {rows.shape}, but these ids need {shape}.")
    kinds = [
        [jnp.issubdtype(each, kind) for kind in (jnp.inexact, jnp.complexfloating)]
        for each in (rows.dtype, dtype)
    ]
    if kinds[0] > kinds[1]:
        raise TypeError(f"rows of {rows.dtype} cannot be added to an x of {dtype}. Cast one.")


def _add_to_rows(
    implementation: Implementation | None, x: Array, targets: Array, values: Array
) -> Array:
    if not jnp.issubdtype(x.dtype, jnp.floating):
        at = x.reshape(-1, values.shape[1]).at[targets]
        added = at.add(values.astype(x.dtype), mode="drop", wrap_negative_indices=False)
        return added.reshape(x.shape)
    if values.dtype != x.dtype:
        values = values.astype(sum_dtype(x.dtype))
    return _add_rows(implementation, *vary_alike((x, targets, values)))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _add_in_place(
    implementation: Implementation | None, x: Array, targets: Array, values: Array
) -> Array:
    window = Window(0, x.size // values.shape[1])
    x, _ = update(
        x, (), one_entry_each(targets, values), {"learning_rate": np.float32(-1)}, None, None,
        rule=_ADD, window=window, implementation=implementation, trains=False,
    )  # fmt: skip
    return x


@functools.partial(_add_in_place.defjvp, symbolic_zeros=True)
def _(implementation: Implementation | None, primals: Any, tangents: Any) -> tuple[Array, Array]:
    (x, targets, values), (tangent, _, values_tangent) = primals, tangents
    if not isinstance(values_tangent, SymbolicZero):
        added = scatter(
            one_entry_each(targets, values_tangent),
            num_rows=x.size // values.shape[1], dtype=x.dtype, implementation=implementation,
            into="rows", of_table=False,
        ).reshape(x.shape)  # fmt: skip
        tangent = added if isinstance(tangent, SymbolicZero) else tangent + added
    return _add_in_place(implementation, *primals), tangent


_add_rows = jax.jit(_add_in_place, static_argnums=0)
