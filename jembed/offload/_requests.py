"""Turns the `Keys` that one batch has for one table into distinct keys, and those into `Slots`."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jembed._core._inputs import as_integers
from jembed._core._kernel_types import NO_ROW
from jembed._ids._bags import Bags
from jembed._ids._keys import Keys
from jembed._ids._slots import Lease, Slots
from jembed.offload._native import distinct, take
from jembed.offload._padding import padded
from jembed.offload._peers import Peers
from jembed.offload._table import OffloadedTable


class Request:
    """Its `keys` are distinct, and occur `counts` times: after `read_ahead`, in all processes.

    A table that is held whole is trained on the keys as they come, and then there are no `counts`.
    """

    waits_for_the_device = False
    demand: Any = None
    """Set by `read_ahead`."""

    def __init__(self, table: OffloadedTable, features: Sequence[Keys], trains: bool) -> None:
        self._table, self._features, self._trains = table, [], trains
        usable = []
        for feature in features:
            keys, offsets = feature.keys, feature.offsets
            mask = table.usable(keys, offsets, table.padding_id)
            used = slice(keys.size if offsets is None else int(offsets[-1]))
            places = used if mask is None or mask.all() else np.flatnonzero(mask)
            usable.append(keys.reshape(-1)[places])
            self._features.append((feature, places, usable[-1].size))
        self.keys = usable[0] if len(usable) == 1 else np.concatenate(usable)
        self.counts: Any = None
        if trains and table.is_whole:
            # The source may use its array again for the next batch.
            self.keys = self.keys.astype(np.int32)
        else:
            self.keys, self.counts, self._numbers = distinct(self.keys)

    def read_ahead(self) -> None:
        """It is a collective."""
        with self._table.lock:
            cache = self._table.cache
            self._share(cache.store.peers)
            self.demand = cache.read_ahead(self.keys, self.counts, self._trains)

    def _share(self, peers: Peers) -> None:
        if peers.count > 1:
            parts = peers.share(np.stack([self.keys, self.counts.astype(np.int64)], axis=1))
            keys, counts = np.concatenate(parts).T
            self.keys, _, numbers = distinct(keys)
            self.counts = np.bincount(numbers, counts).astype(np.uint32)
            self._numbers = numbers[sum(map(len, parts[: peers.index])) :][self._numbers]

    def answer_with_rows(self) -> list[Slots]:
        """For an evaluation that leaves the cache alone, since other threads may be reading it."""
        block = self._table.read_block(self.keys, self.demand.ahead)
        slots = np.where(block.has_row, np.arange(self.keys.size), NO_ROW)  # type: ignore[arg-type]
        return self.answer(slots.astype(np.int32), None, False, padded(block.rows))

    def answer(
        self, slots: np.ndarray, lease: Lease | None, trains: bool, rows: Any = None
    ) -> list[Slots]:
        """For each feature, given the slot of each of `keys`."""
        answers, start = [], 0
        for feature, places, count in self._features:
            own = slice(start, start + count)
            ids = slots[own] if self.counts is None else take(slots, self._numbers[own])
            if count < feature.keys.size:
                found, ids = ids, np.full(feature.keys.size, NO_ROW, np.int32)
                ids[places] = found
            ids = laid_out(feature, ids.reshape(feature.keys.shape))
            answers.append(Slots(ids, self._table, trains, lease, rows))
            start += count
        return answers


def laid_out(keys: Keys, ids: Any) -> Any:
    return ids if keys.offsets is None else Bags(ids, keys.offsets, keys.weights)


def as_resident_ids(keys: Keys) -> Any:
    """So that one input pipeline serves a table wherever it is placed."""
    return laid_out(keys, as_integers(keys.keys, "ids"))
