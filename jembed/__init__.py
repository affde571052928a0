"""Fast embedding tables for JAX on CPUs and GPUs."""

from jembed import optim
from jembed._bags import Bags
from jembed._grad import grad, value_and_grad
from jembed._lookups import embedding, embedding_bag, segment_sum
from jembed._modules import Embed, EmbeddingBag
from jembed._optimizer import Optimizer
from jembed._placement import Placement
from jembed._sparse_grad import SparseGrad
from jembed._table_param import TableParam
from jembed._warnings import BadIdWarning, PerformanceWarning

__version__ = "0.1.0"

__all__ = [
    "BadIdWarning",
    "Bags",
    "Embed",
    "EmbeddingBag",
    "Optimizer",
    "PerformanceWarning",
    "Placement",
    "SparseGrad",
    "TableParam",
    "embedding",
    "embedding_bag",
    "grad",
    "optim",
    "segment_sum",
    "value_and_grad",
]
