"""The backends that keep records in the host's memory."""

import dataclasses
from collections.abc import Iterator

import numpy as np

from jembed.offload._native import RecordMap
from jembed.offload._ssd import SsdStore
from jembed.offload._store import Manifest, Records, Store, TierStats, rows_per_block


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
