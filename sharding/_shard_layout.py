"""All that is static about a sharded array of tables."""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

from jax.sharding import AbstractMesh, PartitionSpec

from jembed._core._kernel_types import MAX_ROWS
from jembed._pickled import pickled
from jembed.sharding._mapping import AnyMesh, size_of, spec_of
from jembed.sharding._row_order import RowOrder
from jembed.sharding._schemes import (
    Axes,
    Scheme,
    TableWise,
    Transport,
    column_axes,
    row_axes,
    transport_of,
)


@pickled
@dataclasses.dataclass(frozen=True)
class ShardLayout:
    mesh: AbstractMesh
    rows: Axes
    columns: Axes
    transport: Transport
    order: RowOrder
    width: int

    @property
    def spec(self) -> PartitionSpec:
        return spec_of(self.rows, self.columns)

    @property
    def stored_shape(self) -> tuple[int, int]:
        return self.order.num_stored, self.width

    @property
    def local_shape(self) -> tuple[int, int]:
        return self.order.rows_each, self.width // size_of(self.mesh, self.columns)


class Member(NamedTuple):
    """One of the tables that an array stores."""

    name: str
    """As errors call it."""
    num_rows: int
    scheme: Scheme


def check_scheme(table_name: str, scheme: Scheme, mesh: AnyMesh, width: int) -> None:
    for axis in row_axes(scheme) + column_axes(scheme):
        if axis not in mesh.axis_names:
            raise ValueError(
                f"{table_name} is sharded {scheme}, but the mesh has no axis {axis!r}."
                f" Use one of {', '.join(map(repr, mesh.axis_names))}."
            )
    if width % (count := size_of(mesh, column_axes(scheme))):
        raise ValueError(
            f"{table_name} has {width:,} columns, which do not divide among the {count} devices"
            f" along {name_axes(column_axes(scheme))}. Make it {math.ceil(width / count) * count:,}"
            " wide, or shard its rows."
        )
    if isinstance(scheme, TableWise) and not 0 <= scheme.index < size_of(mesh, row_axes(scheme)):
        raise ValueError(
            f"{table_name} is placed at index {scheme.index} of {name_axes(row_axes(scheme))},"
            f" which has {size_of(mesh, row_axes(scheme))} devices. Count them from 0."
        )


def name_axes(axes: Axes) -> str:
    return f"the axis {axes[0]!r}" if len(axes) == 1 else f"the axes {axes}"


def order_of(members: Sequence[Member], mesh: AnyMesh) -> RowOrder:
    scheme, sizes = members[0].scheme, tuple(member.num_rows for member in members)
    count = size_of(mesh, row_axes(scheme))
    if isinstance(scheme, TableWise):
        return RowOrder("tablewise", count, sizes, tuple(m.scheme.index for m in members))  # type: ignore[attr-defined]
    is_striped = not getattr(scheme, "contiguous", True) and count > 1
    return RowOrder("striped" if is_striped else "contiguous", count, sizes)


def lay_out_shards(members: Sequence[Member], mesh: AnyMesh, width: int) -> ShardLayout:
    """The members' schemes differ at most in a `TableWise` index."""
    for name, _, scheme in members:
        check_scheme(name, scheme, mesh, width)
    order = order_of(members, mesh)
    if order.num_stored > MAX_ROWS:
        raise ValueError(
            f"{name} takes {order.num_stored:,} rows along {name_axes(row_axes(scheme))}, with the"
            f" padding that makes all shards equal, but an array has at most {MAX_ROWS:,}."
            " Split the table, or shard it row-wise."
        )
    return ShardLayout(
        mesh.abstract_mesh,
        row_axes(scheme),
        column_axes(scheme),
        transport_of(scheme),
        order,
        width,
    )
