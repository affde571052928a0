"""Quantized rows: their bytes, and the kernels that read them."""

import ctypes
import functools
import mmap

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from peers import peer
from quantized_rows import decode_rows, random_quantized_rows
from test_native_kernels import instruction_set  # noqa: F401

from jembed._core._codecs import decode, encode, holds
from jembed._core._kernel_types import Codec, IdPolicy
from jembed._kernels import _implementations
from jembed._primitives._update_primitives import set_rows

import reference
from support import assert_close, assert_equal, normal, on_cpu_only, random_bags, temporary_bytes

F32 = np.dtype(np.float32)
each_kind_of_code = pytest.mark.parametrize(
    ("bits", "is_float"), [(8, False), (4, False), (8, True)]
)


def pooling(implementation, codec, num_rows, reduction="sum", dtype=F32, padding_id=None):
    platform = _implementations.platform_of(jax.devices()[0])
    return functools.partial(
        _implementations.pick(implementation, platform, (), exporting=False).pool,
        policy=IdPolicy(num_rows, padding_id),
        reduction=reduction,
        dtype=np.dtype(dtype),
        codec=codec,
    )


@pytest.mark.parametrize(
    ("codec", "reduction", "dtype"),
    [
        (Codec(8, 67), "sum", jnp.float32),
        (Codec(4, 264), "sum", jnp.bfloat16),
        (Codec(8, 16), "max", jnp.float16),
        (Codec(4, 1), "max", jnp.float32),
        (Codec(8, 258), None, jnp.bfloat16),
        (Codec(4, 19), None, jnp.float32),
        (Codec(8, 67, True), "sum", jnp.float32),
        (Codec(8, 160, True), "max", jnp.bfloat16),
    ],
    ids=str,
)
def test_pool(implementation, codec, reduction, dtype):
    packed, table = random_quantized_rows(9, codec.width, codec.bits, codec.is_float)
    bags = random_bags(9, (3, 0, 1, 40, 4), weighted=True)
    bags.ids[:4] = 8, -1, 9, 4
    pool = jax.jit(pooling(implementation, codec, 9, reduction or "sum", dtype, padding_id=4))
    if reduction is None:
        is_row = (bags.ids >= 0) & (bags.ids < 9) & (bags.ids != 4)
        pooled = pool(packed, bags.ids, None, None)
        assert_close(pooled.values, table[bags.ids % 9] * is_row[:, None])
        assert_equal(pooled.counts, is_row)
    else:
        pooled = pool(packed, bags.ids, bags.offsets, bags.weights)
        assert_close(pooled.values, reference.embedding_bag(table, bags, reduction, 4))
        assert_equal(pooled.counts, [len(each) for each in reference.members(bags, 9, 4)])
    assert pooled.values.dtype == dtype


def before_a_forbidden_page(array):
    """A copy on the CPU, such that reading one byte past its end kills the process."""
    size = -(-array.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    pages = np.frombuffer(mmap.mmap(-1, size + mmap.PAGESIZE), np.uint8)
    guard = ctypes.c_void_p(pages.ctypes.data + size)
    assert ctypes.CDLL(None).mprotect(guard, ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
    copy = pages[size - array.nbytes : size].view(array.dtype).reshape(array.shape)
    copy[...] = array
    on_cpu = jax.device_put(copy, may_alias=True)
    assert on_cpu.unsafe_buffer_pointer() == copy.ctypes.data
    return on_cpu


@functools.cache
def every_native_path(codec):
    total, largest = (pooling("native", codec, 64, reduction) for reduction in ("sum", "max"))
    return jax.jit(
        lambda table, bags: [
            total(table, bags.ids, bags.offsets, bags.weights).values,
            largest(table, bags.ids, bags.offsets, bags.weights).values,
            total(table, bags.ids[:3], None, None).values,
        ]
    )


@on_cpu_only
@pytest.mark.usefixtures("instruction_set")
@each_kind_of_code
def test_native_widths_up_to_the_last_byte(bits, is_float):
    bags = random_bags(64, weighted=True)
    bags.ids[1] = 63
    for width in [1, 2, 4, 7, 8, 9, 16, 17, 25, 64, 100, 128, 129, 256, 259, 400]:
        packed, table = random_quantized_rows(64, width, bits, is_float)
        results = every_native_path(Codec(bits, width, is_float))(
            before_a_forbidden_page(packed), bags
        )
        assert_close(results[0], reference.embedding_bag(table, bags))
        assert_close(results[1], reference.embedding_bag(table, bags, "max"))
        assert_close(results[2], table[bags.ids[:3]])


@on_cpu_only
@pytest.mark.usefixtures("instruction_set")
@each_kind_of_code
@pytest.mark.parametrize("sizes", [(3, 0, 1, 70, 4, 200), (1,) * 200], ids=["ragged", "single"])
def test_native_widths_up_to_256_sum_alike_without_weights(bits, is_float, sizes):
    bags = random_bags(64, sizes, spare=0)
    bags.ids[:3], bags.ids[9] = (63, -1, 64), 2**31 - 1
    for width in [4, 8, 16, 32, 64, 128, 256] + [96] * is_float:
        packed, table = random_quantized_rows(64, width, bits, is_float)
        pool = jax.jit(pooling("native", Codec(bits, width, is_float), 64))
        arrays = before_a_forbidden_page(packed), bags.ids, bags.offsets
        plain, weighted = pool(*arrays, None), pool(*arrays, np.ones(bags.ids.size, np.float32))
        assert_close(plain.values, reference.embedding_bag(table, bags))
        assert_equal(plain.values, weighted.values)
        assert_equal(plain.counts, [len(each) for each in reference.members(bags, 64)])


@on_cpu_only
def test_a_long_bag_s_biases_do_not_swamp_its_sum():
    codec, ids = Codec(8, 16), np.random.default_rng(0).integers(0, 999, 100_000, np.int32)
    packed = jax.jit(encode, static_argnums=1)(normal(999, 16), codec)
    pooled = jax.jit(pooling("native", codec, 999))(packed, ids, np.int32([0, ids.size]), None)
    rows = decode_rows(np.asarray(packed), 16, 8)[ids]
    one_by_one = np.cumsum(rows, axis=0, dtype=np.float32)[-1]
    errors = [np.abs(sums - rows.sum(axis=0)).max() for sums in (pooled.values[0], one_by_one)]
    assert errors[0] <= errors[1]


def test_the_table_is_not_decoded_whole(implementation):
    codec, bags = Codec(8, 64), random_bags(9)
    table = jax.ShapeDtypeStruct((1 << 20, codec.row_bytes), np.uint8)
    pool = jax.jit(pooling(implementation, codec, 1 << 20))
    # Pallas's interpreter may copy its input.
    allowed = 2 * table.size if implementation == "pallas" else 1 << 20
    assert temporary_bytes(pool.lower(table, bags.ids, bags.offsets, None)) < allowed


def test_bytes_of_another_codec_are_refused(implementation):
    pool = pooling(implementation, Codec(8, 16), 2)
    with pytest.raises(ValueError, match=r"are uint8 \[\.\.\., 24\], but these are uint8"):
        jax.eval_shape(pool, np.zeros((2, 12), np.uint8), np.int32([0]), None, None)


@pytest.mark.parametrize("bits", [8, 4])
def test_odd_rows(bits):
    codec, rows = Codec(bits, 5), normal(9, 5)
    rows[1], rows[2] = 0.375, 0
    rows[3, 1], rows[4, 2], rows[5, 0], rows[6, :2] = np.nan, np.inf, -np.inf, (3e38, -3e38)
    rows[7, 0], rows[8, 0] = -7e4, 1e6
    packed, decoded, is_held = map(
        np.asarray,
        jax.jit(lambda x: (p := encode(x, codec), decode(p, codec), holds(x, codec)))(rows),
    )
    assert_equal(is_held, [1, 1, 1, 0, 0, 0, 0, bits == 8, bits == 8])
    assert np.isnan(decoded[~is_held]).all()
    assert_equal(decoded[1:3], rows[1:3])
    assert_close(decoded[:3], decode_rows(packed[:3], 5, bits))
    step = np.ptp(rows[is_held], axis=1, keepdims=True) / (2**bits - 1)
    assert (np.abs(decoded[is_held] - rows[is_held]) <= 0.51 * step).all()


def test_float8_codes_are_the_nearest_at_the_least_scale(fully_optimized):
    codec, rng = Codec(8, 70, True), np.random.default_rng(0)
    rows = normal(3000, 70) * np.float32(2.0 ** rng.integers(-12, 3, (3000, 70)))
    rows[:1000] *= np.float32(10 ** rng.uniform(-25, 30, (1000, 1)))
    rows[1000:2000] = rng.integers(-896, 897, (1000, 70)) / 2  # ties
    rows[2000:2100] = rows[1000:1100] * np.float32(1 + 2**-20)
    rows[0], rows[1, 40:] = 0, 448
    packed = np.asarray(jax.jit(encode, static_argnums=1)(rows, codec))
    largest = np.maximum.reduceat(np.abs(rows).astype(np.float64), [0, 32, 64], axis=1)
    exponents = np.ceil(np.log2(np.maximum(largest / 448, 2.0**-126)))
    scaled = np.float32(rows / np.repeat(2**exponents, 32, axis=1)[:, :70])
    assert_equal(packed[:, :70], scaled.astype(jnp.float8_e4m3fn).view(np.uint8))
    assert_equal(packed[:, 70:], np.c_[exponents + 127, np.zeros(3000)])


@pytest.mark.usefixtures("instruction_set")
def test_every_float8_code_at_any_scale(implementation):
    codec, codes = Codec(8, 256, True), np.arange(256, dtype=np.uint8)
    codes[[127, 255]] = 0
    exponents = np.uint8([[10, 60, 126, 127, 128, 200, 245, 246]])
    packed = np.hstack([np.vstack([codes, codes[::-1]]), np.repeat(exponents, 2, axis=0)])
    odd = np.ones((3, 256), np.float32)
    odd[:, 77] = np.nan, -np.inf, 3.1e38
    refused, is_held = jax.jit(lambda x: (encode(x, codec), holds(x, codec)))(odd)
    pool, each = jax.jit(pooling(implementation, codec, 5)), np.arange(6, dtype=np.int32)
    rows = np.asarray(pool(np.vstack([packed, refused]), each[:-1], each, None).values)
    assert_equal(rows[:2], decode_rows(packed, 256, 8, is_float=True))
    assert np.isnan(rows[2:]).all() and not is_held.any()


@on_cpu_only
@pytest.mark.parametrize(("bits", "name"), [(8, "byte"), (4, "4bit")])
def test_torch_has_the_same_bytes_and_sums(fully_optimized, bits, name):
    torch = peer("torch")
    codec, rng = Codec(bits, 36), np.random.default_rng(0)
    rows = normal(20_000, 36) * np.float32(10 ** rng.uniform(-10, 3, (20_000, 1)))
    rows[:9], rows[9] = normal(9, 36), 0
    rows[10:99], rows[100:999] = normal(89, 1), rows[100:999] + 1000 * normal(899, 1)
    rows[1000:2000] = rng.integers(0, 31, (1000, 36))  # ties
    theirs = getattr(torch.ops.quantized, f"embedding_bag_{name}_prepack")(torch.from_numpy(rows))
    assert_equal(jax.jit(encode, static_argnums=1)(rows, codec), theirs.numpy())

    bags = random_bags(9, weighted=True, spare=0)
    ids, offsets, weights = map(torch.from_numpy, (bags.ids, bags.offsets, bags.weights))
    expected = getattr(torch.ops.quantized, f"embedding_bag_{name}_rowwise_offsets")(
        theirs, ids, offsets, per_sample_weights=weights, include_last_offset=True
    )
    for implementation in ("native", "xla", "pallas"):
        pool = jax.jit(pooling(implementation, codec, 9))
        pooled = pool(theirs.numpy()[:9], bags.ids, bags.offsets, bags.weights)
        assert_close(pooled.values, expected.numpy())


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.float16, np.uint8])
def test_setting_rows_keeps_every_bit(implementation, dtype):
    bits = np.dtype(f"u{np.dtype(dtype).itemsize}")
    sign = 1 << (8 * bits.itemsize - 1)
    values = np.array([[sign, 1, sign + 1], [0, 2 * sign - 1, 3], [9, 9, 9]], bits)
    table = np.full((3, 3), 7, bits)
    result = set_rows(table.view(dtype), np.int32([2, 0, -1]), values.view(dtype), implementation)
    assert_equal(np.asarray(result).view(bits), [values[1], table[1], values[0]])
