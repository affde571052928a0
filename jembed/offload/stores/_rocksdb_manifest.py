"""Checks the MANIFEST in which RocksDB lists a database's table files.

RocksDB takes a MANIFEST that was cut for one whose last write was torn, and opens an older state.
The layouts are those of its db/log_format.h and db/version_edit.cc.
"""

import io
import os
import re
import struct
from pathlib import Path

from jembed.offload.stores._base import DamageError, import_extra
from jembed.offload.stores._ssd_segments import check_size

_BLOCK_BYTES = 32768
_HEADER = struct.Struct("<IHB")
_ENDS_AN_EDIT = (1, 4)
"""The types of a whole record, and of the last fragment of one that spans blocks."""
_DELETED_FILE, _NEW_FILE, _COMPARATOR, _END_OF_FILE = 6, 103, 1, 1
_HOLD_ONE_NUMBER = (2, 3, 4, 9, 10, 200, 203, 300)
_MAY_BE_IGNORED = 1 << 13


def _read_edits(folder: Path) -> list[bytes]:
    """The records of the current MANIFEST. Raises DamageError unless each matches its checksum."""
    crc32c = import_extra("google_crc32c", "old-stores").value
    try:
        name = (folder / "CURRENT").read_bytes()
        if not re.fullmatch(rb"MANIFEST-\d+\n", name):
            raise DamageError(f"{folder.name}/CURRENT names no MANIFEST")
        path = folder / name.decode().strip()
        data = path.read_bytes()
    except FileNotFoundError as error:
        raise DamageError(f"{folder.name} has lost files: {Path(error.filename).name}") from None
    edits, fragments, start = [], [], 0
    while start + _HEADER.size <= len(data):
        checksum, length, kind = _HEADER.unpack_from(data, start)
        end = start + _HEADER.size + length
        if end > len(data):
            break
        if checksum != _masked(crc32c(data[start + _HEADER.size - 1 : end])):
            raise DamageError(f"{folder.name}/{path.name} does not match its checksums")
        fragments.append(data[start + _HEADER.size : end])
        if kind in _ENDS_AN_EDIT:
            edits.append(b"".join(fragments))
            fragments.clear()
        rest_of_block = -end % _BLOCK_BYTES
        start = end + (rest_of_block if rest_of_block < _HEADER.size else 0)
    if not edits or fragments or start < len(data):
        raise DamageError(f"{folder.name}/{path.name} ends in the middle of a record")
    return edits


def _masked(crc: int) -> int:
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32


def check_table_files(folder: Path) -> None:
    """Raises DamageError unless a checkpoint has just the table files that its MANIFEST lists."""
    listed = _table_files(_read_edits(folder))
    if listed is None:
        return
    present = {name for name in os.listdir(folder) if re.fullmatch(r"\d+\.sst", name)}
    if lost := listed.keys() - present:
        raise DamageError(f"{folder.name} has lost files: {min(lost)}")
    if unlisted := present - listed.keys():
        raise DamageError(f"the MANIFEST in {folder.name} was cut, and lacks {min(unlisted)}")
    for name, size in listed.items():
        check_size(folder / name, size)


def _table_files(edits: list[bytes]) -> dict[str, int] | None:
    """Their sizes by name, or None if a later RocksDB has written what cannot be skipped."""
    sizes = {}
    for edit in map(_Edit, edits):
        while tag := edit.number():
            if tag == _NEW_FILE:
                _level, number, size = edit.number(), edit.number(), edit.number()
                sizes[number] = size
                edit.skip_rest_of_file()
            elif tag == _DELETED_FILE:
                _level, number = edit.number(), edit.number()
                sizes.pop(number, None)
            elif tag in _HOLD_ONE_NUMBER:
                edit.number()
            elif tag == _COMPARATOR or tag & _MAY_BE_IGNORED:
                edit.skip_text()
            else:
                return None
    return {f"{number:06d}.sst": size for number, size in sizes.items()}


class _Edit(io.BytesIO):
    def number(self) -> int:
        """The next varint, or 0 at the end."""
        value = shift = 0
        while byte := self.read(1):
            value |= (byte[0] & 127) << shift
            shift += 7
            if byte[0] < 128:
                break
        return value

    def skip_text(self) -> None:
        self.read(self.number())

    def skip_rest_of_file(self) -> None:
        """Its first and last keys, their sequence numbers, and any tagged fields."""
        for skip in (self.skip_text, self.skip_text, self.number, self.number):
            skip()
        while self.number() > _END_OF_FILE:
            self.skip_text()
