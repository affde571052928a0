"""Crashes, failing stores and misuse."""

import contextlib
import itertools
import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import killed_writer
import numpy as np
import optax
import pytest
from flax import nnx
from offload_models import (
    ADAM,
    CACHE_ROWS,
    TX,
    Model,
    batch_of,
    batches,
    loss_fn,
    make,
    rows_of,
    train,
    train_step,
)
from offload_support import full_disk, offload, server  # noqa: F401

import jembed
from jembed import Keys, Offload, Placement
from jembed.offload import offloaded_tables

SMALL = Offload("dram", cache_rows=CACHE_ROWS)
KILLS = int(os.environ.get("JEMBED_KILLS", 2))


@pytest.fixture(scope="module")
def expected():
    model, optimizer = make()
    return train(model, optimizer, batches(30)), rows_of(model.item)


@pytest.mark.host_only
@pytest.mark.large
def test_a_killed_writer_leaves_a_completed_flush(server, tmp_path):
    command = [sys.executable, killed_writer.__file__, tmp_path, server.url]
    for kill in range(KILLS):
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
            try:
                lines = [process.stdout.readline() for _ in range(6)]
                time.sleep(np.random.default_rng(kill).uniform(0, 0.2))
            finally:
                process.kill()
            acknowledged = dict(map(str.split, lines + process.stdout.readlines()))
        for name, number in acknowledged.items():
            where = {"url": server.url} if name == "ps" else {"path": tmp_path}
            with pytest.warns(jembed.RecoveryWarning, match="was not closed") as caught:
                table = killed_writer.open_table(Offload(name, cache_rows=1, **where), name)
            flush = table.last_flush
            assert f"flush {flush.number}," in str(caught[0].message)
            assert flush.number - int(number) in (0, 1)
            keys = np.concatenate([*map(killed_writer.keys_of, range(flush.batches))])
            steps = np.bincount(keys, minlength=killed_writer.KEYS)
            (offloaded,) = offloaded_tables(table).values()
            block = offloaded.read_block(range(killed_writer.KEYS))
            (taken,) = block.state.values()
            assert (block.rows == taken * (taken + 1) / 2).all()
            assert (block.counts == taken.T).all()
            assert (block.counts >= steps).all() if name == "ps" else (block.counts == steps).all()
            table.close()


@contextlib.contextmanager
def emptied_server(server):
    server.command("SAVE")
    dump = server.folder / "dump.rdb"
    kept = dump.rename(server.folder / "kept")
    server.restart()
    yield
    kept.rename(dump)
    server.restart()


@pytest.mark.parametrize(
    ("backend", "fault", "message"),
    [
        ("ssd", lambda _: full_disk(), "could not be written"),
        ("dram_ssd", lambda _: full_disk(), "could not be written"),
        ("ps", lambda server: server.frozen(), "Timeout"),
        ("ps", emptied_server, "restarted empty"),
    ],
    ids=["ssd", "dram_ssd", "frozen", "emptied"],
)
def test_training_goes_on_when_the_store_is_back(
    offload, request, expected, backend, fault, message
):
    options = {"dram_ssd": {"dram_bytes": 6000}, "ps": {"timeout": 0.25}}.get(backend, {})
    model, optimizer = make(offload(backend, cache_rows=CACHE_ROWS, **options))
    fed = jembed.prefetch(batches(30), model, optimizer)
    losses = [train_step(model, optimizer, next(fed)) for _ in range(10)]
    model.item.stats()  # It waits for the store, so that no write comes after the server's copy.
    with fault(request.getfixturevalue("server") if backend == "ps" else None):
        with pytest.raises(jembed.StoreError, match=message):
            for batch in fed:
                losses.append(train_step(model, optimizer, batch))
        with pytest.raises(jembed.StoreError, match=r"No .*row"):
            model.item.close()
    losses += [train_step(model, optimizer, batch) for batch in fed]
    assert ([*map(float, losses)], rows_of(model.item)) == expected
    model.item.close()


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("backend", ["ssd", "ps"])
def test_a_store_serves_only_the_table_that_made_it(offload, tmp_path, expected, backend):
    options = offload(backend, cache_rows=CACHE_ROWS)
    model, optimizer = make(options)
    losses = train(model, optimizer, batches(30))
    with pytest.raises(jembed.StoreError, match="already has a writer"):
        make(options)
    model.item.close()
    with pytest.raises(ValueError, match="is closed"):
        model.item.read([1])
    before = files_in(tmp_path)
    for other, message in (
        ({"features": 7}, "features=7, but its store was made with features=6"),
        ({"param_dtype": jnp.bfloat16}, "dtype=bfloat16"),
        ({"rows": None}, "num_embeddings=None"),
    ):
        with pytest.raises(ValueError, match=message):
            make(options, **other)
    assert files_in(tmp_path) == before

    model, optimizer = make(options, ADAM, seed=1)  # The store's seed counts.
    with pytest.raises(ValueError, match=r"trained with adagrad \(accumulator\).*serve adam"):
        jembed.prefetch([], model, optimizer)
    assert (losses, rows_of(model.item)) == expected
    model.item.close()
    assert model.item.last_flush == (1, 30)


def test_a_batch_that_cannot_be_served_changes_nothing(expected):
    model, optimizer = make(SMALL)
    good, losses = list(batches(30)), []
    bad = [{"item": Keys(np.arange(82).reshape(2, 41) // 2)}, batch_of([[1], [2, 2000]])]
    bad.append({"item": Keys([1, 2], [0, 2, 1])})
    fed = jembed.prefetch([*good[:9], *bad, *good[9:]], model, optimizer)
    losses += [train_step(model, optimizer, next(fed)) for _ in range(9)]
    with pytest.raises(ValueError, match=r"41 distinct keys.*has 40 rows.*cache_rows=41"):
        next(fed)
    with pytest.raises(IndexError, match=r"2,000 rows, but ids\[2\] \(in bag 1\) is 2,000"):
        next(fed)
    with pytest.raises(ValueError, match=r"offsets\[2\] is 1"):
        next(fed)
    losses += [train_step(model, optimizer, batch) for batch in fed]
    assert ([*map(float, losses)], rows_of(model.item)) == expected
    assert model.item.flush().batches == 30

    fed = jembed.prefetch(
        [batch_of([range(30)]), batch_of([range(20, 50)])], model, optimizer, hold=2
    )
    with pytest.raises(ValueError, match=r"still held have 20 more.*cache_rows=50"):
        list(fed)
    skipping, _ = make(SMALL, out_of_range="skip")
    (batch,) = jembed.prefetch([{"item": Keys([[-1, 3, 2**40]])}], skipping, train=False)
    assert (batch["item"].ids >= 0).tolist() == [[False, True, False]]


def embed(**options):
    return jembed.Embed(9, 2, placement=Placement(memory=SMALL), rngs=nnx.Rngs(0), **options)


def collection():
    table = jembed.Table(9, 2, placement=Placement(memory=SMALL))
    return jembed.EmbeddingCollection({"a": table}, rngs=nnx.Rngs(0))


def with_a_dense_gradient():
    model, optimizer = make(SMALL)
    batch = next(jembed.prefetch(batches(1), model, optimizer))
    jax.eval_shape(lambda m, o: o.update(m, nnx.grad(loss_fn)(m, batch)), model, optimizer)


def with_another_collections_pack():
    first = collection()
    collection()(first.pack(next(jembed.prefetch([{"a": Keys([1])}], first, train=False))))


def with_a_stale_copy():
    model, _ = make(SMALL)
    next(jembed.prefetch(batches(1), model, train=False))
    jax.tree.map(jnp.copy, model).item.read([1])


def linen():
    jembed.linen.Embed(9, 2, placement=Placement(memory="dram")).init(jax.random.key(0), [1])


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda: embed()([1]), "takes no plain ids.*jembed.prefetch"),
        (lambda: embed()(Keys([1])), "jembed.prefetch"),
        (lambda: collection()({"a": [1]}), "takes no plain ids"),
        (lambda: collection().pack({"a": [1]}), "takes no plain ids"),
        (lambda: embed().attend(jnp.ones(2)), "is offloaded.*cannot attend"),
        (lambda: embed().embedding[...], "Use its `read`"),
        (lambda: collection().tables["a"].embedding, "Use its `read`"),
        (lambda: jax.jit(lambda table: table.read([1]))(embed()), "outside jit"),
        (lambda: embed().evict(unseen_for=1), "num_embeddings=None"),
        (lambda: Model(SMALL, None).item.evict(), "needs a positive"),
        (lambda: Model(None, None), "needs a store"),
        (lambda: Model(Offload("dram", admit_after=2)), "admit_after is for virtual"),
        (lambda: Placement(memory="hbm"), "'device', 'pinned_host'.*'dram_ssd'"),
        (lambda: jembed.Optimizer(embed(), TX), "Give it a rule"),
        (lambda: jembed.prefetch([], embed()), "needs the optimizer"),
        (lambda: jembed.prefetch([], embed(), make(SMALL)[1]), "made for a model without"),
        (
            lambda: jembed.prefetch([], m := embed(), nnx.Optimizer(m, TX, wrt=nnx.Param)),
            "only jem",
        ),
        (lambda: jembed.prefetch([], embed(), hold=0), "at least 1"),
        (with_a_dense_gradient, "has a dense gradient"),
        (with_another_collections_pack, "looked up in another table"),
        (with_a_stale_copy, "two copies of the model"),
        (linen, "only jembed's NNX modules"),
    ],
)
def test_misuse_is_refused(misuse, message):
    with pytest.raises((TypeError, ValueError), match=message):
        misuse()


def test_a_step_whose_results_are_not_put_back_is_noticed():
    model, optimizer = make(SMALL)
    with pytest.raises(ValueError, match="has taken no step"):
        for batch in jembed.prefetch(batches(2), model, optimizer):
            jax.tree.leaves(batch)
    model.item.embedding.get_value().delete()
    with pytest.raises(RuntimeError, match="was donated to a step"):
        model.item.flush()


def table_of_the_fixtures(options):
    placement = Placement(memory=options)
    return jembed.Embed(None, 3, param_dtype=jnp.bfloat16, placement=placement, rngs=nnx.Rngs(9))


@pytest.mark.host_only
@pytest.mark.filterwarnings("ignore::jembed.RecoveryWarning")
@pytest.mark.parametrize(("backend", "version"), [*itertools.product(["ssd", "ps"], [1, 2, 3])])
def test_a_store_of_each_format_opens(offload, request, backend, version):
    """The server's store of format 3 is in the middle of a restore, which opening undoes."""
    stored = Path(__file__).parents[1] / f"format_{version}"
    patience = {"timeout": 0.5} if backend == "ps" else {}  # For a writer that may come back
    options = offload(backend, cache_rows=4, admit_after=2, **patience)
    if backend == "ssd":
        shutil.copytree(stored / "ssd", options.path)
    else:
        server, hashes = (
            request.getfixturevalue("server"),
            json.loads((stored / "ps.json").read_text()),
        )
        for number in range(128):
            fields = {
                b"writer".hex(): "00",
                b"writes".hex(): b"1".hex(),
                **hashes.get("each", {}),
                **hashes.get(str(number), {}),
            }
            pairs = [bytes.fromhex(text) for pair in fields.items() for text in pair]
            server.command("HSET", f"{options.prefix}:table:{number}", *pairs)
    table = table_of_the_fixtures(options)
    optimizer = jembed.Optimizer(table, optax.sgd(1), sparse=jembed.optim.rowwise_adagrad(1.0))
    (offloaded,) = offloaded_tables(table, optimizer).values()
    block = offloaded.read_block([-(2**63), 5, 2**40])
    assert block.rows.astype(float).tolist() == [[0, 1, 2], [4, 5, 6], [0, 0, 0]]
    assert block.state["accumulator"].tolist() == [4, 0, 0]
    assert (block.counts.tolist(), block.has_row.tolist()) == ([2, 0, 1], [True, True, False])
    assert table.last_flush == (version, 1)
    table.close()


def cut_the_list_of_files(flush):
    (path,) = flush.glob("MANIFEST-*")
    os.truncate(path, path.stat().st_size * 3 // 4)


def flip_a_bit_of_that_list(flush):
    (path,) = flush.glob("MANIFEST-*")
    data = bytearray(path.read_bytes())
    data[5] ^= 1  # In the length of the first record.
    path.write_bytes(data)


def change_the_seed(flush):
    path = flush / "jembed.json"
    path.write_text(path.read_text().replace("1797259609", "1797259608"))


@pytest.mark.host_only
@pytest.mark.parametrize(
    ("version", "damage"),
    [
        *itertools.product([1, 2], [cut_the_list_of_files, flip_a_bit_of_that_list, shutil.rmtree]),
        *itertools.product([2, 3], [change_the_seed]),
        (3, shutil.rmtree),
    ],
)
def test_a_table_refuses_a_damaged_store_and_changes_no_file(offload, tmp_path, version, damage):
    options = offload("ssd", cache_rows=4, admit_after=2)
    shutil.copytree(Path(__file__).parents[1] / f"format_{version}/ssd", options.path)
    Path(options.path, "table/writer.lock").touch()  # As a writer leaves it.
    damage(Path(options.path, f"table/flush-{version}"))
    before = files_in(tmp_path)
    with pytest.raises(jembed.StoreError, match="The store is damaged"):
        table_of_the_fixtures(options)
    assert files_in(tmp_path) == before
