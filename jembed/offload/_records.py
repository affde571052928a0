"""How a key's counts, row and optimizer state lie in its record.

A record is little-endian, and ends after any of its three parts:

    header    two uint32: how often training has seen the key, and in which batch it last did
    row       padded to a multiple of 4 bytes; a key that is not admitted yet has none
    state     the optimizer's columns, each padded likewise; a row that was only written has none
"""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import jax.numpy as jnp
import numpy as np

from jembed._system._host_library import int64s

HEADER_BYTES = 8
BLOCK_BYTES = 16 << 20
"""How much is held at once by whatever walks over a whole store."""


def rows_per_block(width: int) -> int:
    return max(1, min(BLOCK_BYTES // width, 65536))


class Records(NamedTuple):
    """Record i is `data[i, :lengths[i]]`. A length of 0 stands for no record."""

    keys: np.ndarray
    data: np.ndarray
    lengths: np.ndarray

    @classmethod
    def empty(cls, keys: np.ndarray, width: int) -> Self:
        return cls(keys, np.empty((keys.size, width), np.uint8), np.zeros(keys.size, np.int32))

    @classmethod
    def from_values(cls, keys: np.ndarray, values: Sequence[bytes | None], width: int) -> Self:
        present = list(filter(None, values))
        lengths = np.fromiter(map(len, present), np.int32, len(present))
        joined = np.frombuffer(b"".join(present), np.uint8)
        records = cls.empty(keys, width)
        places = np.arange(keys.size)
        if len(present) < keys.size:
            places = places[np.fromiter(map(bool, values), bool, keys.size)]
        records.lengths[places] = np.minimum(lengths, width)
        starts = np.cumsum(lengths) - lengths
        for length in np.unique(lengths):
            windows = np.lib.stride_tricks.sliding_window_view(joined, min(length, width))
            chosen = lengths == length
            records.data[places[chosen], :length] = windows[starts[chosen]]
        return records

    @property
    def size(self) -> int:
        return self.keys.size

    def take(self, which: np.ndarray | slice) -> "Records":
        return Records(self.keys[which], self.data[which], self.lengths[which])

    def fill(self, places: np.ndarray, others: "Records") -> None:
        self.data[places], self.lengths[places] = others.data, others.lengths

    def values(self) -> list[bytes]:
        values = np.ascontiguousarray(self.data).view(f"V{self.data.shape[1]}").ravel().tolist()
        for short in np.flatnonzero(self.lengths < self.data.shape[1]).tolist():
            values[short] = values[short][: self.lengths[short]]
        return values

    def to_read(self) -> "Records":
        """As C++ can read them."""
        keys, data = int64s(self.keys), np.ascontiguousarray(self.data, np.uint8)
        lengths, width = np.ascontiguousarray(self.lengths, np.int32), data.shape[1]
        if not keys.size == len(data) == lengths.size or ((lengths < 0) | (lengths > width)).any():
            raise ValueError("the records' keys, data and lengths do not fit together.")
        return Records(keys, data, lengths)

    def to_fill(self) -> tuple[Any, ...]:
        """The arguments by which C++ reads into these records."""
        keys, data, lengths = self.to_read()
        if data is not self.data or lengths is not self.lengths or not data.flags.writeable:
            raise ValueError("records can be read only into arrays like those of Records.empty.")
        return keys, keys.size, data, data.shape[1], lengths


class StateColumn(NamedTuple):
    """One array of a rule's state. `shape` is that of one row's part of it."""

    name: str
    shape: tuple[int, ...]
    dtype: str
    initial_value: float = 0.0

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * jnp.dtype(self.dtype).itemsize


class RecordArrays(NamedTuple):
    """Some keys' records, as arrays."""

    keys: np.ndarray
    rows: np.ndarray
    state: dict[str, np.ndarray]
    counts: np.ndarray | None = None
    last_seen: np.ndarray | None = None
    has_row: np.ndarray | None = None


def header_of(records: Records) -> np.ndarray:
    """A view of [records, 2]."""
    return records.data[:, :HEADER_BYTES].view(np.uint32)


@dataclasses.dataclass(frozen=True)
class RecordFormat:
    features: int
    dtype: str
    state: tuple[StateColumn, ...] = ()

    @functools.cached_property
    def columns(self) -> tuple[StateColumn, ...]:
        """The row, and then the state."""
        return StateColumn("row", (self.features,), self.dtype), *self.state

    @functools.cached_property
    def starts(self) -> tuple[int, ...]:
        """Each column's first byte, and the end."""
        sizes = [HEADER_BYTES, *(-(-column.nbytes // 4) * 4 for column in self.columns)]
        return tuple(np.cumsum(sizes).tolist())

    @property
    def row_end(self) -> int:
        return self.starts[1]

    @functools.cached_property
    def width(self) -> int:
        return self.starts[-1]

    def column(self, records: Records, index: int) -> np.ndarray:
        """A view."""
        column, start = self.columns[index], self.starts[index]
        matrix = records.data[:, start : start + column.nbytes].view(jnp.dtype(column.dtype))
        return matrix if column.shape else matrix[:, 0]

    @functools.cached_property
    def _blank(self) -> np.ndarray:
        blank = Records(np.zeros(1), np.zeros((1, self.width), np.uint8), np.zeros(1))
        for index, column in enumerate(self.columns):
            self.column(blank, index)[...] = column.initial_value
        return blank.data[0]

    def complete(self, records: Records, *, blanks_rows: bool = True) -> Records:
        """Fills in what follows each record's end: zeros, and the state's initial values.

        Unless it `blanks_rows`, a record that has no row gets only its header.
        """
        if (records.lengths < self.width).any():
            for end in {0, HEADER_BYTES, self.row_end} - {self.width}:
                stop = self.width if blanks_rows or end > HEADER_BYTES else HEADER_BYTES
                records.data[records.lengths == end, end:stop] = self._blank[end:stop]
        return records

    def to_block(self, records: Records) -> RecordArrays:
        self.complete(records)
        rows, *state = (self.column(records, index).copy() for index in range(len(self.columns)))
        by_name = {column.name: array for column, array in zip(self.state, state, strict=True)}
        counts, last_seen = header_of(records).T.copy()
        has_row = records.lengths > HEADER_BYTES
        return RecordArrays(records.keys, rows, by_name, counts, last_seen, has_row)

    def from_block(self, block: RecordArrays) -> Records:
        keys = np.asarray(block.keys, np.int64)
        records = Records(
            keys, np.zeros((keys.size, self.width), np.uint8), np.zeros(keys.size, np.int32)
        )
        has_state = bool(block.state and self.state)
        arrays = [block.rows, *(block.state[column.name] for column in self.state if has_state)]
        for index, array in enumerate(arrays):
            self.column(records, index)[...] = array
        for index, values in enumerate((block.counts, block.last_seen)):
            header_of(records)[:, index] = 0 if values is None else values
        records.lengths[...] = self.starts[len(arrays)]
        if block.has_row is not None:
            records.lengths[~np.asarray(block.has_row, bool)] = HEADER_BYTES
        return records
