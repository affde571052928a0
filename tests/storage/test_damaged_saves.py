"""Whatever happens to a file of a checkpoint or a delta, no wrong row gets into a model."""

import shutil
from unittest import mock

import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from saved_models import bits, one_table

import jembed
from jembed import CheckpointError, Placement
from jembed.storage.checkpoints import _dense

from support import normal

KEYS = np.array([-(2**62), 5, 2**40])


def build(seed):
    dram, rngs = Placement(memory=jembed.Offload("dram", cache_rows=4)), nnx.Rngs(seed)
    model = nnx.Dict(
        resident=one_table(normal(5, 4, seed=seed)),
        offloaded=one_table(normal(5, 4, seed=seed + 1), placement=dram),
        virtual=jembed.Embed(None, 4, placement=dram, rngs=rngs),
        quantized=jembed.quantize(one_table(normal(5, 4, seed=seed + 2))),
        bias=nnx.Param(jnp.asarray(normal(3, seed=seed))),
    )
    model.virtual.write(KEYS, normal(3, 4, seed=seed) * np.float32([[1e-4], [1], [1]]))
    return model, jembed.Optimizer(model, optax.adam(1), sparse=jembed.optim.adagrad(1))


def contents(model):
    rows = [model.offloaded.read(np.arange(5)), model.virtual.read(KEYS), model.bias[...]]
    return bits(model.resident, model.quantized), [np.asarray(each).tobytes() for each in rows]


def damages(data, rng):
    """What the file holds instead, or None if it is gone."""
    yield None
    if data:
        for size in (0, rng.integers(len(data)), len(data) - 1):
            yield data[:size]
        for place in rng.integers(len(data), size=4):
            yield data[:place] + bytes([data[place] ^ 1 << rng.integers(8)]) + data[place + 1 :]


@pytest.fixture(scope="module")
def saves(tmp_path_factory):
    folder, (model, optimizer) = tmp_path_factory.mktemp("saves"), build(0)
    for _ in range(2):  # A first save without its manifest counts as one that did not finish.
        with mock.patch.object(_dense, "wants_orbax"):  # Deltas have the other form of arrays.
            jembed.save(folder / "checkpoint", model, optimizer)
    expected = {"checkpoint": contents(model)}
    for table in (model.resident, model.offloaded, model.virtual, model.quantized):
        table.write([1, 3], normal(2, 4))
    assert model.virtual.evict(norm_below=0.01) == 1
    model.bias[...] += 1
    for _ in range(2):
        jembed.save_delta(folder / "delta", model, since=folder / "checkpoint")
    return folder, expected | {"delta": contents(model)}


@pytest.mark.parametrize("kind", ["checkpoint", "delta"])
def test_each_file_is_cut_deleted_and_has_bits_flipped(saves, tmp_path, kind):
    folder, expected = saves
    path, rng = shutil.copytree(folder / kind, tmp_path / kind), np.random.default_rng(0)

    def start():
        model, optimizer = build(0 if kind == "delta" else 7)
        read = jembed.apply_delta if kind == "delta" else lambda *a: jembed.restore(*a, optimizer)
        return model, read, contents(model)

    (model, read, before), refusals = start(), 0
    for file in sorted(each for each in path.rglob("*") if each.is_file()):
        data = file.read_bytes()
        for damaged in damages(data, rng):
            file.unlink() if damaged is None else file.write_bytes(damaged)
            try:
                read(path, model)
            except CheckpointError as error:
                assert "damaged" in str(error) or "Upgrade" in str(error)
                assert contents(model) == before
                refusals += 1
            else:
                assert not data and contents(model) == expected[kind]
                model, read, before = start()
        file.write_bytes(data)
    read(path, model)
    assert contents(model) == expected[kind] and refusals > 80
