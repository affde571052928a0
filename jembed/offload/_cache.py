"""Keeps the map of a cache's slots, the arrays on the device and the store in step."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from jembed._core._interrupts import uninterrupted
from jembed._core._kernel_types import NO_ROW
from jembed._core._offload_options import Offload
from jembed._ids._slots import Lease
from jembed.offload._device_cache import DeviceCache
from jembed.offload._first_values import FirstValues
from jembed.offload._format import HEADER_BYTES, RecordFormat, header_of
from jembed.offload._leases import Leases
from jembed.offload._native import ABSENT
from jembed.offload._queue import ReadAhead
from jembed.offload._slot_map import SlotMap, Wanted
from jembed.offload._store import Records, TierStats, rows_per_block
from jembed.offload._table_store import TableStore


class Swap(NamedTuple):
    """What one batch needs. Making it changes nothing, and applying it cannot fail."""

    slots: np.ndarray
    """Of the batch's distinct keys; ABSENT for those that are not in the cache."""
    arriving: np.ndarray
    """Which of the keys get a slot."""
    records: Records
    """Theirs."""
    first_rows: Any
    """For those that have no row yet."""


class Cache:
    def __init__(
        self,
        num_slots: int,
        options: Offload,
        device: DeviceCache,
        store: TableStore,
        first_values: FirstValues,
    ) -> None:
        self.device, self.store, self._first_values = device, store, first_values
        self._options, self._is_virtual = options, store.identity.num_embeddings is None
        self.map = SlotMap(num_slots, options.policy)
        self.stats = TierStats()
        self.format: RecordFormat = store.format_with(None)
        """Of the stored records. The device has their state only while it has an optimizer's."""
        self.leases = Leases(store.label)

    def read_ahead(self, keys: np.ndarray) -> tuple[Wanted, ReadAhead]:
        slots = self.map.find(keys)
        missing = keys[np.flatnonzero(slots == ABSENT)]
        own = missing[self.store.peers.own(missing)]
        return Wanted(keys, slots), self.store.queue.read_ahead(own, self.format.width)

    def prepare(self, keys: np.ndarray, ahead: ReadAhead | None, trains: bool) -> Swap:
        """For a batch with these distinct keys."""
        slots = self.map.find(keys)
        arriving = np.flatnonzero(slots == ABSENT)
        self._check_peers_agree(self.leases.protect(slots, arriving.size, self.map))
        records = self._read(keys[arriving], ahead)
        if self._is_virtual and not trains:
            has_row = records.lengths > HEADER_BYTES
            arriving, records = arriving[has_row], records.take(has_row)
        new = records.keys[records.lengths <= HEADER_BYTES]
        return Swap(slots, arriving, records, self._first_values.rows(new) if new.size else None)

    def _check_peers_agree(self, held: list[np.ndarray]) -> None:
        if self.store.peers.count > 1:
            states = self.store.peers.numbers(len(self.map), sum(int(s.sum()) for s in held))
            if (states != states[0]).any():
                raise RuntimeError(
                    f"the processes disagree on what the cache of {self.store.label} holds. They"
                    " must all start, advance and end the same calls of prefetch."
                )

    def _read(self, keys: np.ndarray, ahead: ReadAhead | None = None) -> Records:
        queue, width = self.store.queue, self.format.width
        found = self.store.peers.read(keys, lambda own: queue.read(own, width, ahead))
        return self.format.complete(found)

    def apply(
        self, swap: Swap, counts: np.ndarray, wanted: Iterable[Wanted], step: Any
    ) -> tuple[np.ndarray, Lease]:
        """Returns each key's slot or NO_ROW. `step` is the optimizer's, or None to evaluate."""
        slots, arriving, records, first_rows = swap
        hits = int(np.count_nonzero(slots != ABSENT))
        self.stats.hits += hits
        self.stats.misses += slots.size - hits
        slots[arriving] = taken = self.map.choose(arriving.size, slots, wanted)
        self._write_back(taken[self.map.is_changed[taken]])
        self.map.give(taken, records.keys)
        self._load(taken, records, first_rows)

        if step is not None:
            self.store.batches += 1
            self.map.count_training(slots, counts, self.store.batches, self._options.admit_after)
        self.leases.add(lease := Lease(slots, self.store.label, step))
        if self._is_virtual:
            slots = np.where(self.map.has_row[slots], slots, NO_ROW)
        return slots.astype(np.int32), lease

    def _load(self, slots: np.ndarray, records: Records, first_rows: Any = None) -> None:
        has_row = records.lengths > HEADER_BYTES
        self.map.counts[slots], self.map.last_seen[slots] = header_of(records).T
        self.map.has_row[slots] = has_row
        if has_row.any():
            self.device.put(np.where(has_row, slots, NO_ROW), records.keys, records.data)
        if first_rows is not None:
            self.device.put_first(slots[~has_row], records.keys[~has_row], first_rows)
        self.stats.bytes_written += slots.size * (self.device.format.width - HEADER_BYTES)

    def _take(self, slots: np.ndarray, which: np.ndarray | slice = slice(None)) -> Any:
        """A function that waits for the records, as they are once the steps so far have run."""
        data, own = self.device.take(slots), slots[which]
        keys, counts, last_seen = self.map.keys[own], self.map.counts[own], self.map.last_seen[own]
        width = self.device.format.width
        lengths = np.where(self.map.has_row[own], width, HEADER_BYTES).astype(np.int32)
        self.stats.bytes_read += slots.size * (width - HEADER_BYTES)

        def records() -> Records:
            taken = Records(keys, data()[which], lengths)
            header_of(taken)[:, 0], header_of(taken)[:, 1] = counts, last_seen
            return taken

        return records

    def _write_back(self, slots: np.ndarray) -> None:
        if slots.size:
            keys = self.map.keys[slots]
            own = self.store.peers.own(keys)
            self.store.queue.write(keys[own], self._take(slots, own))
            self.map.is_changed[slots] = False

    def write_all_back(self) -> None:
        """Afterwards the store has every record as it is now."""
        changed, step = np.flatnonzero(self.map.is_changed), rows_per_block(self.format.width)
        try:
            for start in range(0, max(changed.size, 1), step):
                with uninterrupted():
                    self._write_back(changed[start : start + step])
                self.store.call(lambda _: None)
        finally:
            # The step of a batch that is still held may be yet to come.
            training = self.leases.in_training()
            self.map.is_changed[training] = self.map.is_taken[training]

    def get(self, keys: np.ndarray, ahead: ReadAhead | None = None) -> Records:
        """The newest records of distinct keys, completed."""
        slots = self.map.find(keys)
        is_newer = (slots != ABSENT) & self.map.is_changed[slots]
        if not is_newer.any():
            return self._read(keys, ahead)
        records = Records.empty(keys, self.format.width)
        records.fill(~is_newer, self._read(keys[~is_newer], ahead))
        records.fill(is_newer, self.format.complete(self._take(slots[is_newer])()))
        return records

    def put(self, records: Records, is_shared: bool) -> None:
        """Sets completed records with rows, in the store and wherever they are cached.

        While other threads may be reading the cache's array, the keys leave it instead.
        """
        slots = self.map.find(records.keys)
        own = records.take(self.store.peers.own(records.keys))
        with uninterrupted():
            self.store.queue.write(own.keys, lambda: own)
            if is_shared:
                leaving = (slots != ABSENT) & ~np.isin(slots, self.leases.in_training())
                self.map.free(slots[leaving])
                slots[leaving] = ABSENT
            self._load(slots[slots != ABSENT], records.take(slots != ABSENT))
        self.store.call(lambda _: None)

    def delete_stored(self, own_keys: np.ndarray) -> None:
        self.store.queue.write(own_keys, lambda: Records.empty(own_keys, HEADER_BYTES))

    def forget(self, keys: np.ndarray) -> None:
        slots = self.map.find(keys)
        self.map.free(slots[slots != ABSENT])

    def forget_all(self) -> None:
        self.leases.end_all()
        if len(self.map):
            self.map = SlotMap(self.map.keys.size, self._options.policy)
