"""Makes a `MappedTable` block by block, since it need not fit on its device."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array

from jembed._core._inputs import is_tracing
from jembed._core._mapped_table import MappedTable, full_on_host, with_empty_cache
from jembed._core._memory_spaces import move_to
from jembed._core._warnings import warn_slow
from jembed._kernels import _implementations
from jembed._primitives._update_primitives import set_rows
from jembed._tables._initial_rows import NotRowByRow, rowwise_initializer
from jembed._tables._initial_values import BLOCK_BYTES, Part, blocks_of, make_array
from jembed._tables._placement import Placement


def maps_rows(placement: Placement | None, table_name: str) -> bool:
    """A CPU's own kernels reach all of the host's memory, so they get an ordinary table."""
    if placement is None or placement.cache_rows is None:
        return False
    resolved = placement.resolve()
    if resolved.implementation != "pallas" and resolved.device.platform != "cpu":
        raise ValueError(
            f"{table_name} has cache_rows, which needs the Pallas kernels, but would run on"
            f' {resolved.implementation!r}. Leave cache_rows out, or use memory="dram".'
        )
    return resolved.implementation == "pallas"


def make_mapped_table(
    tables: Sequence[tuple[str, Part, Any]], width: int, dtype: Any
) -> MappedTable:
    """The tables share one cache, to which each brings its own placement's `cache_rows`."""
    _, parts, placements = zip(*tables, strict=True)
    dtype, device = jax.dtypes.canonicalize_dtype(dtype), placements[0].resolve().device
    num_rows = sum(part.num_rows for part in parts)
    if is_tracing([part.key for part in parts]) or num_rows * width * dtype.itemsize < BLOCK_BYTES:
        rows = move_to("pinned_host", make_array(parts, width, dtype, device))
    else:
        table, first_row = MappedTable(full_on_host((num_rows, width), 0, dtype, device)), 0
        with jax.default_device(device):
            for name, part, _ in tables:
                for start, block in _first_blocks(part, width, dtype, name):
                    table = jax.block_until_ready(_set_block(table, first_row + start, block))
                first_row += part.num_rows
        rows = table.rows
    cache_rows = sum(min(placement.cache_rows, part.num_rows) for _, part, placement in tables)
    return with_empty_cache(rows, cache_rows)


def _first_blocks(part: Part, width: int, dtype: np.dtype, name: str) -> Iterator[tuple[int, Any]]:
    if part.source is jax.nn.initializers.zeros:
        return
    step = max(1, BLOCK_BYTES // (width * dtype.itemsize))
    if not callable(part.source):
        yield from blocks_of(part, width, dtype, whole=False)
    elif part.num_rows <= step:
        yield 0, make_array([part], width, dtype, None)
    else:
        assert part.key is not None
        try:
            draw = rowwise_initializer(part.source, part.key, (part.num_rows, width), dtype)
        except NotRowByRow as reason:
            warn_slow(
                f"{name} is made whole on its device first, since its embedding_init cannot be run"
                f" row by row: {reason}. Use an element-wise one, or a memmap."
            )
            yield 0, make_array([part], width, dtype, None)
            return
        draw = jax.jit(draw, compiler_options=_implementations.options_for_unchanged_arithmetic())
        for start in range(0, part.num_rows, step):
            start = min(start, part.num_rows - step)  # The last block overlaps, to be as large.
            yield start, draw(part.key, np.arange(start, start + step, dtype=np.int32))


@functools.partial(jax.jit, donate_argnums=0)
def _set_block(table: Any, first_row: Array, block: Array) -> MappedTable:
    rows = (first_row + jax.lax.iota(np.int32, block.shape[0])).astype(np.int32)
    return set_rows(table, rows, block.astype(table.dtype), "pallas")
