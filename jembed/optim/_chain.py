"""The user's optax transformation, for a tree in which some tables are only their touched rows.

The part of its state that has a row for each row of such a table is kept as a rule's slots are. So
it is sharded, offloaded and saved with the rows. The rest stays in the state of `tx`.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.tree_util import PyTreeDef

from jembed._core._kernel_types import Window, sum_dtype
from jembed._core._values import is_table_value, value_of
from jembed.optim import _row_by_row
from jembed.optim._base import Rule, rows_in
from jembed.optim._row_by_row import NeedsEveryRow, Rows
from jembed.optim._touched_rows import Touched
from jembed.optim._tx_program import (
    HOLDING_BACK,
    Program,
    has_state,
    shapes_of,
    trace,
    updating,
    with_stand_ins,
)


class _Slot(NamedTuple):
    table: int
    """Its place among the parameters' leaves."""
    name: str


def logical_shapes(params: Any) -> Any:
    """With one leaf for each table, of the shape that it has for its user."""

    def one(leaf: Any) -> Any:
        if not is_table_value(leaf):
            return shapes_of(leaf)
        return value_of(leaf).as_gradient(jax.ShapeDtypeStruct(leaf.shape, leaf.dtype))

    return jax.tree.map(one, params, is_leaf=is_table_value)


@dataclasses.dataclass(frozen=True)
class Chain:
    tx: Any
    structure: PyTreeDef
    """Of the parameters that `tx` sees."""
    shapes: tuple[jax.ShapeDtypeStruct, ...]
    tables: tuple[tuple[int, str], ...]
    """The places among the leaves of those that are tables, and their names."""

    @classmethod
    def of(cls, tx: Any, params: Any, tables: Mapping[int, str], layered: Collection[int]) -> Self:
        shapes, structure = jax.tree.flatten(logical_shapes(params))
        for place, name in tables.items():
            if (shape := shapes[place]).ndim != 2 and place not in layered:
                raise ValueError(
                    f'table {name!r} has the shape {shape.shape}, but sparse="tx" is for matrices.'
                    " Give it jembed.optim.from_optax(tx)."
                )
            shapes[place] = jax.ShapeDtypeStruct(
                (math.prod(shape.shape[:-1]), shape.shape[-1]), sum_dtype(shape.dtype)
            )
        return cls(tx, structure, tuple(shapes), tuple(sorted(tables.items())))

    def __hash__(self) -> int:  # jit hashes this on every call.
        return hash(self.tables)

    # What it does to rows

    @functools.cached_property
    def _few_rows(self) -> dict[int, int]:
        """For each table a small number of rows, which no table has."""
        taken = {max(self.shapes[place].shape[0], 2) for place, _ in self.tables}
        free = (count for count in itertools.count(2) if count not in taken)
        return {place: next(free) for place, _ in self.tables}

    def _params(self, *, is_whole: bool) -> Any:
        shapes = list(self.shapes)
        for place, count in self._few_rows.items():
            num_rows, width = shapes[place].shape
            shape = max(num_rows, 2) if is_whole else count, width
            shapes[place] = jax.ShapeDtypeStruct(shape, shapes[place].dtype)
        return self.structure.unflatten(shapes)

    @functools.cached_property
    def _states(self) -> tuple[Any, Any]:
        """The shapes of the state, for whole tables and for a few rows."""
        whole = shapes_of(jax.eval_shape(self.tx.init, self._params(is_whole=True)))
        if has_state(whole, HOLDING_BACK):
            raise NeedsEveryRow(
                self.tables[0][1],
                "holds gradients back for a later step, which may touch other rows"
                " (jembed.optim.accumulate adds them up instead)",
            )
        few = shapes_of(jax.eval_shape(self.tx.init, self._params(is_whole=False)))
        if jax.tree.structure(whole) != jax.tree.structure(few):
            raise NeedsEveryRow(self.tables[0][1], "treats a table by its number of rows")
        return whole, few

    @functools.cached_property
    def _slots(self) -> list[_Slot | None]:
        """For each leaf of the state: the slot that it is, if it has rows."""
        whole, few = self._states
        paths = [path for path, _ in jax.tree.leaves_with_path(self._params(is_whole=True))]
        by_count = {count: place for place, count in self._few_rows.items()}
        slots: list[_Slot | None] = []
        for (path, own), small in zip(
            jax.tree.leaves_with_path(whole), jax.tree.leaves(few), strict=True
        ):
            if own.shape == small.shape:
                slots.append(None)
                continue
            place = by_count.get(small.shape[0]) if small.ndim == own.ndim else None
            if (
                place is None
                or {own.shape[1:], small.shape[1:]} not in ({()}, {self.shapes[place].shape[1:]})
                or not jnp.issubdtype(own.dtype, jnp.floating)
            ):
                name = dict(self.tables).get(place, self.tables[0][1])  # type: ignore[arg-type]
                raise NeedsEveryRow(name, f"has a state of {own.dtype}{list(own.shape)}")
            # The name must not say how the table is stacked or sharded.
            if path[(cut := len(path) - len(paths[place])) :] == paths[place]:
                path = path[:cut]
            name = jax.tree_util.keystr(path, simple=True, separator=".").replace("/", ".")
            slots.append(_Slot(place, name or "state"))
        return slots

    def check(self, options: Mapping[str, Any] | None = None) -> bool:
        """Refuses a `tx` that needs every row. False if it cannot tell without a step's options."""
        slots, names = self._slots, dict(self.tables)

        def program(options: Mapping[str, Any], is_whole: bool) -> Program:
            params, update = self._params(is_whole=is_whole), updating(self.tx, options)
            state = self._states[not is_whole]
            return trace(lambda *own: (self.tx.init(own[2]), update(*own)), params, state, params)

        def attempt(options: Mapping[str, Any]) -> bool:
            whole = program(options, is_whole=True)
            try:
                few = program(options, is_whole=False)
            except (TypeError, ValueError) as error:
                raise NeedsEveryRow(self.tables[0][1], "fails on some of the rows") from error
            grads, state, params = map(jax.tree.leaves, whole.arguments)
            known = {grads[place]: Rows(name, 0, True) for place, name in self.tables}
            known |= {params[place]: Rows(name, 0) for place, name in self.tables}
            for value, slot in zip(state, slots, strict=True):
                known |= {value: Rows(names[slot.table], 0)} if slot else {}
            _row_by_row.check(whole, few, known)
            return True

        return bool(with_stand_ins(attempt) if options is None else attempt(options))

    # Its state

    def few_rows(self) -> list[Array]:
        """Zeros to show `tx.init` in place of the tables."""
        shapes = jax.tree.leaves(self._params(is_whole=False))
        return [jnp.zeros(shapes[place].shape, shapes[place].dtype) for place, _ in self.tables]

    def with_tables(self, dense: Any, tables: Sequence[Any]) -> Any:
        """The tree that `tx` sees, from the other parameters and the tables' rows."""
        leaves = jax.tree.leaves(dense)
        if len(leaves) + len(tables) != len(self.shapes):
            raise ValueError("the gradients do not have the structure of the parameters.")
        for (place, _), rows in zip(self.tables, tables, strict=True):
            leaves.insert(place, rows)
        return self.structure.unflatten(leaves)

    def without_slots(self, state: Any) -> Any:
        leaves, structure = jax.tree.flatten(state)
        pairs = zip(leaves, self._slots, strict=True)
        return structure.unflatten(optax.MaskedNode() if slot else leaf for leaf, slot in pairs)

    def first_slots(self, place: int, rows: Array) -> dict[str, Array]:
        """It is to run under `jit`, which leaves out all the other parameters' state."""
        shapes = jax.tree.leaves(self._params(is_whole=False))
        params = [jnp.zeros(shape.shape, shape.dtype) for shape in shapes]
        params[place] = rows.astype(shapes[place].dtype)
        return self._slots_of(
            place, jax.tree.leaves(self.tx.init(self.structure.unflatten(params)))
        )

    def _slots_of(self, place: int, state: Sequence[Array]) -> dict[str, Array]:
        pairs = zip(self._slots, state, strict=True)
        return {slot.name: leaf for slot, leaf in pairs if slot and slot.table == place}

    def update(
        self,
        tx: Any,
        dense: tuple[Any, Any, Any],
        tables: Sequence[Touched],
        options: Mapping[str, Any],
    ) -> tuple[Any, Any, list[Touched]]:
        """`tx.update(*dense)` with the tables: the dense changes and state, and the new rows."""
        grads, state, params = dense
        touched = dict(zip(dict(self.tables), tables, strict=True))
        others = iter(jax.tree.leaves(state))
        leaves = [touched[s.table].slots[s.name] if s else next(others) for s in self._slots]
        changes, stepped = tx.update(
            self.with_tables(grads, [each.grads for each in tables]),
            jax.tree.structure(self._states[0]).unflatten(leaves),
            self.with_tables(params, [each.values for each in tables]),
            **options,
        )
        changes, leaves = jax.tree.leaves(changes), jax.tree.leaves(stepped)
        new_rows = [
            old._replace(
                values=optax.apply_updates(old.values, changes[place]),
                slots=self._slots_of(place, leaves),
            )
            for place, old in touched.items()
        ]
        changes = [change for place, change in enumerate(changes) if place not in touched]
        leaves = [leaf for leaf, slot in zip(leaves, self._slots, strict=True) if not slot]
        structures = jax.tree.structure(params), jax.tree.structure(state)
        return structures[0].unflatten(changes), structures[1].unflatten(leaves), new_rows


@dataclasses.dataclass(frozen=True, repr=False)
class ThroughTx(Rule):
    """Stands for `sparse="tx"`. It makes a table's slots, and the optimizer takes its steps."""

    chain: Chain | None = None
    place: int = 0
    name = "tx"

    def __repr__(self) -> str:
        return 'sparse="tx"'

    def _first_slots(self, array: Array, window: Window) -> Any:
        value_of(array).check_is_array(
            'be trained with sparse="tx". Use one of the rules of jembed.optim'
        )
        chain = self.chain
        assert chain is not None
        return jax.jit(lambda array: chain.first_slots(self.place, rows_in(array, window)))(array)
