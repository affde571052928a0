"""The call of the C++ handler that swaps the records of offloaded tables' caches."""

from collections.abc import Sequence

import jax
import numpy as np
from jax import Array, ShapeDtypeStruct


def exchange(
    arrays: Sequence[Array],
    starts: Array,
    leaving: Array,
    headers: Array,
    arriving: Array,
    records: Array,
    tags: Array,
) -> tuple[Array, list[Array]]:
    """Returns the records of the `leaving` slots, and the arrays with `records` in `arriving`.

    `starts` is [2, caches + 1], and says where each cache's part of those two lists starts.
    """
    inputs = starts, leaving, headers, arriving, records, tags
    taken, *results = jax.ffi.ffi_call(
        "jembed_exchange",
        [
            ShapeDtypeStruct((leaving.size, records.shape[1]), np.uint32),
            *(ShapeDtypeStruct(array.shape, array.dtype) for array in arrays),
        ],
        input_output_aliases={len(inputs) + i: 1 + i for i in range(len(arrays))},
    )(*inputs, *arrays)
    return taken, results
