"""Counts what the GPU's kernels do, with no GPU. None of these figures is a time.

Instructions and sectors come from executing an H100's PTX in the simulator of tests/gpu, and
launches from programs that XLA has compiled for H100s. Ids are checked as by default.
docs/gpu.md says what to install.
"""

import argparse
import functools
import json
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

import jembed
from benchmarks import mlperf
from jembed import Bags
from jembed.sharding import ColumnWise, RowWise
from tests.gpu import absent_gpu
from tests.gpu.simulator.hook import Launch, Simulator

ROWS, WIDTH, BAGS, BAG_SIZE = 200_000, 128, 4096, 20
RULE = jembed.optim.rowwise_adagrad(0.1)
SCHEMES = {
    "gather": RowWise("x", exchange="gather"),
    "all-to-all": RowWise("x", exchange="all_to_all"),
    "columns": ColumnWise("x"),
}
Count = tuple[str, float]


def uniform_bags(count: int = BAGS, size: int = BAG_SIZE, weighted: bool = False) -> Bags:
    rng = np.random.default_rng(0)
    ids = rng.integers(0, ROWS, count * size, np.int32)
    weights = rng.uniform(0.5, 2, ids.size).astype(np.float32) if weighted else None
    return Bags(ids, np.arange(count + 1, dtype=np.int32) * size, weights)


def step(model: Any, optimizer: jembed.Optimizer, batch: Any, **options: Any) -> tuple:
    optimizer.update(model, jembed.grad(lambda own: jnp.tanh(own(batch, **options)).sum())(model))
    return model, optimizer


def with_optimizer(model: nnx.Module) -> tuple:
    return model, jembed.Optimizer(model, optax.sgd(0.1), sparse=RULE)


def simulated(simulator: Simulator, verbose: bool) -> Iterator[Count]:
    def run(name: str, function: Callable, *arguments: Any) -> list[Launch]:
        simulator.launches.clear()
        jax.block_until_ready(function(*arguments))
        if verbose:
            print(f"== {name}", *simulator.launches, sep="\n")
        return list(simulator.launches)

    def look_up(name: str, table: Any, bags: Bags, mode: Any = "sum") -> Launch:
        pool = jax.jit(functools.partial(jembed.embedding_bag, mode=mode))
        return run(name, pool, table, bags)[-1]

    def train(name: str, bags: Bags, **options: Any) -> list[Launch]:
        ones = nnx.initializers.ones
        model = jembed.EmbeddingBag(ROWS, WIDTH, embedding_init=ones, rngs=nnx.Rngs(0), **options)
        return run(name, jax.jit(step, donate_argnums=(0, 1)), *with_optimizer(model), bags)

    def instructions(launch: Launch) -> int:
        return launch.counts.warp_instructions

    table, bags = np.ones((ROWS, WIDTH), np.float32), uniform_bags()
    plain = instructions(look_up("float32", table, bags))
    yield "instructions of a float32 lookup", plain
    yield "the same with max", instructions(look_up("max", table, bags, "max"))
    singles = look_up("bags of one id", table, uniform_bags(4 * BAGS, 1))
    yield "instructions for a bag of one id", instructions(singles) / (4 * BAGS)

    even, above = (look_up(f"width {w}", np.ones((ROWS, w), np.float32), bags) for w in (256, 260))
    yield "instructions of a lookup of width 256", instructions(even)
    yield "width 260 against 256", instructions(above) / instructions(even)

    for name in ("int8", "int4"):
        launch = look_up(name, jembed.quantize(table, name), bags)
        yield f"an {name} lookup against float32", instructions(launch) / plain
        rows = launch.counts.loads[0]
        yield f"share of {name}'s loaded sectors that is used", rows.bytes / rows.sectors / 32

    single, half = (
        train(dtype, bags, param_dtype=jnp.dtype(dtype))[-1] for dtype in ("float32", "bfloat16")
    )
    yield "instructions of a float32 update", instructions(single)
    yield "loads in turn for a warp of that update", single.counts.round_trips / single.num_warps
    yield "the bfloat16 update against float32", instructions(half) / instructions(single)

    weighted = train("a weighted mean", uniform_bags(weighted=True), mode="mean")
    yield "kernels in a step with a weighted mean", len(weighted)

    # The cache starts empty, so each distinct id is a miss.
    pinned = jembed.Placement(memory="pinned_host", cache_rows=ROWS // 2)
    from_the_host = sum(
        traffic.bytes
        for launch in train("pinned memory", bags, placement=pinned)
        for buffer, traffic in zip(launch.buffers, launch.counts.loads, strict=True)
        if buffer.shape == table.shape
    )
    missed = np.unique(bags.ids).size * table[0].nbytes
    yield "crossings of the bus for a missed row's read", from_the_host / missed


def sharded_programs(scheme: Any) -> tuple[absent_gpu.Program, absent_gpu.Program]:
    """A lookup and a step on four GPUs, which each have a quarter of the bags."""
    mesh = Mesh(np.array(absent_gpu.devices(count=4)), ("x",), axis_types=(AxisType.Explicit,))

    def make() -> tuple:
        placement, rngs = jembed.Placement(sharding=scheme), nnx.Rngs(0)
        return with_optimizer(jembed.EmbeddingBag(4_000_000, WIDTH, placement=placement, rngs=rngs))

    def on_mesh(array: Any, spec: PartitionSpec | None = None) -> jax.ShapeDtypeStruct:
        spec = spec or (array.sharding.spec if array.sharding else PartitionSpec())
        return jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=NamedSharding(mesh, spec))

    with jax.set_mesh(mesh):
        model, optimizer = jax.tree.map(on_mesh, jax.eval_shape(make))
        ids = on_mesh(np.zeros((8192, BAG_SIZE), np.int32), PartitionSpec("x"))
        return (
            absent_gpu.compile_as_placed(lambda model, ids: model(ids), model, ids),
            absent_gpu.compile_as_placed(step, model, optimizer, ids, donate_argnums=(0, 1)),
        )


def compiled(verbose: bool) -> Iterator[Count]:
    def launches(name: str, program: absent_gpu.Program) -> Count:
        """A loop counts as one, since only skewed ids enter it."""
        if verbose:
            print(f"== {name}", *program.launches, "\nin loops:", *program.loops)
        return f"launches of {name}", len(program.launches)

    for name, scheme in SCHEMES.items():
        for kind, program in zip(("a lookup", "a step"), sharded_programs(scheme), strict=True):
            yield launches(f"{kind} on 4 GPUs, {name}", program)

    tables = {f"t{i}": jembed.Table(min(rows, ROWS), WIDTH) for i, rows in enumerate(mlperf.ROWS)}
    model, optimizer = jax.eval_shape(
        lambda: with_optimizer(jembed.EmbeddingCollection(tables, rngs=nnx.Rngs(0)))
    )
    features = {
        name: Bags.from_lengths(np.zeros(BAGS * size, np.int32), [size] * BAGS)
        for name, size in zip(tables, mlperf.BAG_SIZES, strict=True)
    }
    for name, batch in {"packed": model.pack(features), "not packed": features}.items():
        train = functools.partial(step, concat=True)
        program = absent_gpu.compile_for(train, model, optimizer, batch, donate_argnums=(0, 1))
        yield launches(f"a step on 26 tables, {name}", program)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu_counts", description=__doc__)
    parser.add_argument("--only", choices=["simulated", "compiled"])
    parser.add_argument("--verbose", action="store_true", help="show each launch too")
    parser.add_argument("--json", action="store_true", help="end with all the figures in one line")
    options = parser.parse_args()
    counts: list[Count] = []
    if options.only != "compiled":
        simulator = Simulator(seeds=())
        with simulator.as_the_gpu():
            counts += simulated(simulator, options.verbose)
        jax.clear_caches()
    if options.only != "simulated":
        with absent_gpu.as_if_present():
            counts += compiled(options.verbose)
    for name, value in counts:
        print(f"{name:52} {value:,}" if isinstance(value, int) else f"{name:52} {value:.2f}")
    if options.json:
        print(json.dumps(dict(counts)))


if __name__ == "__main__":
    main()
