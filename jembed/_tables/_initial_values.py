"""Makes tables without needing more memory than they take."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import jaxpr_as_fun

from jembed._core._inputs import is_traced
from jembed._core._threefry import fusable
from jembed._kernels import _implementations
from jembed._pickled import pickled
from jembed._primitives._update_primitives import set_rows
from jembed.sharding._mapping import replicate, retyped

Initializer = Callable[..., Array]

BLOCK_BYTES = 8 << 20

_FLAX_DEFAULT = jax.nn.initializers.variance_scaling(1.0, "fan_in", "normal", out_axis=0)


@pickled
def default_initializer(
    key: Array, shape: Sequence[int], dtype: Any = None, out_sharding: Any = None
) -> Array:
    """That of `nnx.Embed`, under a name by which it can be pickled."""
    return _FLAX_DEFAULT(key, shape, dtype, out_sharding)


class Part(NamedTuple):
    """Consecutive rows of an array, and where their initial values come from."""

    num_rows: int
    source: Any
    """An initializer, or an array."""
    key: Array | None


def make_array(parts: Sequence[Part], width: int, dtype: Any, device: Any) -> Array:
    """The parts' rows, one after the other. With a `device`, the result is committed to it."""
    dtype = jax.dtypes.canonicalize_dtype(dtype)
    with contextlib.nullcontext() if device is None else jax.default_device(device):
        if len(parts) == 1 and callable(parts[0].source):
            array = _draw(None, 0, parts[0], width, dtype)
        else:
            array = jnp.zeros((sum(part.num_rows for part in parts), width), dtype)
            first_row = 0
            for part in parts:
                fill = _draw if callable(part.source) else _copy
                array = fill(array, first_row, part, width, dtype)
                first_row += part.num_rows
    if device is not None:
        array = jax.device_put(array, device)
    _implementations.prepare_for_random_access(array)
    return array


def _place(array: Array | None, rows: Array, first_row: Any) -> Array:
    if array is None:
        return rows
    if not (mesh := jax.typeof(array).sharding.mesh).empty:
        rows = retyped(rows, mesh, jax.typeof(array).sharding.spec)
    if _implementations.xla_copies_to_write(array.dtype):
        places = first_row + lax.iota(np.int32, rows.shape[0])
        return set_rows(array, places.astype(np.int32), rows.astype(array.dtype), None)
    return lax.dynamic_update_slice_in_dim(array, rows.astype(array.dtype), first_row, 0)


_place_in_donated = jax.jit(_place, donate_argnums=0)


def _check_shape(values: Any, shape: tuple[int, int]) -> None:
    if tuple(values.shape) != shape:
        raise ValueError(
            f"embedding_init gives the shape {values.shape}, but the table is {shape}."
        )


def _draw(array: Array | None, first_row: int, part: Part, width: int, dtype: np.dtype) -> Array:
    shape = (part.num_rows, width)

    def draw(key: Any) -> Array:
        values = jnp.asarray(part.source(key, shape, dtype))
        _check_shape(values, shape)
        return values

    def draw_directly(function: Callable[[Any], Array]) -> Array:
        values = function(part.key)
        can_donate = array is not None and not is_traced(values)
        return (_place_in_donated if can_donate else _place)(array, values, first_row)

    if part.num_rows * width * dtype.itemsize < BLOCK_BYTES:
        return draw_directly(draw)
    try:
        jaxpr = jax.make_jaxpr(lambda key: draw(fusable(key)))(part.key)
    except (jax.errors.JAXTypeError, jax.errors.JAXIndexError):  # It draws with NumPy, say.
        return draw_directly(draw)

    def draw_fused(key: Any) -> Array:
        return jaxpr_as_fun(jaxpr)(key)[0]

    if is_traced(part.key) or any(np.size(const) > width for const in jaxpr.consts):
        return draw_directly(draw_fused)  # jit would copy such a constant into the program.
    options = _implementations.options_for_unchanged_arithmetic()
    fill = jax.jit(
        lambda array, key: _place(array, draw_fused(key), first_row),
        donate_argnums=0,
        compiler_options=options,
    )
    return fill(array, part.key)


def blocks_of(part: Part, width: int, dtype: np.dtype, whole: bool) -> Iterator[tuple[int, Any]]:
    """An array's rows block by block, so that a memmap or a cast is never in memory whole."""
    source = part.source if hasattr(part.source, "shape") else np.asarray(part.source)
    source = replicate(source)  # An array that is cut along Explicit axes cannot be sliced.
    _check_shape(source, (part.num_rows, width))
    step = part.num_rows if whole else max(1, BLOCK_BYTES // (8 * width))
    for start in range(0, part.num_rows, step):
        block = source[start : start + step]
        yield start, block if isinstance(block, Array) else np.array(block, dtype)


def _copy(array: Array, first_row: int, part: Part, width: int, dtype: np.dtype) -> Array:
    for start, block in blocks_of(part, width, dtype, is_traced(array)):
        array = jax.block_until_ready(_place_in_donated(array, block, first_row + start))
    return array
