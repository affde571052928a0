"""Every C++ handler in every build, on any ids, against XLA. `.ci/sanitize` runs this too."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from test_native_kernels import instruction_set  # noqa: F401

from jembed import cpu_kernels, optim
from jembed._core._kernel_types import ASSIGN, Entries, IdPolicy, Window
from jembed._kernels import _xla_kernels

from support import assert_close, normal, on_cpu_only

pytestmark = [on_cpu_only, pytest.mark.usefixtures("instruction_set")]

ROWS, IDS, BAGS = 7, 12, 4
POLICY = IdPolicy(ROWS, padding_id=2)
numbers = st.integers(-2, IDS + 2) | st.sampled_from([-(2**31), 2**31 - 1, 2**30])
ids = st.lists(numbers, min_size=IDS, max_size=IDS).map(np.int32)
good_offsets = st.lists(st.integers(0, IDS), min_size=BAGS, max_size=BAGS).map(
    lambda ends: [0, *sorted(ends)]
)
offsets = (good_offsets | st.lists(numbers, min_size=BAGS + 1, max_size=BAGS + 1)).map(np.int32)


@functools.cache
def every_operation(kernels):
    """Each array is an argument or a result, and so has an allocation of its own to overrun."""
    rule = optim.rowwise_adagrad(0.1)

    def run(table, sums, values, weights, ids, sources, offsets):
        pool = functools.partial(kernels.pool, table, ids, policy=POLICY, dtype=table.dtype)
        entries, window = Entries(ids, sources, values, weights), Window(1, ROWS - 1)
        scalars = jax.tree.map(jnp.float32, rule.scalars(jnp.int32(0)))
        distinct = Entries(ids[:1], jnp.zeros(1, np.int32), values[:1])
        return (
            pool(offsets, weights, reduction="sum"),
            pool(offsets, None, reduction="max"),
            pool(None, None, reduction="sum"),
            kernels.gather_each([table], [ids], policies=[IdPolicy(ROWS)]),
            kernels.locate(ids, offsets, policy=POLICY)[0],
            kernels.coalesce(entries, num_rows=ROWS),
            kernels.scatter(entries, num_rows=ROWS, dtype=table.dtype),
            kernels.update(
                table, (sums,), entries, scalars, None, rule=rule.formula, window=window
            ),
            kernels.update(table, (), distinct, {}, None, rule=ASSIGN, window=window),
        )

    return jax.jit(run)


@pytest.mark.parametrize(
    ("width", "dtype"), [(3, jnp.float16), (21, jnp.float32), (259, jnp.bfloat16)]
)
def test_any_ids_sources_and_offsets(width, dtype):
    table, values = normal(ROWS, width, dtype=dtype), normal(BAGS, width, dtype=dtype)
    arrays = jax.tree.map(jnp.array, (table, np.ones(ROWS - 1, np.float32), values, normal(IDS)))

    @given(st.tuples(ids, ids, offsets))
    def check(integers):
        ours, theirs = (
            jax.tree.leaves(every_operation(kernels)(*arrays, *map(jnp.array, integers)))
            for kernels in (cpu_kernels, _xla_kernels)
        )
        for actual, expected in zip(ours, theirs, strict=True):
            assert_close(actual, expected, dtype if actual.dtype == dtype else np.float32)

    check()
