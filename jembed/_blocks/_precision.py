"""Changes the precision of blocks of rows."""

import functools

import jax
import numpy as np

from jembed._blocks._table_rows import ROWS, Block, Spec
from jembed._core import _codecs
from jembed._core._kernel_types import Codec
from jembed._core._sizes import padded_to_power_of_two


def convert(block: Block, source: Spec, target: Spec, table_name: str) -> Block:
    """Raises for a row that the target's precision cannot hold."""
    if source.precision == target.precision:
        return block
    values = as_floats(block.arrays[ROWS], source)
    with np.errstate(over="ignore", invalid="ignore"):
        if target.codec is None:
            rows = values.astype(target.fields[ROWS].dtype)
            is_held = (np.isfinite(rows) | ~np.isfinite(values)).all(axis=1)
        else:
            padded = padded_to_power_of_two(values.astype(np.float32, copy=False))
            rows, is_held = (np.asarray(a)[: len(values)] for a in _encode(padded, target.codec))
    if not is_held.all():
        at = is_held.argmin()
        wide = values[at].astype(np.float64)
        raise ValueError(
            f"row {block.ids[at]:,} of {table_name} has values from {wide.min():.6g} to"
            f" {wide.max():.6g}, which {target.precision} cannot hold. Set that row, or choose"
            " another precision."
        )
    return Block(block.ids, {**block.arrays, ROWS: rows})


def as_floats(rows: np.ndarray, spec: Spec) -> np.ndarray:
    if spec.codec is None:
        return rows
    return np.asarray(_decode(padded_to_power_of_two(rows), spec.codec))[: len(rows)]


@functools.partial(jax.jit, static_argnums=1)
def _encode(values: jax.Array, codec: Codec) -> tuple[jax.Array, jax.Array]:
    return _codecs.encode(values, codec), _codecs.holds(values, codec)


_decode = jax.jit(_codecs.decode, static_argnums=1)
