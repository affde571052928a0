"""Variables that rest in pinned host memory, and visit their device while a program uses them."""

import functools
from typing import Any

import jax
from flax import nnx

from jembed._autodiff._sparse_grad import is_sparse
from jembed._core._memory_spaces import move_to
from jembed._pickled import pickled


def to_device_memory(tree: Any) -> Any:
    return jax.tree.map(functools.partial(move_to, "device"), tree, is_leaf=is_sparse)


@pickled
def _to_device(_: nnx.Variable, value: Any) -> Any:
    return to_device_memory(value)


@pickled
def _to_host(_: nnx.Variable, value: Any) -> Any:
    return jax.tree.map(functools.partial(move_to, "pinned_host"), value, is_leaf=is_sparse)


def pin(variable: Any) -> Any:
    """From now on `get_value` gives a copy on the device, and `set_value` takes one."""
    value = variable.get_value()
    variable.set_metadata(on_get_value=_to_device, on_set_value=_to_host)
    variable.set_value(value)
    return variable


def is_pinned(variable: nnx.Variable) -> bool:
    return variable.get_metadata().get("on_get_value") is _to_device
