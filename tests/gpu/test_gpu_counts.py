"""Keeps what `benchmarks.gpu_counts` counts from growing."""

import pytest

from tests.gpu import absent_gpu

MOST = {
    "instructions of a float32 lookup": 3.0e6,
    "the same with max": 6.2e6,
    "instructions for a bag of one id": 80,
    "instructions of a lookup of width 256": 3.45e6,
    "width 260 against 256": 0.95,
    "an int8 lookup against float32": 0.85,
    "an int4 lookup against float32": 0.85,
    "instructions of a float32 update": 5.9e6,
    "loads in turn for a warp of that update": 15,
    "the bfloat16 update against float32": 1.58,
    "kernels in a step with a weighted mean": 7,
    "crossings of the bus for a missed row's read": 1,
    "launches of a lookup on 4 GPUs, gather": 8,
    "launches of a step on 4 GPUs, gather": 18,
    "launches of a lookup on 4 GPUs, all-to-all": 16,
    "launches of a step on 4 GPUs, all-to-all": 32,
    "launches of a lookup on 4 GPUs, columns": 6,
    "launches of a step on 4 GPUs, columns": 18,
    "launches of a step on 26 tables, packed": 14,
    "launches of a step on 26 tables, not packed": 16,
}
LEAST = {
    "share of int8's loaded sectors that is used": 0.845,
    "share of int4's loaded sectors that is used": 0.7,
}


@pytest.mark.large
@pytest.mark.parametrize("kind", ["simulated", "compiled"])
def test_no_count_has_grown(kind):
    counts = absent_gpu.run_script(["-m", "benchmarks.gpu_counts", "--json", "--only", kind])
    limited = {name for name in MOST | LEAST if name.startswith("launches") == (kind == "compiled")}
    assert set(counts) == limited
    for name, count in counts.items():
        assert LEAST.get(name, 0) <= count <= MOST.get(name, 1) and count > 0, (name, count)
