"""The tables and the batches that every contender gets."""

import dataclasses
import functools
import itertools
from collections.abc import Iterator
from typing import Literal, NamedTuple

import numpy as np

LEARNING_RATE, EPS, B1, B2 = 0.05, 1e-3, 0.9, 0.999
CACHED_SHARE = 0.2
RULES = ("sgd", "rowwise_adagrad", "adam")
DISTRIBUTIONS = ("uniform", "zipf", "one-id")
_ZIPF_EXPONENT = 1.05
_BLOCK_ROWS, _BLOCK_VALUES = 1 << 15, 1 << 25
_ROTATED_BYTES = 256 << 20
"""Enough that a batch's rows have left the caches when its turn comes again."""
_MOST_BATCHES = 1500
"""More than one operation is ever timed on."""


class Batch(NamedTuple):
    """Each table's bags after those of the table before, in int32."""

    ids: np.ndarray
    offsets: np.ndarray


@dataclasses.dataclass(frozen=True)
class Workload:
    """One table or several of one width, and the shape of a batch."""

    rows: int | tuple[int, ...]
    width: int
    bags: int
    bag_size: int | tuple[int, ...] | Literal["skewed"] | None
    """For all the tables or for each. None stands for one id that is not pooled."""
    dtype: str = dataclasses.field(default="float32", kw_only=True)
    weighted: bool = dataclasses.field(default=False, kw_only=True)
    """Whether a table's ids have weights, whose gradient a step computes too."""

    @property
    def sizes(self) -> tuple[int, ...]:
        return self.rows if isinstance(self.rows, tuple) else (self.rows,)

    @property
    def first_rows(self) -> list[int]:
        """Of each table, if they are stacked; and the end."""
        return list(itertools.accumulate(self.sizes, initial=0))

    def table_blocks(self) -> Iterator[tuple[int, int, np.ndarray]]:
        """Each block's table, first row and values. So no one needs a second table."""
        rng, block = np.random.default_rng(0), min(_BLOCK_ROWS, _BLOCK_VALUES // self.width)
        values = (rng.random((2 * block, self.width), np.float32) - 0.5).astype(self.dtype)
        for table, size in enumerate(self.sizes):
            for start in range(0, size, block):
                yield table, start, values[rng.integers(block) :][: min(block, size - start)]

    def weights(self, batch: Batch) -> np.ndarray | None:
        rng = np.random.default_rng(5)
        return rng.random(batch.ids.size, np.float32) if self.weighted else None

    def cotangent(self) -> np.ndarray:
        """The loss's gradient by the pooled rows, as [bags, tables × width]."""
        shape = (self.bags, len(self.sizes) * self.width)
        return np.random.default_rng(1).standard_normal(shape, np.float32)

    def lengths(self) -> np.ndarray:
        """[tables, bags]. Skewed ones are log-normal, with a median of 6 and a mean of about 20."""
        shape = (len(self.sizes), self.bags)
        if self.bag_size == "skewed":
            return np.random.default_rng(3).lognormal(1.9, 1.5, shape).astype(np.int32)
        return np.broadcast_to(np.reshape(self.bag_size or 1, (-1, 1)), shape)

    def offsets(self) -> np.ndarray:
        return np.pad(np.cumsum(self.lengths(), dtype=np.int32), (1, 0))

    def stacked_ids(self, batch: Batch) -> np.ndarray:
        """As rows of all the tables stacked."""
        counts = np.diff(batch.offsets[:: self.bags])
        return batch.ids + np.repeat(np.array(self.first_rows[:-1], np.int32), counts)

    def by_table(self, batch: Batch) -> Iterator[Batch]:
        for table in range(len(self.sizes)):
            offsets = batch.offsets[table * self.bags :][: self.bags + 1]
            yield Batch(batch.ids[offsets[0] : offsets[-1]], offsets - offsets[0])


@functools.lru_cache(maxsize=4)
def _zipf(rows: int) -> tuple[np.ndarray, np.ndarray]:
    """The ranks' cumulative probabilities, and their rows."""
    cumulative = np.cumsum(np.arange(1, rows + 1) ** -_ZIPF_EXPONENT)
    return cumulative / cumulative[-1], np.random.default_rng(4).permutation(rows)


def ids_of(workload: Workload, distribution: str) -> np.ndarray:
    """int32 [batches, ids]. Zipf's ranks are shuffled over the rows."""
    rng, counts = np.random.default_rng(2), workload.lengths().sum(axis=1)
    row_bytes = max(workload.width * np.dtype(workload.dtype).itemsize, 64)
    batches = int(np.clip(_ROTATED_BYTES // (counts.sum() * row_bytes), 8, _MOST_BATCHES))

    def draw(rows: int, count: int) -> np.ndarray:
        if distribution == "uniform":
            return rng.integers(0, rows, (batches, count))
        if distribution == "one-id":
            return np.broadcast_to(rng.integers(0, rows, (batches, 1)), (batches, count))
        cumulative, shuffled = _zipf(rows)
        ranks = np.searchsorted(cumulative, np.sort(rng.random(batches * count)))
        return rng.permutation(shuffled[ranks]).reshape(batches, count)

    return np.hstack([*map(draw, workload.sizes, counts)]).astype(np.int32)


def batches_of(workload: Workload, distribution: str) -> list[Batch]:
    offsets = workload.offsets()
    return [Batch(ids, offsets) for ids in ids_of(workload, distribution)]
