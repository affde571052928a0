"""The kernel that draws an offloaded table's new rows gives the bits that JAX does."""

from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from test_native_kernels import instruction_set  # noqa: F401

import jembed
from jembed import Keys, cpu_kernels
from jembed._core._threefry import first_counters

from support import assert_equal, on_cpu_only

pytestmark = on_cpu_only
initializers = jax.nn.initializers
COUNT, WIDTH = 500, 37


@pytest.fixture
def traced(monkeypatch):
    """Counts the times that the kernel gets into a program."""
    monkeypatch.setattr(
        cpu_kernels, "random_bits", kernel := mock.Mock(wraps=cpu_kernels.random_bits)
    )
    return kernel


def table(rows, initializer, dtype, implementation=None, *, is_offloaded=True):
    memory = jembed.Offload("dram", cache_rows=512) if is_offloaded else None
    where = jembed.Placement(memory=memory, implementation=implementation)
    return jembed.Embed(
        rows,
        WIDTH,
        embedding_init=initializer,
        param_dtype=dtype,
        placement=where,
        rngs=nnx.Rngs(3),
    )


@pytest.mark.usefixtures("instruction_set")
def test_draws_of_any_width():
    key, rows = jax.random.key(7), np.array([4, 0, 2, 2], np.int32)
    for width in (1, 15, 16, 64, 67, 130):
        bits = cpu_kernels.random_bits(jax.random.key_data(key), first_counters(width, rows), width)
        assert_equal(bits, np.asarray(jax.random.bits(key, (5, width)))[rows])


@pytest.mark.parametrize(
    ("initializer", "dtype"),
    [
        (initializers.normal(0.3), jnp.float32),
        (initializers.truncated_normal(0.3), jnp.float32),
        (initializers.uniform(0.3), jnp.float16),
        (initializers.normal(0.3), jnp.bfloat16),
    ],
)
def test_new_rows_are_those_of_a_resident_table(fully_optimized, traced, initializer, dtype):
    ids = np.random.default_rng(0).permutation(2 * COUNT)[:COUNT]
    rows = table(2 * COUNT, initializer, dtype).read(ids)
    assert traced.called
    assert_equal(rows, table(2 * COUNT, initializer, dtype, is_offloaded=False).read(ids))


@pytest.mark.parametrize("num_rows", [2**40, None])
def test_new_rows_for_64_bit_keys_are_those_that_xla_draws(traced, num_rows):
    keys, results = np.random.default_rng(0).integers(2**40, size=COUNT), []
    keys[0] = 2**32 // WIDTH  # Its counters carry into their high word.
    for implementation in ("xla", None):
        assert not traced.called
        embed = table(num_rows, initializers.normal(0.3), jnp.float32, implementation)
        optimizer = jembed.Optimizer(embed, optax.sgd(1), sparse=jembed.optim.sgd(1))
        next(jembed.prefetch([Keys(keys)], embed, optimizer))
        results.append(embed.read(keys))
    assert traced.called and np.unique(results[0]).size > 0.99 * COUNT * WIDTH
    assert_equal(*results)
