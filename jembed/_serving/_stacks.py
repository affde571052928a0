"""A `Server`'s arrays of rows, each with its tables, and with their keys if they are virtual."""

import dataclasses
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jembed._blocks._table_rows import ROWS, Block, Spec, TableRows
from jembed._core._kernel_types import MAX_ROWS
from jembed._serving._served_rows import (
    Commit,
    DeviceRows,
    HostRows,
    MappedRows,
    PinnedRows,
    Scratch,
    map_into,
)
from jembed._system._regions import Region
from jembed._tables._key_index import (
    IndexArrays,
    changed_index,
    contents_of,
    rows_on_host,
    unfilled_index,
)
from jembed.storage._row_file import MappedRowFile, RowFile

_NOTHING = np.zeros(0, np.int64)
_SMALLEST_GROWN, _MOST_DOUBLED = 1024, 1 << 16


class Span(NamedTuple):
    """An array in the export's file."""

    kind: jax.ShapeDtypeStruct
    start: int
    size: int
    """In bytes. A virtual table's spare rows are not stored."""


def spans_of(entry: Mapping[str, Any]) -> list[Span]:
    """For one of a manifest's stacks: its rows, and then the arrays of any index."""
    rows, index = jax.ShapeDtypeStruct(entry["shape"], jnp.dtype(entry["dtype"])), entry["index"]
    if index is None:
        return [Span(rows, entry["start"], _nbytes(rows))]
    size = index["num_keys"] * _nbytes(rows) // rows.shape[0]
    pairs = zip(unfilled_index(rows.shape[0]), index["starts"], strict=True)
    return [
        Span(rows, entry["start"], size),
        *(Span(kind, at, _nbytes(kind)) for kind, at in pairs),
    ]


def _nbytes(kind: jax.ShapeDtypeStruct) -> int:
    return math.prod(kind.shape) * kind.dtype.itemsize


@dataclasses.dataclass(frozen=True)
class _Keys:
    index: IndexArrays
    on_device: IndexArrays
    free: np.ndarray
    """The places before `end` that have no key."""
    end: int


@dataclasses.dataclass(frozen=True)
class Stack:
    """As of one version. Later ones share its `rows`, and write to them."""

    specs: Mapping[str, Spec]
    rows: HostRows | DeviceRows
    keys: _Keys | None

    @property
    def arrays(self) -> tuple:
        return self.rows.array, *(() if self.keys is None else self.keys.on_device)

    def tables(self) -> Iterator[tuple[str, "ServedTable"]]:
        first = 0
        for name, spec in self.specs.items():
            yield name, ServedTable(self, spec, first)
            first += spec.num_rows or 0

    def changed(
        self, blocks: Mapping[str, Sequence[Block]], removed: Mapping[str, Sequence[np.ndarray]]
    ) -> tuple["Stack", list[Commit]]:
        """The next version, once the commits have run. Until then, this one is as it was."""
        if self.keys is not None:
            (name,) = self.specs
            return self._with_keys(
                self.keys, blocks[name], np.concatenate([_NOTHING, *removed[name]])
            )
        return self, [
            self.rows.staged(table.places_of(block.ids), block.arrays[ROWS], are_unused=False)
            for name, table in self.tables()
            for block in blocks[name]
        ]

    def _with_keys(
        self, old: _Keys, blocks: Sequence[Block], gone: np.ndarray
    ) -> tuple["Stack", list[Commit]]:
        ids = np.concatenate([_NOTHING, *(block.ids for block in blocks)])
        gone = gone[~np.isin(gone, ids)]
        places, freed = rows_on_host(old.index, ids), rows_on_host(old.index, gone)
        gone, freed, is_new = gone[freed >= 0], freed[freed >= 0], places < 0
        # Requests still read the places that this delta frees, so only later ones use them.
        count, rows = int(is_new.sum()), self.rows
        end, capacity = old.end + max(count - old.free.size, 0), len(rows.array)
        places[is_new] = np.append(old.free[:count], np.arange(old.end, end))
        if end > MAX_ROWS:
            raise ValueError(f"table {next(iter(self.specs))!r} would have over {MAX_ROWS:,} keys.")
        if end > capacity:  # Each new capacity is compiled for, so it grows in steps.
            spare = max(end // 4, min(end, _MOST_DOUBLED))
            capacity = min(max(end + spare, _SMALLEST_GROWN), MAX_ROWS)
            rows = rows.grown(capacity)
        commits, start = [], 0
        for block in blocks:
            own = slice(start, start := start + block.ids.size)
            for are_unused in (True, False):
                if (some := is_new[own] == are_unused).any():
                    given = places[own][some], block.arrays[ROWS][some]
                    commits.append(rows.staged(*given, are_unused=are_unused))
        if not (count or gone.size):
            return self, commits
        index = changed_index(old.index, gone, ids[is_new], places[is_new], capacity)
        keys = _keys(index, np.append(old.free[count:], freed), end, rows.array.sharding)
        return Stack(self.specs, rows, keys), commits


def _keys(index: Iterable[np.ndarray], free: np.ndarray, end: int, sharding: Any) -> _Keys:
    (device,), arrays = sharding.device_set, tuple(index)
    on_device: Any = jax.block_until_ready(jax.device_put(arrays, device, may_alias=True))
    if device.platform == "cpu":  # JAX may have made a copy, and one is enough.
        arrays = tuple(map(np.asarray, on_device))
    return _Keys(arrays, on_device, free, end)  # type: ignore[arg-type]


class ServedTable(TableRows):
    """One table of a stack, as far as checking a delta needs it."""

    is_frozen = True

    def __init__(self, stack: Stack, spec: Spec, first_row: int) -> None:
        self.spec, self._stack, self._first_row = spec, stack, first_row

    def places_of(self, ids: np.ndarray) -> np.ndarray:
        keys = self._stack.keys
        return ids + self._first_row if keys is None else rows_on_host(keys.index, ids)

    def read(self, ids: np.ndarray) -> np.ndarray:
        places = self.places_of(ids)
        rows = np.array(self._stack.rows.read(np.maximum(places, 0)))
        rows[places < 0] = 0
        return rows

    def share(self) -> Iterator[Block]:
        if (keys := self._stack.keys) is None:
            parts: Iterable[np.ndarray] = self.spec.ranges()
        else:
            ids, step = contents_of(keys.index)[0], self.spec.rows_per_block
            parts = (ids[start : start + step] for start in range(0, ids.size, step))
        return (Block(part, {ROWS: self.read(part)}) for part in parts)


def open_stack(
    entry: Mapping[str, Any],
    specs: Mapping[str, Spec],
    file: RowFile | MappedRowFile,
    device: Any,
    *,
    is_pinned: bool = False,
    scratch: Scratch | None = None,
) -> Stack:
    def fill(span: Span, region: Region) -> np.ndarray:
        if isinstance(file, MappedRowFile):
            map_into(region, file, span.start, span.size)
        else:
            file.read(span.start, region.bytes[: span.size])
        return region.bytes[: _nbytes(span.kind)].view(span.kind.dtype).reshape(span.kind.shape)

    (span, *index), sharding = spans_of(entry), jax.sharding.make_single_device_sharding(device)
    kind, may_grow = span.kind.update(sharding=sharding), bool(index)
    rows: HostRows | DeviceRows
    if isinstance(file, MappedRowFile):
        assert scratch is not None
        rows = MappedRows(kind, may_grow, (file, span.start, span.size), scratch)
    elif is_pinned or shares_host_memory(device):
        rows = (PinnedRows if is_pinned else HostRows)(
            kind, may_grow, lambda into: file.read(span.start, into[: span.size])
        )
    else:
        rows = DeviceRows(jax.device_put(fill(span, Region(_nbytes(kind))), sharding))
    arrays = (fill(each, Region(each.size)) for each in index)
    keys = _keys(arrays, _NOTHING, entry["index"]["num_keys"], sharding) if index else None
    return Stack({name: specs[name] for name in entry["tables"]}, rows, keys)


def shares_host_memory(device: Any) -> bool:
    return device.platform == "cpu"
