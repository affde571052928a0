"""Public calls on a GPU, or on its PTX, against float64 NumPy."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gpu_checks import (
    DTYPES,
    MODES,
    PADDING,
    SETTINGS,
    WIDTHS,
    assert_close,
    cases,
    check_step,
    gradients,
    hard_bags,
    warned,
)
from numpy.testing import assert_array_equal
from quantized_rows import random_quantized_rows

import jembed
from jembed import Bags

import reference
from support import f64, normal

pytestmark = [pytest.mark.gpu, pytest.mark.standard_promotion]
RULES = list(SETTINGS)
SHAPES = list(itertools.product(WIDTHS, DTYPES[:2]))


@cases(
    "width dtype mode weighted rule",
    [
        *(
            (*shape, MODES[(i + i // 6) % 3], i % 4 in (1, 2), RULES[(i + i // 3) % 3])
            for i, shape in enumerate(SHAPES)
        ),
        (30, "float16", "sqrtn", True, "lamb"),
    ],
    [
        *(
            (*shape, *others, RULES[(i + i // 6) % 3])
            for i, (shape, *others) in enumerate(itertools.product(SHAPES, MODES, [False, True]))
        ),
        *(
            (width, DTYPES[(i + i // 3) % 3], "sqrtn" if i % 2 else "sum", i % 4 == 1, rule)
            for i, (rule, width) in enumerate(itertools.product(RULES, [6, 100, 600]))
        ),
    ],
)
def test_steps(width, dtype, mode, weighted, rule):
    check_step(width, dtype, mode, weighted, rule)


@cases(
    "width dtype mode weighted rule rows size longest",
    [(64, "float32", "sum", False, "rowwise_adagrad", 70_000, 66_000, 17_000)],
    [
        (128, "bfloat16", "max", True, "adam", 70_000, 66_000, 17_000),
        (16, "float32", "mean", False, "adam", 65_535, 140_000, 40_000),
    ],
)
def test_steps_on_large_batches(width, dtype, mode, weighted, rule, rows, size, longest):
    """From 65,536 rows the keys have 32 bits, and from as many ids a team's window is whole."""
    check_step(width, dtype, mode, weighted, rule, rows, size, longest)


@cases(
    "width dtype mode weighted",
    [(96, "float32", "mean", False), (7, "bfloat16", "sqrtn", True)],
    [
        (*shape, mode, (i % 4 in (1, 2)) == (mode == "mean"))
        for i, shape in enumerate(SHAPES)
        for mode in ("mean", "sqrtn")
    ],
)
def test_lookups(width, dtype, mode, weighted):
    """Without a gradient, the kernel itself divides a mean."""
    table, bags = normal(900, width, dtype=jnp.dtype(dtype)), hard_bags(0, 900, 3000, weighted)
    if weighted:  # Their squares do not fit in float32.
        scales = 10.0 ** (np.searchsorted(bags.offsets, np.arange(3000), "right") % 3 * 25 - 25)
        bags = Bags(bags.ids, bags.offsets, (bags.weights * scales).astype(np.float32))
    pool = functools.partial(jembed.embedding_bag, mode=mode, padding_id=PADDING)
    pooled, _ = warned(jax.jit(pool), table, bags)
    assert_close(pooled, reference.embedding_bag(table, bags, mode, PADDING), "the lookup")


@cases(
    "width dtype mode",
    [(96, "float32", "sum")],
    itertools.product([7, 260], DTYPES[:2], ["mean", "max"]),
)
def test_dense_and_coalesced_gradients(width, dtype, mode):
    table, bags = (
        normal(900, width, dtype=jnp.dtype(dtype)),
        hard_bags(0, 900, 3000, weighted=False),
    )
    cotangent = normal(bags.num_bags, width, dtype=jnp.dtype(dtype))

    def loss(table, bags):
        return (jembed.embedding_bag(table, bags, mode=mode, padding_id=PADDING) * cotangent).sum()

    both = jax.jit(lambda *own: (jax.grad(loss)(*own), jembed.grad(loss)(*own).coalesce()))
    (dense, sparse), _ = warned(both, table, bags)
    expected, _, touched = gradients(f64(table), bags, mode, cotangent)
    assert_close(dense, expected, "the dense gradient")
    assert_array_equal(sparse.ids[: touched.size], touched)
    assert_close(sparse.rows[: touched.size], expected[touched], "the sparse gradient")


@cases("dtype out", [("float32", "bfloat16")], itertools.permutations(DTYPES, 2))
def test_conversions(dtype, out):
    """Every 16-bit pattern, or float32s that include ties, subnormals and NaNs."""
    table = np.arange(2**16, dtype=np.uint16)
    if dtype == "float32":
        low = np.random.default_rng(0).choice([0, 1, 0x1000, 0x7FFF, 0x8000, 0x8001], 2**16)
        table = (table.astype(np.uint32) << 16) + low.astype(np.uint32)
    table = table.view(jnp.dtype(dtype)).reshape(-1, 64)
    rows = jax.jit(functools.partial(jembed.embedding, dtype=out))(table, np.arange(len(table)))
    with np.errstate(all="ignore"):
        assert_array_equal(f64(rows), f64(table.astype(np.float32).astype(jnp.dtype(out))))


@pytest.mark.parametrize("mode", MODES)
def test_infinities_and_nans(mode):
    table, bags = normal(900, 7), hard_bags(0, 900, 3000, weighted=False)
    table[20:50:3, 1] = table[PADDING] = np.nan
    table[50:90:3, 2], table[:, 3] = np.inf, -np.inf
    options = {"mode": mode, "padding_id": PADDING, "out_of_range": "skip"}
    pooled = jax.jit(functools.partial(jembed.embedding_bag, **options))(table, bags)
    expected = reference.embedding_bag(table, bags, mode, PADDING)
    np.testing.assert_allclose(pooled, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.large
def test_the_longest_runs():
    """One id has more than 2 * 32**4 entries, which takes the last level of partial sums."""
    ids = np.repeat(np.int32([0, 1, 2]), [1000, 2**21 + 33_333, 7])
    rows = (np.arange(ids.size) % 5).astype(np.float32)[:, None]
    sums = jax.jit(jembed.index_add)(np.zeros((3, 1), np.float32), ids, rows)
    assert_array_equal(sums[:, 0], np.bincount(ids, rows[:, 0]))


@cases(
    "codes width mode weighted",
    [
        ("int8", 96, "sum", False),
        ("int4", 7, "mean", True),
        ("int8", 100, "sqrtn", True),
        ("int4", 128, "max", False),
        ("float8", 260, "sum", True),
    ],
    [
        (*each, MODES[(i + i // 3) % 3], i % 2 == 0)
        for i, each in enumerate(
            itertools.product(["int8", "int4", "float8"], [*WIDTHS, 2, 24, 30, 100, 256, 259, 1024])
        )
    ],
)
def test_quantized_rows(codes, width, mode, weighted):
    bits, is_float = int(codes[-1]), codes == "float8"
    packed, rows = random_quantized_rows(900, width, bits, is_float)
    table = jembed.QuantizedTable(packed, bits, width, is_float=is_float)
    bags = hard_bags(0, 900, 3000, weighted)
    pool = functools.partial(jembed.embedding_bag, mode=mode, padding_id=PADDING)
    pooled, _ = warned(jax.jit(pool), table, bags)
    assert_close(pooled, reference.embedding_bag(rows, bags, mode, PADDING), "the lookup")
    assert_close(jax.jit(jembed.embedding)(table, np.arange(900)), rows, "the rows")
