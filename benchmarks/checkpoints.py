"""Saves a large table, restores it in a new process, and reports the times and the peak memory.

A plain write of as many bytes to the same disk gives the limit. It needs free disk for about three
times the table.
"""

import argparse
import multiprocessing
import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

WIDTH = 128
BLOCK_ROWS = 1 << 15


def build(options: argparse.Namespace, store: Path) -> tuple[Any, Any]:
    import optax
    from flax import nnx

    import jembed

    memory = None
    if options.memory != "device":
        budget = 256 << 20 if options.memory == "dram_ssd" else None
        memory = jembed.Offload(options.memory, cache_rows=1 << 17, path=store, dram_bytes=budget)
    model = jembed.EmbeddingBag(
        None if options.virtual else options.rows,
        WIDTH,
        embedding_init=nnx.initializers.zeros,
        placement=jembed.Placement(memory=memory),
        rngs=nnx.Rngs(0),
    )
    return model, jembed.Optimizer(model, optax.sgd(1), sparse=jembed.optim.rowwise_adagrad(1))


def rows_at(ids: np.ndarray) -> np.ndarray:
    """Each row differs from all the others, and can be made again to check it."""
    bits = np.multiply.outer(
        ids.astype(np.uint32) * 2 + 1, np.arange(WIDTH, dtype=np.uint32) * 2 + 0x9E3779B9
    )
    return (bits >> 9 | 0x3F800000).view(np.float32)


def id_blocks(num_rows: int) -> Iterator[np.ndarray]:
    for start in range(0, num_rows, BLOCK_ROWS):
        yield np.arange(start, min(start + BLOCK_ROWS, num_rows))


def report(what: str, options: argparse.Namespace, call: Callable[[], Any]) -> float:
    """Returns the seconds that it took."""
    start = time.perf_counter()
    call()
    seconds, size = time.perf_counter() - start, options.rows * WIDTH * 4 / 1e9
    peak = int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024 / 1e9
    print(
        f"{what:28} {seconds:7.1f} s {size / seconds:6.2f} GB/s   peak so far {peak:5.2f} GB",
        flush=True,
    )
    return seconds


def write_plainly(path: Path, nbytes: int) -> None:
    block = rows_at(np.arange(BLOCK_ROWS)).tobytes()
    with path.open("wb") as file:
        for start in range(0, nbytes, len(block)):
            file.write(block[: nbytes - start])
        file.flush()
        os.fsync(file.fileno())


def fill_and_save(options: argparse.Namespace, folder: Path) -> None:
    import orbax.checkpoint  # noqa: F401 Its import takes seconds, once for a process.

    import jembed

    with tempfile.TemporaryDirectory(dir=folder) as store:
        model, optimizer = build(options, Path(store))

        def fill() -> None:
            for ids in id_blocks(options.rows):
                model.write(ids, rows_at(ids))
            model.flush()

        report("fill", options, fill)
        plain, target, saves = folder / "plain", folder / "checkpoint", []
        limit = report(
            "a plain write", options, lambda: write_plainly(plain, options.rows * WIDTH * 4)
        )
        plain.unlink()
        seconds = report(
            "save, until training goes on",
            options,
            lambda: saves.append(jembed.save(target, model, optimizer, background=True)),
        )
        seconds += report("save, the rest", options, saves[0].wait)
        print(f"the save ran at {limit / seconds:.0%} of the plain write's speed", flush=True)
        model.close(flush=False)


def restore_and_check(options: argparse.Namespace, folder: Path) -> None:
    from flax import nnx

    import jembed

    model, optimizer = nnx.eval_shape(lambda: build(options, folder / "restored"))
    report("restore", options, lambda: jembed.restore(folder / "checkpoint", model, optimizer))

    def check() -> None:
        count = 0
        for ids, rows in model.iter_rows(BLOCK_ROWS):
            count += int((rows == rows_at(ids)).all(axis=1).sum())
        if count != options.rows:
            raise RuntimeError(f"only {count:,} of {options.rows:,} rows came back right.")

    report("check every row", options, check)
    model.close(flush=False)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.checkpoints", description=__doc__)
    add = parser.add_argument
    add("--rows", type=int, default=16_000_000, help=f"of {WIDTH} float32 (default: 8.2 GB)")
    add("--memory", choices=("device", "ssd", "dram_ssd"), default="dram_ssd")
    add("--virtual", action="store_true", help="with num_embeddings=None")
    add("--folder", type=Path, help="on the disk to measure; by default the temporary one")
    options = parser.parse_args()
    if sys.platform != "linux":
        sys.exit("The peak memory is read from Linux's /proc.")
    size, cores = options.rows * WIDTH * 4 / 1e9, len(os.sched_getaffinity(0))
    print(
        f"{options.rows:,} × {WIDTH} ({size:.1f} GB) in {options.memory}, {cores} cores", flush=True
    )
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        for stage in (fill_and_save, restore_and_check):
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                process.submit(stage, options, Path(folder)).result()


if __name__ == "__main__":
    main()
