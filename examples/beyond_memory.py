"""Trains a virtual table through caches of several sizes, and plots their hit rates and speeds.

The clicks are made up. Each example is a bag of 64-bit keys, whose frequencies follow Zipf's law,
and each key has a hidden effect on the label. The loss is the same whatever the cache's size.

With `--backend pinned_host`, which is for a GPU, the keys are plain ids and the GPU manages the
cache. For example, `--keys 170000000 --features 128` is a table of 87 GB.
"""

import argparse
import json
import time
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax
from common import require
from flax import nnx

import jembed

KEYS_EACH = 10
SMALL = nnx.initializers.normal(0.01)
CACHE_SHARES = (0.01, 0.02, 0.05, 0.1, 0.2)


def make_clicks(num_keys: int, steps: int, batch_size: int, are_ids: bool) -> list[dict[str, Any]]:
    rng = np.random.default_rng(0)
    keys = rng.permutation(num_keys) if are_ids else rng.integers(-(2**63), 2**63 - 1, num_keys)
    effects = rng.normal(0, 0.6, num_keys)
    shares = np.cumsum(np.arange(1.0, num_keys + 1) ** -1.05)
    batches = []
    for _ in range(steps):
        ranks = shares.searchsorted(rng.random((batch_size, KEYS_EACH)) * shares[-1])
        clicked = effects[ranks].sum(axis=1) + rng.logistic(size=batch_size) > 0
        batches.append({"seen": jembed.Keys(keys[ranks]), "clicked": clicked.astype(np.float32)})
    return batches


class Model(nnx.Module):
    def __init__(self, table: jembed.EmbeddingBag, rngs: nnx.Rngs) -> None:
        self.seen = table
        self.hidden = nnx.Linear(table.features, 128, rngs=rngs)
        self.logit = nnx.Linear(128, 1, rngs=rngs)


def loss_fn(model: Model, batch: dict[str, Any]) -> jax.Array:
    logits = model.logit(nnx.relu(model.hidden(model.seen(batch["seen"]))))[:, 0]
    return optax.sigmoid_binary_cross_entropy(logits, batch["clicked"]).mean()


@nnx.jit(donate_argnums=(0, 1))
def train_step(model: Model, optimizer: jembed.Optimizer, batch: dict[str, Any]) -> jax.Array:
    loss, grads = jembed.value_and_grad(loss_fn)(model, batch)
    optimizer.update(model, grads)
    return loss


def make_model(options: argparse.Namespace, cache_rows: int) -> Model:
    if options.backend == "pinned_host":
        size = options.keys
        placement = jembed.Placement(
            implementation="pallas", memory="pinned_host", cache_rows=cache_rows
        )
    else:
        size = None  # Any 64-bit key gets a row of its own.
        quarter = options.keys * options.features if options.backend == "dram_ssd" else None
        memory = jembed.Offload(options.backend, cache_rows=cache_rows, dram_bytes=quarter)
        placement = jembed.Placement(memory=memory)
    rngs = nnx.Rngs(0)
    table = jembed.EmbeddingBag(
        size, options.features, embedding_init=SMALL, placement=placement, rngs=rngs
    )
    return Model(table, rngs)


def train(model: Model, batches: list[dict[str, Any]]) -> dict[str, float]:
    """The figures are those of the second half, by when the cache has filled."""
    rule = jembed.optim.rowwise_adagrad(0.02)
    optimizer = jembed.Optimizer(model, optax.adam(3e-3), sparse=rule)
    for half in (batches[: len(batches) // 2], batches[len(batches) // 2 :]):
        before, start = model.seen.stats()["device"], time.perf_counter()
        fed = jembed.prefetch(half, model, optimizer)
        loss = float(np.mean([train_step(model, optimizer, batch) for batch in fed]))
        after, seconds = model.seen.stats()["device"], time.perf_counter() - start
    model.seen.close()
    hits, misses = after.hits - before.hits, after.misses - before.misses
    return {"hit_rate": hits / (hits + misses), "speed": len(half) / seconds, "loss": loss}


def plot(results: list[dict[str, float]], title: str, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure((8, 3), layout="constrained")
    sizes = [result["cache_rows"] for result in results]
    panels = (("hit_rate", 100, "Hit rate of distinct keys (%)"), ("speed", 1, "Steps a second"))
    for axes, (field, factor, label) in zip(figure.subplots(1, 2), panels, strict=True):
        axes.plot(sizes, [factor * result[field] for result in results], marker="o")
        axes.set(xscale="log", xlabel="Rows in the cache", ylabel=label, ylim=(0, None))
        axes.set_xticks(sizes, [f"{size:,}" for size in sizes])
        axes.minorticks_off()
    figure.suptitle(title)
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--backend", choices=("dram", "ssd", "dram_ssd", "pinned_host"), default="dram"
    )
    parser.add_argument("--keys", type=int, default=1_000_000, help="that can occur")
    parser.add_argument("--features", type=int, default=32)
    parser.add_argument("--steps", type=int, default=400)
    parser.add_argument("--batch-size", type=int, default=2048)
    parser.add_argument("--plot", type=Path, default=Path("beyond_memory.png"), help="to write")
    parser.add_argument("--json", action="store_true", help="end with the figures as one JSON line")
    options = parser.parse_args()
    if min(options.keys, options.features, options.steps - 1, options.batch_size) < 1:
        parser.error(
            "--keys, --features and --batch-size must be 1 or more, and --steps 2 or more."
        )
    if not options.plot.parent.is_dir():
        parser.error(f"--plot is in {options.plot.parent}, which is not a folder.")
    require("matplotlib")

    batches = make_clicks(
        options.keys, options.steps, options.batch_size, options.backend == "pinned_host"
    )
    needed = max(np.unique(batch["seen"].keys).size for batch in batches)
    print("Cache rows  Hit rate  Steps/s    Loss")
    results = []
    for rows in sorted({max(needed, int(share * options.keys)) for share in CACHE_SHARES}):
        results.append({"cache_rows": rows, **train(make_model(options, rows), batches)})
        line = "{cache_rows:10,}  {hit_rate:8.1%}  {speed:7.1f}  {loss:.4f}"
        print(line.format(**results[-1]), flush=True)
    plot(results, f"{options.keys:,} keys in {options.backend.upper()}", options.plot)
    print(f"\nThe plot is in {options.plot}.")
    if options.json:
        print(json.dumps(results))


if __name__ == "__main__":
    main()
