"""Finds the arrays in a safetensors or NumPy file, and reads them without unpickling anything."""

import contextlib
import errno
import functools
import math
import os
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from tokenize import TokenError
from typing import IO, Any

import numpy as np

from jembed.storage import _safetensors
from jembed.storage.weights import _torch_tensors
from jembed.storage.weights._stored_arrays import StoredArray

Source = str | os.PathLike | Mapping[str, Any]

FUSED_KEY = "jembed.fused"
"""In a safetensors file's metadata: whose layout its quantized rows have."""

_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, OSError, SyntaxError, TokenError)
_PICKLED = (
    "it is a pickle, as torch.save writes, and reading one can run any code. In PyTorch, write the"
    " state dict with safetensors.torch.save_file"
)


def open_arrays(source: Source) -> dict[str, StoredArray]:
    """The arrays of a file, of a folder of safetensors files, or of a state dict, by name.

    That of a .npy file is called "".
    """
    if isinstance(source, Mapping):
        arrays: dict[str, StoredArray] = {}
        for name, array in _flattened(source, ""):
            if arrays.setdefault(name, array) is not array:
                raise ValueError(f"two arrays in the source are called {name!r}. Rename one.")
        return arrays
    path = Path(source)
    if path.is_dir():
        return _open_folder(path)
    with path.open("rb") as file, _blaming(path):
        start = file.read(64)
        file.seek(0)
        if start.startswith(np.lib.format.MAGIC_PREFIX):
            return {"": _open_npy(path, file)}
        if _safetensors.has_signature(start):
            entries, metadata = _safetensors.read_header(file, path.stat().st_size)
            return {
                name: StoredArray(
                    shape, dtype, _mapping(path, shape, dtype, at), fused=metadata.get(FUSED_KEY)
                )
                for name, (shape, dtype, at) in entries.items()
            }
        if start.startswith(b"PK"):
            return _open_npz(path)
        if start.startswith(b"version https://git-lfs"):
            raise ValueError("it is only a Git LFS pointer. Fetch the file with `git lfs pull`")
        if start.startswith(b"\x80"):
            raise ValueError(_PICKLED)
        raise ValueError("it is not a safetensors, .npy or .npz file" if start else "it is empty")


@contextlib.contextmanager
def _blaming(path: Path) -> Iterator[None]:
    try:
        yield
    except _DAMAGE as error:
        if isinstance(error, OSError) and error.errno != errno.EINVAL:  # A seek to before the start
            raise
        raise ValueError(f"cannot read {path}: it is cut short or damaged ({error}).") from error
    except ValueError as error:
        raise ValueError(f"cannot read {path}: {error}.") from error


def _flattened(node: Any, prefix: str) -> Iterator[tuple[str, StoredArray]]:
    """The arrays of nested dicts and lists, by their dotted paths."""
    for key in node if isinstance(node, Mapping) else range(len(node)):
        value, name = node[key], f"{prefix}{key}"
        if key == "state" and isinstance(value, Mapping):
            value = _by_parameter_name(value, node.get("param_groups", ()))
        if isinstance(value, Mapping) or (
            isinstance(value, list | tuple) and any(map(_holds_arrays, value))
        ):
            yield from _flattened(value, f"{name}.")
        elif type(value) is int and isinstance(node, dict):  # as the step of SparseAdam
            put = functools.partial(_put_number, node, key)
            yield name, _in_memory(value)._replace(put=put)
        else:
            yield name, _in_memory(value)


def _holds_arrays(item: Any) -> bool:
    if isinstance(item, list | tuple):
        return bool(item) and _holds_arrays(item[0])
    return isinstance(item, Mapping) or (_torch_tensors.is_tensor(item) and item.dim() > 0)


def _by_parameter_name(state: Mapping, groups: Any) -> Mapping:
    """`torch.optim` numbers the parameters, but keeps their names if it was given them."""
    names = {
        number: name
        for group in groups
        for number, name in zip(group["params"], group.get("param_names", ()), strict=False)
    }
    return {names.get(key, key): value for key, value in state.items()}


def _put_number(holder: dict, key: Any, _: int, rows: np.ndarray) -> None:
    holder[key] = int(rows[0])


def _put_rows(array: np.ndarray, start: int, rows: np.ndarray) -> None:
    np.atleast_1d(array)[start : start + len(rows)] = rows


def _in_memory(value: Any) -> StoredArray:
    if _torch_tensors.is_tensor(value):
        return _torch_tensors.from_tensor(value)
    try:
        array = np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as error:
        return StoredArray.unreadable((), f"it is no array ({error})")
    is_writable = isinstance(value, np.ndarray) and array.flags.writeable
    put = functools.partial(_put_rows, array) if is_writable else None
    return StoredArray(array.shape, array.dtype, lambda: array, put=put)


def _open_folder(folder: Path) -> dict[str, StoredArray]:
    arrays: dict[str, StoredArray] = {}
    for path in sorted(folder.glob("[!.]*.safetensors")):
        own = open_arrays(path)
        for name in sorted(own.keys() & arrays.keys()):
            raise ValueError(f"two files in {folder} have an array {name!r}. Name one of them.")
        arrays |= own
    if not arrays:
        raise ValueError(f"{folder} has no .safetensors file. jembed.restore reads a checkpoint.")
    return arrays


def _mapping(path: Path, shape: tuple, dtype: Any, start: int, order: Any = "C") -> Callable:
    if math.prod(shape) == 0:
        return lambda: np.empty(shape, dtype)
    return lambda: np.memmap(path, dtype, "r", start, shape, order)


def _npy_header(file: IO[bytes], size: int) -> tuple[tuple[int, ...], str, np.dtype | None]:
    is_first_version = np.lib.format.read_magic(file) == (1, 0)
    formats = np.lib.format
    read = formats.read_array_header_1_0 if is_first_version else formats.read_array_header_2_0
    shape, by_columns, dtype = read(file)
    if dtype.hasobject:
        return shape, "C", None
    if (expected := file.tell() + math.prod(shape) * dtype.itemsize) != size:
        raise ValueError(f"it has {size:,} bytes, but its header says {expected:,}")
    return shape, "F" if by_columns else "C", dtype


def _open_npy(path: Path, file: IO[bytes]) -> StoredArray:
    shape, order, dtype = _npy_header(file, path.stat().st_size)
    if dtype is None:
        raise ValueError("it holds pickled objects. Save a plain array of floats")
    return StoredArray(shape, dtype, _mapping(path, shape, dtype, file.tell(), order))


def _open_npz(path: Path) -> dict[str, StoredArray]:
    def whole(member: str) -> np.ndarray:
        with _blaming(path), zipfile.ZipFile(path) as archive, archive.open(member) as file:
            return np.lib.format.read_array(file, allow_pickle=False)

    def stream(member: str, num_rows: int) -> Iterator[np.ndarray]:
        with _blaming(path), zipfile.ZipFile(path) as archive, archive.open(member) as file:
            shape, order, dtype = _npy_header(file, archive.getinfo(member).file_size)
            assert dtype is not None
            by_columns = whole(member) if order == "F" else None
            for start in range(0, shape[0], num_rows):
                if by_columns is not None:
                    yield np.ascontiguousarray(by_columns[start : start + num_rows])
                else:
                    data = file.read(num_rows * math.prod(shape[1:]) * dtype.itemsize)
                    yield np.frombuffer(data, dtype).reshape(-1, *shape[1:])

    arrays = {}
    with zipfile.ZipFile(path) as archive:
        for info in archive.infolist():
            name = info.filename
            if name.endswith("data.pkl"):
                raise ValueError(_PICKLED)
            if name.endswith(".npy") and not name.startswith("__MACOSX/"):
                with archive.open(info) as file:
                    shape, _, dtype = _npy_header(file, info.file_size)
                readers = functools.partial(whole, name), functools.partial(stream, name)
                arrays[name.removesuffix(".npy")] = StoredArray(shape, dtype, *readers)
    return arrays
