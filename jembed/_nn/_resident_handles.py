"""The kinds of table whose rows are all in their variable's array."""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array, lax

from jembed._core._inputs import as_array, is_traced, is_tracing, namespace
from jembed._core._kernel_types import NO_ROW, IdPolicy, Window
from jembed._core._values import physical, value_of
from jembed._core._varying import vary_alike
from jembed._core._warnings import LARGE_TABLE_BYTES, warn_slow
from jembed._ids._bad_ids import mask_invalid_ids, sanitize_ids
from jembed._ids._checking import as_ids, check_if_concrete
from jembed._ids._keys import as_keys
from jembed._ids._split_keys import SplitKeys
from jembed._kernels._implementations import Implementation
from jembed._nn._pinned import is_pinned, pin
from jembed._ops import _lookups
from jembed._primitives._update_primitives import set_rows
from jembed._scoring._top_k import best_rows
from jembed._system._interrupts import uninterrupted
from jembed._tables._any_size import padded_size, padded_to, trimmed
from jembed._tables._handle import NewVariable, TableHandle
from jembed._tables._key_index import KeyIndex, contents_of, find_keys, keys_by_row, served_ids
from jembed._tables._table_param import FrozenTable, new_param
from jembed.offload import TierStats
from jembed.sharding._mapping import replicate, to_host
from jembed.sharding._sharded_table import maybe_sharded


class DeviceHandle(TableHandle):
    """An ordinary table, on one device or on a mesh."""

    description = "on its device"

    @classmethod
    def holds(cls, variable: Any, key_index: KeyIndex | None) -> bool:
        return True

    @classmethod
    def make(cls, new: NewVariable) -> Any:
        return new_param(new.initial_value(), **new.metadata)

    def as_array(self, action: str) -> Any:
        return self.variable.get_value()

    def top_k(self, queries: Any, k: int, exclude: Any) -> tuple[Any, Any]:
        return best_rows(self.variable.get_value(), self.location, queries, k, exclude)

    def read(self, ids: Any) -> Array:
        window, policy, implementation, _ = self.location
        rows, shape = _stored_rows(ids, window, policy)
        table = value_of(self.variable.get_value()).in_full_precision()
        everything = IdPolicy(table.shape[0], NO_ROW)
        if is_tracing((rows, table)) or is_traced(rows):
            return _lookups.look_up(table, rows.reshape(shape), everything, None, implementation)
        rows = padded_to(rows, padded_size(rows.size), NO_ROW)
        return trimmed(_lookups.look_up(table, rows, everything, None, implementation), shape)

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


class PinnedHandle(DeviceHandle):
    """A table that rests in pinned host memory, and visits its device for each program."""

    description = "in pinned_host"

    @classmethod
    def holds(cls, variable: Any, key_index: KeyIndex | None) -> bool:
        return isinstance(variable, nnx.Variable) and is_pinned(variable)

    @classmethod
    def make(cls, new: NewVariable) -> Any:
        placement = new.table.placement
        if (
            placement is None
            or placement.memory != "pinned_host"
            or placement.cache_rows is not None
        ):
            return None
        variable = super().make(new)
        nbytes = sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(variable))
        if nbytes >= LARGE_TABLE_BYTES and placement.resolve().implementation == "pallas":
            warn_slow(
                f"{new.label} is in pinned_host, so every step moves all of it to the device and"
                ' back. With cache_rows, or memory="dram", only the rows that are not cached move.'
            )
        return pin(variable)

    def check_dense_update(self, path: tuple) -> None:
        raise TypeError(
            f"the table at {path} is in pinned_host, so it cannot be trained by tx. Give it a rule,"
            " with `sparse`."
        )

    def place_state(self, variable: nnx.Variable) -> None:
        pin(variable)


class FrozenHandle(DeviceHandle):
    """A table of `quantize` or `for_serving`. It takes `Keys` too."""

    description = "frozen"

    @classmethod
    def holds(cls, variable: Any, key_index: KeyIndex | None) -> bool:
        return isinstance(variable, FrozenTable)

    def resolve_ids(self, inputs: Any) -> Any:
        return super().resolve_ids(served_ids(self.key_index, inputs))


class KeyedHandle(FrozenHandle):
    """A frozen virtual table, which finds its keys' rows in a hash index."""

    description = "virtual and frozen"
    key_index: KeyIndex

    @classmethod
    def holds(cls, variable: Any, key_index: KeyIndex | None) -> bool:
        return key_index is not None

    @property
    def num_embeddings(self) -> None:
        return None

    def as_array(self, action: str) -> NoReturn:
        self.refuse(action.partition(".")[0])

    def top_k(self, queries: Any, k: int, exclude: Any) -> tuple[Any, Any]:
        exclude = None if exclude is None else self.resolve_ids(exclude)
        table, keys = self.variable.get_value(), keys_by_row(self.key_index)
        scores, halves = best_rows(table, self.location, queries, k, exclude, keys)
        if is_traced(halves):
            return scores, SplitKeys(halves)
        return scores, np.array(halves).view("<i8")[..., 0]

    def read(self, ids: Any) -> Array:
        return super().read(find_keys(self.key_index, ids))

    def write(self, ids: Any, rows: Any) -> NoReturn:
        self.refuse("be written to. jembed.apply_delta changes it")

    def iter_rows(self, batch_size: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        keys, _ = contents_of(self.key_index)
        for start in range(0, keys.size, batch_size):
            yield (ids := keys[start : start + batch_size]), to_host(self.read(ids))

    def contains(self, ids: Any) -> np.ndarray:
        return np.asarray(find_keys(self.key_index, ids)) != NO_ROW

    def count_keys(self) -> int:
        return int(np.asarray(self.key_index.get_value()[1])[-1])

    def check_can_evict(self) -> NoReturn:
        self.refuse("evict or delete keys. jembed.apply_delta changes it")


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
