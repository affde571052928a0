"""Finds the fastest block sizes on this GPU, and rewrites BLOCK_SIZES in pallas_kernels/_tiling.py.

It changes one size at a time, and keeps a change that gains 2% in the geometric mean of the cases.
"""

import argparse
import dataclasses
import functools
import itertools
import re
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

import jembed
from benchmarks.workload import Workload, ids_of
from jembed._core._kernel_types import Codec
from jembed.pallas_kernels import _tiling
from jembed.pallas_kernels._tiling import BLOCK_SIZES, BlockSizes

CHOICES = (
    # These two are limits on one number, so raising only one of them may change nothing.
    [
        {"max_rows_in_flight": rows, "bytes_in_flight": size}
        for rows, size in itertools.product((2, 4, 8, 16), (32, 64, 128, 256))
    ],
    [{"columns_per_lane": columns} for columns in (4, 8, 16)],
    [{"most_columns": columns} for columns in (4, 12, 16, 24)],
    [{"lanes": lanes} for lanes in (8, 16, 32)],
    [{"window": entries} for entries in (1, 4, 8, 16)],
    [{"reads_ahead": reads} for reads in (False, True)],
    [{"chunk": rows} for rows in (16, 32, 64, 128)],
)
DTYPES = {
    "pool": ("float32", "bfloat16"),
    "short bags": ("float32", "bfloat16"),
    "codes": ("float32",),
    "gradient": ("float32",),
    "16-bit gradient": ("bfloat16",),
}
LEAST_GAIN = 1.02
RULE = jembed.optim.rowwise_adagrad(0.05)


class Case(NamedTuple):
    workload: Workload
    dtype: str
    distribution: str

    def tiling(self, kind: str) -> _tiling.Tiling:
        width = self.workload.width
        if kind.endswith("gradient"):
            return _tiling.gradient_tiling(width, self.dtype)
        if kind == "codes":
            return _tiling.lookup_tiling(width, np.uint8, Codec(8, width))
        return _tiling.lookup_tiling(width, self.dtype, None, 1 if kind == "short bags" else np.inf)


def search(start: BlockSizes, seconds: Callable[[BlockSizes], float]) -> BlockSizes:
    """Goes on until no single change helps."""
    seconds, best, before = functools.cache(seconds), start, None
    while best != before:
        before = best
        for changes in CHOICES:
            fastest = min((dataclasses.replace(best, **each) for each in changes), key=seconds)
            if seconds(fastest) * LEAST_GAIN < seconds(best):
                best = fastest
    return best


def rewritten(source: str, table: Mapping[str, BlockSizes]) -> str:
    for kind, sizes in table.items():
        line = f'    "{kind}": BlockSizes{dataclasses.astuple(sizes)},'
        source, count = re.subn(rf'^    "{kind}": BlockSizes\(.*\),$', line, source, flags=re.M)
        if count != 1:
            raise ValueError(f"BLOCK_SIZES must have one line for {kind!r}.")
    return source


def calls(kind: str, case: Case, implementation: Any) -> Iterator[jax.Array]:
    """Lookups, or steps that each yield a few of the rows that they trained, without end."""
    workload = case.workload
    table: Any = jax.random.uniform(
        jax.random.key(0), (*workload.sizes, workload.width), case.dtype
    )
    state, cotangent = RULE.init(table), jnp.asarray(workload.cotangent(), case.dtype)
    all_ids = ids_of(workload, case.distribution)
    batches = jax.device_put([jembed.Bags(ids, workload.offsets()) for ids in all_ids])

    @jax.jit
    def pool(table: Any, bags: Any) -> jax.Array:
        return jembed.embedding_bag(table, bags, out_of_range="skip", implementation=implementation)

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def step(table: Any, state: Any, bags: Any, cotangent: Any) -> Any:
        grad = jembed.grad(lambda table: jnp.vdot(pool(table, bags), cotangent))(table)
        table, state = RULE.apply(table, state, grad)
        return table, state, table[bags.ids[:256]]

    if kind == "codes":
        table = jembed.quantize(table, "int8")
    for bags in itertools.cycle(batches):
        if not kind.endswith("gradient"):
            yield pool(table, bags)
        else:
            table, state, rows = step(table, state, bags, cotangent)
            yield rows


class Timer:
    """Times one kind of kernel on all the cases. Sizes that fail, or differ from XLA, never win."""

    def __init__(self, kind: str, cases: list[Case], repeats: int) -> None:
        self.kind, self.cases, self.repeats = kind, cases, repeats
        self.expected = {case: np.float32(next(calls(kind, case, "xla"))) for case in cases}
        self.known: dict[tuple, float] = {}

    def __call__(self, sizes: BlockSizes) -> float:
        with mock.patch.dict(BLOCK_SIZES, {self.kind: sizes}):
            try:
                seconds = statistics.geometric_mean(map(self.time_case, self.cases))
            except Exception as error:
                print(f"{self.kind} {sizes}: {type(error).__name__}: {error}", file=sys.stderr)
                return float("inf")
        print(f"{self.kind} {sizes}: {seconds * 1e6:,.1f} µs", flush=True)
        return seconds

    def time_case(self, case: Case) -> float:
        # Many sizes give one case the same kernel.
        key = case, case.tiling(self.kind)
        if key not in self.known:
            results = calls(self.kind, case, "pallas")
            tolerance = max(1e-4, 4 * float(jnp.finfo(case.dtype).eps))
            first = np.float32(next(results))
            np.testing.assert_allclose(first, self.expected[case], tolerance, tolerance)
            bursts = []
            for _ in range(3):
                start = time.perf_counter()
                jax.block_until_ready(list(itertools.islice(results, self.repeats)))
                bursts.append((time.perf_counter() - start) / self.repeats)
            self.known[key] = min(bursts)
        return self.known[key]


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.tune_gpu", description=__doc__)
    add = parser.add_argument
    add("--table-bytes", type=int, default=2 << 30, help="far more than the GPU's caches")
    add("--widths", type=int, nargs="+", default=[16, 128, 260, 512])
    add("--bags", type=int, default=65_536, help="enough that a kernel outlasts its launch")
    add("--bag-size", type=int, default=20)
    add("--repeats", type=int, default=20)
    add("--dry-run", action="store_true", help="only print; this also runs on a CPU, interpreted")
    options = parser.parse_args()
    if jax.default_backend() != "gpu" and not options.dry_run:
        sys.exit("JAX finds no GPU, and an interpreter's times say nothing about one.")
    for kind, start in BLOCK_SIZES.items():
        cases = []
        for width, dtype in itertools.product(options.widths, DTYPES[kind]):
            rows = options.table_bytes // (width * jnp.dtype(dtype).itemsize)
            bags, size = options.bags, options.bag_size
            shape = (bags * size, 1) if kind == "short bags" else (bags, size)
            workload = Workload(rows, width, *shape)
            cases += [Case(workload, dtype, distribution) for distribution in ("uniform", "zipf")]
        timer = Timer(kind, cases, options.repeats)
        if timer(start) == float("inf"):
            sys.exit(f"The {kind} kernels fail with their present sizes, so nothing was changed.")
        BLOCK_SIZES[kind] = search(start, timer)
    print(*(f"fastest {kind}: {sizes}" for kind, sizes in BLOCK_SIZES.items()), sep="\n")
    if not options.dry_run:
        path = Path(_tiling.__file__).resolve()
        path.write_text(rewritten(path.read_text(), BLOCK_SIZES))
        print(f"Rewrote {path}. Run scripts/gpu, which checks that no register spills.")


if __name__ == "__main__":
    main()
