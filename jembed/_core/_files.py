"""Lists, removes and locks files, and makes them outlast a loss of power."""

import contextlib
import os
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jembed._core._forks import keep_from_children
from jembed._core._paths import is_remote


class FileLock:
    """Raises BlockingIOError if it is taken, even by this process. A forked child does not hold it.

    If it is `optional`, it does nothing where there are no locks, as on some network file systems.
    """

    def __init__(self, path: Path, *, optional: bool = False) -> None:
        self._file = path.open("ab", buffering=0)
        keep_from_children(self)
        try:
            self._set("LOCK_EX")
        except OSError as error:
            if isinstance(error, BlockingIOError) or not optional:
                self._file.close()
                raise

    def _set(self, state: str) -> None:
        if sys.platform == "win32":
            raise OSError("Windows has no flock")
        import fcntl

        fcntl.flock(self._file, getattr(fcntl, state) | fcntl.LOCK_NB)

    def release(self) -> None:
        if not self._file.closed:
            # Closing is not enough while a new child still has its copy of the descriptor.
            with contextlib.suppress(OSError):
                self._set("LOCK_UN")
            self._file.close()

    def leave_to_parent(self) -> None:
        self._file.close()


def names_in(folder: Path) -> list[str]:
    """An object store has no empty folders, though it may list a mark for one as a child."""
    return [each.name for each in folder.iterdir() if each != folder] if folder.is_dir() else []


def entries_under(folder: Path) -> Iterator[Path]:
    """The files and the folders at any depth, in the order of their paths."""
    for name in sorted(names_in(folder)):
        yield folder / name
        yield from entries_under(folder / name)


def remove_folder(folder: Any) -> None:
    folder.rmtree() if is_remote(folder) else shutil.rmtree(folder)


def sync(path: Path) -> None:
    """Waits until the disk has a file's bytes, or a folder's names."""
    if sys.platform == "win32" or is_remote(path):
        return
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_synced(path: Path, data: bytes) -> None:
    path.write_bytes(data)
    sync(path)


def start_writing(descriptor: int) -> None:
    """Lets the disk work while the processor does, so that `sync` has little to wait for."""
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
