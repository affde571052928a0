"""Trains a table that `nn.scan` or `vmap` has stacked as one table, with every layer's rows."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array

from jembed._autodiff._sparse_grad import is_sparse, is_zero, stacked_shape, zero_gradient
from jembed._core._kernel_types import Window
from jembed._tables._owners import dotted
from jembed.optim._assignment import Assignment, goes_through_tx
from jembed.sharding._sharded_table import is_sharded


def over_layers(
    assignments: Sequence[Assignment], shapes: Mapping[tuple, tuple[int, ...]]
) -> tuple[Assignment, ...]:
    """For `as_one_table` of the parameters that have these `shapes`."""
    result = []
    for a in assignments:
        if a.path not in shapes:
            result.append(a)
        elif not goes_through_tx(a):
            layers = math.prod(shapes[a.path][:-2])
            result.append(a._replace(window=Window(*(layers * each for each in a.window))))
        elif a.window.num_rows < shapes[a.path][-2]:
            raise ValueError(
                f"table {a.label!r} has axes of layers, and is stored together with tables that"
                " have a rule, so it cannot go through tx. Give it jembed.optim.from_optax(tx)."
            )
        # Otherwise it is left to tx as it is, since its gradient is dense anyway.
    return tuple(result)


def as_one_table(array: Any, path: tuple) -> Any:
    """A row of all the layers is adjacent, so that each table of a stack is one window."""
    if is_sharded(array):
        raise ValueError(
            f"the table at {dotted(path)} is sharded and has axes of layers, so no rule can train"
            " it. Give it None in `sparse`, or make a table for each layer."
        )
    if is_sparse(array):
        if is_zero(array):
            return zero_gradient((math.prod(array.shape[:-1]), array.shape[-1]), array.dtype)
        if not stacked_shape(array):
            raise ValueError(
                f"the table at {dotted(path)} has the shape {array.shape}, and so counts as layers"
                " of rows, but is looked up along its first axis. Store it as a matrix, or give it"
                ' another name than "embedding".'
            )
        array = array.to_dense()
    return jnp.moveaxis(array, -2, 0).reshape(-1, array.shape[-1])


def as_layers(table: Array, shape: tuple[int, ...]) -> Array:
    return jnp.moveaxis(table.reshape(shape[-2], *shape[:-2], shape[-1]), 0, -2)
