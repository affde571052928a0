"""Checks the arguments that lookups, tables and modules have in common."""

import operator
from typing import Any, Literal, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jembed._core._kernel_types import MAX_ROWS, IdPolicy, OutOfRange

Mode = Literal["sum", "mean", "sqrtn", "max"]


def check_choice(argument: str, value: Any, choices: tuple) -> None:
    if not any(
        value is choice or (isinstance(value, str) and value == choice) for choice in choices
    ):
        raise ValueError(f"{argument} is {value!r}. Use one of {', '.join(map(repr, choices))}.")


def table_name_of(name: str | None) -> str:
    return "the table" if name is None else f"table {name!r}"


def id_policy(
    num_rows: int, padding_id: int | None, out_of_range: OutOfRange, name: str | None
) -> IdPolicy:
    table_name = table_name_of(name)
    if isinstance(num_rows, int) and num_rows > MAX_ROWS:
        raise ValueError(f"{table_name} has {num_rows:,} rows; split it into at most {MAX_ROWS:,}.")
    check_choice("out_of_range", out_of_range, get_args(OutOfRange))
    if padding_id is not None:
        try:
            padding_id = operator.index(padding_id)
        except TypeError:
            raise TypeError(f"padding_id must be a Python integer, not {padding_id!r}.") from None
    return IdPolicy(num_rows, padding_id, out_of_range, table_name)


def result_dtype(table: Any, dtype: DTypeLike | None) -> np.dtype:
    if dtype is None:
        return table.dtype
    if not jnp.issubdtype(dtype, jnp.floating):
        raise TypeError(f"dtype must be a float type, not {np.dtype(dtype)}.")
    return jax.dtypes.canonicalize_dtype(dtype)


def check_mode(mode: Any) -> None:
    check_choice("mode", mode, (*get_args(Mode), None))


def names_along(keys: tuple[str, ...]) -> list[str]:
    """Each run of the keys on a path in a batch: the innermost first, and then the longest."""
    return [".".join(keys[start:end]) for end in range(len(keys), 0, -1) for start in range(end)]
