"""The Pallas kernels against float64 NumPy.

They run on the GPU or in its simulation, which checks bounds and races, or else interpreted.
"""

import dataclasses
import functools
import sys
import warnings

import gpu_rules
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend.core import Primitive
from jax.interpreters import mlir
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P
from quantized_rows import random_quantized_rows

import jembed
from jembed import pallas_kernels
from jembed._core._kernel_types import ASSIGN, NO_ROW, Codec, Entries, IdPolicy, RowRule, Window
from jembed._core._mapped_table import with_empty_cache
from jembed._ids._bad_ids import fault_records
from jembed._kernels import _xla_kernels
from jembed.pallas_kernels import (
    PallasKernels,
    _join,
    _locate,
    _tiling,
    unsupported_reason,
)

F32, BF16, F16 = map(np.dtype, (jnp.float32, jnp.bfloat16, jnp.float16))
WIDTHS = (1, 3, 16, 64, 67, 100, 128, 1024, 4100)
KERNELS = pallas_kernels.kernels_for(jax.default_backend())
SCALARS = {name: np.float32(value) for name, value in gpu_rules.SCALARS.items()}


@pytest.fixture(autouse=True)
def strict_promotion():
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        yield


@pytest.fixture
def small_blocks(monkeypatch):
    """Chunks of 3 rows, so that a few dozen ids make several levels of partial results."""
    for kind, sizes in _tiling.BLOCK_SIZES.items():
        small = dataclasses.replace(sizes, chunk=3, max_rows_in_flight=2)
        monkeypatch.setitem(_tiling.BLOCK_SIZES, kind, small)
    monkeypatch.setattr(_tiling, "BUSY_THREADS", 1)
    monkeypatch.setattr(_locate, "_IDS_PER_SIGNPOST", 4)


def exact(array):
    return np.asarray(array).astype(np.float64)


def assert_close(actual, expected, dtype):
    assert actual.dtype == dtype
    tolerance = max(float(jnp.finfo(dtype).eps), 2e-5)
    np.testing.assert_allclose(exact(actual), expected, rtol=tolerance, atol=2e-5)


def random_rows(rng, num_rows, width, dtype):
    """Multiples of 1/8, so that long sums are exact and maxima have ties."""
    return (rng.integers(-16, 17, (num_rows, width)) / 8).astype(dtype)


def check_pool(kernels, width, dtype, out, reduction, lengths=(3, 0, 11, 1, 2), num_rows=9):
    rng = np.random.default_rng(width)
    table = random_rows(rng, num_rows, width, dtype)
    offsets = np.cumsum([0, *lengths], dtype=np.int32)
    ids = rng.integers(1, num_rows, offsets[-1] + 2, dtype=np.int32)
    weights = random_rows(rng, ids.size, 1, F32)[:, 0]
    ids[[0, 5, 6]] = -1, num_rows, 2**31 - 1
    table[0] = weights[[0, 5, 6, -1]] = np.nan
    present = (ids >= 0) & (ids < num_rows)
    rows = np.where(present[:, None], exact(table)[np.where(present, ids, 1)], 0)

    pool = functools.partial(
        kernels.pool, policy=IdPolicy(num_rows), reduction=reduction or "sum", dtype=out
    )
    if reduction is None:
        pooled = jax.jit(pool)(table, ids, None, None)
        assert_close(pooled.values, rows, out)
        np.testing.assert_array_equal(pooled.counts, present)
        return

    pooled = jax.jit(pool)(table, ids, offsets, weights)
    values, argmax = np.zeros((len(lengths), width)), np.full((len(lengths), width), -1)
    counts = []
    for bag, (start, length) in enumerate(zip(offsets, lengths, strict=False)):
        positions = start + np.flatnonzero(present[start : start + length])
        counts.append(positions.size)
        if positions.size:
            terms = rows[positions] * weights[positions, None]
            own = exact(weights[positions])
            divisor = {"mean": own.sum(), "sqrtn": np.sqrt(own @ own)}.get(reduction, 1)
            total = terms.max(axis=0) if reduction == "max" else terms.sum(axis=0)
            values[bag] = total / divisor if divisor else 0
            argmax[bag] = positions[terms.argmax(axis=0)]
    assert_close(pooled.values, values, out)
    np.testing.assert_array_equal(pooled.counts, counts)
    np.testing.assert_array_equal(pooled.argmax, argmax if reduction == "max" else None)


def random_entries(width, dtype, *, size=24, num_rows=9, with_argmax=False):
    """Entries with a hot target and some out of range, their rows and the dense gradient."""
    rng = np.random.default_rng(width)
    targets = rng.integers(2, num_rows, size, dtype=np.int32)
    targets[::2] = num_rows - 1
    sources = rng.integers(1, 5, size, dtype=np.int32)
    values, weights = random_rows(rng, 5, width, dtype), random_rows(rng, size, 1, F32)[:, 0]
    targets[[1, 3, 5, 7]] = NO_ROW, num_rows, 1, 1
    sources[[5, 7]] = -1, 5
    values[0] = weights[[1, 3, 5, 7]] = np.nan
    argmax = rng.integers(-1, size, values.shape, dtype=np.int32) if with_argmax else None

    kept = np.setdiff1d(np.arange(size), [1, 3, 5, 7])
    terms = exact(values)[sources[kept]] * weights[kept, None]
    if with_argmax:
        terms *= argmax[sources[kept]] == kept[:, None]
    dense = np.zeros((num_rows, width))
    np.add.at(dense, targets[kept], terms)
    return Entries(targets, sources, values, weights, argmax), np.unique(targets[kept]), dense


def check_coalesce(kernels, width, dtype, **options):
    entries, touched, dense = random_entries(width, dtype, **options)
    rows, sums = jax.jit(functools.partial(kernels.coalesce, num_rows=len(dense)))(entries)
    padding = min(entries.targets.size, len(dense)) - touched.size
    np.testing.assert_array_equal(rows, np.pad(touched, (0, padding), constant_values=NO_ROW))
    assert_close(sums, np.pad(dense[touched], ((0, padding), (0, 0))), F32)


def check_scatter(kernels, width, dtype, out, **options):
    entries, _, dense = random_entries(width, dtype, **options)
    scatter = functools.partial(kernels.scatter, num_rows=len(dense), dtype=out)
    assert_close(jax.jit(scatter)(entries), dense, out)


def check_update(kernels, width, dtype, step, **options):
    entries, touched, dense = random_entries(width, dtype, **options)
    rng = np.random.default_rng(0)
    window = Window(first_row=2, num_rows=len(dense))
    table = random_rows(rng, len(dense) + 3, width, dtype)
    slots = tuple(rng.random(dense.shape[:rank], F32) for rank in gpu_rules.SLOT_RANKS[step])
    update = functools.partial(kernels.update, rule=gpu_rules.as_row_rule(step), window=window)
    new_table, new_slots = jax.jit(update)(table, slots, entries, SCALARS, None)

    rows, state = step(
        np,
        exact(table)[window.first_row + touched],
        dense[touched],
        tuple(exact(slot)[touched].reshape(touched.size, -1) for slot in slots),
        gpu_rules.SCALARS,
        lambda x: x.mean(axis=1, keepdims=True),
    )
    for new, old, want in zip(
        (new_table, *new_slots), (table, *slots), (rows, *state), strict=True
    ):
        new, changed = np.asarray(new), touched + (window.first_row if old is table else 0)
        assert_close(new[changed].reshape(want.shape), want, old.dtype)
        np.testing.assert_array_equal(np.delete(new, changed, 0), np.delete(old, changed, 0))


@pytest.mark.parametrize(
    ("width", "dtype", "out", "reduction"),
    [(3, BF16, F32, "sqrtn"), (300, F32, F16, "max"), (300, F16, BF16, None)],
)
@pytest.mark.gpu
def test_pool_stays_in_bounds(small_blocks, width, dtype, out, reduction):
    check_pool(KERNELS, width, dtype, out, reduction, lengths=(3, 0, 10, 1))


def check_quantized_pool(kernels, codec, ids):
    packed, table = random_quantized_rows(3, codec.width, codec.bits, codec.is_float)
    pool = functools.partial(
        kernels.pool, policy=IdPolicy(3), reduction="sum", dtype=F32, codec=codec
    )
    pooled = jax.jit(pool)(packed, np.int32([3, *ids]), np.int32([0, 1, len(ids) + 1]), None)
    assert_close(pooled.values, [0 * table[0], table[ids].sum(axis=0)], F32)


@pytest.mark.parametrize("codec", [Codec(8, 3), Codec(4, 259), Codec(8, 35, True)], ids=str)
@pytest.mark.gpu
def test_quantized_rows_stay_in_bounds(small_blocks, codec):
    check_quantized_pool(KERNELS, codec, [2])


@pytest.mark.gpu
def test_coalesce_stays_in_bounds(small_blocks):
    check_coalesce(KERNELS, 3, F32, size=8, with_argmax=True)


@pytest.mark.gpu
def test_dots_stay_in_bounds():
    rng, rows, bags = (
        np.random.default_rng(0),
        np.int32([2, -1, 3, 0, 1]),
        np.int32([1, 0, 0, 2, 0]),
    )
    table, by_bag = random_rows(rng, 3, 300, BF16), random_rows(rng, 2, 300, F32)
    argmax = rng.integers(0, 5, by_bag.shape, np.int32)
    won = lambda at: (exact(table[rows[at]]) * by_bag[bags[at]]) @ (argmax[bags[at]] == at)
    assert_close(
        jax.jit(KERNELS.dots)(table, rows, by_bag, bags, argmax), [won(0), 0, 0, 0, won(4)], F32
    )


@pytest.mark.gpu
def test_scatter_stays_in_bounds():
    check_scatter(KERNELS, 300, F16, BF16, size=10)


@pytest.mark.parametrize(
    ("width", "step"), [(3, gpu_rules.rowwise_lamb), (300, gpu_rules.rowwise_adagrad)]
)
@pytest.mark.gpu
def test_update_stays_in_bounds(small_blocks, width, step):
    check_update(KERNELS, width, F32, step, size=8)


@pytest.mark.parametrize("width", [3, 300])
@pytest.mark.gpu
def test_the_cache_stays_in_bounds(small_blocks, width):
    """The second update has a hit, two misses that evict, and one that finds no victim."""
    expected = random_rows(np.random.default_rng(0), 8, width, F32) + 3
    table, ones = with_empty_cache(jnp.array(expected), 3), np.ones((1, width), F32)
    add = RowRule(lambda row, grad, slots, *_: (row + grad, slots))
    update = jax.jit(functools.partial(KERNELS.update, rule=add, window=Window(1, 7)))
    for targets in ([6, -1, 0, 2, 7], [3, 2, 5, 3, 1]):
        table, _ = update(
            table, (), Entries(np.int32(targets), np.zeros(5, np.int32), ones), {}, None
        )
        np.add.at(expected, [target + 1 for target in targets if 0 <= target < 7], 1)
    assert sorted(table.usage.row_of_slot.tolist()) == [2, 3, 4]

    assign = jax.jit(functools.partial(KERNELS.update, rule=ASSIGN, window=Window(0, 8)))
    table, _ = assign(
        table, (), Entries(np.int32([2, 8, 7]), np.zeros(3, np.int32), ones), {}, None
    )
    expected[[2, 7]] = 1
    pool = functools.partial(KERNELS.pool, policy=IdPolicy(8), reduction="sum", dtype=F32)
    rows = jax.jit(pool)(table, np.arange(9, dtype=np.int32), None, None).values
    np.testing.assert_array_equal(rows, np.pad(expected, ((0, 1), (0, 0))))


def warnings_of(function, *arguments):
    with warnings.catch_warnings(record=True, action="always") as caught:
        results = jax.block_until_ready(function(*arguments))
        jembed.flush_warnings()
    return results, [str(each.message) for each in caught]


@pytest.mark.gpu
def test_bad_offsets_stay_in_bounds(small_blocks):
    table, ids = np.float32([[1], [2], [4], [8]]), np.int32([0, 1, 2, 3])
    policy = IdPolicy(4, None, "warn")

    @jax.jit
    def look_up(offsets):
        pooled = KERNELS.pool(table, ids, offsets, None, policy=policy, reduction="sum", dtype=F32)
        return pooled.values, KERNELS.locate(ids, offsets, policy=policy)[0]

    for bad in (99, 2):
        (values, rows), texts = warnings_of(look_up, np.int32([0, 3, bad, 4]))
        np.testing.assert_array_equal(values, [[7], [0], [0]])
        np.testing.assert_array_equal(rows, [0, 1, 2, NO_ROW])
        assert texts and all(f"offsets[2] is {bad}" in text for text in texts)


@pytest.mark.parametrize("integers", [np.int32, np.int64])
def test_any_ids_and_offsets_give_what_xla_gives(small_blocks, request, integers):
    """One fault at a time, since a GPU may name any of several."""
    if integers == np.int64:
        request.getfixturevalue("x64")
    rng, policy = np.random.default_rng(0), IdPolicy(9, 4, "warn", "the test's table")
    table, limits = random_rows(rng, 9, 2, F32), np.iinfo(integers)

    @functools.partial(jax.jit, static_argnums=0)
    def look_up(kernels, ids, offsets):
        options = {"policy": policy, "reduction": "mean", "dtype": F32, "features": 2}
        rows, bags = kernels.locate(ids, offsets, policy=policy)
        pooled = kernels.pool(jnp.asarray(table), ids, offsets, None, **options)
        return pooled, rows, jnp.where(rows == NO_ROW, 0, bags)

    @jax.jit
    def report(ids, offsets):
        return KERNELS.write_records(fault_records(policy, ids, offsets))

    for turn in range(150):
        ids = rng.integers(0, 9, 40).astype(integers)
        offsets = np.r_[0, np.sort(rng.integers(0, 41, 8))].astype(integers)
        damaged = (ids, offsets, offsets)[turn % 3]
        bad = [-1, 0, 9, 20, 41, limits.min, limits.max, limits.max // 2 + 2]
        damaged[rng.integers(damaged.size)] = rng.choice(np.array(bad, integers))
        actual, texts = warnings_of(look_up, KERNELS, ids, offsets)
        expected, expected_texts = warnings_of(look_up, _xla_kernels, ids, offsets)
        jax.tree.map(functools.partial(np.testing.assert_allclose, rtol=1e-6), actual, expected)
        assert set(texts) == set(expected_texts)
        assert set(warnings_of(report, ids, offsets)[1]) == set(expected_texts)


def test_features_are_joined_as_xla_joins_them(small_blocks, monkeypatch):
    """In two launches, with one fault at a time."""
    monkeypatch.setattr(_join, "TASKS_PER_LAUNCH", 2)
    rng, first_rows = np.random.default_rng(0), (0, 9, 30)
    policies = [
        IdPolicy(9, 4, "warn", "a"),
        IdPolicy(9, None, "warn", "b"),
        IdPolicy(9, -1, "skip"),
    ]

    @functools.partial(jax.jit, static_argnums=0)
    def join(kernels, ids, offsets):
        return kernels.join(ids, offsets, policies=policies, first_rows=first_rows)

    for turn in range(60):
        ids = [rng.integers(0, 9, shape, np.int32) for shape in (5, (6, 2), (7, 1))]
        ends = [np.int32([0, *np.sort(rng.integers(0, n + 1, m))]) for n, m in ((5, 8), (7, 1))]
        damaged = (*ids, *ends)[turn % 5].reshape(-1)
        damaged[rng.integers(damaged.size)] = rng.choice([-1, 0, 9, 13, -(2**31), 2**31 - 1])
        (actual, texts), (expected, expected_texts) = (
            warnings_of(join, kernels, ids, [ends[0], None, ends[1]])
            for kernels in (KERNELS, _xla_kernels)
        )
        jax.tree.map(np.testing.assert_array_equal, actual, expected)
        assert set(texts) == set(expected_texts)


@pytest.mark.parametrize("kernels", [KERNELS, _xla_kernels], ids=["pallas", "xla"])
def test_rows_are_dealt_to_their_owners(kernels):
    owners, rows_each, size, rng = 3, 7, 4, np.random.default_rng(0)
    deal = jax.jit(
        functools.partial(kernels.deal, num_owners=owners, rows_each=rows_each, bucket_size=size)
    )
    for _ in range(40):
        rows = rng.choice(rng.integers(-2, 24, rng.integers(1, 30)), 25).astype(np.int32)
        dealt = jax.tree.map(np.asarray, deal(rows))
        slots = np.full(rows.size, NO_ROW)
        for owner in range(owners):
            places = np.unique(rows[rows // rows_each == owner]) % rows_each
            assert dealt.left_out[owner] == [*places[size:], rows_each][0]
            for slot, place in enumerate([*places, *[NO_ROW] * size][:size], owner * size):
                assert dealt.places[slot] == place
                slots[(rows == owner * rows_each + place) & (place != NO_ROW)] = slot
        np.testing.assert_array_equal(dealt.slots, slots)
        for slot, part in enumerate(np.split(dealt.order, dealt.offsets)[1:-1]):
            np.testing.assert_array_equal(part[slots[part] >= 0], np.flatnonzero(slots == slot))


def test_bags_of_one_size_need_no_offsets(small_blocks):
    table, ids = random_rows(np.random.default_rng(0), 9, 2, F32), np.arange(21, dtype=np.int32) % 9
    ids[16] = 9
    options = {"policy": IdPolicy(9, None, "warn"), "bag_size": 7}

    @jax.jit
    def look_up(ids, offsets):
        pooled = KERNELS.pool(table, ids, offsets, None, reduction="sum", dtype=F32, **options)
        return pooled.values, KERNELS.locate(ids, offsets, **options)[1]

    (values, bags), texts = warnings_of(look_up, ids, np.zeros(4, np.int32))
    assert_close(values, np.r_[table, [[0, 0]]][ids].reshape(3, 7, 2).sum(axis=1), F32)
    np.testing.assert_array_equal(bags, np.arange(21) // 7)
    assert texts and all("ids[16] (in bag 2) is 9" in text for text in texts)


@pytest.mark.parametrize("turn", range(len(WIDTHS)), ids=WIDTHS)
def test_every_width(turn):
    width, dtypes = WIDTHS[turn], (F32, BF16, F16)
    dtype, out = dtypes[turn % 3], dtypes[turn // 3]
    steps = list(gpu_rules.SLOT_RANKS)
    check_pool(KERNELS, width, dtype, out, ("sum", "max", None)[(turn + turn // 3) % 3])
    check_update(KERNELS, width, dtype, steps[(turn + 1) % len(steps)], with_argmax=turn % 2)


def test_segments_of_every_length(small_blocks):
    lengths = np.random.default_rng(0).permutation(30)
    check_pool(KERNELS, 2, F32, F32, "sum", lengths)
    check_pool(KERNELS, 2, F32, F32, "max", lengths, num_rows=50)
    check_pool(KERNELS, 2, F32, F32, "mean", lengths)


def test_runs_of_every_length(small_blocks):
    """Up to two chunks of the highest level. A run's bits do not depend on those before it."""
    rng = np.random.default_rng(0)
    lengths = np.r_[rng.permutation(30), 161, 162, 350, 350]
    targets = np.repeat(np.arange(lengths.size, dtype=np.int32), lengths)
    sources = np.concatenate([np.arange(length, dtype=np.int32) for length in lengths])
    values = rng.normal(size=(350, 8)).astype(F32)
    scatter = functools.partial(KERNELS.scatter, num_rows=lengths.size, dtype=F32)
    sums = jax.jit(scatter)(Entries(targets, sources, values))
    assert_close(sums, [exact(values[:length]).sum(axis=0) for length in lengths], F32)
    np.testing.assert_array_equal(sums[-1], sums[-2])


@pytest.mark.parametrize("num_rows", [2**16 - 1, 2**16])
def test_the_last_row_that_a_short_key_can_name(num_rows):
    targets = np.int32([num_rows - 1, num_rows, 0, 2**16 + 1, num_rows - 1])
    entries = Entries(targets, np.arange(5, dtype=np.int32), np.float32([[1], [2], [4], [8], [16]]))
    rows, sums = jax.jit(functools.partial(KERNELS.coalesce, num_rows=num_rows))(entries)
    np.testing.assert_array_equal(rows, [0, num_rows - 1, *[NO_ROW] * 3])
    np.testing.assert_array_equal(sums[:, 0], [4, 17, 0, 0, 0])


def test_hot_id():
    check_scatter(KERNELS, 4, BF16, F32, size=2 * 40_960)


def test_a_sum_does_not_depend_on_its_place_in_the_batch(small_blocks):
    table = np.random.default_rng(0).normal(size=(40, 8)).astype(F32)
    ids = np.tile(np.arange(41, dtype=np.int32), 3)
    pool = functools.partial(KERNELS.pool, policy=IdPolicy(40), reduction="sum", dtype=F32)
    sums = jax.jit(pool)(table, ids, np.int32([0, 41, 82, 123]), None).values
    np.testing.assert_array_equal(sums, np.tile(sums[0], (3, 1)))


def test_max_takes_the_first_nan_and_keeps_minus_infinity():
    table = np.float32([[1, -np.inf], [np.nan, -np.inf], [2, -np.inf]])
    pool = functools.partial(KERNELS.pool, policy=IdPolicy(3), reduction="max", dtype=F32)
    pooled = jax.jit(pool)(table, np.int32([-1, 0, 1, 2, 1]), np.int32([0, 5]), None)
    np.testing.assert_array_equal(pooled.values, [[np.nan, -np.inf]])
    np.testing.assert_array_equal(pooled.argmax, [[2, 1]])


@pytest.mark.parametrize(("width", "dtype"), [(67, BF16), (600, F16)])
def test_stochastic_rounding_draws_the_same_bits_as_xla(width, dtype):
    entries, _, dense = random_entries(width, F32)
    table = random_rows(np.random.default_rng(0), len(dense) + 1, width, dtype)
    # Exact in float32, so that a fused multiply-add changes nothing.
    rule = RowRule(lambda row, grad, *_: (row - grad * 2.0**-11, ()))

    def run(kernels, seed):
        update = functools.partial(kernels.update, rule=rule, window=Window(1, len(dense)))
        return exact(jax.jit(update)(table, (), entries, {}, seed)[0])

    rounded = run(KERNELS, np.uint32(7))
    np.testing.assert_array_equal(rounded, run(_xla_kernels, np.uint32(7)))
    assert (rounded != run(_xla_kernels, None)).any()


def test_x64(small_blocks):
    with jax.enable_x64(True):
        check_pool(KERNELS, 300, F32, F32, "max")
        check_update(KERNELS, 300, BF16, gpu_rules.rowwise_lamb, size=8)


def test_in_a_lowering_rule_under_scan_and_shard_map():
    def step(table, ids):
        policy, offsets = IdPolicy(4), jnp.int32([0, 2])
        values = KERNELS.pool(table, ids, offsets, None, policy=policy, reduction="sum", dtype=F32)[
            0
        ]
        entries = Entries(ids, jnp.zeros(2, np.int32), values)
        rule = gpu_rules.as_row_rule(gpu_rules.sgd)
        return KERNELS.update(table, (), entries, SCALARS, None, rule=rule, window=Window(0, 4))[0]

    step_p = Primitive("step")
    step_p.def_abstract_eval(lambda table, ids: table)
    mlir.register_lowering(step_p, mlir.lower_fun(step, multiple_results=False))
    devices = jax.devices()[:2]

    @jax.jit
    @jax.shard_map(mesh=Mesh(devices, "x"), in_specs=(P("x"), P()), out_specs=P("x"))
    def train(table, batches):
        return jax.lax.scan(lambda table, ids: (step_p.bind(table, ids), None), table, batches)[0]

    table = np.tile(np.float32([[1], [2], [4], [8]]), (len(devices), 1))
    trained = train(table, np.int32([[0, 1], [2, 3]]))
    np.testing.assert_array_equal(trained[:, 0], [0.25, 1.25, 1, 5] * len(devices))


def test_gpu_kernels_trace_on_a_table_that_varies_over_a_mesh():
    if reason := unsupported_reason(None, None):
        pytest.skip(reason)
    entries, _, dense = random_entries(4, F32)
    rule, window = gpu_rules.as_row_rule(gpu_rules.sgd), Window(0, len(dense))

    @jax.shard_map(mesh=Mesh(jax.devices()[:1], "x"), in_specs=P("x"), out_specs=P("x"))
    def update(table):
        arguments = jax.tree.map(jnp.asarray, (entries, SCALARS))
        return PallasKernels(False).update(table, (), *arguments, None, rule=rule, window=window)[0]

    assert "jembed_update" in str(jax.make_jaxpr(update)(dense.astype(F32)))


def test_unsupported_reason(monkeypatch):
    monkeypatch.setattr(jax, "__version_info__", (0, 11, 2))
    assert unsupported_reason("NVIDIA H100", "9.0") is None
    assert unsupported_reason("NVIDIA B200", "10.0") is None
    assert unsupported_reason(None, None) is None
    assert "Tesla T4 has 7.5" in unsupported_reason("Tesla T4", "7.5")
    assert "NVIDIA GPU" in unsupported_reason("AMD Instinct MI300X", "gfx942")
    monkeypatch.setattr(jax, "__version_info__", (0, 10, 2))
    assert "jax 0.11.2" in unsupported_reason("NVIDIA H100", "9.0")
    assert ("Python 3.12" in unsupported_reason(None, None)) == (sys.version_info < (3, 12))


@pytest.mark.gpu
@pytest.mark.large
@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
@pytest.mark.parametrize("width", [1, 16, 67, 128, 1024])
def test_large_batches(width, dtype):
    lengths = [5000, *np.random.default_rng(0).integers(0, 40, 500)]
    for reduction in ("sum", "max", "sqrtn", None):
        check_pool(KERNELS, width, dtype, F32, reduction, lengths, num_rows=5000)
    check_coalesce(KERNELS, width, dtype, size=20_000, num_rows=5000)
    check_update(KERNELS, width, dtype, gpu_rules.rowwise_lamb, size=20_000, num_rows=5000)


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["int8", "int4", "float8"])
@pytest.mark.parametrize("width", [1, 30, 67, 100, 128, 1024])
def test_quantized_rows_of_every_alignment(width, precision):
    check_quantized_pool(KERNELS, Codec.of(precision, width), [2, 0, 1] * 23)


@pytest.mark.gpu
@pytest.mark.skipif(jax.default_backend() == "cpu", reason="the simulator would copy the table")
def test_rows_past_element_2_to_the_31():
    num_rows = 2**24 + 8
    ids = np.int32([num_rows - 1, 3])
    entries = Entries(ids, np.int32([0, 1]), np.float32([[4] * 128, [8] * 128]))
    rule = gpu_rules.as_row_rule(gpu_rules.sgd)
    update = functools.partial(KERNELS.update, rule=rule, window=Window(0, num_rows))
    table = jnp.zeros((num_rows, 128), BF16)
    table, _ = jax.jit(update, donate_argnums=0)(table, (), entries, SCALARS, None)
    pool = functools.partial(KERNELS.pool, policy=IdPolicy(num_rows), reduction="sum", dtype=F32)
    expected = [[-1] * 128, [-2] * 128]
    np.testing.assert_array_equal(exact(table[ids]), expected)
    np.testing.assert_array_equal(jax.jit(pool)(table, ids, None, None).values, expected)
