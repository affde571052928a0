"""A table's gradient while a jaxpr is being evaluated: a sum that has not been carried out."""

import dataclasses
import math
from typing import Any, Self

import numpy as np

from jembed._autodiff._layered_grad import join_entries
from jembed._core._entries import no_entries
from jembed._core._kernel_types import Entries
from jembed._kernels._implementations import Implementation
from jembed.sharding import _gradients as sharded
from jembed.sharding._route import Route


class CarryWasRead(Exception):
    """A scan does more with a carry than add to it, so that carry has to be dense."""

    def __init__(self, carry: object) -> None:
        self.carry = carry


@dataclasses.dataclass(frozen=True, eq=False)
class Factored:
    """The sum of `terms`, which is zero if there are none."""

    shape: tuple[int, ...]
    dtype: np.dtype
    matrix_shape: tuple[int, int]
    """The terms' rows and columns, of which `shape` is a reshape."""
    terms: tuple[Entries, ...] = ()
    implementation: Implementation | None = None
    carries: tuple[object, ...] = ()
    """Stand-ins for what the earlier steps of enclosing scans have added."""
    route: Route | None = None
    """Where the terms lie, if it is on many devices."""
    layers: int = 1
    """With a route: of how many layers each shard has some rows, as in `_tables/_layers.py`."""

    @classmethod
    def zeros(cls, shape: tuple[int, ...], dtype: np.dtype) -> Self:
        return cls(shape, dtype, (shape[0], math.prod(shape[1:])))

    def can_add(self, other: Self) -> bool:
        if not self.terms or not other.terms:
            return True
        routes = self.route, other.route
        is_alike = (self.matrix_shape, self.layers) == (other.matrix_shape, other.layers)
        return is_alike and sharded.can_reroute(routes)

    def __add__(self, other: Self) -> Self:
        filled = [each for each in (self, other) if each.terms] or [other]
        route = sharded.common_route([each.route for each in filled])
        terms = tuple(
            sharded.rerouted(term, each.route, route, each.matrix_shape[0])
            for each in filled
            for term in each.terms
        )
        return dataclasses.replace(
            filled[0],
            terms=terms,
            implementation=self.implementation or other.implementation,
            carries=self.carries + other.carries,
            route=route,
        )

    def require_whole(self) -> None:
        if self.carries:
            raise CarryWasRead(self.carries[-1])

    def entries(self) -> Entries:
        """All the terms as one, without the carries."""
        if not self.terms:
            return no_entries(self.matrix_shape[1], self.dtype)
        return sharded.join(self.route, self.terms, self.matrix_shape[0], self.implementation)

    def with_entries(self, entries: Entries) -> Self:
        return dataclasses.replace(self, terms=(entries,))

    def stacked(self, entries: Entries, first: Any, count: int) -> Self:
        """The gradient of `count` layers, given the entries of each one from the `first` on."""
        (num_rows, width), route = self.matrix_shape, self.route
        return dataclasses.replace(
            self.with_entries(join_entries(route, entries, num_rows, first, count)),
            shape=(count, *self.shape),
            matrix_shape=(count * num_rows, width),
            layers=count * self.layers if route else 1,
        )
