"""The Linen twins of jembed's modules, and a TrainState that trains their tables sparsely."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import linen as nn
from flax.training import train_state
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jembed._core._arguments import Mode, table_name_of
from jembed._core._kernel_types import OutOfRange
from jembed._core._values import is_table_value
from jembed._ids._bags import Bags, Numbers
from jembed._ids._packed import PackedFeatures
from jembed._kinds._mapped import make_mapped_table
from jembed._nn import _single_table
from jembed._nn._tree_optimizer import TreeOptimizer
from jembed._ops import _packing
from jembed._ops._collection_lookup import look_up_features
from jembed._ops._lookups import as_table
from jembed._scoring._sampled_softmax import sampled_losses
from jembed._scoring._softmax import full_losses
from jembed._scoring._top_k import best_rows
from jembed._tables._initial_values import default_initializer
from jembed._tables._layout import Layout, Location, Stack, lay_out, make_stack
from jembed._tables._leaves import TableStack
from jembed._tables._new_tables import make_tables
from jembed._tables._placement import Placement, kind_named_by
from jembed._tables._table import Table, device_rows
from jembed.optim._assignment import Sparse
from jembed.sharding._mapping import axes_by_dimension, open_mesh_of, size_of, typed_axes
from jembed.sharding._sharded_table import block_sharded

__all__ = ["Embed", "EmbeddingBag", "EmbeddingCollection", "TrainState"]


def _param(module: nn.Module, name: str, shape: tuple[int, int], make: Callable) -> Any:
    """`module.param`, which would trace the initializer, and load a memmap, in every `apply`."""
    if not module.has_variable("params", name):
        return module.param(name, make)
    value = nn.meta.unbox(module.get_variable("params", name))
    if (found := jax.tree.leaves(value, is_leaf=is_table_value)[0].shape) != shape:
        path = "/".join((*module.path, name))
        raise ValueError(
            f"the parameter {path} has the shape {found}, but its module needs {shape}."
        )
    return value


def _maker_for(placement: Placement | None, table_name: str) -> Callable:
    """A table in pinned memory with a cache is a pytree, so it needs no variable of NNX."""
    makers: dict[str, Callable] = {"device": make_tables, "pinned_with_cache": make_mapped_table}
    if placement and (kind := kind_named_by(placement, table_name)) not in makers:
        raise ValueError(
            f"{table_name} has memory={placement.memory!r}, but only jembed's NNX modules can keep"
            ' a table there. Use one of those, or "pinned_host" with cache_rows.'
        )
    return makers[kind] if placement else make_tables


class _TableModule(nn.Module):
    num_embeddings: int
    features: int
    dtype: DTypeLike | None = None
    param_dtype: DTypeLike = jnp.float32
    embedding_init: Any = default_initializer
    padding_id: int | None = None
    out_of_range: OutOfRange = "warn"
    placement: Placement | None = None
    max_norm: float | None = dataclasses.field(default=None, kw_only=True)

    def setup(self) -> None:
        table = Table(
            self.num_embeddings,
            self.features,
            dtype=self.dtype,
            param_dtype=self.param_dtype,
            embedding_init=self.embedding_init,
            padding_id=self.padding_id,
            out_of_range=self.out_of_range,
            placement=self.placement,
            max_norm=self.max_norm,
        )
        make = _maker_for(self.placement, table_name_of(self.name))
        shape = (device_rows(table), table.features)
        name = _single_table.name_of(type(self), table, self.name)
        self.embedding = _param(
            self,
            "embedding",
            shape,
            lambda key: _single_table.initial_value(table, key, name, make),
        )

    def top_k(
        self,
        queries: ArrayLike,
        k: int,
        *,
        exclude: Bags | Numbers | None = None,
        include: Bags | Numbers | None = None,
        bias: ArrayLike | None = None,
    ) -> tuple[Array, Array]:
        """Finds the rows with the largest dot products with each query, as `jembed.top_k` does.

        Args:
            queries: Float array of shape `[..., features]`.
            k: How many rows to find for each query, as a Python integer.
            exclude: The ids that each query must not get: `Bags` with one bag for each query, or an
                integer array of shape `[..., length]`.
            include: Each query's candidates, in the same form. Only their rows are read.
            bias: Float array of shape `[num_embeddings]`, which is added to the scores.

        Returns:
            `(scores, ids)`, both of shape `[..., k]` with the best row first.

        Examples:
            >>> import jembed, jax.numpy as jnp
            >>> variables = {"params": {"embedding": jnp.array([[1.0, 0], [0, 1], [1, 1]])}}
            >>> embed, query = jembed.linen.Embed(3, 2).bind(variables), jnp.array([2.0, 0.0])
            >>> embed.top_k(query, 2)[1].tolist()
            [0, 2]
        """
        return best_rows(*self._located(), queries, k, exclude, include=include, bias=bias)

    def softmax_cross_entropy(
        self,
        queries: ArrayLike,
        labels: Numbers,
        *,
        where: ArrayLike | None = None,
        bias: ArrayLike | None = None,
        soft_cap: float | None = None,
        z_loss: float = 0.0,
        label_smoothing: float = 0.0,
    ) -> Array:
        """Computes the loss of a softmax over all the rows, as `jembed.softmax_cross_entropy` does.

        The queries and the rows are multiplied in the module's `dtype`, and summed in float32.

        Args:
            queries: Float array of shape `[..., features]`.
            labels: The id of each query's right row, of shape `[...]`.
            where: Booleans of the shape of `labels`, with false for a query to mask.
            bias: Float array of shape `[num_embeddings]`, which is added to the logits.
            soft_cap: A positive number. Each logit `s` becomes `soft_cap * tanh(s / soft_cap)`.
            z_loss: The weight with which `logsumexp(logits)**2` is added to the loss.
            label_smoothing: The share of the target that is spread evenly over the rows.

        Returns:
            The losses, of the shape of `labels`, with 0 for a masked query.

        Examples:
            >>> import jembed, jax.numpy as jnp
            >>> variables = {"params": {"embedding": jnp.array([[1.0, 0], [0, 1], [1, 1]])}}
            >>> embed, query = jembed.linen.Embed(3, 2).bind(variables), jnp.array([2.0, 0.0])
            >>> round(float(embed.softmax_cross_entropy(query, 0)), 3)
            0.759
        """
        options: tuple = bias, soft_cap, z_loss, label_smoothing, self.dtype
        return full_losses(*self._located(), queries, labels, where, *options)

    def sampled_softmax_cross_entropy(
        self,
        queries: ArrayLike,
        labels: Numbers,
        negatives: Numbers,
        *,
        log_q: tuple[ArrayLike, ArrayLike] | None = None,
        where: ArrayLike | None = None,
        normalize: bool = False,
        temperature: ArrayLike = 1.0,
    ) -> Array:
        """Computes a sampled softmax loss, as `jembed.sampled_softmax_cross_entropy` does.

        Args:
            queries: Float array of shape `[..., features]`.
            labels: The id of each query's right row, of shape `[...]`.
            negatives: Ids of shape `[samples]` for all the queries, or `[..., samples]` for each.
            log_q: The log-probabilities of drawing the labels and the negatives, as a pair.
            where: Booleans of the shape of `labels`, with false for a query to mask.
            normalize: Whether a logit is the cosine of the query and the row.
            temperature: A positive number that divides the logits. It may be traced.

        Returns:
            The losses, of the shape of `labels`, with 0 for a masked query.

        Examples:
            >>> import jembed, jax.numpy as jnp
            >>> variables = {"params": {"embedding": jnp.array([[1.0, 0], [0, 1], [1, 1]])}}
            >>> embed, query = jembed.linen.Embed(3, 2).bind(variables), jnp.array([2.0, 0.0])
            >>> round(float(embed.sampled_softmax_cross_entropy(query, 0, [2])), 3)
            0.693
        """
        options: Any = log_q, where, normalize, temperature
        return sampled_losses(*self._located(), queries, labels, negatives, *options)

    @nn.nowrap
    def _located(self) -> tuple[Any, Location]:
        table = as_table(self._table())
        return table, _single_table.location_of(self, table)

    @nn.nowrap
    def _table(self) -> Any:
        """On Auto axes, only the names that `embedding_init` gives say how a plain array is cut."""
        table, init = self.embedding, self.embedding_init
        if is_table_value(table) or not hasattr(init, "__wrapped__") or any(typed_axes(table)):
            return table
        box = jax.eval_shape(lambda: init(jax.random.key(0), table.shape, table.dtype))
        if not isinstance(box, nn.Partitioned) or (mesh := open_mesh_of(table) or box.mesh) is None:
            return table
        spec: Any = box.get_partition_spec()
        if isinstance(box, nn.LogicallyPartitioned):
            spec = nn.logical_to_mesh_axes(box.names, box.rules)
        axes = [
            tuple(a for a in own if a in mesh.auto_axes)
            for own in (*axes_by_dimension(spec), (), ())[:2]
        ]
        fits = all(
            size % size_of(mesh, own) == 0 for size, own in zip(table.shape, axes, strict=True)
        )
        return block_sharded(table, mesh, axes[0], axes[1]) if fits and any(axes) else table


class Embed(_TableModule):
    """A Linen module that looks up one row for each id. It takes the place of `nn.Embed`.

    Its table is the parameter "embedding", as in `nn.Embed`.

    Args:
        num_embeddings: The number of rows.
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
        placement: A `Placement` that gives the table's device, sharding and implementation. A Linen
            table cannot be offloaded, and needs `cache_rows` to be in pinned host memory.
        promote_dtype: A function that casts arrays to `dtype`, as in `nn.Embed`. A lookup applies
            it to the rows that it has read, and not to the whole table.
        parent: The parent module, which Flax sets.
        name: The module's name, which Flax chooses by default.
        max_norm: A row with a larger Euclidean norm is scaled down to this whenever it is looked up
            or scored. The table itself is not changed.

    Raises:
        ValueError: From `init` or `apply`, if a size or a choice is invalid, the placement keeps
            the table off the device, or the parameter has another shape.

    Examples:
        >>> import jembed, jax, numpy as np
        >>> variables = jembed.linen.Embed(3, 2).init(jax.random.key(0), np.array([2, 0]))
        >>> variables["params"]["embedding"].shape
        (3, 2)
    """

    promote_dtype: Callable | None = None

    def __call__(self, inputs: Bags | Numbers) -> Array:
        """Looks up one row for each id, as `jembed.embedding` does.

        Args:
            inputs: Integers of any shape, or `Bags`.

        Returns:
            Array of shape `[*inputs.shape, features]`, or `[capacity, features]` for `Bags`.

        Raises:
            IndexError: If a concrete id is out of range, unless `out_of_range` is "skip".
            TypeError: If the ids are not integers.

        Examples:
            >>> import jembed, jax.numpy as jnp
            >>> table = jnp.array([[1.0, 2.0], [3.0, 4.0], [5.0, 6.0]])
            >>> jembed.linen.Embed(3, 2).apply({"params": {"embedding": table}}, [2, 0]).tolist()
            [[5.0, 6.0], [1.0, 2.0]]
        """
        return _single_table.embed(self, self._table(), inputs, self._promote())

    def attend(self, query: Array) -> Array:
        """Multiplies a query with every row of the table, for tied output weights.

        This reads the whole table, so the table's gradient is dense.

        Args:
            query: Array of shape `[..., features]`.

        Returns:
            The dot products, of shape `[..., num_embeddings]`.

        Examples:
            >>> import jembed, jax.numpy as jnp
            >>> table = jnp.array([[1.0, 2.0], [3.0, 4.0], [5.0, 6.0]])
            >>> embed, variables = jembed.linen.Embed(3, 2), {"params": {"embedding": table}}
            >>> embed.apply(variables, jnp.array([1.0, 1.0]), method="attend").tolist()
            [3.0, 7.0, 11.0]
        """
        return _single_table.attend(self, self._table(), query, self._promote())

    @nn.nowrap
    def _promote(self) -> Callable | None:
        promote = self.promote_dtype  # Linen's takes the arrays one by one, and NNX's as a tuple.
        return promote and (lambda arrays, **options: promote(*arrays, **options))


class EmbeddingBag(_TableModule):
    """A Linen module that looks up the rows of each bag of ids, and pools them into one row.

    Its table is the parameter "embedding". It has `top_k` and the softmax losses, as `Embed` does.

    Args:
        num_embeddings: The number of rows.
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
        placement: A `Placement` that gives the table's device, sharding and implementation. A Linen
            table cannot be offloaded, and needs `cache_rows` to be in pinned host memory.
        mode: How to pool a bag's rows `x` with their weights `w`. "sum" is `sum(w * x)`, "mean"
            divides that by `sum(w)`, "sqrtn" divides it by `sqrt(sum(w**2))`, and "max" takes the
            largest `w * x` in each column.
        parent: The parent module, which Flax sets.
        name: The module's name, which Flax chooses by default.
        max_norm: A row with a larger Euclidean norm is scaled down to this whenever it is looked up
            or scored. The table itself is not changed.

    Raises:
        ValueError: From `init` or `apply`, if a size or a choice is invalid, the placement keeps
            the table off the device, or the parameter has another shape.

    Examples:
        >>> import jembed, jax
        >>> history = jembed.linen.EmbeddingBag(3, 2, mode="mean")
        >>> bags = jembed.Bags.from_lists([[0, 1], [], [2]])
        >>> history.apply(history.init(jax.random.key(0), bags), bags).shape
        (3, 2)
    """

    mode: Mode = "sum"

    def __call__(self, bags: Bags | Numbers, weights: Numbers | None = None) -> Array:
        """Pools the rows of each bag, as `jembed.embedding_bag` does.

        Args:
            bags: `Bags`, or an integer array of shape `[..., length]` with a bag along its last
                axis.
            weights: One weight for each id of an array. `Bags` carry their own.

        Returns:
            Array of shape `[num_bags, features]` for `Bags`, and `[..., features]` for an array. An
            empty bag gives zeros.

        Raises:
            IndexError: If a concrete id is out of range, unless `out_of_range` is "skip".
            ValueError: If an array of ids is flat, `weights` has the wrong shape or comes with
                `Bags`, or concrete offsets are invalid.

        Examples:
            >>> import jembed, jax.numpy as jnp
            >>> table = jnp.array([[1.0, 2.0], [3.0, 4.0], [5.0, 6.0]])
            >>> history = jembed.linen.EmbeddingBag(3, 2)
            >>> bags = jembed.Bags.from_lists([[0, 1], [], [2]])
            >>> history.apply({"params": {"embedding": table}}, bags).tolist()
            [[4.0, 6.0], [0.0, 0.0], [5.0, 6.0]]
        """
        return _single_table.embed_bags(self, self._table(), bags, weights, self.mode)


class EmbeddingCollection(nn.Module):
    """A Linen module of many tables, which are looked up together.

    Tables with the same width, `param_dtype`, placement and `max_norm` are stored as one parameter,
    so the number of kernel calls does not grow with the number of tables. None can be offloaded,
    and one in pinned host memory needs `cache_rows`.

    Args:
        tables: A `Table` for each table's name.
        feature_tables: The name of the table that each feature reads. Several features may share a
            table. Each table's own name is a feature too.
        feature_modes: The mode of each feature that is not pooled as its table is. `None` stands
            for no pooling.
        parent: The parent module, which Flax sets.
        name: The module's name, which Flax chooses by default.

    Raises:
        ValueError: From `init` or `apply`, if there is no table, a placement keeps a table off the
            device, or a parameter has another shape.
        KeyError: From `init` or `apply`, if `feature_tables` names an unknown table, or
            `feature_modes` an unknown feature.

    Examples:
        >>> import jembed, jax, numpy as np
        >>> tables = {"user": jembed.Table(3, 2), "item": jembed.Table(3, 2)}
        >>> collection = jembed.linen.EmbeddingCollection(tables)
        >>> list(collection.init(jax.random.key(0), {"user": np.array([0])})["params"])
        ['stack_0']
    """

    tables: Mapping[str, Table]
    feature_tables: Mapping[str, str] | None = None
    feature_modes: Mapping[str, Mode | None] | None = None

    def setup(self) -> None:
        places, keys = {name: place for place, name in enumerate(self.tables)}, []

        def parameter(index: int, stack: Stack) -> Array:
            make_rows = _maker_for(stack.placement, table_name_of(stack.tables[0][0]))

            def make(key: Array) -> TableStack:
                # All count from the first key, as in NNX, so that stacking changes no value.
                keys.append(key)
                array = make_stack(
                    stack,
                    self.tables,
                    lambda n: jax.random.fold_in(keys[0], places[n]),
                    make_rows,
                )
                return TableStack(array, stack.tables)

            stored = _param(self, f"stack_{index}", stack.shape, make)
            # A checkpoint that is read without a target gives a dict.
            return stored["value"] if isinstance(stored, Mapping) else stored.value

        self.stacks = [parameter(*each) for each in enumerate(self._layout().stacks)]

    def __call__(
        self, features: Mapping[str, Any] | PackedFeatures, *, concat: bool = False
    ) -> Any:
        """Looks up any subset of the features, each with its own batch size.

        A pooled feature takes `Bags`, an integer array with a bag along its last axis, or a flat
        array with one id for each bag. A feature whose mode is `None` gives a row for each id, as
        `Embed` does.

        Args:
            features: The ids of each feature by name, or the result of `pack`.
            concat: Whether to return one array instead of a dict. All the features must then have
                the same batch shape.

        Returns:
            A dict of arrays by feature. With `concat`, one array of shape
            `[batch, sum of the widths]`, with the features in the order of `feature_tables` and
            then of `tables`, whatever the order of `features`.

        Raises:
            KeyError: If the collection has no feature of a given name.
            IndexError: If a concrete id is out of range, unless its table's `out_of_range` is
                "skip".
            ValueError: If `concat` meets different batch shapes or no feature, or the features were
                packed by a different collection.

        Examples:
            >>> import jembed, jax, numpy as np
            >>> rows = np.array([[1.0, 2.0], [3.0, 4.0], [5.0, 6.0]])
            >>> tables = {
            ...     "user": jembed.Table(3, 2, embedding_init=rows),
            ...     "item": jembed.Table(3, 2, embedding_init=10 * rows),
            ... }
            >>> collection = jembed.linen.EmbeddingCollection(tables)
            >>> features = {"user": np.array([0]), "item": np.array([[0, 1]])}
            >>> variables = collection.init(jax.random.key(0), features)
            >>> collection.apply(variables, features, concat=True).tolist()
            [[1.0, 2.0, 40.0, 60.0]]
        """
        return look_up_features(self._layout(), self.stacks, features, concat)

    @nn.nowrap
    def pack(self, features: Mapping[str, Any], *, round_capacity: bool = False) -> PackedFeatures:
        """Joins the features into a few arrays, which are cheaper to pass to `jit` and to compile.

        It needs no parameters, so call it directly and not through `apply`. Call it outside `jit`,
        where it runs in NumPy and raises for a bad id.

        Args:
            features: The ids of each feature by name, as the collection takes them.
            round_capacity: Whether to round each array's capacity up to a power of two, so that
                batches with different numbers of ids share a few compilations.

        Returns:
            `PackedFeatures`, which the collection takes in place of the dict.

        Raises:
            KeyError: If the collection has no feature of a given name.
            IndexError: If an id is out of range, unless its table's `out_of_range` is "skip".
            ValueError: If offsets are invalid, or a feature has been through `shard_batch` already.

        Examples:
            >>> import jembed, jax, numpy as np
            >>> rows = np.array([[1.0, 2.0], [3.0, 4.0], [5.0, 6.0]])
            >>> tables = {
            ...     "user": jembed.Table(3, 2, embedding_init=rows),
            ...     "item": jembed.Table(3, 2, embedding_init=10 * rows),
            ... }
            >>> collection = jembed.linen.EmbeddingCollection(tables)
            >>> packed = collection.pack({"user": np.array([0]), "item": np.array([[0, 1]])})
            >>> variables = collection.init(jax.random.key(0), packed)
            >>> collection.apply(variables, packed, concat=True).tolist()
            [[1.0, 2.0, 40.0, 60.0]]
        """
        return _packing.pack(self._layout(), features, round_capacity)

    @nn.nowrap
    def _layout(self) -> Layout:
        return lay_out(self.tables, self.feature_tables, self.feature_modes)


class TrainState(train_state.TrainState):
    """Flax's `TrainState`, with sparse rules for the tables. Make one with `create`.

    Take the gradients with `jembed.grad`, and donate the state to the step, so that the tables are
    updated in place. The tables are found as by `jembed.TreeOptimizer`.

    Attributes:
        step: How many steps have been taken.
        apply_fn: The model's `apply`.
        params: The parameters.
        tx: The `jembed.TreeOptimizer` that updates them.
        opt_state: The state of `tx`.

    Examples:
        >>> import jembed, jax.numpy as jnp, optax
        >>> state = jembed.linen.TrainState.create(
        ...     apply_fn=jembed.linen.Embed(3, 2).apply,
        ...     params={"embedding": jnp.ones((3, 2))},
        ...     tx=optax.sgd(0.1),
        ...     sparse=jembed.optim.sgd(0.5),
        ... )
        >>> state.apply_fn({"params": state.params}, [2, 0]).tolist()
        [[1.0, 1.0], [1.0, 1.0]]
    """

    @classmethod
    def create(  # type: ignore[override]
        cls,
        *,
        apply_fn: Callable,
        params: Any,
        tx: optax.GradientTransformation,
        sparse: Sparse = None,
        clip_norm: float | None = None,
        skip_nonfinite: bool = False,
        **kwargs: Any,
    ) -> Self:
        """Makes the state at step 0, with a new optimizer.

        Args:
            apply_fn: The model's `apply`, which is kept for convenience.
            params: The parameters to train.
            tx: The optax transformation for every parameter that has no rule of its own. Beside a
                rule, one that couples parameters, holds gradients back, skips steps or freezes the
                table is refused, unless `jembed.optim.dense_only` marks it.
            sparse: How to train the tables, as one value for all or as a mapping by table. "tx"
                sends the touched rows through `tx`, together with the dense parameters. A rule of
                `jembed.optim` trains them in a fused kernel, which is faster. `None` sends the
                whole table through `tx`, with a dense gradient. A key is a table's path, such as
                "encoder.tokens.weight", or its name, and `...` stands for all the other tables.
            clip_norm: The largest norm that all the gradients together, dense and sparse, may have.
                Larger ones are scaled down to it. `None` sets no limit.
            skip_nonfinite: Whether to skip a step whose gradients hold an infinity or a NaN. The
                parameters and the state then stay as they are, including the count of steps.
            **kwargs: The values of any fields that a subclass adds.

        Returns:
            The `TrainState`.

        Raises:
            TypeError: If `tx` is not an optax transformation, or `sparse` holds something other
                than rules.
            ValueError: If `sparse` names an unknown table or leaves one out, `tx` does not suit
                `sparse`, or `clip_norm` is not positive.

        Examples:
            >>> import jembed, jax.numpy as jnp, optax
            >>> state = jembed.linen.TrainState.create(
            ...     apply_fn=jembed.linen.Embed(3, 2).apply,
            ...     params={"embedding": jnp.ones((3, 2))},
            ...     tx=optax.sgd(0.1),
            ...     sparse=jembed.optim.sgd(0.5),
            ... )
            >>> int(state.step)
            0
        """
        optimizer = TreeOptimizer(
            tx, sparse=sparse, clip_norm=clip_norm, skip_nonfinite=skip_nonfinite
        )
        return cls(
            step=jnp.zeros((), jnp.int32),
            apply_fn=apply_fn,
            params=params,
            tx=optimizer,
            opt_state=optimizer.init(params),
            **kwargs,
        )

    def apply_gradients(self, *, grads: Any, **kwargs: Any) -> Self:
        """Takes one optimizer step.

        Args:
            grads: The gradients of `params`, as `jembed.grad` returns them.
            **kwargs: New values for other fields of the state.

        Returns:
            The new state. Its `step` is one higher, unless `skip_nonfinite` skipped the step.

        Raises:
            ValueError: If the gradients do not have the structure or the shapes of the parameters.

        Examples:
            >>> import jembed, jax.numpy as jnp, optax
            >>> state = jembed.linen.TrainState.create(
            ...     apply_fn=jembed.linen.Embed(3, 2).apply,
            ...     params={"embedding": jnp.ones((3, 2))},
            ...     tx=optax.sgd(0.1),
            ...     sparse=jembed.optim.sgd(0.5),
            ... )
            >>> def loss(params):
            ...     return state.apply_fn({"params": params}, [2, 0, 2]).sum()
            >>> state = state.apply_gradients(grads=jembed.grad(loss)(state.params))
            >>> state.params["embedding"].tolist()
            [[0.5, 0.5], [1.0, 1.0], [0.0, 0.0]]
        """
        params, opt_state = self.tx.apply(self.params, self.opt_state, grads)
        step = self.step + (opt_state.step - self.opt_state.step).astype(jnp.int32)
        return self.replace(step=step, params=params, opt_state=opt_state, **kwargs)

    def read_state(self, table: str, ids: Numbers) -> dict[str, np.ndarray]:
        """Reads the optimizer's state for some rows, as `jembed.TreeOptimizer.read_state` does.

        Args:
            table: The table's path or its name, as in `sparse`.
            ids: Integers of any shape.

        Returns:
            A NumPy array for each slot.

        Examples:
            >>> import jembed, jax.numpy as jnp, optax
            >>> state = jembed.linen.TrainState.create(
            ...     apply_fn=None,
            ...     params={"item": {"embedding": jnp.ones((3, 2))}},
            ...     tx=optax.sgd(0.1),
            ...     sparse=jembed.optim.rowwise_adagrad(0.5),
            ... )
            >>> state.read_state("item", [2, 0])["accumulator"].tolist()
            [0.0, 0.0]
        """
        return self.tx.read_state(self.params, self.opt_state, table, ids)

    def write_state(self, table: str, ids: Numbers, state: Mapping[str, Any]) -> Self:
        """Sets the optimizer's state for some rows, as `jembed.TreeOptimizer.write_state` does.

        Args:
            table: The table's path or its name, as in `sparse`.
            ids: Integers of any shape. If an id repeats, its last state counts.
            state: Arrays for some or all of the slots, as `read_state` returns them.

        Returns:
            The new `TrainState`. This one may have been donated to it.

        Examples:
            >>> import jembed, jax.numpy as jnp, optax
            >>> state = jembed.linen.TrainState.create(
            ...     apply_fn=None,
            ...     params={"item": {"embedding": jnp.ones((3, 2))}},
            ...     tx=optax.sgd(0.1),
            ...     sparse=jembed.optim.rowwise_adagrad(0.5),
            ... )
            >>> state = state.write_state("item", [2], {"accumulator": [9.0]})
            >>> state.read_state("item", [2, 0])["accumulator"].tolist()
            [9.0, 0.0]
        """
        written = self.tx.write_state(self.params, self.opt_state, table, ids, state)
        return self.replace(opt_state=written)

    def set_step(self, step: int) -> Self:
        """Sets `step` and the optimizer's counts, as `jembed.Optimizer.set_step` does.

        Args:
            step: The number of steps that have been taken.

        Returns:
            The new `TrainState`.

        Examples:
            >>> import jembed, jax.numpy as jnp, optax
            >>> state = jembed.linen.TrainState.create(
            ...     apply_fn=None,
            ...     params={"item": {"embedding": jnp.ones((3, 2))}},
            ...     tx=optax.sgd(0.1),
            ...     sparse=jembed.optim.rowwise_adagrad(0.5),
            ... )
            >>> int(state.set_step(500).step)
            500
        """
        opt_state = self.tx.set_step(self.opt_state, step)
        return self.replace(step=opt_state.step.astype(jnp.int32), opt_state=opt_state)
