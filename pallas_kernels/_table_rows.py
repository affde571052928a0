"""A team's loads and stores of a table's rows, which may be quantized, or mapped from the host."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jembed._core._mapped_table import is_mapped
from jembed.pallas_kernels._team import ALWAYS, Ref, Scalar, Team


class Place(NamedTuple):
    """Where a row lies."""

    row: Scalar
    wanted: Scalar
    slot: Array | None
    """Negative unless it is cached. None if the table has no cache."""


def find_row(team: Team, table: Any, row: Scalar, wanted: Scalar = ALWAYS) -> Place:
    has_cache = is_mapped(table) and table.cached is not None
    return Place(row, wanted, team.read(table.slot_of_row, row, wanted) if has_cache else None)


def load_rows(team: Team, table: Any, places: Sequence[Place], tile: Scalar) -> list[Array]:
    """A tile of each row, or zeros. All are asked for before the first is used."""
    if team.tiling.codec is not None:
        return [_decode(team, table, row, tile, wanted) for row, wanted, _ in places]
    if places[0].slot is None:
        return [team.load(_rows_of(table), row, tile, wanted) for row, wanted, _ in places]
    hits = [slot >= 0 for _, _, slot in places]  # type: ignore[operator]
    pairs = [
        (
            team.load(table.cached, slot, tile, hit & wanted),
            team.load(table.rows, row, tile, ~hit & wanted),
        )
        for (row, wanted, slot), hit in zip(places, hits, strict=True)
    ]
    return [jnp.where(hit, *pair) for hit, pair in zip(hits, pairs, strict=True)]


def store_row(team: Team, table: Any, place: Place, tile: Scalar, values: Array) -> None:
    store = functools.partial(team.store, _rows_of(table), place.row, tile, values)
    if place.slot is None:
        store()
    else:
        lax.cond(place.slot >= 0, lambda: team.store(table.cached, place.slot, tile, values), store)


def _rows_of(table: Any) -> Ref:
    return table.rows if is_mapped(table) else table


def _decode(team: Team, ref: Ref, row: Scalar, tile: Scalar, where: Scalar) -> Array:
    codec = team.tiling.codec
    assert codec is not None
    dtype = codec.scale_dtype
    codes = team.load_codes(ref, row, tile, where, codec.bits)
    scale, bias = (
        team.read_bytes(ref, row, start, where, dtype).astype(np.float32)
        for start in (codec.code_bytes, codec.code_bytes + dtype.itemsize)
    )
    return scale * codes + bias
