"""Makes the examples importable, as running one of them does, and makes up data for them."""

import importlib
import sys
from pathlib import Path

import numpy as np
import pytest

pytest.importorskip("pandas")

ROOT = Path(__file__).resolve().parents[2]
EXAMPLES = ROOT / "examples"
sys.path.insert(0, str(EXAMPLES))

DataError = importlib.import_module("common").DataError
cells, clicks, datasets, metrics, reader, splits = (
    importlib.import_module(f"common.{name}")
    for name in ("cells", "clicks", "datasets", "metrics", "reader", "splits")
)


def real_data(name):
    path = ROOT.parent / "shared" / "data" / name
    if not path.exists():
        pytest.skip(f"../shared/data/{name} is absent")
    return path


def made_up_ratings(num_users=60, num_films=50, per_user=12):
    """Rows of user, film, rating and time. Each user watches a run of consecutive films."""
    rng = np.random.default_rng(0)
    return [
        (user, int(first + time) % num_films, int(rng.integers(1, 6)), time)
        for user, first in enumerate(rng.integers(num_films, size=num_users))
        for time in range(per_user)
    ]


def write_movielens(folder, ratings):
    folder.mkdir(exist_ok=True)
    lines = [",".join(map(str, row)) for row in ratings]
    (folder / "ratings.csv").write_text("\n".join(["userId,movieId,rating,timestamp", *lines]))
    lines = [f"{film},Café {film},Drama|Genre{film % 3}" for film in {row[1] for row in ratings}]
    (folder / "movies.csv").write_text("\n".join(["movieId,title,genres", *lines]), "utf-8")
    return folder
