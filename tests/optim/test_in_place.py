"""A step's cost must follow the batch, and not the table."""

import functools
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jembed
from jembed import optim

from support import on_cpu_only, temporary_bytes

pytestmark = pytest.mark.standard_promotion

ROWS, WIDTH = 1 << 20, 8
IDS = np.arange(24, dtype=np.int32).reshape(6, 4)


def abstract(rule, placement=None, **options):
    def make():
        model = nnx.Dict(
            bag=jembed.EmbeddingBag(ROWS, WIDTH, placement=placement, rngs=nnx.Rngs(0), **options),
            weights=nnx.Param(jnp.ones(IDS.shape)),
        )
        clip = {"clip_norm": 1.0, "skip_nonfinite": True} if options.get("mode") == "mean" else {}
        return model, jembed.Optimizer(model, optax.adam(0.1), sparse=rule, **clip)

    return nnx.eval_shape(make)


def total(rows):
    return rows.astype(jnp.float32).sum()


def unpooled(model, ids):
    implementation = model.bag.placement.implementation
    return jembed.embedding(model.bag.embedding[...], ids, implementation=implementation)


LOSSES = {
    "linear": lambda m, ids: (total(m.bag(ids)), None),
    "nonlinear": lambda m, ids: (total(jnp.sin(m.bag(ids))), None),
    "metric": lambda m, ids: (total(jnp.sin(m.bag(ids))), m.bag(ids + 1)),
    "unpooled": lambda m, ids: (total(unpooled(m, ids)), 2 * unpooled(m, ids + 1)),
    "metric in jit": lambda m, ids: (total(m.bag(ids)), jax.jit(lambda i: m.bag(i))(ids + 1)),
    "weights": lambda m, ids: (total(m.bag(ids, m.weights[...])), None),
    "scan": lambda m, ids: (total(jax.lax.map(lambda i: m.bag(i[None]), ids)), None),
    "remat": lambda m, ids: (jax.checkpoint(lambda m: total(jnp.sin(m.bag(ids))))(m), None),
}


def lower(model, optimizer, loss=LOSSES["nonlinear"], donate=(0, 1)):
    @nnx.jit(donate_argnums=donate)
    def step(model, optimizer, ids):
        values, grads = jembed.value_and_grad(loss, has_aux=True)(model, ids)
        optimizer.update(model, grads)
        return values

    return step.lower(model, optimizer, IDS)


@pytest.fixture
def placement(placement):
    if placement.implementation == "pallas" and jax.default_backend() == "cpu":
        pytest.skip("the interpreter copies; the cubin tests check the compiled kernels")
    return placement


@pytest.mark.parametrize("loss", LOSSES)
def test_no_loss_makes_a_copy(placement, loss):
    assert temporary_bytes(lower(*abstract(optim.sgd(0.1), placement), LOSSES[loss])) < ROWS


@pytest.mark.parametrize(
    "options",
    [{}, {"param_dtype": jnp.bfloat16}, {"param_dtype": jnp.float16, "mode": "max"},
     {"dtype": jnp.bfloat16, "mode": "mean"}],
    ids=str,
)  # fmt: skip
@pytest.mark.parametrize(
    "rule",
    [
        optim.rowwise_adagrad(0.1),
        optim.adam(0.1),
        optim.lamb(0.1),
        optim.from_optax(optax.adam(0.1)),
    ],
    ids=repr,
)
def test_no_rule_makes_a_copy(placement, rule, options):
    is_old_xla = placement.implementation == "xla" and jax.__version_info__ < (0, 11, 2)
    if is_old_xla and options.get("param_dtype") == jnp.bfloat16:
        with pytest.warns(jembed.PerformanceWarning, match="this version of XLA copies"):
            assert temporary_bytes(lower(*abstract(rule, placement, **options))) > ROWS
        return
    assert temporary_bytes(lower(*abstract(rule, placement, **options))) < ROWS


def test_a_collection_with_several_rules_makes_no_copy(placement):
    def make():
        tables = {name: jembed.Table(ROWS, WIDTH, placement=placement) for name in "abcd"}
        model = jembed.EmbeddingCollection(tables, rngs=nnx.Rngs(0))
        sparse = {
            "a": optim.adam(0.1),
            "b": optim.frozen(),
            "c": optim.lars(0.1),
            "d": optim.sgd(1),
        }
        return model, jembed.Optimizer(model, optax.sgd(1), sparse=sparse, clip_norm=1.0)

    def loss(model, ids):
        return total(model(dict.fromkeys("abcd", ids), concat=True)), None

    assert temporary_bytes(lower(*nnx.eval_shape(make), loss)) < ROWS


def test_indexing_makes_no_copy(placement):
    options, table = (
        {"implementation": placement.implementation},
        jax.ShapeDtypeStruct((ROWS, 2, 4), "f4"),
    )
    add = jax.jit(functools.partial(jembed.index_add, **options), donate_argnums=0)
    assert temporary_bytes(add.lower(table, IDS, jnp.ones((6, 4, 2, 4)))) < ROWS

    def step(tables, ids):
        def loss(tables):
            return sum(map(total, jembed.batch_index_select(tables, [ids, ids], **options)))

        rule, grads = optim.sgd(0.1), jembed.value_and_grad(loss)(tables)
        return grads[0], [
            rule.apply(t, rule.init(t), g)[0] for t, g in zip(tables, grads[1], strict=True)
        ]

    assert temporary_bytes(jax.jit(step, donate_argnums=0).lower([table, table], IDS)) < ROWS


@pytest.mark.parametrize("donate", [(), (0,), (1,)])
@pytest.mark.parametrize(
    "rule", [optim.adagrad(0.1), optim.from_optax(optax.adagrad(0.1))], ids=repr
)
def test_forgetting_to_donate_is_reported(implementation, rule, donate):
    model, optimizer = abstract(rule, jembed.Placement(implementation=implementation))
    with pytest.warns(
        jembed.PerformanceWarning, match=r"32 MiB.*donate_argnums=\(0, 1\)"
    ) as caught:
        lower(model, optimizer, donate=donate)
    assert {warning.filename for warning in caught} == {__file__}


def test_forgetting_jembed_s_grad_is_reported_but_tied_weights_are_not():
    def make():
        model = nnx.Dict(tokens=jembed.Embed(ROWS + 1, WIDTH, rngs=nnx.Rngs(0)))
        return model, jembed.Optimizer(model, optax.sgd(1), sparse=optim.adam(0.1))

    def trace(grad, loss):
        nnx.eval_shape(lambda m, o: o.update(m, grad(loss)(m)), *nnx.eval_shape(make))

    with pytest.warns(jembed.PerformanceWarning, match=r"table 'tokens' .* jembed\.grad"):
        trace(nnx.grad, lambda m: m.tokens(IDS).sum())
    trace(jembed.grad, lambda m: m.tokens.attend(m.tokens(IDS)).sum())


def test_a_step_outside_jit_is_reported():
    table, rule = jnp.zeros((ROWS, 2)), optim.sgd(0.1)
    grad = jembed.grad(lambda t: jembed.embedding(t, IDS).sum())(table)
    with pytest.warns(jembed.PerformanceWarning, match="Compile the step"):
        rule.apply(table, rule.init(table), grad)


def test_a_lookup_that_returns_a_copy_of_the_model_is_reported():
    model, _ = abstract(optim.sgd(0.1))

    def evaluate(model, ids):
        return model.bag(ids)

    with pytest.warns(jembed.PerformanceWarning, match="returns a copy"):
        nnx.jit(evaluate).lower(model, IDS)
    # What the warning advises, and a dense gradient, are not reported.
    for jit in (jax.jit, functools.partial(nnx.jit, graph_updates=False)):
        assert (
            jit(evaluate).lower(model, IDS).compile().memory_analysis().output_size_in_bytes < ROWS
        )
    nnx.jit(evaluate, donate_argnums=0).lower(model, IDS)
    jax.jit(jax.grad(lambda model: total(model.bag(IDS)))).lower(model)


@on_cpu_only
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize(
    "make",
    [
        "jembed.Embed(rows, 64, rngs=nnx.Rngs(0))",
        "jembed.Embed(2 * rows, 64, param_dtype='bfloat16', rngs=nnx.Rngs(0))",
        "jembed.Embed(rows, 64, embedding_init=np.broadcast_to(1.0, (rows, 64)), rngs=nnx.Rngs(0))",
        "jembed.Embed(rows, 128, embedding_init=np.broadcast_to(1.0, (rows, 128)),"
        " param_dtype='bfloat16', rngs=nnx.Rngs(0))",
        "jembed.EmbeddingCollection({'a': jembed.Table(9, 64), 'b': jembed.Table(rows, 64)},"
        " rngs=nnx.Rngs(0))",
    ],
)
@pytest.mark.large
def test_making_a_table_takes_little_more_than_its_memory(make):
    program = f"""
import jax, jembed, numpy as np, re
from flax import nnx
def peak_after(rows):
    jax.block_until_ready({make})
    return int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) << 10
before = peak_after(1 << 15)
print((peak_after(1 << 20) - before) / (256 << 20))
"""
    growth = float(subprocess.check_output([sys.executable, "-c", program]))
    assert 0.8 < growth < 1.3
