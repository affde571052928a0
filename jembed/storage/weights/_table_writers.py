"""Writes tables and their state to a file, or into the arrays of a state dict."""

from collections.abc import Iterator, Mapping
from pathlib import Path

import jax.numpy as jnp
import numpy as np

from jembed._blocks import _precision
from jembed._blocks._table_rows import ROWS, TableRows
from jembed._core import _float8
from jembed._core._kernel_types import Codec
from jembed.storage._inventory import Inventory
from jembed.storage.weights._file_writers import ArrayInBlocks, write_arrays
from jembed.storage.weights._float8_rows import SCALES
from jembed.storage.weights._names import Arrays, readable
from jembed.storage.weights._state_names import STEP, StateNames, StateOfTable, slots_of
from jembed.storage.weights._step_counts import step_of
from jembed.storage.weights._table_reader import check_fits_slot
from jembed.storage.weights._virtual_keys import KEYS, name_of_keys


def to_file(path: Path, inventory: Inventory, keys: Mapping[str, str], state: StateNames) -> None:
    arrays: dict[str, ArrayInBlocks] = {}

    def add(key: str, *array: object) -> None:
        if key in arrays:
            raise ValueError(f"two tables would be written as {key!r}. Give them other names.")
        arrays[key] = ArrayInBlocks(*array)  # type: ignore[arg-type]

    for name, key in keys.items():
        table, names = inventory.tables[name], StateOfTable(name, key, state)
        if (num_rows := table.spec.num_rows) is None:
            num_rows = sum(ids.size for ids in _ids(table))
            add(key + KEYS, (num_rows, 1), np.dtype(np.int64), _ids(table))
        (shape, dtype), codec = table.spec.fields[ROWS], table.spec.codec
        if codec is None or not codec.is_float:
            add(key, (num_rows, *shape), dtype, _rows(table))
        elif path.suffix.lower() == ".safetensors":
            add(key, (num_rows, codec.width), _float8.CODE, _float8_part(table, codec, 0))
            add(key + SCALES, (num_rows, codec.num_groups), dtype, _float8_part(table, codec, 1))
        else:
            add(key, (num_rows, codec.width), np.dtype(np.float32), _floats(table))
        for slot, field in slots_of(table.spec).items():
            shape, dtype = table.spec.state[field]
            add(names.to_write(slot), (num_rows, *shape), dtype, _state(table, field))
        if (step := step_of(inventory, name)) is not None:  # PyTorch counts steps in floats.
            add(names.to_write(STEP), (), np.dtype(float), iter([np.array([step])]))
    write_arrays(path, arrays)


def into_arrays(
    arrays: Arrays, inventory: Inventory, keys: Mapping[str, str], state: StateNames
) -> None:
    blocks: dict[str, Iterator[np.ndarray]] = {}

    def add(key: str, own: Iterator[np.ndarray]) -> None:
        if key in blocks:
            raise ValueError(f"two tables would be written as {key!r}. Give them other names.")
        if readable(arrays, key).put is None:
            raise ValueError(f"{key!r} is no tensor or NumPy array that can be written in place.")
        blocks[key] = own

    for name, key in keys.items():
        table, names = inventory.tables[name], StateOfTable(name, key, state)
        spec, (shape, dtype, *_) = table.spec, readable(arrays, key)
        if spec.num_rows is None or name_of_keys(arrays, key):
            raise ValueError(
                f"table {name!r} or {key!r} has keys, which cannot be set in place. Write a file."
            )
        if shape != (spec.num_rows, spec.features) or not _is_wide_float(dtype):
            raise ValueError(
                f"{key!r} is {dtype} {list(shape)}, which does not fit table {name!r} ({spec})."
            )
        add(key, _floats(table))
        for field, own in names.find_slots(arrays, spec).items():
            check_fits_slot(own, readable(arrays, own), spec.num_rows, spec, field, name)
            add(own, _state(table, field))
        step = step_of(inventory, name)
        if step is not None and (counter := names.find(arrays, STEP)) is not None:
            blocks.pop(counter, None)  # Tables may share one.
            add(counter, iter([np.array([step])]))
    for key, own_blocks in blocks.items():
        start, put = 0, arrays[key].put
        assert put is not None
        for block in own_blocks:
            put(start, block.reshape(len(block), *arrays[key].shape[1:]))
            start += len(block)


def _is_wide_float(dtype: np.dtype | None) -> bool:
    return dtype is not None and jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize > 1


def _ids(table: TableRows) -> Iterator[np.ndarray]:
    if table.spec.num_rows is None:
        yield from (block.ids for block in table.everything())
    else:
        yield from table.spec.ranges()


def _rows(table: TableRows) -> Iterator[np.ndarray]:
    for block in table.everything():
        yield block.arrays[ROWS]


def _float8_part(table: TableRows, codec: Codec, which: int) -> Iterator[np.ndarray]:
    """The codes, or else the scales."""
    for rows in _rows(table):
        yield _float8.split(rows, codec)[which].view(np.uint8 if which else _float8.CODE)


def _floats(table: TableRows) -> Iterator[np.ndarray]:
    return (_precision.as_floats(rows, table.spec) for rows in _rows(table))


def _state(table: TableRows, field: str) -> Iterator[np.ndarray]:
    return (table.read_state(field, ids) for ids in _ids(table))
