"""The primitives that consume a sparse gradient."""

from typing import Any

import jax
from jax import Array, ShapeDtypeStruct, lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jembed._core._entries import merge_first_axes, one_entry_each, stack_indices
from jembed._core._kernel_types import ASSIGN, Kernels, Window, sum_dtype
from jembed._core._values import value_of
from jembed._kernels._implementations import Implementation, xla_copies_to_write
from jembed._primitives import _donation
from jembed._primitives._row_primitive import RowPrimitive, int32s, with_batch_axis


class _Coalesce(RowPrimitive):
    """(entries,) -> (rows, sums), as Kernels.coalesce."""

    def results(self, *operands: Any, **params: Any) -> Any:
        (entries,) = operands
        size = min(entries.targets.shape[0], params["num_rows"])
        values = entries.values
        return int32s(size), ShapeDtypeStruct((size, values.shape[1]), sum_dtype(values.dtype))


class _Update(RowPrimitive):
    """(table, slots, entries, scalars, seed, tags) -> (table, slots), as Kernels.update.

    If it `trains`, a copy of the table is a mistake that the user is told of.
    """

    def results(self, *operands: Any, **params: Any) -> Any:
        return operands[:2]

    def run(self, kernels: Kernels, *operands: Any, **params: Any) -> Any:
        del params["trains"]
        *others, tags = operands
        value_of(operands[0]).check_reachable(kernels)
        return kernels.update(*others, tags=tags, **params)  # type: ignore[misc]

    def before_lowering(self, context: Any, operands: tuple, params: dict) -> None:
        if params["trains"]:
            _donation.check_update(context, jax.tree.leaves(operands[:2]))
        if params["implementation"] == "xla" and xla_copies_to_write(operands[0].dtype):
            _donation.warn_of_cast(operands[0])

    def batch(self, size: int, operands: tuple, batched: tuple, **params: Any) -> Any:
        value_of(operands[0]).check_is_array("be updated under vmap")
        table, slots, entries, scalars, seed, tags = each = with_batch_axis(size, operands, batched)
        if tags is not None or (
            params["window"] != Window(0, table.shape[1])
            or table.shape[2:] != entries.values.shape[2:]
        ):
            return lax.map(lambda one: self(*one, **params), each)
        entries = entries._replace(targets=stack_indices(entries.targets, table.shape[1]))
        params["window"] = Window(0, size * table.shape[1])
        # Each table has its own step count, so they take turns; as one array, they stay in place.
        joined, _ = lax.scan(
            lambda arrays, one: (self(*arrays, *one, **params), None),
            jax.tree.map(merge_first_axes, (table, slots)),
            (entries, scalars, seed, None),
        )
        return jax.tree.map(lambda new, old: new.reshape(old.shape), joined, (table, slots))


def set_rows(table: Any, rows: Array, values: Array, implementation: Implementation | None) -> Any:
    """Sets the distinct `rows`, and passes over NO_ROW."""
    window = Window(0, table.size // values.shape[1])
    return update(
        table, (), one_entry_each(rows, values), {}, None, None,
        rule=ASSIGN, window=window, implementation=implementation, trains=False,
    )[0]  # fmt: skip


def _lower_donated(context: mlir.LoweringRuleContext, *arrays: Any) -> tuple:
    _donation.check_update(context, context.avals_in)  # type: ignore[arg-type]
    return arrays


_donated = Primitive("jembed_expect_donated")
_donated.multiple_results = True
_donated.def_impl(lambda *arrays: arrays)
_donated.def_abstract_eval(lambda *arrays: arrays)
mlir.register_lowering(_donated, _lower_donated)
ad.primitive_jvps[_donated] = lambda primals, tangents: (primals, tangents)
batching.primitive_batchers[_donated] = lambda arrays, axes: (arrays, axes)


def expect_donated(tree: Any) -> Any:
    """`tree` itself. Warns, as `update` does, of a large array that the program does not donate."""
    leaves, structure = jax.tree.flatten(tree)
    return structure.unflatten(_donated.bind(*leaves))


coalesce = _Coalesce("coalesce")
update = _Update("update")
