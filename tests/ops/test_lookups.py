import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jembed
from jembed import Bags

import reference
from support import DTYPES, MODES, W, assert_close, assert_equal, f64, normal, random_bags


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("dtype", DTYPES)
def test_bags_match_float64(implementation, dtype, mode, weighted):
    table, bags = normal(11, 6, dtype=dtype), random_bags(11, weighted=weighted)
    options = {"mode": mode, "padding_id": 4, "implementation": implementation}
    pooled = jax.jit(functools.partial(jembed.embedding_bag, **options))(table, bags)
    assert pooled.dtype == dtype
    assert_close(pooled, reference.embedding_bag(table, bags, mode, padding_id=4))


@pytest.mark.parametrize("width", [1, 3, 16, 67, 100, 128, 4100])
def test_any_width(implementation, width):
    table, bags = normal(9, width), random_bags(9)
    pool = functools.partial(jembed.embedding_bag, bags=bags, implementation=implementation)
    cotangent = normal(bags.num_bags, width, seed=1)
    pooled, backward = jax.vjp(pool, table)
    assert_close(pooled, reference.embedding_bag(table, bags))
    assert_close(backward(cotangent)[0], reference.table_gradient(9, bags, cotangent))


@pytest.mark.parametrize("offsets_dtype", [np.int32, np.int64])
@pytest.mark.parametrize("ids_dtype", [np.int32, np.int64])
def test_any_mix_of_index_dtypes(implementation, x64, ids_dtype, offsets_dtype):
    table, given = normal(11, 4), random_bags(11)
    bags = Bags(given.ids.astype(ids_dtype), given.offsets.astype(offsets_dtype))
    assert (bags.ids.dtype, bags.offsets.dtype) == (ids_dtype, offsets_dtype)

    def pool(table, bags):
        return jembed.embedding_bag(table, bags, mode="mean", implementation=implementation)

    assert_close(jax.jit(pool)(table, bags), reference.embedding_bag(table, given, "mean"))
    gradient = jax.jit(jembed.grad(lambda t, b: pool(t, b).sum()))(table, bags)
    expected = jax.grad(lambda t: reference.dense_embedding_bag(t, given, "mean").sum())(table)
    assert_close(gradient.to_dense(), expected)


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int16, np.uint16, np.uint32, np.uint64])
def test_narrow_and_unsigned_ids(implementation, dtype):
    table, ids = normal(300, 2), np.array([[0, 127], [5, 5]], dtype)
    look_up = functools.partial(jembed.embedding, implementation=implementation)
    assert_equal(look_up(table, ids), table[ids])
    assert_equal(jax.jit(look_up)(table, ids), table[ids])


@pytest.mark.parametrize("dtype", [np.uint8, np.uint32])
def test_the_largest_unsigned_number_as_padding(implementation, dtype):
    padding = np.iinfo(dtype).max
    options = {"padding_id": padding, "mode": "mean", "implementation": implementation}
    pool, ids = functools.partial(jembed.embedding_bag, **options), np.array([[3, padding]], dtype)
    assert_equal(pool(W, ids), [[8]])
    assert_equal(jax.jit(pool)(W, ids), [[8]])


@pytest.mark.parametrize("shape", [(), (5,), (2, 3, 2), (0,), (3, 0)])
def test_embedding_keeps_the_shape_of_the_ids(implementation, shape):
    table, ids = normal(7, 3), np.random.default_rng(0).integers(0, 7, shape)
    assert_equal(jembed.embedding(table, ids, implementation=implementation), table[ids])


@pytest.mark.parametrize("result_dtype", DTYPES)
@pytest.mark.parametrize("dtype", DTYPES)
def test_embedding_gives_the_bits_of_a_cast(implementation, dtype, result_dtype):
    table = np.array([[-0.0, np.inf, 1.00390625, 3e-6], [0.1, -7e4, 65519, 1e-3]], np.float32)
    with np.errstate(over="ignore"):
        table = table.astype(dtype)
        expected = table[[1, 0]].astype(np.float32).astype(result_dtype)
    rows = jembed.embedding(table, [1, 0], dtype=result_dtype, implementation=implementation)
    assert np.asarray(rows).tobytes() == expected.tobytes()


def test_arrays_of_bags_with_weights(implementation):
    table, ids = normal(7, 3), np.random.default_rng(0).integers(-1, 7, (2, 3, 4))
    weights = normal(2, 3, 4)
    pooled = jembed.embedding_bag(
        table, ids, weights=weights, padding_id=-1, implementation=implementation
    )
    assert_close(pooled, (f64(table)[ids] * (weights * (ids >= 0))[..., None]).sum(axis=2))


@pytest.mark.parametrize("mode", MODES)
def test_nothing_to_look_up(implementation, mode):
    pool = functools.partial(jembed.embedding_bag, W, mode=mode, implementation=implementation)
    assert_equal(pool(Bags.from_lists([[], []])), [[0], [0]])
    assert_equal(pool(Bags.from_lists([[], []], capacity=3)), [[0], [0]])
    assert pool(Bags.from_lists([])).shape == (0, 1)
    assert_equal(pool(np.zeros((2, 0), int)), [[0], [0]])


@pytest.mark.parametrize("mode", MODES)
def test_what_is_left_out_cannot_spread_a_nan(implementation, mode):
    table = np.array([[np.nan], [2], [np.inf]], np.float32)
    bags = Bags([0, 1, -1, 2], [0, 3], [np.nan, 1, np.inf, np.nan])
    options = {"mode": mode, "padding_id": 0, "out_of_range": "skip"}

    def loss(table, weights):
        weighted = Bags(bags.ids, bags.offsets, weights)
        return jembed.embedding_bag(table, weighted, **options, implementation=implementation).sum()

    value, (by_table, by_weights) = jax.value_and_grad(loss, (0, 1))(table, bags.weights)
    assert value == 2
    assert_equal(by_table, [[0], [1], [0]])
    assert_equal(np.asarray(by_weights)[[0, 2, 3]], [0, 0, 0])


def test_max_of_negative_infinite_and_nan_rows(implementation):
    table = np.array([[-3, -np.inf, 1], [-2, -np.inf, np.nan], [-5, -np.inf, 2]], np.float32)
    pooled = jembed.embedding_bag(table, [[0, 1, 2]], mode="max", implementation=implementation)
    assert_equal(pooled, [[-2, -np.inf, np.nan]])


def test_a_tie_under_max_goes_to_the_first_id(implementation):
    def loss(table):
        options = {"mode": "max", "implementation": implementation}
        return jembed.embedding_bag(table, [[2, 0, 2]], **options).sum()

    assert_equal(jax.grad(loss)(jnp.ones((3, 1))), [[0], [0], [1]])


@pytest.mark.parametrize("mode", ["mean", "sqrtn"])
def test_weights_that_add_up_to_zero(implementation, mode):
    def loss(weights):
        bags = Bags([0, 1], [0, 2], weights)
        return jembed.embedding_bag(W, bags, mode=mode, implementation=implementation).sum()

    value, gradient = jax.value_and_grad(loss)(jnp.zeros(2))
    assert value == 0
    assert np.isfinite(gradient).all()


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_16_bit_rows_are_summed_in_float32(implementation, dtype):
    ids = np.zeros((1, 4096), int)
    pool = functools.partial(jembed.embedding_bag, implementation=implementation)
    assert pool(jnp.ones((1, 1), dtype), ids)[0, 0] == 4096
    assert pool(jnp.full((1, 1), 512, dtype), ids, mode="mean")[0, 0] == 512


@pytest.mark.parametrize("shape", [(9,), (9, 4), (9, 2, 3)])
def test_segment_sum(implementation, shape):
    rows, offsets = normal(*shape), np.array([0, 3, 3, 7])
    sum_up = functools.partial(jembed.segment_sum, implementation=implementation)
    expected = [f64(rows)[a:b].sum(axis=0) for a, b in [(0, 3), (3, 3), (3, 7)]]
    assert_close(jax.jit(sum_up)(rows, offsets=offsets), np.stack(expected))

    cotangent = normal(3, *shape[1:], seed=1)
    gradient = jembed.grad(lambda r: (sum_up(r, offsets=offsets) * cotangent).sum())(rows)
    assert isinstance(gradient, jax.Array)
    assert_close(gradient, np.concatenate([cotangent[[0, 0, 0, 2, 2, 2, 2]], 0 * rows[:2]]))


def test_float64_runs_on_xla_and_says_so(x64):
    table, bags = normal(5, 3, dtype=np.float64), random_bags(5, weighted=True)
    with pytest.warns(jembed.PerformanceWarning, match="float64"):
        pooled = jembed.embedding_bag(table, bags)
    np.testing.assert_allclose(pooled, reference.embedding_bag(table, bags), rtol=1e-14)
    with pytest.raises(ValueError, match=r"'pallas' cannot run.*float64"):
        jembed.embedding_bag(table, bags, implementation="pallas")


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: jembed.embedding(W, [0.0]), TypeError, "ids must be integers"),
        (lambda: jembed.embedding(W, [True]), TypeError, "ids must be integers"),
        (lambda: jembed.embedding(W[:, 0], [0]), ValueError, r"must be \[rows, features\]"),
        (lambda: jembed.embedding(W.astype(int), [0]), TypeError, "must hold floats"),
        (lambda: jembed.embedding(W, [0], dtype=int), TypeError, "must be a float type"),
        (lambda: jembed.embedding(W, [0], padding_id=0.5), TypeError, "padding_id must be"),
        (lambda: jembed.embedding(W, [0], out_of_range="clip"), ValueError, "'warn', 'skip'"),
        (lambda: jembed.embedding(W, [0], implementation="cuda"), ValueError, "'native', 'pallas'"),
        (lambda: jembed.embedding(W[:0], [0], out_of_range="skip"), ValueError, "has no rows"),
        (lambda: jembed.embedding_bag(W, [[0]], mode="avg"), ValueError, "'sum', 'mean'"),
        (lambda: jembed.embedding_bag(W, [0, 1]), ValueError, r"Bags\(ids, offsets\)"),
        (lambda: jembed.embedding_bag(W, [[0], [1, 2]]), ValueError, "Bags.from_lists"),
        (lambda: jembed.embedding_bag(W, [[0]], weights=[1.0]), ValueError, "one weight for each"),
        (lambda: jembed.embedding_bag(W, Bags([0], [0, 1]), weights=[1]), ValueError, "the Bags"),
        (lambda: jembed.segment_sum(W, offsets=[0, 5]), ValueError, r"offsets\[1\] is 5"),
    ],
)
def test_wrong_arguments_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call()


@functools.cache
def _pool_and_gradient(implementation, mode):
    def pool(table, bags):
        options = {"padding_id": 2, "out_of_range": "skip", "implementation": implementation}
        return jembed.embedding_bag(table, bags, mode=mode, **options)

    return jax.jit(lambda t, b: (pool(t, b), jembed.grad(lambda t: pool(t, b).sum())(t).to_dense()))


@pytest.mark.parametrize("mode", MODES)
def test_any_ids_and_offsets(implementation, mode):
    table = normal(6, 3)
    extremes = st.sampled_from([-(2**31), 2**31 - 1, 2**30])

    @given(
        st.lists(st.integers(-2, 8) | extremes, min_size=12, max_size=12),
        st.lists(st.integers(0, 12), min_size=4, max_size=4).map(sorted),
        st.none() | st.tuples(st.integers(0, 4), st.integers(-3, 15) | extremes),
    )
    def check(ids, ends, damage):
        offsets = np.array([0, *ends])
        if damage:
            offsets[damage[0]] = damage[1]
        good = [0]
        for offset in offsets[1:] if offsets[0] == 0 else ():
            if not good[-1] <= offset <= 12:
                break
            good.append(offset)
        safe = Bags(ids, good + good[-1:] * (5 - len(good)))
        pooled, gradient = _pool_and_gradient(implementation, mode)(table, Bags(ids, offsets))
        assert_close(pooled, reference.embedding_bag(table, safe, mode, padding_id=2))
        # The pooled values are homogeneous of degree 1 in the table.
        assert_close((f64(gradient) * table).sum(axis=0), f64(pooled).sum(axis=0), slack=3)
        used = {ids[p] for positions in reference.members(safe, 6, 2) for p in positions}
        assert set(np.flatnonzero(f64(gradient).any(axis=1))) <= used

    check()
