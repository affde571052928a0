"""The NNX module of many tables."""

import dataclasses
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

import numpy as np
from flax import nnx
from jax import Array

from jembed import _packing
from jembed._collection_lookup import look_up_features
from jembed._layout import Layout, Stack, check_known, lay_out, make_stack, with_own_rows
from jembed._lookups import Mode, table_name_of
from jembed._packing import PackedFeatures, PackedSlots
from jembed._pinned import pin_table
from jembed._placement import implementation_for, offload_of
from jembed._row_access import Location, RowAccess
from jembed._slots import carried_rows, guarded, ids_for, is_for_evaluation, leases_of
from jembed._split_keys import KeyIndex, served_ids
from jembed._table import Table
from jembed._table_param import (
    FrozenTable,
    TableParam,
    is_table_value,
    new_param,
    offloaded_of,
    refuse_offloaded,
)
from jembed.offload._table import new_cache


class EmbeddingCollection(nnx.Module):
    """Many tables, looked up together.

    Tables of one width, `param_dtype` and placement are stored as one array, so the number of
    kernel calls does not grow with the number of tables.

    Args:
        tables: `Table`s by name.
        feature_tables: the table that each feature reads. Several may share one. A table's own name
            is a feature too.
        feature_modes: for features whose mode is not their table's.
        rngs: each table draws one key, in order, as separate modules would.
    """

    _key_indices: Mapping[int, KeyIndex] = MappingProxyType({})
    """Those of frozen virtual tables, by stack."""

    def __init__(
        self,
        tables: Mapping[str, Table],
        feature_tables: Mapping[str, str] | None = None,
        *,
        feature_modes: Mapping[str, Mode | None] | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        self._layout = layout = lay_out(tables, feature_tables, feature_modes)
        keys = {name: rngs.params() for name in tables}

        def parameter(stack: Stack) -> TableParam:
            name = stack.tables[0][0]
            if offload_of(stack.placement) is None:
                param = new_param(make_stack(stack, tables, keys.__getitem__), tables=stack.tables)
                return pin_table(param, stack.placement, table_name_of(name))
            return new_cache(
                tables[name], keys[name], name, table_name_of(name), tables=stack.tables
            )

        self.stacks = nnx.List(map(parameter, layout.stacks))

    def __call__(
        self, features: Mapping[str, Any] | PackedFeatures, *, concat: bool = False
    ) -> Any:
        """Looks up any subset of the features, each with its own batch size.

        A pooled feature takes `Bags`, an array with a bag along its last axis, or a flat array with
        one id for each bag. A feature whose mode is None gives a row for each id, as `Embed` does.

        Returns:
            A dict of arrays by feature. With `concat`, one array of [batch, sum of the widths], in
            the order of `feature_tables` and then of `tables`, whatever the order of `features`.
        """
        ids, read_only = self._with_ids(features), self._read_only(features)
        stacks = [guarded(s.get_value(), index in read_only) for index, s in enumerate(self.stacks)]
        layout, rows = self._with_carried_rows(features)
        stacks += [guarded(rows[name], is_read_only=True) for name in sorted(rows)]
        return look_up_features(layout, stacks, ids, concat)

    def pack(self, features: Mapping[str, Any], *, round_capacity: bool = False) -> PackedFeatures:
        """Joins the features into a few arrays, which are cheaper to pass to `jit` and to compile.

        Call it outside `jit`: it then runs in NumPy, and raises for a bad id. With
        `round_capacity`, batches with different numbers of ids share a few compilations.
        """
        layout, rows = self._with_carried_rows(features)
        packed = _packing.pack(layout, self._with_ids(features), round_capacity)
        offloaded, read_only = self._offloaded(), self._read_only(features)
        packed = dataclasses.replace(packed, offloaded=offloaded, read_only=read_only)
        if not offloaded:
            return packed
        leases = dict.fromkeys(lease for value in features.values() for lease in leases_of(value))
        return PackedSlots(**vars(packed), leases=tuple(leases), rows=rows)

    def _with_carried_rows(self, features: Any) -> tuple[Layout, Mapping[str, Any]]:
        """The rows that features bring along, and the layout with a stack for each."""
        rows = features.rows if isinstance(features, PackedSlots) else {}
        if isinstance(features, Mapping):
            given = ((name, carried_rows(value)) for name, value in features.items())
            rows = {name: own for name, own in given if own is not None}
        sizes = tuple((name, len(rows[name])) for name in sorted(rows))
        for name, _ in sizes:
            check_known("feature", name, self._layout.features, "the batch")
        return with_own_rows(self._layout, sizes) if sizes else self._layout, rows

    def _read_only(self, features: Any) -> frozenset[int]:
        """The stacks whose features are slots for evaluation."""
        if not isinstance(features, Mapping):
            return getattr(features, "read_only", frozenset())
        stacks: dict[bool, set[int]] = {False: set(), True: set()}
        for name in features.keys() & self._layout.features.keys():
            stacks[is_for_evaluation(features[name])].add(self._layout.features[name].table.stack)
        if stacks[False] & stacks[True]:
            raise ValueError(
                "one table has slots for training and slots for evaluation. Look them up in"
                " separate calls."
            )
        return frozenset(stacks[True])

    def _offloaded(self) -> tuple[Any, ...]:
        pairs = zip(self._layout.stacks, self.stacks, strict=True)
        return tuple(offloaded_of(param) for stack, param in pairs if offload_of(stack.placement))

    def _tables_by_name(self) -> dict[str, TableParam]:
        """By the names of the tables and of the features."""
        features = {name: feature.table for name, feature in self._layout.features.items()}
        return {
            name: self.stacks[t.stack] for name, t in {**self._layout.tables, **features}.items()
        }

    def _with_ids(self, features: Any) -> Any:
        """The features with the slots of offloaded tables as plain ids."""
        if isinstance(features, PackedFeatures) and features.offloaded != self._offloaded():
            raise ValueError(
                "these features were packed by a collection with other caches. Pack them with this"
                " one."
            )
        if isinstance(features, PackedSlots):
            features.use()
        if not isinstance(features, Mapping):
            return features
        tables, known = [offloaded_of(stack) for stack in self.stacks], self._layout.features

        def ids_of(stack: int, inputs: Any) -> Any:
            if isinstance(self.stacks[stack], FrozenTable):
                inputs = served_ids(self._key_indices.get(stack), inputs)
            return ids_for(tables[stack], inputs)

        return {
            name: ids_of(known[name].table.stack, value) if name in known else value
            for name, value in features.items()
        }

    @property
    def tables(self) -> Mapping[str, "CollectionTable"]:
        """Each table by name, with `read`, `write` and `iter_rows`."""
        return MappingProxyType({name: CollectionTable(self, name) for name in self._layout.tables})


@dataclasses.dataclass(frozen=True)
class CollectionTable(RowAccess):
    """One table of a collection."""

    _collection: EmbeddingCollection = dataclasses.field(repr=False)
    name: str

    @property
    def num_embeddings(self) -> int | None:
        param, window, *_ = self._location()
        if self._key_index() is not None:
            return None
        return window.num_rows if (table := offloaded_of(param)) is None else table.num_embeddings

    @property
    def features(self) -> int:
        return self._location().param.shape[1]

    @property
    def embedding(self) -> Array:
        """A copy of all the rows. Change them with `write`."""
        param, (first_row, num_rows), *_ = self._location()
        refuse_offloaded(param, "be used as one array. Use its `read` and `iter_rows`")
        self._refuse_keyed("be used as one array")
        if is_table_value(param.get_value()):
            return self.read(np.arange(num_rows))
        return param[...][first_row : first_row + num_rows]

    def _parameter(self) -> TableParam:
        return self._collection.stacks[self._collection._layout.tables[self.name].stack]

    def _key_index(self) -> KeyIndex | None:
        return self._collection._key_indices.get(self._collection._layout.tables[self.name].stack)

    def _location(self) -> Location:
        layout = self._collection._layout
        stack, window, policy, *_ = layout.tables[self.name]
        implementation = implementation_for(layout.stacks[stack].placement)
        return Location(self._collection.stacks[stack], window, policy, implementation)
