"""The rows of an offloaded table."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jembed import offload
from jembed.offload import Peers, are_alike
from jembed.storage._tables import HAS_ROW, ROWS, Block, Field, Spec, TableRows

_COUNTS, _LAST_SEEN = "history.count", "history.last_seen"


class OffloadedRows(TableRows):
    def __init__(self, table: offload.OffloadedTable, is_trained: bool, has_values: bool) -> None:
        self._table, self._is_trained, self._has_values = table, is_trained, has_values
        columns = table.state_columns if is_trained else ()  # Asking for them opens the store.
        self._slots = {f"rule.{c.name.replace('/', '.')}": c for c in columns}
        state = {name: Field(c.shape, jnp.dtype(c.dtype)) for name, c in self._slots.items()}
        state |= dict.fromkeys((_COUNTS, _LAST_SEEN), Field((), np.dtype(np.uint32)))
        if table.num_embeddings is None:
            state[HAS_ROW] = Field((), np.dtype(bool))
        self.spec = Spec(table.num_embeddings, table.features, table.dtype.name, state)

    @property
    def has_values(self) -> bool:
        return self._has_values

    def share(self) -> Iterator[Block]:
        table = self._table
        if self._is_trained:
            table.check_has_state()
        if table.num_parts == 1 and jax.process_index() > 0:
            return  # Then every process has such a table.
        if not self.spec.is_complete:
            yield from map(self._to_block, table.blocks(self.spec.rows_per_block))
            return
        # A row that was never touched is not stored, but another tier could not make it up.
        if table.num_parts == 1:
            yield from map(self._to_block, table.blocks_of_every_row(self.spec.rows_per_block))
            return
        for number, ids in enumerate(self.spec.ranges()):
            block = table.read_block(ids)
            if number % table.num_parts == table.part:
                yield self._to_block(block)

    def everything(self) -> Iterator[Block]:
        table = self._table
        if self.spec.num_rows is not None:
            yield from (Block(ids, {ROWS: self.read(ids)}) for ids in self.spec.ranges())
            return
        blocks = (
            Block(keys, {ROWS: rows}) for keys, rows in table.iter_rows(self.spec.rows_per_block)
        )
        if table.num_parts == 1:
            yield from blocks
            return
        peers, nothing = Peers(table.part, table.num_parts), Block(np.zeros(0, np.int64), {})
        while parts := [ids for ids in peers.share(next(blocks, nothing).ids) if ids.size]:
            yield from (Block(ids, {ROWS: self.read(ids)}) for ids in parts)

    def read(self, ids: np.ndarray) -> np.ndarray:
        return self._table.read_block(ids).rows

    def read_present(self, ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        block = self._table.read_block(ids)
        assert block.has_row is not None
        return block.rows, block.has_row

    def note_save(self, identity: str) -> None:
        self._table.has_unsaved_past = False
        if jax.process_count() == 1:  # Several processes compare all their rows.
            self._table.note_save(identity)

    def written_since(self, identity: str) -> np.ndarray | None:
        return self._table.written_since(identity)

    def check(self) -> None:
        self._table.check_can_replace(self._is_trained)

    def changing(self) -> contextlib.AbstractContextManager[None]:
        return self._table.changing()

    def notes(self) -> Any:
        notes = self._table.progress()._asdict()
        if self.spec.leaves_rows_out:
            notes["first"] = self._table.initial_values.sample(notes["seed"])
        return notes

    def has_initial_values(self, notes: Any, *, with_own_seed: bool = False) -> bool:
        if not notes or "first" not in notes:  # An older save does not say.
            return True
        seed = self._table.progress().seed if with_own_seed else notes["seed"]
        return are_alike(self._table.initial_values.sample(seed), notes["first"])

    def count_rows(self) -> int:
        return self._table.count_keys() if self.spec.num_rows is None else super().count_rows()

    def replace(self, blocks: Iterable[Block], notes: Any = None) -> None:
        progress = notes and offload.Progress(notes["batches"], notes["seed"])
        self._table.replace(map(self._from_block, blocks), progress, has_state=self._is_trained)

    def update(self, blocks: Iterable[Block], removed: Iterable[np.ndarray] = ()) -> None:
        with self.changing():
            self._table.begin_change()
            for keys in removed:
                self._table.delete(keys)
            for block in blocks:
                self._table.write(block.ids, block.arrays[ROWS])

    def _to_block(self, block: offload.Block) -> Block:
        arrays: dict[str, Any] = {
            ROWS: block.rows,
            **{name: block.state[column.name] for name, column in self._slots.items()},
            _COUNTS: block.counts,
            _LAST_SEEN: block.last_seen,
            HAS_ROW: block.has_row,
        }
        return Block(block.keys, {name: arrays[name] for name in self.spec.fields})

    def _from_block(self, block: Block) -> offload.Block:
        arrays = block.arrays
        state = {column.name: arrays[name] for name, column in self._slots.items()}
        history = map(arrays.get, (_COUNTS, _LAST_SEEN, HAS_ROW))
        return offload.Block(block.ids, arrays[ROWS], state, *history)
