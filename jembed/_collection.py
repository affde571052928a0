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
from jembed._layout import lay_out, make_stack
from jembed._lookups import Mode
from jembed._packing import PackedFeatures
from jembed._placement import implementation_for
from jembed._row_access import Location, RowAccess
from jembed._table import Table
from jembed._table_param import TableParam
from jembed.sharding._sharded_table import is_sharded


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
        self.stacks = nnx.List(
            TableParam(make_stack(stack, tables, keys.__getitem__), tables=stack.tables)
            for stack in layout.stacks
        )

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
        stacks = [stack.get_value() for stack in self.stacks]
        return look_up_features(self._layout, stacks, features, concat)

    def pack(self, features: Mapping[str, Any], *, round_capacity: bool = False) -> PackedFeatures:
        """Joins the features into a few arrays, which are cheaper to pass to `jit` and to compile.

        Call it outside `jit`: it then runs in NumPy, and raises for a bad id. With
        `round_capacity`, batches with different numbers of ids share a few compilations.
        """
        return _packing.pack(self._layout, features, round_capacity)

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
    def num_embeddings(self) -> int:
        return self._location().window.num_rows

    @property
    def features(self) -> int:
        return self._location().param.shape[1]

    @property
    def embedding(self) -> Array:
        """A copy of all the rows. Change them with `write`."""
        param, (first_row, num_rows), *_ = self._location()
        if is_sharded(param.get_value()):
            return self.read(np.arange(num_rows))
        return param[...][first_row : first_row + num_rows]

    def _location(self) -> Location:
        layout = self._collection._layout
        stack, window, policy, *_ = layout.tables[self.name]
        implementation = implementation_for(layout.stacks[stack].placement)
        return Location(self._collection.stacks[stack], window, policy, implementation)
