"""The NNX modules of one table."""

import dataclasses
import operator
from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any, get_args

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.typing import DTypeLike

from jembed import _lookups
from jembed._bags import Bags, Numbers
from jembed._first_values import DEFAULT_INITIALIZER, Part, make_array
from jembed._kernel_types import IdPolicy, OutOfRange, Window
from jembed._lookups import Mode
from jembed._placement import Placement, device_for, implementation_for
from jembed._row_access import Location, RowAccess
from jembed._table_param import TableParam

_NO_METADATA: Mapping[str, Any] = MappingProxyType({})


def check_table(num_embeddings: int, features: int, *dtypes: DTypeLike | None) -> None:
    for name, size in (("num_embeddings", num_embeddings), ("features", features)):
        if not hasattr(size, "__index__") or size < 1:
            raise ValueError(f"{name} is {size!r}, but must be an integer, 1 or more.")
    for dtype in dtypes:
        if dtype is not None and not jnp.issubdtype(dtype, jnp.floating):
            raise TypeError(f"a table's dtypes must be float types, not {jnp.dtype(dtype)}.")


def embed(
    table: Array,
    ids: Numbers,
    policy: IdPolicy,
    dtype: DTypeLike | None,
    placement: Placement | None,
    promote_dtype: Callable | None,
) -> Array:
    """`Embed.__call__`. Flax casts the table; casting the rows gives the same for much less."""
    implementation = implementation_for(placement)
    if promote_dtype is None:
        return _lookups.look_up(table, ids, policy, dtype, implementation)
    rows = _lookups.look_up(table, ids, policy, None, implementation)
    return promote_dtype((rows,), dtype=dtype, inexact=False)[0]


class _TableModule(RowAccess, nnx.Module):
    def _make_table(
        self,
        num_embeddings: int,
        features: int,
        dtype: DTypeLike | None,
        param_dtype: DTypeLike,
        embedding_init: Any,
        padding_id: int | None,
        out_of_range: OutOfRange,
        placement: Placement | None,
        name: str | None,
        rngs: nnx.Rngs,
        metadata: Mapping[str, Any],
    ) -> None:
        check_table(num_embeddings, features, dtype, param_dtype)
        self.num_embeddings = operator.index(num_embeddings)
        self.features = operator.index(features)
        self.padding_id = _lookups.id_policy(
            self.num_embeddings, padding_id, out_of_range, name
        ).padding_id
        self.out_of_range = out_of_range
        self.placement = placement
        self.name = name
        part = Part(self.num_embeddings, embedding_init, rngs.params())
        values = make_array([part], self.features, param_dtype, device_for(placement))
        self.embedding = TableParam(values, **metadata)
        self.dtype = dtype or values.dtype
        self.param_dtype = param_dtype

    def _table(self) -> tuple[Array, IdPolicy]:
        table = _lookups.as_table(self.embedding[...])
        policy = _lookups.id_policy(table.shape[0], self.padding_id, self.out_of_range, self.name)
        if self.name is None:
            sizes = f"{self.num_embeddings}, {self.features}"
            policy = dataclasses.replace(
                policy, table_name=f"the table of {type(self).__name__}({sizes})"
            )
        return table, policy

    def _location(self) -> Location:
        table, policy = self._table()
        window = Window(0, table.shape[0])
        return Location(self.embedding, window, policy, implementation_for(self.placement))


class Embed(_TableModule):
    """Looks up one row for each id. It takes the place of `nnx.Embed`.

    Args:
        num_embeddings: how many rows the table has.
        features: how wide a row is.
        dtype: of the result; the table's by default.
        param_dtype: of the table: float32, bfloat16 or float16.
        embedding_init: an initializer, or the first values as an array or a memmap.
        padding_id, out_of_range, name: as in `jembed.embedding`.
        placement: where the table lives.
        promote_dtype, embedding_metadata, rngs: as in `nnx.Embed`.

    Attributes:
        embedding: the table, a `TableParam` of [num_embeddings, features].
    """

    def __init__(
        self,
        num_embeddings: int,
        features: int,
        *,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        embedding_init: Any = DEFAULT_INITIALIZER,
        padding_id: int | None = None,
        out_of_range: OutOfRange = "warn",
        placement: Placement | None = None,
        name: str | None = None,
        promote_dtype: Callable | None = None,
        embedding_metadata: Mapping[str, Any] = _NO_METADATA,
        rngs: nnx.Rngs,
    ) -> None:
        self._make_table(
            num_embeddings, features, dtype, param_dtype, embedding_init, padding_id,
            out_of_range, placement, name, rngs, embedding_metadata,
        )  # fmt: skip
        self.promote_dtype = promote_dtype

    def __call__(self, inputs: Numbers, out_sharding: Any = None) -> Array:
        """The rows of integer `inputs`, as [*inputs.shape, features]."""
        table, policy = self._table()
        rows = embed(table, inputs, policy, self.dtype, self.placement, self.promote_dtype)
        return rows if out_sharding is None else jax.sharding.reshard(rows, out_sharding)

    def attend(self, query: Array, out_sharding: Any = None) -> Array:
        """The product of `query` with every row, for tied output weights.

        This reads the whole table, so its gradient is dense.
        """
        promote = self.promote_dtype or nnx.nn.dtypes.promote_dtype
        query, table = promote((query, self.embedding[...]), dtype=self.dtype)
        return jnp.dot(query, table.T, out_sharding=out_sharding)


class EmbeddingBag(_TableModule):
    """Looks up each bag's rows and reduces them to one.

    Args:
        mode: "sum", "mean", "sqrtn" or "max", as in `jembed.embedding_bag`.

    The other arguments are those of `Embed`.
    """

    def __init__(
        self,
        num_embeddings: int,
        features: int,
        *,
        mode: Mode = "sum",
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        embedding_init: Any = DEFAULT_INITIALIZER,
        padding_id: int | None = None,
        out_of_range: OutOfRange = "warn",
        placement: Placement | None = None,
        name: str | None = None,
        embedding_metadata: Mapping[str, Any] = _NO_METADATA,
        rngs: nnx.Rngs,
    ) -> None:
        _lookups.check_choice("mode", mode, get_args(Mode))
        self._make_table(
            num_embeddings, features, dtype, param_dtype, embedding_init, padding_id,
            out_of_range, placement, name, rngs, embedding_metadata,
        )  # fmt: skip
        self.mode = mode

    def __call__(self, bags: Bags | Numbers, weights: Numbers | None = None) -> Array:
        """One row for each of the `Bags`, or for each row of an array of ids with its `weights`."""
        table, policy = self._table()
        implementation = implementation_for(self.placement)
        return _lookups.look_up_bags(
            table, bags, weights, self.mode, policy, self.dtype, implementation
        )
