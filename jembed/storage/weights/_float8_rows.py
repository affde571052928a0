"""Reads 8-bit floats with the scales that lie beside them, as float32.

A "float8" table that is given those values keeps them exactly, if the scales are powers of two.
"""

from collections.abc import Iterator

import jax.numpy as jnp
import numpy as np

from jembed.storage.weights._names import Arrays, readable
from jembed.storage.weights._stored_arrays import StoredArray

SCALES = "_scale"


def is_float8(array: StoredArray) -> bool:
    return array.dtype is not None and array.dtype.name.startswith("float8")


def with_scales(arrays: Arrays, key: str) -> StoredArray:
    """Without scales, as in TorchRec's NFP8, the codes are the values."""
    # Despite its name, DeepSeek's "scale_inv" multiplies too.
    names = key + SCALES, key + "_scale_inv", key.removesuffix("weight") + "scale"
    codes, name = arrays[key], next((name for name in names if name in arrays), None)
    if name is None or len(codes.shape) != 2:
        return codes
    scales = readable(arrays, name)
    is_float = scales.dtype is not None and jnp.issubdtype(scales.dtype, jnp.floating)
    shape = (*scales.shape, 1, 1)[:2]
    sizes = [*map(_block_size, codes.shape, shape)]
    # One axis of another length may as well be for the columns as for blocks of rows.
    is_clear = len(scales.shape) == 2 or scales.shape in ((), (1,), codes.shape[:1])
    if not (is_float or scales.dtype == np.uint8) or not is_clear or 0 in sizes:
        raise ValueError(
            f"{name!r} is {scales.dtype} {list(scales.shape)}, which is not a scale for each block"
            f" of {key!r} {list(codes.shape)}. Give it the shape [row blocks, column blocks]."
        )
    columns = np.arange(codes.shape[1]) // sizes[1]

    def stream(num_rows: int) -> Iterator[np.ndarray]:
        whole, start = scales.whole().reshape(shape), 0
        for block in codes.blocks(num_rows):
            own = whole[np.arange(start, start := start + len(block)) // sizes[0]]
            own = own if is_float else own.view(jnp.float8_e8m0fnu)
            with np.errstate(over="ignore", invalid="ignore"):
                values = block.astype(np.float32) * own.astype(np.float32)[:, columns]
            yield values

    return StoredArray(
        codes.shape, np.dtype(np.float32), lambda: next(stream(codes.shape[0])), stream
    )


def _block_size(size: int, count: int) -> int:
    """Such that `count` blocks cover `size`: a power of two if any does. 0 if none fits."""
    if not 0 < count <= size:
        return 0
    least = -(-size // count)
    fitting = (1 << (least - 1).bit_length(), *[least] * (size % count == 0))
    return next((each for each in fitting if -(-size // each) == count), 0)
