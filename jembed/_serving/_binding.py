"""Lookups for a server, from NumPy to NumPy."""

import weakref
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from jembed._core._inputs import as_weights, check_fits
from jembed._core._kernel_types import AVERAGES
from jembed._core._values import physical, value_of
from jembed._ids._bags import Bags
from jembed._ids._checking import as_ids
from jembed._kernels._implementations import direct_lookup
from jembed._nn._collection import EmbeddingCollection
from jembed._nn._modules import Embed, EmbeddingBag
from jembed._nn._single_table import location_of
from jembed._primitives._quantized import QuantizedTable
from jembed._tables._owners import owners_in
from jembed._tables._placement import offload_of

_INT32, _INT64, _FLOAT32 = map(np.dtype, (np.int32, np.int64, np.float32))


def bind_lookup(module: Embed | EmbeddingBag | EmbeddingCollection) -> Callable[..., Any]:
    """Makes a function that does a module's lookup at the least cost for each call, for a server.

    On a CPU, the function of an `Embed` or an `EmbeddingBag` calls the native kernel directly. That
    takes a few microseconds, and compiles nothing, whatever the shapes of its inputs. It goes
    through `jit` for anything else: a collection, a table that is on a GPU, sharded or virtual,
    `max_norm`, `promote_dtype`, a weighted average, or `Bags` that are not pooled.

    The function sees the table's rows as they are at each call, so it follows training and deltas.
    Any number of threads may call it. It treats a bad id as a compiled call does. It cannot be
    traced or differentiated.

    Args:
        module: An `Embed`, an `EmbeddingBag` or an `EmbeddingCollection`, which may be frozen.

    Returns:
        A function that takes the module's inputs, and returns its results as NumPy arrays.

    Raises:
        TypeError: If `module` is of another type, or has an offloaded table.

    Examples:
        >>> import jembed, numpy as np
        >>> from flax import nnx
        >>> rows = np.array([[1.0, 2.0], [3.0, 4.0], [5.0, 6.0]])
        >>> history = jembed.EmbeddingBag(3, 2, embedding_init=rows, rngs=nnx.Rngs(0))
        >>> look_up = jembed.bind_lookup(history)
        >>> look_up(jembed.Bags.from_lists([[0, 1], [2]])).tolist()
        [[4.0, 6.0], [5.0, 6.0]]
    """
    if not isinstance(module, Embed | EmbeddingBag | EmbeddingCollection):
        raise TypeError(
            f"module is a {type(module).__name__}, but must be one of jembed's NNX modules. For a"
            " whole model, use nnx.jit_partial."
        )
    if any(offload_of(owner.placement) for owner in owners_in(module)):
        raise TypeError(
            "an offloaded table's batches come from prefetch, so its lookup cannot be bound. Bind"
            " the copy that jembed.for_serving makes."
        )

    def compiled(*inputs: Any, **options: Any) -> Any:
        for leaf in jax.tree.leaves(inputs):
            if isinstance(leaf, np.ndarray):  # jit would cut an id to 32 bits.
                check_fits(leaf, "ids")
        static = tuple((n, options.pop(n)) for n in ("concat", "out_sharding") if n in options)
        return jax.device_get(_call(module, inputs, options, static))

    # A subclass may do anything in its own `__call__`.
    return _BoundLookup(module, compiled) if type(module) in (Embed, EmbeddingBag) else compiled


@jax.jit(static_argnums=3)
def _call(module: nnx.Module, inputs: tuple, options: dict[str, Any], static: tuple) -> Any:
    return module(*inputs, **options, **dict(static))  # type: ignore[operator]


class _BoundLookup:
    """It keeps no array between calls, since the table could then not be changed in place."""

    def __init__(self, module: Any, compiled: Callable[..., Any]) -> None:
        self._module, self._compiled = module, compiled
        self._mode = getattr(module, "mode", None)
        self._bound: tuple[Callable[[], Any], Any, Any, bool] = lambda: None, None, None, False

    def _bind(self, table: Any, array: Any) -> tuple:
        module, lookup, policy = self._module, None, None
        (owner,) = owners_in(module)
        is_plain = module.max_norm is None and getattr(module, "promote_dtype", None) is None
        if not isinstance(array, Array):
            return lambda: None, None, None, False
        if is_plain and owner.key_index is None:
            _, policy, implementation, _ = location_of(module, table)
            lookup = direct_lookup(
                array, value_of(table).codec, policy, self._mode, module.dtype, implementation
            )
        # Python's buffer protocol has no bfloat16.
        self._bound = bound = weakref.ref(array), lookup, policy, array.dtype == jnp.bfloat16
        return bound

    def __call__(self, inputs: Any, weights: Any = None, **options: Any) -> Any:
        array = table = self._module.embedding.get_raw_value()
        if type(table) is QuantizedTable:
            array = physical(table)
        seen, lookup, policy, needs_view = self._bound
        if seen() is not array:
            _, lookup, policy, needs_view = self._bind(table, array)
        offsets: Any
        layout: tuple[int, ...]
        is_ragged, mode = type(inputs) is Bags, self._mode
        ids, offsets, factors = (
            (inputs.ids, inputs.offsets, inputs.weights) if is_ragged else (inputs, None, weights)
        )
        if lookup is not None and not options:
            if type(ids) is not np.ndarray or not (ids.dtype is _INT32 or ids.dtype is _INT64):
                ids = _as_signed(ids, policy)
            if is_ragged:
                layout = (offsets.size - 1,)
                fits = mode is not None and weights is None and offsets.ndim == 1
            else:
                layout = () if ids is None else ids.shape[:-1] if mode else ids.shape
                fits = bool(layout) if mode else weights is None
            if fits and ids is not None and (factors is None or mode not in AVERAGES):
                if factors is not None:
                    factors = np.ascontiguousarray(as_weights(factors, ids.shape), _FLOAT32)
                return lookup(
                    np.asarray(array) if needs_view else array,
                    np.ascontiguousarray(ids),
                    offsets if offsets is None else np.ascontiguousarray(offsets),
                    factors,
                    layout,
                )
        inputs = np.asarray(inputs) if isinstance(inputs, list | tuple) else inputs
        extra = () if weights is None else (np.asarray(weights),)
        return self._compiled(inputs, *extra, **options)


def _as_signed(ids: Any, policy: Any) -> np.ndarray | None:
    """None for ids that only the module knows what to do with."""
    if not isinstance(ids, np.ndarray | Array | list | tuple | int):
        return None
    signed, own_policy = as_ids(ids, policy)
    return np.asarray(signed) if own_policy.padding_id == policy.padding_id else None
