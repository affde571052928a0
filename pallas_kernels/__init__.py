"""The "pallas" implementation: Mosaic GPU kernels, and XLA's sort."""

import functools
from collections.abc import Callable
from typing import Any

from jax import Array

from jembed._core._kernel_types import ASSIGN, Entries, Pooled, RowRule, RowState, Scalars, Window
from jembed._core._mapped_table import MappedTable
from jembed._kernels import _xla_kernels
from jembed.pallas_kernels import _batch, _deal, _gather, _host_rows, _join, _locate, _pool, _runs
from jembed.pallas_kernels._table_rows import Rows
from jembed.pallas_kernels._update import Update
from jembed.pallas_kernels.teams._jax_compat import unsupported_reason

__all__ = ["PallasKernels", "kernels_for", "unsupported_reason"]


class PallasKernels:
    """The row operations of `Kernels`, for float32, bfloat16 and float16 rows."""

    reach_host_memory = True
    """`pool` and `update` also take a `MappedTable`, which no kernel sees, and there is `stage`."""

    def __init__(self, interpret: bool) -> None:
        """With `interpret` they run anywhere, as plain XLA. Without, they compile for a GPU."""
        self.interpret = interpret

        def bound(operation: Callable) -> Callable:
            return functools.partial(operation, interpret=interpret)

        self.gather_each = bound(_gather.gather_each)
        self.locate = bound(_locate.locate)
        self.join = bound(_join.join)
        self.sort = _xla_kernels.sort
        self.deal = bound(_deal.deal)
        self.dots = bound(_gather.dots)
        self.coalesce = bound(_runs.coalesce)
        self.scatter = bound(_runs.scatter)
        self.stage = bound(_host_rows.stage)
        self.write_records = bound(_batch.write_records)

    def pool(self, table: Any, *batch: Any, **options: Any) -> Pooled:
        rows = _host_rows.rows_of(table) if isinstance(table, MappedTable) else Rows(table)
        return _pool.pool(rows, *batch, **options, interpret=self.interpret)

    def update(
        self,
        table: Any,
        slots: RowState,
        entries: Entries,
        scalars: Scalars,
        seed: Array | None,
        *,
        rule: RowRule,
        window: Window,
        tags: Array | None = None,
    ) -> tuple[Any, RowState]:
        is_on_host = isinstance(table, MappedTable)
        if rule is ASSIGN and is_on_host:
            return _host_rows.put_rows(table, entries, self.interpret), slots
        # XLA's scatter sets rows in place, but XLA would copy a table to reshape it for a kernel.
        if rule is ASSIGN or table.shape[1:] != entries.values.shape[1:]:
            options: dict[str, Any] = {"rule": rule, "window": window, "tags": tags}
            return _xla_kernels.update(
                table, slots, entries, scalars, seed, **options, coalesce=self.coalesce
            )
        runs = _runs.find_runs(entries, window.num_rows, self.interpret)
        update = Update.of(runs, scalars, seed, tags, rule, window)
        if is_on_host:
            return _host_rows.staged_update(update, table, slots, entries.targets, self.interpret)
        rows, slots = update.apply(Rows(table), slots, self.interpret)
        return rows.array, slots


def kernels_for(platform: str | None) -> Any:
    return PallasKernels(interpret=platform == "cpu")
