"""A team in plain Pallas, with which the kernels run on a CPU."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl

from jembed._core._fault_log import RECORD_WORDS, Reader
from jembed.pallas_kernels._team import ALWAYS, NOWHERE, Ref, Scalar
from jembed.pallas_kernels._tiling import Tiling


class TeamLog:
    """An interpreted team's own part of `ref`: its reader's number, or 0, and then its record."""

    def __init__(self, ref: Ref, team_index: Array, readers: Sequence[Reader]) -> None:
        self._ref, self._first, self._readers = ref, team_index * (1 + RECORD_WORDS), readers
        ref[self._first] = np.int32(0)

    def write_record(self, reader: Reader, record: Sequence[Scalar]) -> None:
        words = [jnp.asarray(word, np.int32) for word in (self._readers.index(reader) + 1, *record)]
        self._ref[pl.ds(self._first, len(words))] = jnp.stack(words)


class InterpretedTeam:
    """It has all of a tile's columns, and does what the lanes would do together."""

    def __init__(self, tiling: Tiling, team_log: TeamLog | None = None) -> None:
        self.tiling, self._team_log = tiling, team_log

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

    def decode(
        self, ref: Ref, rows: Sequence[Scalar], tile: Scalar, wanted: Sequence[Scalar]
    ) -> list[Array]:
        codec, zeros = self.tiling.codec, jnp.zeros(self.tiling.tile_width, np.float32)
        assert codec is not None

        def decode_columns(row: Scalar, columns: pl.Slice) -> Array:
            size, per_byte = int(columns.size), 8 // codec.bits
            codes = ref[row, pl.ds(columns.start // per_byte, pl.cdiv(size, per_byte))]
            if codec.bits == 4:
                codes = jnp.stack([codes & np.uint8(15), codes >> np.uint8(4)], axis=1).ravel()
            ends = ref[row, codec.code_bytes :].reshape(2, -1)
            scale, bias = lax.bitcast_convert_type(ends, codec.scale_dtype).astype(np.float32)
            values = scale * codes[:size].astype(np.float32) + bias
            return lax.pad(values, np.float32(np.nan), [(0, self.tiling.tile_width - size, 0)])

        def decode_row(row: Scalar) -> Array:
            return self._on_columns(tile, functools.partial(decode_columns, row))

        return [
            lax.cond(where, decode_row, lambda _: zeros, row)
            for row, where in zip(rows, wanted, strict=True)
        ]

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

    def write_record(self, reader: Reader, record: Sequence[Scalar]) -> None:
        assert self._team_log is not None
        self._team_log.write_record(reader, record)

    def _on_columns(self, tile: Scalar, access: Any) -> Any:
        size, last = self.tiling.tile_width, self.tiling.num_tiles - 1
        last_columns = pl.ds(last * size, self.tiling.width - last * size)
        if last == 0:
            return access(last_columns)
        return lax.cond(
            tile == last, lambda: access(last_columns), lambda: access(pl.ds(tile * size, size))
        )
