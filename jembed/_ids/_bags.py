"""Ragged ids."""

import dataclasses
import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self

import jax
import numpy as np
from jax.typing import ArrayLike

from jembed._core._inputs import (
    HostOrDevice,
    as_any_integers,
    as_array,
    as_integers,
    as_weights,
    is_traced,
    namespace,
)
from jembed._ids import _arrow, _keyed_jagged
from jembed._ids._payload import Payload, as_payload, map_payload
from jembed._ids._ragged import RaggedArrays

Numbers = ArrayLike | Sequence[Any]


@jax.tree_util.register_pytree_with_keys_class
@dataclasses.dataclass(init=False, repr=False, eq=False)  # Linen's tabulate shows dataclasses.
class Bags(RaggedArrays):
    """A batch of bags of ids of different lengths, as a pytree with static shapes.

    Bag `b` is `ids[offsets[b]:offsets[b + 1]]`. Ids from `offsets[-1]` on are spare capacity and
    are never read, so batches with different numbers of ids can share one compilation.

    NumPy input stays on the host, so a data loader can make `Bags`. The values of the ids and
    offsets are checked by the lookup, which knows the table. Two `Bags` are equal if they have the
    same bags, weights and payload, whatever their capacities. The arguments are kept as attributes.

    Args:
        ids: Integers of shape `[capacity]`.
        offsets: Integers of shape `[num_bags + 1]` that start at 0 and never decrease.
        weights: A factor for each id's row, of shape `[capacity]`. They default to 1.
        payload: Arrays of shape `[capacity, ...]` by name, such as each id's time. A lookup ignores
            them, and they stay beside their ids through `pack`, `prefetch` and `shard_batch`.

    Raises:
        TypeError: If the ids or the offsets are not integers, or the payload is not numbers.
        ValueError: If an argument has the wrong shape, or an id or a value of the payload does not
            fit in 32 bits while x64 is off.

    Examples:
        >>> import jembed
        >>> bags = jembed.Bags(ids=[4, 7, 1], offsets=[0, 2, 2, 3])
        >>> bags == jembed.Bags.from_lists([[4, 7], [], [1]])
        True
    """

    __slots__ = ("ids", "offsets", "weights")
    _VALUES = "ids"

    ids: HostOrDevice
    offsets: HostOrDevice
    weights: HostOrDevice | None

    def __init__(
        self,
        ids: Numbers,
        offsets: Numbers,
        weights: Numbers | None = None,
        *,
        payload: Payload | None = None,
    ) -> None:
        self.ids = as_integers(ids, "ids")
        self.offsets = as_integers(offsets, "offsets")
        if self.ids.ndim != 1:
            raise ValueError(
                f"ids has the shape {self.ids.shape}, but must be flat."
                " For one row of ids for each bag, use Bags.from_padded."
            )
        if self.offsets.ndim != 1 or self.offsets.size == 0:
            raise ValueError(
                f"offsets has the shape {self.offsets.shape}, but must be flat, with one entry more"
                " than there are bags."
            )
        self.weights = None if weights is None else as_weights(weights, self.ids.shape)
        self._payload = as_payload(payload, self.ids.shape)

    @classmethod
    def from_lists(
        cls,
        lists: Iterable[Numbers],
        weights: Iterable[Numbers] | None = None,
        capacity: int | None = None,
        *,
        payload: Payload | None = None,
    ) -> Self:
        """Makes one bag of each list or array of ids.

        Args:
            lists: The ids of each bag.
            weights: For each bag, one weight for each of its ids.
            capacity: How many ids to make room for in all. `jit` compiles once for each capacity.
                Defaults to the number of ids.
            payload: Lists of the same lengths by name, which stay beside the ids.

        Returns:
            The `Bags`.

        Raises:
            TypeError: If `lists` is not a list of lists of integers.
            ValueError: If the weights do not match the ids, or `capacity` is too small.

        Examples:
            >>> import jembed
            >>> bags = jembed.Bags.from_lists([[4, 7], [], [1]], capacity=4)
            >>> bags.ids.tolist(), bags.offsets.tolist()
            ([4, 7, 1, 0], [0, 2, 2, 3])
        """
        ids, lengths, flat_weights, flat_payload = flat_lists(lists, weights, payload, "ids")
        return cls.from_lengths(ids, lengths, flat_weights, capacity, payload=flat_payload)

    @classmethod
    def from_lengths(
        cls,
        ids: Numbers,
        lengths: Numbers,
        weights: Numbers | None = None,
        capacity: int | None = None,
        *,
        payload: Payload | None = None,
    ) -> Self:
        """Splits flat ids into bags of the given lengths.

        Args:
            ids: The ids of all the bags, one bag after the other. Any that are left over are spare
                capacity.
            lengths: The number of ids in each bag.
            weights: One weight for each id.
            capacity: How many ids to make room for in all. `jit` compiles once for each capacity.
                Defaults to the number of ids.
            payload: Arrays with one entry for each id, by name.

        Returns:
            The `Bags`.

        Raises:
            ValueError: If an argument is not flat, `capacity` is too small, or concrete lengths are
                negative or add up to more ids than there are.

        Examples:
            >>> import jembed
            >>> jembed.Bags.from_lengths([4, 7, 1], [2, 0, 1]).offsets.tolist()
            [0, 2, 2, 3]
        """
        ids, lengths = as_integers(ids, "ids"), as_integers(lengths, "lengths")
        if lengths.ndim != 1:
            raise ValueError(f"lengths has the shape {lengths.shape}, but must be flat.")
        xp = namespace(lengths)
        if not is_traced(lengths):
            _check_lengths(np.asarray(lengths), ids.size)
        # A traced length that is too large must not wrap around to one that looks right.
        lengths = xp.minimum(xp.maximum(xp.asarray(lengths), -1), ids.size + 1)
        offsets = xp.pad(xp.cumsum(lengths, dtype=np.int32), (1, 0))
        bags = cls(ids, offsets, weights, payload=payload)
        return bags if capacity is None else bags.with_capacity(capacity)

    @classmethod
    def from_padded(
        cls,
        ids_2d: Numbers,
        padding_id: int = -1,
        weights: Numbers | None = None,
        *,
        payload: Payload | None = None,
    ) -> Self:
        """Makes one bag of each row of a padded matrix, without the padding.

        Args:
            ids_2d: Integers of shape `[num_bags, length]`.
            padding_id: The value to leave out, wherever in a row it stands.
            weights: Weights of the shape of `ids_2d`.
            payload: Arrays by name, whose first two axes are those of the ids.

        Returns:
            `Bags` with a capacity of `ids_2d.size`.

        Raises:
            ValueError: If `ids_2d` is not a matrix, or `weights` has another shape.

        Examples:
            >>> import jembed
            >>> bags = jembed.Bags.from_padded([[4, 7], [1, -1]])
            >>> bags.lengths.tolist(), bags.capacity
            ([2, 1], 4)
        """
        padded = as_any_integers(ids_2d, "ids")
        if padded.ndim != 2:
            raise ValueError(f"ids has the shape {padded.shape}, but needs one row for each bag.")
        xp = namespace(padded)
        padded, limits = xp.asarray(padded), np.iinfo(padded.dtype)
        real = xp.ones(padded.shape, bool)
        if limits.min <= padding_id <= limits.max:
            real = padded != np.array(padding_id, padded.dtype)
        lengths = real.sum(axis=1, dtype=np.int32)
        if xp is np:
            order = np.pad(np.flatnonzero(real), (0, padded.size - int(lengths.sum())))
        else:
            order = xp.flatnonzero(real, size=padded.size)
        ids = as_integers(xp.where(real, padded, np.zeros((), padded.dtype)), "ids")
        weights = None if weights is None else as_weights(weights, padded.shape)

        def moved(array: Any) -> Any:
            flat = namespace(array, order).asarray(array).reshape(padded.size, *array.shape[2:])
            return flat[order]

        ids, weights, payload = jax.tree.map(
            moved, (ids, weights, as_payload(payload, padded.shape))
        )
        return cls.from_lengths(ids, lengths, weights, payload=payload)

    @classmethod
    def from_arrow(
        cls,
        list_array: Any,
        capacity: int | None = None,
        *,
        weights: Any | None = None,
        payload: Payload | None = None,
    ) -> Self:
        """Makes one bag of each entry of an Arrow column of lists.

        A null list is an empty bag, and a null id is left out. A column of plain integers gives
        bags of one id.

        Args:
            list_array: An Arrow column, which may be sliced or chunked.
            capacity: How many ids to make room for in all. `jit` compiles once for each capacity.
                Defaults to the number of ids.
            weights: A column of the same form, with one weight for each id.
            payload: Columns of the same form by name, which stay beside the ids.

        Returns:
            The `Bags`.

        Raises:
            ImportError: If pyarrow is not installed.
            TypeError: If `list_array` is not one Arrow column of integers or of lists of them.
            ValueError: If the weights do not match the ids, or `capacity` is too small.

        Examples:
            >>> import jembed, pyarrow as pa
            >>> jembed.Bags.from_arrow(pa.array([[4, 7], None, [1]])).lengths.tolist()
            [2, 0, 1]
        """
        ids, lengths, weights, payload = _arrow.read_column(list_array, weights, payload)
        return cls.from_lengths(ids, lengths, weights, capacity, payload=payload)

    @classmethod
    def from_torch(
        cls,
        ids: Numbers,
        offsets: Numbers,
        weights: Numbers | None = None,
        capacity: int | None = None,
        *,
        include_last_offset: bool = False,
        payload: Payload | None = None,
    ) -> Self:
        """Makes bags of the arguments of `torch.nn.EmbeddingBag`, as arrays or CPU tensors.

        Args:
            ids: The flat ids, which PyTorch calls `input`.
            offsets: Where each bag starts. The last bag ends with the ids.
            weights: One weight for each id, which PyTorch calls `per_sample_weights`.
            capacity: How many ids to make room for in all. `jit` compiles once for each capacity.
                Defaults to the number of ids.
            include_last_offset: Whether `offsets` has one more entry, for the end of the last bag.
            payload: Arrays with one entry for each id, by name.

        Returns:
            The `Bags`.

        Raises:
            ValueError: If an argument has the wrong shape, or `capacity` is too small.

        Examples:
            >>> import jembed
            >>> jembed.Bags.from_torch([4, 7, 1], offsets=[0, 2]).offsets.tolist()
            [0, 2, 3]
        """
        ids, offsets = as_integers(ids, "ids"), as_integers(offsets, "offsets")
        if not include_last_offset and offsets.ndim == 1:
            end = np.array([ids.size if offsets.size else 0], offsets.dtype)
            offsets = namespace(offsets).concatenate([offsets, end])
        bags = cls(ids, offsets, weights, payload=payload)
        return bags if capacity is None else bags.with_capacity(capacity)

    @classmethod
    def from_keyed_jagged(
        cls,
        keys: Sequence[str],
        ids: Numbers,
        lengths: Numbers,
        weights: Numbers | None = None,
        capacity: int | Mapping[str, int] | None = None,
        *,
        batch_sizes: Sequence[int] | None = None,
    ) -> dict[str, Self]:
        """Splits the arrays of TorchRec's `KeyedJaggedTensor` into `Bags` for each feature.

        Call it outside `jit`, since the shapes of the results depend on the lengths.

        Args:
            keys: The names of the features: the tensor's `keys()`.
            ids: Its `values()`.
            lengths: Its `lengths()`, with all the bags of the first feature first.
            weights: Its `weights_or_none()`.
            capacity: How many ids each feature has room for, as one number or by feature. Defaults
                to the number of ids that the feature has.
            batch_sizes: Its `stride_per_key()`, if the features' batches differ in size.

        Returns:
            A dict of `Bags` by feature.

        Raises:
            TypeError: If an array is traced.
            ValueError: If the keys repeat, the lengths do not match the ids or the batch sizes, or
                a capacity is too small.

        Examples:
            >>> import jembed
            >>> features = jembed.Bags.from_keyed_jagged(["a", "b"], [4, 7, 1], [2, 0, 0, 1])
            >>> features["a"].ids.tolist(), features["b"].lengths.tolist()
            ([4, 7], [0, 1])
        """
        parts = _keyed_jagged.split(keys, ids, lengths, weights, capacity, batch_sizes)
        return {name: cls.from_lengths(*part) for name, part in parts.items()}


def register_for_export(cls: type) -> None:
    """Lets `jax.export` serialize a program that takes this pytree, which has no static part."""
    jax.export.register_pytree_node_serialization(
        cls,
        serialized_name=f"jembed.{cls.__name__}",
        serialize_auxdata=lambda _: b"",
        deserialize_auxdata=lambda _: None,
    )


register_for_export(Bags)


def flat_lists(
    lists: Iterable[Numbers], weights: Iterable[Numbers] | None, payload: Payload | None, what: str
) -> tuple[Any, np.ndarray, Any, dict | None]:
    """All the ids, each list's length, and the weights and the payload in the same order."""
    ids, lengths = _join_lists(lists, what)

    def beside(lists: Iterable[Numbers], what: str) -> Any:
        items, counts = _join_lists(lists, what)
        if lengths.size != counts.size:
            raise ValueError(
                f"there are {lengths.size:,} lists of ids but {counts.size:,} of {what}."
            )
        if (differs := lengths != counts).any():
            bag = differs.argmax()
            raise ValueError(
                f"bag {bag} has {lengths[bag]:,} ids but {counts[bag]:,} {what}. Give one for each"
                " id."
            )
        return items

    flat_weights = None if weights is None else beside(weights, "weights")
    return ids, lengths, flat_weights, map_payload(beside, payload)


def _join_lists(lists: Iterable[Any], what: str) -> tuple[Any, np.ndarray]:
    """All the lists' items, and each list's length."""
    lists = list(lists)
    try:
        lengths = np.fromiter(map(len, lists), np.int64, len(lists))
    except TypeError as error:
        raise TypeError(f"{what} must be a list of lists, one for each bag: {error}.") from error
    filled = [items for items in lists if len(items)] or lists[:1]  # It may have a dtype.
    if not {list, tuple, np.ndarray}.issuperset(map(type, filled)):
        filled = [as_array(x, what) if hasattr(x, "__array__") else x for x in filled]
    if filled and all(
        hasattr(items, "dtype") and items.dtype == filled[0].dtype for items in filled
    ):
        return namespace(*filled).concatenate(filled), lengths
    return list(itertools.chain.from_iterable(filled)), lengths


def _check_lengths(lengths: np.ndarray, num_ids: int) -> None:
    if (lengths < 0).any():
        bag = (lengths < 0).argmax()
        raise ValueError(f"lengths[{bag}] is {lengths[bag]:,}, but a length cannot be negative.")
    if (total := int(lengths.sum(dtype=np.float64))) > num_ids:
        raise ValueError(f"lengths add up to {total:,}, but there are only {num_ids:,} ids.")
