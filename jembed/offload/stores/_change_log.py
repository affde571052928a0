"""The keys whose records have been written since each of the latest saves."""

import dataclasses

import numpy as np

_MOST_SAVES = 64
_ALWAYS_KEPT = 1 << 16
_LARGEST_SHARE = 4
"""Once this part of a table has changed, reading all of it costs little more."""


@dataclasses.dataclass
class _Span:
    """From one save to the next."""

    identity: str
    parts: list[np.ndarray]
    size: int = 0
    num_distinct: int = 0
    """When they were last counted."""

    def keys(self) -> np.ndarray:
        if len(self.parts) != 1 or self.size != self.num_distinct:
            self.parts = [_union(self.parts)]
            self.size = self.num_distinct = self.parts[0].size
        return self.parts[0]


class ChangeLog:
    """It holds nothing before the first save, and lets go of a save that too much has followed."""

    def __init__(self) -> None:
        self._spans: list[_Span] = []
        self._limit = 0

    @property
    def is_kept(self) -> bool:
        return bool(self._spans)

    def note_save(self, identity: str, num_keys: int) -> None:
        self._limit = max(_ALWAYS_KEPT, num_keys // _LARGEST_SHARE)
        self._trim()
        others = [span.identity for span in self._spans]
        first = others.index(identity) + 1 if identity in others else 0
        self._spans = [*self._spans[first:], _Span(identity, [])][-_MOST_SAVES:]

    def add(self, keys: np.ndarray) -> None:
        if self._spans and keys.size:
            span = self._spans[-1]
            span.parts.append(keys.astype(np.int64))
            span.size += keys.size
            if span.size > 2 * span.num_distinct + _ALWAYS_KEPT:
                self._trim()

    def _trim(self) -> None:
        while sum(span.keys().size for span in self._spans) > self._limit:
            del self._spans[0]

    def since(self, identity: str) -> np.ndarray | None:
        """In order, or None if that save is not known."""
        for first, span in enumerate(self._spans):
            if span.identity == identity:
                return _union([each.keys() for each in self._spans[first:]])
        return None

    def clear(self) -> None:
        self._spans = []


def _union(parts: list[np.ndarray]) -> np.ndarray:
    """`np.unique` copies once more, and in some releases takes a far slower path."""
    keys = np.concatenate([np.zeros(0, np.int64), *parts])
    keys.sort()
    is_first = np.ones(keys.size, bool)
    np.not_equal(keys[1:], keys[:-1], out=is_first[1:])
    return keys[is_first]
