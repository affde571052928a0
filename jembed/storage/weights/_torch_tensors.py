"""Reads the kinds of tensor that PyTorch's and TorchRec's state dicts hold, without importing them.

Nothing here is collective, since the other ranks may not be making the same call.
"""

import math
import sys
from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp
import numpy as np

from jembed.storage.weights._stored_arrays import StoredArray

_PACKED_BITS = {"UInt4Tensor": 4, "UInt2Tensor": 2}

Part = tuple[tuple[int, ...], Any]
"""Where a plain tensor starts within the whole, and that tensor."""


def is_tensor(value: Any) -> bool:
    return any(cls.__module__ == "torch" and cls.__name__ == "Tensor" for cls in type(value).mro())


def from_tensor(tensor: Any) -> StoredArray:
    """It copies nothing until it is read, and an error waits until then too."""
    shape: tuple[int, ...] = ()
    try:
        # The size method of a ShardedTensor needs a process group, which those for inference lack.
        shape = tuple(tensor.metadata().size if hasattr(tensor, "metadata") else tensor.size())
        parts = _parts_of(tensor, shape)
        if (bits := _PACKED_BITS.get(type(parts[0][1]).__name__)) is not None:
            # Their shape counts codes, and a view is TorchRec's way to get the bytes.
            parts = [(corner, part.view(part.dtype)) for corner, part in parts]
            shape = (shape[0], parts[0][1].shape[1])
        dtype = _to_numpy(parts[0][1][:0] if shape else parts[0][1]).dtype
    except (ValueError, TypeError, RuntimeError, AttributeError) as error:
        return StoredArray.unreadable(shape, str(error).rstrip("."))

    def overlaps(start: int, stop: int) -> Iterator[tuple[tuple[slice, ...], Any]]:
        """Each part's share of these rows, and where it lies among them."""
        for (first, *corner), part in parts:
            low, high = max(start, first), min(stop, first + part.shape[0])
            if low < high:
                others = (slice(at, at + n) for at, n in zip(corner, part.shape[1:], strict=True))
                own = part.detach()[low - first : high - first]
                yield (slice(low - start, high - start), *others), own

    def read(start: int, stop: int) -> np.ndarray:
        if len(parts) == 1:
            return _to_numpy(parts[0][1][start:stop])
        rows = np.empty((stop - start, *shape[1:]), dtype)
        for index, own in overlaps(start, stop):
            rows[index] = _to_numpy(own)
        return rows

    def stream(num_rows: int) -> Iterator[np.ndarray]:
        return (read(at, min(at + num_rows, shape[0])) for at in range(0, shape[0], num_rows))

    def whole() -> np.ndarray:
        return read(0, shape[0]) if shape else _to_numpy(parts[0][1])

    def put(start: int, rows: np.ndarray) -> None:
        if not shape:
            parts[0][1].detach().fill_(rows.item())
        for index, own in overlaps(start, start + len(rows)) if shape else ():
            own.copy_(own.new_tensor(rows[index].astype(dtype)))

    return StoredArray(shape, dtype, whole, stream, "fbgemm" if bits else None, bits, put=put)


def _parts_of(tensor: Any, shape: tuple[int, ...]) -> list[Part]:
    fix = "its gather method"
    if hasattr(tensor, "to_local"):  # A DTensor
        fix = "its full_tensor method"
        if any(placement.is_partial() for placement in tensor.placements):
            raise ValueError(f"it is only this rank's term of a sum. Complete it with {fix}")
        tensor = tensor.to_local()
    if hasattr(tensor, "local_offsets"):  # TorchRec's LocalShardsWrapper
        parts = list(zip(map(tuple, tensor.local_offsets()), tensor.local_shards(), strict=True))
    elif hasattr(tensor, "local_shards"):  # A ShardedTensor
        parts = [(tuple(s.metadata.shard_offsets), s.tensor) for s in tensor.local_shards()]
    else:
        parts = [((0,) * len(shape), tensor)]
    if any(any(corner[1:]) and str(part.dtype) == "torch.uint8" for corner, part in parts):
        raise ValueError(
            "its columns are sharded, and each shard has scales of its own. Load the table as it"
            " was before it was sharded"
        )
    if not parts or sum(math.prod(part.size()) for _, part in parts) != math.prod(shape):
        raise ValueError(f"other ranks have some of its rows. Collect them first, with {fix}")
    if any(part.is_meta for _, part in parts):
        raise ValueError("it is on the meta device, which has no values. Load the weights first")
    if any(str(part.layout) != "torch.strided" for _, part in parts):
        raise ValueError("it is sparse. Convert it with its to_dense method")
    return parts


def _to_numpy(tensor: Any) -> np.ndarray:
    tensor = tensor.detach().cpu()
    if tensor.is_quantized:
        raise ValueError("it has a quantized dtype. Convert it with its dequantize method")
    name = str(tensor.dtype).removeprefix("torch.")
    if name.startswith("float8"):  # PyTorch hands neither these nor bfloat16 to NumPy.
        return tensor.view(sys.modules["torch"].uint8).numpy().view(jnp.dtype(name))
    return (tensor.float() if name == "bfloat16" else tensor).numpy()
