"""Chooses where each table lives."""

import collections
import dataclasses
import heapq
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import jax

from jembed._core._arguments import table_name_of
from jembed._core._kernel_types import MAX_ROWS
from jembed._core._offload_options import BackendType, Offload
from jembed._tables._layout import check_known, lay_out
from jembed._tables._placement import Placement, offload_of, scheme_of
from jembed._tables._table import Table, device_rows
from jembed.optim._assignment import Sparse, rules_by_name
from jembed.sharding._costs import Load, memory_of, state_bytes, traffic_of
from jembed.sharding._mapping import AnyMesh, size_of, without
from jembed.sharding._overflow import offload_until_it_fits
from jembed.sharding._plan import Plan, Share, show_bytes
from jembed.sharding._schemes import ColumnWise, Grid, Replicated, RowWise, Scheme, TableWise
from jembed.sharding._shard_layout import check_scheme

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
    fixed = {name: s for name, table in tables.items() if (s := scheme_of(table.placement))}
    for name, scheme in fixed.items():
        check_scheme(table_name_of(name), scheme, mesh, tables[name].features)
    free = [load for name, load in loads.items() if name not in fixed]

    def priced(schemes: Mapping[str, Scheme]) -> Plan:
        return _price(tables, loads, {**schemes, **fixed}, mesh, memory_bytes)

    def better(old: dict[str, Scheme], changes: Mapping[str, Scheme]) -> dict[str, Scheme]:
        before, after = priced(old), priced({**old, **changes})
        is_better = (
            after.memory_bytes <= memory_bytes and after.traffic_bytes < before.traffic_bytes
        )
        return {**old, **changes} if is_better else old

    cuts = {load.name: _cuts(load, mesh) for load in free}
    schemes = {load.name: _cheapest(traffic_of, load, cuts[load.name], mesh) for load in free}
    if priced(schemes).memory_bytes > memory_bytes:
        schemes = {load.name: _cheapest(memory_of, load, cuts[load.name], mesh) for load in free}
    if (needed := priced(schemes).memory_bytes) > memory_bytes:
        every_scheme = {**schemes, **fixed}
        smaller = _with_caches(tables, loads, every_scheme, mesh, memory_bytes, offload)
        if smaller is None:
            caches = ", ".join(repr(name) for name, load in loads.items() if load.is_cache)
            raise ValueError(
                f"the tables and their state need {show_bytes(needed)} of each of the {mesh.size}"
                f" devices, which is {show_bytes(needed - memory_bytes)} more than memory_bytes."
                + " Offloading them does not make them fit." * (offload is not None)
                + f" Lower the cache_rows or the ids_per_batch of {caches}." * bool(caches)
                + " Use more devices, a 16-bit param_dtype, or a rule with less state."
            )
        result = _price(smaller, _resized(loads, smaller), every_scheme, mesh, memory_bytes)
        result.excess_bytes = needed - memory_bytes
        return result
    schemes = better(schemes, _worth_replicating(free, schemes, mesh, memory_bytes - needed))
    alike = collections.defaultdict(list)
    for load in free:
        if not isinstance(schemes[load.name], Replicated) and not load.is_cache:
            alike[load.width, load.dtype].append(load)
    for same in alike.values():
        if homes := _homes(same, mesh):
            schemes = better(schemes, homes)
    return priced(schemes)


def _with_caches(
    tables: Mapping[str, Table],
    loads: Mapping[str, Load],
    schemes: Mapping[str, Scheme],
    mesh: AnyMesh,
    limit: float,
    offload: str | BackendType | Offload | None,
) -> dict[str, Table] | None:
    row_bytes = {
        name: load.width * (load.dtype.itemsize + of_elements) + of_rows
        for name, load in loads.items()
        for of_elements, of_rows in [state_bytes(load.rule, load.width, load.dtype)]
        if load.rule is not None or load.is_cache
    }

    def fits(changed: Mapping[str, Table]) -> bool:
        stacks = _stacks(changed, schemes, mesh)[1]
        resized = _resized(loads, changed)
        sizes = (
            memory_of([resized[name] for name in names], [schemes[name] for name in names], mesh)
            for names in stacks
        )
        return sum(sizes) <= limit

    ids = {name: load.num_ids * mesh.size for name, load in loads.items()}
    offload = offload if isinstance(offload, Offload | None) else Offload(offload)
    return offload_until_it_fits(tables, row_bytes, ids, offload, fits)


def _resized(loads: Mapping[str, Load], tables: Mapping[str, Table]) -> dict[str, Load]:
    return {
        name: loads[name]._replace(
            num_rows=device_rows(table), is_cache=offload_of(table.placement) is not None
        )
        for name, table in tables.items()
    }


def _loads(
    tables: Mapping[str, Table], mesh: AnyMesh, ids: Any, sparse: Sparse, batch_size: int | None
) -> dict[str, Load]:
    ids = ids if isinstance(ids, Mapping) else dict.fromkeys(tables, ids)
    for name in ids:
        check_known("table", name, tables, "ids_per_batch")
    for name in tables:
        if not ids.get(name, 0) > 0:
            raise ValueError(f"ids_per_batch needs a positive number for table {name!r}.")
    batch_size = batch_size or min(ids.values())
    rules = rules_by_name(list(tables), sparse)
    return {
        name: Load(
            name,
            device_rows(table),
            table.features,
            jax.dtypes.canonicalize_dtype(table.param_dtype),
            rules[name],
            int(-(-ids[name] // mesh.size)),
            int(-(-(batch_size if table.mode else ids[name]) // mesh.size)),
            (table.mode or "sum", table.dtype),
            offload_of(table.placement) is not None,
        )
        for name, table in tables.items()
    }


def _short(axes: tuple[str, ...]) -> Any:
    return axes[0] if len(axes) == 1 else axes


def _cuts(load: Load, mesh: AnyMesh) -> list[Scheme]:
    """The schemes that keep one copy of a table."""
    axes = tuple(mesh.axis_names)
    schemes: list[Scheme] = [RowWise(_short(axes))]
    for size in range(1, len(axes) + 1):
        for columns in itertools.combinations(axes, size):
            count, rows = size_of(mesh, columns), without(axes, columns)
            if count > 1 and load.width % count == 0 and load.width // count >= _NARROWEST_COLUMNS:
                schemes.append(
                    Grid(_short(rows), _short(columns)) if rows else ColumnWise(_short(columns))
                )
    return schemes


def _cheapest(cost: Any, load: Load, schemes: Sequence[Scheme], mesh: AnyMesh) -> Scheme:
    return min(schemes, key=lambda scheme: cost([load], [scheme], mesh))


def _worth_replicating(
    loads: Sequence[Load], schemes: Mapping[str, Scheme], mesh: AnyMesh, room: float
) -> dict[str, Scheme]:
    """The small tables, whose dense gradient is less than their lookups, best bargain first."""
    bargains = []
    for load in loads:
        saved, spent = (
            cost([load], [schemes[load.name]], mesh) - cost([load], [Replicated()], mesh)
            for cost in (traffic_of, memory_of)
        )
        if saved > 0 and _is_summed_densely(load, mesh):
            bargains.append((-spent / saved, -spent, load.name))
    chosen: dict[str, Scheme] = {}
    for _, extra, name in sorted(bargains):
        if extra <= room:
            room, chosen[name] = room - extra, Replicated()
    return chosen


def _is_summed_densely(load: Load, mesh: AnyMesh) -> bool:
    """Else every device would apply the whole batch's gradient, and more devices would not help."""
    twice = load._replace(num_ids=2 * load.num_ids)
    return traffic_of([load], [Replicated()], mesh) == traffic_of([twice], [Replicated()], mesh)


def _homes(loads: Sequence[Load], mesh: AnyMesh) -> dict[str, Scheme]:
    """Each table on the emptiest device, largest first, unless that leaves too much padding."""
    devices = [(0, index) for index in range(mesh.size)]
    homes: dict[str, Scheme] = {}
    for load in sorted(loads, key=lambda load: -load.num_rows):
        filled, index = devices[0]
        heapq.heapreplace(devices, (filled + load.num_rows, index))
        homes[load.name] = TableWise(_short(tuple(mesh.axis_names)), index)
    stored = mesh.size * max(devices)[0]
    fits = stored <= min(MAX_ROWS, _MOST_PADDING * sum(load.num_rows for load in loads))
    return homes if fits else {}


def _price(
    tables: Mapping[str, Table],
    loads: Mapping[str, Load],
    schemes: Mapping[str, Scheme],
    mesh: AnyMesh,
    limit: float,
) -> Plan:
    placements, stacks = _stacks(tables, schemes, mesh)
    shares = []
    for names in stacks:
        arguments = [loads[name] for name in names], [schemes[name] for name in names], mesh
        width = loads[names[0]].width
        shares.append(Share(names, width, memory_of(*arguments), traffic_of(*arguments)))
    return Plan(placements, shares, mesh.size, limit)


def _stacks(
    tables: Mapping[str, Table], schemes: Mapping[str, Scheme], mesh: AnyMesh
) -> tuple[dict[str, Placement], list[tuple[str, ...]]]:
    """The placements, and the tables of each stack, as a collection would lay them out."""
    placements = {
        name: dataclasses.replace(
            table.placement or Placement(), device=mesh, sharding=schemes[name]
        )
        for name, table in tables.items()
    }
    placed = {
        name: dataclasses.replace(t, placement=placements[name]) for name, t in tables.items()
    }
    stacks = lay_out(placed, None, None).stacks
    return placements, [tuple(name for name, _ in stack.tables) for stack in stacks]
