"""Describes a function's inputs and results in JSON, and reads and builds values by that.

A node is `{"kind": "array", "dtype": ..., "shape": ...}`, or has `"children"`, which are pairs of a
name and a node. A size in a shape is a number, or `[factor, symbol, constant]`.
"""

import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jembed._core._inputs import as_any_integers, as_array
from jembed._ids._bags import Bags
from jembed._ids._keys import Keys, as_keys
from jembed._ids._split_keys import SplitKeys

Node = dict[str, Any]
Reader = Callable[[Any, list[np.ndarray]], None]
"""Appends a value's arrays to the list."""

_LINEAR = re.compile(r"(?:(\d+)\*)?([A-Za-z_]\w*)(?: ([+-] \d+))?")
_SEQUENCES = tuple, list
_KINDS = {Bags: "bags", SplitKeys: "keys", type(None): "none", list: "list", tuple: "tuple"}


def describe(value: Any, where: str) -> Node:
    """Of a pytree of what has a shape. Any class but jembed's own becomes a dict of its fields."""
    if jax.tree_util.all_leaves([value]):
        dtype = value.dtype
        if not any(jnp.issubdtype(dtype, kind) for kind in (bool, jnp.integer, jnp.floating)):
            raise TypeError(f"{where} is {dtype}, but must hold bools, integers or floats.")
        shape = [_size(size, where) for size in value.shape]
        return {"kind": "array", "dtype": dtype.name, "shape": shape}
    children, _ = jax.tree.flatten_with_path(value, is_leaf=lambda node: node is not value)
    names = [_name_of(path[0], where) for path, _ in children]
    return {
        "kind": _KINDS.get(type(value), "dict"),
        "children": [
            [name, describe(child, f"{where}[{name!r}]")]
            for name, (_, child) in zip(names, children, strict=True)
        ],
    }


def _name_of(key: Any, where: str) -> str | int:
    name = next(getattr(key, field) for field in ("key", "name", "idx") if hasattr(key, field))
    if not isinstance(name, str | int):
        raise TypeError(f"{where} has the key {name!r}, but keys must be strings or integers.")
    return name


def _size(size: Any, where: str) -> Any:
    if not jax.export.is_symbolic_dim(size):
        return int(size)
    if (found := _LINEAR.fullmatch(str(size))) is None:
        raise ValueError(
            f"{where} has an axis of the size {size}, but a size may follow only one symbol, as"
            " 2*batch + 1 does. Give each part an array or an axis of its own."
        )
    return [int(found[1] or 1), found[2], int((found[3] or "0").replace(" ", ""))]


def arrays_in(node: Node, where: str) -> Iterator[tuple[str, Node]]:
    """In the order of the pytree's leaves, each with its path."""
    if node["kind"] == "array":
        yield where, node
    for name, child in node.get("children", ()):
        yield from arrays_in(child, _path(where, node, name))


def _path(where: str, node: Node, name: Any) -> str:
    return f"{where}.{name}" if node["kind"] in ("bags", "keys") else f"{where}[{name!r}]"


def ragged_in(node: Node) -> Iterator[tuple[Node, Node]]:
    """The ids and the offsets of each `Bags`, and of each `Keys` that has bags."""
    children = dict(node.get("children", ()))
    if node["kind"] not in ("bags", "keys"):
        for child in children.values():
            yield from ragged_in(child)
    elif children["offsets"]["kind"] == "array":
        yield children["ids" if node["kind"] == "bags" else "halves"], children["offsets"]


def reader_of(node: Node, where: str) -> Reader:
    kind = node["kind"]
    if kind == "array":
        return _array_reader(jnp.dtype(node["dtype"]), where)
    readers = {name: reader_of(own, _path(where, node, name)) for name, own in node["children"]}
    if kind in ("bags", "keys"):
        return _ids_reader(node, readers, where)
    pairs, count = list(readers.items()), len(readers)

    def read_none(value: Any, _: list) -> None:
        if value is not None:
            raise TypeError(f"{where} is given, but the export's example has none.")

    def read_sequence(value: Any, arrays: list) -> None:
        if not isinstance(value, _SEQUENCES) or len(value) != count:
            found = f"{len(value)} items" if isinstance(value, tuple | list) else _type_of(value)
            raise TypeError(f"{where} must have {count} items, as in the export, but is {found}.")
        for index, read in pairs:
            read(value[index], arrays)

    def read_dict(value: Any, arrays: list) -> None:
        if type(value) is not dict and not isinstance(value, Mapping):
            if not all(isinstance(name, str) and hasattr(value, name) for name in readers):
                raise TypeError(f"{where} is {_type_of(value)}, but must have {list(readers)}.")
            value = {name: getattr(value, name) for name in readers}
        if value.keys() != readers.keys():
            raise TypeError(f"{where} has {list(value)}, but the export takes {list(readers)}.")
        for name, read in pairs:
            read(value[name], arrays)

    return read_none if kind == "none" else read_dict if kind == "dict" else read_sequence


def _type_of(value: Any) -> str:
    return "None" if value is None else f"a {type(value).__name__}"


def _array_reader(dtype: np.dtype, where: str) -> Reader:
    def read(value: Any, arrays: list) -> None:
        is_ready = type(value) is np.ndarray and value.dtype is dtype
        arrays.append(value if is_ready else _converted(value, dtype, where))

    return read


def _converted(value: Any, dtype: np.dtype, where: str) -> np.ndarray:
    """Only floats are rounded."""
    if isinstance(value, Bags | Keys | SplitKeys | Mapping | None):
        raise TypeError(f"{where} is {_type_of(value)}, but the export takes an array there.")
    if dtype.kind in "iu":
        array, limits = np.asarray(as_any_integers(value, where)), np.iinfo(dtype)
        for extreme in (int(array.min()), int(array.max())) if array.size else ():
            if not limits.min <= extreme <= limits.max:
                raise ValueError(f"{where} has {extreme:,}, which does not fit in {dtype}.")
        return array.astype(dtype)
    array = np.asarray(as_array(value, where))
    kinds = (bool,) if dtype.kind == "b" else (bool, jnp.integer, jnp.floating)
    if array.size and not any(jnp.issubdtype(array.dtype, kind) for kind in kinds):
        raise TypeError(f"{where} is {array.dtype}, but the export takes {dtype} there.")
    return array.astype(dtype)


def _ids_reader(node: Node, readers: dict[str, Reader], where: str) -> Reader:
    dtypes = tuple(jnp.dtype(each["dtype"]) for pair in ragged_in(node) for each in pair)
    is_keys, has_bags = node["kind"] == "keys", bool(dtypes)
    read_ids, read_offsets, read_weights, *read_payload = readers.values()
    has_weights = dict(node["children"])["weights"]["kind"] == "array"
    convert, usual = (_as_keys, Keys) if is_keys else (_as_bags, Bags)

    def read(value: Any, arrays: list) -> None:
        if type(value) is not usual:
            try:
                value = convert(value, has_bags, where)
            except (TypeError, ValueError) as error:
                if str(error).startswith(where):
                    raise
                kind = TypeError if isinstance(error, TypeError) else ValueError
                raise kind(f"in {where}, {error}") from None
        ids = _halves(value.keys) if is_keys else value.ids
        offsets = value.offsets
        if type(ids) is type(offsets) is np.ndarray and (ids.dtype, offsets.dtype) == dtypes:
            arrays += ids, offsets  # Two more calls would show in a small request's time.
        else:
            read_ids(ids, arrays)
            if has_bags:
                read_offsets(offsets, arrays)
        if has_bags:
            if (end := arrays[-1].item(-1)) > len(ids):
                raise ValueError(
                    f"{where}.offsets[-1] is {end:,}, past the end of {len(ids):,} ids."
                )
        elif offsets is not None:
            _check_has_single_keys(value, where)
        if has_weights or value.weights is not None:
            read_weights(value.weights, arrays)
        if read_payload:
            read_payload[0](value.payload, arrays)

    return read


def _halves(keys: np.ndarray) -> np.ndarray:
    return np.asarray(keys, "<i8", "C")[..., None].view(np.uint32)


def _as_bags(value: Any, _: bool, where: str) -> Bags:
    if isinstance(value, Bags | list | tuple):
        return value if isinstance(value, Bags) else Bags.from_lists(value)
    raise TypeError(f"{where} is {_type_of(value)}, but must be Bags, or a list of lists of ids.")


def _as_keys(value: Any, has_bags: bool, where: str) -> Keys:
    if isinstance(value, Keys | SplitKeys):
        return value if isinstance(value, Keys) else _joined(value)
    if isinstance(value, Bags | Mapping | None):
        raise TypeError(f"{where} is {_type_of(value)}, but must be Keys, integers or strings.")
    first = next(iter(jax.tree.leaves(value)), None)
    if isinstance(first, str | bytes) or getattr(first, "dtype", np.dtype(int)).kind in "OSTU":
        keys = Keys.from_strings([value] if isinstance(value, str | bytes) else value)
        if has_bags:
            return keys
        shape = np.shape(np.asarray(value, object))
        if keys.keys.size != np.prod(shape):
            raise ValueError(f"{where} must be a regular array of strings, with none missing.")
        return Keys(keys.keys.reshape(shape))
    return Keys.from_lists(value) if has_bags else Keys(as_keys(value))


def _check_has_single_keys(keys: Keys, where: str) -> None:
    """`Keys.from_strings` makes a bag of each of some flat strings."""
    if not np.array_equal(keys.offsets, np.arange(keys.keys.size + 1)):  # type: ignore[arg-type]
        raise ValueError(f"{where} has bags, but the export takes one key for each place.")


def _joined(keys: SplitKeys) -> Keys:
    whole = np.array(keys.halves, order="C").view("<i8")[..., 0]
    return Keys(whole, keys.offsets, keys.weights, payload=keys.payload)


def builder_of(node: Node) -> Callable[[Iterator[np.ndarray]], Any]:
    """Keys come back whole: as int64, or as `Keys` if they have bags."""
    kind = node["kind"]
    if kind == "array":
        return next
    builders = [(name, builder_of(child)) for name, child in node["children"]]

    def build(arrays: Iterator[np.ndarray]) -> Any:
        if kind in ("list", "tuple"):
            items = [each(arrays) for _, each in builders]
            return items if kind == "list" else tuple(items)
        fields = {name: each(arrays) for name, each in builders}
        if kind == "keys":
            keys = np.ascontiguousarray(fields.pop("halves")).view("<i8")[..., 0]
            return keys if fields["offsets"] is None else Keys(keys, **fields)
        return Bags(**fields) if kind == "bags" else fields if kind == "dict" else None

    return build
