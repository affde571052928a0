"""Makes a forked child, such as a loader's worker, let go of what belongs to its parent.

A child that kept a lock would keep the next writer out after the parent has been killed.
"""

import functools
import os
import weakref
from typing import Protocol


class Inherited(Protocol):
    def leave_to_parent(self) -> None:
        """Runs in the child, and must change nothing for the parent."""


_held: "weakref.WeakSet[Inherited]" = weakref.WeakSet()


def keep_from_children(resource: Inherited) -> None:
    _watch_forks()
    _held.add(resource)


@functools.cache
def _watch_forks() -> None:
    """A hook cannot be removed, so only a process that has such a resource gets one."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=_leave_all)


def _leave_all() -> None:
    for resource in list(_held):
        resource.leave_to_parent()
    _held.clear()
