"""A team's loads and stores of a table's rows, which may be quantized, or mapped from the host."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jembed._core._kernel_types import NO_ROW
from jembed._core._mapped_table import is_mapped
from jembed.pallas_kernels._search import first_true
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


def find_staged(team: Team, place: Place, missing: Ref) -> Place:
    """The same place in a table whose `rows` are only the `missing` ones, which ascend."""

    def is_reached(index: Array, wanted: Array) -> Array:
        found = team.read(missing, index, wanted)
        return (found >= place.row) | (found == NO_ROW)

    end: Scalar = np.int32(missing.shape[0])
    if place.slot is not None:
        end = jnp.where(place.slot < 0, end, np.int32(0))
    return place._replace(row=first_true(team, is_reached, np.int32(0), end))


def load_rows(team: Team, table: Any, places: Sequence[Place], tile: Scalar) -> list[Array]:
    """A tile of each row, or zeros. All are asked for before the first is used."""
    if team.tiling.codec is not None:
        return team.decode(table, [at.row for at in places], tile, [at.wanted for at in places])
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
