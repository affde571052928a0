"""The team: the few threads that work on a row together, and for which a kernel is written."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl

from jembed._core._mailbox import LETTER_WORDS, Reader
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

    def load_codes(self, ref: Ref, row: Scalar, tile: Scalar, where: Scalar, bits: int) -> Array:
        """As `load`, for a row of bytes that starts with codes of `bits`. The tile is float32."""

    def read_bytes(
        self, ref: Ref, row: Scalar, start: int, where: Scalar, dtype: np.dtype
    ) -> Array:
        """As `read`, for the `dtype` whose bytes start at `ref[row, start]`, aligned or not."""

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

    def post(self, reader: Reader, letter: Sequence[Scalar]) -> None:
        """Leaves a letter for the host."""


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


class Outbox:
    """An interpreted team's own part of `ref`: its reader's number, or 0, and then its letter."""

    def __init__(self, ref: Ref, team_index: Array, readers: Sequence[Reader]) -> None:
        self._ref, self._first, self._readers = ref, team_index * (1 + LETTER_WORDS), readers
        ref[self._first] = np.int32(0)

    def post(self, reader: Reader, letter: Sequence[Scalar]) -> None:
        words = [jnp.asarray(word, np.int32) for word in (self._readers.index(reader) + 1, *letter)]
        self._ref[pl.ds(self._first, len(words))] = jnp.stack(words)


class InterpretedTeam:
    """A team in plain Pallas, which the interpreters can run and check."""

    def __init__(self, tiling: Tiling, outbox: Outbox | None = None) -> None:
        self.tiling, self._outbox = tiling, outbox

    def read(self, ref: Ref, index: Scalar, where: Scalar = ALWAYS) -> Array:
        if where is ALWAYS:
            return ref[index]
        return lax.cond(where, lambda: ref[index], lambda: jnp.zeros((), ref.dtype))

    def write(self, ref: Ref, index: Scalar, value: Array, where: Scalar = ALWAYS) -> None:
        @pl.when(bool(where) if isinstance(where, np.bool_) else where)
        def _() -> None:
            ref[index] = value.astype(ref.dtype)

    def load(self, ref: Ref, row: Scalar, tile: Scalar, where: Scalar = ALWAYS) -> Array:
        # NaN past the end of the row shows up any use of that part.
        filler = np.array(np.nan if jnp.issubdtype(ref.dtype, jnp.floating) else -1, ref.dtype)

        def load_columns(columns: pl.Slice) -> Array:
            padding = self.tiling.tile_width - int(columns.size)
            return lax.pad(ref[row, columns], filler, [(0, padding, 0)])

        if where is ALWAYS:
            return self._on_columns(tile, load_columns)
        zeros = jnp.zeros(self.tiling.tile_width, ref.dtype)
        return lax.cond(where, lambda: self._on_columns(tile, load_columns), lambda: zeros)

    def load_codes(self, ref: Ref, row: Scalar, tile: Scalar, where: Scalar, bits: int) -> Array:
        def load_columns(columns: pl.Slice) -> Array:
            size, per_byte = int(columns.size), 8 // bits
            codes = ref[row, pl.ds(columns.start // per_byte, pl.cdiv(size, per_byte))]
            if bits == 4:
                codes = jnp.stack([codes & np.uint8(15), codes >> np.uint8(4)], axis=1).ravel()
            padding = [(0, self.tiling.tile_width - size, 0)]
            return lax.pad(codes[:size].astype(np.float32), np.float32(np.nan), padding)

        zeros = jnp.zeros(self.tiling.tile_width, np.float32)
        return lax.cond(where, lambda: self._on_columns(tile, load_columns), lambda: zeros)

    def read_bytes(
        self, ref: Ref, row: Scalar, start: int, where: Scalar, dtype: np.dtype
    ) -> Array:
        return lax.cond(
            where,
            lambda: lax.bitcast_convert_type(ref[row, pl.ds(start, dtype.itemsize)], dtype),
            lambda: jnp.zeros((), dtype),
        )

    def store(self, ref: Ref, row: Scalar, tile: Scalar, values: Array) -> None:
        def store_columns(columns: pl.Slice) -> None:
            ref[row, columns] = self.broadcast(values)[: columns.size].astype(ref.dtype)

        self._on_columns(tile, store_columns)

    def broadcast(self, value: Scalar) -> Array:
        return jnp.broadcast_to(value, (self.tiling.tile_width,))

    def columns(self, tile: Scalar) -> Array:
        return tile * self.tiling.tile_width + lax.iota(np.int32, self.tiling.tile_width)

    def sum(self, values: Array) -> Array:
        return jnp.sum(values)

    def least(
        self, count: Any, value_at: Callable[[Array, Scalar], Array], in_flight: int = 1
    ) -> Array:
        nothing: tuple[Scalar, Scalar] = np.int32(0), NOWHERE
        return lax.while_loop(
            lambda state: state[0] < count,
            lambda state: (state[0] + 1, jnp.minimum(state[1], value_at(state[0], ALWAYS))),
            nothing,
        )[1]

    def opaque(self, value: Scalar) -> Array:
        return jnp.asarray(value)

    def post(self, reader: Reader, letter: Sequence[Scalar]) -> None:
        assert self._outbox is not None
        self._outbox.post(reader, letter)

    def _on_columns(self, tile: Scalar, access: Any) -> Any:
        size, last = self.tiling.tile_width, self.tiling.num_tiles - 1
        last_columns = pl.ds(last * size, self.tiling.width - last * size)
        if last == 0:
            return access(last_columns)
        return lax.cond(
            tile == last, lambda: access(last_columns), lambda: access(pl.ds(tile * size, size))
        )
