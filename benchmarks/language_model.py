"""Times the language model's step with large n-gram tables, against `nnx.Embed` with optax."""

import argparse
import functools
import importlib
import itertools
import json
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

from benchmarks.harness.machine import find_device
from benchmarks.harness.race import check_agreement

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
example: Any = importlib.import_module("language_model")

Step = Callable[[np.ndarray], jax.Array]
_STEPS_IN_SCHEDULE = 40


def dense_twin(model: Any) -> tuple[Any, nnx.Optimizer]:
    """The same weights and rates, with Flax's tables and optax's Adam."""

    def plain(table: Any) -> nnx.Embed:
        rows = table.embedding[...]
        return nnx.Embed(*rows.shape, embedding_init=lambda *_: rows, rngs=nnx.Rngs(0))

    def labels(params: Any) -> Any:
        def rate_of(path: Any, _: Any) -> str:
            return "fast" if "table" in jax.tree_util.keystr(path) else "base"

        return jax.tree.map_with_path(rate_of, params)

    twin = jax.tree.map(jnp.copy, model)
    twin.token, twin.ngrams.table = plain(twin.token), plain(twin.ngrams.table)
    rules = {
        name: optax.adam(example.schedule(factor * example.LEARNING_RATE, _STEPS_IN_SCHEDULE))
        for name, factor in (("base", 1), ("fast", example.TABLE_RATE))
    }
    return twin, nnx.Optimizer(twin, optax.partition(rules, labels), wrt=nnx.Param)


def dense_step(model: Any, optimizer: nnx.Optimizer, windows: jax.Array) -> jax.Array:
    loss, grads = nnx.value_and_grad(example.loss_fn)(model, windows)
    optimizer.update(model, grads)
    return loss


def contenders(table_bytes: float) -> tuple[dict[str, Step], int]:
    """Each one's step, and the table's true size. The twin's step is bound, which is its best."""
    rows = int(table_bytes / (4 * example.NGRAM_FEATURES))
    model = example.LanguageModel(nnx.Rngs(0), ngram_rows=rows)
    twin = dense_twin(model)
    optimizer = example.make_optimizer(model, _STEPS_IN_SCHEDULE)
    steps: dict[str, Step] = {
        "jembed": functools.partial(example.train_step, model, optimizer),
        "nnx-optax": nnx.jit_partial(dense_step, *twin, donate_argnums=0, graph=False),
    }
    return steps, model.ngrams.table.embedding[...].nbytes


def measure(table_bytes: float, rounds: int, turn: int) -> dict[str, Any]:
    steps, size = contenders(table_bytes)
    text, _ = example.load_text(None, False, least=example.LENGTH + 1)
    starts = np.random.default_rng(0).integers(
        len(text) - example.LENGTH, size=(rounds * turn, example.BATCH)
    )
    batches = [example.windows_at(text, each) for each in starts]

    # While every step touches the same rows, lazy Adam is Adam. This also compiles the steps.
    losses = {name: np.array([step(batches[0]) for _ in range(4)]) for name, step in steps.items()}
    check_agreement("step", {name: np.diff(each) for name, each in losses.items()}, 1e-2)

    seconds: dict[str, list[float]] = {name: [] for name in steps}
    for first, name in itertools.product(range(0, len(batches), turn), steps):
        for batch in batches[first : first + turn]:
            start = time.perf_counter()
            steps[name](batch).block_until_ready()
            seconds[name].append(time.perf_counter() - start)
    medians = {name: 1e3 * float(np.median(each)) for name, each in seconds.items()}
    ratio = medians["nnx-optax"] / medians["jembed"]
    return {"table_bytes": size, "milliseconds": medians, "times_as_fast": ratio}


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.language_model", description=__doc__)
    parser.add_argument("--gigabytes", type=float, default=1.0, help="of n-gram rows (default: 1)")
    parser.add_argument("--rounds", type=int, default=5, help="turns of each (default: 5)")
    parser.add_argument("--turn", type=int, default=4, help="steps in a turn (default: 4)")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    if options.gigabytes < 1e-6 or min(options.rounds, options.turn) < 1:
        parser.error("--gigabytes must be at least 1e-6, and --rounds and --turn at least 1.")
    _, hardware = find_device(None)
    result = measure(1e9 * options.gigabytes, options.rounds, options.turn)
    if options.json:
        print(json.dumps({"hardware": hardware, **result}))
        return
    print(f"n-gram tables of {result['table_bytes'] / 1e9:.3g} GB, on {hardware}")
    for name, milliseconds in result["milliseconds"].items():
        print(f"{name:10} {milliseconds:8.1f} ms")
    print(f"jembed is {result['times_as_fast']:.1f} times as fast")


if __name__ == "__main__":
    main()
