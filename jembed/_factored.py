"""A table's gradient while a jaxpr is being evaluated: a sum that has not been carried out."""

import dataclasses
import math
from typing import Self

import jax.numpy as jnp
import numpy as np
from jax import Array

from jembed._entries import no_entries
from jembed._implementations import Implementation
from jembed._kernel_types import Entries
from jembed._sparse_grad import join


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

    @classmethod
    def zeros(cls, shape: tuple[int, ...], dtype: np.dtype) -> Self:
        return cls(shape, dtype, (shape[0], math.prod(shape[1:])))

    def can_add(self, other: Self) -> bool:
        return not self.terms or not other.terms or self.matrix_shape == other.matrix_shape

    def __add__(self, other: Self) -> Self:
        return dataclasses.replace(
            self if self.terms else other,
            terms=self.terms + other.terms,
            implementation=self.implementation or other.implementation,
            carries=self.carries + other.carries,
        )

    def require_whole(self) -> None:
        if self.carries:
            raise CarryWasRead(self.carries[-1])

    def entries(self) -> Entries:
        """All the terms as one, without the carries."""
        if not self.terms:
            return no_entries(self.matrix_shape[1], self.dtype)
        return join(self.terms, self.matrix_shape[0], self.implementation)

    def with_entries(self, entries: Entries) -> Self:
        return dataclasses.replace(self, terms=(entries,))


def zero_after(array: Array) -> Array:
    """An int32 0 that XLA cannot know until `array` has been computed."""
    return jnp.minimum(jnp.any(array[(slice(1),) * array.ndim] == 0).astype(np.int32), 0)
