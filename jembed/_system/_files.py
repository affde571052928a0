"""Lists, removes and locks files, and makes them outlast a loss of power."""

import contextlib
import errno
import io
import os
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from jembed._system._compat import fsspec_system_of
from jembed._system._forks import keep_from_children
from jembed._system._paths import is_remote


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


def forget_listings(path: Path) -> None:
    """fsspec remembers what it has listed for ever, and so misses what other processes write."""
    if is_remote(path) and (system := fsspec_system_of(path)) is not None:
        system.invalidate_cache()


def check_room(folder: Path, nbytes: int, what: str) -> None:
    """So that a write which cannot succeed does not fill the disk first."""
    if is_remote(folder):
        return
    total, _, free = shutil.disk_usage(folder)
    if total and nbytes > free:  # Some file systems do not know their size.
        raise OSError(
            errno.ENOSPC,
            f"{what} needs at least {nbytes / 1e9:,.2f} GB, but {folder} has {free / 1e9:,.2f} GB"
            " free. Free some disk space, or use another disk",
        )


def check_can_rename(probe: Path) -> None:
    """Removes that file. What is written whole or not at all is put in place by a rename."""
    try:
        probe = probe if is_remote(probe) else probe.replace(probe.with_suffix(".renamed"))
    except OSError as error:
        if error.errno not in (errno.ENOSYS, errno.EPERM, errno.ENOTSUP, errno.EOPNOTSUPP):
            raise
        raise OSError(
            error.errno,
            f"the file system of {probe.parent} cannot rename a file, as some mounted buckets"
            " cannot. Give a checkpoint or a delta the bucket's URL as an etils.epath.Path, or"
            " write to a local folder and copy the files",
        ) from error
    finally:
        with contextlib.suppress(OSError):
            probe.unlink()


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


def read_into(file: IO[bytes], buffer: memoryview) -> None:
    """A file of TensorFlow's, which epath gives where that is installed, has only `read`."""
    if hasattr(file, "readinto"):
        file.readinto(buffer)
    else:
        data = file.read(buffer.nbytes)
        buffer[: len(data)] = data


def write_from(file: IO[bytes], buffer: memoryview) -> None:
    """A file of TensorFlow's takes only `bytes`."""
    file.write(buffer if isinstance(file, io.IOBase) else bytes(buffer))


def write_synced(path: Path, data: bytes) -> None:
    path.write_bytes(data)
    sync(path)


def start_writing(descriptor: int) -> None:
    """Lets the disk work while the processor does, so that `sync` has little to wait for."""
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
