"""Memory whose address stays as it is, whether it grows or a file comes to hold a part of it."""

import contextlib
import ctypes
import mmap
import os
import sys

import numpy as np

PAGE_BYTES, HUGE_PAGE_BYTES = mmap.PAGESIZE, 2 << 20
_MAP_FIXED, _MAP_NORESERVE = 0x10, 0x4000 if sys.platform == "linux" else 0


class Region:
    """Zeros that take no memory until they are written. They last as long as any view of `bytes`.

    It has at least `size` bytes, and `wanted` if the system lets it have so many addresses.
    """

    def __init__(self, size: int, wanted: int = 0) -> None:
        try:
            self._memory = _reserve(max(size, wanted) + 2 * HUGE_PAGE_BYTES)
        except OSError:
            self._memory = _reserve(size + 2 * HUGE_PAGE_BYTES)
        whole = np.frombuffer(self._memory, np.uint8)
        self._first = -whole.ctypes.data % HUGE_PAGE_BYTES
        self.bytes = whole[self._first : self._first + whole.size - HUGE_PAGE_BYTES]

    def advise(self, name: str, start: int = 0, size: int | None = None) -> None:
        size = self.bytes.size - start if size is None else size
        advise(self._memory, name, self._first + start, size)

    def map_file(self, descriptor: int, offset: int, start: int, size: int, shared: bool) -> None:
        """At once, even while other threads read. Unless `shared`, a write copies its page."""
        call = ctypes.CDLL(None, use_errno=True).mmap
        call.restype = ctypes.c_void_p
        call.argtypes = ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64
        flags = _MAP_FIXED | (mmap.MAP_SHARED if shared else mmap.MAP_PRIVATE | _MAP_NORESERVE)
        address, access = self.bytes[start:].ctypes.data, mmap.PROT_READ | mmap.PROT_WRITE
        if call(address, size, access, flags, descriptor, offset) != address:
            raise OSError(ctypes.get_errno(), f"mmap failed: {os.strerror(ctypes.get_errno())}")
        self.advise("MADV_RANDOM", start, size)  # Or each row would bring its neighbours along.


def _reserve(size: int) -> mmap.mmap:
    if sys.platform == "win32":
        return mmap.mmap(-1, size)
    return mmap.mmap(-1, size, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE)


def advise(memory: mmap.mmap, name: str, start: int, size: int) -> None:
    """Advice that the system lacks or refuses only costs time."""
    if hasattr(mmap, name):
        with contextlib.suppress(OSError):
            memory.madvise(getattr(mmap, name), start, size)
