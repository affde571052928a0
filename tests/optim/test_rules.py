import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jembed
from jembed import optim

import reference
from support import assert_close, assert_equal, f64, normal, random_bags, snapshot, train

DECAY = {"l2": 0.02, "weight_decay": 0.05}
RULES = [
    ("sgd", {}),
    ("sgd", DECAY),
    ("momentum", {"momentum": 0.8}),
    ("momentum", {"nesterov": True, **DECAY}),
    ("adagrad", {}),
    ("adagrad", {"eps": 0.1, "initial_accumulator_value": 0.5, **DECAY}),
    ("rowwise_adagrad", {}),
    ("rowwise_adagrad", {"eps": 0.1, "initial_accumulator_value": 0.5, **DECAY}),
    ("adam", {}),
    ("adam", {"b1": 0.0, "b2": 0.9, "eps": 0.1, **DECAY}),
    ("partial_rowwise_adam", {}),
    ("partial_rowwise_adam", {"b1": 0.7, "b2": 0.9, "eps": 0.1, **DECAY}),
    ("lamb", {"weight_decay": 0.05}),
    ("lars", {"trust_coefficient": 0.3, "weight_decay": 0.05}),
    ("ftrl", {"l1": 0.7, "l2": 0.3, "beta": 0.5}),
]
NAMES = list(dict(RULES))


def make_batches(num_rows, width, steps):
    """They leave the last two rows alone, and touch the others only now and then."""
    return [
        (random_bags(num_rows - 2, seed=i, weighted=True), normal(6, width, seed=i))
        for i in range(steps)
    ]


@pytest.mark.parametrize(("name", "settings"), RULES)
def test_100_steps_match_float64(implementation, name, settings):
    table, batches = normal(20, 19), make_batches(20, 19, 100)
    table[3] = 0  # LAMB and LARS divide by a norm.
    schedule = optax.linear_schedule(0.05, 0.01, 80)
    trained, state = train(
        getattr(optim, name)(schedule, **settings), table, batches, implementation
    )
    rates = f64(schedule(np.arange(100)))
    expected = reference.train(getattr(reference, name), table, batches, rates.item, **settings)
    assert_close(trained, expected, slack=3)
    assert_equal(trained[-2:], table[-2:])
    assert state.count == 100


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
@pytest.mark.parametrize("name", ["sgd", "rowwise_adagrad", "adam", "lamb"])
def test_a_step_on_a_16_bit_table_is_rounded_once(implementation, name, dtype):
    table = normal(9, 19, dtype=dtype)
    batches = [(bags, cotangent.astype(dtype)) for bags, cotangent in make_batches(9, 19, 1)]
    rule = getattr(optim, name)(0.25, stochastic_rounding=False)
    trained, state = train(rule, table, batches, implementation)
    assert trained.dtype == dtype
    assert all(slot.dtype == jnp.float32 for slot in state.slots.values())
    assert_close(
        trained, reference.train(getattr(reference, name), table, batches, 0.25), slack=0.51
    )


@pytest.mark.parametrize("name", NAMES)
def test_a_gradient_of_zero_on_a_row_of_zeros(implementation, name):
    batches = [(random_bags(3), np.zeros((6, 2), np.float32))]
    table = np.zeros((3, 2), np.float32)
    assert_equal(train(getattr(optim, name)(0.1), table, batches, implementation)[0], table)


@pytest.mark.parametrize("name", NAMES)
def test_a_learning_rate_of_zero_changes_no_row(name):
    rule, table = getattr(optim, name)(optax.linear_schedule(0, 1, 10)), normal(9, 3)
    trained, state = train(rule, table, make_batches(9, 3, 1))
    assert_equal(trained, table)
    assert all(np.isfinite(slot).all() for slot in state.slots.values())


@pytest.mark.parametrize("name", NAMES)
def test_a_dense_gradient_steps_every_row(name):
    table, cotangent, rule = normal(5, 3), normal(5, 3, seed=1), getattr(optim, name)(0.1)
    every_row = [(jembed.Bags(np.arange(5), np.arange(6)), cotangent)]
    trained, _ = rule.apply(table, rule.init(table), cotangent)
    assert_close(trained, reference.train(getattr(reference, name), table, every_row, 0.1))


@pytest.mark.parametrize(
    ("dtype", "start", "step"),
    [(jnp.bfloat16, 1, 2**-11), (jnp.float16, -1, 2**-14), (jnp.float16, 2**-18, 2**-27)],
)
def test_stochastic_rounding_keeps_small_steps(implementation, dtype, start, step):
    table = np.full((64, 35), start, dtype)
    batches = [(jembed.Bags(np.arange(64), np.arange(65)), np.ones((64, 35), dtype))] * 16
    nearest, _ = train(optim.sgd(step, stochastic_rounding=False), table, batches, implementation)
    assert_equal(nearest, table)
    trained, _ = train(optim.sgd(step), table, batches, implementation)
    moved = (start - f64(trained)) / (16 * step)
    assert abs(moved.mean() - 1) < 0.07
    # Neither rows nor columns nor steps share their draws.
    assert moved.mean(axis=0).std() < 0.3 > moved.mean(axis=1).std()
    assert len(np.unique(moved)) > 3
    assert_equal(trained, train(optim.sgd(step), table, batches, "xla")[0])


@pytest.mark.parametrize(
    ("tx", "name", "settings"),
    [
        (optax.adamw(0.05, weight_decay=0.1), "adam", {"weight_decay": 0.1}),
        (optax.chain(optax.clip(99.0), optax.sgd(lambda _: 0.05, 0.9)), "momentum", {}),
    ],
)
@pytest.mark.standard_promotion
def test_an_optax_transformation_on_the_touched_rows(implementation, tx, name, settings):
    table, batches = normal(20, 5), make_batches(20, 5, 100)
    trained, _ = train(optim.from_optax(tx), table, batches, implementation)
    expected = reference.train(getattr(reference, name), table, batches, 0.05, **settings)
    assert_close(trained, expected, slack=20)  # optax takes 0.999 from 1 in float32.


def test_an_optax_transformation_on_a_16_bit_table_and_a_dense_gradient():
    table, rule = jnp.ones((3, 2), jnp.bfloat16), optim.from_optax(optax.sgd(0.5, 0.9))
    trained, state = rule.apply(table, rule.init(table), table)
    assert trained.dtype == jnp.bfloat16
    assert_equal(trained, np.full((3, 2), 0.5))
    assert [leaf.dtype for leaf in jax.tree.leaves(state.slots)] == [jnp.float32]


@pytest.mark.parametrize(
    ("tx", "message"),
    [
        (optax.clip_by_global_norm(1.0), "not element-wise"),
        (optax.lamb(0.1), "not element-wise"),
        (optax.adafactor(0.1), "not element-wise"),
        (optax.MultiSteps(optax.sgd(0.1), 2), "holds gradients back"),
        (optax.chain(optax.apply_every(2), optax.sgd(0.1)), "holds gradients back"),
    ],
)
@pytest.mark.standard_promotion
def test_transformations_that_would_be_wrong_on_some_rows(tx, message):
    with pytest.raises(ValueError, match=message):
        optim.from_optax(tx)


@pytest.mark.parametrize("shape", [(6,), (6, 2, 3)])
def test_tables_of_other_ranks(implementation, shape):
    table, rule = normal(*shape), optim.adagrad(0.5)
    grad = jembed.grad(
        lambda t: jembed.index_select(t, [4, 4], implementation=implementation).sum()
    )
    expected = table.copy()
    expected[4] -= 0.5
    assert_close(rule.apply(table, rule.init(table), grad(table))[0], expected)


def test_an_ensemble_under_vmap(implementation):
    tables, batches = normal(3, 9, 4), make_batches(9, 4, 3)
    rates = np.array([0.1, 0.2, 0.3], np.float32)
    trained = jax.vmap(lambda t, r: train(optim.adam(r), t, batches, implementation)[0])(
        tables, rates
    )
    for ours, table, rate in zip(trained, tables, rates, strict=True):
        assert_close(ours, reference.train(reference.adam, table, batches, float(rate)))


def test_a_step_can_be_differentiated(implementation):
    table, batches = normal(9, 4), [(random_bags(9), normal(6, 4))]
    by_rate = jax.grad(lambda r: train(optim.sgd(r), table, batches, implementation)[0].sum())(0.1)
    assert_close(by_rate, -reference.table_gradient(9, *batches[0]).sum())


def test_float64_state(x64):
    table, batches = normal(9, 4, dtype=np.float64), make_batches(9, 4, 5)
    trained, _ = train(optim.adam(0.1), table, batches, "xla")
    np.testing.assert_allclose(trained, reference.train(reference.adam, table, batches, 0.1), 1e-12)


@pytest.mark.parametrize("name", NAMES)
def test_float32_stays_float32_with_x64(implementation, x64, name):
    table, batches = normal(9, 4), make_batches(9, 4, 2)
    trained, _ = train(getattr(optim, name)(0.1), table, batches, implementation)
    assert trained.dtype == jnp.float32
    assert_close(trained, reference.train(getattr(reference, name), table, batches, 0.1))


def test_apply_leaves_its_inputs_alone_unless_they_are_donated(implementation):
    table, rule = jnp.asarray(normal(5, 3)), optim.adagrad(0.1)
    state = rule.init(table)
    before = snapshot((table, state))
    grad = jembed.grad(lambda t: jembed.embedding(t, [1], implementation=implementation).sum())(
        table
    )
    assert snapshot(rule.apply(table, state, grad)) != before
    assert snapshot((table, state)) == before


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (functools.partial(optim.sgd, -0.1), "learning_rate is -0.1"),
        (functools.partial(optim.sgd, "0.1"), "learning_rate is '0.1'"),
        (functools.partial(optim.sgd, 0.1, weight_decay=np.nan), "weight_decay is nan"),
        (functools.partial(optim.adagrad, 0.1, eps=0), "0 / 0"),
        (functools.partial(optim.adam, 0.1, b2=1.0), "b2 is 1.0"),
        (functools.partial(optim.momentum, 0.1, 1.5), "momentum is 1.5"),
    ],
)
def test_wrong_settings_are_named(make, message):
    with pytest.raises(ValueError, match=message):
        make()


def test_a_foreign_state_or_gradient_is_refused():
    table, rule = normal(5, 3), optim.rowwise_adagrad(0.1)
    for state in (optim.adagrad(0.1).init(table), rule.init(table[:4]), optax.sgd(1).init(table)):
        with pytest.raises(ValueError, match="not made by this rule"):
            rule.apply(table, state, table)
    grad = jembed.grad(lambda t: jembed.embedding(t, [1]).sum())(table[:4])
    with pytest.raises(ValueError, match=r"shape \(4, 3\), but the table has \(5, 3\)"):
        rule.apply(table, rule.init(table), grad)
