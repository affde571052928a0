"""The Linen twins of jembed's modules, and a TrainState that trains their tables sparsely."""

from collections.abc import Callable, Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp
import optax
from flax import linen as nn
from flax.training import train_state
from jax import Array
from jax.typing import DTypeLike

from jembed._core._arguments import Mode, table_name_of
from jembed._core._kernel_types import OutOfRange
from jembed._core._values import is_table_value
from jembed._ids._bags import Bags, Numbers
from jembed._ids._packed import PackedFeatures
from jembed._nn import _single_table
from jembed._ops import _packing
from jembed._ops._collection_lookup import look_up_features
from jembed._tables._first_values import default_initializer
from jembed._tables._layout import Layout, Stack, lay_out, make_stack
from jembed._tables._leaves import TableStack
from jembed._tables._placement import Placement, check_resident
from jembed._tables._table import Table, device_rows
from jembed.optim._assignment import Sparse
from jembed.optim._tree_optimizer import TreeOptimizer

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


class _TableModule(nn.Module):
    num_embeddings: int
    features: int
    dtype: DTypeLike | None = None
    param_dtype: DTypeLike = jnp.float32
    embedding_init: Any = default_initializer
    padding_id: int | None = None
    out_of_range: OutOfRange = "warn"
    placement: Placement | None = None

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
        )
        check_resident(self.placement, table_name_of(self.name))
        shape = (device_rows(table), table.features)
        name = _single_table.name_of(type(self), table, self.name)
        self.embedding = _param(
            self, "embedding", shape, lambda key: _single_table.first_value(table, key, name)
        )


class Embed(_TableModule):
    """`jembed.Embed` for Linen. It takes the place of `nn.Embed`, with the same parameter."""

    promote_dtype: Callable | None = None

    def __call__(self, inputs: Bags | Numbers) -> Array:
        return _single_table.embed(self, self.embedding, inputs, self._promote())

    def attend(self, query: Array) -> Array:
        return _single_table.attend(self, self.embedding, query, self._promote())

    @nn.nowrap
    def _promote(self) -> Callable | None:
        promote = self.promote_dtype  # Linen's takes the arrays one by one, and NNX's as a tuple.
        return promote and (lambda arrays, **options: promote(*arrays, **options))


class EmbeddingBag(_TableModule):
    """`jembed.EmbeddingBag` for Linen."""

    mode: Mode = "sum"

    def __call__(self, bags: Bags | Numbers, weights: Numbers | None = None) -> Array:
        return _single_table.embed_bags(self, self.embedding, bags, weights, self.mode)


class EmbeddingCollection(nn.Module):
    """`jembed.EmbeddingCollection` for Linen. `pack` needs no parameters, so no `apply` either."""

    tables: Mapping[str, Table]
    feature_tables: Mapping[str, str] | None = None
    feature_modes: Mapping[str, Mode | None] | None = None

    def setup(self) -> None:
        places, keys = {name: place for place, name in enumerate(self.tables)}, []

        def parameter(index: int, stack: Stack) -> Array:
            check_resident(stack.placement, table_name_of(stack.tables[0][0]))

            def make(key: Array) -> TableStack:
                # All count from the first key, as in NNX, so that stacking changes no value.
                keys.append(key)
                array = make_stack(
                    stack, self.tables, lambda n: jax.random.fold_in(keys[0], places[n])
                )
                return TableStack(array, stack.tables)

            stored = _param(self, f"stack_{index}", stack.shape, make)
            # A checkpoint that is read without a target gives a dict.
            return stored["value"] if isinstance(stored, Mapping) else stored.value

        self.stacks = [parameter(*each) for each in enumerate(self._layout().stacks)]

    def __call__(
        self, features: Mapping[str, Any] | PackedFeatures, *, concat: bool = False
    ) -> Any:
        return look_up_features(self._layout(), self.stacks, features, concat)

    @nn.nowrap
    def pack(self, features: Mapping[str, Any], *, round_capacity: bool = False) -> PackedFeatures:
        return _packing.pack(self._layout(), features, round_capacity)

    @nn.nowrap
    def _layout(self) -> Layout:
        return lay_out(self.tables, self.feature_tables, self.feature_modes)


class TrainState(train_state.TrainState):
    """Flax's `TrainState` with the arguments of `jembed.Optimizer`.

    Take the gradients with `jembed.grad`, and donate the state to the step. The tables are found as
    by `jembed.TreeOptimizer`, which is this state's `tx`.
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
        """Takes one step. `kwargs` replace other fields."""
        params, opt_state = self.tx.apply(self.params, self.opt_state, grads)
        step = self.step + (opt_state.step - self.opt_state.step).astype(jnp.int32)
        return self.replace(step=step, params=params, opt_state=opt_state, **kwargs)
