"""A contender in a process of its own, so that its threads and its peak memory are its own."""

import contextlib
import importlib
import itertools
import multiprocessing
import os
import resource
import sys
import time
import traceback
from collections.abc import Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

from benchmarks.harness.contenders import ENTRIES, Contender
from benchmarks.workload import Batch, Workload

_MOST_CALLS_IN_A_TURN = 100


class _Server:
    def __init__(self, name: str, workload: Workload, device: str) -> None:
        entry = ENTRIES[name]
        factory = getattr(importlib.import_module(f"benchmarks.{entry.module}"), entry.factory)
        self.contender: Contender = factory(workload, device)
        self.device = device
        self.streams: dict[tuple[str, str], tuple[Iterator, tuple]] = {}
        """By kind of call and stream: the batches, and the call's other arguments."""
        self.firsts: dict[tuple[str, str], Any] = {}
        self.tuned: tuple = ()

    def load(self, stream: str, workload: Workload, batches: list[Batch]) -> None:
        contender = self.contender
        loaded = {"step": [contender.load(workload, batch) for batch in batches]}
        load = getattr(contender, "load_for_lookup", None)
        loaded["lookup"] = [load(workload, batch) for batch in batches] if load else loaded["step"]
        others = {"lookup": (), "step": (contender.to_device(workload.cotangent()),)}
        for kind, own in loaded.items():
            self.streams[kind, stream] = itertools.cycle(own), others[kind]
            self.firsts[kind, stream] = own[0]

    def use_rule(self, name: str) -> bool:
        try:
            self.contender.use_rule(name)
        except NotImplementedError:
            return False
        return True

    def result(self, kind: str, stream: str) -> np.ndarray:
        """A lookup, or what two steps on its rows add to it."""
        contender, batch = self.contender, self.firsts["lookup", stream]
        before = contender.to_numpy(contender.lookup(batch))
        if kind != "step":
            return before
        for _ in range(2):
            arguments = self.firsts[kind, stream], *self.streams[kind, stream][1]
            contender.wait(contender.step(*arguments))
        return contender.to_numpy(contender.lookup(batch)) - before

    def run(self, kind: str, stream: str, calls: int) -> float:
        """The mean seconds of so many calls."""
        (batches, others), call = self.streams[kind, stream], getattr(self.contender, kind)
        start = time.perf_counter()
        for _ in range(calls):
            result = call(next(batches), *others)
        self.contender.wait(result)
        return (time.perf_counter() - start) / calls

    def warm_up(self, kind: str, stream: str) -> None:
        self.run(kind, stream, 1)
        self.tuned = ()

    def time(self, kind: str, stream: str, seconds: float) -> list[float]:
        """Seconds for each call, after one call that wakes the threads."""
        if hasattr(self.contender, "tune") and self.tuned != (kind, stream):
            self.contender.tune(lambda: self.run(kind, stream, 1), kind == "step")
            self.tuned = kind, stream
        if (first := self.run(kind, stream, 1)) > seconds:
            return [first]
        calls = int(np.clip(seconds / first, 2, _MOST_CALLS_IN_A_TURN))
        # Each step needs the one before, so steps are queued as a training loop queues them. A
        # CPU would run queued lookups side by side, so there each is waited for.
        if kind == "step" or self.device == "gpu":
            return [self.run(kind, stream, calls)]
        return [self.run(kind, stream, 1) for _ in range(calls)]

    def kernel_time(self, kind: str, stream: str, calls: int) -> tuple[float, float]:
        """A call's milliseconds in the GPU's kernels, and its number of launches."""
        seconds = self.contender.profile(lambda: self.run(kind, stream, calls))
        return 1e3 * sum(seconds) / calls, len(seconds) / calls

    def ceilings(self) -> dict[str, float]:
        return self.contender.ceilings()  # type: ignore[attr-defined]

    def peak_bytes(self) -> int:
        if self.device == "gpu":
            return self.contender.peak_gpu_bytes()
        if sys.platform != "linux":
            return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        # On Linux, getrusage would count the parent's memory too.
        return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) << 10


def _serve(connection: Connection, *arguments: Any) -> None:
    os.dup2(2, 1)  # What a peer prints must not get into the JSON.
    try:
        server = _Server(*arguments)
        while True:
            method, values = connection.recv()
            connection.send(getattr(server, method)(*values))
    except EOFError:
        pass
    except Exception:
        connection.send(RuntimeError(traceback.format_exc()))


class Worker:
    """Calls the methods of a `_Server` in another process."""

    def __init__(self, name: str, workload: Workload, device: str) -> None:
        self.name, self.workload = name, workload
        context = multiprocessing.get_context("spawn")
        self._connection, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, name, workload, device))
        environment = {**ENTRIES[name].environment, "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
        with mock.patch.dict(
            os.environ, environment | ({"JAX_PLATFORMS": "cpu"} if device == "cpu" else {})
        ):
            self._process.start()
        theirs.close()

    def call(self, *request: Any) -> Any:
        self.send(*request)
        return self.receive()

    def send(self, method: Any, *values: Any) -> None:
        with contextlib.suppress(BrokenPipeError):  # Its last words are still to be read.
            self._connection.send((method, values))

    def receive(self) -> Any:
        try:
            result = self._connection.recv()
        except (EOFError, ConnectionResetError):
            raise RuntimeError(f"{self.name} died, perhaps for lack of memory.") from None
        if isinstance(result, Exception):
            raise RuntimeError(f"{self.name} failed:\n{result}")
        return result

    def close(self) -> None:
        self._connection.close()
        self._process.join()
