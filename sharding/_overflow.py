"""Chooses the tables to offload when the devices are full, and the sizes of their caches."""

import bisect
import dataclasses
import math
from collections.abc import Callable, Mapping

from jembed._core._offload_options import Offload
from jembed._tables._placement import Placement, offload_of
from jembed._tables._table import Table, device_rows

_BATCHES_IN_CACHE = 3
"""The one in the step, and the two that `prefetch` reads ahead."""
_SHARES = 256


def offload_until_it_fits(
    tables: Mapping[str, Table],
    row_bytes: Mapping[str, int],
    ids_per_batch: Mapping[str, int],
    offload: Offload | None,
    fits: Callable[[Mapping[str, Table]], bool],
) -> dict[str, Table] | None:
    """The fewest tables go, and their caches share the memory that is left. None if none helps.

    A table that is offloaded already shares it too, unless it names its `cache_rows`.
    """
    memories, least, cached = {}, {}, []
    for name in row_bytes:
        placement = tables[name].placement or Placement()
        if (own := offload_of(placement)) is not None and own.cache_rows is None:
            memories[name] = own
            cached.append(name)
        elif placement.memory is None and offload is not None:
            memories[name] = offload
    for name, memory in memories.items():
        most = min(device_rows(tables[name]), memory.max_keys or math.inf)
        least[name] = memory.cache_rows or int(min(_BATCHES_IN_CACHE * ids_per_batch[name], most))
    saved = {
        name: (device_rows(tables[name]) - least[name]) * row_bytes[name]
        for name in memories
        if name not in cached
    }
    # A cache costs time for each id, so the tables that free most for each id go first.
    order = sorted(
        (name for name in saved if saved[name] > 0),
        key=lambda name: -saved[name] / ids_per_batch[name],
    )

    def moved(count: int, share: float = 0) -> dict[str, Table]:
        changed = dict(tables)
        for name in (*cached, *order[:count]):
            table, memory = tables[name], memories[name]
            rows = math.floor(min(share * device_rows(table), memory.max_keys or math.inf))
            memory = dataclasses.replace(
                memory, cache_rows=memory.cache_rows or max(least[name], rows)
            )
            placement = dataclasses.replace(table.placement or Placement(), memory=memory)
            changed[name] = dataclasses.replace(table, placement=placement)
        return changed

    count = bisect.bisect_left(range(len(order) + 1), True, key=lambda count: fits(moved(count)))
    if count > len(order):
        return None
    # Cubes, so that small shares, which huge tables get, are closely spaced.
    shares = [(step / _SHARES) ** 3 for step in range(_SHARES)]
    too_large = bisect.bisect_left(shares, True, key=lambda share: not fits(moved(count, share)))
    return moved(count, shares[too_large - 1])
