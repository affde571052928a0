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
BUSY_THREADS = 2**17
"""About as many as an H100 keeps in flight."""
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
    """Longer bags and runs are cut into chunks of this many rows, which separate teams reduce."""
    lanes: int = WARP_SIZE
    """The most threads of a team, unless a row needs more of them to fit in one tile."""
    window: int = 1
    """How many sorted entries a team looks at, if it has as many lanes."""


# `python -m benchmarks.tune_gpu` rewrites these lines.
BLOCK_SIZES = {
    "pool": BlockSizes(8, 128, 8, 128, 32, 1),
    # Most runs of one id are short, and the optimizer's state needs registers too.
    "gradient": BlockSizes(8, 64, 2, 32, 16, 8),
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
    window: int = 1

    @property
    def tile_width(self) -> int:
        return self.repeats * self.lanes * self.vector

    @property
    def num_tiles(self) -> int:
        return math.ceil(self.width / self.tile_width)

    def window_for(self, num_entries: int) -> int:
        """A team takes its window's runs in turn, so a small batch is better spread out."""
        return max(1, min(self.window, num_entries * self.lanes // BUSY_THREADS))


THREAD = Tiling(width=1, vector=1, lanes=1, repeats=1, rows_in_flight=1, chunk=1)
WARP = Tiling(width=WARP_SIZE, vector=1, lanes=WARP_SIZE, repeats=1, rows_in_flight=8, chunk=1)
"""These two are for teams that work on integers, and not on rows."""


def choose_tiling(kind: str, width: int, dtype: DTypeLike, codec: Codec | None = None) -> Tiling:
    """The tiling with the widest loads of `dtype` and the fewest lanes that cover a row."""
    sizes = BLOCK_SIZES[kind]
    itemsize = np.dtype(dtype).itemsize
    vector = math.gcd(width, _MOST_ALIGNED_CODES if codec else WIDEST_ACCESS_BYTES // itemsize)
    num_vectors = width // vector
    most_repeats = max(1, sizes.columns_per_lane // vector)
    most_lanes = sizes.lanes if num_vectors <= sizes.lanes * most_repeats else WARP_SIZE
    lanes = min(most_lanes, 1 << (num_vectors - 1).bit_length())
    repeats = min(math.ceil(num_vectors / lanes), most_repeats)
    # A lone 16-bit value fills a register all the same.
    row_bytes = repeats * max(4, vector * itemsize)
    rows_in_flight = max(1, min(sizes.max_rows_in_flight, sizes.bytes_in_flight // row_bytes))
    window = min(sizes.window, lanes)
    return Tiling(width, vector, lanes, repeats, rows_in_flight, sizes.chunk, codec, window)
