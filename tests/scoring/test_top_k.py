import functools

import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import PartitionSpec as P
from small_blocks import small_blocks  # noqa: F401

import jembed
from jembed import Bags, Keys, SplitKeys, sharding

import reference
from meshes import make_mesh, needs_8_devices, put, sharded
from support import assert_close, assert_equal, normal

ROWS, WIDTH, QUERIES, K = 301, 4, 6, 5


def whole_numbers(*shape, seed=0, limit=2):
    """Their products are exact, and many are equal."""
    return np.random.default_rng([seed, *shape]).integers(-limit, limit + 1, shape).astype("f4")


def some_of_the_best(queries, rows, seed=0, ids=None):
    rng, best = np.random.default_rng(seed), reference.top_k(queries, rows, 30, ids=ids)[1]
    return [rng.choice(own, rng.choice([0, 3, 40])).tolist() for own in best]


def assert_same(found, expected):
    assert_equal(found[0], expected[0])
    np.testing.assert_array_equal(found[1], expected[1])


on_both_searches = pytest.mark.parametrize("kernels", [None, "xla"])


@jax.jit(static_argnums=3)
def search(queries, table, exclude, kernels=None):
    return jembed.top_k(queries, table, K, exclude=exclude, padding_id=7, implementation=kernels)


@on_both_searches
@hypothesis.given(hypothesis.strategies.integers(0, 10**6))
def test_it_agrees_with_sorting(kernels, seed):
    rng = np.random.default_rng(seed)
    table = whole_numbers(ROWS, WIDTH, seed=seed, limit=rng.choice([1, 3, 50]))
    table[rng.random(ROWS) < rng.choice([0, 0.2, 0.99]), 1] = np.nan
    table[rng.integers(ROWS, size=rng.choice([0, 4])), 2] = rng.choice([np.inf, -np.inf])
    queries = whole_numbers(QUERIES, WIDTH, seed=seed)
    queries[0], table[7] = 0, 99 * queries[1]
    exclude = some_of_the_best(queries, table, seed)
    found = search(queries, table, Bags.from_lists(exclude, capacity=256), kernels)
    assert_same(found, reference.top_k(queries, table, K, [[*own, 7] for own in exclude]))
    assert (found[0].dtype, found[1].dtype) == (np.float32, np.int32)


def among(queries, rows, bias, include, exclude):
    """The bias is one more column, and all but the candidates are excluded."""
    queries, rows = np.c_[queries, np.ones(len(queries))], np.c_[rows, bias]
    others = [np.setdiff1d(np.arange(len(rows)), own) for own in include]
    return reference.top_k(
        queries, rows, K, [[*a, *b] for a, b in zip(others, exclude, strict=True)]
    )


def candidates(exclude, seed=0, num_rows=ROWS):
    """With repeats, ids that are no rows, and some that are excluded too."""
    rng = np.random.default_rng(seed)
    drawn = [rng.integers(-2, num_rows + 2, rng.choice([0, 2, 25])).tolist() for _ in exclude]
    return [[*own, *own[:5], *seen[:3]] for own, seen in zip(drawn, exclude, strict=True)]


@jax.jit(static_argnums=5)
def search_with_bias(queries, table, bias, include, exclude, kernels=None):
    options = {"include": include, "exclude": exclude, "implementation": kernels}
    return jembed.top_k(queries, table, K, bias=bias, padding_id=7, **options)


@on_both_searches
@hypothesis.given(hypothesis.strategies.integers(0, 10**6))
def test_a_bias_and_candidates_agree_with_sorting(kernels, seed):
    table, queries = whole_numbers(ROWS, WIDTH, seed=seed), whole_numbers(QUERIES, WIDTH, seed=seed)
    bias = whole_numbers(ROWS, seed=seed, limit=6)
    bias[::9], bias[1::9], bias[7] = -np.inf, np.nan, 99
    exclude = some_of_the_best(queries, table, seed)
    include = [own and [*own, 7] for own in candidates(exclude, seed)]
    bags = [Bags.from_lists(each, capacity=256) for each in (include, exclude)]
    unwanted = [[*own, 7] for own in exclude]
    found = search_with_bias(queries, table, bias, *bags)
    assert_same(found, among(queries, table, bias, include, unwanted))
    found = search_with_bias(queries, table, bias, None, bags[1], kernels)
    assert_same(found, among(queries, table, bias, [range(ROWS)] * QUERIES, unwanted))


def test_an_offloaded_table_takes_a_bias_and_candidates():
    rows, queries, bias = whole_numbers(ROWS, WIDTH), whole_numbers(8, WIDTH), whole_numbers(ROWS)
    placement = jembed.Placement(memory=jembed.Offload("dram", cache_rows=8))
    embed = jembed.Embed(ROWS, WIDTH, embedding_init=rows, placement=placement, rngs=nnx.Rngs(0))
    include = candidates(exclude := some_of_the_best(queries, rows))
    find = functools.partial(embed.top_k, queries, K, bias=bias, exclude=Keys.from_lists(exclude))
    assert_same(
        find(include=Keys.from_lists(include)), among(queries, rows, bias, include, exclude)
    )
    assert_same(find(), among(queries, rows, bias, [range(ROWS)] * 8, exclude))
    assert (find(include=Keys.from_lists([[]] * 8))[1] == -1).all()


def test_candidates_may_be_an_array_or_none_at_all():
    embed = jembed.Embed(3, 1, embedding_init=np.array([[1.0], [2], [3]]), rngs=nnx.Rngs(0))
    find = functools.partial(jembed.for_serving(embed).top_k, np.ones((1, 3, 1)), 2)
    assert_equal(find(include=[[[0, 1], [2, 2], [-1, 0]]])[1], [[[1, 0], [2, -1], [0, -1]]])
    bound = jembed.linen.Embed(3, 1).bind({"params": {"embedding": embed.embedding[...]}})
    assert_equal(bound.top_k(np.ones(1), 2, include=[0, 1], bias=np.r_[2.0, 0, 9])[1], [0, 1])
    assert_equal(find(include=Bags.from_lists([[], [], []]))[1], np.full((1, 3, 2), -1))


@needs_8_devices
@pytest.mark.parametrize("has_candidates", [True, pytest.param(False, marks=pytest.mark.large)])
def test_shards_take_a_bias_and_candidates(has_candidates):
    rows, queries, bias = whole_numbers(ROWS, WIDTH), whole_numbers(8, WIDTH), whole_numbers(ROWS)
    exclude, mesh = some_of_the_best(queries, rows), make_mesh(2, 2, explicit=has_candidates)
    include = candidates(exclude) if has_candidates else [range(ROWS)] * 8
    bags = {"exclude": Bags.from_lists(exclude)}
    bags |= {"include": Bags.from_lists(include)} if has_candidates else {}
    with jax.set_mesh(mesh):
        where = {"embedding_init": rows, "placement": sharded(sharding.RowWise("x"))}
        model = jembed.Embed(ROWS, WIDTH, **where, rngs=nnx.Rngs(0))
        batch = sharding.shard_batch((queries, bags), mesh, capacity=128)
        find = lambda model, bias, queries, bags: model.top_k(queries, K, bias=bias, **bags)
        found = jax.jit(find)(model, bias, *batch)
    assert_same(found, among(queries, rows, bias, include, exclude))


@needs_8_devices
@pytest.mark.parametrize("has_candidates", [True, pytest.param(False, marks=pytest.mark.large)])
def test_it_takes_a_shard_inside_shard_map(has_candidates):
    rows, queries, bias = whole_numbers(40, WIDTH), whole_numbers(8, WIDTH), whole_numbers(40)
    include, exclude = np.random.default_rng(0).integers(0, 40, (2, 8, 12), np.int32)
    where = sharded(sharding.Grid("x", "y", contiguous=True))
    batch = P(("x", "y"))

    @jax.shard_map(in_specs=(P("x", "y"), P("x"), batch, batch, batch), out_specs=batch)
    def find(rows, bias, queries, include, exclude):
        return jembed.top_k(
            queries, rows, K, bias=bias, include=include, exclude=exclude, placement=where
        )

    with jax.set_mesh(make_mesh(2, 2)):
        found = jax.jit(find)(rows, bias, queries, include if has_candidates else None, exclude)
    include = include if has_candidates else [range(40)] * 8
    assert_same(found, among(queries, rows, bias, include, exclude))


def test_k_may_be_all_the_rows_of_a_batch_of_any_shape():
    table, queries = normal(9, WIDTH), normal(2, 3, WIDTH)
    exclude = np.tile([[2, -1], [10**6, 2], [0, 8]], (2, 1, 1))
    scores, ids = jembed.top_k(queries, table, 9, exclude=exclude)
    expected = reference.top_k(queries.reshape(6, -1), table, 9, exclude.reshape(6, 2))
    assert_close(scores, expected[0].reshape(2, 3, 9))
    assert_equal(ids, expected[1].reshape(2, 3, 9))
    assert jembed.top_k(queries[:0], table, 2)[1].shape == (0, 3, 2)


def test_tables_and_exclusions_can_be_mapped():
    tables, queries = whole_numbers(2, 20, WIDTH), whole_numbers(2, 3, WIDTH)
    exclude = np.arange(24).reshape(2, 3, 4) % 20
    find = lambda queries, table, exclude: jembed.top_k(queries, table, K, exclude=exclude)
    found = jax.jit(jax.vmap(find))(queries, tables, exclude)
    for own, *arguments in zip(zip(*found, strict=True), queries, tables, exclude, strict=True):
        assert_same(own, reference.top_k(*arguments[:2], K, arguments[2]))


def test_it_can_be_mapped_exported_and_used_in_a_loss():
    table, queries = normal(9, WIDTH), normal(2, WIDTH)
    expected = reference.top_k(queries, table, 1)[1]
    mapped = jax.jit(jax.vmap(lambda query, table: jembed.top_k(query, table, 1), (0, None)))
    assert_equal(jax.export.export(mapped)(queries, table).call(queries, table)[1], expected)

    def loss(table):
        scores, ids = jembed.top_k(queries, table, 1)
        return scores.sum() + jembed.embedding(table, ids).sum()

    gradient = jax.jit(jembed.grad(loss))(table)
    assert_equal(gradient.to_dense()[:, 0], np.bincount(expected[:, 0], minlength=9))


@needs_8_devices
@pytest.mark.parametrize("explicit", [False, True])
def test_the_shards_of_a_stack_give_no_filler_and_no_neighbour(explicit):
    rows, queries = -1 - abs(whole_numbers(ROWS, WIDTH)), 1 + abs(whole_numbers(8, WIDTH))
    exclude = some_of_the_best(queries, rows)
    mesh = make_mesh(4, 2, explicit=explicit)
    with jax.set_mesh(mesh):
        where = {"placement": sharded(sharding.RowWise("x"))}
        tables = {
            "other": jembed.Table(5, WIDTH, embedding_init=np.ones((5, WIDTH)), **where),
            "item": jembed.Table(ROWS, WIDTH, embedding_init=rows, **where),
        }
        model = jembed.EmbeddingCollection(tables, rngs=nnx.Rngs(0))
        batch = sharding.shard_batch((queries, Bags.from_lists(exclude)), mesh, capacity=64)
        find = lambda model, queries, bags: model.tables["item"].top_k(queries, K, exclude=bags)
        found = jax.jit(find)(model, *batch)
    assert_same(found, reference.top_k(queries, rows, K, exclude))


@needs_8_devices
def test_a_plain_array_is_searched_where_it_lies():
    table, queries = whole_numbers(12, WIDTH), whole_numbers(QUERIES, WIDTH)
    found = jembed.top_k(queries, put(table, make_mesh(4), "x"), K)
    assert_same(found, reference.top_k(queries, table, K))


def test_a_virtual_table_and_its_frozen_copy_give_the_same_keys():
    keys = np.random.default_rng(0).integers(-(2**63), 2**63, ROWS)
    keys[:40] = keys[0] + np.arange(40) * 2**27  # These differ in the low half's sign too.
    rows, queries = whole_numbers(ROWS, WIDTH, limit=1), whole_numbers(QUERIES, WIDTH)
    queries[0], rows[1] = 0, 99 * queries[1]
    placement = jembed.Placement(memory=jembed.Offload("dram", cache_rows=8))
    embed = jembed.Embed(None, WIDTH, padding_id=keys[1], placement=placement, rngs=nnx.Rngs(0))
    assert (embed.top_k(queries, K)[0] == -np.inf).all()
    embed.write(keys, rows)
    lists = some_of_the_best(queries, rows, ids=keys)
    exclude = Keys.from_lists([[*own, 12345] for own in lists])
    expected = reference.top_k(queries, rows, K, [[*own, keys[1]] for own in lists], keys)
    served = jembed.for_serving(embed)
    for table in (embed, served):
        found = table.top_k(queries, K, exclude=exclude)
        assert found[1].dtype == np.int64
        assert_same(found, expected)

    include = [[*keys[start::4], 12345] for start in range(QUERIES)]
    others = [[*set(keys) - set(a), *b, keys[1]] for a, b in zip(include, lists, strict=True)]
    for table in (embed, served):
        found = table.top_k(queries, K, include=Keys.from_lists(include), exclude=exclude)
        assert_same(found, reference.top_k(queries, rows, K, others, keys))
        with pytest.raises(TypeError, match=r"virtual.*cannot take a bias"):
            table.top_k(queries, K, bias=np.zeros(ROWS))

    find = jax.jit(lambda model, queries, exclude: model.top_k(queries, K, exclude=exclude))
    assert find(served, queries, SplitKeys.from_keys(exclude))[1] == SplitKeys.from_keys(
        expected[1]
    )
    with pytest.raises(TypeError, match="offloaded, so its top_k runs on the host"):
        find(embed, queries, None)

    # With no tie, the keys are not sorted. The unused rows of the copy would now be the best.
    rows, queries = -abs(normal(ROWS, WIDTH)), abs(normal(QUERIES, WIDTH))
    embed.write(keys, rows)
    expected = reference.top_k(queries, rows, K, [[*own, keys[1]] for own in lists], keys)
    found = jembed.for_serving(embed).top_k(queries, K, exclude=exclude)
    np.testing.assert_array_equal(found[1], expected[1])


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"k": 10}, ValueError, "k is 10, but table 'item' has only 9 rows"),
        ({"k": 0}, ValueError, "k is 0"),
        ({"k": 2.0}, TypeError, "k must be a Python integer"),
        ({"queries": normal(2, 3)}, ValueError, "the rows of table 'item' are 4 wide"),
        ({"queries": np.ones((2, 4), int)}, TypeError, "queries must hold floats"),
        ({"exclude": [1, 2]}, ValueError, r"a row of ids for each query: \[2, length\]"),
        ({"exclude": Bags.from_lists([[1]])}, ValueError, "has 1 bags, but there are 2 queries"),
        ({"exclude": Bags([1, 2], [0, 2, 1])}, ValueError, r"to exclude.*offsets\[2\] is 1"),
        ({"exclude": [[0.5], [1.0]]}, TypeError, "exclude must be integers"),
        ({"include": [1, 2]}, ValueError, "include has the shape"),
        ({"include": Bags([1, 2], [0, 2, 1])}, ValueError, r"to include.*offsets\[2\] is 1"),
        ({"bias": normal(8)}, ValueError, r"bias has the shape \(8,\), but table 'item' has 9"),
        ({"max_norm": 0}, ValueError, "max_norm is 0"),
    ],
)
def test_bad_input_is_refused(change, error, message):
    arguments = {"queries": normal(2, WIDTH), "table": jnp.ones((9, WIDTH)), "k": 2, "name": "item"}
    with pytest.raises(error, match=message):
        jembed.top_k(**arguments | change)


def test_bad_traced_offsets_are_reported():
    exclude = Bags(np.zeros(256, np.int32), np.array([0, 2, 1, 3, 3, 3, 3], np.int32))
    with pytest.warns(jembed.BadIdWarning, match=r"to exclude.*offsets\[2\] is 1"):
        jax.block_until_ready(search(normal(QUERIES, WIDTH), normal(ROWS, WIDTH), exclude))
        jax.effects_barrier()
