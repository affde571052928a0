"""The processes that share a sharded cache.

All of them keep the same map of its slots, and each stores the keys that hash to it. These methods
are collectives, so they run on the caller's thread, in the same order in every process.
"""

import dataclasses
from collections.abc import Callable
from typing import TypeVar

import jax
import numpy as np
from jax.experimental import multihost_utils

from jembed._core._sizes import rounded_up
from jembed._ids._hashing import hash_ids
from jembed.offload._records import Records
from jembed.offload.stores._base import StoreError

Result = TypeVar("Result")


@dataclasses.dataclass(frozen=True)
class Peers:
    index: int = 0
    count: int = 1

    def owners(self, keys: np.ndarray) -> np.ndarray:
        return hash_ids(keys, self.count)

    def own(self, keys: np.ndarray) -> np.ndarray | slice:
        """Selects the keys that this process stores."""
        return slice(None) if self.count == 1 else self.owners(keys) == self.index

    def numbers(self, *own: int) -> np.ndarray:
        """[processes, numbers]."""
        return np.stack(self._gather(np.array(own, np.int64)))

    def share(self, array: np.ndarray) -> list[np.ndarray]:
        """Each process's array. They may differ in length."""
        if self.count == 1:
            return [array]
        return self._share_sized(array, self.numbers(len(array))[:, 0])

    def _share_sized(self, array: np.ndarray, sizes: np.ndarray) -> list[np.ndarray]:
        if not sizes.any():
            return [array] * self.count
        padded = np.zeros((rounded_up(int(sizes.max())), *array.shape[1:]), array.dtype)
        padded[: len(array)] = array
        return [each[:size] for each, size in zip(self._gather(padded), sizes, strict=True)]

    def _gather(self, array: np.ndarray) -> list[np.ndarray]:
        if self.count == 1:
            return [array]
        with jax.set_mesh(None):  # As words, since JAX would cut 64 bits to 32.
            words = multihost_utils.process_allgather(array.reshape(-1).view(np.uint32))
        return list(np.ascontiguousarray(words).view(array.dtype).reshape(-1, *array.shape))

    def together(self, work: Callable[[], Result]) -> Result:
        """If `work` fails in one process, it raises in all, so that none waits for ever."""
        if self.count == 1:
            return work()
        try:
            result = work()
        except Exception as error:
            self.numbers(1 if isinstance(error, StoreError) else 2)
            raise
        for process, (failure,) in enumerate(self.numbers(0)):
            if failure:
                kind = StoreError if failure == 1 else ValueError
                raise kind(f"an offloaded table failed in process {process}, which has the cause.")
        return result

    def read(self, keys: np.ndarray, read_own: Callable[[np.ndarray], Records]) -> Records:
        """The records of keys that all the processes ask for, each from its owner."""
        if self.count == 1:
            return read_own(keys)
        owners = self.owners(keys)
        own = self.together(lambda: read_own(keys[owners == self.index]))
        joined = np.concatenate([own.data, own.lengths[:, None].view(np.uint8)], axis=1)
        records = Records.empty(keys, own.data.shape[1])
        sizes = np.bincount(owners, minlength=self.count)
        for process, part in enumerate(self._share_sized(joined, sizes)):
            records.data[owners == process] = part[:, :-4]
            records.lengths[owners == process] = part[:, -4:].view(np.int32)[:, 0]
        return records
