"""Measures memory over requests of differing sizes: python -m benchmarks.request_sizes."""

import argparse
import gc
import subprocess
import sys
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from flax import nnx

import jembed
from jembed import Bags, Keys, Offload, Placement

ROWS, WIDTH, MOST_KEYS, MOST_QUERIES = 5000, 16, 5000, 16
KINDS = ("resident", "int8", "sharded", "pinned", "offloaded", "virtual", "frozen virtual")


def build(kind: str) -> tuple[Any, np.ndarray]:
    """The table, and the keys of its rows."""
    rng, placement = np.random.default_rng(0), None
    if kind == "sharded":
        placement = Placement(jax.make_mesh((2,), ("x",)), sharding=jembed.sharding.RowWise("x"))
    elif kind == "pinned":
        placement = Placement(memory="pinned_host")
    elif kind == "offloaded" or "virtual" in kind:
        placement = Placement(memory=Offload("dram", cache_rows=MOST_KEYS))
    size = None if "virtual" in kind else ROWS
    table = jembed.EmbeddingBag(size, WIDTH, placement=placement, rngs=nnx.Rngs(0))
    keys = np.arange(ROWS) if size else rng.integers(2**63, size=ROWS)
    table.write(keys, rng.standard_normal((ROWS, WIDTH), np.float32))
    if kind in ("int8", "frozen virtual"):
        table = jembed.for_serving(table, dtype="int8" if kind == "int8" else None)
    return table, keys


def requests_of(kind: str) -> Callable[[int], Any]:
    """They take turns at `read`, `contains`, `top_k` and, where there is one, `bind_lookup`."""
    (table, all_keys), rng = build(kind), np.random.default_rng(1)
    look_up = None if kind in ("offloaded", "virtual") else jembed.bind_lookup(table)

    def request(number: int) -> Any:
        keys = rng.choice(all_keys, rng.integers(MOST_KEYS // 20, MOST_KEYS, endpoint=True))
        count = rng.integers(1, MOST_QUERIES, endpoint=True)
        lengths = rng.multinomial(keys.size, np.ones(count) / count)
        bags = (Keys if "virtual" in kind else Bags).from_lengths(keys, lengths)
        match number % (3 if look_up is None else 4):
            case 0:
                return table.read(keys)
            case 1:
                return table.contains(keys)
            case 2:
                queries = rng.standard_normal((count, WIDTH), np.float32)
                return table.top_k(queries, 10, exclude=bags)
        return look_up and look_up(bags)

    return request


def resident_megabytes() -> float:
    gc.collect()
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) for line in status if line.startswith("VmRSS")) / 1000


def measure(kind: str, count: int) -> str:
    events: list[str] = []

    def note(event: str, *_: Any, **__: Any) -> None:
        if event.endswith("backend_compile_duration"):
            events.append(event)

    request, cells = requests_of(kind), []
    jax.monitoring.register_event_duration_secs_listener(note)
    for numbers in np.split(np.arange(count), [count // 10, count // 2]):
        for number in numbers:
            jax.block_until_ready(request(number))
        cells.append(f"{resident_megabytes():.0f} MB, {len(events)}")
    jax.monitoring.unregister_event_duration_listener(note)
    return f"| {kind} | {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=10_000)
    parser.add_argument("--kind", choices=KINDS, help="default: each, in a process of its own")
    options = parser.parse_args()
    if options.kind is not None:
        jax.config.update("jax_num_cpu_devices", 1 + (options.kind == "sharded"))
        return print(measure(options.kind, options.requests), flush=True)
    counts = (f"After {options.requests // part:,}" for part in (10, 2, 1))
    print("The process's memory, and the programs that requests have compiled\n")
    print(f"| Table | {' | '.join(counts)} |\n" + "| --- " * 4 + "|", flush=True)
    for kind in KINDS:
        command = [sys.executable, "-m", "benchmarks.request_sizes", *sys.argv[1:], "--kind", kind]
        subprocess.run(command, check=True)


if __name__ == "__main__":
    main()
