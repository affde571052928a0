"""Chooses where each table lives."""

import collections
import dataclasses
import heapq
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from jembed._core._arguments import table_name_of
from jembed._core._kernel_types import MAX_ROWS
from jembed._core._offload_options import BackendType, Offload
from jembed._tables._layout import check_known, lay_out
from jembed._tables._placement import Placement, scheme_of
from jembed._tables._table import Table
from jembed.optim._assignment import Sparse, rules_by_name
from jembed.sharding._mapping import AnyMesh, size_of, without
from jembed.sharding._schemes import ColumnWise, Grid, Replicated, RowWise, Scheme, TableWise
from jembed.sharding._shard_layout import check_scheme
from jembed.sharding.planner._costs import Load, Loads, memory_of, traffic_of
from jembed.sharding.planner._overflow import offload_until_it_fits
from jembed.sharding.planner._plan import Plan, Share, show_bytes

_NARROWEST_COLUMNS = 16
"""A shorter piece of a row wastes most of the memory traffic that reads it."""
_MOST_PADDING = 1.08


def plan(
    tables: Mapping[str, Table],
    mesh: AnyMesh,
    *,
    ids_per_batch: float | Mapping[str, float],
    sparse: Sparse,
    memory_bytes: float,
    batch_size: int | None = None,
    offload: str | BackendType | Offload | None = "dram",
) -> Plan:
    """Chooses for each table of a collection the placement with the least traffic that fits.

    Args:
        tables: A `Table` for each name, as for `EmbeddingCollection`. A table whose placement has a
            `sharding` keeps it.
        mesh: The mesh. It may be an `AbstractMesh`, to plan for machines that are not here. The
            batch is taken to be sharded over all its axes.
        ids_per_batch: How many ids a global batch has for a table, as one number for all or by
            name.
        sparse: The rule, or the rules by table, as for `Optimizer`. Their state counts as memory.
            In place of "tx", give a rule that has the same state.
        memory_bytes: How much of each device's memory the tables and their state may take. Leave
            room for the rest of the model and for the batch.
        batch_size: How many bags a global batch has for a pooled table. Defaults to the least of
            `ids_per_batch`, as if that table had one id in each bag.
        offload: The backend or the `Offload` that tables go to if the devices are full. Their
            caches get the memory that is left, and they must then be fed through `jembed.prefetch`.
            A table whose placement has a `memory` keeps it, and gets a smaller cache if need be,
            unless it names its `cache_rows`. `None` lets no other table be offloaded.

    Returns:
        A `Plan`: a dict of placements by name, which prints as a table of each device's memory and
        traffic. Its `apply(tables)` gives the tables with these placements.

    Raises:
        ValueError: If the tables do not fit even with offloading, in which case it says by how
            much, or if a table has no positive `ids_per_batch`.
        KeyError: If `ids_per_batch` names an unknown table.

    Examples:
        >>> import jembed, jax
        >>> tables = {"user": jembed.Table(10**8, 64), "country": jembed.Table(200, 64)}
        >>> plan = jembed.sharding.plan(
        ...     tables,
        ...     jax.sharding.AbstractMesh((16,), ("x",)),
        ...     ids_per_batch=65_536,
        ...     sparse=jembed.optim.rowwise_adagrad(0.05),
        ...     memory_bytes=40e9,
        ... )
        >>> plan["user"].sharding, plan["country"].sharding
        (RowWise('x'), Replicated())
    """
    lay_out(tables, None, None)
    loads = _loads(tables, mesh, ids_per_batch, sparse, batch_size)
    for name, load in loads.items():
        if load.scheme is not None:
            check_scheme(table_name_of(name), load.scheme, mesh, load.table.features)
    free = [name for name, load in loads.items() if load.scheme is None]

    def priced(loads: Loads) -> Plan:
        placements, stacks = _laid_out(loads, mesh)
        return Plan(placements, [_share(stack, mesh) for stack in stacks], mesh.size, memory_bytes)

    def memory(loads: Loads) -> int:
        return sum(memory_of(stack, mesh) for stack in _laid_out(loads, mesh)[1])

    def better(old: Loads, changes: Loads) -> Loads:
        before, after = priced(old), priced(old | changes)
        is_better = (
            after.memory_bytes <= memory_bytes and after.traffic_bytes < before.traffic_bytes
        )
        return old | changes if is_better else old

    loads |= {name: _cheapest_cut(traffic_of, loads[name], mesh) for name in free}
    if memory(loads) > memory_bytes:
        loads |= {name: _cheapest_cut(memory_of, loads[name], mesh) for name in free}
    if (needed := memory(loads)) > memory_bytes:
        store = offload if isinstance(offload, Offload | None) else Offload(offload)
        smaller = offload_until_it_fits(
            loads, mesh.size, store, lambda loads: memory(loads) <= memory_bytes
        )
        if smaller is None:
            caches = ", ".join(repr(name) for name, load in loads.items() if load.is_cache)
            raise ValueError(
                f"the tables and their state need {show_bytes(needed)} of each of the {mesh.size}"
                f" devices, which is {show_bytes(needed - memory_bytes)} more than memory_bytes."
                + " Offloading them does not make them fit." * (offload is not None)
                + f" Lower the cache_rows or the ids_per_batch of {caches}." * bool(caches)
                + " Use more devices, a 16-bit param_dtype, or a rule with less state."
            )
        result = priced(smaller)
        result.excess_bytes = needed - memory_bytes
        return result
    cut = [loads[name] for name in free]
    loads = better(loads, _worth_replicating(cut, mesh, memory_bytes - needed))
    alike = collections.defaultdict(list)
    for load in cut:
        if not isinstance(loads[load.name].scheme, Replicated) and not load.is_cache:
            alike[load.table.features, load.dtype].append(load)
    for same in alike.values():
        if homes := _homes(same, mesh):
            loads = better(loads, homes)
    return priced(loads)


def _loads(
    tables: Mapping[str, Table], mesh: AnyMesh, ids: Any, sparse: Sparse, batch_size: int | None
) -> Loads:
    ids = ids if isinstance(ids, Mapping) else dict.fromkeys(tables, ids)
    for name in ids:
        check_known("table", name, tables, "ids_per_batch")
    for name in tables:
        if not ids.get(name, 0) > 0:
            raise ValueError(f"ids_per_batch needs a positive number for table {name!r}.")
    batch_size = batch_size or min(ids.values())
    rules, loads = rules_by_name(list(tables), sparse), {}
    for name, table in tables.items():
        num_bags = batch_size if table.mode else ids[name]
        each_device = (int(-(-count // mesh.size)) for count in (ids[name], num_bags))
        loads[name] = Load(name, table, scheme_of(table.placement), rules[name], *each_device)
    return loads


def _short(axes: tuple[str, ...]) -> Any:
    return axes[0] if len(axes) == 1 else axes


def _cheapest_cut(cost: Callable[[list[Load], AnyMesh], int], load: Load, mesh: AnyMesh) -> Load:
    """Among the schemes that keep one copy of a table."""
    axes, width = tuple(mesh.axis_names), load.table.features
    schemes: list[Scheme] = [RowWise(_short(axes))]
    for size in range(1, len(axes) + 1):
        for columns in itertools.combinations(axes, size):
            count, rows = size_of(mesh, columns), without(axes, columns)
            if count > 1 and width % count == 0 and width // count >= _NARROWEST_COLUMNS:
                schemes.append(
                    Grid(_short(rows), _short(columns)) if rows else ColumnWise(_short(columns))
                )
    return min((load._replace(scheme=each) for each in schemes), key=lambda cut: cost([cut], mesh))


def _worth_replicating(loads: Sequence[Load], mesh: AnyMesh, room: float) -> Loads:
    """The small tables, whose dense gradient is less than their lookups, best bargain first."""
    bargains, chosen = [], {}
    for load in loads:
        copied = load._replace(scheme=Replicated())
        saved = traffic_of([load], mesh) - traffic_of([copied], mesh)
        extra = memory_of([copied], mesh) - memory_of([load], mesh)
        if saved > 0 and _is_summed_densely(copied, mesh):
            bargains.append((extra / saved, extra, load.name, copied))
    for _, extra, name, copied in sorted(bargains):
        if extra <= room:
            room, chosen[name] = room - extra, copied
    return chosen


def _is_summed_densely(load: Load, mesh: AnyMesh) -> bool:
    """Else every device would apply the whole batch's gradient, and more devices would not help."""
    return traffic_of([load], mesh) == traffic_of([load._replace(num_ids=2 * load.num_ids)], mesh)


def _homes(loads: Sequence[Load], mesh: AnyMesh) -> Loads:
    """Each table on the emptiest device, largest first, unless that leaves too much padding."""
    devices, homes = [(0, index) for index in range(mesh.size)], {}
    for load in sorted(loads, key=lambda load: -load.num_rows):
        filled, index = devices[0]
        heapq.heapreplace(devices, (filled + load.num_rows, index))
        homes[load.name] = load._replace(scheme=TableWise(_short(tuple(mesh.axis_names)), index))
    stored = mesh.size * max(devices)[0]
    fits = stored <= min(MAX_ROWS, _MOST_PADDING * sum(load.num_rows for load in loads))
    return homes if fits else {}


def _laid_out(loads: Loads, mesh: AnyMesh) -> tuple[dict[str, Placement], list[list[Load]]]:
    """The placements, and the tables of each stack, as a collection would lay them out."""
    placements, placed = {}, {}
    for name, load in loads.items():
        given = load.table.placement or Placement()
        placements[name] = dataclasses.replace(given, device=mesh, sharding=load.scheme)
        placed[name] = dataclasses.replace(load.table, placement=placements[name])
    stacks = lay_out(placed, None, None).stacks
    return placements, [[loads[name] for name, _ in stack.tables] for stack in stacks]


def _share(stack: Sequence[Load], mesh: AnyMesh) -> Share:
    names, width = tuple(load.name for load in stack), stack[0].table.features
    return Share(names, width, memory_of(stack, mesh), traffic_of(stack, mesh))
