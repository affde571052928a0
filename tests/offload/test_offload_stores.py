"""One suite for all the backends, against a dict."""

import shutil
import subprocess
import sys

import numpy as np
import pytest
import redis_servers
from offload_support import BACKENDS, LASTING, cluster, full_disk, offload, server  # noqa: F401
from store_records import WIDTH, as_dict, contents, made_up, opened

import jembed
from jembed.offload import _key_index
from jembed.offload._records import Records
from jembed.offload.stores._dram import RecordMap

pytestmark = pytest.mark.host_only

EXTREMES = np.array([0, -1, 2**63 - 1, -(2**63), 2**32, int.from_bytes(b"writer\0\0")])


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_store_is_a_dict(offload, backend):
    store, expected, rng = opened(offload(backend)), {}, np.random.default_rng(0)
    universe = np.concatenate([EXTREMES, rng.integers(-(2**63), 2**63 - 1, 1500)])
    assert contents(store) == {}
    for step, size in enumerate([0, 1, 1506, 300, 1200, 7, 600, 600]):
        records = made_up(rng.permutation(universe)[:size], step, (0, 8, 24, WIDTH, WIDTH))
        store.put(records)
        for key in records.keys.tolist():
            expected.pop(key, None)
        expected |= as_dict(records)
        asked, width = rng.permutation(universe)[: size + 50], (24, WIDTH, 64)[step % 3]
        wanted = {key: expected[key][:width] for key in asked.tolist() if key in expected}
        assert as_dict(store.get(asked, width)) == wanted
    assert contents(store) == expected
    assert store.count(8) == sum(len(value) > 8 for value in expected.values())
    assert max(block.size for block in store.scan(WIDTH, 100)) == 100
    assert all(
        min(tier.hits, tier.misses, tier.bytes_read, tier.bytes_written, tier.bytes_held) > 0
        for tier in store.stats().values()
    )
    store.clear()
    assert contents(store) == as_dict(store.get(universe, WIDTH)) == {}
    store.close(is_flushed=True)


@pytest.mark.parametrize("backend", LASTING)
def test_a_store_lasts_and_has_one_writer(offload, backend):
    options, records = offload(backend), made_up(range(-400, 400))
    store = opened(options)
    assert (store.manifest, store.was_left_open) == (None, False)
    store.put(records)
    store.flush({"flush": 1})
    with pytest.raises(jembed.StoreError, match="already has a writer"):
        opened(options)
    opened(options, "../{t}").close(is_flushed=True)
    assert contents(store) == as_dict(records)
    store.close(is_flushed=True)

    def refuse(manifest):
        raise ValueError(manifest)

    with pytest.raises(ValueError, match="'flush': 1"):
        opened(options, check=refuse)
    for was_left_open in (False, True):
        store = opened(options)
        assert (store.manifest, store.was_left_open) == ({"flush": 1}, was_left_open)
        assert contents(store) == as_dict(records)
        store.close(is_flushed=False)


def test_the_dram_tier_keeps_to_its_budget_and_keeps_what_is_used(offload):
    store, hot = opened(offload("dram_ssd", dram_bytes=100_000)), np.arange(100)
    for step in range(40):
        store.put(made_up(range(200 * step, 200 * step + 200), step))
        store.get(hot, WIDTH)
        assert store.stats()["dram"].bytes_held <= 100_000
    assert store.stats()["dram"].hit_rate > 0.95
    assert len(contents(store)) == 8000


@pytest.mark.parametrize("backend", ["ssd", "dram_ssd"])
def test_a_full_disk_loses_nothing(offload, backend):
    store = opened(offload(backend))
    first, second = made_up(range(1000), 1), made_up(range(500, 1500), 2)
    store.put(first)
    scan = store.scan(WIDTH, 400)
    scanned = [next(scan)]
    with full_disk():
        for attempt in (lambda: store.put(second), lambda: store.flush({})) * 2:
            with pytest.raises(jembed.StoreError, match="No changed row is lost"):
                attempt()
    assert set(as_dict(*scanned, *scan)) >= set(range(1000))
    store.put(second)
    store.flush({})
    store.close(is_flushed=True)
    assert contents(opened(offload(backend))) == as_dict(first) | as_dict(second)


def test_a_folder_that_is_not_a_store_is_left_alone(offload, tmp_path):
    (tmp_path / "store/table-t/live").mkdir(parents=True)
    with pytest.raises(jembed.StoreError, match="is not a jembed store"):
        opened(offload("ssd"))
    assert [path.name for path in (tmp_path / "store/table-t").iterdir()] == ["live"]


@pytest.mark.parametrize(
    ("file", "text", "message"),
    [
        ("jembed.json", '{"format": 4}', "format 4.*Upgrade"),
        ("jembed.json", '{"form', "damaged"),
        ("jembed.json", "[]", "damaged"),
        ("live.bits", None, "lost files"),
        ("../segments/*.records", "", "could not be opened"),
    ],
)
def test_a_damaged_or_newer_store_is_refused(offload, tmp_path, file, text, message):
    store = opened(offload("ssd"))
    store.put(made_up(range(10)))
    store.flush({})
    store.close(is_flushed=True)
    (path,) = tmp_path.glob(f"store/table-t/flush-0/{file}")
    path.unlink() if text is None else path.write_text(text)
    with pytest.raises(jembed.StoreError, match=message):
        opened(offload("ssd"))


def test_a_block_that_has_rotted_is_an_error_and_not_a_missing_row(offload, tmp_path):
    store = opened(offload("ssd"))
    store.put(made_up(range(3000)))
    store.flush({})
    store.close(is_flushed=True)
    (path,) = tmp_path.glob("store/table-t/segments/*.records")
    with path.open("r+b") as file:
        file.seek(50_000)
        file.write(b"rot")
    store = opened(offload("ssd"))
    for read in (lambda: contents(store), lambda: store.get(np.arange(3000), WIDTH)):
        with pytest.raises(jembed.StoreError, match="checksum"):
            read()


def test_a_store_without_a_path_is_temporary(monkeypatch, tmp_path):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    store = opened(jembed.Offload("ssd"))
    assert list(tmp_path.iterdir())
    store.close(is_flushed=True)
    assert not list(tmp_path.iterdir())


def test_a_frozen_server_gives_an_error_and_its_late_write_does_no_harm(offload, server):
    store, last = opened(offload("ps", timeout=0.3)), made_up(range(50), 2)
    with server.frozen(), pytest.raises(jembed.StoreError, match="Timeout"):
        store.put(made_up(range(50), 1))
    store.put(last)
    assert contents(store) == as_dict(last)


def test_a_server_that_has_lost_rows_is_never_believed(offload, tmp_path):
    with redis_servers.Server(tmp_path) as own:
        store, dump = opened(offload("ps", url=own.url)), own.folder / "dump.rdb"
        for seed in (1, 2):
            store.put(records := made_up(range(300), seed))
            own.command("SAVE")
            dump.rename(tmp_path / f"{seed}.rdb")
        for copy, message in ((None, "restarted empty"), ("1.rdb", "older copy")):
            if copy:
                shutil.copy(tmp_path / copy, dump)
            own.restart()
            for attempt in (
                lambda: store.get(records.keys, WIDTH),
                lambda: store.put(made_up([5])),
                lambda: store.flush({}),
                lambda: contents(store),
            ):
                with pytest.raises(jembed.StoreError, match=message):
                    attempt()
        shutil.copy(tmp_path / "2.rdb", dump)
        own.restart()
        assert contents(store) == as_dict(records)

        store.flush({})
        store.close(is_flushed=True)
        own.command("DEL", f"{offload('ps', url=own.url).prefix}:table-t:7")
        with pytest.raises(jembed.StoreError, match="lost some of its rows"):
            opened(offload("ps", url=own.url))


def test_a_cluster_spreads_a_table_and_a_frozen_node_gives_an_error(offload, cluster):
    options, records = offload("cluster", timeout=0.3), made_up(range(500))
    store = opened(options)
    store.put(records)
    assert all(len(node.command("KEYS", f"{options.prefix}*")) > 20 for node in cluster)
    with cluster[2].frozen(), pytest.raises(jembed.StoreError, match="could not be read"):
        store.get(records.keys, WIDTH)
    assert as_dict(store.get(records.keys, WIDTH)) == as_dict(records)


def test_a_hash_is_followed_to_another_node(offload, cluster):
    options, records = offload("cluster"), made_up(range(2000))
    store = opened(options)
    store.put(records)
    source, target = cluster[:2]
    slot = source.command("CLUSTER", "KEYSLOT", source.command("KEYS", f"{options.prefix}*")[0])
    source_id, target_id = (node.command("CLUSTER", "MYID") for node in (source, target))
    target.command("CLUSTER", "SETSLOT", slot, "IMPORTING", source_id)
    source.command("CLUSTER", "SETSLOT", slot, "MIGRATING", target_id)
    for name in source.command("CLUSTER", "GETKEYSINSLOT", slot, 100):
        source.command("MIGRATE", "127.0.0.1", target.port, name, 0, 5000)
    assert as_dict(store.get(records.keys, WIDTH)) == as_dict(records)
    for node in (target, source, cluster[2]):
        node.command("CLUSTER", "SETSLOT", slot, "NODE", target_id)
    store.put(records := made_up(range(2000), 1))
    assert contents(store) == as_dict(records)


def test_a_url_gives_the_password_and_tls(offload, tmp_path):
    redis_servers.require()
    key, certificate, port = tmp_path / "key", tmp_path / "certificate", redis_servers.free_port()
    request = (
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -subj /CN=t"
    )
    names = ("-addext", "subjectAltName=IP:127.0.0.1", "-keyout", key, "-out", certificate)
    subprocess.run([*request.split(), *names], check=True, capture_output=True)
    with redis_servers.Server(
        tmp_path, "--requirepass", "sesame", "--tls-port", port, "--tls-auth-clients", "no",
        "--tls-cert-file", certificate, "--tls-key-file", key,
    ):  # fmt: skip
        url = f"rediss://:sesame@127.0.0.1:{port}?ssl_ca_certs={certificate}"
        store = opened(offload("ps", url=url))
        store.put(records := made_up(range(9)))
        assert contents(store) == as_dict(records)
        for wrong in (url.replace("sesame", "sesame2"), url.partition("?")[0]):
            with pytest.raises(jembed.StoreError, match=r"password|certificate") as caught:
                opened(offload("ps", url=wrong))
            assert "sesame" not in str(caught.value) + repr(offload("ps", url=wrong))


def test_a_missing_extra_names_the_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "redis", None)
    with pytest.raises(ImportError, match=r'pip install "jembed\[ps\]"'):
        opened(jembed.Offload("ps", url="unix:///no/such/socket"))


@pytest.mark.parametrize("backend", ["dram", "ssd", "dram_ssd"])
def test_threads_share_a_large_batch(offload, backend):
    store, keys = opened(offload(backend)), np.random.default_rng(0).permutation(200_000)
    for seed, put in enumerate([store.put_bulk, store.put, store.put_bulk]):
        put(records := made_up(keys << 33, seed))
        found = store.get(np.append(records.keys, 1), WIDTH)
        assert np.array_equal(found.lengths, [*records.lengths, 0])
        assert np.array_equal(found.data[:-1], records.data)
    (block,) = store.scan(WIDTH, keys.size)
    assert np.array_equal(block.data[block.keys.argsort()], records.data[keys.argsort()])


@pytest.mark.parametrize("spread", [1, 1000, 2**62])
def test_threads_share_the_search_for_distinct_keys(spread):
    keys = np.random.default_rng(0).integers(-spread, spread, 300_000)
    found, (expected, counts) = _key_index.distinct(keys), np.unique_counts(keys)
    assert np.array_equal(found.keys[found.numbers], keys)
    assert np.array_equal(found.counts[found.keys.argsort()], counts)
    index = _key_index.KeyIndex()
    index.set(expected, np.arange(expected.size))
    assert np.array_equal(expected[index.find(keys)], keys)


def test_the_key_index_is_a_dict():
    index, expected, rng = _key_index.KeyIndex(), {}, np.random.default_rng(0)
    universe = np.concatenate([EXTREMES, np.arange(1, 1500) << 33, np.arange(1, 1500)])
    for _ in range(30):
        keys = rng.choice(universe, 700)
        values = np.where(rng.random(700) < 0.4, -1, rng.integers(2**62, size=700))
        index.set(keys, values)
        expected |= dict(zip(keys.tolist(), values.tolist(), strict=True))
        assert index.find(universe).tolist() == [expected.get(k, -1) for k in universe.tolist()]
        assert len(index) == sum(value >= 0 for value in expected.values())
        found = _key_index.distinct(keys)
        assert (found.keys[found.numbers] == keys).all()
        assert np.array_equal(found.counts[found.keys.argsort()], np.unique_counts(keys).counts)


def test_records_move_between_the_chunks_of_a_slab():
    records, keys = RecordMap(), np.arange(70)
    data = np.repeat(keys.astype(np.uint8)[:, None], 1 << 20, axis=1)
    records.put(Records(keys, data, np.full(70, 1 << 20, np.int32)))
    records.put(Records.empty(keys[keys % 10 > 0], 0))
    assert records.nbytes < 8 << 20
    assert np.array_equal(records.get(keys[::10], 1 << 20).data, data[::10])
