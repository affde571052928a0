"""Reads and writes a table's rows by id, wherever they are stored."""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jembed import _lookups
from jembed._bad_ids import screen, sift
from jembed._bags import Numbers
from jembed._implementations import Implementation
from jembed._inputs import namespace
from jembed._interrupts import uninterrupted
from jembed._kernel_types import NO_ROW, IdPolicy, Window
from jembed._keys import as_keys
from jembed._quantized import array_of, is_quantized
from jembed._split_keys import KeyIndex, contents_of, find_keys
from jembed._table_param import TableParam, offloaded_of
from jembed._update_primitives import set_rows
from jembed._varying import vary_alike
from jembed._warnings import LARGE_TABLE_BYTES
from jembed.offload._store import TierStats
from jembed.offload._table_store import Flush
from jembed.sharding._mapping import everywhere, to_host
from jembed.sharding._rows import exact, on_own_rows
from jembed.sharding._sharded_table import as_found, is_sharded, stored_array


class Location(NamedTuple):
    param: TableParam
    window: Window
    policy: IdPolicy
    implementation: Implementation | None


class RowAccess:
    """`read`, `write`, `flush` and the like, for whatever can say where its rows are.

    An offloaded table takes 64-bit keys for `ids`, and is used outside `jit`. If it is sharded over
    several processes, they all make the same calls.
    """

    def _location(self) -> Location:
        raise NotImplementedError

    def _parameter(self) -> TableParam:
        raise NotImplementedError

    def _key_index(self) -> KeyIndex | None:
        """That of a frozen virtual table."""
        raise NotImplementedError

    def _refuse_keyed(self, action: str) -> None:
        if self._key_index() is not None:
            name = self._location().policy.table_name
            raise TypeError(f"{name} is virtual and frozen, so it cannot {action}.")

    def _offloaded_table(self) -> Any:
        table = offloaded_of(param := self._parameter())
        return table and table.use(param)

    def read(self, ids: Numbers) -> Array:
        """The stored rows of `ids`, as [*ids.shape, features], in the table's own dtype.

        The padding id's row, if it has one, is read like any other. A key that has no row in a
        virtual table gives zeros.
        """
        if offloaded := self._offloaded_table():
            return jnp.asarray(offloaded.read(ids))
        if (index := self._key_index()) is not None:
            ids = find_keys(index, ids)
        param, window, policy, implementation = self._location()
        rows, shape = _stored_rows(ids, window, policy)
        table = param.get_value()
        table = exact(table) if is_sharded(table) else table
        everything = IdPolicy(table.shape[0], NO_ROW)
        return _lookups.look_up(table, rows.reshape(shape), everything, None, implementation)

    def write(self, ids: Numbers, rows: ArrayLike) -> None:
        """Sets the rows of `ids`; of equal ids the last one counts. Optimizer state is not changed.

        A table of 4 MiB or more is written in place, as by a donated step: an array that was taken
        from `.embedding[...]` before is then no longer valid.
        """
        if offloaded := self._offloaded_table():
            return offloaded.write(ids, rows)
        self._refuse_keyed("be written to. jembed.apply_delta changes it")
        param, window, policy, implementation = self._location()
        targets, shape = _stored_rows(ids, window, policy)
        table, values = param.get_value(), jnp.asarray(rows)
        if values.shape != (*shape, table.shape[1]):
            raise ValueError(
                f"rows has the shape {values.shape}, but ids of the shape {shape} in"
                f" {policy.table_name} need {(*shape, table.shape[1])}."
            )
        if targets.size:
            is_large = math.prod(table.shape) * table.dtype.itemsize >= LARGE_TABLE_BYTES
            write = _write_in_place if is_large else _write_in_copy
            with uninterrupted():
                param.set_value(write(table, targets, values, implementation))

    def iter_rows(self, batch_size: int = 65536) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yields `(ids, rows)` as NumPy arrays, at most `batch_size` rows at a time, in order.

        A virtual table yields the keys that this process stores, in any order.
        """
        if batch_size < 1:
            raise ValueError(f"batch_size is {batch_size}, but must be at least 1.")
        if offloaded := self._offloaded_table():
            return offloaded.iter_rows(batch_size)

        def batches() -> Iterator[tuple[np.ndarray, np.ndarray]]:
            keys = None if (index := self._key_index()) is None else contents_of(index)[0]
            num_rows = self._location().window.num_rows if keys is None else keys.size
            for start in range(0, num_rows, batch_size):
                ids = np.arange(start, min(start + batch_size, num_rows))
                ids = ids if keys is None else keys[ids]
                yield ids, to_host(self.read(ids))

        return batches()

    def contains(self, ids: Numbers) -> np.ndarray:
        """Whether each of `ids` has a row."""
        if offloaded := self._offloaded_table():
            return offloaded.contains(ids)
        if (index := self._key_index()) is not None:
            return np.asarray(find_keys(index, ids)) != NO_ROW
        keys = as_keys(ids)
        return (keys >= 0) & (keys < self._location().window.num_rows)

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
        self._refuse_keyed("evict. jembed.apply_delta changes it")
        table = self._offloaded_table()
        if table is None or table.num_embeddings is not None:
            raise TypeError(
                f"{self._location().policy.table_name} has a row for every id, so none can be"
                " evicted. That is for tables with num_embeddings=None."
            )
        limits = [unseen_for, seen_fewer_than, norm_below]
        if all(limit is None for limit in limits) or not all(x is None or x > 0 for x in limits):
            raise ValueError("evict needs a positive unseen_for, seen_fewer_than or norm_below.")
        return table.evict(*limits)

    def flush(self) -> Flush | None:
        """Writes an offloaded table's changes to its store, so that they survive a crash."""
        return table.flush() if (table := self._offloaded_table()) else None

    @property
    def last_flush(self) -> Flush | None:
        """The `number` of the store's latest flush, and how many training `batches` it followed."""
        return table.last_flush if (table := self._offloaded_table()) else None

    def close(self, *, flush: bool = True) -> None:
        """Flushes an offloaded table and frees its store. It cannot be used afterwards."""
        if table := self._offloaded_table():
            table.close(flush)

    def stats(self) -> dict[str, TierStats]:
        """Hits, misses and bytes of each tier: "device", and then "dram", "ssd" or "ps"."""
        if offloaded := self._offloaded_table():
            return offloaded.stats()
        param, window, *_ = self._location()
        array = array_of(stored_array(param.get_value()))
        row_bytes = array.shape[1] * array.dtype.itemsize
        return {"device": TierStats(bytes_held=window.num_rows * row_bytes)}


def _stored_rows(ids: Any, window: Window, policy: IdPolicy) -> tuple[Any, tuple[int, ...]]:
    """Where in the parameter each id's row is, or NO_ROW; and the shape of `ids`."""
    if policy.padding_id is not None and 0 <= policy.padding_id < policy.num_rows:
        policy = dataclasses.replace(policy, padding_id=None)
    ids, policy = _lookups.as_ids(ids, policy)
    policy = _lookups.check_if_concrete(ids, None, policy)
    if ids.size == 0:
        return jnp.zeros(0, np.int32), ids.shape
    xp, flat = namespace(ids), everywhere(ids).reshape(-1)
    rows = (
        screen(flat, None, policy)[0] if xp is jnp else sift(np, np.asarray(flat), None, policy)[0]
    )
    return xp.where(rows == NO_ROW, NO_ROW, rows + window.first_row), ids.shape


def _write(table: Any, rows: Array, values: Array, implementation: Implementation | None) -> Any:
    def set_last(array: Array, rows: Array, values: Array) -> Array:
        rows, order = lax.sort(vary_alike((rows, lax.iota(np.int32, rows.size))), num_keys=1)
        rows = jnp.where(jnp.append(rows[:-1] != rows[1:], True), rows, NO_ROW)
        return jax.tree.map(
            lambda a: set_rows(a, rows, values[order].astype(a.dtype), implementation), array
        )

    values = everywhere(values).reshape(-1, table.shape[1])
    if is_quantized(stored := stored_array(table)):
        values = stored._encode(values)
    if not is_sharded(found := as_found(table)):
        return set_last(table, rows, values)
    written = on_own_rows(set_last, found, rows, values)
    return written if is_sharded(table) else written._stored


_write_in_copy = jax.jit(_write, static_argnums=3)
_write_in_place = jax.jit(_write, static_argnums=3, donate_argnums=0)
