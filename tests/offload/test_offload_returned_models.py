"""A step may return a new model and optimizer, as most JAX is written."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from offload_models import ADAM, CACHE_ROWS, batches, loss_fn, make, predict, rows_of, train

import jembed

SMALL = jembed.Offload("dram", cache_rows=CACHE_ROWS)
STEPS = 12


def step(model, optimizer, batch):
    loss, grads = jembed.value_and_grad(loss_fn)(model, batch)
    optimizer.update(model, grads)
    return model, optimizer, loss


def on_state(graph, state, batch):
    model, optimizer, loss = step(*nnx.merge(graph, state), batch)
    return nnx.state((model, optimizer)), loss


@functools.cache
def resident(dtype=np.float32):
    model, optimizer = make(None, ADAM, param_dtype=dtype)
    return train(model, optimizer, batches(STEPS)), rows_of(model.item)


def test_the_losses_are_those_of_a_resident_table():
    @jax.jit
    def step(model, optimizer, slots):
        loss, grads = jembed.value_and_grad(lambda model: model(slots).sum())(model)
        optimizer.update(model, grads)
        return model, optimizer, loss

    placement, losses = jembed.Placement(memory=jembed.Offload("dram", cache_rows=4)), []
    model = jembed.Embed(
        99, 4, embedding_init=np.ones((99, 4)), placement=placement, rngs=nnx.Rngs(0)
    )
    optimizer = jembed.Optimizer(model, optax.sgd(1), sparse=jembed.optim.sgd(1))
    for slots in jembed.prefetch(map(jembed.Keys, np.arange(8).reshape(4, 2)), model, optimizer):
        model, optimizer, loss = step(model, optimizer, slots)
        losses.append(loss)
    assert losses == [8, 8, 8, 8]
    assert model.read(np.arange(9))[:, 0].tolist() == [0] * 8 + [1]


@pytest.mark.standard_promotion
@pytest.mark.parametrize(("donated", "dtype"), [((), np.float32), ((0, 1), jnp.bfloat16)])
def test_the_loop_may_evaluate_write_and_save(donated, dtype, tmp_path):
    (model, optimizer), losses = make(SMALL, ADAM, param_dtype=dtype), []
    compiled = jax.jit(step, donate_argnums=donated)
    for number, batch in enumerate(jembed.prefetch(batches(STEPS), model, optimizer)):
        if not donated:
            compiled(model, optimizer, batch)  # A result may be thrown away.
        model, optimizer, loss = compiled(model, optimizer, batch)
        losses.append(float(loss))
        if number == 3:
            model.item.write(np.arange(90), model.item.read(np.arange(90)))
        if number == 5:
            for held_out in jembed.prefetch(batches(2, seed=1), model, train=False):
                predict(model, held_out)
    jembed.save(tmp_path, model, optimizer)
    jembed.restore(tmp_path, *(restored := make(None, ADAM, param_dtype=dtype)))
    assert (losses, rows_of(model.item)) == resident(dtype)
    assert rows_of(restored[0].item) == resident(dtype)[1]
    assert compiled._cache_size() == 1


def test_the_step_may_return_a_state():
    model, optimizer = make(SMALL, ADAM)
    (graph, state), losses = nnx.split((model, optimizer)), []
    compiled = jax.jit(functools.partial(on_state, graph))
    for batch in jembed.prefetch(batches(STEPS), model, optimizer):
        state, loss = compiled(state, batch)
        losses.append(float(loss))
    nnx.update((model, optimizer), state)
    assert (losses, rows_of(model.item)) == resident()


def test_a_store_gets_the_last_step_when_it_is_closed(tmp_path):
    memory = jembed.Offload("ssd", cache_rows=CACHE_ROWS, path=tmp_path)
    (model, optimizer), compiled = make(memory, ADAM), None
    for batch in jembed.prefetch(batches(STEPS), model, optimizer):
        compiled = compiled or jax.jit(step).lower(model, optimizer, batch).compile()
        model.item.flush()
        model, optimizer, _ = compiled(model, optimizer, batch)
    model.item.close()
    reopened = make(memory, ADAM)[0].item
    assert rows_of(reopened) == resident()[1]
    reopened.close()


@pytest.mark.parametrize("kept", ["the old model", "a copy of the new one"])
def test_any_other_copy_is_refused(kept):
    (model, optimizer), compiled = make(SMALL), jax.jit(step)
    with pytest.raises(ValueError, match="out of date"):
        for batch in jembed.prefetch(batches(2), model, optimizer):
            new, optimizer, _ = compiled(model, optimizer, batch)
            model = model if kept == "the old model" else jax.tree.map(jnp.copy, new)


def test_a_step_whose_results_cannot_be_followed_is_refused():
    model, optimizer = make(SMALL)
    structure = jax.tree.structure((model, optimizer))
    flat = jax.jit(lambda x, batch: jax.tree.leaves(step(*structure.unflatten(x), batch)[:2]))
    with pytest.raises(ValueError, match="has taken no step"):
        for batch in jembed.prefetch(batches(2), model, optimizer):
            flat(jax.tree.leaves((model, optimizer)), batch)


@pytest.mark.standard_promotion
@pytest.mark.parametrize("style", ["jax.jit", "nnx.jit", "tree mode", "bound"])
def test_a_frozen_table_is_followed_beside_a_trained_one(style):
    def in_place(model, optimizer, batch):
        optimizer.update(model, jembed.grad(lambda m: m(batch, concat=True).sum())(model))

    away = jembed.Placement(memory=jembed.Offload("dram", cache_rows=2))
    rows = np.arange(8)[:, None]
    table = jembed.Table(8, 1, embedding_init=rows, param_dtype=jnp.bfloat16, placement=away)
    model = jembed.EmbeddingCollection({"a": table, "b": table}, rngs=nnx.Rngs(0))
    rules = {"a": jembed.optim.momentum(1), "b": jembed.optim.frozen()}
    optimizer = jembed.Optimizer(model, optax.sgd(1), sparse=rules)
    compiled = {
        "jax.jit": jax.jit(lambda *arguments: (in_place(*arguments), arguments[:2])[1]),
        "nnx.jit": nnx.jit(in_place),
        "tree mode": nnx.jit(in_place, graph=False),
        "bound": nnx.jit_partial(in_place, model, optimizer, graph=False),
    }[style]
    source = [dict.fromkeys("ab", jembed.Keys(ids)) for ids in rows.reshape(4, 2)]
    for batch in jembed.prefetch(source, model, optimizer):
        result = compiled(batch) if style == "bound" else compiled(model, optimizer, batch)
        model, optimizer = result or (model, optimizer)
    assert model.tables["a"].read(rows[:, 0]).tolist() == (rows - 1).tolist()
    assert model.tables["b"].read(rows[:, 0]).tolist() == rows.tolist()
