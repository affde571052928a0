"""The programs in an export's folder, and what its manifest says. See docs/formats.md."""

import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jembed._system._files import write_synced
from jembed.storage._row_file import RowFile
from jembed.storage.checkpoints._manifest import Manifest, damaged


def write_programs(folder: Path, programs: Mapping[str, bytes]) -> dict[str, Any]:
    """Takes and returns an entry for each platform."""
    entries = {}
    for number, (platform, program) in enumerate(programs.items()):
        write_synced(folder / f"{number:d}.stablehlo", program)
        entries[platform] = {"number": number, "checksum": zlib.crc32(program)}
    return entries


def read_programs(folder: Path, manifest: Manifest) -> dict[str, bytes]:
    programs = {}
    for platform, entry in manifest.program["platforms"].items():
        file = folder / f"{entry['number']:d}.stablehlo"
        programs[platform] = file.read_bytes() if file.is_file() else b""
        if zlib.crc32(programs[platform]) != entry["checksum"]:
            cause = f"{folder.name}/{file.name} is missing, cut short or changed"
            raise damaged(folder.parent, cause)
    return programs


def verify(folder: Path, manifest: Manifest) -> None:
    read_programs(folder, manifest)
    RowFile(folder, manifest).check_all()


def num_rows(manifest: Manifest, table: str) -> int | None:
    stack = next(each for each in manifest.program["stacks"] if table in each["tables"])
    return stack["index"]["num_keys"] if stack["index"] else manifest.tables[table].spec.num_rows
