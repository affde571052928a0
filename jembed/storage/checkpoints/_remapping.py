"""Moves the saved rows of a table to other ids."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from jembed._blocks._table_rows import Block, Spec
from jembed._ids._keys import as_keys

NEW = -1


class Remapping:
    """`old_ids` has the saved id of each row of the table `name`, or NEW."""

    def __init__(self, old_ids: Any, old: Spec, new: Spec, name: str) -> None:
        old_ids = as_keys(old_ids)
        if new.num_rows is None:
            raise ValueError(f"remap has {name!r}, which is virtual, and so has no order of rows")
        if old_ids.shape != (new.num_rows,):
            raise ValueError(
                f"remap has the shape {old_ids.shape} for {name!r}, which has {new.num_rows:,}"
                " rows. Give the saved id of each row, or -1"
            )
        if old.num_rows is not None:
            for row in np.flatnonzero((old_ids < NEW) | (old_ids >= old.num_rows))[:1]:
                raise ValueError(
                    f"remap gives row {row:,} of {name!r} the id {old_ids[row]:,}, but it was saved"
                    f" with {old.num_rows:,} rows"
                )
        rows = np.flatnonzero(old_ids != NEW)
        self._rows = rows[np.argsort(old_ids[rows], kind="stable")]
        self._old_ids, self._block_rows = old_ids[self._rows], new.rows_per_block
        self.num_new = new.num_rows - rows.size

    def moved(self, block: Block) -> Iterator[Block]:
        """A saved row may go to several ids, or to none."""
        first, end = (np.searchsorted(self._old_ids, block.ids, side) for side in ("left", "right"))
        sources = np.repeat(np.arange(block.ids.size), end - first)
        targets = self._rows[np.arange(sources.size) + (end - np.cumsum(end - first))[sources]]
        for start in range(0, sources.size, self._block_rows):
            part = slice(start, start + self._block_rows)
            yield block.select(sources[part])._replace(ids=targets[part])


def by_table(remap: Mapping[str, Any], tables: Mapping[str, Any]) -> dict[str, Any]:
    """An entry for a table that has layers counts for each of them."""
    found: dict[str, Any] = {}
    for path, old_ids in remap.items():
        own = [
            name
            for name in tables
            if f"{name}.".startswith(f"{path}.") and not name[len(str(path)) :].strip(".0123456789")
        ]
        if not own:
            raise ValueError(f"remap has {path!r}, but the tables to load are {[*tables][:20]}")
        found |= dict.fromkeys(own, old_ids)
    return found
