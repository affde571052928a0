"""An SSD store whose files are damaged, and one that has few files to spare."""

import json
import os
import resource
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from offload_support import server  # noqa: F401
from store_records import WIDTH, as_dict, contents, made_up, opened

import jembed

pytestmark = pytest.mark.host_only


def at(folder):
    return jembed.Offload("ssd", path=folder)


def files_in(folder):
    return {
        path.relative_to(folder): path.read_bytes() if path.is_file() else None
        for path in folder.rglob("*")
    }


def write_store(folder, batches, version=2, is_closed=True):
    """One flush for each batch of keys. Returns the last one's folder, and the records."""
    store, expected = opened(at(folder)), {}
    for seed, keys in enumerate(batches):
        store.put(records := made_up(keys, seed))
        expected |= as_dict(records)
        store.flush({"seed": 12345})
    store.close(is_flushed=is_closed)
    (flush,) = folder.glob("*/flush-*")
    if version == 1:
        (flush / "jembed.json").write_text(json.dumps({"format": 1, "table": {"seed": 12345}}))
    return flush, expected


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


@pytest.mark.parametrize("version", [1, 2])
def test_any_damage_to_any_file_gives_the_right_rows_or_an_error(tmp_path, version):
    # The first table file is too large for opening to read it.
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


def test_format_1_opens_after_a_long_history_and_becomes_format_2(tmp_path):
    flush, expected = write_store(tmp_path, [range(n, n + 3) for n in range(230)], version=1)
    assert next(flush.glob("MANIFEST-*")).stat().st_size > 32768  # A record spans two blocks.
    store = opened(at(tmp_path))
    store.flush(store.manifest)
    store.close(is_flushed=True)
    assert json.loads(next(tmp_path.rglob("jembed.json")).read_text())["format"] == 2
    assert not is_refused(tmp_path, expected)


@pytest.mark.parametrize("is_closed", [True, False])
@pytest.mark.parametrize("version", [1, 2])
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
    ("old", "new"), [("12345", "12346"), ('"format": 2', '"format": 1'), ("checksum", "checksun")]
)
def test_a_manifest_that_was_changed_is_refused(tmp_path, old, new):
    flush, expected = write_store(tmp_path, [range(100)])
    (flush / "jembed.json").write_text((flush / "jembed.json").read_text().replace(old, new))
    assert is_refused(tmp_path, expected)


@pytest.mark.parametrize("version", [1, 2])  # In format 1, only RocksDB notices it.
def test_what_a_killed_writer_left_stays_if_a_file_is_another_stores(tmp_path, version):
    flush, expected = write_store(tmp_path / "a", [range(2000)], version, is_closed=False)
    other, _ = write_store(tmp_path / "b", [range(2000)])
    (own,), (foreign,) = flush.glob("*.sst"), other.glob("*.sst")
    assert own.stat().st_size == foreign.stat().st_size
    foreign.rename(own)  # Now only `live` has the right one.
    assert is_refused(tmp_path / "a", expected)


@pytest.mark.parametrize("pattern", ["CURRENT", "MANIFEST-*", "*.sst", "*.log"])
@pytest.mark.parametrize("is_reopened", [False, True])
def test_damage_to_an_open_store_never_replaces_a_whole_flush(tmp_path, pattern, is_reopened):
    _, flushed = write_store(tmp_path, [range(100)])
    store = opened(at(tmp_path))
    store.put(newer := made_up(range(50, 150), 7))
    if is_reopened:
        store._database.suspend()
    for path in tmp_path.glob(f"*/live/{pattern}"):
        data = path.read_bytes()
        path.unlink()  # A table file is shared with the flush.
        path.write_bytes(data[: len(data) // 2])
    try:
        store.flush({"seed": 12345})
        flushed |= as_dict(newer)
    except jembed.StoreError as error:
        assert "damaged" in str(error)
    store.close(is_flushed=True)
    assert not is_refused(tmp_path, flushed)


def test_neither_opening_nor_a_flush_reads_a_large_table_file(tmp_path):
    def bytes_read():
        return int(Path("/proc/self/io").read_text().split()[1])

    if not Path("/proc/self/io").exists():
        pytest.skip("needs Linux's count of the bytes that were read")
    flush, _ = write_store(tmp_path, [range(100_000)])
    size, start = next(flush.glob("*.sst")).stat().st_size, bytes_read()
    store = opened(at(tmp_path))
    store.put(made_up(range(-100_000, 0)))
    store.flush({})
    assert bytes_read() - start < size / 10


def test_opening_refuses_a_large_table_file_that_was_copied_only_in_part(tmp_path):
    flush, _ = write_store(tmp_path, [range(2000)])
    (path,) = flush.glob("*.sst")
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


def test_flushes_of_new_keys_do_not_leave_a_file_each(tmp_path):
    flush, expected = write_store(tmp_path, [range(3 * n, 3 * n + 3) for n in range(70)])
    assert len(list(flush.glob("*.sst"))) < 32
    assert not is_refused(tmp_path, expected)


@pytest.fixture
def limit_open_files():
    before = resource.getrlimit(resource.RLIMIT_NOFILE)
    yield lambda limit: resource.setrlimit(resource.RLIMIT_NOFILE, (limit, before[1]))
    resource.setrlimit(resource.RLIMIT_NOFILE, before)


def test_many_stores_share_the_limit_on_open_files(tmp_path, limit_open_files):
    def open_files():
        return len(os.listdir("/dev/fd"))

    others = open_files()
    limit_open_files(others + 1024)
    stores, expected = [opened(at(tmp_path), str(number)) for number in range(26)], {}
    for step in range(36):
        records = made_up(range(3 * step, 3 * step + 3), step)
        expected |= as_dict(records)
        for store in stores:
            store.put(records)
            store.flush({})
            assert as_dict(store.get(np.array(list(expected)), WIDTH)) == expected
        assert open_files() - others <= 768
    for store in stores:
        store.close(is_flushed=True)


def test_a_lack_of_open_files_is_named_and_loses_nothing(tmp_path, limit_open_files):
    store = opened(at(tmp_path))
    store.put(records := made_up(range(9)))
    limit_open_files(0)
    with pytest.raises(jembed.StoreError, match=r"Too many open files.*ulimit"):
        store.flush({})
    limit_open_files(4096)
    store.flush({})
    assert contents(store) == as_dict(records)


FORKING_WRITER = """
import os, signal, sys, jembed
from jembed.offload._queue import StoreQueue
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
