"""The kinds of table: one file for each place where rows can live."""

# Defining a kind makes its name known.
from jembed._kinds import _device, _frozen, _mapped, _offloaded, _pinned  # noqa: F401
