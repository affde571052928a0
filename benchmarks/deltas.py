"""Times a delta against a whole save, to write and to apply: python -m benchmarks.deltas."""

import argparse
import statistics
import tempfile
import time
import tracemalloc
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import optax
from flax import nnx

import jembed

WIDTH, BLOCK_ROWS = 64, 1 << 16
KINDS = ("resident", "DRAM", "virtual DRAM", "virtual DRAM_SSD")


def build(kind: str, size: int, store: Path) -> nnx.Dict:
    memory = None
    if kind.endswith("SSD"):
        budget = size * WIDTH  # a quarter of the rows
        memory = jembed.Offload("dram_ssd", cache_rows=size // 10, dram_bytes=budget, path=store)
    elif kind != "resident":
        memory = jembed.Offload("dram", cache_rows=size // 10)
    rows, rngs = None if "virtual" in kind else size, nnx.Rngs(0)
    table = jembed.Embed(rows, WIDTH, placement=jembed.Placement(memory=memory), rngs=rngs)
    return nnx.Dict(table=table, head=nnx.Linear(WIDTH, 1, rngs=rngs))


@nnx.jit(donate_argnums=(0, 1))
def step(model: nnx.Dict, optimizer: jembed.Optimizer, ids: Any) -> None:
    optimizer.update(model, jembed.grad(lambda m: (m.head(m.table(ids)) ** 2).sum())(model))


def seconds_for(call: Callable[[], Any]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def measure(kind: str, options: argparse.Namespace, folder: Path) -> str:
    size, count, rng = options.keys, int(options.keys * options.share), np.random.default_rng(0)
    model, is_virtual = build(kind, size, folder / "store"), "virtual" in kind
    optimizer = jembed.Optimizer(model, optax.sgd(1e-6), sparse=jembed.optim.sgd(0.01))
    keys = rng.integers(2**63, size=size) if is_virtual else np.arange(size)
    rows = rng.standard_normal((BLOCK_ROWS, WIDTH), np.float32)
    for part in np.split(keys, range(BLOCK_ROWS, size, BLOCK_ROWS)):
        model.table.write(part, rows[: part.size])

    # The quickest counts, and it has no optimizer state.
    chain = [folder / f"base-{n}" for n in range(2)]
    whole = min(seconds_for(partial(jembed.save, path, model)) for path in chain)
    del chain[0]
    served = jembed.for_serving(nnx.eval_shape(lambda: build(kind, size, folder / "none")))
    jembed.restore(chain[0], served)

    def change() -> np.ndarray:
        """Of a virtual table's changed keys, a tenth are new, and as many are deleted."""
        places = rng.choice(size, count, replace=False)
        if is_virtual:
            model.table.delete(keys[places[: count // 10]])
            keys[places[: count // 10]] = rng.integers(2**63, size=count // 10)
        for ids in jembed.prefetch([jembed.Keys(keys[places])], model, optimizer):
            step(model, optimizer, ids)
        model.table.read(keys[:1]).block_until_ready()
        return keys[places]

    writes, applies, peak = [], [], 0
    for number in range(options.rounds + 1):
        changed, path = change(), folder / f"delta-{number}"
        if number == options.rounds:  # Tracing takes time, so this round is only for the memory.
            tracemalloc.start()
        writes.append(seconds_for(partial(jembed.save_delta, path, model, since=chain)))
        applies.append(seconds_for(partial(jembed.apply_delta, path, served)))
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        chain.append(path)
        if not np.array_equal(served.table.read(changed), model.table.read(changed)):
            raise RuntimeError(f"the served copy of the {kind} table has other rows.")
    fold = seconds_for(lambda: jembed.fold_deltas(folder / "folded", since=chain))
    model.table.close(flush=False)
    cells = [kind, f"{whole:.2f} s"]
    for first, *others, _ in (writes, applies):
        usual = statistics.median(others)
        cells += [f"{usual * 1e3:.0f} ms, {usual / whole:.1%} (the first {first * 1e3:.0f} ms)"]
    return " | ".join([*cells, f"{peak / 1e6:.0f} MB", f"{fold:.2f} s"])


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.deltas", description=__doc__)
    parser.add_argument("--keys", type=int, default=2_000_000)
    parser.add_argument("--share", type=float, default=0.001, help="of the keys, in each delta")
    parser.add_argument("--rounds", type=int, default=6, help="at least 2")
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=KINDS)
    parser.add_argument("--folder", help="on the disk to measure; by default a temporary one")
    options = parser.parse_args()
    print(f"{options.keys:,} keys × {WIDTH}, of which {options.share:.1%} change for each delta")
    print("Table | Whole save | Write a delta | Apply it | Host arrays at their peak | Fold")
    for kind in options.kinds:
        with tempfile.TemporaryDirectory(dir=options.folder) as folder:
            print(measure(kind, options, Path(folder)), flush=True)


if __name__ == "__main__":
    main()
