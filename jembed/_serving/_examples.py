"""Turns an export's example inputs into types whose sizes vary, and into one whole request."""

import itertools
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jembed._core._inputs import check_fits
from jembed._ids._bags import Bags
from jembed._ids._keys import Keys
from jembed._ids._packed import PackedFeatures
from jembed._ids._slots import Slots
from jembed._ids._split_keys import SplitKeys
from jembed._serving._request_sizes import first_symbol, shape_of
from jembed._serving._signature import Node, arrays_in, ragged_in

_SEVERAL = 3


def as_example(inputs: tuple) -> tuple:
    """With `SplitKeys` for `Keys`, and with only NumPy arrays and types as its leaves."""

    def is_whole(node: Any) -> bool:
        items = jax.tree.leaves(node) if isinstance(node, list) else ()
        if isinstance(node, Slots | PackedFeatures):
            raise TypeError(
                f"an example has {type(node).__name__}, which a server cannot make. Give the batch"
                " as it was before prefetch and pack."
            )
        return isinstance(node, Keys) or (bool(items) and {*map(type, items)} <= {bool, int, float})

    def split(node: Any) -> Any:
        if isinstance(node, Keys):
            return SplitKeys.from_keys(node)
        try:
            return np.array(node) if isinstance(node, list) else node
        except ValueError:
            raise ValueError(
                "an example has lists of different lengths. Use Bags.from_lists or Keys.from_lists."
            ) from None

    def canonical(leaf: Any) -> Any:
        if isinstance(leaf, jax.ShapeDtypeStruct):
            return jax.ShapeDtypeStruct(leaf.shape, jax.dtypes.canonicalize_dtype(leaf.dtype))
        if (array := np.asarray(leaf)).dtype.kind in "OSTU":
            raise TypeError(
                f"an example has a {type(leaf).__name__}, but inputs are numbers, arrays, Bags and"
                " Keys. Hash strings with Keys.from_strings, and give settings to the function with"
                " functools.partial."
            )
        check_fits(array, "an example")
        return array.astype(jax.dtypes.canonicalize_dtype(array.dtype))

    return jax.tree.map(canonical, jax.tree.map(split, inputs, is_leaf=is_whole))


def scope_of(example: tuple) -> jax.export.SymbolicScope:
    sizes = (size for leaf in jax.tree.leaves(example) for size in leaf.shape)
    symbol = next(filter(jax.export.is_symbolic_dim, sizes), None)
    return jax.export.SymbolicScope() if symbol is None else symbol.scope


def with_symbols(example: tuple, scope: Any, *, joins_capacities: bool) -> tuple:
    """Each array's first axis gets a symbol, which those of one length share.

    Each capacity has its own, unless the function `joins_capacities` that are equal.
    """
    symbols: dict[Any, Any] = {}
    numbers, ragged = itertools.count(), (Bags, SplitKeys)

    def symbol(role: str, key: Any) -> Any:
        name = f"{role}_{len(symbols)}"
        return symbols.setdefault((role, key), jax.export.symbolic_shape(name, scope=scope)[0])

    def typed(leaf: Any, size: Any) -> jax.ShapeDtypeStruct:
        is_fixed = isinstance(leaf, jax.ShapeDtypeStruct) or not leaf.ndim
        shape = leaf.shape if is_fixed else (size(len(leaf)), *leaf.shape[1:])
        return jax.ShapeDtypeStruct(shape, leaf.dtype)

    def batch(length: int) -> Any:
        return symbol("capacity" if joins_capacities and length in lengths else "batch", length)

    def node_type(node: Any) -> Any:
        if (offsets := getattr(node, "offsets", None)) is None:
            return jax.tree.map(lambda leaf: typed(leaf, batch), node)
        if offsets.ndim != 1:
            raise ValueError("an example has been through shard_batch. Give it as it was before.")
        number = next(numbers)
        return jax.tree.map(
            lambda leaf: (
                typed(leaf, lambda length: batch(length - 1) + 1)
                if leaf is offsets
                else typed(leaf, lambda n: symbol("capacity", n if joins_capacities else ~number))
            ),
            node,
        )

    nodes, tree = jax.tree.flatten(example, is_leaf=lambda node: isinstance(node, ragged))
    bags = [node for node in nodes if getattr(node, "offsets", None) is not None]
    lengths = {jax.tree.leaves(node)[0].shape[0] for node in bags}
    lengths -= {node.offsets.shape[0] - 1 for node in bags}
    return tree.unflatten(map(node_type, nodes))


def as_request(example: tuple, inputs: Node, size: int) -> list[np.ndarray]:
    """The example's arrays. Where it has only types, they are made up, with `size` for a symbol."""
    nodes, rng = [node for _, node in arrays_in(inputs, "")], np.random.default_rng(0)
    ids_of = {id(offsets): ids for ids, offsets in ragged_in(inputs)}
    sizes = {each[1]: size for node in nodes for each in node["shape"] if type(each) is not int}

    def made_up(node: Node) -> np.ndarray:
        shape, dtype = shape_of(node, sizes), jnp.dtype(node["dtype"])
        if id(node) in ids_of:
            return np.linspace(0, shape_of(ids_of[id(node)], sizes)[0], shape[0]).astype(dtype)
        values = rng.integers(0, 3, shape) if dtype.kind in "biu" else rng.uniform(0.5, 1, shape)
        return np.asarray(values).astype(dtype)

    pairs = zip(jax.tree.leaves(example), nodes, strict=True)
    return [leaf if isinstance(leaf, np.ndarray) else made_up(node) for leaf, node in pairs]


def with_several_rows(
    request: list[np.ndarray], inputs: Node, sizes: Mapping[str, int], symbols: Collection[str]
) -> list[np.ndarray]:
    """Padding repeats the first row, so it shows only beside rows that differ from that."""
    sizes = {s: max(n, _SEVERAL) if s in symbols else n for s, n in sizes.items()}
    nodes = [node for _, node in arrays_in(inputs, "")]
    shapes = {id(node): shape_of(node, sizes) for node in nodes}
    grows = {
        id(node) for node, a in zip(nodes, request, strict=True) if a.shape != shapes[id(node)]
    }
    ids_of = {id(offsets): id(ids) for ids, offsets in ragged_in(inputs)}

    def grown(array: np.ndarray, node: Node) -> np.ndarray:
        shape, ids = shapes[id(node)], ids_of.get(id(node))
        if not grows & {id(node), ids}:
            return array
        if ids is not None:
            return np.linspace(0, shapes[ids][0], shape[0]).astype(array.dtype)
        other = np.where(array > 0, array - np.uint8(1), 1)
        return np.resize(np.concatenate([array, other.astype(array.dtype)]), shape)

    return [*map(grown, request, nodes)]


def reorderings(
    request: list[np.ndarray], inputs: Node, symbols: Collection[str]
) -> Iterator[list[np.ndarray]]:
    """The request, and then with the last and with the middle one of its rows and ids first."""
    offsets = {id(node) for _, node in ragged_in(inputs)}
    moves = [
        id(node) not in offsets and first_symbol(node) in symbols
        for _, node in arrays_in(inputs, "")
    ]
    yield request
    for reorder in (lambda a: a[::-1], lambda a: np.roll(a, len(a) // 2, axis=0)):
        yield [reorder(a) if own else a for a, own in zip(request, moves, strict=True)]
