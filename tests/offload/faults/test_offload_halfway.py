"""An operation that fails halfway leaves nothing that a later one takes for the truth."""

import contextlib
import resource

import numpy as np
import optax
import pytest
from flax import nnx
from offload_models import rows_of
from offload_support import full_disk, offload, server  # noqa: F401

import jembed
from jembed import Keys, StoreError
from jembed.offload import offloaded_tables
from jembed.offload.stores import _ssd_files

pytestmark = [pytest.mark.host_only, pytest.mark.filterwarnings("ignore::jembed.RecoveryWarning")]
TX, RULE, WIDTH = optax.sgd(1.0), jembed.optim.adagrad(1.0), 4


def table_in(options):
    return jembed.Embed(None, WIDTH, placement=jembed.Placement(memory=options), rngs=nnx.Rngs(0))


def rows_for(keys, version=0):
    return np.repeat(np.asarray(keys, np.float32)[:, None] + version / 4, WIDTH, axis=1)


def train(table, optimizer, batches):
    for slots in jembed.prefetch(map(Keys, batches), table, optimizer):
        optimizer.update(table, jembed.grad(lambda table, ids=slots: table(ids).sum())(table))


def assert_has_only(table, keys, version):
    assert table.num_keys == len(keys)
    np.testing.assert_array_equal(table.read(keys), rows_for(keys, version))


@contextlib.contextmanager
def little_room(server):
    """Some of the rows fit, on the disk or on the server."""
    if server is not None:
        server.command("CONFIG", "SET", "maxmemory", server.command("INFO")["used_memory"] + 10**5)
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (10**5, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
        if server is not None:
            server.command("CONFIG", "SET", "maxmemory", 0)


@pytest.mark.parametrize(
    ("backend", "count"),
    [
        ("ssd", 200_000),
        pytest.param("dram_ssd", 10_000, marks=pytest.mark.large),
        ("ps", 10_000),
        pytest.param("ps", 200_000, marks=pytest.mark.large),
    ],
)
def test_a_restore_that_runs_out_of_room_costs_no_row(offload, request, tmp_path, backend, count):
    options, keys, saved = offload(backend, cache_rows=8), np.arange(count), tmp_path / "saved"
    (other := table_in("dram")).write(keys + 5, rows_for(keys + 5, 1))
    jembed.save(saved, other)
    (table := table_in(options)).write(keys, rows_for(keys))
    flush = table.flush()
    with (
        little_room(request.getfixturevalue("server") if backend == "ps" else None),
        pytest.raises(StoreError, match=r"half changed.*reopens at its last flush") as caught,
    ):
        jembed.restore(saved, table)
    assert "No changed row is lost" not in str(caught.value)
    for use in (
        table.flush,
        lambda: table.read([7]),
        lambda: table.write([7], rows_for([7])),
        lambda: table.num_keys,
        lambda: next(jembed.prefetch([Keys([7])], table, train=False)),
        lambda: jembed.save(tmp_path / "half", table),
    ):
        with pytest.raises((StoreError, jembed.CheckpointError), match="is half changed"):
            use()
    table.close()
    with table_in(options) as table:
        assert table.last_flush == flush
        assert_has_only(table, keys, 0)


@pytest.mark.parametrize("backend", ["ssd", "dram_ssd"])
@pytest.mark.parametrize("is_deleted", [False, True])
def test_a_damaged_record_costs_only_its_own_key(
    offload, tmp_path, monkeypatch, backend, is_deleted
):
    monkeypatch.setattr(_ssd_files, "_SMALLEST_SEGMENT_BYTES", 3000)
    options, keys = offload(backend, cache_rows=8), np.arange(600)
    with table_in(options) as table:
        table.write(keys, rows_for(keys))
    row = rows_for([5]).tobytes()
    (file,) = (each for each in tmp_path.rglob("*.records") if row in each.read_bytes())
    data = bytearray(file.read_bytes())
    data[data.index(row)] ^= 1
    file.write_bytes(data)

    table, others = table_in(options), keys[keys != 5]
    for version in range(1, 5):  # Nothing else stays in that file, so compaction has to meet it.
        table.write(others, rows_for(others, version))
        table.flush()
    np.testing.assert_array_equal(table.read(others), rows_for(others, 4))
    for reading in (lambda: table.read([4, 5, 6]), lambda: jembed.save(tmp_path / "saved", table)):
        with pytest.raises(StoreError, match=r"checksum \(key 5\).*Delete their keys or write"):
            reading()
    if is_deleted:
        assert table.delete([5]) == 1
    else:
        table.write([5], rows_for([5], 4))
    jembed.save(tmp_path / "saved", table)
    table.close()
    assert not file.exists()
    with table_in(options) as table:
        assert_has_only(table, others if is_deleted else keys, 4)


def test_a_write_that_evicts_and_is_repeated_forgets_the_same_keys(tmp_path):
    def run(name, has_fault):
        table = table_in(
            jembed.Offload("ssd", path=tmp_path / name, cache_rows=4, max_keys=10, admit_after=2)
        )
        optimizer = jembed.Optimizer(table, TX, sparse=RULE)
        train(table, optimizer, [[100, 101], *([key, key] for key in range(10))])
        table.flush()
        table.write([9], rows_for([9]))
        if has_fault:
            with full_disk(), pytest.raises(StoreError, match="free some disk space"):
                table.write([50], rows_for([50]))
        table.write([50], rows_for([50]))
        train(table, optimizer, [[100, 101]])
        with table:
            return rows_of(table)

    expected = run("sound", has_fault=False)
    assert sorted(expected) == [*range(2, 10), 50]
    assert run("faulty", has_fault=True) == expected


def test_a_change_of_optimizer_that_fails_is_finished_before_a_flush(offload):
    options, keys = offload("ssd", cache_rows=4), np.arange(8)
    table = table_in(options)
    train(table, jembed.Optimizer(table, TX, sparse=RULE), keys.reshape(4, 2))
    table.flush()
    rows, other = rows_of(table), jembed.Optimizer(table, TX, sparse=jembed.optim.momentum(1.0))
    with full_disk(), pytest.raises(StoreError, match="free some disk space"):
        train(table, other, [[0, 1]])
    table.close()
    with table_in(options) as table:
        optimizer = jembed.Optimizer(table, TX, sparse=jembed.optim.momentum(1.0))
        (offloaded,) = offloaded_tables(table, optimizer).values()
        (velocity,) = offloaded.read_block(keys).state.values()
        assert rows_of(table) == rows and not velocity.any()
