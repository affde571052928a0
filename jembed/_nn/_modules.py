"""The NNX modules of one table."""

import functools
from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, get_args

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.typing import DTypeLike

from jembed._core._arguments import Mode, check_choice
from jembed._core._kernel_types import IdPolicy, OutOfRange, Window
from jembed._ids._bags import Bags, Numbers
from jembed._ids._slots import Slots, carried_rows, is_for_evaluation, stop_gradient_if
from jembed._nn import _single_table
from jembed._nn._row_access import RowAccess
from jembed._ops import _lookups
from jembed._tables._first_values import default_initializer
from jembed._tables._handle import Location, NewVariable, TableHandle, handle_of, make_variable
from jembed._tables._key_index import KeyIndex
from jembed._tables._owners import TableOwner, dotted, owners_in, path_names
from jembed._tables._placement import Placement, implementation_for
from jembed._tables._table import Table

_NO_METADATA: Mapping[str, Any] = MappingProxyType({})


class _TableModule(RowAccess, nnx.Module):
    _key_indices: Mapping[int, KeyIndex] = MappingProxyType({})
    """A frozen virtual table has one, under 0."""

    def __init__(
        self, table: Table, name: str | None, metadata: Mapping[str, Any], rngs: nnx.Rngs
    ) -> None:
        table_name = _single_table.name_of(type(self), table, name)
        key = rngs.params()
        initial_value = functools.partial(_single_table.first_value, table, key, table_name)
        self.embedding = make_variable(
            NewVariable(table, key, name, table_name, initial_value, metadata)
        )
        self.num_embeddings = table.num_embeddings
        self.features = table.features
        self.dtype = table.dtype or self.embedding.dtype
        self.param_dtype = table.param_dtype
        self.padding_id = table.padding_id
        self.out_of_range = table.out_of_range
        self.placement = table.placement
        self.name = name

    def _table_and_ids(self, inputs: Any) -> tuple[Any, Any]:
        ids = self._handle().resolve_ids(inputs)
        table = self.embedding.get_value() if (rows := carried_rows(inputs)) is None else rows
        return stop_gradient_if(table, is_for_evaluation(inputs)), ids

    def _handle(self) -> TableHandle:
        return handle_of(self.embedding, self._key_indices.get(0), self._location)

    def _location(self) -> Location:
        policy = _single_table.policy_of(self, _lookups.as_table(self.embedding.get_value()))
        return Location(Window(0, policy.num_rows), policy, implementation_for(self.placement))


class _Owner(TableOwner):
    @property
    def variable(self) -> Any:
        return self.module.embedding

    @property
    def placement(self) -> Placement | None:
        return self.module.placement

    @property
    def key_index(self) -> KeyIndex | None:
        return self.module._key_indices.get(0)

    def set_key_index(self, index: KeyIndex) -> None:
        self.module._key_indices = nnx.data({0: index})

    @property
    def policies(self) -> list[IdPolicy]:
        module, num_rows = self.module, self.variable.get_raw_value().shape[0]
        name = _single_table.name_of(type(module), module, module.name)
        return [IdPolicy(num_rows, module.padding_id, module.out_of_range, name)]

    def describe(self, policies: Sequence[IdPolicy], placement: Placement | None) -> None:
        self.module.placement, self.module.out_of_range = placement, policies[0].out_of_range
        self.module.padding_id = policies[0].padding_id

    def input_names(self, module_path: tuple) -> list[str]:
        names = *path_names(module_path), *path_names(module_path[-1:]), self.module.name
        return list(filter(None, names))

    def names_in_pytorch(self, module_path: tuple) -> dict[str, str]:
        return {dotted(module_path) or "embedding": dotted((*module_path, "weight"))}


owners_in.register(_TableModule, lambda module: [_Owner(module)])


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
        table = self._handle().as_array("attend. Look up a sample of candidates instead")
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
        check_choice("mode", mode, get_args(Mode))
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
