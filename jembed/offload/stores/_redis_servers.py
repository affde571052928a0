"""Sends batches of commands to Redis or Valkey, be it one server or a cluster."""

import collections
import contextlib
import re
from collections.abc import Iterator, Sequence
from typing import Any

from jembed.offload.stores._base import NOTHING_LOST, DamageError, StoreError

_PRELUDE = """
local function call(name, ...)
  local reply = redis.pcall(name, ...)
  if type(reply) == 'table' and reply.err then error({err = reply.err .. ' (' .. name .. ')'}) end
  return reply
end
local function run_id() return string.match(call('INFO', 'server'), 'run_id:(%x+)') end
local function pass_maxmemory() call('HDEL', KEYS[1], '') end
"""
"""`call` names the command that an ACL refuses. A server at `maxmemory` lets a script that has
begun to write go on, and a deletion counts as a beginning even if it finds nothing."""

_IF_DAMAGED = (
    "The store is damaged. Bring the server's data back, or restore a checkpoint under another"
    " prefix."
)
_ADVICE = {
    "maxmemory": NOTHING_LOST + "raise maxmemory or evict some keys, and go on.",
    "[Nn]o permissions|can't (run|access)|ACL failure": (
        "Allow that to the user in the url. A store runs EVAL, HDEL, HLEN, HMGET, HSCAN, HSET,"
        " INFO, MEMORY, PING, PUBSUB, SUBSCRIBE and UNLINK, on the keys and channels that start"
        " with its prefix. A cluster also needs CLUSTER SLOTS and COMMAND."
    ),
    "password|[Aa]uthenticat": "Give the right user and password in the url.",
    "DB index|SELECT is not allowed": (
        "Give a database number that the server has in the url; a cluster has only 0."
    ),
    "read only replica": NOTHING_LOST + "the url must lead to a primary.",
    "WRONGTYPE": "Something else has keys of these names. Give the table another prefix.",
    "MISCONF": NOTHING_LOST + "go on once the server can write to its disk.",
    "certificate|SSL": "Check the url's scheme and its ssl_ options against the server's TLS.",
}


def script(body: str) -> str:
    return _PRELUDE + body


@contextlib.contextmanager
def reporting(redis: Any, where: str, action: str) -> Iterator[None]:
    """Turns what redis-py raises into a StoreError with the cause and what to do about it."""
    try:
        yield
    except DamageError as error:
        raise StoreError(f"{where} could not be {action}: {error}. {_IF_DAMAGED}") from None
    except errors_of(redis) as error:
        # A pipeline's error quotes the whole command before its cause.
        cause = str(error).rpartition("caused error: ")[2]
        cause = re.split(r" script: [0-9a-f]{40}", cause)[0][:300].rstrip(".")
        fitting = (text for pattern, text in _ADVICE.items() if re.search(pattern, cause))
        advice = next(fitting, NOTHING_LOST + "go on once the server answers.")
        raise StoreError(f"{where} could not be {action}: {cause}. {advice}") from None


def errors_of(redis: Any) -> tuple[type[Exception], ...]:
    return redis.exceptions.RedisError, redis.exceptions.RedisClusterException


class Servers:
    """Connections for one thread. Each command has one key, which picks its node."""

    def __init__(self, redis: Any, url: str, timeout: float) -> None:
        self._redis = redis
        # One retry replaces a connection that has gone stale, and doubles the longest wait.
        retry = redis.retry.Retry(redis.backoff.ConstantBackoff(0.05), 1)
        options = {"socket_timeout": timeout, "socket_connect_timeout": timeout, "retry": retry}
        url = _without_decoding(url)
        try:
            self._client = redis.Redis.from_url(url, **options)
            new_connection(self._client)  # Only this looks at the options' names.
        except (TypeError, ValueError) as error:
            raise ValueError(f"redis-py refuses an option in the url: {error}") from None
        given = self._client.connection_pool.connection_kwargs
        self.database = given.get("db", 0)
        self._addresses = {(given.get("host", "localhost"), given.get("port", 6379))}
        try:
            self._is_cluster = bool(self._client.info("cluster").get("cluster_enabled"))
            if self._is_cluster:  # redis-py would take a refusal of this for "not a cluster".
                self._client.execute_command("CLUSTER SLOTS")
        finally:
            self._client.close()  # It connects again when it is used.
        if self._is_cluster:
            self._client = redis.RedisCluster.from_url(url, **options)
            self._remember_nodes()

    def close(self) -> None:
        self._client.close()

    def hashes(self, pattern: str) -> list[bytes]:
        return list(self._client.scan_iter(pattern, count=1000, _type="hash"))

    def node_of(self, key: str) -> Any:
        """A client of the one server that has this key, as far as is known."""
        if not self._is_cluster:
            return self._client
        return self._client.get_redis_connection(self._client.get_node_from_key(key))

    def find_nodes(self) -> None:
        """A replica may have taken over."""
        if not self._is_cluster:
            return
        manager = self._client.nodes_manager
        try:
            manager.initialize()
        except self._redis.exceptions.RedisClusterException:
            # redis-py keeps only the nodes that it was last told of, and a new replica is left out.
            nodes = (self._redis.cluster.ClusterNode(*address) for address in self._addresses)
            forgotten = {n.name: n for n in nodes if n.name not in manager.startup_nodes}
            if not forgotten:
                raise
            manager.startup_nodes = forgotten | manager.startup_nodes
            manager.initialize()
        self._remember_nodes()

    def _remember_nodes(self) -> None:
        self._addresses |= {(node.host, node.port) for node in self._client.get_nodes()}

    def run(self, commands: Sequence[tuple]) -> list[Any]:
        if not self._is_cluster:
            return _send(self._client, commands, raise_on_error=True)
        errors = self._redis.exceptions
        try:
            return self._run_on_nodes(commands)
        except (errors.ConnectionError, errors.TimeoutError):
            self.find_nodes()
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
                replies[place] = reply
        # If a hash has moved, the client follows it. Any other error is raised again.
        return [
            self._client.execute_command(*command) if isinstance(reply, Exception) else reply
            for command, reply in zip(commands, replies, strict=True)
        ]


def new_connection(node: Any) -> Any:
    """One that is outside the client's pool, and has not connected yet."""
    return node.connection_pool.connection_class(**node.connection_pool.connection_kwargs)


def _without_decoding(url: str) -> str:
    """Records are not text, and redis-py puts a URL's options before those that it is given."""
    address, _, query = url.partition("?")
    kept = [option for option in query.split("&") if not option.startswith("decode_responses=")]
    return f"{address}?{'&'.join(kept)}"


def _send(node: Any, commands: Sequence[tuple], raise_on_error: bool = False) -> list[Any]:
    pipeline = node.pipeline(transaction=False)
    for command in commands:
        pipeline.execute_command(*command)
    return pipeline.execute(raise_on_error=raise_on_error)
