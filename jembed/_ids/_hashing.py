"""Maps keys of any size to rows. Tables are stored by these rows, so the hash must never change."""

import hashlib
import operator
import uuid
from typing import Any

import numpy as np

from jembed._core._inputs import is_traced
from jembed._core._kernel_types import MAX_ROWS
from jembed._core._missing import has_missing

GOLDEN_RATIO = np.uint64(0x9E3779B97F4A7C15)


def hash_ids(keys: Any, num_embeddings: int, *, seed: int = 0) -> np.ndarray:
    """Hashes 64-bit integers, strings or bytes to the rows of a table, on the host.

    The result is the same in every process, on every machine and in every release. Different keys
    may share a row, and `7` and `"7"` are different keys.

    A key's 64 bits are an integer's two's complement, or the little-endian 8-byte BLAKE2b digest of
    a string's UTF-8. The id is SplitMix64's output number `seed + 1` from that state, modulo
    `num_embeddings`.

    Args:
        keys: An array or nested lists of integers, strings or bytes. A UUID counts as its 16 bytes.
        num_embeddings: The number of rows in the table.
        seed: Selects the hash function. Another seed makes other keys collide.

    Returns:
        An int32 NumPy array of the shape of `keys`, with ids from 0 to `num_embeddings - 1`.

    Raises:
        TypeError: If the keys are traced, or one is a float or is missing.
        ValueError: If an integer does not fit in 64 bits, or `num_embeddings` is not a positive
            int32.

    Examples:
        >>> import jembed
        >>> jembed.hash_ids(["user:17", 2**63 + 5], num_embeddings=1000).tolist()
        [412, 872]
    """
    if not 1 <= operator.index(num_embeddings) <= MAX_ROWS:
        raise ValueError(f"num_embeddings is {num_embeddings:,}, but must be 1 to {MAX_ROWS:,}.")
    if is_traced(keys):
        raise TypeError(
            "hash_ids runs on the host. Call it before jit, which cuts keys to 32 bits."
        )
    if has_missing(keys):
        raise TypeError("a key is missing. Missing values need a key of their own, so fill them.")
    # As objects, Python's integers are not rounded to floats, nor made strings beside strings.
    array = np.asarray(keys) if hasattr(keys, "__array__") else np.asarray(keys, dtype=object)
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
