"""`NgramHasher`, against Python's integers."""

import itertools
import math
import pickle
import re
import warnings

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax.sharding import PartitionSpec as P

import jembed
from jembed import NgramHasher

from meshes import both_axis_types, make_mesh, needs_8_devices, put, sharded
from support import assert_equal, normal

SMALL = NgramHasher(50, max_order=3, num_heads=2, base_size=20, layers=(3, 1), pad_id=7, seed=5)
HASHERS = {
    "small": SMALL,
    "engram": NgramHasher(129_280, max_order=4, num_heads=8, base_size=16_000_000, layers=(1, 14)),
    "largest": NgramHasher(2**31 - 1, max_order=2, num_heads=1, base_size=2**31 - 1),
    "least": NgramHasher(2, max_order=12, num_heads=1, base_size=1, pad_id=1),
}
HUGE = NgramHasher(50, max_order=3, num_heads=2, base_size=2**32)
SEGMENTS = np.array([[0, 0, 0, 1, 0, 0, 2, 2], [4, 4, 4, 4, 4, 4, 4, 0]] * 2)


def expected_ids(hasher, tokens, layer, segments=None):
    order, heads = hasher.max_order, (hasher.max_order - 1) * hasher.num_heads
    numbers = itertools.count(max(hasher.base_size, 2))
    unused = (n for n in numbers if all(n % d for d in range(2, math.isqrt(n) + 1)))
    first = hasher.layers.index(layer) * heads
    primes = list(itertools.islice(unused, first, first + heads))
    bound = max(1, (2**63 - 1) // hasher.vocab_size // 2)
    drawn = np.random.default_rng(hasher.seed + 10007 * layer).integers(0, bound, order, np.int64)
    ids = np.zeros((*tokens.shape, heads), np.int64)
    for row, t in np.ndindex(tokens.shape):
        if t == 0 or (segments is not None and segments[row, t] != segments[row, t - 1]):
            seen = [hasher.pad_id] * order
        seen.insert(0, int(tokens[row, t]))
        for head, prime in enumerate(primes):
            mixed = 0
            for k in range(2 + head // hasher.num_heads):
                mixed ^= seen[k] * (2 * int(drawn[k]) + 1)
            ids[row, t, head] = mixed % prime + sum(primes[:head])
    return ids


def tokens_for(hasher, shape=SEGMENTS.shape):
    tokens = np.random.default_rng(0).integers(0, hasher.vocab_size, shape)
    tokens.flat[1:4] = hasher.vocab_size - 1
    return tokens


def compiled(hasher, layer):
    return jax.jit(lambda tokens, segments=None: hasher(tokens, layer, segments))


@pytest.mark.parametrize("name", HASHERS)
def test_the_ids_follow_the_formula_on_the_host_and_under_jit(name):
    hasher = HASHERS[name]
    tokens, layer = tokens_for(hasher, (40, 8)), hasher.layers[-1]
    segments = np.tile(SEGMENTS, (10, 1))
    assert_equal(hasher(tokens, layer), expected_ids(hasher, tokens, layer))
    expected, on_host = (
        expected_ids(hasher, tokens, layer, segments),
        hasher(tokens, layer, segments),
    )
    assert type(on_host) is np.ndarray and on_host.dtype == np.int32
    assert_equal(on_host, expected)
    assert_equal(compiled(hasher, layer)(tokens, segments), expected)


def test_the_ids_never_change():
    hasher = HASHERS["engram"]
    assert (hasher.num_rows(1), hasher.num_rows(14)) == (384_006_168, 384_016_682)
    assert hasher([5, 129_279, 77, 1234], 14)[-1, ::8].tolist() == [600722, 141878708, 261354427]


def test_x64_vmap_and_narrow_tokens_change_nothing():
    tokens = tokens_for(SMALL)
    expected = expected_ids(SMALL, tokens, 3, SEGMENTS)
    with jax.enable_x64():
        ids = compiled(SMALL, 3)(tokens, SEGMENTS << 32)
    assert ids.dtype == np.int32
    assert_equal(ids, expected)
    assert_equal(jax.vmap(compiled(SMALL, 3))(tokens.astype(np.uint8), SEGMENTS), expected)
    assert_equal(SMALL(tokens.astype(np.int8), 3, SEGMENTS), expected)
    on_device = SMALL(jnp.asarray(tokens), 3, SEGMENTS << 32)
    assert isinstance(on_device, jax.Array)
    assert_equal(on_device, expected)
    for empty in (np.zeros((2, 0), int), jnp.zeros((2, 0), int)):
        assert SMALL(empty, 3, empty).shape == (2, 0, 4)


@needs_8_devices
@both_axis_types
def test_sharded_tokens_stay_sharded(explicit):
    mesh, tokens = make_mesh(2, 2, explicit=explicit), tokens_for(SMALL)
    expected = expected_ids(SMALL, tokens, 1, SEGMENTS)
    with jax.set_mesh(mesh):
        inputs = put((tokens, SEGMENTS), mesh, "x", "y")
        program = compiled(SMALL, 1).lower(*inputs).compile()
        ids = program(*inputs)
        assert ids.sharding.shard_shape(ids.shape) == (2, 4, 4)
        assert "all-gather" not in program.as_text()
        assert_equal(ids, expected)
        tokens[3, 5] = 50
        with pytest.warns(jembed.BadIdWarning, match=r"tokens\[3, 5\] is 50"):
            program(put(tokens, mesh, "x", "y"), inputs[1]).block_until_ready()
            jembed.flush_warnings()
        by_rows = jax.jit(jax.shard_map(compiled(SMALL, 1), in_specs=P("x"), out_specs=P("x")))
        assert_equal(by_rows(*put((tokens_for(SMALL), SEGMENTS), mesh, "x")), expected)


def test_a_decoder_needs_only_a_window_of_tokens():
    def decode(window, token):
        window = jnp.concatenate([window[:, 1:], token[:, None]], axis=1)
        return window, SMALL(window, 3)[:, -1]

    tokens = tokens_for(SMALL)
    _, ids = jax.lax.scan(decode, jnp.full((4, SMALL.max_order), SMALL.pad_id), tokens.T)
    assert_equal(ids.swapaxes(0, 1), expected_ids(SMALL, tokens, 3))


def test_it_can_be_exported_for_any_length():
    shape = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, t"), np.int32)
    exported, tokens = jax.export.export(compiled(SMALL, 3))(shape), tokens_for(SMALL)
    assert_equal(exported.call(tokens), expected_ids(SMALL, tokens, 3))


@pytest.mark.parametrize("kind", ["resident", "sharded", "pinned_host"])
def test_the_hosts_ids_serve_a_table(kind):
    rows, tokens = normal(SMALL.num_rows(1), 4), tokens_for(SMALL)
    placement = {
        "resident": None,
        "sharded": sharded(jembed.sharding.RowWise("x"), device=make_mesh(jax.device_count())),
        "pinned_host": jembed.Placement(memory="pinned_host"),
    }[kind]
    table = jembed.Embed(*rows.shape, embedding_init=rows, placement=placement, rngs=nnx.Rngs(0))
    assert_equal(table(SMALL(tokens, 1)), rows[expected_ids(SMALL, tokens, 1)])


def test_an_offloaded_table_trains_rows_past_32_bits():
    tokens = tokens_for(HUGE)
    ids = HUGE(tokens, 0)
    assert_equal(ids, expected_ids(HUGE, tokens, 0))
    assert_equal(HUGE(jnp.asarray(tokens), 0), ids)
    placement = jembed.Placement(memory=jembed.Offload("dram", cache_rows=256))
    table = jembed.Embed(HUGE.num_rows(0), 2, placement=placement, rngs=nnx.Rngs(0))
    optimizer = jembed.Optimizer(table, optax.sgd(1), sparse=jembed.optim.sgd(1.0))
    distinct, counts = np.unique(ids, return_counts=True)
    before = np.array(table.read(distinct))

    @nnx.jit(donate_argnums=(0, 1))
    def step(table, optimizer, slots):
        optimizer.update(table, jembed.grad(lambda table: table(slots).sum())(table))

    for slots in jembed.prefetch([jembed.Keys(ids)], table, optimizer):
        step(table, optimizer, slots)
    np.testing.assert_allclose(table.read(distinct), before - counts[:, None], rtol=1e-6)
    table.close()
    with pytest.raises(ValueError, match=r"layer 0 has 17,179,869,\d+ rows.*jembed\.Keys"):
        compiled(HUGE, 0)(tokens)


def test_it_is_a_static_attribute_of_a_module():
    class Linen(nn.Module):
        hasher: NgramHasher

        def __call__(self, tokens):
            return self.hasher(tokens, 3)

    copy, tokens, traces = pickle.loads(pickle.dumps(SMALL)), tokens_for(SMALL), []
    assert copy == SMALL != HUGE and hash(copy) == hash(SMALL)
    with pytest.raises(AttributeError):
        copy.seed = 1

    @nnx.jit
    def call(module, tokens):
        traces.append(module.hasher)
        return module.hasher(tokens, 3)

    for hasher in (SMALL, copy):
        module = nnx.Module()
        module.hasher = hasher
        assert_equal(call(module, tokens), SMALL(tokens, 3))
    assert len(traces) == 1 and not nnx.state(module)
    assert_equal(jax.jit(Linen(copy).apply)({}, tokens), SMALL(tokens, 3))


@pytest.mark.parametrize("token", [-1, 50, 2**32 + 1])
def test_a_bad_token_is_no_row(token):
    tokens = tokens_for(SMALL)
    expected = expected_ids(SMALL, tokens, 3, SEGMENTS)
    tokens[1, 2], tokens[2, 2] = token, token
    message = re.escape(f"from 0 to 49, but tokens[1, 2] is {token:,}.")
    with pytest.raises(IndexError, match=message):
        SMALL(tokens, 3)
    with jax.enable_x64(token > 2**31), pytest.warns(jembed.BadIdWarning, match=message):
        ids = np.asarray(compiled(SMALL, 3)(tokens, SEGMENTS))
        jembed.flush_warnings()
    # The segment of the second one ends with it.
    expected[1, 2:4] = expected[1, 4, 2:] = expected[2, 2] = -1
    assert_equal(ids, expected)


def test_bad_tokens_do_not_flood_the_log():
    hash_tokens = compiled(SMALL, 3)
    with warnings.catch_warnings(record=True, action="default") as caught:
        for token in range(50, 70):
            hash_tokens(np.full(SEGMENTS.shape, token), SEGMENTS).block_until_ready()
            jembed.flush_warnings()
    assert len(caught) == 3


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"vocab_size": 0}, ValueError, "vocab_size is 0"),
        ({"vocab_size": 2**31}, ValueError, "to 2,147,483,647"),
        ({"max_order": 1}, ValueError, "max_order is 1, but must be 2 or more"),
        ({"num_heads": 0}, ValueError, "num_heads is 0"),
        ({"num_heads": 10**9}, ValueError, "heads in all"),
        ({"base_size": 1e6}, TypeError, "base_size must be an integer"),
        ({"base_size": 0}, ValueError, "base_size is 0"),
        ({"base_size": 2**62}, ValueError, "do not fit in 64 bits"),
        ({"layers": 2}, TypeError, "must list"),
        ({"layers": ()}, ValueError, "one or more layers"),
        ({"layers": [1, 1]}, ValueError, "each once"),
        ({"layers": [-1]}, ValueError, "a layer is -1"),
        ({"pad_id": 50}, ValueError, "pad_id is 50, but must be from 0 to 49"),
        ({"seed": -1}, ValueError, "seed is -1"),
    ],
)
def test_a_bad_size_is_refused(change, error, message):
    with pytest.raises(error, match=message):
        NgramHasher(**{"vocab_size": 50, "max_order": 3, "num_heads": 2, "base_size": 9} | change)


def test_a_bad_call_is_refused():
    with pytest.raises(ValueError, match=r"layers are \(3, 1\)"):
        SMALL([1], 0)
    with pytest.raises(TypeError, match="layer is traced"):
        jax.jit(SMALL)(np.ones(2, int), 3)
    with pytest.raises(TypeError, match="tokens must be integers"):
        SMALL([1.0], 3)
    with pytest.raises(ValueError, match="needs the shape"):
        SMALL(1, 3)
    with pytest.raises(ValueError, match=r"segment_ids has the shape \(8,\)"):
        compiled(SMALL, 3)(tokens_for(SMALL), SEGMENTS[0])
