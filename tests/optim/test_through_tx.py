"""`sparse="tx"` gives what optax gives, on the rows that a batch touches."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jembed
from jembed import optim
from jembed.sharding import ColumnWise, Grid, Replicated, RowWise, TableWise

from meshes import make_mesh, needs_8_devices
from support import assert_close, assert_equal, assert_trees_close, normal, temporary_bytes

pytestmark = pytest.mark.standard_promotion

ROWS, WIDTH = 11, 4
CLIPPED_ADAMW = optax.chain(
    optax.clip_by_global_norm(0.5), optax.adamw(optax.linear_schedule(0.1, 0.02, 4))
)
SOME_ROWS = np.array([[1, 2, 1, 9], [9, 0, 0, 4], [7, 1, 10, 10], [2, 2, 2, 2], [4, 5, 6, 1]])


def table_of(name):
    return normal(ROWS, WIDTH, seed=ord(name))


def loss_of(a, b, head):
    return jnp.sum(((a * b).astype(float) @ head - 1) ** 2)


class Model(nnx.Module):
    def __init__(self, **options):
        make = functools.partial(jembed.Embed, ROWS, WIDTH, rngs=nnx.Rngs(0), **options)
        self.a, self.b = (make(embedding_init=table_of(name)) for name in "ab")
        self.head = nnx.Param(jnp.linspace(-1, 1, WIDTH))

    def __call__(self, batch):
        return loss_of(self.a(batch["a"]), self.b(batch["b"]), self.head[...])

    def table(self, name):
        return getattr(self, name)


class Collected(nnx.Module):
    def __init__(self, placements=(None, None)):
        tables = {
            name: jembed.Table(ROWS, WIDTH, mode=None, embedding_init=table_of(name), placement=own)
            for name, own in zip("ab", placements, strict=True)
        }
        self.both = jembed.EmbeddingCollection(tables, rngs=nnx.Rngs(0))
        self.head = nnx.Param(jnp.linspace(-1, 1, WIDTH))

    def __call__(self, batch):
        return loss_of(**self.both(batch), head=self.head[...])

    def table(self, name):
        return self.both.tables[name]


@nnx.jit(donate_argnums=(0, 1))
def train_step(model, optimizer, batch):
    optimizer.update(model, jembed.grad(lambda model: model(batch))(model))


def fit(model, optimizer, all_ids=SOME_ROWS):
    batches = [{"a": jembed.Keys(ids), "b": jembed.Keys(ids[::-1] // 2)} for ids in all_ids]
    for batch in jembed.prefetch(batches, model, optimizer):
        train_step(model, optimizer, batch)
    tables = {name: model.table(name).read(np.arange(ROWS)) for name in "ab"}
    return {**tables, "head": model.head[...]}


@functools.cache
def by_optax(tx=CLIPPED_ADAMW):
    """Dense steps, after each of which the other rows get their values and their state back."""

    @jax.jit
    def step(params, state, ids):
        ids = {"a": ids, "b": ids[::-1] // 2}
        loss = lambda p: loss_of(p["a"][ids["a"]], p["b"][ids["b"]], p["head"])
        changes, new_state = tx.update(jax.grad(loss)(params), state, params)

        def lazily(path, new, old):
            own = ids.get(getattr(path[-1], "key", None))
            return new if own is None else old.at[own].set(new[own])

        new = optax.apply_updates(params, changes), new_state
        return jax.tree.map_with_path(lazily, new, (params, state))

    params = {"a": table_of("a"), "b": table_of("b"), "head": jnp.linspace(-1, 1, WIDTH)}
    both = params, tx.init(params)
    for ids in SOME_ROWS:
        both = step(*both, ids)
    return both[0]


@pytest.mark.parametrize("front", ["tree", "linen", "nnx"])
def test_a_clip_counts_the_tables(front):
    tx, ids = optax.chain(optax.clip_by_global_norm(1), optax.sgd(1)), np.array([1, 2, 1, 1])
    params = {"embedding": jnp.ones((10, 16)), "w": jnp.ones(16)}
    grad = jembed.grad(lambda p: (jembed.embedding(p["embedding"], ids) @ p["w"]).sum())
    if front == "tree":
        optimizer = jembed.TreeOptimizer(tx, sparse="tx")
        table = optimizer.apply(params, optimizer.init(params), grad(params))[0]["embedding"]
    elif front == "linen":
        state = jembed.linen.TrainState.create(apply_fn=None, params=params, tx=tx, sparse="tx")
        step = jax.jit(lambda state: state.apply_gradients(grads=grad(state.params)))
        table = step(state).params["embedding"]
    else:
        embed = jembed.Embed(10, 16, embedding_init=np.ones((10, 16)), rngs=nnx.Rngs(0))
        model = nnx.Dict(embed=embed, w=nnx.Param(params["w"]))
        grads = jembed.grad(lambda model: (model.embed(ids) @ model.w[...]).sum())(model)
        jembed.Optimizer(model, tx, sparse="tx").update(model, grads)
        table = embed.embedding[...]
    assert np.round(table[:4, 0].tolist(), 3).tolist() == [1, 0.853, 0.951, 1]


@pytest.mark.parametrize("is_tied", [False, pytest.param(True, marks=pytest.mark.large)])
def test_moving_from_flax_changes_three_names(is_tied):
    def run(embed, grad, make_optimizer):
        rngs = nnx.Rngs(0)
        model = nnx.Sequential(embed(ROWS, WIDTH, rngs=rngs), nnx.Linear(WIDTH, WIDTH, rngs=rngs))
        decays = lambda params: jax.tree.map(lambda param: param.ndim > 1, params)
        tx = optax.chain(optax.clip_by_global_norm(1), optax.adamw(0.1, 0.9, 0.9, mask=decays))
        optimizer = make_optimizer(model, optax.apply_if_finite(tx, 5), wrt=nnx.Param)

        def loss(model, scale):
            hidden = model(np.arange(2 * ROWS) % ROWS)
            return scale * jnp.sin(model.layers[0].attend(hidden) if is_tied else hidden).sum()

        step = nnx.jit(lambda m, o, scale: o.update(m, grad(loss)(m, scale)), donate_argnums=(0, 1))
        for scale in (1, np.inf, 0.01, 3):
            step(model, optimizer, np.float32(scale))
        return nnx.state(model)

    moved = run(jembed.Embed, jembed.grad, functools.partial(jembed.Optimizer, sparse="tx"))
    assert_trees_close(moved, run(nnx.Embed, nnx.grad, nnx.Optimizer))


@pytest.mark.parametrize("kind", [Model, Collected])
def test_the_other_rows_keep_their_values_and_their_state(kind, placement):
    model = Model(placement=placement) if kind is Model else Collected([placement] * 2)
    trained = fit(model, jembed.Optimizer(model, CLIPPED_ADAMW, sparse="tx"))
    assert_trees_close(trained, by_optax())
    assert_equal(trained["a"][np.array([3, 8])], table_of("a")[[3, 8]])


@pytest.mark.parametrize("kind", [Model, Collected])
def test_one_table_may_have_a_rule_beside_it(kind):
    model, tx = kind(), optax.adam(0.1)
    sparse = {"a": optim.sgd(0.01), ...: "tx"}
    labels = {"a": "sgd", "b": "tx", "head": "tx"}
    expected = by_optax(optax.partition({"sgd": optax.sgd(0.01), "tx": tx}, labels))
    assert_trees_close(fit(model, jembed.Optimizer(model, tx, sparse=sparse)), expected)
    with pytest.raises(ValueError, match=r"table '(both.)?a' has a rule of its own"):
        jembed.Optimizer(kind(), CLIPPED_ADAMW, sparse=sparse)


def test_offloaded_tables_take_their_state_along(tmp_path):
    def make(memory):
        model = Model(placement=jembed.Placement(memory=memory))
        return model, jembed.Optimizer(model, CLIPPED_ADAMW, sparse="tx")

    small = jembed.Offload("dram", cache_rows=4)
    assert_trees_close(fit(*make(small)), by_optax())
    fit(*(first := make(small)), SOME_ROWS[:3])
    jembed.save(tmp_path, *first)
    for memory in (small, None):
        jembed.restore(tmp_path, *(second := make(memory)))
        assert_trees_close(fit(*second, SOME_ROWS[3:]), by_optax())


@pytest.mark.parametrize(
    "options",
    [
        {"tx": CLIPPED_ADAMW, "sparse": "tx"},
        {"tx": optax.sgd(0.1), "sparse": optim.sgd(0.1), "clip_norm": 0.5},
    ],
    ids=["tx", "clip_norm"],
)
def test_a_clipped_run_goes_on_to_the_same_bits_from_other_slots(options, tmp_path):
    def make():
        placement = jembed.Placement(memory=jembed.Offload("dram", cache_rows=64))
        embed = jembed.Embed(None, 3, placement=placement, padding_id=5, rngs=nnx.Rngs(0))
        return embed, jembed.Optimizer(embed, **options)

    @nnx.jit(donate_argnums=(0, 1))
    def step(embed, optimizer, slots):
        optimizer.update(embed, jembed.grad(lambda embed: jnp.exp(embed(slots)).sum())(embed))

    def train(both, all_keys):
        for slots in jembed.prefetch(map(jembed.Keys, all_keys), *both):
            step(*both, slots)
        return both[0].read(np.arange(90))

    all_keys = np.random.default_rng(0).integers(0, 90, (20, 50))
    train(unbroken := make(), all_keys[:10])
    jembed.save(tmp_path, *unbroken)
    jembed.restore(tmp_path, *(restored := make()))
    assert_equal(train(restored, all_keys[10:]), train(unbroken, all_keys[10:]))


SCHEMES = {
    "grid": [Grid("x", "y")] * 2,
    "table-wise": [TableWise("x", 1), TableWise("x", 0)],
    "rows and columns": [RowWise(("x", "y")), ColumnWise("y")],
    "replicated": [Replicated(), RowWise("y")],
}


@needs_8_devices
@pytest.mark.parametrize(
    ("name", "explicit"),
    [
        pytest.param(name, explicit, marks=[pytest.mark.large] * (number > 0 or explicit))
        for number, name in enumerate(SCHEMES)
        for explicit in (False, True)
    ],
)
def test_sharded_tables(name, explicit):
    with jax.set_mesh(make_mesh(2, 2, explicit=explicit)):
        model = Collected([jembed.Placement(sharding=scheme) for scheme in SCHEMES[name]])
        trained = fit(model, jembed.Optimizer(model, CLIPPED_ADAMW, sparse="tx"))
    assert_trees_close(trained, by_optax())


@needs_8_devices
@pytest.mark.large
def test_a_sharded_cache_goes_on_from_a_resident_tables_checkpoint(tmp_path):
    model = Model()
    fit(model, optimizer := jembed.Optimizer(model, CLIPPED_ADAMW, sparse="tx"), SOME_ROWS[:2])
    jembed.save(tmp_path, model, optimizer)
    with jax.set_mesh(make_mesh(2)):
        memory = jembed.Offload("dram", cache_rows=8)
        model = Model(placement=jembed.Placement(memory=memory, sharding=RowWise("x")))
        optimizer = jembed.Optimizer(model, CLIPPED_ADAMW, sparse="tx")
        jembed.restore(tmp_path, model, optimizer)
        trained = fit(model, optimizer, SOME_ROWS[2:])
    assert_trees_close(trained, by_optax())


def test_a_step_copies_neither_a_table_nor_its_state():
    optimizer = jembed.TreeOptimizer(optax.apply_if_finite(CLIPPED_ADAMW, 1), sparse="tx")
    params = {"embedding": jax.ShapeDtypeStruct((10**6, 16), np.float32), "w": jnp.ones(16)}

    def step(params, state, ids):
        loss = lambda p: jnp.sin(jembed.embedding(p["embedding"], ids) @ p["w"]).sum()
        return optimizer.apply(params, state, jembed.grad(loss)(params))

    state = jax.eval_shape(optimizer.init, params)
    lowered = jax.jit(step, donate_argnums=(0, 1)).lower(params, state, np.arange(64))
    assert temporary_bytes(lowered) < 10**6


def test_small_steps_count_in_a_16_bit_table():
    optimizer = jembed.TreeOptimizer(optax.sgd(1e-3), sparse="tx")
    params = {"embedding": jnp.ones((2, 512), jnp.bfloat16)}
    grad = jembed.grad(lambda p: jembed.embedding(p["embedding"], [1]).astype(float).sum())
    step = lambda _, both: optimizer.apply(*both, grad(both[0]))
    table = jax.lax.fori_loop(0, 100, step, (params, optimizer.init(params)))[0]["embedding"]
    assert_close(table.astype(float).mean(axis=1), [1, 0.9], slack=200)


def test_the_arguments_of_a_step_reach_the_tables():
    tx = optax.chain(optax.sgd(1), optax.contrib.reduce_on_plateau(0.5, patience=1))
    embed = jembed.Embed(2, 1, embedding_init=np.zeros((2, 1)), rngs=nnx.Rngs(0))
    optimizer = jembed.Optimizer(embed, tx, sparse="tx")
    step = nnx.jit(lambda m, o: o.update(m, jembed.grad(lambda m: m(0)[0])(m), value=1.0))
    for _ in range(3):
        step(embed, optimizer)
    assert embed.embedding[...].tolist() == [[-1.75], [0]]


@pytest.mark.parametrize(
    ("tx", "cause"),
    [
        (optax.MultiSteps(optax.sgd(1), 2), "holds gradients back"),
        (optax.lamb(1), "reads rows that the batch has not touched"),
        (optax.chain(optax.clip_by_block_rms(1), optax.sgd(1)), "depends on the number of rows"),
        (optax.noisy_sgd(1, key=0), "cannot train table 'a'"),
        (optax.contrib.muon(1), "cannot train table 'a'"),
        (optax.adafactor(1, min_dim_size_to_factor=2), "cannot train table 'a'"),
        (optax.chain(optim.dense_only(optax.clip(1)), optax.sgd(1)), "dense_only"),
        (optim.dense_only(optax.sgd(1)), "dense_only"),
    ],
)
def test_what_needs_every_row_is_refused(tx, cause):
    with pytest.raises(ValueError, match=cause):
        jembed.Optimizer(Model(), tx, sparse="tx")


def test_a_table_whose_cache_the_gpu_manages_is_refused():
    placement = jembed.Placement(memory="pinned_host", cache_rows=4, implementation="pallas")
    with pytest.raises(TypeError, match=r'pinned_host with cache_rows.*sparse="tx"'):
        jembed.Optimizer(Model(placement=placement), optax.sgd(1), sparse="tx")


class Layer(nn.Module):
    @nn.compact
    def __call__(self, total, _):
        embed = jembed.linen.Embed(256, 256, embedding_init=nn.initializers.ones, name="rows")
        return total + embed(np.array([1])).sum(), None


@pytest.mark.parametrize(
    ("sparse", "expected"),
    [
        (optim.frozen(), 1),
        (optim.rowwise_adagrad(0.1), 0.9),
        ({"rows.embedding": optim.rowwise_adagrad(0.1)}, 0.9),
        ("tx", 0.5),
    ],
    ids=str,
)
def test_a_table_in_a_scan_over_layers_gets_its_rule(sparse, expected):
    layers = nn.scan(Layer, {"params": 0}, split_rngs={"params": True}, length=3)()
    params = layers.init(jax.random.key(0), 0.0, None)["params"]
    state = jembed.linen.TrainState.create(
        apply_fn=layers.apply, params=params, tx=optax.sgd(0.5), sparse=sparse
    )
    grad = jembed.grad(lambda params: layers.apply({"params": params}, 0.0, None)[0])
    state = jax.jit(lambda state: state.apply_gradients(grads=grad(state.params)))(state)
    rows = np.ones((3, 256, 256))
    rows[:, 1] = expected
    assert_close(state.params["rows"]["embedding"], rows)
