"""Names a table's contents in a few bytes, whatever the order and the placement of its rows.

Deltas store digests, so the arithmetic never changes. docs/formats.md describes it.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jembed._blocks import _processes
from jembed._blocks._table_rows import ROWS, Block, TableRows
from jembed._core._sizes import padded_to_power_of_two
from jembed._ids._hashing import GOLDEN_RATIO, mix_bits
from jembed._system import _host_library

_ROWS_AT_ONCE = 1 << 16


class Digest(NamedTuple):
    """Both numbers are sums over the rows, so they follow a change at the cost of the change."""

    precision: str
    keys: int = 0
    rows: int = 0
    """A row of zeros adds nothing, so a key without a row may be counted as one."""

    def plus(self, block: Block) -> "Digest":
        return self.plus_fingerprints(block.ids, fingerprints(block.arrays[ROWS]))

    def plus_fingerprints(self, ids: np.ndarray, prints: np.ndarray) -> "Digest":
        keys, rows = self.keys, self.rows
        for start in range(0, ids.size, _ROWS_AT_ONCE):
            part = slice(start, start + _ROWS_AT_ONCE)
            names = mix_bits(ids[part].astype(np.uint64) + GOLDEN_RATIO)
            keys += int(names.sum())
            rows += int((mix_bits(names ^ prints[part]) - mix_bits(names)).sum())
        return Digest(self.precision, keys % 2**64, rows % 2**64)

    def plus_digest(self, other: "Digest", sign: int = 1) -> "Digest":
        keys, rows = self.keys + sign * other.keys, self.rows + sign * other.rows
        return Digest(self.precision, keys % 2**64, rows % 2**64)

    def over_processes(self) -> "Digest":
        """The digest of all the rows, of which each process has counted its own."""
        keys, rows = _processes.sum_words(np.array([self.keys, self.rows], np.uint64)).tolist()
        return Digest(self.precision, keys, rows)


def digest_of(table: TableRows) -> Digest:
    """Reads the whole table."""
    digest = Digest(table.spec.precision)
    for block in table.share():
        digest = digest.plus(block.only_rows())
    return digest.over_processes()


def fingerprints(rows: np.ndarray) -> np.ndarray:
    """Rows that differ get the same one with a chance of about 2⁻⁴⁸ at most."""
    words: Any = np.ascontiguousarray(rows).view(np.uint8 if rows.itemsize == 1 else np.uint16)
    multipliers = _multipliers(words.shape[1])
    if not _host_library.is_built():
        return np.einsum("ij,j->i", words, multipliers, dtype=np.uint64)
    prints, size = np.empty(len(words), np.uint64), words.itemsize
    of_shifts = _of_shifts(multipliers.size, size)
    _host_library.call("fingerprints", words, *words.shape, size, multipliers, of_shifts, prints)
    return prints


@functools.cache
def _of_shifts(count: int, word_bytes: int) -> np.ndarray:
    """See cpu_kernels/host/fingerprints.cc."""
    each = 8 // word_bytes
    by_shift = _multipliers(count)[: count // each * each].reshape(-1, each).T.copy()
    by_shift[1:] -= by_shift[:-1] << np.uint64(8 * word_bytes)
    return by_shift


def fingerprints_on_device(array: Array, rows: np.ndarray) -> np.ndarray:
    """Those of some rows of an array, which then need not come to the host."""
    with jax.set_mesh(None), jax.enable_x64(True):
        prints = _of_rows(array, padded_to_power_of_two(rows.astype(np.int32)))
        return np.asarray(prints)[: rows.size]


@jax.jit
def _of_rows(array: Array, rows: Array) -> Array:
    word = np.uint8 if array.dtype.itemsize == 1 else np.uint16
    words = lax.bitcast_convert_type(array[rows], word).reshape(rows.size, -1)
    return jnp.sum(words.astype(np.uint64) * _multipliers(words.shape[1])[None], axis=1)


@functools.cache
def _multipliers(count: int) -> np.ndarray:
    return mix_bits(np.arange(1, count + 1, dtype=np.uint64) * GOLDEN_RATIO) | np.uint64(1)


class Tally:
    """Follows rows on their way into a table, as they were and as the table stores them."""

    def __init__(self, source_precision: str, stored_precision: str) -> None:
        self.source, self.stored = Digest(source_precision), Digest(stored_precision)

    def add(self, source: Block, stored: Block) -> None:
        self.source = self.source.plus(source)
        self.stored = self.source if stored is source else self.stored.plus(stored)
