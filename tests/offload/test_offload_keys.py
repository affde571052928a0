import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jembed
from jembed import BackendType, Keys, Offload

BIG = [2**40 + 1, -(2**63), 2**63 - 1]


def test_backend_types():
    assert {b.name: b.value for b in BackendType} == {"SSD": 0, "PS": 1, "DRAM": 2, "DRAM_SSD": 3}
    assert BackendType.from_str("Dram_SSD") is Offload("dram_ssd").backend is BackendType.DRAM_SSD
    with pytest.raises(ValueError, match=r"'disk'.*'ssd', 'ps', 'dram', 'dram_ssd'"):
        BackendType.from_str("disk")


@pytest.mark.parametrize(
    ("backend", "options", "message"),
    [
        (2, {}, "no backend 2"),
        ("dram", {"path": "x"}, "path is for SSD and DRAM_SSD"),
        ("ssd", {"dram_bytes": 1}, "dram_bytes is for DRAM_SSD"),
        ("ps", {}, "needs a url"),
        ("dram", {"cache_rows": 0}, "cache_rows is 0"),
        ("dram", {"cache_rows": 0.1}, "must be an integer"),
        ("dram", {"admit_after": 0}, "admit_after is 0"),
        ("dram", {"policy": "fifo"}, "'lru', 'lfu'"),
    ],
)
def test_options_that_cannot_work_are_refused(backend, options, message):
    with pytest.raises(ValueError, match=message):
        Offload(backend, **options)


def test_every_constructor_keeps_64_bits():
    pa = pytest.importorskip("pyarrow")
    lists, weights = [BIG[:2], [], BIG[2:]], [[1.0, 2.0], [], [3.0]]
    padded = [BIG[:2], [-1, -1], [-1, BIG[2]]]
    for keys in (
        Keys([*BIG, 0, 0, 0], [0, 2, 2, 3], [1, 2, 3, 0, 0, 0]),
        Keys.from_lists(lists, weights, capacity=6),
        Keys.from_lengths(np.array(BIG), [2, 0, 1], [1, 2, 3], 6),
        Keys.from_padded(padded, weights=[[1, 2], [9, 9], [9, 3]]),
        Keys.from_arrow(pa.array(lists), 6, weights=pa.array(weights)),
        Keys.from_lists(lists, weights).round_capacity().with_capacity(6),
    ):
        assert keys.keys.tolist() == [*BIG, 0, 0, 0]
        assert keys.offsets.tolist() == [0, 2, 2, 3]
        assert keys.weights.tolist() == [1, 2, 3, 0, 0, 0]


def test_unsigned_keys_are_their_bits():
    assert Keys(np.uint64([2**64 - 1, 2**63])).keys.tolist() == [-1, -(2**63)]
    assert Keys([[2**64 - 2, -5, 2**53 + 1]]).keys.tolist() == [[-2, -5, 2**53 + 1]]
    assert Keys.from_lists([np.uint64([2**64 - 2]), np.int8([-5])]).keys.tolist() == [-2, -5]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Keys([1.0]), "must be integers"),
        (lambda: Keys(["a"]), "hash_ids"),
        (lambda: Keys([2**64]), "does not fit in 64 bits"),
        (lambda: Keys([1], weights=[1.0]), "weights need offsets"),
        (lambda: Keys.from_lists([[1, 2]], capacity=1), "capacity is 1"),
        (lambda: jax.jit(Keys)(1), "before jit"),
        (lambda: jax.jit(lambda batch: 0)({"user": Keys([1])}), "jembed.prefetch"),
        (lambda: nnx.jit(lambda batch: 0)({"user": Keys([1])}), "jembed.prefetch"),
        (lambda: jembed.embedding(jnp.eye(2), Keys([1])), "jembed.prefetch"),
        (lambda: jembed.Bags([2**32 + 1], [0, 1]), "jembed.Keys"),
    ],
)
def test_bad_keys_are_refused(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()
