import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jembed
from jembed import optim

from support import assert_close, assert_equal, assert_trees_close, snapshot

pytestmark = pytest.mark.standard_promotion

IDS = np.random.default_rng(0).integers(0, 6, (5, 4, 3))


class Model(nnx.Module):
    def __init__(self, embed=jembed.Embed, **options):
        rngs = nnx.Rngs(0)
        self.user = embed(9, 4, rngs=rngs, **options)
        self.tower = nnx.Dict(item=embed(8, 4, rngs=rngs, **options))
        self.head = nnx.Linear(4, 1, rngs=rngs)

    def __call__(self, ids):
        return self.user(ids[:, 0]) * self.tower.item(ids).sum(axis=1)


def loss_fn(model, ids, scale=1.0):
    return ((model.head(model(ids)) - 1) ** 2).mean() * scale


def tied_loss(model, ids, scale=1.0):
    return loss_fn(model, ids) + jax.nn.logsumexp(model.tower.item.attend(model(ids)))


def fit(model, optimizer, grad=jembed.grad, loss=loss_fn, scales=(1.0,) * 5):
    @nnx.jit(donate_argnums=(0, 1))
    def step(model, optimizer, ids, scale):
        optimizer.update(model, grad(loss)(model, ids, scale))

    for ids, scale in zip(IDS, scales, strict=False):
        step(model, optimizer, ids, scale)
    return nnx.state(model)


def fit_flax(tx, loss=loss_fn, wrt=nnx.Param):
    model = Model(nnx.Embed)
    grad = lambda f: nnx.grad(f, argnums=nnx.DiffState(0, wrt))
    return fit(model, nnx.Optimizer(model, tx, wrt=wrt), grad, loss)


@pytest.mark.parametrize("loss", [loss_fn, tied_loss])
@pytest.mark.parametrize("clip_norm", [None, 0.05])
def test_sgd_matches_flax_with_optax(placement, loss, clip_norm):
    model, schedule = Model(placement=placement), optax.exponential_decay(0.3, 2, 0.5)
    options = {"sparse": optim.sgd(schedule), "clip_norm": clip_norm}
    optimizer = jembed.Optimizer(model, optax.sgd(schedule), **options)
    clip = optax.clip_by_global_norm(clip_norm) if clip_norm else optax.identity()
    expected = fit_flax(optax.chain(clip, optax.sgd(schedule)), loss)
    assert_trees_close(fit(model, optimizer, loss=loss), expected)
    assert optimizer.step[...] == 5


@pytest.mark.parametrize("grad", [jembed.grad, nnx.grad])
def test_without_a_rule_tables_go_through_optax(placement, grad):
    model, tx = Model(placement=placement), optax.adamw(0.1)
    assert_trees_close(fit(model, jembed.Optimizer(model, tx), grad), fit_flax(tx), slack=5)


def test_flax_can_train_the_modules_by_itself(placement):
    model, tx = Model(placement=placement), optax.lion(0.1)
    assert_trees_close(fit(model, nnx.Optimizer(model, tx, wrt=nnx.Param), nnx.grad), fit_flax(tx))


def test_adagrad_matches_dense_optax(placement):
    model = Model(placement=placement)
    rule = optim.adagrad(0.1, eps=0, initial_accumulator_value=0.1)
    optimizer = jembed.Optimizer(model, optax.adagrad(0.1, eps=0), sparse=rule)
    assert_trees_close(fit(model, optimizer), fit_flax(optax.adagrad(0.1, eps=0)))


@pytest.mark.parametrize("key", ["tower.item", "tower/item", "module", ...])
def test_a_rule_for_each_table(key):
    model = Model()
    key = model.tower.item if key == "module" else key
    optimizer = jembed.Optimizer(model, optax.adam(0.1), sparse={key: optim.sgd(0.5), "user": None})
    is_item = lambda path, _: "sgd" if "item" in jax.tree_util.keystr(path) else "adam"
    labels = lambda params: jax.tree.map_with_path(is_item, params)
    tx = optax.partition({"sgd": optax.sgd(0.5), "adam": optax.adam(0.1)}, labels)
    assert_trees_close(fit(model, optimizer), fit_flax(tx), slack=5)
    assert list(optimizer.table_states) == ["tower.item"]


@pytest.mark.parametrize("by_wrt", [False, True])
def test_a_frozen_table_neither_changes_nor_counts_in_the_norm(by_wrt):
    model, others = Model(), nnx.All(nnx.Param, nnx.Not(nnx.PathContains("user")))
    options = {"wrt": others, "sparse": optim.sgd(0.3)}
    if not by_wrt:
        options = {"sparse": {"user": optim.frozen(), ...: optim.sgd(0.3)}}
    optimizer = jembed.Optimizer(model, optax.sgd(0.3), clip_norm=0.05, **options)
    tx = optax.chain(optax.clip_by_global_norm(0.05), optax.sgd(0.3))
    assert_trees_close(fit(model, optimizer), fit_flax(tx, wrt=others))
    assert_equal(model.user.embedding[...], Model().user.embedding[...])


@pytest.mark.parametrize("bad", [np.inf, np.nan])
@pytest.mark.parametrize("loss", [loss_fn, lambda m, ids, scale: tied_loss(m, ids) * scale])
def test_a_nonfinite_step_is_skipped_whole(placement, loss, bad):
    model = Model(placement=placement)
    sparse = {"user": optim.from_optax(optax.adam(0.1)), ...: optim.adam(0.1)}
    optimizer = jembed.Optimizer(model, optax.adam(0.1), sparse=sparse, skip_nonfinite=True)

    @nnx.jit(donate_argnums=(0, 1))
    def step(model, optimizer, scale):
        optimizer.update(model, jembed.grad(loss)(model, IDS[0], scale))

    states = [snapshot((model, optimizer))]
    for scale in (1.0, bad, 1.0):
        step(model, optimizer, scale)
        states.append(snapshot((model, optimizer)))
    assert states[0] != states[1] == states[2] != states[3]
    assert optimizer.step[...] == 2


def test_microbatches_in_a_scan_equal_one_batch(placement):
    def by_microbatches(loss):
        def grads(model, ids, scale):
            each = jax.lax.map(lambda part: jembed.grad(loss)(model, part), ids.reshape(2, 2, 3))
            return optim.accumulate(each, mean=True)

        return grads

    def trained(grad):
        model = Model(placement=placement)
        return fit(model, jembed.Optimizer(model, optax.adam(0.1), sparse=optim.adagrad(0.1)), grad)

    assert_trees_close(trained(by_microbatches), trained(jembed.grad), slack=5)


def test_steps_outside_jit_and_inside_nnx_scan():
    def step(carry, ids):
        carry[1].update(carry[0], jembed.grad(loss_fn)(carry[0], ids))
        return carry

    def start():
        model = Model()
        return model, jembed.Optimizer(model, optax.adam(0.1), sparse=optim.adagrad(0.1))

    eager, scanned = start(), start()
    for ids in IDS:
        step(eager, ids)
    nnx.scan(step, in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)(scanned, IDS)
    assert_trees_close(eager[0], fit(*start()), slack=5)
    assert_trees_close(scanned, eager, slack=5)


def test_modules_as_pytrees_under_jax_jit():
    @jax.jit
    def step(model, optimizer, ids):
        optimizer.update(model, jembed.grad(loss_fn)(model, ids))
        return model, optimizer

    model = Model()
    carry = model, jembed.Optimizer(model, optax.sgd(0.3), sparse=optim.sgd(0.3))
    for ids in IDS:
        carry = step(*carry, ids)
    assert_trees_close(carry[0], fit_flax(optax.sgd(0.3)))


def test_a_plain_param_that_is_looked_up_belongs_to_optax():
    model = nnx.Dict(rows=nnx.Param(jnp.ones((3, 1))), table=jembed.Embed(2, 1, rngs=nnx.Rngs(0)))
    optimizer = jembed.Optimizer(model, optax.sgd(0.25), sparse=optim.sgd(9))
    optimizer.update(model, jembed.grad(lambda m: jembed.embedding(m.rows[...], [1]).sum())(model))
    assert_close(model.rows[...], [[1], [0.75], [1]])


def test_it_can_be_made_without_memory():
    def make():
        model = jembed.Embed(10**9, 128, rngs=nnx.Rngs(0))
        return model, jembed.Optimizer(model, optax.sgd(1), sparse=optim.adam(0.1))

    shapes = [leaf.shape for leaf in jax.tree.leaves(nnx.eval_shape(make))]
    assert shapes.count((10**9, 128)) == 3


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"sparse": optax.sgd(1)}, TypeError, "from_optax"),
        ({"tx": optim.sgd(1)}, TypeError, "passed as sparse="),
        ({"sparse": {"usr": optim.sgd(1)}}, ValueError, r"'usr', but .* 'tower\.item', 'user'"),
        ({"sparse": {"user": optim.sgd(1)}}, ValueError, r"no rule for table 'tower\.item'"),
        ({"sparse": optim.sgd(1), "model": Model(nnx.Embed)}, ValueError, "has no table"),
        ({"clip_norm": 0}, ValueError, "clip_norm is 0"),
    ],
)
def test_mistakes_are_named(options, error, message):
    with pytest.raises(error, match=message):
        jembed.Optimizer(**{"model": Model(), "tx": optax.sgd(1), **options})


def test_a_missing_gradient_is_named_and_changes_nothing():
    model = Model()
    optimizer = jembed.Optimizer(model, optax.sgd(1), sparse=optim.sgd(1))
    grads = jembed.grad(loss_fn, nnx.DiffState(0, nnx.Not(nnx.PathContains("user"))))(model, IDS[0])
    before = snapshot((model, optimizer))
    with pytest.raises(ValueError, match=r"none for the table at user\.embedding"):
        optimizer.update(model, grads)
    assert snapshot((model, optimizer)) == before
