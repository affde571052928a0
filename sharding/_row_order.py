"""Where each row of some tables lies in the one array that stores them on all the shards."""

import dataclasses
import functools
import itertools
from typing import Any, Literal

import numpy as np

from jembed._core._inputs import namespace
from jembed._core._kernel_types import NO_ROW, Window
from jembed._pickled import pickled


@pickled
@dataclasses.dataclass(frozen=True)
class RowOrder:
    """Shard s holds the stored rows from `s * rows_each` on. Those that no table fills are zero."""

    kind: Literal["striped", "contiguous", "tablewise"]
    num_shards: int
    sizes: tuple[int, ...]
    """Each table's number of rows."""
    homes: tuple[int, ...] = ()
    """Each table's shard, if the kind is "tablewise"."""

    def share(self, table: int) -> int:
        """How many rows a shard that has a part of `table` keeps for it."""
        size = self.sizes[table]
        return size if self.kind == "tablewise" else -(-size // self.num_shards)

    @functools.cached_property
    def starts(self) -> tuple[int, ...]:
        """Each table's first row within a shard."""
        used: dict[int, int] = {}
        starts = []
        for table in range(len(self.sizes)):
            home = self.homes[table] if self.homes else 0
            starts.append(used.get(home, 0))
            used[home] = starts[-1] + self.share(table)
        return tuple(starts)

    @functools.cached_property
    def rows_each(self) -> int:
        return max(start + self.share(table) for table, start in enumerate(self.starts))

    @property
    def num_stored(self) -> int:
        return self.num_shards * self.rows_each

    @property
    def is_logical(self) -> bool:
        """Whether the stored array is the tables one after the other, and no more."""
        is_one_block = self.kind == "contiguous" and self.sizes == (self.num_stored,)
        return is_one_block or self.num_shards == 1

    @functools.cached_property
    def firsts(self) -> tuple[int, ...]:
        """Each table's first logical row. Those count through the tables, one after the other."""
        return tuple(itertools.accumulate(self.sizes[:-1], initial=0))

    def _describe(self, xp: Any, table: Any) -> list[Any]:
        """The first logical row, size, share, start and home of each of `table`."""
        tables = range(len(self.sizes))
        homes = self.homes or (0,) * len(tables)
        columns = self.firsts, self.sizes, [*map(self.share, tables)], self.starts, homes
        if isinstance(table, int):
            return [column[table] for column in columns]
        return [xp.asarray(np.array(column, np.int32))[table] for column in columns]

    def stored_rows(self, rows: Any) -> Any:
        """Where the logical int32 `rows` are stored. NO_ROW stays."""
        if self.is_logical:
            return rows
        xp = namespace(rows)
        table = _last_not_above(xp, self.firsts, rows)
        first, _, share, start, home = self._describe(xp, table)
        if self.kind == "tablewise":
            owner, place = home, rows - first
        elif self.kind == "contiguous":
            owner, place = divmod(rows - first, share)
        else:
            # Ids are often sorted by frequency, so each table deals its first row to another shard.
            place, turn = divmod(rows - first, self.num_shards)
            owner = (turn + table) % self.num_shards
        return xp.where(rows < 0, NO_ROW, owner * self.rows_each + start + place)

    def logical_rows(self, stored: Any) -> Any:
        """The inverse of `stored_rows`. A stored row that no table fills gives NO_ROW."""
        if self.is_logical:
            return stored
        xp = namespace(stored)
        shard, place = divmod(stored, self.rows_each)
        if self.kind == "tablewise":
            begins = np.array(self.homes) * self.rows_each + np.array(self.starts)
            by_begin = np.argsort(begins).astype(np.int32)
            table = xp.asarray(by_begin)[_last_not_above(xp, np.sort(begins), stored)]
        else:
            table = _last_not_above(xp, self.starts, place)
        first, size, share, start, home = self._describe(xp, table)
        place = place - start
        if self.kind == "tablewise":
            rows = xp.where(shard == home, place, size)
        elif self.kind == "contiguous":
            rows = shard * share + place
        else:
            rows = place * self.num_shards + (shard - table) % self.num_shards
        return xp.where((stored >= 0) & (rows >= 0) & (rows < size), first + rows, NO_ROW)

    def local_window(self, window: Window) -> Window:
        """The rows that hold the tables of the logical `window` on any shard."""
        if self.num_shards == 1:
            return window
        tables = [
            t for t, first in enumerate(self.firsts) if window.first_row <= first < sum(window)
        ]
        if sum(self.sizes[table] for table in tables) != window.num_rows:
            raise ValueError(
                "an array of several tables was sharded by hand, so its tables cannot have"
                " different rules. Shard each table with its placement."
            )
        first_row = min(self.starts[table] for table in tables)
        end = max(self.starts[table] + self.share(table) for table in tables)
        return Window(first_row, end - first_row)

    def state_rows(self, window: Window, rows: Any) -> Any:
        """Where the logical `rows` are in the state of a rule that trains `window`."""
        first_row, num_rows = self.local_window(window)
        shard, place = divmod(self.stored_rows(rows), self.rows_each)
        return namespace(rows).where(rows < 0, NO_ROW, shard * num_rows + place - first_row)


def _last_not_above(xp: Any, ascending: Any, values: Any) -> Any:
    if len(ascending) == 1:
        return 0
    options = {} if xp is np else {"method": "scan_unrolled"}
    after = xp.searchsorted(np.array(ascending, np.int32), values, side="right", **options)
    return xp.maximum(after - 1, 0).astype(np.int32)
