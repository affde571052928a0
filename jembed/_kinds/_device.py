"""An ordinary table, whose rows are all in its variable's array, on one device or on a mesh."""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jembed._blocks import _precision
from jembed._blocks._resident_rows import ResidentRows
from jembed._blocks._stored_tables import StoredTable
from jembed._blocks._table_rows import ROWS, Block, Spec, TableRows
from jembed._core._inputs import as_array, is_traced, is_tracing, namespace
from jembed._core._kernel_types import NO_ROW, IdPolicy, Window
from jembed._core._sizes import padded_size, padded_to
from jembed._core._values import physical, value_of
from jembed._core._varying import vary_alike
from jembed._core._warnings import LARGE_TABLE_BYTES
from jembed._ids._bad_ids import mask_invalid_ids, sanitize_ids
from jembed._ids._checking import as_ids, check_if_concrete
from jembed._ids._keys import as_keys
from jembed._kernels._implementations import Implementation
from jembed._kinds._kind import NewVariable, TableKind
from jembed._ops import _lookups
from jembed._ops._pooling import Lookup
from jembed._primitives._update_primitives import set_rows
from jembed._scoring._top_k import search_rows
from jembed._system._interrupts import uninterrupted
from jembed._tables._any_size import trimmed
from jembed._tables._new_tables import make_tables
from jembed._tables._table_param import new_param
from jembed.offload import TierStats
from jembed.sharding._mapping import replicate, to_host
from jembed.sharding._sharded_table import maybe_sharded


class DeviceKind(TableKind, name="device", is_memory=True):
    description = "on its device"

    @classmethod
    def make(cls, new: NewVariable) -> Any:
        return new_param(new.initial_value(make_tables), **new.metadata)

    def as_array(self, action: str) -> Any:
        return self.variable.get_value()

    def top_k(self, queries: Any, k: int, exclude: Any, include: Any, bias: Any) -> tuple[Any, Any]:
        table = self.variable.get_value()
        return search_rows(table, self.location, queries, k, exclude, include=include, bias=bias)

    def read(self, ids: Any) -> Array:
        window, policy, implementation, _ = self.location
        rows, shape = _stored_rows(ids, window, policy)
        table = value_of(self.variable.get_value()).in_full_precision()
        lookup = Lookup(IdPolicy(table.shape[0], NO_ROW), None, implementation)
        if is_tracing((rows, table)) or is_traced(rows):
            return _lookups.look_up(table, rows.reshape(shape), lookup)
        rows = padded_to(rows, padded_size(rows.size), NO_ROW)
        return trimmed(_lookups.look_up(table, rows, lookup), shape)

    def write(self, ids: Any, rows: Any) -> None:
        window, policy, implementation, _ = self.location
        targets, shape = _stored_rows(ids, window, policy)
        table, values = self.variable.get_value(), as_array(rows, "rows")
        if values.shape != (*shape, table.shape[1]):
            raise ValueError(
                f"rows has the shape {values.shape}, but ids of the shape {shape} in"
                f" {policy.table_name} need {(*shape, table.shape[1])}."
            )
        if targets.size:
            if value_of(table).codec is not None and not any(map(is_traced, (values, targets))):
                _check_codes_hold(table, targets, values, window, policy)
            is_on_host = isinstance(values, np.ndarray) or (
                not is_traced(values) and values.nbytes < LARGE_TABLE_BYTES
            )
            if is_on_host and not is_traced(targets):
                size, values = (
                    padded_size(targets.size),
                    np.reshape(np.asarray(values), (targets.size, -1)),
                )
                targets, values = padded_to(targets, size, NO_ROW), padded_to(values, size)
            is_large = math.prod(table.shape) * table.dtype.itemsize >= LARGE_TABLE_BYTES
            write = _write_in_place if is_large else _write_in_copy
            with uninterrupted():
                self.variable.set_value(write(table, targets, values, implementation))

    def iter_rows(self, batch_size: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        num_rows = self.location.window.num_rows
        for start in range(0, num_rows, batch_size):
            ids = np.arange(start, min(start + batch_size, num_rows))
            yield ids, to_host(self.read(ids))

    def contains(self, ids: Any) -> np.ndarray:
        keys = as_keys(ids)
        return (keys >= 0) & (keys < self.location.window.num_rows)

    def stats(self) -> dict[str, TierStats]:
        array = physical(self.variable.get_raw_value())
        row_bytes = array.shape[1] * array.dtype.itemsize
        return {"device": TierStats(bytes_held=self.location.window.num_rows * row_bytes)}

    def check_dense_update(self) -> None:
        pass

    def rows_in(self, stored: StoredTable) -> TableRows:
        return ResidentRows(stored)


def _stored_rows(ids: Any, window: Window, policy: IdPolicy) -> tuple[Any, tuple[int, ...]]:
    """Where in the parameter each id's row is, or NO_ROW; and the shape of `ids`."""
    if policy.padding_id is not None and 0 <= policy.padding_id < policy.num_rows:
        policy = dataclasses.replace(policy, padding_id=None)
    ids, policy = as_ids(ids, policy)
    policy = check_if_concrete(ids, None, policy)
    if ids.size == 0:
        return np.zeros(0, np.int32), ids.shape
    if (xp := namespace(ids)) is jnp:
        rows = sanitize_ids(replicate(ids).reshape(-1), None, policy)[0]
    else:
        rows = mask_invalid_ids(np, np.asarray(ids).reshape(-1), None, policy)[0]
    return xp.where(rows == NO_ROW, NO_ROW, rows + window.first_row), ids.shape


def _check_codes_hold(table: Any, rows: Any, values: Any, window: Window, policy: IdPolicy) -> None:
    """A row that they cannot hold would be NaN in every column."""
    rows, values = (to_host(x) if isinstance(x, Array) else x for x in (rows, values))
    values = values.reshape(rows.size, -1)
    block = Block(rows - window.first_row, {ROWS: values}).select(rows != NO_ROW)
    target = Spec(window.num_rows, table.shape[1], value_of(table).precision)
    if block.ids.size:
        source = dataclasses.replace(target, precision="float32")
        _precision.convert(block, source, target, policy.table_name)


def _write(table: Any, rows: Array, values: Array, implementation: Implementation | None) -> Any:
    def set_last(array: Array, rows: Array, values: Array) -> Array:
        rows, order = lax.sort(vary_alike((rows, lax.iota(np.int32, rows.size))), num_keys=1)
        rows = jnp.where(jnp.append(rows[:-1] != rows[1:], True), rows, NO_ROW)
        return set_rows(array, rows, values[order].astype(array.dtype), implementation)

    values = replicate(values).reshape(-1, table.shape[1])
    written = value_of(maybe_sharded(table)).map_rows(set_last, rows, values)
    return value_of(table).with_physical(physical(written))


_write_in_copy = jax.jit(_write, static_argnums=3)
_write_in_place = jax.jit(_write, static_argnums=3, donate_argnums=0)
