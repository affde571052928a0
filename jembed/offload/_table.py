"""The host's side of an offloaded table."""

import atexit
import contextlib
import dataclasses
import functools
import os
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, NoReturn, TypeVar

import jax
import numpy as np
from flax import nnx
from jax import Array

from jembed import _bad_ids
from jembed._first_values import Part
from jembed._interrupts import uninterrupted
from jembed._kernel_types import IdPolicy
from jembed._keys import as_keys
from jembed._new_tables import make_tables
from jembed._placement import implementation_for, offload_of
from jembed._table import Table, on_device
from jembed._table_param import TableParam, new_param
from jembed.offload._cache import Cache
from jembed.offload._device_cache import DeviceCache
from jembed.offload._first_values import FirstValues
from jembed.offload._format import HEADER_BYTES, Block, RecordFormat, StateColumn, header_of
from jembed.offload._native import ABSENT, KeyIndex, distinct
from jembed.offload._peers import Peers
from jembed.offload._queue import ReadAhead
from jembed.offload._state_owner import StateOwner
from jembed.offload._store import Records, StoreError, TierStats, rows_per_block
from jembed.offload._table_store import Flush, Identity, TableStore
from jembed.offload._trainer import Trainer
from jembed.sharding._mapping import is_tracing
from jembed.sharding._sharded_table import stored_array

Method = TypeVar("Method", bound=Callable[..., Any])


def _locked(method: Method) -> Method:
    @functools.wraps(method)
    def locked(self: "OffloadedTable", *arguments: Any, **options: Any) -> Any:
        with self.lock:
            return method(self, *arguments, **options)

    return locked  # type: ignore[return-value]


class Progress(NamedTuple):
    batches: int
    seed: tuple[int, ...] | None


def new_cache(
    table: Table, key: Array, name: str | None, label: str, **metadata: Any
) -> TableParam:
    """The cache of a new offloaded table. The table itself is its metadata `offloaded`."""
    offloaded = OffloadedTable(table, key, name, label)
    param = new_param(offloaded.empty_cache(), offloaded=offloaded, **metadata)
    if not is_tracing((key, param.get_raw_value())):
        offloaded.use(param)._opened(is_new=True)  # A store that cannot be opened is reported now.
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
        """The latest that it was given. The device's cache is its only once it has trained."""
        self._attached: Trainer | None = None
        self._state_owner = StateOwner(label)
        self.lock = threading.RLock()
        self._threads = {threading.current_thread()}
        self._cache: Cache | None = None
        self._is_closed = False
        self._edits = 0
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

    @_locked
    def use(self, param: nnx.Variable) -> "OffloadedTable":
        """Takes the cache to be this variable, which `nnx.merge` may have made anew."""
        array = stored_array(param.get_raw_value())
        if is_tracing(array):
            raise TypeError(f"the rows of {self.label} are on the host. Do this outside jit.")
        if param is self._param:
            return self
        if self._cache is not None:
            if len(self._cache.map):
                self._check_succeeds(param, self._param, "model")
            else:
                self.check_new_cache(self._param, param.get_raw_value())
            self._cache.device.param = param
        self._param = param
        return self

    def check_new_cache(self, param: nnx.Variable, value: Any) -> None:
        """Refuses rows that no step made, such as Orbax's: nothing says whose they are."""
        if param is not self._param or self._cache is None or self._is_closed:
            return
        old, new = stored_array(param.get_raw_value()), stored_array(value)
        if old is new or is_tracing((old, new)) or not isinstance(new, Array | np.ndarray):
            return
        if not isinstance(old, Array) or old.is_deleted():
            return
        with self.lock:
            cache = self._cache
            fixed = cache.map.is_taken | self._is_untouched()
            fixed[cache.leases.in_training_at_last_swap()] = False
            if fixed.any() and cache.device.changed_slots(value, np.flatnonzero(fixed)).size:
                self._refuse_new_cache()

    def _is_untouched(self) -> bool:
        return self._flushed is not None and not self.last_flush.number

    def _refuse_new_cache(self) -> NoReturn:
        raise ValueError(
            f"{self.label} is offloaded, so its parameter is only a cache, and cannot be given"
            " other rows. A checkpoint of nnx.state(model) lacks the table: save and restore it"
            " with jembed.save and jembed.restore. To set rows, use its `write`."
        )

    @_locked
    def note_thread(self) -> bool:
        """Whether other threads use the table too, so that they may be reading its cache."""
        self._threads = {t for t in self._threads if t.is_alive()} | {threading.current_thread()}
        return len(self._threads) > 1 and self.num_parts == 1

    def _check_succeeds(self, new: nnx.Variable, old: nnx.Variable, what: str) -> None:
        before, after = (stored_array(variable.get_raw_value()) for variable in (old, new))
        if before is not after and not before.is_deleted():
            raise ValueError(
                f"there are two copies of the {what} with different caches of {self.label}, but"
                " only one store. Keep one: pass it to nnx.jit, or change it with nnx.update."
            )

    @_locked
    def use_trainer(self, trainer: Trainer) -> None:
        """Takes the state of the cached rows to be in this optimizer, if it is their owner."""
        if self._state_owner.is_another_than(trainer):
            trainer.make_real(self._param.get_raw_value())
        else:
            self._attach(trainer)
        self._trainer = trainer

    def _attach(self, trainer: Trainer) -> None:
        old, cache = self._attached, self._opened()
        if old is not None and old.identity is trainer.identity:
            for variables in zip(trainer.state, old.state, strict=True) if len(cache.map) else ():
                self._check_succeeds(*variables, "optimizer")
        else:
            cache.store.check_training(trainer.training)
            if cache.map.is_changed.any():
                self.cache.write_all_back()
            cache.forget_all()
            trainer.make_real(self._param.get_raw_value())
        self._attached, cache.format = trainer, cache.store.format_with(trainer.training)
        cache.device = dataclasses.replace(
            cache.device, format=cache.format, state=trainer.state, tags=trainer.tags
        )

    def start_training(self, trainer: Trainer) -> None:
        if self._trainer is not trainer:  # Another call may have had other variables.
            self.use_trainer(trainer)
        self._flushed = None
        if self._state_owner.is_another_than(trainer):
            self._state_owner.check_has_state(trainer)
            with uninterrupted(may_hang=True):
                self._drop_state()
                self._attach(trainer)
                self._state_owner.pass_to(trainer)
        self._state_owner.pass_to(trainer)
        self.cache.store.note_training(trainer.training)

    def _drop_state(self) -> None:
        cache, stored = self.cache, self.cache.format
        if stored.state:
            scan = self._scan(stored.row_end, rows_per_block(stored.width))
            cache.store.peers.together(lambda: self._put_all(scan))
            cache.store.call(lambda _: None)
        else:
            cache.write_all_back()
        cache.forget_all()
        cache.store.training = None

    def _put_all(self, blocks: Iterable[Records]) -> None:
        queue = self.cache.store.queue
        for records in blocks:
            queue.call(lambda _: None)  # So one block is written while the next is read.
            queue.write(records.keys, lambda records=records: records)  # type: ignore[misc]

    @property
    def cache(self) -> Cache:
        cache = self._opened()
        if self.is_donated():
            raise RuntimeError(
                f"the cache of {self.label} was donated to a step, whose results have not been put"
                " back. Compile the step with nnx.jit, or call nnx.update on the model and the"
                " optimizer after it. If the step failed, restore a checkpoint into a new model."
            )
        return cache

    def is_donated(self) -> bool:
        return self._cache is not None and any(a.is_deleted() for a in self._cache.device.arrays)

    def _opened(self, is_new: bool = False) -> Cache:
        if self._is_closed:
            raise ValueError(f"{self.label} is closed. Make the model again to reopen its store.")
        if self._cache is None:
            array = stored_array(self._param.get_raw_value())
            has_rows = not is_new and isinstance(array, Array | np.ndarray) and bool(array.any())
            if not isinstance(array, Array):  # from eval_shape
                self._param.set_value(self.empty_cache())
            self._cache = self._open()
            _open_tables[self] = os.getpid()
            self._note_flushed()
            if has_rows and self._is_untouched():
                self.close(flush=False)
                self._refuse_new_cache()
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

    @_locked
    def read_block(self, keys: Any, ahead: ReadAhead | None = None) -> Block:
        """Any keys' records. Where a row is missing, a table that is not virtual has its first."""
        found, cache = distinct(as_keys(keys)), self.cache
        block = self._to_block(cache.get(found.keys, ahead).take(found.numbers))
        assert block.has_row is not None
        if self.num_embeddings is not None and (new := block.keys[~block.has_row]).size:
            block.rows[~block.has_row] = _on_host(self._first_values.rows(new))[: new.size]
            block.has_row[...] = True
        return block

    def _to_block(self, records: Records) -> Block:
        """With the state that the latest optimizer has for them."""
        block = self.cache.format.to_block(records)
        if not self._state_owner.is_another_than(self._trainer):
            return block
        columns = self._trainer.training.state  # type: ignore[union-attr]
        first = {c.name: np.full((records.size, *c.shape), c.first_value, c.dtype) for c in columns}
        return block._replace(state=first)

    def read(self, ids: Any) -> np.ndarray:
        keys, usable = self._checked(ids)
        rows = np.zeros((keys.size, self.features), self.dtype)
        rows[usable] = self.read_block(keys.reshape(-1)[usable]).rows
        return rows.reshape(*keys.shape, self.features)

    @_locked
    def contains(self, ids: Any) -> np.ndarray:
        keys = as_keys(ids)
        if self.num_embeddings is not None:
            return (keys >= 0) & (keys < self.num_embeddings)
        found = distinct(keys)
        return (self.cache.get(found.keys).lengths > HEADER_BYTES)[found.numbers].reshape(
            keys.shape
        )

    @_locked
    def write(self, ids: Any, rows: Any) -> None:
        (keys, usable), rows, cache = self._checked(ids), np.asarray(rows), self.cache
        if rows.shape != (*keys.shape, self.features):
            raise ValueError(
                f"rows has the shape {rows.shape}, but ids of the shape {keys.shape} in"
                f" {self.label} need {(*keys.shape, self.features)}."
            )
        keys, rows = keys.reshape(-1)[usable], rows.reshape(-1, self.features)[usable]
        rows, step = rows.astype(self.dtype, copy=False), rows_per_block(cache.format.width)
        self._flushed, self._edits = None, self._edits + 1
        for start in range(0, keys.size, step):
            found = distinct(keys[start : start + step])
            records = cache.get(found.keys)
            # Of equal indices, NumPy assigns the last.
            cache.format.column(records, 0)[found.numbers] = rows[start : start + step]
            header_of(records)[records.lengths == 0, 1] = cache.store.batches % 2**32
            np.maximum(records.lengths, cache.format.row_end, out=records.lengths)
            cache.put(records, self.note_thread())

    @_locked
    def remove(self, ids: Any) -> None:
        keys, cache = distinct(as_keys(ids)).keys, self.cache
        self._flushed, self._edits = None, self._edits + 1
        with uninterrupted():
            cache.delete_stored(keys[cache.store.peers.own(keys)])
            cache.forget(keys)
        cache.store.call(lambda _: None)

    # The whole table

    @_locked
    def _scan(self, width: int, block_rows: int) -> Iterator[Records]:
        self.cache.write_all_back()
        scan = self.cache.store.call(lambda store: store.scan(width, block_rows))
        return iter(lambda: self._opened().store.queue.call(lambda _: next(scan, None)), None)

    def blocks(self, block_rows: int | None = None) -> Iterator[Block]:
        """What this process stores."""
        stored = self.cache.format
        scan = self._scan(stored.width, block_rows or rows_per_block(stored.width))
        return map(self._to_block, scan)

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

    @_locked
    def evict(
        self, unseen_for: int | None, fewer_than: int | None, norm_below: float | None
    ) -> int:
        cache, stored = self.cache, self.cache.format
        width = HEADER_BYTES if norm_below is None else stored.row_end
        with cache.store.queue.making_room():
            scan, now = self._scan(width, rows_per_block(stored.width)), cache.store.batches % 2**32
        cached, count, self._flushed = [np.zeros(0, np.int64)], 0, None
        self._edits += 1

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

    @_locked
    def replace(
        self, blocks: Iterable[Block], progress: Progress | None = None, *, has_state: bool
    ) -> None:
        """Makes these the table's only rows. Each process keeps the keys that are its own.

        Without `has_state`, an optimizer that has trained the table keeps its state.
        """
        cache, trainer = self.cache, self._trainer
        store, self._flushed = cache.store, None
        keeps_state = not has_state and self._state_owner.exists and bool(cache.format.state)
        if keeps_state:
            cache.write_all_back()
        else:
            store.peers.together(store.queue.clear)
        cache.forget_all()
        store.batches = 0 if progress is None else progress.batches
        if progress is not None and progress.seed is not None:
            store.seed = self._first_values.seed = tuple(progress.seed)
        if not keeps_state:
            store.training = None
            if has_state and trainer is not None:
                self._attach(trainer)
                self._state_owner.pass_to(trainer)
            training = None if self._attached is None else self._attached.training
            cache.format = store.format_with(training)
            if training is not None and self._state_owner.exists:
                store.note_training(training)

        own = (cache.format.from_block(b).take(store.peers.own(np.asarray(b.keys))) for b in blocks)
        store.peers.together(lambda: self._put_all(self._with_state(own) if keeps_state else own))
        self.flush()

    def _with_state(self, blocks: Iterable[Records]) -> Iterator[Records]:
        """These rows with the stored state, and then what becomes of the other stored keys."""
        stored, queue = self.cache.format, self.cache.store.queue
        restored = KeyIndex()
        for records in blocks:
            old = queue.read(records.keys, stored.width)
            is_trained = (old.lengths == stored.width) & (records.lengths > HEADER_BYTES)
            records.data[is_trained, stored.row_end :] = old.data[is_trained, stored.row_end :]
            records.lengths[is_trained] = stored.width
            restored.set(records.keys, 0)
            yield records
        scan = queue.call(lambda store: store.scan(stored.width, rows_per_block(stored.width)))
        for records in iter(lambda: queue.call(lambda _: next(scan, None)), None):
            others = records.take(restored.find(records.keys) == ABSENT)
            if self.num_embeddings is None:
                others.lengths[...] = 0
            elif others.size:
                first = _on_host(self._first_values.rows(others.keys))[: others.size]
                stored.column(others, 0)[...], header_of(others)[...] = first, 0
            yield others

    @property
    def part(self) -> int:
        return self._opened().store.peers.index

    @property
    def num_parts(self) -> int:
        return self._opened().store.peers.count

    @property
    def state_columns(self) -> tuple[StateColumn, ...]:
        """Those of the latest optimizer."""
        if not self._state_owner.is_another_than(self._trainer):
            return self._opened().format.state
        return self._trainer.training.state  # type: ignore[union-attr]

    def check_has_state(self) -> None:
        if self._trainer is not None:
            self._state_owner.check_has_state(self._trainer)

    def progress(self) -> Progress:
        return Progress(self._opened().store.batches, self._first_values.seed)

    def version(self) -> tuple[Progress, int]:
        """Changes whenever a row may have."""
        return self.progress(), self._edits

    @_locked
    def stats(self) -> dict[str, TierStats]:
        cache = self.cache
        held = sum(array.nbytes for array in cache.device.arrays)
        device = dataclasses.replace(cache.stats, bytes_held=held)
        return {"device": device} | cache.store.queue.call(lambda store: store.stats())

    # Flushing and closing

    @property
    def last_flush(self) -> Flush:
        return (self._cache or self._opened()).store.last_flush

    @_locked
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

    @_locked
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
