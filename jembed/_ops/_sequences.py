"""Turns one row for each id into padded sequences."""

import functools
import math
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jembed._core._arguments import check_choice
from jembed._core._host_reports import report_if
from jembed._core._inputs import as_array, check_fits, is_traced
from jembed._core._kernel_types import NO_ROW, IdPolicy
from jembed._ids import _bad_ids
from jembed._ids._bags import Bags
from jembed._ids._parts import has_parts, layout_of_bags
from jembed._ids._ragged import by_place, offsets_of
from jembed._ids._slots import Slots
from jembed._ids._split_keys import SplitKeys
from jembed._kernels._implementations import Implementation
from jembed._ops import _lookups
from jembed._ops._pooling import Lookup
from jembed.sharding._batches import over_parts
from jembed.sharding._mapping import open_mesh_of


def pad_sequences(
    rows: ArrayLike,
    bags: Bags | Slots | SplitKeys,
    max_length: int,
    *,
    keep: Literal["first", "last"] | None = None,
    implementation: Implementation | None = None,
) -> tuple[Array, Array]:
    """Lays out the rows of an unpooled lookup of `Bags` as one padded sequence for each bag.

    Args:
        rows: An array of shape `[bags.capacity, ...]`, such as `embedding(table, bags)`. It may
            hold integers or booleans, as the ids themselves and their payload do.
        bags: The `Bags`, `Slots` or `SplitKeys` that were looked up.
        max_length: The length of every sequence. Shorter bags are padded at the end.
        keep: Which end of a longer bag to keep: "first" or "last". Without it, such a bag is an
            error, which under `jit` fails the call. The host waits for a GPU to make that check.
        implementation: "native", "pallas" or "xla". Defaults to the fastest on the device.

    Returns:
        A pair of the sequences, of shape `[num_bags, max_length, ...]` and padded with zeros, and a
        boolean mask of shape `[num_bags, max_length]` that is true where a bag has an id.

    Raises:
        ValueError: If `rows` does not have one row for each id, `max_length` is negative, or a
            concrete bag is too long and `keep` is not given.
        TypeError: If `rows` does not hold numbers, or `bags` is an array.

    Examples:
        >>> import jembed, jax.numpy as jnp
        >>> table = jnp.array([[1.0, 2.0], [3.0, 4.0], [5.0, 6.0]])
        >>> bags = jembed.Bags.from_lists([[0, 1], [], [2]])
        >>> rows = jembed.embedding(table, bags)
        >>> sequences, mask = jembed.pad_sequences(rows, bags, max_length=2)
        >>> sequences[..., 0].tolist()
        [[1.0, 3.0], [0.0, 0.0], [5.0, 0.0]]
        >>> mask.tolist()
        [[True, True], [False, False], [True, False]]
    """
    check_choice("keep", keep, ("first", "last", None))
    rows, bags = rows_of_places(rows, bags, "rows"), layout_of_bags(bags)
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
    elif keep is None and lengths.size != 0 and not _is_at_most(bags.capacity, max_length):
        check = functools.partial(_check_lengths, max_length=max_length)
        summary = f"a bag has more ids than the max_length of pad_sequences, {max_length:,}."
        lengths += report_if(
            jnp.any(lengths > max_length), check, lengths, fails=True, summary=summary
        )

    places = jnp.arange(max_length, dtype=np.int32)[None, :]
    mask = places < lengths[:, None]
    starts = offsets[:-1] + (jnp.maximum(lengths - max_length, 0) if keep == "last" else 0)
    positions = jnp.where(mask, starts[:, None] + places, NO_ROW)
    if bags.capacity == 0:
        return jnp.zeros((*mask.shape, *rows.shape[1:]), rows.dtype), mask
    if not jnp.issubdtype(rows.dtype, jnp.floating):
        fill = np.zeros((), rows.dtype).item()
        places = jnp.where(mask, positions, bags.capacity)
        return rows.at[places].get(mode="fill", fill_value=fill), mask
    matrix = _lookups.as_table(rows.reshape(bags.capacity, math.prod(rows.shape[1:])), "rows")
    policy = IdPolicy(bags.capacity)
    padded = _lookups.look_up(matrix, positions, Lookup(policy, None, implementation, "rows"))
    return padded.reshape(*mask.shape, *rows.shape[1:]), mask


def rows_of_places(rows: ArrayLike, bags: Any, what: str) -> Array:
    """An array with a row for each place of the bags."""
    check_fits(array := as_array(rows, what), what)
    offsets_of(bags)
    if (array := by_place(jnp.asarray(array), bags)).shape[:1] != (bags.capacity,):
        raise ValueError(
            f"{what} has the shape {array.shape}, but needs one row for each of the bags'"
            f" {bags.capacity} ids. Look the bags up with embedding, not embedding_bag."
        )
    return array


def _is_at_most(size: Any, limit: int) -> bool:
    """In an export, a size may be a symbol."""
    return isinstance(size, int) and size <= limit


def _check_lengths(lengths: np.ndarray, max_length: int) -> None:
    if lengths.max(initial=0) > max_length:
        bag = int((lengths > max_length).argmax())
        raise ValueError(
            f"bag {bag} has {lengths[bag]:,} ids, but max_length is {max_length:,}."
            ' Raise it, or pass keep="first" or keep="last".'
        )
