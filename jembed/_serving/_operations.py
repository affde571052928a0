"""Writes a call of a deferred operation as a placeholder with JSON, and makes that call later."""

import dataclasses
import json
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jembed._blocks._table_rows import Spec
from jembed._core._deferred import OPERATIONS
from jembed._core._host_reports import report_if
from jembed._core._kernel_types import IdPolicy, Window
from jembed._core._values import value_of
from jembed._ids import _bad_ids
from jembed._ids._bags import Bags
from jembed._ids._split_keys import SplitKeys
from jembed._primitives._quantized import QuantizedTable
from jembed._tables._key_index import RowKeys
from jembed._tables._layout import Location

PLACEHOLDER = "jembed_operation"
"""The target of a placeholder's custom call."""

_RECORDS: dict[str, tuple[type, tuple[str, ...]]] = {
    "policy": (IdPolicy, ("num_rows", "padding_id", "out_of_range", "table_name")),
    "window": (Window, ("first_row", "num_rows")),
    "location": (Location, ("window", "policy", "implementation", "max_norm")),
    "row_keys": (RowKeys, ("high", "low", "is_present")),
    "bags": (Bags, ("ids", "offsets", "weights")),
    "keys": (SplitKeys, ("halves", "offsets", "weights")),
}
"""By their tags in the format, the types and the fields that are stored."""

Run = Callable[[str, dict[str, Any]], Any]
"""Makes the call of the operation with this name."""


def placeholder(name: str, arguments: dict[str, Any], results: Sequence[Any]) -> Sequence[Array]:
    operands: list[Any] = []
    text = json.dumps([name, {key: _encode(each, operands) for key, each in arguments.items()}])
    types = [jax.ShapeDtypeStruct(each.shape, each.dtype) for each in results]
    options: Any = {"custom_call_api_version": 2, "legacy_backend_config": text}
    return jax.ffi.ffi_call(PLACEHOLDER, types, **options)(*operands)


def _encode(value: Any, operands: list[Any]) -> Any:
    if jax.export.is_symbolic_dim(value):  # An empty array has its value once the sizes are known.
        operands.append(jnp.zeros((value, 0), np.int32))
        return {"size": len(operands) - 1}
    if isinstance(value, Array):
        operands.append(value)
        return {"operand": len(operands) - 1}
    if isinstance(value, QuantizedTable):
        precision = value_of(value).precision
        return {"quantized": [precision, value.shape[-1], _encode(value.packed, operands)]}
    for tag, (kind, fields) in _RECORDS.items():
        if isinstance(value, kind):
            return {tag: {field: _encode(getattr(value, field), operands) for field in fields}}
    if isinstance(value, list | tuple):
        return [_encode(each, operands) for each in value]
    if isinstance(value, np.dtype | type):
        return {"dtype": jnp.dtype(value).name}
    if isinstance(value, bool | int | float | str | np.generic | None):
        return value.item() if isinstance(value, np.generic) else value
    raise TypeError(
        f"the function gives a lookup or top_k a {type(value).__name__}, which an export cannot"
        " store. Make it one of the function's inputs, and pass no placement."
    )


def _decode(value: Any, operands: Sequence[Array], is_quiet: bool) -> Any:
    if isinstance(value, list):
        return tuple(_decode(each, operands, is_quiet) for each in value)
    if not isinstance(value, dict):
        return value
    ((tag, content),) = value.items()
    if tag in ("operand", "size"):
        return operands[content] if tag == "operand" else len(operands[content])
    if tag == "dtype":
        return jnp.dtype(content)
    if tag == "quantized":
        precision, width, packed = _decode(content, operands, is_quiet)
        return QuantizedTable.tree_unflatten(Spec(0, width, precision).codec, [packed])  # type: ignore[arg-type]
    record = _RECORDS[tag][0](**{f: _decode(x, operands, is_quiet) for f, x in content.items()})
    is_muted = is_quiet and tag == "policy"
    return dataclasses.replace(record, out_of_range="skip") if is_muted else record


def read_call(text: str, operands: Sequence[Array], is_quiet: bool) -> tuple[str, dict[str, Any]]:
    """A placeholder's name and arguments. If it `is_quiet`, the call reports nothing."""
    name, stored = json.loads(text)
    arguments = {key: _decode(each, operands, is_quiet) for key, each in stored.items()}
    return name, arguments | {"faulty": False} if is_quiet and name == "report" else arguments


def _report(faulty: Array, summary: str, fails: bool) -> Array:
    def report(_: Any) -> None:
        if fails:
            raise ValueError(summary)
        _bad_ids.show(summary, summary)

    return report_if(jnp.asarray(faulty), report, np.int32(0), fails=fails)


OPERATIONS["report"] = _report
