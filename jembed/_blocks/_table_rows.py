"""A table as files see it: logical rows and their state, in blocks, wherever it lives."""

import contextlib
import dataclasses
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jembed._core._kernel_types import MAX_ROWS, Codec

ROWS = "rows"
HAS_ROW = "history.has_row"
"""False for a key that an offloaded table is only counting, until it admits it."""
BLOCK_BYTES = 16 << 20


class Field(NamedTuple):
    """What each row has of one array."""

    shape: tuple[int, ...]
    dtype: np.dtype

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class Block(NamedTuple):
    ids: np.ndarray
    """Distinct int64 row numbers, or keys."""
    arrays: dict[str, np.ndarray]
    """ROWS and any of the state's fields, with an entry for each id."""

    def select(self, index: np.ndarray | slice) -> "Block":
        return Block(self.ids[index], {name: array[index] for name, array in self.arrays.items()})

    def only_rows(self) -> "Block":
        rows, has_row = Block(self.ids, {ROWS: self.arrays[ROWS]}), self.arrays.get(HAS_ROW)
        return rows if has_row is None or has_row.all() else rows.select(has_row)


def is_range(ids: np.ndarray) -> bool:
    """Whether some ids count up one by one."""
    return int(ids[-1]) - int(ids[0]) == ids.size - 1 and bool((ids[1:] > ids[:-1]).all())


@dataclasses.dataclass(frozen=True)
class Spec:
    num_rows: int | None
    """None for a virtual table."""
    features: int
    precision: str
    """A float dtype's name, "float8", "int8" or "int4"."""
    state: Mapping[str, Field] = dataclasses.field(default_factory=dict)
    """Fields are called "rule.<slot>", "tx.<path>", or "history.<what>" for a store's own."""

    @property
    def codec(self) -> Codec | None:
        return Codec.of(self.precision, self.features)

    @property
    def fields(self) -> dict[str, Field]:
        if self.codec is None:
            return {ROWS: Field((self.features,), jnp.dtype(self.precision)), **self.state}
        return {ROWS: Field((self.codec.row_bytes,), np.dtype(np.uint8)), **self.state}

    @property
    def optimizer_state(self) -> dict[str, Field]:
        return {name: own for name, own in self.state.items() if not name.startswith("history.")}

    @property
    def rows_per_block(self) -> int:
        """A power of two. A block may be decoded to float32 on its way."""
        state = sum(field.nbytes for field in self.state.values())
        return 1 << max((BLOCK_BYTES // (4 * self.features + state)).bit_length() - 1, 0)

    @property
    def is_complete(self) -> bool:
        """Whether a checkpoint has a row for every id. No device could hold a larger table."""
        return self.num_rows is not None and self.num_rows <= MAX_ROWS

    @property
    def leaves_rows_out(self) -> bool:
        """Whether a checkpoint lacks the rows that still have their initial values."""
        return self.num_rows is not None and not self.is_complete

    def ranges(self, blocks_each: int = 1) -> Iterator[np.ndarray]:
        """All the ids, in order."""
        assert self.num_rows is not None
        size = self.rows_per_block * blocks_each
        for start in range(0, self.num_rows, size):
            yield np.arange(start, min(start + size, self.num_rows), dtype=np.int64)

    def __str__(self) -> str:
        rows = "virtual" if self.num_rows is None else f"{self.num_rows:,}"
        return f"{rows} × {self.features:,} {self.precision}"


class TableRows:
    """One table of a model, as its `TableKind` gives it.

    All the processes of a job make the same calls in the same order.
    """

    spec: Spec
    holder: Any
    """The object by which the table is recognized later, such as its variable."""
    part: int = 0
    """Its place among the tables of that holder."""
    is_frozen: bool = False
    """Whether it is only served, and so may take rows of another precision."""
    has_fingerprints: bool = False
    """Whether `fingerprints` is much quicker than reading the rows."""

    @property
    def has_values(self) -> bool:
        """False in a model from `nnx.eval_shape`, and under `jit`."""
        raise NotImplementedError

    def arrays(self) -> list[Any]:
        """Those that hold all its rows now, if any do. The last is replaced by every change."""
        return []

    def version(self) -> Any:
        """For a table without `arrays`: something that changes when it is trained."""
        return None

    def share(self) -> Iterator[Block]:
        """This process's part of the rows, with their state. Each row is in one process's part."""
        raise NotImplementedError

    def everything(self) -> Iterator[Block]:
        """All the rows, without their state. Unless the table is virtual, they are in order."""
        raise NotImplementedError

    def read(self, ids: np.ndarray) -> np.ndarray:
        """The stored form of a few rows that exist."""
        raise NotImplementedError

    def read_state(self, field: str, ids: np.ndarray) -> np.ndarray:
        """One field of the optimizer's state, for some rows that exist."""
        raise NotImplementedError

    def read_present(self, ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """As `read`, and which of the ids have a row."""
        return self.read(ids), np.ones(ids.size, bool)

    def fingerprints(self, ids: np.ndarray) -> np.ndarray:
        """Those of some rows, in a job of one process."""
        raise NotImplementedError

    def note_save(self, identity: str) -> None:
        """Comes just before its rows are read for a save, and just after they are set from one."""

    def written_since(self, identity: str) -> np.ndarray | None:
        """In order, the ids that may have changed from that save to the latest, if it knows."""
        return None

    def check(self) -> None:
        """Raises now what `replace` would raise about the table itself."""

    def wants(self, ids: np.ndarray) -> bool:
        """Whether this process stores any of these rows."""
        return True

    def notes(self) -> Any:
        """What else it needs to go on as it would have, in JSON's types."""
        return None

    def has_initial_values(self, notes: Any, *, own_seed: bool = False) -> bool:
        """Whether it would make up the rows that a save with these `notes` has left out."""
        return False

    def count_rows(self) -> int:
        """A save has at least so many."""
        return (self.spec.num_rows or 0) if self.spec.is_complete else 0

    def changing(self) -> contextlib.AbstractContextManager[None]:
        """Around `replace` and `update`. A store keeps their changes only if the body succeeds."""
        return contextlib.nullcontext()

    def reserve(self, num_rows: int) -> None:
        """Comes just before `replace`, with the number of rows that it will be given."""

    def replace(self, blocks: Iterable[Block], notes: Any = None) -> None:
        """Makes these its only rows. It passes over those that other processes store."""
        raise NotImplementedError

    def update(self, blocks: Iterable[Block], removed: Iterable[np.ndarray] = ()) -> None:
        """Sets some rows, and forgets keys of a virtual table. The state stays as it is."""
        raise NotImplementedError
