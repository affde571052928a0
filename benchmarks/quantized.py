"""Times sum lookups in 8-bit and 4-bit tables on a CPU.

Integer codes take turns with FBGEMM's and PyTorch's, and float8 ones with jembed's bfloat16 rows.
"""

import argparse
import dataclasses
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from benchmarks.harness.contenders import FLOAT8_ENTRIES, QUANTIZED_ENTRIES
from benchmarks.harness.machine import find_device, is_installed
from benchmarks.harness.race import LOOKUP, race, started
from benchmarks.workload import Workload, batches_of

DISTRIBUTIONS = ("uniform", "zipf")
PRECISIONS = ("int8", "int4", "float8")


@dataclasses.dataclass(frozen=True)
class QuantizedWorkload(Workload):
    rows: int
    bits: int

    def code_blocks(self) -> Iterator[tuple[slice, np.ndarray, np.ndarray]]:
        """Some rows, their codes' bytes, and a scale and a bias for each that float16 can hold."""
        rng = np.random.default_rng(0)
        for start in range(0, self.rows, 1 << 16):
            count = min(1 << 16, self.rows - start)
            codes = rng.integers(0, 256, (count, self.width * self.bits // 8), np.uint8)
            ends = rng.uniform([0.5 / 2**self.bits, -0.5], [1 / 2**self.bits, -0.2], (count, 2))
            yield slice(start, start + count), codes, ends.astype(np.float16)

    def fill_as_pytorch(self, table: Any) -> Any:
        for rows, codes, ends in self.code_blocks():
            ends = ends.astype(np.float32 if self.bits == 8 else np.float16)
            table[rows] = np.hstack([codes, ends.view(np.uint8)])
        return table

    @property
    def row_bytes(self) -> int:
        return self.width * self.bits // 8 + self.bits


class _Contender:
    """As `Contender`, but with no step to take."""

    def to_device(self, array: np.ndarray) -> None:
        return None

    def wait(self, result: Any) -> None:
        pass

    def to_numpy(self, result: Any) -> np.ndarray:
        return np.array(result.numpy() if hasattr(result, "numpy") else result)


class Jembed(_Contender):
    """With its check of the ids."""

    def __init__(self, workload: QuantizedWorkload, device: str) -> None:
        from flax import nnx

        import jembed

        packed = workload.fill_as_pytorch(np.empty((workload.rows, workload.row_bytes), np.uint8))
        shape = workload.rows, workload.width
        unfilled = nnx.eval_shape(lambda: jembed.EmbeddingBag(*shape, rngs=nnx.Rngs(0)))
        module = jembed.quantize(unfilled, "int8" if workload.bits == 8 else "int4")
        module.embedding.set_value(jembed.QuantizedTable(packed, workload.bits))
        self.lookup = jembed.bind_lookup(module)
        self.load = lambda _, batch: jembed.Bags(*batch)


class Float8(_Contender):
    """Both this and `Bfloat16` hold these values exactly, and return float32 sums."""

    precision = "float8"

    def __init__(self, workload: QuantizedWorkload, device: str) -> None:
        import jax.numpy as jnp
        from flax import nnx

        import jembed

        shape = workload.rows, workload.width
        unfilled = nnx.eval_shape(lambda: jembed.EmbeddingBag(*shape, rngs=nnx.Rngs(0)))
        module, rng = jembed.quantize(unfilled, self.precision), np.random.default_rng(0)
        some = rng.normal(size=(1 << 16, workload.width)).astype(jnp.float8_e4m3fn)
        rows = np.resize(some, shape)
        jembed.load_tables({"weight": rows, "weight_scale": np.float32(2**-5)}, module)
        self.lookup = jembed.bind_lookup(module)
        self.load = lambda _, batch: jembed.Bags(*batch)


class Bfloat16(Float8):
    precision = "bfloat16"


class _Torch(_Contender):
    def __init__(self, workload: QuantizedWorkload) -> None:
        import torch

        torch.set_grad_enabled(False)
        self.load = lambda _, batch: [*map(torch.tensor, batch)]


class Fbgemm(_Torch):
    """The table-batched module for inference, with its check of the ids off."""

    def __init__(self, workload: QuantizedWorkload, device: str) -> None:
        import torch
        from fbgemm_gpu import split_table_batched_embeddings_ops_inference as tbe

        super().__init__(workload)
        kind = tbe.SparseType.INT8 if workload.bits == 8 else tbe.SparseType.INT4
        module = tbe.IntNBitTableBatchedEmbeddingBagsCodegen(
            [("", workload.rows, workload.width, kind, tbe.EmbeddingLocation.HOST)],
            device="cpu",
            output_dtype=tbe.SparseType.FP32,
            bounds_check_mode=tbe.BoundsCheckMode.NONE,
        )
        module.initialize_weights()
        ((all_codes, all_ends),) = module.split_embedding_weights()
        for rows, codes, ends in workload.code_blocks():
            all_codes[rows, : codes.shape[1]] = torch.from_numpy(codes)
            all_ends[rows] = torch.from_numpy(ends.view(np.uint8))
        self.lookup = lambda batch: module(*batch)


class Torch(_Torch):
    def __init__(self, workload: QuantizedWorkload, device: str) -> None:
        import torch

        super().__init__(workload)
        table = torch.empty((workload.rows, workload.row_bytes), dtype=torch.uint8)
        workload.fill_as_pytorch(table.numpy())
        kind = "byte" if workload.bits == 8 else "4bit"
        pool = getattr(torch.ops.quantized, f"embedding_bag_{kind}_rowwise_offsets")
        self.lookup = lambda batch: pool(table, *batch, include_last_offset=True)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.quantized", description=__doc__)
    add = parser.add_argument
    add("--rows", type=int, default=4_000_000)
    add("--widths", type=int, nargs="+", default=[64, 128])
    add("--precisions", nargs="+", choices=PRECISIONS, default=PRECISIONS)
    add("--bags", type=int, default=4096)
    add("--bag-size", type=int, default=20)
    add("--rounds", type=int, default=8)
    options = parser.parse_args()
    print(f"{find_device('cpu')[1]}; milliseconds, and the ratio to the first")
    if integers := [each for each in options.precisions if each != "float8"]:
        compare([n for n in QUANTIZED_ENTRIES if is_installed(n, "cpu")], integers, options)
    if "float8" in options.precisions:
        compare(list(FLOAT8_ENTRIES), ["float8"], options)


def compare(names: list[str], precisions: list[str], options: argparse.Namespace) -> None:
    print("codes  width ids     ", *(f"{name.removesuffix('-quantized'):>14}" for name in names))
    for precision, width in itertools.product(precisions, options.widths):
        sizes = options.rows, width, options.bags, options.bag_size
        workload = QuantizedWorkload(*sizes, int(precision[-1]))
        streams = {each: (workload, batches_of(workload, each)) for each in DISTRIBUTIONS}
        with started(names, streams, "cpu") as workers:
            results = race(workers, LOOKUP, DISTRIBUTIONS, options.rounds, 0.05)
        for distribution, times in results.items():
            cells = (f"{each:7.3f} ({each / times[names[0]]:.2f})" for each in times.values())
            print(f"{precision:6} {width:5} {distribution:8}", *cells, flush=True)


if __name__ == "__main__":
    main()
