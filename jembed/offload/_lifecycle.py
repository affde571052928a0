"""Opens, flushes and closes an offloaded table, and binds it to a model and an optimizer."""

import contextlib
import dataclasses
import functools
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, NoReturn, Self, TypeVar

import jax
import numpy as np
from flax import nnx
from jax import Array

from jembed._core._followed import follow
from jembed._core._inputs import is_tracing
from jembed._system._interrupts import uninterrupted
from jembed._tables._initial_values import Part
from jembed._tables._new_tables import make_tables
from jembed._tables._placement import implementation_for, offload_of
from jembed._tables._table import Table, device_rows, holds_every_row, on_device
from jembed.offload._initial_values import InitialValues
from jembed.offload._optimizer_state import StateOwner, Trainer
from jembed.offload._peers import Peers
from jembed.offload._records import RecordFormat, Records, StateColumn, rows_per_block
from jembed.offload._unclosed import Registration, close_dropped
from jembed.offload.cache._cache import Cache
from jembed.offload.cache._device_cache import DeviceCache
from jembed.offload.cache._slot_map import SlotMap
from jembed.offload.cache._whole_cache import IdentityMap, WholeCache
from jembed.offload.stores._base import NOTHING_LOST, StoreError, TierStats
from jembed.offload.stores._client import Flush, Identity, StoreClient
from jembed.sharding._sharded_table import stored_array

Method = TypeVar("Method", bound=Callable[..., Any])


def locked(method: Method) -> Method:
    @functools.wraps(method)
    def with_lock(self: "Lifecycle", *arguments: Any, **options: Any) -> Any:
        with self.lock:
            self._follow_steps()
            return method(self, *arguments, **options)

    return with_lock  # type: ignore[return-value]


class Progress(NamedTuple):
    batches: int
    seed: tuple[int, ...] | None


class Lifecycle:
    """It is static, and so the same object in every copy of its model, inside `jit` too."""

    _registration: Registration | None = None

    def __init__(self, table: Table, key: Array, name: str | None, label: str) -> None:
        options = offload_of(table.placement)
        assert options is not None
        self.options, self.name, self.label = options, name, label
        self.num_embeddings, self.features = table.num_embeddings, table.features
        self.dtype = jax.dtypes.canonicalize_dtype(table.param_dtype)
        self.padding_id, self.out_of_range = table.padding_id, table.out_of_range
        self.batches_yielded: int | None = None
        """By the latest `prefetch` that trained it."""
        self._cache_table, self.is_whole = on_device(table), holds_every_row(table)
        self.initial_values = InitialValues(table, key, label)
        self.param: Any = None
        self.trainer: Trainer | None = None
        """The latest that it was given. The device's cache is its only once it has trained."""
        self.attached: Trainer | None = None
        self.state_owner = StateOwner(label)
        self.lock = threading.RLock()
        self._owner = threading.get_ident()
        self._cache: Cache | None = None
        self._is_closed = False
        self.edits = 0
        self._flushed: Any = None
        """A weak reference to the cache's array, if there has been no change since a flush."""
        self._writes_at_flush = 0
        self._next_owner: Trainer | None = None
        """The optimizer for which the stored state is being dropped."""
        self._is_changing = self.is_half_changed = self.has_lost_state = False
        self.has_unsaved_past = False
        """Whether an earlier run trained the store, and it has been neither saved nor restored."""

    def __del__(self) -> None:
        if self._registration is not None and Registration is not None:  # Globals go at the end.
            self._registration.note_dropped(self)

    def __repr__(self) -> str:
        rows = device_rows(self._cache_table)
        held = "held whole" if self.is_whole else f"with a cache of {rows:,} rows"
        return f"<{self.label}, in {self.options}, {held}>"

    def __reduce__(self) -> NoReturn:
        raise TypeError(f"{self.label} is offloaded, so it cannot be copied. Use jembed.save.")

    def empty_cache(self) -> Any:
        table = self._cache_table
        part = Part(device_rows(table), table.embedding_init, jax.random.key(0))
        return make_tables([(self.label, part, table.placement)], self.features, self.dtype)

    # Which variables are the cache

    @locked
    def use(self, param: nnx.Variable) -> Self:
        """Takes the cache to be this variable, which `nnx.merge` may have made anew."""
        array = stored_array(param.get_raw_value())
        if is_tracing(array):
            raise TypeError(f"the rows of {self.label} are on the host. Do this outside jit.")
        if param is self.param:
            return self
        if self._cache is not None:
            if len(self._cache.map):
                self._check_succeeds(param, self.param, "model")
            else:
                self.check_new_cache(self.param, param.get_raw_value())
            self._cache.device.param = param
        self.param = param
        return self

    def _follow_steps(self) -> None:
        """A step under `jax.jit` returns new variables, with which the program goes on."""
        if self._cache is None or self._is_closed:
            return
        device = self._cache.device
        device.param = self.param = follow(self.param)
        if (old := self.attached) is not None and (new := old.follow()) is not old:
            self.attached, device.state, device.tags = new, new.state, new.tags
            self.trainer = new if self.trainer is old else self.trainer

    def check_new_cache(self, param: nnx.Variable, value: Any) -> None:
        """Refuses rows that no step made, such as Orbax's: nothing says whose they are."""
        if param is not self.param or self._cache is None or self._is_closed:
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

    def owns_cache(self) -> bool:
        """Only the thread that last trained the table, or else made it, swaps rows into its cache.

        A swap donates the cache's array, so no other thread's lookups read that. Processes that
        share a cache must all do the same, so there any thread swaps.
        """
        return self._owner == threading.get_ident() or self.peers.count > 1

    def _check_succeeds(self, new: nnx.Variable, old: nnx.Variable, what: str) -> None:
        before, after = (stored_array(variable.get_raw_value()) for variable in (old, new))
        if before is not after and not before.is_deleted():
            raise ValueError(
                f"there are two copies of the {what} with different caches of {self.label}, but"
                " only one store. Keep one: pass it to nnx.jit, or change it with nnx.update."
            )

    @locked
    def use_trainer(self, trainer: Trainer) -> None:
        """Takes the state of the cached rows to be in this optimizer, if it is their owner."""
        if self.state_owner.is_another_than(trainer):
            trainer.make_real(self.param.get_raw_value())
        else:
            self.attach(trainer)
        self.trainer = trainer

    def attach(self, trainer: Trainer) -> None:
        old, cache = self.attached, self.opened()
        if old is not None and old.identity is trainer.identity:
            for variables in zip(trainer.state, old.state, strict=True) if len(cache.map) else ():
                self._check_succeeds(*variables, "optimizer")
        else:
            cache.store.check_training(trainer.training)
            # Until a table is trained, every optimizer's state is as it was made, for every slot.
            if not self.is_whole or self.state_owner.exists:
                if cache.map.is_changed.any():
                    self.undonated().write_all_back()
                cache.forget_all()
            trainer.make_real(self.param.get_raw_value())
        self.attached, cache.format = trainer, cache.store.format_with(trainer.training)
        cache.device = dataclasses.replace(
            cache.device, format=cache.format, state=trainer.state, tags=trainer.tags
        )

    def start_training(self, trainer: Trainer) -> None:
        self._refuse_half_change()
        if self.trainer is not trainer:  # Another call may have had other variables.
            self.use_trainer(trainer)
        self._flushed, self._owner = None, threading.get_ident()
        if self.state_owner.is_another_than(trainer):
            self.state_owner.check_has_state(trainer)
            self._hand_over(trainer)
        self.state_owner.pass_to(trainer)
        self.undonated().store.note_training(trainer.training)

    def _hand_over(self, trainer: Trainer) -> None:
        with uninterrupted(may_hang=True):
            self._next_owner = trainer
            self.state_owner.give_up()
            self._drop_state()
            self.attach(trainer)
            self.state_owner.pass_to(trainer)
            self._next_owner = None
            self.settle()

    def finish_hand_over(self) -> None:
        """After a failure, some records may have lost their state while others have it."""
        if self._next_owner is not None:
            self._hand_over(self._next_owner)

    def _drop_state(self) -> None:
        cache, stored = self.cache, self.cache.format
        if stored.state:
            scan = self.scan(stored.row_end, rows_per_block(stored.width))
            cache.store.peers.together(lambda: self.put_all(scan))
            cache.store.wait()
        else:
            cache.write_all_back()
        cache.forget_all()
        cache.store.training = None

    def settle(self) -> None:
        """Moves the rows of a table that is held whole back from its store."""
        if isinstance(cache := self.cache, WholeCache) and self.owns_cache():
            cache.take_all_back()

    def put_all(self, blocks: Iterable[Records]) -> None:
        queue = self.cache.store.queue
        for records in blocks:
            queue.wait()  # So one block is written while the next is read.
            queue.write(records.keys, functools.partial(Records, *records), is_bulk=True)

    @property
    def cache(self) -> Cache:
        cache = self.undonated()
        self._refuse_half_change()
        return cache

    def _refuse_half_change(self) -> None:
        if self.is_half_changed and not self._is_changing:
            raise StoreError(self._about_half_change())

    def _about_half_change(self) -> str:
        return (
            f"{self.label} is half changed, since a call of restore, warm_start, apply_delta or"
            " load_tables did not finish. Make that call again, or restore a checkpoint."
            + " Or close the table: its store then reopens at its last flush."
            * self._is_lasting
        )

    @contextlib.contextmanager
    def changing(self) -> Iterator[None]:
        """The store gets all the changes from `begin_change` on, in one flush, or none of them."""
        with self.lock:
            if self._is_changing:
                yield
                return
            self._is_changing, edits = True, self.edits
            try:
                yield
                if self.edits != edits:
                    self.flush()
                    self.is_half_changed = self.has_lost_state = False
            except StoreError as error:
                if self.is_half_changed and "is half changed" not in (text := str(error)):
                    text = text.replace(NOTHING_LOST, "To recover, ")
                    error.args = (f"{text} Now {self._about_half_change()}",)
                raise
            finally:
                self._is_changing = False

    def begin_change(self) -> None:
        store = self.cache.store
        store.peers.together(store.queue.begin_change)
        self.is_half_changed = True
        self.note_edit()

    def undonated(self) -> Cache:
        cache = self.opened()
        if any(array.is_deleted() for array in cache.device.arrays):
            raise RuntimeError(
                f"the cache of {self.label} was donated to a step, whose results have not been put"
                " back. Compile the step with nnx.jit, or call nnx.update on the model and the"
                " optimizer after it. If the step failed, restore a checkpoint into a new model."
            )
        return cache

    def opened(self, is_new: bool = False) -> Cache:
        if self._is_closed:
            raise ValueError(f"{self.label} is closed. Make the model again to reopen its store.")
        if self._cache is None:
            array = stored_array(self.param.get_raw_value())
            has_rows = not is_new and isinstance(array, Array | np.ndarray) and bool(array.any())
            if not isinstance(array, Array):  # from eval_shape
                self.param.set_value(self.empty_cache())
            close_dropped()
            self._cache = cache = self._open()
            if self._is_lasting:
                self._registration = Registration(self, cache.store, cache.map)
            self.has_unsaved_past = cache.store.training is not None
            self._note_flushed()
            if has_rows and self._is_untouched():
                self.close(flush=False)
                self._refuse_new_cache()
        return self._cache

    def _open(self) -> Cache:
        array, peers = stored_array(self.param.get_raw_value()), Peers()
        if not array.is_fully_addressable:
            peers = Peers(jax.process_index(), jax.process_count())
            if len({device.process_index for device in array.sharding.device_set}) < peers.count:
                raise ValueError(f"{self.label} is offloaded, so its mesh must span all processes.")
        identity = Identity(self.features, self.dtype.name, self.num_embeddings, peers.count)
        jax.effects_barrier()  # Under jit, the seed comes by a callback.
        first = self.initial_values
        store = StoreClient(self.options, self.name, self.label, identity, peers, first)
        first.seed = store.seed
        implementation = implementation_for(self._cache_table.placement)
        device = DeviceCache(
            self.param, RecordFormat(self.features, self.dtype.name), implementation
        )
        kind, map_kind = (WholeCache, IdentityMap) if self.is_whole else (Cache, SlotMap)
        slots = map_kind(device_rows(self._cache_table), self.options.policy, self.num_embeddings)
        return kind(slots, self.options, device, store, first)

    @locked
    def scan(self, width: int, block_rows: int) -> Iterator[Records]:
        self.cache.write_all_back()
        scan = self.cache.stored(width, block_rows)

        def next_block() -> Records | None:
            self.opened()  # It raises if the table has been closed since.
            return next(scan, None)

        return iter(next_block, None)

    @property
    def peers(self) -> Peers:
        return self.opened().store.peers

    @property
    def state_columns(self) -> tuple[StateColumn, ...]:
        """Those of the latest optimizer."""
        if not self.state_owner.is_another_than(self.trainer):
            return self.opened().format.state
        return self.trainer.training.state  # type: ignore[union-attr]

    def check_has_state(self) -> None:
        if self.trainer is not None:
            self.state_owner.check_has_state(self.trainer)

    def progress(self) -> Progress:
        return Progress(self.opened().store.batches, self.initial_values.seed)

    def version(self) -> tuple[Progress, int]:
        """Changes whenever a row may have."""
        return self.progress(), self.edits

    @locked
    def stats(self) -> dict[str, TierStats]:
        cache = self.cache
        held = sum(array.nbytes for array in cache.device.arrays)
        device = dataclasses.replace(cache.stats, bytes_held=held)
        return {"device": device} | cache.store.queue.call(lambda store: store.stats())

    # Flushing and closing

    @property
    def last_flush(self) -> Flush:
        return (self._cache or self.opened()).store.last_flush

    @locked
    def flush(self) -> Flush:
        self.finish_hand_over()
        if not self.is_whole:
            self.cache.write_all_back()
        flush = self.cache.store.flush()
        self._note_flushed()
        return flush

    def note_edit(self) -> None:
        self._flushed, self.edits = None, self.edits + 1

    def _note_flushed(self) -> None:
        self._flushed = weakref.ref(stored_array(self.param.get_raw_value()))
        self._writes_at_flush = self.opened().store.queue.writes_so_far

    def _is_flushed(self) -> bool:
        if self._flushed is None or self._cache is None:
            return False
        # The step of a batch that was held at the flush may have changed rows that have left since.
        if self._cache.store.queue.writes_so_far != self._writes_at_flush:
            return False
        # Rows that are still marked belong to a held batch, whose step would replace the array.
        is_same = self._flushed() is stored_array(self.param.get_raw_value())
        return is_same or not self._cache.map.is_changed.any()

    @property
    def _is_lasting(self) -> bool:
        return self.options.path is not None or self.options.url is not None

    @property
    def needs_flush(self) -> bool:
        is_usable = not (self._is_closed or self.is_half_changed)
        return is_usable and self._is_lasting and not self._is_flushed()

    @locked
    def close(self, flush: bool = True) -> None:
        if self._cache is not None and not self._is_closed:
            is_flushed = self._is_flushed()
            may_flush = flush and self._is_lasting and not self.is_half_changed
            if may_flush and not self._cache.store.peers.numbers(is_flushed).all():
                self.flush()
                is_flushed = True
            self._is_closed = True
            if self._registration is not None:
                self._registration.end()
            self._cache.forget_all()
            self._cache.store.queue.close(is_flushed=is_flushed)
        self._is_closed = True
