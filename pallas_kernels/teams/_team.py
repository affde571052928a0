"""The team: the few threads that work on a row together, and for which a kernel is written."""

import math
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jembed._core._fault_log import Reader
from jembed.pallas_kernels._tiling import Tiling

Ref = Any
"""An array in the GPU's global memory."""
Scalar = Any
"""A traced scalar or a NumPy one; never a Python number, whose width would depend on x64."""

ALWAYS: Scalar = np.True_
FIRST_TILE: Scalar = np.int32(0)
NOWHERE: Scalar = np.int32(2**31 - 1)
"""Comes after every position."""


class Team(Protocol):
    """A kernel's only way to memory. Teams never communicate, and each branches on its own.

    Scalars are the same throughout a team. A tile is a 1-D array, to be used element-wise. Where
    it reaches past the end of the row it holds anything, and that part is never stored.
    """

    @property
    def tiling(self) -> Tiling: ...

    def read(self, ref: Ref, index: Scalar, where: Scalar = ALWAYS) -> Array:
        """`ref[index]`; or zero, without touching memory, if `where` is false."""

    def write(self, ref: Ref, index: Scalar, value: Array, where: Scalar = ALWAYS) -> None:
        """Sets `ref[index]`, unless `where` is false."""

    def load(self, ref: Ref, row: Scalar, tile: Scalar, where: Scalar = ALWAYS) -> Array:
        """A tile of `ref[row]`; or zeros, without touching memory, if `where` is false."""

    def decode(
        self, ref: Ref, rows: Sequence[Scalar], tile: Scalar, wanted: Sequence[Scalar]
    ) -> list[Array]:
        """As `load`, for several rows of the tiling's codec. The tiles are float32."""

    def store(self, ref: Ref, row: Scalar, tile: Scalar, values: Array) -> None:
        """Sets a tile of `ref[row]`."""

    def broadcast(self, value: Scalar) -> Array:
        """A scalar, or a tile, as a tile."""

    def columns(self, tile: Scalar) -> Array:
        """The int32 column of each element of a tile."""

    def sum(self, values: Array) -> Array:
        """The sum of a float32 tile."""

    def least(
        self, count: Any, value_at: Callable[[Array, Scalar], Array], in_flight: int = 1
    ) -> Array:
        """The least int32 `value_at(i, wanted)` for i below `count`, or NOWHERE if there is none.

        Each lane takes `in_flight` values of i at a time. So `value_at` may only `read`, and it is
        also called for some that are not `wanted`.
        """

    def opaque(self, value: Scalar) -> Array:
        """An int32 that the compiler does not know."""

    def write_record(self, reader: Reader, record: Sequence[Scalar]) -> None:
        """Leaves a fault record, which the host hands to `reader`."""


def item_and_tile(team: Team, index: Array) -> tuple[Array, Scalar]:
    """A team's work, in a kernel with one team for each tile of each item."""
    if team.tiling.num_tiles == 1:
        return index, FIRST_TILE
    num_tiles = np.int32(team.tiling.num_tiles)
    return lax.div(index, num_tiles), lax.rem(index, num_tiles)


def in_row(team: Team, tile: Scalar, values: Array) -> Array:
    """A tile with zeros past the end of the row."""
    values = team.broadcast(values).astype(np.float32)
    if team.tiling.width % team.tiling.tile_width == 0:
        return values
    return jnp.where(team.columns(tile) < team.tiling.width, values, np.float32(0))


def over_tiles(team: Team, body: Callable[[Array, Any], Any], initial: Any) -> Any:
    """A `fori_loop` whose index stays int32 under x64."""
    if team.tiling.num_tiles == 1:
        return body(FIRST_TILE, initial)
    return lax.while_loop(
        lambda state: state[0] < team.tiling.num_tiles,
        lambda state: (state[0] + 1, body(*state)),
        (FIRST_TILE, initial),
    )[1]


def first_true(
    team: Team, test: Callable[[Array, Array], Array], low: Scalar, high: Scalar, probes: int = 4
) -> Array:
    """The first index from `low` on where `test(index, wanted)` holds, or else `high`.

    Each round tries at least `probes` places at once. If the test does not stay true once it has
    been, the result is just some index from `low` to `high`.
    """
    in_flight = math.ceil(probes / team.tiling.lanes)
    probes = in_flight * team.tiling.lanes

    def narrow(bounds: tuple[Array, Array]) -> tuple[Array, Array]:
        low, size = bounds
        step = lax.div(size, np.int32(probes + 1)) + 1

        def probe(turn: Array, _: Scalar) -> Array:
            distance = (turn + 1) * step - 1
            inside = distance < size
            return jnp.where(~inside | test(low + distance, inside), turn, NOWHERE)

        passed = jnp.minimum(team.least(probes, probe, in_flight), np.int32(probes)) * step
        return low + passed, jnp.minimum(size - passed, step - 1)

    return lax.while_loop(lambda bounds: bounds[1] > 0, narrow, (low, high - low))[0]
