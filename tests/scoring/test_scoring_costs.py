"""What the compiled programs hold and send, at full size. None of them is run."""

import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jembed

from meshes import make_mesh, needs_8_devices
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
    def loss(table, tokens):
        states = jembed.embedding(table, tokens, out_of_range="skip")
        return jembed.softmax_cross_entropy(states, table, tokens, out_of_range="skip").mean()

    mesh = make_mesh(shards, explicit=True)
    table = jax.ShapeDtypeStruct((1_000_000, 64), "f4", sharding=NamedSharding(mesh, P("x")))
    with jax.set_mesh(mesh):
        memory = jax.jit(jembed.grad(loss)).lower(table, LABELS).compile().memory_analysis()
    assert memory.temp_size_in_bytes + memory.output_size_in_bytes < 1.2 * 256e6 / shards
