"""Chooses the tables to offload when the devices are full, and the sizes of their caches."""

import bisect
import dataclasses
import math
from collections.abc import Callable

from jembed._core._offload_options import Offload
from jembed._tables._placement import Placement, offload_of
from jembed.sharding.planner._costs import Load, Loads, state_bytes

_BATCHES_IN_CACHE = 3
"""The one in the step, and the two that `prefetch` reads ahead."""
_SHARES = 256


def offload_until_it_fits(
    loads: Loads, num_devices: int, offload: Offload | None, fits: Callable[[Loads], bool]
) -> Loads | None:
    """The fewest tables go, and their caches share the memory that is left. None if none helps.

    A table that is offloaded already shares it too, unless it names its `cache_rows`.
    """
    memories, cached, gains = {}, [], {}
    for name, load in loads.items():
        placement = load.table.placement or Placement()
        if (own := offload_of(placement)) is not None and own.cache_rows is None:
            memories[name] = own
            cached.append(name)
        elif placement.memory is None and offload is not None and load.rule is not None:
            memories[name] = offload
            of_elements, of_rows = state_bytes(load.rule, load.table.features, load.dtype)
            row_bytes = load.table.features * (load.dtype.itemsize + of_elements) + of_rows
            saved = (load.num_rows - _cache_rows(load, offload, num_devices, 0)) * row_bytes
            gains[name] = saved / (load.num_ids * num_devices)
    # A cache costs time for each id, so the tables that free most for each id go first.
    order = sorted((name for name in gains if gains[name] > 0), key=lambda name: -gains[name])

    def moved(count: int, share: float = 0) -> Loads:
        changed = dict(loads)
        for name in (*cached, *order[:count]):
            load = loads[name]
            rows = _cache_rows(load, memories[name], num_devices, share)
            memory = dataclasses.replace(memories[name], cache_rows=rows)
            placement = dataclasses.replace(load.table.placement or Placement(), memory=memory)
            changed[name] = load._replace(
                table=dataclasses.replace(load.table, placement=placement)
            )
        return changed

    count = bisect.bisect_left(range(len(order) + 1), True, key=lambda count: fits(moved(count)))
    if count > len(order):
        return None
    # Cubes, so that small shares, which huge tables get, are closely spaced.
    shares = [(step / _SHARES) ** 3 for step in range(_SHARES)]
    too_large = bisect.bisect_left(shares, True, key=lambda share: not fits(moved(count, share)))
    return moved(count, shares[too_large - 1])


def _cache_rows(load: Load, memory: Offload, num_devices: int, share: float) -> int:
    """That `share` of the table's rows, or more if the batches need them."""
    wanted = max(_BATCHES_IN_CACHE * load.num_ids * num_devices, share * load.num_rows)
    return memory.cache_rows or int(min(wanted, load.num_rows, memory.max_keys or math.inf))
