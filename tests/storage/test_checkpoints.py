"""save and restore: exact resuming, atomicity, and errors that change nothing."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import threading
import time
import zlib
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx
from safetensors.numpy import load_file
from saved_models import TX, Model, assert_same_rows, bits, make, one_table, rows_of, train

import jembed
from jembed import CheckpointError, Placement, Table, optim
from jembed._blocks import _resident_rows, _table_rows
from jembed.storage.checkpoints import _block_files, _dense

from support import assert_equal, normal, script_environment

pytestmark = pytest.mark.standard_promotion
ENVIRONMENT = script_environment()


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A checkpoint after 10 steps, the state then, and the state after 10 more."""
    path = tmp_path_factory.mktemp("trained") / "checkpoint"
    model, optimizer = make()
    train(model, optimizer, range(10))
    jembed.save(path, model, optimizer, extra={"step": optimizer.step[...], "note": "é"})
    then, rows = bits(model, optimizer), rows_of(model)
    train(model, optimizer, range(10, 20))
    return {"path": path, "then": then, "rows": rows, "later": bits(model, optimizer)}


@pytest.fixture
def copy(trained, tmp_path):
    return shutil.copytree(trained["path"], tmp_path / "copy")


@pytest.fixture(scope="module")
def bystander():
    return make(seed=5)


def assert_refused(path, objects, message, error=CheckpointError):
    before = bits(*objects)
    with pytest.raises(error, match=message):
        jembed.restore(path, *objects)
    assert bits(*objects) == before


def edit_manifest(path, edit):
    whole = json.loads((path / "jembed.json").read_text())
    edit(whole["contents"])
    whole["checksum"] = zlib.crc32(json.dumps(whole["contents"], separators=(",", ":")).encode())
    (path / "jembed.json").write_text(json.dumps(whole))


@pytest.mark.parametrize("build", [make, lambda seed: nnx.eval_shape(lambda: make(seed))])
def test_resuming_equals_going_on(trained, build):
    model, optimizer = build(1)
    assert jembed.restore(trained["path"], model, optimizer) == {"step": 10, "note": "é"}
    assert bits(model, optimizer) == trained["then"]
    train(model, optimizer, range(10, 20))
    assert bits(model, optimizer) == trained["later"]


def test_the_model_restores_alone(trained):
    model = nnx.eval_shape(Model)
    jembed.restore(trained["path"], model)
    assert_same_rows(rows_of(model), trained["rows"])


def test_no_name_depends_on_how_tables_are_stacked(trained, tmp_path):
    model, optimizer = make(1, placements={"films": Placement(implementation="xla")})
    assert len(model.items.stacks) == 3
    jembed.restore(trained["path"], model, optimizer)
    assert_same_rows(rows_of(model), trained["rows"])
    jembed.save(tmp_path, model, optimizer)
    model, optimizer = nnx.eval_shape(make)
    jembed.restore(tmp_path, model, optimizer)
    assert bits(model, optimizer) == trained["then"]


def test_the_moments_of_tx_follow_their_tables_to_other_stacks(tmp_path):
    def build(placement):
        tables = {"a": Table(3, 2), "b": Table(4, 2, placement=placement)}
        model = jembed.EmbeddingCollection(tables, rngs=nnx.Rngs(0))
        return model, jembed.Optimizer(model, TX)

    model, optimizer = build(None)
    optimizer.opt_state[0].mu["stacks"][0][...] = normal(7, 2)
    jembed.save(tmp_path, model, optimizer)
    model, optimizer = build(Placement(implementation="xla"))
    jembed.restore(tmp_path, model, optimizer)
    assert_equal(optimizer.opt_state[0].mu["stacks"][1][...], normal(7, 2)[3:])


def test_odd_arrays_and_an_empty_state(tmp_path):
    class Odd(nnx.Module):
        def __init__(self, n):
            self.table = one_table(normal(3, 2) * n)
            self.empty = nnx.Param(jnp.zeros((0, 3)))
            self.number = nnx.Variable(n)
            self.weak = nnx.Variable(jnp.asarray(float(n)))
            self.pair = nnx.Variable({"a": jnp.full(2, n, jnp.bfloat16), "b": np.full(2, n << 40)})
            self.bare = nnx.data(jnp.arange(3) * n)
            self.keys = nnx.Variable(jax.random.split(jax.random.key(n, impl="rbg")))
            self.shared = self.table

    def build(n):
        model = Odd(n)
        return model, jembed.Optimizer(model, optax.sgd(1), sparse=optim.sgd(1))

    saved, restored = build(1), build(2)
    jembed.save(tmp_path, *saved)
    jembed.restore(tmp_path, *restored)
    assert bits(*restored) == bits(*saved)
    assert restored[0].weak.get_value().weak_type


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_a_large_table_is_streamed_and_restored_in_place(tmp_path, monkeypatch, dtype):
    monkeypatch.setattr(_table_rows, "BLOCK_BYTES", 1 << 20)
    rows = normal(33_000, 64, dtype=dtype)
    jembed.save(tmp_path, one_table(rows))
    largest = max(path.stat().st_size for path in tmp_path.rglob("*.safetensors"))
    assert largest < 1.01 * 2**20 + 8 * 4096  # Each row has its fingerprint.
    model = one_table(np.zeros_like(rows))
    address = model.embedding[...].unsafe_buffer_pointer()
    jembed.restore(tmp_path, model)
    assert model.embedding[...].unsafe_buffer_pointer() == address
    assert_equal(model.embedding[...], rows)
    scatter = _resident_rows._scatter.lower(rows, np.zeros(64, np.int32), rows[:64]).compile()
    assert scatter.memory_analysis().temp_size_in_bytes < rows.nbytes / 10


@pytest.mark.parametrize("num_rows", [9, 1 << 15])
def test_a_table_in_pinned_host_memory_stays_there(tmp_path, num_rows):
    def build(rows):
        model = one_table(rows, placement=Placement(memory="pinned_host"))
        return model, jembed.Optimizer(model, TX, sparse=optim.rowwise_adagrad(1))

    rows = normal(num_rows, 64)
    jembed.save(tmp_path, *(saved := build(rows)))
    for model, optimizer in (build(0 * rows), nnx.eval_shape(lambda: build(0 * rows))):
        jembed.restore(tmp_path, model, optimizer)
        assert bits(model, optimizer) == bits(*saved)
        arrays = jax.tree.leaves((model.embedding, optimizer.table_states["embedding"].slots))
        assert [array.sharding.memory_kind for array in arrays] == ["pinned_host"] * 2
    assert_equal(jembed.quantize(model, "float16")([[3]]), np.float16(rows[3:4]))


def test_a_model_that_a_failed_step_took_is_restored(trained):
    model, optimizer = make()
    for leaf in jax.tree.leaves(nnx.state((model, optimizer))):
        leaf.delete()
    jembed.restore(trained["path"], model, optimizer)
    assert bits(model, optimizer) == trained["then"]


def test_plain_orbax_saves_resident_modules(tmp_path):
    saved, restored = make(), make(1)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "plain", nnx.state(saved))
        checkpointer.wait_until_finished()
        nnx.update(restored, checkpointer.restore(tmp_path / "plain", nnx.state(restored)))
    assert bits(*restored) == bits(*saved)


def test_training_goes_on_during_a_save_in_the_background(trained, tmp_path, monkeypatch):
    model, optimizer = nnx.eval_shape(make)
    jembed.restore(trained["path"], model, optimizer)
    go_on, write = threading.Event(), _block_files.BlockWriter._write
    monkeypatch.setattr(
        _block_files.BlockWriter, "_write", lambda *arguments: go_on.wait(60) and write(*arguments)
    )
    checkpoint = jembed.save(tmp_path, model, optimizer, extra=7, background=True)
    train(model, optimizer, range(10, 20))
    assert bits(model, optimizer) == trained["later"]
    assert not (tmp_path / "jembed.json").exists()
    go_on.set()
    assert jembed.restore(tmp_path, model, optimizer) == checkpoint.extra == 7
    assert bits(model, optimizer) == trained["then"]
    assert checkpoint.tables == jembed.Checkpoint(tmp_path).tables
    assert checkpoint.tables["items.films"] == 29


@pytest.mark.skipif(sys.platform != "linux", reason="limits the size of files")
@pytest.mark.parametrize("background", [False, True])
def test_a_save_that_cannot_write_leaves_the_one_before(tmp_path, background):
    import resource

    jembed.save(tmp_path, one_table(normal(3, 2)))
    large, limits = one_table(normal(1 << 18, 2)), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, limits[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            jembed.save(tmp_path, large, background=background)
            jembed.save(tmp_path / "never", large)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert sorted(path.name for path in tmp_path.glob("[!.]*")) == ["jembed.json", "save-1"]
    model = one_table(np.zeros((3, 2), np.float32))
    jembed.restore(tmp_path, model)
    assert_equal(model.embedding[...], normal(3, 2))


KILLED = """
import sys
import numpy as np
import jembed
from flax import nnx
from jembed._blocks import _table_rows
from saved_models import one_table

_table_rows.BLOCK_BYTES = 1 << 12
model = nnx.Dict(table=one_table(np.zeros((1000, 8), "f4")), bias=nnx.Param(np.zeros(4, "f4")))
for number in range(1, 10_000):
    model.table.write(np.arange(1000), np.full((1000, 8), number, "f4"))
    model.bias.set_value(np.full(4, number, "f4"))
    jembed.save(sys.argv[1], model, extra=number, background=number % 2).wait()
    print(number, flush=True)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="stops and kills a process")
def test_the_last_complete_save_outlives_a_kill(tmp_path):
    """What a stopped process has on disk is what a kill would leave, so one gives many trials."""
    table = one_table(np.zeros((1000, 8), np.float32))
    model = nnx.Dict(table=table, bias=nnx.Param(jnp.zeros(4)))
    path, rng, numbers = tmp_path / "live", np.random.default_rng(0), []

    def check(path):
        number = jembed.restore(path, model)
        assert_equal(table.embedding[...], np.full((1000, 8), number))
        assert_equal(model.bias[...], np.full(4, number))
        numbers.append(number)

    command = [sys.executable, "-c", KILLED, path]
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=ENVIRONMENT) as child:
        try:
            assert child.stdout.readline() == b"1\n"
            for _ in range(15):
                time.sleep(rng.uniform(0, 0.08))
                child.send_signal(signal.SIGSTOP)
                os.waitpid(child.pid, os.WUNTRACED)
                check(path)
                child.send_signal(signal.SIGCONT)
            time.sleep(rng.uniform(0, 0.08))
        finally:
            child.kill()
        acknowledged = int([1, *child.stdout.read().split()][-1])
    check(path)
    assert numbers == sorted(numbers) and numbers[-1] in (acknowledged, acknowledged + 1)
    jembed.save(path, model)
    assert len(list(path.glob("save-*"))) == 1


def test_a_change_in_any_file_is_noticed(copy, bystander):
    files = [path for path in copy.rglob("*") if path.is_file() and path.stat().st_size]
    assert len(files) > 8
    for path in files:
        data = path.read_bytes()
        for changed in (data[:-1], data[:-3] + bytes([data[-3] ^ 1]) + data[-2:], None):
            path.unlink() if changed is None else path.write_bytes(changed)
            if changed is None and path.name == "jembed.json":
                assert_refused(copy, bystander, "did not finish", FileNotFoundError)
            else:
                assert_refused(copy, bystander, "is damaged: .*(cut short|missing|checksum)")
        path.write_bytes(data)


def test_what_is_not_a_checkpoint(copy, tmp_path, bystander):
    assert_refused(tmp_path / "absent", bystander, "no checkpoint at", FileNotFoundError)
    assert_refused(copy / "jembed.json", bystander, "is a file")
    assert_refused(copy / "save-1" / "arrays", bystander, "not written by jembed.save")
    assert_refused("gs://bucket/checkpoint", bystander, "is a URL", ValueError)
    whole = json.loads((copy / "jembed.json").read_text())
    (copy / "jembed.json").write_text(json.dumps({**whole, "version": 99}))
    assert_refused(copy, bystander, "version 99 of the checkpoint format.*Upgrade")
    with pytest.raises(CheckpointError, match="version 99"):
        jembed.save(copy, *bystander)
    (copy / "jembed.json").write_text("[1]")
    assert_refused(copy, bystander, "not written by jembed.save")


def test_a_model_that_does_not_fit(trained, tmp_path):
    def refused(message, build, change=lambda model: None):
        objects = nnx.eval_shape(build)
        change(objects[0])
        with pytest.raises(CheckpointError, match=re.escape(message)):
            jembed.restore(trained["path"], *objects)
        leaves = jax.tree.leaves(nnx.state(objects))
        assert all(isinstance(leaf, jax.ShapeDtypeStruct) for leaf in leaves)

    refused("'users' was saved as 37 × 8 float32, but is 38 × 8", lambda: make(num_users=38))
    refused("was saved with the state rule.", lambda: make(sparse=optim.sgd(1)))
    refused("has the table 'words'", make, lambda model: delattr(model, "words"))
    refused("lacks the table 'more'", make, lambda m: setattr(m, "more", nnx.clone(m.words)))
    refused(
        "model.head.bias was saved as float32[1], but is float16[1]",
        make,
        lambda model: model.head.bias.set_value(jax.ShapeDtypeStruct((1,), np.float16)),
    )
    model = one_table(normal(3, 2))
    jembed.save(tmp_path, model)
    assert_refused(tmp_path, (model, jembed.Optimizer(model, TX)), "without an optimizer")
    assert_refused(tmp_path, [one_table(normal(3, 2, dtype=np.float16))], "but is 3 × 2 float16")


def test_a_save_replaces_nothing_but_a_checkpoint(tmp_path):
    model = one_table(normal(3, 2))
    (tmp_path / "thesis.tex").write_text("precious")
    with pytest.raises(CheckpointError, match=r"holds 'thesis\.tex'"):
        jembed.save(tmp_path, model)
    with pytest.raises(CheckpointError, match="is a file"):
        jembed.save(tmp_path / "thesis.tex", model)
    with pytest.raises(TypeError, match="extra holds a ndarray"):
        jembed.save(tmp_path / "new", model, extra=np.zeros(2))
    with pytest.raises(TypeError, match="has no values"):
        jembed.save(tmp_path / "new", nnx.eval_shape(Model))
    with pytest.raises(TypeError, match="must be an NNX module"):
        jembed.save(tmp_path / "new", {"embedding": normal(3, 2)})
    assert os.listdir(tmp_path) == ["thesis.tex"]


def test_a_url_is_never_taken_for_a_local_path(trained, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = one_table(normal(3, 2))
    text = "gs://bucket/run.npz"
    for url in (text, Path(text), Path(text).resolve(), Path("s3://bucket/run.npz")):
        for call in (jembed.save, jembed.restore, jembed.apply_delta, jembed.save_tables):
            with pytest.raises(ValueError, match="is a URL"):
                call(url, model)
        for call in (
            jembed.Checkpoint,
            jembed.read_table,
            lambda url: jembed.load_tables(url, model),
            lambda url: jembed.save_delta(url, model, since=trained["path"]),
            lambda url: jembed.save_delta("delta", model, since=[url]),
        ):
            with pytest.raises(ValueError, match="is a URL"):
                call(url)
    assert not os.listdir(tmp_path)


def test_a_path_may_have_any_character(tmp_path, monkeypatch):
    def build(n):
        spread = jax.NamedSharding(jax.sharding.Mesh(jax.devices()[:2], ("x",)), jax.P("x"))
        biases = [nnx.Param(jnp.full(2, n, device=where)) for where in (None, spread)]
        return nnx.List([one_table(n * normal(3, 2)), *biases])

    monkeypatch.chdir(tmp_path)
    jembed.restore(jembed.save("c\\d", build(4)).path, model := build(2))
    assert bits(model) == bits(build(4))
    monkeypatch.setattr(_dense, "wants_orbax", lambda path: True)  # As several processes do.
    path = "12:30 é [a]*?#%20|x.orbax-checkpoint-tmp/run"
    jembed.save(path, build(1))
    jembed.restore(path, model := build(2))
    assert bits(model) == bits(build(1))
    jembed.save("plain", build(3))
    jembed.restore(Path("plain").rename("[moved]"), model)
    assert bits(model) == bits(build(3))
    with pytest.raises(ValueError, match="has a backslash"):
        jembed.save("a\\b", model)


def test_a_name_is_never_a_path(tmp_path):
    names = ["../escaped", str(tmp_path / "absolute"), "a/b", "A/B", "", "nul\0", "x" * 300]

    def build(seed):
        return jembed.EmbeddingCollection(dict.fromkeys(names, Table(2, 2)), rngs=nnx.Rngs(seed))

    path, saved, restored = tmp_path / "checkpoint", build(0), build(1)
    jembed.save(path, saved)
    assert os.listdir(tmp_path) == ["checkpoint"]
    assert all(re.fullmatch(r"0-\d+\.safetensors", name) for name in os.listdir(path / "save-1"))
    jembed.restore(path, restored)
    assert bits(restored) == bits(saved)
    edit_manifest(path, lambda contents: contents["tables"][""]["blocks"][0].update(process="../"))
    assert_refused(path, [restored], "not made of numbers")


def test_a_manifest_that_lacks_rows(copy, bystander):
    edit_manifest(copy, lambda contents: contents["tables"]["users"]["blocks"].clear())
    assert_refused(copy, bystander, "'users' has 0 of its 37 rows")


def test_the_safetensors_library_reads_a_block(trained):
    contents = json.loads((trained["path"] / "jembed.json").read_text())["contents"]
    (block,) = contents["tables"]["users"]["blocks"]
    arrays = load_file(trained["path"] / "save-1" / f"0-{block['number']:06}.safetensors")
    assert_equal(arrays["rows"], trained["rows"]["users"])
