"""A store on servers that restart, fail over, fill up or are set up in other ways."""

import contextlib
import json

import pytest
import redis_servers
from flax import nnx
from offload_support import cluster, offload, server  # noqa: F401
from redis_servers import wait_until
from store_records import WIDTH, as_dict, contents, made_up, opened

import jembed
from jembed.offload.stores._queue import StoreQueue

pytestmark = pytest.mark.host_only


def hashes_on(node, options):
    """The store's part of a node, as RESTORE takes it."""
    return {name: node.command("DUMP", name) for name in node.command("KEYS", f"{options.prefix}*")}


def put_back(node, hashes):
    for name, dump in hashes.items():
        node.command("RESTORE", name, 0, dump, "REPLACE")


@pytest.mark.parametrize("is_closed", [True, False])
def test_a_node_that_goes_back_while_the_store_is_closed_is_noticed(offload, cluster, is_closed):
    options, copies = offload("cluster"), []
    for seed in range(2):  # One copy is of the same writer, and one of the writer before.
        store = opened(options)
        store.put(made_up(range(300), seed))
        store.flush({})
        copies.append([hashes_on(node, options) for node in cluster])
        store.put(records := made_up(range(600), seed + 2))
        store.flush({})
        store.close(is_flushed=is_closed)
    for node, *older in zip(cluster, *copies, strict=True):
        newest = hashes_on(node, options)
        for copy in older:
            put_back(node, copy)
            with pytest.raises(jembed.StoreError, match="a node has gone back to an older copy"):
                opened(options)
        put_back(node, newest)
    assert contents(opened(options)) == as_dict(records)


def test_a_node_of_format_1_that_goes_back_to_an_earlier_writer_is_noticed(offload, server):
    options = offload("ps")
    for number in range(128):
        name, writer = f"{options.prefix}:table-t:{number}", "earlier" if number == 9 else "last"
        server.command("HSET", name, "writer", writer, "writes", 1)
    manifest = json.dumps({"format": 1, "table": {}})
    server.command("HSET", f"{options.prefix}:table-t:0", "about", manifest)
    with pytest.raises(jembed.StoreError, match="a node has gone back"):
        opened(options)


def test_a_manifest_that_was_changed_is_refused(offload, server):
    store, first = opened(offload("ps")), f"{offload('ps').prefix}:table-t:0"
    store.flush({"seed": 12345})
    store.close(is_flushed=True)
    server.command(
        "HSET", first, "about", server.command("HGET", first, "about").replace(b"345", b"346")
    )
    before = hashes_on(server, offload("ps"))
    with pytest.raises(jembed.StoreError, match="does not match its checksum"):
        opened(offload("ps"))
    assert hashes_on(server, offload("ps")) == before


def test_half_a_restore_is_not_taken_for_the_last_flush(offload):
    store = opened(offload("ps"))
    store.put(made_up(range(300)))
    store.flush({"flush": 1})
    store.clear()
    store.describe({"flush": 1})
    store.put(made_up(range(100), 1))
    store.close(is_flushed=False)
    store = opened(offload("ps"))
    assert (store.manifest, store.was_left_open, contents(store)) == (None, True, {})
    store.put(records := made_up(range(9)))
    store.flush({})
    store.close(is_flushed=False)
    assert contents(opened(offload("ps"))) == as_dict(records)


def assert_is_the_only_writer(store, options, records):
    with pytest.raises(jembed.StoreError, match="already has a writer"):
        opened(options)
    assert contents(store) == as_dict(records)


def test_an_idle_writer_keeps_its_lock_when_the_server_restarts(offload, tmp_path):
    with redis_servers.Server(tmp_path) as own:
        options = offload("ps", url=own.url, timeout=0.5)
        store = opened(options)
        own.restart()
        with pytest.raises(jembed.StoreError, match="already has a writer"):
            opened(options)
        store.clear()
        store.put(records := made_up(range(300)))
        store.flush({})
        own.restart_from(snapshot := own.snapshot())
        assert_is_the_only_writer(store, options, records)

        store.close(is_flushed=False)
        own.restart_from(snapshot)
        assert contents(opened(options)) == as_dict(records)


def server_of_lock(node, options):
    return node.command("HGET", f"{options.prefix}:table-t:0", "server").decode()


def run_id(node):
    return node.command("INFO", "server")["run_id"]


def offset(node):
    return node.command("INFO", "replication")["master_repl_offset"]


def test_a_writer_keeps_its_lock_when_a_replica_takes_over(offload, tmp_path):
    with contextlib.ExitStack() as stack:
        buses = [redis_servers.free_port() for _ in range(2)]
        settings = ("--cluster-enabled", "yes", "--repl-diskless-sync-delay", 0, "--cluster-port")
        nodes = [stack.enter_context(redis_servers.Server(tmp_path, *settings, b)) for b in buses]
        primary, replica = nodes
        primary.command("CLUSTER", "ADDSLOTSRANGE", 0, 16383)
        replica.command("CLUSTER", "MEET", "127.0.0.1", primary.port, buses[0])
        redis_servers.wait_for_cluster(nodes)
        replica.command("CLUSTER", "REPLICATE", primary.command("CLUSTER", "MYID"))
        options = offload("ps", url=replica.url)
        store = opened(options)
        store.put(records := made_up(range(300)))
        store.flush({})
        for old, new in (nodes, nodes[::-1]):
            wait_until(lambda: "connected" in str(new.command("ROLE")))  # noqa: B023
            wait_until(lambda: "slave" in str(old.command("CLUSTER", "NODES")))  # noqa: B023
            if old is primary:  # It lives on, and so does the subscription there.
                new.command("CLUSTER", "FAILOVER")
            else:
                wait_until(lambda: server_of_lock(replica, options) == run_id(replica))
                written = offset(old)
                wait_until(lambda: offset(new) >= written)  # noqa: B023
                old.kill()
                new.command("CLUSTER", "FAILOVER", "TAKEOVER")
            wait_until(lambda: "master" in str(new.command("ROLE")))  # noqa: B023
            redis_servers.wait_for_cluster([new])
            assert_is_the_only_writer(store, offload("ps", url=new.url), records)


def test_a_writer_that_has_lost_its_lock_can_change_nothing(offload):
    first = opened(offload("ps"))
    first.put(records := made_up(range(300)))
    first.flush({})
    first._lock.release()  # As behind a broken network.
    second = opened(offload("ps"))
    for attempt in (lambda: first.put(made_up([5], 1)), lambda: first.flush({}), first.clear):
        with pytest.raises(jembed.StoreError, match=r"second writer|already has a writer"):
            attempt()
    assert contents(second) == as_dict(records)


def test_a_scan_that_a_restart_interrupts_skips_nothing(offload, tmp_path):
    with redis_servers.Server(tmp_path, "--hash-max-ziplist-entries", 0) as own:
        store = opened(offload("ps", url=own.url))
        store.put(records := made_up(range(6000)))
        scan = store.scan(WIDTH, 20)
        first = next(scan)
        own.restart_from(own.snapshot())
        assert as_dict(first, *scan) == as_dict(records)


@contextlib.contextmanager
def no_memory(server):
    server.command("CONFIG", "SET", "maxmemory", 1)
    try:
        yield
    finally:
        server.command("CONFIG", "SET", "maxmemory", 0)


def test_a_table_on_a_full_server_reopens_and_evicts(offload, server):
    def table():
        placement = jembed.Placement(memory=offload("ps", cache_rows=4))
        return jembed.Embed(None, 2, placement=placement, rngs=nnx.Rngs(0))

    first = table()
    first.write([1, 2, 3], [[1, 1], [9, 9], [1, 1]])
    with no_memory(server):
        first.close()
        second = table()
        with pytest.raises(jembed.StoreError, match="already has a writer"):
            table()
        assert second.evict(norm_below=2) == 2
        second.close()
        third = table()
        assert third.contains([1, 2, 3]).tolist() == [False, True, False]
        with pytest.raises(jembed.StoreError, match="raise maxmemory or evict"):
            third.write([4, 5], [[4, 4], [1, 1]])
        assert third.evict(norm_below=2) == 1  # Its row was still waiting to be written.
    assert third.read([2, 4, 5]).tolist() == [[9, 9], [4, 4], [0, 0]]
    third.close()


def test_a_full_server_takes_the_rows_that_wait_only_to_make_room(offload, server):
    queue, records = StoreQueue(opened(offload("ps"))), made_up(range(300))
    with no_memory(server):
        queue.write(records.keys, lambda: records)
        with pytest.raises(jembed.StoreError, match="maxmemory"):
            queue.call(contents)
        with queue.making_room():
            assert queue.call(contents) == as_dict(records)
        with pytest.raises(jembed.StoreError, match="maxmemory"):
            queue.call(lambda store: store.put(made_up([-1])))


def test_each_database_of_a_server_has_stores_of_its_own(offload, server):
    stores = [opened(offload("ps", url=server.url + end)) for end in ("", "/1", "?db=2")]
    for seed, store in enumerate(stores):
        store.put(made_up(range(9), seed))
    assert [*map(contents, stores)] == [as_dict(made_up(range(9), seed)) for seed in range(3)]
    with pytest.raises(jembed.StoreError, match="already has a writer"):
        opened(offload("ps", url=f"{server.url}?db=1"))


def use_in_every_way(options):
    store = opened(options)
    try:
        store.clear()
        store.put(records := made_up(range(300), lengths=(0, WIDTH)))
        store.flush({})
        assert as_dict(store.get(records.keys, WIDTH)) == contents(store) == as_dict(records)
        assert store.stats()["ps"].bytes_held > 0
    finally:
        store.close(is_flushed=False)


@pytest.mark.parametrize("backend", ["ps", "cluster"])
@pytest.mark.parametrize("query", ["decode_responses=True&protocol=2", "db=0&protocol=3"])
def test_a_urls_options_do_not_change_the_records(offload, backend, query):
    use_in_every_way(offload(backend, url=f"{offload(backend).url}?{query}"))


def test_a_bad_url_is_refused_with_its_cause(offload, server, cluster):
    for url in (f"{server.url}/99", f"{cluster[0].url}/1"):
        with pytest.raises(jembed.StoreError, match="Give a database number that the server has"):
            opened(offload("ps", url=url))
    with pytest.raises(ValueError, match=r"option in the url.*'pasword'"):
        opened(offload("ps", url=f"{server.url}?pasword=x"))


COMMANDS = ["eval", "hdel", "hlen", "hmget", "hscan", "hset", "info", "memory", "pubsub"]
COMMANDS += ["subscribe", "unlink"]


@pytest.mark.parametrize("lacking", [None, *COMMANDS, "key", "channel"])
def test_a_user_is_told_what_it_is_not_allowed(offload, server, lacking):
    prefix = offload("ps").prefix
    rules = {name: f"+{name}" for name in COMMANDS} | {
        "key": f"~{prefix}*",
        "channel": f"&{prefix}*",
    }
    rules.pop(lacking, None)
    server.command(
        "ACL", "SETUSER", prefix, "on", ">sesame", "resetchannels", "+ping", *rules.values()
    )
    options = offload("ps", url=server.url.replace("//", f"//{prefix}:sesame@"))
    # The first "Allow" ends the cause, since the advice lists all the commands.
    refusal = pytest.raises(
        jembed.StoreError, match=rf"(?i)could not be \w+: .*{lacking}.*\. Allow"
    )
    with refusal if lacking else contextlib.nullcontext():
        use_in_every_way(options)


@pytest.mark.parametrize("lacking", [None, "cluster", "command"])
def test_a_user_of_a_cluster_is_told_so_too(offload, cluster, lacking):
    user = offload("cluster").prefix
    rules = [f"+{name}" for name in (*COMMANDS, "ping", "cluster", "command") if name != lacking]
    for node in cluster:
        node.command("ACL", "SETUSER", user, "on", ">sesame", "allkeys", "allchannels", *rules)
    options = offload("cluster", url=cluster[0].url.replace("//", f"//{user}:sesame@"))
    refusal = pytest.raises(jembed.StoreError, match=rf"permissions to run the '{lacking}.*Allow")
    with refusal if lacking else contextlib.nullcontext():
        use_in_every_way(options)


def test_keys_of_something_else_are_left_alone(offload, server):
    name = f"{offload('ps').prefix}:table-t:5"
    server.command("SET", name, "mine")
    with pytest.raises(jembed.StoreError, match="another prefix"):
        opened(offload("ps"))
    assert server.command("KEYS", f"{offload('ps').prefix}*") == [name.encode()]
