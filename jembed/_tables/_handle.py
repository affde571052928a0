"""Where a table's rows live, and who may change them. Each kind of table is one `TableHandle`.

A handle is a passing view of a variable. It never enters a pytree, so it is no part of what is
saved. What a kind does not override, it refuses by name.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, ClassVar, NamedTuple, NoReturn

import numpy as np
from flax import nnx
from jax import Array

from jembed._core._kernel_types import IdPolicy, Window
from jembed._ids._slots import ids_for
from jembed._kernels._implementations import Implementation
from jembed._tables._key_index import KeyIndex
from jembed._tables._table import Table


class Location(NamedTuple):
    """One table within the array of its variable."""

    window: Window
    policy: IdPolicy
    implementation: Implementation | None
    max_norm: float | None = None


@dataclasses.dataclass(frozen=True, eq=False)
class TableHandle:
    """A subclass takes precedence over the kinds that were defined before it."""

    variable: Any
    key_index: KeyIndex | None = None
    locate: Callable[[], Location] | None = None
    """None if the handle is for all the tables of the variable."""

    kinds: ClassVar[list[type["TableHandle"]]] = []
    description: ClassVar[str]
    """Completes "the table is ...", in errors."""

    def __init_subclass__(cls) -> None:
        TableHandle.kinds.insert(0, cls)

    @classmethod
    def holds(cls, variable: Any, key_index: KeyIndex | None) -> bool:
        """Whether the variable is of this kind."""
        raise NotImplementedError

    @classmethod
    def make(cls, new: "NewVariable") -> Any:
        """The variable of a new table, or None if its placement is for another kind."""
        return None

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

    def resolve_ids(self, inputs: Any) -> Any:
        """What the variable's array is indexed with, for the inputs of a lookup."""
        return ids_for(None, inputs)

    def as_array(self, action: str) -> Any:
        """The variable's value, for an `action` that needs a row for each id in one array."""
        self.refuse(action)

    def top_k(self, queries: Any, k: int, exclude: Any) -> tuple[Any, Any]:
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

    def check_dense_update(self, path: tuple) -> None:
        """Raises if optax cannot train the variable at this path."""

    def place_state(self, variable: nnx.Variable) -> None:
        """Moves a part of a rule's state for the rows to where those are."""

    def rounding_tags(self) -> nnx.Variable | None:
        """What the optimizer must keep if a row's number does not decide its rounding."""
        return None


class NewVariable(NamedTuple):
    """What a module asks of `TableHandle.make`."""

    table: Table
    """The first of the variable's tables. They all have its kind of placement."""
    key: Array
    name: str | None
    label: str
    """As errors call the table."""
    initial_value: Callable[[], Any]
    """Makes all the rows, on their devices."""
    metadata: Mapping[str, Any]


def handle_of(
    variable: Any, key_index: KeyIndex | None = None, locate: Callable[[], Location] | None = None
) -> TableHandle:
    kind = next(kind for kind in TableHandle.kinds if kind.holds(variable, key_index))
    return kind(variable, key_index, locate)


def make_variable(new: NewVariable) -> Any:
    variables = (kind.make(new) for kind in TableHandle.kinds if "make" in vars(kind))
    return next(variable for variable in variables if variable is not None)
