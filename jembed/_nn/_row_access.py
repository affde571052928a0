"""Reads and writes a table's rows by id, wherever they are stored."""

from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any, Self

import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jembed._ids._bags import Numbers
from jembed._kinds._kind import TableKind
from jembed._tables._readers import looking_up
from jembed.offload import Flush, TierStats


class RowAccess:
    """`read`, `write`, `flush` and the like, for whatever can say where its rows are.

    An offloaded table takes 64-bit keys for `ids`, and is used outside `jit`. If it is sharded over
    several processes, they all make the same calls.
    """

    def _kind(self) -> TableKind:
        raise NotImplementedError

    def _looking_up(self) -> AbstractContextManager[None]:
        """Within it, no other thread applies a delta to the table."""
        kind = self._kind()
        return looking_up(kind.variable, kind.key_index)

    def read(self, ids: Numbers) -> Array:
        """Reads rows by id, wherever the table is stored.

        The padding id's row, if it has one, is read like any other. A key that has no row in a
        virtual table gives zeros.

        Args:
            ids: Integers of any shape. An offloaded table takes any 64-bit keys.

        Returns:
            Array of shape `[*ids.shape, features]`, in the table's own dtype.

        Raises:
            IndexError: If a concrete id is out of range, unless `out_of_range` is "skip".
            TypeError: If an offloaded table is read under `jit`.

        Examples:
            >>> import jembed, numpy as np
            >>> from flax import nnx
            >>> rows = np.array([[1.0, 2.0], [3.0, 4.0], [5.0, 6.0]])
            >>> embed = jembed.Embed(3, 2, embedding_init=rows, rngs=nnx.Rngs(0))
            >>> embed.read([2, 0]).tolist()
            [[5.0, 6.0], [1.0, 2.0]]
        """
        with self._looking_up():
            return self._kind().read(ids)

    def write(self, ids: Numbers, rows: ArrayLike) -> None:
        """Sets rows by id, wherever the table is stored. The optimizer's state is not changed.

        A table of 4 MiB or more is written in place, as by a donated step. An array that was taken
        from `.embedding[...]` before is then no longer valid.

        Args:
            ids: Integers of any shape. If an id repeats, its last row counts. An offloaded table
                takes any 64-bit keys, and a virtual one gives a new key a row.
            rows: Array of shape `[*ids.shape, features]`, which is converted to the table's
                precision.

        Raises:
            IndexError: If a concrete id is out of range, unless `out_of_range` is "skip".
            ValueError: If `rows` has the wrong shape, or a quantized table cannot hold a concrete
                row. A traced one becomes NaN.
            TypeError: If the table is a frozen virtual table, or an offloaded table is written
                under `jit`.

        Examples:
            >>> import jembed, numpy as np
            >>> from flax import nnx
            >>> rows = np.array([[1.0, 2.0], [3.0, 4.0], [5.0, 6.0]])
            >>> embed = jembed.Embed(3, 2, embedding_init=rows, rngs=nnx.Rngs(0))
            >>> embed.write([0], [[9.0, 9.0]])
            >>> embed.read([2, 0]).tolist()
            [[5.0, 6.0], [9.0, 9.0]]
        """
        self._kind().write(ids, rows)

    def iter_rows(self, batch_size: int = 65536) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Iterates over all the rows of the table in batches, wherever it is stored.

        The rows come in the order of their ids. A virtual table yields the keys that this process
        stores, in any order.

        Args:
            batch_size: The most rows to yield at a time.

        Yields:
            Pairs `(ids, rows)` of NumPy arrays, of shapes `[n]` and `[n, features]`.

        Raises:
            ValueError: If `batch_size` is less than 1.

        Examples:
            >>> import jembed, numpy as np
            >>> from flax import nnx
            >>> rows = np.array([[1.0, 2.0], [3.0, 4.0], [5.0, 6.0]])
            >>> embed = jembed.Embed(3, 2, embedding_init=rows, rngs=nnx.Rngs(0))
            >>> [(ids.tolist(), rows.shape) for ids, rows in embed.iter_rows(batch_size=2)]
            [([0, 1], (2, 2)), ([2], (1, 2))]
        """
        if batch_size < 1:
            raise ValueError(f"batch_size is {batch_size}, but must be at least 1.")
        return self._kind().iter_rows(batch_size)

    def contains(self, ids: Numbers) -> np.ndarray:
        """Tells which ids have a row.

        In a virtual table, those are the keys that were trained or written and not evicted. In any
        other table, they are the ids in its range.

        Args:
            ids: Concrete 64-bit integers of any shape.

        Returns:
            A boolean NumPy array of the shape of `ids`.

        Raises:
            TypeError: If the ids are traced or are not integers.

        Examples:
            >>> import jembed
            >>> from flax import nnx
            >>> placement = jembed.Placement(memory=jembed.Offload("dram", cache_rows=8))
            >>> embed = jembed.Embed(None, 2, placement=placement, rngs=nnx.Rngs(0))
            >>> embed.write([2**60], [[1.0, 2.0]])
            >>> embed.contains([2**60, 7]).tolist()
            [True, False]
        """
        return self._kind().contains(ids)

    @property
    def num_keys(self) -> int:
        """How many keys have a row. In a table that is not virtual, that is `num_embeddings`.

        A key that `admit_after` has not admitted yet does not count.

        Examples:
            >>> import jembed
            >>> from flax import nnx
            >>> placement = jembed.Placement(memory=jembed.Offload("dram", cache_rows=8))
            >>> embed = jembed.Embed(None, 2, placement=placement, rngs=nnx.Rngs(0))
            >>> embed.write([2**60, 7], [[1.0, 2.0], [3.0, 4.0]])
            >>> embed.num_keys
            2
        """
        return self._kind().count_keys()

    def delete(self, keys: Numbers) -> int:
        """Makes a virtual table forget some keys, with their rows, optimizer state and counts.

        The next delta deletes them from the served copies. A key that comes back starts anew.

        Args:
            keys: Concrete 64-bit integers of any shape. They may repeat, or be unknown.

        Returns:
            How many distinct keys lost a row.

        Raises:
            TypeError: If the table is not virtual or is frozen, or the keys are not integers.

        Examples:
            >>> import jembed
            >>> from flax import nnx
            >>> placement = jembed.Placement(memory=jembed.Offload("dram", cache_rows=8))
            >>> embed = jembed.Embed(None, 2, placement=placement, rngs=nnx.Rngs(0))
            >>> embed.write([2**60, 7], [[1.0, 2.0], [3.0, 4.0]])
            >>> embed.delete([7, 8])
            1
            >>> embed.contains([2**60, 7]).tolist()
            [True, False]
        """
        (kind := self._kind()).check_can_evict()
        return kind.delete(keys)

    def evict(
        self,
        *,
        unseen_for: int | None = None,
        seen_fewer_than: int | None = None,
        norm_below: float | None = None,
    ) -> int:
        """Makes a virtual table forget the keys that meet any of the given conditions.

        It scans the whole store. A key that comes back later starts anew.

        Args:
            unseen_for: Evicts a key that was in none of this many latest training batches.
            seen_fewer_than: Evicts a key that training has seen fewer times than this.
            norm_below: Evicts a key whose row has a Euclidean norm of less than this.

        Returns:
            The number of keys that were evicted.

        Raises:
            TypeError: If the table is not virtual, or is frozen.
            ValueError: If no condition is given, or one is not positive.

        Examples:
            >>> import jembed
            >>> from flax import nnx
            >>> placement = jembed.Placement(memory=jembed.Offload("dram", cache_rows=8))
            >>> embed = jembed.Embed(None, 2, placement=placement, rngs=nnx.Rngs(0))
            >>> embed.write([2**60, 7], [[1.0, 2.0], [0.0, 0.01]])
            >>> embed.evict(norm_below=0.1)
            1
            >>> embed.contains([2**60, 7]).tolist()
            [True, False]
        """
        (kind := self._kind()).check_can_evict()
        limits = unseen_for, seen_fewer_than, norm_below
        if all(limit is None for limit in limits) or not all(x is None or x > 0 for x in limits):
            raise ValueError("evict needs a positive unseen_for, seen_fewer_than or norm_below.")
        return kind.evict(*limits)

    def flush(self) -> Flush | None:
        """Writes an offloaded table's changes to its store, so that they survive a crash.

        A table that is still open when the program ends normally is flushed then. The DRAM backend
        keeps nothing once the process ends, even after a flush.

        Returns:
            The new `last_flush`, or `None` for a table that is not offloaded.

        Raises:
            StoreError: If the store cannot be written.

        Examples:
            >>> import jembed
            >>> from flax import nnx
            >>> placement = jembed.Placement(memory=jembed.Offload("dram", cache_rows=8))
            >>> embed = jembed.Embed(None, 2, placement=placement, rngs=nnx.Rngs(0))
            >>> embed.flush()
            Flush(number=1, batches=0)
        """
        return self._kind().flush()

    @property
    def last_flush(self) -> Flush | None:
        """The latest `Flush` of an offloaded table's store, or `None` for any other table.

        It has the `number` of that flush, and how many training `batches` came before it.

        Examples:
            >>> import jembed
            >>> from flax import nnx
            >>> placement = jembed.Placement(memory=jembed.Offload("dram", cache_rows=8))
            >>> embed = jembed.Embed(None, 2, placement=placement, rngs=nnx.Rngs(0))
            >>> embed.last_flush
            Flush(number=0, batches=0)
        """
        return self._kind().last_flush

    def close(self, *, flush: bool = True) -> None:
        """Flushes an offloaded table and frees its store. The table cannot be used afterwards.

        Making a table on the same store reopens it. For a table that is not offloaded, this does
        nothing. A `with` block on the table closes it at its end, and so does the end of the
        program. After an exception, neither flushes. A table that a failed `restore` has left half
        changed is never flushed, so its store reopens at its last flush.

        Args:
            flush: Whether to flush first. With `False`, changes since the last flush may be lost.

        Raises:
            StoreError: If the store cannot be written.

        Examples:
            >>> import tempfile
            >>> import jembed
            >>> from flax import nnx
            >>> folder = tempfile.TemporaryDirectory()
            >>> memory = jembed.Offload("ssd", cache_rows=8, path=folder.name)
            >>> placement = jembed.Placement(memory=memory)
            >>> embed = jembed.Embed(None, 2, placement=placement, rngs=nnx.Rngs(0))
            >>> embed.write([7], [[1.0, 2.0]])
            >>> embed.close()
            >>> embed = jembed.Embed(None, 2, placement=placement, rngs=nnx.Rngs(0))
            >>> embed.read([7]).tolist()
            [[1.0, 2.0]]
            >>> embed.close()
            >>> folder.cleanup()
        """
        self._kind().close(flush)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: Any) -> None:
        self.close(flush=ends_normally(kind))

    def stats(self) -> dict[str, TierStats]:
        """Reports the cache hits, the cache misses and the bytes of each tier of the table.

        Returns:
            A dict of `TierStats` by tier: "device", and for an offloaded table also those of
            "dram", "ssd" and "ps" that it has. A table that is not offloaded reports only
            `bytes_held`.

        Examples:
            >>> import jembed
            >>> from flax import nnx
            >>> jembed.Embed(3, 2, rngs=nnx.Rngs(0)).stats()["device"].bytes_held
            24
        """
        return self._kind().stats()


def ends_normally(kind: type[BaseException] | None) -> bool:
    """Whether a `with` block that ends with this exception, if any, has not failed."""
    return kind is None or issubclass(kind, SystemExit | GeneratorExit)
