"""The JSON in which a store keeps its table's manifest, under a version and a checksum."""

import json
import zlib
from typing import Any, NamedTuple

from jembed.offload.stores._base import DamageError, Manifest, StoreError

FORMAT_VERSION = 3


class StoredManifest(NamedTuple):
    version: int
    table: Manifest
    files: dict[str, Any] | None
    """What the store says about its own files. Format 1 says nothing."""


def encode_manifest(version: int, table: Manifest, files: dict[str, Any] | None = None) -> bytes:
    contents = {"table": table, "files": files or {}}
    stored = {"format": version, "checksum": _checksum(contents), **contents}
    return json.dumps(stored, indent=1).encode()


def decode_manifest(text: bytes, where: str) -> StoredManifest:
    try:
        stored = json.loads(text)
        version = stored["format"]
    except (ValueError, KeyError, TypeError):
        raise DamageError("its manifest is not JSON, or not jembed's") from None
    contents = {"table": stored.get("table"), "files": stored.get("files")}
    if version in (2, 3) and stored.get("checksum") == _checksum(contents):
        return StoredManifest(version, **contents)
    if version == 1 and stored.keys() == {"format", "table"} and isinstance(stored["table"], dict):
        return StoredManifest(1, stored["table"], None)
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise StoreError(
            f"{where} has format {version}, but this jembed reads up to format {FORMAT_VERSION}."
            " Upgrade jembed. If no newer one has written the store, its manifest is damaged."
        )
    raise DamageError("its manifest does not match its checksum")


def _checksum(contents: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(contents, separators=(",", ":")).encode())
