"""Shows on a terminal how far a long save or restore has come."""

import contextlib
import sys
from collections.abc import Callable, Iterable, Iterator

import jax

from jembed._blocks._table_rows import Block

QUIET_SECONDS = 2
"""Anything quicker shows nothing."""

Counting = Callable[[Iterable[Block]], Iterable[Block]]


@contextlib.contextmanager
def shown(action: str, num_rows: int | None) -> Iterator[Counting]:
    """Gives a function that counts blocks as they pass. `num_rows` is None if it is not known."""
    if sys.stderr is None or not sys.stderr.isatty() or jax.process_index() > 0:
        yield lambda blocks: blocks
        return
    from tqdm import tqdm

    with tqdm(
        desc=action, total=num_rows, unit=" rows", unit_scale=True, delay=QUIET_SECONDS, leave=False
    ) as bar:

        def counting(blocks: Iterable[Block]) -> Iterator[Block]:
            for block in blocks:
                yield block
                bar.update(block.ids.size)

        yield counting
