"""What `prefetch` puts in the place of an offloaded table's `Keys`."""

import copy
import dataclasses
import threading
from collections.abc import Sequence
from typing import Any, NoReturn, Self

import jax
import numpy as np

from jembed._core._followed import newest_value
from jembed._ids._ragged import Ragged, offsets_of


@dataclasses.dataclass(eq=False)
class Lease:
    """Keeps the rows of one batch in their slots."""

    slots: np.ndarray
    label: str
    step: Any = None
    """The optimizer's count of steps, as a variable, if the batch is for training."""
    is_valid: bool = True
    is_abandoned: bool = False
    """Its `prefetch` has ended, so it ends when the table serves another batch."""
    step_at_use: Any = None
    """The array that `step` held when the batch was first used."""
    thread: int = dataclasses.field(default_factory=threading.get_ident)

    @property
    def trains(self) -> bool:
        return self.step is not None

    @property
    def awaits_step(self) -> bool:
        """Whether there may be a gradient for its slots that has not been applied."""
        return self.step_at_use is not None and newest_value(self.step) is self.step_at_use

    def use(self) -> None:
        if not self.is_valid:
            raise ValueError(
                f"this batch's slots in {self.label} may hold other rows by now. Use each batch"
                " before taking the next one from prefetch, or raise its `hold`."
            )
        if not self.is_abandoned and threading.get_ident() != self.thread:
            raise RuntimeError(
                f"a batch for {self.label} is used on another thread than the one that took it from"
                " prefetch, whose next batch would change the cache under this step. Let the other"
                " thread make the Keys, and call prefetch where the step runs."
            )
        if self.trains and self.step_at_use is None:
            self.step_at_use = newest_value(self.step)


@dataclasses.dataclass(frozen=True)
class Leased:
    """A pytree's static part, with the leases of its slots. `jit` sees no difference in those."""

    static: Any
    leases: tuple[Lease, ...] = dataclasses.field(compare=False, repr=False)

    def for_copy(self, leaves: Any) -> tuple[Lease, ...]:
        """Only a copy of real arrays keeps them, since `jit` reuses what it traced."""
        arrays = jax.tree.leaves(leaves) if self.leases else []
        is_real = (
            isinstance(array, np.ndarray | jax.Array) and not isinstance(array, jax.core.Tracer)
            for array in arrays
        )
        return self.leases if arrays and all(is_real) else ()


@jax.tree_util.register_pytree_with_keys_class
class Slots(Ragged):
    """The positions of a batch's rows in one table's cache, which `prefetch` yields for `Keys`.

    It is a pytree of an array or of `Bags`, and only its own table takes it. It expires once
    `prefetch` has yielded `hold` more batches. If the `Keys` had offsets, it has the properties of
    `Bags`, such as `positions` and `payload`, and `with_weights`. `pad_sequences` and
    `jagged_attention` then take it as their `bags`.

    Attributes:
        ids: The slots, laid out as the `Keys` were, with -1 for a key that has no row.

    Examples:
        >>> import jembed
        >>> from flax import nnx
        >>> placement = jembed.Placement(memory=jembed.Offload("dram", cache_rows=8))
        >>> embed = jembed.Embed(None, 2, placement=placement, rngs=nnx.Rngs(0))
        >>> embed.write([7], [[1.0, 2.0]])
        >>> slots = next(jembed.prefetch([jembed.Keys([7, 8])], embed, train=False))
        >>> (slots.ids >= 0).tolist()
        [True, False]
        >>> embed(slots).tolist()
        [[1.0, 2.0], [0.0, 0.0]]
    """

    __slots__ = ("_leases", "_rows", "_table", "_trains", "ids")

    def __init__(
        self, ids: Any, table: Any, trains: bool, lease: Lease | None = None, rows: Any = None
    ) -> None:
        self.ids, self._table, self._trains = ids, table, trains
        self._leases = () if lease is None else (lease,)
        self._rows = rows
        """What `ids` index in the place of the cache, if that is another thread's."""

    offsets = property(lambda self: getattr(self.ids, "offsets", None))
    weights = property(lambda self: getattr(self.ids, "weights", None))
    _payload = property(lambda self: getattr(self.ids, "_payload", None))

    @property
    def _places(self) -> tuple[int, ...]:
        offsets_of(self)
        return self.ids._places

    def _with_weights(self, weights: Any) -> Self:
        weighted = copy.copy(self)
        weighted.ids = self.ids._with_weights(weights)
        return weighted

    def _checked_ids(self) -> Any:
        for lease in self._leases:
            lease.use()
        return self.ids

    def __array__(self, *_: Any, **__: Any) -> NoReturn:
        raise TypeError(
            f"these are slots in the cache of {self._table.label}, and only it can look them up."
        )

    def __repr__(self) -> str:
        where = "in the cache of" if self._rows is None else "with its own rows of"
        return f"Slots({self.ids!r}, {where} {self._table.label})"

    def tree_flatten_with_keys(self) -> tuple[list, Leased]:
        (ids, rows), static = self.tree_flatten()
        key = jax.tree_util.GetAttrKey
        return [(key("ids"), ids), (key("_rows"), rows)], static

    def tree_flatten(self) -> tuple[tuple, Leased]:
        return (self._checked_ids(), self._rows), Leased((self._table, self._trains), self._leases)

    @classmethod
    def tree_unflatten(cls, static: Leased, leaves: Sequence[Any]) -> Self:
        (ids, rows), (table, trains) = leaves, static.static
        return cls(ids, table, trains, next(iter(static.for_copy(ids)), None), rows)


def is_for_evaluation(inputs: Any) -> bool:
    return isinstance(inputs, Slots) and not inputs._trains


def carried_rows(inputs: Any) -> Any:
    """The rows that a batch brings along, or None."""
    return inputs._rows if isinstance(inputs, Slots) else None


def stop_gradient_if(array: Any, is_read_only: bool) -> Any:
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
