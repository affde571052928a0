"""The NNX modules of one table."""

from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any, get_args

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.typing import DTypeLike

from jembed import _lookups, _single_table
from jembed._bags import Bags, Numbers
from jembed._first_values import default_initializer
from jembed._kernel_types import OutOfRange, Window
from jembed._lookups import Mode
from jembed._pinned import pin_table
from jembed._placement import Placement, implementation_for, offload_of
from jembed._row_access import Location, RowAccess
from jembed._slots import Slots, carried_rows, guarded, ids_for, is_for_evaluation
from jembed._split_keys import KeyIndex, served_ids
from jembed._table import Table
from jembed._table_param import FrozenTable, TableParam, new_param, offloaded_of, refuse_offloaded
from jembed.offload._table import new_cache

_NO_METADATA: Mapping[str, Any] = MappingProxyType({})


class _TableModule(RowAccess, nnx.Module):
    _key_indices: Mapping[int, KeyIndex] = MappingProxyType({})
    """A frozen virtual table has one, under 0."""

    def __init__(
        self, table: Table, name: str | None, metadata: Mapping[str, Any], rngs: nnx.Rngs
    ) -> None:
        table_name = _single_table.name_of(type(self), table, name)
        if offload_of(table.placement) is None:
            first = _single_table.first_value(table, rngs.params(), table_name)
            self.embedding = pin_table(new_param(first, **metadata), table.placement, table_name)
        else:
            self.embedding = new_cache(table, rngs.params(), name, table_name, **metadata)
        self.num_embeddings = table.num_embeddings
        self.features = table.features
        self.dtype = table.dtype or self.embedding.dtype
        self.param_dtype = table.param_dtype
        self.padding_id = table.padding_id
        self.out_of_range = table.out_of_range
        self.placement = table.placement
        self.name = name

    def _table_and_ids(self, inputs: Any) -> tuple[Any, Any]:
        ids = self._ids_of(inputs)
        table = self.embedding.get_value() if (rows := carried_rows(inputs)) is None else rows
        return guarded(table, is_for_evaluation(inputs)), ids

    def _parameter(self) -> TableParam:
        return self.embedding

    def _key_index(self) -> KeyIndex | None:
        return self._key_indices.get(0)

    def _ids_of(self, inputs: Any) -> Any:
        if isinstance(self.embedding, FrozenTable):
            inputs = served_ids(self._key_index(), inputs)
        return ids_for(offloaded_of(self.embedding), inputs)

    def _location(self) -> Location:
        policy = _single_table.policy_of(self, _lookups.as_table(self.embedding.get_value()))
        window = Window(0, policy.num_rows)
        return Location(self.embedding, window, policy, implementation_for(self.placement))


class Embed(_TableModule):
    """Looks up one row for each id. It takes the place of `nnx.Embed`.

    Args:
        num_embeddings: how many rows the table has. None makes an offloaded table virtual: it
            takes any 64-bit key.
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
        num_embeddings: int | None,
        features: int,
        *,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        embedding_init: Any = default_initializer,
        padding_id: int | None = None,
        out_of_range: OutOfRange = "warn",
        placement: Placement | None = None,
        name: str | None = None,
        promote_dtype: Callable | None = None,
        embedding_metadata: Mapping[str, Any] = _NO_METADATA,
        rngs: nnx.Rngs,
    ) -> None:
        table = Table(
            num_embeddings, features, dtype=dtype, param_dtype=param_dtype,
            embedding_init=embedding_init, padding_id=padding_id, out_of_range=out_of_range,
            placement=placement,
        )  # fmt: skip
        super().__init__(table, name, embedding_metadata, rngs)
        self.promote_dtype = promote_dtype

    def __call__(self, inputs: Bags | Slots | Numbers, out_sharding: Any = None) -> Array:
        """The rows of integer `inputs`, as [*inputs.shape, features]; see `jembed.embedding`."""
        rows = _single_table.embed(self, *self._table_and_ids(inputs), self.promote_dtype)
        return rows if out_sharding is None else jax.sharding.reshard(rows, out_sharding)

    def attend(self, query: Array, out_sharding: Any = None) -> Array:
        """The product of `query` with every row, for tied output weights.

        This reads the whole table, so its gradient is dense.
        """
        refuse_offloaded(self.embedding, "attend. Look up a sample of candidates instead")
        self._refuse_keyed("attend")
        table = self.embedding.get_value()
        return _single_table.attend(self, table, query, self.promote_dtype, out_sharding)


class EmbeddingBag(_TableModule):
    """Looks up each bag's rows and reduces them to one.

    Args:
        mode: "sum", "mean", "sqrtn" or "max", as in `jembed.embedding_bag`.

    The other arguments are those of `Embed`.
    """

    def __init__(
        self,
        num_embeddings: int | None,
        features: int,
        *,
        mode: Mode = "sum",
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        embedding_init: Any = default_initializer,
        padding_id: int | None = None,
        out_of_range: OutOfRange = "warn",
        placement: Placement | None = None,
        name: str | None = None,
        embedding_metadata: Mapping[str, Any] = _NO_METADATA,
        rngs: nnx.Rngs,
    ) -> None:
        _lookups.check_choice("mode", mode, get_args(Mode))
        table = Table(
            num_embeddings, features, dtype=dtype, param_dtype=param_dtype,
            embedding_init=embedding_init, padding_id=padding_id, out_of_range=out_of_range,
            placement=placement,
        )  # fmt: skip
        super().__init__(table, name, embedding_metadata, rngs)
        self.mode = mode

    def __call__(self, bags: Bags | Slots | Numbers, weights: Numbers | None = None) -> Array:
        """One row for each of the `Bags`, or for each row of an array of ids with its `weights`."""
        return _single_table.embed_bags(self, *self._table_and_ids(bags), weights, self.mode)
