"""The "pallas" implementation: Mosaic GPU kernels, and XLA's sort."""

import dataclasses
from collections.abc import Sequence
from typing import Any, ClassVar

import jax.numpy as jnp
import numpy as np
from jax import Array

from jembed._core import _mailbox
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
from jembed._core._mapped_table import is_mapped
from jembed._ids._bad_ids import mask_invalid_ids, sanitize_ids
from jembed._kernels import _xla_kernels
from jembed.pallas_kernels._batch import Batch
from jembed.pallas_kernels._cache import put_rows
from jembed.pallas_kernels._copy import copy_crew
from jembed.pallas_kernels._dots import row_dots
from jembed.pallas_kernels._jax_compat import unsupported_reason
from jembed.pallas_kernels._launch import Interpret, launch
from jembed.pallas_kernels._locate import locate_ids
from jembed.pallas_kernels._pool import Lookup, pool_bags
from jembed.pallas_kernels._post import post_letters
from jembed.pallas_kernels._runs import scatter_runs, sum_runs
from jembed.pallas_kernels._tiling import choose_tiling
from jembed.pallas_kernels._update import update_rows

__all__ = ["PallasKernels", "kernels_for", "post_letters", "unsupported_reason"]

# A launch has room for only so many arguments, and each table adds to the time of compiling.
_TABLES_PER_LAUNCH = 32


@dataclasses.dataclass(frozen=True)
class PallasKernels:
    """The row operations of `Kernels`, for float32, bfloat16 and float16 rows."""

    interpret: bool
    """False compiles for a GPU. True runs anywhere, as plain XLA with no effects."""
    reach_host_memory: ClassVar[bool] = True
    """`pool` and `update` also take a `MappedTable`."""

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
        tiling = choose_tiling("pool", codec.width if codec else table.shape[1], table.dtype, codec)
        if is_mapped(table) and table.cached is not None:
            # Each row takes registers for both of the places where it may lie.
            tiling = dataclasses.replace(tiling, rows_in_flight=max(1, tiling.rows_in_flight // 2))
            table = table.without_usage()
        batch = self._batch(ids, offsets, policy, bag_size)
        if offsets is not None:
            lookup = Lookup(table, batch, weights, reduction, features)
            return pool_bags(lookup, dtype, tiling, self.interpret)
        crew = copy_crew(table, batch, dtype, tiling)
        (values,) = launch([crew], name="jembed_copy", interpret=self.interpret)
        rows, _, _ = mask_invalid_ids(jnp, ids, None, policy)
        return Pooled(values, _xla_kernels.count_rows(rows, None), None)

    def gather_each(
        self, tables: Sequence[Array], ids: Sequence[Array], *, policies: Sequence[IdPolicy]
    ) -> list[Array]:
        crews = [
            copy_crew(
                table, self._batch(own, None, policy, None), table.dtype,
                choose_tiling("pool", table.shape[1], table.dtype),
            )
            for table, own, policy in zip(tables, ids, policies, strict=True)
        ]  # fmt: skip
        results = []
        for first in range(0, len(crews), _TABLES_PER_LAUNCH):
            some = crews[first : first + _TABLES_PER_LAUNCH]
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

    join = staticmethod(_xla_kernels.join)
    sort = staticmethod(_xla_kernels.sort)

    def dots(
        self, table: Array, rows: Array, by_bag: Array, bags: Array, winners: Array | None
    ) -> Array:
        return row_dots((table, rows, by_bag, bags, winners), self.interpret)

    def _batch(
        self, ids: Array, offsets: Array | None, policy: IdPolicy, bag_size: int | None
    ) -> Batch:
        """A kernel cannot fail a call, so XLA checks what must, and the host waits for it."""
        cannot_post = policy.out_of_range == "warn" and not (self.interpret or _mailbox.for_gpus())
        if policy.out_of_range == "error" or cannot_post:
            (ids, offsets), policy = sanitize_ids(ids, offsets, policy), IdPolicy(policy.num_rows)
        return Batch.of(ids, offsets, policy, bag_size)

    def coalesce(self, entries: Entries, *, num_rows: int) -> tuple[Array, Array]:
        return sum_runs(entries, num_rows, self.interpret)

    def scatter(self, entries: Entries, *, num_rows: int, dtype: np.dtype) -> Array:
        return scatter_runs(entries, num_rows, dtype, self.interpret)

    def update(
        self,
        table: Any,
        slots: Slots,
        entries: Entries,
        scalars: Scalars,
        seed: Array | None,
        *,
        rule: RowRule,
        window: Window,
        tags: Array | None = None,
    ) -> tuple[Any, Slots]:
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
