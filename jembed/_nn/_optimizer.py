"""The NNX optimizer."""

import dataclasses
import functools
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

from jembed._core._followed import Line, mark_stepped
from jembed._core._kernel_types import Window
from jembed._kinds._kind import kind_of
from jembed._kinds._pinned import to_device_memory
from jembed._nn._collection import CollectionTable, collection_of
from jembed._nn._table_names import key_of, named_variables
from jembed._nn._table_state import (
    KnownTable,
    OffloadedState,
    ResidentState,
    StateTree,
    table_called,
)
from jembed._tables._owners import FoundTables, find_tables
from jembed._tables._table_param import KIND, TableParam, offloaded_of
from jembed.offload import FollowedState, use_optimizer
from jembed.optim import _step
from jembed.optim._assignment import (
    Sparse,
    TableTrainer,
    assign,
    goes_through_tx,
    init_state,
    trained_labels,
    trainer_of,
    with_chain,
)
from jembed.optim._chain import logical_shapes
from jembed.optim._dense_optimizer import check_beside_rules, seen_through
from jembed.optim._row_by_row import NeedsEveryRow
from jembed.optim._state import OpaqueState, for_users, opened

_paths_of: weakref.WeakKeyDictionary[Any, set[tuple]] = weakref.WeakKeyDictionary()
"""Where optimizers have found a module's variables. Only this tells two tables that are alike."""


class Optimizer(nnx.Pytree):
    """Trains an NNX model's tables with sparse rules, and its other parameters with optax.

    It takes the place of `nnx.Optimizer`. Take the gradients with `jembed.grad`, and donate the
    model and the optimizer to the step, as in `nnx.jit(step, donate_argnums=(0, 1))`, so that the
    tables are updated in place.

    Args:
        model: An NNX module.
        tx: The optax transformation for every parameter that has no rule of its own. Beside a rule,
            one that couples parameters, holds gradients back, skips steps or freezes the table is
            refused, unless `jembed.optim.dense_only` marks it.
        wrt: An NNX filter that selects the variables to train.
        sparse: How to train the tables, as one value for all or as a mapping by table. "tx" sends
            the touched rows through `tx`, together with the dense parameters. A rule of
            `jembed.optim` trains them in a fused kernel, which is faster. `None` sends the whole
            table through `tx`, with a dense gradient. A key is a table's module, its name, or its
            module's path, such as "user.history", and `...` stands for all the other tables.
        clip_norm: The largest norm that all the gradients together, dense and sparse, may have.
            Larger ones are scaled down to it. `None` sets no limit.
        skip_nonfinite: Whether to skip a step whose gradients hold an infinity or a NaN. The
            parameters and the state then stay as they are, including the count of steps.

    Attributes:
        step: How many steps have been taken.
        opt_state: The state of `tx`. Its rows for a table with "tx" are in `table_states`.
        table_states: The rules' states, by table. Neighbouring tables of a collection that share an
            array and a rule have one state, under the first one's name. That of a sharded or an
            offloaded table shows only its `count`. `read_state` and `write_state` work for all.

    Raises:
        TypeError: If `tx` is not an optax transformation, `sparse` holds something other than
            rules, or a table that is offloaded or in pinned host memory has no rule.
        ValueError: If `sparse` names an unknown table or leaves one out, only some of the tables in
            one array have `None`, `tx` does not suit `sparse`, or `clip_norm` is not positive.

    Examples:
        >>> import jembed, numpy as np, optax
        >>> from flax import nnx
        >>> rows = np.array([[1.0, 2.0], [3.0, 4.0], [5.0, 6.0]])
        >>> embed = jembed.Embed(3, 2, embedding_init=rows, rngs=nnx.Rngs(0))
        >>> optimizer = jembed.Optimizer(embed, optax.sgd(0.1), sparse=jembed.optim.sgd(0.5))
        >>> @nnx.jit(donate_argnums=(0, 1))
        ... def train_step(embed, optimizer, ids):
        ...     optimizer.update(embed, jembed.grad(lambda embed: embed(ids).sum())(embed))
        >>> train_step(embed, optimizer, np.array([2, 0, 2]))
        >>> embed.embedding[...].tolist()
        [[0.5, 1.5], [3.0, 4.0], [4.0, 5.0]]
    """

    _tx_sees_tables = False
    _chain = None
    _is_checked = True
    _tables: tuple[KnownTable, ...] = ()

    def __init__(
        self,
        model: Any,
        tx: optax.GradientTransformation,
        *,
        wrt: Any = nnx.Param,
        sparse: Sparse = None,
        clip_norm: float | None = None,
        skip_nonfinite: bool = False,
    ) -> None:
        _step.check_settings(tx, clip_norm)
        trained = dict(nnx.to_flat_state(nnx.state(model, wrt)))
        if isinstance(sparse, Mapping):
            sparse = {key_of(table): rule for table, rule in sparse.items()}
        found = find_tables(model)
        trained_tables = [each for each in found if each.path in trained]
        params = [each for each in trained_tables if isinstance(each.variable, TableParam)]
        assignments = assign(named_variables(params), sparse)
        kinds = {each.path: kind_of(each.variable) for each in trained_tables}
        for path in kinds.keys() - {assignment.path for assignment in assignments}:
            kinds[path].check_dense_update()
        offloaded = tuple((table, x.path) for x in found if (table := offloaded_of(x.variable)))

        self.tx = tx
        self.wrt = wrt
        self.clip_norm = clip_norm
        self.skip_nonfinite = skip_nonfinite
        self._assignments = nnx.static(assignments)
        self._is_dense = nnx.All(wrt, nnx.Not(_PathIn(frozenset(a.path for a in assignments))))
        # The host follows the steps for an offloaded table, even for one that is not trained.
        state = (
            functools.partial(FollowedState, line=Line("the optimizer"))
            if offloaded
            else nnx.OptState
        )
        self.step = state(jnp.zeros((), np.uint32))
        self.opt_state = nnx.data(self._first_dense_state(model))
        self._is_checked = self._check_tx(model, None)
        assignments = self._assignments
        states: Any = {a.label: init_state(a, trained[a.path].get_value()) for a in assignments}
        for a in assignments:
            own, variable = jax.tree.map(kinds[a.path].new_state, states[a.label]), trained[a.path]
            is_cache = offloaded_of(variable) is not None
            states[a.label] = (
                OpaqueState(own) if is_cache else for_users(own, variable.get_raw_value())
            )
        self.table_states = nnx.data(states)
        self._tables = nnx.static(tuple(_known_tables(found)))
        for each in (each for each in found if isinstance(each.module, nnx.Module)):
            _paths_of.setdefault(each.module, set()).add(each.path)
        self._offloaded = nnx.static(offloaded)
        # It tells a copy of this optimizer, with the state of the cached rows, from another one.
        self._identity = nnx.static(object() if offloaded else None)
        tags = {a.label: kinds[a.path].rounding_tags() for a in assignments}
        self._tags = nnx.data({label: own for label, own in tags.items() if own is not None})

    def _first_dense_state(self, model: Any) -> Any:
        try:
            return self._init_tx(model)
        except NeedsEveryRow:
            raise
        except ValueError:  # Its masks or labels may be trees of the whole model.
            self._tx_sees_tables = True
        return self._init_tx(model)

    def _init_tx(self, model: Any) -> Any:
        tx, in_tx = self._dense_tx(), {a.path for a in self._assignments if goes_through_tx(a)}
        shapes, paths = _shapes_of(model, nnx.Any(self._is_dense, _PathIn(frozenset(in_tx))))
        assignments, chain = with_chain(self._assignments, tx, shapes, paths)
        if chain is None:
            return nnx.Optimizer(model, tx, wrt=self._is_dense).opt_state
        self._assignments, self._chain = nnx.static(assignments), nnx.static(chain)

        def init(dense: nnx.State) -> Any:
            # The dense variables stay as they are, so that their state gets their metadata.
            shown = nnx.to_flat_state(chain.with_tables(dense, chain.few_rows()))
            tables = {path: rows for path, rows in shown if path in in_tx}
            state = tx.init(nnx.from_flat_state(dict(nnx.to_flat_state(dense)) | tables))
            return chain.without_slots(state)

        only_dense = optax.GradientTransformation(init, tx.update)  # type: ignore[arg-type]
        return nnx.Optimizer(model, only_dense, wrt=self._is_dense).opt_state

    def _check_tx(self, model: Any, options: Mapping[str, Any] | None) -> bool:
        """Refuses a `tx` that does not suit `sparse`. False if only a step's options can tell."""
        (whole, paths), (dense, _) = _shapes_of(model, self.wrt), _shapes_of(model, self._is_dense)
        tables = trained_labels(paths, self._assignments)
        is_checked = check_beside_rules(self.tx, whole, dense, tables, self.skip_nonfinite, options)
        return (self._chain is None or self._chain.check(options)) and is_checked

    def _dense_tx(self) -> Any:
        if not self._tx_sees_tables:
            return self.tx
        in_tx = {a.path for a in self._assignments if goes_through_tx(a)}
        places = {a.path: optax.MaskedNode() for a in self._assignments if a.path not in in_tx}

        def widen(state: nnx.State) -> nnx.State:
            return nnx.from_flat_state({**dict(nnx.to_flat_state(state)), **places})

        def narrow(state: nnx.State) -> nnx.State:
            return nnx.from_flat_state(p for p in nnx.to_flat_state(state) if p[0] not in places)

        return seen_through(self.tx, widen, narrow)

    def update(self, model: Any, grads: Any, /, **kwargs: Any) -> None:
        """Takes one step, which changes the model and the optimizer in place.

        Args:
            model: The NNX module to update.
            grads: Its gradients, from `jembed.grad` or `nnx.grad`. A dense gradient makes a table's
                rule update every row.
            **kwargs: Extra arguments, such as `value=loss`, for `tx.update` and for the rules of
                `from_optax`.

        Raises:
            ValueError: If a gradient has the wrong shape, or a table with a rule has none.
            TypeError: If an offloaded table has a dense gradient.

        Examples:
            >>> import jembed, numpy as np, optax
            >>> from flax import nnx
            >>> rows = np.array([[1.0, 2.0], [3.0, 4.0], [5.0, 6.0]])
            >>> embed = jembed.Embed(3, 2, embedding_init=rows, rngs=nnx.Rngs(0))
            >>> optimizer = jembed.Optimizer(embed, optax.sgd(0.1), sparse=jembed.optim.sgd(0.5))
            >>> optimizer.update(embed, jembed.grad(lambda embed: embed([2, 0, 2]).sum())(embed))
            >>> embed.embedding[...].tolist(), int(optimizer.step[...])
            ([[0.5, 1.5], [3.0, 4.0], [4.0, 5.0]], 1)
        """
        if not self._is_checked:
            self._check_tx(model, nnx.as_pure(kwargs))
        grads = grads if isinstance(grads, nnx.State) else nnx.state(grads)
        dense_grads, table_grads, _ = nnx.split_state(grads, self._is_dense, TableParam, ...)
        by_path = dict(nnx.to_flat_state(to_device_memory(nnx.as_pure(table_grads))))
        tables = dict(nnx.to_flat_state(nnx.state(model, TableParam)))
        kinds = {path: kind_of(table) for path, table in tables.items()}
        if self.clip_norm is not None or self._chain is not None:  # These may sum over the rows.
            for path in filter(by_path.__contains__, kinds):
                by_path[path] = kinds[path].in_repeatable_order(by_path[path])
        prepared = _step.prepare(
            nnx.as_pure(dense_grads),
            by_path,
            self._assignments,
            self.clip_norm,
            self.skip_nonfinite,
            nnx.as_pure(kwargs),
        )
        params, state = nnx.as_pure((nnx.state(model, self._is_dense), self.opt_state))
        for path, grad in prepared.tables.items():
            if grad is not None:
                kinds[path].check_gradient(grad)
        holders = [opened(self.table_states[a.label]) for a in self._assignments]
        old = _step.Trained(
            params,
            state,
            self.step[...],
            {path: tables[path].get_value() for path in prepared.tables},
            jax.tree.map(lambda variable: variable.get_value(), holders, is_leaf=_is_variable),
        )
        tags = {
            a.path: self._tags[a.label][...] for a in self._assignments if a.label in self._tags
        }
        params, state, step, arrays, states = _step.take_step(
            self._dense_tx(), self._chain, self._assignments, old, prepared, tags
        )

        # Nothing is written until all has been computed, so that an error changes nothing.
        nnx.update(model, params)
        _store((self.opt_state, holders, self.step), (state, states, step))
        for path, array in arrays.items():
            tables[path].set_value(array)
        if self._offloaded:
            followed = tables, holders, self.step, self._tags
            for variable in jax.tree.leaves(followed, is_leaf=_is_variable):
                mark_stepped(variable)

    def read_state(self, table: Any, ids: Any) -> dict[str, np.ndarray]:
        """Reads the state of some of a table's rows by id, wherever it is stored.

        The slots of `jembed.optim`'s rules are "accumulator", "velocity", "first_moment",
        "second_moment" and "linear". Those of optax have their path in its state, such as "0.mu".
        Call it outside `jit`, and in a job of several processes in all of them alike.

        Args:
            table: The table's module, one of a collection's `tables`, or its name or its path.
            ids: Integers of any shape. A virtual table takes any 64-bit keys, and gives the initial
                state for one that has no row.

        Returns:
            A NumPy array for each slot, of shape `[*ids.shape, features]`, or `ids.shape` for a
            slot with one number for each row. The axes of a table's layers come before those.

        Raises:
            IndexError: If an id is out of range.
            ValueError: If `table` is not exactly one of the model's tables.
            TypeError: If it is called under `jit`.

        Examples:
            >>> import jembed, optax
            >>> from flax import nnx
            >>> embed = jembed.Embed(3, 2, rngs=nnx.Rngs(0))
            >>> rule = jembed.optim.rowwise_adagrad(0.5)
            >>> optimizer = jembed.Optimizer(embed, optax.sgd(0.1), sparse=rule)
            >>> optimizer.update(embed, jembed.grad(lambda embed: embed([2, 0, 2]).sum())(embed))
            >>> optimizer.read_state(embed, [2, 1])["accumulator"].tolist()
            [4.0, 0.0]
        """
        return self._state_of(table).read(ids)

    def write_state(self, table: Any, ids: Any, state: Mapping[str, Any]) -> None:
        """Sets the state of some of a table's rows by id, wherever it is stored.

        The rows and the counts of steps are not changed. Call it as you would `read_state`.

        Args:
            table: The table's module, one of a collection's `tables`, or its name or its path.
            ids: Integers of any shape. If an id repeats, its last state counts. A virtual table
                takes keys that have a row.
            state: Arrays for some or all of the slots, as `read_state` returns them.

        Raises:
            IndexError: If an id is out of range.
            ValueError: If `table` is not exactly one of the model's tables, a slot is unknown or
                has the wrong shape, or a key has no row. Nothing has changed then.
            TypeError: If it is called under `jit`.

        Examples:
            >>> import jembed, optax
            >>> from flax import nnx
            >>> embed = jembed.Embed(3, 2, rngs=nnx.Rngs(0))
            >>> rule = jembed.optim.rowwise_adagrad(0.5)
            >>> optimizer = jembed.Optimizer(embed, optax.sgd(0.1), sparse=rule)
            >>> optimizer.write_state(embed, [2], {"accumulator": [9.0]})
            >>> optimizer.read_state(embed, [2, 1])["accumulator"].tolist()
            [9.0, 0.0]
        """
        self._state_of(table).write(ids, state)

    def set_step(self, step: int) -> None:
        """Sets `step`, and the counts that the rules and `tx` keep, as if after so many steps.

        Schedules and Adam's bias correction go on from there. So use it once the moments of the
        tables and of the dense parameters have been set too.

        Args:
            step: The number of steps that have been taken.

        Raises:
            ValueError: If `step` is negative, or does not fit in an int32.

        Examples:
            >>> import jembed, optax
            >>> from flax import nnx
            >>> embed = jembed.Embed(3, 2, rngs=nnx.Rngs(0))
            >>> optimizer = jembed.Optimizer(embed, optax.sgd(0.1), sparse=jembed.optim.adam(0.1))
            >>> optimizer.set_step(500)
            >>> int(optimizer.table_states["embedding"].count[...])
            500
        """
        self._state_tree().set_step(step)

    def _state_tree(self) -> StateTree:
        parts = "step", "opt_state", "table_states"
        return StateTree({part: getattr(self, part) for part in parts})

    def _state_of(self, table: Any) -> ResidentState | OffloadedState:
        known = table_called(table, self._tables) if isinstance(table, str) else self._find(table)
        for offloaded, path in self._offloaded:
            if path == known.path:
                trainer = use_optimizer({path: offloaded}, self).get(offloaded)
                return OffloadedState(offloaded, trainer, known.names[0])
        return ResidentState(known, known.assignment_among(self._assignments), self._state_tree())

    def _find(self, table: Any) -> KnownTable:
        """A copy of a module, as `jax.jit` returns, is known only by its shape and place."""
        if isinstance(table, CollectionTable):
            module, name = collection_of(table), table.name
        else:
            module, name = table, None
        found = find_tables(module) if isinstance(module, nnx.Module) else []
        own = [each for each in found if each.module is module and name in each.windows]
        if not (own := own or [each for each in found if len(found) == 1 and name in each.windows]):
            raise TypeError(
                f"table is a {type(table).__name__}, but must be the module of one table, one of a"
                " collection's `tables`, or a table's name or path."
            )
        variable, window = own[0].variable, own[0].windows[name]
        if (offloaded := offloaded_of(variable)) is not None:
            paths = {path for each, path in self._offloaded if each is offloaded.use(variable)}
        else:
            paths = _paths_of.get(own[0].module, {each.path for each in self._tables})
        name = name or getattr(module, "name", None)
        alike = [
            each
            for each in self._tables
            if each.path in paths
            and each == _known(each.names, each.path, window, variable)
            and name in (None, *each.names)
        ]
        if len(alike) != 1:
            listed = ", ".join(repr(each.names[0]) for each in (alike or self._tables)[:20])
            cause = "could be any of" if alike else "is none of"
            raise ValueError(f"this table {cause} the optimizer's: {listed}. Pass the path of one.")
        return alike[0]


def _known(names: Sequence[Any], path: tuple, window: Window, variable: Any) -> KnownTable:
    kind = variable.get_metadata(KIND, "device")
    return KnownTable.of(names, path, window, variable.get_raw_value(), kind)


def _known_tables(found: Sequence[FoundTables]) -> list[KnownTable]:
    variables = {each.path: each.variable for each in found}
    return [_known(t.names, t.path, t.window, variables[t.path]) for t in named_variables(found)]


def _shapes_of(model: Any, chosen: Any) -> tuple[nnx.State, list[tuple]]:
    """The shapes of some variables' values, and the path of the variable of each leaf."""
    flat = nnx.to_flat_state(nnx.state(model, chosen))
    values = (x.get_raw_value() if _is_variable(x) else x for x in flat.leaves)
    shapes = dict(zip(flat.paths, map(logical_shapes, values), strict=True))
    paths = [path for path, value in shapes.items() for _ in jax.tree.leaves(value)]
    return nnx.from_flat_state(shapes), paths


def _store(variables: Any, values: Any) -> None:
    jax.tree.map(
        lambda variable, value: variable.set_value(value),
        variables,
        values,
        is_leaf=_is_variable,
    )


def _is_variable(node: Any) -> bool:
    return isinstance(node, nnx.Variable)


@dataclasses.dataclass(frozen=True)
class _PathIn:
    paths: frozenset[tuple]

    def __call__(self, path: tuple, _: Any) -> bool:
        return path in self.paths


@trainer_of.register
def _(optimizer: Optimizer) -> TableTrainer:
    return TableTrainer(
        optimizer._assignments,
        optimizer.table_states,
        optimizer._tags,
        optimizer.step,
        optimizer._offloaded,
        optimizer._identity,
    )
