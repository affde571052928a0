"""64-bit keys in a form that `jit` takes, and the index in which a frozen table finds them."""

from collections.abc import Sequence
from typing import Any, NoReturn, Self

import jax
import numpy as np

from jembed._core._inputs import HostOrDevice, as_array, namespace
from jembed._ids._bags import Bags, Numbers, are_equal, register_for_export
from jembed._ids._keys import Keys
from jembed._ids._parts import unchecked_bags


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
        return cls(halves_of(keys.keys), keys.offsets, keys.weights)

    @property
    def ids(self) -> Any:
        """Zeros, laid out as the keys are. For `Bags`, pass these to `pad_sequences`."""
        return laid_out_as(self, namespace(self.halves).zeros(self.halves.shape[:-1], np.int32))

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


def laid_out_as(keys: SplitKeys, ids: Any) -> Any:
    """One id for each of the keys, as an array or as `Bags`."""
    return ids if keys.offsets is None else unchecked_bags(ids, keys.offsets, keys.weights)


def halves_of(keys: np.ndarray) -> np.ndarray:
    return keys.astype("<i8", order="C")[..., None].view("<u4")
