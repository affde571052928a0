"""Finds the missing values in other libraries' columns, which `np.asarray` makes into real ones.

It gives a masked entry the value under its mask, and a null the last category, or NaN.
"""

import sys
from typing import Any

import numpy as np

_PLAIN = frozenset({int, float, bool, str, bytes, np.ndarray})


def has_missing(values: Any) -> bool:
    if isinstance(values, list | tuple):
        return not _PLAIN.issuperset(map(type, values)) and any(map(has_missing, values))
    if isinstance(values, np.ndarray | np.generic):
        return bool(np.ma.is_masked(values))
    if (pd := sys.modules.get("pandas")) is not None:
        if isinstance(values, pd.DataFrame):
            return any(has_missing(column) for _, column in values.items())
        values = values.array if isinstance(values, pd.Series | pd.Index) else values
        if isinstance(values, pd.arrays.ArrowExtensionArray):
            values = values.__arrow_array__()
        elif isinstance(values, pd.api.extensions.ExtensionArray):
            # Among NumPy's floats, NaN is a value like any other.
            return not isinstance(values, pd.arrays.NumpyExtensionArray) and values.isna().any()
    if (pa := sys.modules.get("pyarrow")) is not None:
        if isinstance(values, pa.Table | pa.RecordBatch):
            return any(map(has_missing, values.columns))
        if isinstance(values, pa.Array | pa.ChunkedArray):
            return decoded(values).null_count > 0
    return False


def decoded(column: Any) -> Any:
    """An Arrow column as plain values. An encoded one's `null_count` misses its values' nulls."""
    import pyarrow as pa
    import pyarrow.compute as pc

    if isinstance(kind := column.type, pa.BaseExtensionType):
        chunks = [chunk.storage for chunk in getattr(column, "chunks", [column])]
        return decoded(pa.chunked_array(chunks, kind.storage_type))
    if pa.types.is_run_end_encoded(kind):
        return decoded(pc.run_end_decode(column))
    if pa.types.is_dictionary(kind):
        chunks = [chunk.dictionary_decode() for chunk in getattr(column, "chunks", [column])]
        return decoded(pa.chunked_array(chunks, kind.value_type))
    return column
