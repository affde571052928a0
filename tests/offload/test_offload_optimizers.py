"""An offloaded table trains as a resident one does, whatever happens to its optimizer."""

import jax
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx
from offload_models import ADAGRAD, ADAM, CACHE_ROWS, ROWS, TX, batches, make, rows_of, train
from offload_support import offload  # noqa: F401

import jembed
from jembed import Keys, Offload, Placement, optim

from support import assert_equal

SMALL = Offload("dram", cache_rows=CACHE_ROWS)
WHOLE = Offload("dram", cache_rows=ROWS)


@pytest.mark.parametrize("rule", [ADAGRAD, ADAM], ids=str)
def test_a_new_optimizer_starts_with_fresh_state(rule):
    def run(memory):
        model, first = make(memory)
        train(model, first, batches(8))
        return train(model, jembed.Optimizer(model, TX, sparse=rule), batches(8)), rows_of(
            model.item
        )

    assert run(SMALL) == run(WHOLE) == run(None)


@pytest.mark.parametrize("memory", [SMALL, WHOLE], ids=["cached", "whole"])
def test_an_optimizer_keeps_its_state_until_another_one_trains(tmp_path, memory):
    (model, first), resident = make(memory), make(None)
    second = jembed.Optimizer(model, TX, sparse=ADAGRAD)
    for _ in range(2):
        assert train(model, first, batches(8)) == train(*resident, batches(8))
        jembed.save(tmp_path / "second", model, second)
    jembed.save(tmp_path / "first", model, first)

    train(model, second, batches(1))
    for use in (
        lambda: train(model, first, batches(1)),
        lambda: jembed.save(tmp_path / "late", model, first),
    ):
        with pytest.raises(ValueError, match="another optimizer has trained"):
            use()
    jembed.restore(tmp_path / "first", model, first)
    assert train(model, first, batches(8)) == train(*resident, batches(8))


def test_restoring_the_model_alone_keeps_the_optimizers_state(tmp_path):
    def run(memory, path):
        model, optimizer = make(memory)
        train(model, optimizer, batches(4))
        jembed.save(path, model)
        train(model, optimizer, batches(8, seed=1))
        jembed.restore(path, model)
        return train(model, optimizer, batches(8, seed=1)), rows_of(model.item)

    assert (
        run(SMALL, tmp_path / "offloaded")
        == run(WHOLE, tmp_path / "whole")
        == run(None, tmp_path / "resident")
    )


def tiny(cache_rows, **options):
    placement = Placement(memory=Offload("dram", cache_rows=cache_rows, **options))
    first = np.arange(1, 13)[:, None]
    model = jembed.Embed(12, 1, embedding_init=first, placement=placement, rngs=nnx.Rngs(0))
    return model, jembed.Optimizer(model, optax.sgd(1), sparse=optim.sgd(1))


gradient = jembed.grad(lambda model, slots: model(slots).sum())


@pytest.mark.parametrize("cache_rows", [2, 4])
def test_an_expired_batchs_gradient_trains_no_other_keys(cache_rows):
    model, optimizer = tiny(cache_rows)
    fed = jembed.prefetch([Keys([2 * i, 2 * i + 1]) for i in range(4)], model, optimizer)
    optimizer.update(model, gradient(model, next(fed)))
    grads = [gradient(model, next(fed))]
    if cache_rows == 2:
        with pytest.raises(ValueError, match="would train other keys"):
            next(fed)
    else:
        grads.append(gradient(model, next(fed)))
    model.flush()
    optimizer.update(model, optim.accumulate(grads))
    next(fed)
    assert_equal(
        model.read(np.arange(6))[:, 0], [0, 1, 2, 3, *([5, 6] if cache_rows == 2 else [4, 5])]
    )


def test_a_gradient_that_outlives_its_prefetch_is_refused():
    model, optimizer = tiny(2)
    gradient(model, next(jembed.prefetch([Keys([0, 1])], model, optimizer)))
    fed = jembed.prefetch([Keys([2, 3])], model, optimizer)
    with pytest.raises(ValueError, match="would train other keys"):
        next(fed)
    assert_equal(model(next(fed)), [[3], [4]])


def test_a_copy_of_a_batch_expires_with_it():
    table = jembed.Table(12, 1, placement=Placement(memory=Offload("dram", cache_rows=2)))
    model = jembed.EmbeddingCollection({"a": table}, rngs=nnx.Rngs(0))
    fed = jembed.prefetch([{"a": Keys([i, i + 1])} for i in (0, 2, 4)], model, train=False)
    look_up, mesh = jax.jit(lambda m, batch: m(batch)), jax.sharding.Mesh(jax.devices()[:1], "x")
    copiers = [lambda batch: batch, jax.device_put, lambda b: jembed.sharding.shard_batch(b, mesh)]
    batch = next(fed)
    for first in (0, 2):
        copies = [copy(own) for copy in copiers for own in (batch, model.pack(batch))]
        for copy in copies:
            assert_equal(look_up(model, copy)["a"], model.tables["a"].read([first, first + 1]))
        batch = next(fed)
        for copy in copies:
            for use in (look_up, type(model).__call__):
                with pytest.raises(ValueError, match="may hold other rows"):
                    use(model, copy)


def test_a_failed_source_frees_its_slots():
    def failing():
        yield Keys([0, 1])
        raise OSError("the reader failed")

    model, optimizer = tiny(2)
    with pytest.raises(OSError) as kept:  # Its traceback keeps the first iterator alive.
        for slots in jembed.prefetch(failing(), model, optimizer):
            optimizer.update(model, gradient(model, slots))
    assert_equal(model(next(jembed.prefetch([Keys([2, 3])], model, optimizer))), [[3], [4]])
    assert kept.match("the reader failed")


def train_tiny(model, optimizer):
    for slots in jembed.prefetch([Keys([i, i + 1]) for i in range(0, 12, 2)], model, optimizer):
        optimizer.update(model, gradient(model, slots))


def test_a_checkpoint_of_the_cache_alone_is_refused(tmp_path):
    model, optimizer = tiny(4)
    train_tiny(model, optimizer)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "cache", nnx.state(model))
        checkpointer.wait_until_finished()

        def restored(into):
            return checkpointer.restore(tmp_path / "cache", nnx.state(nnx.clone(into)))

        new, abstract = tiny(4)[0], nnx.eval_shape(lambda: tiny(4)[0])
        train_tiny(model, optimizer)
        for use in (
            lambda: nnx.update(new, restored(new)),
            lambda: nnx.merge(nnx.graphdef(new), restored(new)).read([0]),
            lambda: nnx.merge(nnx.graphdef(abstract), restored(abstract)).read([0]),
            lambda: nnx.update(model, restored(model)),
            lambda: nnx.update(model, nnx.to_pure_dict(restored(model))),
        ):
            with pytest.raises(ValueError, match=r"jembed\.save and jembed\.restore"):
                use()
    assert_equal(model.read(np.arange(12))[:, 0], np.arange(12) - 1)


def test_a_reopened_store_may_have_its_model_restored_by_other_means(offload):
    model, optimizer = make(memory := offload("ssd", cache_rows=CACHE_ROWS))
    train(model, optimizer, batches(5))
    rows, state = rows_of(model.item), nnx.to_pure_dict(nnx.state(model))
    model.item.close()
    model, _ = make(memory)
    nnx.update(model, state)
    assert rows_of(model.item) == rows
    model.item.close()


@pytest.mark.parametrize("backend", ["dram", "dram_ssd"])
def test_a_new_optimizer_drops_the_state_of_many_blocks(offload, backend, monkeypatch):
    monkeypatch.setattr("jembed.offload._records.BLOCK_BYTES", 1000)

    def run(memory):
        model, first = make(memory)
        train(model, first, batches(30))
        train(model, jembed.Optimizer(model, TX, sparse=ADAGRAD), batches(30))
        return rows_of(model.item)

    assert run(offload(backend, cache_rows=CACHE_ROWS)) == run(None)
