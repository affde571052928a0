"""Each build of the C++ loops, at sizes that reach every path and the threads."""

import atexit
import functools
import itertools
import subprocess
import sys
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jembed
from jembed import Bags, cpu_kernels, optim
from jembed._core._kernel_types import Entries
from jembed.cpu_kernels import _library

import reference
from support import DTYPES, assert_close, assert_equal, f64, normal, on_cpu_only, random_bags, train

pytestmark = on_cpu_only
pool = functools.partial(jembed.embedding_bag, implementation="native")
OWN_SETTINGS = {
    "lamb": {"weight_decay": 0.2},
    "lars": {"weight_decay": 0.2, "trust_coefficient": 0.5},
    "ftrl": {"l1": 0.3, "l2": 0.1},
}


def test_the_library_was_built_and_is_the_default():
    assert cpu_kernels.unavailable_reason() is None
    assert "jembed_pool" in jax.jit(jembed.embedding).lower(normal(2, 2), np.array([1])).as_text()


def test_nothing_is_left_for_exit_until_a_program_can_report_a_bad_id(monkeypatch):
    monkeypatch.setattr(_library, "atexit", at_exit := mock.Mock(wraps=atexit))
    _library.load.cache_clear()
    _library.unhook_at_exit.cache_clear()
    embed = jembed.Embed(7, 3, rngs=nnx.Rngs(0))
    assert cpu_kernels.unavailable_reason() is None
    at_exit.register.assert_not_called()
    jax.jit(lambda ids: embed(ids)).lower(np.array([1]))
    at_exit.register.assert_called_once_with(_library.load().jembed_set_fault_hook, None)


@pytest.fixture(params=["generic", "avx2", "avx512"])
def instruction_set(request):
    widest = cpu_kernels.instruction_set()
    if not cpu_kernels.use_instruction_set(request.param):
        pytest.skip(f"this processor lacks {request.param}")
    assert cpu_kernels.instruction_set() == request.param
    yield
    cpu_kernels.use_instruction_set(widest)


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_count_of_vectors(instruction_set, dtype):
    bags = random_bags(9, weighted=True)
    for width in [*range(1, 10), *range(12, 137, 4), 31, 127, 129, 255, 256, 257, 1030]:
        table = normal(9, width, dtype=dtype)
        assert_close(pool(table, bags), reference.embedding_bag(table, bags))


@pytest.mark.parametrize("dtype", DTYPES)
def test_any_ids_in_a_batch_longer_than_the_prefetch(instruction_set, dtype):
    ids = np.random.default_rng(0).integers(-1, 10, (50, 4), np.int32)
    ids[3, 1:3] = -(2**31), 2**31 - 1
    counted = ((ids >= 0) & (ids < 9))[..., None]
    options = {"out_of_range": "skip", "implementation": "native"}

    @jax.jit
    def look_up(tables, ids):
        return [
            (pool(t, ids, **options), pool(t, ids, dtype=np.float32, **options), copy(t, ids))
            for t in tables
        ]

    copy = functools.partial(jembed.embedding, **options)
    tables = [normal(9, width, dtype=dtype) for width in (4, 7, 8, 16, 17, 32, 63, 100, 128, 256)]
    for table, (sums, wide_sums, rows) in zip(tables, look_up(tables, ids), strict=True):
        expected = np.where(counted, f64(table)[ids.clip(0, 8)], 0)
        assert_equal(f64(rows), expected)
        assert_close(sums, expected.sum(axis=1))
        assert_close(wide_sums, expected.sum(axis=1))


def test_a_bad_id_early_in_a_long_batch_is_reported_and_padding_is_not(instruction_set):
    table, ids = normal(9, 16), np.full((200, 2), -1, np.int32)
    look_up = jax.jit(functools.partial(pool, padding_id=-1, out_of_range="error"))
    assert not look_up(table, ids).any()
    ids[3, 1] = 9
    with pytest.raises(Exception, match=r"ids\[7\] \(in bag 3\) is 9"):
        look_up(table, ids).block_until_ready()


@pytest.mark.parametrize("width", [3, 16, 37])
def test_max_and_its_gradient(instruction_set, width):
    table, bags = normal(9, width), random_bags(9, weighted=True)
    results = [
        jax.vjp(lambda t, f=f: f(t, bags, mode="max"), table)
        for f in (pool, reference.dense_embedding_bag)
    ]
    assert_close(results[0][0], results[1][0])
    assert_close(*(backward(values)[0] for values, backward in results))


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_conversions_of_every_16_bit_value_and_of_every_tie(instruction_set, dtype):
    def convert(values, dtype):
        return np.asarray(
            jembed.embedding(values[None], [0], dtype=dtype, implementation="native")
        )[0]

    with np.errstate(all="ignore"):
        narrow = np.arange(2**16, dtype=np.uint16).view(dtype)
        wide = narrow.astype(np.float32)
        np.testing.assert_array_equal(convert(narrow, jnp.float32), wide)
        ties = ((f64(wide[:-1]) + f64(wide[1:])) / 2).astype(np.float32)
        near = [np.nextafter(ties, np.float32(way)) for way in (-np.inf, np.inf)]
        values = np.concatenate([wide, ties, *near, [65519.99, 65520, 3.4e38]], dtype=np.float32)
        assert_equal(convert(values, dtype), values.astype(dtype))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    "name",
    [
        *("sgd", "momentum", "adagrad", "rowwise_adagrad", "adam"),
        "partial_rowwise_adam",
        *OWN_SETTINGS,
    ],
)
def test_fused_rules(instruction_set, name, dtype):
    table = normal(9, 37, dtype=dtype)
    settings = OWN_SETTINGS.get(name, {"l2": 0.1, "weight_decay": 0.2})
    batches = [(random_bags(9, weighted=True), normal(6, 37, dtype=dtype))]
    trained, _ = train(getattr(optim, name)(0.1, **settings), table, batches, "native")
    assert_close(
        trained, reference.train(getattr(reference, name), table, batches, 0.1, **settings)
    )


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.float16])
@pytest.mark.parametrize("name", ["sgd", "rowwise_adagrad"])
def test_unrolled_widths_with_single_and_repeated_ids(instruction_set, name, dtype):
    for width in (16, 32, 64, 128):
        table = normal(300, width, dtype=dtype)
        batches = [(random_bags(300, [40] * 6), normal(6, width, dtype=dtype))]
        trained, _ = train(getattr(optim, name)(0.1), table, batches, "native")
        assert_close(trained, reference.train(getattr(reference, name), table, batches, 0.1))


@pytest.mark.parametrize("padding_id", [-1, 3])
def test_padding_and_bad_ids_amid_a_long_batch(instruction_set, padding_id):
    table, ids = normal(9, 20), np.random.default_rng(0).integers(-2, 11, (60, 10))
    counted = (ids >= 0) & (ids < 9) & (ids != padding_id)
    sums = (f64(table)[ids.clip(0, 8)] * counted[..., None]).sum(axis=1)
    means = pool(table, ids, mode="mean", padding_id=padding_id, out_of_range="skip")
    assert_close(means, sums / counted.sum(axis=1, keepdims=True))


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_stochastic_rounding_draws_xla_s_bits(instruction_set, dtype):
    table = (normal(40, 37) * 2.0 ** -np.arange(37)).astype(dtype)
    table[0, :3] = np.inf, -np.inf, np.nan
    batches = [(Bags(np.arange(40), np.arange(41)), np.roll(table, 1, axis=0).copy())]
    batches[0][1][1] = 0
    ours, theirs = (
        train(optim.sgd(2.0**-5), table, batches, each)[0] for each in ("native", "xla")
    )
    assert_equal(ours[1:], theirs[1:])
    assert not np.isfinite(f64(ours[0, :3])).any()


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_gradient_of_weights_holds_no_row_for_each_id(instruction_set, dtype):
    rng = np.random.default_rng(0)
    table, ids = normal(9, 100, dtype=dtype), rng.integers(-1, 9, (300, 20), np.int32)
    cotangent = normal(300, 100)
    loss = lambda w: jnp.vdot(
        pool(table, ids, weights=w, padding_id=-1, dtype=np.float32), cotangent
    )
    gradient = jax.jit(jax.grad(loss)).lower(normal(300, 20)).compile()
    expected = np.einsum("bld,bd->bl", f64(table)[ids], f64(cotangent)) * (ids >= 0)
    np.testing.assert_allclose(gradient(normal(300, 20)), expected, 1e-5, 1e-4)
    assert gradient.memory_analysis().temp_size_in_bytes < ids.size * 100 / 2


@pytest.mark.parametrize("dtype", [np.int8, np.int32, np.uint32, np.int64, np.uint64])
def test_unique_sorts_natively_over_the_whole_range(dtype, x64):
    limits, rng = np.iinfo(dtype), np.random.default_rng(0)
    find = jax.jit(
        functools.partial(jembed.unique, size=30_000, return_index=True, return_inverse=True)
    )
    for low, high in ((limits.min, limits.max), (limits.max - 99, limits.max), (5, 5)):
        keys = rng.choice(rng.integers(low, high, 20_000, dtype, endpoint=True), 30_000)
        for actual, expected in zip(find(keys), np.unique(keys, True, True), strict=True):
            np.testing.assert_array_equal(actual[: expected.size], expected)
    assert "jembed_sort" in find.lower(keys).as_text()


@pytest.mark.parametrize("num_rows", [1, 300, 70_000, 5_000_000])
@pytest.mark.parametrize("order", ["uniform", "skewed", "sorted"])
def test_large_batches(num_rows, order):
    rng = np.random.default_rng(0)
    lengths = rng.integers(0, 60, 5000)
    lengths[7] = 30_000
    ids = (
        rng.zipf(1.2, lengths.sum()) if order == "skewed" else rng.integers(0, 2**31, lengths.sum())
    )
    ids = np.sort(ids % num_rows) if order == "sorted" else ids % num_rows
    # Small integers add up exactly, in any order.
    table, cotangent = (rng.integers(-3, 4, (n, 2)).astype(np.float32) for n in (num_rows, 5000))
    bags, bag_of = Bags.from_lengths(ids, lengths), np.repeat(np.arange(5000), lengths)

    def sums(index, rows, size):
        return np.stack([np.bincount(index, column, size) for column in rows.T], axis=1)

    assert_equal(pool(table, bags), sums(bag_of, table[ids], 5000))
    grad = jembed.grad(lambda t: (pool(t, bags) * cotangent).sum())(table)
    expected, distinct = sums(ids, cotangent[bag_of], num_rows), np.unique(ids)
    assert_equal(grad.to_dense(), expected)
    assert_equal(grad.ids, np.pad(distinct, (0, grad.ids.size - distinct.size), constant_values=-1))
    assert_equal(grad.rows[: distinct.size], expected[distinct])
    assert not grad.rows[distinct.size :].any()


@pytest.mark.large
def test_the_number_of_threads_changes_no_bit():
    program = """
import hashlib, os, sys
os.environ["NPROC"] = sys.argv[1]
import jax, jax.numpy as jnp, numpy as np, jembed
rng = np.random.default_rng(0)
table, cotangent = (rng.normal(size=(n, 24)).astype(np.float32) for n in (5000, 8000))
ids, rule = rng.zipf(1.1, (8000, 20)) % 5000, jembed.optim.rowwise_adagrad(0.1)
grad = jembed.grad(lambda t: (jembed.embedding_bag(t, ids) * cotangent).sum())(table)
stepped = rule.apply(table, rule.init(table), grad)
hot = jembed.grad(lambda t: (jembed.embedding_bag(t, ids % 300) * cotangent).sum())(table)
best = jembed.top_k(cotangent[:9], np.tile(table, (5, 1)), 12)
lookup = jembed.embedding_bag(table, ids)
results = jax.tree.leaves((lookup, grad.to_dense(), stepped, hot.to_dense(), best))
print(hashlib.sha256(b"".join(np.asarray(array).tobytes() for array in results)).hexdigest())
"""
    digests = {subprocess.check_output([sys.executable, "-c", program, n]) for n in ("1", "7")}
    assert len(digests) == 1


@pytest.mark.parametrize("dtype", DTYPES)
def test_hot_rows_are_summed_to_the_bits_of_sorted_ones(instruction_set, dtype):
    """The same entries are sorted if their rows lie far apart, or if they have weights."""
    rng = np.random.default_rng(0)
    runs = [1, 0, 2, 1023, 1024, 1025, 2048, 3100, 7, 33, *[250] * 90]
    rows = rng.permutation(np.arange(100, dtype=np.int32).repeat(runs))
    rows[::97], rows[5::1999] = -1, 2**31 - 1
    sources = rng.integers(-1, 51, rows.size, np.int32)
    coalesce = jax.jit(cpu_kernels.coalesce, static_argnames="num_rows")
    for width in (3, 64, 150):
        values = (normal(50, width) * 10.0 ** rng.integers(-3, 3, (50, 1))).astype(dtype)
        values[:, 0] = -0.0
        apart = np.where(rows < 100, rows * 9999, rows)
        (hot, sums), *others = (
            coalesce(Entries(rows, sources, values), num_rows=100),
            coalesce(Entries(apart, sources, values), num_rows=10**6),
            coalesce(Entries(rows, sources, values, np.ones(rows.size, "f4")), num_rows=100),
        )
        counts = (rows >= 0) & (rows < 100) & (sources >= 0) & (sources < 50)
        touched, expected = np.unique(rows[counts]), np.zeros((100, width))
        np.add.at(expected, rows[counts], f64(values)[sources[counts]])
        assert_equal(hot[: touched.size], touched)
        np.testing.assert_allclose(sums[: touched.size], expected[touched], 1e-4, 0.05)
        for _, own in others:
            assert np.asarray(own)[:100].tobytes() == np.asarray(sums).tobytes()


def test_hot_and_cold_tables_of_a_collection_take_one_step(instruction_set):
    rng, sizes = np.random.default_rng(0), [3, 50_000, 40, 40, 1, 9000, 700]
    starts, shape = np.cumsum([0, *sizes]), (2000, 12)
    ids = np.concatenate(
        [rng.integers(*ends, shape, np.int32) for ends in itertools.pairwise(starts)]
    )
    # Small integers add up exactly, in any order.
    table, cotangent = (rng.integers(-3, 4, (n, 4)).astype("f4") for n in (starts[-1], len(ids)))
    expected = f64(table)
    np.subtract.at(expected, ids, cotangent[:, None])
    assert_equal(train(optim.sgd(1.0), table, [(ids, cotangent)], "native")[0], expected)
