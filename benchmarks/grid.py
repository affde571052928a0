"""Times lookups and steps over the shapes that people run, and prints a line of JSON for each.

`python -m benchmarks.report` makes tables and a plot of those lines.
"""

import argparse
import functools
import importlib.metadata
import itertools
import json
import os
import subprocess
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from benchmarks import mlperf
from benchmarks.harness.contenders import LIMIT
from benchmarks.harness.machine import find_device, is_installed
from benchmarks.harness.race import LOOKUP, Streams, race, started
from benchmarks.harness.real_ids import real_streams
from benchmarks.harness.worker import Worker
from benchmarks.workload import RULES, Workload, batches_of

ROWS = 4_000_000
HOT_ROWS = (300, 4_000, 40_000)
DISTRIBUTIONS = ("uniform", "zipf")
CONTENDERS = ("jembed", "fbgemm", "torch", "sparse-jax", LIMIT)
FIRST_EPOCH = "first epoch"
_OTHER_FORMS = ("jembed-jit", "jembed-nnx-jit")
_MOST_VALUES_FOR_THREE_ADAMS = 410_000_000
"""Keeps the whole run under 20 GB."""


def drawn(*workloads: Workload, distributions: tuple[str, ...] = DISTRIBUTIONS) -> Streams:
    def name(workload: Workload, distribution: str) -> str:
        size = "mixed" if isinstance(workload.bag_size, tuple) else workload.bag_size or 1
        return f"{workload.bags} × {size}, {distribution}"

    pairs = itertools.product(workloads, distributions)
    return {name(*pair): (pair[0], batches_of(*pair)) for pair in pairs}


def _is_among(only: list[str] | None, name: str) -> bool:
    return not only or any(name.startswith(start) for start in only)


def groups(only: list[str] | None, data: Path) -> Iterator[tuple[str, Streams]]:
    """Each set of tables, with its streams of batches."""
    is_wanted = functools.partial(_is_among, only)
    for width, dtype in itertools.product((16, 64, 100, 128), ("float32", "float16")):
        if is_wanted(name := f"{width} {dtype}"):
            shapes = itertools.product((4096, 128), (20, 1, 100, "skewed"))
            yield name, drawn(*(Workload(ROWS, width, *shape, dtype=dtype) for shape in shapes))  # type: ignore[arg-type]
    if is_wanted(name := "MLPerf"):
        rows = tuple(min(size, mlperf.CAPPED_ROWS) for size in mlperf.ROWS)
        yield name, drawn(Workload(rows, 128, 4096, mlperf.BAG_SIZES))
    if is_wanted(name := "200 tables"):
        yield name, drawn(Workload((10_000,) * 200, 32, 512, 4))
    if is_wanted(name := "vocabulary"):
        yield name, drawn(Workload(128 * 1024, 1024, 4096, None))
    for num_rows in HOT_ROWS:
        if is_wanted(name := f"hot {num_rows:,}"):
            yield name, drawn(Workload(num_rows, 64, 16_384, 20))
    for name, workload, batches in real_streams(data):
        if is_wanted(name):
            yield name, {f"{workload.bags} × real, real": (workload, batches)}


def heats(workers: list[Worker], operations: Sequence[str]) -> Iterator[tuple[str, list[Worker]]]:
    """Who races in each operation. Those who are done are closed, to make room for Adam's state."""

    def without(*names: str) -> list[Worker]:
        for worker in workers:
            if worker.name in names:
                worker.close()
        return [worker for worker in workers if worker.name not in names]

    if LOOKUP in operations:
        yield LOOKUP, workers
    # PyTorch's own steps are far behind FBGEMM's, and would only take time.
    yield from ((rule, without("torch")) for rule in RULES if rule in operations and rule != "adam")
    if "adam" in operations:
        racing, shape = without("torch", "fbgemm"), workers[0].workload
        if sum(shape.sizes) * shape.width > _MOST_VALUES_FOR_THREE_ADAMS and len(racing) > 2:
            yield "adam", [worker for worker in racing if worker.name != LIMIT]
            racing = without("torch", "fbgemm", "sparse-jax")
        yield "adam", racing


def first_epoch(*options: str) -> dict[str, Any]:
    """Offloaded tables against a resident one, since no peer makes rows for new keys."""
    command = [sys.executable, "-m", "benchmarks.first_epoch", "--json", *options]
    times = json.loads(subprocess.check_output(command, env=os.environ | {"JAX_PLATFORMS": "cpu"}))
    return {"tables": FIRST_EPOCH, "operation": FIRST_EPOCH, "ms": times}


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.grid", description=__doc__)
    add = parser.add_argument
    add("--only", nargs="+", help='tables whose names start so, such as "64 float32" or MLPerf')
    add("--streams", nargs="+", help='those whose names hold one of these, such as "4096 × 20"')
    add("--operations", nargs="+", choices=(LOOKUP, *RULES), default=(LOOKUP, *RULES))
    add("--contenders", nargs="+", choices=(*CONTENDERS, *_OTHER_FORMS), default=CONTENDERS)
    add("--cores", type=int, help="how many to use; all by default")
    add("--rounds", type=int, default=3)
    add("--data", type=Path, default=Path("../shared/data"), help="a folder of real data sets")
    options = parser.parse_args()
    if options.cores:
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[-options.cores :])
    names = [name for name in options.contenders if is_installed(name, "cpu")]
    setting = {"hardware": find_device("cpu")[1], "jax": importlib.metadata.version("jax")}
    for tables, streams in groups(options.only, options.data):
        wanted = options.streams or [""]
        streams = {name: each for name, each in streams.items() if any(w in name for w in wanted)}
        with started(names, streams, "cpu") as workers:
            for operation, racing in heats(workers, options.operations):
                results = race(racing, operation, list(streams), options.rounds, 0.02)
                for stream, times in results.items():
                    row = {"tables": tables, "stream": stream, "operation": operation, "ms": times}
                    print(json.dumps(setting | row, ensure_ascii=False), flush=True)
    if _is_among(options.only, FIRST_EPOCH):
        print(json.dumps(setting | first_epoch()))


if __name__ == "__main__":
    main()
