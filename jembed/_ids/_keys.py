"""64-bit keys, which stay on the host."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NoReturn, Self

import jax
import numpy as np

from jembed._core._inputs import as_array, as_weights, is_traced
from jembed._ids import _arrow, _keyed_jagged
from jembed._ids._bags import Bags, Numbers, flat_lists
from jembed._ids._payload import Payload, as_payload
from jembed._ids._ragged import RaggedArrays
from jembed._ids._strings import hash_strings


@jax.tree_util.register_pytree_with_keys_class
class Keys(RaggedArrays):
    """The 64-bit keys of an offloaded table, which `prefetch` turns into slots of its cache.

    A key is any 64-bit integer, whether or not x64 is on. An unsigned key is the same as the signed
    key with the same bits. `Keys` stay on the host, and cannot be passed to `jit`. The arguments
    are kept as attributes. With `offsets`, they also have the properties and methods of `Bags`,
    such as `positions`, `with_weights` and `with_capacity`.

    Args:
        keys: Integers. Without `offsets`, they may have any shape and stand for an array of ids.
            With `offsets`, they are flat and stand for `Bags`.
        offsets: The boundaries of the bags, starting at 0. Bag `b` is
            `keys[offsets[b]:offsets[b + 1]]`.
        weights: A factor for each key's row. They need `offsets`.
        table: The table that the keys are for: the name of a table or a feature, or the table
            itself. By default, their place in the batch says which it is, as `prefetch` describes.
        payload: Arrays with one entry for each key, by name, as for `Bags`. They need `offsets`.

    Raises:
        TypeError: If the keys are traced or are not integers.
        ValueError: If a key does not fit in 64 bits, an argument has the wrong shape, or there are
            weights or a payload but no offsets.

    Examples:
        >>> import jembed
        >>> jembed.Keys([2**60, 2**64 - 7], table="item").keys.tolist()
        [1152921504606846976, -7]
    """

    __slots__ = ("keys", "offsets", "table", "weights")
    _VALUES = "keys"

    keys: np.ndarray
    offsets: np.ndarray | None
    weights: np.ndarray | None

    def __init__(
        self,
        keys: Numbers,
        offsets: Numbers | None = None,
        weights: Numbers | None = None,
        *,
        table: Any = None,
        payload: Payload | None = None,
    ) -> None:
        self.keys, self.table = as_keys(keys), table
        self.offsets = self.weights = None
        if offsets is not None:
            bags = Bags(np.empty(self.keys.shape, np.int32), offsets, weights, payload=payload)
            self._payload = jax.tree.map(np.asarray, bags._payload)
            self.offsets = np.asarray(bags.offsets)
            self.weights = None if bags.weights is None else np.asarray(bags.weights)
        elif weights is not None or payload:
            raise ValueError(
                f"{'a payload and ' * bool(payload)}weights need offsets. For an array of keys, use"
                " Keys.from_padded, or give the weights to the lookup."
            )

    @classmethod
    def from_lists(
        cls,
        lists: Iterable[Numbers],
        weights: Iterable[Numbers] | None = None,
        capacity: int | None = None,
        *,
        table: Any = None,
        payload: Payload | None = None,
    ) -> Self:
        """Makes one bag of each list or array of keys.

        Args:
            lists: The keys of each bag.
            weights: For each bag, one weight for each of its keys.
            capacity: How many keys to make room for in all. `jit` compiles once for each capacity.
                Defaults to the number of keys.
            table: The table that the keys are for: the name of a table or a feature, or the table
                itself. By default, their place in the batch says which it is, as `prefetch`
                describes.
            payload: Lists of the same lengths by name, which stay beside the keys.

        Returns:
            The `Keys`.

        Raises:
            TypeError: If `lists` is not a list of lists of integers.
            ValueError: If the weights do not match the keys, or `capacity` is too small.

        Examples:
            >>> import jembed
            >>> jembed.Keys.from_lists([[2**60, -7], [], [5]]).offsets.tolist()
            [0, 2, 2, 3]
        """
        keys, lengths, flat_weights, flat_payload = flat_lists(lists, weights, payload, "keys")
        return cls.from_lengths(
            keys, lengths, flat_weights, capacity, table=table, payload=flat_payload
        )

    @classmethod
    def from_lengths(
        cls,
        keys: Numbers,
        lengths: Numbers,
        weights: Numbers | None = None,
        capacity: int | None = None,
        *,
        table: Any = None,
        payload: Payload | None = None,
    ) -> Self:
        """Splits flat keys into bags of the given lengths.

        Args:
            keys: The keys of all the bags, one bag after the other. Any that are left over are
                spare capacity.
            lengths: The number of keys in each bag.
            weights: One weight for each key.
            capacity: How many keys to make room for in all. `jit` compiles once for each capacity.
                Defaults to the number of keys.
            table: The table that the keys are for: the name of a table or a feature, or the table
                itself. By default, their place in the batch says which it is, as `prefetch`
                describes.
            payload: Arrays with one entry for each key, by name.

        Returns:
            The `Keys`.

        Raises:
            ValueError: If an argument is not flat, `capacity` is too small, or the lengths are
                negative or add up to more keys than there are.

        Examples:
            >>> import jembed
            >>> jembed.Keys.from_lengths([2**60, -7, 5], [2, 0, 1]).offsets.tolist()
            [0, 2, 2, 3]
        """
        keys = as_keys(keys)
        bags = Bags.from_lengths(np.empty(keys.shape, np.int32), lengths, weights)
        made = cls(keys, bags.offsets, bags.weights, table=table, payload=payload)
        return made if capacity is None else made.with_capacity(capacity)

    @classmethod
    def from_padded(
        cls,
        keys_2d: Numbers,
        padding_id: int = -1,
        weights: Numbers | None = None,
        *,
        table: Any = None,
        payload: Payload | None = None,
    ) -> Self:
        """Makes one bag of each row of a padded matrix, without the padding.

        Args:
            keys_2d: Integers of shape `[num_bags, length]`.
            padding_id: The value to leave out, wherever in a row it stands.
            weights: Weights of the shape of `keys_2d`.
            table: The table that the keys are for: the name of a table or a feature, or the table
                itself. By default, their place in the batch says which it is, as `prefetch`
                describes.
            payload: Arrays by name, whose first two axes are those of the keys.

        Returns:
            `Keys` with a capacity of `keys_2d.size`.

        Raises:
            ValueError: If `keys_2d` is not a matrix, or `weights` has another shape.

        Examples:
            >>> import jembed
            >>> jembed.Keys.from_padded([[2**60, -7], [5, -1]]).offsets.tolist()
            [0, 2, 3]
        """
        padded = as_keys(keys_2d)
        if padded.ndim != 2:
            raise ValueError(f"keys has the shape {padded.shape}, but needs one row for each bag.")
        real = padded != as_keys(padding_id)
        weights = None if weights is None else as_weights(weights, padded.shape)
        keys, weights, payload = jax.tree.map(
            lambda array: np.asarray(array)[real],
            (padded, weights, as_payload(payload, padded.shape)),
        )
        lengths = real.sum(axis=1)
        return cls.from_lengths(keys, lengths, weights, padded.size, table=table, payload=payload)

    @classmethod
    def from_arrow(
        cls,
        list_array: Any,
        capacity: int | None = None,
        *,
        weights: Any | None = None,
        table: Any = None,
        payload: Payload | None = None,
    ) -> Self:
        """Makes one bag of each entry of an Arrow column of lists.

        A null list is an empty bag, and a null key is left out. A column of plain integers gives
        bags of one key.

        Args:
            list_array: An Arrow column, which may be sliced or chunked.
            capacity: How many keys to make room for in all. `jit` compiles once for each capacity.
                Defaults to the number of keys.
            weights: A column of the same form, with one weight for each key.
            table: The table that the keys are for: the name of a table or a feature, or the table
                itself. By default, their place in the batch says which it is, as `prefetch`
                describes.
            payload: Columns of the same form by name, which stay beside the keys.

        Returns:
            The `Keys`.

        Raises:
            ImportError: If pyarrow is not installed.
            TypeError: If `list_array` is not one Arrow column of integers or of lists of them.
            ValueError: If the weights do not match the keys, or `capacity` is too small.

        Examples:
            >>> import jembed, pyarrow as pa
            >>> jembed.Keys.from_arrow(pa.array([[2**60, -7], None, [5]])).offsets.tolist()
            [0, 2, 2, 3]
        """
        keys, lengths, weights, payload = _arrow.read_column(list_array, weights, payload)
        return cls.from_lengths(keys, lengths, weights, capacity, table=table, payload=payload)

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
        """Splits the arrays of TorchRec's `KeyedJaggedTensor` into `Keys` for each feature.

        `prefetch` finds each feature's table by its name in the dict, and gives `Bags` for a table
        that is not offloaded.

        Args:
            keys: The names of the features: the tensor's `keys()`.
            ids: Its `values()`, which may be any 64-bit integers.
            lengths: Its `lengths()`, with all the bags of the first feature first.
            weights: Its `weights_or_none()`.
            capacity: How many keys each feature has room for, as one number or by feature. Defaults
                to the number of keys that the feature has.
            batch_sizes: Its `stride_per_key()`, if the features' batches differ in size.

        Returns:
            A dict of `Keys` by feature.

        Raises:
            TypeError: If an array is traced.
            ValueError: If the names repeat, the lengths do not match the keys or the batch sizes,
                or a capacity is too small.

        Examples:
            >>> import jembed
            >>> features = jembed.Keys.from_keyed_jagged(["a", "b"], [2**60, -7, 1], [2, 0, 0, 1])
            >>> features["a"].keys.tolist(), features["b"].lengths.tolist()
            ([1152921504606846976, -7], [0, 1])
        """
        parts = _keyed_jagged.split(keys, as_keys(ids), lengths, weights, capacity, batch_sizes)
        return {name: cls.from_lengths(*part) for name, part in parts.items()}

    @classmethod
    def from_strings(
        cls,
        strings: Any,
        capacity: int | None = None,
        *,
        weights: Numbers | None = None,
        padding_id: int | None = None,
        table: Any = None,
        payload: Payload | None = None,
    ) -> Self:
        """Hashes strings to keys, and makes one bag of each list of them.

        A key is the XXH64 of the string's UTF-8, with the seed 0, in every release. Flat strings
        give bags of one key, and each row of a matrix is a bag. `None`, NaN and nulls are left out,
        but the empty string is a key. A UUID counts as its 16 bytes.

        Args:
            strings: Strings or bytes, or lists of them, as a list, a NumPy array, a pandas `Series`
                or an Arrow column. Arrow, and pandas's columns that use it, are the fastest.
            capacity: How many keys to make room for in all. `jit` compiles once for each capacity.
                Defaults to the number of keys.
            weights: A flat array with one weight for each string, even for those that are missing.
            padding_id: The table's padding id, to get an array of keys in place of bags, as `Embed`
                takes it. A missing string becomes this key, and shorter lists are padded with it.
            table: The table that the keys are for: the name of a table or a feature, or the table
                itself. By default, their place in the batch says which it is, as `prefetch`
                describes.
            payload: Flat arrays by name, with one entry for each string, as `weights` has.

        Returns:
            The `Keys`.

        Raises:
            TypeError: If a value is neither a string nor missing.
            ValueError: If the weights do not match the strings, `capacity` is too small, or either
                is given with `padding_id`.

        Examples:
            >>> import jembed
            >>> keys = jembed.Keys.from_strings([["a", None, "b"], []])
            >>> keys.keys.tolist(), keys.offsets.tolist()
            ([-3292477735350538661, 8666379929374662555], [0, 2, 2])
        """
        keys, is_missing, lengths = hash_strings(strings)
        if padding_id is not None:
            if capacity is not None or weights is not None or payload:
                raise ValueError(
                    "with padding_id there are no bags, so no capacity or weights, and no payload."
                )
            return cls(_padded(keys, is_missing, lengths, as_keys(padding_id)), table=table)
        weights = None if weights is None else np.asarray(as_weights(weights, keys.shape))
        payload = as_payload(payload, keys.shape)
        offsets = np.arange(keys.size + 1, dtype=np.int32 if keys.size < 2**31 else np.int64)
        if is_missing is not None:
            np.cumsum(is_present := ~is_missing, dtype=offsets.dtype, out=offsets[1:])
            keys, weights, payload = jax.tree.map(lambda a: a[is_present], (keys, weights, payload))
        if lengths is not None:
            offsets = offsets[np.append(0, np.cumsum(lengths))]
        made = cls(keys, offsets, weights, table=table, payload=payload)
        return made if capacity is None else made.with_capacity(capacity)

    def __array__(self, *_: Any, **__: Any) -> NoReturn:
        _refuse()

    def tree_flatten(self) -> tuple[tuple, Any]:
        return super().tree_flatten()[0], self.table

    @classmethod
    def tree_unflatten(cls, table: Any, leaves: Sequence[Any]) -> Self:
        # Data loaders map over a batch to move its arrays. JAX has cut one of its own to 32 bits.
        if isinstance(leaves[0], jax.Array):
            _refuse()
        keys = super().tree_unflatten(None, leaves)
        keys.table = table
        return keys

    def __repr__(self) -> str:
        table = "" if self.table is None else f", table={self.table!r}"
        return f"{super().__repr__()[:-1]}{table})"


def _padded(
    keys: np.ndarray, is_missing: np.ndarray | None, lengths: np.ndarray | None, padding: np.ndarray
) -> np.ndarray:
    keys = keys if is_missing is None else np.where(is_missing, padding, keys)
    if lengths is None:
        return keys
    matrix = np.full((lengths.size, lengths.max(initial=0)), padding)
    matrix[np.arange(matrix.shape[1]) < lengths[:, None]] = keys
    return matrix


def _refuse() -> NoReturn:
    raise TypeError(
        "Keys stay on the host, and cannot go into jit or a lookup. Pass the batches through"
        " jembed.prefetch(batches, model, optimizer), and use what it yields."
    )


def checked_keys(keys: Keys) -> Keys:
    """`jax.tree.map` may have put any arrays in them."""
    if getattr(keys.keys, "dtype", None) != np.int64:
        found = getattr(keys.keys, "dtype", type(keys.keys).__name__)
        raise TypeError(
            f"these Keys hold {found}, and not their int64 keys. Leave them out of jax.tree.map, by"
            " is_leaf=lambda node: isinstance(node, jembed.Keys)."
        )
    return Keys(keys.keys, keys.offsets, keys.weights, table=keys.table, payload=keys.payload)


def as_keys(values: Any) -> np.ndarray:
    """An int64 array with the bits of any 64-bit integers."""
    if any(map(is_traced, values if isinstance(values, list | tuple) else [values])):
        raise TypeError("keys are for the host. Make them before jit, which cuts them to 32 bits.")
    array = np.asarray(as_array(values, "keys"))
    if array.dtype.kind in "iu" or array.size == 0:
        return array.astype(np.int64, copy=False)
    if array.dtype == object or isinstance(values, list | tuple):
        # NumPy makes floats or objects of Python integers that no one dtype holds.
        items = np.asarray(values, dtype=object).reshape(-1)
        if all(isinstance(item, int | np.integer) and type(item) is not bool for item in items):
            for item in (item for item in items if not -(2**63) <= int(item) < 2**64):
                raise ValueError(f"the key {item:,} does not fit in 64 bits. Hash it first.")
            bits = np.array([int(item) % 2**64 for item in items], np.uint64)
            return bits.astype(np.int64).reshape(array.shape)
    raise TypeError(
        f"keys must be integers, but they are {array.dtype}. Floats cannot hold 64-bit keys, and"
        " strings need hashing, as by Keys.from_strings or jembed.hash_ids."
    )
