"""Times top_k, and the softmax loss bare and with every option, against Faiss and plain JAX."""

import argparse
import importlib.util
import itertools
import sys
import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
import optax
from jax import Array

import jembed
from benchmarks.harness.machine import find_device

_PAUSE_SECONDS = 0.2
"""Faiss's threads spin for a while after their work, and would slow the next contender."""
_PAUSE_SECONDS_PER_MEGABYTE = 0.001
"""A run that starts just after gigabytes were freed is slower by half."""
_INT8 = "jembed, int8"
"""Its rows are rounded, so its results are not compared."""
_OPERATIONS = "top_k", "loss", "head"


class Contender(NamedTuple):
    run: Callable[[], Any]
    megabytes: float | None = None
    """The temporaries and the results of its compiled program."""


def compiled(function: Callable, *arguments: Any) -> Contender:
    program = jax.jit(function).lower(*arguments).compile()
    memory: Any = program.memory_analysis()
    size = memory.temp_size_in_bytes + memory.output_size_in_bytes
    return Contender(lambda: jax.block_until_ready(program(*arguments)), size / 1e6)


def searches(queries: Array, table: Array, k: int, fits: bool) -> dict[str, Contender]:
    found = {"jembed": compiled(lambda q, t: jembed.top_k(q, t, k), queries, table)}
    codes = jembed.quantize(table, "int8")
    found[_INT8] = compiled(lambda q, t: jembed.top_k(q, t, k), queries, codes)
    if importlib.util.find_spec("faiss") is None:
        print("Faiss is left out: it needs faiss-cpu", file=sys.stderr)
    elif jax.default_backend() == "cpu":
        import faiss

        index = faiss.IndexFlatIP(table.shape[1])
        index.add(np.asarray(table))
        found["Faiss IndexFlatIP"] = Contender(lambda: index.search(np.asarray(queries), k))

    def plain(queries: Array, table: Array) -> Any:
        return jax.lax.top_k(jax.numpy.inner(queries, table, precision="highest"), k)

    return found | ({"product, lax.top_k": compiled(plain, queries, table)} if fits else {})


def losses(queries: Array, table: Array, labels: Array, fits: bool) -> dict[str, Contender]:
    def plain(queries: Array, table: Array) -> Array:
        return optax.softmax_cross_entropy_with_integer_labels(queries @ table.T, labels)

    def ours(queries: Array, table: Array) -> Array:
        return jembed.softmax_cross_entropy(queries, table, labels)

    found = {"jembed": with_gradients(ours, queries, table)}
    return found | ({"product, optax": with_gradients(plain, queries, table)} if fits else {})


def heads(queries: Array, table: Array, labels: Array, fits: bool) -> dict[str, Contender]:
    """The loss with every option."""
    cap, z_loss, smoothing = 30.0, 1e-4, 0.1

    def plain(queries: Array, table: Array, bias: Array) -> Array:
        logits = cap * jax.numpy.tanh((queries @ table.T + bias) / cap)
        lse = jax.nn.logsumexp(logits, axis=1)
        right = jax.numpy.take_along_axis(logits, labels[:, None], axis=1)[:, 0]
        return lse - (1 - smoothing) * right - smoothing * logits.mean(axis=1) + z_loss * lse**2

    def ours(queries: Array, table: Array, bias: Array) -> Array:
        return jembed.softmax_cross_entropy(
            queries, table, labels,
            bias=bias, soft_cap=cap, z_loss=z_loss, label_smoothing=smoothing,
        )  # fmt: skip

    arrays = queries, table, table[:, 0]
    found = {"jembed": with_gradients(ours, *arrays)}
    return found | ({"plain JAX": with_gradients(plain, *arrays)} if fits else {})


def with_gradients(loss: Callable, *arrays: Array) -> Contender:
    both = jax.value_and_grad(lambda *arrays: loss(*arrays).mean(), range(len(arrays)))
    return compiled(both, *arrays)


def check_searches(ours: Any, theirs: Any) -> None:
    """Two scores that differ by a rounding may swap their places."""
    np.testing.assert_allclose(ours[0], theirs[0], 1e-4, 1e-5)
    if (same := np.mean(np.asarray(ours[1]) == np.asarray(theirs[1]))) < 0.99:
        raise RuntimeError(f"only {same:.1%} of the ids are the same.")


def check_losses(ours: Any, theirs: Any) -> None:
    for own, other in zip(jax.tree.leaves(ours), jax.tree.leaves(theirs), strict=True):
        np.testing.assert_allclose(own, other, 1e-2, 1e-3 * float(abs(other).max()))


def race(title: str, contenders: Mapping[str, Contender], check: Callable, rounds: int) -> None:
    results = {name: contender.run() for name, contender in contenders.items()}
    ours, *others = (result for name, result in results.items() if name != _INT8)
    for theirs in others:
        check(ours, theirs)
    seconds: dict[str, list] = {name: [] for name in contenders}
    freed = sum(contender.megabytes or 0 for contender in contenders.values())
    for _ in range(rounds):
        for name, contender in contenders.items():
            time.sleep(_PAUSE_SECONDS + freed * _PAUSE_SECONDS_PER_MEGABYTE)
            freed = contender.megabytes or 0
            wall, cpu = time.perf_counter(), time.process_time()
            contender.run()
            seconds[name].append((time.perf_counter() - wall, time.process_time() - cpu))
    medians = {name: np.median(each, axis=0) for name, each in seconds.items()}
    for name, (wall, cpu) in medians.items():
        size = "" if (size := contenders[name].megabytes) is None else f"{size:,.0f}"
        ratio = wall / medians["jembed"][0]
        print(f"{title:26} {name:19} {wall:8.4f} {ratio:6.2f} {cpu:8.3f} {size:>7}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.scoring", description=__doc__)
    add = parser.add_argument
    add("--rows", type=int, nargs="+", default=[250_000, 1_000_000])
    add("--queries", type=int, nargs="+", default=[1024])
    add("--width", type=int, default=64)
    add("--k", type=int, default=100)
    add("--rounds", type=int, default=3)
    add("--only", nargs="+", choices=_OPERATIONS, default=_OPERATIONS)
    add("--gigabytes", type=float, default=8, help="that plain JAX may take (default: 8)")
    options = parser.parse_args()
    print(f"{find_device(None)[1]}; rows of width {options.width}")
    print(f"{'':46} {'seconds':>8} {'ratio':>6} {'CPU s':>8} {'MB':>7}")
    rng = np.random.default_rng(0)
    for num_rows, count in itertools.product(options.rows, options.queries):
        queries, table = (
            jax.device_put(rng.standard_normal((size, options.width), np.float32))
            for size in (count, num_rows)
        )
        queries /= options.width**0.5
        labels = jax.device_put(rng.integers(num_rows, size=count, dtype=np.int32))
        room = options.gigabytes * 1e9 / (4 * count * num_rows)  # for so many logits
        if "top_k" in options.only:
            contenders = searches(queries, table, options.k, room >= 1)
            race(f"top_k, {count} × {num_rows:,}", contenders, check_searches, options.rounds)
        if "loss" in options.only:
            contenders = losses(queries, table, labels, room >= 3)
            race(f"loss, {count} × {num_rows:,}", contenders, check_losses, options.rounds)
        if "head" in options.only:
            contenders = heads(queries, table, labels, room >= 4)
            race(f"head, {count} × {num_rows:,}", contenders, check_losses, options.rounds)


if __name__ == "__main__":
    main()
