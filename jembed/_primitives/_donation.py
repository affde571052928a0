"""Tells users when a program copies a whole table mostly because it was not donated.

A traced function cannot see what its caller donates, but the module being lowered says so.
"""

import collections
import math
from collections.abc import Sequence
from typing import Any

from jax.core import ShapedArray
from jax.interpreters import mlir

from jembed._core._warnings import LARGE_TABLE_BYTES, warn_slow

_DONATION_MARKS = ("tf.aliasing_output", "jax.buffer_donor")


def _size(aval: ShapedArray) -> int:
    return aval.size * aval.dtype.itemsize


def _describe(aval: ShapedArray) -> str:
    shape = " × ".join(f"{size:,}" for size in aval.shape)
    return f"{shape} {aval.dtype}, {_size(aval) / 2**20:,.0f} MiB"


class _Program:
    """Counts the arguments and results of the outermost function, by `_kind`."""

    def __init__(self, context: mlir.LoweringRuleContext) -> None:
        self.kept: collections.Counter = collections.Counter()
        self.donated: collections.Counter = collections.Counter()
        self.results: collections.Counter = collections.Counter()
        self.sharded: collections.Counter = collections.Counter()
        self.layers: set = set()
        """The kinds of the layers of those arguments that have any."""
        module: Any = context.module_context.module
        for function in module.body.operations:
            attributes = function.attributes
            if "sym_name" not in attributes or attributes["sym_name"].value != "main":
                continue
            for index, argument in enumerate(function.type.inputs):
                marks: Any = attributes["arg_attrs"][index] if "arg_attrs" in attributes else ()
                donated = any(mark in marks for mark in _DONATION_MARKS)
                (self.donated if donated else self.kept)[_kind(argument)] += 1
                if len(getattr(argument, "shape", ())) > 2:
                    self.layers.add(_kind(argument, first_axis=-2))
                if "sdy.sharding" in marks and '{"' in str(marks["sdy.sharding"]):
                    self.sharded[_kind(argument)] += 1
            self.results.update(map(_kind, function.type.results))


def _kind(tensor: Any, first_axis: int = 0) -> Any:
    """Its rows, width and dtype, so that a stacked table is the same with its layers joined."""
    if len(shape := getattr(tensor, "shape", ())[first_axis:]) < 2:
        return str(tensor)
    return math.prod(shape[:-1]), shape[-1], str(tensor.element_type)


def _type(aval: ShapedArray) -> Any:
    return _kind(mlir.ir.RankedTensorType.get(aval.shape, mlir.dtype_to_ir_type(aval.dtype)))


def _is_large(aval: ShapedArray) -> bool:
    return isinstance(aval.size, int) and _size(aval) >= LARGE_TABLE_BYTES


def check_update(context: mlir.LoweringRuleContext, arrays: Sequence[ShapedArray]) -> None:
    """Warns if the table or its state, which are `arrays`, cannot be written in place."""
    large = [aval for aval in arrays if _is_large(aval)]
    if not large:
        return
    program = _Program(context)
    needed = collections.Counter(_type(aval) for aval in large)
    for aval in large:
        if program.kept[_type(aval)] and program.donated[_type(aval)] < needed[_type(aval)]:
            warn_slow(
                f"every step copies a whole table or its optimizer state ({_describe(aval)}),"
                " because it is not donated. Compile the step and donate both, as in"
                " nnx.jit(step, donate_argnums=(0, 1)) for step(model, optimizer, batch)."
            )
            return


def warn_of_cast(table: ShapedArray) -> None:
    if _is_large(table):
        warn_slow(
            f"this version of XLA copies a whole table ({_describe(table)}) to write its rows."
            " Use jembed's native kernels, or jax 0.11.2 or later."
        )


def check_lookup(context: mlir.LoweringRuleContext, table: ShapedArray) -> None:
    """Warns if a program that only reads `table` hands back a copy, as nnx.jit does."""
    if not _is_large(table) or context.avals_out[0].shape == table.shape:
        return
    program, kind = _Program(context), _type(table)
    if program.kept[kind] and program.results[kind] and not program.donated[kind]:
        warn_slow(
            f"every call returns a copy of a whole table ({_describe(table)}), because it is not"
            " donated. nnx.jit does that even if the model is only read: pass"
            " donate_argnums for the model, or graph_updates=False."
        )
    elif kind in program.layers and kind not in program.kept | program.donated:
        warn_slow(
            f"every call copies each layer of a stacked table ({_describe(table)}). Wrap the"
            " function in jembed.without_table_copies, inside jit."
        )


def check_not_gathered(context: mlir.LoweringRuleContext, table: ShapedArray) -> None:
    """Warns if a lookup takes `table` to be whole on each device, but the program gets it cut."""
    if not _is_large(table):
        return
    program, kind = _Program(context), _type(table)
    if program.sharded[kind] == program.kept[kind] + program.donated[kind] > 0:
        warn_slow(
            f"every call gathers a whole sharded table ({_describe(table)}) on each device, because"
            " the lookup cannot see how it is cut. Pass placement=, or use Explicit mesh axes."
        )
