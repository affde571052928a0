"""A delta reads little more than what has changed, misses nothing, and folds into a checkpoint."""

import shutil
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from saved_models import one_table

import jembed
from jembed import CheckpointError, Keys, Offload, Placement
from jembed._blocks import _digests, _table_rows
from jembed._system import _host_library
from jembed._tables._key_index import KeyIndex, changed_index, index_of
from jembed.offload.stores import _change_log

from support import assert_equal, normal

SIZE, WIDTH = 3000, 4
RULE, TX = jembed.optim.adagrad(0.1), optax.sgd(0.1)


@pytest.fixture(autouse=True)
def several_blocks(monkeypatch):
    monkeypatch.setattr(_table_rows, "BLOCK_BYTES", 1 << 14)


def make(kind, path=None):
    memory = {
        "resident": None,
        "whole": Offload("dram", cache_rows=SIZE),
        "cached": Offload("dram", cache_rows=32),
        "virtual": Offload("dram_ssd", cache_rows=32, dram_bytes=9000, path=path, admit_after=2),
    }[kind]
    size, placement = None if kind == "virtual" else SIZE, Placement(memory=memory)
    return jembed.Embed(size, WIDTH, placement=placement, rngs=nnx.Rngs(0))


def filled(kind, path=None):
    model = make(kind, path)
    model.write(np.arange(SIZE), normal(SIZE, WIDTH))
    return model, jembed.Optimizer(model, TX, sparse=RULE)


def rows_of(table):
    pairs = (zip(ids.tolist(), rows, strict=True) for ids, rows in table.iter_rows())
    return {key: row.tobytes() for block in pairs for key, row in block}


@nnx.jit(donate_argnums=(0, 1))
def step(model, optimizer, batch):
    optimizer.update(model, jembed.grad(lambda model: (model(batch) ** 2).sum())(model))


def bytes_from_the_store(model):
    return sum(tier.bytes_read for tier in model.stats().values())


@pytest.mark.parametrize("kind", ["resident", "whole", "cached", "virtual"])
def test_deltas_in_a_training_loop_hold_exactly_what_changed(tmp_path, kind):
    (model, optimizer), rng = filled(kind), np.random.default_rng(0)
    chain, before = [jembed.save(tmp_path / "base", model, optimizer).path], rows_of(model)
    served, end = jembed.for_serving(model), SIZE + 9 * (kind == "virtual")
    source = [Keys(rng.integers(end - 200, end, size=12)) for _ in range(24)]
    for number, batch in enumerate(jembed.prefetch(source, model, optimizer)):
        if number % 3 == 1:  # The batch's rows are in place, but its step is yet to come.
            model.write(rng.integers(end, size=3), normal(3, WIDTH, seed=number))
            if kind == "virtual":
                model.delete(rng.integers(end - 300, end, size=9))
            if number % 2:
                jembed.save(tmp_path / "unrelated", model, optimizer)
            read = bytes_from_the_store(model)
            delta = jembed.save_delta(tmp_path / str(number), model, since=chain)
            assert bytes_from_the_store(model) - read < SIZE * WIDTH
            now = rows_of(model)
            assert sum(delta.tables.values()) == len(now.items() - before.items()) > 0
            jembed.apply_delta(delta.path, served)
            assert rows_of(served) == now
            chain, before = [*chain, delta.path], now
        step(model, optimizer, batch)

    # A copy that knows nothing of the chain is judged by the digests, which were only added up.
    folded = jembed.fold_deltas(tmp_path / "folded", since=chain)
    assert sum(folded.tables.values()) == len(before)
    unknown = make(kind)
    unknown.write(list(before), np.frombuffer(b"".join(before.values()), "f4").reshape(-1, WIDTH))
    for since in (chain, folded.path):
        jembed.apply_delta(jembed.save_delta(tmp_path / "last", model, since=since).path, unknown)
        assert rows_of(unknown) == rows_of(model) != before


@pytest.mark.parametrize("reason", ["reopened", "too many keys", "restored"])
def test_a_table_that_has_lost_track_is_compared(tmp_path, monkeypatch, reason):
    monkeypatch.setattr(_change_log, "_ALWAYS_KEPT", 10)
    model, _ = filled("virtual", tmp_path / "store")
    jembed.save(tmp_path / "base", model)
    served, count = jembed.for_serving(model), 2000 if reason == "too many keys" else 5
    model.write(np.arange(count), normal(count, WIDTH, seed=1))
    model.delete([SIZE - 1])
    if reason == "reopened":
        model.close()
        model = make("virtual", tmp_path / "store")
    elif reason == "restored":
        jembed.restore(jembed.save(tmp_path / "other", model).path, model)
    delta = jembed.save_delta(tmp_path / "delta", model, since=tmp_path / "base")
    jembed.apply_delta(delta.path, served)
    assert delta.tables == {"embedding": count} and rows_of(served) == rows_of(model)


def test_a_delta_leaves_the_rows_of_the_checkpoint_unread(tmp_path):
    def bytes_read():
        return int(Path("/proc/self/io").read_text().split()[1])

    if not Path("/proc/self/io").exists():
        pytest.skip("needs Linux's count of the bytes that were read")
    _table_rows.BLOCK_BYTES = 1 << 20
    model = one_table(normal(8192, 256))
    jembed.save(tmp_path / "base", model)
    model.embedding[77, 200] += 1  # Nothing has to go through jembed.
    start = bytes_read()
    delta = jembed.save_delta(tmp_path / "delta", model, since=tmp_path / "base")
    assert bytes_read() - start < model.embedding.nbytes / 20 and delta.tables == {"embedding": 1}


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16, np.uint8])
def test_threads_share_fingerprints_and_all_ways_agree(monkeypatch, dtype):
    size = np.dtype(dtype).itemsize
    rows = np.random.default_rng(0).integers(256, size=(60_000, 37 * size), dtype="u1").view(dtype)
    rows[0] = np.full(37 * size, 255, "u1").view(dtype)
    prints = _digests.fingerprints(rows)
    words = rows[:3].view("u1" if size == 1 else "<u2").tolist()
    multipliers = _digests._multipliers(len(words[0])).tolist()
    assert prints[:3].tolist() == [sum(map(int.__mul__, row, multipliers)) % 2**64 for row in words]
    some = np.flatnonzero(np.isfinite(rows[:99].astype("f4")).all(axis=1))
    assert_equal(_digests.fingerprints_on_device(jnp.asarray(rows[:99]), some), prints[some])
    monkeypatch.setattr(_host_library, "is_built", lambda: False)
    assert np.array_equal(_digests.fingerprints(rows), prints)


@pytest.mark.parametrize("capacity", [1, 7, 500])
def test_an_index_that_is_changed_equals_one_that_is_made_anew(capacity):
    rng, held = np.random.default_rng(0), {}
    pool = np.append(rng.integers(-(2**63), 2**63, 300), np.arange(-150, 150) << 32)
    as_arrays = lambda pairs: (np.array([*each], np.int64) for each in (pairs, pairs.values()))
    index = KeyIndex(index_of(*as_arrays(held), capacity))
    for _ in range(40):
        gone = rng.permutation(np.array([*held], np.int64))[: rng.integers(len(held) + 1)]
        new = rng.permutation(np.setdiff1d(pool, [*held]))
        held = {key: row for key, row in held.items() if key not in gone}
        new = {int(key): rng.integers(99) for key in new[: rng.integers(capacity - len(held) + 1)]}
        index.set_value(changed_index(index.get_value(), gone, *as_arrays(new), capacity))
        held |= new
        expected = index_of(*as_arrays(held), capacity)
        for found, wanted in zip(index.get_value(), expected, strict=True):
            np.testing.assert_array_equal(found, wanted, strict=True)


def mixed(seed=0):
    return nnx.Dict(
        plain=one_table(normal(9, 2, seed=seed)), keyed=make("virtual"), bias=nnx.Param(jnp.ones(2))
    )


@pytest.fixture
def published(tmp_path):
    model = mixed()
    model.keyed.write([1, 2, 2**60], normal(3, WIDTH))
    optimizer = jembed.Optimizer(model, optax.adam(1), sparse=RULE)
    chain = [jembed.save(tmp_path / "base", model, optimizer).path]
    for number in (1, 2):
        model.keyed.delete([number])
        model.keyed.write([number - 1, 7], normal(2, WIDTH, seed=number))
        model.plain.write([number], normal(1, 2, seed=number))
        model.bias[...] += 1
        chain.append(
            jembed.save_delta(tmp_path / str(number), model, since=chain, extra=number).path
        )
    return model, chain


def contents(model):
    return model.bias[...].tolist(), rows_of(model.plain), rows_of(model.keyed)


def test_a_folded_checkpoint_stands_in_for_its_chain(tmp_path, published):
    model, chain = published
    folded = jembed.fold_deltas(tmp_path / "folded", since=chain).path
    old, new = (jembed.for_serving(nnx.eval_shape(mixed)) for _ in range(2))
    jembed.restore(chain[0], old)
    for delta in chain[1:]:
        jembed.apply_delta(delta, old)
    trainer = mixed(seed=1)
    assert jembed.restore(folded, new) == jembed.restore(folded, trainer) == 2
    assert contents(new) == contents(trainer) == contents(model)
    with pytest.raises(CheckpointError, match="without an optimizer"):
        jembed.restore(folded, trainer, jembed.Optimizer(trainer, optax.adam(1), sparse=RULE))
    with pytest.raises(CheckpointError, match="is older"):
        jembed.apply_delta(chain[1], new)
    with pytest.raises(ValueError, match="a folder of its own"):
        jembed.fold_deltas(chain[0], since=chain)
    with pytest.raises(CheckpointError, match="not a delta that follows"):
        jembed.fold_deltas(tmp_path / "gap", since=chain[::2])

    model.keyed.delete([7])
    third = jembed.save_delta(tmp_path / "3", model, since=chain).path
    for path in chain:
        shutil.rmtree(path)
    model.plain.write([8], normal(1, 2))
    fourth = jembed.save_delta(tmp_path / "4", model, since=[folded, third]).path
    for copy in (old, new):
        jembed.apply_delta(third, copy)
        jembed.apply_delta(fourth, copy)
        assert contents(copy) == contents(model)
    assert np.count_nonzero(new.keyed.embedding[...].any(axis=1)) == new.keyed.num_keys == 3


def test_damage_to_a_chain_gives_the_right_result_or_an_error(tmp_path, published):
    (model, chain), rng, refusals = published, np.random.default_rng(0), 0
    served = jembed.for_serving(model)
    model.keyed.delete([2**60])
    for file in sorted(file for path in chain for file in path.rglob("*.safetensors")):
        data = file.read_bytes()
        at = rng.integers(len(data) * 3 // 4, len(data))
        file.write_bytes(data[:at] + bytes([data[at] ^ 4]) + data[at + 1 :])
        try:
            folded = jembed.fold_deltas(tmp_path / "folded", since=chain)
            delta = jembed.save_delta(tmp_path / "delta", model, since=chain)
        except CheckpointError as error:
            refusals += "damaged" in str(error)
        else:
            jembed.restore(folded.path, copy := nnx.clone(served))
            assert contents(copy) == contents(served)
            jembed.apply_delta(delta.path, copy)
            assert contents(copy) == contents(model)
        file.write_bytes(data)
    assert refusals >= 4
