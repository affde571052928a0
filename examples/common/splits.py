"""Which rows are held out."""

import numpy as np

from common import DataError


def hold_out_last(histories: list[np.ndarray]) -> tuple[list[np.ndarray], np.ndarray]:
    """Each history without its last item, and those items. Users with only one are left out."""
    if all(len(history) < 3 for history in histories):
        raise DataError("The histories are too short to train on. Use data with longer ones.")
    kept = [history for history in histories if len(history) > 1]
    return [history[:-1] for history in kept], np.array([history[-1] for history in kept])


def in_last_fifth(groups: np.ndarray) -> np.ndarray:
    """Whether each row is in the last fifth of its group, rounded down. `groups` is sorted."""
    start, end = np.searchsorted(groups, groups), np.searchsorted(groups, groups, side="right")
    return np.arange(len(groups)) >= end - (end - start) // 5
