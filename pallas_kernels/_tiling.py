"""How rows are shared out among threads, and every size that a GPU could be tuned with."""

import dataclasses
import math

import numpy as np
from jax.typing import DTypeLike

from jembed._core._kernel_types import Codec

WARP_SIZE = 32
THREADS_PER_BLOCK = 128
"""One warpgroup, which is what Mosaic launches."""
WIDEST_ACCESS_BYTES = 16
_MOST_ALIGNED_CODES = 8
"""The scale and the bias that end a quantized row take as much room as this many codes."""


@dataclasses.dataclass(frozen=True)
class BlockSizes:
    """The tunable sizes of one kind of kernel."""

    columns_per_lane: int
    """The most columns of one row that a thread holds. Wider rows are cut into tiles."""
    bytes_in_flight: int
    """How much of several rows a thread asks for before it uses the first."""
    max_rows_in_flight: int
    chunk: int
    """Longer segments are cut into chunks of this many rows, which separate teams reduce."""


# `python -m benchmarks.tune_gpu` rewrites these lines.
BLOCK_SIZES = {
    "pool": BlockSizes(8, 128, 8, 64),
    # Most runs of one id are short, and the optimizer's state needs registers too.
    "gradient": BlockSizes(8, 64, 4, 64),
}


@dataclasses.dataclass(frozen=True)
class Tiling:
    """A row as tiles, each of which is `repeats` times `lanes` vectors of `vector` columns.

    `vector` divides `width`, so every vector is aligned, and wholly inside the row or outside it.
    """

    width: int
    vector: int
    lanes: int
    repeats: int
    rows_in_flight: int
    chunk: int
    codec: Codec | None = None
    """Of the table that is read, if that is quantized."""

    @property
    def tile_width(self) -> int:
        return self.repeats * self.lanes * self.vector

    @property
    def num_tiles(self) -> int:
        return math.ceil(self.width / self.tile_width)


def choose_tiling(kind: str, width: int, dtype: DTypeLike, codec: Codec | None = None) -> Tiling:
    """The tiling with the widest loads of `dtype` and the fewest lanes that cover a row."""
    sizes = BLOCK_SIZES[kind]
    itemsize = np.dtype(dtype).itemsize
    vector = math.gcd(width, _MOST_ALIGNED_CODES if codec else WIDEST_ACCESS_BYTES // itemsize)
    num_vectors = width // vector
    lanes = min(WARP_SIZE, 1 << (num_vectors - 1).bit_length())
    repeats = min(math.ceil(num_vectors / lanes), max(1, sizes.columns_per_lane // vector))
    # A lone 16-bit value fills a register all the same.
    row_bytes = repeats * max(4, vector * itemsize)
    rows_in_flight = max(1, min(sizes.max_rows_in_flight, sizes.bytes_in_flight // row_bytes))
    return Tiling(width, vector, lanes, repeats, rows_in_flight, sizes.chunk, codec)
