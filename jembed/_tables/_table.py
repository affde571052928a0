"""The description of one table of a collection."""

import dataclasses
import math
import numbers
import operator
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jembed._core._arguments import Mode, check_mode, id_policy
from jembed._core._kernel_types import NO_ROW, OutOfRange
from jembed._core._offload_options import BackendType
from jembed._kernels._implementations import platform_of
from jembed._tables._initial_values import default_initializer
from jembed._tables._placement import Placement, offload_of, scheme_of
from jembed.sharding._schemes import for_cache

_DEFAULT_CACHE_ROWS = 1 << 20
_DEFAULT_CACHE_BYTES = 256 << 20
_DEFAULT_WHOLE_BYTES = 1 << 30
"""On a CPU, a cache is in the same memory as a DRAM store, and a swap would gain nothing."""


@dataclasses.dataclass(frozen=True, eq=False)
class Table:
    """Describes one table of an `EmbeddingCollection`. It holds no rows itself.

    The arguments are kept as attributes.

    Args:
        num_embeddings: The number of rows. `None` makes an offloaded table virtual: it takes any
            64-bit key, and gives each key a row of its own.
        features: The width of a row.
        mode: How to pool a bag's rows: "sum", "mean", "sqrtn" or "max", as in `embedding_bag`.
            `None` gives one row for each id, without pooling.
        dtype: The float dtype of a lookup's result. Defaults to the table's.
        param_dtype: The dtype in which the table is stored: float32, bfloat16 or float16.
        embedding_init: An initializer `(key, shape, dtype) -> array`, or the initial values as an
            array or a memory map. Defaults to the initializer of `nnx.Embed`.
        padding_id: An id that gives zeros, is left out of bags and trains no row. It need not be a
            row of the table.
        out_of_range: What to do about an id that is neither a row nor the padding id. With "warn"
            and "skip", a traced id counts as padding, with and without a `BadIdWarning`. With
            "error", the compiled call fails. A concrete id raises an `IndexError`, unless this is
            "skip". Negative ids never wrap around.
        placement: A `Placement` that says where the table lives: its device, its sharding, and
            whether it is offloaded. Defaults to the memory of the default device.
        max_norm: A row with a larger Euclidean norm is scaled down to this whenever it is looked up
            or scored. The table itself is not changed.

    Raises:
        ValueError: If a size is not a positive integer, a choice is unknown, a virtual table is not
            offloaded, or a table that is not virtual has `admit_after` or `max_keys`.
        TypeError: If a dtype is not a float type, or `placement` is not a `Placement`.

    Examples:
        >>> import jembed, numpy as np
        >>> from flax import nnx
        >>> tables = {"word": jembed.Table(3, 2, mode=None)}
        >>> collection = jembed.EmbeddingCollection(tables, rngs=nnx.Rngs(0))
        >>> collection({"word": np.array([[0, 1, 2]])})["word"].shape
        (1, 3, 2)
    """

    num_embeddings: int | None
    features: int
    _: dataclasses.KW_ONLY
    mode: Mode | None = "sum"
    dtype: DTypeLike | None = None
    param_dtype: DTypeLike = jnp.float32
    embedding_init: Any = dataclasses.field(default=default_initializer, repr=False)
    padding_id: int | None = None
    out_of_range: OutOfRange = "warn"
    placement: Placement | None = None
    max_norm: float | None = None

    def __post_init__(self) -> None:
        for name in ("num_embeddings", "features"):
            size = getattr(self, name)
            if size is None and name == "num_embeddings":
                continue
            if not hasattr(size, "__index__") or size < 1:
                raise ValueError(f"{name} is {size!r}, but must be an integer, 1 or more.")
            object.__setattr__(self, name, operator.index(size))
        for dtype in (self.dtype, self.param_dtype):
            if dtype is not None and not jnp.issubdtype(dtype, jnp.floating):
                raise TypeError(f"a table's dtypes must be float types, not {jnp.dtype(dtype)}.")
        if self.placement is not None and not isinstance(self.placement, Placement):
            raise TypeError(f"placement is {self.placement!r}, but must be a jembed.Placement.")
        check_mode(self.mode)
        object.__setattr__(self, "max_norm", as_max_norm(self.max_norm))
        offload = offload_of(self.placement)
        if offload is None and self.num_embeddings is None:
            raise ValueError(
                "num_embeddings=None makes a virtual table, which needs a store for its keys."
                ' Give it one, as in placement=jembed.Placement(memory="dram").'
            )
        if offload and self.num_embeddings and (offload.admit_after > 1 or offload.max_keys):
            raise ValueError(
                f"{'max_keys' if offload.max_keys else 'admit_after'} is for virtual tables, since"
                " every key of any other has a row. Pass num_embeddings=None."
            )
        policy = id_policy(device_rows(self), self.padding_id, self.out_of_range, None)
        object.__setattr__(self, "padding_id", policy.padding_id)


def as_max_norm(max_norm: Any) -> float | None:
    if max_norm is None:
        return None
    if not isinstance(max_norm, numbers.Real) or not 0 < float(max_norm) < math.inf:
        raise ValueError(
            f"max_norm is {max_norm!r}, but must be a positive Python number, or None for no limit."
        )
    return float(max_norm)


def device_rows(table: Table) -> int:
    """How many rows its array has: all of them, or those of its cache."""
    if (offload := offload_of(table.placement)) is None:
        return table.num_embeddings  # type: ignore[return-value]
    fitting = _DEFAULT_CACHE_BYTES // (table.features * jnp.dtype(table.param_dtype).itemsize)
    rows = offload.cache_rows or max(1, min(_DEFAULT_CACHE_ROWS, fitting))
    return min(rows, table.num_embeddings or rows)


def holds_every_row(table: Table) -> bool:
    """Whether it is a DRAM table on one device whose cache has all its rows, so none is swapped."""
    placement, offload, size = table.placement, offload_of(table.placement), table.num_embeddings
    if placement is None or offload is None or size is None:
        return False
    if offload.backend is not BackendType.DRAM or scheme_of(placement) or jax.process_count() > 1:
        return False
    if size <= device_rows(table):
        return True
    is_small = size * table.features * jnp.dtype(table.param_dtype).itemsize <= _DEFAULT_WHOLE_BYTES
    return not offload.cache_rows and is_small and platform_of(placement.resolve().device) == "cpu"


def on_device(table: Table) -> Table:
    """The table itself, or the empty cache of an offloaded one, whose ids are slots."""
    if offload_of(table.placement) is None:
        return table
    assert table.placement is not None
    return dataclasses.replace(
        table,
        num_embeddings=table.num_embeddings if holds_every_row(table) else device_rows(table),
        embedding_init=jax.nn.initializers.zeros,
        padding_id=NO_ROW,
        placement=dataclasses.replace(
            table.placement,
            memory=None,
            cache_rows=None,
            sharding=for_cache(table.placement.sharding),
        ),
    )
