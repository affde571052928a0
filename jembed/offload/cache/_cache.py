"""Keeps the map of a cache's slots, the arrays on the device and the store in step."""

import functools
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jembed._core._kernel_types import NO_ROW
from jembed._core._offload_options import Offload
from jembed._ids._slots import Lease
from jembed._system._interrupts import uninterrupted
from jembed.offload._initial_values import InitialValues, initial_rows
from jembed.offload._key_index import ABSENT
from jembed.offload._padding import padded
from jembed.offload._records import HEADER_BYTES, RecordFormat, Records, header_of, rows_per_block
from jembed.offload.cache._device_cache import Data, DeviceCache, Move, exchange, put_initial_rows
from jembed.offload.cache._device_index import DeviceIndex
from jembed.offload.cache._leases import Leases
from jembed.offload.cache._slot_map import Leaving, SlotMap
from jembed.offload.stores._base import TierStats
from jembed.offload.stores._client import StoreClient
from jembed.offload.stores._queue import Arrivals, ReadAhead


class Demand(NamedTuple):
    """What one batch asks of a cache, and what the cache had of that when it was read ahead."""

    keys: np.ndarray
    """Distinct ones, unless there are no `counts`."""
    counts: Any
    slots: np.ndarray
    missing_keys: np.ndarray
    ahead: ReadAhead | None = None
    likely: np.ndarray | None = None
    """The slots, if they ascend, so that checking them is quicker than finding them again."""


class Swap(NamedTuple):
    """What one batch needs. Making it changes nothing."""

    demand: Demand
    slots: np.ndarray
    """Of the batch's distinct keys; ABSENT for those that are not in the cache."""
    arrivals: Arrivals
    later: Sequence[Demand]
    """Of the batches that wait."""
    step: Any
    """The optimizer's, or None to evaluate."""


class Swaps:
    """Those of all the caches that one batch needs. Caches of one kind share their launches.

    Making them may fail and changes nothing. Applying them changes all and cannot fail.
    """

    def __init__(self, swaps: Mapping["Cache", Swap]) -> None:
        self._swaps = swaps
        self._groups = _grouped(swaps, lambda cache: cache.device.group)
        self._is_new = {c: s.arrivals.records.lengths <= HEADER_BYTES for c, s in swaps.items()}
        self._initial_rows = []
        for group in self._groups:
            for caches in _grouped(group, lambda cache: cache.initial_values.group):
                keys = [swaps[c].arrivals.records.keys[self._is_new[c]] for c in caches]
                if any(map(len, keys)):
                    rows = initial_rows([cache.initial_values for cache in caches], keys)
                    self._initial_rows.append((caches, keys, rows))

    def apply(self) -> list[tuple[np.ndarray, Lease]]:
        """For each cache, in order: each key's slot or NO_ROW, and the lease of those slots."""
        moves = {cache: cache.assign(swap) for cache, swap in self._swaps.items()}
        for group in self._groups:
            for cache, data in zip(group, exchange([moves[c] for c in group]), strict=True):
                cache.store_leaving(moves[cache].leaving, data)
        for caches, keys, rows in self._initial_rows:
            slots = [moves[cache].slots[self._is_new[cache]] for cache in caches]
            put_initial_rows([cache.device for cache in caches], slots, keys, rows)
        return [cache.lease(swap) for cache, swap in self._swaps.items()]


def _grouped(caches: Iterable["Cache"], group_of: Callable[["Cache"], Hashable]) -> list[list]:
    groups: dict[Hashable, list[Cache]] = {}
    for cache in caches:
        groups.setdefault(group_of(cache), []).append(cache)
    return list(groups.values())


class Cache:
    """A batch comes by `read_ahead`, then by `fetch`, and is then swapped in by `Swaps`."""

    def __init__(
        self,
        slot_map: SlotMap,
        options: Offload,
        device: DeviceCache,
        store: StoreClient,
        initial_values: InitialValues,
    ) -> None:
        self.map, self.device, self.store = slot_map, device, store
        self._options, self._is_virtual = options, store.identity.num_embeddings is None
        self.initial_values, self.stats = initial_values, TierStats()
        self.format: RecordFormat = store.format_with(None)
        """Of the stored records. The device has their state only while it has an optimizer's."""
        self.leases = Leases(store.label)
        self.num_keys: int | None = None
        """How many keys of a virtual table have a row, once they have been counted."""

    @functools.cached_property
    def device_index(self) -> DeviceIndex:
        (device,) = self.device.arrays[0].devices()
        return DeviceIndex(self.map.size, device)

    def read_ahead(self, keys: np.ndarray, counts: Any, trains: bool, likely: Any = None) -> Demand:
        slots = self.map.find(keys, likely)
        missing = np.flatnonzero(slots == ABSENT)
        own = self.store.peers.own(missing_keys := keys[missing])
        ahead = self.store.queue.read_ahead(
            missing_keys[own], missing[own], self.format.width, trains
        )
        return Demand(keys, counts, slots, missing_keys, ahead, None if likely is None else slots)

    def fetch(self, demand: Demand, later: Sequence[Demand], step: Any) -> Swap:
        keys, ahead, width = demand.keys, demand.ahead, self.format.width
        slots = self.map.find(keys, demand.likely)
        is_missing = slots == ABSENT
        num_missing = int(np.count_nonzero(is_missing))
        self._check_peers_agree(self.leases.protect(slots, num_missing, self.map))
        if self.store.peers.count > 1 or ahead is None or (arrivals := ahead.use(width)) is None:
            missing = np.flatnonzero(is_missing)
            arrivals = Arrivals(missing, self._read(keys[missing], ahead))
        else:
            # Since the read ahead, some keys have come into the cache and others have left it.
            arrivals.keep(is_missing[arrivals.places])
            is_missing[arrivals.places] = False
            late = np.flatnonzero(is_missing)
            records = self.store.queue.read(keys[late], width)  # It raises if a write has failed.
            if late.size:
                arrivals.add(late, records)
            self.format.complete(arrivals.records, blanks_rows=False)
        if self._is_virtual and step is None:
            arrivals.keep(arrivals.records.lengths > HEADER_BYTES)
        return Swap(demand, slots, arrivals, later, step)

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
        # A key that a later batch missed may have come since.
        wanted = (each for d in swap.later for each in (d.slots, self.map.find(d.missing_keys)))
        # The order of the records depends on what was read ahead, and a key's slot must not.
        slots[np.sort(swap.arrivals.places)] = self.map.choose(records.size, slots, wanted)
        taken = slots[swap.arrivals.places]
        leaving = self.map.describe(taken[self.map.is_changed[taken]])
        self.map.give(taken, records.keys, self.store.queue.reads_so_far)
        return self._move(leaving, taken, records, swap.arrivals.room)

    def _move(self, leaving: Leaving, slots: np.ndarray, records: Records, room: Any) -> Move:
        has_row = records.lengths > HEADER_BYTES
        self.map.set_headers(slots, header_of(records), has_row)
        self.stats.bytes_written += slots.size * (self.device.format.width - HEADER_BYTES)
        arriving = slots if has_row.all() else np.where(has_row, slots, NO_ROW)
        return Move(self.device, leaving, slots, arriving, records.keys, room)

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

    def write_all_back(self) -> None:
        """Afterwards the store has every record as it is now."""
        changed, step = np.flatnonzero(self.map.is_changed), rows_per_block(self.format.width)
        try:
            for start in range(0, max(changed.size, 1), step):
                with uninterrupted():
                    leaving = self.map.describe(changed[start : start + step])
                    self.store_leaving(leaving, self.device.take(leaving))
                    self.map.is_changed[leaving.slots] = False
                self.store.wait()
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

        While another thread may be reading the cache's array, the keys leave it instead.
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
        self.store.wait()

    def delete_stored(self, own_keys: np.ndarray) -> None:
        self.store.queue.write(own_keys, lambda: Records.empty(own_keys, HEADER_BYTES))

    def forget(self, keys: np.ndarray) -> None:
        slots = self.map.find(keys)
        self.map.free(slots[slots != ABSENT])

    def forget_all(self) -> None:
        self.leases.end_all()
        if len(self.map):
            self.map.clear()
