"""The host's side of an offloaded table."""

import atexit
import contextlib
import dataclasses
import os
import weakref
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, NoReturn

import jax
import numpy as np
from flax import nnx
from jax import Array

from jembed import _bad_ids
from jembed._first_values import Part
from jembed._kernel_types import IdPolicy
from jembed._keys import as_keys
from jembed._new_tables import make_tables
from jembed._placement import implementation_for, offload_of
from jembed._table import Table, on_device
from jembed._table_param import TableParam
from jembed.offload._cache import Cache, uninterrupted
from jembed.offload._device_cache import DeviceCache
from jembed.offload._first_values import FirstValues
from jembed.offload._format import HEADER_BYTES, Block, RecordFormat, StateColumn, header_of
from jembed.offload._native import ABSENT, distinct
from jembed.offload._peers import Peers
from jembed.offload._store import Records, StoreError, TierStats, rows_per_block
from jembed.offload._table_store import Flush, Identity, TableStore
from jembed.offload._trainer import Trainer
from jembed.sharding._mapping import is_tracing
from jembed.sharding._sharded_table import stored_array


class Progress(NamedTuple):
    batches: int
    seed: tuple[int, ...] | None


def new_cache(
    table: Table, key: Array, name: str | None, label: str, **metadata: Any
) -> TableParam:
    """The cache of a new offloaded table. The table itself is its metadata `offloaded`."""
    offloaded = OffloadedTable(table, key, name, label)
    param = TableParam(offloaded.empty_cache(), offloaded=offloaded, **metadata)
    if not is_tracing((key, param.get_raw_value())):
        offloaded.use(param).cache  # noqa: B018 A store that cannot be opened is reported at once.
    return param


class OffloadedTable:
    """It is static, and so the same object in every copy of its model, inside `jit` too."""

    def __init__(self, table: Table, key: Array, name: str | None, label: str) -> None:
        options = offload_of(table.placement)
        assert options is not None
        self.options, self.name, self.label = options, name, label
        self.num_embeddings, self.features = table.num_embeddings, table.features
        self.dtype = jax.dtypes.canonicalize_dtype(table.param_dtype)
        self.padding_id, self.out_of_range = table.padding_id, table.out_of_range
        self.batches_yielded: int | None = None
        """By the latest `prefetch` that trained it."""
        self._cache_table = on_device(table)
        self._first_values = FirstValues(table, key, label)
        self._param: Any = None
        self._trainer: Trainer | None = None
        self._cache: Cache | None = None
        self._is_closed = False
        self._flushed: Any = None
        """A weak reference to the cache's array, if there has been no change since a flush."""

    def __repr__(self) -> str:
        return f"<{self.label}, in {self.options}>"

    def __reduce__(self) -> NoReturn:
        raise TypeError(f"{self.label} is offloaded, so it cannot be copied. Use jembed.save.")

    def empty_cache(self) -> Any:
        table = self._cache_table
        part = Part(table._device_rows, table.embedding_init, jax.random.key(0))
        return make_tables([(self.label, part, table.placement)], self.features, self.dtype)

    # Which variables are the cache

    def use(self, param: nnx.Variable) -> "OffloadedTable":
        """Takes the cache to be this variable, which `nnx.merge` may have made anew."""
        array = stored_array(param.get_raw_value())
        if is_tracing(array):
            raise TypeError(f"the rows of {self.label} are on the host. Do this outside jit.")
        if self._param is not None and self._cache is not None and len(self._cache.map):
            self._check_succeeds(param, self._param, "model")
        self._param = param
        if self._cache is not None:
            self._cache.device.param = param
        return self

    def _check_succeeds(self, new: nnx.Variable, old: nnx.Variable, what: str) -> None:
        before, after = (stored_array(variable.get_raw_value()) for variable in (old, new))
        if before is not after and not before.is_deleted():
            raise ValueError(
                f"there are two copies of the {what} with different caches of {self.label}, but"
                " only one store. Keep one: pass it to nnx.jit, or change it with nnx.update."
            )

    def use_trainer(self, trainer: Trainer) -> None:
        """Takes the state of the cached rows to be in this optimizer."""
        old, cache = self._trainer, self._opened()
        if old is not None and old.identity is trainer.identity:
            for variables in zip(trainer.state, old.state, strict=True) if len(cache.map) else ():
                self._check_succeeds(*variables, "optimizer")
        else:
            cache.store.check_training(trainer.training)
            if cache.map.is_changed.any():
                self.cache.write_all_back()
            cache.forget_all()
            trainer.make_real(self._param.get_raw_value())
        self._trainer, cache.format = trainer, cache.store.format_with(trainer.training)
        cache.device = dataclasses.replace(
            cache.device, format=cache.format, state=trainer.state, tags=trainer.tags
        )

    def start_training(self) -> None:
        assert self._trainer is not None
        self._flushed = None
        self.cache.store.note_training(self._trainer.training)

    @property
    def cache(self) -> Cache:
        cache = self._opened()
        if any(array.is_deleted() for array in cache.device.arrays):
            raise RuntimeError(
                f"the cache of {self.label} was donated to a step, whose results have not been put"
                " back. Compile the step with nnx.jit, or call nnx.update on the model and the"
                " optimizer after it. If the step failed, restore a checkpoint into a new model."
            )
        return cache

    def _opened(self) -> Cache:
        if self._is_closed:
            raise ValueError(f"{self.label} is closed. Make the model again to reopen its store.")
        if self._cache is None:
            if not isinstance(stored_array(self._param.get_raw_value()), Array):  # from eval_shape
                self._param.set_value(self.empty_cache())
            self._cache = self._open()
            _open_tables[self] = os.getpid()
            self._note_flushed()
        return self._cache

    def _open(self) -> Cache:
        array, peers = stored_array(self._param.get_raw_value()), Peers()
        if not array.is_fully_addressable:
            peers = Peers(jax.process_index(), jax.process_count())
            if len({device.process_index for device in array.sharding.device_set}) < peers.count:
                raise ValueError(f"{self.label} is offloaded, so its mesh must span all processes.")
        identity = Identity(self.features, self.dtype.name, self.num_embeddings, peers.count)
        jax.effects_barrier()  # Under jit, the seed comes by a callback.
        first = self._first_values
        store = TableStore(self.options, self.name, self.label, identity, peers, first.seed)
        first.seed = store.seed
        implementation = implementation_for(self._cache_table.placement)
        device = DeviceCache(
            self._param, RecordFormat(self.features, self.dtype.name), implementation
        )
        return Cache(self._cache_table._device_rows, self.options, device, store, first)

    # Rows by key

    def usable(self, keys: np.ndarray, offsets: np.ndarray | None, padding_id: Any) -> Any:
        """Which of the keys in use stand for a row, or None for all. Raises for a bad one."""
        if offsets is not None:
            _bad_ids.check_concrete_offsets(offsets, keys.size, IdPolicy(0, table_name=self.label))
        used = keys.reshape(-1) if offsets is None else keys[: offsets[-1]]
        padding_id = None if padding_id is None else int(as_keys(padding_id))
        mask = None if padding_id is None else used != padding_id
        size = self.num_embeddings
        if size is not None and used.size and (used.min() < 0 or used.max() >= size):
            if self.out_of_range != "skip":
                policy = IdPolicy(size, padding_id, table_name=self.label)
                _bad_ids.check_concrete(keys, offsets, policy)
            mask = (used >= 0) & (used < size) & (True if mask is None else mask)
        return mask

    def _checked(self, ids: Any) -> tuple[np.ndarray, Any]:
        """The keys, and what selects the usable ones. A padding id that is a row counts as one."""
        keys, padding_id, size = as_keys(ids), self.padding_id, self.num_embeddings
        is_row = size is None or (padding_id is not None and 0 <= padding_id < size)
        mask = self.usable(keys, None, None if is_row else padding_id)
        return keys, slice(None) if mask is None else mask

    def read_block(self, keys: Any) -> Block:
        """Any keys' records. Where a row is missing, a table that is not virtual has its first."""
        found, cache = distinct(as_keys(keys)), self.cache
        block = cache.format.to_block(cache.get(found.keys).take(found.numbers))
        assert block.has_row is not None
        if self.num_embeddings is not None and (new := block.keys[~block.has_row]).size:
            block.rows[~block.has_row] = _on_host(self._first_values.rows(new))[: new.size]
            block.has_row[...] = True
        return block

    def read(self, ids: Any) -> np.ndarray:
        keys, usable = self._checked(ids)
        rows = np.zeros((keys.size, self.features), self.dtype)
        rows[usable] = self.read_block(keys.reshape(-1)[usable]).rows
        return rows.reshape(*keys.shape, self.features)

    def contains(self, ids: Any) -> np.ndarray:
        keys = as_keys(ids)
        if self.num_embeddings is not None:
            return (keys >= 0) & (keys < self.num_embeddings)
        found = distinct(keys)
        return (self.cache.get(found.keys).lengths > HEADER_BYTES)[found.numbers].reshape(
            keys.shape
        )

    def write(self, ids: Any, rows: Any) -> None:
        (keys, usable), rows, cache = self._checked(ids), np.asarray(rows), self.cache
        if rows.shape != (*keys.shape, self.features):
            raise ValueError(
                f"rows has the shape {rows.shape}, but ids of the shape {keys.shape} in"
                f" {self.label} need {(*keys.shape, self.features)}."
            )
        keys, rows = keys.reshape(-1)[usable], rows.reshape(-1, self.features)[usable]
        rows, step = rows.astype(self.dtype, copy=False), rows_per_block(cache.format.width)
        self._flushed = None
        for start in range(0, keys.size, step):
            found = distinct(keys[start : start + step])
            records = cache.get(found.keys)
            # Of equal indices, NumPy assigns the last.
            cache.format.column(records, 0)[found.numbers] = rows[start : start + step]
            header_of(records)[records.lengths == 0, 1] = cache.store.batches % 2**32
            np.maximum(records.lengths, cache.format.row_end, out=records.lengths)
            cache.put(records)

    def remove(self, ids: Any) -> None:
        keys, cache = distinct(as_keys(ids)).keys, self.cache
        self._flushed = None
        with uninterrupted():
            cache.delete_stored(keys[cache.store.peers.own(keys)])
            cache.forget(keys)
        cache.store.call(lambda _: None)

    # The whole table

    def _scan(self, width: int, block_rows: int) -> Iterator[Records]:
        self.cache.write_all_back()
        scan = self.cache.store.call(lambda store: store.scan(width, block_rows))
        return iter(lambda: self._opened().store.queue.call(lambda _: next(scan, None)), None)

    def blocks(self, block_rows: int | None = None) -> Iterator[Block]:
        """What this process stores."""
        stored = self.cache.format
        return map(
            stored.to_block, self._scan(stored.width, block_rows or rows_per_block(stored.width))
        )

    def iter_rows(self, batch_size: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        if (size := self.num_embeddings) is not None:
            for start in range(0, size, batch_size):
                keys = np.arange(start, min(start + batch_size, size))
                yield keys, self.read_block(keys).rows
            return
        stored = self.cache.format
        for records in self._scan(stored.row_end, batch_size):
            if (records := records.take(records.lengths > HEADER_BYTES)).size:
                yield records.keys, stored.column(records, 0).copy()

    def evict(
        self, unseen_for: int | None, fewer_than: int | None, norm_below: float | None
    ) -> int:
        cache, stored = self.cache, self.cache.format
        width = HEADER_BYTES if norm_below is None else stored.row_end
        scan, now = self._scan(width, rows_per_block(stored.width)), cache.store.batches % 2**32
        cached, count, self._flushed = [np.zeros(0, np.int64)], 0, None

        def evict_own() -> None:
            nonlocal count
            for records in scan:
                counts, last_seen = header_of(records).T
                goes = np.zeros(records.size, bool)
                if unseen_for is not None:
                    goes |= (np.uint32(now) - last_seen).view(np.int32) >= unseen_for
                if fewer_than is not None:
                    goes |= counts < fewer_than
                if norm_below is not None:
                    has_row = records.lengths > HEADER_BYTES
                    rows = stored.column(records, 0)[has_row].astype(np.float64)
                    goes[has_row] |= np.linalg.norm(rows, axis=1) < norm_below
                keys = records.keys[goes]
                cached.append(keys[cache.map.find(keys) != ABSENT])
                cache.delete_stored(keys)
                count += keys.size

        try:
            cache.store.peers.together(evict_own)
        finally:
            cache.forget(np.concatenate(cache.store.peers.share(np.concatenate(cached))))
        return int(cache.store.peers.numbers(count).sum())

    def replace(self, blocks: Iterable[Block], progress: Progress | None = None) -> None:
        """Makes these the table's only records. Each process keeps the keys that are its own."""
        cache, trainer = self.cache, self._trainer
        store, self._flushed = cache.store, None
        store.peers.together(store.queue.clear)
        cache.forget_all()
        store.training, store.batches = None, 0 if progress is None else progress.batches
        if progress is not None and progress.seed is not None:
            store.seed = self._first_values.seed = tuple(progress.seed)
        cache.format = store.format_with(trainer.training if trainer else None)
        if trainer is not None:
            store.note_training(trainer.training)

        def put_own() -> None:
            for block in blocks:
                own = cache.format.from_block(block).take(store.peers.own(np.asarray(block.keys)))
                store.queue.call(lambda _: None)  # So one block is written while the next is read.
                store.queue.write(own.keys, lambda own=own: own)  # type: ignore[misc]

        store.peers.together(put_own)
        self.flush()

    @property
    def part(self) -> int:
        return self._opened().store.peers.index

    @property
    def num_parts(self) -> int:
        return self._opened().store.peers.count

    @property
    def state_columns(self) -> tuple[StateColumn, ...]:
        return self._opened().format.state

    def progress(self) -> Progress:
        return Progress(self._opened().store.batches, self._first_values.seed)

    def stats(self) -> dict[str, TierStats]:
        cache = self.cache
        held = sum(array.nbytes for array in cache.device.arrays)
        device = dataclasses.replace(cache.stats, bytes_held=held)
        return {"device": device} | cache.store.queue.call(lambda store: store.stats())

    # Flushing and closing

    @property
    def last_flush(self) -> Flush:
        return (self._cache or self._opened()).store.last_flush

    def flush(self) -> Flush:
        self.cache.write_all_back()
        flush = self.cache.store.flush()
        self._note_flushed()
        return flush

    def _note_flushed(self) -> None:
        self._flushed = weakref.ref(stored_array(self._param.get_raw_value()))

    def _is_flushed(self) -> bool:
        if self._flushed is None or self._cache is None:
            return False
        # Rows that are still marked belong to a held batch, whose step would replace the array.
        is_same = self._flushed() is stored_array(self._param.get_raw_value())
        return is_same or not self._cache.map.is_changed.any()

    def close(self, flush: bool = True) -> None:
        if self._cache is not None and not self._is_closed:
            is_kept = self.options.path is not None or self.options.url is not None
            is_flushed = self._is_flushed()
            if flush and is_kept and not self._cache.store.peers.numbers(is_flushed).all():
                self.flush()
                is_flushed = True
            self._is_closed = True
            self._cache.forget_all()
            self._cache.store.queue.close(is_flushed=is_flushed)
        self._is_closed = True


def _on_host(rows: Any) -> np.ndarray:
    return np.asarray(rows.addressable_data(0) if isinstance(rows, Array) else rows)


_open_tables: "weakref.WeakKeyDictionary[OffloadedTable, int]" = weakref.WeakKeyDictionary()


@atexit.register
def _close_at_exit() -> None:
    """It does not flush: the program may have failed, and other processes may be gone."""
    for table, owner in list(_open_tables.items()):
        if owner == os.getpid():
            with contextlib.suppress(StoreError):
                table.close(flush=False)
