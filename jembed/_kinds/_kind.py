"""What every kind of table answers: how it is made, looked up, trained and saved.

A variable's metadata names its kind. An instance is a passing view of one variable, so it never
enters a pytree and is no part of what is saved. What a kind does not override, it refuses by name.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, ClassVar, NamedTuple, NoReturn

import numpy as np
from flax import nnx
from jax import Array

from jembed._blocks._stored_tables import StoredTable
from jembed._blocks._table_rows import TableRows
from jembed._core._kernel_types import IdPolicy
from jembed._ids._slots import ids_for
from jembed._tables._key_index import KeyIndex
from jembed._tables._layout import Location
from jembed._tables._owners import TableOwner
from jembed._tables._placement import MEMORIES, kind_named_by
from jembed._tables._table import Table
from jembed._tables._table_param import KIND, FrozenTable


@dataclasses.dataclass(frozen=True, eq=False)
class TableKind:
    """A subclass has a `name`. If it `is_memory`, then `Placement(memory=name)` chooses it."""

    variable: Any
    key_index: KeyIndex | None = None
    locate: Callable[[], Location] | None = None
    """None if the view is of all the tables of the variable."""

    description: ClassVar[str]
    """Completes "the table is ...", in errors."""

    def __init_subclass__(cls, name: str, is_memory: bool = False) -> None:
        _KINDS[name] = cls
        if is_memory:
            MEMORIES.append(name)

    @classmethod
    def make(cls, new: "NewVariable") -> Any:
        """The variable of a new table."""
        raise NotImplementedError

    @functools.cached_property
    def location(self) -> Location:
        assert self.locate is not None
        return self.locate()

    def refuse(self, action: str) -> NoReturn:
        name = "the table" if self.locate is None else self.location.policy.table_name
        raise TypeError(f"{name} is {self.description}, so it cannot {action}.")

    # Lookups

    @property
    def num_embeddings(self) -> int | None:
        return self.location.window.num_rows

    @property
    def padding_id(self) -> int | None:
        return self.location.policy.padding_id

    def resolve_ids(self, inputs: Any) -> Any:
        """What the variable's array is indexed with, for the inputs of a lookup."""
        return ids_for(None, inputs)

    def as_array(self, action: str) -> Any:
        """The variable's value, for an `action` that needs a row for each id in one array."""
        self.refuse(action)

    def top_k(self, queries: Any, k: int, exclude: Any, include: Any, bias: Any) -> tuple[Any, Any]:
        self.refuse("be searched")

    # Rows by id

    def read(self, ids: Any) -> Array:
        self.refuse("be read")

    def write(self, ids: Any, rows: Any) -> None:
        self.refuse("be written to")

    def iter_rows(self, batch_size: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        self.refuse("list its rows")

    def contains(self, ids: Any) -> np.ndarray:
        self.refuse("tell which ids it has")

    def count_keys(self) -> int:
        if (count := self.num_embeddings) is None:
            self.refuse("count its keys")
        return count

    def check_can_evict(self) -> None:
        raise TypeError(
            f"{self.location.policy.table_name} has a row for every id, so none can be evicted or"
            " deleted. That is for tables with num_embeddings=None."
        )

    def delete(self, keys: Any) -> int:
        self.refuse("delete keys")

    def evict(
        self, unseen_for: int | None, fewer_than: int | None, norm_below: float | None
    ) -> int:
        self.refuse("evict")

    # Its store, if it has one

    def flush(self) -> Any:
        return None

    @property
    def last_flush(self) -> Any:
        return None

    def close(self, flush: bool) -> None:
        return None

    def stats(self) -> dict[str, Any]:
        self.refuse("count its hits and bytes")

    # Training

    def check_dense_update(self) -> None:
        """Raises unless optax can train the variable as a whole."""
        self.refuse("be trained by tx. Give it a rule, with `sparse`")

    def check_gradient(self, grad: Any) -> None:
        """Raises if a rule cannot apply it."""

    def in_repeatable_order(self, grad: Any) -> Any:
        """The same gradient, of which a sum over all the rows has the same bits in every run."""
        return grad

    def new_state(self, value: Any) -> nnx.OptState:
        """The variable for one array of a rule's state."""
        return nnx.OptState(value)

    def rounding_tags(self) -> nnx.Variable | None:
        """What the optimizer must keep if a row's number does not decide its rounding."""
        return None

    # Checkpoints, deltas, weight files and frozen copies

    def rows_in(self, stored: StoredTable) -> TableRows:
        """One of the variable's tables, given the arrays that have an entry for each row."""
        self.refuse("be saved or copied")

    def frozen_policies(self, copy: TableOwner) -> list[IdPolicy]:
        """Describes the tables of a frozen `copy`, whose array has all their rows."""
        return copy.policies


class NewVariable(NamedTuple):
    """What a module asks of `TableKind.make`."""

    table: Table
    """The first of the variable's tables. They all have its kind of placement."""
    key: Array
    name: str | None
    label: str
    """As errors call the table."""
    initial_value: Callable[[Callable], Any]
    """Makes all the rows, with a function like `make_tables`."""
    metadata: Mapping[str, Any]


_KINDS: dict[str, type[TableKind]] = {}


def kind_of(
    variable: Any, key_index: KeyIndex | None = None, locate: Callable[[], Location] | None = None
) -> TableKind:
    """An ordinary table names no kind, as in `nnx.Embed`, and a frozen one has its own type."""
    name = variable.get_metadata(KIND, "device") if isinstance(variable, nnx.Variable) else "device"
    if isinstance(variable, FrozenTable):
        name = "frozen" if key_index is None else "keyed"
    return _KINDS[name](variable, key_index, locate)


def kind_called(name: str) -> TableKind:
    """For what needs no variable."""
    return _KINDS[name](None)


def make_variable(new: NewVariable) -> Any:
    if (name := kind_named_by(new.table.placement, new.label)) != "device":
        new = new._replace(metadata={**new.metadata, KIND: name})
    return _KINDS[name].make(new)
