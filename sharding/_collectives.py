"""The collectives that the exchanges are made of."""

from typing import Any

import jax
from jax import Array, lax

from jembed._varying import vary_along
from jembed.sharding._mapping import tracks_varying_axes
from jembed.sharding._schemes import Axes


def gather(tree: Any, axes: Axes) -> Any:
    """Every device's arrays, along a new first axis."""

    def one(array: Array) -> Array:
        if not axes:
            return array[None]
        if not tracks_varying_axes():
            return lax.all_gather(array, axes)
        return lax.all_gather(vary_along(array, axes), axes, to="invarying")

    return jax.tree.map(one, tree)


def swap(tree: Any, axes: Axes) -> Any:
    """Sends `array[d]` to device d, which finds it at the sender's index."""

    def one(array: Array) -> Array:
        return lax.all_to_all(vary_along(array, axes), axes, 0, 0) if axes else array

    return jax.tree.map(one, tree)
