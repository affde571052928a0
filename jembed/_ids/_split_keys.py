"""64-bit keys in a form that `jit` takes, and the index in which a frozen table finds them."""

from typing import Any, NoReturn, Self

import jax
import numpy as np

from jembed._core._inputs import HostOrDevice, as_array, namespace
from jembed._ids._bags import Bags, Numbers, register_for_export
from jembed._ids._keys import Keys
from jembed._ids._parts import unchecked_bags
from jembed._ids._payload import Payload
from jembed._ids._ragged import RaggedArrays, arrays_of


@jax.tree_util.register_pytree_with_keys_class
class SplitKeys(RaggedArrays):
    """64-bit keys as pairs of 32-bit halves, in a pytree that can be passed to `jit`.

    They are the input of a table that was offloaded before `for_serving` or `quantize` froze it.
    x64 need not be on. The arguments are kept as attributes. With `offsets`, they also have the
    properties and methods of `Bags`, such as `positions` and `with_weights`.

    Args:
        halves: A uint32 array of shape `[..., 2]`, with each key's low bits and then its high bits.
            For NumPy's int64 keys, that is `keys[..., None].view("<u4")`.
        offsets: The boundaries of the bags, starting at 0. Without them, the keys stand for an
            array of ids.
        weights: A factor for each key's row. They need `offsets`.
        payload: Arrays with one entry for each key, by name, as for `Bags`. They need `offsets`.

    Raises:
        ValueError: If an argument has the wrong shape, `halves` is not uint32, or there are weights
            or a payload but no offsets.

    Examples:
        >>> import jembed, numpy as np
        >>> halves = np.array([2**32 + 5], np.int64)[..., None].view("<u4")
        >>> jembed.SplitKeys(halves).halves.tolist()
        [[5, 1]]
    """

    __slots__ = ("halves", "offsets", "weights")
    _VALUES = "halves"

    halves: HostOrDevice
    offsets: HostOrDevice | None
    weights: HostOrDevice | None

    def __init__(
        self,
        halves: Numbers,
        offsets: Numbers | None = None,
        weights: Numbers | None = None,
        *,
        payload: Payload | None = None,
    ) -> None:
        self.halves = as_array(halves, "halves")
        if self.halves.dtype != np.uint32 or self.halves.shape[-1:] != (2,):
            raise ValueError(
                f"halves is {self.halves.dtype}{list(self.halves.shape)}, but must be uint32"
                " [..., 2]. SplitKeys.from_keys takes whole keys."
            )
        self.offsets = self.weights = None
        if offsets is not None:
            bags = Bags(self.halves[..., 0].view(np.int32), offsets, weights, payload=payload)
            _, self.offsets, self.weights, self._payload = arrays_of(bags)
        elif weights is not None or payload:
            raise ValueError(
                f"{'a payload and ' * bool(payload)}weights need offsets. For an array, give the"
                " weights to the lookup."
            )

    @classmethod
    def from_keys(cls, keys: Keys | Numbers) -> Self:
        """Splits 64-bit keys into their halves. Call it outside `jit`.

        Args:
            keys: `Keys`, or 64-bit integers of any shape.

        Returns:
            `SplitKeys` with the same keys, offsets, weights and payload.

        Raises:
            TypeError: If the keys are traced or are not integers.

        Examples:
            >>> import jembed
            >>> jembed.SplitKeys.from_keys([2**32 + 5, 7]).halves.tolist()
            [[5, 1], [7, 0]]
        """
        keys = keys if isinstance(keys, Keys) else Keys(keys)
        return cls(halves_of(keys.keys), keys.offsets, keys.weights, payload=keys.payload)

    @property
    def ids(self) -> Any:
        """Zeros in the layout of the keys: an array, or `Bags`.

        Examples:
            >>> import jembed
            >>> keys = jembed.SplitKeys.from_keys(jembed.Keys.from_lists([[2**60, -7], [5]]))
            >>> keys.ids.lengths.tolist()
            [2, 1]
        """
        return laid_out_as(self, namespace(self.halves).zeros(self.halves.shape[:-1], np.int32))

    def __array__(self, *_: Any, **__: Any) -> NoReturn:
        raise TypeError("SplitKeys are only for the modules that jembed.for_serving returns.")


register_for_export(SplitKeys)


def laid_out_as(keys: Keys | SplitKeys, ids: Any) -> Any:
    """One id for each of the keys, as an array or as `Bags`."""
    return ids if keys.offsets is None else unchecked_bags(ids, *arrays_of(keys)[1:])


def halves_of(keys: np.ndarray) -> np.ndarray:
    return keys.astype("<i8", order="C")[..., None].view("<u4")
