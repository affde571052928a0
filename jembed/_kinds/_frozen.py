"""The tables of `quantize` and `for_serving`, which nothing trains."""

import dataclasses
from collections.abc import Iterable, Iterator
from typing import Any, NoReturn

import jax
import numpy as np
from jax import Array
from jax.sharding import NamedSharding, PartitionSpec

from jembed._blocks._resident_rows import ResidentRows
from jembed._blocks._stored_tables import StoredStack, StoredTable
from jembed._blocks._table_rows import ROWS, Block, TableRows
from jembed._blocks._unfilled import rebuild
from jembed._core._inputs import is_traced
from jembed._core._kernel_types import NO_ROW
from jembed._ids._split_keys import SplitKeys
from jembed._kinds._device import DeviceKind
from jembed._scoring._top_k import search_rows
from jembed._tables._key_index import (
    KeyIndex,
    changed_index,
    contents_of,
    find_keys,
    free_rows,
    index_of,
    keys_by_row,
    rows_on_host,
    served_ids,
)
from jembed.sharding._mapping import to_host


class FrozenKind(DeviceKind, name="frozen"):
    """A table of `quantize` or `for_serving`. It takes `Keys` too."""

    description = "frozen"

    def resolve_ids(self, inputs: Any) -> Any:
        return super().resolve_ids(served_ids(self.key_index, inputs))


class KeyedKind(FrozenKind, name="keyed"):
    """A frozen virtual table, which finds its keys' rows in a hash index."""

    description = "virtual and frozen"
    key_index: KeyIndex

    @property
    def num_embeddings(self) -> None:
        return None

    def as_array(self, action: str) -> NoReturn:
        self.refuse(action.partition(".")[0])

    def top_k(self, queries: Any, k: int, exclude: Any, include: Any, bias: Any) -> tuple[Any, Any]:
        if bias is not None:
            self.refuse("take a bias by id. Store it as a column, and give the queries a 1 there")
        exclude, include = (None if x is None else self.resolve_ids(x) for x in (exclude, include))
        table, keys = self.variable.get_value(), keys_by_row(self.key_index)
        scores, halves = search_rows(
            table, self.location, queries, k, exclude, keys, include=include
        )
        if is_traced(halves):
            return scores, SplitKeys(halves)
        return scores, np.array(halves).view("<i8")[..., 0]

    def read(self, ids: Any) -> Array:
        return super().read(find_keys(self.key_index, ids))

    def write(self, ids: Any, rows: Any) -> NoReturn:
        self.refuse("be written to. jembed.apply_delta changes it")

    def iter_rows(self, batch_size: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        keys, _ = contents_of(self.key_index.get_value())
        for start in range(0, keys.size, batch_size):
            yield (ids := keys[start : start + batch_size]), to_host(self.read(ids))

    def contains(self, ids: Any) -> np.ndarray:
        return np.asarray(find_keys(self.key_index, ids)) != NO_ROW

    def count_keys(self) -> int:
        return int(np.asarray(self.key_index.get_value()[1])[-1])

    def check_can_evict(self) -> NoReturn:
        self.refuse("evict or delete keys. jembed.apply_delta changes it")

    def rows_in(self, stored: StoredTable) -> TableRows:
        return _KeyedRows(stored, self.key_index)


def capacity_for(num_keys: int) -> int:
    """With room for some deltas, since a table that grows is compiled for anew."""
    return max(64, num_keys + num_keys // 8)


class _KeyedRows(TableRows):
    """The rows of an ordinary table, in the places that an index gives their keys."""

    is_frozen = True

    def __init__(self, stored: StoredTable, index: KeyIndex) -> None:
        self._rows, self._index, self._found = ResidentRows(stored), index, stored.found
        self.spec, self.holder = dataclasses.replace(stored.spec, num_rows=None), self._rows.holder

    def arrays(self) -> list[Any]:
        return [*self._rows.arrays(), *jax.tree.leaves(self._index)]

    def _resize(self, capacity: int) -> ResidentRows:
        """Gives the model an unfilled table in place of its own."""
        owner = self._found.owner
        assert owner is not None
        policy = dataclasses.replace(owner.policies[0], num_rows=capacity)
        rebuild(owner, [policy], self.spec.precision, owner.placement)
        return ResidentRows(*StoredStack(self._found).tables)

    @property
    def has_values(self) -> bool:
        return self._rows.has_values

    def share(self) -> Iterator[Block]:
        for number, block in enumerate(self.everything()):
            if number % jax.process_count() == jax.process_index():
                yield block

    def everything(self) -> Iterator[Block]:
        keys, places = contents_of(self._index.get_value())
        order, size = np.argsort(places), self.spec.rows_per_block
        for start in range(0, keys.size, size):
            part = order[start : start + size]
            yield Block(keys[part], {ROWS: self._rows.read(places[part])})

    def read(self, ids: np.ndarray) -> np.ndarray:
        places = rows_on_host(self._index.get_value(), ids)
        rows = self._rows.read(np.maximum(places, 0))
        rows[places < 0] = 0
        return rows

    def check(self) -> None:
        self._rows.check()

    def reserve(self, num_rows: int) -> None:
        if num_rows > self._capacity:
            self._rows = self._resize(capacity_for(num_rows))

    def replace(self, blocks: Iterable[Block], notes: object = None) -> None:
        keys = [np.zeros(0, np.int64)]

        def in_order() -> Iterator[Block]:
            count = 0
            for block in blocks:
                keys.append(block.ids.copy())  # A view would keep the whole block in memory.
                yield Block(count + np.arange(block.ids.size), block.arrays)
                count += block.ids.size

        self._rows.replace(in_order())
        all_keys = np.concatenate(keys)
        self._set_index(index_of(all_keys, np.arange(all_keys.size), self._capacity))

    def update(self, blocks: Iterable[Block], removed: Iterable[np.ndarray] = ()) -> None:
        nothing = np.zeros(0, np.int64)
        gone = np.concatenate([nothing, *removed])
        freed = rows_on_host(self._index.get_value(), gone)
        gone, freed = gone[freed >= 0], freed[freed >= 0]
        self._erase(freed)
        keys, places, free = [nothing], [nothing], freed
        more = free_rows(self._index.get_value(), self._capacity)
        for block in blocks:
            own = rows_on_host(self._index.get_value(), block.ids)
            if count := int((is_new := own < 0).sum()):
                while count > free.size:
                    found = next(more, None)
                    free = np.append(
                        free, self._grow(count - free.size) if found is None else found
                    )
                own[is_new], free = free[:count], free[count:]
                keys.append(block.ids[is_new])
                places.append(own[is_new])
            self._rows.update([Block(own, block.arrays)])
        if gone.size or len(keys) > 1:
            new = np.concatenate(keys), np.concatenate(places)
            self._set_index(changed_index(self._index.get_value(), gone, *new, self._capacity))

    def _erase(self, places: np.ndarray) -> None:
        """A deleted key's row must not linger in the copy, or in what is exported from it."""
        field, step = self.spec.fields[ROWS], self.spec.rows_per_block
        parts = (places[start : start + step] for start in range(0, places.size, step))
        self._rows.update(
            Block(part, {ROWS: np.zeros((part.size, *field.shape), field.dtype)}) for part in parts
        )

    @property
    def _capacity(self) -> int:
        assert self._rows.spec.num_rows is not None
        return self._rows.spec.num_rows

    def _grow(self, more: int) -> np.ndarray:
        """Returns the new places."""
        old, before = self._rows.snapshot(), self._capacity
        self._rows = self._resize(capacity_for(before + more))
        self._rows.replace(old.everything())
        return np.arange(before, self._capacity)

    def _set_index(self, arrays: tuple[np.ndarray, np.ndarray]) -> None:
        where = self._rows.place()
        if isinstance(where, NamedSharding):
            where = NamedSharding(where.mesh, PartitionSpec())
        self._index.set_value(jax.device_put(arrays, where))
