"""Puts Ctrl-C off while it would leave a model or a store half changed."""

import contextlib
import signal
import sys
import threading
import time
import weakref
from collections.abc import Iterator
from types import FrameType
from typing import Any, Protocol

from jembed._core._compat import current_frame, frames_from, module_of

PATIENCE_SECONDS = 2.0
"""How long Ctrl-C waits for the user's own code to take the step of a batch that it was given."""

# Between a donated step and the end of these, a model has no arrays.
_WRITING_BACK = ("flax.nnx.transforms", "flax.nnx.graph", "jembed._nn._optimizer")
# In these a step has not begun yet, and may not for minutes.
_COMPILING = ("jax._src.interpreters.partial_eval", "jax._src.compiler")
# Python drops an exception in a finalizer or a callback of its collector, one in `__exit__` leaves
# a `with` block unfinished, and JAX's caches turn one in a comparison into a ValueError.
_CALLED_IMPLICITLY = ("__del__", "gc_callback", "__exit__", "__eq__", "__hash__")


class Loop(Protocol):
    def is_mid_step(self) -> bool: ...


_loops: "weakref.WeakSet[Loop]" = weakref.WeakSet()


@contextlib.contextmanager
def uninterrupted(*, may_hang: bool = False) -> Iterator[None]:
    """Puts Ctrl-C off until the block ends. If a disk `may_hang`, a second one gets through."""
    handler = signal.getsignal(signal.SIGINT)
    if not callable(handler) or not _is_main_thread():
        yield
        return
    waiting: list[Any] = []

    def put_off(*arguments: Any) -> None:
        if waiting and may_hang:
            handler(*waiting.pop())
        else:
            waiting[:] = [arguments]

    signal.signal(signal.SIGINT, put_off)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if waiting:
            handler(signal.SIGINT, _caller_of_with())


def _caller_of_with() -> FrameType | None:
    outside = (each for each in frames_from(current_frame()) if module_of(each) != __name__)
    return next((each for each in outside if module_of(each) != "contextlib"), None)


def finish_steps(loop: Loop | None = None) -> None:
    """From now on the first Ctrl-C lets a step end, unless the program handles Ctrl-C itself."""
    if _is_main_thread():
        if loop is not None:
            _loops.add(loop)
        if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
            signal.signal(signal.SIGINT, _interrupt_after_step)


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def _interrupt_after_step(_: int, frame: FrameType | None) -> None:
    deadline = time.monotonic() + PATIENCE_SECONDS
    if isinstance(profiler := sys.getprofile(), _Watcher):  # This is the second Ctrl-C.
        sys.setprofile(None)
    if profiler is not None or not (_would_go_astray(frame) or _must_wait(frame, deadline)):
        raise KeyboardInterrupt
    sys.setprofile(_Watcher(deadline))


class _Watcher:
    """Is told of every call and return, and raises at the first one after the step."""

    def __init__(self, deadline: float) -> None:
        self._deadline = deadline

    def __call__(self, frame: FrameType, event: str, _: Any) -> None:
        # At a return, the caller has yet to store the step's results.
        if event in ("call", "c_call"):
            caller = frame.f_back if event == "call" else frame
            if not _would_go_astray(frame) and not _must_wait(caller, self._deadline):
                raise KeyboardInterrupt  # Python then removes the profiler.


def _would_go_astray(frame: FrameType | None) -> bool:
    return any(
        each.f_code.co_name.endswith(_CALLED_IMPLICITLY) or "weakref" in module_of(each)
        for each in frames_from(frame)
    )


def _must_wait(frame: FrameType | None, deadline: float) -> bool:
    modules = list(map(module_of, frames_from(frame)))
    if any(module.startswith(_COMPILING) for module in modules):
        return False
    if any(module.startswith(_WRITING_BACK) for module in modules):
        return True
    return time.monotonic() < deadline and any(loop.is_mid_step() for loop in _loops)
