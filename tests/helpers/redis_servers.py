"""Real servers on loopback, which the tests start and stop themselves."""

import contextlib
import os
import shutil
import signal
import socket
import subprocess
import time

import pytest


def require():
    program = shutil.which("redis-server") or shutil.which("valkey-server")
    if program is None and os.environ.get("JEMBED_REQUIRE_REDIS"):
        pytest.fail("JEMBED_REQUIRE_REDIS is set, but there is no redis-server")
    if program is None:
        pytest.skip("needs redis-server")
    return program


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


class Server(contextlib.AbstractContextManager):
    def __init__(self, folder, *options):
        self.program, self.port, self.options = require(), free_port(), options
        self.folder = folder / f"redis-{self.port}"
        self.folder.mkdir()
        self.url = f"redis://127.0.0.1:{self.port}"
        self.start()

    def start(self):
        log = self.folder / "log"
        log.write_text("")
        address = ("--bind", "127.0.0.1", "--port", self.port)
        files = ("--save", "", "--dir", self.folder, "--logfile", log)
        self.process = subprocess.Popen([self.program, *map(str, address + files + self.options)])
        wait_until(lambda: "Ready to accept" in log.read_text() or self.process.poll() is not None)
        assert self.process.poll() is None, log.read_text()

    def command(self, *arguments):
        import redis

        with redis.Redis.from_url(self.url) as client:
            return client.execute_command(*arguments)

    def kill(self):
        self.process.kill()
        self.process.wait()

    def restart(self):
        self.kill()
        self.start()

    def snapshot(self):
        self.command("SAVE")
        return (self.folder / "dump.rdb").read_bytes()

    def restart_from(self, snapshot):
        (self.folder / "dump.rdb").write_bytes(snapshot)
        self.restart()

    @contextlib.contextmanager
    def frozen(self):
        self.process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self.process.send_signal(signal.SIGCONT)

    def __exit__(self, *_):
        self.kill()


@contextlib.contextmanager
def cluster(folder):
    with contextlib.ExitStack() as stack:
        nodes, buses = [], []
        for first, last in ((0, 5460), (5461, 10922), (10923, 16383)):
            buses.append(free_port())
            options = ("--cluster-enabled", "yes", "--cluster-port", buses[-1])
            nodes.append(stack.enter_context(Server(folder, *options)))
            nodes[-1].command("CLUSTER", "ADDSLOTSRANGE", first, last)
            for node, bus in zip(nodes[:-1], buses, strict=False):
                nodes[-1].command("CLUSTER", "MEET", "127.0.0.1", node.port, bus)
        wait_for_cluster(nodes)
        yield nodes


def wait_for_cluster(nodes):
    wait_until(lambda: all("state:ok" in str(n.command("CLUSTER", "INFO")) for n in nodes))
