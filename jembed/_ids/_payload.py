"""Checks the arrays that stay beside a batch's ids."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jembed._core._inputs import HostOrDevice, as_array

Payload = Mapping[str, Any]


def map_payload(function: Callable[[Any, str], Any], payload: Payload | None) -> dict | None:
    """`function(array, what to call it)` of each entry. An empty payload is None."""
    if payload is None:
        return None
    if not isinstance(payload, Mapping) or not all(isinstance(name, str) for name in payload):
        raise TypeError(
            f"payload is a {type(payload).__name__}, but must map names to arrays, as in"
            ' payload={"time": times}.'
        )
    return {name: function(own, f"payload[{name!r}]") for name, own in payload.items()} or None


def as_payload(payload: Payload | None, shape: tuple[int, ...]) -> dict | None:
    """Arrays that start with the ids' `shape`, and lose nothing on their way into `jit`."""

    def checked(values: Any, what: str) -> HostOrDevice:
        array = as_array(values, what)
        if not any(jnp.issubdtype(array.dtype, kind) for kind in (jnp.number, bool)) or (
            array.dtype.kind == "m"
        ):
            raise TypeError(
                f"{what} holds {array.dtype}, but must hold numbers. Give times as whole seconds"
                " since a recent date, and strings as jembed.hash_ids."
            )
        if array.shape[: len(shape)] != shape:
            raise ValueError(
                f"{what} has the shape {array.shape}, but the ids have {shape}. Give one entry for"
                " each id."
            )
        dtype = jax.dtypes.canonicalize_dtype(array.dtype)
        return array if dtype == array.dtype else _narrowed(np.asarray(array), dtype, what)

    return map_payload(checked, payload)


def _narrowed(array: np.ndarray, dtype: np.dtype, what: str) -> np.ndarray:
    """A fraction may be rounded, but a number that is too large to keep its units may not."""
    with np.errstate(over="ignore", invalid="ignore"):
        narrow = array.astype(dtype)
    is_changed = narrow != array
    if dtype.kind in "fc":
        is_changed &= np.abs(array) > 2.0 ** (np.finfo(dtype).nmant + 1)
    if is_changed.any():
        index = np.unravel_index(is_changed.argmax(), array.shape)
        raise ValueError(
            f"{what}[{', '.join(map(str, index))}] is {array[index].item():,}, which does not fit"
            f" in {dtype}. Give times as whole seconds since a recent date, or turn x64 on."
            + f" To round the values, cast them to {dtype}."
            * (dtype.kind in "fc")
        )
    return narrow
