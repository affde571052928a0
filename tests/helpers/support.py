"""Inputs and checks that many tests share."""

import os
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jembed

MODES = ("sum", "mean", "sqrtn", "max")
DTYPES = (jnp.float32, jnp.bfloat16, jnp.float16)
W = np.array([[1], [2], [4], [8]], np.float32)

on_cpu_only = pytest.mark.skipif(jax.default_backend() != "cpu", reason="about CPUs")


def normal(*shape, seed=0, dtype=np.float32):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(dtype)


def random_bags(num_rows, lengths=(3, 0, 1, 9, 4, 0), *, seed=0, weighted=False, spare=3):
    """With repeated ids, empty bags, and spare capacity that would be noticed if it were read."""
    rng = np.random.default_rng(seed)
    size = sum(lengths)
    ids = np.append(rng.integers(0, num_rows, size), [0, 10**9, -5][:spare]).astype(np.int32)
    weights = np.append(rng.uniform(0.5, 2, size), [np.nan] * spare) if weighted else None
    return jembed.Bags.from_lengths(ids, lengths, weights)


def f64(array):
    return np.asarray(array).astype(np.float64)


def assert_close(actual, expected, dtype=None, slack=1):
    """Equal to within one rounding to `dtype`, and float32's error in a short sum."""
    dtype = jnp.dtype(dtype or getattr(actual, "dtype", np.float32))
    assert np.shape(actual) == np.shape(expected)
    tolerance = slack * (1e-5 if dtype.itemsize > 2 else float(jnp.finfo(dtype).eps))
    np.testing.assert_allclose(f64(actual), f64(expected), tolerance, slack * 1e-5, equal_nan=False)


def assert_equal(actual, expected):
    assert np.shape(actual) == np.shape(expected)
    np.testing.assert_array_equal(f64(actual), f64(expected))


def dense(grads):
    is_sparse = lambda leaf: isinstance(leaf, jembed.SparseGrad)
    return jax.tree.map(lambda g: g.to_dense() if is_sparse(g) else g, grads, is_leaf=is_sparse)


def assert_trees_close(actual, expected, slack=1):
    actual, expected = jax.tree.leaves(dense(actual)), jax.tree.leaves(dense(expected))
    assert len(actual) == len(expected) > 0
    for a, e in zip(actual, expected, strict=True):
        assert_close(a, e, slack=slack)


def snapshot(tree):
    return [np.array(leaf).tobytes() for leaf in jax.tree.leaves(tree)]


def temporary_bytes(lowered):
    return lowered.compile().memory_analysis().temp_size_in_bytes


def kernel_calls(lowered):
    """How many times the compiled program calls a native kernel."""
    return len(re.findall(r'custom_call_target="jembed_', lowered.compile().as_text()))


def train(rule, table, batches, implementation=None):
    """A step for each (bags, cotangent) of sum lookups. Returns the table and the state."""

    def step(carry, batch):
        def loss(table):
            pooled = jembed.embedding_bag(table, batch[0], implementation=implementation)
            return (pooled * batch[1].astype(pooled.dtype)).sum()

        return rule.apply(*carry, jembed.grad(loss)(carry[0])), None

    stacked = jax.tree.map(lambda *arrays: np.stack(arrays), *batches)
    return jax.lax.scan(step, (jnp.asarray(table), rule.init(table)), stacked)[0]


def script_environment():
    """For a process that imports this checkout's jembed and these helpers."""
    helpers = Path(__file__).parent
    return {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, (helpers.parents[1], helpers)))}
