"""The backend that keeps records in Redis or Valkey.

A store is a fixed number of hashes, which a cluster spreads over its nodes. A record is the field
that its key's 8 bytes name. Each hash also has these fields, and is checked by them in every call:

    writer      a token of the table that has the store open
    writes      a number that grows with every write

So a server that has restarted empty or from an older snapshot, or has evicted a hash, is never
taken for one that does not know a key.
"""

import collections
import contextlib
import dataclasses
import secrets
import time
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from jembed._hashing import hash_ids
from jembed._offload_options import without_secrets
from jembed.offload._native import ABSENT, KeyIndex
from jembed.offload._store import (
    CheckManifest,
    Manifest,
    Records,
    Store,
    StoreError,
    TierStats,
    decode_keys,
    decode_manifest,
    encode_keys,
    encode_manifest,
    import_extra,
)

_NUM_HASHES = 128
_HASH_SEED = 1
"""Not the seed that deals keys to processes, or each would use only some of its hashes."""
_ROWS_PER_COMMAND = 1024
"""Lua's `unpack` takes a few thousand values."""
_ROWS_PER_ROUND_TRIP = 32768
_MANIFEST, _IS_OPEN = "about", "open"
"""Fields of the first hash. No name of such a field may be 8 bytes long."""

# ARGV: the writer, the least number of writes that the hash must have had, this write's number, a
# command and its arguments. A write that timed out and arrives after later ones is dropped.
_WRITE = """
local before = redis.call('HMGET', KEYS[1], 'writer', 'writes')
local writes = tonumber(before[2])
if before[1] == ARGV[1] and writes >= tonumber(ARGV[2]) and writes <= tonumber(ARGV[3]) then
  redis.call('HSET', KEYS[1], 'writes', ARGV[3])
  redis.call(ARGV[4], KEYS[1], unpack(ARGV, 5))
end
return before
"""
# ARGV: the writer, the number of writes, and whether to drop the records.
_CLAIM = """
local about = redis.call('HGET', KEYS[1], 'about')
if ARGV[3] == '1' then redis.call('UNLINK', KEYS[1]) end
redis.call('HSET', KEYS[1], 'writer', ARGV[1], 'writes', ARGV[2])
if about then redis.call('HSET', KEYS[1], 'about', about, 'open', 1) end
"""


class PsStore(Store):
    def __init__(self, url: str, name: str, timeout: float, check: CheckManifest) -> None:
        self._redis = import_extra("redis", "ps")
        self._where = f"the store {name!r} at {without_secrets(url)}"
        self._hashes = [f"{name}:{number}" for number in range(_NUM_HASHES)]
        self._channel = f"{name}:writer"
        self._token = secrets.token_hex(16).encode()
        self._writes = 0
        self._acknowledged = [0] * _NUM_HASHES
        self._stats = TierStats()
        self._connections = contextlib.ExitStack()
        try:
            with self._reporting("opened"):
                self._connect(url, timeout)
                self._announce_writer()
                self._read_manifest(check)
                self._claim(drop_records=False)
        except BaseException:
            self._connections.close()
            raise

    def _connect(self, url: str, timeout: float) -> None:
        redis = self._redis
        # One retry replaces a connection that has gone stale, and doubles the longest wait.
        retry = redis.retry.Retry(redis.backoff.ConstantBackoff(0.05), 1)
        options = {"socket_timeout": timeout, "socket_connect_timeout": timeout, "retry": retry}
        self._client = self._connections.enter_context(redis.Redis.from_url(url, **options))
        self._first_node = self._client
        if self._client.info("cluster").get("cluster_enabled"):
            self._client = self._connections.enter_context(
                redis.RedisCluster.from_url(url, **options)
            )
            node = self._client.get_node_from_key(self._hashes[0])
            self._first_node = self._client.get_redis_connection(node)

    def _announce_writer(self) -> None:
        """A subscription is a lock that ends with its process, however that ends."""
        self._subscription = self._connections.enter_context(self._first_node.pubsub())
        self._subscription.subscribe(self._channel)
        self._subscription.parse_response()
        for _ in range(5):  # The server may not have seen the last writer leave yet.
            if self._first_node.pubsub_numsub(self._channel)[0][1] <= 1:
                return
            time.sleep(0.02)
        raise StoreError(
            f"{self._where} already has a writer. Close that table first, or give this one another"
            " prefix or name."
        )

    def _read_manifest(self, check: CheckManifest) -> None:
        text, is_open = self._client.hmget(self._hashes[0], _MANIFEST, _IS_OPEN)
        sizes = self._run([("HLEN", name) for name in self._hashes])
        if text is not None:
            self.manifest = decode_manifest(text, self._where)
            check(self.manifest)
            self.was_left_open = is_open is not None
        if min(sizes) == 0 if text else max(sizes) > 2:
            raise StoreError(
                f"{self._where} has lost some of its rows, as to a node that restarted empty or to"
                " eviction. Bring them back, or restore a checkpoint under another prefix."
            )

    def _claim(self, drop_records: bool) -> None:
        self._writes += 1
        arguments = (self._token, self._writes, int(drop_records))
        self._run([("EVAL", _CLAIM, 1, name, *arguments) for name in self._hashes])
        self._acknowledged = [self._writes] * _NUM_HASHES

    @contextlib.contextmanager
    def _reporting(self, action: str) -> Iterator[None]:
        errors = self._redis.exceptions
        try:
            yield
        except (errors.RedisError, errors.RedisClusterException) as error:
            # A pipeline's error quotes the whole command before its cause.
            cause = str(error).rpartition("caused error: ")[2][:300].rstrip(".")
            raise StoreError(
                f"{self._where} could not be {action}: {cause}. No changed row is lost; go on once"
                " the server answers."
            ) from None

    def _run(self, commands: Sequence[tuple]) -> list[Any]:
        if self._client is self._first_node:
            return _send(self._client, commands, raise_on_error=True)
        errors = self._redis.exceptions
        try:
            return self._run_on_nodes(commands)
        except (errors.ConnectionError, errors.TimeoutError):
            self._client.nodes_manager.initialize()  # A replica may have taken over.
            return self._run_on_nodes(commands)

    def _run_on_nodes(self, commands: Sequence[tuple]) -> list[Any]:
        """The cluster client's own pipeline would wait for a frozen node once for each command."""
        places = collections.defaultdict(list)
        for place, command in enumerate(commands):
            name = command[3 if command[0] == "EVAL" else 1]
            places[self._client.get_node_from_key(name).name].append(place)
        replies: list[Any] = [None] * len(commands)
        for name, own in places.items():
            node = self._client.get_redis_connection(self._client.get_node(node_name=name))
            for place, reply in zip(own, _send(node, [commands[p] for p in own]), strict=True):
                # If a hash has moved, the client follows it. Any other error is raised again.
                is_error = isinstance(reply, Exception)
                replies[place] = (
                    self._client.execute_command(*commands[place]) if is_error else reply
                )
        return replies

    def _check(self, number: int, writer: bytes | None, writes: bytes | None) -> None:
        if writer == self._token and int(writes or 0) >= self._acknowledged[number]:
            return
        if writer is None:
            problem = "is gone: the server has restarted empty, or has evicted it"
        elif writer == self._token:
            problem = "has lost writes: the server has restarted from an older copy"
        else:
            problem = "has been opened by a second writer, or is a copy from before it was opened"
        raise StoreError(
            f"{self._where} {problem}. No row was made anew. Go on once the server has its data"
            " back, or restore a checkpoint."
        )

    def _round_trips(self, keys: np.ndarray) -> Iterator[list[tuple[int, np.ndarray]]]:
        """Lists of (hash, places in `keys`), one pair for each command."""
        for start in range(0, keys.size, _ROWS_PER_ROUND_TRIP):
            numbers = hash_ids(
                keys[start : start + _ROWS_PER_ROUND_TRIP], _NUM_HASHES, seed=_HASH_SEED
            )
            order = np.argsort(numbers.astype(np.uint8), kind="stable") + start
            runs = np.split(order, np.cumsum(np.bincount(numbers))[:-1])
            yield [
                (number, run[first : first + _ROWS_PER_COMMAND])
                for number, run in enumerate(runs)
                for first in range(0, run.size, _ROWS_PER_COMMAND)
            ]

    def get(self, keys: np.ndarray, width: int) -> Records:
        found = Records.empty(keys, width)
        for groups in self._round_trips(keys):
            commands = [
                ("HMGET", self._hashes[number], "writer", "writes", *encode_keys(keys[places]))
                for number, places in groups
            ]
            with self._reporting("read"):
                replies = self._run(commands)
            values = []
            for (number, _), reply in zip(groups, replies, strict=True):
                self._check(number, *reply[:2])
                values += reply[2:]
            places = np.concatenate([places for _, places in groups])
            found.fill(places, Records.from_values(keys[places], values, width))
        self._stats.count_read(found)
        return found

    def put(self, records: Records) -> None:
        for groups in self._round_trips(records.keys):
            changes: list[tuple[int, Sequence[Any]]] = []
            for number, places in groups:
                some = records.take(places)
                if not some.lengths.all():
                    changes.append((number, ["HDEL", *encode_keys(some.keys[some.lengths == 0])]))
                    some = some.take(some.lengths > 0)
                if some.size:
                    command: list[Any] = ["HSET"] * (1 + 2 * some.size)
                    command[1::2], command[2::2] = encode_keys(some.keys), some.values()
                    changes.append((number, command))
            self._write(changes, "written")
        self._stats.count_write(records)

    def _write(self, changes: Sequence[tuple[int, Sequence[Any]]], action: str) -> None:
        self._writes += 1
        commands = []
        for number, command in changes:
            guard = (self._token, self._acknowledged[number], self._writes)
            commands.append(("EVAL", _WRITE, 1, self._hashes[number], *guard, *command))
        with self._reporting(action):
            replies = self._run(commands)
        for (number, _), before in zip(changes, replies, strict=True):
            self._check(number, *before)
        for number, _ in changes:
            self._acknowledged[number] = self._writes

    def scan(self, width: int, block_rows: int) -> Iterator[Records]:
        keys: list[bytes] = []
        values: list[bytes] = []
        for number in range(_NUM_HASHES):
            for fields in self._scan_hash(number, min(block_rows, 4096)):
                keys += fields
                values += fields.values()
                while len(keys) >= block_rows:
                    block = decode_keys(keys[:block_rows])
                    yield Records.from_values(block, values[:block_rows], width)
                    del keys[:block_rows], values[:block_rows]
        self._check_every_hash()
        if keys:
            yield Records.from_values(decode_keys(keys), values, width)

    def _scan_hash(self, number: int, count: int) -> Iterator[dict[bytes, bytes]]:
        seen, cursor = KeyIndex(), None  # HSCAN may repeat a field.
        while cursor != 0:
            with self._reporting("read"):
                cursor, fields = self._client.hscan(self._hashes[number], cursor or 0, count=count)
            names = [name for name in fields if len(name) == 8]
            keys = decode_keys(names)
            is_new = (seen.find(keys) == ABSENT).tolist()
            seen.set(keys, 0)
            yield {name: fields[name] for name, new in zip(names, is_new, strict=True) if new}

    def _check_every_hash(self) -> None:
        with self._reporting("read"):
            replies = self._run([("HMGET", name, "writer", "writes") for name in self._hashes])
        for number, reply in enumerate(replies):
            self._check(number, *reply)

    def flush(self, manifest: Manifest) -> None:
        self._check_every_hash()
        self.describe(manifest)

    def describe(self, manifest: Manifest) -> None:
        self._write([(0, ("HSET", _MANIFEST, encode_manifest(manifest), _IS_OPEN, 1))], "flushed")
        self.manifest = manifest

    def clear(self) -> None:
        with self._reporting("emptied"):
            self._claim(drop_records=True)

    def close(self, *, is_flushed: bool) -> None:
        with self._connections:
            if is_flushed:
                self._write([(0, ("HDEL", _IS_OPEN))], "closed")

    def stats(self) -> dict[str, TierStats]:
        with self._reporting("read"):
            sizes = self._run([("MEMORY USAGE", name) for name in self._hashes])
        return {"ps": dataclasses.replace(self._stats, bytes_held=sum(filter(None, sizes)))}


def _send(node: Any, commands: Sequence[tuple], raise_on_error: bool = False) -> list[Any]:
    pipeline = node.pipeline(transaction=False)
    for command in commands:
        pipeline.execute_command(*command)
    return pipeline.execute(raise_on_error=raise_on_error)
