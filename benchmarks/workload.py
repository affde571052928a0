"""The table and the batches that every contender gets."""

import dataclasses
import functools
from collections.abc import Iterator

import numpy as np

LEARNING_RATE, EPS = 0.05, 1e-3
NUM_BATCHES = 32
"""Enough that a batch's rows have left the caches when its turn comes again."""
DISTRIBUTIONS = ("uniform", "zipf", "one-id")
_ZIPF_EXPONENT = 1.05
_BLOCK_ROWS = 1 << 15


@dataclasses.dataclass(frozen=True)
class Workload:
    """One float32 table, and bags of one length."""

    rows: int
    width: int
    bags: int
    bag_size: int

    def table_blocks(self) -> Iterator[tuple[int, np.ndarray]]:
        """The first row of each block, and its values. So no one needs a second table."""
        rng = np.random.default_rng(0)
        for start in range(0, self.rows, _BLOCK_ROWS):
            shape = (min(_BLOCK_ROWS, self.rows - start), self.width)
            yield start, rng.random(shape, np.float32) - np.float32(0.5)

    def cotangent(self) -> np.ndarray:
        """The loss's gradient by the pooled rows."""
        return np.random.default_rng(1).standard_normal((self.bags, self.width), np.float32)

    def offsets(self) -> np.ndarray:
        return np.arange(self.bags + 1, dtype=np.int32) * self.bag_size

    def useful_bytes(self, operation: str, distribution: str) -> float:
        """What must cross the memory bus. A repeated id's row counts once."""
        batches = ids_of(self, distribution)
        distinct = np.mean([np.unique(ids).size for ids in batches[:4]])
        row_bytes = 4 * self.width
        lookup = (distinct + self.bags) * row_bytes + batches[0].nbytes
        update = self.bags * row_bytes + 2 * distinct * (row_bytes + 4)
        return float(lookup if operation == "lookup" else lookup + update)


@functools.cache
def ids_of(workload: Workload, distribution: str) -> np.ndarray:
    """int32 [NUM_BATCHES, bags * bag_size]. Zipf's ranks are shuffled over the rows."""
    rng, shape = np.random.default_rng(2), (NUM_BATCHES, workload.bags * workload.bag_size)
    if distribution == "uniform":
        ids = rng.integers(0, workload.rows, shape)
    elif distribution == "one-id":
        ids = np.broadcast_to(rng.integers(0, workload.rows, (NUM_BATCHES, 1)), shape)
    else:
        cumulative = np.cumsum(np.arange(1, workload.rows + 1) ** -_ZIPF_EXPONENT)
        ranks = np.searchsorted(cumulative, rng.random(shape) * cumulative[-1])
        ids = rng.permutation(workload.rows)[ranks]
    return np.ascontiguousarray(ids, np.int32)
