"""Times `jembed.Server`: python -m benchmarks.server {small,deltas,mapped}.

`small` compares a request with the bare compiled call. `deltas` gives a request's time while deltas
are applied. `mapped` starts on a table that stays on the disk. Servers run in their own processes.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import threading
import time
import timeit
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
from flax import nnx

import jembed

WIDTH, BAG, BLOCK_ROWS = 128, 20, 1 << 16
KINDS = ("plain", "virtual")
TURN = 2000
"""Calls in a row. The first few milliseconds of a turn are slowed by the turn before."""
PAUSE_SECONDS = 0.0005
"""Between one client's requests."""


def build(kind: str, num_rows: int) -> nnx.Dict:
    rngs, memory = nnx.Rngs(0), jembed.Offload("dram", cache_rows=1024)
    table = jembed.EmbeddingBag(
        None if kind == "virtual" else num_rows, WIDTH, embedding_init=nnx.initializers.zeros,
        placement=jembed.Placement(memory=memory if kind == "virtual" else None), rngs=rngs,
    )  # fmt: skip
    rows = np.random.default_rng(0).standard_normal((BLOCK_ROWS, WIDTH), np.float32)
    for start in range(0, num_rows, BLOCK_ROWS):
        table.write(ids := np.arange(start, min(start + BLOCK_ROWS, num_rows)), rows[: ids.size])
    return nnx.Dict(table=table, head=nnx.Linear(WIDTH, 1, rngs=rngs))


def score(model: nnx.Dict, bags: Any) -> Any:
    return model.head(model.table(bags))


def request(kind: str, num_rows: int, num_bags: int, seed: int = 0) -> Any:
    ids = np.random.default_rng(seed).integers(num_rows, size=num_bags * BAG)
    return (jembed.Keys if kind == "virtual" else jembed.Bags).from_lengths(ids, [BAG] * num_bags)


def small(options: argparse.Namespace, folder: Path) -> None:
    print("Table | Bags of 20 | Bare compiled call | Server | Ratio")
    for kind in options.kinds:
        served = jembed.for_serving(build(kind, size := options.rows or 100_000))
        jembed.export(folder / kind, score, served, request(kind, size, 2))
        server = jembed.Server(folder / kind)
        for num_bags in (1, 3, 16):
            bags = request(kind, size, num_bags)
            calls = bare_call(served, bags), lambda: server(bags)  # noqa: B023
            np.testing.assert_allclose(calls[0](), calls[1](), rtol=1e-3, atol=1e-3)
            rounds = [[timeit.timeit(f, number=TURN) / TURN for f in calls] for _ in range(15)]
            bare, whole = np.median(rounds, axis=0) * 1e6
            print(f"{kind} | {num_bags} | {bare:.1f} µs | {whole:.1f} µs | {whole / bare:.2f}")


def bare_call(served: nnx.Dict, bags: Any) -> Callable[[], np.ndarray]:
    """From NumPy to NumPy, for just this shape, with the model and the request flat already."""
    split = jembed.SplitKeys.from_keys(bags) if isinstance(bags, jembed.Keys) else bags
    arrays, tree = jax.tree.flatten((served, split))
    compiled = jax.jit(lambda *arrays: score(*tree.unflatten(arrays)))
    return lambda: np.asarray(compiled(*arrays))


def deltas(options: argparse.Namespace, folder: Path) -> None:
    size = options.rows or 2**31 // (4 * WIDTH)
    print(f"{size:,} rows × {WIDTH}, of which 0.1% change in each of {options.deltas} deltas")
    print("Table | Memory | Deltas | Median | 99th percentile | Longest | Applying one")
    for kind in options.kinds:
        model, rng, own = build(kind, size), np.random.default_rng(1), folder / kind
        chain = [jembed.save(own / "0", model).path]
        jembed.export(own / "export", score, model, request(kind, size, 2))
        for number in range(1, options.deltas + 1):
            ids = rng.choice(size, max(size // 1000, 10), replace=False)
            if kind == "virtual":  # A tenth of the keys are new.
                ids[: ids.size // 10] += number * size
            model.table.write(ids, rng.standard_normal((ids.size, WIDTH), np.float32))
            chain.append(jembed.save_delta(own / str(number), model, since=chain).path)
        del model
        for memory in (None, "mapped"):
            found = in_a_server("follow", own, kind, size, memory, options.deltas)
            for name in ("without", "with"):
                cells = [f"{ms:.2f} ms" for ms in found[name]]
                cells.append(f"{found['apply']:.0f} ms" * (name == "with"))
                print(" | ".join([kind, memory or "resident", name, *cells]), flush=True)


def follow(folder: str, kind: str, size: int, memory: Any, count: int) -> dict:
    server = jembed.Server(Path(folder, "export"), memory)
    server.verify()
    requests = [request(kind, size, 4, seed) for seed in range(1000)]
    server(requests[0])

    def times_during(work: Callable[[], Any]) -> list[float]:
        times: list[float] = []
        is_over = threading.Event()

        def ask() -> None:
            # A request that is held up delays the next, so each is timed from when it was due.
            while not is_over.is_set():
                due = time.perf_counter() + PAUSE_SECONDS
                time.sleep(PAUSE_SECONDS)
                server(requests[len(times) % len(requests)])
                times.append(time.perf_counter() - due)

        (client := threading.Thread(target=ask)).start()
        work()
        is_over.set()
        client.join()
        return (np.percentile(times, [50, 99, 100]) * 1e3).tolist()

    applies = []

    def apply_all() -> None:
        for number in range(1, count + 1):
            applies.append(seconds_for(lambda: server.apply_delta(Path(folder, str(number)))))  # noqa: B023

    found = {"without": times_during(lambda: time.sleep(1)), "with": times_during(apply_all)}
    return found | {"apply": statistics.median(applies) * 1e3}


def mapped(options: argparse.Namespace, folder: Path) -> None:
    size, kind = options.rows or 2**33 // (4 * WIDTH), options.kinds[0]
    model = build(kind, size if kind == "virtual" else 1)
    if kind == "plain":  # An offloaded table makes its rows up as they are exported.
        model.table = jembed.EmbeddingBag(
            size, WIDTH, embedding_init=nnx.initializers.ones, rngs=nnx.Rngs(0),
            placement=jembed.Placement(memory=jembed.Offload("dram", cache_rows=1024)),
        )  # fmt: skip
    jembed.export(folder, score, model, request(kind, size, 2))
    del model
    print(f"A {kind} table of {size:,} rows × {WIDTH}, and lookups of 4,096 bags of {BAG}")
    buffer = bytearray(16 << 20)
    print("Memory | Cache | First answer | Own memory | All checked after | Lookup")
    for memory, is_cold in (("mapped", False), (None, False), ("mapped", True)):
        for file in folder.glob("*/rows.*"):
            with file.open("rb", buffering=0) as opened:
                if is_cold:
                    os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
                while not is_cold and opened.readinto(buffer):  # The system may have dropped some.
                    pass
        found = in_a_server("start", folder, kind, size, memory)
        print(
            f"{memory or 'resident'} | {'cold' if is_cold else 'warm'} | {found['first']:.2f} s |"
            f" {found['own'] / 1e9:.2f} GB | {found['checked']:.1f} s | {found['lookup']:.2f} ms",
            flush=True,
        )


def start(folder: str, kind: str, size: int, memory: Any) -> dict:
    first, begun = request(kind, size, 4), time.perf_counter()
    server = jembed.Server(folder, memory)
    server(first)
    found = {"first": time.perf_counter() - begun}
    server.verify()
    found["checked"] = time.perf_counter() - begun
    requests = [request(kind, size, 4096, seed) for seed in range(200)]
    times = [seconds_for(lambda: server(each)) for each in requests]  # noqa: B023
    status = dict(line.split(":") for line in Path("/proc/self/status").read_text().splitlines())
    own = 1024 * sum(int(status[name].split()[0]) for name in ("RssAnon", "RssShmem", "VmPTE"))
    return found | {"lookup": statistics.median(times) * 1e3, "own": own}


def seconds_for(call: Callable[[], Any]) -> float:
    begun = time.perf_counter()
    call()
    return time.perf_counter() - begun


def in_a_server(function: str, folder: Path, *arguments: Any) -> dict:
    script = (
        f"from benchmarks.server import *; print(json.dumps({function}(*json.load(sys.stdin))))"
    )
    given = json.dumps([str(folder), *arguments])
    return json.loads(
        subprocess.check_output([sys.executable, "-c", script], input=given, text=True)
    )


def main() -> None:
    parts = {"small": small, "deltas": deltas, "mapped": mapped}
    parser = argparse.ArgumentParser("python -m benchmarks.server", description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--rows", type=int, help="by default 51 MB, 2 GiB and 8 GiB of them")
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=KINDS)
    parser.add_argument("--deltas", type=int, default=10)
    parser.add_argument("--folder", help="on the disk to measure; by default a temporary one")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        parts[options.part](options, Path(folder))


if __name__ == "__main__":
    main()
