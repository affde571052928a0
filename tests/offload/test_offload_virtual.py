"""Tables that take any key."""

import collections

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from offload_models import CACHE_ROWS, FEATURES, batch_of, batches, make, predict, rows_of, train
from offload_support import offload, server  # noqa: F401

import jembed
from jembed import Keys, Offload, Placement

from support import assert_equal, snapshot

SMALL = Offload("dram", cache_rows=CACHE_ROWS)
# Some keys share their lower halves, and some their upper ones.
KEYS = np.concatenate(
    [[-1, 0, 2**63 - 1, -(2**63)], np.arange(1, 100) << 32, -np.arange(2, 100), np.arange(1, 300)]
)


def first_rows(model, keys):
    """Rows are made when their batch is yielded, so without a step they stay as they began."""
    for start in range(0, len(keys), 32):
        next(jembed.prefetch([batch_of([keys[start : start + 32]])], *model))
    return np.asarray(model[0].item.read(keys))


def test_a_virtual_table_trains_as_a_resident_one_with_its_first_rows():
    assert not jax.config.jax_enable_x64
    first = first_rows(make(SMALL, rows=None), KEYS[::-1])[::-1]
    assert len(np.unique(first, axis=0)) == len(KEYS)
    assert abs(first.mean()) < 0.03 and abs(first.var() * FEATURES - 1) < 0.1
    assert (first_rows(make(SMALL, rows=None, seed=1), KEYS[:9]) != first[:9]).all()

    resident, virtual = make(rows=len(KEYS), embedding_init=first), make(SMALL, rows=None)
    numbers = np.arange(len(KEYS))
    assert train(*resident, batches(30, keys=numbers)) == train(*virtual, batches(30, keys=KEYS))
    expected = {int(KEYS[n]): row for n, row in rows_of(resident[0].item).items()}
    seen = {int(k) for b in batches(30, keys=KEYS) for k in b["item"].keys[: b["item"].offsets[-1]]}
    assert rows_of(virtual[0].item) == {key: expected[key] for key in seen}
    assert virtual[0].item.contains(KEYS).tolist() == [key in seen for key in KEYS.tolist()]


@pytest.mark.parametrize("backend", ["dram", "dram_ssd", "ps"])
def test_admission_and_eviction_follow_exact_counts(offload, backend):
    model, optimizer = make(offload(backend, cache_rows=CACHE_ROWS, admit_after=3), rows=None)
    counts, last_seen = collections.Counter(), {}
    source = list(batches(40, keys=KEYS))
    for step, batch in enumerate(jembed.prefetch(source, model, optimizer), 1):
        given = source[step - 1]["item"]
        keys = given.keys[: given.offsets[-1]].tolist()
        counts.update(keys)
        last_seen |= dict.fromkeys(keys, step)
        slots = batch["item"].ids.ids[: len(keys)]
        assert (slots >= 0).tolist() == [counts[key] >= 3 for key in keys]
        if step == 20:
            gone = [key for key in counts if step - last_seen[key] >= 6 or counts[key] < 2]
            assert model.item.evict(unseen_for=6, seen_fewer_than=2) == len(gone) > 0
            for key in gone:
                del counts[key]
    admitted = np.array([key for key in counts if counts[key] >= 3])
    assert set(rows_of(model.item)) == set(admitted.tolist())
    is_small = np.linalg.norm(model.item.read(admitted), axis=1) < 0.9
    assert model.item.evict(norm_below=0.9) == is_small.sum() > 0
    assert (model.item.contains(admitted) == ~is_small).all()


def test_a_key_without_a_row_is_padding_and_evaluation_counts_nothing():
    model, optimizer = make(Offload("dram", cache_rows=CACHE_ROWS, admit_after=2), rows=None)
    train(model, optimizer, [batch_of([[7, 7, -8]])])
    before, bags = rows_of(model.item), [[7], [7, -8, 2**40], [-8, 2**40]]
    for batch in jembed.prefetch([batch_of(bags)] * 3, model, train=False):
        alone, with_unknown, unknown = predict(model, batch)[:3]
        assert alone == with_unknown != unknown == 0
    assert rows_of(model.item) == before and list(before) == [7]
    train(model, optimizer, [batch_of([[-8, 2**40]])])
    assert set(rows_of(model.item)) == {7, -8}
    assert not model.item.read([[2**40]]).any()


def test_written_rows_keep_their_state_and_the_last_one_counts():
    results = []
    for model, optimizer in (make(), make(SMALL)):
        model.item.write([5, 1999, 5], np.arange(3 * FEATURES).reshape(3, -1))
        assert model.item.read([5]).tolist() == [list(range(2 * FEATURES, 3 * FEATURES))]
        train(model, optimizer, batches(8))
        model.item.write(np.arange(90).reshape(9, 10), np.ones((9, 10, FEATURES)))
        results.append((train(model, optimizer, batches(8, seed=1)), rows_of(model.item)))
    assert results[0] == results[1]


@pytest.mark.parametrize("backend", ["ssd", "dram_ssd"])
def test_writes_count_keys_and_keep_what_training_has_left(offload, backend):
    options, ones = offload(backend, cache_rows=CACHE_ROWS), np.ones((300, FEATURES))
    model, optimizer = make(options, rows=None)
    for keys, count in ((KEYS[:300], 300), (KEYS[100:400], 400), (KEYS[:300], 400)):
        model.item.write(keys, ones * count)
        assert model.item.num_keys == count
    assert_equal(model.item.read(KEYS[:400]), np.full((400, FEATURES), 400))

    train(model, optimizer, [batch_of([KEYS[:3].tolist()])] * 2)
    state = snapshot(optimizer.read_state(model.item, KEYS[:9]))
    model.item.write(KEYS[:300], ones)
    assert snapshot(optimizer.read_state(model.item, KEYS[:9])) == state
    model.item.close()
    with make(options, rows=None)[0].item as reopened:
        reopened.write(KEYS[:300], ones)
        assert reopened.evict(seen_fewer_than=2) == 397


def test_a_table_may_have_more_rows_than_an_array():
    def positions(key, shape, dtype):
        return jax.random.uniform(key, shape, dtype)

    def table(rows, memory):
        placement = Placement(memory=memory)
        return jembed.Embed(
            rows, 2, embedding_init=positions, placement=placement, rngs=nnx.Rngs(0)
        )

    huge = table(2**40, SMALL)
    rows = np.asarray(huge.read([3, 2**32 + 3, 2**40 - 1]))
    assert rows[0].tolist() == table(4, None).read(3).tolist()
    assert len(np.unique(rows)) == 6
    with pytest.raises(IndexError, match=r"1,099,511,627,776 rows, but ids\[0\] is -1"):
        huge.read([-1])


def test_an_initializer_that_needs_the_whole_table_still_gives_its_rows():
    orthogonal = jax.nn.initializers.orthogonal()
    tables = [make(memory, rows=50, embedding_init=orthogonal)[0].item for memory in (None, SMALL)]
    assert rows_of(tables[0]) == rows_of(tables[1])
    for source in (lambda key, *_: np.asarray(jax.random.key_data(key)), np.ones((9, FEATURES))):
        with pytest.raises(ValueError, match="initializer"):
            make(SMALL, rows=None, embedding_init=source)


def test_a_model_can_be_made_under_jit():
    eager, jitted = make(SMALL), nnx.jit(lambda: make(SMALL))()
    assert train(*eager, batches(3)) == train(*jitted, batches(3))
    with pytest.raises(ValueError, match="has no seed"):
        nnx.eval_shape(lambda: make(SMALL))[0].item.read([1])


def test_keys_find_their_tables_by_name():
    class Tower(nnx.Module):
        def __init__(self, name=None):
            placement = Placement(memory=SMALL)
            self.words = jembed.Embed(None, FEATURES, name=name, placement=placement, rngs=rngs)

    rngs = nnx.Rngs(0)
    model = nnx.Dict(query=Tower("asked"), page=Tower())
    for tower, value in ((model.query, 1), (model.page, 2)):
        tower.words.write([-5], jnp.full((1, FEATURES), value))
    key = np.array([[-5, 9]])
    batch = {
        "query": {"words": Keys(key)},
        "asked": [Keys(key)],
        "a": Keys(key, table="page.words"),
        "b": Keys(key, table=model.page.words),
    }
    (fed,) = jembed.prefetch([batch], model, train=False)
    rows = [*map(model.query.words, (fed["query"]["words"], fed["asked"][0]))]
    rows += map(model.page.words, (fed["a"], fed["b"]))
    assert np.stack(rows)[:, 0, :, 0].tolist() == [[1, 0], [1, 0], [2, 0], [2, 0]]
    with pytest.raises(ValueError, match="looked up in another table"):
        model.query.words(fed["a"])
    for unclear in ({"words": Keys(key)}, Keys(key), Keys(key, table="nothing")):
        with pytest.raises(KeyError, match=r"'asked', 'page.words'"):
            next(jembed.prefetch([unclear], model, train=False))


@pytest.mark.parametrize("backend", ["dram", "dram_ssd", "ps"])
def test_a_deleted_key_starts_anew_wherever_its_row_was(offload, backend):
    model, optimizer = make(offload(backend, cache_rows=CACHE_ROWS), rows=None)
    first = first_rows(make(SMALL, rows=None), KEYS)
    train(model, optimizer, batches(20, keys=KEYS))
    before = rows_of(model.item)
    assert model.item.num_keys == len(before) > 2 * CACHE_ROWS
    fed = jembed.prefetch([batch_of([[5]]), batch_of([KEYS[:30]])], model, optimizer)
    next(fed)  # The second batch has been read ahead.
    gone = KEYS[::2]
    left = {*before, 5} - set(gone.tolist())
    assert model.item.delete([gone, gone]) == len({*before, 5}) - len(left)
    assert set(rows_of(model.item)) == left and model.item.num_keys == len(left)
    next(fed)
    assert np.array_equal(model.item.read(KEYS[:30:2]), first[:30:2])
    assert model.item.num_keys == len(left | set(KEYS[:30].tolist())) == len(rows_of(model.item))
    assert model.item.delete([]) == 0


@pytest.mark.parametrize(("backend", "admit_after"), [("dram", 1), ("dram_ssd", 2), ("ps", 1)])
def test_max_keys_evicts_those_that_were_seen_longest_ago(offload, backend, admit_after):
    memory = offload(backend, cache_rows=CACHE_ROWS, admit_after=admit_after, max_keys=60)
    model, optimizer = make(memory, rows=None)
    counts, last_seen, rows, evictions = collections.Counter(), {}, set(), 0
    source = list(batches(40, keys=KEYS))
    for step, _ in enumerate(jembed.prefetch(source, model, optimizer)):
        given = source[step]["item"]
        keys = given.keys[: given.offsets[-1]].tolist()
        counts.update(keys)
        last_seen |= dict.fromkeys(keys, step)
        rows |= {key for key in keys if counts[key] >= admit_after}
        if len(rows) > 60:
            order = sorted(rows - set(keys), key=lambda key: (last_seen[key], counts[key], key))
            gone, evictions = order[: len(rows) - 54], evictions + 1
            gone += [key for key in counts.keys() - rows if last_seen[key] < last_seen[gone[-1]]]
            rows -= set(gone)
            for key in gone:
                del counts[key]
        assert model.item.num_keys == len(rows)
        assert model.item.contains(KEYS).tolist() == [key in rows for key in KEYS.tolist()]
    assert evictions > 3 and set(rows_of(model.item)) == rows

    model.item.write(new := np.arange(1000, 1058), np.ones((58, FEATURES)))
    assert set(rows_of(model.item)) == set(new.tolist())
    with pytest.raises(ValueError, match=r"61 keys need a row.*max_keys=60"):
        model.item.write(np.arange(61), np.ones((61, FEATURES)))
    assert model.item.num_keys == 58


def test_only_a_virtual_table_that_is_trained_loses_keys():
    with pytest.raises(ValueError, match="max_keys is for virtual tables"):
        make(Offload("dram", max_keys=5))
    with pytest.raises(ValueError, match="max_keys is 0"):
        Offload("dram", max_keys=0)
    for memory in (None, SMALL):
        table = make(memory, rows=50)[0].item
        assert table.num_keys == 50
        with pytest.raises(TypeError, match="has a row for every id"):
            table.delete([1])
    model, optimizer = make(Offload("dram", cache_rows=CACHE_ROWS, max_keys=3), rows=None)
    fed = jembed.prefetch([batch_of([[1, 2]]), batch_of([[1, 3, 4, 5]])], model, optimizer)
    with pytest.raises(ValueError, match="4 keys need a row"):
        list(fed)
    with pytest.raises(TypeError, match="integers"):
        model.item.delete([1.5])
    served = jembed.for_serving(model.item)
    assert served.num_keys == model.item.num_keys == 2
    with pytest.raises(TypeError, match="apply_delta"):
        served.delete([1])
