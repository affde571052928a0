"""One RocksDB database, which can be closed at any time and is reopened when it is next used."""

import collections
import contextlib
import ctypes
import itertools
import resource
import threading
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jembed.offload._forks import keep_from_children
from jembed.offload._rocksdb_manifest import check_size, read_edits
from jembed.offload._store import DamageError

_BLOCK_CACHE_BYTES = 128 << 20
_WRITE_BUFFER_BYTES = 32 << 20
_MANIFEST_BYTES = 1 << 20
"""Beyond this, RocksDB starts a MANIFEST without the history, which each flush would copy."""
_FEWEST_OPEN_FILES, _MOST_OPEN_FILES = 20, 512
"""RocksDB takes no lower limit. Ten of the files are not table files."""
_SMALL_FILE_BYTES, _SMALL_FILES_MERGED, _MOST_BYTES_MERGED = 1 << 20, 32, 128 << 20

_databases: "set[Database]" = set()
"""It has no lock, since the garbage collector may close a database in any thread at any time."""


def _share_of_open_files() -> int:
    """Databases split three quarters of the limit. Powers of two make a change of shares rare."""
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    if limit == resource.RLIM_INFINITY:
        return _MOST_OPEN_FILES
    share = max(limit * 3 // 4 // max(len(_databases), 1), 1)
    return min(max(1 << share.bit_length() - 1, _FEWEST_OPEN_FILES), _MOST_OPEN_FILES)


def _options(rocksdict: Any, open_files: int, may_be_new: bool) -> Any:
    table = rocksdict.BlockBasedOptions()
    table.set_bloom_filter(10, False)
    # In partitions that the block cache holds, indexes and filters do not grow with the keys.
    table.set_index_type(rocksdict.BlockBasedIndexType.two_level_index_search())
    table.set_partition_filters(True)
    table.set_cache_index_and_filter_blocks(True)
    table.set_pin_top_level_index_and_filter(True)
    table.set_block_cache(rocksdict.Cache(_BLOCK_CACHE_BYTES))
    options = rocksdict.Options(raw_mode=True)
    options.create_if_missing(may_be_new)
    options.set_block_based_table_factory(table)
    options.set_compression_type(rocksdict.DBCompressionType.none())
    options.set_write_buffer_size(_WRITE_BUFFER_BYTES)
    options.set_memtable_prefix_bloom_ratio(0.02)
    options.set_memtable_whole_key_filtering(True)
    options.set_max_open_files(open_files)
    options.set_table_cache_num_shard_bits(0)  # Each shard rounds its part of the limit up.
    options.set_skip_stats_update_on_db_open(True)  # It would read from many table files.
    options.set_max_manifest_file_size(_MANIFEST_BYTES)
    options.set_keep_log_file_num(2)
    return options


class Cursor:
    """A place in the order of the keys, which outlasts a reopening of the database."""

    def __init__(self) -> None:
        self.items: Any = None
        self.next_key = b""


class Database:
    """Errors are rocksdict's, which have no type of their own, or DamageError."""

    def __init__(self, rocksdict: Any, folder: Path) -> None:
        self._rocksdict, self._folder = rocksdict, folder
        self._db: Any = None
        self._open_files = 0
        self._sequence = 0
        """RocksDB's count of the changes that it has taken."""
        self._cursors: weakref.WeakSet[Cursor] = weakref.WeakSet()
        self._mutex = threading.RLock()
        """The thread that makes another database may close this one."""
        keep_from_children(self)
        _databases.add(self)
        for other in list(_databases):
            other._keep_to_share()

    def _keep_to_share(self) -> None:
        if self._open_files != _share_of_open_files():
            self.suspend()

    @contextlib.contextmanager
    def _opened(self) -> Iterator[Any]:
        with self._mutex:
            self._keep_to_share()
            try:
                if self._db is None:
                    self._open()
                yield self._db
            except Exception:
                # RocksDB takes no more writes until it is reopened. Its log has those that it took.
                self.suspend()
                raise

    def _open(self) -> None:
        if self._sequence:
            read_edits(self._folder, may_be_torn=True)
        self._open_files = _share_of_open_files()
        options = _options(self._rocksdict, self._open_files, may_be_new=not self._sequence)
        # Without `column_families`, reopening falls back to the default options.
        self._db = self._rocksdict.Rdict(str(self._folder), options, {"default": options})
        # RocksDB stops at a bad record of its log, and does not say so.
        if (sequence := self._db.latest_sequence_number()) < self._sequence:
            raise DamageError(f"{self._folder.name} has lost writes")
        self._sequence = sequence

    def open(self) -> None:
        with self._opened():
            pass

    def suspend(self) -> None:
        with self._mutex:
            for cursor in self._cursors:
                cursor.items = None  # An iterator would keep the database open.
            database, self._db = self._db, None
            if database is not None:
                with contextlib.suppress(Exception):  # It repeats the error of a failed write.
                    database.close()

    def forget(self) -> None:
        """Closes it, and expects nothing of the folder when it is next used."""
        self.suspend()
        self._sequence = 0

    def close(self) -> None:
        self.suspend()
        _databases.discard(self)

    def leave_to_parent(self) -> None:
        # Freeing a database flushes it, into the parent's files and by threads that a child lacks.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._db))
        self._db, self._mutex = None, threading.RLock()
        _databases.discard(self)

    def get(self, keys: list[bytes]) -> list[bytes | None]:
        with self._opened() as database:
            return database.get(keys)

    def write(self, keys: list[bytes], values: list[bytes], deleted: list[bytes]) -> None:
        batch = self._rocksdict.WriteBatch(raw_mode=True)
        _for_each(batch.delete, deleted)
        _for_each(batch.put, keys, values)
        with self._opened() as database:
            database.write(batch)
            self._sequence = database.latest_sequence_number()

    def read_on(self, cursor: Cursor, count: int) -> list[tuple[bytes, bytes]]:
        with self._opened() as database:
            if cursor.items is None:
                self._cursors.add(cursor)
                cursor.items = database.iter()
                cursor.items.seek(cursor.next_key)
            items, pairs = cursor.items, []
            try:
                for _ in itertools.repeat(None, count):
                    if not items.valid():
                        items.status()  # A block that cannot be read would look like the end.
                        break
                    pairs.append((items.key(), items.value()))
                    items.next()
            finally:
                del items  # In a traceback, it would keep the database open.
        if pairs:
            cursor.next_key = pairs[-1][0] + b"\0"
        return pairs

    def checkpoint(self, target: Path) -> None:
        with self._opened() as database:
            database.flush()
            self._merge_small_files()
            self._rocksdict.Checkpoint(database).create_checkpoint(str(target))
            for file in database.live_files():
                if (path := target / file["name"].lstrip("/")).exists():
                    check_size(path, file["size"])

    def _merge_small_files(self) -> None:
        """RocksDB merges only files that overlap, so flushes of new keys would each leave one."""
        files = self._db.live_files()
        small = [file for file in files if file["size"] < _SMALL_FILE_BYTES]
        if len(small) < _SMALL_FILES_MERGED:
            return
        newest = sorted(small, key=lambda file: (len(file["name"]), file["name"]))
        newest = newest[-_SMALL_FILES_MERGED:]
        first = min(file["start_key"] for file in newest)
        last = max(file["end_key"] for file in newest)
        between = (file for file in files if file["start_key"] <= last and file["end_key"] >= first)
        if sum(file["size"] for file in between) <= _MOST_BYTES_MERGED:
            options = self._rocksdict.CompactOptions()
            force = self._rocksdict.BottommostLevelCompaction.force_optimized()
            options.set_bottommost_level_compaction(force)
            self._db.compact_range(first, last, options)

    def bytes_held(self) -> int:
        with self._opened() as database:
            sizes = ("rocksdb.total-sst-files-size", "rocksdb.cur-size-all-mem-tables")
            return sum(map(database.property_int_value, sizes))


def _for_each(function: Any, *arguments: list[bytes]) -> None:
    collections.deque(map(function, *arguments), maxlen=0)
