"""Writes and reads blocks of rows, each as a safetensors file with a checksum."""

import collections
import contextlib
import os
import zlib
from collections.abc import Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import IO

import numpy as np

from jembed._blocks._digests import Digest, fingerprints
from jembed._blocks._table_rows import HAS_ROW, ROWS, Block, Field, Spec, is_range
from jembed._system._files import read_into, start_writing, write_from
from jembed._system._paths import is_remote
from jembed.storage import _safetensors
from jembed.storage.checkpoints._manifest import BlockFile, block_name, damaged

IDS, FINGERPRINTS = "ids", "fingerprints"
_INDEX = IDS, FINGERPRINTS, HAS_ROW
"""The arrays that tell which rows a file has. They have a checksum of their own."""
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
        first = int(ids[0]) if is_range(ids) else None
        arrays, summary = {IDS: ids, **block.arrays} if first is None else {**block.arrays}, None
        if ROWS in arrays:
            arrays[FINGERPRINTS] = prints = fingerprints(arrays[ROWS])
            has_row = arrays.get(HAS_ROW, slice(None))
            _, *digest = Digest("").plus_fingerprints(ids[has_row], prints[has_row])
            summary = [_index_checksum(arrays), *digest]
        head, starts = _safetensors.make_header(arrays)
        checksum = size = 0
        with (self._folder / block_name(self._process, number)).open("wb") as file:
            for part in (memoryview(head), *(_safetensors.bytes_of(arrays[n]) for n in starts)):
                write_from(file, part)
                checksum, size = zlib.crc32(part, checksum), size + part.nbytes
            if not is_remote(self._folder):
                file.flush()
                start_writing(file.fileno())
        return BlockFile(self._process, number, ids.size, first, size, checksum, summary)


def _index_checksum(arrays: Mapping[str, np.ndarray]) -> int:
    checksum = 0
    for name in filter(arrays.__contains__, _INDEX):
        checksum = zlib.crc32(_safetensors.bytes_of(arrays[name]), checksum)
    return checksum


def read_index(
    folder: Path, file: BlockFile, spec: Spec
) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
    """The ids, their rows' fingerprints and HAS_ROW. Only an older file's rows have to be read."""
    fields = {name: field for name, field in spec.fields.items() if name == HAS_ROW}
    if file.summary is None:
        ids, arrays = read_block(folder, file, {ROWS: spec.fields[ROWS], **fields})
        # A view would keep the whole block in memory.
        return ids.copy(), fingerprints(arrays[ROWS]), arrays.get(HAS_ROW)
    fields[FINGERPRINTS], arrays = Field((), np.dtype(np.uint64)), {}
    with _open(folder, file) as opened:
        for name, entry in _entries(folder, file, opened, fields).items():
            arrays[name] = np.empty(entry.shape, entry.dtype)
            opened.seek(entry.start)
            read_into(opened, _safetensors.bytes_of(arrays[name]))
    if _index_checksum(arrays) != file.summary[0]:
        raise _wrong_checksum(folder, file)
    ids = arrays[IDS] if file.first_row is None else read_ids(folder, file)
    return ids, arrays[FINGERPRINTS], arrays.get(HAS_ROW)


def read_rows(
    folder: Path, file: BlockFile, field: Field, at: np.ndarray, prints: np.ndarray
) -> np.ndarray:
    """Some of its rows, which are checked against their fingerprints."""
    with _open(folder, file) as opened:
        start = _entries(folder, file, opened, {ROWS: field})[ROWS].start
        first, shape = int(at.min()), (int(np.ptp(at)) + 1, field.nbytes)
        opened.seek(start := start + first * field.nbytes)
        if is_remote(folder):
            span = np.frombuffer(opened.read(shape[0] * shape[1]), np.uint8).reshape(shape)
        else:
            span = np.asarray(np.memmap(opened, np.uint8, "r", start, shape))
        rows = span.take(at - first, axis=0).view(field.dtype)
    if not np.array_equal(fingerprints(rows), prints):
        raise _wrong_checksum(folder, file)
    return rows


def _wrong_checksum(folder: Path, file: BlockFile) -> Exception:
    return damaged(folder.parent, f"the checksum of {folder.name}/{file.name} is wrong")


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
        read_into(opened, data.data)
    if zlib.crc32(data.data) != file.checksum:
        raise _wrong_checksum(folder, file)
    arrays = {
        name: np.ndarray(entry.shape, entry.dtype, data.data, entry.start)
        for name, entry in entries.items()
    }
    ids = arrays.pop(IDS) if file.first_row is None else read_ids(folder, file)
    return Block(ids, arrays)


@contextlib.contextmanager
def _open(folder: Path, file: BlockFile) -> Iterator[IO[bytes]]:
    """With TensorFlow, a bucket's file exists only within `with`, and `seek` returns nothing."""
    where = f"{folder.name}/{file.name}"
    try:
        with (folder / file.name).open("rb") as opened:
            opened.seek(0, os.SEEK_END)
            if (size := opened.tell()) != file.size:
                state = "is cut short: it has" if size < file.size else "has"
                raise damaged(folder.parent, f"{where} {state} {size:,} bytes, not {file.size:,}")
            opened.seek(0)
            yield opened
    except FileNotFoundError:
        raise damaged(folder.parent, f"{where} is missing") from None


def _entries(
    folder: Path, file: BlockFile, opened: IO[bytes], fields: Mapping[str, Field]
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
