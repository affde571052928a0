"""Calls the C++ lookup on NumPy arrays, without `jit` and without XLA."""

import ctypes
import functools
import math
from typing import Any

import jax.numpy as jnp
import numpy as np

from jembed._core._kernel_types import AVERAGES, Codec, IdPolicy, Reduction
from jembed._ids import _bad_ids
from jembed.cpu_kernels._library import load

# In the order of Dtype in loops/row_loops.h, and of Status in handlers/direct_lookup.cc.
_DTYPES = (np.dtype(np.float32), np.dtype(jnp.bfloat16), np.dtype(np.float16))
_CODECS = ("int8", "int4", "float8")
_DONE, _HAS_FAULT, _OUT_OF_MEMORY, _BAD_CALL = range(4)
_LINE_BYTES = 64
_SMALLEST_TO_ALIGN = 1 << 14


class _Binding(ctypes.Structure):
    _fields_ = (
        *[(name, ctypes.c_int64) for name in ("rows", "width", "padding_id", "pads", "is_pooled")],
        *[(name, ctypes.c_int32) for name in ("table_dtype", "out_dtype")],
    )


@functools.cache
def _function() -> Any:
    library: Any = load()
    names = "PyObject_GetBuffer", "PyBuffer_Release", "PyEval_SaveThread", "PyEval_RestoreThread"
    functions = (ctypes.cast(ctypes.pythonapi[name], ctypes.c_void_p) for name in names)
    library.jembed_set_python((ctypes.c_void_p * 5)(id(None), *functions))
    signature = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p, *[ctypes.py_object] * 7)
    return signature(("jembed_look_up", library))


def _number_of(stored: np.dtype | Codec) -> int:
    if isinstance(stored, Codec):
        return len(_DTYPES) + _CODECS.index(stored.precision)
    return _DTYPES.index(stored)


class DirectLookup:
    """`Kernels.pool` for one kind of table. A `reduction` of None copies a row for each id."""

    def __init__(
        self,
        stored: np.dtype | Codec,
        width: int,
        policy: IdPolicy,
        reduction: Reduction | None,
        dtype: np.dtype,
    ) -> None:
        self._width, self._policy, self._reduction, self._dtype = width, policy, reduction, dtype
        self._out_dtype = np.dtype(np.float32) if reduction in AVERAGES else dtype
        self._is_plain = reduction in (None, "sum")
        self._binding = _Binding(
            policy.num_rows, width, policy.padding_id or 0, policy.padding_id is not None,
            reduction is not None, _number_of(stored), _number_of(self._out_dtype),
        )  # fmt: skip
        self._address, self._call = ctypes.c_void_p(ctypes.addressof(self._binding)), _function()

    def __call__(
        self, table: Any, ids: np.ndarray, offsets: Any, weights: Any, layout: tuple[int, ...]
    ) -> np.ndarray:
        """[*layout, width], from contiguous arrays. An average takes no weights."""
        shape, counts, argmax = (*layout, self._width), None, None
        if ids.size < _SMALLEST_TO_ALIGN // self._width:
            out = np.empty(shape, self._out_dtype)
        else:
            out = _aligned(shape, self._out_dtype)
        if not self._is_plain:
            counts = np.empty((*layout, 1), np.int32)
            argmax = np.empty(shape, np.int32) if self._reduction == "max" else None
        if status := self._call(self._address, table, ids, offsets, weights, out, counts, argmax):
            self._report(status, ids, offsets)
        if counts is None or argmax is not None:
            return out
        totals = np.maximum(counts, 1).astype(np.float32)
        out /= totals if self._reduction == "mean" else np.sqrt(totals)
        return out.astype(self._dtype, copy=False)

    def _report(self, status: int, ids: np.ndarray, offsets: np.ndarray | None) -> None:
        if status == _OUT_OF_MEMORY:
            raise MemoryError("jembed's CPU kernels ran out of memory.")
        if status == _BAD_CALL:
            raise ValueError("a lookup takes under 2**31 ids, and a weight for each if any.")
        if self._policy.out_of_range != "skip":
            _bad_ids.report_first_fault(self._policy, ids.reshape(-1), offsets)


def _aligned(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """NumPy's own arrays start amid a cache line, so that every wide store would touch two."""
    room = np.empty(math.prod(shape) * dtype.itemsize + _LINE_BYTES, np.uint8)
    start = -ctypes.addressof(ctypes.c_char.from_buffer(room.data)) % _LINE_BYTES
    return np.ndarray(shape, dtype, room, start)
