"""Fast embedding tables for JAX on CPUs and GPUs."""

import importlib
import sys
from types import ModuleType

from jembed import _legacy, _pickled, linen, optim, sharding
from jembed._attention._attention import jagged_attention
from jembed._autodiff._grad import grad, value_and_grad, without_table_copies
from jembed._autodiff._sparse_grad import SparseGrad
from jembed._core._fault_log import flush_warnings
from jembed._core._offload_options import BackendType, Offload
from jembed._core._warnings import BadIdWarning, PerformanceWarning, RecoveryWarning
from jembed._ids._bags import Bags
from jembed._ids._hashing import hash_ids
from jembed._ids._keys import Keys
from jembed._ids._ngrams import NgramHasher
from jembed._ids._packed import PackedFeatures
from jembed._ids._slots import Slots
from jembed._ids._split_keys import SplitKeys
from jembed._nn._collection import EmbeddingCollection
from jembed._nn._modules import Embed, EmbeddingBag
from jembed._nn._optimizer import Optimizer
from jembed._nn._tree_optimizer import TreeOptimizer
from jembed._ops._indexing import batch_index_select, index_add, index_select
from jembed._ops._lookups import embedding, embedding_bag, segment_sum
from jembed._ops._sequences import pad_sequences
from jembed._ops._unique import unique
from jembed._primitives._quantized import QuantizedTable
from jembed._scoring._sampled_softmax import sampled_softmax_cross_entropy
from jembed._scoring._sampler import NegativeSampler
from jembed._scoring._softmax import softmax_cross_entropy
from jembed._scoring._top_k import top_k
from jembed._serving._binding import bind_lookup
from jembed._serving._export import export
from jembed._serving._freezing import for_serving, quantize
from jembed._serving._server import Server
from jembed._system._interrupts import uninterrupted
from jembed._tables._placement import Placement
from jembed._tables._table import Table
from jembed._tables._table_param import TableParam
from jembed.offload import StoreError, prefetch
from jembed.storage.checkpoints._checkpoints import Checkpoint, restore, save
from jembed.storage.checkpoints._manifest import CheckpointError
from jembed.storage.checkpoints._warm_start import WarmStartReport, warm_start
from jembed.storage.deltas._deltas import apply_delta, fold_deltas, save_delta
from jembed.storage.weights._weights import load_tables, read_table, save_tables

__version__ = "0.2.0"

__all__ = [
    "BackendType",
    "BadIdWarning",
    "Bags",
    "Checkpoint",
    "CheckpointError",
    "Embed",
    "EmbeddingBag",
    "EmbeddingCollection",
    "Keys",
    "NegativeSampler",
    "NgramHasher",
    "Offload",
    "Optimizer",
    "PackedFeatures",
    "PerformanceWarning",
    "Placement",
    "QuantizedTable",
    "RecoveryWarning",
    "Server",
    "Slots",
    "SparseGrad",
    "SplitKeys",
    "StoreError",
    "Table",
    "TableParam",
    "TreeOptimizer",
    "WarmStartReport",
    "apply_delta",
    "batch_index_select",
    "bind_lookup",
    "embedding",
    "embedding_bag",
    "export",
    "flush_warnings",
    "fold_deltas",
    "for_serving",
    "grad",
    "hash_ids",
    "index_add",
    "index_select",
    "jagged_attention",
    "linen",
    "load_tables",
    "optim",
    "pad_sequences",
    "prefetch",
    "quantize",
    "read_table",
    "restore",
    "sampled_softmax_cross_entropy",
    "save",
    "save_delta",
    "save_tables",
    "segment_sum",
    "sharding",
    "softmax_cross_entropy",
    "top_k",
    "uninterrupted",
    "unique",
    "value_and_grad",
    "warm_start",
    "without_table_copies",
]

for _package in (optim, sharding, sys.modules[__name__]):
    _pickled.publish(_package)
_legacy.install()


def __getattr__(name: str) -> ModuleType:
    if name == "orbax":  # Orbax is optional, and takes a second to import.
        return importlib.import_module("jembed.orbax")
    raise AttributeError(f"module 'jembed' has no attribute {name!r}")
