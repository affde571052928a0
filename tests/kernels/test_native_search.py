"""The fused search in each build, at sizes that reach all its paths and the threads."""

import functools

import jax
import numpy as np
import pytest
from quantized_rows import decode_rows, random_quantized_rows
from test_codecs import before_a_forbidden_page
from test_native_kernels import instruction_set  # noqa: F401

import jembed
from jembed import cpu_kernels
from jembed._core._kernel_types import Codec, Window

import reference
from support import DTYPES, assert_equal, f64, normal, on_cpu_only

pytestmark = [on_cpu_only, pytest.mark.usefixtures("instruction_set")]
CODECS = [(8, False), (4, False), (8, True)]


@functools.partial(jax.jit, static_argnums=(2, 3, 4))
def best_rows(table, queries, k, window, codec=None, bias=None, is_present=None, excluded=None):
    return cpu_kernels.best_rows(
        table, queries, bias, is_present, excluded, k=k, window=window, padding_id=None, codec=codec
    )


def whole_numbers(*shape):
    """Their products are exact, and many are equal."""
    return np.random.default_rng(shape).integers(-2, 3, shape).astype(np.float32)


def assert_are_the_best(found, queries, table, slack=1e-5):
    """A row may take the place of another that it ties with, to within float32's rounding."""
    scores = f64(queries) @ table.T
    errors = slack * (abs(f64(queries)) @ abs(table).T).max(axis=1, keepdims=True)
    assert (np.diff(found) > 0).all() and found.min() >= 0
    worst = np.sort(scores)[:, -found.shape[1], None]
    assert (np.take_along_axis(scores, np.asarray(found), 1) >= worst - errors).all()


@pytest.mark.parametrize("dtype", DTYPES)
def test_search_for_any_width_and_number_of_queries(dtype):
    for width, count in [(1, 1), (7, 4), (33, 3), (5, 5), (16, 17), (100, 40), (19, 64), (3, 150)]:
        table, queries = whole_numbers(64, width), whole_numbers(count, width)
        stored = before_a_forbidden_page(table.astype(dtype))
        expected = reference.top_k(queries, table[3:], 7)[1]
        assert_equal(best_rows(stored, queries, 7, Window(3, 61)), np.sort(expected))


@pytest.mark.parametrize(("bits", "is_float"), CODECS)
def test_search_in_quantized_rows(bits, is_float):
    for width, count in [(1, 2), (17, 1), (32, 1), (33, 4), (96, 3), (259, 1), (25, 5), (96, 70)]:
        packed, table = random_quantized_rows(512, width, bits, is_float)
        queries, codec = normal(count, width), Codec(bits, width, is_float)
        found = best_rows(before_a_forbidden_page(packed), queries, 9, Window(0, 512), codec)
        assert_are_the_best(found, queries, table)


@pytest.mark.parametrize("size", [1e-30, 1e-12, 1, 1e15, 1e25])
@pytest.mark.parametrize("sign", [1, -1])
def test_search_in_int8_rows_that_differ_only_where_the_query_is_small(size, sign):
    """Rounded to 16 bits, the query's small columns are all zero."""
    packed, _ = random_quantized_rows(2000, 48, 8)
    packed[:, 0], packed[:, -8:] = 200, np.float32([sign, -sign]).view(np.uint8)
    queries = (size * np.c_[[1, -1], 2e-5 * abs(normal(2, 47))]).astype(np.float32)
    found = best_rows(packed, queries, 5, Window(0, 2000), Codec(8, 48, False))
    assert_are_the_best(found, queries, decode_rows(packed, 48, 8), slack=2e-6)


@pytest.mark.parametrize("count", [2, 20, 130])
def test_search_across_threads_gives_ties_to_the_first_rows(count):
    rng, size = np.random.default_rng(0), 9001
    table, queries, bias = whole_numbers(size, 64), whole_numbers(count, 64), whole_numbers(size)
    queries[0], queries[1, 3:] = 0, 0
    table[::50, 2], bias[1::50], is_present = np.nan, -np.inf, rng.random(size) < 0.9
    biased = np.c_[queries, np.ones(count)], np.c_[table, np.where(is_present, bias, -np.inf)]
    seen = reference.top_k(*biased, 12)[1][:, ::2]
    owners = np.r_[np.arange(count).repeat(6), -1, count, 2**31 - 1, 0, 0]
    excluded = np.int32(owners), np.int32(np.r_[seen.ravel(), 0, 1, 2, -(2**31), 2**31 - 1])
    found = best_rows(table, queries, 30, Window(0, size), None, bias, is_present, excluded)
    assert_equal(found, np.sort(reference.top_k(*biased, 30, seen)[1]))


def test_search_is_the_default_and_a_row_has_one_score_for_any_number_of_queries():
    table, queries = normal(500, 40), normal(9, 40)
    find = jax.jit(lambda queries, table: jembed.top_k(queries, table, 4))
    assert "jembed_best_rows" in find.lower(queries, table).as_text()
    for together, alone in zip(find(queries, table), find(queries[:1], table), strict=True):
        assert_equal(together[:1], alone)
