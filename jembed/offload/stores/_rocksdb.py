"""Reads the SSD stores of formats 1 and 2, whose flushes are checkpoints of RocksDB."""

import contextlib
import os
import re
import shutil
import zlib
from collections.abc import Generator
from pathlib import Path
from typing import Any

from jembed.offload._records import BLOCK_BYTES, Records
from jembed.offload.stores._base import DamageError, decode_keys, import_extra
from jembed.offload.stores._rocksdb_manifest import check_table_files
from jembed.offload.stores._ssd_segments import check_size

_NEEDED = re.compile(r"CURRENT|MANIFEST-\d+|\d+\.sst")
"""A flush's log is empty, and RocksDB is given its options."""
_SMALL_TABLE_BYTES, _TAIL_BYTES = 64 << 10, 4 << 10
"""A larger table file's checksum covers its tail, which has its identity and locates its index.
RocksDB has a checksum for each block, bound to that file and place, and checks it at each read."""
_RECORDS_AT_ONCE, _OPEN_FILES = 65536, 64


def checked_files(flush: Path, recorded: dict[str, Any] | None) -> list[str]:
    """The names of the database's files. Format 1 has not `recorded` their sizes and checksums."""
    if recorded is None:
        check_table_files(flush)
        return sorted(filter(_NEEDED.fullmatch, os.listdir(flush)))
    if "CURRENT" not in recorded or not all(map(_NEEDED.fullmatch, recorded)):
        raise DamageError("its manifest does not list the files of a database")
    for name, (size, checksum) in recorded.items():
        check_size(flush / name, size)
        with (flush / name).open("rb") as file:
            if name.endswith(".sst") and size > _SMALL_TABLE_BYTES:
                file.seek(-_TAIL_BYTES, os.SEEK_END)
            if zlib.crc32(file.read()) != checksum:
                raise DamageError(f"{flush.name}/{name} does not match its checksum")
    return list(recorded)


def read_all(flush: Path, names: list[str], scratch: Path) -> Generator[Records, None, None]:
    """RocksDB writes to a folder that it opens, so it gets a copy, at `scratch`."""
    rocksdict = import_extra("rocksdict", "old-stores")
    options = rocksdict.Options(raw_mode=True)
    options.create_if_missing(False)
    options.set_disable_auto_compactions(True)
    options.set_max_open_files(_OPEN_FILES)
    with contextlib.ExitStack() as cleanup:
        cleanup.callback(shutil.rmtree, scratch, ignore_errors=True)
        shutil.rmtree(scratch, ignore_errors=True)
        _copy(flush, names, scratch)
        database = rocksdict.Rdict(str(scratch), options, {"default": options})
        cleanup.callback(database.close)
        items = database.iter()
        try:
            items.seek_to_first()
            while items.valid():
                keys: list[bytes] = []
                values, nbytes = [], 0
                while items.valid() and len(keys) < _RECORDS_AT_ONCE and nbytes < BLOCK_BYTES:
                    keys.append(items.key())
                    values.append(items.value())
                    nbytes += len(values[-1])
                    items.next()
                yield Records.from_values(decode_keys(keys), values, max(map(len, values)))
            items.status()  # A block that cannot be read would look like the end.
        finally:
            del items  # In a traceback, it would keep the database open.


def _copy(flush: Path, names: list[str], target: Path) -> None:
    """RocksDB never changes a table file, so two databases can share it."""
    target.mkdir()
    for name in names:
        if name.endswith(".sst"):
            with contextlib.suppress(OSError):
                os.link(flush / name, target / name)
                continue
        shutil.copyfile(flush / name, target / name)
