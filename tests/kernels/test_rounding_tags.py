"""With tags, a row's stochastic rounding does not depend on where the row lies."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jembed import cpu_kernels
from jembed._core._entries import one_entry_each
from jembed._core._kernel_types import RowRule, Window
from jembed._kernels import _xla_kernels
from jembed.pallas_kernels import PallasKernels

from support import assert_equal, f64, normal

KERNELS = {
    "native": cpu_kernels,
    "xla": _xla_kernels,
    "pallas": PallasKernels(interpret=jax.default_backend() == "cpu"),
}


@pytest.mark.parametrize(
    ("fused_name", "dtype", "shape"),
    [("assign", jnp.bfloat16, (8, 19)), (None, jnp.float16, (4, 2, 19))],
)
def test_a_tag_stands_for_the_number_of_a_row(implementation, fused_name, dtype, shape):
    assert implementation != "native" or cpu_kernels.unavailable_reason() is None
    rule = RowRule(lambda row, grad, *_: (grad, ()), fused_name)
    values, seed = jnp.asarray(normal(4, 19)), np.uint32(7)
    tags, rows = np.uint32([9, 2**32 - 1, 0, 77, 2**31, 5]), np.int32([4, 1, 3, 0])

    @jax.jit
    def update(tags):
        table, entries = jnp.zeros(shape, dtype), one_entry_each(jnp.asarray(rows), values)
        tagged, plain = (
            KERNELS[implementation].update(
                table, (), entries, {}, seed, rule=rule, window=Window(2, 6), tags=each
            )[0]
            for each in (tags, None)
        )
        return tagged, plain, _xla_kernels.narrow(values, dtype, tags[rows], seed)

    tagged, plain, expected = update(tags)
    assert_equal(f64(tagged).reshape(8, 19)[2 + rows], expected)
    assert (f64(tagged) != f64(plain)).any()
    assert_equal(*update(np.arange(6, dtype=np.uint32))[:2])
