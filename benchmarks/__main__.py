"""Times a lookup and a step of row-wise Adagrad, in jembed and in the peers that are installed."""

import argparse
import dataclasses
import importlib.metadata
import importlib.util
import json
import os
import platform
import subprocess
import sys
from pathlib import Path

from benchmarks.contenders import DEFAULT_NAMES, ENTRIES
from benchmarks.race import Result, race
from benchmarks.workload import DISTRIBUTIONS, Workload


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("--rows", type=int, nargs="+", default=[4_000_000], help="several sizes run in turns too")
    add("--width", type=int, default=64)
    add("--bags", type=int, default=4096)
    add("--bag-size", type=int, default=20)
    add("--distributions", nargs="+", choices=DISTRIBUTIONS, default=["uniform", "zipf"])
    add("--contenders", nargs="+", choices=DEFAULT_NAMES["gpu"], help="ratios are to the first")
    add("--rounds", type=int, default=10)
    add("--device", choices=DEFAULT_NAMES, help="by default, the one that JAX uses")
    add("--json", action="store_true", help="print one line of JSON in place of the table")
    return parser.parse_args()


def find_device(asked: str | None) -> tuple[str, str]:
    """The platform and the hardware's name. JAX is asked in a process that then frees the GPU."""
    if asked != "cpu":
        program = "import jax; d = jax.devices()[0]; print(d.platform, d.device_kind)"
        output = subprocess.check_output([sys.executable, "-c", program], text=True)
        found, name = output.strip().splitlines()[-1].split(" ", 1)
        if found == "gpu":
            return found, name
        if asked == "gpu":
            sys.exit("JAX finds no GPU.")
    info = Path("/proc/cpuinfo").read_text() if sys.platform == "linux" else ""
    names = [line.split(": ")[1] for line in info.splitlines() if line.startswith("model name")]
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count()
    return "cpu", f"{cores} cores of {names[0] if names else platform.machine()}"


def is_installed(name: str, device: str) -> bool:
    missing = [
        package for package in ENTRIES[name].packages if not importlib.util.find_spec(package)
    ]
    if not missing and device == "gpu" and "torch" in ENTRIES[name].packages:
        program = "import sys, torch; sys.exit(not torch.cuda.is_available())"
        missing = ["a CUDA build of torch"] * subprocess.call([sys.executable, "-c", program])
    if missing:
        print(
            f'{name} is left out: it needs {missing[0]} (pip install ".[peers]")', file=sys.stderr
        )
    return not missing


def print_table(results: list[Result]) -> None:
    line = "{:9} {:8} {:12} {:>11} {:>9} {:>8} {:>7} {:>8}".format
    print(line("operation", "ids", "contender", "rows", "ms", "ratio", "GB/s", "peak GB"))
    for result in results:
        names, (rows, *figures) = dataclasses.astuple(result)[:3], dataclasses.astuple(result)[3:]
        print(line(*names, f"{rows:,}", *(f"{figure:.2f}" for figure in figures)))


def main() -> None:
    arguments = parse_arguments()
    device, hardware = find_device(arguments.device)
    names = [n for n in arguments.contenders or DEFAULT_NAMES[device] if is_installed(n, device)]
    shape = {name: getattr(arguments, name) for name in ("width", "bags", "bag_size")}
    entrants = [(name, Workload(rows, **shape)) for rows in arguments.rows for name in names]
    if not entrants:
        sys.exit("None of the contenders is installed.")
    try:
        results = race(entrants, arguments.distributions, arguments.rounds, device)
    except RuntimeError as error:
        sys.exit(str(error))
    setting = {"hardware": hardware, "jax": importlib.metadata.version("jax"), **shape}
    if arguments.json:
        print(json.dumps({**setting, "results": [dataclasses.asdict(each) for each in results]}))
    else:
        print(", ".join(f"{name}: {value}" for name, value in setting.items()))
        print_table(results)


if __name__ == "__main__":
    main()
