"""What every backend does: it keeps records of bytes under 64-bit keys, a batch at a time."""

import abc
import dataclasses
import importlib
import json
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from jembed._pickled import pickled
from jembed.offload._records import Records, rows_per_block

FORMAT_VERSION = 3
NOTHING_LOST = "No changed row is lost; "
"""Starts the advice of an error after which the call can simply be repeated."""

Manifest = dict[str, Any]
"""What a table says about its records, as JSON."""
CheckManifest = Callable[[Manifest], None]
"""Raises if a store is not the table's. A store calls it before it changes anything."""


class StoreError(OSError):
    """An offloaded table's store cannot be opened, read or written.

    It is an `OSError`. The causes include a full disk, a damaged file, a server that is gone and a
    second writer. No changed row is lost: rows that could not be written wait in memory, and the
    same `prefetch` iterator can go on once the cause is fixed. Only a table whose `restore` or
    `apply_delta` has failed is unusable until that call succeeds, and its store keeps the old rows.

    Examples:
        >>> import tempfile
        >>> import jembed
        >>> from flax import nnx
        >>> folder = tempfile.TemporaryDirectory()
        >>> memory = jembed.Offload("ssd", cache_rows=8, path=folder.name)
        >>> placement = jembed.Placement(memory=memory)
        >>> embed = jembed.Embed(None, 2, placement=placement, rngs=nnx.Rngs(0))
        >>> try:
        ...     jembed.Embed(None, 2, placement=placement, rngs=nnx.Rngs(0))
        ... except jembed.StoreError:
        ...     print("The store has a writer already.")
        The store has a writer already.
        >>> embed.close()
        >>> folder.cleanup()
    """


class DamageError(StoreError):
    """Says what is wrong with a store. Its backend adds which store it is, and what to do."""


class DamagedRecordError(DamageError):
    """Single records fail their checksums, and the others are sound."""


def encode_keys(keys: np.ndarray) -> list[bytes]:
    """Big-endian, so that neighbouring row numbers are neighbours on a disk."""
    return keys.astype(">i8").view("V8").tolist()


def decode_keys(encoded: Sequence[bytes]) -> np.ndarray:
    return np.frombuffer(b"".join(encoded), ">i8").astype(np.int64)


@pickled
@dataclasses.dataclass
class TierStats:
    """What one tier of a table has done since it was opened, as `stats` reports it.

    A key counts once in each batch, however often the batch repeats it.

    Attributes:
        hits: How many keys the tier was asked for and had.
        misses: How many keys it was asked for and lacked.
        bytes_read: How many bytes were read from it.
        bytes_written: How many bytes were written to it.
        bytes_held: How many bytes it holds now.

    Examples:
        >>> import jembed
        >>> from flax import nnx
        >>> placement = jembed.Placement(memory=jembed.Offload("dram", cache_rows=8))
        >>> embed = jembed.Embed(None, 2, placement=placement, rngs=nnx.Rngs(0))
        >>> embed.write([7], [[1.0, 2.0]])
        >>> for slots in jembed.prefetch([jembed.Keys([7])] * 4, embed, train=False):
        ...     pass
        >>> device = embed.stats()["device"]
        >>> device.hits, device.misses
        (3, 1)
    """

    hits: int = 0
    misses: int = 0
    bytes_read: int = 0
    bytes_written: int = 0
    bytes_held: int = 0

    @property
    def hit_rate(self) -> float:
        """The fraction of the requested keys that were hits, or 0 if there was no request.

        Examples:
            >>> import jembed
            >>> from flax import nnx
            >>> placement = jembed.Placement(memory=jembed.Offload("dram", cache_rows=8))
            >>> embed = jembed.Embed(None, 2, placement=placement, rngs=nnx.Rngs(0))
            >>> embed.write([7], [[1.0, 2.0]])
            >>> for slots in jembed.prefetch([jembed.Keys([7])] * 4, embed, train=False):
            ...     pass
            >>> embed.stats()["device"].hit_rate
            0.75
        """
        return self.hits / max(self.hits + self.misses, 1)

    def count_read(self, lengths: np.ndarray) -> None:
        hits = int(np.count_nonzero(lengths))
        self.hits += hits
        self.misses += lengths.size - hits
        self.bytes_read += int(lengths.sum())

    def count_write(self, records: Records) -> None:
        self.bytes_written += int(records.lengths.sum())


class Store(abc.ABC):
    """A backend. One thread at a time may use it.

    A call that raises StoreError may be repeated, and loses nothing that earlier calls were given.

    Attributes:
        manifest: that of the last flush, or None for a new store.
        was_left_open: whether the last writer ended without `close`.
        is_making_room: while it is set, a store with a limit on its size lets `put` pass that.
    """

    manifest: Manifest | None = None
    was_left_open = False
    is_making_room = False

    def get(self, keys: np.ndarray, width: int) -> Records:
        """The records of distinct keys, cut to `width` bytes."""
        self.read(found := Records.empty(keys, width))
        return found

    @abc.abstractmethod
    def read(self, found: Records, is_for_training: bool = False) -> None:
        """As `get`, into empty records. Those that are for training will be put back changed."""

    @abc.abstractmethod
    def put(self, records: Records) -> None:
        """Sets the records of distinct keys, each as a whole. One of length 0 is deleted."""

    def put_bulk(self, records: Records) -> None:
        """As `put`, for a block of a whole table, which is no likelier to be read than the rest."""
        self.put(records)

    def damaged_among(self, keys: np.ndarray) -> np.ndarray:
        """Those of some distinct keys whose records fail their checksums. `put` replaces them."""
        return keys[:0]

    def count(self, longer_than: int) -> int:
        """How many records have more bytes than this."""
        blocks = self.scan(longer_than + 1, rows_per_block(longer_than + 1))
        return sum(int(np.count_nonzero(block.lengths > longer_than)) for block in blocks)

    @abc.abstractmethod
    def scan(self, width: int, block_rows: int) -> Iterator[Records]:
        """Every record once. Those that are written meanwhile may be old, new or left out."""

    @abc.abstractmethod
    def flush(self, manifest: Manifest) -> None:
        """Makes all that was put, and the manifest, outlast the process."""

    def describe(self, manifest: Manifest) -> None:  # noqa: B027
        """Replaces the manifest at once, in a store whose records last without a flush."""

    def begin_change(self) -> None:  # noqa: B027
        """Makes a store whose records last without a flush undo what follows, unless one comes."""

    @abc.abstractmethod
    def clear(self) -> None:
        """Deletes all records."""

    @abc.abstractmethod
    def close(self, *, is_flushed: bool) -> None:
        """Lets another writer in, who is told if there were changes after the last flush."""

    @abc.abstractmethod
    def stats(self) -> dict[str, TierStats]:
        """By tier, from the top."""


class StoredManifest(NamedTuple):
    version: int
    table: Manifest
    files: dict[str, Any] | None
    """What the store says about its own files. Format 1 says nothing."""


def encode_manifest(version: int, table: Manifest, files: dict[str, Any] | None = None) -> bytes:
    """As JSON, under a version and a checksum."""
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


def import_extra(module: str, extra: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(
            f'this store needs {module}, which is not installed: pip install "jembed[{extra}]"'
        ) from error
