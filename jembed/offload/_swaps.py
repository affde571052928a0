"""The swaps of all the caches that one batch needs. Caches of one kind share their launches."""

from collections.abc import Iterable, Mapping

import numpy as np

from jembed._ids._slots import Lease
from jembed.offload._cache import Cache, Swap
from jembed.offload._device_cache import exchange, grouped, put_initial_rows
from jembed.offload._format import HEADER_BYTES
from jembed.offload._initial_values import first_rows


class Swaps:
    """Making them may fail and changes nothing. Applying them changes all and cannot fail."""

    def __init__(self, swaps: Mapping[Cache, Swap]) -> None:
        self._swaps = swaps
        self._groups = grouped(swaps, lambda cache: cache.device.group)
        self._is_new = {c: s.arrivals.records.lengths <= HEADER_BYTES for c, s in swaps.items()}
        self._first_rows = []
        for group in self._groups:
            for caches in grouped(group, lambda cache: cache.initial_values.group):
                keys = [swaps[c].arrivals.records.keys[self._is_new[c]] for c in caches]
                if any(map(len, keys)):
                    rows = first_rows([cache.initial_values for cache in caches], keys)
                    self._first_rows.append((caches, keys, rows))

    def apply(self) -> Iterable[tuple[np.ndarray, Lease]]:
        """For each cache, in order: each key's slot or NO_ROW, and the lease of those slots."""
        moves = {cache: cache.assign(swap) for cache, swap in self._swaps.items()}
        for group in self._groups:
            for cache, data in zip(group, exchange([moves[c] for c in group]), strict=True):
                cache.store_leaving(moves[cache].leaving, data)
        for caches, keys, rows in self._first_rows:
            slots = [c.slots_of_arrivals(self._swaps[c])[self._is_new[c]] for c in caches]
            put_initial_rows([cache.device for cache in caches], slots, keys, rows)
        return [cache.lease(swap) for cache, swap in self._swaps.items()]
