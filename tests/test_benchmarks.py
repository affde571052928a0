"""The benchmark works, and would notice a contender that is wrong. Nothing here is timed."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from benchmarks.race import check_agreement
from benchmarks.workload import Workload, ids_of

from support import normal


def test_all_installed_contenders_agree():
    options = "--rows 300 --width 8 --bags 16 --bag-size 3 --rounds 1 --json"
    command = [sys.executable, "-m", "benchmarks", *options.split()]
    results = json.loads(subprocess.check_output(command, cwd=Path(__file__).parents[1]))["results"]
    names = {result["contender"] for result in results}
    assert names >= {"jembed", "sparse-jax", "nnx-optax"}
    assert len(results) == 4 * len(names)
    assert {result["ratio"] for result in results if result["contender"] == "jembed"} == {1}


@pytest.mark.parametrize(
    ("operation", "change"), [("lookup", [0.01, 0.01]), ("step", [0, 0.01]), ("step", [0, np.nan])]
)
def test_a_contender_that_differs_is_noticed(operation, change):
    workload, right = Workload(9, 2, 4, 1), [normal(4, 2), normal(4, 2, seed=1)]
    wrong = [array + by for array, by in zip(right, change, strict=True)]
    with pytest.raises(RuntimeError, match=f"the {operation} of b differs"):
        check_agreement([("a", workload, right), ("b", workload, wrong)])


def test_zipf_ids_follow_their_law():
    counts = np.sort(np.bincount(ids_of(Workload(1000, 1, 1000, 10), "zipf").ravel()))[::-1]
    assert counts[0] / counts[9] == pytest.approx(10**1.05, rel=0.05)
