"""PyTorch's fused rows and rows of float8 codes, stated in float64 NumPy."""

import ml_dtypes
import numpy as np


def decode_rows(packed, width, bits, is_float=False):
    columns = np.arange(width)
    if is_float:
        codes = packed[:, :width].view(ml_dtypes.float8_e4m3fn).astype(np.float64)
        return codes * 2.0 ** (packed[:, width + columns // 32] - 127.0)
    if bits == 8:
        codes, ends = packed[:, columns], packed[:, -8:].copy().view("<f4")
    else:
        codes = packed[:, columns // 2] >> 4 * (columns % 2) & 15
        ends = packed[:, -4:].copy().view("<f2")
    return ends[:, :1].astype(np.float64) * codes + ends[:, 1:]


def random_quantized_rows(num_rows, width, bits, is_float=False):
    """Random bytes, in which the spare half of a byte is not zero either, and their values."""
    rng = np.random.default_rng([width, bits])
    codes = rng.integers(0, 256, (num_rows, -(-width * bits // 8)), np.uint8)
    if is_float:
        codes[codes & 127 == 127] = 1  # Those are NaN.
        exponents = rng.integers(117, 121, (num_rows, -(-width // 128) * 4), np.uint8)
        packed = np.hstack([codes, exponents])
        return packed, decode_rows(packed, width, bits, is_float)
    ends = rng.uniform([0.5 / 2**bits, -1], [2 / 2**bits, 0], (num_rows, 2))
    packed = np.hstack([codes, ends.astype("<f4" if bits == 8 else "<f2").view(np.uint8)])
    return packed, decode_rows(packed, width, bits)
