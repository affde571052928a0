"""The files of one flush of an SSD store, and the proof that they are whole."""

import contextlib
import os
import re
import shutil
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from jembed.offload._manifest import decode_manifest, encode_manifest
from jembed.offload._rocksdb_manifest import check_size, check_table_files, read_edits
from jembed.offload._store import DamageError, Manifest

_MANIFEST = "jembed.json"
_NEEDED = re.compile(r"CURRENT|MANIFEST-\d+|\d+\.sst")
"""A flush's log is empty, and a store gives RocksDB its options each time."""
_SMALL_TABLE_BYTES, _TAIL_BYTES = 64 << 10, 4 << 10
"""A larger table file's checksum covers its tail, which has its identity and locates its index.
RocksDB has a checksum for each block, bound to that file and place, and checks it at each read."""


class File(NamedTuple):
    size: int
    checksum: int | None
    """None in format 1."""


Files = Mapping[str, File]


def seal(folder: Path, manifest: Manifest, known: Files) -> Files:
    """Adds the manifest to a checkpoint. `known` table files are not read again."""
    read_edits(folder)  # It is a copy of a file that may have rotted while the store was open.
    files = {}
    for name in _needed(folder):
        path, earlier = folder / name, known.get(name) if _is_table(name) else None
        if earlier is not None:
            check_size(path, earlier.size)
        if earlier is None or earlier.checksum is None:
            earlier = File(path.stat().st_size, _checksum(path))
        files[name] = earlier
    (folder / _MANIFEST).write_bytes(encode_manifest(manifest, files))
    sync(folder / _MANIFEST)
    sync(folder)
    return files


def read_checked(folder: Path, where: str) -> tuple[Manifest, Files]:
    """Raises DamageError if the flush is not whole. It reads little, whatever the table's size."""
    try:
        manifest, recorded = decode_manifest((folder / _MANIFEST).read_bytes(), where)
    except FileNotFoundError:
        raise DamageError(f"{folder.name} has lost files: {_MANIFEST}") from None
    if recorded is None:
        check_table_files(folder)
        sizes = {name: (folder / name).stat().st_size for name in _needed(folder)}
        return manifest, {name: File(size, None) for name, size in sizes.items()}
    files = {name: File(*file) for name, file in recorded.items()}
    if "CURRENT" not in files or not all(map(_NEEDED.fullmatch, files)):
        raise DamageError("its manifest does not list the files of a database")
    for name, (size, checksum) in files.items():
        check_size(folder / name, size)
        if _checksum(folder / name) != checksum:
            raise DamageError(f"{folder.name}/{name} does not match its checksum")
    return manifest, files


def copy(folder: Path, files: Files, target: Path) -> None:
    """RocksDB never changes a table file, so a flush and the live database can share it."""
    target.mkdir()
    for name in files:
        if _is_table(name):
            with contextlib.suppress(OSError):
                os.link(folder / name, target / name)
                continue
        shutil.copyfile(folder / name, target / name)


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _needed(folder: Path) -> list[str]:
    return sorted(filter(_NEEDED.fullmatch, os.listdir(folder)))


def _is_table(name: str) -> bool:
    return name.endswith(".sst")


def _checksum(path: Path) -> int:
    with path.open("rb") as file:
        if _is_table(path.name) and path.stat().st_size > _SMALL_TABLE_BYTES:
            file.seek(-_TAIL_BYTES, os.SEEK_END)
        return zlib.crc32(file.read())
