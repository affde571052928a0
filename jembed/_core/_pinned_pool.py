"""What XLA's pool of pinned memory for a GPU will make of a large array."""

import math
import os

from jembed._core._warnings import warn_slow

_LIMIT, _DEFAULT_LIMIT_GIB = "XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB", 64
_MOST_SPARE_GIB = 8


def check_pool_can_hold(num_bytes: int) -> None:
    """The pool grows by a power of two, or by what is left of its limit, and never shrinks."""
    size, limit = num_bytes / 2**30, int(os.environ.get(_LIMIT, _DEFAULT_LIMIT_GIB))
    block = min(2 ** (num_bytes - 1).bit_length() / 2**30, limit)
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30
    needs = f"a table or its optimizer's state needs {size:,.1f} GiB of pinned memory"
    advice = (
        f"Before JAX starts, set {_LIMIT} to just above what all pinned arrays need together, which"
        f" for this one alone is {math.floor(size) + 1}."
    )
    if size > memory:
        raise ValueError(f'{needs}, but the host has {memory:,.0f} GiB. Use memory="ssd".')
    if size > limit:
        raise ValueError(f"{needs}, but XLA pins at most {limit:,} GiB. {advice}")
    rounding = f"{needs}, which XLA rounds up to {block:,.0f} GiB"
    if block > memory:
        raise ValueError(f"{rounding}, but the host has {memory:,.0f} GiB. {advice}")
    if block - size > _MOST_SPARE_GIB:
        warn_slow(f"{rounding}. {advice}")
