"""How many bytes one device's collectives hold. The exchanges and the planner both go by this.

A collective counts as the larger of its input and its output, and an all-reduce twice.
"""

from jembed.sharding._schemes import Transport

ID_BYTES = 4


def of_bags(num_ids: int, num_bags: int, row_bytes: int, weighted: bool) -> int:
    """One device's ids and offsets, and a row for each of its bags."""
    return ID_BYTES * (num_ids * (1 + weighted) + num_bags + 1) + num_bags * row_bytes


def of_entries(num_ids: int, num_bags: int, row_bytes: int, weighted: bool) -> int:
    """One device's factored gradient."""
    return ID_BYTES * num_ids * (2 + weighted) + num_bags * row_bytes


def of_dense_sum(num_rows: int, width: int) -> int:
    """An all-reduce of a float32 gradient, and of a mark for each row that it touches."""
    return 2 * 4 * num_rows * (width + 1)


def choose_exchange(
    transport: Transport, num_owners: int, num_ids: int, row_bytes: int, gathered_bytes: int
) -> tuple[bool, int]:
    """Whether rows or their gradients go in buckets, and the bytes of the way that they take.

    In a bucket, each id has `row_bytes` beside it. Otherwise every owner gets `gathered_bytes`.
    """
    bucket_bytes = transport.bucket_size(num_ids, num_owners) * (ID_BYTES + row_bytes)
    if transport.exchange is None:
        in_buckets = bucket_bytes < gathered_bytes
    else:
        in_buckets = transport.exchange == "all_to_all"
    return in_buckets, num_owners * (bucket_bytes if in_buckets else gathered_bytes)
