"""Sparse optimizers, and operations on gradients that may be sparse."""

from jembed.optim._base import Rule
from jembed.optim._dense_optimizer import dense_only
from jembed.optim._gradients import accumulate, all_finite, clip_by_global_norm, global_norm, scale
from jembed.optim._rules import (
    adagrad,
    adam,
    ftrl,
    lamb,
    lars,
    momentum,
    partial_rowwise_adam,
    rowwise_adagrad,
    sgd,
)
from jembed.optim._wrappers import from_optax, frozen

__all__ = [
    "Rule",
    "accumulate",
    "adagrad",
    "adam",
    "all_finite",
    "clip_by_global_norm",
    "dense_only",
    "from_optax",
    "frozen",
    "ftrl",
    "global_norm",
    "lamb",
    "lars",
    "momentum",
    "partial_rowwise_adam",
    "rowwise_adagrad",
    "scale",
    "sgd",
]
