"""Host memory in which a GPU's kernels leave their warnings, so that no call waits for the GPU.

A fault record is four int32 words, which a kernel writes in one store. The first is never 0. Each
check of ids has a reader, which turns a record into a warning, and a slot for one record. A later
record replaces one that has not been read.
"""

import atexit
import ctypes
import functools
import mmap
import os
import sys
import threading
import time
import zlib
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import numpy as np

from jembed._core._warnings import warn_slow
from jembed._system import _cuda_memory

Reader = Callable[[Sequence[int]], None]
"""Warns of what a record says. It is a frozen dataclass, so its `repr` is its identity."""

RECORD_WORDS = 4
_NUM_SLOTS = 1 << 16
# A slot's address is part of a program, which JAX's persistent cache finds only if that repeats.
_PREFERRED_ADDRESS = 0x6A65_0000_0000
_SECONDS_BETWEEN_LOOKS = 0.05


class FaultLog:
    """It lasts as long as the process, since any compiled program may still write to it."""

    def __init__(self) -> None:
        size = _NUM_SLOTS * RECORD_WORDS * 4
        self._slots = np.ctypeslib.as_array(
            ctypes.cast(_map_for_good(size), ctypes.POINTER(ctypes.c_int32)),
            (_NUM_SLOTS, RECORD_WORDS),
        )
        self._readers: dict[int, Reader] = {}
        self._lock = threading.RLock()

    def pin(self) -> None:
        _cuda_memory.pin(self._slots.ctypes.data, self._slots.nbytes)

    def address_of(self, reader: Reader) -> int:
        first = zlib.crc32(repr(reader).encode())
        with self._lock:
            for turn in range(_NUM_SLOTS):
                slot = (first + turn) % _NUM_SLOTS
                if self._readers.setdefault(slot, reader) == reader:
                    return self._slots[slot].ctypes.data
        raise RuntimeError(
            f"this process has compiled {_NUM_SLOTS:,} different checks of ids. Pad the batches to"
            ' fewer shapes, or pass out_of_range="skip".'
        )

    def deliver(self) -> None:
        """Hands each record to its reader. If one raises, the others' records stay."""
        with self._lock:
            in_use = np.fromiter(self._readers, np.intp)
            for slot in in_use[self._slots[in_use, 0] != 0]:
                record = None
                while record != (latest := self._slots[slot].tolist()):  # One may be arriving.
                    record = latest
                self._slots[slot, 0] = 0
                self._readers[slot](latest)

    def keep_delivering(self) -> None:
        def deliver_forever() -> None:
            while True:
                time.sleep(_SECONDS_BETWEEN_LOOKS)
                try:
                    self.deliver()
                except Warning:  # The user's filters made it an error, but no call is left to fail.
                    sys.excepthook(*sys.exc_info())

        threading.Thread(target=deliver_forever, name="jembed warnings", daemon=True).start()
        atexit.register(self.deliver)
        os.register_at_fork(after_in_child=self._leave_to_the_parent)

    def _leave_to_the_parent(self) -> None:
        self._readers, self._lock = {}, threading.RLock()

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            'a program that was compiled with out_of_range="warn" reports to the process that'
            ' compiled it, and cannot be serialized. Compile it with "skip", or use jax.export.'
        )


def _map_for_good(size: int) -> int:
    map_pages = ctypes.CDLL(None, use_errno=True).mmap
    map_pages.restype = ctypes.c_ssize_t
    # After a fork, the GPU could be left with the child's copy of a private page.
    flags, access = mmap.MAP_SHARED | mmap.MAP_ANONYMOUS, mmap.PROT_READ | mmap.PROT_WRITE
    hint, no_offset = ctypes.c_void_p(_PREFERRED_ADDRESS), ctypes.c_long(0)
    address = map_pages(hint, ctypes.c_size_t(size), access, flags, -1, no_offset)
    if address == -1:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return address


_opened: list[FaultLog] = []


@functools.cache
def _open() -> FaultLog | str:
    try:
        log = FaultLog()
        log.pin()
    except (OSError, RuntimeError) as error:
        return str(error)
    log.keep_delivering()
    _opened.append(log)
    return log


def for_gpus() -> FaultLog | None:
    """The fault log that this process's GPUs can reach; or None, with a warning."""
    if isinstance(log := _open(), FaultLog):
        return log
    warn_slow(
        f"every call that checks its ids waits for the GPU, because {log}."
        ' Pass out_of_range="skip" to leave bad ids out without a warning.'
    )
    return None


def tie_to_this_process(module_context: Any) -> None:
    """Another process has nothing at a slot's address, so the program must not get there."""
    if isinstance(log := _open(), FaultLog):
        module_context.add_keepalive(log)


def flush_warnings() -> None:
    """Gives the warnings of the calls that have finished on a GPU, now and on this thread.

    No call waits for the GPU in order to warn of a bad id. A background thread gives the warning
    within about 50 ms of the call's end, or else at exit. Call this where you need it sooner, as in
    a test that expects a `BadIdWarning`. It does not wait for calls that are still running. On a
    CPU it does nothing, since a call has given its warnings by the time that it finishes.

    Examples:
        >>> import warnings
        >>> import jembed, jax, jax.numpy as jnp
        >>> table = jnp.ones((3, 2))
        >>> with warnings.catch_warnings(record=True, action="always") as caught:
        ...     rows = jax.jit(jembed.embedding)(table, jnp.array([2, 7])).block_until_ready()
        ...     jembed.flush_warnings()
        >>> caught[0].category is jembed.BadIdWarning
        True
    """
    for log in _opened:
        log.deliver()
