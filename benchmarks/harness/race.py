"""Times contenders in turns, so that a noisy machine slows them all alike."""

import contextlib
import itertools
import time
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from benchmarks.harness.contenders import ENTRIES, LIMIT
from benchmarks.harness.worker import Worker
from benchmarks.workload import Batch, Workload

LOOKUP = "lookup"
_PAUSE_SECONDS = 0.02
"""OpenMP's threads spin for a while after their work, and would slow the next contender."""

Streams = Mapping[str, tuple[Workload, list[Batch]]]
"""Batches by name, all for the same tables."""


@contextlib.contextmanager
def started(names: Sequence[str], streams: Streams, device: str) -> Iterator[list[Worker]]:
    """The contenders with their tables and batches. Their lookups agree."""
    with contextlib.ExitStack() as stack:
        first = next(iter(streams.values()))[0]
        workers = [stack.enter_context(contextlib.closing(Worker(n, first, device))) for n in names]
        load(workers, streams)
        yield workers


def load(workers: Sequence[Worker], streams: Streams) -> None:
    """Hands out the batches, and checks that the lookups agree."""
    for stream, (workload, batches) in streams.items():
        _ask_all(workers, "load", stream, workload, batches)
        _check(workers, LOOKUP, stream)


def prepare(workers: Sequence[Worker], operation: str, streams: Sequence[str]) -> list[Worker]:
    """Those who have the operation, ready for it on each stream. Their steps agree."""
    if operation != LOOKUP:
        workers = list(itertools.compress(workers, _ask_all(workers, "use_rule", operation)))
        _check(workers, "step", streams[0])
    for stream in streams:
        _ask_all(workers, "warm_up", kind_of(operation), stream)
    return list(workers)


def kind_of(operation: str) -> str:
    return LOOKUP if operation == LOOKUP else "step"


def _ask_all(workers: Sequence[Worker], *request: object) -> list:
    for worker in workers:
        worker.send(*request)
    return [worker.receive() for worker in workers]


def race(
    workers: Sequence[Worker], operation: str, streams: Sequence[str], rounds: int, turn: float
) -> dict[str, dict[str, float]]:
    """Median milliseconds by stream and contender, for the lookup or for a rule's step.

    Contenders that lack the rule are left out. A turn takes about `turn` seconds.
    """
    workers = prepare(workers, operation, streams)
    return {stream: take_turns(workers, operation, stream, rounds, turn) for stream in streams}


def take_turns(
    workers: Sequence[Worker], operation: str, stream: str, rounds: int, turn: float
) -> dict[str, float]:
    """Each contender's median milliseconds."""
    seconds: dict[str, list[float]] = {worker.name: [] for worker in workers}
    for _, worker in itertools.product(range(rounds), workers):
        seconds[worker.name] += worker.call("time", kind_of(operation), stream, turn)
        time.sleep(_PAUSE_SECONDS * ENTRIES[worker.name].spins)
    return {name: 1e3 * float(np.median(each)) for name, each in seconds.items()}


def _check(workers: Sequence[Worker], kind: str, stream: str) -> None:
    workers = [worker for worker in workers if worker.name != LIMIT]
    results = _ask_all(workers, "result", kind, stream)
    tolerance = 1e-3 if workers[0].workload.dtype == "float32" else 0.1 if kind == "step" else 3e-3
    check_agreement(kind, {w.name: r for w, r in zip(workers, results, strict=True)}, tolerance)


def check_agreement(operation: str, results: Mapping[str, np.ndarray], tolerance: float) -> None:
    """Each result against the first, by the mean size of their difference."""
    (first, expected), *others = results.items()
    for name, actual in others:
        error, size = np.abs(actual - expected).mean(), np.abs(expected).mean()
        if not error < tolerance * size:
            raise RuntimeError(
                f"the {operation} of {name} differs from that of {first} by {error:.3g} on average,"
                f" among values of about {size:.3g}."
            )
