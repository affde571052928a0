"""Times a step on a table in the host's memory, behind a GPU's cache, beside FBGEMM's.

The step is a lookup of Zipf ids and row-wise Adagrad, and the caches hold a fifth of the rows. It
prints lines of JSON, with each contender's milliseconds of wall time. Virtual tables take
the same ids as keys, through `prefetch`, and are timed after the others.
"""

import argparse
import json
import time
from collections.abc import Sequence
from typing import Any

from benchmarks.harness.contenders import OFFLOAD_ENTRIES
from benchmarks.harness.machine import find_device, is_installed
from benchmarks.harness.race import prepare, started, take_turns
from benchmarks.workload import CACHED_SHARE, LEARNING_RATE, Batch, Workload, ids_of

RULE = "rowwise_adagrad"
_PASSES = 8
"""Each of `ids_of`'s batches is cut into this many, so that a cache cannot keep all their rows."""


def draw_batches(workload: Workload) -> list[Batch]:
    longer = Workload(workload.rows, workload.width, _PASSES * workload.bags, workload.bag_size)
    offsets = workload.offsets()
    return [Batch(ids, offsets) for ids in ids_of(longer, "zipf").reshape(-1, offsets[-1])]


def measure_virtual(workload: Workload, batches: Sequence[Batch], index: Any) -> float:
    """The first pass over the batches gives the keys their rows, and the second is timed."""
    import jax
    import optax
    from flax import nnx

    import jembed

    cache_rows = int(CACHED_SHARE * max(workload.sizes))
    placement = jembed.Placement(memory=jembed.Offload("dram", cache_rows=cache_rows, index=index))
    model = jembed.EmbeddingBag(None, workload.width, placement=placement, rngs=nnx.Rngs(0))
    rule = jembed.optim.rowwise_adagrad(LEARNING_RATE)
    optimizer = jembed.Optimizer(model, optax.sgd(LEARNING_RATE), sparse=rule)
    keys, cotangent = [jembed.Keys(*each) for each in batches], jax.device_put(workload.cotangent())

    @nnx.jit(donate_argnums=(0, 1))
    def step(model: Any, optimizer: Any, bags: Any, cotangent: jax.Array) -> None:
        optimizer.update(model, jembed.grad(lambda model: (model(bags) * cotangent).sum())(model))

    for _ in range(2):
        start = time.perf_counter()
        for bags in jembed.prefetch(keys, model, optimizer):
            step(model, optimizer, bags, cotangent)
        jax.block_until_ready(optimizer)
        seconds = time.perf_counter() - start
    model.close(flush=False)
    return 1e3 * seconds / len(batches)


def measure(
    workload: Workload, batches: list[Batch], names: Sequence[str], device: str, rounds: int
) -> dict[str, float]:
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
    batches, setting = draw_batches(workload), {"hardware": hardware, **vars(options)}
    times = measure(workload, batches, names, device, options.rounds)
    print(json.dumps(setting | {"ms": times}), flush=True)
    for index in ("device", "host"):
        times = {f"jembed-virtual-{index}": measure_virtual(workload, batches, index)}
        print(json.dumps(setting | {"ms": times}), flush=True)


if __name__ == "__main__":
    main()
