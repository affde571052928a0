"""Moves tables between a model and the files or state dicts of other frameworks."""

from collections.abc import Mapping
from typing import Any, Literal, get_args

import numpy as np

from jembed._blocks import _processes
from jembed._core._arguments import check_choice
from jembed._system._paths import PathLike, as_path
from jembed.storage import _origins
from jembed.storage._inventory import Inventory, take_inventory
from jembed.storage.weights import _step_counts, _table_writers
from jembed.storage.weights._file_readers import Source, open_arrays
from jembed.storage.weights._names import find_rows, list_matrices, names_in_pytorch, readable
from jembed.storage.weights._state_names import StateNames, StateOfTable, check_known
from jembed.storage.weights._table_reader import Reader

Fused = Literal["pytorch", "fbgemm", "fbgemm_fp8"]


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
        raise ValueError(f"{path} has {list_matrices(arrays)}, {wanted}.")
    dtype = arrays[name].dtype
    if dtype is None:
        raise ValueError(f"{name!r} in {path} holds pickled objects, or a type that NumPy lacks.")
    array = arrays[name].whole()
    return array if dtype.isnative else array.astype(dtype.newbyteorder("="))


def load_tables(
    source: Source,
    model: Any,
    optimizer: Any = None,
    *,
    names: Mapping[str, str] | None = None,
    fused: Fused | None = None,
    state: StateNames | None = None,
    step: int | None = None,
) -> None:
    """Sets a model's tables from a file or a state dict, block by block and wherever they live.

    Rows are converted to each table's precision. Nothing but the tables and their state is changed.
    The source is read and checked first, so an error in it changes nothing.

    Args:
        source: A safetensors, ".npz" or ".npy" file, a folder of safetensors files, or a state
            dict. The keys of nested dicts are joined with dots, so that
            `{"model": model.state_dict(), "optimizer": optimizer.state_dict()}` is one source.
        model: An NNX module, which is changed in place.
        optimizer: The model's `Optimizer`. With it, each table's state and its count of steps are
            loaded too, from the names that PyTorch, FBGEMM and TorchRec give them.
        names: Maps the path of each table to load to the name of its array. By default all the
            tables are loaded, from the names that `save_tables` gives them, which may have any
            prefix in `source`.
        fused: Whose layout of quantized rows the uint8 arrays have: "pytorch" or "fbgemm". FBGEMM's
            rows may be INT8, INT4, INT2, FP16 or FP32, which their size and their padding tell
            apart. "fbgemm_fp8" is for its FP8 rows with 4 bits of exponent and a bias of 7.
        state: Other names for some slots or for "step", as in `{"accumulator": "{name}.sum"}`.
            "{name}" stands for the name of the table's array, and "{table}" for the part of that
            before the last. A value may also be a dict of such names by the table's path.
        step: How many steps the tables have taken. By default the source says so.

    Raises:
        FileNotFoundError: If there is no such file.
        ValueError: If the source cannot be read or is a pickle, a table or a slot has no single
            array in it, an array does not fit, uint8 rows need `fused`, or a schedule or a bias
            correction needs `step`.

    Examples:
        >>> import jembed, numpy as np, optax
        >>> from flax import nnx
        >>> model = nnx.Dict(item=jembed.Embed(3, 2, rngs=nnx.Rngs(0)))
        >>> rule = jembed.optim.rowwise_adagrad(0.1)
        >>> optimizer = jembed.Optimizer(model, optax.sgd(0.1), sparse=rule)
        >>> source = {
        ...     "module.item.weight": np.ones((3, 2), np.float16),
        ...     "state": {"item.weight": {"sum": np.array([1.0, 2.0, 3.0])}},
        ... }
        >>> jembed.load_tables(source, model, optimizer)
        >>> model.item.read([2, 0]).tolist()
        [[1.0, 1.0], [1.0, 1.0]]
        >>> optimizer.read_state("item", [2, 0])["accumulator"].tolist()
        [3.0, 1.0]
    """
    check_choice("fused", fused, (*get_args(Fused), None))
    if optimizer is None and step is not None:
        raise ValueError("step is given, but no optimizer that it could be for.")
    with _processes.all_or_none():
        arrays = open_arrays(source if isinstance(source, Mapping) else as_path(source))
        inventory, keys = _choose(model, optimizer, names, state)
        tables = inventory.tables
        if names is None:
            keys = find_rows(keys, arrays)
        for name in sorted(tables.keys() - keys.keys()):
            if not tables[name].has_values:  # It may share an array with one that is loaded.
                raise ValueError(f"table {name!r} has no values yet, so names must list it too.")
        readers, steps = {}, {}
        for name, key in keys.items():
            readable(arrays, key)
            spec, own = tables[name].spec, StateOfTable(name, key, state or {})
            readers[name] = Reader(name, spec, arrays, key, fused, own.find_slots(arrays, spec))
            if optimizer is not None:
                steps[name] = own.find_step(arrays) if step is None else step
        new_counts = _step_counts.new_counts(inventory, steps)
        # Everything is read once before anything is changed.
        sizes = {name: sum(b.ids.size for b in r.blocks()) for name, r in readers.items()}
        for name in readers:
            tables[name].check()
    with _origins.changing(inventory, readers, "load_tables"):
        for name, reader in readers.items():
            tables[name].reserve(sizes[name])
            tables[name].replace(reader.blocks())
        for leaf, count in new_counts:
            leaf.set(count)


def save_tables(
    path: PathLike | Mapping[str, Any],
    model: Any,
    optimizer: Any = None,
    *,
    names: Mapping[str, str] | None = None,
    state: StateNames | None = None,
) -> None:
    """Writes a model's tables to one file, or into the tensors of a state dict, block by block.

    Integer codes are written as PyTorch's fused rows. A "float8" table's scales and a virtual
    table's keys are written beside its rows, with "_scale" and "_id" added to the array's name.
    NumPy's files get bfloat16 and float8 as float32.

    Args:
        path: The file, whose name ends in ".safetensors", ".npz" or ".npy". A ".npy" file holds one
            array. Or a state dict as `load_tables` takes it, whose arrays of floats are overwritten
            in place. Those of a live PyTorch model and its optimizer are their own tensors.
        model: An NNX module.
        optimizer: The model's `Optimizer`. With it, each table's state and its count of steps are
            written too. In a file they have the names of `torch.optim`, such as "item.weight.sum".
        names: Maps the path of each table to write to the name of its array. By default all the
            tables are written, under the names that they would have in a state dict of PyTorch or
            TorchRec.
        state: Other names for some slots or for "step", as in `load_tables`.

    Raises:
        ValueError: If the suffix is unknown, the model has none of jembed's tables, `names` has an
            unknown table, two arrays would have one name, a ".npy" file would hold several, or a
            state dict has no array that fits. Nothing has been written then.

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
    inventory, keys = _choose(model, optimizer, names, state)
    _origins.standings_of(inventory)
    if isinstance(path, Mapping):
        arrays = open_arrays(path)
        keys = find_rows(keys, arrays) if names is None else keys
        return _table_writers.into_arrays(arrays, inventory, keys, state or {})
    with _processes.all_or_none():
        return _table_writers.to_file(as_path(path), inventory, keys, state or {})


def _choose(
    model: Any, optimizer: Any, names: Mapping[str, str] | None, state: StateNames | None
) -> tuple[Inventory, dict[str, str]]:
    if optimizer is None and state is not None:
        raise ValueError("state is given, but no optimizer that it could be for.")
    inventory = take_inventory(model, optimizer)
    tables = inventory.tables
    if not tables:
        raise ValueError("the model has none of jembed's tables.")
    if names is None:
        keys = names_in_pytorch(model)
        names = {name: keys.get(name, name) for name in tables}
    for name in names:
        if name not in tables:
            raise ValueError(f"names has {name!r}, but the model's tables are {list(tables)[:20]}.")
    check_known(state or {}, {name: tables[name].spec for name in names})
    return inventory, dict(names)
