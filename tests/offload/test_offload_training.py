"""Training through a cache, against training with the whole table on the device."""

import functools
import itertools
import signal

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from offload_models import (
    ADAGRAD,
    ADAM,
    CACHE_ROWS,
    FEATURES,
    ROWS,
    TX,
    Model,
    batch_of,
    batches,
    loss_fn,
    make,
    predict,
    rows_of,
    train,
    train_step,
)
from offload_support import BACKENDS, cluster, offload, server  # noqa: F401

import jembed
from jembed import Keys, Offload, Placement
from jembed.offload import batches_yielded, offloaded_tables
from jembed.offload.cache import _programs
from jembed.offload.cache._device_cache import DeviceCache

STEPS = 40
SMALL = Offload("dram", cache_rows=CACHE_ROWS)
ROOMY = Offload("dram", cache_rows=2 * CACHE_ROWS)


@functools.cache
def resident(rule=ADAGRAD, **options):
    model, optimizer = make(None, rule, **options)
    losses = train(model, optimizer, batches(STEPS))
    return losses, rows_of(model.item), nnx.as_pure(optimizer.table_states["item"].slots)


def assert_as_resident(losses, model, rule=ADAGRAD, **options):
    expected_losses, rows, state = resident(rule, **options)
    assert losses == expected_losses
    assert rows_of(model.item) == rows
    (table,) = offloaded_tables(model).values()
    expected = [leaf for leaf in jax.tree.leaves(state) if leaf.ndim]
    for found, wanted in zip(table.read_block(range(ROWS)).state.values(), expected, strict=True):
        assert found.tobytes() == np.asarray(wanted).tobytes()


@pytest.mark.parametrize("rule", [ADAGRAD, ADAM], ids=["adagrad", "adam"])
@pytest.mark.parametrize("backend", BACKENDS)
def test_a_cache_of_two_percent_changes_no_bit(offload, backend, rule):
    assert CACHE_ROWS == ROWS * 0.02
    small = {"dram_bytes": 10_000} if backend == "dram_ssd" else {}
    model, optimizer = make(offload(backend, cache_rows=CACHE_ROWS, **small), rule)
    losses = train(model, optimizer, batches(STEPS))
    assert all(tier.hits and tier.misses for tier in model.item.stats().values())
    assert_as_resident(losses, model, rule)
    model.item.close()


@pytest.mark.standard_promotion
@pytest.mark.parametrize(
    ("rule", "options", "policy", "depth"),
    [
        (jembed.optim.rowwise_adagrad(0.1), {"param_dtype": jnp.bfloat16, "features": 5}, "lfu", 5),
        (jembed.optim.from_optax(optax.adam(0.1)), {"param_dtype": jnp.float16}, "lru", 0),
        (jembed.optim.ftrl(0.1), {"padding_id": 3}, "lfu", 1),
    ],
    ids=["bfloat16", "from_optax", "padding"],
)
def test_rounding_and_first_state_follow_the_key(rule, options, policy, depth):
    model, optimizer = make(Offload("dram", cache_rows=CACHE_ROWS, policy=policy), rule, **options)
    losses = train(model, optimizer, batches(STEPS), depth=depth)
    assert_as_resident(losses, model, rule, **options)


def test_a_loop_survives_all_that_happens_in_it(monkeypatch, interruptible):
    model, optimizer = make(ROOMY)
    everything, losses = list(batches(STEPS)), []

    def remaining():
        return jembed.prefetch(everything[len(losses) :], model, optimizer)

    for batch in remaining():
        losses.append(train_step(model, optimizer, batch))
        if len(losses) == 5:
            break
    assert batches_yielded(model) == 5

    def failing():
        yield from everything[5:8]
        raise OSError("the reader failed")

    with pytest.raises(OSError, match="the reader failed"):
        for batch in jembed.prefetch(failing(), model, optimizer):
            losses.append(train_step(model, optimizer, batch))
    assert len(losses) == 8
    losses.append(train_step(model, optimizer, next(remaining())))

    for batch in itertools.islice(remaining(), 10):  # All this comes before the batch's step.
        for held_out in jembed.prefetch(batches(4, len(losses)), model, train=False):
            predict(model, held_out)
        model.item.flush()
        model.item.write(np.arange(90), model.item.read(np.arange(90)))
        losses.append(train_step(model, optimizer, batch))

    # Ctrl-C comes in the middle of a swap. That batch still gets its step, and is the last.
    put, before = DeviceCache.install, int(optimizer.step[...])
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        interrupted = lambda *arguments: (signal.raise_signal(signal.SIGINT), put(*arguments))
        patch.setattr(DeviceCache, "install", interrupted)
        for batch in remaining():
            losses += [train_step(model, optimizer, batch)]
    assert optimizer.step[...] == before + 1 == len(losses)

    model, optimizer = nnx.merge(*nnx.split((model, optimizer)))
    losses += [train_step(model, optimizer, batch) for batch in remaining()]
    assert_as_resident([*map(float, losses)], model)


def test_evaluation_sees_the_trained_rows_and_writes_nothing():
    pairs = make(None), make(SMALL)
    results = []
    for model, optimizer in pairs:
        train(model, optimizer, batches(10))
        model.item.flush()
        before = model.item.stats()
        fed = jembed.prefetch(batches(10, seed=1), model, train=False)
        results.append([predict(model, batch) for batch in fed])
    assert np.array_equal(*results)
    assert model.item.flush().batches == 10
    # Only the last training batch could still have changed rows at the flush.
    written = model.item.stats()["dram"].bytes_written - before["dram"].bytes_written
    assert written <= 32 * (8 + 2 * 4 * FEATURES)


@pytest.mark.parametrize("in_collection", [False, True])
def test_a_step_on_an_evaluation_batch_changes_no_row(in_collection):
    placement, rngs = Placement(memory=SMALL), nnx.Rngs(0)
    if in_collection:
        model = jembed.EmbeddingCollection(
            {"a": jembed.Table(9, 2, placement=placement)}, rngs=rngs
        )
        look_up = lambda model, batch: model(model.pack(batch))["a"]
    else:
        model = jembed.Embed(9, 2, placement=placement, rngs=rngs)
        look_up = lambda model, batch: model(batch["a"])
    optimizer = jembed.Optimizer(model, TX, sparse=ADAM)
    (batch,) = jembed.prefetch([{"a": Keys([1, 2])}], model, optimizer, train=False)
    before = look_up(model, batch)
    optimizer.update(model, jembed.grad(lambda model: look_up(model, batch).sum())(model))
    assert before.all() and (look_up(model, batch) == before).all()


def test_held_batches_accumulate_and_older_ones_are_refused():
    @nnx.jit(donate_argnums=(0, 1))
    def accumulate(model, optimizer, group):
        grads = [jembed.grad(loss_fn)(model, batch) for batch in group]
        optimizer.update(model, jembed.optim.accumulate(*grads))

    rows = []
    for model, optimizer in (make(None), make(Offload("dram", cache_rows=50))):
        fed = jembed.prefetch(batches(20), model, optimizer, hold=2)
        groups = []
        for group in zip(fed, fed, strict=True):
            accumulate(model, optimizer, group)
            groups.append(group)
        rows.append(rows_of(model.item))
    assert rows[0] == rows[1]
    with pytest.raises(ValueError, match="may hold other rows by now"):
        accumulate(model, optimizer, groups[0])


@pytest.mark.parametrize("policy", ["lru", "lfu"])
def test_rows_that_a_waiting_batch_needs_stay(policy):
    def misses(depth):
        model, _ = make(Offload("dram", cache_rows=8, policy=policy))
        groups = [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9, 10, 11], [0, 1, 2, 3]]
        source = (batch_of([group]) for group in groups)
        for _ in jembed.prefetch(source, model, train=False, depth=depth):
            pass
        return model.item.stats()["device"].misses

    assert (misses(depth=0), misses(depth=1)) == (16, 12)


def test_lfu_keeps_a_frequent_row_through_a_scan_and_lru_does_not():
    def misses(policy):
        model, _ = make(Offload("dram", cache_rows=8, policy=policy))
        groups = [*[[0]] * 10, *np.arange(1, 41).reshape(10, 4), [0]]
        for _ in jembed.prefetch((batch_of([g]) for g in groups), model, train=False, depth=0):
            pass
        return model.item.stats()["device"].misses

    assert (misses("lru"), misses("lfu")) == (42, 41)


# The one that conftest.py picks fuses an interpreted kernel's multiply-adds by the table's size.
DEFAULT_CODE_GENERATOR = (
    {"xla_cpu_use_fusion_emitters": True} if jax.__version_info__ < (0, 11) else None
)


@pytest.mark.parametrize("packed", [False, True])
def test_offloaded_and_resident_tables_mix_in_a_collection(offload, implementation, packed):
    values = np.random.default_rng(0).normal(size=(300, 4))

    @jax.jit(donate_argnums=0, compiler_options=DEFAULT_CODE_GENERATOR)
    def step(both, features):
        tables, optimizer = both
        loss = lambda tables: jnp.sum(jnp.sin(tables(features, concat=True)))
        optimizer.update(tables, jembed.grad(loss)(tables))
        return nnx.state(both)

    def run(memory):
        here, away = (Placement(implementation=implementation, memory=m) for m in (None, memory))
        tables = jembed.EmbeddingCollection(
            {
                "user": jembed.Table(300, 4, placement=away, embedding_init=values),
                "genre": jembed.Table(300, 4, placement=here),
                "film": jembed.Table(300, 4, placement=away, padding_id=-1, mode="max"),
                "fixed": jembed.Table(300, 4, placement=away),
            },
            {"history": "film", "next": "film"},
            rngs=nnx.Rngs(0),
        )
        rules = {"user": ADAM, "fixed": jembed.optim.frozen(), ...: ADAGRAD}
        optimizer, rng = jembed.Optimizer(tables, TX, sparse=rules), np.random.default_rng(0)
        draw = lambda *shape: rng.integers(40, size=shape)
        source = [
            {
                "user": Keys(draw(5), [0, 1, 1, 4], rng.random(5)),
                "history": Keys(draw(3, 3) - 1),
                **{name: Keys(draw(3)) for name in ("genre", "next", "fixed")},
            }
            for _ in range(12)
        ]
        for features in jembed.prefetch(source, tables, optimizer):
            both = tables, optimizer
            nnx.update(both, step(both, tables.pack(features) if packed else features))
        return {name: rows_of(table) for name, table in tables.tables.items()}

    assert run(offload("ssd", cache_rows=12)) == run(None)


@pytest.mark.parametrize("is_sharded", [False, True])
def test_a_table_and_its_state_stay_in_pinned_host_memory(is_sharded, tmp_path):
    placed = {}
    if is_sharded:
        mesh = jax.sharding.Mesh(jax.devices()[:2], ("x",))
        placed = {"device": mesh, "sharding": jembed.sharding.ColumnWise("x")}
    model, optimizer = make("pinned_host", ADAM, placed=placed)
    losses = train(model, optimizer, batches(STEPS))
    model.item.write([3], model.item.read([3]))
    jembed.save(tmp_path / "saved", model, optimizer)
    jembed.restore(tmp_path / "saved", model, optimizer)
    arrays = jax.tree.leaves((model.item, optimizer.table_states["item"].slots))
    assert [array.sharding.memory_kind for array in arrays] == ["pinned_host"] * 3
    assert (losses, rows_of(model.item)) == resident(ADAM)[:2]


def test_a_pinned_table_takes_a_dense_gradient():
    @nnx.jit
    def step(table, optimizer):
        optimizer.update(table, jembed.grad(lambda t: t.attend(t(np.arange(2))).sum())(table))

    rows = []
    for memory in ("pinned_host", "device"):
        table = jembed.Embed(9, 4, placement=Placement(memory=memory), rngs=nnx.Rngs(0))
        step(table, jembed.Optimizer(table, TX, sparse=ADAGRAD))
        rows.append(table.embedding[...])
    np.testing.assert_allclose(*rows, 1e-6)


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
def test_a_swap_copies_no_cache(dtype):
    model, optimizer = make(Offload("dram", cache_rows=50_000), rows=None, param_dtype=dtype)
    (table,) = offloaded_tables(model, optimizer).values()
    device, places = table.cache.device, np.zeros(512, np.int32)
    words, headers = (np.zeros((512, n), np.uint32) for n in (device.format.width // 4, 2))
    tags = [] if device.tags is None else [places.astype(np.uint32)]
    kind, caches, starts = device.kind, [device.arrays] * 2, np.zeros((2, 3), np.int32)
    for lowered in (
        _programs.take.lower(kind, 256, [device.arrays[:2]] * 2, starts[0], places, headers),
        _programs.put.lower(kind, 256, caches, starts[0], places, words, tags),
        _programs.exchange.lower(caches, starts, places, headers, places, words, tags),
    ):
        assert lowered.compile().memory_analysis().temp_size_in_bytes < 100_000


@pytest.mark.parametrize(
    ("kernels", "programs"), [("native", ["exchange"]), ("xla", ["take", "put"])]
)
def test_tables_of_one_kind_share_their_swaps(monkeypatch, kernels, programs):
    """Together they swap more rows than one window has, and some swap none."""
    sizes, rng = {"a": 3, "b": 250, "c": 1, "d": 200}, np.random.default_rng(0)
    source = [
        {name: Keys(rng.integers(2 * size - 1, size=size) << 40) for name, size in sizes.items()}
        for _ in range(6)
    ]

    def run(cache_rows):
        placed = lambda n: Placement(memory=Offload("dram", cache_rows=n), implementation=kernels)
        tables = {
            name: jembed.Table(
                None, 3, param_dtype=jnp.bfloat16, placement=placed(cache_rows(size))
            )
            for name, size in sizes.items()
        }
        model = jembed.EmbeddingCollection(tables, rngs=nnx.Rngs(0))
        optimizer = jembed.Optimizer(model, TX, sparse=jembed.optim.rowwise_adagrad(0.1))
        for batch in jembed.prefetch(source, model, optimizer):
            launched.append("batch")
            square(model, optimizer, batch)
        return {name: rows_of(table) for name, table in model.tables.items()}

    @nnx.jit(donate_argnums=(0, 1))
    def square(model, optimizer, batch):
        loss = lambda model: sum((x.astype(np.float32) ** 2).sum() for x in model(batch).values())
        optimizer.update(model, jembed.grad(loss)(model))

    launched = []
    for name in ("exchange", "take", "put", "put_initial_rows"):
        program = getattr(_programs, name)
        spy = lambda *a, name=name, program=program: (launched.append(name), program(*a))[1]
        monkeypatch.setattr(_programs, name, spy)
    together = run(lambda size: size)
    assert " ".join(launched).split("batch")[5].split() == [*programs, "put_initial_rows"]
    monkeypatch.setattr(DeviceCache, "group", property(id))
    assert together == run(lambda size: 2 * size)


@pytest.mark.standard_promotion
@pytest.mark.parametrize(
    ("rule", "options"),
    [(ADAM, {}), (jembed.optim.rowwise_adagrad(0.1), {"param_dtype": jnp.bfloat16, "features": 5})],
    ids=["adam", "bfloat16"],
)
def test_a_table_that_is_held_whole_is_trained_where_it_lies(rule, options):
    on_cpu = {"device": jax.devices("cpu")[0]}
    model, optimizer = make("dram", rule, placed=on_cpu, **options)
    assert model.item.embedding.shape[0] == ROWS
    assert_as_resident(train(model, optimizer, batches(STEPS)), model, rule, **options)

    used = [batch["item"].keys[: batch["item"].offsets[-1]] for batch in batches(STEPS)]
    (table,), stats = offloaded_tables(model).values(), model.item.stats()
    counts = np.bincount(np.concatenate(used), minlength=ROWS)
    assert np.array_equal(table.read_block(range(ROWS)).counts, counts)
    assert stats["device"].misses == np.count_nonzero(counts)
    assert stats["device"].misses + stats["device"].hits == sum(len(set(keys)) for keys in used)
    assert stats["dram"].bytes_written == 0


@pytest.mark.parametrize(
    ("memory", "rows", "held"),
    [
        (Offload("dram", cache_rows=ROWS), ROWS, "held whole"),
        (Offload("dram", cache_rows=ROWS - 1), ROWS, "with a cache of 1,999 rows"),
        (Offload("ssd"), ROWS, "with a cache of 2,000 rows"),
        (Offload("dram"), 2**28, "held whole"),
        (Offload("dram"), 2**28 + 1, "with a cache of 1,048,576 rows"),
    ],
)
def test_the_cache_has_the_rows_that_it_is_given(memory, rows, held):
    on_cpu = {"device": jax.devices("cpu")[0]}
    assert held in repr(nnx.eval_shape(lambda: Model(memory, rows, features=1, placed=on_cpu)))
