"""`bind_lookup` against float64 NumPy, and against the module that it stands for."""

import concurrent.futures
import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jembed
from jembed import Bags

import reference
from support import DTYPES, assert_close, assert_equal, f64, normal, on_cpu_only, random_bags

ROWS, WIDTH = 30, 20
FIRST = normal(ROWS, WIDTH)


def make(kind=jembed.EmbeddingBag, **options):
    return kind(ROWS, WIDTH, embedding_init=FIRST, rngs=nnx.Rngs(0), **options)


@on_cpu_only
@pytest.mark.parametrize("stored", [*DTYPES, "int8", "int4", "float8"])
@pytest.mark.parametrize("mode", ["sum", "mean", "sqrtn", "max"])
def test_any_shapes_need_no_compilation(stored, mode):
    is_quantized = isinstance(stored, str)
    module = make(mode=mode, padding_id=3, param_dtype=np.float32 if is_quantized else stored)
    module = jembed.quantize(module, stored) if is_quantized else module
    rows, look_up = np.asarray(module.read(np.arange(ROWS))), jembed.bind_lookup(module)
    with jax.no_tracing():
        for lengths in ([2, 0, 5], [0], [9] * 200):
            bags = random_bags(ROWS, lengths, weighted=mode in ("sum", "max"))
            pooled = look_up(bags)
            assert type(pooled) is np.ndarray and pooled.dtype == module.dtype
            assert_close(pooled, reference.embedding_bag(rows, bags, mode, 3))
        assert look_up(Bags([], [0])).shape == (0, WIDTH)


@pytest.mark.parametrize(
    "ids",
    [
        np.arange(24).reshape(2, 3, 4),
        np.arange(24, dtype=np.int32).reshape(4, 6).T,
        np.arange(6, dtype=np.uint8).reshape(2, 3),
        np.zeros((2, 0), np.int32),
        [[1, 2], [3, 3]],
    ],
)
def test_arrays_of_any_kind(ids):
    rows, weights = f64(FIRST)[np.array(ids)], 2 + normal(*np.shape(ids))
    assert_equal(jembed.bind_lookup(make(jembed.Embed))(ids), FIRST[np.array(ids)])
    pool = jembed.bind_lookup(make())
    assert_close(pool(ids), rows.sum(axis=-2))
    assert_close(pool(ids, weights), (rows * f64(weights)[..., None]).sum(axis=-2))


def test_what_goes_through_jit_gives_the_modules_results():
    bags, tables = random_bags(ROWS, weighted=True), {"a": jembed.Table(ROWS, WIDTH)}
    for module in (make(mode="mean"), make(max_norm=1.0), make(jembed.Embed)):
        assert_close(jembed.bind_lookup(module)(bags), f64(module(bags)))
    collection = jembed.EmbeddingCollection(tables, rngs=nnx.Rngs(0))
    joined = jembed.bind_lookup(collection)(collection.pack({"a": bags}), concat=True)
    assert type(joined) is np.ndarray
    assert_close(joined, f64(collection({"a": bags})["a"]))


def test_bad_input_is_treated_as_in_a_compiled_call():
    ids = np.array([[1, ROWS], [-1, 2]])
    with pytest.warns(jembed.BadIdWarning, match=f"is {ROWS}"):
        assert_equal(jembed.bind_lookup(make())(ids), FIRST[1:3])
    assert_equal(jembed.bind_lookup(make(out_of_range="skip"))(ids), FIRST[1:3])
    strict = jembed.bind_lookup(make(out_of_range="error"))
    with pytest.raises(Exception, match=r"offsets\[1\] is 9"):
        strict(Bags([1, 2], [0, 9]))
    with pytest.raises(ValueError, match="needs a row for each bag"):
        strict(np.array([1, 2]))
    with pytest.raises(TypeError, match="must be integers"):
        strict(np.ones((2, 2)))
    with pytest.raises(TypeError, match="jit_partial"):
        jembed.bind_lookup(nnx.Dict(table=make()))
    with pytest.raises(TypeError, match="for_serving"):
        jembed.bind_lookup(make(placement=jembed.Placement(memory="dram")))


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_it_follows_training_which_stays_in_place(dtype):
    module, ids = make(jembed.Embed, param_dtype=dtype), np.array([4, 5])
    optimizer = jembed.Optimizer(module, optax.sgd(1.0), sparse=jembed.optim.sgd(1.0))
    look_up = jembed.bind_lookup(module)

    @nnx.jit(donate_argnums=(0, 1))
    def step(module, optimizer):
        optimizer.update(module, jembed.grad(lambda module: module(ids).sum())(module))

    addresses = set()
    for _ in range(3):
        before = look_up(ids)
        step(module, optimizer)
        np.testing.assert_allclose(f64(look_up(ids)), f64(before) - 1, atol=0.04)
        addresses.add(module.embedding[...].unsafe_buffer_pointer())
    assert len(addresses) == 1


def test_many_threads_at_once():
    look_up, rng = jembed.bind_lookup(make()), np.random.default_rng(0)
    batches = rng.integers(0, ROWS, (20, 600, 9), np.int32)
    expected = [look_up(ids) for ids in batches]
    with concurrent.futures.ThreadPoolExecutor(20) as threads:
        for _ in range(20):
            assert_equal(np.array(list(threads.map(look_up, batches))), np.array(expected))


@on_cpu_only
@pytest.mark.host_only
def test_a_forked_server_looks_up_and_an_idle_one_uses_no_core():
    program = """
import glob, os, time, numpy as np, jembed
from flax import nnx
look_up = jembed.bind_lookup(jembed.EmbeddingBag(50, 64, rngs=nnx.Rngs(0)))
ids = np.arange(40_000).reshape(-1, 20) % 50
expected = look_up(ids)
if os.fork() == 0:
    os._exit(any((look_up(ids) != expected).any() for _ in range(50)))
assert os.wait()[1] == 0
def states():
    return [open(path).read().split()[2] for path in glob.glob("/proc/self/task/*/stat")]
while states().count("R") > 1:
    time.sleep(0.01)
"""
    environment = os.environ | {"NPROC": "4"}
    subprocess.run([sys.executable, "-c", program], env=environment, check=True, timeout=120)
