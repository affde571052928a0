"""What `prefetch` puts in the place of an offloaded table's `Keys`."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NoReturn, Self

import jax
import numpy as np


@dataclasses.dataclass(eq=False)
class Lease:
    """Keeps the rows of one batch in their slots."""

    slots: np.ndarray
    trains: bool
    is_valid: bool = True
    is_abandoned: bool = False
    """Its `prefetch` has ended, so it ends when the table serves another batch."""
    was_used: bool = False


@jax.tree_util.register_pytree_with_keys_class
class Slots:
    """Rows of one table's cache: a pytree of an array or of `Bags`, which only that table takes.

    Attributes:
        ids: laid out as the `Keys` were, with -1 for a key that has no row. For `Bags`, pass these
            to `pad_sequences`.
    """

    __slots__ = ("_lease", "_table", "_trains", "ids")

    def __init__(self, ids: Any, table: Any, trains: bool, lease: Lease | None = None) -> None:
        self.ids, self._table, self._trains, self._lease = ids, table, trains, lease

    def _checked_ids(self) -> Any:
        if self._lease is not None:
            if not self._lease.is_valid:
                raise ValueError(
                    f"this batch's slots in {self._table.label} may hold other rows by now. Use"
                    " each batch before taking the next one from prefetch, or raise its `hold`."
                )
            self._lease.was_used = True
        return self.ids

    def __array__(self, *_: Any, **__: Any) -> NoReturn:
        raise TypeError(
            f"these are slots in the cache of {self._table.label}, and only it can look them up."
        )

    def __repr__(self) -> str:
        return f"Slots({self.ids!r}, in {self._table.label})"

    def tree_flatten_with_keys(self) -> tuple[list, Any]:
        return [(jax.tree_util.GetAttrKey("ids"), self._checked_ids())], (self._table, self._trains)

    def tree_flatten(self) -> tuple[tuple, Any]:
        return (self._checked_ids(),), (self._table, self._trains)

    @classmethod
    def tree_unflatten(cls, static: tuple[Any, bool], leaves: Sequence[Any]) -> Self:
        return cls(leaves[0], *static)


def is_for_evaluation(inputs: Any) -> bool:
    return isinstance(inputs, Slots) and not inputs._trains


def guarded(array: Any, is_read_only: bool) -> Any:
    """The host does not follow what happens to the rows of an evaluation, so nothing may."""
    return jax.lax.stop_gradient(array) if is_read_only else array


def ids_for(table: Any, inputs: Any) -> Any:
    """What the array of an offloaded `table`, or of a resident one (None), is indexed with."""
    if isinstance(inputs, Slots):
        if inputs._table is not table:
            raise ValueError(
                f"these are slots in the cache of {inputs._table.label}, but are looked up in"
                " another table. Name the Keys after their own table, or give them `table=`."
            )
        return inputs._checked_ids()
    if table is not None:
        raise TypeError(
            f"{table.label} is offloaded, so it takes no plain ids. Put jembed.Keys in the batches,"
            " and pass those through jembed.prefetch(batches, model, optimizer)."
        )
    return inputs
