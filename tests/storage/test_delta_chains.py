"""A copy takes the delta that follows the save it is at, however it got there, and no other."""

import copy
import gc
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from saved_models import bits, one_table

import jembed
from jembed import CheckpointError, Placement
from jembed.storage import _origins

from support import assert_close, assert_equal, normal

# With so many rows, no sample of them would show what these tests change.
ROWS = normal(5000, 4)
DRAM = Placement(memory=jembed.Offload("dram", cache_rows=8))


def build(rows=ROWS, **options):
    return nnx.Dict(items=one_table(rows, **options), still=one_table(normal(3, 4)))


def virtual():
    return jembed.Embed(None, 4, placement=DRAM, rngs=nnx.Rngs(0))


def set_row(row, value):
    return lambda model: model.items.write([row], np.full((1, 4), value, np.float32))


def publish(folder, model, *changes):
    """A checkpoint, and a delta after each of the changes."""
    chain = [folder / "whole"]
    jembed.save(chain[0], model)
    for number, change in enumerate(changes):
        change(model)
        jembed.save_delta(folder / str(number), model, since=chain)
        chain.append(folder / str(number))
    return chain


def assert_refused(delta, model, message="in order|is older"):
    before = bits(model)
    with pytest.raises(CheckpointError, match=message):
        jembed.apply_delta(delta, model)
    assert bits(model) == before


@pytest.fixture(scope="module")
def chain(tmp_path_factory):
    changes = set_row(7, 5), set_row(7, 6), set_row(8, 2), set_row(9, 3), set_row(10, 4)
    return publish(tmp_path_factory.mktemp("chain"), build(), *changes)


def restored(path, dtype):
    model = nnx.eval_shape(build)
    model = jembed.for_serving(model, dtype=dtype) if dtype else model
    jembed.restore(path, model)
    return model


def through_jit(model, _):
    nnx.jit(lambda model: model.items.embedding.shape, donate_argnums=0)(model)
    return model


def through_a_save(model, folder):
    jembed.save(folder, model)
    jembed.restore(folder, again := nnx.eval_shape(lambda: model))
    return again


JOURNEYS = {
    "none": lambda model, _: model,
    "clone": lambda model, _: nnx.clone(model),
    "split and merge": lambda model, _: nnx.merge(*nnx.split(model), copy=True),
    "jit": through_jit,
    "quantize": lambda model, _: jembed.quantize(model),
    "for_serving": lambda model, _: jembed.for_serving(model),
    "save and restore": through_a_save,
}


@pytest.mark.parametrize("dtype", [None, "int8"])
@pytest.mark.parametrize("journey", JOURNEYS)
def test_a_copy_knows_where_it_is(chain, tmp_path, journey, dtype):
    model = restored(chain[0], dtype)
    for delta in chain[1:3]:
        jembed.apply_delta(delta, model)
    model = JOURNEYS[journey](model, tmp_path)
    assert_refused(chain[1], model, "is older")
    assert_refused(chain[5], model)
    jembed.apply_delta(chain[2], model)  # A second time, as after a retry
    for delta in chain[3:]:
        jembed.apply_delta(delta, model)
    assert_equal(model.items.read([7, 8, 9, 10])[:, 0], [6, 2, 3, 4])


@pytest.mark.parametrize("dtype", [None, "int8"])
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_that_was_made_behind_our_back_is_judged_by_its_rows(chain, duplicate, dtype):
    model = restored(chain[0], dtype)
    for delta in chain[1:3]:
        jembed.apply_delta(delta, model)
    graph, state = nnx.split(model)
    model = nnx.merge(graph, duplicate(state))
    assert_refused(chain[1], model)
    assert_refused(chain[4], model)
    for delta in chain[2:4]:
        jembed.apply_delta(delta, model)
    assert_equal(model.items.read([7, 8])[:, 0], [6, 2])


def test_an_empty_delta_does_not_hide_a_skipped_one(tmp_path):
    chain = publish(tmp_path, build(), set_row(7, 5), lambda model: None, set_row(8, 2))
    assert_refused(chain[3], copy.deepcopy(restored(chain[0], "int8")))


def huge(seed=0, rows=2**31, **options):
    """A save has only the rows that it stores."""
    return nnx.Dict(items=jembed.Embed(rows, 4, placement=DRAM, rngs=nnx.Rngs(seed), **options))


def test_a_table_that_stores_only_some_rows_takes_its_deltas_in_order(tmp_path):
    trained = huge(rows=2**40)
    trained.items.write(np.arange(len(ROWS)), ROWS)
    chain = publish(tmp_path, trained, set_row(7, 5), set_row(2**39, 1), set_row(8, 2))
    jembed.restore(chain[0], model := huge(rows=2**40))
    jembed.apply_delta(chain[1], model)
    assert_refused(chain[3], model)
    for delta in chain[2:]:
        jembed.apply_delta(delta, model)
    assert_refused(chain[1], model, "is older")
    assert_equal(model.items.read([7, 8])[:, 0], [5, 2])
    assert_refused(chain[1], huge(rows=2**40))


def test_a_row_that_goes_back_to_its_initial_values_does_so_in_the_copy(tmp_path):
    first = (trained := huge()).items.read([7])
    chain = publish(tmp_path, trained, set_row(7, 5))
    jembed.restore(chain[0], trained)
    chain.append(jembed.save_delta(tmp_path / "back", trained, since=chain).path)
    jembed.restore(chain[0], model := huge(seed=1))
    for delta, expected in zip(chain[1:], [np.full((1, 4), 5), first], strict=True):
        jembed.apply_delta(delta, model)
        assert_equal(model.items.read([7]), expected)
    jembed.restore(jembed.fold_deltas(tmp_path / "folded", since=chain).path, model := huge(2))
    assert_equal(model.items.read([7, 9]), trained.items.read([7, 9]))


def test_the_rows_that_a_save_leaves_out_cannot_silently_differ(tmp_path):
    chain = publish(tmp_path, huge(), set_row(7, 5))
    with pytest.raises(CheckpointError, match="Use the embedding_init that it was saved with"):
        jembed.restore(chain[0], huge(embedding_init=nnx.initializers.ones))
    assert_refused(chain[1], huge(seed=1), "restore the checkpoint first")
    with pytest.raises(CheckpointError, match="another seed or embedding_init"):
        jembed.save_delta(tmp_path / "other", huge(seed=1), since=chain)


def test_new_values_replace_what_a_copy_knew(chain):
    model, first = restored(chain[0], "int8"), nnx.state(restored(chain[0], "int8"))
    for delta in chain[1:3]:
        jembed.apply_delta(delta, model)
    nnx.update(model, jax.tree.map(jnp.copy, first))
    jembed.apply_delta(chain[1], model)
    assert_equal(model.items.read([7])[:, 0], [5])


def test_a_clone_goes_its_own_way(chain):
    model = restored(chain[0], "int8")
    clone = nnx.clone(model)
    for each in (model, clone):
        for delta in chain[1:4]:
            jembed.apply_delta(delta, each)
    assert bits(clone) == bits(model)


@pytest.mark.parametrize("freeze", [lambda model: model, jembed.quantize])
def test_one_row_makes_a_model_unrelated(chain, freeze):
    other = ROWS.copy()
    other[4321, 2] += 1
    assert_refused(chain[1], freeze(build(other)), "'items' is not at the save before")
    jembed.apply_delta(chain[1], model := freeze(build()))
    assert_equal(model.items.read([7])[:, 0], [5])


def test_a_copy_that_was_written_to_is_refused(chain):
    model = restored(chain[0], None)
    set_row(4321, 1)(model)
    assert_refused(chain[1], model)


def test_a_delta_that_changes_every_row_still_needs_its_parent(tmp_path):
    def negate(model):
        model.write([0, 1, 2], -model.read([0, 1, 2]))

    _, delta = publish(tmp_path, one_table(normal(3, 4)), negate)
    other = one_table(normal(3, 4, seed=1))
    for model in (other, jembed.quantize(other), copy.deepcopy(jembed.quantize(other))):
        assert_refused(delta, model)


def test_a_skipped_eviction_is_noticed(tmp_path):
    model = virtual()
    model.write([1, 2, 2**60], np.float32([[1e-3] * 4, [2] * 4, [3] * 4]))
    changes = lambda m: m.evict(norm_below=1), lambda m: m.write([2], np.full((1, 4), 9.0))
    whole, evicting, writing = publish(tmp_path, model, *changes)
    copies = [virtual(), jembed.for_serving(nnx.eval_shape(virtual), dtype="int8")]
    for each in copies:
        jembed.restore(whole, each)
    for each in (*copies, copy.deepcopy(copies[1])):
        assert_refused(writing, each)
        for delta in (evicting, writing):
            jembed.apply_delta(delta, each)
        assert_equal(each.read([1, 2, 2**60])[:, 0], [0, 9, 3])
        assert_refused(evicting, each, "is older")


def test_a_frozen_virtual_table_knows_where_it_is_after_it_has_grown(tmp_path):
    def grow(model):
        model.evict(norm_below=1)
        model.write(np.arange(100) << 40, normal(100, 4))

    model = virtual()
    model.write([1, 2], np.float32([[1e-3] * 4, [2] * 4]))
    served = jembed.for_serving(model, dtype="int8")
    _, first, second = publish(tmp_path, model, grow, lambda model: None)
    for delta in (first, second):
        jembed.apply_delta(delta, served)
    nnx.update(served, jax.tree.map(jnp.copy, nnx.state(served)))
    assert_refused(first, served, "is older")


def test_dense_arrays_do_not_go_back(tmp_path):
    def with_bias():
        return nnx.Dict(items=one_table(normal(3, 4)), bias=nnx.Param(jnp.ones(2)))

    def step(model):
        model.bias[...] += 1

    _, first, second = publish(tmp_path, with_bias(), step, step)
    model = with_bias()
    for delta in (first, second):
        jembed.apply_delta(delta, model)
    for each in (model, nnx.clone(model), jembed.quantize(nnx.clone(model))):
        assert_refused(first, each, "is older")
    assert_equal(model.bias[...], [3, 3])


@pytest.mark.parametrize("dtype", [None, "int4", pytest.param("float8", marks=pytest.mark.large)])
def test_a_copy_goes_on_in_a_new_chain_that_starts_where_it_is(chain, tmp_path, dtype):
    trainer, model = restored(chain[0], None), restored(chain[0], dtype)
    for each in (trainer, model):
        jembed.apply_delta(chain[1], each)
    _, delta = publish(tmp_path, trainer, set_row(1, 8))
    assert_refused(delta, restored(chain[0], dtype))
    jembed.apply_delta(delta, model)
    assert_close(model.items.read([7, 1])[:, 0], [5, 8])


def test_a_delta_causes_no_compilation_and_adds_no_state(chain):
    traces = []

    @jax.jit
    def serve(model):
        traces.append(1)
        return model.items(np.array([[7]]))[0, 0]

    model = restored(chain[0], "int8")
    unrestored = jembed.for_serving(build(), dtype="int8")
    serve(unrestored)
    for delta, expected in zip(chain[1:3], (5, 6), strict=True):
        jembed.apply_delta(delta, model)
        assert serve(model) == expected
    assert len(traces) == 1 and len(jax.tree.leaves(nnx.state(model))) == 2


def test_what_is_known_of_a_model_goes_with_it(chain):
    gc.collect()
    before = set(_origins._notes)
    jembed.apply_delta(chain[1], restored(chain[0], "int8"))
    gc.collect()
    assert set(_origins._notes) <= before
