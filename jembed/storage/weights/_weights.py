"""Moves tables between a model and the files or state dicts of other frameworks."""

import dataclasses
import itertools
from collections.abc import Iterator, Mapping
from typing import Any, Literal, get_args

import jax.numpy as jnp
import numpy as np

from jembed._blocks import _precision, _processes
from jembed._blocks._table_rows import ROWS, Block, Spec, TableRows
from jembed._core._arguments import check_choice
from jembed._core._kernel_types import Codec
from jembed._system._paths import PathLike, as_path
from jembed._tables._owners import dotted, find_owners, find_tables
from jembed.storage import _origins
from jembed.storage._inventory import Inventory, take_inventory
from jembed.storage.weights import _fbgemm_rows
from jembed.storage.weights._file_readers import Source, open_arrays
from jembed.storage.weights._file_writers import ArrayInBlocks, write_arrays
from jembed.storage.weights._stored_arrays import StoredArray

Fused = Literal["pytorch", "fbgemm"]
_KEYS = "_id"
"""TorchRec has a virtual table's keys in `weight_id`, beside its rows in `weight`."""
_SCALES, _BIASES = "_qscale", "_qbias"
"""TorchRec can keep these apart from the codes, too."""


def read_table(path: PathLike, name: str | None = None) -> np.ndarray:
    """Opens one array of a safetensors or NumPy file, for example to pass as `embedding_init`.

    Nothing is unpickled.

    Args:
        path: A safetensors, ".npy" or ".npz" file, or a folder of safetensors files.
        name: The array's name, which is needed if there are several.

    Returns:
        A NumPy array. It is a read-only memory map, unless it comes from a ".npz" file or is not in
        the machine's byte order.

    Raises:
        FileNotFoundError: If there is no such file.
        ValueError: If the file cannot be read, `name` is needed or unknown, or the array holds
            pickled objects.

    Examples:
        >>> import tempfile
        >>> import jembed, numpy as np
        >>> folder = tempfile.TemporaryDirectory()
        >>> np.save(f"{folder.name}/rows.npy", np.ones((3, 2), np.float32))
        >>> jembed.read_table(f"{folder.name}/rows.npy").tolist()
        [[1.0, 1.0], [1.0, 1.0], [1.0, 1.0]]
        >>> folder.cleanup()
    """
    arrays = open_arrays(as_path(path))
    if name is None and len(arrays) == 1:
        (name,) = arrays
    if name not in arrays:
        wanted = "so give a name" if name is None else f"but not {name!r}"
        raise ValueError(f"{path} has {_list_matrices(arrays)}, {wanted}.")
    dtype = arrays[name].dtype
    if dtype is None:
        raise ValueError(f"{name!r} in {path} holds pickled objects, or a type that NumPy lacks.")
    array = arrays[name].whole()
    return array if dtype.isnative else array.astype(dtype.newbyteorder("="))


def load_tables(
    source: Source,
    model: Any,
    *,
    names: Mapping[str, str] | None = None,
    fused: Fused | None = None,
) -> None:
    """Sets a model's tables from a file or a state dict, block by block and wherever they live.

    Rows are converted to each table's precision. Nothing but the tables is changed. The source is
    read and checked first, so an error in it changes nothing.

    Args:
        source: A safetensors, ".npz" or ".npy" file, a folder of safetensors files, or a state
            dict.
        model: An NNX module, which is changed in place.
        names: Maps the path of each table to load to the name of its array. By default all the
            tables are loaded, from the names that `save_tables` gives them, which may have any
            prefix in `source`.
        fused: Whose layout of quantized rows the uint8 arrays have: "pytorch" or "fbgemm". FBGEMM's
            rows may be INT8, INT4, INT2, FP16 or FP32, which their size and their padding tell
            apart.

    Raises:
        FileNotFoundError: If there is no such file.
        ValueError: If the source cannot be read or is a pickle, a table has no single array in it,
            an array does not fit its table, or uint8 rows need `fused`.

    Examples:
        >>> import jembed, numpy as np
        >>> from flax import nnx
        >>> model = nnx.Dict(item=jembed.Embed(3, 2, rngs=nnx.Rngs(0)))
        >>> jembed.load_tables({"module.item.weight": np.ones((3, 2), np.float16)}, model)
        >>> model.item.read([2, 0]).tolist()
        [[1.0, 1.0], [1.0, 1.0]]
    """
    check_choice("fused", fused, (*get_args(Fused), None))
    with _processes.all_or_none():
        arrays = open_arrays(source if isinstance(source, Mapping) else as_path(source))
        inventory, keys = _choose(model, names)
        tables = inventory.tables
        if names is None:
            keys = _find(keys, arrays)
        for name in sorted(tables.keys() - keys.keys()):
            if not tables[name].has_values:  # It may share an array with one that is loaded.
                raise ValueError(f"table {name!r} has no values yet, so names must list it too.")
        readers = {
            name: _Reader(name, tables[name].spec, arrays, key, fused) for name, key in keys.items()
        }
        # Everything is read once before anything is changed.
        counts = {name: sum(b.ids.size for b in r.blocks()) for name, r in readers.items()}
        for name in readers:
            tables[name].check()
    with _origins.changing(inventory, readers, "load_tables"):
        for name, reader in readers.items():
            tables[name].reserve(counts[name])
            tables[name].replace(reader.blocks())


def save_tables(path: PathLike, model: Any, *, names: Mapping[str, str] | None = None) -> None:
    """Writes a model's tables to one safetensors or NumPy file, block by block.

    A quantized table is written as PyTorch's fused rows. NumPy's files get bfloat16 as float32. A
    virtual table's keys are written beside its rows, with "_id" added to the array's name.

    Args:
        path: The file, whose name ends in ".safetensors", ".npz" or ".npy". A ".npy" file holds one
            array.
        model: An NNX module.
        names: Maps the path of each table to write to the name of its array. By default all the
            tables are written, under the names that they would have in a state dict of PyTorch or
            TorchRec.

    Raises:
        ValueError: If the suffix is unknown, the model has none of jembed's tables, `names` has an
            unknown table, two arrays would have one name, or a ".npy" file would hold several.

    Examples:
        >>> import tempfile
        >>> import jembed
        >>> from flax import nnx
        >>> folder = tempfile.TemporaryDirectory()
        >>> path = f"{folder.name}/tables.safetensors"
        >>> model = nnx.Dict(item=jembed.Embed(3, 2, rngs=nnx.Rngs(0)))
        >>> jembed.save_tables(path, model)
        >>> jembed.read_table(path, "item.weight").shape
        (3, 2)
        >>> folder.cleanup()
    """
    path, (inventory, keys) = as_path(path), _choose(model, names)
    _origins.standings_of(inventory)
    arrays: dict[str, ArrayInBlocks] = {}
    for name, key in keys.items():
        table = inventory.tables[name]
        num_rows, (shape, dtype) = table.spec.num_rows, table.spec.fields[ROWS]
        own = {}
        if num_rows is None:
            num_rows = sum(block.ids.size for block in table.everything())
            ids = _column(table, None)
            own[key + _KEYS] = ArrayInBlocks((num_rows, 1), np.dtype(np.int64), ids)
        own[key] = ArrayInBlocks((num_rows, *shape), dtype, _column(table, ROWS))
        for taken in sorted(own.keys() & arrays.keys()):
            raise ValueError(f"two tables would be written as {taken!r}. Give them other names.")
        arrays |= own
    with _processes.all_or_none():
        write_arrays(path, arrays)


def _column(table: TableRows, name: str | None) -> Iterator[np.ndarray]:
    for block in table.everything():
        yield block.arrays[name] if name else block.ids


def _choose(model: Any, names: Mapping[str, str] | None) -> tuple[Inventory, dict[str, str]]:
    inventory = take_inventory(model)
    tables = inventory.tables
    if not tables:
        raise ValueError("the model has none of jembed's tables.")
    if names is None:
        keys = _names_in_pytorch(model)
        return inventory, {name: keys.get(name, name) for name in tables}
    for name in names:
        if name not in tables:
            raise ValueError(f"names has {name!r}, but the model's tables are {list(tables)[:20]}.")
    return inventory, dict(names)


def _names_in_pytorch(model: Any) -> dict[str, str]:
    names = (owner.names_in_pytorch(path) for path, owner in find_owners(model))
    keys = {table: name for own in names for table, name in own.items()}
    for found in find_tables(model):  # A module of the user's own, with a `TableParam`.
        if found.owner is None and found.module_path != found.path:
            keys[dotted(found.path_of(None))] = dotted((*found.module_path, "weight"))
    return keys


def _find(keys: dict[str, str], arrays: Mapping[str, StoredArray]) -> dict[str, str]:
    """Wrappers such as DistributedModelParallel add prefixes, and models nest differently."""
    found: dict[str, str] = {}
    for name, key in keys.items():
        endings = [key]
        for ours, theirs in itertools.permutations(("embedding_bags", "embeddings")):
            if f".{ours}." in f".{key}":
                table = f".{key}".rpartition(f".{ours}.")[2]
                endings += [f"{ours}.{table}", f"{theirs}.{table}"]
        attempts = [
            [own for own in (key, name) if own in arrays][:1],
            *([own for own in arrays if f".{own}".endswith(f".{end}")] for end in endings),
            list(arrays) if len(keys) == len(arrays) == 1 else [],
        ]
        matches = next((matches for matches in attempts if matches), [])
        if len(matches) != 1 or matches[0] in found.values():
            raise ValueError(
                f"table {name!r} should be called {key!r}, but the source has"
                f" {_list_matrices({n: arrays[n] for n in matches or arrays})}. Say which to load,"
                f" as in names={{{name!r}: ...}}."
            )
        found[name] = matches[0]
    return found


def _list_matrices(arrays: Mapping[str, StoredArray]) -> str:
    names = [name for name, array in arrays.items() if len(array.shape) == 2] or list(arrays)
    tallest = sorted(names, key=lambda name: arrays[name].shape[:1], reverse=True)[:8]
    listed = [f"{name or 'an array'!r} {list(arrays[name].shape)}" for name in tallest]
    return ", ".join(listed or ["no array"]) + f" and {len(names) - 8:,} more" * (len(names) > 8)


class _Reader:
    """One table's rows in a source."""

    def __init__(
        self, name: str, spec: Spec, arrays: Mapping[str, StoredArray], key: str, fused: str | None
    ) -> None:
        if key not in arrays:
            raise ValueError(f"the source has no {key!r}, but has {_list_matrices(arrays)}.")
        self._name, self._target, self._array = name, spec, arrays[key]
        self._what = f"{key!r}" if key else "the array"
        self._fused = self._array.fused or fused
        self._check_readable(arrays, (key, key + _KEYS, key + _SCALES, key + _BIASES))
        self._keys = None
        if spec.num_rows is None:
            self._keys = self._read_keys(arrays.get(key + _KEYS), key + _KEYS)
        elif key + _KEYS in arrays:
            raise ValueError(f"{self._what} has keys, but table {name!r} is not virtual.")
        if self._array.dtype == np.uint8 and len(self._array.shape) == 2:
            self._convert_fbgemms(arrays.get(key + _SCALES), arrays.get(key + _BIASES))
        self._source = dataclasses.replace(spec, precision=self._find_precision())

    def blocks(self) -> Iterator[Block]:
        start, codec = 0, self._source.codec
        for rows in self._array.blocks(self._target.rows_per_block):
            stop = start + len(rows)
            ids = np.arange(start, stop) if self._keys is None else self._keys[start:stop]
            rows = rows.astype(rows.dtype.newbyteorder("="), copy=False)
            if codec is not None:
                self._check_scales(rows, ids, codec)
            block = Block(ids, {ROWS: rows})
            yield _precision.convert(block, self._source, self._target, self._what)
            start = stop

    def _check_readable(self, arrays: Mapping[str, StoredArray], keys: tuple[str, ...]) -> None:
        for key in keys:
            if key in arrays and arrays[key].problem is not None:
                raise ValueError(f"cannot read {key!r}: {arrays[key].problem}.")

    def _convert_fbgemms(self, scales: StoredArray | None, biases: StoredArray | None) -> None:
        array, width = self._array, self._target.features
        if scales is not None and biases is not None:
            array = _fbgemm_rows.joined(array, scales, biases, width, self._what)
            self._fused = "fbgemm"
        if self._fused == "fbgemm" and array.shape[0] == self._num_rows:
            self._array = _fbgemm_rows.converted(array, width, self._what) or array

    @property
    def _num_rows(self) -> int | None:
        return self._target.num_rows if self._keys is None else self._keys.size

    def _find_precision(self) -> str:
        shape, dtype, target = self._array.shape, self._array.dtype, self._target
        num_rows = self._num_rows
        if dtype == np.uint8 and len(shape) == 2 and shape[0] == num_rows:
            if self._fused is None:
                raise ValueError(
                    f"{self._what} holds bytes. If those are quantized rows, pass fused='pytorch'"
                    " (codes, scale, bias) or fused='fbgemm' (scale, bias, codes; TorchRec's too)."
                )
            if "pytorch" in (self._fused, self._array.fused):
                for bits in (8, 4):
                    if shape[1] == Codec(bits, target.features).row_bytes:
                        return f"int{bits}"
        is_float = dtype is not None and jnp.issubdtype(dtype.newbyteorder("="), jnp.floating)
        if is_float and shape == (num_rows, target.features):
            return np.dtype(dtype).name
        raise ValueError(
            f"{self._what} is {dtype or 'of a type that cannot be read'} {list(shape)}, which does"
            f" not fit table {self._name!r} ({target})."
        )

    def _check_scales(self, rows: np.ndarray, ids: np.ndarray, codec: Codec) -> None:
        ends = np.ascontiguousarray(rows[:, codec.code_bytes :]).view(codec.scale_dtype)
        if not (is_finite := np.isfinite(ends).all(axis=1)).all():
            raise ValueError(
                f"row {ids[is_finite.argmin()]:,} of {self._what} has a scale or a bias that is not"
                f" finite. Is fused={self._fused!r} its layout?"
            )

    def _read_keys(self, stored: StoredArray | None, name: str) -> np.ndarray:
        if stored is None or stored.dtype is None or stored.dtype.kind not in "iu":
            raise ValueError(f"table {self._name!r} is virtual, so it needs integers in {name!r}.")
        keys = np.array(stored.whole(), np.int64).reshape(-1)
        if np.unique(keys).size != keys.size:
            raise ValueError(f"{name!r} has a key more than once.")
        return keys
