"""Decides whether an offloaded table's array has a row for every id, so that none is swapped."""

import contextlib
import functools
import os
from pathlib import Path

import jax

from jembed._core._kernel_types import MAX_ROWS
from jembed._core._offload_options import BackendType
from jembed._kernels._implementations import platform_of
from jembed._tables._placement import Placement, offload_of, scheme_of

SMALLEST_BYTES = 64 << 20
"""A smaller table keeps the cache that it asks for, as a trial of one on another device."""
_MOST_ROWS_FOR_EACH_CACHED = 16
"""A table that is larger still may be meant to stay sparse, and must then take no memory."""
_LARGEST_SHARE_OF_MEMORY = 1 / 4
"""With two arrays of state, that is three quarters."""
_LIMITS = "/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"


def is_held_whole(
    placement: Placement | None, num_rows: int | None, cache_rows: int, row_bytes: int
) -> bool:
    """On a CPU, a cache is in the same memory as a DRAM store, and a swap would gain nothing."""
    offload = offload_of(placement)
    if placement is None or offload is None or num_rows is None:
        return False
    if offload.backend is not BackendType.DRAM or scheme_of(placement) or jax.process_count() > 1:
        return False
    return num_rows <= cache_rows or (
        num_rows <= min(_MOST_ROWS_FOR_EACH_CACHED * cache_rows, MAX_ROWS)
        and SMALLEST_BYTES <= num_rows * row_bytes <= _LARGEST_SHARE_OF_MEMORY * _host_bytes()
        and platform_of(placement.resolve().device) == "cpu"
    )


@functools.cache
def _host_bytes() -> int:
    if not hasattr(os, "sysconf"):
        return 0
    sizes = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for path in _LIMITS:
        with contextlib.suppress(OSError, ValueError):
            sizes.append(int(Path(path).read_text()))
    return min(sizes)
