"""A team's loads and stores of a table's rows, which may be quantized, or mapped from the host."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jembed._core._kernel_types import NO_ROW
from jembed.pallas_kernels.teams._team import ALWAYS, Ref, Scalar, Team, first_true


class Place(NamedTuple):
    """Where a row lies."""

    row: Scalar
    wanted: Scalar
    slot: Scalar
    """Negative unless it is cached. None if the table has no cache."""


class Rows(NamedTuple):
    """A table as a kernel sees it: an array, of which some rows may be in a cache instead."""

    array: Any
    cached: Any = None
    slot_of_row: Any = None

    def find(self, team: Team, row: Scalar, wanted: Scalar = ALWAYS) -> Place:
        slot = None if self.cached is None else team.read(self.slot_of_row, row, wanted)
        return Place(row, wanted, slot)

    def load(self, team: Team, places: Sequence[Place], tile: Scalar) -> list[Array]:
        """A tile of each row, or zeros. All are asked for before the first is used."""
        if team.tiling.codec is not None:
            rows, wanted, _ = zip(*places, strict=True)
            return team.decode(self.array, rows, tile, wanted)
        if self.cached is None:
            return [team.load(self.array, row, tile, wanted) for row, wanted, _ in places]
        hits = [place.slot >= 0 for place in places]
        pairs = [
            (
                team.load(self.cached, slot, tile, hit & wanted),
                team.load(self.array, row, tile, ~hit & wanted),
            )
            for (row, wanted, slot), hit in zip(places, hits, strict=True)
        ]
        return [jnp.where(hit, *pair) for hit, pair in zip(hits, pairs, strict=True)]

    def store(self, team: Team, place: Place, tile: Scalar, values: Array) -> None:
        store = functools.partial(team.store, self.array, place.row, tile, values)
        if self.cached is None:
            store()
        else:
            lax.cond(
                place.slot >= 0, lambda: team.store(self.cached, place.slot, tile, values), store
            )


def find_staged(team: Team, place: Place, missing: Ref) -> Place:
    """The same place in `Rows` whose array has only the `missing` rows, which ascend."""

    def is_reached(index: Array, wanted: Array) -> Array:
        found = team.read(missing, index, wanted)
        return (found >= place.row) | (found == NO_ROW)

    end: Scalar = np.int32(missing.shape[0])
    if place.slot is not None:
        end = jnp.where(place.slot < 0, end, np.int32(0))
    return place._replace(row=first_true(team, is_reached, np.int32(0), end))
