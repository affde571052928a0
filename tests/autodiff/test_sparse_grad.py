"""SparseGrad itself, and what people do with gradients between grad and the step."""

import copy
import functools
import operator

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jembed
from jembed import SparseGrad, optim

import reference
from support import assert_close, assert_equal, assert_trees_close, dense, f64, normal, random_bags

PARAMS = {"table": normal(7, 3), "scale": normal(3)}


def loss(params, bags, mode="sum", implementation=None):
    pooled = jembed.embedding_bag(params["table"], bags, mode=mode, implementation=implementation)
    return jnp.sin(pooled * params["scale"][None]).sum()


def dense_grads(bags, mode="sum"):
    def dense_loss(params):
        pooled = reference.dense_embedding_bag(params["table"], bags, mode)
        return jnp.sin(pooled * params["scale"][None]).sum()

    return jax.tree.map(f64, jax.jit(jax.grad(dense_loss))(PARAMS))


@pytest.fixture(scope="module")
def grads():
    return jembed.grad(loss)(PARAMS, random_bags(7, weighted=True))


def test_ids_and_rows(implementation):
    def total(table):
        ids = [[5, 2], [5, -1], [5, 5]]
        return jembed.embedding_bag(table, ids, padding_id=-1, implementation=implementation).sum()

    grad = jembed.grad(total)(PARAMS["table"])
    assert (grad.shape, grad.dtype, grad.ndim) == ((7, 3), jnp.float32, 2)
    for each in (grad, grad.coalesce(), jax.jit(lambda g: g.coalesce())(grad)):
        assert_equal(each.ids, [2, 5, -1, -1, -1, -1])
        assert_equal(each.rows[:, 0], [1, 4, 0, 0, 0, 0])
        assert_equal(each.to_dense()[:, 0], [0, 0, 1, 0, 0, 4, 0])


def test_it_holds_a_row_for_each_bag_and_not_for_each_id():
    table, ids = jax.ShapeDtypeStruct((10**6, 64), jnp.float32), np.zeros((10, 100), int)
    grad = jax.eval_shape(jembed.grad(lambda t: jembed.embedding_bag(t, ids).sum()), table)
    assert sum(leaf.size for leaf in jax.tree.leaves(grad)) == 10 * 64 + 2 * ids.size


@pytest.mark.parametrize(
    "expression",
    [
        lambda a, b: a + b,
        lambda a, b: 2 * a - b / jnp.float32(4),
        lambda a, b: np.float32(3) * -a + jnp.array(0.5) * b,
        lambda a, b: sum([a, b, a]),
    ],
)
def test_arithmetic(grads, expression):
    a, b = grads["table"], jembed.grad(loss)(PARAMS, random_bags(7, seed=1), "max")["table"]
    result = expression(a, b)
    assert isinstance(result, SparseGrad)
    assert_close(result.to_dense(), expression(a.to_dense(), b.to_dense()))


@pytest.mark.parametrize("as_array", [np.asarray, jnp.asarray])
def test_arithmetic_with_an_array(grads, as_array):
    grad, array = grads["table"], as_array(PARAMS["table"])
    assert_close(grad + array, grad.to_dense() + array)
    assert_close(array - grad, array - grad.to_dense())
    with pytest.raises(TypeError, match="only be scaled by a scalar"):
        grad * array
    with pytest.raises(ValueError, match="only be added to a gradient of that shape"):
        grad + 1.0


@pytest.mark.parametrize(
    "misuse",
    [
        lambda g: jax.tree.map(jnp.add, g, g),
        lambda g: jax.tree.map(operator.add, g, g),
        lambda g: jax.tree.map(lambda x: x * 0.5, g),
        lambda g: jax.tree.map(lambda x: x.astype(jnp.bfloat16), g),
        lambda g: jax.tree.map(lambda x: jnp.clip(x, -1, 1), g),
        lambda g: jax.tree.map(jnp.negative, g),
        lambda g: jax.tree.map(lambda x: x.mean(axis=0), g),
        lambda g: jax.tree.map(jnp.linalg.norm, g),
        lambda g: jax.tree.map(jnp.subtract, PARAMS, g),
        lambda g: np.asarray(g["table"]),
        lambda g: optax.tree.norm(g),
        lambda g: optax.clip_by_global_norm(1.0).update(g, optax.EmptyState()),
        lambda g: optax.sgd(1.0).update(g, optax.sgd(1.0).init(PARAMS)),
        lambda g: optax.adam(1.0).update(g, optax.adam(1.0).init(PARAMS)),
    ],
)
def test_code_that_takes_it_for_arrays_fails_and_names_it(grads, misuse):
    with pytest.raises((TypeError, ValueError, NotImplementedError), match="SparseGrad"):
        jax.jit(misuse)(grads)
    with pytest.raises((TypeError, ValueError, NotImplementedError)):
        misuse(grads)


@pytest.mark.parametrize(
    "tx",
    [
        optax.sgd(1),
        optax.sgd(1, 0.9),
        optax.adamw(1),
        optax.adagrad(1),
        optax.clip_by_global_norm(1),
    ],
)
def test_optax_fails_with_the_way_out(tx):
    model = jembed.Embed(3, 2, rngs=nnx.Rngs(0))
    grads = jembed.grad(lambda model: model([1]).sum())(model)
    with pytest.raises((TypeError, ValueError), match=r"SparseGrad.*use jembed\.Optimizer"):
        nnx.jit(nnx.Optimizer.update)(nnx.Optimizer(model, tx, wrt=nnx.Param), model, grads)


def test_optax_may_add_it_to_parameters(grads):
    assert_trees_close(
        optax.apply_updates(PARAMS, grads), optax.apply_updates(PARAMS, dense(grads))
    )


def clip_floats(leaf):
    return jnp.clip(leaf, -2, 2) if jnp.issubdtype(leaf.dtype, jnp.floating) else leaf


def clip_apart(grad):
    floats, others = eqx.partition(grad, eqx.is_inexact_array)
    return eqx.combine(jax.tree.map(clip_floats, floats), others)


@pytest.mark.parametrize("clip", [lambda grad: jax.tree.map(clip_floats, grad), clip_apart])
@pytest.mark.parametrize("compiled", [lambda function: function, jax.jit])
def test_a_map_over_the_floats_gives_the_dense_result_or_is_refused(clip, compiled):
    grad = jembed.grad(lambda table: jembed.embedding(table, [1] * 4).sum())(jnp.ones((3, 1)))
    with pytest.raises(TypeError, match=r"grad\.coalesce\(\)"):
        compiled(clip)(grad)
    assert compiled(clip)(grad.coalesce()).to_dense().tolist() == [[0], [2], [0]]


def test_what_moves_a_gradient_is_not_taken_for_a_map_over_its_floats(grads):
    def apart(grads):
        return eqx.combine(*eqx.partition(grads, eqx.is_inexact_array))

    halve = lambda grads: optim.scale(grads, 0.5)
    for move in (jax.device_get, jax.device_put, jax.block_until_ready, copy.deepcopy, apart):
        assert_trees_close(move(grads), grads)
    for transform in (jax.jit, eqx.filter_jit, jax.checkpoint):
        assert_trees_close(transform(halve)(grads), halve(dense(grads)))
    once = halve(grads)
    assert_trees_close(jax.lax.cond(True, halve, halve, once), halve(once))
    assert_trees_close(jax.lax.fori_loop(0, 1, lambda _, own: halve(own), once), halve(once))
    assert not dense(jax.tree.map(jnp.zeros_like, grads))["table"].any()


def test_norm_and_clipping(implementation):
    bags = random_bags(7, weighted=True)
    grads, expected = jembed.grad(loss)(PARAMS, bags, "sum", implementation), dense_grads(bags)
    norm = np.sqrt(sum((leaf**2).sum() for leaf in expected.values()))
    assert_close(optim.global_norm(grads), norm)
    clipped = optim.clip_by_global_norm(grads, 0.5)
    assert isinstance(clipped["table"], SparseGrad)
    assert_trees_close(clipped, jax.tree.map(lambda g: g * 0.5 / norm, expected))
    assert_trees_close(optim.clip_by_global_norm(grads, 2 * norm), expected)
    assert_trees_close(optim.clip_by_global_norm(optim.scale(grads, 0), 1), optim.scale(grads, 0))


def test_the_norm_of_16_bit_gradients_does_not_overflow():
    assert optim.global_norm({"a": jnp.full(4, 300, jnp.float16), "b": jnp.zeros(2)}) == 600


@pytest.mark.parametrize("mode", ["sum", "max"])
@pytest.mark.parametrize("mean", [False, True])
def test_accumulation(implementation, mode, mean):
    batches = [random_bags(7, seed=i, weighted=True) for i in range(3)]
    each = [dense_grads(bags, mode) for bags in batches]
    expected = jax.tree.map(lambda *g: sum(g) / (3 if mean else 1), *each)
    grad = jax.jit(lambda bags: jembed.grad(loss)(PARAMS, bags, mode, implementation))
    stacked = jax.tree.map(lambda *arrays: np.stack(arrays), *batches)
    separate = [grad(bags) for bags in batches]
    for total in (
        optim.accumulate(*separate, mean=mean),
        optim.accumulate(separate, mean=mean),
        optim.accumulate(jax.lax.scan(lambda _, b: (None, grad(b)), None, stacked)[1], mean=mean),
    ):
        assert isinstance(total["table"], SparseGrad)
        assert_trees_close(total, expected)


def test_accumulating_one_gradient_gives_that_gradient(grads):
    assert_trees_close(optim.accumulate(grads, mean=True), grads)


def test_loss_scaling(implementation):
    def scaled_loss(table, loss_scale):
        rows = jembed.embedding(table, [1], dtype=jnp.float16, implementation=implementation)
        return rows.astype(jnp.float32).sum() * 2.0**-30 * loss_scale

    # On a GPU, XLA otherwise skips a cast to float16 and back.
    @functools.partial(jax.jit, compiler_options={"xla_allow_excess_precision": False})
    def grad(scale):
        return optim.scale(jembed.grad(scaled_loss)(PARAMS["table"], scale), 1 / scale)

    assert_equal(grad(1.0).to_dense()[1], [0] * 3)
    assert_equal(grad(2.0**20).to_dense()[1], [2.0**-30] * 3)
    assert optim.all_finite(grad(2.0**20))
    assert not optim.all_finite(grad(2.0**50))
