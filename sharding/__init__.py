"""Tables that are spread over a mesh of devices."""

import importlib
from typing import TYPE_CHECKING, Any

from jembed.sharding._schemes import ColumnWise, Grid, Replicated, RowWise, TableWise
from jembed.sharding._sharded_table import ShardedTable

if TYPE_CHECKING:
    from jembed.sharding._feeding import shard_batch
    from jembed.sharding._planner import plan

__all__ = [
    "ColumnWise",
    "Grid",
    "Replicated",
    "RowWise",
    "ShardedTable",
    "TableWise",
    "plan",
    "shard_batch",
]

# These stand on the modules, which themselves stand on the rest of this package.
_IMPORTED_LATER = {"plan": "_planner", "shard_batch": "_feeding"}


def __getattr__(name: str) -> Any:
    if name not in _IMPORTED_LATER:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_IMPORTED_LATER[name]}"), name)
