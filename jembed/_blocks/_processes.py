"""Keeps the processes of a job in step, so that all fail or none does."""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

PATIENCE_SECONDS = 3600
"""How long one process waits for the others to write their parts."""
_barriers = itertools.count()


@contextlib.contextmanager
def all_or_none() -> Iterator[None]:
    """Raises on every process if the body does on any. Only for the caller's own thread."""
    if jax.process_count() == 1:
        yield
        return
    try:
        yield
    except Exception:
        _gather(np.ones((), np.int32))
        raise
    failed = np.flatnonzero(_gather(np.zeros((), np.int32)))
    if failed.size:
        raise RuntimeError(f"process {failed[0]} failed. Its own error says why.")


def _gather(array: np.ndarray) -> np.ndarray:
    with jax.set_mesh(None):
        return multihost_utils.process_allgather(array)


def import_orbax() -> Any:
    try:
        import orbax.checkpoint
    except ImportError as error:
        raise ImportError(
            "Orbax is needed for its manager, for the saves of a job of several processes, and for"
            ' the checkpoints of jembed 0.1.0: pip install "jembed[checkpoint]"'
        ) from error
    return orbax.checkpoint


def new_barrier() -> Callable[[], None]:
    """One that any thread may wait at, once. A collective must stay on the caller's thread."""
    if jax.process_count() == 1:
        return lambda: None
    wait, key = import_orbax().multihost.get_barrier_sync_fn(), f"jembed_{next(_barriers)}"
    return lambda: wait(key=key, timeout_ms=1000 * PATIENCE_SECONDS)


def sum_words(words: np.ndarray) -> np.ndarray:
    """The sum of each process's uint64, modulo 2⁶⁴."""
    if jax.process_count() == 1:
        return words
    return np.ascontiguousarray(_gather(words.view(np.uint8))).view(np.uint64).sum(axis=0)


def merge_bytes(array: np.ndarray) -> np.ndarray:
    """Each process has the right bytes of `array`, or zeros. All get the whole."""
    if jax.process_count() == 1 or array.size == 0:
        return array
    parts = _gather(array.reshape(-1).view(np.uint8))
    return np.bitwise_or.reduce(parts).view(array.dtype).reshape(array.shape)
