"""Files that earlier releases wrote stay readable. Never write the ones in formats/ again."""

from pathlib import Path

import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from saved_models import bits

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


@pytest.mark.parametrize("version", [1, 2, 3, 4])
def test_a_checkpoint_and_a_delta(version):
    model, optimizer = build()
    assert jembed.restore(FORMATS / f"checkpoint_{version}", model, optimizer) == {"epoch": 2}
    assert_equal(model.plain.embedding[...], ROWS)
    assert_equal(model.packed.read([0, 1, 2]), 255 * ROWS)
    assert_equal(model.virtual.read(KEYS), ROWS[1:])
    assert_equal(model.bias[...], [7, 8])
    assert_equal(optimizer.table_states["plain"].slots["accumulator"][...], [1, 2, 3])
    assert int(optimizer.table_states["plain"].count[...]) == int(optimizer.step[...]) == 9

    assert jembed.apply_delta(FORMATS / f"delta_{version}", model) is None
    assert_equal(model.plain.embedding[...], [[0, 1], [-1, -1], [4, 5]])
    assert_equal(model.virtual.contains(KEYS), [False, True])


def test_a_checkpoint_with_raw_arrays():
    found, expected = build(), build()
    assert jembed.restore(FORMATS / "managed_3", *found) == {"epoch": 2}
    jembed.restore(FORMATS / "checkpoint_2", *expected)
    assert_equal(found[0].bias[...], [7, 8])
    assert_equal(found[0].virtual.read(KEYS), ROWS[1:])
    assert bits(found[0].plain, found[1]) == bits(expected[0].plain, expected[1])


def test_a_stacked_table_that_was_saved_as_a_dense_array(tmp_path):
    make = nnx.vmap(lambda _: jembed.Embed(3, 2, rngs=nnx.Rngs(0)))
    model, copy = (nnx.Dict(layers=make(np.zeros(2))) for _ in range(2))
    jembed.restore(FORMATS / "layers_3", model)
    jembed.warm_start(FORMATS / "layers_3", copy)
    assert_equal(copy.layers.embedding[...], [ROWS, ROWS + 6])
    model.layers.embedding[...] += 1
    jembed.save_delta(tmp_path / "delta", model, since=FORMATS / "layers_3")
    jembed.apply_delta(tmp_path / "delta", copy)
    assert_equal(copy.layers.embedding[...], [ROWS + 1, ROWS + 7])


def test_the_digests_in_a_delta_keep_their_meaning():
    model, _ = build()
    jembed.restore(FORMATS / "checkpoint_1", model)  # Another save of the same rows
    model.virtual.write([6], ROWS[:1])
    with pytest.raises(jembed.CheckpointError, match="'virtual' is not at the save before"):
        jembed.apply_delta(FORMATS / "delta_2", model)
    jembed.restore(FORMATS / "checkpoint_1", model)
    jembed.apply_delta(FORMATS / "delta_2", model)
    assert_equal(model.virtual.contains(KEYS), [False, True])


@pytest.mark.parametrize("version", [1, 2, 3, 4])
def test_a_chain_goes_on_and_is_folded(tmp_path, version):
    chain = [FORMATS / f"{kind}_{version}" for kind in ("checkpoint", "delta")]
    (model, _), (copy, _) = build(), build()
    for each in (model, copy):
        jembed.restore(jembed.fold_deltas(tmp_path / "folded", since=chain).path, each)
    assert_equal(model.bias[...], [7, 8])
    model.virtual.write([6], ROWS[:1])
    delta = jembed.save_delta(tmp_path / "delta", model, since=chain)
    assert delta.tables == {"packed": 0, "plain": 0, "virtual": 1}
    jembed.apply_delta(delta.path, copy)
    assert_equal(copy.plain.embedding[...], [[0, 1], [-1, -1], [4, 5]])
    assert_equal(copy.virtual.read([*KEYS, 6]), [[0, 0], [4, 5], [0, 1]])


def test_a_checkpoint_of_float8_rows():
    model = jembed.quantize(jembed.Embed(3, 34, rngs=nnx.Rngs(0)), "float8")
    jembed.restore(FORMATS / "float8_4", model)
    assert_equal(model.read([0, 1, 2]), np.hstack([np.tile(ROWS, 16), ROWS / -(2**20)]))


def test_a_file_of_tables():
    model, _ = build()
    jembed.load_tables(FORMATS / "tables.safetensors", model)
    assert_equal(model.packed.read([0, 1, 2]), 255 * ROWS)
    assert_equal(model.virtual.read(KEYS), ROWS[1:])
