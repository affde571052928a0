"""A team as 1 to 32 neighbouring lanes of a warp.

Pallas has one index for a whole warpgroup and no masked access to global memory, so on its own it
would spend 128 threads on each narrow row. But with lane semantics a scalar is just a register of
each thread. So scalars here differ between teams, a tile is a lane's own share of the columns, and
the operations that would assume a uniform warpgroup (memory, shuffles, barriers) are inline PTX.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith

from jembed.pallas_kernels import _ptx
from jembed.pallas_kernels._team import ALWAYS, Ref, Scalar
from jembed.pallas_kernels._tiling import THREADS_PER_BLOCK, WARP_SIZE, Tiling

_SCALAR = plgpu.Layout.WG_SPLAT(())


def _register(scalar: mgpu.FragmentedArray) -> ir.Value:
    return scalar.registers.item()


def _scalar(register: ir.Value, dtype: Any) -> mgpu.FragmentedArray:
    return mgpu.FragmentedArray.splat(register, (), is_signed=mgpu.utils.is_signed(dtype))


def _scalar_type(dtype: Any) -> plgpu.ShapeDtypeStruct:
    return plgpu.ShapeDtypeStruct((), dtype, layout=_SCALAR)


@plgpu.inline_mgpu(return_type=_scalar_type(np.int32))
def _thread_in_block(_: Any) -> mgpu.FragmentedArray:
    return _scalar(mgpu.thread_idx(), np.int32)


class CudaTeam:
    """The team of the thread that runs this, in the grid's `block`."""

    def __init__(self, tiling: Tiling, block: Array) -> None:
        self.tiling = tiling
        thread, lanes = _thread_in_block(), np.int32(tiling.lanes)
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
        @plgpu.inline_mgpu(
            arg_types=(plgpu.RefType(), _SCALAR, _SCALAR), return_type=_scalar_type(ref.dtype)
        )
        def read(_: Any, memory: ir.Value, index: Any, where: Any) -> mgpu.FragmentedArray:
            address = _ptx.address(memory, _register(index))
            vector = _ptx.load(address, memory.type.element_type, 1, _register(where))
            return _scalar(_ptx.elements(vector)[0], ref.dtype)

        return read(ref, index, where)

    def write(self, ref: Ref, index: Scalar, value: Array) -> None:
        @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), *[_SCALAR] * 4))
        def write(
            _: Any, memory: ir.Value, index: Any, value: Any, members: Any, first: Any
        ) -> None:
            # The other lanes may not have read the old value yet.
            _ptx.synchronize(_register(members))
            vector = _ptx.vector_of([_register(value)])
            _ptx.store(_ptx.address(memory, _register(index)), vector, _register(first))

        write(ref, index, value.astype(ref.dtype), self._members, self._lane == 0)

    def load(self, ref: Ref, row: Scalar, tile: Scalar, where: Scalar = ALWAYS) -> Array:
        vectors = [(column, inside & where) for column, inside in self._vectors(tile)]

        @plgpu.inline_mgpu(
            arg_types=(plgpu.RefType(), _SCALAR, [(_SCALAR, _SCALAR)] * len(vectors)),
            return_type=plgpu.ShapeDtypeStruct(self._shape, ref.dtype, layout=self._layout),
        )
        def load(_: Any, memory: ir.Value, row: Any, vectors: Any) -> mgpu.FragmentedArray:
            registers = np.empty((len(vectors), 1), object)
            for i, (column, wanted) in enumerate(vectors):
                address = _ptx.address(memory, _register(row), _register(column))
                registers[i, 0] = _ptx.load(
                    address, memory.type.element_type, self.tiling.vector, _register(wanted)
                )
            return mgpu.FragmentedArray(
                _registers=registers,
                _layout=self._layout.to_mgpu(),
                _is_signed=mgpu.utils.is_signed(ref.dtype),
            )

        return load(ref, row, vectors)

    def store(self, ref: Ref, row: Scalar, tile: Scalar, values: Array) -> None:
        vectors = self._vectors(tile)

        @plgpu.inline_mgpu(
            arg_types=(plgpu.RefType(), _SCALAR, [(_SCALAR, _SCALAR)] * len(vectors), self._layout)
        )
        def store(_: Any, memory: ir.Value, row: Any, vectors: Any, values: Any) -> None:
            for (column, inside), vector in zip(vectors, values.registers.flat, strict=True):
                address = _ptx.address(memory, _register(row), _register(column))
                _ptx.store(address, vector, _register(inside))

        store(ref, row, vectors, self.broadcast(values.astype(ref.dtype)))

    def broadcast(self, value: Scalar) -> Array:
        return plgpu.layout_cast(jnp.broadcast_to(value, self._shape), self._layout)

    def columns(self, tile: Scalar) -> Array:
        element = plgpu.broadcasted_iota(np.int32, self._shape, 0, layout=self._layout)
        in_vector = element & (self.tiling.vector - 1)
        return self._first_column(tile) + (element - in_vector) * self.tiling.lanes + in_vector

    def sum(self, values: Array) -> Array:
        @plgpu.inline_mgpu(arg_types=(self._layout, _SCALAR), return_type=_scalar_type(np.float32))
        def team_sum(_: Any, values: Any, members: Any) -> mgpu.FragmentedArray:
            total, *others = (x for vector in values.registers.flat for x in _ptx.elements(vector))
            for other in others:
                total = arith.addf(total, other)
            return _scalar(_ptx.sum_lanes(total, self.tiling.lanes, _register(members)), np.float32)

        return team_sum(self.broadcast(values), self._members)

    def _first_column(self, tile: Scalar) -> Array:
        return self._lane * self.tiling.vector + tile * self.tiling.tile_width

    def _vectors(self, tile: Scalar) -> list[tuple[Array, Array]]:
        """Where each of this lane's vectors starts, and whether that is inside the row."""
        stride = self.tiling.lanes * self.tiling.vector
        columns = [self._first_column(tile) + i * stride for i in range(self.tiling.repeats)]
        return [(column, column < self.tiling.width) for column in columns]
