"""What a stack of tables costs each device in a step, by the same rules that the exchanges follow.

The batch is taken to be cut over the whole mesh.
"""

import collections
import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jembed._core._kernel_types import Window, sum_dtype
from jembed._tables._placement import offload_of
from jembed._tables._table import Table, device_rows
from jembed.optim._base import Rule
from jembed.sharding import _traffic
from jembed.sharding._mapping import AnyMesh, size_of
from jembed.sharding._schemes import TableWise, column_axes, for_cache, row_axes, transport_of
from jembed.sharding._shard_layout import Member, order_of


class Load(NamedTuple):
    """One table under one scheme, and what one device's part of a batch asks of it."""

    name: str
    table: Table
    scheme: Any
    """None until the planner has chosen one."""
    rule: Rule | None
    num_ids: int
    num_bags: int

    @property
    def num_rows(self) -> int:
        return device_rows(self.table)

    @property
    def dtype(self) -> np.dtype:
        return jax.dtypes.canonicalize_dtype(self.table.param_dtype)

    @property
    def is_cache(self) -> bool:
        return offload_of(self.table.placement) is not None


Loads = dict[str, Load]


@functools.lru_cache(maxsize=256)
def state_bytes(rule: Rule | None, width: int, dtype: np.dtype) -> tuple[int, int]:
    """A rule's bytes for each element, and for each row."""
    if rule is None:
        return 0, 0
    table = jax.ShapeDtypeStruct((3, width), dtype)
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
        slots = jax.tree.leaves(jax.eval_shape(rule.init, table).slots)
    of_elements, of_rows = (
        sum(slot.dtype.itemsize for slot in slots if slot.shape == shape)
        for shape in ((3, width), (3,))
    )
    return of_elements, of_rows


def memory_of(loads: Sequence[Load], mesh: AnyMesh) -> int:
    """The bytes of rows, padding and optimizer state."""
    first = loads[0]
    order = order_of([Member(load.name, load.num_rows, load.scheme) for load in loads], mesh)
    width, dtype = first.table.features // size_of(mesh, column_axes(first.scheme)), first.dtype
    total, first_row = order.rows_each * width * dtype.itemsize, 0
    for rule, run in itertools.groupby(loads, key=lambda load: load.rule):
        window = Window(first_row, sum(load.num_rows for load in run))
        of_elements, of_rows = state_bytes(rule, first.table.features, dtype)
        of_rows += 4 * (first.is_cache and dtype.itemsize == 2)  # the tags of their rounding
        total += order.local_window(window).num_rows * (width * of_elements + of_rows)
        first_row = sum(window)
    return total


def traffic_of(loads: Sequence[Load], mesh: AnyMesh) -> int:
    """The bytes in collectives, forward and backward, with one round of each exchange."""
    scheme, width, dtype = loads[0].scheme, loads[0].table.features, loads[0].dtype
    transport = transport_of(for_cache(scheme) if loads[0].is_cache else scheme)
    owners, columns = size_of(mesh, row_axes(scheme)), size_of(mesh, column_axes(scheme))
    replicas, own_width = mesh.size // owners // columns, width // columns
    rows_each = sum(-(-load.num_rows // owners) for load in loads)
    stored, summed = (
        own_width * transport.narrowed(each).itemsize for each in (dtype, sum_dtype(dtype))
    )
    exchanges_rows = owners > 1 and not isinstance(scheme, TableWise)
    groups = collections.defaultdict(list)  # One kernel call serves the tables of each.
    for load in loads:
        groups[load.table.mode or "sum", load.table.dtype].append(load)

    total = all_ids = all_bags = 0
    for group in groups.values():
        ids, bags = collections.Counter[int | None](), collections.Counter[int | None]()
        for load in group:
            home = getattr(load.scheme, "index", None)
            ids[home] += load.num_ids
            bags[home] += load.num_bags
        num_ids, num_bags = max(ids.values()), max(bags.values())
        # Bags go to all who have their table, or their columns. Sums come back, and gradients go.
        spread = owners if isinstance(scheme, TableWise) else columns
        if spread > 1:
            total += spread * _traffic.of_bags(num_ids, num_bags, 2 * stored, False)
        num_ids, num_bags = spread * num_ids, spread * num_bags
        if exchanges_rows:
            gathered = _traffic.of_bags(num_ids, num_bags, summed, False)
            total += _traffic.choose_exchange(transport, owners, num_ids, stored, gathered)[1]
        all_ids, all_bags = all_ids + num_ids, all_bags + num_bags

    if exchanges_rows:
        gathered = _traffic.of_entries(all_ids, all_bags, stored, False)
        in_buckets, sent = _traffic.choose_exchange(transport, owners, all_ids, summed, gathered)
        if in_buckets:
            all_ids = all_bags = transport.bucket_size(all_ids, owners)
        total, all_ids, all_bags = total + sent, owners * all_ids, owners * all_bags
    if replicas > 1:
        sparse = replicas * _traffic.of_entries(all_ids, all_bags, stored, False)
        total += min(sparse, _traffic.of_dense_sum(rows_each, own_width))
        all_ids *= replicas
    if columns > 1 and any(state_bytes(load.rule, width, dtype)[1] for load in loads):
        total += 2 * 4 * min(all_ids, rows_each)  # an all-reduce of the rows' means
    return total
