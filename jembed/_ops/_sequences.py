"""Turns one row for each id into padded sequences."""

import functools
import math
import warnings
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jembed._core._arguments import check_choice
from jembed._core._host_reports import report_if
from jembed._core._inputs import is_traced
from jembed._core._kernel_types import NO_ROW, IdPolicy
from jembed._ids import _bad_ids
from jembed._ids._bags import Bags
from jembed._ids._parts import has_parts
from jembed._kernels._implementations import Implementation
from jembed._ops import _lookups
from jembed.sharding._batches import over_parts
from jembed.sharding._mapping import open_mesh_of


def pad_sequences(
    rows: ArrayLike,
    bags: Bags,
    max_length: int,
    *,
    keep: Literal["first", "last"] | None = None,
    implementation: Implementation | None = None,
) -> tuple[Array, Array]:
    """Lays out what an unpooled lookup of `bags` gave as one sequence for each bag.

    Args:
        rows: [bags.capacity, ...].
        max_length: the length to pad to, at the end.
        keep: which end of a longer bag to keep. Without it such a bag is an error, or under `jit`
            a warning, and its first rows are kept.

    Returns:
        The rows as [bags, max_length, ...], padded with zeros, and a mask of [bags, max_length]
        that is true for the places that a bag fills.
    """
    check_choice("keep", keep, ("first", "last", None))
    rows = jnp.asarray(rows)
    if rows.shape[:1] != (bags.ids.size,):
        raise ValueError(
            f"rows has the shape {rows.shape}, but needs one row for each of the bags'"
            f" {bags.ids.size:,} ids. Look the bags up with embedding, not embedding_bag."
        )
    if max_length < 0:
        raise ValueError(f"max_length is {max_length}, but cannot be negative.")
    mesh = open_mesh_of(rows, bags)
    if mesh is not None or has_parts(bags):
        if keep is None and not is_traced(bags.offsets):
            _check_lengths(np.diff(np.asarray(bags.offsets)).reshape(-1), max_length)
        parts = bags if has_parts(bags) else jax.tree.map(lambda array: array[None], bags)
        options: dict = {"max_length": max_length, "keep": keep, "implementation": implementation}
        return over_parts(functools.partial(pad_sequences, **options), mesh, rows, parts)

    offsets = _bad_ids.sanitize_offsets(jnp.asarray(bags.offsets), bags.capacity)
    lengths = jnp.diff(offsets)

    if keep is None and not is_traced(bags.offsets):
        _check_lengths(np.diff(np.asarray(bags.offsets)), max_length)
    elif keep is None:

        def warn(lengths: np.ndarray) -> None:
            warnings.warn(_too_long(lengths, max_length), RuntimeWarning, stacklevel=1)

        lengths += report_if(jnp.any(lengths > max_length), warn, lengths, fails=False)

    places = jnp.arange(max_length, dtype=np.int32)[None, :]
    mask = places < lengths[:, None]
    starts = offsets[:-1] + (jnp.maximum(lengths - max_length, 0) if keep == "last" else 0)
    positions = jnp.where(mask, starts[:, None] + places, NO_ROW)
    if bags.capacity == 0:
        return jnp.zeros((*mask.shape, *rows.shape[1:]), rows.dtype), mask
    matrix = _lookups.as_table(rows.reshape(bags.capacity, math.prod(rows.shape[1:])), "rows")
    policy = IdPolicy(bags.capacity)
    padded = _lookups.look_up(matrix, positions, policy, None, implementation, role="rows")
    return padded.reshape(*mask.shape, *rows.shape[1:]), mask


def _too_long(lengths: np.ndarray, max_length: int) -> str:
    bag = int((lengths > max_length).argmax())
    return (
        f"bag {bag} has {lengths[bag]:,} ids, but max_length is {max_length:,}."
        ' Raise it, or pass keep="first" or keep="last".'
    )


def _check_lengths(lengths: np.ndarray, max_length: int) -> None:
    if lengths.max(initial=0) > max_length:
        raise ValueError(_too_long(lengths, max_length))
