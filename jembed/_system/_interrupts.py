"""Puts Ctrl-C off while it would leave a model or a store half changed."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from typing import Any

PATIENCE_SECONDS = 2.0
"""How long Ctrl-C waits for the user's own code to take the step of a batch that it was given."""


@contextlib.contextmanager
def uninterrupted(*, may_hang: bool = False) -> Iterator[None]:
    """Puts Ctrl-C off until the end of a `with` block.

    A model has no arrays between a donated step and the moment at which the results are put back.
    Take the step in this block, and a `KeyboardInterrupt` leaves a whole model to save. The
    program's own handler of SIGINT is called when the block ends, and is in place again from then
    on. On any thread but the main one, which alone gets Ctrl-C, this does nothing.

    Args:
        may_hang: Whether a second Ctrl-C gets through at once, for a block that may never end.

    Yields:
        Nothing.

    Examples:
        >>> import signal
        >>> import jembed
        >>> before = signal.signal(signal.SIGINT, lambda *_: print("Ctrl-C"))
        >>> with jembed.uninterrupted():
        ...     signal.raise_signal(signal.SIGINT)
        ...     print("the step has ended")
        the step has ended
        Ctrl-C
        >>> _ = signal.signal(signal.SIGINT, before)
    """
    handler = signal.getsignal(signal.SIGINT)
    if not callable(handler) or not _is_main_thread():
        yield
        return
    waiting: list[Any] = []

    def put_off(*arguments: Any) -> None:
        if waiting and may_hang:
            # The handler gets both, since it may be a `Grace`, which puts the first one off too.
            handler(*waiting.pop())
            handler(*arguments)
        else:
            waiting[:] = [arguments]

    signal.signal(signal.SIGINT, put_off)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if waiting:
            handler(*waiting.pop())


class Grace:
    """Handles Ctrl-C from `begin` to `end`, between which the user's code takes a step.

    The first Ctrl-C waits for the end, but no longer than `PATIENCE_SECONDS`.
    """

    def __init__(self) -> None:
        self._is_active = False
        self._timers: list[threading.Timer] = []
        """Whoever takes the timer out delivers the Ctrl-C that waits."""

    def begin(self) -> None:
        """Raises a Ctrl-C that waits. It leaves a program that handles Ctrl-C itself alone."""
        if self._timers:
            self.end(may_raise=True)
        handler = signal.getsignal(signal.SIGINT)
        is_spent = isinstance(handler, Grace) and not handler._is_active
        if (handler is signal.default_int_handler or is_spent) and _is_main_thread():
            self._is_active = True
            signal.signal(signal.SIGINT, self)

    def end(self, *, may_raise: bool) -> None:
        """Unless it `may_raise`, a Ctrl-C that waits comes when its time is up."""
        self._is_active = False
        if signal.getsignal(signal.SIGINT) is self and _is_main_thread():
            signal.signal(signal.SIGINT, signal.default_int_handler)
        if may_raise and self._take_waiting():
            raise KeyboardInterrupt

    def __call__(self, *_: Any) -> None:
        if self._take_waiting() or not self._is_active:
            self.end(may_raise=False)
            raise KeyboardInterrupt
        self._timers.append(timer := threading.Timer(PATIENCE_SECONDS, self._lose_patience))
        timer.daemon = True
        timer.start()

    def _take_waiting(self) -> bool:
        try:
            self._timers.pop().cancel()
        except IndexError:
            return False
        return True

    def _lose_patience(self) -> None:
        if self._take_waiting():
            self._is_active = False
            # Only a signal to the main thread itself wakes it from a sleep.
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()
