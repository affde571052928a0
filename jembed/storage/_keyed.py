"""The rows of a frozen virtual table: an ordinary table, and an index of its keys."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from jembed._tables._key_index import (
    KeyIndex,
    changed_index,
    contents_of,
    free_rows,
    index_of,
    rows_on_host,
)
from jembed.storage._resident import ResidentRows
from jembed.storage._tables import ROWS, Block, TableRows


def capacity_for(num_keys: int) -> int:
    """With room for some deltas, since a table that grows is compiled for anew."""
    return max(64, num_keys + num_keys // 8)


class KeyedRows(TableRows):
    """`resize(capacity)` gives the model an unfilled table in place of `rows`, and returns it."""

    is_frozen = True

    def __init__(
        self, rows: ResidentRows, index: KeyIndex, resize: Callable[[int], ResidentRows]
    ) -> None:
        self._rows, self._index, self._resize = rows, index, resize
        self.spec = dataclasses.replace(rows.spec, num_rows=None)

    @property
    def has_values(self) -> bool:
        return self._rows.has_values

    def share(self) -> Iterator[Block]:
        for number, block in enumerate(self.everything()):
            if number % jax.process_count() == jax.process_index():
                yield block

    def everything(self) -> Iterator[Block]:
        keys, places = contents_of(self._index)
        order, size = np.argsort(places), self.spec.rows_per_block
        for start in range(0, keys.size, size):
            part = order[start : start + size]
            yield Block(keys[part], {ROWS: self._rows.read(places[part])})

    def read(self, ids: np.ndarray) -> np.ndarray:
        places = rows_on_host(self._index, ids)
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
        freed = rows_on_host(self._index, gone)
        gone, freed = gone[freed >= 0], freed[freed >= 0]
        self._erase(freed)
        keys, places, free = [nothing], [nothing], freed
        more = free_rows(self._index, self._capacity)
        for block in blocks:
            own = rows_on_host(self._index, block.ids)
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
            self._set_index(changed_index(self._index, gone, *new, self._capacity))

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
