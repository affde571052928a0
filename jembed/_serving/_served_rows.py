"""The memory of a `Server`'s rows: its own, a mapped file's, pinned, or a device's.

A delta first does all that may fail or take long, while requests go on. What is left is a `Commit`,
which runs while no request does.
"""

import copy
import ctypes
import functools
import math
import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jembed._core._kernel_types import NO_ROW
from jembed._core._mapped_table import full_on_host
from jembed._core._sizes import padded_to_power_of_two
from jembed._kernels import _xla_kernels
from jembed._system._regions import HUGE_PAGE_BYTES, PAGE_BYTES, Region
from jembed.storage._row_file import MappedRowFile

Commit = Callable[[], None]
Load = Callable[[np.ndarray], None]
"""Fills the start of a flat array of bytes with the rows."""

MOST_OWN_BYTES = 256 << 20
"""What the pages that deltas have changed in mapped tables may take of a process's memory."""
_FEWEST_ADDRESSES = 1 << 36
_SMALLEST_FOR_HUGE_PAGES = 8 << 20
_MOST_EXTENTS = 4096
_COPIED_AT_ONCE = 16 << 20


class HostRows:
    """Rows that a CPU's kernels read at the address where NumPy writes them."""

    array: Array

    def __init__(self, kind: jax.ShapeDtypeStruct, may_grow: bool, load: Load | None) -> None:
        self._kind, self._row_bytes = kind, kind.shape[-1] * kind.dtype.itemsize
        self._allocate(may_grow)
        if load is not None:
            load(self._bytes)
        self._expose()

    @property
    def _size(self) -> int:
        return math.prod(self._kind.shape) * self._kind.dtype.itemsize

    def _allocate(self, may_grow: bool) -> None:
        self._region = Region(self._size, may_grow * max(16 * self._size, _FEWEST_ADDRESSES))
        self._bytes = self._region.bytes
        self._prefer_huge_pages()

    def _prefer_huge_pages(self) -> None:
        if self._size >= _SMALLEST_FOR_HUGE_PAGES:
            self._region.advise("MADV_HUGEPAGE")

    def _expose(self) -> None:
        rows = self._bytes[: self._size].view(self._kind.dtype).reshape(self._kind.shape)
        self.array = jax.device_put(rows, self._kind.sharding, may_alias=True)
        if self.array.block_until_ready().unsafe_buffer_pointer() != rows.ctypes.data:
            raise RuntimeError("this release of JAX copies a table that it is asked to share.")

    @property
    def _items(self) -> np.ndarray:
        return self._bytes[: self._size].view(f"V{self._row_bytes}")

    def read(self, places: np.ndarray) -> np.ndarray:
        return self._items[places].view(self._kind.dtype).reshape(-1, self._kind.shape[-1])

    def staged(self, places: np.ndarray, rows: np.ndarray, *, are_unused: bool) -> Commit:
        """No request depends on places that `are_unused`, so those are written at once."""
        items = self._items
        new = np.ascontiguousarray(rows).reshape(-1).view(np.uint8).view(items.dtype)
        if not are_unused:
            return functools.partial(items.__setitem__, places, new)
        # NumPy would hold the GIL while the system clears a new huge page, and ctypes does not.
        starts = places * self._row_bytes
        for start in starts[np.unique(starts // HUGE_PAGE_BYTES, return_index=True)[1]].tolist():
            ctypes.memset(items.ctypes.data + start, 0, 1)
        items[places] = new
        return lambda: None

    def grown(self, num_rows: int) -> Self:
        """The same rows with more after them. These stay valid."""
        new = copy.copy(self)
        new._kind = self._kind.update(shape=(num_rows, self._kind.shape[1]))
        if new._size <= self._bytes.size:
            new._prefer_huge_pages()
        else:
            new._allocate(may_grow=True)
            step, count = max(_COPIED_AT_ONCE // self._row_bytes, 1), self._kind.shape[0]
            for start in range(0, count, step):
                places = np.arange(start, min(start + step, count))
                new.staged(places, self.read(places), are_unused=True)
        new._expose()
        return new


class PinnedRows(HostRows):
    """Rows that a GPU's kernels read in the host's pinned memory."""

    def _allocate(self, may_grow: bool) -> None:
        (device,) = self._kind.sharding.device_set
        self.array = full_on_host(self._kind.shape, 0, self._kind.dtype, device).block_until_ready()
        memory = (ctypes.c_uint8 * self._size).from_address(self.array.unsafe_buffer_pointer())
        self._bytes = np.ctypeslib.as_array(memory)

    def _expose(self) -> None:
        pass


class Scratch:
    """Where a server's mapped tables keep the changed pages that they have no memory for."""

    def __init__(self, folders: list[Path | None], num_tables: int) -> None:
        """The first of the `folders` that takes a file is used. None is the system's."""
        self._folders, self.own_bytes_each = folders, MOST_OWN_BYTES // max(num_tables, 1)

    def new_file(self) -> IO[bytes]:
        """It has no name, so it goes with its process."""
        for folder in self._folders[:-1]:
            try:
                return tempfile.TemporaryFile(dir=folder, buffering=0)
            except OSError:
                continue
        return tempfile.TemporaryFile(dir=self._folders[-1], buffering=0)


class MappedRows(HostRows):
    """Rows that stay in the export's file, of which all processes share one cached copy.

    A page that a delta changes becomes the process's own. When there are too many of those, the
    extents that have the most move to a scratch file, at the same addresses.
    """

    def __init__(
        self,
        kind: jax.ShapeDtypeStruct,
        may_grow: bool,
        source: tuple[MappedRowFile, int, int],
        scratch: Scratch,
    ) -> None:
        """`source` is a file, and the start and the size of the rows in it."""
        self._scratch = scratch
        super().__init__(kind, may_grow, lambda _: map_into(self._region, *source))

    def _allocate(self, may_grow: bool) -> None:
        super()._allocate(may_grow)
        self._pages = _OwnPages(self._region, self._size, self._scratch)

    def _prefer_huge_pages(self) -> None:
        pass

    def staged(self, places: np.ndarray, rows: np.ndarray, *, are_unused: bool) -> Commit:
        within = np.append(np.arange(0, self._row_bytes, PAGE_BYTES), self._row_bytes - 1)
        self._pages.claim(np.unique((places[:, None] * self._row_bytes + within) // PAGE_BYTES))
        return super().staged(places, rows, are_unused=are_unused)


def map_into(region: Region, file: MappedRowFile, start: int, size: int) -> None:
    """What does not fill a page of this system is copied."""
    mapped = 0 if start % PAGE_BYTES else size - size % PAGE_BYTES
    if mapped:
        region.map_file(file.descriptor, start, 0, mapped, shared=False)
    region.bytes[mapped:size] = file.array(start + mapped, size - mapped)


class _OwnPages:
    def __init__(self, region: Region, size: int, scratch: Scratch) -> None:
        self._region, self._scratch = region, scratch
        self._extent_bytes = HUGE_PAGE_BYTES * -(-size // (_MOST_EXTENTS * HUGE_PAGE_BYTES))
        self._own, self._moved = np.zeros(0, np.int64), np.zeros(0, np.int64)
        """The numbers of the pages that take memory, and of the extents in the scratch file."""

    @functools.cached_property
    def _file(self) -> IO[bytes]:
        return self._scratch.new_file()

    def claim(self, pages: np.ndarray) -> None:
        """Afterwards, a write to these pages needs neither memory nor the disk."""
        each, most = self._extent_bytes // PAGE_BYTES, self._scratch.own_bytes_each // PAGE_BYTES
        own = np.union1d(self._own, pages[~np.isin(pages // each, self._moved)])
        if own.size > most:
            extents, counts = np.unique(own // each, return_counts=True)
            order = np.argsort(-counts, kind="stable")
            enough = np.searchsorted(np.cumsum(counts[order]), own.size - most) + 1
            for extent in np.sort(extents[order[:enough]]).tolist():
                self._move(extent)
            own = own[~np.isin(own // each, self._moved)]
        self._own, firsts = own, self._region.bytes[::PAGE_BYTES]
        firsts[pages] = firsts[pages]

    def _move(self, extent: int) -> None:
        start = extent * self._extent_bytes
        data = self._region.bytes[start : start + self._extent_bytes]
        size, done = data.size - data.size % PAGE_BYTES, 0
        while done < size:  # Small pieces make small pages, and a write then dirties little.
            done += os.pwrite(self._file.fileno(), data[done:size][: 1 << 16].data, start + done)
        self._region.map_file(self._file.fileno(), start, start, size, shared=True)
        self._moved = np.append(self._moved, extent)

    def __del__(self) -> None:
        if "_file" in vars(self):
            self._file.close()


class DeviceRows:
    """Rows in an accelerator's memory."""

    def __init__(self, array: Array) -> None:
        self.array = array

    def read(self, places: np.ndarray) -> np.ndarray:
        padded = padded_to_power_of_two(places.astype(np.int32), NO_ROW)
        return np.asarray(_take(self.array, padded, self.array.shape[-1]))[: places.size]

    def staged(self, places: np.ndarray, rows: np.ndarray, *, are_unused: bool) -> Commit:
        padded = padded_to_power_of_two(places.astype(np.int32), NO_ROW)
        given = jax.device_put((padded, padded_to_power_of_two(rows)), self.array.sharding)
        put = _put.lower(self.array, *jax.block_until_ready(given)).compile()

        def commit() -> None:
            self.array = put(self.array, *given)

        return commit

    def grown(self, num_rows: int) -> "DeviceRows":
        more = ((0, num_rows - len(self.array)), (0, 0))
        return DeviceRows(jnp.pad(self.array, more).block_until_ready())


_take = jax.jit(_xla_kernels.take_rows, static_argnums=2)
_put: Any = jax.jit(_xla_kernels.put_rows, donate_argnums=0)
