"""Brings a request to one of a few sizes, and to the device as one array.

The host only joins the bytes. The program takes them apart and fills the padding, with copies of
the first row and with bags of the first id. So padding has no id that the request lacks, and gives
`top_k` no query of zeros, which would tie every row.
"""

import itertools
import math
import operator
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jembed._core._sizes import padded_size, rounded_up
from jembed._serving._signature import Node, arrays_in, builder_of, ragged_in, reader_of

Sizes = tuple[int, ...]
"""A value for each of the symbols."""

_shape = operator.attrgetter("shape")
_ZEROS, _WORD = itertools.repeat(b"\0"), np.dtype(np.uint32)
_MOST_PLANS = 4096
_MANY_ROWS = 1024
_SMALLEST_CAPACITY = 64


class Packing(NamedTuple):
    """What follows from the shapes of a request's arrays."""

    padded: Sizes
    header: bytes
    lengths: list[int]
    """Of each array's part, in bytes."""
    cuts: list[Any]
    """For each result."""


def shape_of(node: Node, sizes: Mapping[str, int]) -> tuple[int, ...]:
    return tuple(n if type(n) is int else n[0] * sizes[n[1]] + n[2] for n in node["shape"])


def symbols_in(node: Node) -> list[str]:
    sizes = (size for _, array in arrays_in(node, "") for size in array["shape"])
    return list(dict.fromkeys(size[1] for size in sizes if type(size) is not int))


def first_symbol(node: Node) -> str | None:
    return next((size[1] for size in node["shape"][:1] if type(size) is not int), None)


def capacities_in(inputs: Node) -> set[str]:
    """The symbols that count ids, and not bags."""
    pairs = [[*map(first_symbol, pair)] for pair in ragged_in(inputs)]
    return {ids for ids, _ in pairs if ids} - {offsets for _, offsets in pairs}


class Requests:
    """For the `program` of an export's manifest."""

    def __init__(self, program: Mapping[str, Any]) -> None:
        inputs, results = program["inputs"], program["results"]
        self.symbols = symbols_in(inputs)
        self._paths, self._inputs = _paths_and_nodes(inputs, "inputs")
        self._results = _paths_and_nodes(results, "")[1]
        self._read, self.build = reader_of(inputs, "inputs"), builder_of(results)
        nodes = [node for _, node in inputs["children"]]
        self._read_single = reader_of(nodes[0], "inputs[0]") if len(nodes) == 1 else None
        self._ids_of = {id(offsets): ids for ids, offsets in ragged_in(inputs)}
        self._batches: list[str] = program["padded_batches"]
        self._shares: dict[str, int] = program["padded_capacities"]
        self._bags_in = {
            first_symbol(ids): offsets["shape"][0]
            for ids, offsets in ragged_in(inputs)
            if first_symbol(offsets)
        }
        self._plans: dict[tuple, Packing] = {}
        self._lengths: dict[Sizes, list[int]] = {}

    def pack(self, inputs: tuple) -> tuple[Packing, np.ndarray]:
        arrays: list[np.ndarray] = []
        if len(inputs) == 1 and self._read_single is not None:
            self._read_single(inputs[0], arrays)
        else:
            self._read(inputs, arrays)
        shapes = tuple(map(_shape, arrays))
        if (plan := self._plans.get(shapes)) is None:
            if len(self._plans) >= _MOST_PLANS:
                self._plans, self._lengths = {}, {}
            sizes = self.sizes_of(arrays)
            self._plans[shapes] = plan = self.plan(sizes, self.padded(sizes))
        return plan, words_of(plan, arrays)

    def sizes_of(self, arrays: Sequence[np.ndarray]) -> dict[str, int]:
        sizes: dict[str, int] = {}
        for path, node, array in zip(self._paths, self._inputs, arrays, strict=True):
            fits = array.ndim == len(node["shape"])
            for size, found in zip(node["shape"], array.shape, strict=False):
                if type(size) is not int:
                    factor, symbol, constant = size
                    value = sizes.setdefault(symbol, max((found - constant) // factor, 0))
                    size = factor * value + constant
                fits &= size == found
            if not fits:
                wanted = list(shape_of(node, sizes)) if array.ndim == len(node["shape"]) else None
                raise ValueError(
                    f"{path} has the shape {list(array.shape)}, but the export needs"
                    f" {wanted or str(len(node['shape'])) + ' axes'} for this request. Only a first"
                    " axis may vary, and those that were equal in its example must be equal."
                )
        return sizes

    def padded(self, sizes: Mapping[str, int]) -> dict[str, int]:
        """The capacities keep their proportions, or many features would need too many programs."""
        padded = {symbol: max(size, 1) for symbol, size in sizes.items()}
        for symbol in self._batches:
            padded[symbol] = padded_size(padded[symbol], 1, _MANY_ROWS)
        needed = 1
        for symbol, share in self._shares.items():
            factor, batch, _ = self._bags_in.get(symbol, (0, symbol, 0))
            size = sizes[symbol] + factor * (padded[batch] - sizes[batch])
            needed = max(needed, size * share if size > _SMALLEST_CAPACITY else 1)
        level = padded_size(needed)
        for symbol, share in self._shares.items():
            padded[symbol] = max(level // share, _SMALLEST_CAPACITY)
        return padded

    def plan(self, sizes: Mapping[str, int], padded: Mapping[str, int]) -> Packing:
        key = tuple([padded[symbol] for symbol in self.symbols])
        if (lengths := self._lengths.get(key)) is None:
            lengths = self._lengths[key] = [4 * _words(node, padded) for node in self._inputs]
        header = np.array([0, *(sizes[symbol] for symbol in self.symbols)], np.int32).tobytes()
        shapes = ((shape_of(node, sizes), shape_of(node, padded)) for node in self._results)
        cuts = [... if own == whole else tuple(map(slice, own)) for own, whole in shapes]
        return Packing(key, header, lengths, cuts)

    def words_type(self, padded: Sizes, sharding: Any) -> jax.ShapeDtypeStruct:
        sizes = dict(zip(self.symbols, padded, strict=True))
        count = 1 + len(sizes) + sum(_words(node, sizes) for node in self._inputs)
        return jax.ShapeDtypeStruct((count,), np.uint32, sharding=sharding)

    def result_types(self, padded: Sizes) -> list[jax.ShapeDtypeStruct]:
        sizes = dict(zip(self.symbols, padded, strict=True))
        return [
            jax.ShapeDtypeStruct(shape_of(n, sizes), jnp.dtype(n["dtype"])) for n in self._results
        ]

    def unpack(self, words: Array, padded: Sizes) -> list[Array]:
        """Under `jit`: the padded arrays."""
        sizes = dict(zip(self.symbols, padded, strict=True))
        start, arrays = 1 + len(sizes), []
        real: Any = dict(zip(sizes, words[1:start].astype(np.int32), strict=True))
        for node in self._inputs:
            part = words[start : (start := start + _words(node, sizes))]
            array = _from_words(part, shape_of(node, sizes), jnp.dtype(node["dtype"]))
            if (ids := self._ids_of.get(id(node))) is not None:
                capacities = shape_of(ids, real)[0], shape_of(ids, sizes)[0]
                array = _filled_offsets(array, shape_of(node, real)[0], *capacities)
            elif first_symbol(node):
                is_real = lax.broadcasted_iota(np.int32, array.shape, 0) < shape_of(node, real)[0]
                array = jnp.where(is_real, array, array[:1])
            arrays.append(array)
        return arrays


def words_of(plan: Packing, arrays: list[np.ndarray]) -> np.ndarray:
    parts = map(bytes.ljust, map(np.ndarray.tobytes, arrays), plan.lengths, _ZEROS)
    return np.frombuffer(b"".join([plan.header, *parts]), _WORD)


def shares_of(capacities: Mapping[str, int]) -> dict[str, int]:
    """By what power of two each of an example's capacities is less than the largest, up to 16."""
    largest = max(capacities.values(), default=1)
    return {s: min(rounded_up(largest // max(n, 1) + 1, 2) // 2, 16) for s, n in capacities.items()}


def _paths_and_nodes(tree: Node, name: str) -> tuple[list[str], list[Node]]:
    pairs = list(arrays_in(tree, name))
    return [path for path, _ in pairs], [node for _, node in pairs]


def _words(node: Node, sizes: Mapping[str, int]) -> int:
    return -(-math.prod(shape_of(node, sizes)) * jnp.dtype(node["dtype"]).itemsize // 4)


def _from_words(words: Array, shape: tuple[int, ...], dtype: np.dtype) -> Array:
    words = words.reshape(-1, 2) if dtype.itemsize == 8 else words
    items = lax.bitcast_convert_type(words, np.uint8 if dtype.kind == "b" else dtype)
    return items.reshape(-1)[: math.prod(shape)].reshape(shape).astype(dtype)


def _filled_offsets(offsets: Array, count: Any, capacity: Any, padded_capacity: int) -> Array:
    """A bag of padding gets one id, unless that would take a place of the request's own."""
    capacity, count = (jnp.asarray(each, offsets.dtype) for each in (capacity, count))
    spare, places = padded_capacity - capacity, lax.iota(offsets.dtype, len(offsets))
    offsets = jnp.where(offsets > capacity, offsets + spare, offsets)  # A bad one must stay so.
    last = lax.dynamic_index_in_dim(
        offsets, count - 1, keepdims=False, allow_negative_indices=False
    )
    extra = jnp.where((last == capacity) & (last > 0), jnp.minimum(places - count + 1, spare), 0)
    return jnp.where(places < count, offsets, last + extra)
