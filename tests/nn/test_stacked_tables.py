"""A table that scan or vmap has stacked trains, saves and serves as its layers would alone."""

import jax
import numpy as np
import optax
import pytest
from flax import linen as nn
from flax import nnx

import jembed
from jembed import optim
from jembed.sharding import ColumnWise, Grid, RowWise

import reference
from meshes import both_axis_types, make_mesh, needs_8_devices, put, sharded
from support import (
    assert_close,
    assert_equal,
    assert_trees_close,
    normal,
    on_cpu_only,
    temporary_bytes,
)

LAYERS, ROWS, WIDTH = 3, 11, 4
STEPS = [
    (
        np.random.default_rng(step).integers(0, ROWS, (LAYERS, 4, 2), np.int32),
        normal(LAYERS, 4, WIDTH, seed=step),
    )
    for step in range(3)
]
RULES = [
    "sgd",
    "momentum",
    "adagrad",
    "rowwise_adagrad",
    "adam",
    "partial_rowwise_adam",
    "lamb",
    "lars",
    "ftrl",
]


def stacked(layers=LAYERS, seed=0, **options):
    make = nnx.vmap(lambda key: jembed.EmbeddingBag(ROWS, WIDTH, rngs=nnx.Rngs(key), **options))
    return nnx.Dict(layers=make(jax.random.split(jax.random.key(seed), layers)))


def rows_of(model):
    return np.array(model.layers.embedding[...][...])


def scanned(model, ids):
    return nnx.scan(nnx.remat(lambda layer, ids: layer(ids)), in_axes=0, out_axes=0)(
        model.layers, ids
    )


def mapped(model, ids):
    return nnx.vmap(lambda layer, ids: layer(ids))(model.layers, ids)


def train(model, optimizer, steps=STEPS, run=scanned, wrap=nnx.jit):
    @wrap
    def step(model, optimizer, ids, cotangent):
        optimizer.update(model, jembed.grad(lambda m: (run(m, ids) * cotangent).sum())(model))

    for batch in steps:
        step(model, optimizer, *batch)


def alone(rule, tables, steps=STEPS):
    """Each layer by itself, in float64."""
    bags = lambda ids: jembed.Bags.from_lengths(ids.ravel(), [ids.shape[1]] * len(ids))
    own = lambda layer: [(jax.device_get(bags(ids[layer])), each[layer]) for ids, each in steps]
    rule = getattr(reference, rule)
    return np.stack([reference.train(rule, table, own(i), 0.1) for i, table in enumerate(tables)])


def with_rule(model, rule="adam"):
    return model, jembed.Optimizer(model, optax.sgd(1), sparse=getattr(optim, rule)(0.1))


@pytest.mark.parametrize("rule", RULES)
def test_every_rule_trains_the_touched_rows_of_each_layer(rule):
    first = rows_of(model := stacked())
    train(*with_rule(model, rule))
    assert_close(rows_of(model), alone(rule, first), slack=10)


def test_every_implementation_trains_layers(placement):
    train(*with_rule(model := stacked(placement=placement), "partial_rowwise_adam"))
    assert_close(rows_of(model), alone("partial_rowwise_adam", rows_of(stacked())), slack=10)


@pytest.mark.parametrize(
    ("run", "wrap"), [(mapped, nnx.jit), (mapped, lambda step: step), (scanned, lambda step: step)]
)
def test_vmap_and_a_step_without_jit_train_the_same(run, wrap):
    first = rows_of(model := stacked())
    train(*with_rule(model), run=run, wrap=wrap)
    assert_close(rows_of(model), alone("adam", first), slack=10)


@pytest.mark.standard_promotion
def test_the_touched_rows_go_through_tx():
    tx = optax.chain(optax.clip_by_global_norm(1), optax.adagrad(0.1))
    model, twin = stacked(), stacked()
    train(model, jembed.Optimizer(model, tx, sparse="tx"))
    train(twin, jembed.Optimizer(twin, tx, sparse=None))
    assert_close(rows_of(model), rows_of(twin), slack=10)
    assert np.abs(rows_of(model) - rows_of(stacked())).max() > 0.01


@pytest.mark.large
@needs_8_devices
@both_axis_types
@pytest.mark.parametrize("scheme", [RowWise("x"), ColumnWise("y"), Grid("x", "y")], ids=repr)
def test_sharded_layers_train_and_save_as_those_on_one_device(scheme, explicit, tmp_path):
    with jax.set_mesh(mesh := make_mesh(2, 2, explicit=explicit)):
        first = rows_of(model := stacked(placement=sharded(scheme)))
        trained = with_rule(model, "rowwise_adagrad")
        train(*trained, put(STEPS[:2], mesh, None, "x"))
        assert not jax.tree.leaves(nnx.state(model))[0].is_fully_replicated
        jembed.save(tmp_path / "saved", *trained)
    jembed.restore(tmp_path / "saved", *(restored := with_rule(stacked(), "rowwise_adagrad")))
    train(*restored, STEPS[2:])
    assert_close(rows_of(restored[0]), alone("rowwise_adagrad", first), slack=10)


@on_cpu_only
@pytest.mark.standard_promotion
@pytest.mark.parametrize(
    "sparse", [optim.rowwise_adagrad(0.1), optim.from_optax(optax.adam(1)), "tx"]
)
def test_a_step_copies_neither_the_table_nor_its_state(sparse):
    params = {"embedding": jax.ShapeDtypeStruct((2, LAYERS, 1 << 16, WIDTH), np.float32)}
    optimizer = jembed.TreeOptimizer(optax.adam(1), sparse=sparse)

    def step(params, state, ids):
        of_layers = lambda tables: jax.lax.map(lambda own: jembed.embedding(own, ids), tables)
        loss = lambda params: (jax.lax.map(of_layers, params["embedding"]) ** 2).sum()
        return optimizer.apply(params, state, jembed.grad(loss)(params))

    state = jax.eval_shape(optimizer.init, params)
    assert (
        temporary_bytes(jax.jit(step, donate_argnums=(0, 1)).lower(params, state, STEPS[0][0]))
        < 100_000
    )


def test_a_server_follows_deltas_of_the_layers(tmp_path):
    model, optimizer = with_rule(stacked())
    jembed.save(tmp_path / "base", model, optimizer)
    server = jembed.for_serving(stacked(seed=1))
    jembed.restore(tmp_path / "base", server)
    train(model, optimizer, STEPS[:1])
    jembed.save_delta(tmp_path / "delta", model, since=tmp_path / "base")
    jembed.apply_delta(tmp_path / "delta", server)
    serve = nnx.jit(jembed.without_table_copies(scanned))
    assert_equal(serve(server, STEPS[0][0]), scanned(model, STEPS[0][0]))


@pytest.mark.parametrize("run", [scanned, mapped])
def test_quantized_layers_are_looked_up(run):
    model, ids = stacked(), STEPS[0][0]
    expected = np.stack([table[own].sum(1) for table, own in zip(rows_of(model), ids, strict=True)])
    for serve in run, nnx.jit(jembed.without_table_copies(run)):
        np.testing.assert_allclose(serve(jembed.quantize(model), ids), expected, atol=0.02)


def test_a_warm_start_may_add_layers(tmp_path):
    jembed.save(tmp_path / "small", small := stacked(2))
    first = rows_of(model := stacked(seed=1))
    jembed.warm_start(tmp_path / "small", model)
    assert_equal(rows_of(model), np.concatenate([rows_of(small), first[2:]]))


@pytest.mark.parametrize(
    "place",
    [{"memory": "dram"}, {"memory": "pinned_host", "cache_rows": 4, "implementation": "pallas"}],
)
def test_layers_with_a_cache_are_refused_with_the_way_out(place):
    with pytest.raises(ValueError, match="a table for each layer"):
        with_rule(stacked(placement=jembed.Placement(**place)))


def test_layers_in_pinned_memory_train():
    train(*with_rule(model := stacked(placement=jembed.Placement(memory="pinned_host"))))
    assert_close(rows_of(model), alone("adam", rows_of(stacked())), slack=10)


class Layer(nn.Module):
    @nn.compact
    def __call__(self, carry, ids):
        return carry, jembed.linen.EmbeddingBag(ROWS, WIDTH, name="table")(ids)


def test_linens_scan_trains_by_rows():
    layers = nn.scan(nn.remat(Layer), variable_axes={"params": 0}, split_rngs={"params": True})()
    params = layers.init(jax.random.key(0), 0.0, STEPS[0][0])["params"]
    first = np.array(params["table"]["embedding"])
    state = jembed.linen.TrainState.create(
        apply_fn=layers.apply, params=params, tx=optax.sgd(1), sparse=optim.adam(0.1)
    )

    @jax.jit
    def step(state, ids, cotangent):
        loss = lambda params: (layers.apply({"params": params}, 0.0, ids)[1] * cotangent).sum()
        return state.apply_gradients(grads=jembed.grad(loss)(state.params))

    for batch in STEPS:
        state = step(state, *batch)
    assert_trees_close(state.params, [alone("adam", first)], slack=10)
