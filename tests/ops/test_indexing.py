import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jembed
from jembed import SparseGrad

from support import (
    W,
    assert_close,
    assert_equal,
    assert_trees_close,
    kernel_calls,
    normal,
    on_cpu_only,
)

IDS = np.array([2, 0, 2, 2])
LAYOUTS = [((5,), 0), ((5, 3), 0), ((4, 2, 3), 0), ((2, 4, 3), 1), ((2, 5), -1)]


@pytest.mark.parametrize(("shape", "axis"), LAYOUTS)
def test_index_select(implementation, shape, axis):
    x = normal(*shape)
    select = functools.partial(jembed.index_select, axis=axis, implementation=implementation)
    assert_equal(select(x, IDS.reshape(2, 2)), np.take(x, IDS.reshape(2, 2), axis))
    assert select(x, IDS[:0]).shape == np.take(x, IDS[:0], axis).shape
    grad = jax.jit(jembed.grad(lambda x, ids: jnp.sin(select(x, ids)).sum()))(x, IDS)
    assert isinstance(grad, SparseGrad)
    assert_close(grad.to_dense(), jax.grad(lambda x: jnp.sin(jnp.take(x, IDS, axis)).sum())(x))


@pytest.mark.parametrize(("shape", "axis"), LAYOUTS)
def test_index_add(implementation, shape, axis):
    x, at = normal(*shape), (slice(None),) * (axis % len(shape)) + (IDS,)
    rows = normal(*x[at].shape, seed=1)

    def derivatives(add):
        grads = jax.grad(lambda *inputs: jnp.sin(add(*inputs)).sum(), (0, 1))(x, rows)
        return grads, jax.jvp(add, (x, rows), (x, -rows)), jax.vmap(add, (None, 0))(x, rows[None])

    ours = lambda x, rows: jembed.index_add(x, IDS, rows, axis=axis, implementation=implementation)
    theirs = lambda x, rows: jnp.asarray(x).at[at].add(rows)
    assert_trees_close(*(jax.jit(functools.partial(derivatives, add))() for add in (ours, theirs)))


def test_index_add_rounds_once_and_keeps_infinities(implementation):
    x = jnp.array([[24], [jnp.inf]], jnp.bfloat16)
    ids, rows = np.append(np.zeros(1000, int), 1), jnp.ones((1001, 1))
    added = jembed.index_add(x, ids, rows, implementation=implementation)
    assert added.dtype == jnp.bfloat16
    assert_equal(added, [[1024], [np.inf]])


@pytest.mark.parametrize("dtype", [np.int32, np.uint8, np.complex64])
def test_arrays_that_hold_no_floats(dtype):
    x = np.array([[2**24 + 1], [3], [4]]).astype(dtype)
    np.testing.assert_array_equal(jembed.index_select(x, IDS), x[IDS])
    expected = x.copy()
    np.add.at(expected, IDS, x[IDS])
    np.testing.assert_array_equal(jembed.index_add(x, IDS, x[IDS]), expected)


def test_bad_ids_select_zeros_and_add_nothing(implementation):
    x, ids, options = (
        np.array([[1.0, 2], [3, 4]], np.float32),
        np.array([2, -1, 1]),
        {"axis": 1, "implementation": implementation},
    )
    message = r"axis 1 of x has 2 rows, but ids\[0\] is 2"
    with pytest.raises(IndexError, match=message):
        jembed.index_select(x, ids, **options)
    with pytest.warns(jembed.BadIdWarning, match=message):
        assert_equal(
            jax.jit(lambda i: jembed.index_select(x, i, **options))(ids), [[0, 0, 2], [0, 0, 4]]
        )
    with pytest.warns(jembed.BadIdWarning, match=message):
        add = jax.jit(lambda i: jembed.index_add(x, i, jnp.ones((2, 3)), **options))
        assert_equal(add(ids), [[1, 3], [3, 5]])


TABLES = [normal(5, 3), normal(3, 2, 2, dtype=jnp.bfloat16), normal(9), normal(4, 7), np.arange(3)]


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_batch_index_select(implementation, x64, dtype):
    ids = [np.array(each, dtype) for each in ([4, 4, 0], [[1], [2]], [8], [], [2])]
    select = functools.partial(jembed.batch_index_select, implementation=implementation)
    for results in (select(TABLES, ids), jax.jit(select)(TABLES, ids)):
        for result, table, own in zip(results, TABLES, ids, strict=True):
            assert result.dtype == table.dtype
            assert_equal(result, table[own])

    def loss(select, tables):
        return sum(jnp.sin(rows.astype(jnp.float32)).sum() for rows in select(tables, ids[:3]))

    grads = jembed.grad(functools.partial(loss, select))(TABLES[:3])
    assert all(isinstance(grad, SparseGrad) for grad in grads)
    dense_select = lambda tables, ids: [t[i] for t, i in zip(tables, ids, strict=True)]
    expected = jax.grad(functools.partial(loss, dense_select))(list(map(jnp.asarray, TABLES[:3])))
    assert_trees_close(grads, expected)
    mapped = jax.vmap(lambda own: select(TABLES[:2], [own, ids[1]]))(ids[0])
    assert_equal(mapped[0], TABLES[0][ids[0]])
    assert_equal(mapped[1], np.stack([TABLES[1][ids[1]]] * 3))


def test_batch_index_select_names_the_table_of_a_bad_id(implementation):
    select = functools.partial(jembed.batch_index_select, [W, W[:2]], implementation=implementation)
    message, ids = r"tables\[1\] has 2 rows, but ids\[1\] is 3", [np.array([3]), np.array([1, 3])]
    with pytest.raises(IndexError, match=message):
        select(ids)
    with pytest.warns(jembed.BadIdWarning, match=message):
        assert_equal(jax.jit(select)(ids)[1], [[2], [0]])
    with pytest.raises(ValueError, match="2 tables but 1 arrays"):
        select(ids[:1])


@on_cpu_only
def test_batch_index_select_is_one_call():
    assert kernel_calls(jax.jit(jembed.batch_index_select).lower(TABLES[:4] * 5, [IDS] * 20)) == 1


ARRAYS = [
    (np.array([[3, -1, 3], [2**31 - 1, -1, 0]], np.int32), None),
    (np.array([1.5, np.nan, -np.inf, 1.5, np.nan], np.float32), None),
    (np.array([True, True]), None),
    (np.array(7, np.uint8), None),
    (np.zeros(0, np.int32), None),
    (np.array([[1, 2], [0, 5], [1, 2], [1, 1]], np.int32), 0),
    (np.array([[[2, 1, 2]], [[0, 4, 0]]], np.int32), -1),
]


@pytest.mark.parametrize(("x", "axis"), ARRAYS)
def test_unique_is_numpy_s(x, axis):
    names = ("return_index", "return_inverse", "return_counts")
    for flags in itertools.product([False, True], repeat=3):
        options = dict(zip(names, flags, strict=True), axis=axis)
        ours, theirs = jembed.unique(x, **options), np.unique(x, **options)
        for a, b in zip(*map(jax.tree.leaves, (ours, theirs)), strict=True):
            assert_equal(a, b.reshape(a.shape) if axis is not None else b)

    values, index, inverse, counts = np.unique(x, True, True, True, axis)
    found = len(counts)
    padded = functools.partial(
        jembed.unique,
        size=found + 2,
        fill_value=1,
        axis=axis,
        return_size=True,
        **dict.fromkeys(names, True),
    )
    for ours in (padded(x), jax.jit(padded)(x)):
        assert ours[0].dtype == x.dtype
        kept, filled = np.split(np.asarray(ours[0]), [found], axis or 0)
        assert_equal(kept, values)
        assert (filled == 1).all()
        assert filled.shape[axis or 0] == 2
        assert_equal(ours[1][:found], index)
        assert_equal(ours[2], inverse.reshape(x.shape if axis is None else -1))
        assert_equal(ours[3], [*counts, 0, 0])
        assert ours[4] == found


def test_the_caller_can_tell_how_many_values_there_are():
    values, found = jax.jit(functools.partial(jembed.unique, size=3, return_size=True))(
        np.array([3, 1, 3])
    )
    assert_equal(values[:found], [1, 3])
    assert_equal(values, jnp.unique(jnp.array([3, 1, 3]), size=3))


@pytest.mark.parametrize("result", range(5))
def test_a_size_that_is_too_small_is_reported_whichever_result_is_used(result):
    def one(x, **options):
        flags = dict.fromkeys(
            ("return_index", "return_inverse", "return_counts", "return_size"), True
        )
        return jembed.unique(x, size=2, **flags, **options)[result]

    x, expected = np.array([5, 3, 1, 3]), ([1, 3], [2, 1], [2, 1, 0, 1], [1, 2], 3)[result]
    with pytest.raises(ValueError, match="found 3 distinct values, but size is 2"):
        one(x)
    warning = functools.partial(one, on_overflow="warn")
    with pytest.warns(RuntimeWarning, match="more than size=2"):
        assert_equal(jax.jit(warning)(x), expected)
    with pytest.warns(RuntimeWarning, match="more than size=2"):
        assert_equal(jax.vmap(warning)(np.stack([0 * x, x]))[1], expected)
    with pytest.raises(jax.errors.JaxRuntimeError, match="found 3 distinct values"):
        jax.jit(one)(x).block_until_ready()
    assert_equal(one(x, on_overflow="skip"), expected)


def test_unique_under_jit_needs_a_size():
    with pytest.raises(ValueError, match="static size"):
        jax.jit(jembed.unique)(IDS)
