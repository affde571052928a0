"""Plans one round of the all-to-all exchange, for rows or for their gradients."""

from typing import Any, NamedTuple

from jax import Array, lax

from jembed._core._kernel_types import Buckets
from jembed._core._varying import vary_along
from jembed._primitives._id_primitives import deal
from jembed.sharding import _traffic
from jembed.sharding._route import Route
from jembed.sharding._schemes import Axes


class Rounds(NamedTuple):
    """An exchange of one device's rows. XLA merges a lookup's first plan with its gradient's."""

    route: Route
    rows_each: int
    num_rows: int
    """How many rows a device has to send, with repeats."""
    implementation: Any

    @property
    def bucket_size(self) -> int:
        return _traffic.bucket_size(self.num_rows, self.route.num_owners, self.route.transport)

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
