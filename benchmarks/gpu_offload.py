"""Times a step on a table in the host's memory, behind a GPU's cache, beside FBGEMM's.

The step is a lookup of Zipf ids and row-wise Adagrad, and the caches hold a fifth of the rows. It
prints one line of JSON, with each contender's milliseconds of wall time.
"""

import argparse
import json
from collections.abc import Sequence

from benchmarks.contenders import OFFLOAD_ENTRIES
from benchmarks.machine import find_device, is_installed
from benchmarks.race import prepare, started, take_turns
from benchmarks.workload import Batch, Workload, ids_of

RULE = "rowwise_adagrad"
_PASSES = 8
"""Each of `ids_of`'s batches is cut into this many, so that a cache cannot keep all their rows."""


def measure(workload: Workload, names: Sequence[str], device: str, rounds: int) -> dict[str, float]:
    longer = Workload(workload.rows, workload.width, _PASSES * workload.bags, workload.bag_size)
    offsets = workload.offsets()
    batches = [Batch(ids, offsets) for ids in ids_of(longer, "zipf").reshape(-1, offsets[-1])]
    with started(names, {"zipf": (workload, batches)}, device) as workers:
        workers = prepare(workers, RULE, ["zipf"])
        for worker in workers:  # These steps fill the caches.
            worker.call("run", "step", "zipf", min(len(batches), 64))
        return take_turns(workers, RULE, "zipf", rounds, 0.2)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu_offload", description=__doc__)
    parser.add_argument("--rows", type=int, default=10_000_000)
    parser.add_argument("--width", type=int, default=128)
    parser.add_argument("--bags", type=int, default=65_536, help="of 20 ids each")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    device, hardware = find_device("gpu")
    names = [name for name in ("jembed", *OFFLOAD_ENTRIES) if is_installed(name, device)]
    workload = Workload(options.rows, options.width, options.bags, 20)
    times = measure(workload, names, device, options.rounds)
    print(json.dumps({"hardware": hardware, **vars(options), "ms": times}))


if __name__ == "__main__":
    main()
