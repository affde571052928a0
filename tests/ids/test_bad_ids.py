import functools
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jembed
from jembed import Bags

from support import W, assert_equal


def pool_with(implementation, **options):
    return functools.partial(jembed.embedding_bag, implementation=implementation, **options)


@pytest.mark.parametrize("out_of_range", ["warn", "error"])
@pytest.mark.parametrize("bad", [4, -1, 2**31 - 1])
def test_a_concrete_bad_id_raises_at_once(implementation, out_of_range, bad):
    pool = pool_with(implementation, name="movie", out_of_range=out_of_range)
    message = rf"table 'movie' has 4 rows, but ids\[2\] \(in bag 2\) is {bad:,}"
    with pytest.raises(IndexError, match=message):
        pool(W, Bags([0, 1, bad], [0, 2, 2, 3]))
    with pytest.raises(IndexError, match=message):
        jax.jit(lambda table: pool(table, Bags([0, 1, bad], [0, 2, 2, 3])))(W)
    with pytest.raises(IndexError, match=rf"ids\[1, 0\] is {bad:,}"):
        pool(W, jnp.array([[0], [bad]]))


BAD_OFFSETS = [
    ([0, 1, 0, 3], r"offsets\[2\] is 0, less than offsets\[1\], which is 1", [1, 0, 0]),
    ([0, 1, 2, 4], r"offsets\[3\] is 4, past the end of the 3 ids", [1, 2, 0]),
    ([1, 1, 2, 3], r"offsets\[0\] is 1, not 0", [0, 0, 0]),
    ([0, -1, 2, 3], r"offsets\[1\] is -1, less than", [0, 0, 0]),
]


@pytest.mark.parametrize(("offsets", "message", "expected"), BAD_OFFSETS)
def test_bad_offsets(implementation, offsets, message, expected):
    bags = Bags([0, 1, 2], offsets)
    with pytest.raises(ValueError, match=message):
        pool_with(implementation)(W, bags)
    with pytest.warns(jembed.BadIdWarning, match=message):
        assert_equal(jax.jit(pool_with(implementation))(W, bags)[:, 0], expected)
    assert_equal(pool_with(implementation, out_of_range="skip")(W, bags)[:, 0], expected)


@pytest.mark.parametrize("bad", [99, -1])
def test_a_traced_bad_id(implementation, bad):
    bags, message = Bags([1, bad], [0, 0, 2]), rf"has 4 rows, but ids\[1\] \(in bag 1\) is {bad}"
    with pytest.warns(jembed.BadIdWarning, match=message):
        assert_equal(jax.jit(pool_with(implementation, mode="mean"))(W, bags), [[0], [2]])
    assert_equal(jax.jit(pool_with(implementation, out_of_range="skip"))(W, bags), [[0], [2]])
    strict = jax.jit(pool_with(implementation, out_of_range="error"))
    with pytest.raises(jax.errors.JaxRuntimeError, match=message):
        strict(W, bags).block_until_ready()
    assert_equal(strict(W, Bags([1, 3], [0, 0, 2])), [[0], [10]])


@pytest.mark.parametrize("grad", [jax.grad, jembed.grad])
def test_a_gradient_warns_once_though_it_needs_no_pooled_values(implementation, grad):
    def gradient(table, ids):
        result = grad(lambda t: pool_with(implementation)(t, ids).sum())(table)
        return result if grad is jax.grad else result.to_dense()

    with pytest.warns(jembed.BadIdWarning) as caught:
        assert_equal(jax.jit(gradient)(W, np.array([[1, 99]])), [[0], [1], [0], [0]])
    assert len(caught) == 1


def test_bad_ids_under_vmap_and_scan(implementation):
    ids = jnp.array([[[1, 2]], [[4, 0]]])
    pool = pool_with(implementation)
    with pytest.warns(jembed.BadIdWarning, match="is 4"):
        assert_equal(jax.vmap(pool)(np.stack([W, W]), ids), [[[6]], [[1]]])
    with pytest.warns(jembed.BadIdWarning, match="is 4"):
        assert_equal(jax.lax.map(lambda each: pool(W, each), ids), [[[6]], [[1]]])


def test_a_warning_that_is_made_an_error_fails_the_call(implementation):
    with warnings.catch_warnings():
        warnings.simplefilter("error", jembed.BadIdWarning)
        with pytest.raises(jax.errors.JaxRuntimeError, match="BadIdWarning"):
            jax.jit(pool_with(implementation))(W, np.array([[7]])).block_until_ready()


def test_a_stream_of_bad_ids_does_not_flood_the_log(implementation):
    pool = jax.jit(pool_with(implementation, name=f"stream on {implementation}"))
    for action, expected in [("default", 3), ("always", 30), ("default", 3)]:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter(action)
            jax.block_until_ready([pool(W, np.array([[bad]])) for bad in range(10, 40)])
        assert len(caught) == expected


def test_the_check_has_no_effect_that_would_slow_dispatch(implementation):
    assert not jax.make_jaxpr(pool_with(implementation))(W, np.array([[1]])).effects


def test_a_module_names_its_table():
    with pytest.raises(IndexError, match=r"the table of Embed\(4, 2\) has 4 rows"):
        jembed.Embed(4, 2, rngs=nnx.Rngs(0))([9])
    with pytest.raises(IndexError, match="table 'user' has 4 rows"):
        jembed.EmbeddingBag(4, 2, name="user", rngs=nnx.Rngs(0))([[9]])


TOO_LARGE = 2**32 + 1


@pytest.mark.parametrize(
    "call",
    [
        lambda ids: Bags(ids, [0, 1]),
        lambda ids: Bags.from_lists([ids]),
        lambda ids: Bags.from_lengths(ids, [1]),
        lambda ids: Bags.from_padded([ids]),
        lambda ids: jembed.embedding(W, ids, out_of_range="skip"),
        lambda ids: jembed.embedding_bag(W, [ids]),
        lambda ids: jembed.index_select(W, ids),
        lambda ids: jembed.index_add(W, ids, W[:1]),
        lambda ids: jembed.batch_index_select([W], [ids]),
        lambda ids: jembed.unique(ids),
        lambda ids: jembed.Embed(4, 1, rngs=nnx.Rngs(0)).read(ids),
        lambda ids: jembed.EmbeddingCollection({"a": jembed.Table(4, 1)}, rngs=nnx.Rngs(0)).pack(
            {"a": ids}
        ),
    ],
)
@pytest.mark.parametrize(
    "ids", [[TOO_LARGE], np.array([TOO_LARGE]), np.array([TOO_LARGE], np.uint64), [-TOO_LARGE]]
)
def test_an_id_beyond_int32_is_never_cut(call, ids):
    with pytest.raises(ValueError, match=r"4,294,967,297, which does not fit in u?int32\. Keys"):
        call(ids)


def test_an_id_beyond_int64_is_never_cut(x64):
    for ids in ([2**64 + 1], [2**63 + 1, -1], np.array([2**63 + 1], np.uint64)):
        with pytest.raises(ValueError, match="does not fit in int64"):
            jembed.embedding(W, ids)


def test_traced_wide_ids_do_not_wrap(implementation, x64):
    pool = jax.jit(pool_with(implementation))
    with pytest.warns(jembed.BadIdWarning, match="4,294,967,297"):
        assert_equal(pool(W, np.array([[TOO_LARGE, 3]])), [[8]])
    with pytest.warns(jembed.BadIdWarning, match=r"offsets\[1\] is 4,294,967,297"):
        assert_equal(pool(W, Bags([1, 2], [0, TOO_LARGE])), [[0]])
    from_lengths = jax.jit(Bags.from_lengths)
    with pytest.warns(jembed.BadIdWarning, match="past the end"):
        assert_equal(pool(W, from_lengths(np.array([1, 2]), np.array([TOO_LARGE]))), [[0]])
    padded = jax.jit(pool_with(implementation, padding_id=TOO_LARGE))
    assert_equal(padded(W, np.array([[TOO_LARGE, 1]])), [[2]])
    assert_equal(padded(W, np.array([[1]], np.int32)), [[2]])


def test_traced_unsigned_ids_do_not_become_padding(implementation):
    pool = jax.jit(pool_with(implementation, padding_id=-1))
    with pytest.warns(jembed.BadIdWarning):
        assert_equal(pool(W, np.array([[2**32 - 1, 1]], np.uint32)), [[2]])
