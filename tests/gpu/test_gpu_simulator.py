"""The simulator itself: what it must catch, and what only it can reach."""

import dataclasses
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gpu_checks import check_step, warned
from numpy.testing import assert_array_equal

import jembed
from jembed import optim
from tests.gpu.simulator.machine import Buffer, garbage

from support import f64

pytestmark = pytest.mark.gpu

DAMAGE = [
    ("jembed_pool_sum", r"add(\.rn)?\.f32", "max.f32", "the lookup: .* are wrong"),
    ("jembed_long_runs", r"(@%p\d+ )?st\.global[^;]*;", "", "step 1: .* are wrong"),
    ("jembed_pool_sum", r"(ld\.global\.v4.*)\+0\]", r"\1+4]", "misaligned"),
    ("jembed_pool_sum", r"@%p\d+ (ld\.global\.v4)", r"\1", "out of bounds"),
    ("jembed_update", r"bar\.warp\.sync.*", "", "race with"),
    (
        "jembed_update",
        r"@(%p\d+) st\.global\.b32",
        r"@\1 bar.sync 0; bar.warp.sync -1; \g<0>",
        "deadlock",
    ),
    ("jembed_update", r"(bfly.*), 2, 31,", r"\1, 4, 31,", "absent lane"),
    ("jembed_update", r"sqrt\.approx", "sin.approx", "unknown instruction"),
]


@pytest.mark.parametrize(
    ("name", "pattern", "replacement", "complaint"), DAMAGE, ids=[each[3] for each in DAMAGE]
)
def test_a_damaged_kernel_is_caught(simulator, monkeypatch, name, pattern, replacement, complaint):
    def edit(kernel):
        if kernel.name != name:
            return kernel
        ptx, count = re.subn(pattern, replacement, kernel.ptx)
        assert count, "the kernel has no such instruction"
        return dataclasses.replace(kernel, ptx=ptx)

    monkeypatch.setattr(simulator, "edit", edit)
    with pytest.raises(Exception, match=complaint):
        check_step(16, "float32", "sum", False, "rowwise_adagrad")
    warned(lambda: None)  # The step's warnings must not reach the next test.


def test_far_rows(simulator):
    """Rows past byte 2**33 and element 2**32, in zeros of which only a few pages exist."""
    rule, table = optim.sgd(1.0), np.zeros((2**25 + 8, 128), jnp.bfloat16)
    ids = np.int32([3, 2**24 + 1, 2**25 + 7])

    def train(table, ids):
        grad = jembed.grad(lambda table: jembed.embedding(table, ids, out_of_range="skip").sum())
        table = rule.apply(table, rule.init(table), grad(table))[0]
        return table, jembed.embedding_bag(table, ids[:, None], out_of_range="skip")

    jax.jit(train, donate_argnums=0).lower(jax.ShapeDtypeStruct(table.shape, table.dtype), ids)
    update, pool = simulator.lowered[-2:]
    settings = np.float32([0, 1, 0, 0])  # l2, the learning rate, weight decay and the seed
    inputs = ids, np.arange(3, dtype=np.int32), np.ones((3, 128), jnp.bfloat16), settings
    update.run([*map(Buffer, inputs), Buffer(table, True)])
    assert_array_equal(f64(table[[*ids, 1, 7]]), np.repeat([[-1]] * 3 + [[0]] * 2, 128, 1))
    outputs = garbage((3, 128), table.dtype), garbage((3,), ids.dtype)
    pool.run([Buffer(table), Buffer(ids), *(Buffer(each, True) for each in outputs)])
    assert_array_equal(f64(outputs[0]), -1)
