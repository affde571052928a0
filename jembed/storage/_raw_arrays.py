"""Stores each dense array as a file of its bytes, where Orbax cannot store them.

Orbax's arrays do not reach every object store, and its saves do not nest within each other.
"""

from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import numpy as np

from jembed._system._files import write_from
from jembed.storage._safetensors import bytes_of


def start_saving(folder: Path, arrays: Mapping[str, np.ndarray]) -> Callable[[], None]:
    """The function that it returns waits until they are written."""
    if jax.process_index() > 0:
        return lambda: None

    def write() -> None:
        folder.mkdir()
        for place, array in arrays.items():
            with (folder / f"{place}.bin").open("wb") as file:
                write_from(file, bytes_of(array))

    thread = ThreadPoolExecutor(1, "jembed-save")
    written = thread.submit(write)
    thread.shutdown(wait=False)
    return written.result


def load(folder: Path, place: int, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    return np.frombuffer((folder / f"{place:d}.bin").read_bytes(), dtype).reshape(shape)
