"""Reads and writes a table's rows by id, wherever they are stored."""

from collections.abc import Iterator

import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jembed._ids._bags import Numbers
from jembed._tables._handle import TableHandle
from jembed.offload._store import TierStats
from jembed.offload._table_store import Flush


class RowAccess:
    """`read`, `write`, `flush` and the like, for whatever can say where its rows are.

    An offloaded table takes 64-bit keys for `ids`, and is used outside `jit`. If it is sharded over
    several processes, they all make the same calls.
    """

    def _handle(self) -> TableHandle:
        raise NotImplementedError

    def read(self, ids: Numbers) -> Array:
        """The stored rows of `ids`, as [*ids.shape, features], in the table's own dtype.

        The padding id's row, if it has one, is read like any other. A key that has no row in a
        virtual table gives zeros.
        """
        return self._handle().read(ids)

    def write(self, ids: Numbers, rows: ArrayLike) -> None:
        """Sets the rows of `ids`; of equal ids the last one counts. Optimizer state is not changed.

        A table of 4 MiB or more is written in place, as by a donated step: an array that was taken
        from `.embedding[...]` before is then no longer valid.
        """
        self._handle().write(ids, rows)

    def iter_rows(self, batch_size: int = 65536) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yields `(ids, rows)` as NumPy arrays, at most `batch_size` rows at a time, in order.

        A virtual table yields the keys that this process stores, in any order.
        """
        if batch_size < 1:
            raise ValueError(f"batch_size is {batch_size}, but must be at least 1.")
        return self._handle().iter_rows(batch_size)

    def contains(self, ids: Numbers) -> np.ndarray:
        """Whether each of `ids` has a row."""
        return self._handle().contains(ids)

    def evict(
        self,
        *,
        unseen_for: int | None = None,
        seen_fewer_than: int | None = None,
        norm_below: float | None = None,
    ) -> int:
        """Makes a virtual table forget the keys that meet any of the conditions. Returns how many.

        It walks over the whole store. A key that comes back starts anew.

        Args:
            unseen_for: the key was in none of this many latest training batches.
            seen_fewer_than: training has seen it fewer times than this.
            norm_below: its row's Euclidean norm is less.
        """
        (handle := self._handle()).check_can_evict()
        limits = unseen_for, seen_fewer_than, norm_below
        if all(limit is None for limit in limits) or not all(x is None or x > 0 for x in limits):
            raise ValueError("evict needs a positive unseen_for, seen_fewer_than or norm_below.")
        return handle.evict(*limits)

    def flush(self) -> Flush | None:
        """Writes an offloaded table's changes to its store, so that they survive a crash."""
        return self._handle().flush()

    @property
    def last_flush(self) -> Flush | None:
        """The `number` of the store's latest flush, and how many training `batches` it followed."""
        return self._handle().last_flush

    def close(self, *, flush: bool = True) -> None:
        """Flushes an offloaded table and frees its store. It cannot be used afterwards."""
        self._handle().close(flush)

    def stats(self) -> dict[str, TierStats]:
        """Hits, misses and bytes of each tier: "device", and then "dram", "ssd" or "ps"."""
        return self._handle().stats()
