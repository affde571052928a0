"""Keeps the map of a cache's slots, the arrays on the device and the store in step."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from jembed._core._kernel_types import NO_ROW
from jembed._core._offload_options import Offload
from jembed._ids._slots import Lease
from jembed._system._interrupts import uninterrupted
from jembed.offload._arrivals import Arrivals
from jembed.offload._device_cache import Data, DeviceCache, Move, exchange
from jembed.offload._device_index import DeviceIndex
from jembed.offload._format import HEADER_BYTES, RecordFormat, header_of
from jembed.offload._initial_values import InitialValues
from jembed.offload._leases import Leases
from jembed.offload._native import ABSENT
from jembed.offload._padding import padded
from jembed.offload._queue import ReadAhead
from jembed.offload._slot_map import Leaving, SlotMap, Wanted
from jembed.offload._store import Records, TierStats, rows_per_block
from jembed.offload._table_store import TableStore


class Demand(NamedTuple):
    """What one batch asks of a cache."""

    keys: np.ndarray
    """Distinct ones, unless there are no `counts`."""
    counts: np.ndarray | None
    wanted: Wanted
    ahead: ReadAhead | None
    likely: np.ndarray | None = None
    """The slots, if they ascend, so that checking them is quicker than finding them again."""


class Swap(NamedTuple):
    """What one batch needs. Making it changes nothing."""

    demand: Demand
    slots: np.ndarray
    """Of the batch's distinct keys; ABSENT for those that are not in the cache."""
    arrivals: Arrivals
    later: Sequence[Wanted]
    """By the batches that wait."""
    step: Any
    """The optimizer's, or None to evaluate."""


class Cache:
    """A swap is `prepare`, `assign`, the device's `exchange`, `store_leaving` and `lease`."""

    is_whole = False

    def __init__(
        self,
        num_slots: int,
        options: Offload,
        device: DeviceCache,
        store: TableStore,
        initial_values: InitialValues,
    ) -> None:
        self.device, self.store, self.initial_values = device, store, initial_values
        self._options, self._is_virtual = options, store.identity.num_embeddings is None
        self.num_slots = num_slots
        self.map = self._new_map()
        self.stats = TierStats()
        self.format: RecordFormat = store.format_with(None)
        """Of the stored records. The device has their state only while it has an optimizer's."""
        self.leases = Leases(store.label)
        self.num_keys: int | None = None
        """How many keys of a virtual table have a row, once they have been counted."""

    def _new_map(self) -> SlotMap:
        return SlotMap(self.num_slots, self._options.policy, self.store.identity.num_embeddings)

    @functools.cached_property
    def device_index(self) -> DeviceIndex:
        (device,) = self.device.arrays[0].devices()
        return DeviceIndex(self.num_slots, device)

    def read_ahead(
        self, keys: np.ndarray, counts: np.ndarray | None, trains: bool, likely: Any = None
    ) -> Demand:
        wanted = self.map.want(keys, likely)
        own = wanted.missing_keys[self.store.peers.own(wanted.missing_keys)]
        ahead = self.store.queue.read_ahead(own, self.format.width, trains)
        return Demand(keys, counts, wanted, ahead, None if likely is None else wanted.slots)

    def prepare(self, demand: Demand, later: Sequence[Wanted], step: Any) -> Swap:
        slots = self.map.find(demand.keys, demand.likely)
        is_missing = slots == ABSENT
        num_missing = int(np.count_nonzero(is_missing))
        self._check_peers_agree(self.leases.protect(slots, num_missing, self.map))
        arrivals = self._arrivals(demand, is_missing)
        self.format.complete(arrivals.records)
        if self._is_virtual and step is None:
            arrivals.keep(arrivals.records.lengths > HEADER_BYTES)
        return Swap(demand, slots, arrivals, later, step)

    def _arrivals(self, demand: Demand, is_missing: np.ndarray) -> Arrivals:
        keys, ahead, width = demand.keys, demand.ahead, self.format.width
        if self.store.peers.count > 1 or ahead is None or (early := ahead.use(width)) is None:
            missing = np.flatnonzero(is_missing)
            return Arrivals(missing, self._read(keys[missing], ahead))
        arrivals = Arrivals(demand.wanted.missing, early.records, early.room)
        arrivals.keep(early.is_fresh & is_missing[arrivals.places])
        is_missing[arrivals.places] = False
        late = np.flatnonzero(is_missing)
        arrivals.add(late, self.store.queue.read(keys[late], width))
        return arrivals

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

    def rows_after(self, swap: Swap) -> tuple[int, int]:
        """How many of a training batch's keys have a row, and how many more it gives one."""
        slots, arrivals = swap.slots, swap.arrivals
        has_row, seen = self.map.has_row[slots], self.map.headers[slots, 0].astype(np.int64)
        has_row[arrivals.places] = arrivals.records.lengths > HEADER_BYTES
        seen[arrivals.places] = header_of(arrivals.records)[:, 0]
        is_admitted = ~has_row & (seen + swap.demand.counts >= self._options.admit_after)
        return int(np.count_nonzero(has_row)), int(np.count_nonzero(is_admitted))

    def assign(self, swap: Swap) -> Move:
        """Gives the keys that arrive their slots, in the map and in `swap.slots`."""
        slots, records = swap.slots, swap.arrivals.records
        hits = int(np.count_nonzero(slots != ABSENT))
        self.stats.hits += hits
        self.stats.misses += slots.size - hits
        # The order of the records depends on what was read ahead, and a key's slot must not.
        slots[np.sort(swap.arrivals.places)] = self.map.choose(records.size, slots, swap.later)
        taken = self.slots_of_arrivals(swap)
        leaving = self.map.describe(taken[self.map.is_changed[taken]])
        self.map.give(taken, records.keys, self.store.queue.reads_so_far)
        return self._move(leaving, taken, records, swap.arrivals.padded_data)

    def slots_of_arrivals(self, swap: Swap) -> np.ndarray:
        return swap.slots[swap.arrivals.places]

    def _move(self, leaving: Leaving, slots: np.ndarray, records: Records, data: Any) -> Move:
        has_row = records.lengths > HEADER_BYTES
        self.map.set_headers(slots, header_of(records), has_row)
        self.stats.bytes_written += slots.size * (self.device.format.width - HEADER_BYTES)
        slots = slots if has_row.all() else np.where(has_row, slots, NO_ROW)
        return Move(self.device, leaving, slots, records.keys, data)

    def store_leaving(self, leaving: Leaving, data: Data) -> None:
        if leaving.slots.size:
            own = self.store.peers.own(leaving.keys)
            records, arrived_after = self._records(leaving, data, own), leaving.arrived_after[own]
            self.store.queue.write(leaving.keys[own], records, cached_after=arrived_after)

    def lease(self, swap: Swap) -> tuple[np.ndarray, Lease]:
        """Returns each key's slot or NO_ROW."""
        slots, store = swap.slots, self.store
        if swap.step is not None:
            store.batches += 1
            counts = swap.demand.counts
            assert counts is not None
            new = self.map.count_training(slots, counts, store.batches, self._options.admit_after)
            if self.num_keys is not None:
                self.num_keys += new
        self.leases.add(lease := Lease(slots, store.label, swap.step))
        if self._is_virtual:
            slots = np.where(self.map.has_row[slots], slots, NO_ROW)
        return slots.astype(np.int32), lease

    def _records(
        self, leaving: Leaving, data: Data, which: np.ndarray | slice = slice(None)
    ) -> Callable[[], Records]:
        """A function that waits for them, as they are once the steps so far have run."""
        width = self.device.format.width
        lengths = np.where(leaving.has_row[which], np.int32(width), np.int32(HEADER_BYTES))
        self.stats.bytes_read += leaving.slots.size * (width - HEADER_BYTES)
        return lambda: Records(leaving.keys[which], data()[which], lengths)

    def _write_back(self, slots: np.ndarray) -> None:
        leaving = self.map.describe(slots)
        self.store_leaving(leaving, self.device.take(leaving))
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

    def note_save(self, identity: str, num_keys: int) -> None:
        self.write_all_back()
        self.store.queue.changes.note_save(identity, num_keys)

    def stored(self, width: int, block_rows: int) -> Iterator[Records]:
        """What this process's store has, whether or not the cache has newer records."""
        scan = self.store.call(lambda store: store.scan(width, block_rows))
        return iter(lambda: self.store.queue.call(lambda _: next(scan, None)), None)

    def get(self, keys: np.ndarray, ahead: ReadAhead | None = None) -> Records:
        """The newest records of distinct keys, completed."""
        slots = self.map.find(keys)
        is_newer = (slots != ABSENT) & self.map.is_changed[slots]
        if not is_newer.any():
            return self._read(keys, ahead)
        records = Records.empty(keys, self.format.width)
        records.fill(~is_newer, self._read(keys[~is_newer], ahead))
        newer = self.map.describe(slots[is_newer])
        records.fill(is_newer, self._records(newer, self.device.take(newer))())
        return self.format.complete(records)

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
            cached, none = records.take(slots != ABSENT), self.map.describe(slots[:0])
            exchange([self._move(none, slots[slots != ABSENT], cached, padded(cached.data))])
        self.store.call(lambda _: None)

    def delete_stored(self, own_keys: np.ndarray) -> None:
        self.store.queue.write(own_keys, lambda: Records.empty(own_keys, HEADER_BYTES))

    def forget(self, keys: np.ndarray) -> None:
        slots = self.map.find(keys)
        self.map.free(slots[slots != ABSENT])

    def forget_all(self) -> None:
        self.leases.end_all()
        if len(self.map):
            vars(self.map).update(vars(self._new_map()))  # `_endings` holds on to this object.
