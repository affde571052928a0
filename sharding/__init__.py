"""Tables that are spread over a mesh of devices."""

import importlib
from typing import TYPE_CHECKING, Any

# These three register the exchanges with the primitives, and sharded tables with `value_of`.
from jembed.sharding import _delivery, _fetching, _sharded_value  # noqa: F401
from jembed.sharding._feeding import shard_batch
from jembed.sharding._schemes import ColumnWise, Grid, Replicated, RowWise, TableWise
from jembed.sharding._sharded_table import ShardedTable

if TYPE_CHECKING:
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


def __getattr__(name: str) -> Any:
    """The planner stands on tables and rules, which themselves stand on this package."""
    if name != "plan":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return importlib.import_module(f"{__name__}._planner").plan
