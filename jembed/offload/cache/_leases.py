"""Which slots of a cache the batches still need."""

from collections.abc import Iterable

import numpy as np

from jembed._ids._slots import Lease
from jembed.offload.cache._slot_map import SlotMap


class UnappliedGradient(ValueError):
    """A batch cannot be served yet, but can be asked for again."""


class Leases:
    """A batch that has expired keeps its slots until its gradient has been applied."""

    def __init__(self, label: str) -> None:
        self._label = label
        self._all: list[Lease] = []

    def protect(self, slots: np.ndarray, num_new: int, slot_map: SlotMap) -> list[np.ndarray]:
        """Starts a swap for a batch that has `slots` and needs more. Returns the others in use."""
        held = [lease.slots for lease in self._all if lease.is_valid and not lease.is_abandoned]
        late = [x for x in self._all if x.awaits_step and (x.is_abandoned or not x.is_valid)]
        kept = held + [lease.slots for lease in late]
        if num_new <= slot_map.room_beside([slots, *kept]):
            return kept
        if (short := num_new - slot_map.room_beside([slots, *held])) > 0:
            size = slot_map.size
            others = size + short - slots.size
            raise ValueError(
                f"a batch has {slots.size:,} distinct keys for {self._label}"
                + f", and the batches that are still held have {others:,} more" * (others > 0)
                + f", but its cache has {size:,} rows. It needs cache_rows={size + short:,} at"
                " least; or use smaller batches."
            )
        cause = (
            f"the cache of {self._label} needs the slots of a training batch that was used, but"
            " for which the optimizer has taken no step. Its gradient would train other keys."
        )
        if not all(lease.is_abandoned for lease in late):
            raise UnappliedGradient(
                f"{cause} To accumulate gradients, raise cache_rows and `hold`. To evaluate, pass"
                " train=False."
            )
        for lease in late:
            lease.step_at_use = None
        raise UnappliedGradient(
            f"{cause} Its prefetch has ended, and the slots are free from now on. Drop that"
            " gradient, and ask for this batch again."
        )

    def add(self, lease: Lease) -> None:
        for old in self._all:
            old.is_valid &= not old.is_abandoned
        self._all = [old for old in self._all if old.is_valid or old.awaits_step] + [lease]

    def in_training(self) -> np.ndarray:
        """The slots that a step may be yet to change."""
        return _slots_of(x for x in self._all if x.trains and (x.is_valid or x.awaits_step))

    def in_training_at_last_swap(self) -> np.ndarray:
        return _slots_of(lease for lease in self._all if lease.trains)

    def end_all(self) -> None:
        for lease in self._all:
            lease.is_valid = False
        self._all = []


def _slots_of(leases: Iterable[Lease]) -> np.ndarray:
    return np.concatenate([np.zeros(0, np.int32), *(lease.slots for lease in leases)])
