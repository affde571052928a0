"""Times a lookup and a step on one table, in jembed and in the peers that are installed."""

import argparse
import importlib.metadata
import importlib.util
import json
import sys

from benchmarks.harness.contenders import DEFAULT_NAMES
from benchmarks.harness.machine import find_device, is_installed
from benchmarks.harness.race import LOOKUP, race, started
from benchmarks.workload import DISTRIBUTIONS, RULES, Workload, batches_of


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("--rows", type=int, default=4_000_000)
    add("--width", type=int, default=64)
    add("--bags", type=int, default=4096)
    add("--bag-size", type=int, default=20)
    add("--distributions", nargs="+", choices=DISTRIBUTIONS, default=["uniform", "zipf"])
    add("--contenders", nargs="+", choices=DEFAULT_NAMES["gpu"], help="ratios are to the first")
    add("--rule", choices=RULES, default="rowwise_adagrad")
    add("--rounds", type=int, default=10)
    add("--device", choices=DEFAULT_NAMES, help="by default, the one that JAX uses")
    add("--json", action="store_true", help="print one line of JSON in place of the table")
    return parser.parse_args()


def main() -> None:
    arguments = parse_arguments()
    device, hardware = find_device(arguments.device)
    names = [n for n in arguments.contenders or DEFAULT_NAMES[device] if is_installed(n, device)]
    if not names:
        sys.exit("None of the contenders is installed.")
    shape = {name: getattr(arguments, name) for name in ("rows", "width", "bags", "bag_size")}
    workload = Workload(**shape)
    streams = {each: (workload, batches_of(workload, each)) for each in arguments.distributions}
    try:
        with started(names, streams, device) as workers:
            times = {
                operation: race(workers, operation, list(streams), arguments.rounds, 0.1)
                for operation in (LOOKUP, arguments.rule)
            }
            peaks = {worker.name: worker.call("peak_bytes") / 1e9 for worker in workers}
    except RuntimeError as error:
        sys.exit(str(error))
    setting = {"hardware": hardware, "jax": importlib.metadata.version("jax"), **shape}
    if arguments.json:
        print(json.dumps({**setting, "milliseconds": times, "peak_gigabytes": peaks}))
        return
    print(", ".join(f"{name}: {value}" for name, value in setting.items()))
    line = "{:16} {:8} {:12} {:>9} {:>8} {:>8}".format
    print(line("operation", "ids", "contender", "ms", "ratio", "peak GB"))
    for operation, by_stream in times.items():
        for stream, each in by_stream.items():
            for name, time in each.items():
                figures = time, time / next(iter(each.values())), peaks[name]
                print(line(operation, stream, name, *(f"{figure:.2f}" for figure in figures)))


if __name__ == "__main__":
    main()
