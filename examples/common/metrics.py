"""HR@10 and NDCG@10."""

from typing import NamedTuple

import numpy as np
from jax.typing import ArrayLike

import jembed


class Ranking(NamedTuple):
    hr_at_10: float
    ndcg_at_10: float

    def __str__(self) -> str:
        return f"HR@10 {self.hr_at_10:.4f}  NDCG@10 {self.ndcg_at_10:.4f}"


def recommend(
    users: ArrayLike, items: ArrayLike, histories: list[np.ndarray], k: int
) -> np.ndarray:
    """Each user's k best items outside their history, given a vector for each user and item."""
    seen = jembed.Bags.from_lists(histories)
    return np.asarray(jembed.top_k(users, items, min(k, np.shape(items)[0]), exclude=seen)[1])


def measure_ranking(
    users: ArrayLike, items: ArrayLike, histories: list[np.ndarray], targets: np.ndarray
) -> Ranking:
    """Ranks each user's target among all items outside their history. Lower ids win ties."""
    _, places = np.nonzero(recommend(users, items, histories, 10) == targets[:, None])
    return Ranking(
        len(places) / len(targets), float(np.sum(1 / np.log2(places + 2))) / len(targets)
    )


def most_popular(histories: list[np.ndarray], targets: np.ndarray, num_items: int) -> Ranking:
    """The baseline that recommends the same items to everyone."""
    counts = np.bincount(np.concatenate(histories), minlength=num_items)
    return measure_ranking(np.ones((len(histories), 1)), counts[:, None] * 1.0, histories, targets)
