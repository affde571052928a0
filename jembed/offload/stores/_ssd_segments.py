"""One pair of an SSD store's files, to which records of one length are appended.

`N.records` has a checksum, a key and a record in each slot. `N.keys` has the keys alone, so that
opening a store reads little. The loops are in cpu_kernels/host/record_files.cc.
"""

import dataclasses
import errno
import itertools
import os
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from jembed._system._host_library import NO_MEMORY, call, int64s
from jembed.offload._records import Records
from jembed.offload.stores._base import DamagedRecordError, DamageError

SLOT_BITS = 24
FRAME_BYTES, KEY_BYTES = 12, 8
HEAD = np.dtype(
    [(name, np.int64) for name in ("number", "length", "salt", "size", "num_live", "live_bits")]
)
"""`Segment` in the C++."""
_CUT_SHORT, _BAD_CHECKSUM = -1, -2
_MOST_KEYS_NAMED = 10


@dataclasses.dataclass(eq=False)
class Segment:
    """A slot is live if it has its key's newest record.

    Attributes:
        head: one `HEAD`, which is a view into the store's array of them.
        live_bits: one for each slot that there is room for, from the lowest bit of each byte.
    """

    folder: Path
    head: np.ndarray
    live_bits: np.ndarray
    capacity: int
    keys_checksum: int = 0

    def __getitem__(self, field: str) -> int:
        return int(self.head[field][0])

    @property
    def records_file(self) -> Path:
        return self.folder / f"{self['number']}.records"

    @property
    def keys_file(self) -> Path:
        return self.folder / f"{self['number']}.keys"

    def snapshot(self) -> "Segment":
        """One that can be read as it is now, for as long as its files are kept."""
        bits = self.live_bits[: -(-self["size"] // 8)]
        return dataclasses.replace(self, head=self.head.copy(), live_bits=bits.copy())

    def live_slots(self) -> np.ndarray:
        bits = np.unpackbits(self.live_bits, count=self["size"], bitorder="little")
        return np.flatnonzero(bits.view(bool))

    def read(self, slots: np.ndarray, found: Records) -> None:
        """Fills in the records of slots that are in order, and their keys too."""
        try:
            self._read(slots, found)
        except DamagedRecordError as error:
            keys = (self._key_at(slot) for slot in damaged(slots, self._check))
            raise naming(error, keys) from None

    def _key_at(self, slot: int) -> int:
        return int(np.fromfile(self.keys_file, np.int64, 1, offset=slot * KEY_BYTES)[0])

    def _check(self, slots: np.ndarray) -> None:
        self._read(slots, Records.empty(np.zeros(slots.size, np.int64), 1))

    def _read(self, slots: np.ndarray, found: Records) -> None:
        keys, *others = found.to_fill()
        assert keys.size == slots.size and np.shares_memory(keys, found.keys)
        with failures(self.folder) as failure:
            call("files_read", bytes(self.folder), self.head, int64s(slots), keys, *others, failure)

    def append(self, records: Records, chosen: np.ndarray) -> None:
        """Some records that have been through `to_read`. If it fails, no slot has been added."""
        size, keys, width = self["size"], records.keys[chosen], records.data.shape[1]
        if size:
            self.check_sizes()  # Writing past the end of a file that was cut would hide that.
        with _opened(self.records_file) as file, failures(self.folder) as failure:
            arrays = chosen, chosen.size, records.keys, records.data
            call("files_append", file.fileno(), self.head, *arrays, width, failure)
        with _opened(self.keys_file) as file:
            file.seek(size * KEY_BYTES)
            file.write(keys.data)
        self.keys_checksum = zlib.crc32(keys.data, self.keys_checksum)
        self.head["size"] += chosen.size

    def check_sizes(self) -> None:
        """A file may be longer, since a writer goes on with it after a flush."""
        size = self["size"]
        check_size(self.records_file, size * (FRAME_BYTES + self["length"]), may_be_longer=True)
        check_size(self.keys_file, size * KEY_BYTES, may_be_longer=True)

    def checked_keys(self) -> np.ndarray:
        """Its last records are checked too, which tells another's file or half a copy."""
        self.check_sizes()
        keys = np.fromfile(self.keys_file, np.int64, self["size"])
        if zlib.crc32(keys.data) != self.keys_checksum:
            raise DamageError(
                f"{self.folder.name}/{self.keys_file.name} does not match its checksum"
            )
        # One bad record alone costs only its own key.
        if len([*damaged(np.arange(max(keys.size - 2, 0), keys.size), self._check)]) > 1:
            name = f"{self.folder.name}/{self.records_file.name}"
            raise DamageError(f"the end of {name} does not match its checksum")
        return keys


def damaged(which: np.ndarray, read: Callable[[np.ndarray], None]) -> Iterator[int]:
    """Finds, by halving, those of some slots or keys whose records fail their checksums."""
    try:
        read(which)
    except DamagedRecordError:
        if which.size == 1:
            yield int(which[0])
        else:
            for half in np.array_split(which, 2):
                yield from damaged(half, read)


def naming(error: DamagedRecordError, keys: Iterable[int]) -> DamagedRecordError:
    named = [*map(str, itertools.islice(keys, _MOST_KEYS_NAMED + 1))]
    more = " and more" * (len(named) > _MOST_KEYS_NAMED)
    listed = f"key{'s' * (len(named) > 1)} {', '.join(named[:_MOST_KEYS_NAMED])}{more}"
    return DamagedRecordError(f"{error} ({listed})") if named else error


def slot_bytes(length: Any) -> Any:
    return FRAME_BYTES + KEY_BYTES + length


def check_size(path: Path, size: int, *, may_be_longer: bool = False) -> None:
    try:
        found = path.stat().st_size
    except FileNotFoundError:
        raise DamageError(f"{path.parent.name} has lost files: {path.name}") from None
    if found < size or (found > size and not may_be_longer):
        raise DamageError(f"{path.parent.name}/{path.name} has {found:,} bytes, not {size:,}")


def _opened(path: Path) -> Any:
    """For the time of one write, so that a store of any size keeps no file open."""
    return open(os.open(path, os.O_WRONLY | os.O_CREAT, 0o666), "wb")


@contextmanager
def failures(folder: Path) -> Iterator[np.ndarray]:
    """Raises what the C++ leaves in its `Failure`."""
    failure = np.zeros(2, np.int64)
    yield failure
    code, number = failure.tolist()
    name = f"{number}.records"
    if code == errno.ENOMEM:
        raise MemoryError(NO_MEMORY)
    if code == errno.ENOENT:
        raise DamageError(f"{folder.name} has lost files: {name}")
    if code == _CUT_SHORT:
        raise DamageError(f"{folder.name}/{name} is cut short")
    if code == _BAD_CHECKSUM:
        raise DamagedRecordError(f"a record in {folder.name}/{name} does not match its checksum")
    if code:
        raise OSError(code, os.strerror(code), str(folder / name))
