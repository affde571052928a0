"""Chooses the keys that a virtual table forgets."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from jembed.offload._key_index import ABSENT, KeyIndex
from jembed.offload._peers import Peers
from jembed.offload._records import HEADER_BYTES, RecordFormat, Records, header_of

SPARE_SHARE = 10
"""A full table frees this part of `max_keys` at once, since finding the keys takes a scan."""


class Limits(NamedTuple):
    """The arguments of `evict`."""

    unseen_for: int | None
    fewer_than: int | None
    norm_below: float | None

    def are_met_by(self, records: Records, stored: RecordFormat, now: int) -> np.ndarray:
        goes = np.zeros(records.size, bool)
        if self.unseen_for is not None:
            goes |= ages_of(records, now) >= self.unseen_for
        if self.fewer_than is not None:
            goes |= header_of(records)[:, 0] < self.fewer_than
        if self.norm_below is not None:
            has_row = records.lengths > HEADER_BYTES
            rows = stored.column(records, 0)[has_row].astype(np.float64)
            goes[has_row] |= np.linalg.norm(rows, axis=1) < self.norm_below
        return goes


def ages_of(records: Records, now: int) -> np.ndarray:
    """How many batches ago each key was seen."""
    return (np.uint32(now % 2**32) - header_of(records)[:, 1]).view(np.int32)


def stalest(
    scan: Iterable[Records], count: int, kept: KeyIndex, now: int, peers: Peers
) -> tuple[np.ndarray, int]:
    """Up to `count` keys with rows, and the age of the youngest. It is a collective.

    The oldest go first, then those seen least often, and then the lowest. So the choice does not
    depend on the cache, the store or the number of processes.
    """

    def own() -> np.ndarray:
        parts = [np.zeros((0, 2), np.int64)]
        for records in scan:
            ages, counts = ages_of(records, now).astype(np.int64), header_of(records)[:, 0]
            may_go = (records.lengths > HEADER_BYTES) & (kept.find(records.keys) == ABSENT)
            parts.append(np.stack([(-ages << 32) + counts, records.keys], axis=1)[may_go])
            if sum(map(len, parts)) > 4 * count:
                parts = [_least(np.concatenate(parts), count)]
        return _least(np.concatenate(parts), count)

    ranks, keys = _least(np.concatenate(peers.share(peers.together(own))), count).T
    return np.ascontiguousarray(keys), -int(ranks.max(initial=-(2**62)) >> 32)


def _least(pairs: np.ndarray, count: int) -> np.ndarray:
    """By their first numbers, and then by their second ones."""
    if len(pairs) <= count:
        return pairs
    last = np.partition(pairs[:, 0], count - 1)[count - 1]
    below, tied = pairs[pairs[:, 0] < last], pairs[pairs[:, 0] == last]
    left = count - len(below)
    return np.concatenate([below, tied[np.argpartition(tied[:, 1], left - 1)[:left]]])
