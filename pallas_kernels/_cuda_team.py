"""A team as 1 to 32 neighbouring lanes of a warp.

Pallas has one index for a whole warpgroup and no masked access to global memory, so on its own it
would spend 128 threads on each narrow row. But with lane semantics a scalar is just a register of
each thread. So scalars here differ between teams, a tile is a lane's own share of the columns, and
the operations that would assume a uniform warpgroup (memory, shuffles, barriers) are inline PTX.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith

from jembed._core import _mailbox
from jembed._core._mailbox import Reader
from jembed.pallas_kernels import _ptx
from jembed.pallas_kernels._jax_compat import from_registers, inline
from jembed.pallas_kernels._team import ALWAYS, NOWHERE, Ref, Scalar
from jembed.pallas_kernels._tiling import THREADS_PER_BLOCK, WARP_SIZE, Tiling

_scalar = functools.partial(jax.ShapeDtypeStruct, ())


class CudaTeam:
    """The team of the thread that runs this, in the grid's `block`."""

    def __init__(self, tiling: Tiling, block: Array) -> None:
        self.tiling = tiling
        thread, lanes = inline(mgpu.thread_idx, result=_scalar(np.int32)), np.int32(tiling.lanes)
        self.index = block * (THREADS_PER_BLOCK // tiling.lanes) + lax.div(thread, lanes)
        self._lane = lax.rem(thread, lanes)
        first_lane = lax.rem(thread, np.int32(WARP_SIZE)) - self._lane
        self._members = np.uint32(2**tiling.lanes - 1) << first_lane.astype(np.uint32)
        self._shape = (tiling.repeats * tiling.vector,)
        self._layout = plgpu.Layout.TILED(
            plgpu.Tiling(((tiling.vector,),)),
            warp_dims=(plgpu.Replicated(THREADS_PER_BLOCK // WARP_SIZE),),
            lane_dims=(plgpu.Replicated(WARP_SIZE),),
            vector_dim=-1,
        )

    def read(self, ref: Ref, index: Scalar, where: Scalar = ALWAYS) -> Array:
        def emit(array: ir.Value, index: ir.Value, where: ir.Value) -> ir.Value:
            return _ptx.elements(_ptx.load(array, [index], 1, where))[0]

        return inline(emit, ref, index, where, result=_scalar(ref.dtype))

    def write(self, ref: Ref, index: Scalar, value: Array, where: Scalar = ALWAYS) -> None:
        def emit(
            array: ir.Value, index: ir.Value, value: ir.Value, members: ir.Value, first: ir.Value
        ) -> None:
            if self.tiling.lanes > 1:  # The others may not have read the old value yet.
                _ptx.synchronize(members)
            _ptx.store(array, [index], _ptx.vector_of([value]), first)

        inline(emit, ref, index, value.astype(ref.dtype), self._members, (self._lane == 0) & where)

    def load(self, ref: Ref, row: Scalar, tile: Scalar, where: Scalar = ALWAYS) -> Array:
        def emit(array: ir.Value, row: ir.Value, first: ir.Value, where: ir.Value) -> object:
            vectors = [
                _ptx.load(array, [row, column], self.tiling.vector, arith.andi(inside, where))
                for column, inside in self._vectors(first)
            ]
            return from_registers(vectors, self._layout, ref.dtype)

        result = jax.ShapeDtypeStruct(self._shape, ref.dtype)
        return inline(emit, ref, row, self._first_column(tile), where, result=result)

    def load_codes(self, ref: Ref, row: Scalar, tile: Scalar, where: Scalar, bits: int) -> Array:
        def emit(array: ir.Value, row: ir.Value, first: ir.Value, where: ir.Value) -> object:
            vectors = [
                _ptx.load_codes(
                    array, row, column, self.tiling.vector, bits, arith.andi(inside, where)
                )
                for column, inside in self._vectors(first)
            ]
            return from_registers(vectors, self._layout, np.float32)

        result = jax.ShapeDtypeStruct(self._shape, np.float32)
        return inline(emit, ref, row, self._first_column(tile), where, result=result)

    def read_bytes(
        self, ref: Ref, row: Scalar, start: int, where: Scalar, dtype: np.dtype
    ) -> Array:
        def emit(array: ir.Value, row: ir.Value, where: ir.Value) -> ir.Value:
            alignment = math.gcd(start, ref.shape[1], dtype.itemsize)
            number = mgpu.utils.dtype_to_ir_type(dtype)
            return _ptx.load_unaligned(array, row, start, number, alignment, where)

        return inline(emit, ref, row, where, result=_scalar(dtype))

    def store(self, ref: Ref, row: Scalar, tile: Scalar, values: Array) -> None:
        def emit(
            array: ir.Value, row: ir.Value, first: ir.Value, values: mgpu.FragmentedArray
        ) -> None:
            places = self._vectors(first)
            for (column, inside), vector in zip(places, values.registers.flat, strict=True):
                _ptx.store(array, [row, column], vector, inside)

        inline(emit, ref, row, self._first_column(tile), self.broadcast(values.astype(ref.dtype)))

    def broadcast(self, value: Scalar) -> Array:
        return plgpu.layout_cast(jnp.broadcast_to(value, self._shape), self._layout)

    def columns(self, tile: Scalar) -> Array:
        element = plgpu.broadcasted_iota(np.int32, self._shape, 0, layout=self._layout)
        in_vector = element & (self.tiling.vector - 1)
        return self._first_column(tile) + (element - in_vector) * self.tiling.lanes + in_vector

    def sum(self, values: Array) -> Array:
        def emit(values: mgpu.FragmentedArray, members: ir.Value) -> ir.Value:
            own = [x for vector in values.registers.flat for x in _ptx.elements(vector)]
            total = functools.reduce(arith.addf, own)
            return _ptx.reduce_lanes(arith.addf, total, self.tiling.lanes, members)

        return inline(emit, self.broadcast(values), self._members, result=_scalar(np.float32))

    def least(
        self, count: Any, value_at: Callable[[Array, Scalar], Array], in_flight: int = 1
    ) -> Array:
        lanes = self.tiling.lanes
        if isinstance(count, int):
            in_flight = min(in_flight, math.ceil(count / lanes))

        def take_several(state: tuple[Scalar, Scalar]) -> tuple[Scalar, Scalar]:
            done, least = state
            turns = [self._lane + done + i * lanes for i in range(in_flight)]
            values = [value_at(turn, turn < count) for turn in turns]
            for turn, value in zip(turns, values, strict=True):
                least = jnp.where(turn < count, jnp.minimum(least, value), least)
            return done + in_flight * lanes, least

        def emit(own: ir.Value, members: ir.Value) -> ir.Value:
            return _ptx.reduce_lanes(arith.minsi, own, lanes, members)

        if isinstance(count, int) and count <= in_flight * lanes:
            _, own = take_several((np.int32(0), NOWHERE))
        else:
            _, own = lax.while_loop(lambda at: at[0] < count, take_several, (np.int32(0), NOWHERE))
        return inline(emit, own, self._members, result=_scalar(np.int32))

    def opaque(self, value: Scalar) -> Array:
        return inline(_ptx.opaque, value, result=_scalar(np.int32))

    def post(self, reader: Reader, letter: Sequence[Scalar]) -> None:
        mailbox = _mailbox.for_gpus()
        assert mailbox is not None
        address = mailbox.address_of(reader)

        def emit(first: ir.Value, *words: ir.Value) -> None:
            _ptx.store_at(address, _ptx.vector_of(words), first)

        inline(emit, self._lane == 0, *letter, has_effect=True)

    def _first_column(self, tile: Scalar) -> Array:
        return self._lane * self.tiling.vector + tile * self.tiling.tile_width

    def _vectors(self, first: ir.Value) -> list[tuple[ir.Value, ir.Value]]:
        """The column of each of this lane's vectors, and whether that is inside the row."""
        stride, width = (
            self.tiling.lanes * self.tiling.vector,
            mgpu.c(self.tiling.width, first.type),
        )
        columns = [
            arith.addi(first, mgpu.c(i * stride, first.type)) for i in range(self.tiling.repeats)
        ]
        return [(column, arith.cmpi(arith.CmpIPredicate.ult, column, width)) for column in columns]
