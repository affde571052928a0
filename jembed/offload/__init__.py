"""Tables that are larger than their device's memory. What is public is exported by `jembed`.

The names here are for checkpoints.
"""

from jembed.offload._device_cache import CacheVariable
from jembed.offload._format import Block, StateColumn
from jembed.offload._models import batches_yielded, offloaded_tables
from jembed.offload._open_table import Progress
from jembed.offload._table import OffloadedTable

__all__ = [
    "Block",
    "CacheVariable",
    "OffloadedTable",
    "Progress",
    "StateColumn",
    "batches_yielded",
    "offloaded_tables",
]
