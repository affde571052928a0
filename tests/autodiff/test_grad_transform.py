"""jembed.grad takes and returns what nnx.grad and jax.grad do."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from flax.errors import TraceContextError

import jembed
from jembed import SparseGrad

from support import W, assert_equal, assert_trees_close, dense

IDS = np.array([[1, 2], [2, 3], [0, 0]])


class Model(nnx.Module):
    def __init__(self, rngs):
        self.bag = jembed.EmbeddingBag(4, 3, rngs=rngs)
        self.same_bag = self.bag
        self.unused = jembed.Embed(4, 3, rngs=rngs)
        self.norm = nnx.BatchNorm(3, rngs=rngs)
        self.dropout = nnx.Dropout(0.5, rngs=rngs)

    def __call__(self, ids):
        hidden = self.dropout(self.norm(self.bag(ids) + self.same_bag(ids[::-1])))
        self.sow(nnx.Intermediate, "hidden", hidden)
        return jnp.sin(hidden).sum()


def state_of(model):
    return nnx.state(model, nnx.Not(nnx.RngKey))


@pytest.mark.parametrize("wrap", [lambda f: f, nnx.jit])
def test_changes_of_state_are_kept(wrap):
    ours, theirs = Model(nnx.Rngs(0)), Model(nnx.Rngs(0))
    for _ in range(2):
        result = wrap(jembed.value_and_grad(lambda model, ids: model(ids)))(ours, IDS)
        expected = wrap(nnx.value_and_grad(lambda model, ids: model(ids)))(theirs, IDS)
        assert jax.tree.structure(dense(result)) == jax.tree.structure(expected)
        assert_trees_close(result, expected)
        assert_trees_close(state_of(ours), state_of(theirs))
    assert ours.bag is ours.same_bag
    assert isinstance(result[1]["bag"]["embedding"].get_value(), SparseGrad)
    assert_equal(result[1]["unused"]["embedding"].get_value().ids, [-1])


def test_modules_that_are_not_differentiated_change_too():
    def loss(scale, models):
        return scale * models["model"](IDS)

    ours, theirs = Model(nnx.Rngs(0)), Model(nnx.Rngs(0))
    assert_trees_close(jembed.grad(loss)(2.0, models={"model": ours}), theirs(IDS))
    assert_trees_close(state_of(ours), state_of(theirs))


def in_a_scan_over_layers(model, ids):
    apply = nnx.remat(lambda hidden, layer: jnp.tanh(layer(hidden)))
    return nnx.scan(apply, in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)(model.bag(ids), model.layers)


@pytest.mark.parametrize(
    "forward",
    [
        nnx.remat(lambda model, ids: model.dropout(model.norm(model.bag(ids)))),
        nnx.jit(lambda model, ids: model.norm(model.bag(ids))),
        in_a_scan_over_layers,
    ],
)
def test_the_loss_of_a_microbatch_may_use_the_transforms_of_nnx(forward):
    def gradients(grad, model):
        loss = lambda model, ids: jnp.sin(forward(model, ids)).sum()
        stacked = jax.lax.scan(lambda _, ids: (None, grad(loss)(model, ids)), None, IDS[:, None])[1]
        return jembed.optim.accumulate(stacked)

    model = Model(nnx.Rngs(0))
    keys = jax.random.split(jax.random.key(0), 2)
    model.layers = nnx.vmap(lambda key: nnx.Linear(3, 3, rngs=nnx.Rngs(key)))(keys)
    model.eval()
    found = nnx.jit(gradients, static_argnums=0)(jembed.grad, model)
    whole = nnx.grad(lambda model: jnp.sin(forward(model, IDS)).sum())(model)
    assert_trees_close(found, whole)
    assert isinstance(found["bag"]["embedding"].get_value(), SparseGrad)


def test_a_change_that_a_scan_would_lose_is_refused():
    grad = jembed.grad(lambda model, ids: model.dropout(model.bag(ids)).sum())
    model = Model(nnx.Rngs(0))
    with pytest.raises(TraceContextError, match=r"changes dropout\.rngs\.count.*nnx\.scan"):
        jax.lax.map(lambda ids: grad(model, ids), IDS[:, None])


def test_argnums_and_diff_state():
    def loss(ids, model, scale, extra):
        return model(ids) * scale["by"] * extra[...]

    argnums = (2, nnx.DiffState(1, jembed.TableParam), 3)

    def gradients(grad):
        return grad(loss, argnums=argnums)(
            IDS, Model(nnx.Rngs(0)), {"by": 2.0}, nnx.Param(jnp.array(3.0))
        )

    ours = gradients(jembed.grad)
    assert set(ours[1]) == {"bag", "unused"}
    assert_trees_close(ours, gradients(nnx.grad))


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit])
def test_aux_may_hold_anything(wrap):
    @jembed.value_and_grad(has_aux=True)
    def loss(table, *, label):
        rows = jembed.embedding(table, [1, 3])
        return rows.sum(), {"rows": rows, "label": label, "zeros": jnp.zeros_like(table)}

    @wrap
    def run(table):
        (value, aux), grad = loss(table, label="train")
        assert aux.pop("label") == "train"
        return value, aux, grad

    expected = 10, {"rows": [[2], [8]], "zeros": 0 * W}, np.array([[0], [1], [0], [1]])
    result = dense(run(W))
    for actual, wanted in zip(
        jax.tree.leaves(result), [10, *expected[1].values(), expected[2]], strict=True
    ):
        assert_equal(actual, wanted)


def test_outside_jit_the_loss_sees_real_values():
    def loss(table, ids):
        rows = jembed.embedding(table, ids + 1)
        return rows.sum() if rows.sum() > 3 else -rows.sum()

    assert_equal(jembed.grad(loss)(W, jnp.array([0])).to_dense()[:, 0], [0, -1, 0, 0])
    with pytest.raises(IndexError):
        jembed.grad(loss)(W, jnp.array([3]))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jembed.grad(lambda t: t)(W), r"float scalar, but it is float32\[4,1\]"),
        (lambda: jembed.grad(lambda t: (t.sum(), 1))(W), "has_aux=True"),
        (lambda: jembed.grad(lambda t: t.sum(), has_aux=True)(W), r"\(loss, aux\)"),
        (lambda: jembed.grad(lambda ids: 1.0)(IDS), "only floats have a gradient"),
        (lambda: jembed.grad(lambda t: t.sum(), argnums=1)(W), "1 positional"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(TypeError, match=message):
        call()
