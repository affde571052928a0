"""A sharded cache's results do not depend on which slots its rows happen to have."""

import jax
import numpy as np
import pytest
from offload_models import batches, make, rows_of, train_step

import jembed
from jembed.sharding import RowWise, shard_batch

from meshes import make_mesh, needs_8_devices

pytestmark = needs_8_devices


@pytest.mark.parametrize("cuts_batch", [False, True])
def test_a_restored_run_has_the_bits_of_an_unbroken_one(tmp_path, cuts_batch):
    all_batches, placed = list(batches(20)), {"sharding": RowWise("x")}

    def train(model, optimizer, some):
        for batch in jembed.prefetch(some, model, optimizer):
            batch = shard_batch(batch, mesh, capacity=8) if cuts_batch else batch
            train_step(model, optimizer, batch)

    with jax.set_mesh(mesh := make_mesh(4)):
        memory = jembed.Offload("dram", cache_rows=64)
        unbroken, restored = (make(memory, rows=None, features=64, placed=placed) for _ in "ab")
        train(*unbroken, all_batches[:10])
        jembed.save(tmp_path / "half", *unbroken)
        jembed.restore(tmp_path / "half", *restored)
        for run in (unbroken, restored):
            train(*run, all_batches[10:])
        assert rows_of(restored[0].item) == rows_of(unbroken[0].item)
    np.testing.assert_array_equal(restored[0].head[...], unbroken[0].head[...])
