"""The cache of a DRAM table that has a slot for every id, in which the rows stay.

A key's slot is its id. A row comes in when it is first used or written, and never has to leave. So
the store is empty, except while the optimizer is changed and for what several threads write.
"""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from jembed._ids._slots import Lease
from jembed._system._interrupts import uninterrupted
from jembed.offload._arrivals import Arrivals
from jembed.offload._cache import Cache, Demand, Swap
from jembed.offload._device_cache import Move, exchange
from jembed.offload._native import ABSENT, count_ids, distinct
from jembed.offload._padding import padded
from jembed.offload._slot_map import Leaving, SlotMap, Wanted
from jembed.offload._store import Records, rows_per_block


class IdentityMap(SlotMap):
    """No other copy of a cached row is kept, so each counts as changed."""

    def __init__(self, num_rows: int) -> None:
        self.headers = np.zeros((num_rows, 2), np.uint32)
        self.is_taken = self.has_row = self.is_changed = np.zeros(num_rows, bool)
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
    is_whole = True
    _saved_at = 0
    """How many batches there had been at the latest save."""

    def _new_map(self) -> SlotMap:
        return IdentityMap(self.num_slots)

    def read_ahead(
        self, keys: np.ndarray, counts: np.ndarray | None, trains: bool, likely: Any = None
    ) -> Demand:
        """Without `counts`, the keys may repeat."""
        return Demand(keys, counts, Wanted(*[keys[:0]] * 3), None)

    def prepare(self, demand: Demand, later: Sequence[Wanted], step: Any) -> Swap:
        keys, is_full = demand.keys, len(self.map) == self.num_slots
        missing = distinct(keys[:0] if is_full else keys[~self.map.is_taken.take(keys)]).keys
        records = self.format.complete(self.store.queue.read(missing, self.format.width))
        return Swap(demand, keys, Arrivals(missing, records), later, step)

    def slots_of_arrivals(self, swap: Swap) -> np.ndarray:
        return swap.arrivals.places

    def assign(self, swap: Swap) -> Move:
        self.stats.misses += swap.arrivals.places.size
        records = swap.arrivals.records
        return self._adopt(records, swap.arrivals.padded_data, records.keys[records.lengths > 0])

    def _adopt(self, records: Records, data: np.ndarray, stored: np.ndarray) -> Move:
        if stored.size:
            self.delete_stored(stored)
        return self._move(self.map.describe(records.keys[:0]), records.keys, records, data)

    def lease(self, swap: Swap) -> tuple[np.ndarray, Lease]:
        ids, num_distinct = swap.slots.astype(np.int32, copy=False), swap.slots.size
        if swap.step is not None:
            self.store.batches += 1
            num_distinct = count_ids(self.map.headers, ids, self.store.batches % 2**32)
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
        return self.store.call(lambda _: None)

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

    def _cached(self, block_rows: int) -> Iterator[Records]:
        for start in range(0, self.num_slots, block_rows):
            ids = start + np.flatnonzero(self.map.is_taken[start : start + block_rows])
            if ids.size:
                leaving = self.map.describe(ids)
                yield self._records(leaving, self.device.take(leaving))()

    def write_all_back(self) -> None:
        """The rows then take twice their memory, until `take_all_back`."""
        for records in self._cached(rows_per_block(self.format.width)):
            self.store.queue.write(records.keys, functools.partial(Records, *records))
            self.store.call(lambda _: None)

    def take_all_back(self) -> None:
        for records in self.stored(self.format.width, rows_per_block(self.format.width)):
            records = records.take(self.map.find(records.keys) == ABSENT)
            self.put(self.format.complete(records), is_shared=False)
