"""Decides whether an optax transformation means the same on the touched rows as on whole tables.

It is given those rows in any order, among spare ones whose gradient, value and state are zero. So
it may do anything within a row. Across rows it may only add up what follows from the gradient and
is zero for a spare row, as a norm does. Two traces, with different numbers of rows, show which axes
are rows, and that nothing depends on how many there are.
"""

import contextlib
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from jembed.optim._tx_program import Operation, Program, Value

_WITH_NUMPY: dict[str, Callable] = {
    "add": np.add, "add_any": np.add, "sub": np.subtract, "mul": np.multiply, "div": np.divide,
    "neg": np.negative, "abs": np.abs, "sign": np.sign, "sqrt": np.sqrt, "square": np.square,
    "max": np.maximum, "min": np.minimum, "pow": np.float_power, "tanh": np.tanh,
    "eq": np.equal, "ne": np.not_equal, "lt": np.less, "le": np.less_equal, "gt": np.greater,
    "ge": np.greater_equal, "and": np.logical_and, "or": np.logical_or, "not": np.logical_not,
    "is_finite": np.isfinite, "clamp": lambda low, x, high: np.clip(x, low, high),
}  # fmt: skip
_COPIES = {"convert_element_type", "copy", "real", "conj", "stop_gradient", "broadcast_in_dim"}
_ELEMENT_WISE = {
    *_WITH_NUMPY, *_COPIES, "select_n", "integer_pow", "rsqrt", "cbrt", "exp", "exp2", "expm1",
    "log", "log1p", "logistic", "erf", "sin", "cos", "atan", "atan2", "floor", "ceil", "round",
    "rem", "xor", "nextafter", "reduce_precision",
}  # fmt: skip
_NEUTRAL = {"reduce_sum": 0, "reduce_or": False, "reduce_and": True}


class Rows(NamedTuple):
    """What is known of a value."""

    table: str | None = None
    """Whose rows it has."""
    spare: Any = None
    """The number that all of a spare row holds, or all of the value. None if it is unknown."""
    is_of_gradient: bool = False


class NeedsEveryRow(ValueError):
    def __init__(self, table: str, reason: str) -> None:
        super().__init__(
            f'tx cannot train table {table!r} on the touched rows alone, as sparse="tx" asks: it'
            f" {reason}. Keep that part to the other parameters with optax.partition or"
            " optax.masked, or give the table a rule of jembed.optim. sparse=None sends the whole"
            " table through tx, at the cost of all its rows in every step."
        )


def check(program: Program, other: Program, known: Mapping[Value, Rows]) -> None:
    """`other` has other numbers of rows than `program`, whose tables' arguments are `known`."""
    facts = dict(known)
    last = next(rows.table for rows in facts.values() if rows.table)
    depends_on_size = "depends on the number of rows, as a mean over the table does"
    for operation, twin in zip(program.operations, other.operations, strict=False):
        inputs = [facts.get(value, Rows(spare=value.constant)) for value in operation.inputs]
        table = next((rows.table for rows in inputs if rows.table), None)
        last = table or last
        if _outline(operation) != _outline(twin):
            raise NeedsEveryRow(last, depends_on_size)
        axes = [*map(_row_axes, operation.outputs, twin.outputs)]
        if table is None and not any(axes):
            spare = _spare(operation, inputs)
            facts |= dict.fromkeys(operation.outputs, Rows(spare=spare))
            continue
        is_of_gradient = any(rows.is_of_gradient for rows in inputs)
        if operation.is_dense_only:
            raise NeedsEveryRow(last, "has a part that is marked as dense_only")
        if not _keeps_rows_apart(operation, twin):
            if not (is_of_gradient and _passes_over_spare_rows(operation, inputs)):
                name = operation.name
                raise NeedsEveryRow(last, f"reads rows that the batch has not touched (in {name})")
            continue
        facts[operation.outputs[0]] = Rows(last, _spare(operation, inputs), is_of_gradient)
    if len(program.operations) != len(other.operations):
        raise NeedsEveryRow(last, depends_on_size)


def _outline(operation: Operation) -> tuple:
    constants = [repr(value.constant) for value in operation.inputs]
    return operation.name, constants, [len(value.shape) for value in operation.outputs]


def _row_axes(value: Value, twin: Value) -> set[int]:
    return {axis for axis, size in enumerate(value.shape) if size != twin.shape[axis]}


def _keeps_rows_apart(operation: Operation, twin: Operation) -> bool:
    name = operation.name
    if name.startswith("reduce_") and "axes" in operation.params:
        return _row_axes(operation.inputs[0], twin.inputs[0]).isdisjoint(operation.params["axes"])
    if name == "reshape":  # As `vdot` does it.
        return len(operation.outputs[0].shape) == 1
    return name in _ELEMENT_WISE


def _passes_over_spare_rows(operation: Operation, inputs: list[Rows]) -> bool:
    if operation.name == "dot_general":
        are_flat = all(len(value.shape) == 1 for value in operation.inputs)
        return are_flat and not operation.outputs[0].shape and any(r.spare == 0 for r in inputs)
    return operation.name in _NEUTRAL and inputs[0].spare == _NEUTRAL[operation.name]


def _spare(operation: Operation, inputs: list[Rows]) -> Any:
    name, spares = operation.name, [rows.spare for rows in inputs]
    if name in _COPIES or name == "reshape":
        return spares[0]
    if name == "select_n":
        cases = spares[1:] if spares[0] is None else [spares[1 + int(spares[0])]]
        return cases[0] if len(set(cases)) == 1 else None
    if name == "integer_pow":
        return 0 if spares[0] == 0 and operation.params["y"] > 0 else None
    if (name == "mul" and 0 in spares) or (name in ("div", "reduce_sum") and spares[0] == 0):
        return 0
    if name in _WITH_NUMPY and None not in spares:
        with np.errstate(all="ignore"), contextlib.suppress(TypeError):
            return np.asarray(_WITH_NUMPY[name](*spares)).item()
    return None
