"""A small model for the tests of `Server`, with its answers in NumPy."""

import jax.numpy as jnp
import numpy as np
from flax import nnx

import jembed
from jembed import Bags, Keys

from support import f64, normal

FIRST_KEY, NUM_KEYS, NUM_ROWS, WIDTH = 2**60, 40, 3000, 4


def offloaded():
    return jembed.Placement(memory=jembed.Offload("dram", cache_rows=8))


class Shop(nnx.Module):
    def __init__(self, seed=0, has_keys=True):
        rngs = nnx.Rngs(0)
        self.item = jembed.EmbeddingBag(
            NUM_ROWS, WIDTH, embedding_init=normal(NUM_ROWS, WIDTH, seed=seed),
            name="item", rngs=rngs,
        )  # fmt: skip
        self.user = jembed.Embed(None, WIDTH, placement=offloaded(), rngs=rngs)
        if has_keys:
            self.user.write(FIRST_KEY + np.arange(NUM_KEYS), normal(NUM_KEYS, WIDTH, seed=seed))
        self.bias, self.dropout = nnx.Param(jnp.zeros((1, WIDTH))), nnx.Dropout(0.5, rngs=rngs)

    def __call__(self, request):
        return self.dropout(self.item(request["items"]) + self.user(request["user"]) + self.bias)


def answer(model, request):
    return model(request)


def request_of(num_rows, seed=0, num_keys=NUM_KEYS + 5):
    rng = np.random.default_rng([seed, num_rows])
    lengths = rng.integers(1, 6, num_rows)
    items = Bags.from_lengths(rng.integers(NUM_ROWS, size=lengths.sum()), lengths)
    return {"items": items, "user": Keys(FIRST_KEY + rng.integers(num_keys, size=num_rows))}


class Twin:
    """What a `Shop` is now, as NumPy arrays."""

    def __init__(self, model):
        self.items, self.bias = f64(model.item.read(np.arange(NUM_ROWS))), f64(model.bias[...])
        blocks = model.user.iter_rows(1024)
        self.users = {k: r for keys, rows in blocks for k, r in zip(keys, f64(rows), strict=True)}

    def __call__(self, request):
        bags, sums = request["items"], np.zeros((len(request["user"].keys), WIDTH))
        for row, key in enumerate(request["user"].keys):
            ids = bags.ids[bags.offsets[row] : bags.offsets[row + 1]]
            sums[row] = self.items[ids].sum(axis=0) + self.users.get(key, 0)
        return sums + self.bias
