"""64-bit keys in a form that `jit` takes, and the index in which a frozen table finds them."""

from collections.abc import Sequence
from typing import Any, NoReturn, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array, lax

from jembed._bags import Bags, Numbers, are_equal, register_for_export
from jembed._inputs import HostOrDevice, as_array, namespace
from jembed._kernel_types import MAX_ROWS, NO_ROW
from jembed._keys import Keys, as_keys
from jembed._parts import unchecked_bags
from jembed._rounding import mix
from jembed._varying import vary_alike
from jembed.sharding._mapping import everywhere


@jax.tree_util.register_pytree_with_keys_class
class SplitKeys:
    """`Keys` as a pytree, for the tables of `for_serving` and `quantize`. x64 need not be on.

    Args:
        halves: uint32 [..., 2]: each key's low bits, and then its high bits. That is
            `keys[..., None].view("<u4")` of NumPy's int64 keys.
        offsets, weights: as in `Keys`.
    """

    __slots__ = ("halves", "offsets", "weights")

    halves: HostOrDevice
    offsets: HostOrDevice | None
    weights: HostOrDevice | None

    def __init__(
        self, halves: Numbers, offsets: Numbers | None = None, weights: Numbers | None = None
    ) -> None:
        self.halves = as_array(halves, "halves")
        if self.halves.dtype != np.uint32 or self.halves.shape[-1:] != (2,):
            raise ValueError(
                f"halves is {self.halves.dtype}{list(self.halves.shape)}, but must be uint32"
                " [..., 2]. SplitKeys.from_keys takes whole keys."
            )
        self.offsets = self.weights = None
        if offsets is not None:
            bags = Bags(self.halves[..., 0].view(np.int32), offsets, weights)
            self.offsets, self.weights = bags.offsets, bags.weights
        elif weights is not None:
            raise ValueError("weights need offsets. For an array, give them to the lookup.")

    @classmethod
    def from_keys(cls, keys: Keys | Numbers) -> Self:
        """From `Keys` or from 64-bit integers, outside `jit`."""
        keys = keys if isinstance(keys, Keys) else Keys(keys)
        return cls(_halves_of(keys.keys), keys.offsets, keys.weights)

    @property
    def ids(self) -> Any:
        """Zeros, laid out as the keys are. For `Bags`, pass these to `pad_sequences`."""
        return self._with_ids(namespace(self.halves).zeros(self.halves.shape[:-1], np.int32))

    def _with_ids(self, ids: Any) -> Any:
        return ids if self.offsets is None else unchecked_bags(ids, self.offsets, self.weights)

    def __array__(self, *_: Any, **__: Any) -> NoReturn:
        raise TypeError("SplitKeys are only for the modules that jembed.for_serving returns.")

    def __eq__(self, other: object) -> bool:
        """Whether they have the same keys, bags and weights, whatever their capacity."""
        if not isinstance(other, SplitKeys):
            return NotImplemented
        return self is other or are_equal(
            (self.halves, self.offsets, self.weights), (other.halves, other.offsets, other.weights)
        )

    def __hash__(self) -> int:
        return hash(getattr(self.offsets, "shape", None))

    def __repr__(self) -> str:
        return f"SplitKeys({self.halves!r}, offsets={self.offsets!r}, weights={self.weights!r})"

    def tree_flatten_with_keys(self) -> tuple[list, None]:
        return [(jax.tree_util.GetAttrKey(n), getattr(self, n)) for n in self.__slots__], None

    @classmethod
    def tree_unflatten(cls, _: None, leaves: Sequence[Any]) -> Self:
        keys = object.__new__(cls)
        keys.halves, keys.offsets, keys.weights = leaves
        return keys


register_for_export(SplitKeys)


def _halves_of(keys: np.ndarray) -> np.ndarray:
    return keys.astype("<i8", order="C")[..., None].view("<u4")


class KeyIndex(nnx.Variable):
    """Finds a key's row. It has as many buckets as its table has rows, and a `padding_id`.

    Its value is (entries, starts). An entry is a key's two halves and its row, as uint32. Bucket b
    is `entries[starts[b]:starts[b + 1]]`, in the order of the unsigned keys.
    """


def index_of(keys: np.ndarray, rows: np.ndarray, capacity: int) -> tuple[np.ndarray, np.ndarray]:
    halves = _halves_of(keys)
    buckets = _buckets(halves[:, 0], halves[:, 1], capacity)
    order = np.lexsort((keys.view(np.uint64), buckets))
    entries = np.zeros((capacity, 3), np.uint32)
    entries[: keys.size, :2], entries[: keys.size, 2] = halves[order], rows[order]
    starts = np.pad(np.cumsum(np.bincount(buckets, minlength=capacity)), (1, 0))
    return entries, starts.astype(np.int32)


def unfilled_index(capacity: int) -> tuple[Any, Any]:
    entries = jax.ShapeDtypeStruct((capacity, 3), np.uint32)
    return entries, jax.ShapeDtypeStruct((capacity + 1,), np.int32)


def contents_of(index: KeyIndex) -> tuple[np.ndarray, np.ndarray]:
    """All the keys, and their rows."""
    entries, starts = index.get_value()
    used = np.asarray(entries)[: int(np.asarray(starts)[-1])]
    return used[:, :2].copy().view("<i8")[:, 0], used[:, 2].astype(np.int64)


def _buckets(low: Any, high: Any, count: int) -> Any:
    return (mix(low ^ mix(high)) % np.uint32(count)).astype(np.int32)


@jax.jit
def _find(entries: Array, starts: Array, halves: Array) -> Array:
    """A binary search within each key's bucket, so even keys that all collide take few steps."""
    low, high = everywhere(halves).reshape(-1, 2).T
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


def find_keys(index: KeyIndex, keys: Any) -> Array:
    """The row of each of some 64-bit integers, or NO_ROW."""
    return _find(*index.get_value(), _halves_of(as_keys(keys)))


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
        return inputs._with_ids(xp.where(high == low >> 31, low, np.int32(MAX_ROWS)))
    rows = _find(*index.get_value(), halves)
    if (padding_id := index.get_metadata()["padding_id"]) is not None:
        low, high = _halves_of(as_keys(padding_id))
        rows = jnp.where((halves[..., 0] == low) & (halves[..., 1] == high), NO_ROW, rows)
    return inputs._with_ids(rows)
