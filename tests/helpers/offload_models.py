"""A small model with one table, and the loops that train it."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import jembed

ROWS, FEATURES, CACHE_ROWS, BAGS, LENGTH = 2000, 6, 40, 8, 4
ADAGRAD, ADAM = jembed.optim.adagrad(0.1), jembed.optim.adam(0.05)
TX = optax.sgd(0.1)


class Model(nnx.Module):
    def __init__(self, memory=None, rows=ROWS, *, seed=0, features=FEATURES, placed=(), **options):
        rngs, placement = nnx.Rngs(seed), jembed.Placement(memory=memory, **dict(placed))
        self.item = jembed.EmbeddingBag(
            rows, features, mode="mean", placement=placement, rngs=rngs, **options
        )
        self.head = nnx.Param(jnp.linspace(-1, 1, features))

    def __call__(self, batch):
        return self.item(batch["item"]).astype(np.float32) @ self.head[...]


def make(memory=None, rule=ADAGRAD, **options):
    model = Model(memory, **options)
    return model, jembed.Optimizer(model, TX, sparse=rule)


def loss_fn(model, batch):
    return jnp.mean((model(batch) - batch["label"]) ** 2)


@nnx.jit(donate_argnums=(0, 1))
def train_step(model, optimizer, batch):
    loss, grads = jembed.value_and_grad(loss_fn)(model, batch)
    optimizer.update(model, grads)
    return loss


predict = jax.jit(lambda model, batch: model(batch))


def batch_of(lists, seed=0):
    lists = [*lists, *[[]] * (BAGS - len(lists))]
    labels = np.random.default_rng(seed).normal(size=BAGS).astype(np.float32)
    return {"item": jembed.Keys.from_lists(lists, capacity=BAGS * LENGTH), "label": labels}


def batches(count, seed=0, keys=None):
    """Some keys are hot, many come back soon after they were evicted, and some are new."""
    rng, keys = np.random.default_rng(seed), np.arange(ROWS) if keys is None else keys
    for step in range(count):
        ranks = rng.integers(rng.choice([5, 90, 90, len(keys)], (BAGS, LENGTH)))
        yield batch_of([keys[bag[: rng.integers(LENGTH + 1)]] for bag in ranks], step)


def train(model, optimizer, source, **options):
    fed = jembed.prefetch(source, model, optimizer, **options)
    return [float(loss) for loss in [train_step(model, optimizer, batch) for batch in fed]]


def rows_of(table):
    """Each row's bytes by key."""
    blocks = list(table.iter_rows(512))
    rows = {int(k): row.tobytes() for block in blocks for k, row in zip(*block, strict=True)}
    assert len(rows) == sum(len(keys) for keys, _ in blocks)
    return rows
