"""Measures offloaded tables: python -m benchmarks.offload [speed] [map] [memory]."""

import argparse
import itertools
import math
import os
import resource
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import jembed
from jembed.offload import RecordArrays, offloaded_tables
from jembed.offload._key_index import ABSENT, distinct, take
from jembed.offload.cache._slot_map import SlotMap

BATCH, IDS_EACH, FEATURES, NUMBERS = 4096, 20, 64, 13
RECORD_BYTES = 8 + 4 * FEATURES + 4
"""A header, a row and row-wise Adagrad's sum."""
VIRTUAL = "virtual DRAM"
WARM_UP = 250
"""Batches, after which the cache and the DRAM tier are full and their hit rates steady."""


def zipf_ids(num_keys: int, count: int, batch: int, each: int = IDS_EACH) -> list[np.ndarray]:
    """Drawn with a probability ∝ rank^−1.05. A key's number says nothing of its rank."""
    rng = np.random.default_rng(0)
    shares = np.cumsum(np.arange(1.0, num_keys + 1) ** -1.05)
    keys = rng.permutation(num_keys).astype(np.int32)
    draws = (np.sort(rng.random(batch * each)) * shares[-1] for _ in range(count))
    return [rng.permutation(keys[shares.searchsorted(d)]).reshape(batch, -1) for d in draws]


def mlp(*widths: int, rngs: nnx.Rngs) -> nnx.Sequential:
    layers = [nnx.Linear(*pair, rngs=rngs) for pair in itertools.pairwise(widths)]
    return nnx.Sequential(*(part for layer in layers for part in (layer, nnx.relu)))


class DLRM(nnx.Module):
    """A row for each of 20 features, their pairwise products, and layers of 512 and 256 units."""

    def __init__(self, num_keys: int | None, memory: jembed.Offload | None) -> None:
        rngs, placement = nnx.Rngs(0), jembed.Placement(memory=memory)
        self.table = jembed.EmbeddingBag(num_keys, FEATURES, placement=placement, rngs=rngs)
        self.bottom = mlp(NUMBERS, 512, 256, FEATURES, rngs=rngs)
        self.top = mlp(FEATURES + math.comb(IDS_EACH + 1, 2), 512, 256, rngs=rngs)
        self.logit = nnx.Linear(256, 1, rngs=rngs)

    def __call__(self, ids: Any, numbers: jax.Array) -> jax.Array:
        dense = self.bottom(numbers)
        rows = self.table(jax.tree.map(lambda each: each[..., None], ids))  # bags of one
        vectors = jnp.concatenate([dense[:, None], rows], axis=1)
        products = (vectors @ vectors.swapaxes(1, 2))[:, *np.triu_indices(IDS_EACH + 1, 1)]
        return self.logit(self.top(jnp.concatenate([dense, products], axis=1)))[:, 0]


def dlrm_loss(model: DLRM, ids: Any, numbers: jax.Array) -> jax.Array:
    labels = (numbers[:, 0] > 0).astype(np.float32)
    return optax.sigmoid_binary_cross_entropy(model(ids, numbers), labels).mean()


def table_loss(model: DLRM, ids: Any, numbers: jax.Array) -> jax.Array:
    """One pooled lookup and its update: the least work that a store could hide behind."""
    return jnp.mean(model.table(ids) * numbers[:, :1])


@nnx.jit(static_argnums=0, donate_argnums=(1, 2))
def step(loss_fn: Callable, model: DLRM, optimizer: Any, *batch: Any) -> jax.Array:
    loss, grads = jembed.value_and_grad(loss_fn)(model, *batch)
    optimizer.update(model, grads)
    return loss


class Run:
    """One model, and an endless `prefetch` over `ids`."""

    def __init__(self, num_keys: int | None, memory: jembed.Offload | None, ids: Any) -> None:
        self.model = DLRM(num_keys, memory)
        rule = jembed.optim.rowwise_adagrad(0.01)
        self.optimizer = jembed.Optimizer(self.model, optax.sgd(0.01), sparse=rule)
        source = ids if memory is None else map(jembed.Keys, ids)
        self.fed = jembed.prefetch(source, self.model, self.optimizer)

    def fill(self, num_keys: int) -> None:
        """Stores every key with state, as late in training, so that every miss is a read."""
        rows = np.random.default_rng(0).normal(0, 0.1, (1 << 16, FEATURES)).astype(np.float32)
        (table,) = offloaded_tables(self.model, self.optimizer).values()
        runs = (np.arange(n, min(n + len(rows), num_keys)) for n in range(0, num_keys, len(rows)))
        table.replace(
            RecordArrays(keys, rows[: keys.size], {"accumulator": np.ones(keys.size)})
            for keys in runs
        )

    def train(self, loss_fn: Callable, steps: int, before: Callable = lambda: None) -> float:
        """Seconds for each step, until the device and the store are both done."""
        start, numbers = time.perf_counter(), None
        for ids in itertools.islice(self.fed, steps):
            before()
            numbers = _numbers(len(getattr(ids, "ids", ids))) if numbers is None else numbers
            loss = step(loss_fn, self.model, self.optimizer, ids, numbers)
        loss.block_until_ready()
        self.model.table.stats()
        return (time.perf_counter() - start) / steps

    def feed(self, steps: int) -> tuple[float, float]:
        """With no step: the CPU seconds for each batch, on this thread and on the others."""
        own, total = time.thread_time(), time.process_time()
        for _ in itertools.islice(self.fed, steps):
            pass
        self.model.table.stats()
        own, total = time.thread_time() - own, time.process_time() - total
        return own / steps, (total - own) / steps


def _numbers(batch: int) -> np.ndarray:
    return np.random.default_rng(0).standard_normal((batch, NUMBERS), np.float32)


def drop_page_cache(folder: Path) -> None:
    for path in folder.glob("*/segments/*.records"):
        try:
            with path.open("rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        except FileNotFoundError:  # It was compacted away.
            continue


def speed(options: argparse.Namespace, folder: Path) -> None:
    size, steps, rounds = options.keys, options.steps, options.rounds
    # A step of the DLRM takes 40 times as long.
    steps_of = {"table alone": steps, "DLRM": max(steps // 3, 1)}
    count = WARM_UP + (rounds + 1) * sum(steps_of.values()) + 8
    ids = zipf_ids(size, count, options.batch)
    cache_rows, budget = size // 10, size // 4 * RECORD_BYTES
    tiered = jembed.Offload("dram_ssd", cache_rows=cache_rows, dram_bytes=budget, path=folder)
    whole, dram = (jembed.Offload("dram", cache_rows=rows) for rows in (size, cache_rows))
    memories = {"resident": None, "DRAM": whole, VIRTUAL: dram, "DRAM_SSD": tiered}
    if options.url:
        prefix = f"jembed-benchmark-{os.getpid()}"
        memories["PS"] = jembed.Offload("ps", cache_rows=cache_rows, url=options.url, prefix=prefix)
    runs = {
        name: Run(None if name == VIRTUAL else size, own, ids) for name, own in memories.items()
    }
    losses = {"table alone": table_loss, "DLRM": dlrm_loss}
    for name, run in runs.items():
        if name != "resident":
            run.fill(size)
        run.feed(WARM_UP)
        for loss_fn in losses.values():
            run.train(loss_fn, 2)

    times: dict[tuple[str, str], list[float]] = {}
    for _, (kind, loss_fn), (name, run) in itertools.product(
        range(rounds), losses.items(), runs.items()
    ):
        times.setdefault((name, kind), []).append(run.train(loss_fn, steps_of[kind]))
    print(
        f"{size:,} keys × {FEATURES}, {ids[0].size:,} ids a batch, a cache of {cache_rows:,} rows"
    )
    print(f"{len(np.unique(ids[0])):,} distinct keys a batch; the medians of {rounds} rounds\n")
    print("Table | Table alone | Of resident speed | DLRM step | Of resident speed")
    for name in runs:
        cells = [name]
        for kind in losses:
            ratios = np.divide(times["resident", kind], times[name, kind])
            spread = f"{np.median(ratios):.0%} ({ratios.min():.0%} to {ratios.max():.0%})"
            cells += [f"{statistics.median(times[name, kind]) * 1e3:.1f} ms", spread]
        print(" | ".join(cells))
    os.sync()
    cold = runs["DRAM_SSD"].train(dlrm_loss, steps_of["DLRM"], lambda: drop_page_cache(folder))
    share = statistics.median(times["resident", "DLRM"]) / cold
    print(f"DRAM_SSD, cold disk | {cold * 1e3:.1f} ms | {share:.0%}")

    print("\nWhat bounds it, for each batch, with no step running:")
    for name, run in list(runs.items())[1:]:
        before, (own, others) = run.model.table.stats(), run.feed(steps)
        tiers = ", ".join(
            f"{tier} {(now.hits - before[tier].hits) // steps:,}"
            for tier, now in run.model.table.stats().items()
        )
        print(f"{name}: CPU {own * 1e3:.1f} ms in prefetch, {others * 1e3:.1f} ms in the store and")
        print(f"    in swaps; rows found in {tiers}")
        if name == "PS":
            next(iter(offloaded_tables(run.model).values())).replace([])
        run.model.table.close(flush=False)


def key_to_slot(options: argparse.Namespace, _: Path) -> None:
    """From a batch's keys to its slots, evictions included."""
    ids = zipf_ids(options.keys, 200, options.batch)
    for policy in ("lru", "lfu"):
        slot_map, seconds, misses = SlotMap(options.keys // 10, policy), [], []
        for batch in (each.astype(np.int64) for each in ids):
            start = time.thread_time()
            keys, _counts, numbers = distinct(batch)
            slots = slot_map.find(keys)
            new = np.flatnonzero(slots == ABSENT)
            slot_map.room_beside([slots])
            slots[new] = slot_map.choose(new.size, slots, ())
            slot_map.give(slots[new], keys[new])
            take(slots, numbers)
            seconds.append(time.thread_time() - start)
            misses.append(new.size / batch.size)
        rate, missed = ids[0].size / np.mean(seconds[100:]), np.mean(misses[100:])
        print(f"{policy}: {rate / 1e6:.0f}M keys a second on one core; {missed:.1%} of ids miss")


def _resident_bytes() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()


def memory(options: argparse.Namespace, folder: Path) -> None:
    """Trains a virtual table in which a fifth of each batch is old keys, and the rest is new."""
    size, per_batch = int(options.gigabytes * 1e9) // (4 * FEATURES), options.batch * IDS_EACH
    fresh, rng = per_batch * 4 // 5, np.random.default_rng(0)
    steps = -(-size // fresh)

    def ids() -> Iterator[np.ndarray]:
        for made in range(0, 2 * steps * fresh, fresh):
            old = rng.integers(made + 1, size=per_batch - fresh)
            numbers = np.concatenate([made + np.arange(fresh), old]).astype(np.uint64)
            yield (numbers * np.uint64(0x9E3779B97F4A7C15)).reshape(options.batch, -1)

    tiered = jembed.Offload("dram_ssd", cache_rows=4 * per_batch, dram_bytes=256 << 20, path=folder)
    run, done = Run(None, tiered, ids()), 0
    print("Rows | On disk | Resident memory | Step")
    for part in range(1, 9):
        count = -(-steps * part // 8) - done
        seconds, done = run.train(table_loss, max(count, 1)), done + count
        held = run.model.table.stats()["ssd"].bytes_held
        sizes = done * fresh * 4 * FEATURES, held, _resident_bytes()
        print(
            *(f"{size / 1e9:.2f} GB" for size in sizes), f"{seconds:.2f} s", sep=" | ", flush=True
        )
    run.model.table.close()
    print(f"peak {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9:.2f} GB")
    start, table = time.perf_counter(), DLRM(None, tiered).table
    print(f"opening its {table.num_keys:,} keys again takes {time.perf_counter() - start:.1f} s")
    table.close()


def main() -> None:
    parts = {"memory": memory, "map": key_to_slot, "speed": speed}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help="by default, map and speed")
    parser.add_argument("--keys", type=int, default=4_000_000)
    parser.add_argument("--batch", type=int, default=BATCH, help=f"examples of {IDS_EACH} ids")
    parser.add_argument("--steps", type=int, default=60, help="of the table alone, in each round")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--gigabytes", type=float, default=8, help="of rows, for memory")
    parser.add_argument("--folder", help="on the disk to measure; by default a temporary one")
    parser.add_argument("--url", help="of a Redis server, to measure PS too")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(parts):
        parser.error(f"there is no part {unknown.pop()!r}. Use {', '.join(parts)}.")
    for name, measure in parts.items():  # memory comes first, since a peak never goes down.
        if name in (options.parts or ("map", "speed")):
            with tempfile.TemporaryDirectory(dir=options.folder) as folder:
                measure(options, Path(folder))
            print()


if __name__ == "__main__":
    main()
