"""The warnings that jembed gives."""

import warnings

from jembed._core._compat import current_frame, frames_from, module_of

LARGE_TABLE_BYTES = 4 << 20
"""Copying a smaller table costs too little to be worth a warning."""


_LIBRARIES = ("jembed", "jax", "flax", "optax", "contextlib", "functools")


class BadIdWarning(RuntimeWarning):
    """A compiled lookup met an id or an offset that is out of range, and left it out."""


class PerformanceWarning(RuntimeWarning):
    """The result is right, but it costs much more than it needs to."""


class RecoveryWarning(RuntimeWarning):
    """An offloaded table's store was not closed, so changes after its last flush may be gone."""


def warn_slow(message: str) -> None:
    """Gives a PerformanceWarning at the user's line, so that it is shown once for that line."""
    packages = [module_of(frame).split(".")[0] for frame in frames_from(current_frame())]
    level = next((n for n, name in enumerate(packages, 1) if name not in _LIBRARIES), len(packages))
    warnings.warn(message, PerformanceWarning, stacklevel=level)
