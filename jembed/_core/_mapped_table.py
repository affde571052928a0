"""A table in the host's pinned memory, whose rows a GPU's kernels read and write where they lie.

It is a pytree of JAX's own arrays. So XLA decides when the host's memory is freed, and orders the
kernels that use it. A lookup only reads. An update first moves its rows into the cache.
On a mesh, each array is cut along its first axis, so that each device has such a table of its own.
"""

import dataclasses
import functools
import math
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import NamedSharding

from jembed._core._inputs import is_tracing
from jembed._core._kernel_types import NO_ROW, IdPolicy, Kernels
from jembed._core._memory_spaces import check_pool_can_hold, move_to, typed_as_on_device
from jembed._core._values import TableValue, value_of
from jembed._pickled import pickled

DESCRIPTION = "in pinned_host with cache_rows"


@pickled
@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class CacheUsage:
    """What only the choice of victims needs."""

    row_of_slot: Any
    """int32 [C], with NO_ROW for a free slot."""
    last_used: Any
    """uint32 [C]: the `clock` of the last update of each slot."""
    clock: Any
    """A uint32 that counts the updates, and may wrap around. On a mesh, [1] for each shard."""
    counts: Any
    """uint32 [2, 2]: the low and the high words of the numbers of hits and of misses."""


@pickled
@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False)
class MappedTable:
    """Without a cache it has only `rows`. In a kernel, the arrays are refs."""

    rows: Any
    """[V, D] on the host. A row that is cached is out of date here."""
    cached: Any = None
    """[C, D] on the device."""
    slot_of_row: Any = None
    """int32 [V] on the device, with NO_ROW for a row that is not cached."""
    usage: CacheUsage | None = None

    ndim = 2

    @property
    def shape(self) -> tuple[int, int]:
        return self.rows.shape

    @property
    def dtype(self) -> np.dtype:
        return self.rows.dtype

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def cache_rows(self) -> int:
        return 0 if self.cached is None else self.cached.shape[0]

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: Any) -> NoReturn:
        _refuse("be used as one array. Use its `read`, `write` and `iter_rows`")

    def __repr__(self) -> str:
        if not hasattr(self.rows, "shape"):  # A pytree's leaves can be anything.
            return f"MappedTable({self.rows!r})"
        return f"MappedTable(shape={self.shape}, dtype={self.dtype}, cache_rows={self.cache_rows})"

    def __treescope_repr__(self, path: Any, render: Any) -> Any:
        """To show an array, treescope would bring it to the device."""
        return render(repr(self), path)


@value_of.register(MappedTable)
class _MappedValue(TableValue):
    """The row operations take the whole pytree, so that is what `physical` gives."""

    @property
    def differentiated(self) -> Any:
        """The derivative by the host's rows stands for that by the cached ones too."""
        return self.table.rows

    def with_differentiated(self, array: Any) -> MappedTable:
        return dataclasses.replace(self.table, rows=typed_as_on_device(array))

    def check_is_array(self, action: str) -> NoReturn:
        _refuse(action)

    def check_reachable(self, kernels: Kernels) -> None:
        if not getattr(kernels, "reach_host_memory", False):
            _refuse("run without the Pallas kernels, as in an export. Use jembed.for_serving first")

    def staged(self, kernels: Any, rows: Array, policy: IdPolicy) -> tuple[Any, Array, IdPolicy]:
        return kernels.stage(self.table, rows)

    def new_slot(self, shape: tuple[int, ...], value: float, dtype: Any) -> Array:
        """One that is as large as the table is on the host too."""
        place = _place_of(self.table.rows)
        if len(shape) > 1:
            return full_on_host(shape, value, dtype, place)
        return jnp.full(shape, value, dtype, device=place)

    def decode(self) -> NoReturn:
        _refuse("be made into one array under jit")

    def assign(self, index: Any, rows: Any) -> NoReturn:
        _refuse("be assigned to. Use its `write`")


def _refuse(action: str) -> NoReturn:
    raise TypeError(f"the table is {DESCRIPTION}, so it cannot {action}.")


def full_on_host(shape: tuple[int, ...], value: float, dtype: Any, place: Any) -> Array:
    """An array in pinned memory, which is never on the `place`: a device, or a mesh's sharding."""
    if place is None:  # under a trace
        return move_to("pinned_host", jnp.full(shape, value, dtype))
    is_on_mesh = isinstance(place, NamedSharding)
    own, devices = (
        (place.shard_shape(shape), place.addressable_devices) if is_on_mesh else (shape, [place])
    )
    if any(device.platform == "gpu" for device in devices):
        check_pool_can_hold(math.prod(own) * np.dtype(dtype).itemsize)
    # NumPy's zeros take no memory until they are written.
    part = np.full(own, value, dtype) if value else np.zeros(own, dtype)
    pinned = functools.partial(jax.sharding.make_single_device_sharding, memory_kind="pinned_host")
    with jax.set_mesh(None):
        parts = [jax.device_put(part, pinned(device)) for device in devices]
    if not is_on_mesh:
        return parts[0]
    return jax.make_array_from_single_device_arrays(
        shape, place.with_memory_kind("pinned_host"), parts
    )


def with_empty_cache(rows: Array, cache_rows: int, num_shards: int | None = None) -> MappedTable:
    """`cache_rows` are those of all the shards together."""
    if cache_rows == 0:
        return MappedTable(rows)

    def full(shape: tuple[int, ...], value: int, dtype: Any) -> Array:
        return jnp.full(shape, value, dtype, device=_place_of(rows))

    usage = CacheUsage(
        full((cache_rows,), NO_ROW, np.int32),
        full((cache_rows,), 0, np.uint32),
        full(() if num_shards is None else (num_shards,), 0, np.uint32),
        full((2 * (num_shards or 1), 2), 0, np.uint32),
    )
    cached = full((cache_rows, rows.shape[1]), 0, rows.dtype)
    return MappedTable(rows, cached, full(rows.shape[:1], NO_ROW, np.int32), usage)


def _place_of(rows: Array) -> Any:
    """None under a trace."""
    if is_tracing(rows):
        return None
    is_on_mesh = isinstance(rows.sharding, NamedSharding)
    return rows.sharding.with_memory_kind("device") if is_on_mesh else next(iter(rows.devices()))
