"""The benchmark works, and would notice a contender that is wrong. Nothing here is timed."""

import argparse
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from peers import peer

from benchmarks import attention, deltas, gpu_grid, gpu_offload, grid, report, ssd_growth
from benchmarks.harness.race import check_agreement
from benchmarks.workload import Workload, ids_of

from support import normal


@pytest.mark.large
def test_all_installed_contenders_agree():
    options = "--rows 300 --width 8 --bags 16 --bag-size 3 --rounds 1 --json"
    command = [sys.executable, "-m", "benchmarks", *options.split()]
    output = json.loads(subprocess.check_output(command, cwd=Path(__file__).parents[2]))
    for operation in ("lookup", "rowwise_adagrad"):
        for distribution in ("uniform", "zipf"):
            names = set(output["milliseconds"][operation][distribution])
            assert names >= {"jembed", "sparse-jax", "nnx-optax"}


@pytest.mark.parametrize("change", [0.01, np.nan])
def test_a_contender_that_differs_is_noticed(change):
    with pytest.raises(RuntimeError, match="the step of b differs"):
        check_agreement("step", {"a": normal(4, 2), "b": normal(4, 2) + change}, 1e-3)


def test_the_benchmark_of_deltas_runs(tmp_path):
    options = argparse.Namespace(keys=2000, share=0.02, rounds=2)
    assert deltas.measure("virtual DRAM_SSD", options, tmp_path).count("%") == 2


@pytest.mark.host_only
@pytest.mark.large
def test_the_grid_reports_the_first_epoch(capsys, monkeypatch):
    monkeypatch.chdir(Path(__file__).parents[2])
    row = grid.first_epoch("--rows=2000", "--width=4", "--bags=2", "--turns=1")
    assert list(row["ms"]) == ["resident", "DRAM", "virtual"]
    report.print_first_epoch(row | {"ms": {"resident": 2, "DRAM": 5}})
    assert "| DRAM | 5.0 ms | 40% |" in capsys.readouterr().out


@pytest.mark.host_only
def test_the_benchmark_of_a_growing_store_runs(tmp_path):
    options = argparse.Namespace(width=4, batch=64, trained=False)
    assert ssd_growth.overwrite(100, options, str(tmp_path)).shape == (3,)
    assert any(tmp_path.iterdir())


@pytest.mark.host_only
@pytest.mark.large
def test_the_padded_attention_agrees():
    assert attention.measure(256, 40, "silu", rounds=1)["times_as_fast"] > 0


def test_zipf_ids_follow_their_law():
    counts = np.sort(np.bincount(ids_of(Workload(1000, 1, 1000, 10), "zipf").ravel()))[::-1]
    assert counts[0] / counts[9] == pytest.approx(10**1.05, rel=0.05)


@pytest.mark.host_only
def test_the_gpus_grid_can_be_rehearsed_on_a_cpu(capsys):
    streams = grid.drawn(Workload(300, 8, 16, 3), distributions=("uniform",))
    lookup, step = gpu_grid.measure([("small", streams)], ["jembed"], "cpu", rounds=1)
    assert (lookup["operation"], step["operation"]) == ("lookup", "rowwise_adagrad")
    assert lookup["bytes"] == 48 * (32 + 4) + 16 * 32 + 17 * 4
    lookup["kernel_ms"], step["kernel_ms"] = {"jembed": 1, "fbgemm": 4}, {"jembed": 2, "fbgemm": 1}
    gpu_grid.summarize([lookup, lookup | {"kernel_ms": {"jembed": 1, "fbgemm": 1}}, step])
    printed = capsys.readouterr().err
    assert "lookup: 2.00× FBGEMM" in printed and "slower in 1 of 1" in printed


@pytest.mark.host_only
@pytest.mark.large
def test_the_shapes_of_language_models_agree_with_the_peers():
    """`measure` raises if the contenders' lookups or steps differ."""
    peer("fbgemm_gpu")
    shapes = {
        "wide": Workload(50, 4096, 8, None),
        "weighted": Workload(300, 8, 4, 128, weighted=True),
    }
    some = [(name, grid.drawn(each, distributions=("uniform",))) for name, each in shapes.items()]
    rows = list(gpu_grid.measure(some, ["jembed", "fbgemm"], "cpu", rounds=1))
    assert [[*row["ms"]][1] for row in rows] == ["torch", "torch", "fbgemm", "fbgemm"]


@pytest.mark.host_only
@pytest.mark.large
def test_the_gpus_cache_can_be_rehearsed_on_a_cpu():
    workload, names = Workload(300, 8, 16, 3), ["jembed", "jembed-cached"]
    batches = gpu_offload.draw_batches(workload)[:20]
    assert list(gpu_offload.measure(workload, batches, names, "cpu", rounds=1)) == names
    assert gpu_offload.measure_virtual(workload, batches, "device") > 0
