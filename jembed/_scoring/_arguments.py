"""Checks the tables, queries and labels of the scoring functions."""

import dataclasses
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jembed._core._arguments import id_policy
from jembed._core._inputs import as_array, is_traced, namespace
from jembed._core._kernel_types import NO_ROW, OutOfRange, Window
from jembed._ids._bad_ids import mask_invalid_ids
from jembed._ids._bags import Bags
from jembed._ids._checking import as_ids, check_if_concrete
from jembed._kernels._implementations import Implementation, check_name
from jembed._ops._lookups import as_placed_table
from jembed._ops._pooling import check_has_rows
from jembed._primitives._lookup_primitives import find_rows
from jembed._scoring._local_rows import already_manual
from jembed._tables._layout import Location
from jembed._tables._placement import Placement
from jembed._tables._table import as_max_norm
from jembed.sharding._batches import dimensions_of
from jembed.sharding._mapping import open_mesh_of, per_shard, size_of, spec_of
from jembed.sharding._sharded_table import is_sharded, layout_of


def located(
    table: Any,
    padding_id: int | None,
    out_of_range: OutOfRange,
    max_norm: float | None,
    name: str | None,
    implementation: Implementation | None,
    placement: Placement | None,
) -> tuple[Any, Location]:
    """A function's table, described as a module's is."""
    table, implementation = as_placed_table(table, placement, implementation, name)
    check_name(implementation)
    policy = id_policy(table.shape[0], padding_id, out_of_range, name)
    check_has_rows(policy)
    return table, Location(
        Window(0, policy.num_rows), policy, implementation, as_max_norm(max_norm)
    )


def as_queries(queries: Any, width: int, table_name: str) -> Array:
    queries = jnp.asarray(queries)
    if not jnp.issubdtype(queries.dtype, jnp.floating):
        raise TypeError(f"queries must hold floats, not {queries.dtype}. Look ids up first.")
    if queries.shape[-1:] != (width,):
        raise ValueError(
            f"queries has the shape {queries.shape}, but the rows of {table_name} are {width:,}"
            f" wide. Project the queries to the shape [..., {width}]."
        )
    return queries


def as_bias(bias: Any, table: Any, location: Location) -> Array | None:
    """One number for each id. A shard_map that cuts the table's rows may cut these too."""
    if bias is None:
        return None
    bias, num_rows = jnp.asarray(bias), location.window.num_rows
    if not jnp.issubdtype(bias.dtype, jnp.floating):
        raise TypeError(f"bias must hold floats, not {bias.dtype}.")
    parts = 1
    if is_sharded(table):
        parts = size_of(layout_of(table).mesh, already_manual(layout_of(table).rows))
    if bias.ndim != 1 or num_rows not in (len(bias), len(bias) * parts):
        raise ValueError(
            f"bias has the shape {bias.shape}, but {location.policy.table_name} has {num_rows:,}"
            f" rows. Give one number for each, in an array of the shape ({num_rows},)."
        )
    return bias


def as_labels(labels: Any, where: Any, queries: Array, location: Location) -> Any:
    """Each query's id, or NO_ROW if it has no loss."""
    labels, batch = as_id_array(labels, "labels"), queries.shape[:-1]
    if labels.shape != batch:
        raise ValueError(
            f"labels has the shape {labels.shape}, but queries of the shape {queries.shape} need"
            f" {batch}: one id for each query."
        )
    if where is not None:
        where = as_array(where, "where")
        if where.dtype != bool or where.shape != batch:
            raise ValueError(
                f"where is {where.dtype}{list(where.shape)}, but must be bool{list(batch)}, with"
                " True for each label that counts."
            )
    return screened(labels, "labels", location, where)


def as_id_array(ids: Any, what: str) -> Any:
    if isinstance(ids, Bags):
        raise TypeError(f"{what} are Bags, but must be an array. Pad it with the padding id.")
    return as_array(ids, what)


def screened(ids: Any, what: str, location: Location, where: Any = None) -> Any:
    """int32 ids with NO_ROW for padding, for bad ids, which are reported, and outside `where`."""
    policy = location.policy
    ids, policy = as_ids(
        ids, dataclasses.replace(policy, table_name=f"{policy.table_name} (for the {what})")
    )
    xp = namespace(ids, where)
    ids = xp.asarray(ids) if where is None else xp.where(where, ids, 0)
    policy = check_if_concrete(ids, None, policy)

    def find(ids: Array) -> Array:
        return find_rows(ids.reshape(-1), None, policy, location.implementation).reshape(ids.shape)

    if not is_traced(ids) or policy.out_of_range == "skip" or ids.size == 0:
        rows = mask_invalid_ids(xp, ids, None, policy)[0]
    elif (mesh := open_mesh_of(ids)) is None:
        rows = find(ids)
    else:
        spec = spec_of(*dimensions_of(mesh, ids, ids.ndim))
        rows = per_shard(find, mesh, (spec,), spec)(ids)
    return rows if where is None else xp.where(where, rows, np.int32(NO_ROW))
