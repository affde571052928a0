"""A contender in a process of its own, so that its threads and its peak memory are its own."""

import contextlib
import importlib
import multiprocessing
import os
import resource
import sys
import time
import traceback
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

from benchmarks.contenders import ENTRIES, Contender
from benchmarks.workload import Workload

_LONGEST_TURN_SECONDS = 0.5


class _Server:
    def __init__(self, name: str, workload: Workload, device: str) -> None:
        entry = ENTRIES[name]
        factory = getattr(importlib.import_module(f"benchmarks.{entry.module}"), entry.factory)
        self.contender: Contender = factory(workload, device)
        self.device = device
        self.batches: dict[str, list] = {}
        self.turn = 0

    def load(self, distribution: str, ids: np.ndarray) -> None:
        self.batches[distribution] = [self.contender.load(batch) for batch in ids]

    def results(self, distribution: str) -> list[np.ndarray]:
        """A lookup, and the same lookup after two steps on its rows."""
        contender, batch = self.contender, self.batches[distribution][0]
        before = contender.to_numpy(contender.lookup(batch))
        for _ in range(2):
            contender.wait(contender.step(batch))
        return [before, contender.to_numpy(contender.lookup(batch))]

    def time(self, operation: str, distribution: str, calls: int) -> list[float]:
        """Seconds for each call, in bursts, after one call that wakes the threads."""
        call, batches = getattr(self.contender, operation), self.batches[distribution]

        def burst(size: int) -> float:
            start = time.perf_counter()
            for _ in range(size):
                self.turn += 1
                result = call(batches[self.turn % len(batches)])
            self.contender.wait(result)
            return (time.perf_counter() - start) / size

        calls = int(np.clip(_LONGEST_TURN_SECONDS / burst(1), 1, calls))
        # Each step needs the one before, so steps are queued as a training loop queues them. A
        # CPU would run queued lookups side by side, so there each is waited for.
        if operation == "step" or self.device == "gpu":
            return [burst(calls)]
        return [burst(1) for _ in range(calls)]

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

    def call(self, method: str, *values: Any) -> Any:
        try:
            with contextlib.suppress(BrokenPipeError):  # Its last words are still to be read.
                self._connection.send((method, values))
            result = self._connection.recv()
        except (EOFError, ConnectionResetError):
            raise RuntimeError(f"{self.name} died, perhaps for lack of memory.") from None
        if isinstance(result, Exception):
            raise RuntimeError(f"{self.name} failed:\n{result}")
        return result

    def close(self) -> None:
        self._connection.close()
        self._process.join()
