"""Variables that the host changes between steps, and so must find again in a step's results.

`nnx.jit` writes the results into the variables that it was given. `jax.jit` returns new ones, and
the program goes on with those. The optimizer marks the variables that it sets, the mark leaves the
step in their pytree's static part, and the variables that are built from it report to their `Line`.
"""

import dataclasses
import itertools
import weakref
from collections.abc import Sequence
from typing import Any, NoReturn

import jax
from flax import nnx

from jembed._core._inputs import is_tracing

_VALUE = jax.tree_util.GetAttrKey("value")


class Line:
    """All the copies of one variable. It is in their metadata."""

    def __init__(self, label: str) -> None:
        self.label = label
        self._current: Any = None
        self._result: tuple[Any, Any] | None = None
        """The copy that the latest step returned, and the value that `_current` had then."""
        self._copies: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._numbers = itertools.count()

    def __repr__(self) -> str:
        return f"<{self.label}>"

    def note(self, copy: Any, is_result: bool) -> None:
        if self._current is None:
            return
        self._copies[next(self._numbers)] = copy
        if is_result and self._result and _array_of(copy) is _array_of(self._result[0]):
            # `jit` builds its first results twice, and takes later ones' structure from these.
            object.__setattr__(copy, "is_stepped", True)
        elif is_result:
            self._result = copy, self._current.get_raw_value()

    def newest(self, variable: Any) -> Any:
        if isinstance(variable.get_raw_value(), _Outdated):
            variable = self._current
        # If the value has changed since, the program has put the result back by itself.
        if self._result is not None and variable.get_raw_value() is self._result[1]:
            return self._result[0]
        return variable

    def follow(self, variable: Any) -> Any:
        variable = self.newest(variable)
        if self._result is not None and variable is self._result[0] is not self._current:
            for other in (self._current, *self._copies.values()):
                if other is not variable:
                    nnx.Variable.set_raw_value(other, _Outdated(self.label))
            self._copies.clear()
        self._current, self._result = variable, None
        return variable


@jax.tree_util.register_pytree_node_class
@dataclasses.dataclass(frozen=True)
class _Outdated:
    """The value of a copy that would miss the next swap, and so look up other keys' rows."""

    label: str

    def tree_flatten(self) -> NoReturn:
        raise ValueError(
            f"this copy of {self.label} is out of date: an offloaded table goes on with the model"
            " and the optimizer that the latest step returned. Use those, and change them in place,"
            " as nnx.update does. To skip bad steps, use skip_nonfinite or optax.apply_if_finite."
        )

    @classmethod
    def tree_unflatten(cls, label: str, _: Any) -> "_Outdated":
        return cls(label)

    def is_deleted(self) -> bool:
        return True


@dataclasses.dataclass(frozen=True)
class _Static:
    metadata: tuple[tuple[str, Any], ...]
    is_stepped: bool = dataclasses.field(compare=False)


class Followed:
    """Comes first among the bases of a variable that has a `line`, and a slot for `is_stepped`."""

    __slots__ = ()

    def __init_subclass__(cls) -> None:
        # This takes the place of Flax's own registration.
        jax.tree_util.register_pytree_with_keys(
            cls, _flatten_with_keys, lambda *parts: _unflatten(cls, *parts), _flatten
        )


def _flatten(variable: Any) -> tuple[tuple, _Static]:
    metadata = tuple(sorted(variable.get_metadata().items()))
    return (variable.get_raw_value(),), _Static(metadata, _is_stepped(variable))


def _flatten_with_keys(variable: Any) -> tuple[tuple, _Static]:
    (value,), static = _flatten(variable)
    return ((_VALUE, value),), static


def _unflatten(cls: Any, static: _Static, children: Sequence[Any]) -> Any:
    variable = cls.from_metadata(children[0], dict(static.metadata))
    if is_tracing(children):
        object.__setattr__(variable, "is_stepped", static.is_stepped)
    elif [isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(children)] == [True]:
        variable.get_metadata("line").note(variable, static.is_stepped)
    return variable


def _array_of(variable: Any) -> Any:
    return jax.tree.leaves(variable.get_raw_value())[0]


def _is_stepped(variable: Any) -> bool:
    try:
        return object.__getattribute__(variable, "is_stepped")
    except AttributeError:
        return False


def mark_stepped(variable: Any) -> None:
    """Says that a step under `jit` has set this variable."""
    if isinstance(variable, Followed) and is_tracing(variable):
        object.__setattr__(variable, "is_stepped", True)


def follow(variable: Any) -> Any:
    """The copy of `variable` to go on with. If that is a step's result, the others are void."""
    if not isinstance(variable, Followed):
        return variable
    return variable.get_metadata("line").follow(variable)  # type: ignore[attr-defined]


def newest_value(variable: Any) -> Any:
    """That of the copy which `follow` would give."""
    if isinstance(variable, Followed):
        variable = variable.get_metadata("line").newest(variable)  # type: ignore[attr-defined]
    return variable.get_raw_value()
