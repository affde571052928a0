"""Times EmbeddingCollection.pack on a batch for MLPerf's 26 tables."""

import argparse
import functools
import timeit
from typing import Any

import numpy as np
from flax import nnx

import jembed
from benchmarks import mlperf


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.packing", description=__doc__)
    parser.add_argument("--batch", type=int, default=8192)
    size = parser.parse_args().batch
    rng = np.random.default_rng(0)
    tables, ids = {}, {}
    for number, (rows, bag_size) in enumerate(zip(mlperf.ROWS, mlperf.BAG_SIZES, strict=True)):
        name, rows = f"c{number}", min(rows, mlperf.CAPPED_ROWS)
        tables[name] = jembed.Table(rows, 1)  # Packing reads no row.
        ids[name] = rng.integers(0, rows, (size, bag_size), np.int32)
    collection = jembed.EmbeddingCollection(tables, rngs=nnx.Rngs(0))
    batches: dict[str, dict[str, Any]] = {
        "int32 arrays": ids,
        "int32 Bags": {
            name: jembed.Bags(own.ravel(), np.arange(size + 1, dtype=np.int32) * own.shape[1])
            for name, own in ids.items()
        },
        "int64 arrays": {name: own.astype(np.int64) for name, own in ids.items()},
    }
    print(f"{size * sum(mlperf.BAG_SIZES):,} ids")
    for name, batch in batches.items():
        times = timeit.repeat(functools.partial(collection.pack, batch), number=1, repeat=200)
        print(f"{name:14} {1e3 * np.median(times):5.2f} ms")


if __name__ == "__main__":
    main()
