"""Times how long a collection's training step takes to compile, for 10 tables and for 200."""

import argparse
import json
import time
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import jembed

_COUNTS = (10, 200)
_ROWS, _WIDTH, _BAGS, _BAG_SIZE = 10_000, 32, 512, 4


def step(model: Any, optimizer: jembed.Optimizer, batch: Any) -> jax.Array:
    loss, grads = jembed.value_and_grad(lambda m: jnp.mean(m(batch, concat=True) ** 2))(model)
    optimizer.update(model, grads)
    return loss


def arguments_for(count: int, packed: bool) -> tuple:
    rng = np.random.default_rng(0)
    tables = {f"table_{i}": jembed.Table(_ROWS, _WIDTH) for i in range(count)}
    model = jembed.EmbeddingCollection(tables, rngs=nnx.Rngs(0))
    optimizer = jembed.Optimizer(model, optax.sgd(0.1), sparse=jembed.optim.rowwise_adagrad(0.05))
    batch = {n: jembed.Bags.from_padded(rng.integers(0, _ROWS, (_BAGS, _BAG_SIZE))) for n in tables}
    return model, optimizer, model.pack(batch) if packed else batch


def measure(packed: bool, rounds: int) -> list[dict[str, Any]]:
    arguments = {count: arguments_for(count, packed) for count in _COUNTS}
    seconds: dict[int, list[float]] = {count: [] for count in _COUNTS}
    calls = {}
    for count in _COUNTS * rounds:
        jax.clear_caches()
        start = time.perf_counter()
        compiled = nnx.jit(step, donate_argnums=(0, 1)).lower(*arguments[count]).compile()
        seconds[count].append(time.perf_counter() - start)
        calls[count] = (compiled.as_text() or "").count(" custom-call(")
    return [
        {
            "input": "packed" if packed else "dict",
            "tables": count,
            "custom_calls": calls[count],
            "compile_seconds": round(float(np.median(seconds[count])), 3),
            "ratio": round(float(np.median(seconds[count]) / np.median(seconds[_COUNTS[0]])), 2),
        }
        for count in _COUNTS
    ]


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.many_tables", description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    results = measure(True, options.rounds) + measure(False, options.rounds)
    if options.json:
        print(json.dumps(results))
        return
    for row in [list(results[0])] + [list(result.values()) for result in results]:
        print("".join(f"{cell:>17}" for cell in row))


if __name__ == "__main__":
    main()
