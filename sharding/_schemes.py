"""The ways in which a table can be cut."""

import dataclasses
import math
import operator
from typing import Any, Literal, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jembed._pickled import pickled

Axes = tuple[str, ...]
Axis = str | Axes
Exchange = Literal["gather", "all_to_all"]

DEFAULT_SLACK = 1.5


@pickled
class Transport(NamedTuple):
    """How rows and their gradients travel; see `RowWise`."""

    exchange: Exchange | None = None
    slack: float = DEFAULT_SLACK
    wire_dtype: np.dtype | None = None

    def narrowed(self, dtype: np.dtype) -> np.dtype:
        """The dtype in which values of `dtype` travel."""
        wanted = self.wire_dtype
        return dtype if wanted is None or wanted.itemsize >= dtype.itemsize else wanted

    def bucket_size(self, num_ids: int, num_owners: int) -> int:
        """How many rows a device can send to each owner in one round."""
        return min(max(int(self.slack * num_ids) // num_owners, 1), num_ids)


class Scheme:
    """What all the schemes have."""

    def __post_init__(self) -> None:
        axes = row_axes(self) + column_axes(self)
        if len(set(axes)) < len(axes):
            raise ValueError(f"{self} names an axis twice. Use each mesh axis once.")
        exchange, slack, wire_dtype = transport_of(self)
        if exchange not in ("gather", "all_to_all", None):
            raise ValueError(f"exchange is {exchange!r}. Use 'gather', 'all_to_all' or None.")
        if not 0 < slack < math.inf:
            raise ValueError(f"slack is {slack!r}, but must be a positive number.")
        if wire_dtype is not None and not jnp.issubdtype(wire_dtype, jnp.floating):
            raise TypeError(f"wire_dtype must be a float type, not {wire_dtype}.")

    def __repr__(self) -> str:
        given = [
            f"{field.name}=" * (field.kw_only is True) + _show(getattr(self, field.name))
            for field in dataclasses.fields(self)  # type: ignore[arg-type]
            if getattr(self, field.name) != field.default
        ]
        return f"{type(self).__name__}({', '.join(given)})"


def row_axes(scheme: Scheme) -> Axes:
    if isinstance(scheme, Grid):
        return _as_axes(scheme.row_axis)
    return _as_axes(scheme.axis) if isinstance(scheme, RowWise | TableWise) else ()


def column_axes(scheme: Scheme) -> Axes:
    if isinstance(scheme, Grid):
        return _as_axes(scheme.column_axis)
    return _as_axes(scheme.axis) if isinstance(scheme, ColumnWise) else ()


def transport_of(scheme: Scheme) -> Transport:
    wire_dtype = getattr(scheme, "wire_dtype", None)
    return Transport(
        getattr(scheme, "exchange", None),
        getattr(scheme, "slack", DEFAULT_SLACK),
        None if wire_dtype is None else np.dtype(wire_dtype),
    )


def for_cache(scheme: Any) -> Any:
    """Partial sums would depend on which slots the rows happen to have, so the rows are fetched."""
    has_choice = isinstance(scheme, RowWise | Grid)
    return dataclasses.replace(scheme, exchange="all_to_all") if has_choice else scheme


def _show(value: Any) -> str:
    return np.dtype(value).name if isinstance(value, type | np.dtype) else repr(value)


def _as_axes(axis: Any) -> Axes:
    axes = axis if isinstance(axis, tuple) else (axis,)
    if not axes or not all(isinstance(name, str) for name in axes):
        raise TypeError(f"the axis is {axis!r}, but must be a mesh axis's name or a tuple of them.")
    return axes


@dataclasses.dataclass(frozen=True, repr=False)
class Replicated(Scheme):
    """Keeps a copy of the whole table on every device of the mesh. It suits small tables.

    Gradients are exchanged in sparse or in dense form, whichever is smaller. A `Placement` with a
    mesh and no `sharding` implies this scheme.

    Examples:
        >>> import jembed, jax, numpy as np
        >>> from flax import nnx
        >>> mesh = jax.make_mesh((jax.device_count(),), ("x",))
        >>> placement = jembed.Placement(mesh, sharding=jembed.sharding.Replicated())
        >>> rows = np.array([[1.0, 2.0], [3.0, 4.0], [5.0, 6.0]])
        >>> embed = jembed.Embed(3, 2, embedding_init=rows, placement=placement, rngs=nnx.Rngs(0))
        >>> embed.embedding.sharding.is_fully_replicated
        True
    """


@dataclasses.dataclass(frozen=True, repr=False)
class RowWise(Scheme):
    """Shards a table by rows: each device along an axis of the mesh holds some of them.

    It suits any table, and a module's number of rows need not divide among the devices. Along the
    mesh's other axes, the table is replicated.

    Args:
        axis: The name of a mesh axis, or a tuple of names.
        contiguous: Whether to give each device a block of consecutive rows, which suits tied output
            weights. By default the rows are assigned round-robin, which spreads the hot ids when
            ids are sorted by frequency.
        exchange: How lookups and gradients cross devices. "gather" all-gathers the ids, and each
            device returns its partial sum of each bag. "all_to_all" sends each distinct id to its
            owner alone, which returns the row. By default each lookup and each gradient takes the
            one that moves fewer bytes. An offloaded table always takes "all_to_all", whose sums do
            not depend on the state of its cache.
        slack: One round of "all_to_all" has room for this many times a device's ids. What does not
            fit goes in further rounds, so no id is dropped. Lower it if most ids are repeats.
        wire_dtype: The float dtype in which rows and gradients travel between devices.
            `jnp.bfloat16` halves the bytes of float32 rows, and rounds them. By default they are
            not cast.

    Raises:
        ValueError: If an axis is named twice, `exchange` is unknown, or `slack` is not positive.
        TypeError: If an axis is not a name or a tuple of names, or `wire_dtype` is not a float
            type.

    Examples:
        >>> import jembed, jax, numpy as np
        >>> from flax import nnx
        >>> mesh = jax.make_mesh((jax.device_count(),), ("x",))
        >>> placement = jembed.Placement(mesh, sharding=jembed.sharding.RowWise("x"))
        >>> rows = np.array([[1.0, 2.0], [3.0, 4.0], [5.0, 6.0]])
        >>> embed = jembed.Embed(3, 2, embedding_init=rows, placement=placement, rngs=nnx.Rngs(0))
        >>> embed([2, 0]).tolist()
        [[5.0, 6.0], [1.0, 2.0]]
    """

    axis: Axis
    _: dataclasses.KW_ONLY
    contiguous: bool = False
    exchange: Exchange | None = None
    slack: float = DEFAULT_SLACK
    wire_dtype: DTypeLike | None = None


@dataclasses.dataclass(frozen=True, repr=False)
class ColumnWise(Scheme):
    """Shards a table by columns: each device along an axis holds an equal part of every row.

    It suits wide rows with long bags. The table's width must divide among the devices. Along the
    mesh's other axes, the table is replicated.

    Args:
        axis: The name of a mesh axis, or a tuple of names.
        wire_dtype: The float dtype in which rows and gradients travel between devices.
            `jnp.bfloat16` halves the bytes of float32 rows, and rounds them. By default they are
            not cast.

    Raises:
        ValueError: If an axis is named twice.
        TypeError: If an axis is not a name or a tuple of names, or `wire_dtype` is not a float
            type.

    Examples:
        >>> import jembed, jax, numpy as np
        >>> from flax import nnx
        >>> mesh = jax.make_mesh((jax.device_count(),), ("x",))
        >>> placement = jembed.Placement(mesh, sharding=jembed.sharding.ColumnWise("x"))
        >>> rows = np.ones((3, 8))
        >>> embed = jembed.Embed(3, 8, embedding_init=rows, placement=placement, rngs=nnx.Rngs(0))
        >>> tuple(embed.embedding.spec)
        (None, 'x')
    """

    axis: Axis
    _: dataclasses.KW_ONLY
    wire_dtype: DTypeLike | None = None


@dataclasses.dataclass(frozen=True, repr=False)
class Grid(Scheme):
    """Shards a table by rows along one axis of the mesh, and by columns along another.

    It suits wide rows with long bags, on more devices than the width divides among.

    Args:
        row_axis: The mesh axis, or the tuple of axes, along which the rows are sharded.
        column_axis: The mesh axis, or the tuple of axes, along which the columns are sharded. The
            table's width must divide among its devices.
        contiguous: Whether to give each device a block of consecutive rows, which suits tied output
            weights. By default the rows are assigned round-robin, which spreads the hot ids when
            ids are sorted by frequency.
        exchange: How lookups and gradients cross devices. "gather" all-gathers the ids, and each
            device returns its partial sum of each bag. "all_to_all" sends each distinct id to its
            owner alone, which returns the row. By default each lookup and each gradient takes the
            one that moves fewer bytes. An offloaded table always takes "all_to_all", whose sums do
            not depend on the state of its cache.
        slack: One round of "all_to_all" has room for this many times a device's ids. What does not
            fit goes in further rounds, so no id is dropped. Lower it if most ids are repeats.
        wire_dtype: The float dtype in which rows and gradients travel between devices.
            `jnp.bfloat16` halves the bytes of float32 rows, and rounds them. By default they are
            not cast.

    Raises:
        ValueError: If an axis is named twice, `exchange` is unknown, or `slack` is not positive.
        TypeError: If an axis is not a name or a tuple of names, or `wire_dtype` is not a float
            type.

    Examples:
        >>> import jembed, jax, numpy as np
        >>> from flax import nnx
        >>> mesh = jax.make_mesh((jax.device_count(), 1), ("x", "y"))
        >>> placement = jembed.Placement(mesh, sharding=jembed.sharding.Grid("x", "y"))
        >>> rows = np.array([[1.0, 2.0], [3.0, 4.0], [5.0, 6.0]])
        >>> embed = jembed.Embed(3, 2, embedding_init=rows, placement=placement, rngs=nnx.Rngs(0))
        >>> tuple(embed.embedding.spec)
        ('x', 'y')
    """

    row_axis: Axis
    column_axis: Axis
    _: dataclasses.KW_ONLY
    contiguous: bool = False
    exchange: Exchange | None = None
    slack: float = DEFAULT_SLACK
    wire_dtype: DTypeLike | None = None


@dataclasses.dataclass(frozen=True, repr=False)
class TableWise(Scheme):
    """Puts a whole table of a collection on one device along an axis of the mesh.

    Every device along the axis holds as many rows of a width as the fullest one, so spread such
    tables evenly.

    Args:
        axis: The name of a mesh axis, or a tuple of names.
        index: The position along `axis` of the device that holds the table.
        wire_dtype: The float dtype in which rows and gradients travel between devices.
            `jnp.bfloat16` halves the bytes of float32 rows, and rounds them. By default they are
            not cast.

    Raises:
        ValueError: If an axis is named twice.
        TypeError: If an axis is not a name or a tuple of names, `index` is not an integer, or
            `wire_dtype` is not a float type.

    Examples:
        >>> import jembed, jax, numpy as np
        >>> from flax import nnx
        >>> mesh = jax.make_mesh((jax.device_count(),), ("x",))
        >>> placement = jembed.Placement(mesh, sharding=jembed.sharding.TableWise("x", 0))
        >>> tables = {"item": jembed.Table(3, 2, embedding_init=np.eye(3, 2), placement=placement)}
        >>> collection = jembed.EmbeddingCollection(tables, rngs=nnx.Rngs(0))
        >>> collection.tables["item"].read([1]).tolist()
        [[0.0, 1.0]]
    """

    axis: Axis
    index: int
    _: dataclasses.KW_ONLY
    wire_dtype: DTypeLike | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "index", operator.index(self.index))
