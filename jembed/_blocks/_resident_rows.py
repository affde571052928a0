"""The rows of a table that lives in JAX arrays, on one device or on many."""

import collections
import copy
import dataclasses
import functools
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jembed._blocks import _digests, _processes
from jembed._blocks._leaves import check_concrete, sharding_of
from jembed._blocks._stored_tables import Column, StoredTable
from jembed._blocks._table_rows import ROWS, Block, TableRows, is_range
from jembed._core._kernel_types import NO_ROW
from jembed._core._sizes import padded_to_power_of_two
from jembed._core._warnings import LARGE_TABLE_BYTES
from jembed._kernels import _implementations, _xla_kernels
from jembed._primitives._update_primitives import set_rows
from jembed._tables._table_param import FrozenTable


class ResidentRows(TableRows):
    """Each device's part is read and written by itself, so nothing passes between devices."""

    has_fingerprints = True

    def __init__(self, stored: StoredTable) -> None:
        self.spec, self.holder, self.part = stored.spec, stored.found.variable, stored.part
        self.is_frozen = isinstance(self.holder, FrozenTable)
        self._name, self._columns = stored.name, stored.columns

    def arrays(self) -> list[Any]:
        return jax.tree.leaves(self.holder)

    @property
    def has_values(self) -> bool:
        array = jax.tree.leaves(self._columns[ROWS].leaf.get())[0]
        return not isinstance(array, jax.ShapeDtypeStruct | jax.core.Tracer)

    def share(self) -> Iterator[Block]:
        me, count = jax.process_index(), jax.process_count()
        indices = [_indices(self._array(each), each.layer) for each in self._columns.values()]
        if all(map(_processes_have_whole_rows, indices)):
            parts = len({index[0].start for index in indices[0].values()})
            # Every process has an array that is on its own devices alone.
            is_shared = not self._array(self._columns[ROWS]).is_fully_addressable
            # A range of striped rows is spread over the processes.
            for ids in self.spec.ranges(min(parts, count)):
                writers = _writers(indices[0], self._columns[ROWS].locate(ids))
                own = ids[(writers == me) & (me == 0 or is_shared)]
                for start in range(0, own.size, self.spec.rows_per_block):
                    part = own[start : start + self.spec.rows_per_block]
                    yield Block(part, {n: self._take(n, part, False) for n in self._columns})
        else:
            for number, ids in enumerate(self.spec.ranges()):
                block = Block(ids, {name: self._take(name, ids, True) for name in self._columns})
                if number % count == me:
                    yield block

    def everything(self) -> Iterator[Block]:
        for ids in self.spec.ranges():
            yield Block(ids, {ROWS: self.read(ids)})

    def read(self, ids: np.ndarray) -> np.ndarray:
        return self._take(ROWS, ids, True)

    def read_state(self, field: str, ids: np.ndarray) -> np.ndarray:
        return self._take(field, ids, True)

    def fingerprints(self, ids: np.ndarray) -> np.ndarray:
        column = self._columns[ROWS]
        array = self._array(column)
        if len(array.sharding.device_set) > 1 or not ids.size or column.layer:
            return _digests.fingerprints(self.read(ids))
        rows = column.locate(ids)
        if not _implementations.is_in_host_memory(array):
            return _digests.fingerprints_on_device(array, rows)
        whole = np.asarray(array)
        return _digests.fingerprints(
            whole[rows[0] : rows[-1] + 1] if is_range(rows) else whole.take(rows, axis=0)
        )

    def check(self) -> None:
        for column in self._columns.values():
            if not isinstance(column.leaf.get(), Array):
                column.sharding()

    def wants(self, ids: np.ndarray) -> bool:
        for column in self._columns.values():
            array = jax.tree.leaves(column.leaf.get())[0]
            sharding = array.sharding if isinstance(array, Array) else column.sharding()
            if not isinstance(sharding, jax.sharding.Sharding) or sharding.is_fully_addressable:
                return True
            rows = column.locate(ids)
            for index in sharding.addressable_devices_indices_map(array.shape).values():
                if _places(rows, column.layer, index, array)[0].any():
                    return True
        return False

    def replace(self, blocks: Iterable[Block], notes: Any = None) -> None:
        for column in self._columns.values():
            self._fill_if_empty(column)
        self.update(blocks)

    def update(self, blocks: Iterable[Block], removed: Iterable[np.ndarray] = ()) -> None:
        for block in blocks:
            for name in self._columns.keys() & block.arrays.keys():
                column = self._columns[name]
                self._put(column, column.locate(block.ids), column.to_stored(block.arrays[name]))

    def snapshot(self) -> "ResidentRows":
        """The rows as they are, to be read after the model has been given another array."""
        rows, old = self._columns[ROWS], copy.copy(self)
        array = rows.leaf.get()
        leaf = dataclasses.replace(rows.leaf, get=lambda: array)
        old._columns = {ROWS: dataclasses.replace(rows, leaf=leaf)}
        return old

    def place(self) -> Any:
        return sharding_of(self._columns[ROWS].leaf.get())

    def _fill_if_empty(self, column: Column) -> None:
        if lacks_values(array := column.leaf.get()):
            column.leaf.set(zeros(array.shape, array.dtype, column.sharding()))

    def _put(self, column: Column, rows: np.ndarray, values: np.ndarray) -> None:
        value, parts, rank = self._value(column), [], len(column.layer) + 1
        array = jax.tree.leaves(value)[0]
        for index, part in local_parts(value):
            is_own, places = _places(rows, column.layer, index, array)
            if is_own.any():
                own: Any = slice(None) if is_own.all() else is_own
                new = values[(own, *index[rank:])]
                part = self._put_local(part, places[own], new, array.committed)
            parts.append(part)
        column.leaf.set(jax.tree.map(_joined, value, *parts))

    def _value(self, column: Column) -> Any:
        def concrete(array: Any) -> Array:
            check_concrete(array, f"table {self._name!r}")
            return array if isinstance(array, Array) else jnp.asarray(array)

        return jax.tree.map(concrete, column.leaf.get())

    def _array(self, column: Column) -> Array:
        """The one that has a place for each row."""
        return jax.tree.leaves(self._value(column))[0]

    def _take(self, name: str, ids: np.ndarray, together: bool) -> np.ndarray:
        """`together` says that all processes ask for these rows, wherever they are."""
        column = self._columns[name]
        value, rows, rank = self._value(column), column.locate(ids), len(column.layer) + 1
        array = jax.tree.leaves(value)[0]
        shape = rows.size, *array.shape[rank:]
        values, missing = np.zeros(shape, array.dtype), math.prod(shape)
        for index, part in {str(at): (at, x) for at, x in local_parts(value)}.values():
            is_own, places = _places(rows, column.layer, index, array)
            if (own := np.flatnonzero(is_own)).size:
                taken = self._take_local(part, rank, places[own])
                missing -= taken.size
                if taken.shape == shape:
                    values = taken
                else:
                    values[cast(Any, (own, *index[rank:]))] = taken
        if together and not (array.is_fully_addressable or array.is_fully_replicated):
            values = _processes.merge_bytes(values)
        elif missing:
            raise ValueError(f"the {name} of table {self._name!r} are not sharded as its rows are.")
        return column.to_logical(values)

    def _take_local(self, part: Any, rank: int, rows: np.ndarray) -> np.ndarray:
        """The `rows` count through the first `rank` axes."""
        if _implementations.is_in_host_memory(part):
            return np.asarray(part).reshape(-1, *part.shape[rank:]).take(rows, axis=0)
        with jax.set_mesh(None):
            padded = padded_to_power_of_two(rows.astype(np.int32), NO_ROW)
            taken = np.asarray(_gather(part, padded, math.prod(part.shape[rank:])))
        return taken[: rows.size].reshape(-1, *part.shape[rank:])

    def _put_local(
        self, part: Any, rows: np.ndarray, values: np.ndarray, is_committed: bool
    ) -> Array:
        values = values.reshape(rows.size, -1)
        with jax.set_mesh(None):
            if part.nbytes >= LARGE_TABLE_BYTES:
                rows = padded_to_power_of_two(rows.astype(np.int32), NO_ROW)
                return _scatter(part, rows, padded_to_power_of_two(values)).block_until_ready()
            copy = np.array(part)  # This needs no compilation, and leaves the old array valid.
            copy.reshape(-1, values.shape[1])[rows] = values
            return jax.device_put(copy, part.sharding if is_committed else None)


def zeros(shape: tuple[int, ...], dtype: np.dtype, sharding: Any) -> Array:
    array = jnp.zeros(shape, dtype, device=sharding)
    _implementations.prepare_for_random_access(array)
    return array


def lacks_values(array: Any) -> bool:
    """As in a model from `nnx.eval_shape`, or in one that was donated to a step that failed."""
    is_deleted = isinstance(array, Array) and array.is_deleted()
    return is_deleted or isinstance(array, jax.ShapeDtypeStruct)


def _indices(array: Array, layer: tuple[int, ...]) -> dict[Any, tuple[slice, ...]]:
    """For each device that has some of that layer, its rows and its columns."""
    indices = array.sharding.devices_indices_map(array.shape).items()
    return {device: index[len(layer) :] for device, index in indices if _has_layer(index, layer)}


def _has_layer(index: Any, layer: tuple[int, ...]) -> bool:
    return all(
        (own.start or 0) <= at < (own.stop or at + 1) for own, at in zip(index, layer, strict=False)
    )


def _places(rows: np.ndarray, layer: tuple[int, ...], index: Any, array: Any) -> tuple:
    """Which of a layer's `rows` the part at this `index` has, and where among all its own rows."""
    first = 0
    for own, size, at in zip(index, array.shape, (*layer, 0), strict=False):
        start, stop, _ = own.indices(size)
        first = first * (stop - start) + at - start
    return (rows >= start) & (rows < stop) & _has_layer(index, layer), first + rows


def _processes_have_whole_rows(indices: Mapping[Any, tuple[slice, ...]]) -> bool:
    parts = collections.defaultdict(set)
    for device, index in indices.items():
        parts[device.process_index, index[0].start].add(tuple(part.start for part in index[1:]))
    every_part = set().union(*parts.values())
    return all(own == every_part for own in parts.values())


def _writers(indices: Mapping[Any, tuple[slice, ...]], rows: np.ndarray) -> np.ndarray:
    """The first process that has each row."""
    firsts: dict[int, int] = {}
    for device, index in indices.items():
        start = index[0].start or 0
        firsts[start] = min(device.process_index, firsts.get(start, device.process_index))
    starts, processes = np.array(sorted(firsts.items())).T
    return processes[np.searchsorted(starts, rows, "right") - 1]


def local_parts(value: Any) -> list[tuple[tuple[slice, ...], Any]]:
    """The index and the part that each device has of an array, or of a pytree that is cut alike."""
    leaves, tree = jax.tree.flatten(value)
    each = zip(*(leaf.addressable_shards for leaf in leaves), strict=True)
    return [(own[0].index, tree.unflatten(shard.data for shard in own)) for own in each]


def _joined(old: Array, *parts: Array) -> Array:
    if not isinstance(old.sharding, jax.sharding.NamedSharding) and old.sharding.num_devices == 1:
        return parts[0]
    (device,) = parts[0].devices()
    if old.sharding.memory_kind == "pinned_host" and device.platform == "cpu":
        # On a CPU, a program's result only has the type of pinned memory.
        pinned = [part.sharding.with_memory_kind("pinned_host") for part in parts]
        with jax.set_mesh(None):
            parts = tuple(jax.device_put([*map(np.array, parts)], pinned))
    return jax.make_array_from_single_device_arrays(old.shape, old.sharding, list(parts))


_gather = jax.jit(_xla_kernels.take_rows, static_argnums=2)


@functools.partial(jax.jit, donate_argnums=0)
def _scatter(part: Array, rows: Array, values: Array) -> Array:
    if part.ndim > 1 and _implementations.xla_copies_to_write(part.dtype):
        return set_rows(part, rows, values, None)
    return _xla_kernels.put_rows(part, rows, values)
