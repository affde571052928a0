"""`jagged_attention` against a dense twin."""

import functools
import re
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen as nn
from flax import nnx
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jembed
from jembed import Bags, jagged_attention
from jembed._attention._blocks import Tiling
from jembed.sharding import shard_batch

from meshes import make_mesh, needs_8_devices, put
from support import assert_close, assert_equal, assert_trees_close, normal

LENGTHS = [3, 0, 19, 1, 0, 0, 8, 4, 11, 2, 0]
LONGEST = 19
OTHER_MESHES = "auto", "explicit, with no current mesh", "shard_map"


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(Tiling, "choose", lambda *_: Tiling(4, 3))


def dense_twin(q, k, v, lengths, *, max_length, causal=True, activation="softmax", **options):
    """One matrix of scores for all the places."""
    spare = len(q) - sum(lengths)
    bag = np.append(np.repeat(np.arange(len(lengths)), lengths), [-1] * spare)
    i, j = np.arange(len(q))[:, None], np.arange(len(q))[None]
    sees = ((bag[i] == bag[j]) & (bag[i] >= 0) & ((j <= i) | (not causal)))[..., None]
    scores = jnp.einsum("qhd,khd->qkh", q, k) * options.get("scale", q.shape[-1] ** -0.5)
    if "bias" in options:
        bias = options["bias"](i, j)
        scores += bias if bias.ndim == 3 else bias[..., None]
    if activation == "softmax":
        weights = jax.nn.softmax(scores, axis=1, where=sees)
    else:
        weights = jnp.where(sees, jax.nn.silu(scores), 0) / max_length
    return jnp.einsum("qkh,khd->qhd", weights, v)


def bags_of(lengths, capacity):
    times = np.cumsum(np.random.default_rng(0).integers(0, 40, capacity))
    return Bags.from_lengths(np.zeros(capacity, int), lengths, payload={"time": times})


def arrays(capacity, heads=2):
    return [normal(capacity, heads, width, seed=seed) for seed, width in enumerate((5, 5, 3))]


def relative_bias(tables, times, i, j):
    bucket = jnp.searchsorted(np.array([10, 50, 200]), jnp.abs(times[i] - times[j]))
    return tables[0][jnp.clip(i - j + LONGEST, 0, 2 * LONGEST)] + tables[1][bucket][..., None]


TABLES = normal(2 * LONGEST + 1, 2, seed=5), normal(4, seed=6)


def with_gradients(function, *inputs):
    @jax.jit
    def both(*inputs):
        out, pull_back = jax.vjp(function, *inputs)
        return out, pull_back(jnp.sin(3 * out) + 1)

    return both(*inputs)


@pytest.mark.parametrize(
    ("activation", "causal", "has_bias"),
    [
        ("softmax", True, False),
        ("softmax", False, True),
        ("silu", True, True),
        ("silu", False, False),
    ],
)
def test_values_and_gradients_are_the_dense_ones(small_blocks, activation, causal, has_bias):
    bags = bags_of(LENGTHS, 55)
    times = jnp.asarray(bags.payload["time"])

    def run(function, layout, qkv, tables):
        options = {"bias": functools.partial(relative_bias, tables, times)} if has_bias else {}
        options |= {} if causal else {"scale": 0.7}
        return function(
            *qkv, layout, max_length=LONGEST, causal=causal, activation=activation, **options
        )

    expected = with_gradients(functools.partial(run, dense_twin, LENGTHS), arrays(55), TABLES)
    with_garbage = [np.where(bags.mask[:, None, None], own, np.nan) for own in arrays(55)]
    found = with_gradients(functools.partial(run, jagged_attention, bags), with_garbage, TABLES)
    assert_trees_close(found, expected)
    assert not np.asarray(found[0])[48:].any()


def test_random_lengths_with_the_real_blocks():
    rng, qkv = np.random.default_rng(0), arrays(300)
    attend = jax.jit(functools.partial(jagged_attention, max_length=300, causal=False))
    q, k, v = (own.astype(np.float64) for own in qkv)
    for _ in range(30):
        offsets = np.sort(np.append(0, rng.integers(0, rng.choice([1, 40, 301]), 6)))
        expected = np.zeros_like(v)
        for own in map(slice, offsets[:-1], offsets[1:]):
            weights = np.exp(np.einsum("qhd,khd->qhk", q[own], k[own]) / np.sqrt(5))
            weights /= weights.sum(axis=-1, keepdims=True)
            expected[own] = np.einsum("qhk,khd->qhd", weights, v[own])
        assert_close(attend(*qkv, Bags(np.zeros(300, int), offsets)), expected)


def test_bfloat16_and_a_bias_that_masks(small_blocks):
    qkv = [jnp.asarray(own, jnp.bfloat16) for own in arrays(48)]
    window = lambda i, j: jnp.where((i - j > 0) & (i - j < 4), 0.0, -np.inf)
    found = with_gradients(
        lambda *qkv: jagged_attention(*qkv, bags_of(LENGTHS, 48), max_length=19, bias=window), *qkv
    )
    finite = lambda i, j: jnp.maximum(window(i, j), -1e9)
    is_later = (bags_of(LENGTHS, 48).positions > 0)[:, None, None]
    expected = with_gradients(
        lambda *qkv: jnp.where(is_later, dense_twin(*qkv, LENGTHS, max_length=19, bias=finite), 0),
        *(own.astype(np.float32) for own in qkv),
    )
    for own, wanted in zip(*map(jax.tree.leaves, (found, expected)), strict=True):
        assert own.dtype == jnp.bfloat16
        np.testing.assert_allclose(own.astype(np.float32), wanted, atol=0.15)


@needs_8_devices
@pytest.mark.parametrize(
    "how",
    ["explicit", *(pytest.param(how, marks=pytest.mark.large) for how in OTHER_MESHES)],
)
def test_on_a_mesh(small_blocks, how):
    mesh, whole = make_mesh(4, 2, explicit="explicit" in how), bags_of(LENGTHS, 48)
    bags = shard_batch(whole, NamedSharding(mesh, P("x")), capacity=26)
    places = np.flatnonzero(bags.mask)
    spread = [np.zeros((104, *own.shape[1:]), np.float32) for own in arrays(48)]
    for room, own in zip(spread, arrays(48), strict=True):
        room[places] = own

    def attend(bags, qkv, tables):
        def bias(times, i, j):
            return relative_bias(tables, times, i, j)

        bias = jax.tree_util.Partial(bias, bags.payload["time"])
        return jagged_attention(*qkv, bags, max_length=LONGEST, bias=bias)

    if how == "shard_map":
        attend = jax.shard_map(attend, in_specs=(P("x"), P("x"), P()), out_specs=P("x"))

    @jax.jit
    def step(bags, qkv, tables):
        return with_gradients(functools.partial(attend, bags), qkv, tables)

    with jax.set_mesh(None if "no current" in how else mesh):
        inputs = bags, put(spread, mesh, "x", None if how == "shard_map" else "y"), TABLES
        compiled = step.lower(*inputs).compile()
        out, (by_qkv, by_tables) = compiled(*inputs)

    def twin(qkv, tables):
        bias = functools.partial(relative_bias, tables, jnp.asarray(whole.payload["time"]))
        return dense_twin(*qkv, LENGTHS, max_length=LONGEST, bias=bias)

    found = np.asarray(out)[places], ([np.asarray(own)[places] for own in by_qkv], by_tables)
    assert_trees_close(found, with_gradients(twin, arrays(48), TABLES))
    assert out.sharding.spec[0] == "x"
    moved = re.findall(
        r"= (\S+).* (?:all-gather|all-to-all|collective-permute)\(", compiled.as_text()
    )
    assert not [shape for shape in moved if re.match(r"\(?f32\[.*,[53]\]", shape)]


def test_a_bag_that_is_too_long_is_reported_as_a_bad_id_is():
    bags, qkv = bags_of([2, 5, 1], 9), arrays(9)
    attend = functools.partial(jagged_attention, max_length=3, causal=False)
    with pytest.raises(ValueError, match="bag 1 has 5 ids, but max_length is 3"):
        attend(*qkv, bags)
    kept, expected = [0, 1, 2, 3, 4, 7], np.zeros((9, 2, 3))
    expected[kept] = dense_twin(*(own[kept] for own in qkv), [2, 3, 1], max_length=3, causal=False)
    jitted = jax.jit(attend, static_argnames="out_of_range")
    with pytest.warns(jembed.BadIdWarning, match="bag 1 has 5 ids"):
        assert_close(jitted(*qkv, bags), expected)
    with pytest.warns(jembed.BadIdWarning, match=r"offsets\[2\] is 99"):
        assert not np.asarray(jitted(*qkv, Bags(bags.ids, [0, 2, 99, 8], payload=bags.payload)))[
            2:
        ].any()
    with warnings.catch_warnings(action="error"):
        assert_close(attend(*qkv, bags, out_of_range="skip"), expected)
    with pytest.raises(Exception, match="bag 1 has 5 ids"):
        jitted(*qkv, bags, out_of_range="error").block_until_ready()


def test_a_model_of_a_virtual_table_trains_through_it_under_remat():
    class Model(nnx.Module):
        def __init__(self):
            placement = jembed.Placement(memory="dram")
            self.item = jembed.Embed(None, 4, placement=placement, rngs=nnx.Rngs(0))
            self.by_distance = nnx.Param(normal(3))

    def loss(attend, layout, rows, by_distance):
        x, bias = rows[:, None], lambda i, j: by_distance[jnp.clip(i - j, 0, 2)]
        return jnp.sin(attend(x, x, x, layout, max_length=3, bias=bias)).sum()

    @nnx.jit(donate_argnums=(0, 1))
    def step(model, optimizer, slots):
        own = jax.checkpoint(functools.partial(loss, jagged_attention))
        grads = jembed.grad(lambda m: own(slots, m.item(slots), m.by_distance[...]))(model)
        optimizer.update(model, grads)

    model, keys = Model(), 2**60 + np.arange(5)
    optimizer = jembed.Optimizer(model, optax.sgd(1), sparse=jembed.optim.sgd(1))
    model.item.write(keys, rows := normal(5, 4))
    for slots in jembed.prefetch([jembed.Keys(keys, [0, 3, 3, 5])], model, optimizer):
        step(model, optimizer, slots)
    twin = functools.partial(loss, dense_twin, [3, 0, 2])
    by_rows, by_distance = jax.jit(jax.grad(twin, (0, 1)))(rows, normal(3))
    assert_close(model.item.read(keys), rows - by_rows)
    assert_close(model.by_distance[...], normal(3) - by_distance)


@pytest.mark.large
def test_under_vmap_and_in_an_export_of_any_size():
    attend = functools.partial(jagged_attention, max_length=LONGEST, bias=lambda i, j: (j - i) / 4)
    twin = functools.partial(dense_twin, **attend.keywords)
    splits, qkv = [LENGTHS, LENGTHS[::-1]], arrays(50)
    stacked = jax.tree.map(lambda *each: np.stack(each), *(bags_of(own, 50) for own in splits))
    with jax.numpy_dtype_promotion("standard"):
        found = jax.vmap(lambda bags: attend(*qkv, bags))(stacked)
        assert_close(found, [twin(*qkv, own) for own in splits])
        shapes = ["n, _, _"] * 3 + ["n", "b"]
        inputs = *qkv, np.zeros(50, np.int32), bags_of(LENGTHS, 50).offsets
        exported = jax.export.export(jax.jit(lambda *a: attend(*a[:3], Bags(*a[3:]))))(
            *jax.export.symbolic_args_specs(inputs, tuple(shapes))
        )
    assert_close(exported.call(*inputs), found[0])


def test_a_linen_module_may_be_called_first_in_the_bias():
    class Layer(nn.Module):
        @nn.compact
        def __call__(self, q, k, v):
            by_distance = nn.Embed(4, 2, name="by_distance")
            bias = lambda i, j: by_distance(jnp.clip(i - j, 0, 3))
            return jagged_attention(q, k, v, bags_of([4, 2], 6), max_length=4, bias=bias)

    out, variables = jax.jit(Layer().init_with_output)(jax.random.key(0), *arrays(6))
    rows = np.asarray(variables["params"]["by_distance"]["embedding"])
    bias = lambda i, j: rows[np.clip(i - j, 0, 3)]
    assert_close(
        out, jax.jit(lambda *a: dense_twin(*a, [4, 2], max_length=4, bias=bias))(*arrays(6))
    )


def test_no_ids_give_zeros():
    assert jagged_attention(*arrays(0), Bags([], [0, 0]), max_length=1).shape == (0, 2, 3)
    assert_equal(jagged_attention(*arrays(2), Bags([0, 0], [0]), max_length=1), np.zeros((2, 2, 3)))


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"q": normal(3, 2, 5)}, ValueError, "one row for each of the bags' 4 ids"),
        ({"k": normal(4, 1, 5)}, ValueError, "the same heads"),
        ({"v": np.ones((4, 2, 3), int)}, TypeError, "must hold floats"),
        ({"bags": np.arange(4)}, TypeError, "must be Bags"),
        ({"max_length": 0}, ValueError, "max_length is 0"),
        ({"activation": "relu"}, ValueError, "activation"),
        ({"bias": lambda i, j: jnp.zeros((2, len(i), len(i)))}, ValueError, "for each head"),
        ({"bias": lambda i, j: i > j}, TypeError, "must give floats"),
    ],
)
def test_mistakes_are_named(changes, error, message):
    given = dict(zip("qkv", arrays(4), strict=True)) | {"bags": bags_of([4], 4), "max_length": 4}
    with pytest.raises(error, match=message):
        jagged_attention(**given | changes)
