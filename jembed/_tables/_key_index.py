"""The hash index in which a frozen virtual table finds its keys."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jembed._core._deferred import deferred
from jembed._core._inputs import namespace
from jembed._core._kernel_types import MAX_ROWS, NO_ROW
from jembed._core._rounding import mix
from jembed._core._sizes import padded_size, padded_to
from jembed._core._varying import vary_alike
from jembed._ids._keys import Keys, as_keys
from jembed._ids._split_keys import SplitKeys, halves_of, laid_out_as
from jembed._pickled import pickled
from jembed._tables._readers import Guarded
from jembed.sharding._mapping import replicate


@pickled
class KeyIndex(Guarded):
    """Finds a key's row. It has as many buckets as its table has rows, and a `padding_id`.

    Its value is (entries, starts). An entry is a key's two halves and its row, as uint32. Bucket b
    is `entries[starts[b]:starts[b + 1]]`, in the order of the unsigned keys.
    """


IndexArrays = tuple[Any, Any]
"""The value of a `KeyIndex`."""


def index_of(keys: np.ndarray, rows: np.ndarray, capacity: int) -> tuple[np.ndarray, np.ndarray]:
    halves = halves_of(keys)
    buckets = _buckets(halves[:, 0], halves[:, 1], capacity)
    order = np.lexsort((keys.view(np.uint64), buckets))
    entries = np.zeros((capacity, 3), np.uint32)
    entries[: keys.size, :2], entries[: keys.size, 2] = halves[order], rows[order]
    starts = np.pad(np.cumsum(np.bincount(buckets, minlength=capacity)), (1, 0))
    return entries, starts.astype(np.int32)


def changed_index(
    index: IndexArrays, gone: np.ndarray, keys: np.ndarray, rows: np.ndarray, capacity: int
) -> tuple[np.ndarray, np.ndarray]:
    """Without some keys that it has, and with some that it lacks. Entries only move up or down."""
    entries, starts = map(np.asarray, index)
    if len(entries) != capacity:
        old_keys, old_rows = contents_of(index)
        kept = ~np.isin(old_keys, gone)
        return index_of(np.append(old_keys[kept], keys), np.append(old_rows[kept], rows), capacity)
    (left, leaving), (joined, coming) = (_position(entries, starts, each) for each in (gone, keys))
    order, leaving = np.lexsort((keys.view(np.uint64), joined)), np.sort(leaving)
    coming = coming[order] - np.searchsorted(leaving, coming[order]) + np.arange(keys.size)
    stays, is_old = np.ones(capacity, bool), np.ones(starts[-1] - gone.size + keys.size, bool)
    stays[leaving], stays[starts[-1] :], is_old[coming] = False, False, False
    new = np.zeros(entries.shape, entries.dtype)
    # As one item each, runs of entries are copied at once.
    new.view("V12")[: is_old.size, 0][is_old] = entries.view("V12")[:, 0][stays]
    new[coming, :2], new[coming, 2] = halves_of(keys)[order], rows[order]
    shifts = np.zeros(capacity + 1, np.int32)  # np.repeat would hold other threads up.
    np.add.at(shifts, left + 1, np.int32(-1))
    np.add.at(shifts, joined + 1, np.int32(1))
    return new, np.add(np.cumsum(shifts, dtype=np.int32, out=shifts), starts, out=shifts)


def _position(
    entries: np.ndarray, starts: np.ndarray, keys: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Each key's bucket, and where its entry is or would go."""
    low, high = halves_of(keys).T
    buckets = _buckets(low, high, len(entries))
    first, end = starts[buckets], starts[buckets + 1]
    while (is_open := first < end).any():
        middle = first + (end - first) // 2
        own_low, own_high, _ = entries.take(middle, axis=0, mode="clip").T
        is_before = (own_high < high) | ((own_high == high) & (own_low < low))
        first = np.where(is_open & is_before, middle + 1, first)
        end = np.where(is_open & ~is_before, middle, end)
    return buckets, first


def rows_on_host(index: IndexArrays, keys: np.ndarray) -> np.ndarray:
    """As `find_keys`, with nothing to compile."""
    entries, starts = map(np.asarray, index)
    buckets, at = _position(entries, starts, keys)
    found = entries.take(at, axis=0, mode="clip")
    is_found = (at < starts[buckets + 1]) & (found[:, :2] == halves_of(keys)).all(axis=1)
    return np.where(is_found, found[:, 2].astype(np.int64), NO_ROW)


def free_rows(index: IndexArrays, capacity: int) -> Iterator[np.ndarray]:
    """Those after the last that is used, and then the gaps, which take longer to find."""
    entries, starts = map(np.asarray, index)
    used = entries[: starts[-1], 2]
    end = int(used.max()) + 1 if used.size else 0
    yield np.arange(end, capacity)
    is_free = np.ones(end, bool)
    is_free[used] = False
    yield np.flatnonzero(is_free)


def unfilled_index(capacity: int) -> tuple[Any, Any]:
    entries = jax.ShapeDtypeStruct((capacity, 3), np.uint32)
    return entries, jax.ShapeDtypeStruct((capacity + 1,), np.int32)


def contents_of(index: IndexArrays) -> tuple[np.ndarray, np.ndarray]:
    """All the keys, and their rows."""
    entries, starts = index
    used = np.asarray(entries)[: int(np.asarray(starts)[-1])]
    return used[:, :2].copy().view("<i8")[:, 0], used[:, 2].astype(np.int64)


class RowKeys(NamedTuple):
    """The key of each row of a table. Sorting by `high` and then by `low` sorts them as int64."""

    high: Array
    low: Array
    is_present: Array
    """False for a row that has no key, or the padding key."""


def keys_by_row(index: KeyIndex) -> RowKeys:
    padding_id = index.get_metadata()["padding_id"]
    padding = None if padding_id is None else halves_of(as_keys(padding_id))
    return _by_row(*index.get_value(), padding)


def _types_by_row(entries: Array, **_: Any) -> RowKeys:
    return RowKeys._make(jax.ShapeDtypeStruct(entries.shape[:1], t) for t in ("i4", "u4", bool))


@deferred("keys_by_row", _types_by_row)
@jax.jit
def _by_row(entries: Array, starts: Array, padding: Array | None) -> RowKeys:
    capacity = entries.shape[0]
    is_used = lax.iota(np.int32, capacity) < starts[-1]
    if padding is not None:
        is_used &= (entries[:, 0] != padding[0]) | (entries[:, 1] != padding[1])
    rows = jnp.where(is_used, entries[:, 2].astype(np.int32), capacity)
    marked = jnp.zeros_like(entries).at[rows].set(entries.at[:, 2].set(1), mode="drop")
    high = lax.bitcast_convert_type(marked[:, 1], np.int32)
    return RowKeys(high, marked[:, 0], marked[:, 2] == 1)


def _buckets(low: Any, high: Any, count: int) -> Any:
    return (mix(low ^ mix(high)) % np.uint32(count)).astype(np.int32)


def buckets_of(halves: np.ndarray, capacity: int) -> np.ndarray:
    low, high = halves.reshape(-1, 2).T
    return _buckets(low, high, capacity)


@deferred("find_keys", lambda halves, **_: jax.ShapeDtypeStruct(halves.shape[:-1], np.int32))
@jax.jit
def _find(entries: Array, starts: Array, halves: Array) -> Array:
    """A binary search within each key's bucket, so even keys that all collide take few steps."""
    low, high = replicate(halves).reshape(-1, 2).T
    buckets = _buckets(low, high, entries.shape[0])

    def narrow(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        first, end, rows = state
        middle = first + (end - first) // 2
        own_low, own_high, row = entries.at[middle].get(mode="clip").T
        is_open = first < end
        is_hit = is_open & (own_high == high) & (own_low == low)
        is_before = (own_high < high) | ((own_high == high) & (own_low < low))
        return (
            jnp.where(is_open & (is_before | is_hit), middle + 1, first),
            jnp.where(is_open & ~is_before, middle, end),
            jnp.where(is_hit, row.astype(np.int32), rows),
        )

    start = vary_alike((starts[buckets], starts[buckets + 1], jnp.full_like(buckets, NO_ROW)))
    rows = lax.while_loop(lambda state: (state[0] < state[1]).any(), narrow, start)[2]
    return rows.reshape(halves.shape[:-1])


def _rows_of(index: KeyIndex, halves: Any) -> Any:
    """NumPy's keys give NumPy's rows, outside `jit`."""
    if not isinstance(halves, np.ndarray):
        return _find(*index.get_value(), halves)
    flat = halves.reshape(-1, 2)
    rows = _find(*index.get_value(), padded_to(flat, padded_size(len(flat))))
    return namespace(rows).asarray(rows)[: len(flat)].reshape(halves.shape[:-1])


def find_keys(index: KeyIndex, keys: Any) -> Any:
    """The row of each of some 64-bit integers, or NO_ROW."""
    return _rows_of(index, halves_of(as_keys(keys)))


def served_ids(index: KeyIndex | None, inputs: Any) -> Any:
    """What a frozen table's array is indexed with. It has an `index` if it is virtual."""
    if isinstance(inputs, Keys):
        inputs = SplitKeys.from_keys(inputs)
    if not isinstance(inputs, SplitKeys):
        if index is None:
            return inputs
        raise TypeError(
            "this table is virtual, so it takes no plain ids. Pass jembed.Keys, or under jit"
            " jembed.SplitKeys."
        )
    halves, xp = inputs.halves, namespace(inputs.halves)
    if index is None:  # A key that is too large must stay out of range.
        low, high = halves[..., 0].view(np.int32), halves[..., 1].view(np.int32)
        return laid_out_as(inputs, xp.where(high == low >> 31, low, np.int32(MAX_ROWS)))
    rows = _rows_of(index, halves)
    if (padding_id := index.get_metadata()["padding_id"]) is not None:
        low, high = halves_of(as_keys(padding_id))
        is_padding = (halves[..., 0] == low) & (halves[..., 1] == high)
        rows = (np if isinstance(rows, np.ndarray) else jnp).where(is_padding, NO_ROW, rows)
    return laid_out_as(inputs, rows)
