"""Sums of millions of terms, and weights of any size, keep their digits."""

import jax
import numpy as np
import pytest

import jembed

import reference
from support import assert_close, assert_equal, normal, random_bags

LONG = 3_000_000


@pytest.fixture
def length(implementation, fully_optimized):
    """Pallas sums in chunks at every length, and its interpreter is slow."""
    return 5000 if implementation == "pallas" and jax.default_backend() == "cpu" else LONG


@pytest.mark.parametrize("weighted", [False, True])
def test_the_mean_of_a_very_long_bag(implementation, length, weighted):
    weights = np.full(length + 2, 0.3, np.float32) if weighted else None
    bags = jembed.Bags.from_lengths(np.ones(length + 2, np.int32), [1, length, 1], weights)
    table = np.array([[9], [0.7]], np.float32)
    mean = jembed.embedding_bag(table, bags, mode="mean", implementation=implementation)
    np.testing.assert_allclose(mean, 0.7, 1e-4)


def test_the_gradient_of_a_very_frequent_id(implementation, length):
    table, ids, rule = np.ones((2, 1), np.float32), np.ones(length, np.int32), jembed.optim.sgd(1)

    @jax.jit
    def sums(table, ids):
        loss = lambda table: 0.7 * jembed.embedding(table, ids, implementation=implementation).sum()
        grad = jembed.grad(loss)(table)
        stepped = rule.apply(table, rule.init(table), grad)[0]
        added = jembed.index_add(
            table, ids, np.full((length, 1), 0.7, np.float32), implementation=implementation
        )
        return grad.to_dense(), jax.grad(loss)(table), 1 - stepped, added - 1

    for total in sums(table, ids):
        np.testing.assert_allclose(total, [[0], [0.7 * length]], 1e-4)


def test_a_long_sum_does_not_depend_on_the_rest_of_the_batch(implementation):
    table, ids = normal(50, 3), np.random.default_rng(0).integers(50, size=3000)

    def pooled(*lists):
        bags = jembed.Bags.from_lists(lists, capacity=8000)
        return jembed.embedding_bag(table, bags, implementation=implementation)

    alone, among_others = pooled(ids, [], []), pooled(ids[:1500], ids, ids[:7])
    assert_equal(among_others[1], alone[0])
    assert_equal(among_others[2], pooled([], [], ids[:7])[2])
    assert_close(alone[0], table[ids].astype(np.float64).sum(axis=0), slack=30)


@pytest.mark.parametrize("mode", ["mean", "sqrtn"])
def test_the_scale_of_the_weights_does_not_matter(implementation, mode):
    table, bags = normal(9, 3), random_bags(9, weighted=True)
    for scale in (1e20, 1e-30, 1e38):
        scaled = jembed.Bags(bags.ids, bags.offsets, bags.weights * np.float32(scale))
        pooled = jembed.embedding_bag(table, scaled, mode=mode, implementation=implementation)
        assert_close(pooled, reference.embedding_bag(table, bags, mode))
