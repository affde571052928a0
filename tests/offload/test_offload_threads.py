"""Lookups in one offloaded table from many threads, as a server makes them."""

from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import optax
import pytest
from flax import nnx

import jembed
from jembed import Keys, Offload, Placement, Table

from meshes import make_mesh, needs_8_devices
from support import assert_close, assert_equal, normal

ROWS = 2 + normal(500, 4)
SMALL = Offload("dram", cache_rows=16)
look_up = jax.jit(lambda model, batch: model(batch))


def embed(memory=SMALL):
    placement = Placement(memory=memory)
    return jembed.Embed(500, 4, embedding_init=ROWS, placement=placement, rngs=nnx.Rngs(0))


def on_threads(serve, count=3):
    """The calling thread serves too."""
    with ThreadPoolExecutor(count) as threads:
        others = [threads.submit(serve, seed) for seed in range(count)]
        serve(count)
        for other in others:
            other.result()


def draw(seed, count=40):
    return np.random.default_rng(seed).integers(500, size=(count, 8))


@pytest.mark.parametrize("memory", [SMALL, Offload("dram")], ids=["cached", "whole"])
def test_each_thread_gets_its_own_rows(memory):
    model = embed(memory)
    model.write(np.arange(250), ROWS[:250])

    def serve(seed):
        fed = jembed.prefetch(map(Keys, draw(seed)), model, train=False)
        for ids, slots in zip(draw(seed), fed, strict=True):
            assert_equal(model(slots) if seed % 2 else look_up(model, slots), ROWS[ids])
            assert_equal(model.read(ids), ROWS[ids])
            model.write(ids, ROWS[ids])

    on_threads(serve)
    serve(9)


@needs_8_devices
@pytest.mark.parametrize("packed", [False, True])
def test_threads_share_a_sharded_collection(packed):
    mesh = make_mesh(2)
    away = Placement(device=mesh, memory=SMALL, sharding=jembed.sharding.RowWise("x"))
    tables = {
        "film": Table(None, 4, mode="mean", placement=away),
        "genre": Table(
            500,
            4,
            embedding_init=ROWS,
            placement=Placement(device=mesh, sharding=jembed.sharding.Replicated()),
        ),
    }
    model = jembed.EmbeddingCollection(tables, {"seen": "film"}, rngs=nnx.Rngs(0))
    model.tables["film"].write(np.arange(500), ROWS)

    def serve(seed):
        for ids in draw(seed, 4):
            unknown = np.c_[ids[:4], ids[4:], [-9] * 4]
            batch = {"seen": Keys(unknown), "film": Keys(ids[:4]), "genre": Keys(ids[4:])}
            (batch,) = jembed.prefetch([batch], model, train=False)
            batch = jembed.sharding.shard_batch(model.pack(batch) if packed else batch, mesh)
            found, first, second = look_up(model, batch), ROWS[ids[:4]], ROWS[ids[4:]]
            assert_close(found["seen"], (first + second) / 2)
            assert_equal(found["film"], first)
            assert_equal(found["genre"], second)

    # Simulated devices can deadlock on collectives from several threads at once.
    with ThreadPoolExecutor(1) as threads:
        threads.submit(serve, 0).result()


def test_another_thread_sees_the_rows_that_are_trained_in_the_cache():
    model = embed()
    optimizer = jembed.Optimizer(model, optax.sgd(1), sparse=jembed.optim.sgd(1))
    serve = lambda: model(next(jembed.prefetch([Keys([3, 4])], model, train=False)))
    with ThreadPoolExecutor(1) as threads:
        for steps, slots in enumerate(jembed.prefetch([Keys([3])] * 3, model, optimizer), 1):
            optimizer.update(model, jembed.grad(lambda m, slots=slots: m(slots).sum())(model))
            assert_close(threads.submit(serve).result(), [ROWS[3] - steps, ROWS[4]])


@pytest.mark.parametrize("is_collection", [False, True])
def test_another_threads_lookup_does_not_need_the_array_that_a_swap_donates(is_collection):
    table = Table(500, 4, mode=None, embedding_init=ROWS, placement=Placement(memory=SMALL))
    model = jembed.EmbeddingCollection({"a": table}, rngs=nnx.Rngs(0)) if is_collection else embed()
    fetch = lambda: next(jembed.prefetch([{"a": Keys([3])}], model, train=False))
    with ThreadPoolExecutor(1) as threads:
        batch, before = threads.submit(fetch).result(), jax.tree.map(lambda x: x, model)
        assert "its own rows" in repr(batch) and "in the cache" in repr(fetch())
    assert jax.tree.leaves(before)[0].is_deleted()
    for call in (look_up, look_up.__wrapped__):
        found = call(before, batch)["a"] if is_collection else call(before, batch["a"])
        assert_equal(found, ROWS[[3]])


def test_the_cache_goes_to_the_thread_that_trains():
    model = embed()
    optimizer = jembed.Optimizer(model, optax.sgd(1), sparse=jembed.optim.sgd(1))
    with ThreadPoolExecutor(1) as threads:
        threads.submit(list, jembed.prefetch([Keys([3])], model, optimizer)).result()
        assert "its own rows" in repr(next(jembed.prefetch([Keys([3])], model, train=False)))


def test_taking_training_batches_on_another_thread_than_the_step_is_refused():
    model = embed()
    optimizer = jembed.Optimizer(model, optax.sgd(1), sparse=jembed.optim.sgd(1))
    fed = jembed.prefetch([Keys([3])] * 2, model, optimizer)
    with ThreadPoolExecutor(1) as threads, pytest.raises(RuntimeError, match="another thread"):
        model(threads.submit(next, fed).result())
