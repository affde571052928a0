"""The backends that keep records in the host's memory."""

import dataclasses
from collections.abc import Iterator

import numpy as np

from jembed._system._host_library import HostObject, allocating, call, int64s
from jembed.offload._records import Records, rows_per_block
from jembed.offload.stores._base import Manifest, Store, TierStats
from jembed.offload.stores._ssd import SsdStore


class RecordMap(HostObject):
    """Records by key. Each is marked as changed or not, and as recently used or not."""

    def __init__(self) -> None:
        super().__init__("records")

    def __len__(self) -> int:
        return call("records_size", self.handle)

    @property
    def nbytes(self) -> int:
        return call("records_bytes", self.handle)

    def count(self, longer_than: int) -> int:
        return call("records_count", self.handle, longer_than)

    def get(self, keys: np.ndarray, width: int) -> Records:
        self.read(found := Records.empty(int64s(keys), width))
        return found

    def read(self, found: Records, *, is_use: bool = False) -> None:
        call("records_get", self.handle, *found.to_fill(), is_use)

    def put(self, records: Records, *, is_change: bool = True) -> None:
        """The keys are distinct."""
        keys, data, lengths = records.to_read()
        width = data.shape[1]
        allocating("records_put", self.handle, keys, keys.size, data, width, lengths, is_change)

    def keys(self, *, only_changed: bool = False) -> np.ndarray:
        keys = np.empty(len(self), np.int64)
        return keys[: call("records_keys", self.handle, only_changed, keys)]

    def coldest(self, nbytes: int, limit: int) -> tuple[np.ndarray, np.ndarray]:
        """Up to `limit` keys whose records take `nbytes`, and which of them are changed."""
        keys, is_changed = np.empty(limit, np.int64), np.empty(limit, bool)
        size = call("records_coldest", self.handle, nbytes, limit, keys, is_changed)
        return keys[:size], is_changed[:size]


class DramStore(Store):
    def __init__(self) -> None:
        self._records = RecordMap()
        self._stats = TierStats()

    def read(self, found: Records, is_for_training: bool = False) -> None:
        self._records.read(found, is_use=True)
        self._stats.count_read(found.lengths)

    def count(self, longer_than: int) -> int:
        return self._records.count(longer_than)

    def put(self, records: Records) -> None:
        self._records.put(records)
        self._stats.count_write(records)

    def scan(self, width: int, block_rows: int) -> Iterator[Records]:
        keys = self._records.keys()
        for start in range(0, keys.size, block_rows):
            found = self._records.get(keys[start : start + block_rows], width)
            yield found if found.lengths.all() else found.take(found.lengths > 0)

    def flush(self, manifest: Manifest) -> None:
        self.manifest = manifest

    def clear(self) -> None:
        self._records = RecordMap()

    def close(self, *, is_flushed: bool) -> None:
        self._records = RecordMap()

    def stats(self) -> dict[str, TierStats]:
        return {"dram": dataclasses.replace(self._stats, bytes_held=self._records.nbytes)}


class SpillingStore(DramStore):
    """Holds up to `budget` bytes, index included, and moves the coldest records to `below`."""

    def __init__(self, below: SsdStore, budget: int) -> None:
        super().__init__()
        self._below, self._budget = below, budget
        self._longest = 1
        self.manifest, self.was_left_open = below.manifest, below.was_left_open

    def read(self, found: Records, is_for_training: bool = False) -> None:
        super().read(found)
        is_missing = found.lengths == 0
        if is_missing.any():
            self._below.read(found)
            if not is_for_training:  # Those come here anyway, when they leave the cache.
                width = found.data.shape[1]
                is_whole = (found.lengths < width) | (self._below.longest <= width)
                self._keep(found.take(is_missing & is_whole & (found.lengths > 0)), False)

    def put(self, records: Records) -> None:
        if not records.lengths.all():
            self._below.put(records.take(records.lengths == 0))
        self._keep(records, is_change=True)
        self._stats.count_write(records)

    def put_bulk(self, records: Records) -> None:
        if self._records.nbytes + 2 * records.data.nbytes <= self._budget:
            return self.put(records)
        self._below.put(records)
        return self._records.put(Records.empty(records.keys, 0))

    def damaged_among(self, keys: np.ndarray) -> np.ndarray:
        return self._below.damaged_among(keys[self._records.get(keys, 1).lengths == 0])

    def count(self, longer_than: int) -> int:
        self._write_changes_down()
        return self._below.count(longer_than)

    def _keep(self, records: Records, is_change: bool) -> None:
        self._longest = max(self._longest, int(records.lengths.max(initial=0)))
        self._records.put(records, is_change=is_change)
        while (excess := self._records.nbytes - self._budget) > 0 and len(self._records):
            keys, is_changed = self._records.coldest(excess, rows_per_block(self._longest))
            # They leave only once the tier below has them.
            self._below.put(self._records.get(keys[is_changed], self._longest))
            self._records.put(Records.empty(keys, 0))

    def _write_changes_down(self) -> None:
        keys, step = self._records.keys(only_changed=True), rows_per_block(self._longest)
        for start in range(0, keys.size, step):
            records = self._records.get(keys[start : start + step], self._longest)
            self._below.put(records)
            self._records.put(records, is_change=False)

    def scan(self, width: int, block_rows: int) -> Iterator[Records]:
        self._write_changes_down()
        return self._below.scan(width, block_rows)

    def flush(self, manifest: Manifest) -> None:
        self._write_changes_down()
        self._below.flush(manifest)
        self.manifest = manifest

    def clear(self) -> None:
        self._below.clear()
        super().clear()

    def close(self, *, is_flushed: bool) -> None:
        super().close(is_flushed=is_flushed)
        self._below.close(is_flushed=is_flushed)

    def stats(self) -> dict[str, TierStats]:
        return super().stats() | self._below.stats()
