"""Writes arrays to a safetensors or NumPy file block by block."""

import collections
import contextlib
import math
import os
import uuid
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jembed._system._files import check_can_rename, check_room
from jembed.storage import _safetensors
from jembed.storage.weights._file_readers import FUSED_KEY

SUFFIXES = (".safetensors", ".npz", ".npy")


class ArrayInBlocks(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype
    blocks: Iterator[np.ndarray]
    """Consecutive rows, in order."""


def write_arrays(path: Path, arrays: Mapping[str, ArrayInBlocks]) -> None:
    """The suffix says in which format. The first process writes the file, whole or not at all."""
    suffix = path.suffix.lower()
    if suffix not in SUFFIXES:
        raise ValueError(f"{path.name} must end in one of {', '.join(SUFFIXES)}.")
    if suffix == ".npy" and len(arrays) != 1:
        raise ValueError(
            f"a .npy file holds one array, but there are {len(arrays)}. Use .safetensors or .npz."
        )
    # Hugging Face's loaders look for the first entry of the metadata.
    head, starts = _safetensors.make_header(arrays, {"format": "pt", FUSED_KEY: "pytorch"})
    arrays = {name: arrays[name] for name in starts}
    try:
        if jax.process_index() == 0:
            nbytes = sum(math.prod(a.shape) * a.dtype.itemsize for a in arrays.values())
            with _replacing(path, nbytes) as file:
                if suffix == ".safetensors":
                    file.write(head)
                    for array in arrays.values():
                        _write_rows(file, array)
                elif suffix == ".npy":
                    _write_npy(file, *arrays.values())
                else:
                    _write_npz(file, arrays)
    finally:
        if jax.process_count() > 1:  # All take part in reading each block, whatever has failed.
            for array in arrays.values():
                collections.deque(array.blocks, maxlen=0)


@contextlib.contextmanager
def _replacing(path: Path, nbytes: int) -> Iterator[IO[bytes]]:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    check_room(path.parent, nbytes, path.name)
    (probe := path.with_name(f".{uuid.uuid4().hex}.probe")).touch()
    check_can_rename(probe)
    try:
        with partial.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _write_rows(file: IO[bytes], array: ArrayInBlocks) -> None:
    num_rows = 0
    for block in array.blocks:
        file.write(_safetensors.bytes_of(block.astype(array.dtype, copy=False)))
        num_rows += len(block)
    if array.shape and num_rows != array.shape[0]:
        raise RuntimeError(f"a table of {array.shape[0]:,} rows changed while it was written.")


def _write_npy(file: IO[bytes], array: ArrayInBlocks) -> None:
    if array.dtype == jnp.bfloat16:  # NumPy's files have no name for it.
        array = array._replace(dtype=np.dtype(np.float32))
    header = {"descr": array.dtype.str, "fortran_order": False, "shape": array.shape}
    np.lib.format.write_array_header_1_0(file, header)
    _write_rows(file, array)


def _write_npz(file: IO[bytes], arrays: Mapping[str, ArrayInBlocks]) -> None:
    with zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            if any(character in name for character in "/\\\0"):
                raise ValueError(
                    f"{name!r} would be a path within the archive. Give the table another name in"
                    " names=, or use .safetensors."
                )
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                _write_npy(member, array)
