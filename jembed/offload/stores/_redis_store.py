"""The backend that keeps records in Redis or Valkey.

A store is a fixed number of hashes, which a cluster spreads over its nodes. A record is the field
that its key's 8 bytes name. Each hash also has these fields:

    writer      a token of the table that has the store open
    writes      a number that grows with every write, from one writer to the next too
    floor       a number that `writes` had reached in all the hashes at the last flush

Every call checks the first two, so a server that has restarted empty or from an older snapshot, or
has evicted a hash, is never taken for one that does not know a key. Opening holds each hash against
the highest `floor`, so the nodes of a cluster vouch for each other while the table is closed.

A restore or a delta must not cost the old rows if it fails. So until its flush, each field that
differs from what it was has that value in a second field, from which opening puts it back.
"""

import collections
import contextlib
import dataclasses
import secrets
import weakref
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from jembed._core._offload_options import without_secrets
from jembed._ids._hashing import hash_ids
from jembed.offload._key_index import ABSENT, KeyIndex
from jembed.offload._records import Records
from jembed.offload.stores._base import (
    CheckManifest,
    DamageError,
    Manifest,
    Store,
    StoreError,
    TierStats,
    decode_keys,
    decode_manifest,
    encode_keys,
    encode_manifest,
    import_extra,
)
from jembed.offload.stores._redis_lock import WriterLock
from jembed.offload.stores._redis_servers import Servers, reporting, script

_FORMAT = 3
_NUM_HASHES = 128
_HASH_SEED = 1
"""Not the seed that deals keys to processes, or each would use only some of its hashes."""
_ROWS_PER_COMMAND = 1024
"""Lua's `unpack` takes a few thousand values."""
_ROWS_PER_ROUND_TRIP = 32768
_MANIFEST, _IS_OPEN, _SERVER = "about", "open", "server"
"""Fields of the first hash. No name of such a field may be 8 bytes long."""
_IS_UNFINISHED, _HAS_LOG = "emptied", "logged"
"""With both, opening undoes the log. With the first alone it drops the records, and with the second
alone the log."""
_BEFORE = b"before:"

# ARGV: the writer, the least number of writes that the hash must have had, this write's number,
# whether it may pass maxmemory, a command and its arguments. A write that timed out and arrives
# after later ones is dropped. LOG is HSET with a log, for which an empty value is a missing field.
_WRITE = script("""
local function log(field, value)
  local now, logged = unpack(call('HMGET', KEYS[1], field, 'before:' .. field))
  if value == '' then call('HDEL', KEYS[1], field) else call('HSET', KEYS[1], field, value) end
  if (logged or now or '') == value then call('HDEL', KEYS[1], 'before:' .. field)
  elseif not logged then call('HSET', KEYS[1], 'before:' .. field, now or '') end
end
local before = call('HMGET', KEYS[1], 'writer', 'writes')
local writes = tonumber(before[2])
if before[1] == ARGV[1] and writes >= tonumber(ARGV[2]) and writes <= tonumber(ARGV[3]) then
  if ARGV[4] == '1' then pass_maxmemory() end
  if ARGV[5] == 'LOG' then for i = 6, #ARGV, 2 do log(ARGV[i], ARGV[i + 1]) end
  else call(ARGV[5], KEYS[1], unpack(ARGV, 6)) end
  call('HSET', KEYS[1], 'writes', ARGV[3])
end
return before
""")
# ARGV: the writer, this write's number, whether to drop the records, and the lock's server.
_CLAIM = script("""
local before = call('HMGET', KEYS[1], 'writer', 'writes', 'about')
if before[1] == ARGV[1] and tonumber(before[2]) > tonumber(ARGV[2]) then return end
if ARGV[3] == '1' then call('UNLINK', KEYS[1]) else pass_maxmemory() end
call('HSET', KEYS[1], 'writer', ARGV[1], 'writes', ARGV[2])
if before[3] then
  call('HSET', KEYS[1], 'about', before[3], 'open', 1, 'server', ARGV[4])
  if ARGV[3] == '1' then call('HSET', KEYS[1], 'emptied', 1) end
end
""")
_RUN_ID = script("return run_id()")
_ONLY_COUNT = ("HDEL", "")
"""A write that changes nothing but `writes`."""


class Marks(NamedTuple):
    text: bytes | None
    """The manifest of the last flush, or None if no flush is left."""
    is_unfinished: bool
    """Whether a restore or a delta has begun since the last flush."""
    has_log: bool
    was_left_open: bool
    writes: int


def hashes_of(name: str) -> list[str]:
    return [f"{name}:{number}" for number in range(_NUM_HASHES)]


def read_marks(servers: Servers, hashes: Sequence[str]) -> Marks:
    """Raises if the hashes do not agree."""
    fields = _MANIFEST, _BEFORE + _MANIFEST.encode(), _IS_OPEN, _IS_UNFINISHED, _HAS_LOG
    ((text, former, is_open, is_unfinished, has_log),) = servers.run(
        [("HMGET", hashes[0], *fields)]
    )
    marks = servers.run([("HMGET", name, "writer", "writes", "floor") for name in hashes])
    writers, counts, floors = zip(*marks, strict=True)
    writes, floor = [int(each or 0) for each in counts], max(int(each or 0) for each in floors)
    if text is None:
        sizes = servers.run([("HLEN", name) for name in hashes])
        has_lost_some = floor > 0 or max(sizes) > 2
    else:
        has_lost_some = None in writers
    if has_lost_some:
        raise DamageError(
            "it has lost some of its rows, as to a node that restarted empty or to eviction"
        )
    # Format 1 has no floor, but a writer that closed it has left its token in every hash.
    is_mixed = text is not None and len(set(writers)) > 1
    if min(writes) < floor or (is_mixed and not floor and not is_open):
        raise DamageError("a node has gone back to an older copy than the others have")
    if is_unfinished:
        text = (former or text) if has_log else None
    return Marks(text, bool(is_unfinished), bool(has_log), bool(is_open) or is_mixed, max(writes))


def count_keys(servers: Servers, hashes: Sequence[str]) -> int:
    fields = "writer", "writes", "floor", _MANIFEST, _IS_OPEN, _SERVER, _IS_UNFINISHED, _HAS_LOG
    marks = servers.run([("HMGET", name, *fields) for name in hashes])
    sizes = servers.run([("HLEN", name) for name in hashes])
    return sum(sizes) - sum(value is not None for values in marks for value in values)


class PsStore(Store):
    def __init__(self, url: str, name: str, timeout: float, check: CheckManifest) -> None:
        self._redis = redis = import_extra("redis", "ps")
        self._where = f"the store {name!r} at {without_secrets(url)}"
        self._hashes = hashes_of(name)
        self._token = secrets.token_hex(16).encode()
        self._writes = 0
        self._acknowledged = [0] * _NUM_HASHES
        self._stats = TierStats()
        self._is_logging = False
        connections = contextlib.ExitStack()
        self._release = weakref.finalize(self, connections.close)
        self._release.atexit = False  # Its table is flushed at exit first.
        try:
            with self._reporting("opened"):
                self._servers = Servers(redis, url, timeout)
                connections.callback(self._servers.close)
                self._lock = WriterLock(redis, url, timeout, name, self._hashes[0], self._token)
                connections.callback(self._lock.release)
                if not self._lock.acquire():
                    raise self._has_a_writer()
                marks = read_marks(self._servers, self._hashes)
                text, is_unfinished, has_log, self.was_left_open, self._writes = marks
                if text is not None:
                    self.manifest = decode_manifest(text, self._where).table
                    check(self.manifest)
                self._claim(drop_records=is_unfinished and not has_log)
            if has_log:
                self._end_log(undoes=is_unfinished)
        except BaseException:
            self._release()
            raise

    def _reporting(self, action: str) -> contextlib.AbstractContextManager[None]:
        return reporting(self._redis, self._where, action)

    def _has_a_writer(self) -> StoreError:
        return StoreError(
            f"{self._where} already has a writer. Close that table first, or give this one another"
            " prefix or name."
        )

    def _claim(self, drop_records: bool) -> None:
        self._writes += 1
        arguments = (self._token, self._writes, int(drop_records), self._lock.server_id)
        claims = [("EVAL", _CLAIM, 1, name, *arguments) for name in self._hashes]
        self._servers.run(claims[:1])  # The store is marked as open before any other hash changes.
        self._servers.run(claims[1:])
        self._acknowledged = [self._writes] * _NUM_HASHES

    def _check(self, least_writes: int, writer: bytes | None, writes: bytes | None) -> None:
        if writer == self._token and int(writes or 0) >= least_writes:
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

    def read(self, found: Records, is_for_training: bool = False) -> None:
        keys, width = found.keys, found.data.shape[1]
        for groups in self._round_trips(keys):
            commands = [
                ("HMGET", self._hashes[number], "writer", "writes", *encode_keys(keys[places]))
                for number, places in groups
            ]
            with self._reporting("read"):
                replies = self._servers.run(commands)
            values = []
            for (number, _), reply in zip(groups, replies, strict=True):
                self._check(self._acknowledged[number], *reply[:2])
                values += reply[2:]
            places = np.concatenate([places for _, places in groups])
            found.fill(places, Records.from_values(keys[places], values, width))
        self._stats.count_read(found.lengths)

    def put(self, records: Records) -> None:
        for groups in self._round_trips(records.keys):
            changes: list[tuple[int, Sequence[Any]]] = []
            for number, places in groups:
                some = records.take(places)
                if self._is_logging:
                    changes.append((number, _setting("LOG", some)))
                    continue
                if not some.lengths.all():
                    changes.append((number, ["HDEL", *encode_keys(some.keys[some.lengths == 0])]))
                    some = some.take(some.lengths > 0)
                if some.size:
                    changes.append((number, _setting("HSET", some)))
            self._write(changes, "written", passes_limit=self.is_making_room)
        self._stats.count_write(records)

    def _write(
        self, changes: Sequence[tuple[int, Sequence[Any]]], action: str, passes_limit: bool = True
    ) -> None:
        # Each command to a hash has a number of its own, since a snapshot may fall between two.
        first, counts = self._writes, collections.Counter[int]()
        reached, needed, commands = list(self._acknowledged), [], []
        for number, command in changes:
            counts[number] += 1
            needed.append(reached[number])
            reached[number] = first + counts[number]
            guard = (self._token, needed[-1], reached[number], int(passes_limit))
            commands.append(("EVAL", _WRITE, 1, self._hashes[number], *guard, *command))
        self._writes += max(counts.values())
        with self._reporting(action):
            replies = self._servers.run(commands)
        for least_writes, before in zip(needed, replies, strict=True):
            self._check(least_writes, *before)
        self._acknowledged = reached

    def scan(self, width: int, block_rows: int) -> Iterator[Records]:
        keys: list[bytes] = []
        values: list[bytes] = []
        for number, server in enumerate(self._servers_of(self._hashes)):
            for fields in self._scan_hash(number, server, min(block_rows, 4096)):
                keys += fields
                values += fields.values()
                while len(keys) >= block_rows:
                    block = decode_keys(keys[:block_rows])
                    yield Records.from_values(block, values[:block_rows], width)
                    del keys[:block_rows], values[:block_rows]
        if keys:
            yield Records.from_values(decode_keys(keys), values, width)

    def _servers_of(self, names: Sequence[str]) -> list[bytes]:
        with self._reporting("read"):
            return self._servers.run([("EVAL", _RUN_ID, 1, name) for name in names])

    def _scan_hash(self, number: int, server: bytes, count: int) -> Iterator[dict[bytes, bytes]]:
        name = self._hashes[number]
        seen, cursor = KeyIndex(), 0  # HSCAN may repeat a field.
        while True:
            commands = [
                ("HSCAN", name, cursor, "COUNT", count),
                ("HMGET", name, "writer", "writes"),
            ]
            with self._reporting("read"):
                (next_cursor, fields), marks = self._servers.run(commands)
            self._check(self._acknowledged[number], *marks)
            names = [field for field in fields if len(field) == 8]
            keys = decode_keys(names)
            is_new = (seen.find(keys) == ABSENT).tolist()
            seen.set(keys, 0)
            yield {field: fields[field] for field, new in zip(names, is_new, strict=True) if new}
            if next_cursor == 0:
                # Each server orders a hash in its own way, so another's cursor would skip fields.
                if cursor == 0 or [server] == (now := self._servers_of([name])):
                    return
                (server,) = now
            cursor = next_cursor

    def flush(self, manifest: Manifest) -> None:
        self._publish(manifest, ("HDEL", _IS_UNFINISHED))
        if self._is_logging:
            self._is_logging = False
            self._end_log(undoes=False)

    def describe(self, manifest: Manifest) -> None:
        self._publish(manifest, _ONLY_COUNT)

    def _publish(self, manifest: Manifest, also: Sequence[Any]) -> None:
        """Writes the manifest, runs `also` on the first hash, and raises the floor above both."""
        self._write(_everywhere(_ONLY_COUNT), "flushed")  # It stops here if a hash has been lost.
        text = encode_manifest(_FORMAT, manifest)
        about = ("LOG" if self._is_logging else "HSET", _MANIFEST, text)
        marks = ("HSET", _IS_OPEN, 1, _SERVER, self._lock.server_id)
        self._write([(0, about), (0, marks), (0, also)], "flushed")
        # The floor comes last, so a writer that is killed on the way leaves no hash below it.
        self._write(_everywhere(_ONLY_COUNT), "flushed")
        self._write(_everywhere(("HSET", "floor", self._writes)), "flushed")
        self.manifest = manifest

    def begin_change(self) -> None:
        self._is_logging = False
        with self._reporting("written"):
            fields = "writer", "writes", _IS_UNFINISHED, _HAS_LOG
            marks = self._servers.run([("HMGET", name, *fields) for name in self._hashes])
        try:
            for least_writes, (writer, writes, *_) in zip(self._acknowledged, marks, strict=True):
                self._check(least_writes, writer, writes)
        except StoreError:
            return  # There is nothing sound to go back to, and only `clear` can follow.
        is_unfinished, has_log = marks[0][2:]
        if is_unfinished and not has_log:
            return
        if has_log and not is_unfinished:
            self._end_log(undoes=False)
        # A write that timed out must not arrive after this.
        begin = (0, ("HSET", _IS_UNFINISHED, 1, _HAS_LOG, 1))
        self._write([*_everywhere(_ONLY_COUNT), begin], "written")
        self._is_logging = True

    def _end_log(self, undoes: bool) -> None:
        """It may be repeated if it fails. Until it has ended, only this changes the log."""
        has_found_any = True
        while has_found_any:  # A cursor may skip fields if the server restarts, so it looks again.
            cursors, has_found_any = dict.fromkeys(range(_NUM_HASHES), 0), False
            while cursors:
                options = "MATCH", _BEFORE + b"*", "COUNT", _ROWS_PER_ROUND_TRIP // _NUM_HASHES
                scans = [("HSCAN", self._hashes[n], at, *options) for n, at in cursors.items()]
                with self._reporting("read"):
                    replies = dict(zip(cursors, self._servers.run(scans), strict=True))
                changes = [
                    (number, _undoing(part) if undoes else ["HDEL", *dict(part)])
                    for number, (_, log) in replies.items()
                    for start in range(0, len(log), _ROWS_PER_COMMAND)
                    for part in [[*log.items()][start : start + _ROWS_PER_COMMAND]]
                ]
                if changes:
                    has_found_any = True
                    self._write(changes, "written")
                cursors = {number: at for number, (at, _) in replies.items() if at}
        self._write([(0, ("HDEL", _IS_UNFINISHED, _HAS_LOG))], "written")

    def clear(self) -> None:
        with self._reporting("emptied"):
            has_any_to_keep = self._is_logging and count_keys(self._servers, self._hashes) > 0
        if has_any_to_keep:
            for records in self.scan(1, _ROWS_PER_ROUND_TRIP):
                self.put(Records.empty(records.keys, 1))
            return
        self._is_logging = False
        with self._reporting("emptied"):
            # It takes back a store that the server has lost, but not one that another table has.
            ((writer,),) = self._servers.run([("HMGET", self._hashes[0], "writer")])
            if writer != self._token and not self._lock.is_alone(self._servers):
                raise self._has_a_writer()
            counts = self._servers.run([("HMGET", name, "writes") for name in self._hashes])
            self._writes = max(self._writes, *(int(count or 0) for (count,) in counts))
            self._claim(drop_records=True)

    def close(self, *, is_flushed: bool) -> None:
        try:
            if is_flushed:
                self._write([(0, ("HDEL", _IS_OPEN))], "closed")
        finally:
            self._release()

    def stats(self) -> dict[str, TierStats]:
        with self._reporting("read"):
            sizes = self._servers.run([("MEMORY USAGE", name) for name in self._hashes])
        return {"ps": dataclasses.replace(self._stats, bytes_held=sum(filter(None, sizes)))}


def _setting(name: str, records: Records) -> list[Any]:
    command: list[Any] = [name] * (1 + 2 * records.size)
    command[1::2], command[2::2] = encode_keys(records.keys), records.values()
    return command


def _undoing(log: Sequence[tuple[bytes, bytes]]) -> list[Any]:
    """Setting a field back also takes it out of the log."""
    return ["LOG", *(each for name, old in log for each in (name.removeprefix(_BEFORE), old))]


def _everywhere(command: Sequence[Any]) -> list[tuple[int, Sequence[Any]]]:
    return [(number, command) for number in range(_NUM_HASHES)]
