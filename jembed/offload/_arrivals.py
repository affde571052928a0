"""The records that are on their way into a cache."""

import numpy as np

from jembed.offload._padding import capacity_for, padded
from jembed.offload._store import Records


class Arrivals:
    """They stay in the buffer that the store read them into, which the device then takes.

    Attributes:
        places: where each record's key is among the distinct keys of its batch.
    """

    def __init__(self, places: np.ndarray, records: Records, room: np.ndarray | None = None):
        """`room` is the `room_for` the records that their data is in."""
        self.places, self._keys, self._lengths = places, records.keys, records.lengths
        self._room = padded(records.data) if room is None else room

    @property
    def records(self) -> Records:
        return Records(self._keys, self._room[: self._keys.size], self._lengths)

    @property
    def padded_data(self) -> np.ndarray:
        return self._room[: capacity_for(self._keys.size)]

    def keep(self, mask: np.ndarray) -> None:
        """The last records fill the gaps, so that few are moved."""
        size = int(np.count_nonzero(mask))
        if size < mask.size:
            gaps, moving = np.flatnonzero(~mask[:size]), size + np.flatnonzero(mask[size:])
            self._room[gaps], order = self._room[moving], np.arange(size)
            order[gaps] = moving
            self.places, self._keys = self.places[order], self._keys[order]
            self._lengths = self._lengths[order]

    def add(self, places: np.ndarray, records: Records) -> None:
        if not places.size:
            return
        size = self._keys.size
        if size + places.size > len(self._room):
            self._room = padded(self._room[:size], records.data)
        else:
            self._room[size : size + places.size] = records.data
        self.places = np.concatenate([self.places, places])
        self._keys = np.concatenate([self._keys, records.keys])
        self._lengths = np.concatenate([self._lengths, records.lengths])
