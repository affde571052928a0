"""A team in plain Pallas, with which the kernels run on a CPU."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl

from jembed._core._codecs import decode
from jembed._core._fault_log import Reader
from jembed.pallas_kernels._tiling import Tiling
from jembed.pallas_kernels.teams._team import ALWAYS, NOWHERE, Ref, Scalar


class InterpretedTeam:
    """It has all of a tile's columns, and does what the lanes would do together."""

    def __init__(self, tiling: Tiling, records: Mapping[Reader, Ref]) -> None:
        """`records` stand in for the fault log. Each keeps the first record that it is given."""
        self.tiling, self._records = tiling, records

    def read(self, ref: Ref, index: Scalar, where: Scalar = ALWAYS) -> Array:
        if where is ALWAYS:
            return ref[index]
        return lax.cond(where, lambda: ref[index], lambda: jnp.zeros((), ref.dtype))

    def write(self, ref: Ref, index: Scalar, value: Array, where: Scalar = ALWAYS) -> None:
        @pl.when(bool(where) if isinstance(where, np.bool_) else where)
        def _() -> None:
            ref[index] = value.astype(ref.dtype)

    def load(self, ref: Ref, row: Scalar, tile: Scalar, where: Scalar = ALWAYS) -> Array:
        return self._tile_of(lambda: ref[row], ref.dtype, tile, where)

    def decode(
        self, ref: Ref, rows: Sequence[Scalar], tile: Scalar, wanted: Sequence[Scalar]
    ) -> list[Array]:
        def decode_row(row: Scalar, where: Scalar) -> Array:
            codec: Any = self.tiling.codec
            return self._tile_of(lambda: decode(ref[row], codec), np.float32, tile, where)

        return [*map(decode_row, rows, wanted)]

    def store(self, ref: Ref, row: Scalar, tile: Scalar, values: Array) -> None:
        values, first = self.broadcast(values).astype(ref.dtype), tile * self.tiling.tile_width
        changed = lax.dynamic_update_slice_in_dim(self._padded(ref[row]), values, first, axis=0)
        ref[row] = changed[: self.tiling.width]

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
        ref, words = self._records[reader], [jnp.asarray(word, np.int32) for word in record]
        ref[...] = jnp.where(ref[0] == 0, jnp.stack(words), ref[...])

    def _tile_of(self, row: Callable[[], Array], dtype: Any, tile: Scalar, where: Scalar) -> Array:
        size = self.tiling.tile_width

        def load() -> Array:
            return lax.dynamic_slice_in_dim(self._padded(row()), tile * size, size)

        return load() if where is ALWAYS else lax.cond(where, load, lambda: jnp.zeros(size, dtype))

    def _padded(self, row: Array) -> Array:
        """To whole tiles. NaN past the end of the row shows up any use of that part."""
        filler = np.array(np.nan if jnp.issubdtype(row.dtype, jnp.floating) else -1, row.dtype)
        return lax.pad(row, filler, [(0, -row.size % self.tiling.tile_width, 0)])
