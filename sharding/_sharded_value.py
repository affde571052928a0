"""A sharded table as a `TableValue`. Its shards may be of floats or of codes."""

from collections.abc import Callable
from typing import Any

import jax
from jax import Array

from jembed._core._kernel_types import Codec
from jembed._core._values import TableValue, physical, value_of
from jembed.sharding._rows import (
    from_logical,
    map_local_rows,
    products_with_rows,
    to_logical,
    without_wire_cast,
)
from jembed.sharding._shard_layout import ShardLayout
from jembed.sharding._sharded_table import (
    ShardedTable,
    check_stored,
    layout_of,
    stored_array,
    with_stored,
)


@value_of.register(ShardedTable)
class _ShardedValue(TableValue):
    @property
    def _inner(self) -> TableValue:
        return value_of(stored_array(self.table))

    @property
    def physical(self) -> Any:
        return self._inner.physical

    def with_physical(self, array: Any) -> ShardedTable:
        return with_stored(self.table, self._inner.with_physical(array))

    @property
    def layout(self) -> ShardLayout:
        return layout_of(self.table)

    @property
    def codec(self) -> Codec | None:
        return self._inner.codec

    def encode(self, rows: Array) -> Array:
        return self._inner.encode(rows)

    def decode(self) -> ShardedTable:
        return with_stored(self.table, self._inner.decode())

    def validate(self, scheme: Any, table_name: str) -> None:
        check_stored(self.table, table_name)

    def in_full_precision(self) -> ShardedTable:
        return without_wire_cast(self.table)

    def to_logical(self) -> Any:
        stored = stored_array(self.table)
        return stored if self.layout.order.is_logical else to_logical(stored, self.layout)

    def assign(self, index: Any, rows: Any) -> ShardedTable:
        if index is not ...:
            raise TypeError("a sharded table is set whole, with [...], or by its module's write.")
        return from_logical(self.table, rows)

    def map_rows(self, change: Callable, rows: Array, values: Array) -> ShardedTable:
        def of_shard(shard: Any, places: Array, values: Array) -> Any:
            return value_of(shard).with_physical(change(physical(shard), places, values))

        return map_local_rows(of_shard, self.table, rows, self.encode(values))

    def attend(self, query: Array, out_sharding: Any) -> Array:
        logits = products_with_rows(self.table, query)
        return logits if out_sharding is None else jax.sharding.reshard(logits, out_sharding)
