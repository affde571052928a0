"""All that jembed takes from the insides of CPython, Flax, Orbax and epath."""

import sys
from typing import Any

from flax import nnx

VALUE_OF_A_VARIABLE = "_raw_value"
"""The attribute in which an `nnx.Variable` keeps it."""


def references_beside(objects: list[Any]) -> list[int]:
    """How many references there are to each, other than that of this list."""
    *counts, alone = map(sys.getrefcount, [*objects, object()])
    return [count - alone - 1 for count in counts]


def is_in_nnx_transform() -> bool:
    context = getattr(sys.modules[nnx.update_context.__module__], "GRAPH_CONTEXT", None)
    return bool(getattr(context, "update_context_stacks", None))


def is_read_only(manager: Any) -> bool:
    """For Orbax's `CheckpointManager`."""
    return getattr(getattr(manager, "_options", None), "read_only", False)


def fsspec_system_of(path: Any) -> Any:
    """None if epath reaches that path through TensorFlow."""
    find = getattr(getattr(path, "_backend", None), "fs", None)
    return find and find(path)
