"""Times jembed's step as the table and the batch grow tenfold, with all the sizes in turns."""

import argparse
import contextlib
import itertools
import statistics

from benchmarks.harness.machine import find_device
from benchmarks.harness.worker import Worker
from benchmarks.workload import DISTRIBUTIONS, RULES, Workload, batches_of


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.scaling", description=__doc__)
    add = parser.add_argument
    add("--rows", type=int, default=1_000_000, help="of the smaller table")
    add("--bags", type=int, default=4096, help="of the smaller batch; each has 20 ids")
    add("--rule", choices=RULES, default="rowwise_adagrad")
    add("--rounds", type=int, default=15)
    options = parser.parse_args()
    device, hardware = find_device(None)
    rows, bags = options.rows, options.bags
    sizes = (rows, bags), (10 * rows, bags), (10 * rows, 10 * bags)
    with contextlib.ExitStack() as stack:
        workers = [
            stack.enter_context(
                contextlib.closing(Worker("jembed", Workload(rows, 64, bags, 20), device))
            )
            for rows, bags in sizes
        ]
        for worker in workers:
            worker.call("use_rule", options.rule)
            for ids in DISTRIBUTIONS:
                worker.call("load", ids, worker.workload, batches_of(worker.workload, ids))
                worker.call("warm_up", "step", ids)
        seconds: dict[tuple[Worker, str], list[float]] = {}
        for _, ids, worker in itertools.product(range(options.rounds), DISTRIBUTIONS, workers):
            seconds.setdefault((worker, ids), []).extend(worker.call("time", "step", ids, 0.2))
        medians = {key: statistics.median(each) for key, each in seconds.items()}
        print(f"{hardware}; milliseconds, and the ratio to the line above")
        print("rows", "bags", *DISTRIBUTIONS, "peak GB", sep=" | ")
        for above, worker in itertools.pairwise([workers[0], *workers]):
            pairs = ((medians[worker, ids], medians[above, ids]) for ids in DISTRIBUTIONS)
            cells = (f"{1e3 * own:.2f} ({own / other:.1f})" for own, other in pairs)
            shape, peak = worker.workload, worker.call("peak_bytes") / 1e9
            print(f"{shape.rows:,}", f"{shape.bags:,}", *cells, f"{peak:.2f}", sep=" | ")


if __name__ == "__main__":
    main()
