"""HR@10, NDCG@10 and AUC."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pandas as pd
from jax.typing import ArrayLike

_USERS_AT_ONCE = 256


class Ranking(NamedTuple):
    hr_at_10: float
    ndcg_at_10: float

    def __str__(self) -> str:
        return f"HR@10 {self.hr_at_10:.4f}  NDCG@10 {self.ndcg_at_10:.4f}"


def measure_ranking(
    score: Callable[[list[np.ndarray]], ArrayLike], histories: list[np.ndarray], targets: np.ndarray
) -> Ranking:
    """Ranks each user's target among all items outside their history. Lower ids win ties.

    `score` takes some histories, and returns a score for each of them and each item.
    """
    ranks = []
    for start in range(0, len(histories), _USERS_AT_ONCE):
        users = slice(start, start + _USERS_AT_ONCE)
        scores = np.asarray(score(histories[users]))
        ranks += list(map(_rank, scores, histories[users], targets[users]))
    gains = [1 / np.log2(rank + 1) for rank in ranks if rank <= 10]
    return Ranking(len(gains) / len(ranks), float(sum(gains)) / len(ranks))


def most_popular(histories: list[np.ndarray], targets: np.ndarray, num_items: int) -> Ranking:
    """The baseline that recommends the same items to everyone."""
    counts = np.bincount(np.concatenate(histories), minlength=num_items)
    return measure_ranking(
        lambda some: np.broadcast_to(counts, (len(some), num_items)), histories, targets
    )


def auc(labels: np.ndarray, scores: np.ndarray) -> float:
    """The chance that a positive row scores above a negative one. A tie counts as half."""
    positives, negatives = int(labels.sum()), int((~labels).sum())
    rank_sum = pd.Series(scores, dtype=float).rank().to_numpy()[labels].sum()
    return float(rank_sum - positives * (positives + 1) / 2) / (positives * negatives)


def _rank(scores: np.ndarray, history: np.ndarray, target: int) -> float:
    # No comparison with NaN is true, so a model that has diverged would otherwise rank first.
    if np.isnan(scores[target]) or target in history:
        return np.inf
    is_ahead = scores > scores[target]
    is_ahead[:target] |= scores[:target] == scores[target]
    is_ahead[history] = False
    return int(np.count_nonzero(is_ahead)) + 1
