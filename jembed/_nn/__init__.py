"""The Flax modules and the NNX optimizer."""

# Importing a kind of table registers it. A new kind is one more module here.
from jembed._nn import _offloaded_handle, _resident_handles  # noqa: F401
