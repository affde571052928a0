"""The backend that keeps records in RocksDB.

A store's folder holds:

    writer.lock     locked by the one process that has the store open
    new             there until the first flush, so that a store which lost its flush is not new
    flush-N/        a RocksDB checkpoint with the manifest, renamed into place when it is complete
    live/           the database in use, made from the newest flush; a clean close deletes it
    abandoned/      the `live` of a writer that did not close, until the next has opened its own

RocksDB's log alone would reopen at some moment between two flushes, with half of a batch written.
"""

import contextlib
import dataclasses
import fcntl
import os
import re
import shutil
import tempfile
import weakref
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from jembed.offload import _flush_files
from jembed.offload._forks import keep_from_children
from jembed.offload._rocksdb import Cursor, Database
from jembed.offload._store import (
    CheckManifest,
    DamageError,
    Manifest,
    Records,
    Store,
    StoreError,
    TierStats,
    decode_keys,
    encode_keys,
    import_extra,
)

_LOCK, _NEW, _LIVE = "writer.lock", "new", "live"
_ABANDONED, _UNFINISHED = "abandoned", "unfinished"
_FLUSH = re.compile(r"flush-(0|[1-9]\d*)")
_ROWS_PER_CALL = 1024
"""rocksdict holds the GIL while it writes."""
_IF_DAMAGED = (
    "The store is damaged. Put a copy of its folder in its place, or restore a checkpoint into a"
    " table with another path."
)
_ADVICE = {
    "Too many open files": "No changed row is lost; raise the limit (ulimit -n) and go on.",
    "No space|quota|File too large": "No changed row is lost; free some disk space and go on.",
    "Permission denied|Read-only file": "Give this process the right to write there.",
    "Not a directory|File exists|name too long": "Give the table another path or name.",
    "Corruption|No such file|does not exist": _IF_DAMAGED,
}
"""By what the error says, since rocksdict's have no type."""


class SsdStore(Store):
    def __init__(self, folder: Path | None, check: CheckManifest) -> None:
        rocksdict = import_extra("rocksdict", "ssd")
        import_extra("google_crc32c", "ssd")  # Otherwise only the first flush would miss it.
        self._cleanup = contextlib.ExitStack()
        self._release = weakref.finalize(self, self._cleanup.close)
        if folder is None:
            folder = Path(tempfile.mkdtemp(prefix="jembed-"))
            self._cleanup.callback(_remove_if_owner, folder, os.getpid())
        self._folder, self._where = folder, f"the store at {folder}"
        self._stats = TierStats()
        self._files: _flush_files.Files = {}
        """Those of the last flush, while the live database descends from it."""
        try:
            with self._reporting("opened"):
                self._lock(check)
                last = self._read_last_flush(check)
                self._database = Database(rocksdict, folder / _LIVE)
                self._cleanup.callback(self._database.close)
                self._start_from(last)
        except BaseException:
            self._release()
            raise

    def _lock(self, check: CheckManifest) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)
        names = os.listdir(self._folder)
        if not names:
            (self._folder / _NEW).touch()
            _flush_files.sync(self._folder)
            _flush_files.sync(self._folder.parent)
        elif _LOCK not in names and names != [_NEW]:
            if not self._flushes():
                raise StoreError(
                    f"{self._folder} holds {names[0]!r}, and is not a jembed store. Give the table"
                    " a new or an empty folder."
                )
            self._read_last_flush(check)  # A store that is refused does not even gain a lock file.
        try:
            self._cleanup.callback(_FileLock(self._folder / _LOCK).release)
        except BlockingIOError:
            raise StoreError(
                f"{self._where} already has a writer. Close that table first, or give this one"
                " another path or name."
            ) from None

    def _flushes(self) -> list[int]:
        matches = map(_FLUSH.fullmatch, os.listdir(self._folder))
        return sorted(int(match[1]) for match in matches if match)

    def _read_last_flush(self, check: CheckManifest) -> Path | None:
        if flushes := self._flushes():
            last = self._folder / f"flush-{flushes[-1]}"
            self.manifest, self._files = _flush_files.read_checked(last, self._where)
            check(self.manifest)
            return last
        if not (self._folder / _NEW).exists():
            raise DamageError("its folder flush-N, which holds the rows, is gone")
        return None

    def _start_from(self, last: Path | None) -> None:
        """Leaves the files as they were if RocksDB refuses the flush."""
        live, abandoned = self._folder / _LIVE, self._folder / _ABANDONED
        self.was_left_open = live.exists() or abandoned.exists()
        with contextlib.ExitStack() as undo:
            if live.exists():
                _remove(abandoned)
                live.rename(abandoned)
                undo.callback(abandoned.rename, live)
            undo.callback(_remove, live)
            undo.callback(self._database.suspend)
            if last:
                _flush_files.copy(last, self._files, live)
            self._database.open()
            undo.pop_all()
        _remove(abandoned)

    @contextlib.contextmanager
    def _reporting(self, action: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if isinstance(error, DamageError):
                advice = _IF_DAMAGED
            elif isinstance(error, StoreError) or not (
                type(error) is Exception or isinstance(error, OSError)
            ):
                raise
            else:
                said = str(error).replace(str(self._folder), "")
                fitting = (text for cause, text in _ADVICE.items() if re.search(cause, said))
                advice = next(fitting, "No changed row is lost; go on once the disk works.")
            raise StoreError(f"{self._where} could not be {action}: {error}. {advice}") from error

    def get(self, keys: np.ndarray, width: int) -> Records:
        found, order = Records.empty(keys, width), _stored_order(keys)
        with self._reporting("read"):
            values = self._database.get(encode_keys(keys[order])) if keys.size else []
        found.fill(order, Records.from_values(keys[order], values, width))
        self._stats.count_read(found)
        return found

    def put(self, records: Records) -> None:
        order = _stored_order(records.keys)
        with self._reporting("written"):
            for start in range(0, records.size, _ROWS_PER_CALL):
                some = records.take(order[start : start + _ROWS_PER_CALL])
                if deleted := encode_keys(some.keys[some.lengths == 0]):
                    some = some.take(some.lengths > 0)
                self._database.write(encode_keys(some.keys), some.values(), deleted)
        self._stats.count_write(records)

    def scan(self, width: int, block_rows: int) -> Iterator[Records]:
        cursor = Cursor()
        while True:
            with self._reporting("read"):
                pairs = self._database.read_on(cursor, block_rows)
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
            self._database.checkpoint(unfinished)
            files = _flush_files.seal(unfinished, manifest, self._files)
            unfinished.rename(self._folder / f"flush-{older[-1] + 1 if older else 0}")
            _flush_files.sync(self._folder)
            self.manifest, self._files = manifest, files
            (self._folder / _NEW).unlink(missing_ok=True)
            for number in older:
                _remove(self._folder / f"flush-{number}")

    def clear(self) -> None:
        with self._reporting("emptied"):
            self._database.suspend()
            # A rename is all or nothing, and RocksDB might open what half a deletion has left.
            _remove(self._folder / _ABANDONED)
            with contextlib.suppress(FileNotFoundError):
                (self._folder / _LIVE).rename(self._folder / _ABANDONED)
            self._database.forget()
            self._files = {}  # The new database uses the same names for other files.
            _remove(self._folder / _ABANDONED)
            self._database.open()

    def close(self, *, is_flushed: bool) -> None:
        self._database.close()
        if is_flushed:
            shutil.rmtree(self._folder / _LIVE, ignore_errors=True)
        self._release()

    def stats(self) -> dict[str, TierStats]:
        with self._reporting("read"):
            held = self._database.bytes_held()
        return {"ssd": dataclasses.replace(self._stats, bytes_held=held)}


class _FileLock:
    """Unlike POSIX's locks, this one also keeps out a second table of the same process."""

    def __init__(self, path: Path) -> None:
        self._file = path.open("a")
        keep_from_children(self)
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            self._file.close()
            raise

    def release(self) -> None:
        if not self._file.closed:
            # A child that has only just been forked still has the file open.
            fcntl.flock(self._file, fcntl.LOCK_UN)
            self._file.close()

    def leave_to_parent(self) -> None:
        self._file.close()


def _stored_order(keys: np.ndarray) -> np.ndarray:
    """RocksDB reads and writes a batch a third faster in the order of its keys."""
    return np.argsort(keys.astype(np.uint64))


def _remove(folder: Path) -> None:
    if folder.exists():
        shutil.rmtree(folder)


def _remove_if_owner(folder: Path, owner: int) -> None:
    if os.getpid() == owner:
        shutil.rmtree(folder, ignore_errors=True)
