"""Finds the tables of a model, and the one that some `Keys` are for."""

import collections
from typing import Any

from flax import nnx

from jembed._tables._owners import find_owners, owners_in
from jembed._tables._table_param import TableParam, offloaded_of
from jembed.offload._table import OffloadedTable
from jembed.offload._trainer import Trainer
from jembed.optim._assignment import trainer_of
from jembed.optim._wrappers import Frozen


def _parameters(model: Any) -> dict[tuple, TableParam]:
    return dict(nnx.to_flat_state(nnx.state(model, TableParam)))


def offloaded_tables(model: Any, optimizer: Any = None) -> dict[tuple, OffloadedTable]:
    """By the paths of their caches. From now on they use this model's and optimizer's variables."""
    found = {path: (offloaded_of(param), param) for path, param in _parameters(model).items()}
    tables = {path: table.use(param) for path, (table, param) in found.items() if table}
    if optimizer is not None:
        use_optimizer(tables, optimizer)
    return tables


def use_optimizer(
    tables: dict[tuple, OffloadedTable], optimizer: Any
) -> dict[OffloadedTable, Trainer]:
    """Returns the tables that it trains."""
    if not tables:
        return {}
    if (own := trainer_of(optimizer)) is None:
        raise TypeError(
            f"the optimizer is a {type(optimizer).__name__}, but only jembed.Optimizer trains"
            " offloaded tables."
        )
    paths = {table: path for table, path in own.offloaded if table in tables.values()}
    if not paths:
        raise ValueError(
            f"the optimizer was made for a model without {next(iter(tables.values())).label}. Pass"
            " this model's, or evaluate with train=False."
        )
    trainers = {
        table: Trainer(own, assignment, table.features, table.dtype)
        for table, path in paths.items()
        for assignment in own.assignments
        if assignment.path == path and not isinstance(assignment.rule, Frozen)
    }
    for table, trainer in trainers.items():
        table.use_trainer(trainer)
    return trainers


def batches_yielded(model: Any) -> int | None:
    """By the latest `prefetch` that trained the model's offloaded tables."""
    tables = filter(None, map(offloaded_of, _parameters(model).values()))
    return max((t.batches_yielded for t in tables if t.batches_yielded is not None), default=None)


class TableNames:
    """The names by which `Keys` can refer to a model's tables. None stands for a resident one."""

    def __init__(self, model: Any) -> None:
        self._named: dict[str, set] = collections.defaultdict(set)
        self._all: set[OffloadedTable | None] = set()
        for path, owner in find_owners(model):
            self._all.add(table := offloaded_of(owner.variable))
            for name in owner.input_names(path):
                self._named[name].add(table)

    def find(self, given: Any, path: tuple[str, ...]) -> OffloadedTable | None:
        """The table for `Keys` with this `table=`, at this path in a batch."""
        where = f"the Keys at {'.'.join(('batch', *path))}"
        if len(owners := owners_in(given)) == 1:
            if (table := offloaded_of(owners[0].variable)) not in self._all:
                raise ValueError(f"{where} are for a table that is not part of the model.")
            return table
        # The longest name comes first, and then the innermost.
        spans = [(start, end) for end in range(len(path), 0, -1) for start in range(end)]
        names = [".".join(path[start:end]) for start, end in spans] if given is None else [given]
        offloaded = self._all - {None}
        tables = next((self._named[name] for name in names if name in self._named), None)
        if tables is None and given is None:
            tables = offloaded or {None}
        if tables is None or len(tables) > 1:
            known = sorted(name for name, own in self._named.items() if len(own) == 1)
            raise KeyError(
                f"{where} name {'no' if given is None else repr(given) + ', which is no'} single"
                f" table or feature of the model. Name them in the batch, or with table=, after one"
                f" of: {', '.join(map(repr, known[:30]))}."
            )
        return next(iter(tables))
