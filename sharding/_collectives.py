"""The collectives and the rounds that the exchanges are made of."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jembed._core._kernel_types import Buckets
from jembed._core._varying import vary_along
from jembed._ids._parts import join_offsets
from jembed._primitives._id_primitives import deal
from jembed.sharding._mapping import tracks_varying_axes
from jembed.sharding._route import Route
from jembed.sharding._schemes import Axes


def _as_bits(move: Callable[[Array], Array]) -> Callable[[Array], Array]:
    """On CPUs, XLA would send 16-bit floats as float32."""

    @jax.custom_jvp
    def narrow(array: Array) -> Array:
        return lax.bitcast_convert_type(
            move(lax.bitcast_convert_type(array, np.uint16)), array.dtype
        )

    narrow.defjvp(lambda primals, tangents: (narrow(*primals), move(*tangents)))
    return lambda array: (narrow if array.dtype in (jnp.bfloat16, jnp.float16) else move)(array)


def all_gather(tree: Any, axes: Axes) -> Any:
    """Every device's arrays, along a new first axis."""

    def one(array: Array) -> Array:
        if not axes:
            return array[None]
        if not tracks_varying_axes():
            return lax.all_gather(array, axes)
        return lax.all_gather(vary_along(array, axes), axes, to="invarying")

    return jax.tree.map(_as_bits(one), tree)


def gather_bags(
    rows: Array, offsets: Array | None, weights: Array | None, axes: Axes, bag_size: int | None
) -> tuple:
    """Every device's bags as one batch. They are as `Kernels.join` gives them."""
    rows, weights = all_gather((rows, weights), axes)
    if bag_size:
        offsets = lax.iota(np.int32, rows.size // bag_size + 1) * bag_size
    elif offsets is not None:
        offsets = join_offsets(all_gather(offsets, axes), rows.shape[1])
    return rows.reshape(-1), offsets, None if weights is None else weights.reshape(-1)


def all_to_all(tree: Any, axes: Axes) -> Any:
    """Sends `array[d]` to device d, which finds it at the sender's index."""

    def one(array: Array) -> Array:
        return lax.all_to_all(vary_along(array, axes), axes, 0, 0) if axes else array

    return jax.tree.map(_as_bits(one), tree)


class Rounds(NamedTuple):
    """The rounds of an all-to-all. XLA merges a lookup's first plan with its gradient's."""

    route: Route
    rows_each: int
    num_rows: int
    """How many rows a device has to send, with repeats."""
    implementation: Any

    @property
    def bucket_size(self) -> int:
        return self.route.transport.bucket_size(self.num_rows, self.route.num_owners)

    @property
    def can_overflow(self) -> bool:
        return self.bucket_size < min(self.num_rows, self.rows_each)

    def plan(self, rows: Array, axes: Axes) -> tuple[Buckets, Array]:
        """Also a limit: all along `axes` have a slot for each of their places below it."""
        buckets = deal(
            rows, num_owners=self.route.num_owners, rows_each=self.rows_each,
            bucket_size=self.bucket_size, implementation=self.implementation,
        )  # fmt: skip
        return buckets, lax.pmin(vary_along(buckets.left_out.min(), axes), axes)

    def by_owner(self, array: Array) -> Array:
        return array.reshape(self.route.num_owners, self.bucket_size, *array.shape[1:])

    def go_on(self, limit: Array) -> Array:
        return limit < self.rows_each
