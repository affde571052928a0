"""Works out each table's precision from what a user passed as `dtype`."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp

from jembed._nn._table_names import key_of
from jembed.optim._assignment import NamedTable

_PRECISIONS = ("int8", "int4", "float8", "bfloat16", "float16", "float32")

Precisions = Mapping[tuple, Sequence[str | None]]
"""By an array's path, those of its tables in order. None stands for the one that a table has."""


def as_precision(dtype: Any) -> str:
    try:
        name = dtype if isinstance(dtype, str) and dtype in _PRECISIONS else jnp.dtype(dtype).name
    except (TypeError, ValueError):
        name = None
    name = "float8" if name == "float8_e4m3fn" else name
    if dtype is None or name not in _PRECISIONS:
        raise ValueError(f"dtype is {dtype!r}. Use one of {', '.join(map(repr, _PRECISIONS))}.")
    return name


def precisions_of(tables: Sequence[NamedTable], dtype: Any) -> Precisions:
    given = dtype if isinstance(dtype, Mapping) else {...: dtype}
    chosen = {key_of(key): None if own is None else as_precision(own) for key, own in given.items()}
    listed = ", ".join(repr(table.names[0]) for table in tables[:20])
    for key in chosen.keys() - {..., *(name for table in tables for name in table.names)}:
        name = repr(key) if isinstance(key, str) else "something else"
        raise ValueError(f"dtype has a precision for {name}, but the tables are: {listed}.")
    precisions: dict[tuple, list[str | None]] = {}
    for table in tables:
        own = next((chosen[name] for name in (*table.names, ...) if name in chosen), None)
        precisions.setdefault(table.path, []).append(own)
    return precisions
