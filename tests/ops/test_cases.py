"""Small forms of faults that users met in other libraries."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jembed
from jembed import Bags, optim

from support import MODES, W, assert_close, assert_equal, normal, snapshot


def bag_model(placement, table=W, **options):
    rngs = nnx.Rngs(0)
    return jembed.EmbeddingBag(
        *table.shape, embedding_init=table, placement=placement, rngs=rngs, **options
    )


def total(model, bags):
    return model(bags).astype(jnp.float32).sum()


@nnx.jit(donate_argnums=(0, 1))
def step(model, optimizer, bags):
    loss, grads = jembed.value_and_grad(total)(model, bags)
    optimizer.update(model, grads)
    return loss


def gradient(model, bags):
    return jembed.grad(total)(model, bags)["embedding"].get_value().to_dense()[:, 0]


def changed_rows(model, bags):
    """With weight decay, which would also show a step with a gradient of zero."""
    before = np.array(model.embedding[...])
    optimizer = jembed.Optimizer(model, optax.sgd(1), sparse=optim.adam(0.1, weight_decay=0.5))
    step(model, optimizer, bags)
    return list(np.flatnonzero(model.embedding[...] != before))


def test_empty_bags(placement):
    bags = Bags([0, 1], [0, 0, 2, 2])
    assert_equal(bag_model(placement, mode="mean")(bags)[:, 0], [0, 1.5, 0])
    assert_equal(gradient(bag_model(placement, mode="mean"), bags), [0.5, 0.5, 0, 0])
    assert_equal(bag_model(placement, -W, mode="max")(bags)[:, 0], [0, -1, 0])


@pytest.mark.parametrize("mode", MODES)
def test_ids_past_the_last_offset(placement, mode):
    model, bags = bag_model(placement, mode=mode), Bags([0, 1, 2, 3], [0, 1, 2])
    assert_equal(model(bags)[:, 0], [1, 2])
    assert_equal(gradient(model, bags), [1, 1, 0, 0])
    assert changed_rows(model, bags) == [0, 1]


def test_a_padding_id_that_is_a_row(placement):
    model, ids = bag_model(placement, mode="mean", padding_id=0), np.array([[1, 2, 0], [0, 0, 0]])
    assert_equal(model(ids)[:, 0], [3, 0])
    assert changed_rows(model, ids) == [1, 2]


def test_minus_one_never_wraps(placement):
    model, ids = bag_model(placement, padding_id=-1), np.array([[1, -1]])
    assert_equal(model(ids), [[2]])
    assert_equal(bag_model(placement)(Bags.from_padded(ids)), [[2]])
    assert changed_rows(model, ids) == [1]


def test_max(placement):
    model = bag_model(placement, mode="max")
    assert_equal(model([[0, 2]]), [[4]])
    assert_equal(gradient(model, [[0, 2]]), [0, 0, 1, 0])


def test_a_traced_bad_id_trains_no_row(placement):
    model = bag_model(placement)
    with pytest.warns(jembed.BadIdWarning, match="is 99"):
        assert changed_rows(model, np.array([[1, 99]])) == [1]


@pytest.mark.parametrize("param_dtype", [jnp.bfloat16, jnp.float32])
@pytest.mark.parametrize("module", [jembed.Embed, jembed.EmbeddingBag])
def test_a_gradient_of_1000_in_bfloat16(placement, module, param_dtype):
    options = {"dtype": jnp.bfloat16, "param_dtype": param_dtype, "placement": placement}
    model, ids = module(4, 1, **options, rngs=nnx.Rngs(0)), np.ones((1000, 1), int)
    assert_equal(gradient(model, ids), [0, 1000, 0, 0])
    assert_equal(nnx.grad(total)(model, ids)["embedding"][...][:, 0], [0, 1000, 0, 0])


def test_batches_of_one_capacity_share_a_compilation(implementation):
    traces = []

    @jax.jit
    def pool(bags):
        traces.append(bags)
        return jembed.embedding_bag(W, bags, implementation=implementation)

    assert_equal(pool(Bags.from_lists([[0, 1], [2, 3, 3]], capacity=8)), [[3], [20]])
    assert_equal(pool(Bags.from_lists([[0] * 6, [3]], capacity=8)), [[6], [8]])
    assert len(traces) == 1


def test_two_microbatches_make_one_step(implementation):
    grad = jembed.grad(lambda t: jembed.embedding(t, [2], implementation=implementation).sum())
    rule = optim.adagrad(0.5)
    table, state = rule.apply(W, rule.init(W), optim.accumulate(grad(W), grad(W)))
    assert_equal(state.slots["accumulator"][:, 0], [0, 0, 4, 0])
    assert_close(table[:, 0], [1, 2, 3.5, 8])
    assert state.count == 1


def test_adam_leaves_other_rows_and_their_moments_alone(placement):
    model = bag_model(placement)
    optimizer = jembed.Optimizer(model, optax.sgd(1), sparse=optim.adam(0.1))

    def first_rows():
        arrays = jax.tree.leaves((model, optimizer.table_states))
        return [float(array[0, 0]) for array in arrays if array.ndim]

    step(model, optimizer, np.array([[0]]))
    before = first_rows()
    assert_close(np.array(before), [0.9, 0.1, 0.001])
    step(model, optimizer, np.array([[1]]))
    assert first_rows() == before


def test_steps_repeat_bit_for_bit_whatever_is_looked_up_between_them(placement):
    rule, tx = optim.rowwise_adagrad(0.1), optax.sgd(1)
    ids = np.random.default_rng(0).integers(0, 5, (64, 8))

    def train(evaluate):
        model = bag_model(placement, normal(5, 8), param_dtype=jnp.bfloat16, mode="sqrtn")
        optimizer = jembed.Optimizer(model, tx, sparse=rule)
        for _ in range(2):
            step(model, optimizer, ids)
            if evaluate:
                nnx.jit(total)(model, ids[::-1])
        return snapshot((model, optimizer))

    assert train(evaluate=True) == train(evaluate=False)


def test_one_id_40960_times(implementation):
    ids, cotangent = np.full((2048, 20), 3), np.arange(2048, dtype=np.float32)[:, None] % 7

    def loss(table):
        return (jembed.embedding_bag(table, ids, implementation=implementation) * cotangent).sum()

    rule = optim.sgd(1)
    table, _ = rule.apply(W, rule.init(W), jembed.grad(loss)(W))
    assert_equal(table[:, 0], [1, 2, 4, 8 - 20 * cotangent.sum()])


@pytest.mark.large
def test_a_row_past_element_2_to_the_31(fully_optimized, implementation):
    if implementation == "pallas" and jax.default_backend() == "cpu":
        pytest.skip("the cubin test checks the addresses; the interpreter would copy 4 GiB")
    num_rows, width = 2**24 + 8, 128
    rule, ids = optim.sgd(1), jnp.array([[num_rows - 2], [6]], jnp.int32)
    pool = functools.partial(jembed.embedding_bag, implementation=implementation)

    @functools.partial(jax.jit, donate_argnums=0)
    def train(table, ids):
        cotangent = jnp.array([[3], [5]], table.dtype)
        grad = jembed.grad(lambda t: (pool(t, ids) * cotangent).sum())(table)
        return rule.apply(table, rule.init(table), grad)[0]

    table = train(jnp.zeros((num_rows, width), jnp.float16), ids)
    assert_equal(table[-3:], np.broadcast_to([[0], [-3], [0]], (3, width)))
    assert_equal(pool(table, ids), np.broadcast_to([[-3], [-5]], (2, width)))
