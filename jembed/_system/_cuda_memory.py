"""Lets the kernels on NVIDIA GPUs read and write the host's memory, at the host's addresses."""

import contextlib
import ctypes
import functools
from collections.abc import Iterator
from typing import Any

import jax

_PORTABLE_AND_MAPPED = 0b11


class CudaError(RuntimeError):
    """The driver is missing, or has refused a call."""


@functools.cache
def _driver() -> ctypes.CDLL:
    try:
        return ctypes.CDLL("libcuda.so.1")
    except OSError as error:
        raise CudaError(f"NVIDIA's driver could not be loaded ({error})") from None


def _call(name: str, *arguments: Any) -> None:
    if status := _driver()[name](*arguments):
        text = ctypes.c_char_p()
        _driver().cuGetErrorName(status, ctypes.byref(text))
        raise CudaError(f"{name} failed with {text.value.decode() if text.value else status}")


@functools.cache
def _contexts() -> list[ctypes.c_void_p]:
    """The primary context of each of this process's GPUs, which is the one that XLA uses."""
    _call("cuInit", 0)
    contexts = []
    for gpu in jax.local_devices(backend="cuda"):
        device, context = ctypes.c_int(), ctypes.c_void_p()
        _call("cuDeviceGet", ctypes.byref(device), gpu.local_hardware_id)
        _call("cuDevicePrimaryCtxRetain", ctypes.byref(context), device)
        contexts.append(context)
    return contexts


@contextlib.contextmanager
def _current(context: ctypes.c_void_p) -> Iterator[None]:
    _call("cuCtxPushCurrent_v2", context)
    try:
        yield
    finally:
        _call("cuCtxPopCurrent_v2", ctypes.byref(ctypes.c_void_p()))


def pin(address: int, size: int) -> None:
    """Locks the pages, and checks that every GPU finds them at `address`."""
    start = ctypes.c_void_p(address)
    with _current(_contexts()[0]):
        _call("cuMemHostRegister_v2", start, ctypes.c_size_t(size), _PORTABLE_AND_MAPPED)
    try:
        for context in _contexts():
            on_gpu = ctypes.c_uint64()
            with _current(context):
                _call("cuMemHostGetDevicePointer_v2", ctypes.byref(on_gpu), start, 0)
            if on_gpu.value != address:
                raise CudaError("the GPU cannot use the host's addresses")
    except CudaError:
        with _current(_contexts()[0]):
            _call("cuMemHostUnregister", start)
        raise
