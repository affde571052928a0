"""Finds the checkpoints, deltas and stores at a path, and says what they hold."""

import functools
import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from jembed._system._files import entries_under, names_in
from jembed._system._paths import as_folder, is_remote
from jembed.offload import StoreError
from jembed.storage import _exports, _progress, _store_inspection
from jembed.storage.checkpoints import _block_files, _dense, _manifest
from jembed.storage.checkpoints._manifest import CheckpointError, Manifest
from jembed.storage.checkpoints._restoring import read_ahead

Facts = dict[str, Any]
_DEEPEST = 3
"""Enough for a run's folder, with a manager's steps and their items below it."""


def inspect(where: str, verify: bool) -> Iterator[Facts]:
    """One that is damaged has the fact "error", so that it does not hide the others."""
    if where.startswith(("redis://", "rediss://", "unix://")):
        found = _store_inspection.on_server(where)
    else:
        found = iter(_in_folder(_as_folder(where)))
    for name, describe in found:
        facts: Facts = {"path": name}
        try:
            describe(facts, verify)
            facts["verified"] = verify
        except (CheckpointError, StoreError, OSError) as error:
            facts["error"] = str(error)
        yield facts


def _as_folder(where: str) -> Path:
    if "://" not in where:
        return as_folder(where)
    from etils import epath

    if not is_remote(path := epath.Path(where)):
        raise ValueError(f"{where.partition(':')[0]}:// is not gs://, s3:// or redis://.")
    return as_folder(path)


def _in_folder(root: Path) -> list[tuple[str, Callable[[Facts, bool], None]]]:
    def walk(folder: Path, depth: int) -> Iterator[tuple[str, Callable]]:
        names = [name for name in names_in(folder) if not name.startswith(".")]
        if _store_inspection.is_store(names) and not is_remote(folder):
            yield str(folder), functools.partial(_store_inspection.describe_folder, folder)
        elif _manifest.FILE_NAME in names or any(map(_manifest.is_generation, names)):
            yield str(folder), functools.partial(_describe_save, folder)
        elif depth:
            for name in sorted(names, key=lambda n: re.sub(r"\d+", lambda m: m[0].zfill(20), n)):
                yield from walk(folder / name, depth - 1)

    if not (found := list(walk(root, _DEEPEST))):
        cause = "holds no checkpoint, delta or store" if root.is_dir() else "is not a folder"
        raise FileNotFoundError(f"{root} {cause}.")
    return found


def _describe_save(path: Path, facts: Facts, verify: bool) -> None:
    manifest = _manifest.read(path)
    folder = path / manifest.folder_name
    is_export = manifest.kind == "export"
    files = entries_under(folder if is_export else folder / _dense.FOLDER_NAME)
    stats: list[Any] = [file.stat() for file in files if file.is_file()]
    sizes = [each.length if is_remote(path) else each.st_size for each in stats]
    facts |= {
        "kind": manifest.kind,
        "format": json.loads((path / _manifest.FILE_NAME).read_bytes())["version"],
        "identity": manifest.identity,
        "follows": manifest.follows,
        "bytes": sum(sizes) + sum(file.size for *_, file in _files_of(manifest)),
        "optimizer": manifest.has_optimizer,
        "batches": manifest.batches,
        "extra": manifest.extra,
        "tables": {
            name: {
                "shape": str(table.spec),
                "rows": _exports.num_rows(manifest, name) if is_export else table.num_saved,
                **({"removed": sum(f.num_rows for f in table.removed)} if table.removed else {}),
                "state": list(table.spec.state),
            }
            for name, table in manifest.tables.items()
        },
        "arrays": {name: f"{a.dtype}{list(a.shape)}" for name, a in manifest.arrays.items()},
    }
    if verify:
        _verify(path, manifest)


def _files_of(manifest: Manifest) -> Iterator[tuple[dict, _manifest.BlockFile]]:
    """Each with the fields that it must have."""
    for table in manifest.tables.values():
        for list_name in _manifest.LISTS:
            fields = {} if list_name == "removed" else table.spec.fields
            yield from ((fields, file) for file in getattr(table, list_name))


def _verify(path: Path, manifest: Manifest) -> None:
    folder = path / manifest.folder_name
    _dense.verify(folder, manifest)
    manifest.check_is_complete(path)
    if manifest.kind == "export":
        _exports.verify(folder, manifest)
    fields = {file.name: own for own, file in _files_of(manifest)}
    files = [file for _, file in _files_of(manifest)]
    blocks = read_ahead(lambda f: _block_files.read_block(folder, f, fields[f.name]), files)
    with _progress.shown(f"Checking {path.name}", sum(f.num_rows for f in files)) as counting:
        for _ in counting(blocks):
            pass
