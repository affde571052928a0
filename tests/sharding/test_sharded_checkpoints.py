"""Checkpoints and quantized tables on meshes."""

import socket
import subprocess
import sys

import jax
import numpy as np
import pytest
import saving_processes
from flax import nnx
from saved_models import TX, Model, bits, make, one_table, train

import jembed
from jembed import Placement, optim
from jembed.sharding import ColumnWise, Grid, Replicated, RowWise, TableWise

from meshes import make_mesh, needs_8_devices, put, sharded
from support import assert_close, assert_equal, normal, on_cpu_only, script_environment

pytestmark = [needs_8_devices, pytest.mark.standard_promotion]


def on(mesh, scheme):
    return Placement(mesh, sharding=scheme)


@pytest.fixture(scope="module")
def row_wise(tmp_path_factory):
    """A checkpoint after 10 steps on 8 devices, what one device makes of it, and 10 steps more."""
    path, mesh = tmp_path_factory.mktemp("row_wise"), make_mesh(8)
    with jax.set_mesh(mesh):
        model, optimizer = make(placement=sharded(RowWise("x")))
        train(model, optimizer, range(10))
        jembed.save(path, model, optimizer)
        users = np.asarray(model.users.embedding[...])
        train(model, optimizer, range(10, 20))
    alone = nnx.eval_shape(make)
    jembed.restore(path, *alone)
    assert_equal(alone[0].users.embedding[...], users)
    return path, bits(*alone), bits(model, optimizer)


def test_resuming_equals_going_on(row_wise):
    with jax.set_mesh(make_mesh(8)):
        restored = nnx.eval_shape(lambda: make(1, placement=sharded(RowWise("x"))))
        jembed.restore(row_wise[0], *restored)
        train(*restored, range(10, 20))
    assert bits(*restored) == row_wise[2]


@pytest.mark.parametrize("scheme", ["columns", "grid", "mixed"])
def test_through_another_mesh_and_back(row_wise, tmp_path, scheme):
    mesh = make_mesh(2) if scheme == "columns" else make_mesh(2, 4, explicit=scheme == "grid")
    options = {
        "columns": {"placement": on(mesh, ColumnWise("x"))},
        "grid": {"placement": on(mesh, Grid("y", "x"))},
        "mixed": {
            "placement": on(mesh, RowWise("y", contiguous=True)),
            "placements": {
                "films": on(mesh, TableWise("y", 3)),
                "genres": on(mesh, TableWise("y", 1)),
                "users": on(mesh, Replicated()),
            },
        },
    }[scheme]
    moved, alone = nnx.eval_shape(lambda: make(**options)), nnx.eval_shape(make)
    jembed.restore(row_wise[0], *moved)
    jembed.save(tmp_path, *moved)
    jembed.restore(tmp_path, *alone)
    assert bits(*alone) == row_wise[1]
    films = np.asarray(moved[0].items.tables["films"].read(np.arange(29)))
    assert_equal(films, alone[0].items.tables["films"].embedding)


def test_row_wise_on_two_and_replicated_on_four_take_the_same_next_step(tmp_path):
    def build(placement):
        model = one_table(normal(5, 4), placement=placement)
        return model, jembed.Optimizer(model, TX, sparse=optim.rowwise_adagrad(0.5))

    @nnx.jit
    def step(model, optimizer):
        optimizer.update(model, jembed.grad(lambda m: (m([[0, 3], [3, 4]]) ** 2).sum())(model))

    saved, restored = build(on(make_mesh(2), RowWise("x"))), build(Placement(make_mesh(4)))
    step(*saved)
    jembed.save(tmp_path, *saved)
    jembed.restore(tmp_path, *restored)
    step(*saved), step(*restored)
    assert_close(restored[0].embedding[...], np.asarray(saved[0].embedding[...]))


def test_large_shards_are_written_in_place_and_dense_arrays_keep_their_sharding(tmp_path):
    mesh, rows = make_mesh(2), normal(1 << 15, 64)
    jembed.save(tmp_path, nnx.Dict(table=one_table(rows), dense=nnx.Param(normal(4, 2))))
    table = one_table(0 * rows, placement=on(mesh, RowWise("x")))
    model = nnx.Dict(table=table, dense=nnx.Param(put(0 * normal(4, 2), mesh, "x")))

    def places():
        arrays = jax.tree.leaves(nnx.state(model))
        pointers = [shard.data.unsafe_buffer_pointer() for shard in arrays[1].addressable_shards]
        return pointers, [array.sharding for array in arrays]

    before = places()
    jembed.restore(tmp_path, model)
    assert places() == before
    assert_equal(table.embedding[...], rows)
    assert_equal(model.dense[...], normal(4, 2))


@on_cpu_only
@pytest.mark.large
def test_from_one_process_to_two_and_back(tmp_path):
    def contents(model, optimizer):
        keys = np.arange(-20, 20) << 33
        resident = [optimizer.table_states[name] for name in ("rows", "columns")]
        virtual = np.asarray(model.virtual.read(keys))
        return bits(model.rows, model.columns, [model.dense, *resident]), virtual

    model, optimizer = saving_processes.build()
    model.dense[...] = normal(2, 3)
    model.virtual.write(np.arange(-20, 20) << 33, normal(40, 4))
    for name, size in (("rows", 37), ("columns", 21)):
        optimizer.write_state(name, np.arange(size), {"accumulator": normal(size)})
    jembed.save(tmp_path / "one", model, optimizer)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        command = [sys.executable, saving_processes.__file__, str(probe.getsockname()[1])]
    environment = script_environment()
    processes = [
        subprocess.Popen([*command, index, tmp_path], stdout=subprocess.PIPE, env=environment)
        for index in "01"
    ]
    try:
        outputs = [process.communicate(timeout=120)[0].decode() for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert [process.returncode for process in processes] == [0, 0]
    assert [output.count("failed: ") for output in outputs] == [2, 2]
    assert "no checkpoint at" in outputs[1] and "all the processes share" in outputs[1]
    assert {path.name[0] for path in tmp_path.glob("two/*/*.safetensors")} == {"0", "1"}

    for name in ("one", "two", "steps/1/default"):
        jembed.restore(tmp_path / name, *(restored := nnx.eval_shape(saving_processes.build)))
        np.testing.assert_equal(contents(*restored), contents(model, optimizer))
    jembed.load_tables(tmp_path / "two.npz", restored[0])
    np.testing.assert_equal(contents(*restored), contents(model, optimizer))
    assert jembed.Checkpoint(tmp_path / "delta").tables == {"rows": 0, "columns": 0, "virtual": 1}
    jembed.apply_delta(tmp_path / "delta", restored[0])
    assert restored[0].virtual.contains([-5, 0, 1 << 33]).all()


def test_the_state_of_an_abstract_partitioned_array_is_made_beside_its_rows(tmp_path):
    def build(initializer):
        model = jembed.Embed(6, 4, embedding_init=initializer, rngs=nnx.Rngs(0))
        return model, jembed.Optimizer(model, TX, sparse=optim.adagrad(1))

    jembed.save(tmp_path, *build(nnx.initializers.ones))
    with jax.set_mesh(make_mesh(2)):
        partitioned = nnx.with_partitioning(nnx.initializers.zeros, ("x", None))
        jembed.restore(tmp_path, *(restored := nnx.eval_shape(lambda: build(partitioned))))
    matrices = [leaf for leaf in jax.tree.leaves(nnx.state(restored)) if leaf.ndim]
    assert [leaf.sharding.shard_shape(leaf.shape) for leaf in matrices] == [(3, 4)] * 2


def test_an_abstract_model_needs_its_mesh(row_wise):
    with jax.set_mesh(make_mesh(2)):
        model = nnx.eval_shape(lambda: Model(placement=sharded(RowWise("x"))))
    with pytest.raises(ValueError, match=r"jax\.set_mesh"):
        jembed.restore(row_wise[0], model)


@pytest.mark.parametrize(
    ("scheme", "precision", "explicit"),
    [
        (RowWise("x", exchange="all_to_all"), "int8", False),
        (Grid("y", "x"), "int4", True),
        (ColumnWise("y"), "int8", False),
        (TableWise("x", 1), "int4", False),
    ],
    ids=str,
)
def test_quantized_tables_shard(tmp_path, scheme, precision, explicit):
    def build(placement):
        table = jembed.Table(9, 6, mode="mean", embedding_init=normal(9, 6), placement=placement)
        return jembed.quantize(
            jembed.EmbeddingCollection({"t": table}, rngs=nnx.Rngs(0)), precision
        )

    mesh = make_mesh(2, 2, explicit=explicit)
    alone, model = build(None), build(on(mesh, scheme))
    ids = np.array([[0, 8], [3, 3], [5, 2], [8, 1]], np.int32)
    for each in (alone, model):
        each.tables["t"].write([3], normal(1, 6))
    expected = np.asarray(alone.stacks[0].get_value())[ids].mean(axis=1)
    assert_close(jax.jit(lambda m, ids: m({"t": ids})["t"])(model, put(ids, mesh, "x")), expected)
    jembed.save(tmp_path, model)
    jembed.restore(tmp_path, restored := build(None))
    assert bits(restored) == bits(alone)


@pytest.mark.large
@pytest.mark.parametrize(
    ("scheme", "width"),
    [(ColumnWise("x"), 64), (ColumnWise("y"), 64), (RowWise("x"), 96), (TableWise("x", 1), 8)],
    ids=str,
)
def test_float8_beside_another_precision_on_a_mesh(tmp_path, scheme, width):
    def build(placement, width=width):
        rows = normal(9, width) * np.logspace(-3, 0, width, dtype=np.float32)
        tables = {
            n: jembed.Table(9, width, embedding_init=rows, placement=placement) for n in "abc"
        }
        return jembed.EmbeddingCollection(tables, rngs=nnx.Rngs(0))

    mesh, dtype = make_mesh(4, 2), {"b": "int8", ...: "float8"}
    alone, model = (jembed.quantize(build(where), dtype) for where in (None, on(mesh, scheme)))
    features = dict.fromkeys("abc", np.int32([[0, 8], [3, 3], [5, 2], [8, 1]]))
    found = jax.jit(lambda model, ids: model(ids, concat=True))(model, put(features, mesh, "x"))
    assert_close(found, alone(features, concat=True))
    jembed.save(tmp_path, model)
    jembed.restore(
        tmp_path, restored := jembed.quantize(nnx.eval_shape(lambda: build(None)), dtype)
    )
    assert bits(restored) == bits(alone)
    if scheme == ColumnWise("y"):
        with pytest.raises(ValueError, match="cannot be cut into 2 parts of 48"):
            jembed.quantize(model := build(on(mesh, scheme), 96), "float8")
        assert jembed.for_serving(model, dtype="float8").stacks[0].get_value().nbytes == 2700


def test_a_quantized_array_on_a_mesh():
    mesh, ids = make_mesh(2, 2, explicit=True), np.array([7, 0, 2, 2], np.int32)
    table = jembed.quantize(put(normal(8, 6), mesh, "x", "y"))
    assert table.packed.sharding.shard_shape(table.packed.shape) == (4, 14)
    rows = jax.jit(jembed.embedding)(table, put(ids, mesh, "y"))
    assert_close(rows, np.asarray(jembed.quantize(normal(8, 6)))[ids])


def test_a_sharded_quantized_table_attends_and_has_a_gradient_of_weights():
    placement, rows = on(make_mesh(2, 2), Grid("x", "y")), normal(9, 6)
    model = jembed.Embed(9, 6, embedding_init=rows, placement=placement, rngs=nnx.Rngs(0))
    model, rows = jembed.quantize(model), np.asarray(jembed.quantize(rows))

    @jax.jit
    def results(model):
        def total(weights):
            return jembed.embedding_bag(model.embedding, [[1, 8]], weights=weights).sum()

        return model.attend(normal(2, 6)), jax.grad(total)(normal(1, 2))

    logits, grad = results(model)
    assert_close(logits, normal(2, 6) @ rows.T)
    assert_close(grad[0], rows[[1, 8]].sum(axis=1))
