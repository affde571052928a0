"""Compiles training steps, as users write them, for the H100.

The test runs this file as a script, which does the compiling.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jembed
from jembed import optim
from jembed.sharding import Grid, RowWise, TableWise
from tests.gpu import absent_gpu

ROWS, WIDTH = 40_000_000, 128
TABLE_BYTES = ROWS * WIDTH * 4
IDS = np.zeros((64, 5), np.int32)


def step(loss_fn, model, optimizer, ids):
    values, grads = jembed.value_and_grad(loss_fn, has_aux=True)(model, ids)
    optimizer.update(model, grads)
    return model, optimizer, values


def compile_step(make_model, loss_fn, **options):
    def make():
        model = make_model(rngs=nnx.Rngs(0))
        return model, jembed.Optimizer(model, optax.sgd(0.1), **options)

    function = functools.partial(step, loss_fn)
    return absent_gpu.compile_for(function, *jax.eval_shape(make), IDS, donate_argnums=(0, 1))


def compile_sharded_step():
    devices = np.array(absent_gpu.devices(count=4)).reshape(2, 2)
    mesh = Mesh(devices, ("x", "y"), axis_types=(AxisType.Explicit,) * 2)
    schemes = {
        "rows": RowWise(("x", "y"), exchange="all_to_all"),
        "grid": Grid("x", "y", exchange="gather"),
        "home": TableWise(("x", "y"), 3),
    }
    tables = {
        name: jembed.Table(ROWS, WIDTH, placement=jembed.Placement(sharding=scheme))
        for name, scheme in schemes.items()
    }

    def make():
        model = jembed.EmbeddingCollection(tables, rngs=nnx.Rngs(0))
        return model, jembed.Optimizer(model, optax.sgd(0.1), sparse=optim.rowwise_adagrad(0.1))

    def on_mesh(array, spec):
        return jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=NamedSharding(mesh, spec))

    with jax.set_mesh(mesh):
        state = jax.eval_shape(make)
        state = jax.tree.map(lambda a: on_mesh(a, a.sharding.spec if a.sharding else P()), state)
        loss_fn = lambda model, ids: (jnp.sin(model(ids, concat=True)).sum(), None)
        ids = dict.fromkeys(tables, on_mesh(IDS[:48, :3], P(("x", "y"))))
        function = functools.partial(step, loss_fn)
        return absent_gpu.compile_as_placed(function, *state, ids, donate_argnums=(0, 1))


def compile_all():
    tables = {name: jembed.Table(ROWS // 2, WIDTH, mode="mean") for name in "ab"}
    return {
        "four cards": compile_sharded_step(),
        "a linear loss and a metric": compile_step(
            functools.partial(jembed.EmbeddingBag, ROWS, WIDTH),
            lambda model, ids: (model(ids).sum(), model(ids + 1)),
            sparse=optim.rowwise_adagrad(0.1),
        ),
        "a collection with two rules": compile_step(
            functools.partial(jembed.EmbeddingCollection, tables),
            lambda model, ids: (jnp.sin(model({"a": ids, "b": ids}, concat=True)).sum(), None),
            sparse={"a": optim.adam(0.1), "b": optim.from_optax(optax.lion(0.1))},
            clip_norm=1.0,
            skip_nonfinite=True,
        ),
    }


def test_steps_use_the_kernels_in_place():
    for name, program in absent_gpu.run_compiler_script(__file__).items():
        pool = "jembed_pool_mean" if name == "a collection with two rules" else "jembed_pool_sum"
        for expected in (pool, "jembed_update"):
            assert any(kernel.name.startswith(expected) for kernel in program.kernels), name
        assert not any(kernel.spilled_bytes for kernel in program.kernels), name
        assert program.aliased_bytes >= TABLE_BYTES, name
        assert program.temporary_bytes < 4 * 2**20, name


if __name__ == "__main__":
    absent_gpu.report(compile_all())
