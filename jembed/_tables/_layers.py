"""Sees an array `[layers..., rows, width]`, as `scan` or `vmap` stacks it, as one table.

On a mesh, each shard joins its own rows of all the layers, so that nothing moves between devices.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jembed._core._kernel_types import MAX_ROWS, NO_ROW
from jembed.sharding._mapping import per_shard, spec_of


def in_layer(
    rows: Array, layer: Any, num_layers: int, rows_each: int, num_shards: int = 1
) -> Array:
    """The numbers in the joined table of one layer's `rows`, which count through its shards."""
    check_layers(num_layers, rows_each * num_shards)
    shard, place = jnp.divmod(rows, rows_each)
    is_row = (rows >= 0) & (shard < num_shards)
    return jnp.where(is_row, (shard * num_layers + layer) * rows_each + place, NO_ROW)


def by_layer(rows: Array, num_layers: int, rows_each: int, num_shards: int) -> Array:
    """Rows of the joined table, numbered as `array.reshape(-1, width)` has them."""
    block, place = jnp.divmod(rows, rows_each)
    shard, layer = jnp.divmod(block, num_layers)
    is_row = (rows >= 0) & (shard < num_shards)
    return jnp.where(is_row, (layer * num_shards + shard) * rows_each + place, NO_ROW)


def check_layers(num_layers: int, num_rows: int) -> None:
    if num_layers * num_rows > MAX_ROWS:
        raise ValueError(
            f"{num_layers:,} layers of {num_rows:,} rows are one table, which has at most"
            f" {MAX_ROWS:,} rows. Scan over fewer layers at a time."
        )


def reshaped_like(first: Any, arrays: Any) -> Any:
    return jax.tree.map(lambda old, new: new.reshape(old.shape), first, arrays)


class Layers(NamedTuple):
    """The leading axes of a table, and the mesh axes along which each layer is cut."""

    shape: tuple[int, ...]
    mesh: Any = None
    rows: tuple[str, ...] = ()
    columns: tuple[str, ...] = ()

    def join(self, array: Array) -> Array:
        """The table, or state that has a number for each of its rows."""
        rank = len(self.shape)
        joined, layered = self._specs(array.ndim - rank)
        return self._reshaped(array, (-1,), rank + 1, layered, joined)

    def split(self, array: Array) -> Array:
        joined, layered = self._specs(array.ndim)
        return self._reshaped(array, (*self.shape, -1), 1, joined, layered)

    def _specs(self, rank: int) -> tuple[Any, Any]:
        axes = (self.rows, self.columns)[:rank]
        return spec_of(*axes), spec_of(*[()] * len(self.shape), *axes)

    def _reshaped(self, array: Array, first: tuple, kept: int, old: Any, new: Any) -> Array:
        def reshape(array: Array) -> Array:
            return array.reshape(*first, *array.shape[kept:])

        if not self.rows + self.columns:
            return reshape(array)
        return per_shard(reshape, self.mesh, (old,), new, key=(self, first, old, new))(array)
