"""The "native" implementation: C++ kernels behind XLA's FFI. Nothing here is public."""

from jax import Array

from jembed.cpu_kernels._direct import DirectLookup
from jembed.cpu_kernels._kernels import (
    best_rows,
    coalesce,
    deal,
    dots,
    exchange,
    gather_each,
    join,
    locate,
    pool,
    random_bits,
    scatter,
    sort,
    update,
)
from jembed.cpu_kernels._library import load

__all__ = [
    "DirectLookup",
    "best_rows",
    "coalesce",
    "deal",
    "dots",
    "exchange",
    "gather_each",
    "instruction_set",
    "join",
    "locate",
    "move_to_huge_pages",
    "pool",
    "random_bits",
    "scatter",
    "sort",
    "unavailable_reason",
    "update",
    "use_instruction_set",
]


def unavailable_reason() -> str | None:
    """Loads the kernels, and says why that failed if it did."""
    library = load()
    return library if isinstance(library, str) else None


def instruction_set() -> str | None:
    """Which of "avx512", "avx2" and "generic" the kernels use."""
    library = load()
    return None if isinstance(library, str) else library.jembed_instruction_set().decode()


def use_instruction_set(name: str) -> bool:
    """Switches the kernels to a narrower or wider build, if this processor can run it."""
    library = load()
    return not isinstance(library, str) and library.jembed_use_instruction_set(name.encode())


def move_to_huge_pages(array: Array) -> None:
    """Asks Linux to back a single-device CPU array with huge pages. Its values do not change."""
    library = load()
    if not isinstance(library, str):
        address = array.block_until_ready().unsafe_buffer_pointer()
        library.jembed_move_to_huge_pages(address, array.nbytes)
