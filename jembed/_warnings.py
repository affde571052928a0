"""The warnings that jembed gives."""

import sys
import warnings

LARGE_TABLE_BYTES = 4 << 20
"""Copying a smaller table costs too little to be worth a warning."""

shapes_judged_dense: set[tuple[int, ...]] = set()
"""Of the dense gradients that jembed.grad has returned, having warned of them if need be."""

_LIBRARIES = ("jembed", "jax", "flax", "optax", "contextlib", "functools")


class BadIdWarning(RuntimeWarning):
    """A compiled lookup met an id or an offset that is out of range, and left it out."""


class PerformanceWarning(RuntimeWarning):
    """The result is right, but it costs much more than it needs to."""


class RecoveryWarning(RuntimeWarning):
    """An offloaded table's store was not closed, so changes after its last flush may be gone."""


def warn_slow(message: str) -> None:
    """Gives a PerformanceWarning at the user's line, so that it is shown once for that line."""
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_globals.get("__name__", "").split(".")[0] in _LIBRARIES:
        frame, level = frame.f_back, level + 1
    warnings.warn(message, PerformanceWarning, stacklevel=level)
