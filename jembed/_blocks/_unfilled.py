"""Gives modules frozen tables that have a shape and a place, but no values yet."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec

from jembed._blocks._leaves import sharding_of
from jembed._blocks._table_rows import Spec
from jembed._core import _codecs
from jembed._core._inputs import is_traced
from jembed._core._kernel_types import MAX_ROWS, Codec, IdPolicy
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
    array, codec = physical(stored), Spec(0, stored.shape[-1], precision).codec
    count = size_of(layout.mesh, layout.columns) if layout else 1
    part = codec and Codec(codec.bits, codec.width // count)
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
