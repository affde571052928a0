"""Keeps a second writer out of a store in Redis.

The lock is a subscription to a channel, which ends with its process, however that ends. It also
ends with the server, so a thread subscribes again after a restart or a fail-over. The store's first
hash names the server that the writer last subscribed to, by the id that it draws when it starts.
Whoever finds another id there gives the writer time to come back.

A writer also subscribes to a channel of its own, so that it can tell itself from others.

Redis 8.8 refuses a subscription at `maxmemory`. A connection that is named after that second
channel then stands for it, which takes the command CLIENT.
"""

import contextlib
import threading
import time
from typing import Any
from urllib.parse import quote

from jembed._system._forks import keep_from_children
from jembed.offload.stores._redis_servers import Servers, errors_of, new_connection, script

_POLL_SECONDS = 0.1
_POLLS_PER_HEARTBEAT = 5
_SECONDS_TO_RECONNECT = 0.5
"""For a writer whose server has closed the connection, and which needs no timeout to notice."""

# ARGV: the writer, and the server that it is subscribed to.
_HEARTBEAT = script("""
local id, before = run_id(), call('HMGET', KEYS[1], 'writer', 'server')
if id == ARGV[2] and before[1] == ARGV[1] and before[2] ~= id then
  pass_maxmemory()
  call('HSET', KEYS[1], 'server', id)
end
return id
""")

_first_seen: dict[str, float] = {}
"""By a server's id, so that a model waits once and not once for each table."""


class WriterLock:
    def __init__(
        self, redis: Any, url: str, timeout: float, name: str, first_hash: str, token: bytes
    ) -> None:
        self._redis, self._errors = redis, (*errors_of(redis), OSError)
        self._servers = Servers(redis, url, timeout)
        self._timeout, self._hash, self._token = timeout, first_hash, token
        database = self._servers.database  # All of a server's databases share its channels.
        self._channel = f"{name}:writer" + (f":{database}" if database else "")
        self._own_channel = f"{self._channel}:by:{token.decode()}"
        self._subscription: Any = None
        self._is_only_named = False
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._keep, name="jembed-lock", daemon=True)
        self.server_id = ""
        keep_from_children(self)

    def acquire(self) -> bool:
        info = self._subscribe()
        last_server, is_open = self._servers.run([("HMGET", self._hash, "server", "open")])[0]
        wait = 0.0
        if is_open and last_server and last_server.decode() != self.server_id:
            wait = self._timeout + 2 * _SECONDS_TO_RECONNECT
        elif is_open or info["uptime_in_seconds"] <= 1:  # A restart may have lost the mark.
            wait = _SECONDS_TO_RECONNECT
        end = _first_seen.setdefault(self.server_id, time.monotonic()) + wait
        while self.is_alone(self._servers):
            if time.monotonic() >= end:
                self._thread.start()
                return True
            time.sleep(_POLL_SECONDS)
        return False

    def is_alone(self, servers: Servers) -> bool:
        """`servers` are the calling thread's."""
        for _ in range(5):  # The server may not have seen the last writer leave yet.
            if not self._has_other_holders(servers.node_of(self._hash)):
                return True
            time.sleep(0.02)
        return False

    def _has_other_holders(self, node: Any) -> bool:
        try:
            names = {client["name"] for client in node.client_list("normal")}
        except self._redis.exceptions.ResponseError:
            if self._is_only_named:
                raise
            names = set()
        names.discard(quote(self._own_channel))
        (_, everyone), (_, own) = node.pubsub_numsub(self._channel, self._own_channel)
        return everyone > own or any(n.startswith(quote(f"{self._channel}:by:")) for n in names)

    def release(self) -> None:
        self._stop.set()
        if not self._thread.is_alive():
            self._disconnect()
        elif self._thread is not threading.current_thread():
            self._thread.join(1)  # If it is waiting for a frozen server, it disconnects later.

    def leave_to_parent(self) -> None:
        self._stop = threading.Event()
        self._unsubscribe()  # In another process, redis-py only closes the descriptor.

    def _subscribe(self) -> dict[str, Any]:
        """An old subscription stays until there is a new one: its server may only be slow."""
        node = self._servers.node_of(self._hash)
        # The id comes first, so a restart in between leaves a wrong one, which a heartbeat notices.
        info, subscription = node.info("server"), new_connection(node)
        try:
            self._is_only_named = self._announce(subscription)
        except BaseException:
            subscription.disconnect()
            raise
        self._unsubscribe()
        self._subscription, self.server_id = subscription, str(info["run_id"])
        return info

    def _announce(self, connection: Any) -> bool:
        """Returns whether it had to fall back on a name."""
        try:
            connection.send_command("SUBSCRIBE", self._channel, self._own_channel)
            for _ in range(2):
                connection.read_response(push_request=True)
        except self._redis.exceptions.OutOfMemoryError:
            connection.send_command("CLIENT", "SETNAME", quote(self._own_channel))
            connection.read_response()
            return True
        return False

    def _unsubscribe(self) -> None:
        if self._subscription is not None:
            self._subscription.disconnect()

    def _disconnect(self) -> None:
        self._unsubscribe()
        self._servers.close()

    def _keep(self) -> None:
        polls, is_held = 0, True
        while not self._stop.wait(_POLL_SECONDS):
            polls += 1
            was_held, is_held = is_held, False
            with contextlib.suppress(*self._errors):
                is_held = was_held and self._is_held(asks=polls % _POLLS_PER_HEARTBEAT == 0)
            if not is_held and not self._stop.is_set():
                with contextlib.suppress(*self._errors):
                    self._servers.find_nodes()
                    self._subscribe()
                    is_held = self._is_held(asks=True)
        self._disconnect()

    def _is_held(self, asks: bool) -> bool:
        if self._subscription.can_read():  # Nothing is published, so this is the connection's end.
            return False
        if not asks:
            return True
        beat = ("EVAL", _HEARTBEAT, 1, self._hash, self._token, self.server_id)
        if self._servers.run([beat])[0].decode() != self.server_id:
            return False
        # A proxy may have dropped the connection without a word.
        self._subscription.send_command("PING", check_health=False)
        self._subscription.read_response(disconnect_on_error=False)
        return True
