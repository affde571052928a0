"""Maps keys of any size to rows. Tables are stored by these rows, so the hash must never change."""

import hashlib
import itertools
import operator
import uuid
from typing import Any

import numpy as np

from jembed._core._inputs import is_traced
from jembed._core._kernel_types import MAX_ROWS
from jembed._core._missing import has_missing
from jembed._ids import _arrow, _strings
from jembed._ids._bags import Bags

GOLDEN_RATIO = np.uint64(0x9E3779B97F4A7C15)


def hash_ids(keys: Any, num_embeddings: int, *, seed: int = 0, capacity: int | None = None) -> Any:
    """Hashes 64-bit integers, strings or bytes to the rows of a table, on the host.

    The result is the same in every process, on every machine and in every release. Different keys
    may share a row, and `7` and `"7"` are different keys.

    A key's 64 bits are an integer's two's complement, or the little-endian 8-byte BLAKE2b digest of
    a string's UTF-8. The id is SplitMix64's output number `seed + 1` from that state, modulo
    `num_embeddings`.

    Args:
        keys: An array or nested lists of integers, strings or bytes. A UUID counts as its 16 bytes.
            Or a column of lists from Arrow, pandas or Polars, or lists of different lengths, in
            which a missing list is empty and a missing key is left out.
        num_embeddings: The number of rows in the table.
        seed: Selects the hash function. Another seed makes other keys collide.
        capacity: How many ids the `Bags` have room for, so that all batches have one shape. With
            it, the result is `Bags` even if all the lists have one length.

    Returns:
        An int32 NumPy array of the shape of `keys`, with ids from 0 to `num_embeddings - 1`. For
        a column of lists, or lists of different lengths, `Bags` with a bag for each list.

    Raises:
        TypeError: If the keys are traced, one is a float, or one outside a bag is missing.
        ValueError: If an integer does not fit in 64 bits, `num_embeddings` is not a positive int32,
            or `capacity` is too small or is given for keys that are not in lists.

    Examples:
        >>> import jembed
        >>> jembed.hash_ids(["user:17", 2**63 + 5], num_embeddings=1000).tolist()
        [412, 872]
        >>> jembed.hash_ids([["user:17", "user:3"], []], 1000).lengths.tolist()
        [2, 0]
    """
    if not 1 <= operator.index(num_embeddings) <= MAX_ROWS:
        raise ValueError(f"num_embeddings is {num_embeddings:,}, but must be 1 to {MAX_ROWS:,}.")
    if is_traced(keys):
        raise TypeError(
            "hash_ids runs on the host. Call it before jit, which cuts keys to 32 bits."
        )
    if (lists := _as_lists(keys, capacity is not None)) is not None:
        values, is_present, lengths = lists
        lengths = _arrow.count_present(is_present, lengths)
        return Bags.from_lengths(_hashed(values, num_embeddings, seed), lengths, capacity=capacity)
    if capacity is not None:
        raise ValueError("capacity is given, but the keys are not in lists, so they make no Bags.")
    if has_missing(keys):
        raise TypeError("a key is missing. Missing values need a key of their own, so fill them.")
    return _hashed(_as_array(keys), num_embeddings, seed)


def _as_array(keys: Any) -> np.ndarray:
    # As objects, Python's integers are not rounded to floats, nor made strings beside strings.
    return np.asarray(keys) if hasattr(keys, "__array__") else np.asarray(keys, dtype=object)


def _as_lists(keys: Any, wants_bags: bool) -> tuple[np.ndarray, Any, np.ndarray] | None:
    """The keys that are present, which of all the keys those are, and each list's length."""
    if not hasattr(keys, "columns") and (column := _strings.as_arrow(keys)) is not None:
        if not _has_lists(column):
            return None
        values, lengths = _arrow.flatten(column, "the keys")
        is_present = values.is_valid().to_numpy(zero_copy_only=False)
        assert lengths is not None
        return values.drop_null().to_numpy(zero_copy_only=False), is_present, lengths
    array = _as_array(keys)
    if wants_bags and array.shape == (0,):  # An empty batch cannot show that it has lists.
        return np.zeros(0, np.int64), [], np.zeros(0, np.int64)
    if not (array.ndim == 1 and array.dtype == object) and not (array.ndim == 2 and wants_bags):
        return None
    items, lengths = _strings.flatten_lists(array.tolist(), "keys")
    if lengths is None:
        return None
    present = [not _strings.is_missing_item(item) for item in items]
    return np.fromiter(itertools.compress(items, present), object), present, lengths


def _has_lists(column: Any) -> bool:
    """A Polars column of plain keys needs no pyarrow."""
    kind = getattr(column, "type", None) or getattr(column, "dtype", "")
    return hasattr(kind, "value_field") or str(kind).startswith("List")


def _hashed(array: np.ndarray, num_embeddings: int, seed: int) -> np.ndarray:
    if array.dtype.kind in "iu":
        bits = array.reshape(-1).astype(np.uint64)
    else:
        bits = np.fromiter(map(_bits_of, array.reshape(-1).tolist()), np.uint64, array.size)
    bits = mix_bits(bits + np.uint64((operator.index(seed) + 1) * int(GOLDEN_RATIO) % 2**64))
    return (bits % np.uint64(num_embeddings)).astype(np.int32).reshape(array.shape)


def mix_bits(words: np.ndarray) -> np.ndarray:
    """The last step of SplitMix64."""
    words = (words ^ (words >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    words = (words ^ (words >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return words ^ (words >> np.uint64(31))


def _bits_of(key: Any) -> int:
    key = key.bytes if isinstance(key, uuid.UUID) else key
    if isinstance(key, str | bytes):
        data = key.encode("utf-8", "surrogatepass") if isinstance(key, str) else key
        return int.from_bytes(hashlib.blake2b(data, digest_size=8).digest(), "little")
    if isinstance(key, int | np.integer) and not isinstance(key, bool):
        if not -(2**63) <= int(key) < 2**64:
            raise ValueError(f"the key {key} does not fit in 64 bits. Pass it as a string.")
        return int(key) % 2**64
    raise TypeError(
        f"the key {key!r} is neither an integer nor a string. Floats cannot hold 64-bit keys, and"
        " missing values need a key of their own, so fill them first."
    )
