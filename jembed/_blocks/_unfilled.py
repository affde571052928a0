"""Gives modules frozen tables that have a shape and a place, but no values yet."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec

from jembed._blocks._leaves import sharding_of
from jembed._core import _codecs
from jembed._core._inputs import is_traced
from jembed._core._kernel_types import MAX_ROWS, Codec, IdPolicy, Window
from jembed._core._values import physical, value_of
from jembed._primitives._quantized import QuantizedTable
from jembed._tables._owners import TableOwner
from jembed._tables._placement import Placement, mesh_for, scheme_of
from jembed.sharding._mapping import size_of, spec_of
from jembed.sharding._shard_layout import Member, lay_out_shards
from jembed.sharding._sharded_table import ShardedTable, stored_array, with_stored


def like(table: Any, precision: str) -> Any:
    """The table's shape and place at another precision. A traced one is converted at once."""
    stored, layout = stored_array(table), value_of(table).layout
    array, codec = physical(stored), Codec.of(precision, stored.shape[-1])
    count = size_of(layout.mesh, layout.columns) if layout else 1
    part = codec and codec.part(count)
    if is_traced(array):
        new = value_of(stored).decode()
        new = _codecs.cut_columns(_codecs.encode(new, codec), codec, count) if codec else new
        new = new if codec else new.astype(precision)
    else:
        sharding = sharding_of(array)
        if sharding is not None and sharding.memory_kind == "pinned_host":
            sharding = sharding.with_memory_kind("device")
        if codec and not layout and isinstance(sharding, NamedSharding):
            # JAX would cut a row's bytes anywhere.
            sharding = sharding.update(spec=PartitionSpec(*sharding.spec[: stored.ndim - 1]))
        width, dtype = (count * part.row_bytes, "uint8") if part else (stored.shape[-1], precision)
        new = jax.ShapeDtypeStruct((*stored.shape[:-1], width), jnp.dtype(dtype), sharding=sharding)
    new = QuantizedTable.tree_unflatten(part, [new]) if part else new
    return with_stored(table, new) if layout else new


def some_of(table: Any, windows: Sequence[Window], chosen: Sequence[int], precision: str) -> Any:
    """As `like`, for the `chosen` ones of the tables that lie in these `windows`."""
    layout, sizes = value_of(table).layout, tuple(windows[each].num_rows for each in chosen)
    if is_traced(physical(table)):
        if layout is not None:
            raise TypeError("tables that share shards get different precisions only outside jit.")
        rows = value_of(table).decode()
        parts = [rows[..., windows[each].first_row : sum(windows[each]), :] for each in chosen]
        return like(jnp.concatenate(parts, axis=-2), precision)
    sharding, shape = sharding_of(physical(table)), (sum(sizes), table.shape[-1])
    if layout is not None:
        homes = tuple(layout.order.homes[each] for each in chosen) if layout.order.homes else ()
        order = dataclasses.replace(layout.order, sizes=sizes, homes=homes)
        layout = dataclasses.replace(layout, order=order)
        shape = layout.stored_shape
    elif isinstance(sharding, NamedSharding):  # Fewer rows may not divide among the devices.
        sharding = sharding.update(spec=PartitionSpec())
    stored = jax.ShapeDtypeStruct((*table.shape[:-2], *shape), jnp.float32, sharding=sharding)
    return like(stored if layout is None else ShardedTable(stored, layout), precision)


def placed(
    policies: Sequence[IdPolicy], width: int, precision: str, placement: Placement | None, old: Any
) -> Any:
    """An array of these tables. Unless the placement has a mesh, that of the `old` one serves."""
    layers = old.shape[:-2]
    name, num_rows = policies[0].table_name, sum(policy.num_rows for policy in policies)
    if num_rows > MAX_ROWS:
        raise ValueError(
            f"{name} has {num_rows:,} rows, but a frozen one has at most {MAX_ROWS:,}."
        )
    if placement is None or (scheme := scheme_of(placement)) is None:
        return like(jax.ShapeDtypeStruct((*layers, num_rows, width), jnp.float32), precision)
    mesh = getattr(sharding_of(physical(old)), "mesh", None)
    mesh = mesh if mesh and placement.device is None else mesh_for(placement, name)
    members = [Member(policy.table_name, policy.num_rows, scheme) for policy in policies]
    layout = lay_out_shards(members, mesh, width)
    sharding = NamedSharding(mesh, spec_of(*[()] * len(layers), layout.rows, layout.columns))
    stored = jax.ShapeDtypeStruct((*layers, *layout.stored_shape), jnp.float32, sharding=sharding)
    return like(ShardedTable(stored, layout), precision)


def rebuild(
    owner: TableOwner, policies: Sequence[IdPolicy], precision: str, placement: Placement | None
) -> None:
    """Gives the owner's variable an unfilled value, and tells its module of the tables."""
    old = owner.variable.get_raw_value()
    owner.variable.set_raw_value(placed(policies, old.shape[-1], precision, placement, old))
    owner.describe(policies, placement)
