"""The "pallas" implementation: Mosaic GPU kernels, and XLA's sort."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, ClassVar

import jax.numpy as jnp
import numpy as np
from jax import Array

from jembed._core import _fault_log
from jembed._core._kernel_types import (
    ASSIGN,
    Buckets,
    Codec,
    Entries,
    IdPolicy,
    Pooled,
    Reduction,
    RowRule,
    RowState,
    Scalars,
    Window,
)
from jembed._core._mapped_table import MappedTable, is_mapped
from jembed._ids._bad_ids import mask_invalid_ids, sanitize_ids
from jembed._kernels import _xla_kernels
from jembed.pallas_kernels._batch import Batch
from jembed.pallas_kernels._copy import copy_task
from jembed.pallas_kernels._deal import deal_rows
from jembed.pallas_kernels._dots import row_dots
from jembed.pallas_kernels._fault_records import write_records
from jembed.pallas_kernels._host_rows import put_rows, staged_lookup
from jembed.pallas_kernels._jax_compat import unsupported_reason
from jembed.pallas_kernels._join import join_features
from jembed.pallas_kernels._launch import TASKS_PER_LAUNCH, launch
from jembed.pallas_kernels._locate import locate_ids
from jembed.pallas_kernels._pool import Lookup, pool_bags
from jembed.pallas_kernels._runs import scatter_runs, sum_runs
from jembed.pallas_kernels._tiling import lookup_tiling
from jembed.pallas_kernels._update import update_rows

__all__ = ["PallasKernels", "kernels_for", "unsupported_reason", "write_records"]


@dataclasses.dataclass(frozen=True)
class PallasKernels:
    """The row operations of `Kernels`, for float32, bfloat16 and float16 rows."""

    interpret: bool
    """False compiles for a GPU. True runs anywhere, as plain XLA with no effects."""
    reach_host_memory: ClassVar[bool] = True
    """`pool` and `update` also take a `MappedTable`, and there is `stage`."""

    def pool(
        self,
        table: Any,
        ids: Array,
        offsets: Array | None,
        weights: Array | None,
        *,
        policy: IdPolicy,
        reduction: Reduction,
        dtype: np.dtype,
        codec: Codec | None = None,
        features: int = 1,
        bag_size: int | None = None,
    ) -> Pooled:
        if codec is not None:
            codec.check(table)
        width = codec.width if codec else table.shape[1]
        ids_in_a_bag = math.inf if offsets is None else ids.size / (offsets.size - 1)
        tiling = lookup_tiling(width, table.dtype, codec, ids_in_a_bag)
        has_cache = is_mapped(table) and table.cached is not None
        # Registers go to both of the places where a row may lie, or to the argmax of many codes.
        if has_cache or (codec and reduction == "max"):
            tiling = dataclasses.replace(tiling, rows_in_flight=max(1, tiling.rows_in_flight // 2))
        table = table.without_usage() if has_cache else table
        batch = self._batch(ids, offsets, policy, bag_size)
        if offsets is not None:
            lookup = Lookup(table, batch, weights, reduction, features)
            return pool_bags(lookup, dtype, tiling, self.interpret)
        task = copy_task(table, batch, dtype, tiling)
        (values,) = launch([task], name="jembed_copy", interpret=self.interpret)
        rows, _, _ = mask_invalid_ids(jnp, ids, None, policy)
        return Pooled(values, _xla_kernels.count_rows(rows, None), None)

    def stage(self, table: MappedTable, rows: Array) -> tuple[Any, Array, IdPolicy]:
        """What to give `pool` in place of a table that is about to be updated, and of its rows."""
        staged, ids, count = staged_lookup(table, rows, self.interpret)
        return staged, ids, IdPolicy(count)

    def gather_each(
        self, tables: Sequence[Array], ids: Sequence[Array], *, policies: Sequence[IdPolicy]
    ) -> list[Array]:
        tasks = [
            copy_task(
                table, self._batch(own, None, policy, None), table.dtype,
                lookup_tiling(table.shape[1], table.dtype),
            )
            for table, own, policy in zip(tables, ids, policies, strict=True)
        ]  # fmt: skip
        results = []
        for first in range(0, len(tasks), TASKS_PER_LAUNCH):
            some = tasks[first : first + TASKS_PER_LAUNCH]
            results += launch(some, name="jembed_copy", interpret=self.interpret)
        return results

    def locate(
        self, ids: Array, offsets: Array | None, *, policy: IdPolicy, bag_size: int | None = None
    ) -> tuple[Array, Array]:
        batch = self._batch(ids, offsets, policy, bag_size)
        if batch.offsets is None and not batch.readers:  # XLA fuses this into whatever follows.
            rows, positions = _xla_kernels.locate(batch.ids, None, policy=batch.policy)
            return rows, positions // (bag_size or 1)
        return locate_ids(batch, self.interpret)

    def join(
        self,
        ids: Sequence[Array],
        offsets: Sequence[Array | None],
        *,
        policies: Sequence[IdPolicy],
        first_rows: Sequence[int],
    ) -> tuple[Array, Array]:
        if any(own.size == 0 for own in ids) or any(map(self._leaves_to_xla, policies)):
            return _xla_kernels.join(ids, offsets, policies=policies, first_rows=first_rows)
        return join_features(ids, offsets, policies, first_rows, self.interpret)

    sort = staticmethod(_xla_kernels.sort)

    def deal(self, rows: Array, *, num_owners: int, rows_each: int, bucket_size: int) -> Buckets:
        return deal_rows(rows, num_owners, rows_each, bucket_size, self.interpret)

    def dots(
        self, table: Array, rows: Array, by_bag: Array, bags: Array, argmax: Array | None
    ) -> Array:
        return row_dots((table, rows, by_bag, bags, argmax), self.interpret)

    def _batch(
        self, ids: Array, offsets: Array | None, policy: IdPolicy, bag_size: int | None
    ) -> Batch:
        if self._leaves_to_xla(policy):
            (ids, offsets), policy = sanitize_ids(ids, offsets, policy), IdPolicy(policy.num_rows)
        return Batch.of(ids, offsets, policy, bag_size)

    def _leaves_to_xla(self, policy: IdPolicy) -> bool:
        """A kernel cannot fail a call, so XLA checks what must, and the host waits for it."""
        cannot_post = policy.out_of_range == "warn" and not (
            self.interpret or _fault_log.for_gpus()
        )
        return policy.out_of_range == "error" or cannot_post

    def coalesce(self, entries: Entries, *, num_rows: int) -> tuple[Array, Array]:
        return sum_runs(entries, num_rows, self.interpret)

    def scatter(self, entries: Entries, *, num_rows: int, dtype: np.dtype) -> Array:
        return scatter_runs(entries, num_rows, dtype, self.interpret)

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
        if rule is ASSIGN and is_mapped(table):
            return put_rows(table, entries, self.interpret), slots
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


def kernels_for(platform: str | None) -> PallasKernels:
    return PallasKernels(interpret=platform == "cpu")
