"""Caches on a mesh, in one process and in two, and the planner's use of them."""

import json
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import redis_servers
import two_processes
from flax import nnx
from jax.sharding import AbstractMesh, AxisType, Mesh
from offload_models import ADAM, ROWS, TX, batches, make, train, train_step

import jembed
from jembed import Offload, Placement
from jembed.sharding import Grid, Replicated, RowWise, TableWise, plan, shard_batch

from support import script_environment

pytestmark = pytest.mark.skipif(jax.device_count() < 4, reason="needs 4 devices")

ROWWISE = jembed.optim.rowwise_adagrad(0.1)


def mesh_of_four(kind=AxisType.Auto):
    return Mesh(np.reshape(jax.devices()[:4], (2, 2)), ("x", "y"), axis_types=(kind, kind))


@pytest.mark.parametrize(
    ("scheme", "kind", "rule", "dtype"),
    [
        (Grid("x", "y"), AxisType.Explicit, ROWWISE, np.float32),
        (RowWise(("x", "y")), AxisType.Auto, ADAM, jnp.bfloat16),
        (TableWise("x", 1), AxisType.Auto, ROWWISE, np.float32),
        (None, AxisType.Explicit, ADAM, jnp.bfloat16),
    ],
    ids=["grid", "rows", "table", "only the batch"],
)
def test_a_sharded_cache_trains_as_one_device_does(scheme, kind, rule, dtype):
    alone, optimizer = make(None, rule, param_dtype=dtype)
    expected, losses = train(alone, optimizer, batches(20)), []
    with jax.set_mesh(mesh := mesh_of_four(kind)):
        memory, placed = Offload("dram", cache_rows=41), {"sharding": scheme}
        model, optimizer = make(memory, rule, param_dtype=dtype, placed=placed)
        for batch in jembed.prefetch(batches(20), model, optimizer):
            losses.append(train_step(model, optimizer, shard_batch(batch, mesh, capacity=8)))
        rows = np.asarray(model.item.read(np.arange(ROWS)), np.float32)
    assert model.item.stats()["dram"].hits > 20
    np.testing.assert_allclose(losses, expected, 1e-5)
    np.testing.assert_allclose(rows, alone.item.embedding[...].astype(np.float32), 1e-5, 1e-6)


@pytest.mark.standard_promotion
@pytest.mark.skipif(jax.default_backend() != "cpu", reason="each process takes one CPU device")
@pytest.mark.large
def test_two_processes_with_skewed_timing_match_one(tmp_path):
    port = str(redis_servers.free_port())
    environment = script_environment() | {"JAX_NUM_CPU_DEVICES": "1"}
    commands = [[sys.executable, two_processes.__file__, port, i, tmp_path / "two"] for i in "01"]
    processes = [subprocess.Popen(c, stdout=subprocess.PIPE, env=environment) for c in commands]
    try:
        one = two_processes.run(jax.devices()[:2], tmp_path / "one")
        outputs = [process.communicate(timeout=300)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert [process.returncode for process in processes] == [0, 0]
    two = [json.loads(output.splitlines()[-1]) for output in outputs]
    parts = [each.pop("stored") for each in two]
    assert all(parts) and sorted(parts[0] + parts[1]) == one.pop("stored")
    assert two[0] == two[1] == one and one["evicted"] > 0
    before, deleted, after = one["counts"]
    assert 24 >= before > before - deleted == after == len(parts[0] + parts[1])
    with pytest.raises(ValueError, match="processes=1, but its store was made with processes=2"):
        make(Offload("ssd", path=tmp_path / "two"), rows=None)


def test_the_planner_offloads_what_does_not_fit():
    tables = {
        "huge": jembed.Table(400_000, 8, param_dtype=jnp.bfloat16),
        "busy": jembed.Table(20_000, 8),
        "kept": jembed.Table(30_000, 8, placement=Placement(memory="device")),
        "small": jembed.Table(10, 8, placement=Placement(sharding=Replicated())),
        "virtual": jembed.Table(
            None, 8, placement=Placement(memory=Offload("dram", cache_rows=99))
        ),
    }
    mesh, ids = mesh_of_four(), dict.fromkeys(tables, 64) | {"busy": 1024}

    def planned(limit, **options):
        return plan(tables, mesh, ids_per_batch=ids, sparse=ROWWISE, memory_bytes=limit, **options)

    def offloaded(result):
        return {name for name in result if isinstance(result[name].memory, Offload)}

    assert offloaded(planned(1e7)) == {"virtual"} and planned(1e7).excess_bytes == 0
    assert offloaded(planned(4e5, offload="ssd")) == {"virtual", "huge", "busy"}
    for options in ({"limit": 1e5}, {"limit": 1e6, "offload": None}):
        with pytest.raises(ValueError, match="more than memory_bytes"):
            planned(**options)
    result = planned(1e6)
    assert offloaded(result) == {"virtual", "huge"} and 0.95e6 < result.memory_bytes <= 1e6
    assert "cache of DRAM" in str(result) and "each would need 1.45 MB more" in str(result)

    model = jembed.EmbeddingCollection(result.apply(tables), rngs=nnx.Rngs(0))
    leaves = jax.tree.leaves((model, jembed.Optimizer(model, TX, sparse=ROWWISE)))
    assert sum(x.addressable_data(0).nbytes for x in leaves if x.ndim) == result.memory_bytes


def test_the_planner_offloads_only_the_largest_of_many_tables():
    tables = {str(i): jembed.Table(1_000_000 * (i + 1), 128) for i in range(100)}
    mesh = AbstractMesh((8,), ("x",))
    result = plan(tables, mesh, ids_per_batch=8192, sparse=ROWWISE, memory_bytes=80e9)
    assert [int(name) for name in tables if result[name].memory] == list(range(49, 100))


@pytest.mark.parametrize("offload", ["dram", None])
def test_the_planner_sizes_a_cache_that_names_no_size(offload):
    def planned(**settings):
        placement = Placement(memory=Offload("dram", **settings))
        tables, mesh = (
            {"item": jembed.Table(None, 64, placement=placement)},
            AbstractMesh((1,), ("x",)),
        )
        options = {"ids_per_batch": 512, "sparse": ROWWISE, "offload": offload}
        return plan(tables, mesh, memory_bytes=10e6, **options)

    assert planned(max_keys=3000)["item"].memory == Offload("dram", max_keys=3000, cache_rows=3000)
    assert 9e6 < planned().memory_bytes <= 10e6
    with pytest.raises(ValueError, match=r"cache_rows .* of 'item'"):
        planned(cache_rows=2**20)
