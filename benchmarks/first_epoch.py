"""Times the start of training, in which an offloaded table must make a row for each new key."""

import argparse
import itertools
import json
import time
from typing import Any

import jax
import numpy as np
import optax
from flax import nnx

import jembed
from benchmarks.harness.machine import find_device
from benchmarks.offload import zipf_ids

_STEPS_IN_A_TURN = 20
_FIRST_TURNS = 5


def _step(model: Any, optimizer: Any, ids: Any, targets: jax.Array) -> jax.Array:
    loss, grads = jembed.value_and_grad(lambda model: (model(ids) * targets).mean())(model)
    optimizer.update(model, grads)
    return loss


class Run:
    """A new table, whose step has been compiled by its first batch."""

    def __init__(self, rows: int | None, width: int, memory: Any, ids: list[np.ndarray]) -> None:
        placement = jembed.Placement(memory=memory)
        self.model = jembed.EmbeddingBag(rows, width, placement=placement, rngs=nnx.Rngs(0))
        rule = jembed.optim.rowwise_adagrad(0.01)
        optimizer = jembed.Optimizer(self.model, optax.sgd(0.01), sparse=rule)
        self.step: Any = nnx.jit_partial(
            _step, self.model, optimizer, donate_argnums=0, graph=False
        )
        source = ids if memory is None else map(jembed.Keys, ids)
        self.fed = jembed.prefetch(source, self.model, optimizer)
        self.targets = jax.random.normal(jax.random.key(0), (len(ids[0]), 1))
        self.train(1)

    def train(self, steps: int) -> float:
        """Milliseconds for each step, until the device and the store are both done."""
        start = time.perf_counter()
        for ids in itertools.islice(self.fed, steps):
            loss = self.step(ids, self.targets)
        loss.block_until_ready()
        self.model.stats()
        return (time.perf_counter() - start) / steps * 1e3


def measure(rows: int, width: int, bags: int, turns: int) -> dict[str, np.ndarray]:
    """Each table's milliseconds for a step, in each of its turns."""
    ids = zipf_ids(rows, 1 + turns * _STEPS_IN_A_TURN, bags, 16)
    runs = {
        "resident": Run(rows, width, None, ids),
        "DRAM": Run(rows, width, jembed.Offload("dram", cache_rows=rows), ids),
        "virtual": Run(None, width, jembed.Offload("dram", cache_rows=rows // 10), ids),
    }
    times = [[run.train(_STEPS_IN_A_TURN) for run in runs.values()] for _ in range(turns)]
    return dict(zip(runs, np.transpose(times), strict=True))


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.first_epoch", description=__doc__)
    parser.add_argument("--rows", type=int, default=3_000_000)
    parser.add_argument("--width", type=int, default=96)
    parser.add_argument("--bags", type=int, default=4096, help="of 16 Zipf ids")
    parser.add_argument("--turns", type=int, default=50, help=f"of {_STEPS_IN_A_TURN} steps")
    parser.add_argument("--json", action="store_true", help="only each table's median, in ms")
    options = parser.parse_args()
    times = measure(options.rows, options.width, options.bags, options.turns)
    if options.json:
        print(json.dumps({name: np.median(own) for name, own in times.items()}))
        return
    print(find_device(None)[1])
    print(
        "Steps | Table | Median | Of resident speed | Mean, with compilations | Of resident speed"
    )
    for turns, (name, own) in itertools.product((_FIRST_TURNS, options.turns), times.items()):
        own, resident = own[:turns], times["resident"][:turns]
        median = f"{np.median(own):.1f} ms | {np.median(resident / own):.0%}"
        mean = f"{own.mean():.1f} ms | {resident.sum() / own.sum():.0%}"
        print(f"{own.size * _STEPS_IN_A_TURN:,} | {name} | {median} | {mean}")


if __name__ == "__main__":
    main()
