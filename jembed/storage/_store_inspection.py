"""Says what an offloaded table's store holds. It takes no lock, so the store may be in use."""

import contextlib
import functools
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from jembed._blocks._table_rows import Block, Spec
from jembed._core._offload_options import without_secrets
from jembed._system._files import entries_under, names_in
from jembed.offload._records import HEADER_BYTES, Records, rows_per_block
from jembed.offload.stores import _rocksdb
from jembed.offload.stores._base import (
    DamageError,
    StoredManifest,
    StoreError,
    decode_manifest,
    import_extra,
)
from jembed.offload.stores._client import DEFAULT_TIMEOUT
from jembed.offload.stores._redis_servers import Servers, reporting
from jembed.offload.stores._redis_store import count_keys, hashes_of, read_marks
from jembed.offload.stores._ssd import FLUSH
from jembed.offload.stores._ssd_files import Contents, RecordFiles
from jembed.storage import _progress

Facts = dict[str, Any]


def is_store(names: Sequence[str]) -> bool:
    return "writer.lock" in names or any(map(FLUSH.fullmatch, names))


def describe_folder(folder: Path, facts: Facts, verify: bool) -> None:
    """As of its last flush."""
    flush = _last_flush(folder)
    try:
        _describe_flush(folder, flush, facts, verify)
    except Exception as error:
        if type(error) is not Exception and not isinstance(error, DamageError | OSError):
            raise  # rocksdict's errors have no type.
        if _last_flush(folder) != flush:
            raise StoreError("its writer flushed it while it was read. Try again.") from None
        raise StoreError(f"the store is damaged: {error}.") from error


def _last_flush(folder: Path) -> Path:
    numbers = [int(match[1]) for match in map(FLUSH.fullmatch, names_in(folder)) if match]
    if not numbers:
        raise StoreError("the store has not been flushed yet, or has lost its folder flush-N.")
    return folder / f"flush-{max(numbers)}"


def _describe_flush(folder: Path, flush: Path, facts: Facts, verify: bool) -> None:
    manifest = decode_manifest((flush / "jembed.json").read_bytes(), "the store")
    facts |= _of_manifest(manifest, any((folder / mark).exists() for mark in ("open", "live")))
    if manifest.version >= 3:
        files = RecordFiles(folder / "segments")
        files.load(Contents(manifest.files or {}, (flush / "live.bits").read_bytes()))
        facts |= {"keys": files.count(0), "rows": files.count(HEADER_BYTES), "bytes": files.nbytes}
        if verify and files.longest:
            _read(folder, files.scan(files.longest, rows_per_block(files.longest)), facts["keys"])
        return
    names = _rocksdb.checked_files(flush, manifest.files)
    facts["bytes"] = sum(path.stat().st_size for path in entries_under(flush))
    if verify:
        with tempfile.TemporaryDirectory() as scratch:
            facts |= _read(folder, _rocksdb.read_all(flush, names, Path(scratch, "copy")), None)


def _read(folder: Path, scan: Iterable[Records], num_keys: int | None) -> dict[str, int]:
    counts = {"keys": 0, "rows": 0}
    blocks = (Block(records.keys, {"lengths": records.lengths}) for records in scan)
    with _progress.shown(f"Checking {folder.name}", num_keys) as counting:
        for keys, arrays in counting(blocks):
            counts["keys"] += keys.size
            counts["rows"] += int((arrays["lengths"] > HEADER_BYTES).sum())
    return counts


def _of_manifest(manifest: StoredManifest, is_open: bool) -> Facts:
    try:
        table, (rule, columns) = (
            manifest.table["identity"],
            manifest.table["training"] or (None, []),
        )
        return {
            "kind": "store",
            "format": manifest.version,
            "shape": str(Spec(table["num_embeddings"], table["features"], table["dtype"])),
            "processes": table["processes"],
            "rule": rule,
            "state": [name for name, *_ in columns],
            "flush": manifest.table["flush"][0],
            "batches": manifest.table["flush"][1],
            "closed": not is_open,
        }
    except (KeyError, TypeError, ValueError):  # Format 1 has no checksum.
        raise DamageError("its manifest is not valid") from None


def on_server(url: str) -> Iterator[tuple[str, Callable[[Facts, bool], None]]]:
    redis, where = import_extra("redis", "ps"), without_secrets(url)
    with (
        reporting(redis, f"the server at {where}", "read"),
        contextlib.closing(Servers(redis, url, DEFAULT_TIMEOUT)) as servers,
    ):
        names = sorted({name.decode().removesuffix(":0") for name in servers.hashes("*:table*:0")})
        if not names:
            raise FileNotFoundError(f"the server at {where} holds no store.")
        for name in names:
            yield f"{where} {name}", functools.partial(_describe_on_server, redis, servers, name)


def _describe_on_server(redis: Any, servers: Any, name: str, facts: Facts, verify: bool) -> None:
    """Records there have no checksums, so there is no more to verify than opening checks."""
    with reporting(redis, "the store", "read"):
        marks = read_marks(servers, hashes_of(name))
        if marks.text is None:
            raise StoreError("the store has no flush, since making or restoring it did not finish.")
        facts |= _of_manifest(decode_manifest(marks.text, "the store"), marks.was_left_open)
        if not marks.has_log:  # Its fields would be counted too.
            facts["keys"] = count_keys(servers, hashes_of(name))
