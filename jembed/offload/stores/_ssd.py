"""The backend that keeps records in files.

A store's folder holds:

    writer.lock     locked by the one process that has the store open
    new             there until the first flush, so that a store which lost its flush is not new
    open            there while the store has a writer, or had one that did not close
    segments/       the records
    flush-N/        the manifest and the live slots, renamed into place when they are complete
"""

import contextlib
import dataclasses
import os
import re
import shutil
import tempfile
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from jembed._core._warnings import warn_slow
from jembed._system._files import FileLock, sync, write_synced
from jembed.offload._records import Records
from jembed.offload.stores import _rocksdb
from jembed.offload.stores._base import (
    FORMAT_VERSION,
    NOTHING_LOST,
    CheckManifest,
    DamagedRecordError,
    DamageError,
    Manifest,
    Store,
    StoreError,
    TierStats,
    decode_manifest,
    encode_manifest,
)
from jembed.offload.stores._ssd_files import Contents, RecordFiles

_LOCK, _NEW, _OPEN, _SEGMENTS, _UNFINISHED = "writer.lock", "new", "open", "segments", "unfinished"
_MANIFEST, _LIVE_BITS = "jembed.json", "live.bits"
FLUSH = re.compile(r"flush-(0|[1-9]\d*)")
_LEFT_BY_OLDER_WRITERS = "live", "abandoned"
_SLOW_TO_CONVERT_BYTES = 256 << 20
_IF_DAMAGED = (
    "The store is damaged. Put a copy of its folder in its place, or restore a checkpoint into a"
    " table with another path."
)
_IF_RECORDS_ARE_DAMAGED = (
    "Only such records are damaged. Delete their keys or write their rows again, and go on; or"
    " restore a checkpoint."
)
_ADVICE = {
    "Too many open files": NOTHING_LOST + "raise the limit (ulimit -n) and go on.",
    "No space|quota|File too large": NOTHING_LOST + "free some disk space and go on.",
    "Permission denied|Read-only file": "Give this process the right to write there.",
    "Not a directory|File exists|name too long": "Give the table another path or name.",
    "Corruption|No such file|does not exist": _IF_DAMAGED,
}
"""By what the error says, since rocksdict's have no type."""


class SsdStore(Store):
    def __init__(self, folder: Path | None, check: CheckManifest) -> None:
        self._cleanup = contextlib.ExitStack()
        self._release = weakref.finalize(self, self._cleanup.close)
        self._release.atexit = folder is None  # Otherwise its table is flushed at exit first.
        if folder is None:
            folder = Path(tempfile.mkdtemp(prefix="jembed-"))
            self._cleanup.callback(_remove_if_owner, folder, os.getpid())
        self._folder, self._where = folder, f"the store at {folder}"
        self._stats = TierStats()
        try:
            with self._reporting("opened"):
                self._lock(check)
                load = self._read_last_flush(check)
                self._files = RecordFiles(folder / _SEGMENTS)
                load()
                self._mark_as_open()
        except BaseException:
            self._release()
            raise

    def _lock(self, check: CheckManifest) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)
        names = os.listdir(self._folder)
        if not names:
            (self._folder / _NEW).touch()
            sync(self._folder)
            sync(self._folder.parent)
        elif _LOCK not in names and names != [_NEW]:
            if not self._flushes():
                raise StoreError(
                    f"{self._folder} holds {names[0]!r}, and is not a jembed store. Give the table"
                    " a new or an empty folder."
                )
            self._read_last_flush(check)  # A store that is refused does not even gain a lock file.
        try:
            self._cleanup.callback(FileLock(self._folder / _LOCK).release)
        except BlockingIOError:
            raise StoreError(
                f"{self._where} already has a writer. Close that table first, or give this one"
                " another path or name."
            ) from None

    def _flushes(self) -> list[int]:
        matches = map(FLUSH.fullmatch, os.listdir(self._folder))
        return sorted(int(match[1]) for match in matches if match)

    def _read_last_flush(self, check: CheckManifest) -> Callable[[], None]:
        """Checks its manifest. Returns what reads the rest, and changes no file if that fails."""
        if not (flushes := self._flushes()):
            if not (self._folder / _NEW).exists():
                raise DamageError("its folder flush-N, which lists the rows, is gone")
            return lambda: None
        last = self._folder / f"flush-{flushes[-1]}"
        version, self.manifest, files = decode_manifest(_read(last / _MANIFEST), self._where)
        check(self.manifest)
        if version == FORMAT_VERSION:
            contents = Contents(files or {}, _read(last / _LIVE_BITS))
            return lambda: self._files.load(contents)
        names = _rocksdb.checked_files(last, files)
        return lambda: self._convert(last, names)

    def _convert(self, flush: Path, names: list[str]) -> None:
        """The flush stays as it is until the next one, so an older jembed can still open it."""
        if sum((flush / name).stat().st_size for name in names) > _SLOW_TO_CONVERT_BYTES:
            warn_slow(
                f"{self._where} has an older format, so opening it copies all its rows. Call its"
                " table's flush once to keep the new format."
            )
        try:
            with contextlib.closing(
                _rocksdb.read_all(flush, names, self._folder / _UNFINISHED)
            ) as blocks:
                for records in blocks:
                    self._files.put(records)
        except BaseException:
            self._drop_unflushed()
            raise

    def _drop_unflushed(self) -> None:
        self._files.forget()
        with contextlib.suppress(OSError):
            self._files.remove_unused()
            (self._folder / _SEGMENTS).rmdir()

    def _mark_as_open(self) -> None:
        marks = [self._folder / name for name in (_OPEN, *_LEFT_BY_OLDER_WRITERS)]
        self.was_left_open = any(mark.exists() for mark in marks)
        marks[0].touch()
        sync(self._folder)
        for folder in marks[1:]:
            _remove(folder)
        self._files.remove_unused()

    @contextlib.contextmanager
    def _reporting(self, action: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if isinstance(error, DamagedRecordError):
                advice = _IF_RECORDS_ARE_DAMAGED
            elif isinstance(error, DamageError):
                advice = _IF_DAMAGED
            elif isinstance(error, StoreError) or not (
                type(error) is Exception or isinstance(error, OSError)
            ):
                raise
            else:
                said = str(error).replace(str(self._folder), "")
                fitting = (text for cause, text in _ADVICE.items() if re.search(cause, said))
                advice = next(fitting, NOTHING_LOST + "go on once the disk works.")
            raise StoreError(f"{self._where} could not be {action}: {error}. {advice}") from error

    @property
    def longest(self) -> int:
        """No record has more bytes."""
        return self._files.longest

    def read(self, found: Records, is_for_training: bool = False) -> None:
        """It leaves the records alone that a tier above has filled in."""
        is_asked = found.lengths == 0
        with self._reporting("read"):
            self._files.read(found)
        self._stats.count_read(found.lengths[is_asked])

    def put(self, records: Records) -> None:
        with self._reporting("written"):
            self._files.put(records)
        self._stats.count_write(records)

    def damaged_among(self, keys: np.ndarray) -> np.ndarray:
        with self._reporting("read"):
            return self._files.damaged_among(keys)

    def count(self, longer_than: int) -> int:
        return self._files.count(longer_than)

    def scan(self, width: int, block_rows: int) -> Iterator[Records]:
        with self._reporting("read"):
            yield from self._files.scan(width, block_rows)

    def flush(self, manifest: Manifest) -> None:
        unfinished = self._folder / _UNFINISHED
        with self._reporting("flushed"):
            older, contents = self._flushes(), self._files.seal()
            for leftover in self._folder.glob(f"{_UNFINISHED}*"):
                _remove(leftover)
            unfinished.mkdir()
            text = encode_manifest(FORMAT_VERSION, manifest, contents.listing)
            write_synced(unfinished / _MANIFEST, text)
            write_synced(unfinished / _LIVE_BITS, contents.live_bits)
            sync(unfinished)
            unfinished.rename(self._folder / f"flush-{older[-1] + 1 if older else 0}")
            sync(self._folder)
            self.manifest = manifest
            (self._folder / _NEW).unlink(missing_ok=True)
            for number in older:
                _remove(self._folder / f"flush-{number}")
            self._files.commit(contents)

    def clear(self) -> None:
        self._files.forget()
        with self._reporting("emptied"):
            self._files.remove_unused()

    def close(self, *, is_flushed: bool) -> None:
        if self._release.alive:  # Otherwise the files may be another writer's by now.
            self._drop_unflushed()
            with contextlib.suppress(OSError):
                if is_flushed:
                    (self._folder / _OPEN).unlink()
        self._release()

    def stats(self) -> dict[str, TierStats]:
        return {"ssd": dataclasses.replace(self._stats, bytes_held=self._files.nbytes)}


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except FileNotFoundError:
        raise DamageError(f"{path.parent.name} has lost files: {path.name}") from None


def _remove(folder: Path) -> None:
    if folder.exists():
        shutil.rmtree(folder)


def _remove_if_owner(folder: Path, owner: int) -> None:
    if os.getpid() == owner:
        shutil.rmtree(folder, ignore_errors=True)
