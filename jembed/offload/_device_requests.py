"""A `Request` whose cached keys the device finds, so that the host looks up only the misses."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jembed._ids._keys import Keys
from jembed._ids._slots import Lease, Slots
from jembed.offload._native import ABSENT, distinct
from jembed.offload._requests import Request, laid_out
from jembed.offload._table import OffloadedTable


def request_for(table: OffloadedTable, features: Sequence[Keys], trains: bool) -> Request:
    has_keys = any(feature.keys.size for feature in features)
    is_on_device = table.options.index == "device" and has_keys and not table.is_whole
    return (DeviceRequest if is_on_device else Request)(table, features, trains)


class DeviceRequest(Request):
    """Making it starts the probe. `read_ahead` waits for that, so it is called a step later."""

    waits_for_the_device = True

    def __init__(self, table: OffloadedTable, features: Sequence[Keys], trains: bool) -> None:
        self._table, self._given, self._trains = table, features, trains
        self._all_keys = np.concatenate([feature.keys.reshape(-1) for feature in features])
        is_usable, start = np.zeros(self._all_keys.size, bool), 0
        for feature in features:
            keys, offsets = feature.keys, feature.offsets
            mask = table.usable(keys, offsets, table.padding_id)
            used = keys.size if offsets is None else int(offsets[-1])
            is_usable[start : start + used] = True if mask is None else mask
            start += keys.size
        with table.lock:
            self._index = table.cache.device_index
            self._groups = self._index.probe(self._all_keys, is_usable)

    def read_ahead(self) -> None:
        hits, total = np.asarray(self._groups.sizes).tolist()
        slots, positions, counts = np.asarray(self._groups.members)[:, :total]
        keys = self._all_keys.take(positions)
        self._misses = misses = distinct(keys[hits:])
        self.keys = np.concatenate([keys[:hits], misses.keys])
        self.counts = np.concatenate([counts[:hits].view(np.uint32), misses.counts])
        self._named = np.pad(slots[:hits], (0, misses.keys.size), constant_values=ABSENT)
        with self._table.lock:
            cache = self._table.cache
            self.demand = cache.read_ahead(self.keys, self.counts, self._trains, self._named)

    def answer(
        self, slots: np.ndarray, lease: Lease | None, trains: bool, rows: Any = None
    ) -> list[Slots]:
        if lease is not None:
            news = np.flatnonzero(lease.slots != self._named)
            self._index.remember(self.keys[news], lease.slots[news], self._named[news])
        hits = self.keys.size - self._misses.keys.size
        by_group = np.concatenate([slots[:hits], slots[hits:].take(self._misses.numbers)])
        shapes = [feature.keys.shape for feature in self._given]
        each = zip(self._given, self._index.slots_of(self._groups, by_group, shapes), strict=True)
        return [Slots(laid_out(keys, ids), self._table, trains, lease, rows) for keys, ids in each]
