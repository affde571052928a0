"""Compiles a sharded training step, and prints one device's bytes. Nothing is run or timed."""

import argparse
import itertools
import json
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jembed
from benchmarks.collectives import collective_bytes
from jembed.sharding import ColumnWise, Replicated, RowWise

WIDTH, BAGS_PER_DEVICE = 128, 512
SCHEMES = {
    "row-wise": RowWise("x"),
    "row-wise-bfloat16": RowWise("x", wire_dtype=jnp.bfloat16),
    "column-wise": ColumnWise("x"),
    "replicated": Replicated(),
}
FLAX = "nnx.Embed"


def compile_step(make: Callable, pool: Callable, grad: Callable, batch: Any) -> Any:
    """`make` returns a model and its optimizer, which are only traced."""

    def step(model: Any, optimizer: Any, batch: Any) -> tuple:
        optimizer.update(model, grad(lambda model: jnp.sin(pool(model, batch)).sum())(model))
        return model, optimizer

    making = jax.jit(make).lower().compile()
    state = jax.tree.map(
        lambda info, sharding: jax.ShapeDtypeStruct(info.shape, info.dtype, sharding=sharding),
        making.out_info,
        making.output_shardings,
    )
    return jax.jit(step, donate_argnums=(0, 1)).lower(*state, batch).compile()


def measure(name: str, devices: int, rows: int, bag_size: int) -> dict[str, Any]:
    mesh = Mesh(np.array(jax.devices()[:devices]), ("x",))
    by_row = NamedSharding(mesh, P("x"))
    ids = jax.ShapeDtypeStruct((devices * BAGS_PER_DEVICE, bag_size), np.int32, sharding=by_row)

    def make_jembed() -> tuple:
        placement = jembed.Placement(sharding=SCHEMES[name])
        model = jembed.EmbeddingBag(rows, WIDTH, placement=placement, rngs=nnx.Rngs(0))
        return model, jembed.Optimizer(model, optax.sgd(0.1), sparse=jembed.optim.sgd(0.1))

    def make_flax() -> tuple:
        model = nnx.Embed(rows, WIDTH, rngs=nnx.Rngs(0))
        model.embedding[...] = jax.lax.with_sharding_constraint(model.embedding[...], by_row)
        return model, nnx.Optimizer(model, optax.sgd(0.1), wrt=nnx.Param)

    def pool_flax(model: nnx.Embed, ids: jax.Array) -> jax.Array:
        return jax.lax.with_sharding_constraint(model(ids).sum(1), by_row)

    with jax.set_mesh(mesh):
        if name == FLAX:
            compiled = compile_step(make_flax, pool_flax, nnx.grad, ids)
        else:
            compiled = compile_step(make_jembed, lambda model, ids: model(ids), jembed.grad, ids)
    memory = compiled.memory_analysis()
    return {
        "scheme": name,
        "devices": devices,
        "rows": rows,
        "bag_size": bag_size,
        "collective_bytes": collective_bytes(compiled),
        "temporary_bytes": memory.temp_size_in_bytes,
        "shard_bytes": memory.alias_size_in_bytes,
    }


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.traffic", description=__doc__)
    add = parser.add_argument
    add("--schemes", nargs="+", choices=[*SCHEMES, FLAX], default=[*SCHEMES, FLAX])
    add("--devices", type=int, nargs="+", default=[8, 64])
    add("--rows", type=int, nargs="+", default=[1 << 20, 100 << 20])
    add("--bag-sizes", type=int, nargs="+", default=[1, 20])
    add("--json", action="store_true", help="print one line of JSON in place of the table")
    arguments = parser.parse_args()
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", max(arguments.devices))
    cases = itertools.product(arguments.bag_sizes, arguments.devices, arguments.schemes)
    results = [
        measure(scheme, devices, rows, bag_size)
        for (bag_size, devices, scheme), rows in itertools.product(cases, arguments.rows)
    ]
    if arguments.json:
        print(json.dumps(results))
        return
    line = "{:18}{:>8}{:>13}{:>9}{:>17}{:>17}{:>17}".format
    print(f"width {WIDTH}, float32, SGD, {BAGS_PER_DEVICE} bags on each device")
    print(line(*results[0]))
    for scheme, *numbers in map(dict.values, results):
        print(line(scheme, *(f"{number:,}" for number in numbers)))


if __name__ == "__main__":
    main()
