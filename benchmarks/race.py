"""Times contenders in turns, so that a noisy machine slows them all alike."""

import contextlib
import dataclasses
import itertools
import time
from collections.abc import Sequence

import numpy as np

from benchmarks.worker import Worker
from benchmarks.workload import Workload, ids_of

OPERATIONS = ("lookup", "step")
_CALLS_PER_TURN = 32
# PyTorch's threads spin for a while after their work, and would slow the next contender.
_PAUSE_SECONDS = 0.05


@dataclasses.dataclass(frozen=True)
class Result:
    operation: str
    distribution: str
    contender: str
    rows: int
    milliseconds: float
    ratio: float
    """The time over the first contender's."""
    gigabytes_per_second: float
    peak_gigabytes: float


def race(
    entrants: Sequence[tuple[str, Workload]], distributions: Sequence[str], rounds: int, device: str
) -> list[Result]:
    with contextlib.ExitStack() as stack:
        workers = [
            stack.enter_context(contextlib.closing(Worker(name, workload, device)))
            for name, workload in entrants
        ]
        for distribution in distributions:
            for worker in workers:
                worker.call("load", distribution, ids_of(worker.workload, distribution))
            check_agreement(
                [(w.name, w.workload, w.call("results", distribution)) for w in workers]
            )
        cases = list(itertools.product(OPERATIONS, distributions))
        seconds: dict[tuple, list[float]] = {}
        for _, case, worker in itertools.product(range(rounds), cases, workers):
            time.sleep(_PAUSE_SECONDS)
            seconds.setdefault((case, worker), []).extend(
                worker.call("time", *case, _CALLS_PER_TURN)
            )
        medians = {key: float(np.median(times)) for key, times in seconds.items()}
        return [
            Result(
                *case,
                contender=worker.name,
                rows=worker.workload.rows,
                milliseconds=medians[case, worker] * 1e3,
                ratio=medians[case, worker] / medians[case, workers[0]],
                gigabytes_per_second=worker.workload.useful_bytes(*case)
                / medians[case, worker]
                / 1e9,
                peak_gigabytes=worker.call("peak_bytes") / 1e9,
            )
            for case, worker in itertools.product(cases, workers)
        ]


def check_agreement(results: Sequence[tuple[str, Workload, list[np.ndarray]]]) -> None:
    """Each contender's lookups, before and after two steps, against the first of its workload."""
    firsts: dict[Workload, tuple[str, list[np.ndarray]]] = {}
    for name, workload, (before, after) in results:
        first, (first_before, first_after) = firsts.setdefault(workload, (name, [before, after]))
        pairs = {
            "lookup": (before, first_before),
            "step": (after - before, first_after - first_before),
        }
        for operation, (actual, expected) in pairs.items():
            error, size = np.abs(actual - expected).max(), np.abs(expected).max()
            if not error < 1e-3 * size:
                raise RuntimeError(
                    f"the {operation} of {name} differs from that of {first} by {error:.3g},"
                    f" among values of up to {size:.3g}."
                )
