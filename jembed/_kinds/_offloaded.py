"""The kind of table whose rows are in a store, and whose variable is a cache of them."""

import contextlib
import dataclasses
from collections.abc import Iterable, Iterator
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from flax.nnx.bridge.wrappers import current_linen_module
from jax import Array

from jembed._autodiff._sparse_grad import coalesced_by_first_use, is_sparse
from jembed._blocks._resident_rows import ResidentRows
from jembed._blocks._stored_tables import StoredTable
from jembed._blocks._table_rows import HAS_ROW, ROWS, Block, Field, Spec, TableRows
from jembed._core._followed import Followed, Line
from jembed._core._inputs import is_tracing
from jembed._core._kernel_types import NO_ROW, IdPolicy
from jembed._ids._slots import ids_for
from jembed._kinds._frozen import capacity_for
from jembed._kinds._kind import NewVariable, TableKind
from jembed._kinds._streamed_top_k import best_streamed_rows
from jembed._tables._any_size import on_device
from jembed._tables._key_index import KeyIndex, unfilled_index
from jembed._tables._owners import TableOwner
from jembed._tables._table_param import TableParam, offloaded_of
from jembed.offload import (
    Flush,
    FollowedState,
    FollowedTags,
    Limits,
    OffloadedTable,
    Progress,
    RecordArrays,
    TierStats,
    are_alike,
    first_tags,
)
from jembed.sharding._sharded_table import stored_array

_COUNTS, _LAST_SEEN = "history.count", "history.last_seen"
_AS_ONE_ARRAY = (
    "be used as one array. Use its `read`, `write` and `iter_rows`, and leave it out of what works"
    " on every parameter, as in nnx.EMA(model, 0.99, only=nnx.Not(jembed.TableParam))"
)


class CacheParam(Followed, TableParam):
    """The parameter of an offloaded table."""

    __slots__ = ("is_stepped",)

    def __getitem__(self, index: Any) -> NoReturn:
        OffloadedKind(self).refuse(_AS_ONE_ARRAY)

    def __setitem__(self, index: Any, value: Any) -> NoReturn:
        OffloadedKind(self).refuse(_AS_ONE_ARRAY)

    def set_value(self, value: Any, **options: Any) -> None:
        offloaded_of(self).check_new_cache(self, value)
        super().set_value(value, **options)

    def set_raw_value(self, value: Any, **options: Any) -> None:
        offloaded_of(self).check_new_cache(self, value)
        super().set_raw_value(value, **options)

    def update_from_state(self, variable_state: nnx.Variable) -> None:
        if offloaded_of(variable_state) is offloaded_of(self):
            offloaded_of(self).check_new_cache(self, variable_state.get_raw_value())
        super().update_from_state(variable_state)


class OffloadedKind(TableKind, name="offloaded"):
    description = "offloaded"

    @classmethod
    def make(cls, new: NewVariable) -> Any:
        if current_linen_module() is not None:
            raise TypeError(
                f"{new.label} is offloaded, which a table inside a Linen module cannot be. Use it"
                " in an NNX model."
            )
        table = OffloadedTable(new.table, new.key, new.name, new.label)
        variable = CacheParam(
            table.empty_cache(), offloaded=table, line=Line(new.label), **new.metadata
        )
        if not is_tracing((new.key, variable.get_raw_value())):
            table.use(variable).opened(is_new=True)  # So a bad store is reported at once.
        return variable

    @property
    def _table(self) -> OffloadedTable:
        return offloaded_of(self.variable).use(self.variable)

    def refuse(self, action: str) -> NoReturn:
        raise TypeError(
            f"{offloaded_of(self.variable).label} is offloaded, so only some of its rows are on the"
            f" device, and it cannot {action}."
        )

    @property
    def num_embeddings(self) -> int | None:
        return offloaded_of(self.variable).num_embeddings

    @property
    def padding_id(self) -> int | None:
        return offloaded_of(self.variable).padding_id

    def resolve_ids(self, inputs: Any) -> Any:
        return ids_for(offloaded_of(self.variable), inputs)

    def top_k(
        self, queries: Any, k: int, exclude: Any, include: Any, bias: Any
    ) -> tuple[np.ndarray, np.ndarray]:
        return best_streamed_rows(
            self, lambda own: self._table.peers.share(own), queries, k, exclude, include, bias
        )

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

    def check_gradient(self, grad: Any) -> None:
        if not is_sparse(stored_array(grad)):
            raise TypeError(
                f"{offloaded_of(self.variable).label} is offloaded, but has a dense gradient, which"
                " would change only the rows that happen to be cached. Use jembed.grad or"
                " jembed.value_and_grad."
            )

    def in_repeatable_order(self, grad: Any) -> Any:
        return coalesced_by_first_use(grad)

    def new_state(self, value: Any) -> nnx.OptState:
        return FollowedState(value, line=Line("the optimizer"))

    def rounding_tags(self) -> FollowedTags | None:
        is_whole = offloaded_of(self.variable).is_whole
        tags = None if is_whole else first_tags(self.variable.get_value())
        return None if tags is None else FollowedTags(tags, line=Line("the optimizer"))

    def rows_in(self, stored: StoredTable) -> TableRows:
        return _OffloadedRows(offloaded_of(self.variable), stored)

    def frozen_policies(self, copy: TableOwner) -> list[IdPolicy]:
        size, padding_id = self.num_embeddings, self.padding_id
        if size is None:
            copy.set_key_index(KeyIndex(unfilled_index(capacity_for(0)), padding_id=padding_id))
            size, padding_id = capacity_for(0), NO_ROW
        return [dataclasses.replace(copy.policies[0], num_rows=size, padding_id=padding_id)]


class _OffloadedRows(TableRows):
    def __init__(self, table: OffloadedTable, cache: StoredTable) -> None:
        self._table = self.holder = table
        self._is_trained, self._has_values = bool(cache.spec.state), ResidentRows(cache).has_values
        # Asking for the columns opens the store.
        columns = table.state_columns if self._is_trained else ()
        self._slots = {f"rule.{c.name.replace('/', '.')}": c for c in columns}
        state = {name: Field(c.shape, jnp.dtype(c.dtype)) for name, c in self._slots.items()}
        state |= dict.fromkeys((_COUNTS, _LAST_SEEN), Field((), np.dtype(np.uint32)))
        if table.num_embeddings is None:
            state[HAS_ROW] = Field((), np.dtype(bool))
        self.spec = Spec(table.num_embeddings, table.features, table.dtype.name, state)

    @property
    def has_values(self) -> bool:
        return self._has_values

    def version(self) -> Any:
        return self._table.version()

    def share(self) -> Iterator[Block]:
        table = self._table
        if self._is_trained:
            table.check_has_state()
        if table.peers.count == 1 and jax.process_index() > 0:
            return  # Then every process has such a table.
        if not self.spec.is_complete:
            yield from map(self._to_block, table.blocks(self.spec.rows_per_block))
            return
        # A row that was never touched is not stored, but another tier could not make it up.
        if table.peers.count == 1:
            yield from map(self._to_block, table.blocks_of_every_row(self.spec.rows_per_block))
            return
        for number, ids in enumerate(self.spec.ranges()):
            block = table.read_block(ids)
            if number % table.peers.count == table.peers.index:
                yield self._to_block(block)

    def everything(self) -> Iterator[Block]:
        table = self._table
        if self.spec.num_rows is not None:
            yield from (Block(ids, {ROWS: self.read(ids)}) for ids in self.spec.ranges())
            return
        blocks = (
            Block(keys, {ROWS: rows}) for keys, rows in table.iter_rows(self.spec.rows_per_block)
        )
        if table.peers.count == 1:
            yield from blocks
            return
        peers, nothing = table.peers, Block(np.zeros(0, np.int64), {})
        while parts := [ids for ids in peers.share(next(blocks, nothing).ids) if ids.size]:
            yield from (Block(ids, {ROWS: self.read(ids)}) for ids in parts)

    def read(self, ids: np.ndarray) -> np.ndarray:
        return self._table.read_block(ids).rows

    def read_state(self, field: str, ids: np.ndarray) -> np.ndarray:
        return self._table.read_state(ids)[self._slots[field].name]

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

    def has_initial_values(self, notes: Any, *, own_seed: bool = False) -> bool:
        if not notes or "first" not in notes:  # An older save does not say.
            return True
        seed = self._table.progress().seed if own_seed else notes["seed"]
        return are_alike(self._table.initial_values.sample(seed), notes["first"])

    def count_rows(self) -> int:
        return self._table.count_keys() if self.spec.num_rows is None else super().count_rows()

    def replace(self, blocks: Iterable[Block], notes: Any = None) -> None:
        progress = notes and Progress(notes["batches"], notes["seed"])
        self._table.replace(map(self._from_block, blocks), progress, has_state=self._is_trained)

    def update(self, blocks: Iterable[Block], removed: Iterable[np.ndarray] = ()) -> None:
        with self.changing():
            self._table.begin_change()
            for keys in removed:
                self._table.delete(keys)
            for block in blocks:
                self._table.write(block.ids, block.arrays[ROWS])

    def _to_block(self, block: RecordArrays) -> Block:
        arrays: dict[str, Any] = {
            ROWS: block.rows,
            **{name: block.state[column.name] for name, column in self._slots.items()},
            _COUNTS: block.counts,
            _LAST_SEEN: block.last_seen,
            HAS_ROW: block.has_row,
        }
        return Block(block.keys, {name: arrays[name] for name in self.spec.fields})

    def _from_block(self, block: Block) -> RecordArrays:
        arrays = block.arrays
        state = {column.name: arrays[name] for name, column in self._slots.items()}
        history = map(arrays.get, (_COUNTS, _LAST_SEEN, HAS_ROW))
        return RecordArrays(block.ids, arrays[ROWS], state, *history)
