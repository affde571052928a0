"""The tuning command's search, its guard and its rewriting. Nothing here is timed."""

import dataclasses
import functools
import runpy
from pathlib import Path

import numpy as np
import pytest

from benchmarks import tune_gpu
from benchmarks.workload import Workload
from jembed.pallas_kernels import _tiling
from jembed.pallas_kernels._tiling import BLOCK_SIZES, BlockSizes


def test_the_search_follows_real_gains_only():
    def seconds(sizes):
        in_flight = min(sizes.max_rows_in_flight, sizes.bytes_in_flight // 16)
        return np.inf if sizes.columns_per_lane == 16 else 1 / in_flight + sizes.chunk * 1e-6

    search = functools.partial(tune_gpu.search, seconds=seconds)
    assert search(BlockSizes(8, 8, 64, 4, 32, 64)) == BlockSizes(8, 8, 256, 16, 32, 64)
    assert search(BlockSizes(16, 8, 256, 2, 32, 64)) == BlockSizes(4, 8, 256, 16, 32, 64)


def test_the_table_is_rewritten_and_nothing_else(tmp_path):
    source = Path(_tiling.__file__).read_text()
    assert tune_gpu.rewritten(source, BLOCK_SIZES) == source
    table = BLOCK_SIZES | {"pool": BlockSizes(16, 16, 256, 16, 8, 128, 4, True)}
    (tmp_path / "tiling.py").write_text(tune_gpu.rewritten(source, table))
    found = runpy.run_path(str(tmp_path / "tiling.py"))["BLOCK_SIZES"]
    assert {kind: BlockSizes(*dataclasses.astuple(s)) for kind, s in found.items()} == table


@pytest.mark.parametrize("kind", BLOCK_SIZES)
def test_sizes_that_give_a_wrong_result_never_win(kind):
    case = tune_gpu.Case(Workload(20, 4, 3, 2), tune_gpu.DTYPES[kind][0], "zipf")
    timer, sizes = tune_gpu.Timer(kind, [case], repeats=1), BlockSizes(4, 4, 32, 1, 32, 32)
    assert np.isfinite(timer(sizes))
    if kind == "pool":
        timer.expected[case] = timer.expected[case] + 0.01
        assert timer(dataclasses.replace(sizes, chunk=64)) == np.inf
