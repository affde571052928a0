"""Times `jagged_attention` with its gradient, against the same attention on padded histories.

The lengths are log-normal, with a mean of a tenth of the longest. The padded form gets its arrays
padded already. It takes a few histories at a time, in whichever number is fastest, which keeps its
scores in the cache.
"""

import argparse
import functools
import json
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

import jembed
from benchmarks.harness.machine import find_device
from benchmarks.harness.race import check_agreement

HEADS, WIDTH = 2, 32
_SCORES_AT_ONCE = 1 << 18, 1 << 21, 1 << 24


def draw_bags(tokens: int, longest: int) -> jembed.Bags:
    drawn = np.random.default_rng(0).lognormal(np.log(longest / 10) - 0.5, 1, tokens)
    lengths = np.append(longest, np.clip(drawn.round(), 1, longest)).astype(int)
    return jembed.Bags.from_lengths(np.zeros(tokens, int), lengths[lengths.cumsum() <= tokens])


def jagged(qkv: list[Array], bags: jembed.Bags, longest: int, activation: Any) -> list[Array]:
    def loss(qkv: list[Array]) -> Array:
        q, k, v = qkv
        out = jembed.jagged_attention(q, k, v, bags, max_length=longest, activation=activation)
        return jnp.square(out).sum()

    return jax.grad(loss)(qkv)


def padded(qkv: list[Array], mask: Array, activation: str, at_once: int) -> list[Array]:
    """The arrays are [bags, heads, longest, width]."""
    longest = mask.shape[1]

    def loss(qkv: list[Array], mask: Array) -> Array:
        q, k, v = qkv
        scores, sees = q @ k.mT * WIDTH**-0.5, jnp.tri(longest, dtype=bool)[None]
        if activation == "softmax":
            weights = jax.nn.softmax(jnp.where(sees, scores, -1e30))
        else:
            weights = jnp.where(sees, jax.nn.silu(scores), 0) / longest
        return jnp.square(jnp.where(mask[None, :, None], weights @ v, 0)).sum()

    return lax.map(lambda own: jax.grad(loss)(*own), (qkv, mask), batch_size=at_once)


def seconds_of(run: Callable) -> float:
    start = time.perf_counter()
    jax.block_until_ready(run())
    return time.perf_counter() - start


def measure(tokens: int, longest: int, activation: str, rounds: int) -> dict[str, Any]:
    bags, rng = draw_bags(tokens, longest), np.random.default_rng(1)
    qkv = [jnp.asarray(rng.normal(size=(tokens, HEADS, WIDTH)), np.float32) for _ in range(3)]

    def pad(rows: Array) -> Array:
        return jembed.pad_sequences(rows, bags, longest)[0].swapaxes(1, 2)

    ours = jax.jit(jagged, static_argnums=(2, 3)).lower(qkv, bags, longest, activation).compile()
    inputs = [*map(pad, qkv)], jnp.arange(longest)[None] < bags.lengths[:, None]
    sizes = {max(scores // (HEADS * longest**2), 1) for scores in _SCORES_AT_ONCE}
    lowered = (jax.jit(padded, static_argnums=(2, 3)).lower(*inputs, activation, n) for n in sizes)
    theirs = min((functools.partial(each.compile(), *inputs) for each in lowered), key=seconds_of)
    runs = {"jagged": functools.partial(ours, qkv, bags), "padded": theirs}
    results = {"jagged": [*map(pad, runs["jagged"]())], "padded": theirs()}
    check_agreement("gradient", {name: np.stack(own) for name, own in results.items()}, 1e-3)

    times = np.median([[*map(seconds_of, runs.values())] for _ in range(rounds)], axis=0)
    memory: Any = ours.memory_analysis()
    held = memory.argument_size_in_bytes + memory.output_size_in_bytes + memory.temp_size_in_bytes
    return {
        "longest": longest,
        "mean": float(bags.lengths.mean()),
        "activation": activation,
        "milliseconds": dict(zip(runs, (1e3 * times).tolist(), strict=True)),
        "times_as_fast": float(times[1] / times[0]),
        "megabytes": held / 1e6,
    }


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.attention", description=__doc__)
    parser.add_argument("--tokens", type=int, default=65_536, help="in all (default: %(default)s)")
    parser.add_argument("--longest", type=int, nargs="+", default=[200, 1024])
    parser.add_argument("--rounds", type=int, default=3, help="turns of each (default: 3)")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    if min(*options.longest, options.rounds) < 1 or max(options.longest) > options.tokens:
        parser.error("--longest must be from 1 to --tokens, and --rounds at least 1.")
    _, hardware = find_device(None)
    results = [
        measure(options.tokens, longest, activation, options.rounds)
        for longest in options.longest
        for activation in ("softmax", "silu")
    ]
    if options.json:
        print(json.dumps({"hardware": hardware, "results": results}))
        return
    print(f"{options.tokens:,} tokens, {HEADS} heads of {WIDTH}, on {hardware}")
    print("longest   mean  activation  jagged ms  padded ms  ratio  jagged MB")
    for own in results:
        ours, theirs = own["milliseconds"].values()
        print(
            f"{own['longest']:7} {own['mean']:6.1f}  {own['activation']:10} {ours:10.0f}"
            f" {theirs:10.0f} {own['times_as_fast']:6.1f} {own['megabytes']:10.0f}"
        )


if __name__ == "__main__":
    main()
