"""Turns what users pass as ids, offsets and weights into arrays that lose nothing."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jembed._core._missing import has_missing

HostOrDevice = np.ndarray | Array


def is_traced(value: Any) -> bool:
    """Whether Python cannot read `value`, which is also so if other processes have parts of it."""
    if type(value) is np.ndarray:  # The checks below are slow, and a batch has many arrays.
        return False
    if isinstance(value, jax.core.Tracer):
        return True
    return isinstance(value, Array) and not (
        value.is_fully_addressable or value.is_fully_replicated
    )


def namespace(*arrays: Any) -> Any:
    """NumPy, unless an array is traced. So a data loader does no work on a device."""
    return jnp if any(map(is_traced, arrays)) else np


def as_array(values: Any, what: str) -> HostOrDevice:
    if type(values) is np.ndarray or isinstance(values, Array):
        return values
    if isinstance(values, list | tuple) and any(map(is_traced, values)):
        return jnp.asarray(values)
    if np.ma.is_masked(values):
        raise ValueError(f"{what} has masked entries. Fill them first, for ids with a padding_id.")
    if has_missing(values):
        raise TypeError(
            f"{what} has missing values. Fill them first, for ids with a padding_id; or leave them"
            " out, as Bags.from_arrow and Keys.from_arrow do."
        )
    try:
        return np.asarray(values)
    except ValueError as error:
        raise ValueError(
            f"{what} is not a regular array. For lists of different lengths, use Bags.from_lists."
        ) from error


def as_any_integers(values: Any, what: str) -> HostOrDevice:
    """An array of any integer dtype."""
    array = as_array(values, what)
    if array.dtype == np.int32 or jnp.issubdtype(array.dtype, jnp.integer):
        return array
    if array.size == 0:
        return array.astype(np.int32)
    if not isinstance(values, Array) and (
        array.dtype == object or isinstance(values, list | tuple)
    ):
        # NumPy makes floats or objects of Python integers that no one dtype holds.
        items = np.asarray(values, dtype=object).reshape(-1)
        if all(isinstance(item, int | np.integer) and type(item) is not bool for item in items):
            numbers = np.array([int(item) for item in items], dtype=object)
            _check_range(numbers, np.dtype(np.int64), what)
            return numbers.astype(np.int64).reshape(array.shape)
    raise TypeError(f"{what} must be integers, but they are {array.dtype}. Convert them first.")


def as_integers(values: Any, what: str) -> HostOrDevice:
    """An int32 array, or an int64 one if x64 is on and the input is as wide."""
    array = as_any_integers(values, what)
    wide = array.dtype.itemsize == 8 or array.dtype == np.uint32
    dtype = jax.dtypes.canonicalize_dtype(np.int64 if wide else np.int32)
    if array.dtype == dtype:
        return array
    if not np.can_cast(array.dtype, dtype):
        if is_traced(array):  # Too large a value must stay out of range, and not wrap around.
            array = jnp.minimum(array, np.array(np.iinfo(dtype).max, array.dtype))
        else:
            _check_range(np.asarray(array), dtype, what)
    return array.astype(dtype)


def check_fits(array: HostOrDevice, what: str) -> None:
    """Raises for an integer that JAX would cut to 32 bits."""
    dtype = jax.dtypes.canonicalize_dtype(array.dtype)
    if dtype != array.dtype and jnp.issubdtype(dtype, jnp.integer):
        _check_range(np.asarray(array), dtype, what)


def common_dtype(*dtypes: np.dtype) -> np.dtype:
    with jax.numpy_dtype_promotion("standard"):
        return jnp.result_type(*dtypes)


def _check_range(array: np.ndarray, dtype: np.dtype, what: str) -> None:
    limits = np.iinfo(dtype)
    # As an unsigned number a negative one is huge, so one pass settles the usual case.
    if array.dtype == np.int64 and int(array.view(np.uint64).max(initial=0)) <= limits.max:
        return
    if array.size == 0 or (limits.min <= int(array.min()) and int(array.max()) <= limits.max):
        return
    flat = array.reshape(-1)
    at = int(((flat < limits.min) | (flat > limits.max)).argmax())
    index = ", ".join(str(i) for i in np.unravel_index(at, array.shape))
    raise ValueError(
        f"{what}[{index}] is {int(flat[at]):,}, which does not fit in {dtype}. Keys this large are"
        " not row numbers: give them to a virtual table as jembed.Keys, or map them to rows with"
        " jembed.hash_ids."
    )


def as_weights(values: Any, shape: tuple[int, ...]) -> HostOrDevice:
    weights = as_array(values, "weights")
    if not any(jnp.issubdtype(weights.dtype, kind) for kind in (jnp.floating, jnp.integer, bool)):
        raise TypeError(f"weights must be real numbers, but they are {weights.dtype}.")
    if weights.shape != shape:
        raise ValueError(
            f"weights has the shape {weights.shape}, but the ids have {shape}."
            " Give one weight for each id."
        )
    if not jnp.issubdtype(weights.dtype, jnp.floating):
        return weights.astype(np.float32)
    return weights.astype(jax.dtypes.canonicalize_dtype(weights.dtype), copy=False)


def is_tracing(tree: Any) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))
