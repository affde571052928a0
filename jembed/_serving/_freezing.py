"""`quantize` and `for_serving`: copies of a model whose tables nothing trains."""

import collections
import contextlib
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jax.sharding import NamedSharding, PartitionSpec

from jembed._blocks import _precision, _unfilled
from jembed._blocks._digests import Tally
from jembed._blocks._table_rows import ROWS, Block, Spec, TableRows
from jembed._core._inputs import is_tracing
from jembed._core._values import is_table_value, value_of
from jembed._kinds._kind import TableKind, kind_of
from jembed._nn._table_names import named_leaves, named_variables
from jembed._serving._precisions import Precisions, as_precision, precisions_of
from jembed._tables._leaves import Leaf, describe_leaves
from jembed._tables._owners import TableOwner, dotted, find_owners, find_tables
from jembed._tables._placement import Placement, device_for, mesh_for, offload_of, scheme_of
from jembed._tables._readers import guard
from jembed._tables._table_param import FrozenTable, TableParam, windows_of
from jembed.sharding._mapping import to_host
from jembed.storage import _origins
from jembed.storage._inventory import Inventory, take_inventory
from jembed.storage._origins import Origin


def quantize(model_or_array: Any, dtype: Any = "int8") -> Any:
    """Copies a model or a table, with its tables at a lower precision that takes less memory.

    The tables are converted block by block, and are no longer trained. Lookups decode rows as they
    read them. The tables keep the dtype of their results and their placement, but all their rows
    are then in the device's memory.

    Args:
        model_or_array: An NNX module, which may come from `nnx.eval_shape`, or Linen's parameters,
            or one table, which may be a memory map.
        dtype: "int8" or "int4", which store a scale and a bias for each row; "float8", which
            stores a scale for each 32 columns; or "bfloat16", "float16" or "float32". Or a mapping
            of those by table, such as `{"item": "int4", ...: "int8"}`. A key is a table's module,
            its name or its path, and `...` stands for all the others. A table that has `None`, or
            no entry, keeps its precision.

    Returns:
        A copy of the module or the parameters. For one table, a `QuantizedTable` if `dtype` is
        "int8", "int4" or "float8", and otherwise an array.

    Raises:
        ValueError: If `dtype` is unknown or names an unknown table, there is no table, the
            precision cannot hold a row, such as one with a NaN, or tables that a Linen collection
            stacks would get different precisions.

    Examples:
        >>> import jembed, numpy as np
        >>> from flax import nnx
        >>> rows = np.array([[1.0, 2.0], [3.0, 4.0], [5.0, 6.0]])
        >>> embed = jembed.Embed(3, 2, embedding_init=rows, rngs=nnx.Rngs(0))
        >>> small = jembed.quantize(embed, "int8")
        >>> small([2, 0]).round(2).tolist()
        [[5.0, 6.0], [1.0, 2.0]]
    """
    dtype = dtype if isinstance(dtype, Mapping) else as_precision(dtype)
    if isinstance(model_or_array, nnx.Module):
        return _frozen_model(model_or_array, dtype)
    if hasattr(model_or_array, "shape"):
        return _frozen_value(model_or_array, as_precision(dtype))
    leaves = describe_leaves(model_or_array)
    if not (tables := named_leaves(leaves, dtype)):
        raise ValueError(
            f"this {type(model_or_array).__name__} has no table. Pass a model, the parameters of"
            " Linen modules, or an array."
        )
    precisions = precisions_of(tables, dtype)
    return jax.tree.structure(model_or_array, is_leaf=is_table_value).unflatten(
        _frozen_leaf(leaf, precisions.get(leaf.path, [None])) for leaf in leaves
    )


def _frozen_leaf(leaf: Leaf, precisions: Sequence[str | None]) -> Any:
    if len(set(precisions)) > 1:
        raise ValueError(
            f"the tables {[*leaf.windows]} share the parameter {dotted(leaf.path)!r}, and so one"
            " precision. Put them in separate Linen modules."
        )
    if precisions[0] is None:
        return jax.tree.map(_copied, leaf.array)
    return _frozen_value(leaf.array, precisions[0])


def for_serving(model: Any, *, dtype: Any = None, placement: Placement | None = None) -> Any:
    """Makes a frozen copy of a model that holds only arrays, so that `jax.export` accepts it.

    The copy is in evaluation mode. Sharded and offloaded tables are gathered, so they must fit
    where `placement` puts them, and nothing trains them any more. A table that was offloaded takes
    `Keys`, or `SplitKeys` under `jit`, and a virtual one treats an unknown key as padding.
    `out_of_range="error"` becomes "warn", which an exported program takes as "skip".

    Args:
        model: An NNX module, which may come from `nnx.eval_shape`.
        dtype: The precision of the tables: "int8", "int4", "float8", "bfloat16", "float16" or
            "float32", or a mapping of those by table, as in `quantize`. By default, each table
            keeps its own.
        placement: The `Placement` of all the tables. By default, they are on the default device.

    Returns:
        The copy. The original is not changed.

    Raises:
        TypeError: If `model` is not an NNX module, or is traced.
        ValueError: If the model has none of jembed's tables, `placement` offloads, `dtype` is
            unknown, or the precision cannot hold a row.

    Examples:
        >>> import jembed
        >>> from flax import nnx
        >>> placement = jembed.Placement(memory=jembed.Offload("dram", cache_rows=8))
        >>> embed = jembed.Embed(None, 2, placement=placement, rngs=nnx.Rngs(0))
        >>> embed.write([2**60], [[1.0, 2.0]])
        >>> served = jembed.for_serving(embed)
        >>> served(jembed.Keys([2**60, 7])).tolist()
        [[1.0, 2.0], [0.0, 0.0]]
    """
    if not isinstance(model, nnx.Module):
        raise TypeError(f"model is a {type(model).__name__}, but must be an NNX module.")
    if is_tracing(nnx.state(model)):
        raise TypeError("for_serving cannot be traced. Give it the result of nnx.eval_shape.")
    if offload_of(placement) is not None:
        raise ValueError("a model for serving has no store, so its placement cannot offload.")
    copy = _frozen_model(model, dtype, _Move(placement))
    copy.eval()
    guard(nnx.to_flat_state(nnx.state(copy)).leaves)
    return copy


def unfilled_copy(model: Any, dtype: Any) -> Any:
    """What `for_serving(model, dtype=dtype)` returns, but its tables have no values."""
    copy = _without_rows(model, dtype, _Move(None))[0]
    copy.eval()
    return copy


@dataclasses.dataclass(frozen=True)
class _Move:
    placement: Placement | None

    def context(self) -> Any:
        """In which new arrays do not lie on the mesh that the model was trained on."""
        is_alone = scheme_of(self.placement) is None
        return jax.set_mesh(None) if is_alone else contextlib.nullcontext()

    def array(self, value: Any) -> Any:
        """A copy of what is not a table, whole on each of the tables' devices."""
        if isinstance(value, jax.ShapeDtypeStruct):
            return jax.ShapeDtypeStruct(value.shape, value.dtype, weak_type=value.weak_type)
        if not isinstance(value, Array):
            return _copied(value)
        if jnp.issubdtype(value.dtype, jax.dtypes.prng_key):
            data = self.array(jax.random.key_data(value))
            with self.context():
                return jax.random.wrap_key_data(data, impl=jax.random.key_impl(value))
        if self.placement is not None and scheme_of(self.placement) is not None:
            where = NamedSharding(mesh_for(self.placement, "the model"), PartitionSpec())
        else:
            where = device_for(self.placement)
        on_host = to_host(value)
        with self.context():
            return jax.device_put(on_host, where)


def _frozen_value(table: Any, precision: str) -> Any:
    table = table.get_value() if isinstance(table, nnx.Variable) else table
    if len(table.shape) < 2 or 0 in table.shape or not jnp.issubdtype(table.dtype, jnp.floating):
        raise ValueError(
            f"the table is {table.dtype}{list(table.shape)}, not [rows, features] of floats."
        )
    if not isinstance(table, np.ndarray) or table.ndim > 2:
        return _frozen_model(nnx.Dict(table=FrozenTable(table)), precision).table.get_value()
    copy = nnx.Dict(table=FrozenTable(_unfilled.like(table, precision)))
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


def _frozen_model(model: Any, dtype: Any, move: _Move | None = None) -> Any:
    original = take_inventory(model)
    sources = original.tables
    if not sources:
        raise ValueError(
            "the model has none of jembed's tables. Use jembed.Embed in place of Flax's Embed."
        )
    origins = {name: each.origin() for name, each in _origins.standings_of(original).items()}
    passed = _origins.passed_by(original, origins.values())
    copy, inventory = _without_rows(model, dtype, move)
    targets, inherited = inventory.tables, {}
    for name, source in sources.items():
        if source.has_values:
            if source.spec.num_rows is None:
                targets[name].reserve(sum(block.ids.size for block in source.everything()))
            tally = Tally(source.spec.precision, targets[name].spec.precision)
            with contextlib.nullcontext() if move is None else move.context():
                targets[name].replace(_converted(name, source, targets[name], tally))
            origin = origins[name] or Origin()
            digests = origin.digests | {tally.source}
            inherited[name] = Origin(origin.saves, digests, passed, tally.stored.rows)
    _origins.record(inventory, inherited)
    return copy


def _without_rows(model: Any, dtype: Any, move: _Move | None) -> tuple[Any, Inventory]:
    precisions = precisions_of(named_variables(find_tables(model)), dtype)
    _unfill(copy := nnx.clone(model), precisions, move)
    inventory = take_inventory(copy)
    # The original's next step would take arrays that they shared.
    for leaf in inventory.arrays.values():
        leaf.set(_copied(leaf.get()) if move is None else move.array(leaf.get()))
    return copy, inventory


def _unfill(copy: Any, precisions: Precisions, move: _Move | None) -> None:
    """Replaces each of the tables with a frozen one that has no values."""
    owners = [owner for _, owner in find_owners(copy)]
    kinds = [kind_of(owner.variable) for owner in owners]
    by_variable = {id(found.variable): precisions[found.path] for found in find_tables(copy)}
    chosen = [by_variable[id(owner.variable)] for owner in owners]
    # These take their precision in their new place. Float8 may not fit the shards that they leave.
    moved = {id(owner.variable) for owner in owners if move is not None}
    frozen: dict[int, tuple[Any, FrozenTable]] = {}  # Modules may share a variable.
    for node in [node for _, node in nnx.iter_graph(copy) if isinstance(node, nnx.Pytree)]:
        for name, old in list(vars(node).items()):
            if isinstance(old, TableParam | FrozenTable):
                precision = None if id(old) in moved else _shared(by_variable[id(old)])
                pair = frozen.setdefault(id(old), (old, _frozen_variable(old, precision)))
                setattr(node, name, pair[1])
    for owner, kind, own in zip(owners, kinds, chosen, strict=True):
        _settle(owner, kind, move, _shared(own))
        if len(set(own)) > 1:
            _split(owner, own)


def _shared(precisions: Sequence[str | None]) -> str | None:
    return precisions[0] if len(set(precisions)) == 1 else None


def _split(owner: TableOwner, precisions: Sequence[str | None]) -> None:
    """The tables of one array have one precision, so each precision gets an array."""
    value, groups = owner.variable.get_raw_value(), collections.defaultdict(list)
    for number, precision in enumerate(precisions):
        groups[precision or value_of(value).precision].append(number)
    windows = list(windows_of(value.shape, owner.variable.get_metadata("tables")).values())
    values = [_unfilled.some_of(value, windows, own, name) for name, own in groups.items()]
    owner.split(list(groups.values()), values)


def _settle(owner: TableOwner, was: TableKind, move: _Move | None, precision: str | None) -> None:
    """Gives a table room for all its rows on its device, and moves it."""
    placement, policies = owner.placement, was.frozen_policies(owner)
    if move is not None:
        placement = move.placement
        policies = [  # An exported program has no Python to raise from.
            dataclasses.replace(policy, out_of_range="warn")
            if policy.out_of_range == "error"
            else policy
            for policy in policies
        ]
    elif placement is None or placement.memory in (None, "device"):
        return
    else:
        placement = dataclasses.replace(placement, memory=None, cache_rows=None)
    precision = precision or value_of(owner.variable.get_raw_value()).precision
    _unfilled.rebuild(owner, policies, precision, placement)


def _converted(name: str, source: TableRows, target: TableRows, tally: Tally) -> Iterator[Block]:
    for block in source.everything():
        converted = _precision.convert(block, source.spec, target.spec, f"table {name!r}")
        tally.add(block, converted)
        yield converted


def _copied(value: Any) -> Any:
    return value.copy() if isinstance(value, Array | np.ndarray) else value


def _frozen_variable(variable: Any, precision: str | None) -> FrozenTable:
    value, metadata = variable.get_raw_value(), variable.get_metadata()
    own = {"tables": metadata["tables"]} if "tables" in metadata else {}
    return FrozenTable(_unfilled.like(value, precision or value_of(value).precision), **own)
