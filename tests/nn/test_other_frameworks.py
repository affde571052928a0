"""Linen, Equinox and plain pytrees."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen as nn
from flax import serialization
from flax.training import train_state

import jembed
from jembed import SparseGrad, Table, optim

from support import (
    assert_close,
    assert_equal,
    assert_trees_close,
    normal,
    snapshot,
    temporary_bytes,
)

pytestmark = pytest.mark.standard_promotion

IDS = np.random.default_rng(0).integers(0, 6, (4, 5, 3))
KEY = jax.random.key(0)


class Model(nn.Module):
    embed: type
    bag: type | None = None

    @nn.compact
    def __call__(self, ids):
        tokens = self.embed(9, 4, name="tokens")
        if self.bag:
            tags = self.bag(7, 4, mode="mean", name="tags")(ids)
        else:
            tags = self.embed(7, 4, name="tags")(ids).mean(axis=1)
        return nn.Dense(1)(tokens(ids[:, 0]) * tags).sum()


def fit(state, grad, batches=IDS):
    @functools.partial(jax.jit, donate_argnums=0)
    def step(state, batch):
        loss = lambda params: jnp.sin(state.apply_fn({"params": params}, batch)).sum()
        return state.apply_gradients(grads=grad(loss)(state.params))

    return functools.reduce(step, batches, state)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"dtype": jnp.bfloat16},
        {"embedding_init": nn.with_partitioning(nn.initializers.normal(), ("x", None))},
        {"promote_dtype": lambda *arrays, dtype, inexact=True: [2 * array for array in arrays]},
    ],
)
def test_embed_replaces_linen_s(placement, options):
    ours, theirs = (
        jembed.linen.Embed(9, 4, placement=placement, **options),
        nn.Embed(9, 4, **options),
    )
    params, ids, query = theirs.init(KEY, IDS), jnp.asarray(IDS), normal(2, 4)
    assert jax.tree.structure(ours.init(KEY, IDS)) == jax.tree.structure(params)
    assert snapshot(ours.init(KEY, IDS)) == snapshot(params)
    assert_equal(ours.apply(params, ids), theirs.apply(params, ids))
    assert_equal(*(module.apply(params, query, method="attend") for module in (ours, theirs)))
    with pytest.raises(ValueError, match=r"shape \(9, 4\), but its module needs \(8, 4\)"):
        jembed.linen.Embed(8, 4).apply(params, ids)


@pytest.mark.parametrize("boxed", [False, True])
def test_train_state_matches_linen_s(placement, boxed):
    options = (
        {"embedding_init": nn.with_partitioning(nn.initializers.normal(1), (None, None))}
        if boxed
        else {}
    )
    twins = (jembed.linen.Embed, jembed.linen.EmbeddingBag)
    ours = Model(*(functools.partial(twin, placement=placement, **options) for twin in twins))
    theirs = Model(functools.partial(nn.Embed, **options))
    state = jembed.linen.TrainState.create(
        apply_fn=ours.apply,
        params=ours.init(KEY, IDS[0])["params"],
        tx=optax.sgd(0.3),
        sparse={"tokens": optim.sgd(0.3), "tags": optim.from_optax(optax.sgd(0.3))},
        clip_norm=0.2,
    )
    expected = train_state.TrainState.create(
        apply_fn=theirs.apply,
        params=theirs.init(KEY, IDS[0])["params"],
        tx=optax.chain(optax.clip_by_global_norm(0.2), optax.sgd(0.3)),
    )
    state = fit(state, jembed.grad)
    assert_trees_close(state.params, fit(expected, jax.grad).params)
    assert state.step == 4


def test_a_linen_collection(placement):
    first = {"a": normal(6, 2), "b": normal(7, 2), "c": normal(8, 3)}
    tables = {
        n: Table(*rows.shape, embedding_init=rows, placement=placement) for n, rows in first.items()
    }
    collection = jembed.linen.EmbeddingCollection(tables, {"x": "b"})
    batches = [collection.pack({"a": ids, "x": ids[:, :2]}) for ids in IDS]
    params = collection.init(KEY, batches[0])["params"]
    state = jembed.linen.TrainState.create(
        apply_fn=functools.partial(collection.apply, concat=True),
        params=params,
        tx=optax.sgd(1),
        sparse={"a": optim.frozen(), "b": optim.sgd(0.1), "c": optim.adam(1, weight_decay=0.5)},
    )
    state = fit(state, jembed.grad, batches)
    state = serialization.from_bytes(state, serialization.to_bytes(state))

    expected = {**first, "b": jnp.asarray(first["b"])}
    gradient = jax.grad(lambda table, ids: jnp.sin(table[ids].sum(1)).sum())
    for ids in IDS:
        expected["b"] -= 0.1 * gradient(expected["b"], ids[:, :2])
    every_row = {name: np.arange(len(rows)) for name, rows in first.items()}
    for params in (state.params, serialization.to_state_dict(state.params)):
        assert_trees_close(collection.apply({"params": params}, every_row), expected)


def test_linen_tables_draw_different_values():
    collection = jembed.linen.EmbeddingCollection({name: Table(2, 3) for name in "ab"})
    rows, _ = collection.init_with_output(KEY, {"a": [0], "b": [0]})
    assert not np.allclose(rows["a"], rows["b"])


def test_a_train_state_steps_in_place():
    module = jembed.linen.EmbeddingBag(1 << 20, 8)

    def create():
        params = module.init(KEY, IDS[0])["params"]
        options = {"tx": optax.sgd(1), "sparse": optim.adam(0.1)}
        return jembed.linen.TrainState.create(apply_fn=module.apply, params=params, **options)

    def step(state, ids):
        grads = jembed.grad(lambda p: module.apply({"params": p}, ids).sum())(state.params)
        return state.apply_gradients(grads=grads)

    assert (
        temporary_bytes(jax.jit(step, donate_argnums=0).lower(jax.eval_shape(create), IDS[0]))
        < 1 << 20
    )


def test_equinox(implementation):
    eqx = pytest.importorskip("equinox")

    class Net(eqx.Module):
        tokens: eqx.nn.Embedding
        head: eqx.nn.MLP

    def trained(look_up, grad, init, apply):
        net = Net(eqx.nn.Embedding(9, 4, key=KEY), eqx.nn.MLP(4, 1, 3, 1, key=KEY))
        params, static = eqx.partition(net, eqx.is_inexact_array)

        def loss(params, ids):
            net = eqx.combine(params, static)
            return jnp.sin(jax.vmap(net.head)(look_up(net.tokens.weight, ids))).sum()

        step = eqx.filter_jit(lambda carry, ids: apply(*carry, grad(loss)(carry[0], ids)))
        return functools.reduce(step, IDS, (params, init(params)))[0]

    tx, rule = optax.adagrad(0.1, eps=0), optim.adagrad(0.1, eps=0, initial_accumulator_value=0.1)
    optimizer = jembed.TreeOptimizer(tx, sparse={"tokens.weight": rule})

    def dense_apply(params, state, grads):
        changes, state = tx.update(grads, state)
        return eqx.apply_updates(params, changes), state

    pool = functools.partial(jembed.embedding_bag, implementation=implementation)
    assert_trees_close(
        trained(pool, jembed.grad, optimizer.init, optimizer.apply),
        trained(lambda table, ids: table[ids].sum(axis=1), jax.grad, tx.init, dense_apply),
    )


def test_two_tables_never_share_a_state():
    table = {"embedding": jnp.ones((3, 1))}
    optimizer = jembed.TreeOptimizer(optax.sgd(1), sparse=optim.adam(1))
    with pytest.raises(ValueError, match=r"two tables have the path 'a\.b'"):
        optimizer.init({"a.b": table, "a": {"b": table}})


def test_a_plain_dict():
    params = {
        "a": {"embedding": jnp.ones((3, 1))},
        "unused": {"embedding": jnp.ones((3, 1))},
        "bias": jnp.ones(3),
    }

    def loss(params):
        return (
            jembed.embedding(params["a"]["embedding"], [1]) * jembed.index_select(params["bias"], 2)
        ).sum()

    rule, grads = optim.sgd(0.25, weight_decay=1), jembed.grad(loss)(params)
    assert isinstance(grads["unused"]["embedding"], SparseGrad)
    for sparse, bias in [
        (rule, 0.5),
        ({"bias": rule, ...: rule}, 0.5),
        ({"bias": optim.frozen(), ...: rule}, 1),
    ]:
        optimizer = jembed.TreeOptimizer(optax.sgd(0.5), sparse=sparse)
        stepped, state = optimizer.apply(params, optimizer.init(params), grads)
        assert_close(stepped["a"]["embedding"][:, 0], [1, 0.5, 1])
        assert_close(stepped["bias"], [1, 1, bias])
        assert_equal(stepped["unused"]["embedding"], params["unused"]["embedding"])
    with pytest.raises(ValueError, match="structure of the parameters"):
        optimizer.apply(params, state, grads["a"])
    with pytest.raises(ValueError, match="rule for 'b'"):
        jembed.TreeOptimizer(optax.sgd(1), sparse={"b": rule}).init(params)
