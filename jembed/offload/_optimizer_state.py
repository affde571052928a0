"""Finds the part of an optimizer's state that travels with a table's rows."""

import copy
import functools
import operator
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from jembed._core._followed import Followed, follow
from jembed._tables._table_param import WEAK_SLOT
from jembed.offload._records import StateColumn
from jembed.offload.cache._device_cache import CacheVariable, first_tags
from jembed.offload.stores._client import Training
from jembed.optim._assignment import Assignment, TableTrainer, init_state
from jembed.optim._base import Rule
from jembed.optim._state import opened

_PROBE_ROWS = 3


class FollowedState(Followed, nnx.OptState):
    """The count of steps, or the state of a cache's rows, in an optimizer of offloaded tables."""

    __slots__ = ("is_stepped", *WEAK_SLOT)


class FollowedTags(Followed, CacheVariable):
    __slots__ = ("is_stepped", *WEAK_SLOT)


class Trainer:
    """One optimizer's variables for one table.

    Attributes:
        identity: the same in all the copies of that optimizer.
        state: a variable for each column of `training.state`.
    """

    def __init__(
        self, optimizer: TableTrainer, assignment: Assignment, features: int, dtype: Any
    ) -> None:
        self.identity, self._assignment = optimizer.identity, assignment
        self.training = training_of(assignment.rule, features, dtype)

        by_name = _by_name(opened(optimizer.states[assignment.label]).slots)
        self.state = [by_name[column.name] for column in self.training.state]
        self.step = optimizer.step
        self.tags = optimizer.tags.get(assignment.label)

    def follow(self) -> Self:
        """With the variables that the latest step returned, if it returned new ones."""
        old = [self.step, self.tags, *self.state]
        if all(map(operator.is_, old, new := [*map(follow, old)])):
            return self
        trainer = copy.copy(self)
        trainer.step, trainer.tags, *trainer.state = new
        return trainer

    def make_real(self, cache: Any) -> None:
        """Gives arrays to the variables of an optimizer from `eval_shape`."""
        if not all(isinstance(variable.get_value(), Array) for variable in self.state):
            by_name = _by_name(init_state(self._assignment, cache).slots)
            for column, variable in zip(self.training.state, self.state, strict=True):
                variable.set_value(by_name[column.name])
        if self.tags is not None and not isinstance(self.tags.get_value(), Array):
            self.tags.set_value(first_tags(cache))


class StateOwner:
    """Which optimizer the state in a table's records belongs to.

    A record has room for one optimizer's state. The first that trains a store which was just opened
    goes on from what is stored. Any later one starts afresh, as it would on a resident table.
    """

    def __init__(self, label: str) -> None:
        self._label = label
        self._owner: object | None = None
        self._former: list[object] = []

    @property
    def exists(self) -> bool:
        return self._owner is not None

    def is_another_than(self, trainer: Trainer | None) -> bool:
        return trainer is not None and self.exists and trainer.identity is not self._owner

    def check_has_state(self, trainer: Trainer) -> None:
        if trainer.identity in self._former and trainer.training.state:
            raise ValueError(
                f"another optimizer has trained {self._label} since this one did, and an offloaded"
                " table keeps the state of only one. Make a new optimizer, or restore this one."
            )

    def give_up(self) -> None:
        """Comes before the state is dropped, which may fail halfway."""
        self._former.append(self._owner)

    def pass_to(self, trainer: Trainer) -> None:
        if self.is_another_than(trainer):
            self.give_up()
        self._former = [each for each in self._former if each is not trainer.identity]
        self._owner = trainer.identity


def _by_name(slots: Any) -> dict[str, Any]:
    leaves = jax.tree.leaves_with_path(slots, is_leaf=lambda node: isinstance(node, nnx.Variable))
    return {jax.tree_util.keystr(path, simple=True, separator="/"): leaf for path, leaf in leaves}


@functools.lru_cache(maxsize=256)
def training_of(rule: Rule, features: int, dtype: np.dtype) -> Training:
    with jax.set_mesh(None):
        probe = jnp.asarray(np.arange(_PROBE_ROWS * features).reshape(_PROBE_ROWS, -1) % 7, dtype)
        slots = _by_name(jax.tree.map(np.asarray, rule.init(probe).slots))
    columns = []
    for name, values in slots.items():
        if values.shape in ((_PROBE_ROWS,), (_PROBE_ROWS, features)):
            if (values != values.flat[0]).any():
                raise ValueError(
                    f"the state {name!r} of {rule} starts from the rows' values, which an offloaded"
                    " table does not allow. Use another rule."
                )
            initial_value = float(values.flat[0])
            columns.append(StateColumn(name, values.shape[1:], values.dtype.name, initial_value))
    return Training(getattr(rule, "name", "from_optax"), tuple(columns))
