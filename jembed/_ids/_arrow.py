"""Reads Arrow columns of ids."""

from typing import Any

import numpy as np

from jembed._core._missing import decoded


def read_column(column: Any, weights: Any | None) -> tuple[np.ndarray, np.ndarray, Any]:
    """The flat ids, each bag's length and the flat weights, without null ids."""
    values, lengths = _flatten_numbers(column, "the ids")
    present = values.is_valid().to_numpy(zero_copy_only=False)
    flat_weights = None
    if weights is not None:
        weight_values, weight_counts = _flatten_numbers(weights, "the weights")
        if not np.array_equal(lengths, weight_counts):
            raise ValueError(
                "the weights' lists are not as long as the ids'. Give one for each id."
            )
        weight_values = weight_values.filter(present)
        if weight_values.null_count:
            raise ValueError("an id has a null weight. Fill it, or make the id null too.")
        flat_weights = weight_values.to_numpy(zero_copy_only=False)
    kept_before = np.concatenate([[0], np.cumsum(present)])
    lengths = np.diff(kept_before[np.cumsum(lengths)], prepend=0)
    return values.drop_null().to_numpy(zero_copy_only=False), lengths, flat_weights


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
