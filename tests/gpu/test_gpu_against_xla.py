"""Public calls on a GPU, or on its PTX, against XLA's operations and resident tables."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from gpu_checks import (
    DTYPES,
    PADDING,
    RATE,
    SETTINGS,
    assert_close,
    cases,
    hard_bags,
    like_xla,
    train_model,
    warned,
)
from numpy.testing import assert_array_equal

import jembed
from jembed import Bags, Placement, optim

from support import f64, normal

pytestmark = [pytest.mark.gpu, pytest.mark.standard_promotion]


@cases(
    "width num_bags integers check",
    [(7, 300, "int32", "warn")],
    [
        *itertools.product([1, 96], [9, 300], ["int32", "int64"], ["warn"]),
        (16, 300, "int32", "skip"),
    ],
)
def test_bad_ids_and_offsets(width, num_bags, integers, check):
    """One bad id or offset at a time, in a lookup and a dense gradient."""

    def look_up(name, table, ids, offsets):
        options = {"mode": "mean", "out_of_range": check, "implementation": name}
        pool = functools.partial(jembed.embedding_bag, bags=Bags(ids, offsets), **options)
        pooled, pull_back = jax.vjp(pool, table)
        return pooled, pull_back(pooled)

    def batch(turn):
        rng, limits = np.random.default_rng(turn), np.iinfo(integers)
        ids = rng.integers(0, 50, 700).astype(integers)
        offsets = np.r_[0, np.sort(rng.integers(300, 701, num_bags))].astype(integers)
        damaged = (ids, offsets, offsets)[turn % 3]
        bad = [-1, 0, 50, 400, 701, limits.min, limits.max, limits.max // 2 + 2]
        damaged[rng.choice([0, -1, *rng.integers(0, damaged.size, 4)])] = bad[turn % 8]
        return normal(50, width), ids, offsets

    with jax.enable_x64(integers == "int64"):
        like_xla(look_up, *map(batch, range(48)))


@cases("width dtype", [(67, "bfloat16")], itertools.product([1, 128, 260], DTYPES[1:]))
def test_stochastic_rounding(width, dtype):
    def train(name, table, ids):
        rule = optim.sgd(2.0**-13)
        loss = lambda table: jembed.embedding(table, ids, implementation=name).sum()
        return rule.apply(table, rule.init(table), jembed.grad(loss)(table))[0]

    table = (normal(50, width) * np.logspace(-7, 0, 50)[:, None]).astype(jnp.dtype(dtype))
    like_xla(train, (table, np.arange(90) % 47), bits=True)


@cases("width dtype", [(16, "float32")], itertools.product([7, 260], DTYPES))
def test_arrays_of_bags_and_indexing(width, dtype):
    def calls(name, table, ids, rows):
        own = {"implementation": name, "out_of_range": "skip"}
        pool = functools.partial(jembed.embedding_bag, bags=ids.reshape(-1, 130), **own)
        sparse = jembed.grad(lambda table: pool(table).sum())(table).coalesce()
        return (
            pool(table), sparse.ids, sparse.rows, jembed.index_add(table, ids, rows, **own),
            jembed.batch_index_select([table, rows[:, :3]], [ids[:77], ids], **own),
        )  # fmt: skip

    ids = np.random.default_rng(0).zipf(1.3, 390).clip(0, 70).astype(np.int32) - 2
    like_xla(
        calls,
        (
            normal(60, width, dtype=jnp.dtype(dtype)),
            ids,
            normal(390, width, dtype=jnp.dtype(dtype)),
        ),
    )


@cases(
    "width dtype out integers weights",
    [(7, "float32", "bfloat16", "int8", "bfloat16")],
    [
        (16, "bfloat16", "float32", "uint8", "float16"),
        (96, "float16", "bfloat16", "int16", "float32"),
        (6, "bfloat16", "float16", "uint16", "bfloat16"),
        (260, "float32", "float16", "uint32", "float16"),
        (128, "bfloat16", "float32", "uint64", "float32"),
    ],
)
def test_mixed_types(width, dtype, out, integers, weights):
    def train(name, table, ids, weights):
        options = {"weights": weights, "dtype": out, "implementation": name, "padding_id": PADDING}
        pool, rule = functools.partial(jembed.embedding_bag, bags=ids, **options), optim.sgd(RATE)
        grad = jembed.grad(lambda table: pool(table).sum())(table)
        return pool(table), rule.apply(table, rule.init(table), grad)[0]

    ids = (np.arange(200) * 7 % 100).astype(integers).reshape(40, 5)
    ids[3, 3] = np.iinfo(integers).max
    factors = (np.arange(200).reshape(40, 5) % 8 / 4).astype(jnp.dtype(weights))
    with jax.enable_x64("64" in integers):
        like_xla(
            train,
            (normal(300 if ids.itemsize > 1 else 100, width, dtype=jnp.dtype(dtype)), ids, factors),
        )


@pytest.mark.parametrize("offsets", [(0,), (0, 0), (0, 1)], ids=str)
def test_tiny_batches(offsets):
    def train(name, table, bags):
        pool = functools.partial(jembed.embedding_bag, bags=bags, implementation=name)
        rule, grad = optim.adam(RATE), jembed.grad(lambda table: pool(table).sum())(table)
        return pool(table), rule.apply(table, rule.init(table), grad)

    like_xla(train, (normal(1, 16), Bags(np.zeros(1, np.int32), np.int32(offsets))))


@pytest.mark.parametrize("packed", [False, True])
def test_collections(packed):
    results = []
    for name in (None, "xla"):
        place = Placement(implementation=name)
        tables = {key: jembed.Table(900, 16, mode="mean", placement=place) for key in "abc"}
        model = jembed.EmbeddingCollection(tables, rngs=nnx.Rngs(0))
        rng = np.random.default_rng(0)
        ids = {
            key: Bags.from_lengths(rng.integers(0, 900, 600), rng.multinomial(590, [0.02] * 50))
            for key in "abc"
        }
        if not packed:
            ids["b"].ids[77] = 900
        optimizer = jembed.Optimizer(model, optax.sgd(0.1), sparse=optim.rowwise_adagrad(0.1))
        features = model.pack(ids) if packed else ids
        train = functools.partial(train_model, concat=True)
        outputs = [warned(nnx.jit(train), model, optimizer, features) for _ in range(2)]
        results.append(outputs[1])
    assert_close(results[0][0], f64(results[1][0]), "the lookup after a step")
    assert results[0][1] == results[1][1] and bool(results[0][1]) != packed


@cases(
    "width dtype cache_rows rule_name rows",
    [(96, "float32", 40, "rowwise_adagrad", 300)],
    [
        *(
            (*shape, [40, 7, 250, 0, 40][i % 5], list(SETTINGS)[i % 3], 300)
            for i, shape in enumerate(itertools.product([1, 7, 128, 260], DTYPES[:2]))
        ),
        (72, "float32", 10_000, "rowwise_adagrad", 36_000),  # It has more misses than teams.
    ],
)
def test_a_table_in_pinned_memory(width, dtype, cache_rows, rule_name, rows):
    """It trains to the bits of a resident one."""
    pairs, rng, rule = [], np.random.default_rng(0), getattr(optim, rule_name)(0.1)
    options = {"embedding_init": normal(rows, width), "param_dtype": jnp.dtype(dtype)}
    for place in (Placement(memory="pinned_host", cache_rows=cache_rows), None):
        model = jembed.EmbeddingBag(rows, width, placement=place, rngs=nnx.Rngs(0), **options)
        pairs.append((model, jembed.Optimizer(model, optax.sgd(1), sparse=rule)))
    train, distinct = nnx.jit(train_model), 0
    for turn in range(16 if rows == 300 else 3):
        ids = rng.integers(0, rng.choice([4, 30, 300]), (20, 5), np.int32)
        if rows > 300:
            ids = hard_bags(turn, rows, rows // 2, weighted=True)
        assert_array_equal(*(f64(warned(train, *pair, ids)[0]) for pair in pairs))
        used = ids.ids[: ids.offsets[-1]] if rows > 300 else ids
        distinct += np.unique(used[(used >= 0) & (used < rows)]).size
        for model, _ in pairs if turn % 8 == 1 else []:
            model.write(np.arange(0, 300, 2), normal(150, width))
    assert_array_equal(*(f64(model.read(np.arange(rows))) for model, _ in pairs))
    if cache_rows:
        stats = pairs[0][0].stats()["device"]
        assert stats.hits + stats.misses == distinct and stats.hits and stats.misses > cache_rows


def test_keys_that_are_found_on_the_device():
    """The index itself is plain XLA. The kernels read and train the slots that it finds."""
    rng, results = np.random.default_rng(0), []
    keys = rng.integers(-(2**63), 2**63 - 1, 300)
    batches = [jembed.Keys(keys[rng.zipf(1.2, (8, 4)) % 300]) for _ in range(30)]
    for index, name in (("device", None), ("host", "xla")):
        memory = jembed.Offload("dram", cache_rows=64, index=index)
        place = Placement(memory=memory, implementation=name)
        model = jembed.EmbeddingBag(None, 16, placement=place, rngs=nnx.Rngs(0))
        optimizer = jembed.Optimizer(model, optax.sgd(0.1), sparse=optim.adagrad(0.1, eps=0.1))
        train, fed = nnx.jit(train_model), jembed.prefetch(batches, model, optimizer, depth=0)
        results.append(np.stack([train(model, optimizer, batch) for batch in fed]))
    assert_close(results[0], f64(results[1]), "the lookups")


@cases("bits", [(None,)], [(8,), (4,)])
def test_scoring(bits):
    """The products are XLA's. The kernels read the rows, and sum their gradients."""

    def score(name, queries, table, labels):
        def loss(queries, table):
            arguments, own = (queries, table, labels), {"implementation": name}
            sampled = jembed.sampled_softmax_cross_entropy(*arguments, np.arange(40), **own)
            return (sampled + jembed.softmax_cross_entropy(*arguments, **own)).sum()

        best = jembed.top_k(queries, table, 10, exclude=labels[:, None], implementation=name)
        return best, jax.value_and_grad(loss, 0 if bits else (0, 1))(queries, table)

    table = jembed.quantize(normal(900, 16), f"int{bits}") if bits else normal(900, 16)
    like_xla(score, (normal(24, 16), table, np.arange(24) * 37))
