"""Lets a frozen table change in place while other threads look up in it.

A change closes the table's variables, so that other threads wait at their next use of them, and
starts once no lookup is under way. A module's methods say when they are. A call of `jax.jit` does
not, but it refers to the arrays from when it flattens the model until XLA has them, and XLA runs a
donation after the reads that it was given before.
"""

import contextlib
import gc
import itertools
import os
import threading
import time
import weakref
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import jax
from flax import nnx
from jax import Array

from jembed._core._compat import references_beside
from jembed._core._warnings import LARGE_TABLE_BYTES, warn_slow

PATIENCE_SECONDS = 2.0
"""After this, what still refers to an array is taken to keep it, and the array is copied."""
_FIRST_TURN_SECONDS, _LONGEST_TURN_SECONDS, _POLL_SECONDS = 0.02, 0.5, 0.0005
_TURNS_BEFORE_COLLECTING = 5
"""A full collection stops every thread for a while."""


class _Gates:
    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.opened = threading.Condition(self.lock)
        self.closed: dict[int, int] = {}
        """By a variable's id, the thread that is changing it."""
        self.held: list[tuple[int, frozenset[int]]] = []
        """For each lookup that is under way, its thread and the ids of its variables."""
        self.users: weakref.WeakSet[threading.Thread] = weakref.WeakSet()
        self.num_waiting = 0

    def wait_for(self, ids: Iterable[int]) -> None:
        """With the lock. A lookup that has begun may go on."""
        me = threading.get_ident()
        while any(self._is_closed_to(me, each) for each in ids):
            self.num_waiting += 1
            try:
                self.opened.wait()
            finally:
                self.num_waiting -= 1

    def _is_closed_to(self, me: int, variable: int) -> bool:
        is_held = any(thread == me and variable in own for thread, own in self.held)
        return self.closed.get(variable, me) != me and not is_held

    def close(self, ids: frozenset[int]) -> None:
        with self.lock:
            self.wait_for(ids)
            self.closed |= dict.fromkeys(ids, threading.get_ident())

    def open(self, ids: frozenset[int]) -> None:
        with self.lock:
            me = threading.get_ident()
            self.closed = {v: t for v, t in self.closed.items() if t != me or v not in ids}
            if ids:
                self.opened.notify_all()

    def has_lookups(self, ids: frozenset[int]) -> bool:
        with self.lock:
            return any(own & ids for _, own in self.held)


_gates, _this_thread = _Gates(), threading.local()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: _Gates.__init__(_gates))


class Guarded(nnx.Variable):
    """Any use of it, even flattening, waits while another thread is changing it."""

    __slots__ = ()

    def __getattribute__(self, name: str) -> Any:
        with _gates.lock:
            if getattr(_this_thread, "is_among", None) is not _gates.users:
                _gates.users.add(threading.current_thread())
                _this_thread.is_among = _gates.users
            if _gates.closed:
                _gates.wait_for((id(self),))
            return object.__getattribute__(self, name)


def looking_up(*variables: Any) -> contextlib.AbstractContextManager[None]:
    """Those of the variables that are `Guarded` stay as they are for the body."""
    ids = frozenset(id(each) for each in variables if issubclass(type(each), Guarded))
    return _holding(ids) if ids else contextlib.nullcontext()


@contextlib.contextmanager
def _holding(ids: frozenset[int]) -> Iterator[None]:
    with _gates.lock:
        _gates.wait_for(ids)
        _gates.held.append(lookup := (threading.get_ident(), ids))
    try:
        yield
    finally:
        with _gates.lock:
            _gates.held.remove(lookup)


@contextlib.contextmanager
def without_readers(variables: Iterable[Any]) -> Iterator[None]:
    """In the body, the arrays of those that are `Guarded` may be donated and replaced."""
    guarded = list({id(each): each for each in variables if isinstance(each, Guarded)}.values())
    ids = frozenset(map(id, guarded))
    try:
        _gates.close(ids)
        with _gates.lock:
            others = (set(_gates.users) & set(threading.enumerate())) - {threading.current_thread()}
        if others or _gates.has_lookups(ids):
            _wait_for_readers(guarded, ids)
        yield
    finally:
        _gates.open(ids)


def _wait_for_readers(variables: Sequence[Guarded], ids: frozenset[int]) -> None:
    """In turns, between which all threads go on, so that none waits for long or for ever."""
    start = time.monotonic()
    for turn in itertools.count():
        end = time.monotonic() + min(_FIRST_TURN_SECONDS * 1.5**turn, _LONGEST_TURN_SECONDS)
        while (now := time.monotonic()) < end:
            ahead: frozenset[int] = frozenset()
            if not _gates.has_lookups(ids):
                counts = {id(variable): _other_references(variable) for variable in variables}
                if not (most := max(counts.values(), default=0)):
                    return
                # A call that has flattened half of the model refers to only some of its arrays. It
                # may have the others, while new calls wait at the first.
                ahead = frozenset(each for each, count in counts.items() if count < most)
                if now - start > PATIENCE_SECONDS * (2 if ahead else 1):
                    return _copy([each for each in variables if counts[id(each)]])
            _gates.open(ahead)
            time.sleep(_POLL_SECONDS)
            _gates.close(ahead)
        _gates.open(ids)
        gc.collect(2 if turn == _TURNS_BEFORE_COLLECTING else 1)  # JAX leaves arrays in cycles.
        end = time.monotonic() + _FIRST_TURN_SECONDS
        while _gates.num_waiting and time.monotonic() < end:
            time.sleep(_POLL_SECONDS)
        _gates.close(ids)


def _other_references(variable: Guarded) -> int:
    """The most that any of its arrays has."""
    leaves, structure = jax.tree.flatten(variable.get_raw_value())
    if not all(isinstance(leaf, Array) and not leaf.is_deleted() for leaf in leaves):
        return 0
    try:
        variable.set_raw_value(None)
        return max(references_beside(leaves))
    finally:
        variable.set_raw_value(structure.unflatten(leaves))


def _copy(kept: Sequence[Guarded]) -> None:
    if any(leaf.nbytes >= LARGE_TABLE_BYTES for leaf in jax.tree.leaves(kept)):
        warn_slow(
            "a frozen table is copied to be changed, since other threads use it and something keeps"
            " its array. What keeps it goes on seeing the old rows. Pass the model to jax.jit as an"
            " argument in each call, and keep no clone or leaves of it."
        )
    for variable in kept:
        variable.set_raw_value(jax.tree.map(lambda leaf: leaf.copy(), variable.get_raw_value()))
