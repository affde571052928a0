"""The cache of a DRAM table that has a slot for every id, in which the rows stay.

A key's slot is its id. A row comes in when it is first used or written, and never has to leave. So
the store is empty, except while the optimizer is changed and for what other threads write.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jembed._ids._slots import Lease
from jembed._system._host_library import call
from jembed._system._interrupts import uninterrupted
from jembed.offload._key_index import ABSENT, distinct
from jembed.offload._padding import padded
from jembed.offload._records import Records, rows_per_block
from jembed.offload.cache._cache import Cache, Demand, Swap
from jembed.offload.cache._device_cache import Move, exchange
from jembed.offload.cache._slot_map import Leaving, SlotMap
from jembed.offload.stores._queue import Arrivals


class IdentityMap(SlotMap):
    """No other copy of a cached row is kept, so each counts as changed."""

    def clear(self) -> None:
        self.headers = np.zeros((self.size, 2), np.uint32)
        self.is_taken = self.has_row = self.is_changed = np.zeros(self.size, bool)
        self._count = 0

    def __len__(self) -> int:
        return self._count

    def find(self, keys: np.ndarray, likely: Any = None) -> np.ndarray:
        is_id = (keys >= 0) & (keys < self.is_taken.size)
        return np.where(is_id & self.is_taken.take(keys, mode="clip"), keys, ABSENT)

    def describe(self, slots: np.ndarray) -> Leaving:
        headers = self.headers.take(slots, axis=0)
        return Leaving(slots, slots, headers, np.ones(slots.size, bool), np.zeros_like(slots))

    def set_headers(self, slots: np.ndarray, headers: np.ndarray, has_row: np.ndarray) -> None:
        self._count += slots.size - int(np.count_nonzero(self.is_taken[slots]))
        super().set_headers(slots, headers, np.ones_like(has_row))

    def free(self, slots: np.ndarray) -> None:
        self._count -= slots.size
        self.is_taken[slots] = False


class WholeCache(Cache):
    _saved_at = 0
    """How many batches there had been at the latest save."""

    def read_ahead(self, keys: np.ndarray, counts: Any, trains: bool, likely: Any = None) -> Demand:
        """Without `counts`, the keys may repeat."""
        return Demand(keys, counts, keys, keys[:0])

    def fetch(self, demand: Demand, later: Sequence[Demand], step: Any) -> Swap:
        keys, size = demand.keys, self.map.size
        ids = np.ascontiguousarray(keys[:0] if len(self.map) == size else keys, np.int32)
        missing = np.empty(ids.size, np.int64)
        count = call("missing_ids", self.map.is_taken, size, ids, ids.size, missing)
        missing = distinct(missing[:count]).keys
        arrivals = Arrivals.empty(missing, missing, self.format.width)
        self.store.queue.read_into(arrivals.records)
        self.format.complete(arrivals.records, blanks_rows=False)
        return Swap(demand, keys, arrivals, later, step)

    def assign(self, swap: Swap) -> Move:
        self.stats.misses += swap.arrivals.places.size
        records = swap.arrivals.records
        return self._adopt(records, swap.arrivals.room, records.keys[records.lengths > 0])

    def _adopt(self, records: Records, data: np.ndarray, stored: np.ndarray) -> Move:
        if stored.size:
            self.delete_stored(stored)
        return self._move(self.map.describe(records.keys[:0]), records.keys, records, data)

    def lease(self, swap: Swap) -> tuple[np.ndarray, Lease]:
        ids, num_distinct = np.ascontiguousarray(swap.slots, np.int32), swap.slots.size
        if swap.step is not None:
            self.store.batches += 1
            headers, batch = self.map.headers, self.store.batches % 2**32
            num_distinct = call("count_ids", headers, len(headers), ids, ids.size, batch)
        self.stats.hits += num_distinct - swap.arrivals.places.size
        self.leases.add(lease := Lease(ids, self.store.label, swap.step))
        return ids, lease

    def put(self, records: Records, is_shared: bool) -> None:
        if is_shared:
            return super().put(records, is_shared)
        stored = records.keys[~self.map.is_taken[records.keys]]
        with uninterrupted():
            self.store.queue.changes.add(records.keys)
            exchange([self._adopt(records, padded(records.data), stored)])
        return self.store.wait()

    def note_save(self, identity: str, num_keys: int) -> None:
        """Trained rows never pass through the queue, but their headers say when that was."""
        changes, batches = self.store.queue.changes, self.store.batches
        with uninterrupted():
            if changes.is_kept and batches != self._saved_at:
                later = self.map.headers[:, 1] - np.uint32(self._saved_at % 2**32)
                changes.add(np.flatnonzero(later.view(np.int32) > 0))
            changes.note_save(identity, num_keys)
            changes.add(self.leases.in_training())
            self._saved_at = batches

    def write_all_back(self) -> None:
        """The rows then take twice their memory, until `take_all_back`."""
        step = rows_per_block(self.format.width)
        for start in range(0, self.map.size, step):
            ids = start + np.flatnonzero(self.map.is_taken[start : start + step])
            if ids.size:
                leaving = self.map.describe(ids)
                self.store.queue.write(ids, self._records(leaving, self.device.take(leaving)))
                self.store.wait()

    def take_all_back(self) -> None:
        for records in self.stored(self.format.width, rows_per_block(self.format.width)):
            records = records.take(self.map.find(records.keys) == ABSENT)
            self.put(self.format.complete(records), is_shared=False)
