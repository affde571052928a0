"""`quantize` and `for_serving`: copies of a model whose tables nothing trains."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from jembed import _codecs
from jembed._inputs import is_traced
from jembed._kernel_types import Codec
from jembed._quantized import QuantizedTable, array_of, as_floats
from jembed._table_param import FrozenTable, TableParam, describe_leaves, is_table_value
from jembed.sharding._mapping import size_of
from jembed.sharding._sharded_table import is_sharded, stored_array
from jembed.storage import _precision
from jembed.storage._dense import sharding_of
from jembed.storage._inventory import take_inventory
from jembed.storage._tables import ROWS, Block, Spec, TableRows

_PRECISIONS = ("int8", "int4", "bfloat16", "float16", "float32")


def quantize(model_or_array: Any, dtype: Any = "int8") -> Any:
    """A copy whose tables take less memory. Lookups decode rows as they read them.

    The tables keep their placement and their results' dtype, and are no longer trained. They are
    converted block by block.

    Args:
        model_or_array: an NNX module, which may come from `nnx.eval_shape`; Linen's parameters; or
            one table, which may be a memory map.
        dtype: "int8" or "int4", with a scale and a bias for each row, or "bfloat16" or "float16".

    Raises:
        ValueError: for a row that the precision cannot hold, such as one with a NaN.
    """
    precision = as_precision(dtype)
    if isinstance(model_or_array, nnx.Module):
        return _frozen_model(model_or_array, precision)
    if hasattr(model_or_array, "shape"):
        return _frozen_value(model_or_array, precision)
    leaves = describe_leaves(model_or_array)
    if not any(leaf.is_table for leaf in leaves):
        raise ValueError(
            f"this {type(model_or_array).__name__} has no table. Pass a model, the parameters of"
            " Linen modules, or an array."
        )
    return jax.tree.structure(model_or_array, is_leaf=is_table_value).unflatten(
        _frozen_value(leaf.array, precision) if leaf.is_table else _copied(leaf.array)
        for leaf in leaves
    )


def as_precision(dtype: Any) -> str:
    try:
        name = jnp.dtype(dtype).name
    except TypeError:
        name = None
    if dtype is None or name not in _PRECISIONS:
        raise ValueError(f"dtype is {dtype!r}. Use one of {', '.join(map(repr, _PRECISIONS))}.")
    return name


def _frozen_value(table: Any, precision: str) -> Any:
    table = table.get_value() if isinstance(table, nnx.Variable) else table
    if len(table.shape) != 2 or 0 in table.shape or not jnp.issubdtype(table.dtype, jnp.floating):
        raise ValueError(
            f"the table is {table.dtype}{list(table.shape)}, not [rows, features] of floats."
        )
    if not isinstance(table, np.ndarray):
        return _frozen_model(nnx.Dict(table=FrozenTable(table)), precision).table.get_value()
    copy = nnx.Dict(table=FrozenTable(_unfilled(table, precision)))
    target, source = (
        take_inventory(copy).tables["table"],
        Spec(len(table), table.shape[1], table.dtype.name),
    )

    def blocks() -> Iterator[Block]:
        for start in range(0, len(table), source.rows_per_block):
            rows = np.asarray(table[start : start + source.rows_per_block])
            block = Block(start + np.arange(len(rows)), {ROWS: rows})
            yield _precision.convert(block, source, target.spec, "the table")

    target.replace(blocks())
    return copy.table.get_value()


def _frozen_model(model: Any, precision: str) -> Any:
    sources = take_inventory(model).tables
    if not sources:
        raise ValueError(
            "the model has none of jembed's tables. Use jembed.Embed in place of Flax's Embed."
        )
    copy = nnx.clone(model)
    frozen: dict[int, FrozenTable] = {}
    for _, node in list(nnx.iter_graph(copy)):
        for name, variable in list(vars(node).items()) if isinstance(node, nnx.Pytree) else ():
            if isinstance(variable, TableParam | FrozenTable):
                if id(variable) not in frozen:
                    frozen[id(variable)] = _frozen_variable(variable, precision)
                setattr(node, name, frozen[id(variable)])
    targets, arrays = take_inventory(copy)
    for leaf in arrays.values():  # The original's next step would take arrays that they shared.
        leaf.set(_copied(leaf.get()))
    for name, source in sources.items():
        if source.has_values:
            targets[name].replace(_converted(name, source, targets[name]))
    return copy


def _converted(name: str, source: TableRows, target: TableRows) -> Iterator[Block]:
    for block in source.everything():
        yield _precision.convert(block, source.spec, target.spec, f"table {name!r}")


def _copied(value: Any) -> Any:
    return value.copy() if isinstance(value, Array | np.ndarray) else value


def _frozen_variable(variable: Any, precision: str) -> FrozenTable:
    value, metadata = variable.get_value(), variable.get_metadata()
    if value.ndim != 2:
        raise ValueError(
            f"a table has the shape {value.shape}. Quantize stacked models one by one."
        )
    own = {"tables": metadata["tables"]} if "tables" in metadata else {}
    return FrozenTable(_unfilled(value, precision), **own)


def _unfilled(table: Any, precision: str) -> Any:
    """The table's shape and place at another precision. A traced one is converted at once."""
    stored, layout = stored_array(table), table._layout if is_sharded(table) else None
    array, codec = array_of(stored), Spec(0, stored.shape[1], precision).codec
    count = size_of(layout.mesh, layout.columns) if layout else 1
    part = codec and Codec(codec.bits, codec.width // count)
    if is_traced(array):
        new = as_floats(stored)
        new = _codecs.cut_columns(_codecs.encode(new, codec), codec, count) if codec else new
        new = new if codec else new.astype(precision)
    else:
        sharding = sharding_of(array)
        if codec and not layout and isinstance(sharding, jax.sharding.NamedSharding):
            rows = jax.sharding.PartitionSpec(*sharding.spec[:1])
            sharding = sharding.update(spec=rows)  # JAX would cut a row's bytes anywhere.
        width, dtype = (count * part.row_bytes, "uint8") if part else (stored.shape[1], precision)
        new = jax.ShapeDtypeStruct((stored.shape[0], width), jnp.dtype(dtype), sharding=sharding)
    new = QuantizedTable.tree_unflatten(part, [new]) if part else new
    return table._with(new) if layout else new
