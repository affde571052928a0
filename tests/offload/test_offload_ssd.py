"""An SSD store's files: their format, their size, damage to them, and a lack of descriptors."""

import errno
import json
import os
import resource
import shutil
import signal
import subprocess
import sys
import zlib
from pathlib import Path

import numpy as np
import pytest
from offload_support import server  # noqa: F401
from store_records import WIDTH, as_dict, contents, made_up, opened

import jembed
from jembed.offload._records import Records
from jembed.offload.stores import _ssd_files

pytestmark = pytest.mark.host_only


def at(folder):
    return jembed.Offload("ssd", path=folder)


def files_in(folder):
    return {
        path.relative_to(folder): path.read_bytes() if path.is_file() else None
        for path in folder.rglob("*")
    }


@pytest.fixture
def small_segments(monkeypatch):
    monkeypatch.setattr(_ssd_files, "_SMALLEST_SEGMENT_BYTES", 3000)


def write_store(folder, batches, version=3, is_closed=True):
    """One flush for each batch of keys. Returns the last one's folder, and the records."""
    if version < 3:
        return write_old_store(folder / "table-t", batches, version, is_closed)
    store, expected = opened(at(folder)), {}
    for seed, keys in enumerate(batches):
        store.put(records := made_up(keys, seed))
        expected |= as_dict(records)
        store.flush({"seed": 12345})
    store.close(is_flushed=is_closed)
    (flush,) = folder.glob("*/flush-*")
    return flush, expected


def write_old_store(folder, batches, version, is_closed):
    """As the releases that used RocksDB did."""
    rocksdict = pytest.importorskip("rocksdict")
    folder.mkdir(parents=True)
    (folder / "writer.lock").touch()
    options, flush, expected = rocksdict.Options(raw_mode=True), folder / "flush-7", {}
    options.set_compression_type(rocksdict.DBCompressionType.none())
    database = rocksdict.Rdict(str(folder / "live"), options)
    for seed, keys in enumerate(batches):
        expected |= (records := as_dict(made_up(keys, seed)))
        for key, value in records.items():
            database[key.to_bytes(8, signed=True)] = value
        database.flush()
    rocksdict.Checkpoint(database).create_checkpoint(str(flush))
    database.close()
    if is_closed:
        shutil.rmtree(folder / "live")
    stored = {"table": {"seed": 12345}}
    if version == 2:
        needed = [*flush.glob("*.sst"), *flush.glob("MANIFEST-*"), flush / "CURRENT"]
        stored["files"] = {
            path.name: [len(data), zlib.crc32(data[-4096:] if len(data) > 65536 else data)]
            for path in needed
            if (data := path.read_bytes())
        }
        stored["checksum"] = zlib.crc32(json.dumps(stored, separators=(",", ":")).encode())
    (flush / "jembed.json").write_text(json.dumps({"format": version, **stored}))
    return flush, expected


def test_the_files_are_as_the_manual_describes_them(tmp_path, small_segments):
    crc32c = pytest.importorskip("google_crc32c").value
    flush, expected = write_store(tmp_path, [range(-70, 70), range(20), [2**63 - 1]])
    files, found = json.loads((flush / "jembed.json").read_text())["files"], {}
    bits = (flush / "live.bits").read_bytes()
    assert zlib.crc32(bits) == files["live"]
    for number, length, salt, size, checksum in files["segments"]:
        data, keys = (
            (flush / f"../segments/{number}.{x}").read_bytes() for x in ("records", "keys")
        )
        assert zlib.crc32(keys[: 8 * size]) == checksum
        for slot in range(size):
            entry = data[slot * (12 + length) :][: 12 + length]
            assert int.from_bytes(entry[:4], "little") == crc32c(entry[4:]) ^ (salt + slot) % 2**32
            assert entry[4:12] == keys[8 * slot :][:8]
            if bits[slot // 8] >> slot % 8 & 1:
                found[int.from_bytes(entry[4:12], "little", signed=True)] = entry[12:]
        bits = bits[-(-size // 8) :]
    assert (found, bits) == (expected, b"")


def test_a_store_that_is_rewritten_stays_small_and_reopens_at_its_flush(tmp_path, small_segments):
    rng, store = np.random.default_rng(0), opened(at(tmp_path))
    expected, flushed, keys = {}, {}, np.arange(-500, 500)
    for step in range(150):
        records = made_up(rng.permutation(keys)[: rng.integers(200)], step, (0, 8, *[WIDTH] * 6))
        store.put(records)
        expected = {k: v for k, v in expected.items() if k not in records.keys} | as_dict(records)
        if step % 50 == 20:
            scan, then = store.scan(WIDTH, 30), expected
            first = next(scan)
        elif step % 50 == 49:  # The files that it reads have long been replaced.
            assert as_dict(first, *scan) == then
        elif step % 50 > 20 or rng.random() < 0.7:
            assert store.count(8) == sum(len(value) > 8 for value in expected.values())
        elif rng.random() < 0.5:
            store.flush({})
            flushed, live = expected, sum(20 + len(value) for value in expected.values())
            on_disk = sum(path.stat().st_size for path in tmp_path.glob("*/segments/*"))
            assert on_disk <= 2 * live + 3 * 3000
        else:
            copy = shutil.copytree(tmp_path / "table-t", tmp_path / "killed/table-t")
            assert contents(opened(at(copy.parent))) == flushed
            shutil.rmtree(copy.parent)
        assert as_dict(store.get(keys, WIDTH)) == expected
    assert flushed and store.stats()["ssd"].bytes_written > 5 * store.stats()["ssd"].bytes_held


def test_deleted_records_give_their_disk_back(tmp_path, small_segments):
    write_store(tmp_path, [range(2000)])
    store = opened(at(tmp_path))
    store.put(Records.empty(np.arange(2000), 0))
    store.flush({})
    assert not list(tmp_path.glob("*/segments/*"))


def test_records_whose_sync_failed_are_written_again(tmp_path, monkeypatch):
    def fail(_):
        raise OSError(errno.EIO, "Input/output error")

    store = opened(at(tmp_path))
    store.put(records := made_up(range(9)))
    doubtful = set(tmp_path.glob("*/segments/*"))
    with monkeypatch.context() as patch, pytest.raises(jembed.StoreError, match="Input/output"):
        patch.setattr(os, "fsync", fail)
        store.flush({})
    store.flush({"seed": 12345})
    store.close(is_flushed=True)
    assert not any(path.exists() for path in doubtful)
    assert not is_refused(tmp_path, as_dict(records))


def damaged_versions(data, rng, places):
    yield None
    if data:
        for length in {0, len(data) * 3 // 4, len(data) - 1, *rng.integers(len(data), size=places)}:
            yield data[:length]
        # Indexes and footers are at a file's end.
        ends = len(data) - 1 - rng.integers(min(len(data), 1500), size=places)
        for place in {*rng.integers(len(data), size=places), *ends}:
            yield data[:place] + bytes([data[place] ^ 1 << rng.integers(8)]) + data[place + 1 :]


def is_refused(folder, expected, checks_manifest=True):
    """Asserts that it is refused or right, and that no file has changed."""
    before, store, keys = files_in(folder), None, np.array(list(expected))
    try:
        store = opened(at(folder))
        assert store.manifest == {"seed": 12345} or not checks_manifest
        assert as_dict(store.get(keys, WIDTH)) == expected
        assert contents(store) == expected
        message = None
    except jembed.StoreError as error:
        message = str(error)
        assert "damaged" in message
        assert str(folder) in message
    if store is not None:
        store.close(is_flushed=True)
        before.setdefault(Path("table-t/writer.lock"), b"")
    assert files_in(folder) == before
    return message is not None


@pytest.mark.parametrize("version", [1, 2, 3])
def test_any_damage_to_any_file_gives_the_right_rows_or_an_error(tmp_path, version):
    # The first table file is too large for its checksum to cover all of it.
    flush, expected = write_store(tmp_path, [range(1600), range(50, 90), range(-9, 3)], version)
    rng, refused = np.random.default_rng(version), set()
    for path in sorted(path for path in tmp_path.rglob("*") if path.is_file()):
        whole = path.read_bytes()
        for data in damaged_versions(whole, rng, int(os.environ.get("JEMBED_DAMAGES", 4))):
            path.unlink() if data is None else path.write_bytes(data)
            if is_refused(tmp_path, expected, version > 1 or path.name != "jembed.json"):
                refused.add(path.name)
        path.write_bytes(whole)
    needed = ("*.sst", "MANIFEST-*", "CURRENT", "jembed.json")
    needed += ("live.bits", "../segments/*")
    assert refused == {path.name for pattern in needed for path in flush.glob(pattern)}
    assert not is_refused(tmp_path, expected)


def test_format_1_is_refused_wherever_a_cut_manifest_loses_rows(tmp_path):
    flush, expected = write_store(tmp_path, [range(9), range(5, 20)], version=1)
    (path,) = flush.glob("MANIFEST-*")
    whole, accepted = path.read_bytes(), 0
    for length in range(len(whole)):
        path.write_bytes(whole[:length])
        accepted += not is_refused(tmp_path, expected)
    assert accepted <= 1  # The last record only says which log is still needed.


@pytest.mark.parametrize(("version", "flushes"), [(1, 300), (2, 3)])
def test_an_old_store_becomes_format_3_with_its_next_flush(tmp_path, monkeypatch, version, flushes):
    batches = [range(n, n + 3) for n in range(flushes)]
    flush, expected = write_store(tmp_path, batches, version, is_closed=False)
    # In the long history, a record spans two blocks.
    assert version > 1 or next(flush.glob("MANIFEST-*")).stat().st_size > 32768
    store = opened(at(tmp_path))
    assert store.was_left_open
    store.flush(store.manifest)
    store.close(is_flushed=True)
    names = {path.name for path in flush.parent.iterdir()}
    assert names == {"flush-8", "segments", "writer.lock"}
    monkeypatch.setitem(sys.modules, "rocksdict", None)
    assert not is_refused(tmp_path, expected)


@pytest.mark.parametrize("module", ["rocksdict", "google_crc32c"])
def test_an_old_store_names_the_extra_that_reads_it(tmp_path, monkeypatch, module):
    write_store(tmp_path, [range(9)], version=1)
    before = files_in(tmp_path)
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ImportError, match=r'pip install "jembed\[old-stores\]"'):
        opened(at(tmp_path))
    assert files_in(tmp_path) == before


@pytest.mark.parametrize("is_closed", [True, False])
@pytest.mark.parametrize("version", [1, 2, 3])
def test_a_store_that_has_lost_its_flush_is_not_taken_for_a_new_one(tmp_path, version, is_closed):
    flush, expected = write_store(tmp_path, [range(100)], version, is_closed)
    shutil.rmtree(flush)
    assert is_refused(tmp_path, expected)


def test_a_store_that_never_got_to_flush_opens_as_a_new_one(tmp_path):
    store = opened(at(tmp_path))
    store.put(made_up(range(9)))
    store.close(is_flushed=False)
    store = opened(at(tmp_path))
    assert (store.manifest, contents(store)) == (None, {})


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("12345", "12346"),
        ("checksum", "checksun"),
        *(('"format": 3', f'"format": {n}') for n in (1, 2)),
    ],
)
def test_a_manifest_that_was_changed_is_refused(tmp_path, old, new):
    flush, expected = write_store(tmp_path, [range(100)])
    (flush / "jembed.json").write_text((flush / "jembed.json").read_text().replace(old, new))
    assert is_refused(tmp_path, expected)


@pytest.mark.parametrize("version", [1, 2, 3])  # In format 1, only RocksDB notices it.
def test_what_a_killed_writer_left_stays_if_a_file_is_another_stores(tmp_path, version):
    flush, expected = write_store(tmp_path / "a", [range(2000)], version, is_closed=False)
    other, _ = write_store(tmp_path / "b", [range(2000)], version)
    pattern = "*.sst" if version < 3 else "../segments/*.records"
    (own,), (foreign,) = flush.glob(pattern), other.glob(pattern)
    assert own.stat().st_size == foreign.stat().st_size
    foreign.rename(own)
    assert is_refused(tmp_path / "a", expected)


@pytest.mark.parametrize("name", ["1.records", "1.keys"])
@pytest.mark.parametrize("is_written_again", [False, True])
def test_damage_to_an_open_store_never_replaces_a_whole_flush(tmp_path, name, is_written_again):
    _, flushed = write_store(tmp_path, [range(100)])
    store = opened(at(tmp_path))
    store.put(made_up(range(50, 150), 7))
    os.truncate(tmp_path / "table-t/segments" / name, 100)
    with pytest.raises(jembed.StoreError, match="damaged"):
        store.put(made_up(range(9) if is_written_again else []))
        store.flush({"seed": 12345})
    store.close(is_flushed=True)
    assert not is_refused(tmp_path, flushed)


def test_opening_reads_only_the_keys_and_a_flush_reads_nothing(tmp_path):
    def bytes_read():
        return int(Path("/proc/self/io").read_text().split()[1])

    if not Path("/proc/self/io").exists():
        pytest.skip("needs Linux's count of the bytes that were read")
    write_store(tmp_path, [range(100_000)])
    start, store = bytes_read(), opened(at(tmp_path))
    store.put(made_up(range(-100_000, 0)))
    store.flush({})
    assert bytes_read() - start < 100_000 * 9


def test_opening_refuses_a_file_that_was_copied_only_in_part(tmp_path):
    write_store(tmp_path, [range(2000)])
    (path,) = tmp_path.glob("*/segments/*.records")
    size = path.stat().st_size
    for length in (size // 2, size):  # Some programs set a copy's size first.
        os.truncate(path, length)
    with pytest.raises(jembed.StoreError, match=f"{path.name} does not match its checksum"):
        opened(at(tmp_path))


def test_a_store_that_was_emptied_gives_its_new_files_their_own_checksums(tmp_path):
    store = opened(at(tmp_path))
    for keys in (range(10), range(20)):
        store.clear()
        store.put(records := made_up(keys))
        store.flush({"seed": 12345})
    store.close(is_flushed=True)
    assert not is_refused(tmp_path, as_dict(records))


def test_writers_of_a_few_keys_do_not_leave_a_file_each(tmp_path):
    expected = {}
    for number in range(30):
        expected |= write_store(tmp_path, [range(3 * number, 3 * number + 3)])[1]
    assert len(list(tmp_path.glob("*/segments/*.records"))) <= 17
    assert not is_refused(tmp_path, expected)


@pytest.fixture
def limit_open_files():
    before = resource.getrlimit(resource.RLIMIT_NOFILE)
    yield lambda limit: resource.setrlimit(resource.RLIMIT_NOFILE, (limit, before[1]))
    resource.setrlimit(resource.RLIMIT_NOFILE, before)


def test_a_store_keeps_only_its_lock_open(tmp_path, small_segments):
    before, store = len(os.listdir("/dev/fd")), opened(at(tmp_path))
    store.put(records := made_up(range(2000)))
    store.flush({})
    assert as_dict(store.get(records.keys, WIDTH)) == as_dict(records)
    assert len(os.listdir("/dev/fd")) <= before + 1 < len(list(tmp_path.glob("*/segments/*")))


def test_a_lack_of_open_files_is_named_and_loses_nothing(tmp_path, limit_open_files):
    store = opened(at(tmp_path))
    store.put(records := made_up(range(9)))
    limit_open_files(0)
    for attempt in (lambda: store.flush({}), lambda: store.get(records.keys, WIDTH)):
        with pytest.raises(jembed.StoreError, match=r"Too many open files.*ulimit"):
            attempt()
    limit_open_files(4096)
    store.flush({})
    assert contents(store) == as_dict(records)


FORKING_WRITER = """
import os, signal, sys, jembed
from jembed.offload.stores._queue import StoreQueue
from store_records import made_up, opened

options = jembed.Offload("ssd", path=sys.argv[1]), jembed.Offload("ps", url=sys.argv[2])
queues = [StoreQueue(opened(each)) for each in options]
for queue in queues:
    queue.call(lambda store: (store.put(made_up([1])), store.flush({}), store.put(made_up([2]))))
if os.fork():
    os.kill(os.getpid(), signal.SIGKILL)
try:
    queues[0].call(lambda store: store.stats())
except jembed.StoreError as error:
    print(error, flush=True)
sys.stdin.read()
del queues, queue
print("ended")
"""


def test_a_forked_child_neither_uses_nor_keeps_its_parents_stores(tmp_path, server):
    command = [sys.executable, "-c", FORKING_WRITER, tmp_path, server.url]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, cwd=Path(__file__).parent, **pipes) as writer:
        assert "forked process" in writer.stdout.readline()
        assert writer.wait() == -signal.SIGKILL
        ssd, ps = opened(at(tmp_path)), opened(jembed.Offload("ps", url=server.url))
        before = files_in(tmp_path)
        writer.stdin.close()
        assert writer.stdout.read() == "ended\n"
    assert files_in(tmp_path) == before
    assert (set(contents(ssd)), set(contents(ps))) == ({1}, {1, 2})
