"""A table's gradient, in a form whose size follows the batch."""

import dataclasses
import math
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import get_opaque_trace_state
from jax.typing import ArrayLike, DTypeLike

from jembed._core._entries import no_entries
from jembed._core._inputs import common_dtype
from jembed._core._kernel_types import NO_ROW, Entries, sum_dtype
from jembed._core._sealed import WAY_OUT, seal, unseal
from jembed._kernels._implementations import Implementation
from jembed._primitives._id_primitives import sort
from jembed._primitives._lookup_primitives import take_rows
from jembed._tables._layers import Layers, by_layer, in_layer
from jembed.sharding import _gradients as sharded
from jembed.sharding._mapping import size_of
from jembed.sharding._route import Route
from jembed.sharding._rows import to_logical
from jembed.sharding._shard_layout import ShardLayout

_LEAVES = ("_targets", "_sources", "_values", "_weights", "_winners")


class _ShowsTheWayOut(type):
    """JAX's error for two trees that do not match, as in optax's Adam, shows only their types."""

    def __repr__(cls) -> str:
        return f"<class 'jembed.{cls.__name__}', which is no array: {WAY_OUT}>"


@jax.tree_util.register_pytree_with_keys_class
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class SparseGrad(metaclass=_ShowsTheWayOut):
    """The gradient of a table as `jembed.grad` returns it, whose size follows the batch.

    It holds the batch's ids and a row for each bag. It can be added to or subtracted from another
    one or an array, and multiplied or divided by a scalar.

    It is a pytree, so it passes through `jit`, `vmap` and the outputs of `scan`. Its ids are
    opaque, so that arithmetic under `jax.tree.map` and plain optax fail on it rather than compute a
    wrong number. Use `jembed.Optimizer` and the functions of `jembed.optim` instead. A mapped
    function that changes only floats is refused too, until `coalesce` has summed each id's rows.

    Examples:
        >>> import jembed, jax.numpy as jnp
        >>> table, ids = jnp.ones((3, 2)), jnp.array([2, 0, 2])
        >>> grad = jembed.grad(lambda table: jembed.embedding(table, ids).sum())(table)
        >>> (grad + grad / 2).to_dense().tolist()
        [[1.5, 1.5], [0.0, 0.0], [3.0, 3.0]]
    """

    _targets: Array
    _sources: Array
    _values: Array
    _weights: Array | None
    _winners: Array | None  # The argmax of "max", under the name that stored pickles have.
    _table_shape: tuple[int, ...]
    _num_rows: int
    _dtype: np.dtype
    _implementation: Implementation | None
    _is_coalesced: bool
    _route: Route | None
    _is_zero: bool = False
    """It is the gradient of an array that the loss does not read."""
    _layers: int = 1
    """With a route: of how many layers each shard has some rows, as in `_tables/_layers.py`."""

    # Makes `array + grad` and `scalar * grad` come here.
    __array_ufunc__ = None
    __array_priority__ = 1000

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of `to_dense()`: the table's, after any axes that `vmap` or `scan` added.

        Examples:
            >>> import jembed, jax.numpy as jnp
            >>> table, ids = jnp.ones((3, 2)), jnp.array([2, 0, 2])
            >>> grad = jembed.grad(lambda table: jembed.embedding(table, ids).sum())(table)
            >>> grad.shape
            (3, 2)
        """
        return (*stacked_shape(self), *self._table_shape)

    @property
    def dtype(self) -> np.dtype:
        """The dtype of `to_dense()`.

        Examples:
            >>> import jembed, jax.numpy as jnp
            >>> table, ids = jnp.ones((3, 2)), jnp.array([2, 0, 2])
            >>> grad = jembed.grad(lambda table: jembed.embedding(table, ids).sum())(table)
            >>> grad.dtype
            dtype('float32')
        """
        return self._dtype

    @property
    def ndim(self) -> int:
        """The number of axes of `to_dense()`.

        Examples:
            >>> import jembed, jax.numpy as jnp
            >>> table, ids = jnp.ones((3, 2)), jnp.array([2, 0, 2])
            >>> grad = jembed.grad(lambda table: jembed.embedding(table, ids).sum())(table)
            >>> grad.ndim
            2
        """
        return len(self.shape)

    @property
    def ids(self) -> Array:
        """The distinct ids of the touched rows in ascending order, padded with -1.

        Examples:
            >>> import jembed, jax.numpy as jnp
            >>> table, ids = jnp.ones((3, 2)), jnp.array([2, 0, 2])
            >>> grad = jembed.grad(lambda table: jembed.embedding(table, ids).sum())(table)
            >>> grad.ids.tolist()
            [0, 2, -1]
        """
        return unseal(gathered(self).coalesce()._targets, np.int32)

    @property
    def rows(self) -> Array:
        """The gradient of each of `ids`, in at least float32 and padded with zeros.

        Examples:
            >>> import jembed, jax.numpy as jnp
            >>> table, ids = jnp.ones((3, 2)), jnp.array([2, 0, 2])
            >>> grad = jembed.grad(lambda table: jembed.embedding(table, ids).sum())(table)
            >>> grad.rows.tolist()
            [[1.0, 1.0], [2.0, 2.0], [0.0, 0.0]]
        """
        return gathered(self).coalesce()._values

    def to_dense(self) -> Array:
        """Converts the gradient to the one that `jax.grad` would have given.

        Returns:
            Array of this gradient's `shape` and `dtype`, with zeros in the rows that it does not
            touch.

        Examples:
            >>> import jembed, jax.numpy as jnp
            >>> table, ids = jnp.ones((3, 2)), jnp.array([2, 0, 2])
            >>> grad = jembed.grad(lambda table: jembed.embedding(table, ids).sum())(table)
            >>> grad.to_dense().tolist()
            [[1.0, 1.0], [0.0, 0.0], [2.0, 2.0]]
        """
        return self._for_each(lambda grad: _dense(grad))

    def coalesce(self) -> Self:
        """Sums the contributions to each row, so that there is one row for each distinct id.

        `ids` and `rows` each do this first, so call it once if you need both.

        Returns:
            A `SparseGrad` that stands for the same dense gradient.

        Examples:
            >>> import jembed, jax.numpy as jnp
            >>> table, ids = jnp.ones((3, 2)), jnp.array([2, 0, 2])
            >>> grad = jembed.grad(lambda table: jembed.embedding(table, ids).sum())(table)
            >>> summed = grad.coalesce()
            >>> summed.ids.tolist(), summed.rows[:, 0].tolist()
            ([0, 2, -1], [1.0, 2.0, 0.0])
        """
        if self._is_coalesced:
            return self

        def one(grad: SparseGrad) -> SparseGrad:
            route, entries = sharded.coalesced(*parts_of(grad))
            return dataclasses.replace(
                with_entries(grad, entries), _is_coalesced=True, _route=route
            )

        return self._for_each(one)

    def astype(self, dtype: DTypeLike) -> Self:
        """Changes the dtype of `to_dense()`. The sums are still made in at least float32.

        Args:
            dtype: A float dtype.

        Returns:
            A `SparseGrad` with the same ids and rows.

        Examples:
            >>> import jembed, jax.numpy as jnp
            >>> table, ids = jnp.ones((3, 2)), jnp.array([2, 0, 2])
            >>> grad = jembed.grad(lambda table: jembed.embedding(table, ids).sum())(table)
            >>> grad.astype(jnp.bfloat16)
            SparseGrad(shape=(3, 2), dtype=bfloat16)
        """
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
        if self._is_zero or other._is_zero:
            return other if self._is_zero else self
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

    def tree_flatten_with_keys(self) -> tuple[list, "_Static"]:
        leaves = [(jax.tree_util.GetAttrKey(name), getattr(self, name)) for name in _LEAVES]
        static: tuple = self._table_shape, self._num_rows, self._dtype
        static = (*static, self._implementation, self._is_coalesced, self._route)
        static = (*static, self._is_zero, self._layers)
        return leaves, _Static(static, None if self._is_coalesced else _Flattened(self))

    @classmethod
    def tree_unflatten(cls, static: "_Static", leaves: Sequence[Any]) -> Self:
        grad = cls(*leaves, *static.fields)
        if static.flattened is not None:
            static.flattened.check_rebuilt(grad)
        return grad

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


class _Flattened:
    """Tells `jax.tree.map` of the floats alone from a transform, which replaces the ids as well."""

    def __init__(self, grad: SparseGrad) -> None:
        arrays = grad._targets, grad._values
        # `equinox.partition` leaves None in place of the ids.
        self._has_ids = grad._targets is not None
        self._arrays = [weakref.ref(array) for array in arrays if isinstance(array, Array)]
        self._trace = get_opaque_trace_state()

    def check_rebuilt(self, grad: SparseGrad) -> None:
        if len(self._arrays) <= self._has_ids or not isinstance(grad._values, Array | np.ndarray):
            return
        *targets, values = (reference() for reference in self._arrays)
        is_half_new = grad._targets is next(iter(targets), None) and grad._values is not values
        if is_half_new and self._trace == get_opaque_trace_state():
            raise TypeError(
                "a function was mapped over the floats of a SparseGrad, which are one row for each"
                " use of an id, so it would not give the dense gradient's result. Map it over"
                " grad.coalesce(), which has one row for each id; jembed.optim.scale multiplies."
            )


@dataclasses.dataclass(frozen=True)
class _Static:
    fields: tuple
    flattened: _Flattened | None = dataclasses.field(compare=False, repr=False)


def from_entries(
    entries: Entries,
    table_shape: tuple[int, ...],
    num_rows: int,
    dtype: np.dtype,
    implementation: Implementation | None,
    route: Route | None = None,
    layers: int = 1,
) -> SparseGrad:
    targets, sources, values, weights, argmax = entries
    return SparseGrad(
        seal(targets),
        seal(sources),
        values,
        None if weights is None else seal(weights),
        None if argmax is None else seal(argmax),
        table_shape,
        num_rows,
        np.dtype(dtype),
        implementation,
        False,
        route,
        _layers=layers,
    )


def zero_gradient(shape: tuple[int, ...], dtype: np.dtype) -> SparseGrad:
    """One that touches no row."""
    grad = from_entries(no_entries(math.prod(shape[1:]), dtype), shape, shape[0], dtype, None)
    values = grad._values.astype(sum_dtype(dtype))
    return dataclasses.replace(grad, _values=values, _is_coalesced=True, _is_zero=True)


def is_zero(grad: Any) -> bool:
    return is_sparse(grad) and grad._is_zero


def with_entries(like: SparseGrad, entries: Entries) -> SparseGrad:
    static = like._table_shape, like._num_rows, like.dtype, like._implementation
    return from_entries(entries, *static, like._route, like._layers)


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


def route_of(grad: SparseGrad) -> Route | None:
    return grad._route


def layers_of(grad: SparseGrad) -> int:
    return grad._layers


def parts_of(grad: SparseGrad) -> tuple[Route | None, Entries, int, Implementation | None]:
    """The arguments that most functions of sharding/_gradients.py take."""
    return grad._route, entries_of(grad), grad._num_rows, grad._implementation


def _dense(grad: SparseGrad) -> Array:
    if grad._is_zero:
        return jnp.zeros(grad._table_shape, grad.dtype)
    route, entries, num_rows, implementation = parts_of(grad)
    dense = sharded.to_dense(route, entries, num_rows, grad.dtype, implementation, of_table=False)
    return split_layers(dense, grad._layers, route).reshape(grad._table_shape)


def split_layers(dense: Array, count: int, route: Route | None) -> Array:
    """A gradient whose shards each have their rows of `count` layers, with an axis for those."""
    if route is None or count == 1:
        return dense
    return Layers((count,), route.mesh, route.rows, route.columns).split(dense)


def gathered(grad: SparseGrad) -> SparseGrad:
    """A sharded table's gradient, all of it on every device."""
    if grad._route is None:
        return grad

    def one(grad: SparseGrad) -> SparseGrad:
        route, entries, num_rows, implementation = parts_of(grad)
        assert route is not None
        whole = sharded.gathered(route, entries, num_rows)
        shape = sharded.rows_in_all(route, num_rows), whole.values.shape[1]
        table_shape = grad._table_shape
        if math.prod(table_shape) != math.prod(shape):  # It was one shard, inside a shard_map.
            table_shape = (
                shape
                if grad._layers == 1
                else (*table_shape[:-2], shape[0] // grad._layers, shape[1])
            )
        if (layers := grad._layers) > 1:
            shards = size_of(route.mesh, route.rows)
            targets = by_layer(whole.targets, layers, shape[0] // (layers * shards), shards)
            whole = whole._replace(targets=targets)
        return from_entries(whole, table_shape, shape[0], grad.dtype, implementation)

    return grad._for_each(one)


def rerouted(grad: SparseGrad, route: Route | None) -> SparseGrad:
    if route == grad._route:
        return grad

    def one(grad: SparseGrad) -> SparseGrad:
        entries = sharded.rerouted(entries_of(grad), grad._route, route, grad._num_rows)
        return dataclasses.replace(with_entries(grad, entries), _route=route)

    return grad._for_each(one)


@to_logical.register
def _in_logical_order(grad: SparseGrad, layout: ShardLayout) -> SparseGrad:
    grad, num_rows = gathered(grad), sum(layout.order.sizes)
    entries, (*layers, num_stored, width) = entries_of(grad), grad._table_shape
    layer, stored = jnp.divmod(entries.targets, num_stored)
    is_row, count = (layer >= 0) & (layer < math.prod(layers)), math.prod(layers)
    rows = layout.order.logical_rows(jnp.where(is_row, stored, NO_ROW))
    entries = entries._replace(targets=in_layer(rows, layer, count, num_rows))
    shape = *layers, num_rows, width
    return from_entries(entries, shape, count * num_rows, grad.dtype, grad._implementation)


def coalesced_by_first_use(grad: Any) -> Any:
    """With the rows in the order of the batch. That of a cache's slots differs from run to run."""
    if not is_sparse(grad) or grad._route or grad._is_coalesced or stacked_shape(grad):
        return grad
    targets, implementation = entries_of(grad).targets, grad._implementation
    summed = entries_of(grad.coalesce())
    if (size := summed.targets.size) == 0 or targets.size == 0:
        return grad
    is_row = (targets >= 0) & (targets < grad._num_rows)
    targets = jnp.where(is_row, targets, grad._num_rows)
    ascending, positions = sort(targets, implementation=implementation)
    is_first = ascending != jnp.pad(ascending[:-1], (1, 0), constant_values=-1)
    places = jnp.where(is_first, jnp.cumsum(is_first, dtype=np.int32) - 1, size)
    first_uses = jnp.full(size, targets.size, np.int32).at[places].set(positions, mode="drop")
    order = sort(first_uses, implementation=implementation)[1]
    values = take_rows(summed.values, order, summed.values.dtype, implementation)
    moved = with_entries(grad, summed._replace(targets=summed.targets[order], values=values))
    return dataclasses.replace(moved, _is_coalesced=True)


def coalesced_rows(grad: SparseGrad) -> Array | None:
    """An array with each element of the gradient once, and else zeros, if it has one already."""
    return grad._values if grad._is_coalesced else None


def stacked_shape(grad: SparseGrad) -> tuple[int, ...]:
    """The leading axes that `vmap` or `scan` added."""
    return grad._values.shape[:-2]


def has_whole_rows(grad: SparseGrad) -> bool:
    """False for the gradient of a selection along a later axis, whose rows are shorter pieces."""
    return grad._num_rows == grad._table_shape[0]


def can_add_up(grads: Sequence[Any]) -> bool:
    is_alike = (
        all(map(is_sparse, grads)) and len({(g.shape, g._num_rows, g._layers) for g in grads}) == 1
    )
    return is_alike and sharded.can_reroute([grad._route for grad in grads])


def add_up(grads: Sequence[SparseGrad]) -> SparseGrad:
    shape, num_rows = grads[0]._table_shape, grads[0]._num_rows
    implementation = next(filter(None, map(implementation_of, grads)), None)
    dtype = common_dtype(*(grad.dtype for grad in grads))
    route = sharded.common_route([grad._route for grad in grads])
    parts = [entries_of(rerouted(grad, route)) for grad in grads]
    entries = sharded.join(route, parts, num_rows, implementation)
    return from_entries(entries, shape, num_rows, dtype, implementation, route, grads[0]._layers)


def is_sparse(value: Any) -> bool:
    return isinstance(value, SparseGrad)


def summed_over_first_axis(stacked: SparseGrad) -> SparseGrad:
    """The sum of the gradients that `scan` or `vmap` has stacked."""

    def flatten(grad: SparseGrad) -> SparseGrad:
        return with_entries(grad, sharded.flatten(grad._route, entries_of(grad)))

    for _ in stacked_shape(stacked)[1:]:
        flatten = jax.vmap(flatten, in_axes=1)  # type: ignore[assignment]
    return flatten(stacked)
