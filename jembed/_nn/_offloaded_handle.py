"""The kind of table whose rows are in a store, and whose variable is a cache of them."""

from collections.abc import Iterator
from typing import Any, NoReturn

import numpy as np
from flax import nnx
from jax import Array

from jembed._core._inputs import is_tracing
from jembed._ids._slots import ids_for
from jembed._nn import _mapped_handle  # noqa: F401 The ordinary kinds must be defined first.
from jembed._scoring._streamed_top_k import best_streamed_rows
from jembed._tables._any_size import on_device
from jembed._tables._handle import NewVariable, TableHandle
from jembed._tables._key_index import KeyIndex
from jembed._tables._placement import offload_of
from jembed._tables._table_param import new_param, offloaded_of, refuse_offloaded
from jembed.offload import CacheVariable, Flush, Limits, OffloadedTable, TierStats, first_tags


class OffloadedHandle(TableHandle):
    description = "offloaded"

    @classmethod
    def holds(cls, variable: Any, key_index: KeyIndex | None) -> bool:
        return isinstance(variable, nnx.Variable) and offloaded_of(variable) is not None

    @classmethod
    def make(cls, new: NewVariable) -> Any:
        if offload_of(new.table.placement) is None:
            return None
        table = OffloadedTable(new.table, new.key, new.name, new.label)
        variable = new_param(table.empty_cache(), offloaded=table, **new.metadata)
        if not is_tracing((new.key, variable.get_raw_value())):
            table.use(variable).opened(is_new=True)  # So a bad store is reported at once.
        return variable

    @property
    def _table(self) -> OffloadedTable:
        return offloaded_of(self.variable).use(self.variable)

    def refuse(self, action: str) -> NoReturn:
        refuse_offloaded(self.variable, action)

    @property
    def num_embeddings(self) -> int | None:
        return offloaded_of(self.variable).num_embeddings

    def resolve_ids(self, inputs: Any) -> Any:
        return ids_for(offloaded_of(self.variable), inputs)

    def top_k(self, queries: Any, k: int, exclude: Any) -> tuple[np.ndarray, np.ndarray]:
        def share(array: np.ndarray) -> list[np.ndarray]:
            return self._table.cache.store.peers.share(array)

        padding_id = offloaded_of(self.variable).padding_id
        return best_streamed_rows(self, padding_id, share, queries, k, exclude)

    def read(self, ids: Any) -> Array:
        return on_device(self._table.read(ids), "rows")

    def write(self, ids: Any, rows: Any) -> None:
        self._table.write(ids, rows)

    def iter_rows(self, batch_size: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        return self._table.iter_rows(batch_size)

    def contains(self, ids: Any) -> np.ndarray:
        return self._table.contains(ids)

    def count_keys(self) -> int:
        return self._table.count_keys()

    def delete(self, keys: Any) -> int:
        return self._table.delete(keys)

    def check_can_evict(self) -> None:
        if self._table.num_embeddings is not None:
            super().check_can_evict()

    def evict(
        self, unseen_for: int | None, fewer_than: int | None, norm_below: float | None
    ) -> int:
        return self._table.evict(Limits(unseen_for, fewer_than, norm_below))

    def flush(self) -> Flush:
        return self._table.flush()

    @property
    def last_flush(self) -> Flush:
        return self._table.last_flush

    def close(self, flush: bool) -> None:
        self._table.close(flush)

    def stats(self) -> dict[str, TierStats]:
        return self._table.stats()

    def check_dense_update(self, path: tuple) -> NoReturn:
        self.refuse("be trained by tx. Give it a rule, with `sparse`")

    def rounding_tags(self) -> CacheVariable | None:
        if offloaded_of(self.variable).is_whole:
            return None
        tags = first_tags(self.variable.get_value())
        return None if tags is None else CacheVariable(tags)
