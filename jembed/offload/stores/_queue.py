"""Does a store's work on one background thread, in the order in which it was asked for."""

import collections
import contextlib
import os
import threading
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Self, TypeVar

import numpy as np

from jembed._system._interrupts import uninterrupted
from jembed.offload._key_index import ABSENT, KeyIndex
from jembed.offload._padding import padded, room_for
from jembed.offload._records import Records
from jembed.offload.stores._base import Store, StoreError
from jembed.offload.stores._change_log import ChangeLog

Result = TypeVar("Result")
_MOST_WRITTEN_KEYS = 1 << 16
"""With so many more than its own to remember, a read ahead is dropped."""


class Arrivals:
    """Records on their way into a cache. The device takes the buffer that they were read into.

    Attributes:
        places: where each record's key is among the distinct keys of its batch.
        room: a `room_for` the records, which their data is in.
    """

    def __init__(self, places: np.ndarray, records: Records, room: np.ndarray | None = None):
        self.places, self.room = places, padded(records.data) if room is None else room
        self._set(records.keys, records.lengths)

    @classmethod
    def empty(cls, places: np.ndarray, keys: np.ndarray, width: int) -> Self:
        room = room_for(keys.size, (width,), np.uint8)
        return cls(places, Records(keys, room[: keys.size], np.zeros(keys.size, np.int32)), room)

    def _set(self, keys: np.ndarray, lengths: np.ndarray) -> None:
        self.records = Records(keys, self.room[: keys.size], lengths)

    def keep(self, mask: np.ndarray) -> None:
        """The last records fill the gaps, so that few are moved."""
        size = int(np.count_nonzero(mask))
        if size < mask.size:
            gaps, moving = np.flatnonzero(~mask[:size]), size + np.flatnonzero(mask[size:])
            self.room[gaps], order = self.room[moving], np.arange(size)
            order[gaps] = moving
            self.places = self.places[order]
            self._set(self.records.keys[order], self.records.lengths[order])

    def add(self, places: np.ndarray, records: Records) -> None:
        keys, data, lengths = self.records
        if keys.size + places.size > len(self.room):
            self.room = padded(data, records.data)
        else:
            self.room[keys.size : keys.size + places.size] = records.data
        self.places = np.concatenate([self.places, places])
        self._set(np.concatenate([keys, records.keys]), np.concatenate([lengths, records.lengths]))


class ReadAhead:
    """Records that are read before they are needed. It is only a shortcut, and may be dropped."""

    def __init__(self, number: int, size: int, early: "Future[Arrivals | None]") -> None:
        self.number, self._room_left = number, 4 * size + _MOST_WRITTEN_KEYS
        self._early: Future[Arrivals | None] | None = early
        self._written: list[np.ndarray] = []

    def note_written(self, keys: np.ndarray) -> None:
        self._room_left -= keys.size
        if self._room_left < 0 or self._early is None:
            self.drop()
        elif keys.size:
            self._written.append(keys.copy())

    def drop(self) -> None:
        self._early, self._written = None, []

    def use(self, width: int) -> Arrivals | None:
        """Waits for the records that have not been written since. It gives them only once."""
        early, written = None if self._early is None else self._early.result(), self._written
        self.drop()
        if early is None or early.room.shape[1] != width:
            return None
        if written:
            index = KeyIndex()
            index.set(np.concatenate(written), 0)
            early.keep(index.find(early.records.keys) == ABSENT)
        return early


class StoreQueue:
    """A write that fails stays in the queue, and nothing is read until it has succeeded."""

    def __init__(self, store: Store) -> None:
        self.store, self.changes = store, ChangeLog()
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="jembed-store")
        self._unwritten: collections.deque[Callable[[], None]] = collections.deque()
        self._reads: weakref.WeakSet[ReadAhead] = weakref.WeakSet()
        self.reads_so_far = self.writes_so_far = 0
        self._in_place_of_thread = threading.Lock()
        self._has_failed = self._is_closed = False
        self._owner = os.getpid()

    def _submit(self, work: Callable[..., Result], *arguments: Any) -> "Future[Result]":
        if os.getpid() != self._owner:  # The thread is not there, so a wait would never end.
            raise StoreError(
                "an offloaded table cannot be used in a forked process. Let a loader's workers"
                " make Keys, and call prefetch in the process that made the table."
            )
        try:
            return self._thread.submit(work, *arguments)
        except RuntimeError as error:
            if self._is_closed or "shutdown" not in str(error):
                raise
        # Python has stopped its thread pools, as it does before other threads and `atexit` end.
        self._thread.shutdown()
        done: Future[Result] = Future()
        with self._in_place_of_thread:
            done.set_result(work(*arguments))
        return done

    def call(self, work: Callable[[Store], Result]) -> Result:
        """Waits for all the writes, and then for `work`."""
        with uninterrupted(may_hang=True):  # Ctrl-C could leave one of the pool's locks held.
            done = self._submit(self._after_writes, work)
        return done.result()

    def wait(self) -> None:
        self.call(_nothing)

    def _after_writes(self, work: Callable[[Store], Result]) -> Result:
        while self._unwritten:
            self._unwritten[0]()
            self._unwritten.popleft()
        self._has_failed = False
        return work(self.store)

    def _attempt(self, work: Callable[[Store], Result]) -> Result | None:
        """After one failure the rest is left to `call`, so that timeouts do not add up."""
        if self._has_failed:
            return None
        try:
            return self._after_writes(work)
        except Exception:  # `call` repeats it, and raises it where the user can see it.
            self._has_failed = True
            return None

    def write(
        self,
        keys: np.ndarray,
        records: Callable[[], Records],
        *,
        cached_after: np.ndarray | None = None,
        is_bulk: bool = False,
    ) -> None:
        """`records` is called in the background, where it may wait for the device.

        `cached_after` has `reads_so_far` for the time since which a cache has had each key. No
        later read has asked for that key, which spares looking for it in nearly all of them.
        """
        for read in self._reads:
            read.note_written(keys if cached_after is None else keys[cached_after > read.number])
        self.changes.add(keys)
        self.writes_so_far += 1
        put = self.store.put_bulk if is_bulk else self.store.put
        self._unwritten.append(lambda: put(records()))
        self._submit(self._attempt, _nothing)

    def read_ahead(
        self, keys: np.ndarray, places: np.ndarray, width: int, is_for_training: bool
    ) -> ReadAhead:
        """For keys that are not in the cache, and are at these places in their batch."""

        def read(store: Store) -> Arrivals:
            arrivals = Arrivals.empty(places, keys, width)
            store.read(arrivals.records, is_for_training)
            return arrivals

        ahead = ReadAhead(self.reads_so_far, keys.size, self._submit(self._attempt, read))
        self.reads_so_far += 1
        self._reads.add(ahead)
        return ahead

    def read_into(self, records: Records) -> None:
        if records.size or self._has_failed:
            self.call(lambda store: store.read(records))

    def read(self, keys: np.ndarray, width: int, ahead: ReadAhead | None = None) -> Records:
        early = None if ahead is None else ahead.use(width)
        if early is None or not early.records.size:
            if not keys.size and not self._has_failed:
                return Records.empty(keys, width)
            return self.call(lambda store: store.get(keys, width))
        index = KeyIndex(early.records.size)
        index.set(early.records.keys, np.arange(early.records.size))
        places = index.find(keys)
        records = early.records.take(places)._replace(keys=keys)
        late = np.flatnonzero(places == ABSENT)
        records.fill(late, self.read(keys[late], width))
        return records

    @contextlib.contextmanager
    def making_room(self) -> Iterator[None]:
        """For the writes that must come before an eviction, which a full store would refuse."""
        self.store.is_making_room = True
        try:
            yield
        finally:
            self.store.is_making_room = False

    def begin_change(self) -> None:
        """It does not wait for the writes, which `clear` may be about to drop."""
        self._submit(self.store.begin_change).result()

    def clear(self) -> None:
        """Drops the records, those that are not written yet too."""

        def clear() -> None:
            self.store.clear()
            self._unwritten.clear()

        self._submit(clear).result()
        for read in self._reads:
            read.drop()

    def close(self, *, is_flushed: bool) -> None:
        if os.getpid() == self._owner:
            self._is_closed = True
            self._thread.shutdown()
            self.store.close(is_flushed=is_flushed)


def _nothing(_: Any) -> None:
    pass
