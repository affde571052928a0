"""A small model with every kind of array that a checkpoint meets, and its training."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import jembed
from jembed import Table, optim

TX = optax.adam(0.01)
RULES = {
    "users": optim.adam(0.05),
    "tags": optim.from_optax(optax.adam(0.05)),
    "words": None,
    ...: optim.rowwise_adagrad(0.1),
}


class Model(nnx.Module):
    def __init__(self, seed=0, placement=None, num_users=37, placements=None):
        rngs = nnx.Rngs(seed)

        def placed(name):
            return {"placement": (placements or {}).get(name, placement)}

        self.users = jembed.EmbeddingBag(num_users, 8, mode="mean", rngs=rngs, **placed("users"))
        self.words = jembed.Embed(11, 8, rngs=rngs, **placed("words"))
        tables = {
            "films": Table(29, 8, **placed("films")),
            "genres": Table(3, 8, **placed("genres")),
            "tags": Table(13, 8, param_dtype=jnp.bfloat16, dtype=jnp.float32, **placed("tags")),
        }
        self.items = jembed.EmbeddingCollection(tables, rngs=rngs)
        self.dropout = nnx.Dropout(0.2, rngs=rngs)
        self.head = nnx.Linear(8, 1, rngs=rngs)

    def __call__(self, batch):
        items = self.items({name: batch[name] for name in ("films", "genres", "tags")})
        mixed = self.users(batch["users"]) * sum(items.values()) + self.words(batch["words"])
        return self.head(self.dropout(mixed))[:, 0]


def make(seed=0, sparse=RULES, **options):
    model = Model(seed, **options)
    return model, jembed.Optimizer(model, TX, sparse=sparse)


def batch_at(step):
    rng = np.random.default_rng(step)
    sizes = {"users": 37, "films": 29, "genres": 3, "tags": 13}
    batch = {name: rng.integers(0, size, (8, 2), np.int32) for name, size in sizes.items()}
    return {**batch, "words": rng.integers(0, 11, 8, np.int32)}


@nnx.jit(donate_argnums=(0, 1))
def step(model, optimizer, batch):
    grads = jembed.grad(lambda model: ((model(batch) - 1) ** 2).mean())(model)
    optimizer.update(model, grads)


def train(model, optimizer, steps):
    for number in steps:
        step(model, optimizer, batch_at(number))


def tables_of(model):
    return {"users": model.users, "words": model.words, **model.items.tables}


def rows_of(model):
    """Through the public `read`, and so not through what is under test."""
    return {
        name: np.asarray(table.read(np.arange(table.num_embeddings)))
        for name, table in tables_of(model).items()
    }


def bits(*objects):
    def plain(leaf):
        is_key = jnp.issubdtype(getattr(leaf, "dtype", float), jax.dtypes.prng_key)
        return np.array(jax.random.key_data(leaf) if is_key else leaf)

    leaves = map(plain, jax.tree.leaves([nnx.state(each) for each in objects]))
    return [(leaf.dtype.name, leaf.shape, leaf.tobytes()) for leaf in leaves]


def assert_same_rows(actual, expected):
    assert actual.keys() == expected.keys()
    for name, rows in expected.items():
        np.testing.assert_array_equal(actual[name], rows, name, strict=True)


def one_table(rows, **options):
    rows = np.asarray(rows)
    options = {"param_dtype": rows.dtype, **options}
    return jembed.EmbeddingBag(*rows.shape, embedding_init=rows, rngs=nnx.Rngs(0), **options)
