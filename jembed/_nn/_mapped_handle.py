"""The kind of table whose rows a GPU's kernels reach in the host's pinned memory."""

from typing import Any, NoReturn

import numpy as np
from flax import nnx

from jembed._core._mapped_table import DESCRIPTION, is_mapped
from jembed._nn._resident_handles import DeviceHandle
from jembed._scoring._streamed_top_k import best_streamed_rows
from jembed._tables._key_index import KeyIndex
from jembed.offload import TierStats


class MappedHandle(DeviceHandle):
    description = DESCRIPTION

    @classmethod
    def holds(cls, variable: Any, key_index: KeyIndex | None) -> bool:
        return isinstance(variable, nnx.Variable) and is_mapped(variable.get_raw_value())

    def as_array(self, action: str) -> NoReturn:
        self.refuse(action)

    def top_k(self, queries: Any, k: int, exclude: Any) -> tuple[np.ndarray, np.ndarray]:
        padding_id = self.location.policy.padding_id
        return best_streamed_rows(self, padding_id, lambda own: [own], queries, k, exclude)

    def check_dense_update(self, path: tuple) -> NoReturn:
        self.refuse("be trained by tx. Give it a rule, with `sparse`")

    def stats(self) -> dict[str, TierStats]:
        """The hits and misses are those of the updates, for all the tables that share the cache."""
        table = self.variable.get_raw_value()
        row_bytes = table.shape[1] * table.dtype.itemsize
        counts = np.zeros((2, 2), int) if table.usage is None else np.asarray(table.usage.counts)
        hits, misses = (int(low) + (int(high) << 32) for low, high in counts.T)
        return {
            "device": TierStats(hits, misses, bytes_held=table.cache_rows * row_bytes),
            "dram": TierStats(hits=misses, bytes_held=self.location.window.num_rows * row_bytes),
        }
