"""The ids of the examples' data sets, as batches."""

import itertools
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchmarks.workload import Batch, Workload

WIDTH = 64


def real_streams(folder: Path) -> Iterator[tuple[str, Workload, list[Batch]]]:
    """Of those of criteo_10k.tsv, movielens/ and beauty.txt that the folder has."""
    if (path := folder / "criteo_10k.tsv").exists():
        cells = np.array([line.split("\t")[14:] for line in path.read_text().splitlines()])
        ids = np.array([np.unique(column, return_inverse=True)[1] for column in cells.T], np.int32)
        workload = Workload(tuple((ids.max(axis=1) + 1).tolist()), WIDTH, 4096, 1)
        windows = (ids[:, start : start + 4096] for start in range(0, len(cells) - 4096, 512))
        yield "Criteo", workload, [Batch(each.ravel(), workload.offsets()) for each in windows]
    if (path := folder / "movielens" / "ratings.csv").exists():
        users, films = np.loadtxt(path, int, delimiter=",", skiprows=1, usecols=(0, 1)).T
        films = np.unique(films, return_inverse=True)[1]
        yield "MovieLens", *_histories(np.split(films, np.flatnonzero(np.diff(users)) + 1), 512)
    if (path := folder / "beauty.txt").exists():
        lines = path.read_text().splitlines()
        yield "Beauty", *_histories([np.array(line.split()[1:], int) for line in lines], 4096)


def _histories(histories: list[np.ndarray], bags: int) -> tuple[Workload, list[Batch]]:
    """Each user is a bag. The batches have the same users in different orders, and so one shape."""
    rng, batches = np.random.default_rng(0), []
    for _ in itertools.repeat(None, 8):
        chosen = [histories[user] for user in rng.permutation(bags)]
        offsets = np.cumsum([0, *map(len, chosen)], dtype=np.int32)
        batches.append(Batch(np.concatenate(chosen, dtype=np.int32), offsets))
    return Workload(int(max(map(np.max, histories))) + 1, WIDTH, bags, "skewed"), batches
