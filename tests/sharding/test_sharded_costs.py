"""What the compiled programs hold and send, and what the planner says of it."""

import json
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import optax
import pytest
from flax import nnx
from jax.sharding import AbstractMesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jembed
from benchmarks import traffic
from benchmarks.collectives import collective_bytes
from benchmarks.mlperf import BAG_SIZES, ROWS
from jembed import optim
from jembed.sharding import ColumnWise, Grid, Replicated, RowWise, TableWise, plan

from meshes import make_mesh, needs_8_devices, put, sharded
from support import on_cpu_only

pytestmark = [needs_8_devices, on_cpu_only]


def test_the_reader_counts_each_kind_of_collective():
    def talk(x):
        lax = jax.lax
        swapped = lax.all_to_all(x[:8], "x", 0, 0)
        return lax.psum(x, "x"), lax.all_gather(x[:3], "x"), lax.psum_scatter(x[:8], "x"), swapped

    mapped = jax.shard_map(talk, mesh=make_mesh(8), in_specs=P("x"), out_specs=P("x"))
    compiled = jax.jit(mapped).lower(np.zeros((80, 5), np.float32)).compile()
    assert collective_bytes(compiled) == 20 * (2 * 10 + 8 * 3 + 8 + 8)


@pytest.mark.parametrize(
    ("scheme", "bag_size"),
    [("row-wise", 1), ("row-wise", 20), ("column-wise", 3), ("replicated", 3)],
)
def test_traffic_and_temporaries_do_not_follow_the_table(scheme, bag_size):
    small, large = (traffic.measure(scheme, 8, rows, bag_size) for rows in (1 << 20, 100 << 20))
    assert 0 < small["collective_bytes"] == large["collective_bytes"]
    assert small["temporary_bytes"] == large["temporary_bytes"] < small["shard_bytes"] / 4


@pytest.mark.parametrize("bag_size", [1, 20])
def test_bfloat16_nearly_halves_the_traffic(bag_size):
    wide, narrow = (
        traffic.measure(s, 8, 1 << 20, bag_size) for s in ("row-wise", "row-wise-bfloat16")
    )
    assert narrow["collective_bytes"] < 0.6 * wide["collective_bytes"]


@pytest.mark.large
def test_a_devices_traffic_does_not_grow_with_the_mesh():
    options = "--schemes row-wise nnx.Embed --rows 1048576 --bag-sizes 1 --json"
    command = [sys.executable, "-m", "benchmarks.traffic", *options.split()]
    results = json.loads(subprocess.check_output(command, cwd=Path(__file__).parents[2]))
    sent = {(each["scheme"], each["devices"]): each["collective_bytes"] for each in results}
    assert sent["row-wise", 64] <= sent["row-wise", 8] < sent["nnx.Embed", 8]


def compile_planned(tables, mesh, bag_sizes, batch_size, rule):
    def make():
        model = jembed.EmbeddingCollection(tables, rngs=nnx.Rngs(0))
        return model, jembed.Optimizer(model, optax.sgd(1), sparse=rule)

    by_batch = NamedSharding(mesh, P(mesh.axis_names))
    batch = {
        name: jax.ShapeDtypeStruct((batch_size, size), np.int32, sharding=by_batch)
        for name, size in bag_sizes.items()
    }
    with jax.set_mesh(mesh):
        return traffic.compile_step(make, lambda m, ids: m(ids, concat=True), jembed.grad, batch)


def table(rows, width, scheme=None, **options):
    placement = scheme and sharded(scheme)
    return jembed.Table(
        rows, width, embedding_init=nnx.initializers.zeros, placement=placement, **options
    )


@pytest.mark.parametrize(
    ("sizes", "specs"),
    [
        (
            (8,),
            [(10**6, 64, None, 1), (10**5, 128, None, 30), (20, 64, None, 9), (999, 8, None, 2)],
        ),
        ((2, 4), [(10**5, 64, Grid("x", "y"), 2), (10**4, 32, ColumnWise("x"), 5)]),
        ((2, 4), [(10**5, 16, RowWise("y"), 1), (10**5, 8, Replicated(), 2)]),
        ((4,), [(10**4 + i, 16, None, 20) for i in range(4)]),
    ],
    ids=["chosen", "columns", "replicas", "table-wise"],
)
def test_the_plan_predicts_the_compiled_program(sizes, specs):
    mesh, rule = make_mesh(*sizes), optim.partial_rowwise_adam(0.1)
    tables = {f"t{i}": table(*spec[:3]) for i, spec in enumerate(specs)}
    bag_sizes = {name: spec[3] for name, spec in zip(tables, specs, strict=True)}
    ids = {name: 2048 * size for name, size in bag_sizes.items()}
    planned = plan(tables, mesh, ids_per_batch=ids, batch_size=2048, sparse=rule, memory_bytes=1e9)
    for name, (_, _, scheme, _) in zip(tables, specs, strict=True):
        assert planned[name].sharding == (scheme or planned[name].sharding)
    compiled = compile_planned(planned.apply(tables), mesh, bag_sizes, 2048, rule)
    assert planned.traffic_bytes == pytest.approx(collective_bytes(compiled), rel=0.1)
    assert planned.memory_bytes == pytest.approx(
        compiled.memory_analysis().alias_size_in_bytes, rel=0.01
    )
    assert isinstance(planned["t0"].sharding, TableWise) == (sizes == (4,))


def mlperf():
    tables = {f"t{i}": jembed.Table(rows, 128) for i, rows in enumerate(ROWS)}
    return tables, {f"t{i}": 65536 * size for i, size in enumerate(BAG_SIZES)}


def thousand():
    rng = np.random.default_rng(0)
    rows, widths = (10 ** rng.uniform(1, 8, 1000)).astype(int), rng.choice([16, 64, 128, 256], 1000)
    tables = {
        f"t{i}": jembed.Table(*sizes) for i, sizes in enumerate(zip(rows, widths, strict=True))
    }
    return tables, {name: 2**18 * int(rng.integers(1, 30)) for name in tables}


@pytest.mark.parametrize(
    ("model", "sizes"),
    [(mlperf, (8,)), (mlperf, (8, 8)), (thousand, (64, 8))],
    ids=["8", "64", "512"],
)
def test_large_models_are_planned_with_little_padding(model, sizes):
    (tables, ids), mesh = model(), AbstractMesh(sizes, ("x", "y")[: len(sizes)])
    planned = plan(tables, mesh, ids_per_batch=ids, sparse=optim.adagrad(0.1), memory_bytes=80e9)
    sizes = {name: 2 * 4 * each.num_embeddings * each.features for name, each in tables.items()}
    copied = sum(sizes[name] for name in tables if planned[name].sharding == Replicated())
    cut = sum(sizes.values()) - copied
    assert 0 < copied < cut <= (planned.memory_bytes - copied) * mesh.size <= 1.1 * cut
    assert planned.memory_bytes <= 80e9
    assert f"Each of {mesh.size} devices" in str(planned)


def test_the_planner_says_what_does_not_fit_and_spends_only_what_is_left():
    tables = {"large": jembed.Table(8 * 10**6, 100), "small": jembed.Table(100, 100)}
    options = {"ids_per_batch": 10**5, "sparse": optim.sgd(0.1)}
    mesh = AbstractMesh((8,), ("x",))
    with pytest.raises(ValueError, match=r"need 400\.01 MB of each of the 8 .* 100\.01 MB more"):
        plan(tables, mesh, memory_bytes=3e8, offload=None, **options)
    assert plan(tables, mesh, memory_bytes=4.0001e8, **options)["small"].sharding == RowWise("x")
    assert plan(tables, mesh, memory_bytes=4.001e8, **options)["small"].sharding == Replicated()
    with pytest.raises(ValueError, match=r"table 'fixed' .* no axis 'z'"):
        plan({"fixed": table(9, 4, RowWise("z"))}, mesh, memory_bytes=1e9, **options)


def test_a_sharded_array_without_its_placement_is_not_gathered_silently():
    array = put(np.zeros((1 << 16, 16), np.float32), make_mesh(8), "x")
    with pytest.warns(jembed.PerformanceWarning, match="gathers .* placement="):
        jax.jit(jembed.embedding).lower(array, np.arange(8))
