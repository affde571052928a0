"""A user's bias, as a function of one step's places and of the arrays that it closes over."""

import contextlib
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import ClosedJaxpr, jaxpr_as_fun

from jembed._attention._blocks import Tiling
from jembed._core._varying import vary_alike
from jembed.sharding._mapping import on_mesh_of, replicate, typed_axes


@dataclasses.dataclass(frozen=True, eq=False)
class Bias:
    """`custom_vjp` differentiates only its arguments, so those arrays are taken out."""

    jaxpr: Any

    @classmethod
    def of(
        cls, function: Callable, tiling: Tiling, heads: int, like: Array
    ) -> tuple[Self, list[Array]]:
        """The bias and its arrays. The places vary as `like` does, inside a `shard_map`."""
        block, group = tiling

        def of_one_block(queries: Array, keys: Array) -> Array:
            values = jnp.asarray(function(queries[:, None], keys[None, :]))
            full = (block, block, heads)[: max(values.ndim, 2)]
            if values.ndim not in (0, 2, 3) or any(
                size not in (1, wanted) for size, wanted in zip(values.shape, full, strict=False)
            ):
                raise ValueError(
                    f"bias gives the shape {values.shape} for {block} queries and {block} keys, but"
                    f" must give [{block}, {block}], or [{block}, {block}, {heads}] for a value for"
                    " each head."
                )
            if not jnp.issubdtype(values.dtype, jnp.floating):
                raise TypeError(f"bias must give floats, not {values.dtype}.")
            values = values.reshape((*values.shape, 1, 1, 1)[:3])
            return values.T

        places = vary_alike(jnp.zeros((group, block), np.int32), like)
        function, is_typed = jax.tree.map(_whole, function), any(typed_axes(like))
        try:
            # vmap cannot map a sharded axis into an inner jit of arrays that are on no mesh.
            with on_mesh_of(like), jax.disable_jit() if is_typed else contextlib.nullcontext():
                # A Linen module makes its parameters when first called, and they must outlive this.
                of_one_block(*[jnp.zeros(block, np.int32)] * 2)
                traced = jax.make_jaxpr(jax.vmap(of_one_block))(places, places)
        except Exception as error:
            if is_typed:
                error.add_note(
                    "On Explicit axes, bias cannot index a sharded array that it closes over. Give"
                    " it such arrays as arguments: bias=jax.tree_util.Partial(function, times)."
                )
            raise
        return cls(traced.jaxpr), list(traced.consts)

    def __call__(self, arrays: Sequence[Array], queries: Array, keys: Array) -> Array:
        """What broadcasts to [group, heads, keys, queries]."""
        return jaxpr_as_fun(ClosedJaxpr(self.jaxpr, arrays))(queries, keys)[0]


def _whole(leaf: Any) -> Any:
    """A place counts through the whole batch."""
    return replicate(leaf) if isinstance(leaf, Array) else leaf
