"""What the compiled programs hold and send, at full size. None of them is run."""

import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jembed

from meshes import make_mesh, needs_8_devices, sharded
from support import on_cpu_only

QUERIES, LABELS = jax.ShapeDtypeStruct((1024, 64), "f4"), jax.ShapeDtypeStruct((1024,), "i4")
EXCLUDE = jax.ShapeDtypeStruct((1024, 50), "i4")


def search(queries, table, exclude):
    return jembed.top_k(queries, table, 100, exclude=exclude)


def train(queries, table, labels):
    loss = lambda *arrays: jembed.softmax_cross_entropy(*arrays, labels, out_of_range="skip").mean()
    return jax.value_and_grad(loss, (0, 1))(queries, table)


@on_cpu_only
@pytest.mark.parametrize(
    ("function", "ids", "dtype", "limit"),
    [(search, EXCLUDE, jnp.bfloat16, 130e6), (train, LABELS, np.float32, 400e6)],
)
def test_memory_follows_the_block(function, ids, dtype, limit):
    table = jax.ShapeDtypeStruct((1_000_000, 64), dtype)
    memory = jax.jit(function).lower(QUERIES, table, ids).compile().memory_analysis()
    assert memory.temp_size_in_bytes + memory.output_size_in_bytes < limit


@needs_8_devices
@pytest.mark.parametrize(("function", "ids"), [(search, EXCLUDE), (train, LABELS)])
def test_the_table_never_travels(function, ids):
    mesh = make_mesh(4, explicit=True)
    table = jax.ShapeDtypeStruct((1_000_000, 64), "f4", sharding=NamedSharding(mesh, P("x")))
    with jax.set_mesh(mesh):
        text = jax.jit(function).lower(QUERIES, table, ids).compile().as_text()
    collectives = re.findall(r"= (.*) (?:all-\w+|all-to-all|collective-\w+|reduce-scatter)\(", text)
    shapes = re.findall(r"\[([\d,]+)\]", " ".join(collectives))
    assert 0 < max(math.prod(map(int, shape.split(","))) for shape in shapes) <= 4 * 1024 * 100


@on_cpu_only
@needs_8_devices
@pytest.mark.parametrize("shards", [1, 4])
def test_a_tied_table_has_one_gradient(shards):
    def loss(embed, tokens):
        return embed.softmax_cross_entropy(embed(tokens), tokens).mean()

    def step(embed, optimizer, tokens):
        optimizer.update(embed, jembed.grad(loss)(embed, tokens))
        return embed, optimizer

    def make():
        where = sharded(jembed.sharding.RowWise("x")) if shards > 1 else None
        embed = jembed.Embed(1_000_000, 64, out_of_range="skip", placement=where, rngs=nnx.Rngs(0))
        return embed, jembed.Optimizer(embed, optax.sgd(0.1), sparse=jembed.optim.adam(0.1))

    with jax.set_mesh(make_mesh(shards, explicit=True)):
        lowered = jax.jit(step, donate_argnums=(0, 1)).lower(*jax.eval_shape(make), LABELS)
    assert lowered.compile().memory_analysis().temp_size_in_bytes < 1.2 * 256e6 / shards


def test_an_explicit_axis_may_have_one_device():
    def loss(table, tokens):
        return jembed.softmax_cross_entropy(jembed.embedding(table, tokens), table, tokens).mean()

    with jax.set_mesh(make_mesh(1, explicit=True)):
        table = jax.ShapeDtypeStruct((100, 64), "f4", sharding=P("x"))
        assert jax.eval_shape(jembed.grad(loss), table, LABELS).sharding.spec[0] == "x"
