"""The user's batches, and the place in them up to which the user's loop has come."""

import collections
import contextlib
import copy
import gc
import weakref
from collections.abc import Iterable, Iterator
from types import CellType
from typing import Any

import jax
import numpy as np

_PROTOCOL = ("get_state", "set_state")
_DEEPEST_WRAPPING = 8

_unyielded: weakref.WeakKeyDictionary[Any, collections.deque] = weakref.WeakKeyDictionary()
_unyielded_of_builtins: collections.deque[tuple[Any, Any]] = collections.deque(maxlen=8)
"""`map` and its like take no weak reference, so the latest few are kept alive."""


def _unyielded_of(iterator: Any, *, make: bool) -> collections.deque:
    """What a `prefetch` that ended early had read from an iterator that cannot be moved back."""
    none: collections.deque = collections.deque()
    with contextlib.suppress(TypeError):
        return _unyielded.setdefault(iterator, none) if make else _unyielded.get(iterator, none)
    for other, batches in list(_unyielded_of_builtins):
        if other is iterator:
            return batches
    if make:
        _unyielded_of_builtins.append((iterator, none))
    return none


class Source:
    """An iterator that is read ahead. It may have a state, as grain's do.

    A program that holds such an iterator saves its state, which would skip the batches that were
    read ahead. So while there are any, this object answers its `get_state` and `set_state`.

    Attributes:
        epoch: changes when the iterator is moved, which voids the batches that were read ahead.
    """

    def __init__(self, batches: Iterable[Any]) -> None:
        self._iterator: Any = iter(batches)
        self.epoch = 0
        self._is_shared, self._is_ahead = self._iterator is batches, False
        self._own_attributes: dict[str, Any] | None = None
        self._has_state = _has_state(self._iterator)
        self._yielded = self._read = None
        self._ahead: collections.deque = collections.deque()
        """The batches that were read and not yielded, if the program's iterator has no state."""

    @property
    def can_read_ahead(self) -> bool:
        """Not if the program may hold an iterator for whose state this object cannot answer."""
        if self._has_state:
            return not self._is_shared or hasattr(self._iterator, "__dict__")
        return not (self._is_shared and _wraps_one_with_state(self._iterator))

    def read(self) -> tuple[Any, Any]:
        """The next batch, and the iterator's state after it."""
        if self._has_state and not self._is_ahead:
            other = getattr(self._iterator.get_state, "__self__", None)
            if isinstance(other, Source):  # The loop of an earlier prefetch has ended early.
                other.give_back()
            try:
                self._yielded = self._read = self._state_now()
            except (NotImplementedError, TypeError):  # It is a wrapper of one that has none.
                self._has_state = False
        if not self._has_state:
            if not self._is_shared:
                return next(self._iterator), None
            earlier = _unyielded_of(self._iterator, make=False)
            self._ahead.append(earlier.popleft() if earlier else next(self._iterator))
            return self._ahead[-1], None
        self._step_aside()
        try:
            batch = next(self._iterator)
        finally:
            self._read, self._is_ahead = self._state_now(), True
            self._stand_in()
        return batch, self._read

    def note_yielded(self, state: Any) -> None:
        self._yielded = state
        if self._ahead:
            self._ahead.popleft()

    def note_last_failed(self) -> None:
        """The program has had the error of the last read in place of a batch."""
        self._yielded = self._read
        self._ahead.clear()

    def get_state(self) -> Any:
        self._check_has_state()
        return copy.deepcopy(self._yielded) if self._is_ahead else self._iterator.get_state()

    def set_state(self, state: Any) -> None:
        self._check_has_state()
        self._step_aside()
        self._is_ahead, self.epoch = False, self.epoch + 1
        self._iterator.set_state(state)

    def start_prefetch(self) -> None:
        if hasattr(self._iterator, "start_prefetch"):
            self._iterator.start_prefetch()

    def give_back(self) -> None:
        """Moves the program's iterator back to the first batch that was not yielded."""
        if self._ahead:
            _unyielded_of(self._iterator, make=True).extendleft(reversed(self._ahead))
            self._ahead.clear()
        if self._is_ahead and self._is_shared:
            self._step_aside()
            self._is_ahead, self.epoch = False, self.epoch + 1
            # The program may have gone on with the iterator by itself.
            if not _same(self._read, self._yielded) and _same(self._read, self._state_now()):
                self._iterator.set_state(self._yielded)

    def _state_now(self) -> Any:
        return copy.deepcopy(self._iterator.get_state())

    def _stand_in(self) -> None:
        if self._is_shared and self.can_read_ahead:
            attributes = vars(self._iterator)
            self._own_attributes = {n: attributes[n] for n in _PROTOCOL if n in attributes}
            attributes.update(get_state=self.get_state, set_state=self.set_state)

    def _step_aside(self) -> None:
        if self._own_attributes is not None:
            for name in _PROTOCOL:
                vars(self._iterator).pop(name, None)
            vars(self._iterator).update(self._own_attributes)
            self._own_attributes = None

    def _check_has_state(self) -> None:
        if not self._has_state:
            raise TypeError(
                f"the batches come from a {type(self._iterator).__name__}, which has no get_state"
                " and set_state. Give prefetch a loader that has them, such as grain's, with no"
                " generator in between; or count the steps, and skip that many batches to resume."
            )


def _has_state(iterator: Any) -> bool:
    return all(hasattr(iterator, name) for name in _PROTOCOL)


def _wraps_one_with_state(iterator: Any) -> bool:
    """Looks through generators, `map`, `zip`, `islice` and their like."""
    found = [iterator]
    for _ in range(_DEEPEST_WRAPPING):
        parts = gc.get_referents(*found)
        parts += [value for each in found for value in getattr(each, "__dict__", {}).values()]
        found = [part for part in parts if isinstance(part, Iterator | tuple | CellType)]
        if any(isinstance(part, Iterator) and _has_state(part) for part in found):
            return True
    return False


def _same(first: Any, second: Any) -> bool:
    with contextlib.suppress(ValueError):  # Their structures differ.
        return jax.tree.all(jax.tree.map(np.array_equal, first, second))
    return False
