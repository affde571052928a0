"""An array in a file or a state dict, which is read only when it is needed."""

from collections.abc import Callable, Iterator
from typing import NamedTuple, NoReturn

import numpy as np


class StoredArray(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype | None
    whole: Callable[[], np.ndarray]
    """A memory map where the file allows one."""
    stream: Callable[[int], Iterator[np.ndarray]] | None = None
    fused: str | None = None
    """Whose layout its quantized rows have, if the source says so."""
    bits: int | None = None
    """How many each of their codes has, if the source says so."""
    problem: str | None = None
    """Why it cannot be read, and what to do."""
    put: Callable[[int, np.ndarray], None] | None = None
    """Overwrites it from a row on, if it is in memory. A scalar is given as one row."""

    @classmethod
    def unreadable(cls, shape: tuple[int, ...], problem: str) -> "StoredArray":
        """A state dict may hold anything beside its tables, so this is no error yet."""

        def refuse() -> NoReturn:
            raise ValueError(problem)

        return cls(shape, None, refuse, problem=problem)

    def blocks(self, num_rows: int) -> Iterator[np.ndarray]:
        if self.stream is not None:
            return self.stream(num_rows)
        # Each block has a map of its own, since a map's pages stay in the process's memory.
        starts = range(0, self.shape[0], num_rows)
        return (np.array(self.whole()[start : start + num_rows], order="C") for start in starts)
