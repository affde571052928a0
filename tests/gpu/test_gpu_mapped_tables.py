"""Tables in pinned host memory behind the device's own cache, against resident ones.

The last test runs this file as a script, which compiles for the H100.
"""

import copy
import functools
import math
import os
import pickle
import re
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax.sharding import AxisType, NamedSharding, PartitionSpec, make_single_device_sharding
from numpy.testing import assert_allclose, assert_array_equal

import jembed
from jembed import Placement, optim
from jembed._core._memory_spaces import check_pool_can_hold
from jembed._kinds import _mapped
from jembed.sharding import ColumnWise, RowWise
from tests.gpu import absent_gpu

ROWS, WIDTH = 40, 6
FIRST = np.random.default_rng(0).normal(size=(ROWS, WIDTH)).astype(np.float32)
ADAM, TX = optim.adam(0.1), optax.sgd(0.1)

pytestmark = pytest.mark.usefixtures("few_rows_in_flight")


assert_close = functools.partial(assert_allclose, rtol=1e-5, atol=1e-5)


def mapped(cache_rows, **more):
    return Placement(memory="pinned_host", cache_rows=cache_rows, implementation="pallas", **more)


def make(placement, rule=ADAM, **options):
    model = jembed.EmbeddingBag(
        ROWS, WIDTH, embedding_init=FIRST, placement=placement, rngs=nnx.Rngs(0), **options
    )
    return model, jembed.Optimizer(model, TX, sparse=rule)


@nnx.jit(donate_argnums=(0, 1))
def step(model, optimizer, ids):
    loss = lambda model, weights: jnp.sum(jnp.tanh(model(ids, weights).astype(np.float32)))
    weights = jnp.linspace(0.5, 2, ids.size).reshape(ids.shape)
    grads, of_weights = jembed.grad(loss, argnums=(0, 1))(model, weights)
    optimizer.update(model, grads)
    return of_weights


def batches(count, seed=0):
    """Some have a few distinct ids, and some more than the cache has rows."""
    rng = np.random.default_rng(seed)
    return [rng.integers(0, rng.choice([4, 12, ROWS]), (4, 3), np.int32) for _ in range(count)]


def everything(model):
    return np.asarray(model.read(np.arange(ROWS)))


@pytest.mark.large
def test_it_trains_to_the_bits_of_a_resident_table_and_is_saved_as_one(tmp_path):
    halves = {"param_dtype": jnp.bfloat16}
    cached, resident = make(mapped(7), **halves), make(Placement(implementation="pallas"), **halves)

    def train_both(seed):
        for ids in batches(12, seed):
            assert_array_equal(step(*cached, ids), step(*resident, ids))
        assert_array_equal(everything(cached[0]), everything(resident[0]))

    train_both(0)
    distinct, stats = sum(np.unique(ids).size for ids in batches(12)), cached[0].stats()["device"]
    assert stats.hits + stats.misses == distinct and stats.hits > 0 and stats.misses > 7
    on_host = [cached[0].embedding.get_value().rows, *jax.tree.leaves(cached[1].table_states)[1:]]
    assert [array.sharding.memory_kind for array in on_host] == ["pinned_host"] * 3

    for model, _ in (cached, resident):
        model.write(np.arange(0, ROWS, 2), FIRST[::2])
    # Each goes on from the other's checkpoint, the cached one without having had any values.
    jembed.save(tmp_path / "cached", *cached)
    jembed.save(tmp_path / "resident", *resident)
    cached = nnx.eval_shape(lambda: make(mapped(7), **halves))
    jembed.restore(tmp_path / "resident", *cached)
    jembed.restore(tmp_path / "cached", *resident)
    train_both(1)
    assert_array_equal(everything(jembed.for_serving(cached[0])), everything(resident[0]))


@pytest.mark.parametrize(
    ("cache_rows", "transform", "compile"),
    [(0, jax.checkpoint, nnx.jit), (7, jax.jit, nnx.jit), (0, jax.checkpoint, lambda f: f)],
    ids=["remat", "jit", "eager"],
)
@pytest.mark.large
def test_lookups_inside_a_scan(cache_rows, transform, compile):
    @compile
    def train(model, optimizer, ids):
        def loss(model):
            def add(total, own):
                return jnp.tanh(total + model(own).sum()), None

            return jax.lax.scan(add, transform(lambda model: model(ids[0]).sum())(model), ids)[0]

        optimizer.update(model, jembed.grad(loss)(model))

    pairs = make(mapped(cache_rows)), make(Placement(implementation="pallas"))
    for pair in pairs:
        train(*pair, np.stack(batches(3)))
    assert_array_equal(*(everything(model) for model, _ in pairs))
    assert (everything(pairs[0][0]) != FIRST).any()


def decode(look_up, steps=5):
    """Each id follows from the row of the one before it."""

    def one_more(state):
        count, ids, total = state
        rows = look_up(ids)
        return count + 1, (ids * 7 + rows.argmax(-1)[:, None]) % ROWS, total + rows

    first = 0, np.array([[1], [30]], np.int32), np.zeros((2, WIDTH), np.float32)
    return jax.lax.while_loop(lambda state: state[0] < steps, one_more, first)[2]


def test_a_decoding_loop_reads_the_rows_wherever_they_are():
    cached, resident = make(mapped(7)), make(None)
    for pair in cached, resident:
        step(*pair, batches(1)[0])
    rows = jnp.asarray(everything(resident[0]))
    assert_close(jax.jit(decode)(cached[0]), decode(lambda ids: rows[ids[:, 0]]))


def test_it_trains_in_linen():
    module = jembed.linen.EmbeddingBag(ROWS, WIDTH, embedding_init=FIRST, placement=mapped(7))
    params = module.init(jax.random.key(0), np.zeros((1, 1), np.int32))["params"]
    with pytest.raises(TypeError, match="Give it a rule"):
        jembed.linen.TrainState.create(apply_fn=module.apply, params=params, tx=TX)
    state = jembed.linen.TrainState.create(apply_fn=module.apply, params=params, tx=TX, sparse=ADAM)

    @jax.jit
    def train(state, ids):
        weights = jnp.linspace(0.5, 2, ids.size).reshape(ids.shape)
        loss = lambda params: jnp.tanh(state.apply_fn({"params": params}, ids, weights)).sum()
        return state.apply_gradients(grads=jembed.grad(loss)(state.params))

    resident = make(None)
    for ids in batches(4):
        state, _ = train(state, ids), step(*resident, ids)
    on_host = [each for each in jax.tree.leaves(state) if each.shape == (ROWS, WIDTH)]
    assert [array.sharding.memory_kind for array in on_host] == ["pinned_host"] * 3
    rows = module.apply({"params": state.params}, np.arange(ROWS)[:, None])
    assert_close(rows, everything(resident[0]))


@pytest.mark.large
def test_it_is_sharded_by_rows(tmp_path):
    if jax.device_count() < 4:
        pytest.skip("needs 4 devices")
    resident, mesh = make(None), jax.make_mesh((2, 2), ("x", "y"), (AxisType.Explicit,) * 2)
    cached = lambda: make(mapped(5, sharding=RowWise("x")))

    def train_both(pair, seed):
        for ids in batches(4, seed):
            with jax.set_mesh(mesh):
                of_weights = step(
                    *pair, jax.device_put(ids, NamedSharding(mesh, PartitionSpec("x")))
                )
            assert_close(of_weights, step(*resident, ids))
        with jax.set_mesh(mesh):
            rows = everything(pair[0])
        assert_close(rows, everything(resident[0]))

    with jax.set_mesh(mesh):
        pair = cached()
    train_both(pair, 0)
    with jax.set_mesh(mesh):
        on_host = [each for each in jax.tree.leaves(pair) if each.shape == (ROWS, WIDTH)]
        assert [
            (each.sharding.memory_kind, each.addressable_shards[0].data.shape) for each in on_host
        ] == [("pinned_host", (ROWS // 2, WIDTH))] * 3
        stats = pair[0].stats()["device"]
        assert stats.hits + stats.misses == sum(np.unique(ids).size for ids in batches(4))
        assert stats.hits > 0
        jembed.save(tmp_path / "cached", *pair)
        jembed.restore(tmp_path / "cached", *(pair := nnx.eval_shape(cached)))
    train_both(pair, 1)
    with jax.set_mesh(mesh):
        assert_array_equal(everything(jembed.for_serving(pair[0])), everything(pair[0]))


def test_the_least_recently_updated_rows_leave_first():
    model, optimizer = make(mapped(4), optim.sgd(0.1))
    for ids in ([1, 2], [3, 4], [1, 3], [5, 6], [5, 5], [1, 7]):
        step(model, optimizer, np.array([ids], np.int32))
    table = model.embedding.get_value()
    assert np.flatnonzero(np.asarray(table.slot_of_row) >= 0).tolist() == [1, 5, 6, 7]
    assert (model.stats()["device"].hits, model.stats()["device"].misses) == (4, 7)

    # A copy has rows of its own, and lookups change nothing.
    before, copies = everything(model), [copy.deepcopy(model), pickle.loads(pickle.dumps(model))]
    step(model, optimizer, np.array([[8, 9]], np.int32))
    for each in copies:
        assert_array_equal(everything(each), before)


def test_large_tables_get_their_usual_initial_values_block_by_block(monkeypatch):
    monkeypatch.setattr(_mapped, "BLOCK_BYTES", 16 * WIDTH * 4)

    def collection(*placements):
        sources = {}, {"embedding_init": FIRST}, {"embedding_init": nnx.initializers.zeros}
        tables = {
            name: jembed.Table(ROWS, WIDTH, placement=placement, **source)
            for name, placement, source in zip("abc", placements, sources, strict=True)
        }
        return jembed.EmbeddingCollection(tables, rngs=nnx.Rngs(0))

    cached, resident = collection(mapped(3), mapped(5), mapped(99)), collection(None, None, None)
    assert [stack.get_value().cache_rows for stack in cached.stacks] == [3 + 5 + ROWS]
    for name in "abc":
        np.testing.assert_allclose(
            everything(cached.tables[name]), everything(resident.tables[name]), rtol=1e-6
        )


def test_what_needs_the_whole_table_is_refused():
    embed = jembed.Embed(ROWS, WIDTH, placement=mapped(0), name="item", rngs=nnx.Rngs(0))
    optimizer, ids = jembed.Optimizer(embed, TX, sparse=ADAM), np.array([1])
    dense = nnx.State({"embedding": jembed.TableParam(jnp.ones((ROWS, WIDTH)))})
    refused = {
        "attend": lambda: embed.attend(FIRST),
        "be used as one array": lambda: embed.embedding[...],
        "be assigned to": lambda: embed.embedding.__setitem__(..., FIRST),
        "be trained by tx": lambda: jembed.Optimizer(embed, TX),
        "be trained by from_optax": lambda: jembed.Optimizer(
            embed, TX, sparse=optim.from_optax(TX)
        ),
        "take a dense gradient": lambda: optimizer.update(embed, dense),
        "run without the Pallas": lambda: jembed.embedding(
            embed.embedding, ids, implementation="xla"
        ),
    }
    for action, call in refused.items():
        with pytest.raises(
            TypeError, match=f"in pinned_host with cache_rows, so it cannot {action}"
        ):
            call()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cache_rows": -1, "memory": "pinned_host"}, "integer of 0 or more"),
        ({"cache_rows": 5, "memory": "dram"}, "An Offload has its own"),
        ({"cache_rows": 5, "memory": "pinned_host", "sharding": ColumnWise("x")}, "by RowWise"),
    ],
)
def test_bad_placements_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        Placement(**options)


def test_what_xlas_pool_would_pin_is_checked_first(monkeypatch):
    monkeypatch.setattr(os, "sysconf", {"SC_PHYS_PAGES": 200, "SC_PAGE_SIZE": 2**30}.get)

    def check(gib, limit):
        monkeypatch.setenv("XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB", str(limit))
        with warnings.catch_warnings(action="error"):
            check_pool_can_hold(gib << 30)

    check(130, 131)
    check(128, 1000)
    for gib, limit, kind, message in [
        (130, 1000, ValueError, "rounds up to 256 GiB, but the host has 200.*alone is 131"),
        (130, 64, ValueError, "at most 64 GiB"),
        (201, 1000, ValueError, "the host has 200 GiB. Use"),
        (70, 1000, jembed.PerformanceWarning, "rounds up to 128 GiB"),
    ]:
        with pytest.raises(kind, match=message):
            check(gib, limit)


def test_on_a_cpu_it_is_an_ordinary_table(pytestconfig):
    if pytestconfig.getoption("simulate_gpu"):
        pytest.skip("the CPU stands in for a GPU")
    model, _ = make(Placement("cpu", memory="pinned_host", cache_rows=5))
    assert_array_equal(model.embedding[...], FIRST)


LARGE = 400_000_000, 128
"""205 GB, which is more than the card has."""


def compile_large():
    def compile(function, cache_rows, rule, donated=(0, 1), **options):
        def make():
            placement, rngs = mapped(cache_rows), nnx.Rngs(0)
            model = jembed.EmbeddingBag(*LARGE, placement=placement, rngs=rngs, **options)
            return model, jembed.Optimizer(model, TX, sparse=rule)

        def placed(leaf):
            is_on_host = jax.typeof(leaf).memory_space == jax.memory.Space.Host
            assert is_on_host == (leaf.shape == LARGE)
            kind, cpu = "pinned_host" if is_on_host else "device", jax.devices()[0]
            return leaf.update(sharding=make_single_device_sharding(cpu, memory_kind=kind))

        ids = np.zeros((8192, 20), np.int32)
        return absent_gpu.compile_with_host_memory(
            function, *jax.tree.map(placed, jax.eval_shape(make)), ids, donate_argnums=donated
        )

    def train(model, optimizer, ids):
        optimizer.update(model, jembed.grad(lambda model: jnp.tanh(model(ids)).sum())(model))
        return model, optimizer

    def train_with_layers(model, optimizer, ids):
        keys = jax.random.split(jax.random.key(ids[0, 0]))
        layers = [*map(jax.random.normal, keys, [(LARGE[1], 64), (64, 64)])]

        def loss(model, layers):
            return (jax.nn.relu(jax.nn.relu(model(ids) @ layers[0]) @ layers[1]).sum(1) ** 2).sum()

        grads, of_layers = jembed.grad(loss, argnums=(0, 1))(model, layers)
        optimizer.update(model, grads)
        return model, optimizer, of_layers

    def write(model, optimizer, ids):
        model.write(ids[:99, 0], jnp.ones((99, LARGE[1])))
        return model, optimizer

    adagrad = optim.rowwise_adagrad(0.1)
    return {
        "lookup": compile(lambda model, _, ids: model(ids), 10**7, adagrad, donated=()),
        "write": compile(write, 10**7, adagrad),
        "step": compile(train, 10**7, adagrad),
        "step with layers": compile(train_with_layers, 10**7, adagrad),
        "step with no cache": compile(train, 0, adagrad),
        "step of Adam": compile(train, 10**7, ADAM, param_dtype=jnp.bfloat16),
    }


def test_a_table_larger_than_the_card_compiles_with_no_copy_and_no_callback():
    programs, size = absent_gpu.run_compiler_script(__file__), math.prod(LARGE)
    in_place = {
        "lookup": 0,
        "write": 4,
        "step": 4,
        "step with layers": 4,
        "step with no cache": 4,
        "step of Adam": 2 + 4 + 4,
    }
    for name, program in programs.items():
        assert program.host_aliased_bytes == in_place[name] * size, name
        # A step stages the batch's rows. The cache's smallest array has 40 MB.
        staged = in_place[name] * name.startswith("step") * 8192 * 20 * LARGE[1]
        assert program.temporary_bytes < staged + 30e6 and program.host_temporary_bytes == 0, name
        assert not re.search("callback|conditional|copy-start|async", " ".join(program.launches))
        # The host's arrays do not count as the device's, and the missing rows are fetched once.
        fetches = name.startswith("step") + 2 * ("Adam" in name)
        assert (program.repeated, program.launches.count("jembed_fetch")) == (0, fetches), name
        assert not any(kernel.spilled_bytes for kernel in program.kernels), name
    assert programs["lookup"].launches == ["jembed_pool_sum"]
    assert "jembed_swap" in programs["step"].launches


if __name__ == "__main__":
    with absent_gpu.as_if_present():
        absent_gpu.report(compile_large())
