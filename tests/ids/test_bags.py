import functools
import hashlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jembed
from jembed import Bags

from support import W, assert_equal

LISTS = [[1, 2], [], [3]]
ragged = st.lists(st.lists(st.integers(0, 9), max_size=4), max_size=5)


def as_lists(bags, field="ids"):
    values, offsets = np.asarray(getattr(bags, field)), np.asarray(bags.offsets)
    return [values[offsets[b] : offsets[b + 1]].tolist() for b in range(bags.num_bags)]


@given(ragged, st.integers(0, 3))
def test_the_constructors_agree(lists, spare):
    flat, lengths = [i for ids in lists for i in ids], [len(ids) for ids in lists]
    weights = [[i / 2 for i in ids] for ids in lists]
    padded = np.array([[-1] * (4 - len(ids)) + ids for ids in lists], int).reshape(-1, 4)
    capacity = len(flat) + spare
    for bags, expected_capacity in [
        (Bags.from_lists(lists, weights, capacity), capacity),
        (Bags.from_lists(map(np.array, lists), map(np.array, weights)), len(flat)),
        (Bags.from_lengths(flat, lengths, np.array(flat) / 2, capacity), capacity),
        (Bags.from_padded(padded, weights=padded / 2), padded.size),
        (Bags.from_lists(lists, weights, 500).round_capacity(), 64),
    ]:
        assert (as_lists(bags), as_lists(bags, "weights")) == (lists, weights)
        assert (bags.capacity, list(bags.lengths)) == (expected_capacity, lengths)
        assert all(isinstance(leaf, np.ndarray) for leaf in jax.tree.leaves(bags))
        assert [leaf.dtype for leaf in jax.tree.leaves(bags)] == [np.int32, np.int32, np.float32]


def test_constructors_under_jit():
    padded = jnp.array([[1, 7, 2], [7, 7, 7], [7, 3, 7]], jnp.uint8)
    bags = jax.jit(lambda ids: Bags.from_padded(ids, 7, weights=2.0 * ids.astype(float)))(padded)
    assert (as_lists(bags), as_lists(bags, "weights")) == (LISTS, [[2, 4], [], [6]])
    from_lengths = jax.jit(functools.partial(Bags.from_lengths, capacity=5))
    assert as_lists(from_lengths(jnp.array([1, 2, 3]), jnp.array([2, 0, 1]))) == LISTS


def test_padding_need_not_fit_in_int32():
    padded = np.array([[1, 2], [2**64 - 1, 3]], np.uint64)
    assert as_lists(Bags.from_padded(padded, 2**64 - 1)) == [[1, 2], [3]]
    assert as_lists(Bags.from_padded(np.array([[255]], np.uint8))) == [[255]]


def test_a_stream_has_few_capacities():
    sizes = range(0, 3000, 7)
    capacities = [Bags.from_lists([[0] * size]).round_capacity().capacity for size in sizes]
    assert set(capacities) == {64, 128, 256, 512, 1024, 2048, 4096}


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: Bags([[1]], [0, 1]), ValueError, "from_padded"),
        (lambda: Bags([1], []), ValueError, "one entry more"),
        (lambda: Bags([1], [0.0, 1.0]), TypeError, "offsets must be integers"),
        (lambda: Bags([1], [0, 1], [1.0, 2.0]), ValueError, "one weight for each id"),
        (lambda: Bags(np.ma.array([1], mask=True), [0, 1]), ValueError, "masked"),
        (lambda: Bags.from_lists([1, 2]), TypeError, "list of lists"),
        (lambda: Bags.from_lists([["a"]]), TypeError, "ids must be integers"),
        (lambda: Bags.from_lists([[1, None]]), TypeError, "ids must be integers"),
        (lambda: Bags.from_lists(LISTS, capacity=2), ValueError, "capacity is 2, but .* 3 ids"),
        (lambda: Bags.from_lists(LISTS, [[1], [1], [1]]), ValueError, "bag 0 has 2 ids but 1"),
        (lambda: Bags.from_lengths([1], [2, -1]), ValueError, r"lengths\[1\] is -1"),
        (lambda: Bags.from_lengths([1], [1, 1], capacity=9), ValueError, "add up to 2"),
        (lambda: Bags([1], [0, 3]).with_capacity(8), ValueError, "past the end"),
        (lambda: Bags.from_padded([1, 2]), ValueError, "one row for each bag"),
    ],
)
def test_mistakes_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call()


class TestArrow:
    @pytest.fixture(autouse=True)
    def _pyarrow(self):
        self.pa = pytest.importorskip("pyarrow")

    @pytest.mark.parametrize("kind", ["list_", "large_list", "list_view"])
    def test_sliced_chunked_and_null(self, kind):
        pa = self.pa
        rows = st.lists(st.none() | st.lists(st.none() | st.integers(0, 9), max_size=3), max_size=6)

        @given(
            rows, st.integers(0, 6), st.integers(0, 6), st.sampled_from([pa.uint8(), pa.int64()])
        )
        def check(rows, start, cut, dtype):
            whole = pa.array(rows, getattr(pa, kind)(dtype))
            expected = [[i for i in row or () if i is not None] for row in rows[start:]]
            for column in (whole[start:], pa.chunked_array([whole[:cut], whole[cut:]])[start:]):
                bags = Bags.from_arrow(column, 20, weights=column)
                assert as_lists(bags) == as_lists(bags, "weights") == expected
                assert bags.capacity == 20

        check()

    def test_other_layouts(self):
        pa = self.pa
        hiding = pa.ListArray.from_arrays(
            [0, 2, 4, 5], [1, 2, 8, 9, 3], mask=pa.array([False, True, False])
        )
        assert as_lists(Bags.from_arrow(hiding)) == LISTS
        fixed = pa.array([[0, 0], [1, 2], None, [3, None]], pa.list_(pa.int16(), 2))
        assert as_lists(Bags.from_arrow(fixed[1:])) == LISTS
        coded = pa.ListArray.from_arrays([0, 2, 2, 3], pa.array([1, 2, 3]).dictionary_encode())
        assert as_lists(Bags.from_arrow(coded)) == LISTS
        assert as_lists(Bags.from_arrow(pa.array([4, None]))) == [[4], []]
        assert as_lists(Bags.from_arrow(pa.array([[], [None]]))) == [[], []]
        assert as_lists(Bags.from_arrow(pa.chunked_array([], pa.list_(pa.int32())))) == []

    def test_mistakes_are_named(self):
        pa = self.pa
        with pytest.raises(ValueError, match="does not fit in int32"):
            Bags.from_arrow(pa.array([[2**32 + 1, None]]))
        with pytest.raises(TypeError, match="hash_ids"):
            Bags.from_arrow(pa.array([["a"]]))
        with pytest.raises(TypeError, match="one Arrow column, not a Table"):
            Bags.from_arrow(pa.table({"ids": [[1]]}))
        with pytest.raises(ValueError, match="null in the weights"):
            Bags.from_arrow(pa.array([[1]]), weights=pa.array([[None]], pa.list_(pa.float32())))


def test_sequences(implementation):
    bags = Bags.from_lists([[3, 0, 1], [], [2]], [[1, 1, 3], [], [1]], capacity=6)

    def sequences(table, bags, length, keep=None):
        rows = jembed.embedding(table, bags, implementation=implementation)
        assert rows.shape == (6, 1)
        padded, mask = jembed.pad_sequences(
            rows, bags, length, keep=keep, implementation=implementation
        )
        return padded[..., 0], mask

    compiled = jax.jit(sequences, static_argnums=(2, 3))
    for call in (sequences, compiled):
        padded, mask = call(W, bags, 4)
        assert_equal(padded, [[8, 1, 6, 0], [0] * 4, [4, 0, 0, 0]])
        assert_equal(mask, np.asarray(padded) != 0)
        assert_equal(call(W, bags, 2, "last")[0], [[1, 6], [0, 0], [4, 0]])
    grad = jembed.grad(lambda table: compiled(table, bags, 2, "first")[0].sum())(W)
    assert_equal(grad.to_dense()[:, 0], [1, 0, 1, 1])
    with pytest.raises(ValueError, match="bag 0 has 3 ids, but max_length is 2"):
        sequences(W, bags, 2)
    with pytest.raises(jax.errors.JaxRuntimeError, match="bag 0 has 3 ids, but max_length is 2"):
        jax.block_until_ready(compiled(W, bags, 2))


def test_the_hash_is_splitmix64_for_ever():
    rows = 2**31 - 1
    # SplitMix64's well-known first outputs from the state 0.
    for seed, output in enumerate([0xE220A8397B1DCDAF, 0x6E789E6AA1B965F4, 0x06C45D188009454F]):
        assert jembed.hash_ids(0, rows, seed=seed) == output % rows
    digest = int.from_bytes(hashlib.blake2b("né".encode(), digest_size=8).digest(), "little")
    assert jembed.hash_ids("né", rows) == jembed.hash_ids(digest, rows)


def test_equal_keys_hash_alike_in_any_container():
    hashed = functools.partial(jembed.hash_ids, num_embeddings=10**9)
    expected = hashed(np.array([-1, 2**62 + 1, 7]))
    assert (expected.dtype, len(set(expected))) == (np.int32, 3)
    assert_equal(hashed([2**64 - 1, 2**62 + 1, 7]), expected)
    assert_equal(hashed(np.array([2**64 - 1, 2**62 + 1, 7], np.uint64)), expected)
    assert_equal(hashed(np.array([[-1], [7]], np.int8)), expected[[[0], [2]]])
    assert hashed([2**62])[0] != expected[1]
    assert_equal(hashed(np.array(["ab", "7"])), hashed([b"ab", "7"]))
    assert hashed([7, "7"])[0] == expected[2] != hashed("7")
    assert hashed([]).shape == (0,)
    for keys in ([1.0], [None], np.array([1, np.nan])):
        with pytest.raises(TypeError, match="neither an integer nor a string"):
            hashed(keys)


def test_the_hash_spreads_regular_keys():
    counts = np.bincount(jembed.hash_ids(np.arange(64_000) << 32, 64))
    assert 850 < counts.min() <= counts.max() < 1150
