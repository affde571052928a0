"""A table in the host's pinned memory, whose rows a GPU's kernels read and write where they lie.

It is a pytree of JAX's own arrays. So XLA decides when the host's memory is freed, and orders the
kernels that use it. A lookup only reads. An update first moves its rows into the cache.
"""

import dataclasses
import math
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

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
    """A uint32 that counts the updates, and may wrap around."""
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
        make: Any = full_on_host if len(shape) > 1 else jnp.full
        return make(shape, value, dtype, device=_device_of(self.table.rows))

    def decode(self) -> NoReturn:
        _refuse("be made into one array under jit")

    def assign(self, index: Any, rows: Any) -> NoReturn:
        _refuse("be assigned to. Use its `write`")


def _refuse(action: str) -> NoReturn:
    raise TypeError(f"the table is {DESCRIPTION}, so it cannot {action}.")


def full_on_host(shape: tuple[int, ...], value: float, dtype: Any, device: Any) -> Array:
    """An array in the pinned memory of `device`'s host, which is never on the device."""
    if device is None:  # under a trace
        return move_to("pinned_host", jnp.full(shape, value, dtype))
    if device.platform == "gpu":
        check_pool_can_hold(math.prod(shape) * np.dtype(dtype).itemsize)
    pinned = jax.sharding.make_single_device_sharding(device, memory_kind="pinned_host")
    # NumPy's zeros take no memory until they are written.
    return jax.device_put(np.full(shape, value, dtype) if value else np.zeros(shape, dtype), pinned)


def with_empty_cache(rows: Array, cache_rows: int) -> MappedTable:
    if cache_rows == 0:
        return MappedTable(rows)

    def full(shape: tuple[int, ...], value: int, dtype: Any) -> Array:
        return jnp.full(shape, value, dtype, device=_device_of(rows))

    usage = CacheUsage(
        full((cache_rows,), NO_ROW, np.int32),
        full((cache_rows,), 0, np.uint32),
        full((), 0, np.uint32),
        full((2, 2), 0, np.uint32),
    )
    cached = full((cache_rows, rows.shape[1]), 0, rows.dtype)
    return MappedTable(rows, cached, full(rows.shape[:1], NO_ROW, np.int32), usage)


def _device_of(rows: Array) -> Any:
    """None under a trace."""
    return None if is_tracing(rows) else next(iter(rows.devices()))
