"""The rows of a `MappedTable`, and of its state, which pass through the device block by block."""

from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax import Array

from jembed._core._kernel_types import NO_ROW
from jembed._core._mapped_table import MappedTable, full_on_host, is_mapped, with_empty_cache
from jembed._core._sizes import padded_to_power_of_two
from jembed._core._warnings import LARGE_TABLE_BYTES
from jembed._primitives._lookup_primitives import take_rows
from jembed._primitives._update_primitives import set_rows
from jembed.storage._dense import check_concrete
from jembed.storage._digests import fingerprints
from jembed.storage._resident import Column, ResidentRows, lacks_values
from jembed.storage._tables import ROWS, Block


class MappedRows(ResidentRows):
    """The columns of two axes are on the host. The others are ordinary arrays."""

    @property
    def has_values(self) -> bool:
        rows = self._columns[ROWS].leaf.get().rows
        return not isinstance(rows, jax.ShapeDtypeStruct | jax.core.Tracer)

    def share(self) -> Iterator[Block]:
        if jax.process_index() == 0:  # Every process has such a table.
            for ids in self.spec.ranges():
                yield Block(ids, {name: self._take(name, ids, False) for name in self._columns})

    def fingerprints(self, ids: np.ndarray) -> np.ndarray:
        return fingerprints(self.read(ids))

    def wants(self, ids: np.ndarray) -> bool:
        return True

    def _fill_if_empty(self, column: Column) -> None:
        value = column.leaf.get()
        if value.ndim != 2:
            super()._fill_if_empty(column)
        elif lacks_values(_as_table(value).rows):
            device = column.sharding() or jax.local_devices()[0]
            rows = full_on_host(value.shape, 0, value.dtype, device)
            column.leaf.set(with_empty_cache(rows, value.cache_rows) if is_mapped(value) else rows)

    def _take(self, name: str, ids: np.ndarray, together: bool) -> np.ndarray:
        column = self._columns[name]
        if (value := column.leaf.get()).ndim != 2:
            return super()._take(name, ids, together)
        check_concrete(_as_table(value).rows, f"table {self._name!r}")
        rows = padded_to_power_of_two(column.locate(ids).astype(np.int32), NO_ROW)
        return np.asarray(take_rows(_as_table(value), rows, value.dtype, "pallas"))[: ids.size]

    def _put(self, column: Column, rows: np.ndarray, values: np.ndarray) -> None:
        if (value := column.leaf.get()).ndim != 2:
            return super()._put(column, rows, values)
        check_concrete(_as_table(value).rows, f"table {self._name!r}")
        is_large = value.size * value.dtype.itemsize >= LARGE_TABLE_BYTES
        table = (_set_in_place if is_large else _set_in_copy)(
            _as_table(value),
            padded_to_power_of_two(rows.astype(np.int32), NO_ROW),
            padded_to_power_of_two(values, 0),
        )
        return column.leaf.set(jax.block_until_ready(table if is_mapped(value) else table.rows))


def _as_table(value: Any) -> Any:
    return value if is_mapped(value) else MappedTable(value)


def _set(table: Any, rows: Array, values: Array) -> Any:
    return set_rows(table, rows, values.astype(table.dtype), "pallas")


_set_in_copy = jax.jit(_set)
_set_in_place = jax.jit(_set, donate_argnums=0)
