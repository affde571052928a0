"""A table's gradient, in a form whose size follows the batch."""

import dataclasses
import sys
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jembed import _entries
from jembed._implementations import Implementation
from jembed._inputs import common_dtype
from jembed._kernel_types import Entries, sum_dtype
from jembed._lookup_primitives import scatter
from jembed._sealed import seal, unseal
from jembed._update_primitives import coalesce

_LEAVES = ("_targets", "_sources", "_values", "_weights", "_winners")


@jax.tree_util.register_pytree_with_keys_class
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class SparseGrad:
    """The gradient of a table, as `jembed.grad` returns it: the ids, and a row for each bag.

    It can be added to another one or to an array, and multiplied or divided by a scalar. It is a
    pytree, so it passes through `jit`, `vmap` and the outputs of `scan`. Its ids are opaque, so
    `jax.tree.map` and plain optax fail on it, and do not compute a wrong number.
    """

    _targets: Array
    _sources: Array
    _values: Array
    _weights: Array | None
    _winners: Array | None
    _table_shape: tuple[int, ...]
    _num_rows: int
    _dtype: np.dtype
    _implementation: Implementation | None
    _is_coalesced: bool

    # Makes `array + grad` and `scalar * grad` come here.
    __array_ufunc__ = None
    __array_priority__ = 1000

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of `to_dense()`: the table's, after any axes that `vmap` or `scan` added."""
        return (*stacked_shape(self), *self._table_shape)

    @property
    def dtype(self) -> np.dtype:
        return self._dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def ids(self) -> Array:
        """The distinct ids of the touched rows, in ascending order, padded with -1."""
        return unseal(self.coalesce()._targets, np.int32)

    @property
    def rows(self) -> Array:
        """The float32 gradient of each of `ids`, padded with zeros."""
        return self.coalesce()._values

    def to_dense(self) -> Array:
        """The gradient that `jax.grad` would have given."""
        return self._for_each(lambda grad: _dense(grad))

    def coalesce(self) -> Self:
        """The same gradient with one row for each distinct id; see `ids` and `rows`."""
        if self._is_coalesced:
            return self

        def one(grad: SparseGrad) -> SparseGrad:
            entries = _coalesced(entries_of(grad), grad._num_rows, grad._implementation)
            return dataclasses.replace(with_entries(grad, entries), _is_coalesced=True)

        return self._for_each(one)

    def astype(self, dtype: DTypeLike) -> Self:
        """Changes the dtype of `to_dense()`. The sums are still made in float32."""
        return dataclasses.replace(self, _dtype=np.dtype(dtype))

    def __add__(self, other: Any) -> Any:
        if isinstance(other, int | float) and other == 0:  # as in sum(grads)
            return self
        if getattr(other, "shape", None) != self.shape:
            raise ValueError(
                f"a SparseGrad of the shape {self.shape} can only be added to a gradient of that"
                f" shape, not to {getattr(other, 'shape', other)}."
            )
        if not isinstance(other, SparseGrad):
            return self.to_dense() + other
        if not can_add_up((self, other)):
            return self.to_dense() + other.to_dense()
        return self._for_each(lambda *pair: add_up(pair), other)

    def __sub__(self, other: Any) -> Any:
        return self + -other

    def __rsub__(self, other: Any) -> Any:
        return -self + other

    def __neg__(self) -> Self:
        return dataclasses.replace(self, _values=-self._values)

    def __mul__(self, factor: ArrayLike) -> Self:
        return self._scaled(jnp.multiply, factor)

    def __truediv__(self, divisor: ArrayLike) -> Self:
        return self._scaled(jnp.divide, divisor)

    __radd__ = __add__
    __rmul__ = __mul__

    def __getitem__(self, index: Any) -> Self:
        """Only `[...]`, which is how NNX reads a variable."""
        if index is not ...:
            raise TypeError("a SparseGrad cannot be indexed. Use .ids and .rows, or .to_dense().")
        return self

    def __array__(self, *_: Any, **__: Any) -> NoReturn:
        raise TypeError("a SparseGrad is not an array. Call .to_dense() for one.")

    def __repr__(self) -> str:
        return f"SparseGrad(shape={self._table_shape}, dtype={self.dtype})"

    def tree_flatten_with_keys(self) -> tuple[list, tuple]:
        _refuse_optax()
        leaves = [(jax.tree_util.GetAttrKey(name), getattr(self, name)) for name in _LEAVES]
        static = self._table_shape, self._num_rows, self._dtype
        return leaves, (*static, self._implementation, self._is_coalesced)

    @classmethod
    def tree_unflatten(cls, static: tuple, leaves: Sequence[Any]) -> Self:
        return cls(*leaves, *static)

    def _scaled(self, operation: Callable[[Array, Array], Array], by: Any) -> Self:
        if isinstance(by, SparseGrad) or jnp.ndim(by) != 0:
            raise TypeError("a SparseGrad can only be scaled by a scalar. Call .to_dense() first.")
        # In float32, or undoing a loss scale would lose what the scale had kept.
        wide = sum_dtype(self._values.dtype)
        values = operation(self._values.astype(wide), jnp.asarray(by).astype(wide))
        return dataclasses.replace(self, _values=values)

    def _for_each(self, function: Callable, *others: Self) -> Any:
        for _ in stacked_shape(self):
            function = jax.vmap(function)
        return function(self, *others)


def _refuse_optax() -> None:
    """optax would fail on the opaque ids anyway, but with a message that gives no hint why."""
    frame: Any = sys._getframe(2)
    while frame and frame.f_globals.get("__name__", "").startswith(("jax._src.tree", "jax.tree")):
        frame = frame.f_back
    if frame and frame.f_globals.get("__name__", "").startswith("optax."):
        raise TypeError(
            "optax cannot take a SparseGrad. Train with jembed.Optimizer, which takes the place of"
            " nnx.Optimizer; use the norm and the clipping of jembed.optim; or call .to_dense()."
        )


def from_entries(
    entries: Entries,
    table_shape: tuple[int, ...],
    num_rows: int,
    dtype: np.dtype,
    implementation: Implementation | None,
) -> SparseGrad:
    targets, sources, values, weights, winners = entries
    return SparseGrad(
        seal(targets),
        seal(sources),
        values,
        None if weights is None else seal(weights),
        None if winners is None else seal(winners),
        table_shape,
        num_rows,
        np.dtype(dtype),
        implementation,
        False,
    )


def with_entries(like: SparseGrad, entries: Entries) -> SparseGrad:
    return from_entries(
        entries, like._table_shape, like._num_rows, like.dtype, like._implementation
    )


def entries_of(grad: SparseGrad) -> Entries:
    wide = sum_dtype(grad._values.dtype)
    weights = grad._weights
    if weights is not None:
        weights = unseal(weights, np.float32 if weights.shape[-1] == 1 else np.float64).astype(wide)
    return Entries(
        unseal(grad._targets, np.int32),
        unseal(grad._sources, np.int32),
        grad._values,
        weights,
        None if grad._winners is None else unseal(grad._winners, np.int32),
    )


def implementation_of(grad: SparseGrad) -> Implementation | None:
    """What the lookup asked for, which its gradient then uses too."""
    return grad._implementation


def _dense(grad: SparseGrad) -> Array:
    return scatter(
        entries_of(grad),
        num_rows=grad._num_rows,
        dtype=grad.dtype,
        implementation=grad._implementation,
        into="rows",
        of_table=False,
    ).reshape(grad._table_shape)


def _coalesced(entries: Entries, num_rows: int, implementation: Implementation | None) -> Entries:
    return _entries.one_entry_each(
        *coalesce(entries, num_rows=num_rows, implementation=implementation)
    )


def join(parts: Sequence[Entries], num_rows: int, implementation: Implementation | None) -> Entries:
    """The entries of the sum of `parts`."""
    if any(part.winners is None for part in parts):
        # A mask is for all the entries or for none, so max's gradient is summed up first.
        parts = [
            part if part.winners is None else _coalesced(part, num_rows, implementation)
            for part in parts
        ]
    return _entries.concatenate(parts)


def stacked_shape(grad: SparseGrad) -> tuple[int, ...]:
    """The leading axes that `vmap` or `scan` added."""
    return grad._values.shape[:-2]


def has_whole_rows(grad: SparseGrad) -> bool:
    """False for the gradient of a selection along a later axis, whose rows are shorter pieces."""
    return grad._num_rows == grad._table_shape[0]


def can_add_up(grads: Sequence[Any]) -> bool:
    return all(map(is_sparse, grads)) and len({(g.shape, g._num_rows) for g in grads}) == 1


def add_up(grads: Sequence[SparseGrad]) -> SparseGrad:
    shape, num_rows = grads[0]._table_shape, grads[0]._num_rows
    implementation = next(filter(None, map(implementation_of, grads)), None)
    dtype = common_dtype(*(grad.dtype for grad in grads))
    entries = join([entries_of(grad) for grad in grads], num_rows, implementation)
    return from_entries(entries, shape, num_rows, dtype, implementation)


def is_sparse(value: Any) -> bool:
    return isinstance(value, SparseGrad)
