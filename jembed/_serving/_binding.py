"""Lookups for a server, from NumPy to NumPy."""

import weakref
from collections.abc import Callable, Mapping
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
from jembed._ids._keys import Keys
from jembed._ids._split_keys import SplitKeys
from jembed._kernels._implementations import direct_lookup
from jembed._nn._collection import EmbeddingCollection, pooled_features
from jembed._nn._modules import Embed, EmbeddingBag
from jembed._nn._single_table import location_of
from jembed._primitives._quantized import QuantizedTable
from jembed._serving._requests import Padding, flattened
from jembed._tables._owners import owners_in
from jembed._tables._placement import offload_of

_INT32, _INT64, _FLOAT32 = map(np.dtype, (np.int32, np.int64, np.float32))


def bind_lookup(module: Embed | EmbeddingBag | EmbeddingCollection) -> Callable[..., Any]:
    """Makes a function that does a module's lookup at the least cost for each call, for a server.

    On a CPU, the function of an `Embed` or an `EmbeddingBag` calls the native kernel directly. That
    takes a few microseconds, and compiles nothing, whatever the shapes of its inputs. It goes
    through `jit` for anything else: a collection, a table that is on a GPU, sharded or virtual,
    `max_norm`, `promote_dtype`, a weighted average, or `Bags` that are not pooled. It then pads the
    inputs, so that requests of all sizes share a few compilations.

    The function sees the table's rows as they are at each call, so it follows training and deltas.
    Any number of threads may call it. It treats a bad id as a compiled call does. It cannot be
    traced or differentiated.

    Args:
        module: An `Embed`, an `EmbeddingBag` or an `EmbeddingCollection`, which may be frozen.

    Returns:
        A function that takes the module's inputs, and returns its results as NumPy arrays. For a
        frozen table, the inputs may be `Keys`.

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

    compiled = _CompiledLookup(module)
    return _BoundLookup(module, compiled) if type(module) in (Embed, EmbeddingBag) else compiled


class _CompiledLookup:
    def __init__(self, module: Any) -> None:
        self._module, self._padding = module, Padding()
        # A subclass may do anything in its own `__call__`.
        kinds = Embed, EmbeddingBag, EmbeddingCollection
        self._may_pad = any(type(module).__call__ is kind.__call__ for kind in kinds)

    def __call__(self, *inputs: Any, **options: Any) -> Any:
        inputs, module = _with_split_keys(inputs), self._module
        if not self._may_pad or not inputs or options.keys() - {"concat", "weights"}:
            return self._run(*inputs, **options)
        if isinstance(module, EmbeddingCollection):
            return self._of_features(*inputs, **options)
        return self._of_table(*inputs, **options)

    def _of_table(self, inputs: Any, weights: Any = None) -> Any:
        is_pooled = isinstance(self._module, EmbeddingBag)
        if (ids := flattened(inputs, weights, is_pooled, in_collection=False)) is None:
            inputs = np.asarray(inputs) if isinstance(inputs, list | tuple) else inputs
            return self._run(inputs, *(() if weights is None else (np.asarray(weights),)))
        return ids.cut(self._run(self._padding({0: ids})[0]))

    def _of_features(self, features: Any, *, concat: bool = False) -> Any:
        known, flat = pooled_features(self._module), {}
        for name, value in features.items() if isinstance(features, Mapping) else ():
            if name in known and (ids := flattened(value, None, known[name], in_collection=True)):
                flat[name] = ids
        is_uneven = concat and len({ids.batch for ids in flat.values()}) > 1
        if not flat or len(flat) < len(features) or is_uneven:
            return self._run(features, concat=concat)
        rows = self._run(self._padding(flat, is_joined=concat), concat=concat)
        if concat:
            return next(iter(flat.values())).cut(rows)
        return {name: flat[name].cut(own) for name, own in rows.items()}

    def _run(self, *inputs: Any, **options: Any) -> Any:
        for leaf in jax.tree.leaves(inputs):
            if isinstance(leaf, np.ndarray):  # jit would cut an id to 32 bits.
                check_fits(leaf, "ids")
        static = tuple((n, options.pop(n)) for n in ("concat", "out_sharding") if n in options)
        return jax.device_get(_call(self._module, inputs, options, static))


def _with_split_keys(inputs: tuple) -> tuple:
    def split(value: Any) -> Any:
        if isinstance(value, dict):
            return {name: split(each) for name, each in value.items()}
        return SplitKeys.from_keys(value) if isinstance(value, Keys) else value

    return tuple(map(split, inputs))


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
        return self._compiled(inputs, *(() if weights is None else (weights,)), **options)


def _as_signed(ids: Any, policy: Any) -> np.ndarray | None:
    """None for ids that only the module knows what to do with."""
    if not isinstance(ids, np.ndarray | Array | list | tuple | int):
        return None
    signed, own_policy = as_ids(ids, policy)
    return np.asarray(signed) if own_policy.padding_id == policy.padding_id else None
