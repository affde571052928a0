"""Sharded steps on the GPU's kernels, against one device on XLA."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from gpu_checks import PADDING, RATE, SETTINGS, assert_close, cases, hard_bags, warned

import jembed
from jembed import Placement, optim
from jembed.sharding import ColumnWise, Grid, RowWise, shard_batch

from meshes import draw_ids, make_mesh
from support import f64, normal

ROWS = 900
SCHEMES = {
    "gather": RowWise(("x", "y"), exchange="gather"),
    "all-to-all": RowWise(("x", "y"), exchange="all_to_all"),
    "many rounds": RowWise(("x", "y"), exchange="all_to_all", slack=0.1),
    "columns": ColumnWise(("x", "y")),
    "grid": Grid("x", "y", exchange="all_to_all", slack=0.3),
}

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.standard_promotion,
    pytest.mark.skipif(jax.device_count() < 4, reason="needs 4 devices"),
]


@nnx.jit
def step(model, optimizer, batch):
    def loss(model):
        pooled = model(batch)
        return (pooled * normal(200, pooled.shape[1], seed=1)[: len(pooled)]).sum(), pooled

    grads, pooled = jembed.grad(loss, has_aux=True)(model)
    optimizer.update(model, grads)
    return pooled


@cases(
    "scheme width mode rule_name has_offsets",
    [
        ("gather", 16, "sum", "rowwise_adagrad", True),
        ("many rounds", 16, "sum", "adam", False),
        ("columns", 28, "sum", "lamb", False),
    ],
    [
        ("gather", 7, "max", "sgd", False),
        ("all-to-all", 96, "mean", "rowwise_adagrad", True),
        ("many rounds", 7, "max", "rowwise_adagrad", True),
        ("columns", 1040, "sqrtn", "partial_rowwise_adam", True),
        ("grid", 16, "sum", "rowwise_adagrad", False),
    ],
)
def test_sharded_steps(scheme, width, mode, rule_name, has_offsets):
    rng, rule = np.random.default_rng(0), getattr(optim, rule_name)(RATE, **SETTINGS[rule_name])
    batches = [
        hard_bags(turn, ROWS, 3000, weighted=True) if has_offsets
        else draw_ids(kind, rng, ROWS, (64, 5))
        for turn, kind in enumerate(("zipf", "one owner"))
    ]  # fmt: skip
    if has_offsets:  # A batch is cut on the host, where a bad id raises.
        batches = [jembed.Bags(each.ids % ROWS, each.offsets, each.weights) for each in batches]

    def train(placement, feed):
        options = {"mode": mode, "padding_id": PADDING, "embedding_init": normal(ROWS, width)}
        model = jembed.EmbeddingBag(ROWS, width, placement=placement, rngs=nnx.Rngs(0), **options)
        optimizer = jembed.Optimizer(model, optax.sgd(1), sparse=rule)
        pooled = [warned(step, model, optimizer, feed(batch))[0] for batch in batches]
        return *pooled, model.read(jnp.arange(ROWS))

    expected = train(Placement(implementation="xla"), lambda batch: batch)
    with jax.set_mesh(mesh := make_mesh(2, 2, explicit=True)):
        actual = train(
            Placement(sharding=SCHEMES[scheme]),
            lambda batch: shard_batch(batch, mesh, capacity=3000),
        )
    for turn, (own, other) in enumerate(zip(actual, expected, strict=True)):
        assert_close(np.asarray(own)[: len(other)], f64(other), f"result {turn}")
