"""All that jembed takes from the insides of Python: frames, references and the end of threads."""

import sys
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any


def current_frame() -> FrameType:
    """That of the caller."""
    return sys._getframe(1)


def frames_from(frame: FrameType | None) -> Iterator[FrameType]:
    """It, and its callers."""
    while frame is not None:
        yield frame
        frame = frame.f_back


def module_of(frame: FrameType) -> str:
    return frame.f_globals.get("__name__") or ""


def references_beside(objects: list[Any]) -> list[int]:
    """How many references there are to each, other than that of this list."""
    *counts, alone = map(sys.getrefcount, [*objects, object()])
    return [count - alone - 1 for count in counts]


def before_threads_end(function: Callable[[], Any]) -> None:
    """Unlike with `atexit`, thread pools still take work when `function` is called."""
    threading._register_atexit(function)  # type: ignore[attr-defined]
