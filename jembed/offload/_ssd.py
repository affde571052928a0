"""The backend that keeps records in RocksDB.

A store's folder holds:

    writer.lock     locked by the one process that has the store open
    flush-N/        a RocksDB checkpoint with the manifest, renamed into place when it is complete
    live/           the database in use, made from the newest flush; a clean close deletes it

RocksDB's log alone would reopen at some moment between two flushes, with half of a batch written.
"""

import collections
import contextlib
import dataclasses
import fcntl
import itertools
import os
import re
import shutil
import tempfile
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from jembed.offload._store import (
    CheckManifest,
    Manifest,
    Records,
    Store,
    StoreError,
    TierStats,
    decode_keys,
    decode_manifest,
    encode_keys,
    encode_manifest,
    import_extra,
)

_LOCK, _LIVE, _UNFINISHED, _MANIFEST = "writer.lock", "live", "unfinished", "jembed.json"
_FLUSH = re.compile(r"flush-(\d+)")
_BLOCK_CACHE_BYTES = 128 << 20
_WRITE_BUFFER_BYTES = 32 << 20
_ROWS_PER_CALL = 1024
"""rocksdict holds the GIL while it writes."""


def _options(rocksdict: Any) -> Any:
    table = rocksdict.BlockBasedOptions()
    table.set_bloom_filter(10, False)
    # In partitions that the block cache holds, indexes and filters do not grow with the keys.
    table.set_index_type(rocksdict.BlockBasedIndexType.two_level_index_search())
    table.set_partition_filters(True)
    table.set_cache_index_and_filter_blocks(True)
    table.set_pin_top_level_index_and_filter(True)
    table.set_block_cache(rocksdict.Cache(_BLOCK_CACHE_BYTES))
    options = rocksdict.Options(raw_mode=True)
    options.create_if_missing(True)
    options.set_block_based_table_factory(table)
    options.set_compression_type(rocksdict.DBCompressionType.none())
    options.set_write_buffer_size(_WRITE_BUFFER_BYTES)
    options.set_memtable_prefix_bloom_ratio(0.02)
    options.set_memtable_whole_key_filtering(True)
    options.set_max_open_files(512)
    options.set_keep_log_file_num(2)
    return options


class SsdStore(Store):
    def __init__(self, folder: Path | None, check: CheckManifest) -> None:
        self._rocksdict = import_extra("rocksdict", "ssd")
        self._is_temporary = folder is None
        self._folder = folder or Path(tempfile.mkdtemp(prefix="jembed-"))
        self._where = f"the store at {self._folder}"
        self._stats = TierStats()
        self._db: Any = None
        self._scans: weakref.WeakSet[_Cursor] = weakref.WeakSet()
        self._cleanup = contextlib.ExitStack()
        self._release = weakref.finalize(self, self._cleanup.close)
        try:
            with self._reporting("opened"):
                self._lock()
                self._start_from_last_flush(check)
        except BaseException:
            self._release()
            raise

    def _lock(self) -> None:
        if self._is_temporary:
            self._cleanup.callback(_remove_if_owner, self._folder, os.getpid())
        self._folder.mkdir(parents=True, exist_ok=True)
        names = os.listdir(self._folder)
        if names and _LOCK not in names and not self._flushes():
            raise StoreError(
                f"{self._folder} holds {names[0]!r}, and is not a jembed store. Give the table a"
                " new or an empty folder."
            )
        lock = self._cleanup.enter_context((self._folder / _LOCK).open("a"))
        try:
            # Unlike POSIX's locks, this one also keeps out a second table of the same process.
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise StoreError(
                f"{self._where} already has a writer. Close that table first, or give this one"
                " another path or name."
            ) from None
        # A forked data loader shares the lock, and would keep it past `close`.
        self._cleanup.callback(_unlock_if_owner, lock, os.getpid())

    def _flushes(self) -> list[int]:
        matches = map(_FLUSH.fullmatch, os.listdir(self._folder))
        return sorted(int(match[1]) for match in matches if match)

    def _start_from_last_flush(self, check: CheckManifest) -> None:
        flushes, live = self._flushes(), self._folder / _LIVE
        last = self._folder / f"flush-{flushes[-1]}" if flushes else None
        if last:
            self.manifest = decode_manifest((last / _MANIFEST).read_bytes(), self._where)
            check(self.manifest)
            if not (last / "CURRENT").exists():
                raise StoreError(f"{self._where} is damaged: {last} has lost files.")
        self.was_left_open = live.exists()
        _remove(live)
        if last:
            shutil.copytree(last, live, copy_function=_link_or_copy)
        self._database()

    def _database(self) -> Any:
        if self._db is None:
            options = _options(self._rocksdict)
            # Without `column_families`, reopening falls back to the default options.
            self._db = self._rocksdict.Rdict(
                str(self._folder / _LIVE), options, {"default": options}
            )
        return self._db

    def _close_database(self) -> None:
        for scan in self._scans:
            scan.items = None  # An iterator would keep the database open.
        database, self._db = self._db, None
        if database is not None:
            with contextlib.suppress(Exception):  # It repeats the error of a failed write.
                database.close()

    @contextlib.contextmanager
    def _reporting(self, action: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if isinstance(error, StoreError) or not (
                type(error) is Exception or isinstance(error, OSError)  # rocksdict's have no type.
            ):
                raise
            # RocksDB takes no more writes until it is reopened. Its log keeps those that it took.
            self._close_database()
            raise StoreError(
                f"{self._where} could not be {action}: {error}. No changed row is lost; if the"
                " disk is full, free some space and go on."
            ) from error

    def get(self, keys: np.ndarray, width: int) -> Records:
        found, order = Records.empty(keys, width), _stored_order(keys)
        with self._reporting("read"):
            values = self._database().get(encode_keys(keys[order])) if keys.size else []
        found.fill(order, Records.from_values(keys[order], values, width))
        self._stats.count_read(found)
        return found

    def put(self, records: Records) -> None:
        order = _stored_order(records.keys)
        with self._reporting("written"):
            for start in range(0, records.size, _ROWS_PER_CALL):
                some = records.take(order[start : start + _ROWS_PER_CALL])
                batch = self._rocksdict.WriteBatch(raw_mode=True)
                if not some.lengths.all():
                    _for_each(batch.delete, encode_keys(some.keys[some.lengths == 0]))
                    some = some.take(some.lengths > 0)
                _for_each(batch.put, encode_keys(some.keys), some.values())
                self._database().write(batch)
        self._stats.count_write(records)

    def scan(self, width: int, block_rows: int) -> Iterator[Records]:
        cursor = _Cursor()
        self._scans.add(cursor)
        while True:
            with self._reporting("read"):
                pairs = cursor.next(self._database(), block_rows)
            if not pairs:
                return
            keys, values = zip(*pairs, strict=True)
            yield Records.from_values(decode_keys(keys), values, width)

    def flush(self, manifest: Manifest) -> None:
        unfinished = self._folder / _UNFINISHED
        with self._reporting("flushed"):
            older = self._flushes()
            for leftover in self._folder.glob(f"{_UNFINISHED}*"):
                _remove(leftover)
            self._database().flush()
            self._rocksdict.Checkpoint(self._database()).create_checkpoint(str(unfinished))
            (unfinished / _MANIFEST).write_bytes(encode_manifest(manifest))
            _sync(unfinished / _MANIFEST)
            _sync(unfinished)
            unfinished.rename(self._folder / f"flush-{older[-1] + 1 if older else 0}")
            _sync(self._folder)
            self.manifest = manifest
            for number in older:
                _remove(self._folder / f"flush-{number}")

    def clear(self) -> None:
        with self._reporting("emptied"):
            self._close_database()
            _remove(self._folder / _LIVE)
            self._database()

    def close(self, *, is_flushed: bool) -> None:
        self._close_database()
        if is_flushed:
            shutil.rmtree(self._folder / _LIVE, ignore_errors=True)
        self._release()

    def stats(self) -> dict[str, TierStats]:
        with self._reporting("read"):
            sizes = ("rocksdb.total-sst-files-size", "rocksdb.cur-size-all-mem-tables")
            held = sum(map(self._database().property_int_value, sizes))
        return {"ssd": dataclasses.replace(self._stats, bytes_held=held)}


class _Cursor:
    """A place in the order of the keys, which outlasts a reopening of the database."""

    def __init__(self) -> None:
        self.items: Any = None
        self._last: bytes | None = None

    def next(self, database: Any, count: int) -> list[tuple[bytes, bytes]]:
        if self.items is None:
            self.items = database.iter()
            self.items.seek(b"" if self._last is None else self._last + b"\0")
        items, pairs = self.items, []
        for _ in itertools.repeat(None, count):
            if not items.valid():
                items.status()  # A block that cannot be read would look like the end.
                break
            pairs.append((items.key(), items.value()))
            items.next()
        if pairs:
            self._last = pairs[-1][0]
        return pairs


def _stored_order(keys: np.ndarray) -> np.ndarray:
    """RocksDB reads and writes a batch a third faster in the order of its keys."""
    return np.argsort(keys.astype(np.uint64))


def _for_each(function: Any, *arguments: list[bytes]) -> None:
    collections.deque(map(function, *arguments), maxlen=0)


def _link_or_copy(source: str, target: str) -> None:
    """RocksDB never changes a table file, so a flush and the live database can share it."""
    if source.endswith((".sst", ".blob")):
        with contextlib.suppress(OSError):
            return os.link(source, target)
    shutil.copyfile(source, target)


def _remove(folder: Path) -> None:
    if folder.exists():
        shutil.rmtree(folder)


def _remove_if_owner(folder: Path, owner: int) -> None:
    if os.getpid() == owner:
        shutil.rmtree(folder, ignore_errors=True)


def _unlock_if_owner(lock: Any, owner: int) -> None:
    if os.getpid() == owner:
        fcntl.flock(lock, fcntl.LOCK_UN)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
