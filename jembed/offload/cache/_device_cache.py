"""Moves records between the host and the arrays of caches: rows, their state and their tags."""

import dataclasses
import itertools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array, lax

from jembed._core._kernel_types import NO_ROW
from jembed._core._values import value_of
from jembed._kernels._implementations import Implementation, fastest_usable, platform_of
from jembed.offload._padding import capacity_for, padded, room_for
from jembed.offload._records import RecordFormat
from jembed.offload.cache import _programs
from jembed.offload.cache._programs import Kind
from jembed.offload.cache._slot_map import Leaving
from jembed.sharding._mapping import dependency_token, per_shard, spec_of, to_host
from jembed.sharding._sharded_table import stored_array

Data = Callable[[], np.ndarray]
"""Waits for the bytes of some records. They must not be changed."""


class CacheVariable(nnx.Variable):
    """Describes the rows that are in a cache at the moment, so checkpoints leave it out."""


@dataclasses.dataclass
class DeviceCache:
    """The variables of one table's cache.

    Attributes:
        state: the optimizer's, one for each column of `format.state`.
        tags: the optimizer's too. A 16-bit row's stochastic rounding follows from its tag.
    """

    param: nnx.Variable
    format: RecordFormat
    implementation: Implementation | None
    state: Sequence[nnx.Variable] = ()
    tags: nnx.Variable | None = None

    @property
    def variables(self) -> list[nnx.Variable]:
        return [self.param, *self.state, *([] if self.tags is None else [self.tags])]

    @property
    def arrays(self) -> list[Any]:
        return [stored_array(variable.get_raw_value()) for variable in self.variables]

    @property
    def kind(self) -> Kind:
        layout = value_of(self.param.get_raw_value()).layout
        return Kind(self.format, layout, self.implementation)

    @property
    def group(self) -> Hashable:
        """The same for caches that one program can serve."""
        array = stored_array(self.param.get_raw_value())
        return self.kind, self.tags is None, array.sharding, array.committed

    @property
    def is_native(self) -> bool:
        """Whether the C++ kernel swaps its records."""
        if self.kind.layout is not None or self.implementation not in (None, "native"):
            return False
        device, *others = self.param.get_raw_value().sharding.device_set
        return not others and fastest_usable(platform_of(device)) == "native"

    def take(self, leaving: Leaving) -> Data:
        """Starts to copy records out. The cache's arrays stay valid."""
        return _take([self], [leaving])[0]

    def install(self, arrays: Sequence[Array]) -> None:
        for variable, array in zip(self.variables, arrays, strict=True):
            old = variable.get_raw_value()
            # A table's own `set_value` refuses new rows in its cache.
            nnx.Variable.set_value(variable, value_of(old).with_physical(array))

    def changed_slots(self, table: Any, slots: np.ndarray) -> np.ndarray:
        """Those of the `slots` in which `table`, a new value for the cache, has other rows."""
        old, new = self.arrays[0], stored_array(table)
        if (old.shape, old.dtype) != (new.shape, new.dtype):
            return slots
        if isinstance(new, Array) and new.sharding.device_set != old.sharding.device_set:
            new = jax.device_put(new, old.sharding)
        return slots[to_host(_rows_differ(old, new))[self.kind.places(slots)]]


class Move(NamedTuple):
    """The records that leave one cache, and those that come."""

    cache: DeviceCache
    leaving: Leaving
    slots: np.ndarray
    """One for each record that comes."""
    arriving: np.ndarray
    """The same, with NO_ROW for a record that has no row and is passed over."""
    keys: np.ndarray
    data: np.ndarray
    """In a `room_for` the records."""


def exchange(moves: Sequence[Move]) -> list[Data]:
    """Starts the moves of one `group` of caches. Returns the records that leave each."""
    caches, leaving, _, arriving, keys, _ = zip(*moves, strict=True)
    does_put = any((slots != NO_ROW).any() for slots in arriving)
    if not does_put or not caches[0].is_native:
        taken = _take(caches, leaving)
        if does_put:
            _put(_programs.put, caches, arriving, keys, _words(moves))
        return taken
    out_starts, out = _joined([each.slots for each in leaving])
    into_starts, into = _joined(arriving)
    words, arrays = _programs.exchange(
        [cache.arrays for cache in caches],
        np.stack([out_starts, into_starts]),
        out,
        padded(*[each.headers for each in leaving]),
        into,
        _words(moves),
        _tags(caches, keys),
    )
    for cache, own in zip(caches, arrays, strict=True):
        cache.install(own)
    return _cut(words, out_starts)


def _joined(slots: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Where each cache's slots start, and all of them in one array."""
    starts = np.array([0, *itertools.accumulate(map(len, slots))], np.int32)
    return starts, padded(*slots, value=NO_ROW, dtype=np.int32)


def _launch(
    program: Callable, kind: Kind, arrays: list, slots: Sequence[np.ndarray], *rest: Any
) -> tuple[Any, np.ndarray]:
    """Calls one of XLA's programs. Returns its result, and where each cache's part starts."""
    starts, joined = _joined(slots)
    window, places = capacity_for(max(map(len, slots))), kind.places(joined)
    return program(kind, window, arrays, starts, places.astype(np.int32, copy=False), *rest), starts


def _words(moves: Sequence[Move]) -> np.ndarray:
    width, size = moves[0].cache.format.width, sum(move.slots.size for move in moves)
    if len(moves) == 1 and moves[0].data.shape[1] == width:
        return moves[0].data[: capacity_for(size)].view(np.uint32)
    room = room_for(size, (width,), np.uint8)
    np.concatenate([move.data[: move.slots.size, :width] for move in moves], out=room[:size])
    return room.view(np.uint32)


def _tags(caches: Sequence[DeviceCache], keys: Sequence[np.ndarray]) -> list[np.ndarray]:
    return [] if caches[0].tags is None else [padded(*map(_tags_of, keys))]


def _take(caches: Sequence[DeviceCache], leaving: Sequence[Leaving]) -> list[Data]:
    kind, slots = caches[0].kind, [each.slots for each in leaving]
    if not any(map(len, slots)):
        return [lambda: np.zeros((0, kind.format.width), np.uint8)] * len(caches)
    arrays = [cache.arrays[: len(kind.format.columns)] for cache in caches]
    headers = padded(*[each.headers for each in leaving])
    words, starts = _launch(_programs.take, kind, arrays, slots, headers)
    words.copy_to_host_async()
    return _cut(words, starts)


def _cut(words: Array, starts: np.ndarray) -> list[Data]:
    local = words if words.is_fully_addressable else words.addressable_data(0)

    def part(start: int, end: int) -> Data:
        return lambda: np.asarray(local)[start:end].view(np.uint8)

    return list(itertools.starmap(part, itertools.pairwise(starts.tolist())))


def _put(
    program: Callable,
    caches: Sequence[DeviceCache],
    slots: Sequence[np.ndarray],
    keys: Sequence[np.ndarray],
    values: Any,
) -> None:
    arrays = [cache.arrays for cache in caches]
    arrays, _ = _launch(program, caches[0].kind, arrays, slots, values, _tags(caches, keys))
    for cache, own in zip(caches, arrays, strict=True):
        cache.install(own)


def put_initial_rows(caches: Sequence[DeviceCache], slots: list, keys: list, rows: Any) -> None:
    """Puts `padded` rows that have never been trained into one `group` of caches."""
    _put(_programs.put_initial_rows, caches, slots, keys, rows)


@jax.jit
def _rows_differ(old: Array, new: Array) -> Array:
    bits = f"uint{8 * old.dtype.itemsize}"
    return (lax.bitcast_convert_type(old, bits) != lax.bitcast_convert_type(new, bits)).any(axis=1)


def _tags_of(keys: np.ndarray) -> np.ndarray:
    """A key that could be a row's number rounds as that row of a resident table does."""
    return keys.astype(np.uint32) ^ (keys >> 32).astype(np.uint32) * np.uint32(0x9E3779B9)


def first_tags(table: Any) -> Array | None:
    """The tags of an empty cache, if its rows are rounded."""
    if table.dtype.itemsize != 2:
        return None
    if (layout := value_of(table).layout) is None:
        return jnp.zeros_like(table[:, 0], np.uint32)

    def zeros(shard: Array) -> Array:
        # jit drops an argument that is not used, and would then not know the devices.
        return jnp.full(len(shard), dependency_token(shard).astype(np.uint32))

    specs = (layout.spec,), spec_of(layout.rows)
    make = per_shard(zeros, layout.mesh, *specs, checked=False, key=("tags", layout))
    return make(stored_array(table))
