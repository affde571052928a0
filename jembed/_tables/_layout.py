"""How a collection's tables are stacked, so that one kernel call serves many of them."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from jembed._core._arguments import Mode, check_mode, id_policy, table_name_of
from jembed._core._kernel_types import MAX_ROWS, IdPolicy, Window
from jembed._kernels._implementations import Implementation
from jembed._pickled import pickled
from jembed._tables._initial_values import Part
from jembed._tables._placement import Placement, offload_of, scheme_of
from jembed._tables._table import Table, device_rows, on_device
from jembed.sharding._schemes import TableWise

_ROOM_FOR_PADDING = 1 << 24


@pickled
class Stack(NamedTuple):
    """One array, which holds tables of one width, dtype, placement and `max_norm`."""

    width: int
    dtype: np.dtype
    placement: Placement | None
    tables: tuple[tuple[str, int], ...]
    """Each table's name and number of rows, in order."""
    max_norm: float | None = None

    @property
    def shape(self) -> tuple[int, int]:
        return sum(num_rows for _, num_rows in self.tables), self.width


@pickled
class StackedTable(NamedTuple):
    stack: int
    window: Window
    policy: IdPolicy
    result_dtype: np.dtype
    home: int | None
    """The shard that has a `TableWise` table."""


class Location(NamedTuple):
    """One table within the array of its variable."""

    window: Window
    policy: IdPolicy
    implementation: Implementation | None
    max_norm: float | None = None


@pickled
class Feature(NamedTuple):
    table: StackedTable
    mode: Mode | None


@pickled
@dataclasses.dataclass(frozen=True)
class Layout:
    """All that is static about a collection. It holds no arrays."""

    stacks: tuple[Stack, ...]
    named_tables: tuple[tuple[str, StackedTable], ...]
    named_features: tuple[tuple[str, Feature], ...]

    @functools.cached_property
    def tables(self) -> Mapping[str, StackedTable]:
        return dict(self.named_tables)

    @functools.cached_property
    def features(self) -> Mapping[str, Feature]:
        """In the order in which results are returned and concatenated."""
        return dict(self.named_features)

    @functools.cached_property
    def _hash(self) -> int:
        return hash(tuple(stack.shape for stack in self.stacks))

    def __hash__(self) -> int:  # jit hashes this on every call.
        return self._hash

    def __repr__(self) -> str:
        return f"Layout(tables={list(self.tables)}, features={list(self.features)})"


def lay_out(
    tables: Mapping[str, Table],
    feature_tables: Mapping[str, str] | None,
    feature_modes: Mapping[str, Mode | None] | None,
) -> Layout:
    if not isinstance(tables, Mapping) or not tables:
        raise ValueError("tables must be a mapping from names to jembed.Table, with at least one.")
    stacks: list[Stack] = []
    open_stacks: dict[tuple, tuple[int, int]] = {}
    stacked = {}
    for name, table in tables.items():
        if not isinstance(name, str) or not isinstance(table, Table):
            raise TypeError(
                f"tables maps {name!r} to a {type(table).__name__}, but must map strings to"
                " jembed.Table."
            )
        dtype = jax.dtypes.canonicalize_dtype(table.param_dtype)
        kind = (table.features, dtype, _what_a_stack_shares(table.placement), table.max_norm)
        # A cache has its array to itself.
        index, first_row = (
            (None, 0) if offload_of(table.placement) else open_stacks.get(kind, (None, 0))
        )
        table = on_device(table)
        room = MAX_ROWS - (_ROOM_FOR_PADDING if scheme_of(table.placement) else 0)
        if index is None or first_row + device_rows(table) > room:
            index, first_row = len(stacks), 0
            stacks.append(Stack(*kind[:3], (), table.max_norm))
        own = (name, device_rows(table))
        stacks[index] = stacks[index]._replace(tables=(*stacks[index].tables, own))
        open_stacks[kind] = index, first_row + device_rows(table)
        stacked[name] = StackedTable(
            index,
            Window(first_row, device_rows(table)),
            id_policy(device_rows(table), table.padding_id, table.out_of_range, name),
            dtype if table.dtype is None else jax.dtypes.canonicalize_dtype(table.dtype),
            getattr(scheme_of(table.placement), "index", None),
        )

    table_of = dict(feature_tables or {})
    table_of |= {name: name for name in tables if name not in table_of}
    modes = dict(feature_modes or {})
    for name in modes:
        check_known("feature", name, table_of, "feature_modes")
        check_mode(modes[name])
    features = {}
    for name, table_name in table_of.items():
        check_known("table", table_name, tables, f"feature {name!r}")
        features[name] = Feature(stacked[table_name], modes.get(name, tables[table_name].mode))
    return Layout(tuple(stacks), tuple(stacked.items()), tuple(features.items()))


@functools.lru_cache(maxsize=256)
def with_own_rows(layout: Layout, sizes: tuple[tuple[str, int], ...]) -> Layout:
    """The layout in which each of these features has one more stack, with so many rows."""
    stacks, features = list(layout.stacks), dict(layout.features)
    for name, num_rows in sizes:
        table, mode = features[name]
        cache = stacks[table.stack]
        policy = dataclasses.replace(table.policy, num_rows=num_rows)
        own = StackedTable(len(stacks), Window(0, num_rows), policy, table.result_dtype, None)
        features[name] = Feature(own, mode)
        stacks.append(cache._replace(placement=None, tables=((cache.tables[0][0], num_rows),)))
    return Layout(tuple(stacks), layout.named_tables, tuple(features.items()))


def _what_a_stack_shares(placement: Placement | None) -> Placement | None:
    """Arrays on different devices cannot enter one jit, so those along an axis are one stack."""
    if placement is not None and placement.cache_rows:  # They join their caches.
        return dataclasses.replace(placement, cache_rows=1)
    if placement is None or not isinstance(placement.sharding, TableWise):
        return placement
    return dataclasses.replace(placement, sharding=dataclasses.replace(placement.sharding, index=0))


def check_known(kind: str, name: Any, known: Mapping[str, Any], who: str) -> None:
    if name not in known:
        some = ", ".join(map(repr, list(known)[:20])) + ", ..." * (len(known) > 20)
        raise KeyError(f"{who} names the {kind} {name!r}, but the collection has only: {some}.")


def make_stack(
    stack: Stack, tables: Mapping[str, Table], key_of: Callable[[str], Array], make: Callable
) -> Any:
    members = [
        (
            table_name_of(name),
            Part(num_rows, tables[name].embedding_init, key_of(name)),
            tables[name].placement,
        )
        for name, num_rows in stack.tables
    ]
    return make(members, stack.width, stack.dtype)


def with_stack(
    layout: Layout, index: int, policies: Sequence[IdPolicy], placement: Placement | None
) -> Layout:
    """The layout in which one stack has these tables, and this placement."""
    stacks, tables, first_row = list(layout.stacks), dict(layout.tables), 0
    names, home = (
        [name for name, _ in stacks[index].tables],
        getattr(scheme_of(placement), "index", None),
    )
    for name, policy in zip(names, policies, strict=True):
        window = Window(first_row, policy.num_rows)
        tables[name] = tables[name]._replace(window=window, policy=policy, home=home)
        first_row += policy.num_rows
    sizes = tuple((name, tables[name].window.num_rows) for name in names)
    stacks[index] = stacks[index]._replace(placement=placement, tables=sizes)
    return _with_tables(layout, stacks, tables)


def with_split_stack(layout: Layout, index: int, groups: Sequence[Sequence[int]]) -> Layout:
    """The first group of that stack's tables stays in it, and each other gets a new one."""
    old, stacks, tables = layout.stacks[index], list(layout.stacks), dict(layout.tables)
    for number, group in enumerate(groups):
        place, first_row = len(stacks) if number else index, 0
        stacks[place : place + 1] = [old._replace(tables=tuple(old.tables[i] for i in group))]
        for name, num_rows in stacks[place].tables:
            tables[name] = tables[name]._replace(stack=place, window=Window(first_row, num_rows))
            first_row += num_rows
    return _with_tables(layout, stacks, tables)


def _with_tables(layout: Layout, stacks: list[Stack], tables: dict[str, StackedTable]) -> Layout:
    renewed = {layout.tables[name]: table for name, table in tables.items()}
    features = tuple((name, Feature(renewed[f.table], f.mode)) for name, f in layout.named_features)
    return dataclasses.replace(
        layout, stacks=tuple(stacks), named_tables=tuple(tables.items()), named_features=features
    )
