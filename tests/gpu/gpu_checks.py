"""Hard batches, and a whole step that is checked against float64 NumPy."""

import collections
import functools
import itertools
import re
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import jembed
from jembed import Bags, optim

import reference
from support import f64, normal

PADDING, RATE = 5, 0.25
DTYPES, MODES = ("float32", "bfloat16", "float16"), ("sum", "mean", "max")
WIDTHS = (1, 7, 16, 96, 128, 260)
SETTINGS = {
    "sgd": {},
    "rowwise_adagrad": {"eps": 0.01},
    "adam": {"eps": 0.1},
    "momentum": {"l2": 0.1},
    "adagrad": {"eps": 0.1, "weight_decay": 0.1},
    "partial_rowwise_adam": {"eps": 0.1},
    "lamb": {"eps": 0.1, "weight_decay": 0.1},
    "lars": {"weight_decay": 0.1},
    "ftrl": {"l1": 0.1, "l2": 0.1},
}


def cases(names, always, with_large=()):
    """Parametrizes a test. Each case compiles its own kernels, so most run only with --large."""
    more = [case for case in dict.fromkeys(with_large) if case not in always]
    params = [pytest.param(*case) for case in always]
    params += [pytest.param(*case, marks=pytest.mark.large) for case in more]
    return pytest.mark.parametrize(names.split(), params)


def assert_close(actual, expected, what):
    """Within the last bit of its type, and float32's error on the row's largest value."""
    assert actual.shape == expected.shape, what
    size = np.abs(expected)
    allowed = float(jnp.finfo(actual.dtype).eps) * size + 2e-5 * (1 + size.max(-1, keepdims=True))
    wrong = ~(np.abs(f64(actual) - expected) <= allowed)
    assert not wrong.any(), (
        f"{what}: {wrong.sum()} of {wrong.size} are wrong, first at {np.argwhere(wrong)[0]}:"
        f" {f64(actual)[wrong][0]} for {expected[wrong][0]}"
    )


def warned(function, *arguments):
    with warnings.catch_warnings(record=True, action="always") as caught:
        results = jax.block_until_ready(function(*arguments))
        jembed.flush_warnings()
    return results, {str(each.message) for each in caught if each.category is jembed.BadIdWarning}


def hard_bags(seed, rows, size, weighted, longest=300):
    """Empty and long bags, bad ids, a hot id, and runs that end around a chunk's edge."""
    rng = np.random.default_rng(seed)
    lengths, count = [0, 0, 1, 127, 128, 129, longest], size // 20
    lengths += [*rng.multinomial(size - 9 - sum(lengths), rng.dirichlet(np.ones(count)))]
    runs = np.repeat(np.arange(6, 13), [31, 2 * size // 5, 32, 33, 64, 1, 65])
    odd = [-1, rows, 2**31 - 1, -(2**31), 2**16 + rows, 0, rows - 1, *[PADDING] * 20]
    ids = np.r_[runs, odd, rng.integers(13, rows - 9, size - runs.size - len(odd))]
    weights = rng.uniform(0.25, 2, size).astype(np.float32) if weighted else None
    offsets = np.cumsum([0, *rng.permutation(lengths)], dtype=np.int32)
    return Bags(rng.permutation(ids).astype(np.int32), offsets, weights)


def gradients(table, bags, mode, cotangent):
    """Of the table and of the weights, and the ids that take part."""
    of_table, of_weights = np.zeros_like(table), np.zeros(bags.ids.shape)
    weights = np.ones(bags.ids.shape) if bags.weights is None else f64(bags.weights)
    members = reference.members(bags, len(table), PADDING)
    for at, slope in itertools.compress(zip(members, f64(cotangent), strict=True), members):
        w, rows = weights[at, None], table[bags.ids[at]]
        divisor = {"mean": w.sum(), "sqrtn": np.sqrt((w * w).sum())}.get(mode, 1)
        has_won = np.arange(len(at))[:, None] == (w * rows).argmax(axis=0)
        slopes = slope / divisor * (has_won if mode == "max" else np.ones_like(w))
        np.add.at(of_table, bags.ids[at], w * slopes)
        of_divisor = {"mean": 1, "sqrtn": w[:, 0] / divisor}.get(mode, 0)
        of_weights[at] = (rows * slopes).sum(1) - of_divisor * (w * rows * slope).sum() / divisor**2
    return of_table, of_weights, np.unique(bags.ids[[*itertools.chain(*members)]])


@functools.cache
def trainer(mode, rule_name):
    rule = getattr(optim, rule_name)(RATE, **SETTINGS[rule_name])

    def train(table, state, bags, cotangent):
        def loss(table, weights):
            own = Bags(bags.ids, bags.offsets, weights)
            pooled = jembed.embedding_bag(table, own, mode=mode, padding_id=PADDING)
            return (pooled * cotangent).sum(), pooled

        (grad, of_weights), pooled = jembed.grad(loss, (0, 1), has_aux=True)(table, bags.weights)
        return pooled, of_weights, *rule.apply(table, state, grad)

    return rule, jax.jit(train)


def check_step(
    width,
    dtype,
    mode,
    weighted,
    rule_name,
    rows=900,
    size=3000,
    longest=300,
):
    rule, train = trainer(mode, rule_name)
    table = normal(rows, width, dtype=jnp.dtype(dtype))
    state, states = rule.init(table), collections.defaultdict(dict)
    for turn in (1, 2):
        bags, before = hard_bags(turn, rows, size, weighted, longest), f64(table)
        cotangent = normal(bags.num_bags, width, dtype=jnp.dtype(dtype), seed=turn)
        (pooled, of_weights, table, state), texts = warned(train, table, state, bags, cotangent)
        assert_close(pooled, reference.embedding_bag(before, bags, mode, PADDING), "the lookup")
        grad, expected_of_weights, touched = gradients(before, bags, mode, cotangent)
        if weighted:
            assert_close(of_weights, expected_of_weights, "the weights' gradient")
        formula = functools.partial(getattr(reference, rule_name), **SETTINGS[rule_name])
        expected = [formula(before[row], grad[row], states[row], turn, RATE) for row in touched]
        assert_close(np.asarray(table)[touched], np.stack(expected), f"step {turn}")
        assert_array_equal(np.delete(f64(table), touched, 0), np.delete(before, touched, 0))
        assert texts, "no warning of a bad id"
        for text in texts:
            found = re.findall(r"ids\[(\d+)\] \(in bag (\d+)\) is (-?\d+)", text.replace(",", ""))
            at, bag, value = map(int, found[0])
            assert bags.ids[at] == value and not 0 <= value < rows, text
            assert bags.offsets[bag] <= at < bags.offsets[bag + 1], text


def like_xla(function, *batches, bits=False):
    """`function` takes the implementation first. The warnings must be the same too."""
    jitted = jax.jit(function, static_argnums=0)
    for batch in batches:
        (actual, texts), (expected, others) = (
            warned(jitted, name, *batch) for name in (None, "xla")
        )
        assert texts == others, f"{texts} for {others}"
        for a, b in zip(*map(jax.tree.leaves, (actual, expected)), strict=True):
            if bits or not jnp.issubdtype(a.dtype, jnp.floating):
                assert_array_equal(f64(a), f64(b))
            else:
                assert_close(jnp.atleast_1d(a), np.atleast_1d(f64(b)), "a result")


def train_model(model, optimizer, ids, **options):
    def loss(model):
        pooled = model(ids, **options)
        return jnp.sin(pooled + 1).sum(), pooled

    grads, pooled = jembed.grad(loss, has_aux=True)(model)
    optimizer.update(model, grads)
    return pooled
