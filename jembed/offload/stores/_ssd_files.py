"""Records by key, in files that are only appended to, under an index in memory.

A slot is never written twice, so a flush is only a list of the segments with their live slots.
Once half of the bytes are stale, the emptiest segment's live records are appended again, and its
files are deleted as soon as neither the last flush nor a scan needs them.
"""

import contextlib
import os
import re
import secrets
import weakref
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jembed._system._files import sync
from jembed._system._host_library import HostObject, allocating, call
from jembed.offload._key_index import ABSENT
from jembed.offload._records import Records, rows_per_block
from jembed.offload.stores._base import DamagedRecordError, DamageError
from jembed.offload.stores._ssd_segments import (
    HEAD,
    SLOT_BITS,
    Segment,
    damaged,
    failures,
    naming,
    slot_bytes,
)

_FILE = re.compile(r"(\d+)\.(records|keys)")
_MOST_SEGMENTS = 2**16 - 1
"""A place in the index has 40 bits."""
_SMALLEST_SEGMENT_BYTES, _LARGEST_SEGMENT_BYTES = 4 << 20, 4 << 30
_SEGMENTS_FOR_A_STORE = 32
"""A new segment has room for this part of the store. A batch of reads opens each that it needs."""
_MOST_SMALL_SEGMENTS = 16
"""Each writer starts segments of its own, so a store that is often reopened has to merge them."""


class Contents(NamedTuple):
    """What a flush keeps."""

    listing: dict[str, Any]
    """For the manifest."""
    live_bits: bytes


class _Scan:
    def __init__(self, segments: Sequence[Segment]) -> None:
        self.segments = [segment.snapshot() for segment in segments]


class RecordFiles:
    """Errors are OSError or DamageError. After one, all that earlier calls were given is there."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._next_number = 1 + max(self._numbers_on_disk().values(), default=-1)
        self._flushed: set[int] = set()
        """The numbers of the segments that a flush on the disk may list."""
        self._scans: weakref.WeakSet[_Scan] = weakref.WeakSet()
        self.forget()

    def forget(self) -> None:
        """Empties it, and changes no file."""
        self._index, self._heads = HostObject("places"), np.zeros(_MOST_SEGMENTS, HEAD)
        self._segments: dict[int, Segment] = {}
        """By their positions in `_heads`."""
        self._growing: dict[int, int] = {}
        """For each length, the position of the segment that takes its records."""
        self._unsynced: set[int] = set()
        self._doubtful: set[int] = set()
        """Those that failed to sync. Linux then drops the writes, and a second sync succeeds."""
        self._unreadable: set[int] = set()
        """Those whose records could not be moved. They are tried again after the next flush."""
        self._end = 0

    @property
    def _used(self) -> np.ndarray:
        return self._heads[: self._end]

    @property
    def nbytes(self) -> int:
        return int(self._used["size"] @ slot_bytes(self._used["length"]))

    @property
    def _live_bytes(self) -> int:
        return int(self._used["num_live"] @ slot_bytes(self._used["length"]))

    @property
    def longest(self) -> int:
        return int(self._used["length"].max(initial=0))

    def count(self, longer_than: int) -> int:
        return int(self._used["num_live"][self._used["length"] > longer_than].sum())

    # Reading

    def read(self, found: Records) -> None:
        """Fills in those of the records that are still empty."""
        try:
            self._read(found)
        except DamagedRecordError as error:
            raise naming(error, damaged(found.keys[found.lengths == 0], self._check)) from None

    def damaged_among(self, keys: np.ndarray) -> np.ndarray:
        return np.fromiter(damaged(keys, self._check), np.int64)

    def _check(self, keys: np.ndarray) -> None:
        self._read(Records.empty(keys, 1))

    def _read(self, found: Records) -> None:
        with failures(self._folder) as failure:
            where = bytes(self._folder), self._heads, self._index.handle
            call("files_get", *where, *found.to_fill(), failure)

    def scan(self, width: int, block_rows: int) -> Iterator[Records]:
        """The records as they are at the first block, in the order of the files."""
        self._scans.add(scan := _Scan([*self._segments.values()]))
        try:
            yield from _blocks_of(scan.segments, width, block_rows)
        finally:
            self._scans.discard(scan)  # An error's traceback would keep it.

    # Writing

    def put(self, records: Records) -> None:
        records = records.to_read()
        self._append(records)
        moved = 0
        # Each put moves little more than its own size needs, so that no batch waits for long.
        while moved <= 2 * records.data.nbytes and (stale := self._stalest()) is not None:
            moved += self._retire(stale)

    def _append(self, records: Records) -> None:
        lengths = records.lengths
        is_alike = not lengths.size or lengths.min() == lengths.max()
        for length in (lengths[:1] if is_alike else np.unique(lengths)).tolist():
            chosen = np.flatnonzero(lengths == length)
            if not length:
                self._set_places(records.keys[chosen], np.full(chosen.size, ABSENT))
            while length and chosen.size:
                segment = self._segments[position := self._with_room(length)]
                size = segment["size"]
                some, chosen = np.split(chosen, [segment.capacity - size])
                self._unsynced.add(position)
                segment.append(records, some)
                first = position << SLOT_BITS | size
                self._set_places(records.keys[some], np.arange(first, first + some.size))

    def _set_places(self, keys: np.ndarray, places: np.ndarray) -> None:
        allocating("places_set", self._index.handle, self._heads, keys, places, keys.size)

    def _with_room(self, length: int) -> int:
        segment = self._segments.get(self._growing.get(length, ABSENT))
        if segment is None or segment["size"] == segment.capacity:
            nbytes = max(self._live_bytes // _SEGMENTS_FOR_A_STORE, _SMALLEST_SEGMENT_BYTES)
            capacity = min(nbytes, _LARGEST_SEGMENT_BYTES) // slot_bytes(length) + 1
            self._folder.mkdir(exist_ok=True)
            head = self._next_number, length, secrets.randbits(32), 0
            self._growing[length] = self._add(*head, capacity=min(capacity, 1 << SLOT_BITS))
        return self._growing[length]

    def _add(self, number: int, length: int, salt: int, size: int, *, capacity: int) -> int:
        position = int(self._heads["length"][: self._end + 1].argmin())  # A free one has none.
        if position in self._segments:
            raise OSError(f"it has {_MOST_SEGMENTS:,} segments, which is as many as a store can")
        bits = np.zeros(-(-capacity // 8), np.uint8)
        self._heads[position] = number, length, salt, size, 0, bits.ctypes.data
        head = self._heads[position : position + 1]
        self._segments[position] = Segment(self._folder, head, bits, capacity)
        self._end = max(self._end, position + 1)
        self._next_number = max(self._next_number, number + 1)
        return position

    def _stalest(self) -> int | None:
        """The position of the segment to retire next, if one should be."""
        used = self._used
        is_sealed = used["length"] > 0
        is_sealed[list(self._growing.values())] = False
        is_sealed[[each for each in self._unreadable if used["num_live"][each]]] = False
        sealed = np.flatnonzero(is_sealed)
        if not sealed.size:
            return None
        shares = used["num_live"][sealed] / np.maximum(used["size"][sealed], 1)
        if shares.min() == 0 or (shares.min() < 0.5 and self.nbytes > 2 * self._live_bytes):
            return int(sealed[shares.argmin()])
        sizes = used["size"][sealed] * slot_bytes(used["length"][sealed])
        is_many = np.count_nonzero(sizes < _SMALLEST_SEGMENT_BYTES // 2) > _MOST_SMALL_SEGMENTS
        return int(sealed[sizes.argmin()]) if is_many else None

    def _retire(self, position: int, must_move: bool = False) -> int:
        """Returns how many bytes it has moved."""
        segment = self._segments[position]
        length, num_live = segment["length"], segment["num_live"]
        if self._growing.get(length) == position:
            del self._growing[length]
        blocks = _blocks_of([segment], length, rows_per_block(length))
        while segment["num_live"]:
            try:
                records = next(blocks)
            except OSError:
                if must_move:
                    raise
                # The segment stays, so that a bad record fails only the reads of its own key.
                self._unreadable.add(position)
                return (num_live - segment["num_live"]) * length
            self._append(records)
        del self._segments[position]
        self._heads[position] = 0
        self._unsynced.discard(position)
        self._doubtful.discard(position)
        self._unreadable.discard(position)
        self.remove_unused()
        return num_live * length

    # Flushes

    def seal(self) -> Contents:
        """Makes all that was put last. Its files stay until `commit` is given a later result."""
        for position in list(self._doubtful):
            self._retire(position, must_move=True)
        segments = [segment for segment in self._segments.values() if segment["num_live"]]
        for segment in segments:
            segment.check_sizes()
        for position in sorted(self._unsynced):
            if (segment := self._segments[position])["num_live"]:
                self._doubtful.add(position)
                sync(segment.records_file)
                sync(segment.keys_file)
                self._doubtful.discard(position)
                self._unsynced.discard(position)
        if segments:
            sync(self._folder)
        self._flushed |= {segment["number"] for segment in segments}
        fields = "number", "length", "salt", "size"
        listed = [[*(each[field] for field in fields), each.keys_checksum] for each in segments]
        live_bits = b"".join(segment.snapshot().live_bits.data for segment in segments)
        return Contents({"segments": listed, "live": zlib.crc32(live_bits)}, live_bits)

    def commit(self, contents: Contents) -> None:
        """Notes that this is now the only flush."""
        self._flushed = {number for number, *_ in contents.listing["segments"]}
        self._unreadable.clear()
        self.remove_unused()

    def load(self, contents: Contents) -> None:
        """Starts from a flush. It reads the keys, and two records of each segment."""
        try:
            listed = np.array(contents.listing["segments"], np.int64).reshape(-1, 5)
            checksum = contents.listing["live"]
        except (KeyError, TypeError, ValueError, OverflowError):
            raise DamageError("its manifest does not list its segments") from None
        if zlib.crc32(contents.live_bits) != checksum:
            raise DamageError("its list of live records does not match its checksum")
        bits, sizes = np.frombuffer(contents.live_bits, np.uint8), listed[:, 3]
        is_sound = (listed[:, 1] > 0) & (sizes > 0) & (sizes <= 1 << SLOT_BITS)
        if not is_sound.all() or (-(-sizes // 8)).sum() != bits.size:
            raise DamageError("its manifest does not fit its list of live records")
        allocating("places_reserve", self._index.handle, int(np.bitwise_count(bits).sum()))
        for number, length, salt, size, keys_checksum in listed.tolist():
            position = self._add(number, length, salt, size, capacity=size)
            segment = self._segments[position]
            own, bits = np.split(bits, [segment.live_bits.size])
            segment.keys_checksum, segment.live_bits[...] = keys_checksum, own
            slots = segment.live_slots()
            self._set_places(segment.checked_keys()[slots], slots + (position << SLOT_BITS))
        self._flushed = set(listed[:, 0].tolist())

    def remove_unused(self) -> None:
        scanned = (segment for scan in self._scans for segment in scan.segments)
        needed = self._flushed | {each["number"] for each in (*self._segments.values(), *scanned)}
        for name, number in self._numbers_on_disk().items():
            if number not in needed:
                (self._folder / name).unlink(missing_ok=True)

    def _numbers_on_disk(self) -> dict[str, int]:
        with contextlib.suppress(FileNotFoundError):
            matches = map(_FILE.fullmatch, os.listdir(self._folder))
            return {match[0]: int(match[1]) for match in matches if match}
        return {}


def _blocks_of(segments: Sequence[Segment], width: int, block_rows: int) -> Iterator[Records]:
    left, filled = sum(segment["num_live"] for segment in segments), 0
    for segment in segments:
        slots = segment.live_slots()
        while slots.size:
            if not filled:
                block = Records.empty(np.empty(min(block_rows, left), np.int64), width)
            some, slots = np.split(slots, [block.size - filled])
            segment.read(some, block.take(slice(filled, filled + some.size)))
            filled, left = (filled + some.size) % block.size, left - some.size
            if not filled:
                yield block
