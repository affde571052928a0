"""An offloaded table: reads, writes and evicts its rows by key, and walks over all of them."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
from jax import Array

from jembed._core._kernel_types import IdPolicy
from jembed._core._offload_options import BackendType
from jembed._ids import _bad_ids
from jembed._ids._keys import as_keys
from jembed._system._interrupts import uninterrupted
from jembed.offload._eviction import SPARE_SHARE, Limits, ages_of, stalest
from jembed.offload._key_index import ABSENT, KeyIndex, distinct
from jembed.offload._lifecycle import Lifecycle, Progress, locked
from jembed.offload._optimizer_state import Trainer
from jembed.offload._records import HEADER_BYTES, RecordArrays, Records, header_of, rows_per_block
from jembed.offload.cache._cache import Demand, Swap
from jembed.offload.stores._base import StoreError
from jembed.offload.stores._queue import ReadAhead


class OffloadedTable(Lifecycle):
    """The host's side of an offloaded table."""

    def fetch(self, demand: Demand, later: list[Demand], trainer: Trainer | None) -> Swap:
        """Waits for the records that a batch misses. Only a training batch has a `trainer`."""
        if trainer is None:
            return self.cache.fetch(demand, later, None)
        self.start_training(trainer)
        cache = self.opened()
        swap = cache.fetch(demand, later, trainer.step)
        if self.options.max_keys is not None:
            # It leaves the batch's own keys alone, so the swap stays valid.
            self._make_room(demand.keys, *cache.rows_after(swap))
        return swap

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

    @locked
    def read_block(self, keys: Any, ahead: ReadAhead | None = None) -> RecordArrays:
        """Any keys' records. Where a row is missing, a table that is not virtual has its first."""
        found, cache = distinct(as_keys(keys)), self.cache
        records = cache.get(found.keys, ahead)
        if not np.array_equal(found.numbers, np.arange(found.numbers.size)):
            records = records.take(found.numbers)
        return self._with_initial_rows(self._to_block(records))

    def _with_initial_rows(self, block: RecordArrays) -> RecordArrays:
        assert block.has_row is not None
        if self.num_embeddings is not None and (new := block.keys[~block.has_row]).size:
            block.rows[~block.has_row] = _on_host(self.initial_values.rows(new))[: new.size]
            block.has_row[...] = True
        return block

    def _to_block(self, records: Records) -> RecordArrays:
        """With the state that the latest optimizer has for them."""
        block = self.cache.format.to_block(records)
        if not self.state_owner.is_another_than(self.trainer):
            return block
        columns = self.trainer.training.state  # type: ignore[union-attr]
        first = {
            c.name: np.full((records.size, *c.shape), c.initial_value, c.dtype) for c in columns
        }
        return block._replace(state=first)

    def read(self, ids: Any) -> np.ndarray:
        keys, usable = self._checked(ids)
        rows = np.zeros((keys.size, self.features), self.dtype)
        rows[usable] = self.read_block(keys.reshape(-1)[usable]).rows
        return rows.reshape(*keys.shape, self.features)

    @locked
    def contains(self, ids: Any) -> np.ndarray:
        keys = as_keys(ids)
        if self.num_embeddings is not None:
            return (keys >= 0) & (keys < self.num_embeddings)
        found, step = distinct(keys), rows_per_block(self.cache.format.width)
        parts = np.split(found.keys, range(step, found.keys.size, step))
        lengths = np.concatenate([self.cache.get(part).lengths for part in parts])
        return (lengths > HEADER_BYTES)[found.numbers].reshape(keys.shape)

    @locked
    def write(self, ids: Any, rows: Any) -> None:
        (keys, usable), rows = self._checked(ids), np.asarray(rows)
        if rows.shape != (*keys.shape, self.features):
            raise ValueError(
                f"rows has the shape {rows.shape}, but ids of the shape {keys.shape} in"
                f" {self.label} need {(*keys.shape, self.features)}."
            )
        keys, rows = keys.reshape(-1)[usable], rows.reshape(-1, self.features)[usable]
        self._despite_damage(keys, lambda: self._write(keys, rows.astype(self.dtype, copy=False)))

    def _despite_damage(self, keys: np.ndarray, change: Callable[[], Any]) -> int:
        """Makes a change that reads these keys' records. Returns how many bad ones it dropped."""
        store = self.cache.store
        try:
            change()
            return 0
        except StoreError:
            if self.options.url is not None:  # A server's records have no checksums.
                raise
            own = distinct(keys[store.peers.own(keys)]).keys
            bad = np.concatenate(store.peers.share(store.call(lambda s: s.damaged_among(own))))
            if not bad.size:
                raise
        self.cache.num_keys = None
        self._remove(bad, 0)
        change()
        return bad.size

    def _write(self, keys: np.ndarray, rows: np.ndarray) -> None:
        cache = self.cache
        step = rows_per_block(cache.format.width)
        if self.options.max_keys is not None:
            written = distinct(keys).keys
            self._make_room(written, *np.bincount(~self.contains(written), minlength=2).tolist())
        self.note_edit()
        # The old records give their counts and state, and the number of new keys. In a large store
        # each takes a system call, so they stay unread while nothing depends on them.
        is_untrained = cache.store.training is None and cache.store.batches == 0
        if is_untrained and self.options.backend is BackendType.SSD:
            cache.num_keys = None  # Its index counts them at once.
        for start in range(0, keys.size, step):
            found = distinct(keys[start : start + step])
            if is_untrained and cache.num_keys is None:
                records = cache.format.complete(Records.empty(found.keys, cache.format.width))
            else:
                records = cache.get(found.keys)
            gain = int(np.count_nonzero(records.lengths <= HEADER_BYTES))
            # Of equal indices, NumPy assigns the last.
            cache.format.column(records, 0)[found.numbers] = rows[start : start + step]
            header_of(records)[records.lengths == 0, 1] = cache.store.batches % 2**32
            np.maximum(records.lengths, cache.format.row_end, out=records.lengths)
            with self._gaining(gain):
                cache.put(records, is_shared=not self.owns_cache())

    @locked
    def read_state(self, keys: np.ndarray) -> dict[str, np.ndarray]:
        """The latest optimizer's. A key that has not been trained has the initial state."""
        self.check_has_state()
        found = distinct(keys)
        return self._to_block(self.cache.get(found.keys).take(found.numbers)).state

    @locked
    def write_state(self, keys: np.ndarray, state: dict[str, np.ndarray], trainer: Trainer) -> None:
        """For distinct keys. As a step would, it makes the stored state this optimizer's."""
        if (lacking := keys[~self.contains(keys)]).size:
            raise ValueError(
                f"the key {lacking[0]} has no row in {self.label}, and so no state. Write its row"
                " first."
            )
        self.start_training(trainer)
        cache, step = self.cache, rows_per_block(self.cache.format.width)
        self.note_edit()
        for start in range(0, keys.size, step):
            block = self.read_block(keys[start : start + step])
            block.state.update({name: own[start : start + step] for name, own in state.items()})
            cache.put(cache.format.from_block(block), is_shared=not self.owns_cache())

    # A virtual table's keys

    @locked
    def count_keys(self) -> int:
        if self.num_embeddings is not None:
            return self.num_embeddings
        cache = self.cache if self.is_half_changed else self.opened()
        if cache.num_keys is None:
            with self.cache.store.queue.making_room():
                cache.write_all_back()
            own = cache.store.call(lambda store: store.count(HEADER_BYTES))
            cache.num_keys = int(cache.store.peers.numbers(own).sum())
        return cache.num_keys

    @contextlib.contextmanager
    def _gaining(self, count: int) -> Iterator[None]:
        """If the body fails, the keys are counted anew."""
        cache = self.opened()
        before, cache.num_keys = cache.num_keys, None
        yield
        cache.num_keys = None if before is None else before + count

    @locked
    def delete(self, ids: Any) -> int:
        keys = distinct(as_keys(ids)).keys
        found: list[np.ndarray] = []
        num_damaged = self._despite_damage(keys, lambda: found.append(self.contains(keys)))
        self._remove(keys, count := int(np.count_nonzero(found[0])))
        return count + num_damaged

    def _remove(self, keys: np.ndarray, num_rows: int) -> None:
        cache = self.cache
        self.note_edit()
        with self._gaining(-num_rows), uninterrupted():
            cache.delete_stored(keys[cache.store.peers.own(keys)])
            cache.forget(keys)
        cache.store.wait()

    def _make_room(self, keys: np.ndarray, num_old: int, num_new: int) -> None:
        """For distinct keys, of which `num_old` have a row and `num_new` are about to get one."""
        most, store = self.options.max_keys, self.cache.store
        assert most is not None
        if num_old + num_new > most:
            raise ValueError(
                f"{num_old + num_new:,} keys need a row in {self.label} at once, but it has"
                f" max_keys={most:,}. Raise that, or give it fewer keys at a time."
            )
        if (excess := self.count_keys() + num_new - most) <= 0:
            return
        kept = KeyIndex()
        kept.set(keys, 0)
        # A word more than the header tells the keys that have a row.
        scan, now = self._scan_to_make_room(HEADER_BYTES + 4), store.batches
        going, age = stalest(scan, excess + most // SPARE_SHARE, kept, now, store.peers)

        def is_only_counted_and_older(records: Records) -> np.ndarray:
            is_older = (ages_of(records, now) > age) & (kept.find(records.keys) == ABSENT)
            return is_older & (records.lengths == HEADER_BYTES)

        if self.options.admit_after > 1:
            with self._gaining(0):
                self._evict_where(is_only_counted_and_older, HEADER_BYTES + 4)
        # The rows go last, since without them a call that is repeated would see no need to evict.
        self._remove(going, going.size)

    def _scan_to_make_room(self, width: int) -> Iterator[Records]:
        with self.cache.store.queue.making_room():
            return self.scan(width, rows_per_block(self.cache.format.width))

    @locked
    def evict(self, limits: Limits) -> int:
        cache, stored = self.cache, self.cache.format
        width = HEADER_BYTES if limits.norm_below is None else stored.row_end
        cache.num_keys, now = None, cache.store.batches
        return self._evict_where(lambda records: limits.are_met_by(records, stored, now), width)

    def _evict_where(self, goes: Callable[[Records], np.ndarray], width: int) -> int:
        cache, scan = self.cache, self._scan_to_make_room(width)
        cached, count = [np.zeros(0, np.int64)], 0
        self.note_edit()

        def evict_own() -> None:
            nonlocal count
            for records in scan:
                keys = records.keys[goes(records)]
                cached.append(keys[cache.map.find(keys) != ABSENT])
                cache.delete_stored(keys)
                count += keys.size

        try:
            cache.store.peers.together(evict_own)
        finally:
            cache.forget(np.concatenate(cache.store.peers.share(np.concatenate(cached))))
        return int(cache.store.peers.numbers(count).sum())

    # The whole table

    @locked
    def note_save(self, identity: str) -> None:
        """From now on, it keeps track of the keys that change."""
        self.cache.note_save(identity, self.count_keys())

    @locked
    def written_since(self, identity: str) -> np.ndarray | None:
        """In order, the keys that may have changed from that save to the latest, if it knows."""
        return self.cache.store.queue.changes.since(identity)

    def blocks(self, block_rows: int | None = None) -> Iterator[RecordArrays]:
        """What this process stores."""
        stored = self.cache.format
        scan = self.scan(stored.width, block_rows or rows_per_block(stored.width))
        return map(self._to_block, scan)

    def blocks_of_every_row(self, block_rows: int) -> Iterator[RecordArrays]:
        """The stored rows, in the order in which the store reads fastest, and then the others."""
        size, stored = self.num_embeddings, self.cache.format
        assert size is not None and self.peers.count == 1
        if self.is_whole:
            for start in range(0, size, block_rows):
                yield self.read_block(np.arange(start, min(start + block_rows, size)))
            return
        seen = np.zeros(-(-size // 8), np.uint8)
        for block in self.blocks(block_rows):
            np.bitwise_or.at(seen, block.keys >> 3, (1 << (block.keys & 7)).astype(np.uint8))
            yield self._with_initial_rows(block)
        keys, step = np.zeros(0, np.int64), -(-block_rows // 8) * 8
        for start in range(0, size, step):
            count = min(step, size - start)
            bits = np.unpackbits(seen[start // 8 :][: step // 8], count=count, bitorder="little")
            keys = np.concatenate([keys, start + np.flatnonzero(bits == 0)])
            while keys.size >= block_rows or (keys.size and start + count == size):
                some, keys = np.split(keys, [block_rows])
                yield self._with_initial_rows(self._to_block(Records.empty(some, stored.width)))

    def iter_rows(self, batch_size: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        if (size := self.num_embeddings) is not None:
            for start in range(0, size, batch_size):
                keys = np.arange(start, min(start + batch_size, size))
                yield keys, self.read_block(keys).rows
            return
        stored = self.cache.format
        for records in self.scan(stored.row_end, batch_size):
            if (records := records.take(records.lengths > HEADER_BYTES)).size:
                yield records.keys, stored.column(records, 0).copy()

    def replace(
        self,
        blocks: Iterable[RecordArrays],
        progress: Progress | None = None,
        *,
        has_state: bool = True,
    ) -> None:
        """Makes these the table's only rows. Each process keeps the keys that are its own.

        Without `has_state`, an optimizer that has trained the table keeps its state.
        """
        with self.changing():
            self._replace(blocks, progress, has_state)

    def check_can_replace(self, has_state: bool) -> None:
        self.undonated()
        if self.has_lost_state and not has_state:
            raise StoreError(
                f"{self.label} has lost its optimizer's state to a restore that did not finish."
                " Restore a checkpoint with the optimizer, or close the table and make it again."
            )

    def _replace(
        self, blocks: Iterable[RecordArrays], progress: Progress | None, has_state: bool
    ) -> None:
        cache, trainer, store = self.cache, self.trainer, self.cache.store
        if not has_state:
            self.finish_hand_over()
        had_state = self.state_owner.exists and bool(cache.format.state)
        if keeps_state := had_state and not has_state:
            cache.write_all_back()
        self.begin_change()
        store.queue.changes.clear()
        cache.num_keys, self._next_owner, self.has_unsaved_past = None, None, False
        if not keeps_state:
            self.has_lost_state = has_state and bool(self.state_columns)
            store.peers.together(store.queue.clear)
        cache.forget_all()
        store.batches = 0 if progress is None else progress.batches
        if progress is not None and progress.seed is not None:
            store.seed = self.initial_values.seed = tuple(progress.seed)
        if not keeps_state:
            store.training = None
            if has_state and trainer is not None:
                self.attach(trainer)
                self.state_owner.pass_to(trainer)
            training = None if self.attached is None else self.attached.training
            cache.format = store.format_with(training)
            if training is not None and self.state_owner.exists:
                store.note_training(training)

        own: Iterator[Records]
        own = (cache.format.from_block(b).take(store.peers.own(np.asarray(b.keys))) for b in blocks)
        if keeps_state or not (self.is_whole and self.owns_cache()):
            own = self._with_state(own) if keeps_state else own
            store.peers.together(lambda: self.put_all(own))
            store.wait()
            self.settle()
        else:
            for records in own:
                cache.put(cache.format.complete(records), is_shared=False)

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
        for records in self.cache.stored(stored.width, rows_per_block(stored.width)):
            others = records.take(restored.find(records.keys) == ABSENT)
            if self.num_embeddings is None:
                others.lengths[...] = 0
            elif others.size:
                first = _on_host(self.initial_values.rows(others.keys))[: others.size]
                stored.column(others, 0)[...], header_of(others)[...] = first, 0
            yield others


def _on_host(rows: Any) -> np.ndarray:
    return np.asarray(rows.addressable_data(0) if isinstance(rows, Array) else rows)
