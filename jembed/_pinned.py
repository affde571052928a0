"""Variables that rest in pinned host memory, and visit their device while a program uses them."""

import functools
from typing import Any

import jax
from flax import nnx
from jax import Array

from jembed._sparse_grad import is_sparse
from jembed._warnings import LARGE_TABLE_BYTES, warn_slow

_SPACES = {"device": jax.memory.Space.Device, "pinned_host": jax.memory.Space.Host}


@jax.jit
def _copy_to_device(array: Array) -> Array:
    return jax.device_put(array, _SPACES["device"])


def _move(kind: str, leaf: Any) -> Any:
    if not isinstance(leaf, Array) or jax.typeof(leaf).memory_space == _SPACES[kind]:
        return leaf
    if isinstance(leaf, jax.core.Tracer):
        return jax.device_put(leaf, _SPACES[kind])
    if kind == "device":  # On a CPU, jax 0.12 can move a program's result back only under jit.
        return _copy_to_device(leaf)
    return jax.device_put(leaf, leaf.sharding.with_memory_kind(kind))


def unpinned(tree: Any) -> Any:
    """A pinned table's dense gradient is on the host too, where nothing can be added to it."""
    return jax.tree.map(functools.partial(_move, "device"), tree, is_leaf=is_sparse)


def _to_device(_: nnx.Variable, value: Any) -> Any:
    return unpinned(value)


def _to_host(_: nnx.Variable, value: Any) -> Any:
    return jax.tree.map(functools.partial(_move, "pinned_host"), value, is_leaf=is_sparse)


def pin(variable: Any) -> Any:
    """From now on `get_value` gives a copy on the device, and `set_value` takes one."""
    value = variable.get_value()
    variable.set_metadata(on_get_value=_to_device, on_set_value=_to_host)
    variable.set_value(value)
    return variable


def is_pinned(variable: nnx.Variable) -> bool:
    return variable.get_metadata().get("on_get_value") is _to_device


def pin_table(param: Any, placement: Any, table_name: str) -> Any:
    if placement is None or placement.memory != "pinned_host":
        return param
    nbytes = sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(param))
    if nbytes >= LARGE_TABLE_BYTES and placement.resolve().implementation == "pallas":
        warn_slow(
            f"{table_name} is in pinned_host, so every step moves all of it to the device and back."
            ' With memory="dram", only the rows that are not cached move.'
        )
    return pin(param)
