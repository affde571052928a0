"""Lets a frozen table change in place while other threads look up in it.

A change closes the model's variables, so that other threads wait at their next use of them, and
starts once no lookup is under way. A module's methods say when they are. A call of `jax.jit` does
not, but it refers to the arrays from when it flattens the model until XLA has them, and XLA runs a
donation after the reads that it was given before. The dense variables are closed too, or a call
could take those from before a change and the tables from after it.
"""

import contextlib
import copyreg
import functools
import itertools
import threading
import time
import weakref
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from flax import nnx
from jax import Array

from jembed._core._warnings import LARGE_TABLE_BYTES, warn_slow
from jembed._pickled import pickled
from jembed._system._compat import VALUE_OF_A_VARIABLE, is_in_nnx_transform, references_beside
from jembed._system._forks import keep_from_children

LEAST_PATIENCE_SECONDS, MOST_PATIENCE_SECONDS = 0.02, 2.0
"""After such a time, what still refers to an array is taken to keep it, and the array is copied."""
_COPIED_BYTES_A_SECOND = 1e9
_FIRST_TURN_SECONDS, _LONGEST_TURN_SECONDS, _POLL_SECONDS = 0.02, 0.5, 0.0005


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

    def leave_to_parent(self) -> None:
        """A forked process has none of the other threads."""
        _Gates.__init__(self)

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
_outdated: dict[int, set[threading.Thread]] = {}
"""By a variable's id, the threads that have not taken its value since another changed it."""


class Guarded(nnx.Variable):
    """Any use of it, even flattening, waits while another thread is changing it."""

    __slots__ = ()

    def __getattribute__(self, name: str) -> Any:
        with _gates.lock:
            if getattr(_this_thread, "is_among", None) is not _gates.users:
                _gates.users.add(threading.current_thread())
                _this_thread.is_among = _gates.users
                keep_from_children(_gates)
            if _gates.closed:
                _gates.wait_for((id(self),))
            if name == VALUE_OF_A_VARIABLE and (threads := _outdated.get(id(self))):
                threads.discard(threading.current_thread())
            return object.__getattribute__(self, name)

    def update_from_state(self, variable_state: nnx.Variable) -> None:
        with looking_up(self):
            if not _would_undo_a_change(self):
                super().update_from_state(variable_state)

    def set_raw_value(self, value: Any, **options: Any) -> None:
        with looking_up(self):
            if not _would_undo_a_change(self):
                super().set_raw_value(value, **options)

    def __del__(self, outdated: dict = _outdated) -> None:
        outdated.pop(id(self), None)


def _would_undo_a_change(variable: Guarded) -> bool:
    """A call of `nnx.jit` ends by writing back the values that it began with."""
    return threading.current_thread() in _outdated.get(id(variable), ()) and is_in_nnx_transform()


class _GuardedType(type(nnx.Variable)):  # type: ignore[misc]
    """Such a class has no name to be pickled by."""


@pickled
@functools.cache
def _guarded_type(plain: type) -> Any:
    return _GuardedType(plain.__name__, (Guarded, plain), {"__module__": __name__})


copyreg.pickle(_GuardedType, lambda guarded: (_guarded_type, guarded.__bases__[1:]))


def guard(variables: Iterable[Any]) -> None:
    """Makes a model's dense variables `Guarded`. Each is still of its own type too."""
    for each in variables:
        if isinstance(each, nnx.Variable) and not isinstance(each, Guarded):
            object.__setattr__(each, "__class__", _guarded_type(type(each)))


def other_readers() -> set[threading.Thread]:
    """The living threads, but for this one, that have used any `Guarded` variable."""
    with _gates.lock:
        return (set(_gates.users) & set(threading.enumerate())) - {threading.current_thread()}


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
    """In the body, the arrays of those that are `Guarded` may be donated and replaced.

    The variables come in the order in which JAX flattens them.
    """
    guarded = list({id(each): each for each in variables if isinstance(each, Guarded)}.values())
    ids = frozenset(map(id, guarded))
    try:
        _gates.close(ids)
        if is_shared := bool(other_readers()) or _gates.has_lookups(ids):
            _wait_for_readers(guarded, is_shared)
        else:  # Only a large array is donated.
            _wait_for_readers([each for each in guarded if _is_large(each)], is_shared)
        others = other_readers()
        _outdated.update({each: set(others) for each in ids})
        yield
    finally:
        _gates.open(ids)


def _wait_for_readers(variables: Sequence[Guarded], is_shared: bool) -> None:
    """In turns, between which all threads go on, so that none waits for long or for ever."""
    ids, start = frozenset(map(id, variables)), time.monotonic()
    fewest: dict[int, int] = {}
    """The references that have been there all the time, as those of a clone are."""
    copy_seconds = sum(map(_nbytes, variables)) / _COPIED_BYTES_A_SECOND
    patience = min(max(copy_seconds, LEAST_PATIENCE_SECONDS), MOST_PATIENCE_SECONDS)
    for turn in itertools.count():
        end = time.monotonic() + min(_FIRST_TURN_SECONDS * 1.5**turn, _LONGEST_TURN_SECONDS)
        while (now := time.monotonic()) < end:
            ahead: frozenset[int] = frozenset()
            if not _gates.has_lookups(ids):
                counts = {id(variable): _other_references(variable) for variable in variables}
                fewest = {each: min(n, fewest.get(each, n)) for each, n in counts.items()}
                # What refers to only some of the arrays may be a call that has flattened half of
                # the model, on a thread that has not had its turn.
                is_even = len(set(fewest.values())) == 1 or not is_shared
                if turn and now - start > (patience if is_even else MOST_PATIENCE_SECONDS):
                    passing = {each: counts[each] - fewest[each] for each in counts}
                else:
                    passing = counts
                if not any(passing.values()) or now - start > 2 * MOST_PATIENCE_SECONDS:
                    return _copy([each for each in variables if counts[id(each)]])
                # Such a call may have the other arrays, while new calls wait at the first.
                most = max(passing.values())
                ahead = frozenset(each for each in ids if passing[each] < most)
                ahead = ahead or ids - {id(variables[0])}
            _gates.open(ahead)
            time.sleep(_POLL_SECONDS)
            _gates.close(ahead)
        _gates.open(ids)
        end = time.monotonic() + _FIRST_TURN_SECONDS
        while _gates.num_waiting and time.monotonic() < end:
            time.sleep(_POLL_SECONDS)
        _gates.close(ids)


def _nbytes(variable: Guarded) -> int:
    leaves = jax.tree.leaves(variable.get_raw_value())
    return sum(leaf.size * leaf.dtype.itemsize for leaf in leaves if isinstance(leaf, Array))


def _is_large(variable: Guarded) -> bool:
    return _nbytes(variable) >= LARGE_TABLE_BYTES


def _is_valid(leaf: Any) -> bool:
    return isinstance(leaf, np.ndarray) or (isinstance(leaf, Array) and not leaf.is_deleted())


def _other_references(variable: Guarded) -> int:
    """The most that any of its arrays has."""
    leaves, structure = jax.tree.flatten(variable.get_raw_value())
    if not leaves or not all(map(_is_valid, leaves)):
        return 0
    try:
        variable.set_raw_value(None)
        return max(references_beside(leaves))
    finally:
        variable.set_raw_value(structure.unflatten(leaves))


def _copy(kept: Sequence[Guarded]) -> None:
    if any(map(_is_large, kept)):
        warn_slow(
            "a frozen table is copied to be changed, since a clone or a long call keeps its array."
            " What keeps it goes on seeing the old rows. Pass the model to jax.jit as an argument"
            " in each call, and keep no clone or leaves of it."
        )
    for variable in kept:
        variable.set_raw_value(jax.tree.map(lambda leaf: leaf.copy(), variable.get_raw_value()))
