"""A request of a new size compiles nothing, since each program would stay in memory."""

import sys

import jax
import numpy as np
import pytest
from flax import nnx

import jembed
from benchmarks import request_sizes
from jembed import Bags, Keys, Placement, Table
from jembed.sharding import RowWise

import reference
from meshes import needs_8_devices
from support import assert_close, assert_equal, f64, normal

ROWS, WIDTH = 50, 4
FIRST = normal(ROWS, WIDTH)
DRAM = Placement(memory=jembed.Offload("dram", cache_rows=8))


@pytest.fixture
def compilations():
    def note(event, *_, **__):
        if event.endswith("backend_compile_duration"):
            seen.append(event)

    seen = []
    jax.monitoring.register_event_duration_secs_listener(note)
    jax.jit(lambda: 0)()
    assert seen  # The event still has that name.
    yield seen
    jax.monitoring.unregister_event_duration_listener(note)


def assert_compiles_only_once(compilations, request):
    """All of these round up to the same size."""
    request(33)
    compilations.clear()
    for size in (34, 47, 63):
        request(size)
    assert not compilations


def table_of(kind, module=jembed.EmbeddingBag):
    """Returns the keys of its rows too."""
    if "virtual" in kind:
        table, keys = module(None, WIDTH, placement=DRAM, rngs=nnx.Rngs(0)), np.arange(ROWS) << 40
        table.write(keys, FIRST)
    else:
        placement, keys = DRAM if kind == "offloaded" else None, np.arange(ROWS)
        if kind == "sharded":
            placement = Placement(jax.make_mesh((2,), ("x",)), sharding=RowWise("x"))
        table = module(ROWS, WIDTH, embedding_init=FIRST, placement=placement, rngs=nnx.Rngs(0))
    return jembed.for_serving(table) if "frozen" in kind else table, keys


def some_ids(*shape):
    return np.random.default_rng(shape).integers(ROWS, size=shape)


KINDS = ["plain", "frozen virtual", "offloaded", "virtual"]
KINDS += [pytest.param("sharded", marks=needs_8_devices)]


@pytest.mark.parametrize("kind", KINDS)
def test_rows_by_key(compilations, kind):
    table, keys = table_of(kind)

    def request(size):
        ids = some_ids(size)
        if "frozen" not in kind:
            table.write(keys[ids], FIRST[ids])
        rows = table.read(keys[ids, None])
        assert isinstance(rows, jax.Array)
        assert_equal(rows, FIRST[ids, None])
        assert table.contains(np.append(keys[ids], -1)).tolist() == [True] * size + [False]

    assert_compiles_only_once(compilations, request)


@pytest.mark.parametrize("kind", KINDS)
def test_top_k(compilations, kind):
    table, keys = table_of(kind)

    def request(size):
        queries, ids = normal(size // 8 + 1, WIDTH), np.unique(some_ids(size))
        unwanted = np.resize(ids, size)
        lists = [keys[unwanted], *[[]] * (len(queries) - 1)]
        exclude = (Keys if "virtual" in kind else Bags).from_lists(lists)
        scores, found = table.top_k(queries, 3, exclude=exclude)
        expected = f64(queries) @ f64(FIRST).T
        expected[0, ids] = -np.inf
        assert_close(scores, -np.sort(-expected)[:, :3])
        assert_equal(found, keys[np.argsort(-expected)[:, :3]])

    assert_compiles_only_once(compilations, request)


@pytest.mark.parametrize("kind", ["frozen virtual", pytest.param("sharded", marks=needs_8_devices)])
def test_a_bound_lookup(compilations, kind):
    (bags, keys), (each, _) = table_of(kind), table_of(kind, jembed.Embed)
    pool, look_up = jembed.bind_lookup(bags), jembed.bind_lookup(each)
    ragged, plain = (Keys, Keys) if "virtual" in kind else (Bags, np.asarray)

    def request(size):
        ids, lengths, weights = some_ids(size), [size - 9, 0, *[1] * (size % 9)], normal(size)
        expected = reference.embedding_bag(FIRST, Bags.from_lengths(ids, lengths, weights), "sum")
        assert_close(pool(ragged.from_lengths(keys[ids], lengths, weights)), expected)
        pairs, weights = some_ids(size // 2, 1, 2), normal(size // 2, 1, 2)
        expected = (f64(FIRST)[pairs] * f64(weights)[..., None]).sum(axis=2)
        assert_close(pool(plain(keys[pairs]), weights), expected)
        assert_equal(look_up(plain(keys[pairs])), FIRST[pairs])

    assert_compiles_only_once(compilations, request)


@pytest.mark.parametrize("concat", [False, True])
def test_a_bound_collection(compilations, concat):
    tables = {
        "keyed": Table(None, WIDTH, placement=DRAM),
        "mean": Table(ROWS, WIDTH, mode="mean", embedding_init=FIRST),
        "one": Table(ROWS, WIDTH, embedding_init=FIRST),
        "each": Table(ROWS, WIDTH, mode=None, embedding_init=FIRST),
    }
    collection = jembed.EmbeddingCollection(tables, rngs=nnx.Rngs(0))
    collection.tables["keyed"].write(np.arange(ROWS) << 40, FIRST)
    look_up = jembed.bind_lookup(jembed.for_serving(collection))

    def request(size):
        ids, triples = some_ids(size), some_ids(size, 3 if size == 33 else 1)
        features = {"keyed": Keys.from_lengths(ids << 40, [1] * size), "mean": triples}
        found = look_up(features | {"one": ids.tolist(), "each": ids}, concat=concat)
        expected = [FIRST[ids], f64(FIRST)[triples].mean(axis=1), FIRST[ids], FIRST[ids]]
        joined = found if concat else np.concatenate([found[name] for name in tables], axis=1)
        assert_close(joined, np.concatenate(expected, axis=1))

    request(33)
    request(63)
    assert_compiles_only_once(compilations, request)
    with pytest.raises(ValueError, match=r"one batch shape.*\(2,\).*\(3,\)"):
        look_up({"one": np.arange(2), "each": np.arange(3)}, concat=True)


def test_padding_does_not_hide_bad_offsets():
    table = jembed.EmbeddingBag(ROWS, WIDTH, max_norm=9.0, out_of_range="error", rngs=nnx.Rngs(0))
    with pytest.raises(Exception, match=r"offsets\[1\] is 9"):
        jembed.bind_lookup(table)(Bags([1, 2], [0, 9]))


def test_the_best_row_may_be_past_32_bits(monkeypatch):
    """Walking over all such a table's rows would take minutes, so the walk is cut short."""
    init, best = nnx.initializers.zeros, 2**32 + 5
    table = jembed.Embed(2**33, 1, embedding_init=init, placement=DRAM, rngs=nnx.Rngs(0))
    table.write([best], [[1]])
    blocks = [(keys, np.asarray(table.read(keys))) for keys in np.arange(9) + np.c_[[0, 2**32]]]
    monkeypatch.setattr(jembed.offload.OffloadedTable, "iter_rows", lambda *_: iter(blocks))
    assert table.top_k(np.ones((1, 1)), 2)[1].tolist() == [[best, 0]]


@pytest.mark.parametrize("kind", ["frozen virtual", "virtual"])
def test_a_result_that_no_memory_could_hold_is_refused(kind):
    table, keys = table_of(kind)
    with pytest.raises(ValueError, match=r"k is 100,000,000,000, but .* Ask for no more than"):
        table.top_k(normal(2, WIDTH), 10**11)
    assert sorted(table.top_k(normal(WIDTH), 100)[1].tolist()) == [-1] * 50 + keys.tolist()


@pytest.mark.large
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_benchmark_of_request_sizes_runs():
    assert request_sizes.measure("frozen virtual", 20).count(" MB, ") == 3
