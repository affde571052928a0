"""The NNX module of many tables."""

import contextlib
import dataclasses
import functools
from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any, Self

import numpy as np
from flax import nnx
from jax import Array

from jembed._core._arguments import Mode, table_name_of
from jembed._core._kernel_types import IdPolicy, Window
from jembed._core._values import is_table_value
from jembed._ids._keys import Keys
from jembed._ids._packed import PackedFeatures
from jembed._ids._slots import Slots, carried_rows, is_for_evaluation, stop_gradient_if
from jembed._ids._split_keys import SplitKeys
from jembed._kinds._kind import NewVariable, TableKind, kind_of, make_variable
from jembed._nn._row_access import ends_normally
from jembed._nn._table_scoring import ScoredRows
from jembed._ops import _packing
from jembed._ops._collection_lookup import look_up_features
from jembed._pickled import pickled
from jembed._tables._key_index import KeyIndex
from jembed._tables._layout import (
    Layout,
    Location,
    Stack,
    StackedTable,
    lay_out,
    make_stack,
    with_own_rows,
    with_split_stack,
    with_stack,
)
from jembed._tables._owners import TableOwner, dotted, owners_in, path_names
from jembed._tables._placement import Placement, implementation_for
from jembed._tables._readers import looking_up
from jembed._tables._table import Table
from jembed._tables._table_param import FrozenTable, TableParam


class EmbeddingCollection(nnx.Module):
    """An NNX module of many tables, which are looked up together.

    Tables with the same width, `param_dtype`, placement and `max_norm` are stored as one array, so
    the number of kernel calls does not grow with the number of tables. Each offloaded table has its
    own array. A `with` block on the collection closes its tables at its end.

    Args:
        tables: A `Table` for each table's name.
        feature_tables: The name of the table that each feature reads. Several features may share a
            table. Each table's own name is a feature too.
        feature_modes: The mode of each feature that is not pooled as its table is. `None` stands
            for no pooling.
        rngs: The `nnx.Rngs` for the initial values. Each table draws one key, in order, as separate
            modules would.

    Raises:
        ValueError: If there is no table, a mode is unknown, or a placement cannot be met.
        TypeError: If `tables` does not map strings to `Table`s.
        KeyError: If `feature_tables` names an unknown table, or `feature_modes` an unknown feature.
        StoreError: If an offloaded table's store cannot be opened.

    Examples:
        >>> import jembed, numpy as np
        >>> from flax import nnx
        >>> collection = jembed.EmbeddingCollection(
        ...     {"movie": jembed.Table(3, 2, mode="mean")},
        ...     feature_tables={"history": "movie", "next": "movie"},
        ...     rngs=nnx.Rngs(0),
        ... )
        >>> history = jembed.Bags.from_lists([[0, 1], [], [2]])
        >>> results = collection({"history": history, "next": np.array([2, 0, 1])})
        >>> results["history"].shape, results["next"].shape
        ((3, 2), (3, 2))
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
            rows = functools.partial(make_stack, stack, tables, keys.__getitem__)
            metadata = {"tables": stack.tables}
            return make_variable(
                NewVariable(tables[name], keys[name], name, table_name_of(name), rows, metadata)
            )

        self.stacks = nnx.List(map(parameter, layout.stacks))

    def __call__(
        self, features: Mapping[str, Any] | PackedFeatures, *, concat: bool = False
    ) -> Any:
        """Looks up any subset of the features, each with its own batch size.

        A pooled feature takes `Bags`, an integer array with a bag along its last axis, or a flat
        array with one id for each bag. A feature whose mode is `None` gives a row for each id, as
        `Embed` does.

        Args:
            features: The ids of each feature by name, or the result of `pack`. A feature of an
                offloaded table takes the `Slots` that `prefetch` yields.
            concat: Whether to return one array instead of a dict. All the features must then have
                the same batch shape.

        Returns:
            A dict of arrays by feature. With `concat`, one array of shape
            `[batch, sum of the widths]`, with the features in the order of `feature_tables` and
            then of `tables`, whatever the order of `features`.

        Raises:
            KeyError: If the collection has no feature of a given name.
            IndexError: If a concrete id is out of range, unless its table's `out_of_range` is
                "skip".
            ValueError: If `concat` meets different batch shapes or no feature, or the features were
                packed by a different collection.

        Examples:
            >>> import jembed, numpy as np
            >>> from flax import nnx
            >>> rows = np.array([[1.0, 2.0], [3.0, 4.0], [5.0, 6.0]])
            >>> tables = {
            ...     "user": jembed.Table(3, 2, embedding_init=rows),
            ...     "item": jembed.Table(3, 2, embedding_init=10 * rows),
            ... }
            >>> collection = jembed.EmbeddingCollection(tables, rngs=nnx.Rngs(0))
            >>> features = {"user": np.array([0]), "item": np.array([[0, 1]])}
            >>> collection(features)["item"].tolist()
            [[40.0, 60.0]]
            >>> collection(features, concat=True).tolist()
            [[1.0, 2.0, 40.0, 60.0]]
        """
        given: Any = features.apart or {} if isinstance(features, PackedFeatures) else features
        _packing.check_names(self._layout, given)
        with looking_up(*self.stacks, *self._key_indices.values()):
            ids, read_only = self._with_ids(given), self._read_only(given)
            stacks = [
                stop_gradient_if(s.get_value(), index in read_only)
                for index, s in enumerate(self.stacks)
            ]
            own_layout = self._current_layout()
        rows = {n: own for n in sorted(given) if (own := carried_rows(given[n])) is not None}
        stacks += [stop_gradient_if(own, is_read_only=True) for own in rows.values()]
        sizes = tuple((name, len(own)) for name, own in rows.items())
        layout = with_own_rows(own_layout, sizes) if sizes else own_layout
        if isinstance(features, PackedFeatures):
            ids = dataclasses.replace(features, apart=ids)
        return look_up_features(layout, stacks, ids, concat, own_layout)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: Any) -> None:
        with contextlib.ExitStack() as closings:  # One that fails does not keep the others open.
            for table in self.tables.values():
                closings.callback(table.close, flush=ends_normally(kind))

    def pack(self, features: Mapping[str, Any], *, round_capacity: bool = False) -> PackedFeatures:
        """Joins the features into a few arrays, which are cheaper to pass to `jit` and to compile.

        Call it outside `jit`, where it runs in NumPy and raises for a bad id. In an input pipeline,
        it comes after `prefetch` and before `shard_batch`.

        Args:
            features: The ids of each feature by name, as the collection takes them.
            round_capacity: Whether to round each array's capacity up to a power of two, so that
                batches with different numbers of ids share a few compilations.

        Returns:
            `PackedFeatures`, which the collection takes in place of the dict.

        Raises:
            KeyError: If the collection has no feature of a given name.
            IndexError: If an id is out of range, unless its table's `out_of_range` is "skip".
            ValueError: If offsets are invalid, or a feature has been through `shard_batch` already.

        Examples:
            >>> import jembed, numpy as np
            >>> from flax import nnx
            >>> rows = np.array([[1.0, 2.0], [3.0, 4.0], [5.0, 6.0]])
            >>> tables = {
            ...     "user": jembed.Table(3, 2, embedding_init=rows),
            ...     "item": jembed.Table(3, 2, embedding_init=10 * rows),
            ... }
            >>> collection = jembed.EmbeddingCollection(tables, rngs=nnx.Rngs(0))
            >>> packed = collection.pack({"user": np.array([0]), "item": np.array([[0, 1]])})
            >>> collection(packed, concat=True).tolist()
            [[1.0, 2.0, 40.0, 60.0]]
        """
        _packing.check_names(self._layout, features)
        # A cache or a virtual table has its array to itself, so there is little to join.
        apart = {
            name: SplitKeys.from_keys(value) if isinstance(value, Keys) else value
            for name, value in features.items()
            if isinstance(value, Slots)
            or self._layout.features[name].table.stack in self._key_indices
        }
        self._with_ids({n: own for n, own in apart.items() if not isinstance(own, SplitKeys)})
        ids = self._with_ids({n: own for n, own in features.items() if n not in apart})
        return _packing.pack(self._current_layout(), ids, round_capacity, apart)

    def _current_layout(self) -> Layout:
        """`jit` may have taken the layout just before a delta made a table grow."""
        layout = self._layout
        for index in self._key_indices:
            stack, size = layout.stacks[index], self.stacks[index].get_raw_value().shape[0]
            ((name, before),) = stack.tables
            if size != before:
                policy = dataclasses.replace(layout.tables[name].policy, num_rows=size)
                layout = with_stack(layout, index, [policy], stack.placement)
        return layout

    def _read_only(self, features: Mapping[str, Any]) -> frozenset[int]:
        """The stacks whose features are slots for evaluation."""
        stacks: dict[bool, set[int]] = {False: set(), True: set()}
        for name, value in features.items():
            stacks[is_for_evaluation(value)].add(self._layout.features[name].table.stack)
        if stacks[False] & stacks[True]:
            raise ValueError(
                "one table has slots for training and slots for evaluation. Look them up in"
                " separate calls."
            )
        return frozenset(stacks[True])

    def _with_ids(self, features: Mapping[str, Any]) -> Any:
        """The features with the slots of offloaded tables as plain ids."""
        known = self._layout.features
        return {n: self._kind(known[n].table).resolve_ids(own) for n, own in features.items()}

    def _kind(self, table: StackedTable) -> TableKind:
        def locate() -> Location:
            stack = self._layout.stacks[table.stack]
            implementation = implementation_for(stack.placement)
            return Location(table.window, table.policy, implementation, stack.max_norm)

        return kind_of(self.stacks[table.stack], self._key_indices.get(table.stack), locate)

    @property
    def tables(self) -> Mapping[str, "CollectionTable"]:
        """A `CollectionTable` for each table's name, with `read`, `write` and `iter_rows`.

        Examples:
            >>> import jembed, numpy as np
            >>> from flax import nnx
            >>> rows = np.array([[1.0, 2.0], [3.0, 4.0], [5.0, 6.0]])
            >>> tables = {
            ...     "user": jembed.Table(3, 2, embedding_init=rows),
            ...     "item": jembed.Table(3, 2, embedding_init=10 * rows),
            ... }
            >>> collection = jembed.EmbeddingCollection(tables, rngs=nnx.Rngs(0))
            >>> collection.tables["item"].read([2, 0]).tolist()
            [[50.0, 60.0], [10.0, 20.0]]
        """
        return MappingProxyType({name: CollectionTable(self, name) for name in self._layout.tables})


@pickled
@dataclasses.dataclass(frozen=True)
class CollectionTable(ScoredRows):
    """One table of an `EmbeddingCollection`, as `collection.tables[name]` gives it.

    It has the same methods for its rows as `Embed`, such as `read`, `write` and `top_k`. Its
    ids count from 0, even if the table shares an array with others.

    Attributes:
        name: The table's name in the collection.

    Examples:
        >>> import jembed, numpy as np
        >>> from flax import nnx
        >>> rows = np.array([[1.0, 2.0], [3.0, 4.0], [5.0, 6.0]])
        >>> tables = {
        ...     "user": jembed.Table(3, 2, embedding_init=rows),
        ...     "item": jembed.Table(3, 2, embedding_init=10 * rows),
        ... }
        >>> collection = jembed.EmbeddingCollection(tables, rngs=nnx.Rngs(0))
        >>> item = collection.tables["item"]
        >>> item.write([0], [[9.0, 9.0]])
        >>> item.read([2, 0]).tolist()
        [[50.0, 60.0], [9.0, 9.0]]
    """

    _collection: EmbeddingCollection = dataclasses.field(repr=False)
    name: str

    @property
    def num_embeddings(self) -> int | None:
        """The number of rows, or `None` for a virtual table.

        Examples:
            >>> import jembed
            >>> from flax import nnx
            >>> tables = {"item": jembed.Table(3, 2)}
            >>> collection = jembed.EmbeddingCollection(tables, rngs=nnx.Rngs(0))
            >>> collection.tables["item"].num_embeddings
            3
        """
        return self._kind().num_embeddings

    @property
    def features(self) -> int:
        """The width of a row.

        Examples:
            >>> import jembed
            >>> from flax import nnx
            >>> tables = {"item": jembed.Table(3, 2)}
            >>> collection = jembed.EmbeddingCollection(tables, rngs=nnx.Rngs(0))
            >>> collection.tables["item"].features
            2
        """
        return self._kind().variable.shape[1]

    @property
    def embedding(self) -> Array:
        """A copy of all the rows, of shape `[num_embeddings, features]`. Use `write` to set them.

        Raises:
            TypeError: If the table is offloaded, or is a frozen virtual table.

        Examples:
            >>> import jembed, numpy as np
            >>> from flax import nnx
            >>> rows = np.array([[1.0, 2.0], [3.0, 4.0], [5.0, 6.0]])
            >>> tables = {
            ...     "user": jembed.Table(3, 2, embedding_init=rows),
            ...     "item": jembed.Table(3, 2, embedding_init=10 * rows),
            ... }
            >>> collection = jembed.EmbeddingCollection(tables, rngs=nnx.Rngs(0))
            >>> collection.tables["item"].embedding.tolist()
            [[10.0, 20.0], [30.0, 40.0], [50.0, 60.0]]
        """
        kind = self._kind()
        table = kind.as_array("be used as one array. Use its `read` and `iter_rows`")
        first_row, num_rows = kind.location.window
        if is_table_value(table):
            return kind.read(np.arange(num_rows))
        return table[first_row : first_row + num_rows]

    def _kind(self) -> TableKind:
        return self._collection._kind(self._collection._current_layout().tables[self.name])

    def _product_dtype(self) -> np.dtype:
        return self._collection._current_layout().tables[self.name].result_dtype


def collection_of(table: CollectionTable) -> EmbeddingCollection:
    return table._collection


def rows_of(table: CollectionTable) -> tuple[int, Window]:
    """What tells it from other tables. Each access makes a new `CollectionTable` for it."""
    kind = table._kind()
    return id(kind.variable), kind.location.window


@dataclasses.dataclass(frozen=True, eq=False)
class _Owner(TableOwner):
    stack: int

    @property
    def variable(self) -> Any:
        return self.module.stacks[self.stack]

    @property
    def placement(self) -> Placement | None:
        return self.module._layout.stacks[self.stack].placement

    @property
    def key_index(self) -> KeyIndex | None:
        return self.module._key_indices.get(self.stack)

    def set_key_index(self, index: KeyIndex) -> None:
        self.module._key_indices = nnx.data({**self.module._key_indices, self.stack: index})

    @property
    def policies(self) -> list[IdPolicy]:
        return [table.policy for table in self._tables().values()]

    def describe(self, policies: Sequence[IdPolicy], placement: Placement | None) -> None:
        self.module._layout = with_stack(self.module._layout, self.stack, policies, placement)
        self.variable.set_metadata("tables", self.module._layout.stacks[self.stack].tables)

    def split(self, groups: Sequence[Sequence[int]], values: Sequence[Any]) -> None:
        module = self.module
        module._layout = layout = with_split_stack(module._layout, self.stack, groups)
        module.stacks[self.stack] = FrozenTable(values[0], tables=layout.stacks[self.stack].tables)
        for value, stack in zip(values[1:], layout.stacks[len(module.stacks) :], strict=True):
            module.stacks.append(FrozenTable(value, tables=stack.tables))

    def input_names(self, module_path: tuple) -> list[str]:
        features = self.module._layout.features
        own = [name for name, feature in features.items() if feature.table.stack == self.stack]
        return [each for name in own for each in (*path_names((*module_path, name)), name)]

    def names_in_pytorch(self, module_path: tuple) -> dict[str, str]:
        pooled = {each.table for each in self.module._layout.features.values() if each.mode}
        names = {}
        for name, table in self._tables().items():
            holder = "embedding_bags" if table in pooled else "embeddings"
            names[dotted((*module_path, name))] = dotted((*module_path, holder, name, "weight"))
        return names

    def _tables(self) -> dict[str, StackedTable]:
        tables = self.module._layout.tables
        return {name: table for name, table in tables.items() if table.stack == self.stack}


@owners_in.register
def _(collection: EmbeddingCollection) -> list[TableOwner]:
    return [_Owner(collection, stack) for stack in range(len(collection.stacks))]


@owners_in.register
def _(table: CollectionTable) -> list[TableOwner]:
    return [_Owner(table._collection, table._collection._layout.tables[table.name].stack)]


def pooled_features(collection: EmbeddingCollection) -> dict[str, bool]:
    """Whether each of its features is pooled."""
    return {name: own.mode is not None for name, own in collection._layout.features.items()}
