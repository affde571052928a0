"""How many bytes one device's collectives hold. The exchanges and the planner both go by this.

A collective counts as the larger of its input and its output, and an all-reduce twice.
"""

import numpy as np

from jembed.sharding._schemes import Transport

ID_BYTES = 4


def bucket_size(num_ids: int, num_shards: int, transport: Transport) -> int:
    """How many rows a device can send to each owner in one round."""
    return min(max(int(transport.slack * num_ids) // num_shards, 1), num_ids)


def wire_dtype(dtype: np.dtype, transport: Transport) -> np.dtype:
    wanted = transport.wire_dtype
    return dtype if wanted is None or wanted.itemsize >= dtype.itemsize else wanted


def in_buckets(num_ids: int, num_shards: int, row_bytes: int, transport: Transport) -> int:
    """One round of ids and their rows, or of ids and their gradients."""
    return num_shards * bucket_size(num_ids, num_shards, transport) * (ID_BYTES + row_bytes)


def of_bags(num_ids: int, num_bags: int, row_bytes: int, weighted: bool) -> int:
    """One device's ids and offsets, and a row for each of its bags."""
    return ID_BYTES * (num_ids * (1 + weighted) + num_bags + 1) + num_bags * row_bytes


def of_entries(num_ids: int, num_bags: int, row_bytes: int, weighted: bool) -> int:
    """One device's factored gradient."""
    return ID_BYTES * num_ids * (2 + weighted) + num_bags * row_bytes


def of_dense_sum(num_rows: int, width: int) -> int:
    """An all-reduce of a float32 gradient, and of a mark for each row that it touches."""
    return 2 * 4 * num_rows * (width + 1)


def uses_buckets(bucket_bytes: int, gathered_bytes: int, transport: Transport) -> bool:
    if transport.exchange is None:
        return bucket_bytes < gathered_bytes
    return transport.exchange == "all_to_all"
