"""Reads Arrow columns of ids."""

from typing import Any

import numpy as np

from jembed._core._missing import decoded
from jembed._ids._payload import Payload, map_payload


def read_column(
    column: Any, weights: Any | None, payload: Payload | None
) -> tuple[np.ndarray, np.ndarray, Any, dict | None]:
    """The flat ids, each bag's length, and the flat weights and payload, without null ids."""
    values, lengths = _flatten_numbers(column, "the ids")
    present = values.is_valid().to_numpy(zero_copy_only=False)

    def beside(column: Any, what: str) -> np.ndarray:
        own, counts = flatten(column, what)
        if not np.array_equal(lengths, np.ones(len(own)) if counts is None else counts):
            raise ValueError(
                f"the lists of {what} are not as long as the ids'. Give one for each id."
            )
        if (own := own.filter(present)).null_count:
            raise ValueError(f"an id has a null in {what}. Fill it, or make the id null too.")
        array = own.to_numpy(zero_copy_only=False)
        return np.zeros(0, np.float32) if array.dtype == object and not array.size else array

    flat_weights = None if weights is None else beside(weights, "the weights")
    ids = values.drop_null().to_numpy(zero_copy_only=False)
    return ids, count_present(present, lengths), flat_weights, map_payload(beside, payload)


def count_present(is_present: Any, lengths: np.ndarray) -> np.ndarray:
    """Each list's length without its missing items."""
    kept_before = np.concatenate([[0], np.cumsum(is_present, dtype=np.int64)])
    return np.diff(kept_before[np.cumsum(lengths)], prepend=0)


def flatten(column: Any, what: str) -> tuple[Any, np.ndarray | None]:
    """Its plain values, and each list's length if it is a column of lists."""
    try:
        import pyarrow as pa
        import pyarrow.compute as pc
    except ImportError as error:
        raise ImportError("Bags.from_arrow needs pyarrow: pip install pyarrow") from error

    if not isinstance(column, pa.Array | pa.ChunkedArray):
        if isinstance(column, pa.Table | pa.RecordBatch) or not hasattr(
            column, "__arrow_c_stream__"
        ):
            raise TypeError(f"{what} must be one Arrow column, not a {type(column).__name__}.")
        column = pa.chunked_array(column)
    if not hasattr((column := decoded(column)).type, "value_field"):
        return column, None
    # Both follow a slice's offset, and pass over the values that a null list may hide.
    lengths = pc.list_value_length(column).fill_null(0).to_numpy(zero_copy_only=False)
    if hasattr((values := decoded(pc.list_flatten(column))).type, "value_field"):
        raise TypeError(
            f"the column holds lists of lists ({column.type}), but a bag is one flat list."
            " pyarrow.compute.list_flatten(column) has a bag for each inner list."
        )
    return values, lengths


def _flatten_numbers(column: Any, what: str) -> tuple[Any, np.ndarray]:
    column, lengths = flatten(column, what)
    import pyarrow as pa

    if pa.types.is_null(column.type):
        column = column.cast(pa.int32())
    if not (pa.types.is_integer(column.type) or pa.types.is_floating(column.type)):
        raise TypeError(
            f"{what} must be numbers, but the column holds {column.type}."
            " jembed.hash_ids maps strings to ids, and Keys.from_strings to keys."
        )
    return column, np.ones(len(column), np.int64) if lengths is None else lengths
