"""Finds the shared library and hands its handlers to XLA."""

import atexit
import ctypes
import functools
import os
import sys
from typing import Any

import jax

from jembed._core._kernel_types import IdPolicy
from jembed._ids import _bad_ids
from jembed._system._libraries import find

_FILE_NAME = "libjembed_cpu.so"
_HANDLERS = (
    *("pool", "gather_each", "locate", "join", "sort", "exchange"),
    *("coalesce", "scatter", "update", "put", "dots"),
    *("best_rows", "random_bits"),
)

_FaultHook = ctypes.CFUNCTYPE(
    ctypes.c_bool,
    ctypes.POINTER(ctypes.c_int64),
    ctypes.c_int64,
    ctypes.c_char_p,
    ctypes.c_char_p,
    ctypes.c_void_p,
    ctypes.c_int64,
)


@_FaultHook
def _on_fault(
    fields: Any, num_rows: int, table_name: bytes, out_of_range: Any, message: int, size: int
) -> bool:
    unhook_at_exit()  # The program may have been traced in another process.
    fault = _bad_ids.Fault(*fields[: len(_bad_ids.Fault._fields)])
    try:
        _bad_ids.report(fault, IdPolicy(num_rows, None, out_of_range.decode(), table_name.decode()))
    except Exception as error:  # "error", or a warning that the user's filters made one
        text = f"{type(error).__name__}: {error}".encode()[: size - 1] + b"\0"
        ctypes.memmove(message, text, len(text))
        return True
    return False


def _thread_count() -> int:
    """As XLA counts its own."""
    if count := os.environ.get("PJRT_NPROC") or os.environ.get("NPROC"):
        return int(count)
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


@functools.cache
def load() -> ctypes.CDLL | str:
    """The library, ready for use, or else the reason why there is none."""
    path = find(_FILE_NAME)
    if path is None:
        return "jembed was installed without a C++ compiler; install GCC or Clang, then reinstall"
    try:
        library = ctypes.CDLL(str(path))
        # A handler that is refused while the backend starts takes the whole backend down.
        jax.devices("cpu")
        for name in (f"jembed_{handler}" for handler in _HANDLERS):
            jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(library[name]), platform="cpu")
    except (OSError, AttributeError, RuntimeError) as error:
        return f"{path} could not be loaded ({error}); reinstall jembed"
    library.jembed_instruction_set.restype = ctypes.c_char_p
    library.jembed_use_instruction_set.restype = ctypes.c_bool
    library.jembed_move_to_huge_pages.argtypes = (ctypes.c_void_p, ctypes.c_int64)
    library.jembed_set_thread_count(ctypes.c_int64(_thread_count()))
    library.jembed_set_fault_hook(_on_fault)
    return library


@functools.cache
def unhook_at_exit() -> None:
    """Called once there is a program that can report a bad id, and not before.

    A step that is still running must not call into an interpreter that is shutting down. It cannot
    tell by itself, since Python may start to do so while the step waits for the GIL.
    """
    if not isinstance(library := load(), str):
        atexit.register(library.jembed_set_fault_hook, None)
