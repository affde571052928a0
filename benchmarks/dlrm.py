"""Times a whole training step of MLPerf's DLRM-v2 on a CPU, against PyTorch with FBGEMM.

Both start from the same weights, and their logits must agree before and after two steps.
"""

import argparse
import functools
import itertools
from typing import Any

import numpy as np

from benchmarks import mlperf
from benchmarks.harness.contenders import DLRM_ENTRIES
from benchmarks.harness.machine import find_device, is_installed
from benchmarks.harness.race import race, started
from benchmarks.workload import Batch, Workload, batches_of

WIDTH, NUMBERS = 128, 13
JOINED = (1 + len(mlperf.ROWS)) * WIDTH
BOTTOM, TOP = (NUMBERS, 512, 256, WIDTH), (JOINED, 1024, 1024, 512, 256, 1)
CROSS_LAYERS, CROSS_RANK = 3, 512
DENSE_LEARNING_RATE = 1e-4


def first_layers() -> list[list[np.ndarray]]:
    """The matrix, as [inputs, outputs], and the bias of the bottom, cross and top layers."""
    rng, cross = np.random.default_rng(0), [(JOINED, CROSS_RANK), (CROSS_RANK, JOINED)]
    shapes = [*itertools.pairwise(BOTTOM), *cross * CROSS_LAYERS, *itertools.pairwise(TOP)]
    return [
        [rng.normal(0, 0.5 / shape[0] ** 0.5, shape).astype("f"), np.zeros(shape[1], "f")]
        for shape in shapes
    ]


def examples(workload: Workload) -> list[np.ndarray]:
    rng = np.random.default_rng(1)
    return [rng.random((workload.bags, NUMBERS), "f"), rng.random(workload.bags, "f").round()]


def logits(layers: list, numbers: Any, pooled: Any, relu: Any, concatenate: Any) -> Any:
    """The model, for either framework. Each layer is a function."""
    each = iter(layers)
    for _ in BOTTOM[1:]:
        numbers = relu(next(each)(numbers))
    x = first = concatenate([numbers, pooled], 1)
    for _ in range(CROSS_LAYERS):
        down, up = next(each), next(each)
        x = first * up(down(x)) + x
    for _ in TOP[2:]:
        x = relu(next(each)(x))
    return next(each)(x)[:, 0]


def jembed_dlrm(workload: Workload, device: str) -> Any:
    import jax
    import jax.numpy as jnp
    import optax
    from flax import nnx

    import jembed
    from benchmarks.harness.jax_contenders import Jembed

    def forward(model: Any, batch: Any) -> Any:
        pooled = model.tables(batch[0], concat=True)
        return logits(model.layers, batch[1], pooled, nnx.relu, jnp.concatenate)

    def step(model: Any, optimizer: Any, batch: Any, _: Any) -> Any:
        def loss_fn(model: Any) -> Any:
            return optax.sigmoid_binary_cross_entropy(forward(model, batch), batch[2]).mean()

        loss, grads = jembed.value_and_grad(loss_fn)(model)
        optimizer.update(model, grads)
        return loss

    def linear(matrix: np.ndarray, bias: np.ndarray) -> nnx.Linear:
        return nnx.Linear(
            *matrix.shape, kernel_init=lambda *_: jnp.asarray(matrix), rngs=nnx.Rngs(0)
        )

    class Dlrm(Jembed):
        def __init__(self) -> None:
            super().__init__(workload, device)
            layers = nnx.List(itertools.starmap(linear, first_layers()))
            self.whole = nnx.Dict(tables=self.model, layers=layers)
            self.lookup = nnx.jit_partial(forward, self.whole, graph=False)

        def use_rule(self, name: str) -> None:
            optimizer = jembed.Optimizer(
                self.whole, optax.sgd(DENSE_LEARNING_RATE), sparse=self.rule(name)
            )
            self.step = nnx.jit_partial(step, self.whole, optimizer, donate_argnums=0, graph=False)

        def load(self, workload: Workload, batch: Batch) -> Any:
            return super().load(workload, batch), *jax.device_put(examples(workload))

    return Dlrm()


def fbgemm_dlrm(workload: Workload, device: str) -> Any:
    import torch
    from torch.nn import functional

    from benchmarks.harness.torch_contenders import Fbgemm

    weights = [
        [torch.tensor(a.T.copy(), requires_grad=True) for a in own] for own in first_layers()
    ]
    layers = [functools.partial(functional.linear, weight=w, bias=b) for w, b in weights]
    optimizer = torch.optim.SGD(itertools.chain(*weights), DENSE_LEARNING_RATE)

    class Dlrm(Fbgemm):
        def forward(self, batch: Any) -> Any:
            return logits(layers, batch[1], self.module(*batch[0]), torch.relu, torch.cat)

        def lookup(self, batch: Any) -> Any:
            with torch.no_grad():
                return self.forward(batch)

        def step(self, batch: Any, cotangent: Any) -> None:
            optimizer.zero_grad()
            functional.binary_cross_entropy_with_logits(self.forward(batch), batch[2]).backward()
            optimizer.step()

        def load(self, workload: Workload, batch: Batch) -> Any:
            return super().load(workload, batch), *map(torch.tensor, examples(workload))

    return Dlrm(workload, device)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.dlrm", description=__doc__)
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[256, 2048])
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    rows = tuple(min(size, mlperf.CAPPED_ROWS) for size in mlperf.ROWS)
    workloads = [Workload(rows, WIDTH, size, mlperf.BAG_SIZES) for size in options.batch_sizes]
    streams = {f"{each.bags:,}": (each, batches_of(each, "zipf")) for each in workloads}
    names = [name for name in DLRM_ENTRIES if is_installed(name, "cpu")]
    with started(names, streams, "cpu") as workers:
        results = race(workers, "rowwise_adagrad", list(streams), options.rounds, 0.5)
    print(f"{find_device('cpu')[1]}; milliseconds, and the ratio to jembed's")
    for size, times in results.items():
        cells = (
            f"{name} {time:.0f} ({time / times[names[0]]:.2f})" for name, time in times.items()
        )
        print(f"batch of {size}:", *cells)


if __name__ == "__main__":
    main()
