"""Finds the offloaded tables of a model, and gives them its variables and its optimizer."""

from typing import Any

from flax import nnx

from jembed._tables._table_param import TableParam, check_can_have_layers, offloaded_of
from jembed.offload._optimizer_state import Trainer
from jembed.offload._table import OffloadedTable
from jembed.optim._assignment import trainer_of
from jembed.optim._wrappers import Frozen


def _parameters(model: Any) -> dict[tuple, TableParam]:
    return dict(nnx.to_flat_state(nnx.state(model, TableParam)))


def offloaded_tables(model: Any, optimizer: Any = None) -> dict[tuple, OffloadedTable]:
    """By the paths of their caches. From now on they use this model's and optimizer's variables."""
    found = {path: (offloaded_of(param), param) for path, param in _parameters(model).items()}
    for _, param in found.values():
        check_can_have_layers(param)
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
