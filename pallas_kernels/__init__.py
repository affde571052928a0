"""The "pallas" implementation: Mosaic GPU kernels for the rows, and XLA for the ids."""

import dataclasses
from collections.abc import Sequence

import numpy as np
from jax import Array

from jembed._core._entries import interleave_features
from jembed._core._kernel_types import (
    ASSIGN,
    Codec,
    Entries,
    IdPolicy,
    Pooled,
    Reduction,
    RowRule,
    Scalars,
    Slots,
    Window,
)
from jembed._ids._bad_ids import sanitize_ids
from jembed._kernels import _xla_kernels
from jembed.pallas_kernels._jax_compat import unsupported_reason
from jembed.pallas_kernels._launch import Interpret
from jembed.pallas_kernels._pool import copy_rows, pool_rows
from jembed.pallas_kernels._runs import scatter_runs, sum_runs
from jembed.pallas_kernels._tiling import choose_tiling
from jembed.pallas_kernels._update import update_rows

__all__ = ["PallasKernels", "unsupported_reason"]


@dataclasses.dataclass(frozen=True)
class PallasKernels:
    """The row operations of `Kernels`, for float32, bfloat16 and float16 rows."""

    interpret: Interpret
    """False compiles for a GPU. True runs anywhere, as plain XLA with no effects.

    An `InterpretGPUParams` picks Mosaic GPU's interpreter, which finds races and accesses out of
    bounds. It is slow, and its ordered callbacks keep it out of lowering rules.
    """

    def pool(
        self,
        table: Array,
        ids: Array,
        offsets: Array | None,
        weights: Array | None,
        *,
        policy: IdPolicy,
        reduction: Reduction,
        dtype: np.dtype,
        codec: Codec | None = None,
        features: int = 1,
    ) -> Pooled:
        if codec is not None:
            codec.check(table)
        tiling = choose_tiling("pool", codec.width if codec else table.shape[1], table.dtype, codec)
        rows, offsets = sanitize_ids(ids, offsets, policy)
        counts = _xla_kernels.count_rows(rows, offsets)
        if offsets is None:
            return Pooled(copy_rows(table, rows, dtype, tiling, self.interpret), counts, None)
        values, winners = pool_rows(
            table, rows, offsets, weights, reduction, dtype, tiling, self.interpret
        )
        return interleave_features(Pooled(values, counts, winners), features)

    def gather_each(
        self, tables: Sequence[Array], ids: Sequence[Array], *, policies: Sequence[IdPolicy]
    ) -> list[Array]:
        return _xla_kernels.gather_each(tables, ids, policies=policies, pool=self.pool)

    def locate(self, ids: Array, offsets: Array | None, *, policy: IdPolicy) -> tuple[Array, Array]:
        return _xla_kernels.locate(ids, offsets, policy=policy)

    def coalesce(self, entries: Entries, *, num_rows: int) -> tuple[Array, Array]:
        return sum_runs(entries, num_rows, self.interpret)

    def scatter(self, entries: Entries, *, num_rows: int, dtype: np.dtype) -> Array:
        return scatter_runs(entries, num_rows, dtype, self.interpret)

    def update(
        self,
        table: Array,
        slots: Slots,
        entries: Entries,
        scalars: Scalars,
        seed: Array | None,
        *,
        rule: RowRule,
        window: Window,
        tags: Array | None = None,
    ) -> tuple[Array, Slots]:
        # XLA's scatter sets rows in place, but XLA would copy a table to reshape it for a kernel.
        if rule is ASSIGN or table.shape[1:] != entries.values.shape[1:]:
            return _xla_kernels.update(
                table,
                slots,
                entries,
                scalars,
                seed,
                rule=rule,
                window=window,
                tags=tags,
                coalesce=self.coalesce,
            )
        return update_rows(table, slots, entries, scalars, seed, tags, rule, window, self.interpret)
