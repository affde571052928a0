"""Times lookups and steps on a GPU, beside FBGEMM, over the shapes of `benchmarks.grid`.

PyTorch stands in for FBGEMM where rows are too wide for that.
It prints a line of JSON for each, and then a summary. Kernel time is the sum of a call's kernels in
the profiler, and wall time is a call's share of a queue of calls.
"""

import argparse
import contextlib
import importlib.metadata
import itertools
import json
import statistics
import sys
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import grid, mlperf
from benchmarks.harness.machine import find_device, is_installed
from benchmarks.harness.race import LOOKUP, Streams, kind_of, load, prepare, take_turns
from benchmarks.harness.worker import Worker
from benchmarks.workload import Batch, Workload

Row = dict[str, Any]
OPERATIONS = (LOOKUP, "rowwise_adagrad")
_PROFILED_CALLS = 16
_TABLE_VALUES = 2**29
_WIDEST_FOR_FBGEMM = 2048


def groups(only: list[str] | None, data: Path) -> Iterator[tuple[str, Streams]]:
    """Batches that fill a GPU, and then the CPU's grid."""
    rows = tuple(min(size, grid.ROWS) for size in mlperf.ROWS)
    large = {
        "10M × 128": Workload(10_000_000, 128, 65_536, 20),
        "10M × 16": Workload(10_000_000, 16, 65_536, 20),
        "MLPerf at 4M": Workload(rows, 128, 8192, mlperf.BAG_SIZES),
    }
    # The shapes of language models: a row for each token, and a product-key memory.
    for width in (256, 1024, 4096, 16_384):
        large[f"tokens of {width}"] = Workload(_TABLE_VALUES // width, width, 16_384, None)
    large["weighted bags"] = Workload(2**20, 1024, 4096, 128, weighted=True)
    for name, workload in large.items():
        if not only or name.startswith(tuple(only)):
            yield name, grid.drawn(workload)
    yield from grid.groups(only, data)


def bytes_of_a_lookup(workload: Workload, batch: Batch) -> int:
    """With each id's row read anew, as uniform ids need."""
    row_bytes = workload.width * np.dtype(workload.dtype).itemsize
    num_rows = batch.ids.size + batch.offsets.size - 1
    return num_rows * row_bytes + batch.ids.nbytes + batch.offsets.nbytes


def measure(
    some: Sequence[tuple[str, Streams]], names: Sequence[str], device: str, rounds: int
) -> Iterator[Row]:
    """Compiling takes most of the time, so the groups do that together. They are timed alone."""

    def get_ready(workers: list[Worker], streams: Streams) -> None:
        load(workers, streams)
        prepare(workers, OPERATIONS[1], list(streams))

    def worker(name: str, workload: Workload) -> Worker:
        is_too_wide = name == "fbgemm" and workload.width > _WIDEST_FOR_FBGEMM
        return Worker("torch" if is_too_wide else name, workload, device)

    with contextlib.ExitStack() as stack:
        all_streams = [streams for _, streams in some]
        teams = [
            [stack.enter_context(contextlib.closing(worker(n, workload))) for n in names]
            for workload, _ in (next(iter(streams.values())) for streams in all_streams)
        ]
        with ThreadPoolExecutor(len(some)) as threads:
            list(threads.map(get_ready, teams, all_streams))
        for (tables, streams), workers in zip(some, teams, strict=True):
            ceilings = workers[0].call("ceilings")
            for operation, (stream, (workload, batches)) in itertools.product(
                OPERATIONS, streams.items()
            ):
                request = "kernel_time", kind_of(operation), stream, _PROFILED_CALLS
                wall = take_turns(workers, operation, stream, rounds, 0.005)
                kernels = {worker.name: worker.call(*request) for worker in workers}
                yield ceilings | {
                    "tables": tables,
                    "stream": stream,
                    "operation": operation,
                    "row_bytes": workload.width * np.dtype(workload.dtype).itemsize,
                    "bytes": bytes_of_a_lookup(workload, batches[0]),
                    "ms": wall,
                    "kernel_ms": {name: each[0] for name, each in kernels.items()},
                    "launches": {name: each[1] for name, each in kernels.items()},
                }


def summarize(rows: Sequence[Row]) -> None:
    def say(text: str) -> None:
        print(text, file=sys.stderr)

    def name(row: Row) -> str:
        return f"{row['tables']}, {row['stream']}"

    for operation in OPERATIONS:
        ratios = [
            (row["kernel_ms"]["fbgemm"] / row["kernel_ms"]["jembed"], name(row))
            for row in rows
            if row["operation"] == operation and row["kernel_ms"].get("fbgemm")
        ]
        if ratios:
            mean = statistics.geometric_mean(ratio for ratio, _ in ratios)
            slower = sorted(pair for pair in ratios if pair[0] < 1)
            say(f"{operation}: {mean:.2f}× FBGEMM; slower in {len(slower)} of {len(ratios)} shapes")
            for ratio, shape in slower[:10]:
                say(f"  {shape}: {ratio:.2f}")
    for row in (row for row in rows if row["operation"] == LOOKUP and "uniform" in row["stream"]):
        if row["row_bytes"] >= 256 and row["bytes"] > 10**8 and row["kernel_ms"]["jembed"]:
            speed = row["bytes"] / row["kernel_ms"]["jembed"] / 1e6
            say(f"{name(row)}: {speed / row['copy_gigabytes_per_second']:.0%} of a copy's speed")
        if row["stream"].startswith("4096 × 20,"):
            extra = 1e3 * (row["ms"]["jembed"] - row["empty_call_ms"])
            say(f"{name(row)}: {extra:.0f} µs more wall time than an empty call")


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu_grid", description=__doc__)
    add = parser.add_argument
    add("--only", nargs="+", help='tables whose names start so, such as "64 float32" or MLPerf')
    add("--rounds", type=int, default=3)
    add("--at-once", type=int, default=7, help="sets of tables on the GPU at a time; 7 need 50 GB")
    add("--seconds", type=float, default=float("inf"), help="stop after so long, and sum up")
    add("--data", type=Path, default=Path("../shared/data"), help="a folder of real data sets")
    options = parser.parse_args()
    deadline = time.monotonic() + options.seconds
    device, hardware = find_device("gpu")
    names = [name for name in ("jembed", "fbgemm") if is_installed(name, device)]
    setting = {"hardware": hardware, "jax": importlib.metadata.version("jax")}
    rows, remaining = [], groups(options.only, options.data)
    try:
        while some := list(itertools.islice(remaining, options.at_once)):
            for row in measure(some, names, device, options.rounds):
                rows.append(row)
                print(json.dumps(setting | row, ensure_ascii=False), flush=True)
                if time.monotonic() > deadline:
                    sys.exit(f"The time is up after {len(rows)} rows, so the grid is not whole.")
    finally:
        summarize(rows)


if __name__ == "__main__":
    main()
