"""Tables that are larger than their device's memory. The layers above use only these names."""

from jembed.offload._eviction import Limits
from jembed.offload._initial_values import are_alike
from jembed.offload._lifecycle import Progress
from jembed.offload._models import batches_yielded, offloaded_tables, use_optimizer
from jembed.offload._optimizer_state import FollowedState, FollowedTags
from jembed.offload._prefetch import prefetch
from jembed.offload._records import RecordArrays, StateColumn
from jembed.offload._table import OffloadedTable
from jembed.offload._unclosed import open_tables
from jembed.offload.cache._device_cache import CacheVariable, first_tags
from jembed.offload.stores._base import StoreError, TierStats
from jembed.offload.stores._client import Flush

__all__ = [
    "CacheVariable",
    "Flush",
    "FollowedState",
    "FollowedTags",
    "Limits",
    "OffloadedTable",
    "Progress",
    "RecordArrays",
    "StateColumn",
    "StoreError",
    "TierStats",
    "are_alike",
    "batches_yielded",
    "first_tags",
    "offloaded_tables",
    "open_tables",
    "prefetch",
    "use_optimizer",
]
