"""Where a step's sparse part meets optax's habits, and batches that are empty or alone."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jembed
from jembed import optim

from meshes import make_mesh, needs_8_devices, put
from support import assert_close, assert_equal

pytestmark = pytest.mark.standard_promotion
ROWS = np.array([[10], [20]], np.float32)


class Model(nnx.Module):
    def __init__(self):
        self.table = jembed.Embed(2, 1, embedding_init=ROWS, rngs=nnx.Rngs(0))
        self.gain = nnx.Param(jnp.ones(2))


def gradient_of(model):
    return jembed.grad(lambda model: model.table([0]).sum() + model.gain[...].sum())(model)


def by_name(for_table, for_others):
    def label(path, _):
        return for_table if "table" in jax.tree_util.keystr(path) else for_others

    return lambda params: jax.tree.map_with_path(label, params)


CLIPPED = optax.chain(optax.clip_by_global_norm(1), optax.sgd(0.5))
SGD_OR_NOTHING = {0: optax.set_to_zero(), 1: optax.sgd(0.5)}


def times(factors):
    return optax.stateless(lambda grads, _: jax.tree.map(jnp.multiply, grads, factors(grads)))


@pytest.mark.parametrize(
    ("tx", "message"),
    [
        (CLIPPED, "couples the parameters"),
        (optax.inject_hyperparams(optax.clip_by_global_norm)(1.0), "couples the parameters"),
        (optax.partition({0: CLIPPED}, by_name(0, 0)), "couples the parameters"),
        (optax.contrib.prodigy(), "couples the parameters"),
        (optax.MultiSteps(optax.sgd(0.5), 2), "holds gradients back"),
        (optax.chain(optax.apply_every(2), optax.sgd(0.5)), "holds gradients back"),
        (optax.apply_if_finite(optax.sgd(0.5), 3), "skips steps"),
        (optax.conditionally_mask(optax.sgd(0.5), lambda step: step > 9), "skips steps"),
        (optax.multi_transform(SGD_OR_NOTHING, by_name(0, 1)), "freezes a table"),
        (optax.chain(optax.sgd(0.5), optax.freeze(by_name(True, False))), "freezes a table"),
        (optax.chain(times(by_name(0.0, 1.0)), optax.sgd(0.5)), "freezes a table"),
    ],
)
def test_a_tx_that_is_meant_for_the_tables_is_refused_beside_a_rule(tx, message):
    ways_out = 'sparse="tx".*clip_norm=.*skip_nonfinite=.*dense_only'
    with pytest.raises(ValueError, match=f"{message}.*table 'table'.*{ways_out}"):
        jembed.Optimizer(Model(), tx, sparse=optim.sgd(0.5))
    with pytest.raises(ValueError, match=message):
        params = {"table": {"embedding": ROWS}, "gain": jnp.ones(2)}
        jembed.TreeOptimizer(tx, sparse=optim.sgd(0.5)).init(params)
    jembed.Optimizer(Model(), tx, sparse=optim.frozen())
    jembed.Optimizer(Model(), optim.dense_only(tx), sparse=optim.sgd(0.5))


@pytest.mark.parametrize(
    ("tx", "gain"),
    [
        (optax.multi_transform(SGD_OR_NOTHING, by_name(1, 0)), 1),
        (optax.set_to_zero(), 1),
        (optax.lamb(0.5), 0.5),
        (optim.dense_only(CLIPPED), 1 - 0.5**1.5),
        (optax.chain(optim.dense_only(optax.clip_by_global_norm(1)), optax.sgd(1)), 1 - 0.5**0.5),
        (optax.partition({0: optax.sgd(1), 1: CLIPPED}, by_name(0, 1)), 1 - 0.5**1.5),
    ],
)
def test_a_tx_that_leaves_the_tables_out_is_accepted(tx, gain):
    model = Model()
    jembed.Optimizer(model, tx, sparse=optim.sgd(0.5)).update(model, gradient_of(model))
    assert_close(model.gain[...], [gain, gain])
    assert model.table.read([0]).item() == 9.5


def test_a_tx_that_needs_the_arguments_of_a_step_is_refused_by_the_first():
    def update(grads, state, params=None, *, limit):
        return optax.clip_by_global_norm(limit).update(grads, state)

    tx, model = optax.GradientTransformationExtraArgs(lambda _: (), update), Model()
    optimizer = jembed.Optimizer(model, tx, sparse=optim.sgd(0.5))
    with pytest.raises(ValueError, match="couples the parameters"):
        optimizer.update(model, gradient_of(model), limit=1.0)
    assert_equal(model.table.embedding[...], ROWS)


@pytest.mark.parametrize("sharding", [None, pytest.param("x", marks=needs_8_devices)])
@pytest.mark.parametrize("shape", [(4,), (4, 2), (4, 2, 3)])
def test_an_array_that_the_loss_does_not_read_takes_no_step(shape, sharding):
    params = {name: jnp.ones(shape) for name in ("used", "unused", "dense")}
    if sharding:
        params = put(params, make_mesh(2, explicit=True), sharding)
    rule = optim.sgd(0.5, weight_decay=0.1)
    tx = optax.chain(optax.add_decayed_weights(0.1), optax.sgd(0.5))
    optimizer = jembed.TreeOptimizer(tx, sparse={"used": rule, "unused": rule})
    with jax.set_mesh(params["used"].sharding.mesh if sharding else None):
        grads = jax.jit(jembed.grad(lambda params: params["used"].sum()))(params)
        grads = jax.jit(optim.accumulate)([grads, optim.scale(grads, 2)])
        stepped = jax.jit(optimizer.apply)(params, optimizer.init(params), grads)[0]
    assert_equal(stepped["unused"], np.ones(shape))
    assert_close(stepped["dense"], np.full(shape, 0.95))
    assert jax.tree.map(jax.typeof, stepped) == jax.tree.map(jax.typeof, params)


def test_a_mask_may_be_a_tree_of_the_whole_model():
    model = Model()
    mask = jax.tree.map(lambda _: True, nnx.as_pure(nnx.state(model, nnx.Param)))
    tx = optax.adamw(0.5, weight_decay=1, mask=mask)
    optimizer = jembed.Optimizer(model, tx, sparse=optim.sgd(0.5))
    nnx.jit(lambda m, o: o.update(m, gradient_of(m)))(model, optimizer)
    assert_close(model.gain[...], [0, 0])
    assert_equal(model.table.embedding[...], [[9.5], [20]])


def test_a_rule_of_optax_gets_the_arguments_of_the_step():
    def update(grads, state, params=None, *, value):
        return jax.tree.map(lambda grad: -value * grad, grads), state

    by_value = optax.GradientTransformationExtraArgs(lambda _: optax.EmptyState(), update)
    model = Model()
    optimizer = jembed.Optimizer(model, optax.sgd(1), sparse=optim.from_optax(by_value))
    optimizer.update(model, gradient_of(model), value=3.0)
    assert_equal(model.table.embedding[...], [[7], [20]])


def test_a_table_can_be_trained_with_reduce_on_plateau():
    tx = optax.chain(optax.sgd(1), optax.contrib.reduce_on_plateau(0.5, patience=1))
    model = Model()
    optimizer = jembed.Optimizer(model, tx, sparse=optim.from_optax(tx))
    step = nnx.jit(lambda m, o: o.update(m, gradient_of(m), value=jnp.float32(1)))
    for _ in range(3):
        step(model, optimizer)
    assert 10 - model.table.read([0]).item() == 1 - model.gain[0] == 1.75


def test_adafactor_is_refused_where_it_would_share_its_state():
    tx = optax.adafactor(0.1, multiply_by_parameter_scale=False, clipping_threshold=None)
    with pytest.raises(ValueError, match="not element-wise"):
        optim.from_optax(tx).init(np.ones((200, 150), np.float32))


NOTHING = {
    "an empty bag": lambda table: jembed.embedding_bag(table, jembed.Bags.from_lists([[]])),
    "no bags": lambda table: jembed.embedding_bag(table, jembed.Bags.from_lists([]), mode="mean"),
    "no ids": lambda table: jembed.embedding(table, np.zeros((3, 0), int)),
    "no ids in bags": lambda table: jembed.embedding(table, jembed.Bags.from_lists([[]])),
    "no slices": lambda table: jembed.index_select(table, np.zeros(0, int)),
    "no lookup": lambda table: jnp.ones(()),
}


@pytest.mark.parametrize("rule", [optim.sgd(0.1, weight_decay=1), optim.ftrl(0.1)], ids=str)
@pytest.mark.parametrize("look_up", NOTHING.values(), ids=NOTHING)
def test_a_batch_with_no_ids_touches_no_row(rule, look_up):
    grad = jembed.grad(lambda table: look_up(table).sum())(ROWS)
    assert_equal(rule.apply(ROWS, rule.init(ROWS), grad)[0], ROWS)

    optimizer, params = jembed.TreeOptimizer(optax.sgd(1), sparse={"w": rule}), {"w": ROWS}

    @jax.jit
    def step(params):
        grads = jembed.grad(lambda params: look_up(params["w"]).sum())(params)
        return optimizer.apply(params, optimizer.init(params), grads)[0]

    assert_equal(step(params)["w"], ROWS)


def test_ftrl_goes_on_from_the_row_that_it_finds(implementation):
    rule, table = optim.ftrl(0.05), jnp.array([[0.5, 4]])
    look_up = lambda table: jembed.embedding(table, [0], implementation=implementation)
    grad = jembed.grad(lambda table: 1e-5 * look_up(table).sum())(table)
    stepped, state = rule.apply(table, rule.init(table), grad)
    assert_close(stepped, table)
    assert_close(rule.apply(-3 * table, state, grad)[0], -3 * table)  # As after `write`.


def test_a_group_of_one_gradient_is_not_taken_for_a_stack():
    def make():
        model = nnx.Linear(2, 2, kernel_init=nnx.initializers.zeros, rngs=nnx.Rngs(0))
        return model, jembed.Optimizer(model, optax.sgd(-1))

    gradient = jembed.grad(lambda model: model(jnp.array([1.0, 10.0])).sum())
    model, optimizer = make()
    optimizer.update(model, optim.accumulate(*[gradient(model)]))
    assert_equal(model.kernel[...], [[1, 1], [10, 10]])

    model, optimizer = make()
    compiled = jax.jit(gradient)(model)
    with pytest.raises(ValueError, match="list of gradients"):
        optimizer.update(model, optim.accumulate(compiled))
    with pytest.raises(ValueError, match="list of gradients"):
        optimizer.update(model, jax.tree.map(lambda grad: jnp.stack([grad] * 3), compiled))
    optimizer.update(model, optim.accumulate([compiled]))
    assert_equal(model.kernel[...], [[1, 1], [10, 10]])
