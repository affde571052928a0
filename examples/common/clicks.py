"""Rows for a model that predicts yes or no, from Criteo's log or from MovieLens."""

import dataclasses
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import pandas as pd

import jembed
from common import DataError
from common.datasets import (
    CRITEO_CATEGORIES,
    CRITEO_COUNTS,
    PADDING,
    MovieLens,
    load_criteo,
    load_movielens,
)
from common.splits import in_last_fifth

MAX_TABLE_ROWS = 1_000_000
# An average starts as if it had this many ratings of the overall mean.
PRIOR_RATINGS = 5
HISTORY_LENGTH = 8


@dataclasses.dataclass
class Rows:
    """`labels` is [rows] and `numbers` [rows, n]. A feature's ids are [rows], or padded bags."""

    labels: np.ndarray
    numbers: np.ndarray
    ids: dict[str, np.ndarray]

    def take(self, which: np.ndarray | slice) -> Self:
        ids = {name: column[which] for name, column in self.ids.items()}
        return type(self)(self.labels[which], self.numbers[which], ids)

    def features(self) -> dict[str, np.ndarray | jembed.Bags]:
        return {
            name: column if column.ndim == 1 else jembed.Bags.from_padded(column, PADDING)
            for name, column in self.ids.items()
        }


class Clicks(NamedTuple):
    train: Rows
    held_out: Rows
    table_sizes: dict[str, int]


def load_clicks(path: Path | None, validate: bool) -> Clicks:
    """With `validate`, the last fifth is dropped, and the last fifth of the rest is held out."""
    if path is None or path.is_dir():
        return _from_movielens(load_movielens(path), validate)
    return _from_criteo(load_criteo(path), validate)


def _from_criteo(log: pd.DataFrame, validate: bool) -> Clicks:
    if validate:
        log = log[~in_last_fifth(np.zeros(len(log)))]
    is_held_out = in_last_fifth(np.zeros(len(log)))
    # With room to spare, few categories share a row.
    sizes = {
        name: min(10 * log.loc[~is_held_out, name].nunique(), MAX_TABLE_ROWS)
        for name in CRITEO_CATEGORIES
    }
    ids = {name: jembed.hash_ids(log[name].to_numpy(), size) for name, size in sizes.items()}
    numbers = np.arcsinh(log[CRITEO_COUNTS].fillna(0).to_numpy())
    return _split(Rows(log["label"].to_numpy(bool), numbers, ids), is_held_out, sizes)


def _from_movielens(data: MovieLens, validate: bool) -> Clicks:
    """The label is whether a rating is 4 or more."""
    ratings = data.ratings
    if validate:
        ratings = ratings[~in_last_fifth(ratings["user"].to_numpy())]
    users, films = ratings["user"].to_numpy(), ratings["item"].to_numpy()
    is_held_out = in_last_fifth(users)
    known_stars = ratings["rating"].mask(is_held_out)
    numbers = np.c_[_earlier_ratings(known_stars, users), _earlier_ratings(known_stars, films)]
    ids = {"user": users, "film": films, "genres": data.genres[films]}
    sizes = {"user": int(users.max()) + 1, "film": data.num_films, "genres": data.num_genres}
    # A history of the films themselves lets the model learn rows by heart, and lowers its AUC.
    ids["history"], sizes["history"] = _history(data.genres[films, 0], users), data.num_genres
    return _split(Rows(ratings["rating"].to_numpy() >= 4, numbers, ids), is_held_out, sizes)


def _history(ids: np.ndarray, users: np.ndarray) -> np.ndarray:
    """The ids of the same user's rows before each row, the latest first."""
    earlier = np.arange(len(ids))[:, None] - np.arange(1, HISTORY_LENGTH + 1)
    is_own = earlier >= np.searchsorted(users, users)[:, None]
    return np.where(is_own, ids[np.maximum(earlier, 0)], PADDING)


def _earlier_ratings(known_stars: pd.Series, groups: np.ndarray) -> np.ndarray:
    """Averages and a count of the training rows before each row in its group, as [rows, 3].

    Held-out rows have NaN for stars and come last. So no row sees its own rating or a held-out one.
    """
    is_known = known_stars.notna()
    centred = pd.DataFrame({"stars": known_stars, "liked": (known_stars >= 4).where(is_known)})
    centred = centred.astype(float) - centred.astype(float).mean()
    own = centred.fillna(0).assign(count=is_known.astype(float))
    by_group = own.groupby(groups)
    sums = (by_group.cumsum() - own).where(is_known, by_group.transform("sum"), axis=0).to_numpy()
    totals, counts = sums[:, :2], sums[:, 2:]
    return np.c_[totals / (counts + PRIOR_RATINGS), np.log1p(counts)]


def _split(rows: Rows, is_held_out: np.ndarray, sizes: dict[str, int]) -> Clicks:
    if len(np.unique(rows.labels[is_held_out])) < 2:
        raise DataError("An AUC needs both labels among the held-out rows. Use more data.")
    known = rows.numbers[~is_held_out]
    scaled = (rows.numbers - known.mean(axis=0)) / np.maximum(known.std(axis=0), 0.01)
    rows = dataclasses.replace(rows, numbers=scaled.astype(np.float32))
    return Clicks(rows.take(~is_held_out), rows.take(is_held_out), sizes)
