"""Gives modules frozen tables that have a shape and a place, but no values yet."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec

from jembed import _codecs
from jembed._collection import EmbeddingCollection
from jembed._inputs import is_traced
from jembed._kernel_types import MAX_ROWS, Codec, IdPolicy, Window
from jembed._layout import Feature, Layout
from jembed._placement import Placement, mesh_for, scheme_of
from jembed._quantized import QuantizedTable, array_of, as_floats
from jembed._single_table import name_of
from jembed.sharding._mapping import size_of
from jembed.sharding._shard_layout import Member, lay_out_shards
from jembed.sharding._sharded_table import ShardedTable, is_sharded, stored_array
from jembed.storage._dense import sharding_of
from jembed.storage._tables import Spec


def like(table: Any, precision: str) -> Any:
    """The table's shape and place at another precision. A traced one is converted at once."""
    stored, layout = stored_array(table), table._layout if is_sharded(table) else None
    array, codec = array_of(stored), Spec(0, stored.shape[1], precision).codec
    count = size_of(layout.mesh, layout.columns) if layout else 1
    part = codec and Codec(codec.bits, codec.width // count)
    if is_traced(array):
        new = as_floats(stored)
        new = _codecs.cut_columns(_codecs.encode(new, codec), codec, count) if codec else new
        new = new if codec else new.astype(precision)
    else:
        sharding = sharding_of(array)
        if sharding is not None and sharding.memory_kind == "pinned_host":
            sharding = sharding.with_memory_kind("device")
        if codec and not layout and isinstance(sharding, NamedSharding):
            # JAX would cut a row's bytes anywhere.
            sharding = sharding.update(spec=PartitionSpec(*sharding.spec[:1]))
        width, dtype = (count * part.row_bytes, "uint8") if part else (stored.shape[1], precision)
        new = jax.ShapeDtypeStruct((stored.shape[0], width), jnp.dtype(dtype), sharding=sharding)
    new = QuantizedTable.tree_unflatten(part, [new]) if part else new
    return table._with(new) if layout else new


def placed(
    policies: Sequence[IdPolicy], width: int, precision: str, placement: Placement | None, old: Any
) -> Any:
    """An array of these tables. Unless the placement has a mesh, that of the `old` one serves."""
    name, num_rows = policies[0].table_name, sum(policy.num_rows for policy in policies)
    if num_rows > MAX_ROWS:
        raise ValueError(
            f"{name} has {num_rows:,} rows, but a frozen one has at most {MAX_ROWS:,}."
        )
    if placement is None or (scheme := scheme_of(placement)) is None:
        return like(jax.ShapeDtypeStruct((num_rows, width), jnp.float32), precision)
    mesh = getattr(sharding_of(array_of(stored_array(old))), "mesh", None)
    mesh = mesh if mesh and placement.device is None else mesh_for(placement, name)
    members = [Member(policy.table_name, policy.num_rows, scheme) for policy in policies]
    layout = lay_out_shards(members, mesh, width)
    sharding = NamedSharding(mesh, layout.spec)
    stored = jax.ShapeDtypeStruct(layout.stored_shape, jnp.float32, sharding=sharding)
    return like(ShardedTable(stored, layout), precision)


class Spot(NamedTuple):
    """Where a module keeps an array of tables."""

    module: Any
    stack: int
    """0 in a module of one table."""

    @property
    def variable(self) -> Any:
        return self.module.stacks[self.stack] if self._is_collection else self.module.embedding

    @property
    def placement(self) -> Placement | None:
        return (self._layout.stacks[self.stack] if self._is_collection else self.module).placement

    @property
    def policies(self) -> list[IdPolicy]:
        if not self._is_collection:
            module, num_rows = self.module, self.variable.get_raw_value().shape[0]
            name = name_of(type(module), module, module.name)
            return [IdPolicy(num_rows, module.padding_id, module.out_of_range, name)]
        return [table.policy for table in self._layout.tables.values() if table.stack == self.stack]

    def rebuild(
        self, policies: Sequence[IdPolicy], precision: str, placement: Placement | None
    ) -> None:
        """Gives the variable an unfilled value, and tells the module of its tables."""
        variable, module = self.variable, self.module
        old = variable.get_raw_value()
        variable.set_raw_value(placed(policies, old.shape[1], precision, placement, old))
        if self._is_collection:
            module._layout = _with_stack(self._layout, self.stack, policies, placement)
            variable.set_metadata("tables", self._layout.stacks[self.stack].tables)
        else:
            module.placement, module.out_of_range = placement, policies[0].out_of_range
            module.padding_id = policies[0].padding_id

    @property
    def _is_collection(self) -> bool:
        return isinstance(self.module, EmbeddingCollection)

    @property
    def _layout(self) -> Layout:
        return self.module._layout


def _with_stack(
    layout: Layout, index: int, policies: Sequence[IdPolicy], placement: Placement | None
) -> Layout:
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
    renewed = {layout.tables[name]: table for name, table in tables.items()}
    features = tuple((name, Feature(renewed[f.table], f.mode)) for name, f in layout.named_features)
    return dataclasses.replace(
        layout, stacks=tuple(stacks), named_tables=tuple(tables.items()), named_features=features
    )
