"""Times overwriting each key of an SSD table twice, for several numbers of keys."""

import argparse
import resource
import tempfile
import time

import numpy as np
import optax
from flax import nnx

import jembed


def _seconds() -> np.ndarray:
    usage = resource.getrusage(resource.RUSAGE_SELF)
    return np.array([time.perf_counter(), usage.ru_utime, usage.ru_stime])


def overwrite(count: int, options: argparse.Namespace, folder: str) -> np.ndarray:
    """The seconds on the clock, in the process and in the kernel. A flush ends each pass."""
    rng = np.random.default_rng(0)
    memory = jembed.Offload("ssd", cache_rows=1024, path=folder)
    placement = jembed.Placement(memory=memory)
    table = jembed.Embed(None, options.width, placement=placement, rngs=nnx.Rngs(0))
    if options.trained:
        optimizer = jembed.Optimizer(table, optax.sgd(0.1), sparse=jembed.optim.sgd(0.1))
        for slots in jembed.prefetch([jembed.Keys([0])], table, optimizer):
            optimizer.update(table, jembed.grad(lambda m, ids: m(ids).sum())(table, slots))
    keys = rng.integers(2**62, size=count)
    rows = rng.random((options.batch, options.width), np.float32)
    passes = []
    for _ in range(3):
        rng.shuffle(keys)
        start = _seconds()
        for first in range(0, count, options.batch):
            own = keys[first : first + options.batch]
            table.write(own, rows[: own.size])
        table.flush()
        passes.append(_seconds() - start)
    table.close()
    return passes[1] + passes[2]


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.ssd_growth", description=__doc__)
    parser.add_argument("--keys", type=int, nargs="+", default=[1_000_000, 10_000_000])
    parser.add_argument("--width", type=int, default=16)
    parser.add_argument("--batch", type=int, default=65_536, help="the keys in one write")
    parser.add_argument("--trained", action="store_true", help="so that old records must be read")
    parser.add_argument("--folder", help="on the disk to measure; by default a temporary one")
    options = parser.parse_args()
    print("Keys | Seconds | CPU seconds | Of those, the kernel's | CPU µs for a key")
    for count in options.keys:
        with tempfile.TemporaryDirectory(dir=options.folder) as folder:
            wall, user, kernel = overwrite(count, options, folder)
        cpu = user + kernel
        print(f"{count:,} | {wall:.1f} | {cpu:.1f} | {kernel:.1f} | {cpu / count * 1e6:.2f}")


if __name__ == "__main__":
    main()
