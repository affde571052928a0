"""Tables that are spread over a mesh of devices."""

import importlib
from typing import TYPE_CHECKING, Any

from jembed._core._values import value_of
from jembed._primitives._lookup_primitives import pool, scatter
from jembed.sharding._delivery import scatter_to_owners
from jembed.sharding._feeding import shard_batch
from jembed.sharding._fetching import pool_from_owners
from jembed.sharding._rows import ShardedValue
from jembed.sharding._schemes import ColumnWise, Grid, Replicated, RowWise, TableWise
from jembed.sharding._sharded_table import ShardedTable

if TYPE_CHECKING:
    from jembed.sharding.planner._planner import plan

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

# The layers below know nothing of meshes, and learn here how to reach a sharded table's rows.
pool.register_exchange(pool_from_owners)
scatter.register_exchange(scatter_to_owners)
value_of.register(ShardedTable, ShardedValue)


def __getattr__(name: str) -> Any:
    """The planner stands on tables and rules, which themselves stand on this package."""
    if name != "plan":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return importlib.import_module(f"{__name__}.planner._planner").plan
