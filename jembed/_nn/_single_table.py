"""What the NNX and Linen modules of one table both do."""

import dataclasses
from collections.abc import Callable
from typing import Any, Protocol, get_args

import jax
from flax.core.meta import AxisMetadata
from flax.nnx.nn.dtypes import promote_dtype
from flax.nnx.variablelib import VariableMetadata
from jax import Array

from jembed._core._arguments import Mode, check_choice, id_policy, table_name_of
from jembed._core._kernel_types import NO_ROW, IdPolicy, OutOfRange, Window
from jembed._core._values import is_table_value, physical, value_of
from jembed._ops import _lookups
from jembed._ops._pooling import Lookup, limit_norms
from jembed._tables._initial_values import Part
from jembed._tables._layout import Location
from jembed._tables._placement import Placement, check_matches, implementation_for, offload_of
from jembed._tables._table import Table, device_rows


class Settings(Protocol):
    """The attributes that such a module has."""

    num_embeddings: Any
    features: int
    dtype: Any
    padding_id: int | None
    out_of_range: OutOfRange
    placement: Placement | None
    name: str | None

    @property
    def max_norm(self) -> float | None: ...


def initial_value(table: Table, key: Array, table_name: str, make: Callable) -> Any:
    """The table's array, inside the box that an initializer `with_partitioning` puts it in."""
    boxes = []

    def unboxed(*arguments: Any) -> Any:
        value = table.embedding_init(*arguments)
        if not isinstance(value, AxisMetadata | VariableMetadata):
            return value
        boxes.append(value)
        return value.raw_value if isinstance(value, VariableMetadata) else jax.tree.leaves(value)[0]

    source = unboxed if callable(table.embedding_init) else table.embedding_init
    part = Part(device_rows(table), source, key)
    array = make([(table_name, part, table.placement)], table.features, table.param_dtype)
    if not boxes or is_table_value(array):
        return array
    if isinstance(boxes[-1], VariableMetadata):
        return dataclasses.replace(boxes[-1], raw_value=array)
    return boxes[-1].replace_boxed(array)


def name_of(module_type: type, sizes: Any, name: str | None) -> str:
    """As errors call the table."""
    if name is not None:
        return table_name_of(name)
    return f"the table of {module_type.__name__}({sizes.num_embeddings}, {sizes.features})"


def policy_of(module: Settings, table: Any) -> IdPolicy:
    table_name = name_of(type(module), module, module.name)
    is_offloaded = offload_of(module.placement) is not None
    # The rows that a batch brings along are not sharded, though the cache may be.
    check_matches(table, None if is_offloaded else module.placement, table_name)
    padding_id = NO_ROW if is_offloaded else module.padding_id
    policy = id_policy(table.shape[0], padding_id, module.out_of_range, module.name)
    return dataclasses.replace(policy, table_name=table_name)


def location_of(module: Settings, table: Any) -> Location:
    policy = policy_of(module, _lookups.as_table(table))
    implementation = implementation_for(module.placement)
    return Location(Window(0, policy.num_rows), policy, implementation, module.max_norm)


def _look_up(module: Settings, table: Any, ids: Any, dtype: Any, *pooling: Any) -> Array:
    table = _lookups.as_table(table)
    _, policy, implementation, max_norm = location_of(module, table)
    lookup = Lookup(policy, dtype, implementation, max_norm=max_norm)
    return _lookups.look_up(table, ids, lookup, *pooling)


def embed(module: Settings, table: Any, ids: Any, promote: Callable | None) -> Array:
    """Flax casts the table. Casting the rows gives the same for much less."""
    rows = _look_up(module, table, ids, module.dtype if promote is None else None)
    return rows if promote is None else promote((rows,), dtype=module.dtype, inexact=False)[0]


def embed_bags(module: Settings, table: Any, bags: Any, weights: Any, mode: Any) -> Array:
    check_choice("mode", mode, get_args(Mode))
    return _look_up(module, table, bags, module.dtype, mode, weights)


def attend(
    module: Settings, table: Any, query: Array, promote: Callable | None, out_sharding: Any = None
) -> Array:
    check_matches(table, module.placement, name_of(type(module), module, module.name))
    table = value_of(table).decode()
    array = limit_norms(physical(table), module.max_norm)
    query, array = (promote or promote_dtype)((query, array), dtype=module.dtype)
    return value_of(value_of(table).with_physical(array)).attend(query, out_sharding)
