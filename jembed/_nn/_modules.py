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
from jembed._core._kernel_types import IdPolicy, OutOfRange
from jembed._ids._bags import Bags, Numbers
from jembed._ids._slots import Slots, carried_rows, is_for_evaluation, stop_gradient_if
from jembed._kinds._kind import NewVariable, TableKind, kind_of, make_variable
from jembed._nn import _single_table
from jembed._nn._table_scoring import ScoredRows
from jembed._tables._initial_values import default_initializer
from jembed._tables._key_index import KeyIndex
from jembed._tables._layout import Location
from jembed._tables._owners import TableOwner, dotted, owners_in, path_names
from jembed._tables._placement import Placement
from jembed._tables._table import Table

_NO_METADATA: Mapping[str, Any] = MappingProxyType({})


class _TableModule(ScoredRows, nnx.Module):
    _key_indices: Mapping[int, KeyIndex] = MappingProxyType({})
    """A frozen virtual table has one, under 0."""
    max_norm: float | None = None
    """What a pickle from before this attribute has."""

    def __init__(
        self, table: Table, name: str | None, metadata: Mapping[str, Any], rngs: nnx.Rngs
    ) -> None:
        table_name = _single_table.name_of(type(self), table, name)
        key = rngs.params()
        initial_value = functools.partial(_single_table.initial_value, table, key, table_name)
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
        self.max_norm = table.max_norm

    def _table_and_ids(self, inputs: Any) -> tuple[Any, Any]:
        ids = self._kind().resolve_ids(inputs)
        table = self.embedding.get_value() if (rows := carried_rows(inputs)) is None else rows
        return stop_gradient_if(table, is_for_evaluation(inputs)), ids

    def _kind(self) -> TableKind:
        return kind_of(self.embedding, self._key_indices.get(0), self._location)

    def _product_dtype(self) -> DTypeLike | None:
        return self.dtype

    def _location(self) -> Location:
        return _single_table.location_of(self, self.embedding.get_value())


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
        module, num_rows = self.module, self.variable.get_raw_value().shape[-2]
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
    """An NNX module that looks up one row for each id. It takes the place of `nnx.Embed`.

    Its methods `read`, `write` and `iter_rows` reach the rows by id, wherever they are stored.
    `top_k` and the two softmax losses score queries against them.

    Args:
        num_embeddings: The number of rows. `None` makes an offloaded table virtual: it takes any
            64-bit key, and gives each key a row of its own.
        features: The width of a row.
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
        name: What errors and warnings call the table. It also stands for the table in an
            optimizer's `sparse` and in `Keys`, and names an offloaded table's store.
        promote_dtype: A function that casts a tuple of arrays to `dtype`, as in `nnx.Embed`. A
            lookup applies it to the rows that it has read, and not to the whole table.
        embedding_metadata: Metadata for the table's parameter, as in `nnx.Embed`.
        max_norm: A row with a larger Euclidean norm is scaled down to this whenever it is looked up
            or scored. The table itself is not changed.
        rngs: The `nnx.Rngs` whose `params` stream gives the key for `embedding_init`.

    Attributes:
        embedding: The table, a `TableParam` of shape `[num_embeddings, features]`. For an offloaded
            table, it is only the cache.

    Raises:
        ValueError: If a size is not a positive integer, a choice is unknown, `embedding_init` gives
            the wrong shape, a virtual table is not offloaded, or the placement cannot be met or
            does not fit the store that it names.
        TypeError: If a dtype is not a float type.
        StoreError: If an offloaded table's store cannot be opened.

    Examples:
        >>> import jembed
        >>> from flax import nnx
        >>> embed = jembed.Embed(3, 2, rngs=nnx.Rngs(0))
        >>> embed([2, 0]).shape, embed.embedding.shape
        ((2, 2), (3, 2))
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
        max_norm: float | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        table = Table(
            num_embeddings, features, dtype=dtype, param_dtype=param_dtype,
            embedding_init=embedding_init, padding_id=padding_id, out_of_range=out_of_range,
            placement=placement, max_norm=max_norm,
        )  # fmt: skip
        super().__init__(table, name, embedding_metadata, rngs)
        self.promote_dtype = promote_dtype

    def __call__(self, inputs: Bags | Slots | Numbers, out_sharding: Any = None) -> Array:
        """Looks up one row for each id, as `jembed.embedding` does.

        Args:
            inputs: Integers of any shape, or `Bags`. An offloaded table takes the `Slots` that
                `prefetch` yields, and its frozen copy takes `Keys` or `SplitKeys`.
            out_sharding: The sharding to give the result, as for `jax.sharding.reshard`.

        Returns:
            Array of shape `[*inputs.shape, features]`, or `[capacity, features]` for `Bags`.

        Raises:
            IndexError: If a concrete id is out of range, unless `out_of_range` is "skip".
            TypeError: If the ids are not integers, or an offloaded table gets anything but `Slots`.
            ValueError: If the `Slots` are another table's, or have expired.

        Examples:
            >>> import jembed, numpy as np
            >>> from flax import nnx
            >>> rows = np.array([[1.0, 2.0], [3.0, 4.0], [5.0, 6.0]])
            >>> embed = jembed.Embed(3, 2, embedding_init=rows, rngs=nnx.Rngs(0))
            >>> embed([2, 0]).tolist()
            [[5.0, 6.0], [1.0, 2.0]]
        """
        with self._looking_up():
            rows = _single_table.embed(self, *self._table_and_ids(inputs), self.promote_dtype)
        return rows if out_sharding is None else jax.sharding.reshard(rows, out_sharding)

    def attend(self, query: Array, out_sharding: Any = None) -> Array:
        """Multiplies a query with every row of the table, for tied output weights.

        This reads the whole table, so the table's gradient is dense. `top_k` and
        `softmax_cross_entropy` use these products without holding them all.

        Args:
            query: Array of shape `[..., features]`.
            out_sharding: The sharding to give the result.

        Returns:
            The dot products, of shape `[..., num_embeddings]`.

        Raises:
            TypeError: If the table is offloaded, or is a frozen virtual table.

        Examples:
            >>> import jembed, jax.numpy as jnp, numpy as np
            >>> from flax import nnx
            >>> rows = np.array([[1.0, 2.0], [3.0, 4.0], [5.0, 6.0]])
            >>> embed = jembed.Embed(3, 2, embedding_init=rows, rngs=nnx.Rngs(0))
            >>> embed.attend(jnp.array([1.0, 1.0])).tolist()
            [3.0, 7.0, 11.0]
        """
        table = self._kind().as_array("attend. Use top_k or sampled_softmax_cross_entropy")
        return _single_table.attend(self, table, query, self.promote_dtype, out_sharding)


class EmbeddingBag(_TableModule):
    """An NNX module that looks up the rows of each bag of ids, and pools them into one row.

    It has the same methods for its rows as `Embed`, such as `read`, `write` and `top_k`.

    Args:
        num_embeddings: The number of rows. `None` makes an offloaded table virtual: it takes any
            64-bit key, and gives each key a row of its own.
        features: The width of a row.
        mode: How to pool a bag's rows `x` with their weights `w`. "sum" is `sum(w * x)`, "mean"
            divides that by `sum(w)`, "sqrtn" divides it by `sqrt(sum(w**2))`, and "max" takes the
            largest `w * x` in each column.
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
        name: What errors and warnings call the table. It also stands for the table in an
            optimizer's `sparse` and in `Keys`, and names an offloaded table's store.
        embedding_metadata: Metadata for the table's parameter, as in `nnx.Embed`.
        max_norm: A row with a larger Euclidean norm is scaled down to this whenever it is looked up
            or scored. The table itself is not changed.
        rngs: The `nnx.Rngs` whose `params` stream gives the key for `embedding_init`.

    Attributes:
        embedding: The table, a `TableParam` of shape `[num_embeddings, features]`. For an offloaded
            table, it is only the cache.

    Raises:
        ValueError: If a size is not a positive integer, a choice is unknown, `embedding_init` gives
            the wrong shape, a virtual table is not offloaded, or the placement cannot be met or
            does not fit the store that it names.
        TypeError: If a dtype is not a float type.
        StoreError: If an offloaded table's store cannot be opened.

    Examples:
        >>> import jembed
        >>> from flax import nnx
        >>> history = jembed.EmbeddingBag(3, 2, mode="mean", rngs=nnx.Rngs(0))
        >>> history(jembed.Bags.from_lists([[0, 1], [], [2]])).shape
        (3, 2)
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
        max_norm: float | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        check_choice("mode", mode, get_args(Mode))
        table = Table(
            num_embeddings, features, dtype=dtype, param_dtype=param_dtype,
            embedding_init=embedding_init, padding_id=padding_id, out_of_range=out_of_range,
            placement=placement, max_norm=max_norm,
        )  # fmt: skip
        super().__init__(table, name, embedding_metadata, rngs)
        self.mode = mode

    def __call__(self, bags: Bags | Slots | Numbers, weights: Numbers | None = None) -> Array:
        """Pools the rows of each bag, as `jembed.embedding_bag` does.

        Args:
            bags: `Bags`, or an integer array of shape `[..., length]` with a bag along its last
                axis. An offloaded table takes the `Slots` that `prefetch` yields, and its frozen
                copy takes `Keys` or `SplitKeys`.
            weights: One weight for each id of an array. `Bags` carry their own.

        Returns:
            Array of shape `[num_bags, features]` for `Bags`, and `[..., features]` for an array. An
            empty bag gives zeros.

        Raises:
            IndexError: If a concrete id is out of range, unless `out_of_range` is "skip".
            TypeError: If the ids are not integers, or an offloaded table gets anything but `Slots`.
            ValueError: If an array of ids is flat, `weights` has the wrong shape or comes with
                `Bags`, concrete offsets are invalid, or the `Slots` are another table's or have
                expired.

        Examples:
            >>> import jembed, numpy as np
            >>> from flax import nnx
            >>> rows = np.array([[1.0, 2.0], [3.0, 4.0], [5.0, 6.0]])
            >>> history = jembed.EmbeddingBag(3, 2, embedding_init=rows, rngs=nnx.Rngs(0))
            >>> history(jembed.Bags.from_lists([[0, 1], [], [2]])).tolist()
            [[4.0, 6.0], [0.0, 0.0], [5.0, 6.0]]
        """
        with self._looking_up():
            return _single_table.embed_bags(self, *self._table_and_ids(bags), weights, self.mode)
