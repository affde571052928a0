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

from jembed._core import _fault_log
from jembed._core._fault_log import Reader
from jembed.pallas_kernels._tiling import THREADS_PER_BLOCK, WARP_SIZE, Tiling
from jembed.pallas_kernels.teams import _ptx
from jembed.pallas_kernels.teams._cuda_codes import Lane, decode_rows
from jembed.pallas_kernels.teams._jax_compat import from_registers, inline
from jembed.pallas_kernels.teams._ptx import Predicate
from jembed.pallas_kernels.teams._team import ALWAYS, NOWHERE, Ref, Scalar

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
        def emit(array: ir.Value, index: ir.Value, where: Predicate) -> ir.Value:
            kind = ir.VectorType.get((1,), array.type.element_type)
            return _ptx.elements(_ptx.load(_ptx.address_of(array, [index]), 0, kind, where))[0]

        return inline(emit, ref, index, _predicate(where), result=_scalar(ref.dtype))

    def write(self, ref: Ref, index: Scalar, value: Array, where: Scalar = ALWAYS) -> None:
        def emit(
            array: ir.Value, index: ir.Value, value: ir.Value, members: ir.Value, first: ir.Value
        ) -> None:
            if self.tiling.lanes > 1:  # The others may not have read the old value yet.
                _ptx.synchronize(members)
            _ptx.store(_ptx.address_of(array, [index]), 0, _ptx.vector_of([value]), first)

        inline(emit, ref, index, value.astype(ref.dtype), self._members, (self._lane == 0) & where)

    def load(self, ref: Ref, row: Scalar, tile: Scalar, where: Scalar = ALWAYS) -> Array:
        def emit(array: ir.Value, row: ir.Value, first: ir.Value, where: Predicate) -> object:
            kind = ir.VectorType.get((self.tiling.vector,), array.type.element_type)
            address = _ptx.address_of(array, [row, first])
            vectors = [
                _ptx.load(address, offset, kind, _ptx.both(inside, where))
                for offset, inside in zip(self._offsets(ref), self._inside(first), strict=True)
            ]
            return from_registers(vectors, self._layout, ref.dtype)

        result = jax.ShapeDtypeStruct(self._shape, ref.dtype)
        return inline(emit, ref, row, self._first_column(tile), _predicate(where), result=result)

    def decode(
        self, ref: Ref, rows: Sequence[Scalar], tile: Scalar, wanted: Sequence[Scalar]
    ) -> list[Array]:
        def emit(array: ir.Value, rows: list, wanted: list, own: tuple) -> list:
            number, members, first = own
            lane = Lane(self.tiling, number, members, first, self._inside(first))
            decoded = decode_rows(lane, array, rows, wanted)
            return [from_registers(vectors, self._layout, np.float32) for vectors in decoded]

        own = self._lane, self._members, self._first_column(tile)
        results = [jax.ShapeDtypeStruct(self._shape, np.float32)] * len(rows)
        return inline(emit, ref, list(rows), [*map(_predicate, wanted)], own, result=results)

    def store(self, ref: Ref, row: Scalar, tile: Scalar, values: Array) -> None:
        def emit(
            array: ir.Value, row: ir.Value, first: ir.Value, values: mgpu.FragmentedArray
        ) -> None:
            address = _ptx.address_of(array, [row, first])
            places = zip(
                self._offsets(ref), values.registers.flat, self._inside(first), strict=True
            )
            for offset, vector, inside in places:
                _ptx.store(address, offset, vector, inside)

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

    def write_record(self, reader: Reader, record: Sequence[Scalar]) -> None:
        log = _fault_log.for_gpus()
        assert log is not None
        address = log.address_of(reader)

        def emit(first: ir.Value, *words: ir.Value) -> None:
            _ptx.store(address, 0, _ptx.vector_of(words), first)

        inline(emit, self._lane == 0, *record, has_effect=True)

    def _first_column(self, tile: Scalar) -> Array:
        return self._lane * self.tiling.vector + tile * self.tiling.tile_width

    def _offsets(self, ref: Ref) -> range:
        """How many bytes lie between this lane's first vector and each of them."""
        stride = self.tiling.lanes * self.tiling.vector * ref.dtype.itemsize
        return range(0, self.tiling.repeats * stride, stride)

    def _inside(self, first: ir.Value) -> list[Predicate]:
        """Whether each of this lane's vectors is inside the row."""
        tiling, stride = self.tiling, self.tiling.lanes * self.tiling.vector
        in_last_tile = tiling.width - (tiling.num_tiles - 1) * tiling.tile_width
        is_less = functools.partial(arith.cmpi, arith.CmpIPredicate.slt)
        return [
            None if start + stride <= in_last_tile
            else is_less(first, mgpu.c(tiling.width - start, first.type))
            for start in range(0, tiling.tile_width, stride)
        ]  # fmt: skip


def _predicate(where: Scalar) -> Scalar | None:
    return None if where is ALWAYS else where
