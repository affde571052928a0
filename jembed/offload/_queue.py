"""Does a store's work on one background thread, in the order in which it was asked for."""

import collections
import contextlib
import os
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

import numpy as np

from jembed.offload._native import ABSENT, KeyIndex
from jembed.offload._store import Records, Store, StoreError

Result = TypeVar("Result")


class ReadAhead:
    """Records that are read before they are needed. It is only a shortcut, and may be dropped."""

    def __init__(self, keys: np.ndarray, records: "Future[Records | None]") -> None:
        self.records = records
        self.places = KeyIndex(keys.size)
        """Of the keys that have not been written since."""
        self.places.set(keys, np.arange(keys.size))


class StoreQueue:
    """A write that fails stays in the queue, and nothing is read until it has succeeded."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="jembed-store")
        self._unwritten: collections.deque[Callable[[], Records]] = collections.deque()
        self._reads: weakref.WeakSet[ReadAhead] = weakref.WeakSet()
        self._has_failed = False
        self._owner = os.getpid()

    def _submit(self, work: Callable[..., Result], *arguments: Any) -> "Future[Result]":
        if os.getpid() != self._owner:  # The thread is not there, so a wait would never end.
            raise StoreError(
                "an offloaded table cannot be used in a forked process. Let a loader's workers"
                " make Keys, and call prefetch in the process that made the table."
            )
        return self._thread.submit(work, *arguments)

    def call(self, work: Callable[[Store], Result]) -> Result:
        """Waits for all the writes, and then for `work`."""
        return self._submit(self._after_writes, work).result()

    def _after_writes(self, work: Callable[[Store], Result]) -> Result:
        while self._unwritten:
            self.store.put(self._unwritten[0]())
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

    def write(self, keys: np.ndarray, records: Callable[[], Records]) -> None:
        """`records` is called in the background, where it may wait for the device."""
        for read in self._reads:
            read.places.set(keys, ABSENT)
        self._unwritten.append(records)
        self._submit(self._attempt, _nothing)

    def read_ahead(self, keys: np.ndarray, width: int) -> ReadAhead:
        read = ReadAhead(keys, self._submit(self._attempt, lambda s: s.get(keys, width)))
        self._reads.add(read)
        return read

    def read(self, keys: np.ndarray, width: int, ahead: ReadAhead | None = None) -> Records:
        early = None if ahead is None else ahead.records.result()
        if ahead is None or early is None or not early.size or early.data.shape[1] != width:
            if not keys.size and not self._has_failed:
                return Records.empty(keys, width)
            return self.call(lambda store: store.get(keys, width))
        places = ahead.places.find(keys)
        records = early.take(places)._replace(keys=keys)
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

    def clear(self) -> None:
        """Drops the records, those that are not written yet too."""

        def clear() -> None:
            self.store.clear()
            self._unwritten.clear()

        self._submit(clear).result()
        for read in self._reads:
            read.places = KeyIndex()

    def close(self, *, is_flushed: bool) -> None:
        if os.getpid() == self._owner:
            self._thread.shutdown()
            self.store.close(is_flushed=is_flushed)


def _nothing(_: Any) -> None:
    pass
