"""Files that earlier releases wrote stay readable. Never write the ones in formats/ again."""

from pathlib import Path

import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import jembed

from support import assert_equal

FORMATS = Path(__file__).parent / "formats"
ROWS = np.arange(6, dtype=np.float32).reshape(3, 2)
KEYS = [-(2**62), 5]


def build():
    rngs, placement = nnx.Rngs(0), jembed.Placement(memory=jembed.Offload("dram", cache_rows=4))
    model = nnx.Dict(
        plain=jembed.Embed(3, 2, param_dtype=jnp.bfloat16, rngs=rngs),
        packed=jembed.quantize(jembed.Embed(3, 2, rngs=rngs)),
        virtual=jembed.Embed(None, 2, placement=placement, rngs=rngs),
        bias=nnx.Param(jnp.zeros(2)),
    )
    return model, jembed.Optimizer(model, optax.sgd(1), sparse=jembed.optim.rowwise_adagrad(1))


def test_version_1_of_a_checkpoint_and_of_a_delta():
    model, optimizer = build()
    assert jembed.restore(FORMATS / "checkpoint_1", model, optimizer) == {"epoch": 2}
    assert_equal(model.plain.embedding[...], ROWS)
    assert_equal(model.packed.read([0, 1, 2]), 255 * ROWS)
    assert_equal(model.virtual.read(KEYS), ROWS[1:])
    assert_equal(model.bias[...], [7, 8])
    assert_equal(optimizer.table_states["plain"].slots["accumulator"][...], [1, 2, 3])
    assert int(optimizer.table_states["plain"].count[...]) == int(optimizer.step[...]) == 9

    assert jembed.apply_delta(FORMATS / "delta_1", model) is None
    assert_equal(model.plain.embedding[...], [[0, 1], [-1, -1], [4, 5]])
    assert_equal(model.virtual.contains(KEYS), [False, True])


def test_a_file_of_tables():
    model, _ = build()
    jembed.load_tables(FORMATS / "tables.safetensors", model)
    assert_equal(model.packed.read([0, 1, 2]), 255 * ROWS)
    assert_equal(model.virtual.read(KEYS), ROWS[1:])
