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
from jembed.offload._device_cache import CacheVariable, first_tags
from jembed.offload._format import StateColumn
from jembed.offload._table_store import Training
from jembed.optim._assignment import Assignment, TableTrainer, init_state
from jembed.optim._base import Rule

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

        by_name = _by_name(optimizer.states[assignment.label].slots)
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
