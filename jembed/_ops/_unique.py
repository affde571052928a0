"""jembed.unique."""

import dataclasses
import itertools
import warnings
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import ArrayLike
from numpy.lib.array_utils import normalize_axis_index

from jembed._core._arguments import check_choice
from jembed._core._host_reports import report_if
from jembed._core._inputs import as_array, check_fits, is_traced, is_tracing
from jembed._core._kernel_types import OutOfRange
from jembed._primitives._id_primitives import sort
from jembed.sharding._mapping import open_mesh_of, per_shard, to_host


def unique(
    x: ArrayLike,
    *,
    size: int | None = None,
    fill_value: ArrayLike | None = None,
    axis: int | None = None,
    return_index: bool = False,
    return_inverse: bool = False,
    return_counts: bool = False,
    return_size: bool = False,
    on_overflow: OutOfRange = "error",
) -> Any:
    """Finds the sorted distinct values of an array as `numpy.unique` does, also under `jit`.

    For a sharded `x`, the results are those of the whole array, and are replicated.

    Args:
        x: The array.
        size: How many values to return, which `jit` needs to know. `x.size` is always enough. A
            spare place has a count of 0, and the index of the first value.
        fill_value: What the spare places hold. Defaults to the smallest value.
        axis: If given, finds the distinct slices along this axis instead of the distinct elements.
        return_index: Whether to also return the position at which each value first occurs.
        return_inverse: Whether to also return, for each element or slice of `x`, its position among
            the values. For a value that was cut off, this is `size` or more.
        return_counts: Whether to also return how often each value occurs.
        return_size: Whether to also return how many distinct values `x` has.
        on_overflow: What to do if `size` is too small. "error" fails the call, and makes the host
            wait for a GPU unless `size` is `x.size`. "skip" returns the smallest values. Under
            `jit`, "warn" does the same with a `RuntimeWarning`; outside it, it is as "error".

    Returns:
        The values. If more was asked for, a tuple of the values and the other results, in the order
        of the arguments.

    Raises:
        ValueError: If `size` is negative, is missing under `jit` or is too small outside it, or if
            an integer or `fill_value` does not fit its dtype.

    Examples:
        >>> import jembed
        >>> values, inverse = jembed.unique([7, 3, 7], size=3, fill_value=-1, return_inverse=True)
        >>> values.tolist(), inverse.tolist()
        ([3, 7, -1], [1, 0, 1])
    """
    check_choice("on_overflow", on_overflow, ("warn", "skip", "error"))
    array = as_array(x, "x")
    check_fits(array, "x")
    if size is not None and size < 0:
        raise ValueError(f"size is {size}, but cannot be negative.")
    wanted = (True, return_index, return_inverse, return_counts, return_size)

    def find(array: Any) -> Any:
        everything = _unique(array, size, fill_value, axis, on_overflow)
        results = tuple(itertools.compress(everything, wanted))
        return results[0] if len(results) == 1 else results

    if (mesh := open_mesh_of(array)) is None:
        return find(array)
    if is_tracing(array):
        return per_shard(find, mesh, (PartitionSpec(),), PartitionSpec())(array)
    if isinstance(sharding := getattr(array, "sharding", None), NamedSharding):
        results = jax.tree.map(np.asarray, find(to_host(array)))
        return jax.device_put(results, NamedSharding(sharding.mesh, PartitionSpec()))
    return find(array)


def _unique(
    array: Any, size: int | None, fill_value: Any, axis: int | None, on_overflow: str
) -> tuple:
    along = 0 if axis is None else normalize_axis_index(axis, array.ndim)
    items = array.reshape(-1) if axis is None else array
    find = _find_traced if is_traced(array) else _find_concrete
    values, index, inverse, counts, found = find(items, axis, size, on_overflow)
    inverse = inverse.reshape(array.shape if axis is None else -1)

    if size is not None:
        filled = jnp.arange(size) < found
        values = jnp.moveaxis(_resize(jnp.moveaxis(values, along, 0), filled, fill_value), 0, along)
        index, counts = _resize(index, filled, None), _resize(counts, filled, 0)
    return values, index, inverse, counts, found


def _too_small(found: Any, size: int) -> str:
    return f"unique found {int(found):,} distinct values, but size is {size:,}. Raise size."


@dataclasses.dataclass(frozen=True)
class _WarnOfOverflow:
    size: int

    def __call__(self, record: Sequence[int] = ()) -> None:
        text = f"unique found more than size={self.size:,} values, and cut the rest. Raise size."
        warnings.warn(text, RuntimeWarning, stacklevel=1)


def _find_concrete(items: Any, axis: int | None, size: int | None, on_overflow: str) -> list:
    items = np.asarray(items, jax.dtypes.canonicalize_dtype(items.dtype))
    # NumPy sorts bfloat16's NaNs anywhere.
    sortable = items.astype(np.float32) if items.dtype == jnp.bfloat16 else items
    values, *others = np.unique(sortable, True, True, True, axis)
    found = others[-1].size
    if size is not None and found > size and on_overflow != "skip":
        raise ValueError(_too_small(found, size))
    return [jnp.asarray(values, items.dtype), *(jnp.asarray(o, int) for o in (*others, found))]


def _find_traced(items: Any, axis: int | None, size: int | None, on_overflow: str) -> list:
    if size is None:
        raise ValueError("under jit, unique needs a static size. x.size is always enough.")
    length = items.shape[axis or 0]
    if length == 0:
        return [items, *[jnp.zeros(0, int)] * 3, jnp.zeros((), int)]
    if items.ndim == 1 and jnp.issubdtype(items.dtype, jnp.integer):
        values, *others, found = _find_integers(items)
    else:
        values, *others = jnp.unique(items, True, True, True, axis, size=length)
        found = jnp.count_nonzero(others[-1])
    found = found.astype(int)
    if size < length and on_overflow != "skip":

        def report(found: np.ndarray) -> None:
            if on_overflow == "error":
                raise ValueError(_too_small(found, size))
            _WarnOfOverflow(size)()

        # Every result that could be cut depends on `found`, and so on the report.
        zero = report_if(
            found > size, report, found, fails=on_overflow == "error",
            records=lambda found: [(_WarnOfOverflow(size), (found > size, 0, 0, 0))],
            summary=f"unique found more distinct values than its size of {size}.",
        ).astype(int)  # fmt: skip
        found, others[1] = found + zero, others[1].astype(int) + zero
    return [values, *(other.astype(int) for other in others), found]


def _find_integers(items: Array) -> tuple[Array, ...]:
    """As `jnp.unique`, in half the launches. Spare places hold anything but a count."""
    length = items.size
    positions = lax.iota(np.int32, length)
    ascending, order = sort(items, implementation=None)
    is_first = (ascending != jnp.concatenate([ascending[:1], ascending[:-1]])) | (positions == 0)
    numbers = jnp.cumsum(is_first, dtype=np.int32) - 1
    inverse = jnp.zeros_like(order).at[order].set(numbers, unique_indices=True)
    places = jnp.where(is_first, numbers, length + 1)
    starts = jnp.full(length + 1, length, np.int32).at[places].set(positions, mode="drop")
    values, index = (array.at[starts[:-1]].get(mode="clip") for array in (ascending, order))
    return values, index, inverse, jnp.diff(starts), numbers[-1] + 1


def _resize(array: Array, filled: Array, fill_value: Any) -> Array:
    """`array` with as many rows as `filled` has places, and `fill_value` where that is false."""
    if fill_value is None:
        fill_value = array[0] if len(array) else 0
    fill = as_array(fill_value, "fill_value")
    is_checked = jnp.issubdtype(array.dtype, jnp.integer) and not is_traced(fill)
    if is_checked and (np.asarray(fill).astype(array.dtype) != np.asarray(fill)).any():
        raise ValueError(f"fill_value is {fill_value}, which {array.dtype} cannot hold.")
    rest = [(0, 0)] * (array.ndim - 1)
    array = jnp.pad(array[: filled.size], [(0, max(filled.size - len(array), 0)), *rest])
    filled = jnp.broadcast_to(filled.reshape(filled.size, *[1] * len(rest)), array.shape)
    return lax.select(filled, array, jnp.broadcast_to(fill.astype(array.dtype), array.shape))
