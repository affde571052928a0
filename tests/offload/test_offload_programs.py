"""The example and the benchmark work. Nothing here is timed."""

import json
import os
import runpy
import sys
from pathlib import Path

import jax
import pytest

from benchmarks import offload

pytestmark = [pytest.mark.host_only, pytest.mark.standard_promotion]

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture(autouse=True)
def lenient_ranks():
    with jax.numpy_rank_promotion("allow"):
        yield


def test_the_example_learns_the_same_through_every_cache(monkeypatch, tmp_path, capsys):
    pytest.importorskip("matplotlib")
    options = f"--keys 600 --steps 160 --batch-size 12 --json --plot {tmp_path / 'plot.png'}"
    monkeypatch.setattr(sys, "argv", ["beyond_memory.py", *options.split()])
    monkeypatch.syspath_prepend(EXAMPLES)
    runpy.run_path(str(EXAMPLES / "beyond_memory.py"), run_name="__main__")
    small, large = json.loads(capsys.readouterr().out.splitlines()[-1])
    assert small["loss"] == large["loss"] < 0.6
    assert 0 < small["hit_rate"] < large["hit_rate"] < 1
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.skipif(not hasattr(os, "posix_fadvise"), reason="needs Linux")
def test_the_benchmark_reaches_every_tier(monkeypatch, capsys):
    options = "memory map speed --keys 3000 --batch 4 --steps 2 --rounds 1 --gigabytes 0.0002"
    monkeypatch.setattr(sys, "argv", ["offload", *options.split()])
    monkeypatch.setattr(offload, "WARM_UP", 20)
    offload.main()
    output = capsys.readouterr().out
    for expected in ("peak", "keys a second", "DRAM_SSD, cold disk", ", ssd "):
        assert expected in output
    assert ", ssd 0" not in output
