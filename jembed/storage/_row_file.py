"""An export's large arrays in one file, with a checksum for each page, so that it can be mapped."""

import contextlib
import itertools
import mmap
import os
import threading
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np

from jembed._blocks._digests import fingerprints
from jembed._ids._hashing import GOLDEN_RATIO, mix_bits
from jembed._system._files import read_into, sync, write_from
from jembed._system._regions import HUGE_PAGE_BYTES, advise
from jembed.storage._safetensors import bytes_of
from jembed.storage.checkpoints._manifest import CheckpointError, Manifest, damaged

ROWS, SUMS = "rows.bin", "rows.sums"
PAGE = 4096
_PAGES_AT_ONCE = 4096
_LARGE_BYTES = 1 << 20


def _sums(pages: np.ndarray, numbers: np.ndarray, identity: str) -> np.ndarray:
    """With the salt, zeros do not pass for their own checksum, nor does another export's file."""
    salts = numbers.astype(np.uint64) * GOLDEN_RATIO + np.uint64(int(identity[:16], 16))
    return fingerprints(pages.view(np.uint16)) + mix_bits(salts)


class RowWriter:
    """Writes aligned pieces of 16 MiB, which Linux can keep in huge pages."""

    def __init__(self, folder: Path, identity: str) -> None:
        self._folder, self._identity = folder, identity
        self._buffer, self.size = np.empty(_PAGES_AT_ONCE * PAGE, np.uint8), 0

    def __enter__(self) -> "RowWriter":
        self._rows, self._sums = ((self._folder / name).open("wb") for name in (ROWS, SUMS))
        return self

    def __exit__(self, kind: Any, *_: Any) -> None:
        with self._rows, self._sums:
            if kind is None:
                self._flush(self.size % self._buffer.size)
        for name in (ROWS, SUMS) if kind is None else ():
            sync(self._folder / name)

    def add(self, parts: Iterable[np.ndarray]) -> int:
        """Writes the parts of one array, and returns where it starts."""
        parts, first, size = iter(parts), [], 0
        while size < _LARGE_BYTES and (part := next(parts, None)) is not None:
            first.append(part)
            size += part.nbytes
        self._pad_to(HUGE_PAGE_BYTES if size >= _LARGE_BYTES else PAGE)
        start = self.size
        for part in itertools.chain(first, parts):
            self._write(np.frombuffer(bytes_of(part), np.uint8))
        self._pad_to(PAGE)
        return start

    def _pad_to(self, multiple: int) -> None:
        self._write(np.zeros(-self.size % multiple, np.uint8))

    def _write(self, data: np.ndarray) -> None:
        while data.size:
            room = self._buffer[self.size % self._buffer.size :][: data.size]
            room[:], data = data[: room.size], data[room.size :]
            self.size += room.size
            if self.size % self._buffer.size == 0:
                self._flush(self._buffer.size)

    def _flush(self, size: int) -> None:
        if size:
            numbers = np.arange((self.size - size) // PAGE, self.size // PAGE)
            sums = _sums(self._buffer[:size].reshape(-1, PAGE), numbers, self._identity)
            write_from(self._rows, self._buffer[:size].data)
            write_from(self._sums, bytes_of(sums))


class RowFile:
    """Reads from a local folder or a bucket, and checks what it reads."""

    def __init__(self, folder: Path, manifest: Manifest) -> None:
        self.folder, self._identity = folder, manifest.identity
        self.size: int = manifest.program["rows_size"]
        for name, size in ((ROWS, self.size), (SUMS, self.size // PAGE * 8)):
            if not (folder / name).is_file():
                raise self.damaged(f"{name} is missing")
            with (folder / name).open("rb") as file:
                file.seek(0, os.SEEK_END)
                if (found := file.tell()) != size:
                    state = "is cut short: it has" if found < size else "has"
                    raise self.damaged(f"{name} {state} {found:,} bytes, not {size:,}")

    def damaged(self, cause: str) -> CheckpointError:
        return damaged(self.folder.parent, f"{self.folder.name}/{cause}")

    def read(self, start: int, into: np.ndarray) -> None:
        """Fills a flat array of bytes from the start of a page on."""
        for at, pages in self._pieces(start, into.size):
            into[at : at + pages.size] = pages[: into.size - at]

    def check_all(self) -> None:
        for _ in self._pieces(0, self.size):
            pass

    def _pieces(self, start: int, size: int) -> Iterator[tuple[int, np.ndarray]]:
        count, first = -(-size // PAGE), start // PAGE
        buffer = np.empty((min(count, _PAGES_AT_ONCE), PAGE), np.uint8)
        with (self.folder / ROWS).open("rb") as rows, (self.folder / SUMS).open("rb") as sums:
            rows.seek(start)
            sums.seek(first * 8)
            for done in range(0, count, _PAGES_AT_ONCE):
                pages = _filled(rows, buffer[: count - done])
                expected = _filled(sums, np.empty(len(pages), np.uint64))
                self.compare(pages, first + done + np.arange(len(pages)), expected)
                yield done * PAGE, pages.reshape(-1)

    def compare(self, pages: np.ndarray, numbers: np.ndarray, expected: np.ndarray) -> None:
        if (wrong := numbers[_sums(pages, numbers, self._identity) != expected]).size:
            raise self.damaged(f"{ROWS} has a wrong checksum at byte {wrong[0] * PAGE:,}")


def _filled(file: IO[bytes], array: np.ndarray) -> np.ndarray:
    read_into(file, bytes_of(array))
    return array


class MappedRowFile:
    """Checks any page before it is first relied on. Once one is wrong, so is the whole file."""

    def __init__(self, file: RowFile) -> None:
        self.size, self._file = file.size, file
        self._opened = (file.folder / ROWS).open("rb", buffering=0)
        self.descriptor = self._opened.fileno()
        self._stamp = self._size_and_time()
        self._pages = self._mapped("MADV_RANDOM")[1]
        self._sums = np.memmap(file.folder / SUMS, np.uint64, "r").view(np.ndarray)
        self._is_checked = np.zeros(len(self._pages), bool)
        self._is_run_checked = np.zeros(-(-len(self._pages) // _PAGES_AT_ONCE), bool)
        self._damage: str | None = None
        self._checking = threading.Lock()

    def __del__(self) -> None:
        if hasattr(self, "_opened"):
            self._opened.close()

    def _mapped(self, advice: str) -> tuple[mmap.mmap, np.ndarray]:
        memory = mmap.mmap(self.descriptor, 0, access=mmap.ACCESS_READ)
        advise(memory, advice, 0, len(memory))
        return memory, np.frombuffer(memory, np.uint8).reshape(-1, PAGE)

    def _size_and_time(self) -> tuple[int, int]:
        status = os.fstat(self.descriptor)
        return status.st_size, status.st_mtime_ns

    def array(self, start: int, size: int) -> np.ndarray:
        """Some of its bytes, which may not have been checked."""
        return self._pages.reshape(-1)[start : start + size]

    def raise_if_damaged(self) -> None:
        if self._damage is None and self._size_and_time() != self._stamp:
            self._damage = str(self._file.damaged(f"{ROWS} was written to while it was mapped"))
        if self._damage is not None:
            raise CheckpointError(self._damage)

    def check_items(self, starts: np.ndarray, size: int) -> None:
        """Checks `size` bytes from each of `starts` on."""
        offsets = np.append(np.arange(0, size, PAGE), size - 1)
        numbers = ((starts[:, None] + offsets) // PAGE).reshape(-1)
        numbers = numbers[~self._is_run_checked[numbers // _PAGES_AT_ONCE]]
        numbers = np.unique(numbers[~self._is_checked[numbers]])
        for first in range(0, numbers.size, _PAGES_AT_ONCE):
            some = numbers[first : first + _PAGES_AT_ONCE]
            self._compare(self._pages.take(some, axis=0), some)
            self._is_checked[some] = True

    def checks_of(self, start: int, size: int) -> Iterator[None]:
        """Checks these bytes in order, a few megabytes at each step."""
        memory, pages = self._mapped("MADV_HUGEPAGE")
        step = _PAGES_AT_ONCE * PAGE
        for run in range(start // step, -(-(start + size) // step)):
            self.raise_if_damaged()
            with self._checking if not self._is_run_checked[run] else contextlib.nullcontext():
                if not self._is_run_checked[run]:
                    own = pages[run * _PAGES_AT_ONCE :][:_PAGES_AT_ONCE]
                    self._compare(own, run * _PAGES_AT_ONCE + np.arange(len(own)))
                    self._is_run_checked[run] = True
                    advise(memory, "MADV_DONTNEED", run * step, own.size)
            yield
        self.raise_if_damaged()

    def _compare(self, pages: np.ndarray, numbers: np.ndarray) -> None:
        try:
            self._file.compare(pages, numbers, self._sums[numbers])
        except CheckpointError as error:
            self._damage = str(error)
            raise
