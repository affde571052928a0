"""Locks files, and makes them outlast a loss of power."""

import contextlib
import os
import sys
from pathlib import Path

from jembed._core._forks import keep_from_children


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


def sync(path: Path) -> None:
    """Waits until the disk has a file's bytes, or a folder's names."""
    if sys.platform == "win32":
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
