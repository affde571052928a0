"""How rows are shared out among threads, and every size that a GPU could be tuned with."""

import dataclasses
import itertools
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
SHORT_BAG = 2
"""A batch has short bags if it has room for at most so many ids in each."""
_WORD_BITS = 32
_MOST_REPEATS = 8
_VECTORS_FOR_AN_ID = 1.5
"""Reading an id and finding its row take about as many instructions as adding so many vectors."""


@dataclasses.dataclass(frozen=True)
class BlockSizes:
    """The tunable sizes of one kind of kernel."""

    columns_per_lane: int
    """How many columns of one row a thread holds. Wider rows are cut into tiles."""
    most_columns: int
    """How many it may hold where that spares a row a tile that is partly empty."""
    bytes_in_flight: int
    """How much of several rows a thread asks for before it uses the first."""
    max_rows_in_flight: int
    lanes: int
    """The most threads of a team, unless a row needs more of them to fit in one tile."""
    chunk: int = 0
    """Longer bags and runs are cut into chunks of this many rows, which separate teams reduce.

    It decides the order of long sums, so all lookups take that of "pool", and all gradients that of
    "gradient".
    """
    window: int = 1
    """How many sorted entries a team looks at, if it has as many lanes."""
    reads_ahead: bool = False
    """Whether a team reads the next sorted entry while it works on this one."""


# `python -m benchmarks.tune_gpu` rewrites these lines. A design that was timed on an H100 had
# BlockSizes(8, 8, 128, 8, 32, 128) for lookups, and (8, 8, 64, 2, 16, 32, 8, False) for gradients.
BLOCK_SIZES = {
    "pool": BlockSizes(8, 24, 128, 8, 32, 128, 1, False),
    # With few rows in a bag, a warp keeps as much in flight by taking several bags.
    "short bags": BlockSizes(16, 24, 128, 2, 8, 0, 1, False),
    "codes": BlockSizes(16, 24, 64, 4, 8, 0, 1, False),
    # Most runs of one id are short, and the optimizer's state needs registers too.
    "gradient": BlockSizes(8, 12, 64, 2, 16, 32, 8, True),
    "16-bit gradient": BlockSizes(16, 16, 64, 2, 8, 0, 8, True),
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
    reads_ahead: bool = False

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


def lookup_tiling(
    width: int, dtype: DTypeLike, codec: Codec | None = None, ids_in_a_bag: float = math.inf
) -> Tiling:
    kind = "codes" if codec else "short bags" if ids_in_a_bag <= SHORT_BAG else "pool"
    return _choose(BLOCK_SIZES[kind], BLOCK_SIZES["pool"].chunk, width, dtype, codec)


def gradient_tiling(width: int, dtype: DTypeLike) -> Tiling:
    kind = "16-bit gradient" if np.dtype(dtype).itemsize == 2 else "gradient"
    return _choose(BLOCK_SIZES[kind], BLOCK_SIZES["gradient"].chunk, width, dtype, None)


def _choose(
    sizes: BlockSizes, chunk: int, width: int, dtype: DTypeLike, codec: Codec | None
) -> Tiling:
    """The tiling with the widest loads of `dtype` and the fewest lanes that cover a row."""
    itemsize = np.dtype(dtype).itemsize
    # The scale and the bias leave a quantized row aligned to no more than a word or two.
    vector = math.gcd(width, _WORD_BITS // codec.bits if codec else WIDEST_ACCESS_BYTES // itemsize)
    lanes, repeats = _lanes_and_repeats(sizes, width // vector, vector)
    # A lone 16-bit value fills a register all the same.
    row_bytes = repeats * max(4, vector * itemsize)
    in_flight = max(1, min(sizes.max_rows_in_flight, round(sizes.bytes_in_flight / row_bytes)))
    window = min(sizes.window, lanes)
    return Tiling(width, vector, lanes, repeats, in_flight, chunk, codec, window, sizes.reads_ahead)


def _lanes_and_repeats(sizes: BlockSizes, num_vectors: int, vector: int) -> tuple[int, int]:
    # Each vector has instructions and a predicate of its own, however narrow it is.
    usual, most = (
        max(1, min(columns // vector, _MOST_REPEATS))
        for columns in (sizes.columns_per_lane, sizes.most_columns)
    )
    if num_vectors <= WARP_SIZE * usual:
        least_lanes = _power_of_two_from(math.ceil(num_vectors / usual))
        lanes = max(least_lanes, min(sizes.lanes, _power_of_two_from(num_vectors)))
        return lanes, math.ceil(num_vectors / lanes)
    if num_vectors % (WARP_SIZE * usual) == 0 or most <= usual:
        return WARP_SIZE, usual

    def instructions(shape: tuple[int, int]) -> float:
        lanes, repeats = shape
        return math.ceil(num_vectors / (lanes * repeats)) * lanes * (repeats + _VECTORS_FOR_AN_ID)

    return min(itertools.product((WARP_SIZE, WARP_SIZE // 2), range(1, most + 1)), key=instructions)


def _power_of_two_from(number: int) -> int:
    return 1 << (number - 1).bit_length()
