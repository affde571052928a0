"""The fastest that this machine can read, or read and write, a batch's rows.

A lookup reads each id's row and writes nothing. A step then also changes each distinct row and its
state, in ascending order, and is given those rows for free.
"""

import ctypes
import itertools
import mmap
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.workload import Batch, Workload

_SETTINGS = list(itertools.product((16, 32, 96), (2, 3)))
"""How many rows ahead to prefetch, and into which cache."""


def _on_huge_pages(size: int) -> np.ndarray:
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    if hasattr(mmap, "MADV_HUGEPAGE"):
        memory.madvise(mmap.MADV_HUGEPAGE)
    array = np.frombuffer(memory, np.uint8)
    array[::4096] = 1
    return array


class Limit:
    def __init__(self, workload: Workload, device: str) -> None:
        with tempfile.TemporaryDirectory() as folder:
            source, library = Path(__file__).with_suffix(".cc"), f"{folder}/limit.so"
            subprocess.check_call(
                ["c++", "-O3", "-fopenmp", "-shared", "-fPIC", source, "-o", library]
            )
            self._touch = ctypes.CDLL(library).touch
        pointer, size, small = ctypes.c_void_p, ctypes.c_int64, ctypes.c_int
        self._touch.argtypes = [pointer, pointer, small, pointer, size, small, small, small]
        self._rows, self._width = workload.first_rows[-1], workload.width
        self._row_bytes = workload.width * np.dtype(workload.dtype).itemsize
        self._arrays = [_on_huge_pages(self._rows * self._row_bytes)]
        self._read = self._write = _SETTINGS[0]
        self.use_rule("sgd")

    def use_rule(self, name: str) -> None:
        state = {"sgd": [], "rowwise_adagrad": [4], "adam": [4 * self._width] * 2}[name]
        del self._arrays[1:]
        self._arrays += [_on_huge_pages(self._rows * size) for size in state]
        self._starts = (ctypes.c_void_p * 3)(*(array.ctypes.data for array in self._arrays))
        self._sizes = (ctypes.c_int64 * 3)(self._row_bytes, *state)

    def load(self, workload: Workload, batch: Batch) -> Any:
        rows = workload.stacked_ids(batch)
        return [(each.ctypes.data, each.size, each) for each in (rows, np.unique(rows))]

    def tune(self, call: Callable[[], Any], is_step: bool) -> None:
        """Keeps the setting under which `call` is fastest."""
        name, seconds = "_write" if is_step else "_read", dict.fromkeys(_SETTINGS, np.inf)
        for setting in _SETTINGS * 2:
            setattr(self, name, setting)
            start = time.perf_counter()
            call()
            seconds[setting] = min(seconds[setting], time.perf_counter() - start)
        setattr(self, name, min(seconds, key=seconds.__getitem__))

    def lookup(self, batch: Any) -> None:
        self._touch(self._starts, self._sizes, 1, *batch[0][:2], 0, *self._read)

    def step(self, batch: Any, cotangent: Any) -> None:
        self.lookup(batch)
        self._touch(self._starts, self._sizes, len(self._arrays), *batch[1][:2], 1, *self._write)

    def to_device(self, array: np.ndarray) -> None:
        return None

    def wait(self, result: Any) -> None:
        pass
