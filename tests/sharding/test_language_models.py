"""The tables of language models in a trainer with scan, remat and a mesh, beside dense twins."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen as nn
from flax import nnx
from jax import lax

import jembed
from benchmarks.collectives import collective_bytes
from jembed import optim
from jembed.sharding import RowWise

from meshes import both_axis_types, make_mesh, needs_8_devices, put, sharded
from support import assert_trees_close, on_cpu_only

pytestmark = [needs_8_devices, on_cpu_only, pytest.mark.standard_promotion, pytest.mark.large]

LAYERS, WIDTH = 2, 8
TOKENS = np.random.default_rng(0).integers(0, 16, (3, 4, 6), np.int32)
KINDS = ["n-grams", "per layer", "product keys"]


class Block(nnx.Module):
    """A layer with a table of about `side ** 2` rows. The twin indexes a plain parameter."""

    def __init__(self, kind, side, is_twin, key):
        self.kind, self.side, self.is_twin, rngs = kind, side, is_twin, nnx.Rngs(key)
        self.hasher = jembed.NgramHasher(16, max_order=3, num_heads=2, base_size=side**2 // 4)
        rows = self.hasher.num_rows(0) if kind == "n-grams" else side**2
        placement = None if is_twin else sharded(RowWise(("x", "y")))
        self.table = jembed.EmbeddingBag(rows, WIDTH, placement=placement, rngs=rngs)
        self.linear = nnx.Linear(WIDTH, WIDTH, rngs=rngs)
        self.keys = nnx.Param(jax.random.normal(rngs(), (2, WIDTH, 4)))

    def __call__(self, hidden, tokens):
        ids, weights = tokens[..., None], None
        if self.kind == "n-grams":
            ids = self.hasher(tokens, 0)
        elif self.kind == "product keys":
            (left, high), (right, low) = (lax.top_k(hidden @ keys, 2) for keys in self.keys[...])
            pairs = lambda a, b: (a[..., None] + b[..., None, :]).reshape(*tokens.shape, 4)
            ids, weights = pairs(high * self.side, low), jax.nn.softmax(pairs(left, right))
        if self.is_twin:
            rows = self.table.embedding[...][ids]
            found = (rows if weights is None else rows * weights[..., None]).sum(-2)
        else:
            found = self.table(ids, weights)
        return jnp.tanh(self.linear(hidden + found))


def build(kind, side=4, is_twin=False):
    make = nnx.vmap(functools.partial(Block, kind, side, is_twin))
    model, tx = make(jax.random.split(jax.random.key(0), LAYERS)), optax.adagrad(0.1, 0.1, 0)
    if is_twin:
        return model, nnx.Optimizer(model, tx, wrt=nnx.Param)
    rule = optim.adagrad(0.1, initial_accumulator_value=0.1, eps=0)
    return model, jembed.Optimizer(model, tx, sparse=rule)


def loss_of(model, tokens):
    layer = nnx.remat(lambda hidden, block: block(hidden, tokens))
    first = jnp.sin(tokens[..., None] * np.arange(1.0, WIDTH + 1, dtype="f4")[None, None])
    return (
        (nnx.scan(layer, in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)(first, model) - 0.5) ** 2
    ).sum()


@functools.partial(nnx.jit, donate_argnums=(0, 1))
def step(model, optimizer, tokens):
    optimizer.update(model, (nnx.grad if model.is_twin else jembed.grad)(loss_of)(model, tokens))


def trained(model, optimizer, batches):
    for tokens in batches:
        step(model, optimizer, tokens)
    return [
        np.array(each[...][...])
        for each in (model.table.embedding, model.linear.kernel, model.keys)
    ]


@functools.cache
def twin(kind):
    return trained(*build(kind, is_twin=True), TOKENS)


@both_axis_types
@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_equals_its_dense_twin(kind, explicit):
    with jax.set_mesh(mesh := make_mesh(2, 2, explicit=explicit)):
        actual = trained(*build(kind), [put(tokens, mesh, "x") for tokens in TOKENS])
    assert_trees_close(actual, twin(kind), slack=10)


@both_axis_types
@pytest.mark.parametrize("kind", KINDS)
def test_a_step_neither_holds_nor_sends_anything_of_a_tables_size(kind, explicit):
    with jax.set_mesh(mesh := make_mesh(2, 2, explicit=explicit)):
        compiled = step.lower(*build(kind, 512), put(TOKENS[0], mesh, "x")).compile()
    assert_follows_the_batch(compiled)


def assert_follows_the_batch(compiled):
    """One device's part of one layer has 2 MiB."""
    assert compiled.memory_analysis().temp_size_in_bytes < 100_000
    assert 0 < collective_bytes(compiled, in_loops=True) < 100_000


AXIS_RULES = (("vocab", ("x", "y")), ("embed", None), ("layers", None))


class Layer(nn.Module):
    embed: type
    rows: int

    @nn.compact
    def __call__(self, hidden, tokens):
        init = nn.with_logical_partitioning(nn.initializers.normal(1), ("vocab", "embed"))
        found = self.embed(self.rows, WIDTH, embedding_init=init, name="table")(tokens)
        return jnp.tanh(nn.Dense(WIDTH)(hidden + found)), None


class Decoder(nn.Module):
    embed: type
    rows: int

    @nn.compact
    def __call__(self, tokens):
        layer = functools.partial(Layer, self.embed, self.rows)
        hidden, _ = layer(name="first")(0.0, tokens)
        scanned = nn.scan(
            nn.remat(Layer), variable_axes={"params": 0}, split_rngs={"params": True},
            in_axes=nn.broadcast, length=LAYERS, metadata_params={nn.PARTITION_NAME: "layers"},
        )  # fmt: skip
        return scanned(self.embed, self.rows, name="layers")(hidden, tokens)[0]


def recipe(embed, rows, mesh, sparse, unbox):
    """As Flax's guide to partitioning has it, and MaxText, which also drops the boxes."""
    model, tx = Decoder(embed, rows), optax.adagrad(0.1, 0.1, 0)

    def init():
        params = model.init(jax.random.key(0), TOKENS[0])["params"]
        return jembed.linen.TrainState.create(
            apply_fn=model.apply, params=params, tx=tx, sparse=sparse
        )

    specs = nn.get_partition_spec(jax.eval_shape(init))
    shardings = nn.logical_to_mesh_sharding(specs, mesh, AXIS_RULES)
    state = jax.jit(init, out_shardings=shardings)()

    @functools.partial(jax.jit, out_shardings=shardings, donate_argnums=0)
    def step(state, tokens):
        loss = lambda params: (state.apply_fn({"params": params}, tokens) ** 2).sum()
        return state.apply_gradients(
            grads=(jembed.grad if sparse else jax.grad)(loss)(state.params)
        )

    return nn.unbox(state) if unbox else state, step


RULE = optim.adagrad(0.1, initial_accumulator_value=0.1, eps=0)
SETTINGS = [
    pytest.param(jax.set_mesh, False, RULE, id="boxed"),
    pytest.param(
        lambda mesh: mesh,
        True,
        "tx",
        id="as MaxText",
        marks=pytest.mark.filterwarnings("ignore:`with mesh"),
    ),
]


@pytest.mark.parametrize(("opened", "unbox", "sparse"), SETTINGS)
def test_linens_recipe_shards_a_table_and_its_state(opened, unbox, sparse):
    results, mesh = [], make_mesh(2, 2)
    for embed, own in (jembed.linen.Embed, sparse), (nn.Embed, None):
        with opened(mesh), nn.logical_axis_rules(AXIS_RULES):
            state, step = recipe(embed, 16, mesh, own, unbox)
            for tokens in TOKENS:
                state = step(state, put(tokens, mesh, "x"))
        results.append(state.params)
        with_rows = [each for each in jax.tree.leaves(state) if 16 in each.shape]
        assert [each.addressable_shards[0].data.shape[-2] for each in with_rows] == [4] * 4
    assert_trees_close(*results, slack=10)


@pytest.mark.parametrize(("opened", "unbox", "sparse"), SETTINGS)
def test_linens_recipe_gathers_no_table(opened, unbox, sparse):
    with opened(mesh := make_mesh(2, 2)), nn.logical_axis_rules(AXIS_RULES):
        state, step = recipe(jembed.linen.Embed, 1 << 18, mesh, sparse, unbox)
        assert_follows_the_batch(step.lower(state, put(TOKENS[0], mesh, "x")).compile())
