"""Writes and reads blocks of rows, each as a safetensors file with a checksum."""

import collections
import io
import os
import zlib
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import numpy as np

from jembed._core._files import start_writing
from jembed._core._paths import is_remote
from jembed.storage import _safetensors
from jembed.storage._manifest import BlockFile, block_name, damaged
from jembed.storage._tables import Block, Field

IDS = "ids"
_THREADS = 4
_BLOCKS_IN_FLIGHT = 8


class BlockWriter:
    """Writes on other threads, and makes its caller wait while too many blocks are in memory."""

    def __init__(self, folder: Path, process: int) -> None:
        self._folder, self._process, self._count = folder, process, 0
        self._threads = ThreadPoolExecutor(_THREADS, "jembed-save")
        self._in_flight: collections.deque[Future] = collections.deque()
        self.has_failed = False

    def add(self, block: Block) -> "Future[BlockFile]":
        while len(self._in_flight) >= _BLOCKS_IN_FLIGHT:
            self.has_failed |= self._in_flight.popleft().exception() is not None
        written = self._threads.submit(self._write, self._count, block)
        self._in_flight.append(written)
        self._count += 1
        return written

    def close(self) -> None:
        self._threads.shutdown()

    def _write(self, number: int, block: Block) -> BlockFile:
        ids = block.ids.astype(np.int64, copy=False)
        first = int(ids[0])
        is_range = int(ids[-1]) - first == ids.size - 1 and bool((ids[1:] > ids[:-1]).all())
        arrays = block.arrays if is_range else {IDS: ids, **block.arrays}
        head, starts = _safetensors.make_header(arrays)
        checksum = 0
        with (self._folder / block_name(self._process, number)).open("wb") as file:
            for part in (memoryview(head), *(_safetensors.bytes_of(arrays[n]) for n in starts)):
                file.write(part)
                checksum = zlib.crc32(part, checksum)
            size = file.tell()
            if not is_remote(self._folder):
                file.flush()
                start_writing(file.fileno())
        return BlockFile(
            self._process, number, ids.size, first if is_range else None, size, checksum
        )


def read_ids(folder: Path, file: BlockFile) -> np.ndarray:
    """Without reading the rows, and so without checking them."""
    if file.first_row is not None:
        return file.first_row + np.arange(file.num_rows, dtype=np.int64)
    with _open(folder, file) as opened:
        entry = _entries(folder, file, opened, {})[IDS]
        opened.seek(entry.start)
        return np.frombuffer(opened.read(8 * file.num_rows), np.int64)


def read_block(folder: Path, file: BlockFile, fields: Mapping[str, Field]) -> Block:
    with _open(folder, file) as opened:
        entries = _entries(folder, file, opened, fields)
        opened.seek(0)
        data = np.empty(file.size, np.uint8)
        opened.readinto(data.data)
    if zlib.crc32(data.data) != file.checksum:
        raise damaged(folder.parent, f"the checksum of {folder.name}/{file.name} is wrong")
    arrays = {
        name: np.ndarray(entry.shape, entry.dtype, data.data, entry.start)
        for name, entry in entries.items()
    }
    ids = arrays.pop(IDS) if file.first_row is None else read_ids(folder, file)
    return Block(ids, arrays)


def _open(folder: Path, file: BlockFile) -> io.BufferedReader:
    where = f"{folder.name}/{file.name}"
    try:
        opened = (folder / file.name).open("rb")
    except FileNotFoundError:
        raise damaged(folder.parent, f"{where} is missing") from None
    if (size := opened.seek(0, os.SEEK_END)) != file.size:
        opened.close()
        state = "is cut short: it has" if size < file.size else "has"
        raise damaged(folder.parent, f"{where} {state} {size:,} bytes, not {file.size:,}")
    opened.seek(0)
    return opened


def _entries(
    folder: Path, file: BlockFile, opened: io.BufferedReader, fields: Mapping[str, Field]
) -> dict[str, _safetensors.Entry]:
    """Those of the `fields`, and of the ids if the file has them."""
    if file.first_row is None:
        fields = {IDS: Field((), np.dtype(np.int64)), **fields}
    try:
        entries, _ = _safetensors.read_header(opened, file.size)
        for name, (shape, dtype) in fields.items():
            if name not in entries or entries[name][:2] != ((file.num_rows, *shape), dtype):
                raise ValueError(f"it lacks the {name!r} that it should have")
    except ValueError as error:
        raise damaged(folder.parent, f"in {folder.name}/{file.name}, {error}") from error
    return {name: entries[name] for name in fields}
