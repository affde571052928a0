"""Sharded training against the same training on one device."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax.sharding import PartitionSpec as P

import jembed
from jembed import optim
from jembed.sharding import ColumnWise, Grid, Replicated, RowWise, TableWise, shard_batch

from meshes import draw_ids, make_mesh, needs_8_devices, sharded
from support import assert_close, normal

pytestmark = [needs_8_devices, pytest.mark.standard_promotion]

BATCH, WIDTH = 24, 24
KINDS = ("uniform", "zipf", "one id", "one owner")


class Model(nnx.Module):
    def __init__(self, tables):
        self.tables = jembed.EmbeddingCollection(tables, rngs=nnx.Rngs(0))
        self.head = nnx.Param(jnp.asarray(normal(WIDTH * len(tables))))


def loss_of(model, batch):
    rows = model.tables(batch["ids"], concat=True)
    return jnp.square(jnp.tanh(rows * model.head[...][None]).sum(1) - batch["label"]).mean()


@nnx.jit(donate_argnums=(0, 1))
def train_step(model, optimizer, batch):
    loss, grads = jembed.value_and_grad(loss_of)(model, batch)
    optimizer.update(model, grads)
    return loss


def batches(tables, kind, steps):
    rng = np.random.default_rng(0)
    for _ in range(steps):
        ids = {}
        for index, (name, table) in enumerate(tables.items()):
            flat = draw_ids(kind, rng, table.num_embeddings, BATCH * 4)
            if index % 2:
                ids[name] = flat.reshape(BATCH, 4)
            else:
                weights = rng.uniform(0.5, 1, flat.size).astype(np.float32)
                ids[name] = jembed.Bags.from_lengths(flat, rng.integers(0, 5, BATCH), weights)
        yield {"ids": ids, "label": rng.normal(size=BATCH).astype(np.float32)}


def trained(specs, mesh, batch_axes, kinds, steps, **options):
    """For each kind of ids, the losses and the tables. `specs` are (rows, mode, scheme) by name."""
    tables = {
        name: jembed.Table(
            rows, WIDTH, mode=mode, embedding_init=normal(rows, WIDTH) / 4,
            placement=mesh and sharded(scheme),
        )
        for name, (rows, mode, scheme) in specs.items()
    }  # fmt: skip
    with jax.set_mesh(mesh):
        start = Model(tables)
        start = start, jembed.Optimizer(start, optax.sgd(0.01), **options)
        results = []
        for kind in kinds:
            model, optimizer = jax.tree.map(jnp.copy, start)
            losses = []
            for batch in batches(tables, kind, steps):
                batch = shard_batch(batch, P(batch_axes), capacity=96) if mesh else batch
                losses.append(float(train_step(model, optimizer, batch)))
            rows = {
                name: np.asarray(table.embedding) for name, table in model.tables.tables.items()
            }
            results.append({"loss": np.array(losses), **rows})
    return results


def assert_matches_one_device(specs, mesh, batch_axes, kinds=KINDS, **options):
    expected = trained(specs, None, None, kinds, 20, **options)
    actual = trained(specs, mesh, batch_axes, kinds, 20, **options)
    for kind, got, wanted in zip(kinds, actual, expected, strict=True):
        for name in wanted:
            np.testing.assert_allclose(
                got[name], wanted[name], 2e-3, 2e-4, err_msg=f"{kind} {name}"
            )
    for name, (rows, *_) in specs.items():
        is_frozen = name.startswith("frozen")
        assert np.array_equal(actual[0][name], normal(rows, WIDTH) / 4) == is_frozen


def every_scheme(x, y=None):
    specs = {
        "replicated": (50, "sum", Replicated()),
        "gathered": (101, "mean", RowWise(x, exchange="gather")),
        "gathered_too": (3, "sum", RowWise(x, exchange="gather")),
        "bucketed": (1001, "sqrtn", RowWise(x, exchange="all_to_all", slack=0.5)),
        "contiguous": (77, "sum", RowWise(x, contiguous=True)),
        "columns": (40, "mean", ColumnWise(x)),
        "home_0": (31, "sum", TableWise(x, 0)),
        "home_1": (12, "sum", TableWise(x, 1)),
        "home_0_too": (9, "mean", TableWise(x, 0)),
    }
    if y:
        specs["grid"] = (203, "sum", Grid(x, y))
        specs["both_axes"] = (55, "sum", RowWise((y, x)))
    return specs


@pytest.mark.parametrize(
    ("sizes", "explicit", "batch_axes", "specs"),
    [
        ((8,), False, "x", every_scheme("x")),
        ((3,), True, "x", every_scheme("x")),
        ((2, 4), False, ("x", "y"), every_scheme("y", "x")),
        ((2, 4), True, "y", every_scheme("x", "y")),
    ],
    ids=["8", "3", "2x4", "2x4 with the batch on another axis"],
)
@pytest.mark.large
def test_each_scheme_trains_as_one_device_does(sizes, explicit, batch_axes, specs):
    mesh = make_mesh(*sizes, explicit=explicit)
    assert_matches_one_device(specs, mesh, batch_axes, sparse=optim.rowwise_adagrad(0.02, eps=1e-3))


RULES = {
    "sgd": optim.sgd(0.05, weight_decay=0.1),
    "momentum": optim.momentum(0.02, nesterov=True),
    "adagrad": optim.adagrad(0.02, eps=1e-3),
    "rowwise_adagrad": optim.rowwise_adagrad(0.02, eps=1e-3, l2=0.01),
    "adam": optim.adam(0.003, eps=1e-3),
    "partial_rowwise_adam": optim.partial_rowwise_adam(0.003, eps=1e-3),
    "lamb": optim.lamb(0.003, eps=1e-3),
    "lars": optim.lars(0.5),
    "ftrl": optim.ftrl(0.05, l1=0.001),
    "optax": optim.from_optax(optax.adam(0.003, eps=1e-3)),
    "frozen": optim.frozen(),
}


@pytest.mark.parametrize(
    ("sizes", "scheme"),
    [((2, 4), Grid("x", "y", exchange="all_to_all", slack=0.25)), ((3,), ColumnWise("x"))],
    ids=["in rounds on a grid", "column-wise"],
)
@pytest.mark.large
def test_each_optimizer_trains_as_on_one_device(sizes, scheme):
    specs = dict.fromkeys(RULES, (97, "sum", scheme))
    mesh = make_mesh(*sizes)
    options = {"sparse": RULES, "clip_norm": 5.0, "skip_nonfinite": True}
    assert_matches_one_device(specs, mesh, mesh.axis_names, KINDS[:3], **options)


def test_table_wise_tables_keep_their_own_rules_and_max_keeps_its_argmax():
    specs = {
        "a": (31, "sum", TableWise("x", 0)),
        "b": (12, "max", TableWise("x", 2)),
        "frozen": (9, "sum", TableWise("x", 2)),
        "gathered_max": (37, "max", RowWise("x", exchange="gather")),
        "max": (45, "max", RowWise("x", exchange="all_to_all")),
    }
    sparse = {"a": RULES["adam"], "frozen": optim.frozen(), ...: RULES["sgd"]}
    assert_matches_one_device(specs, make_mesh(3), "x", KINDS[:2], sparse=sparse, clip_norm=1.0)


def test_a_gradient_that_is_not_finite_on_one_device_stops_the_step_on_all():
    mesh = make_mesh(8)
    with jax.set_mesh(mesh):
        placement = sharded(RowWise("x", exchange="all_to_all"))
        model = jembed.Embed(64, 4, placement=placement, rngs=nnx.Rngs(0))
        optimizer = jembed.Optimizer(model, optax.sgd(1), sparse=optim.sgd(1), skip_nonfinite=True)
        before = np.asarray(model.embedding[...])

        @nnx.jit
        def step(model, optimizer, scales):
            loss = lambda model: (model(jnp.arange(16)) * scales[:, None]).sum()
            optimizer.update(model, jembed.grad(loss)(model))

        step(model, optimizer, np.where(np.arange(16) == 13, np.inf, 1).astype(np.float32))
        assert_close(model.embedding[...], before)
        step(model, optimizer, np.ones(16, np.float32))
        assert_close(model.embedding[...], before - (np.arange(64) < 16)[:, None])
        assert optimizer.step[...] == 1
