"""Orbax's CheckpointManager, with `jembed.orbax`."""

import errno
import importlib.util
import itertools
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import managed_trainer
import numpy as np
import orbax.checkpoint as ocp
import pytest
from flax import nnx
from saved_models import bits, make, one_table

import jembed
from jembed.orbax import Restore, Save
from jembed.storage.checkpoints import _dense

from support import normal, on_cpu_only, script_environment

pytestmark = pytest.mark.standard_promotion


@pytest.mark.parametrize("background", [True, False])
def test_the_last_steps_are_kept_beside_other_items(tmp_path, background):
    options = ocp.CheckpointManagerOptions(max_to_keep=2, enable_async_checkpointing=background)
    (model, optimizer), expected = make(), {}
    model.odd = nnx.Variable([jnp.array([1j]), jnp.ones(3, jnp.bfloat16), jnp.zeros((0, 2))])
    model.keys = nnx.Variable(jax.random.split(jax.random.key(0), 3))
    with ocp.CheckpointManager(tmp_path, options=options) as manager:
        for step in range(3):
            others = {"z": ocp.args.JsonSave({"at": step}), "a": ocp.args.PyTreeSave([np.ones(2)])}
            manager.save(step, args=ocp.args.Composite(model=Save(model, optimizer), **others))
            expected[step] = bits(model, optimizer)
            model.users.write([step], normal(1, 8))  # The save under way must not see these.
            model.head.bias[...] += 1
    with ocp.CheckpointManager(tmp_path, options=options) as manager:
        assert manager.all_steps() == [1, 2]
        items = ocp.args.Composite(model=Restore(model, optimizer), z=ocp.args.JsonRestore())
        assert manager.restore(1, args=items).z == {"at": 1}
        assert bits(model, optimizer) == expected[1]
        assert manager.item_metadata(1).model.tables["users"] == 37

    jembed.restore(tmp_path / "2" / "model", model, optimizer)
    assert bits(model, optimizer) == expected[2]
    with pytest.raises(jembed.CheckpointError, match=r"not a checkpoint itself, but .*model is"):
        jembed.restore(tmp_path / "2", model)


@pytest.mark.parametrize("kind", [ocp.Checkpointer, ocp.AsyncCheckpointer])
def test_a_checkpointer_needs_no_manager(tmp_path, kind):
    model, copy = one_table(normal(3, 2)), one_table(-normal(3, 2))
    with kind(jembed.orbax.Handler()) as checkpointer:
        checkpointer.save(tmp_path / "saved", args=Save(model))
    kind(jembed.orbax.Handler()).restore(tmp_path / "saved", args=Restore(copy))
    assert bits(copy) == bits(model)


def test_a_save_that_fails_in_the_background_is_no_step(tmp_path, monkeypatch):
    def fail(array):
        raise OSError(errno.ENOSPC, "No space left on device")

    model = nnx.Dict(table=one_table(normal(3, 2)), bias=nnx.Param(jnp.ones(2)))
    with ocp.CheckpointManager(tmp_path) as manager:
        manager.save(1, args=Save(model))
        manager.wait_until_finished()
        monkeypatch.setattr(_dense, "bytes_of", fail)
        manager.save(2, args=Save(model))
        with pytest.raises(OSError, match="No space"):
            manager.wait_until_finished()
    with ocp.CheckpointManager(tmp_path) as manager:
        assert manager.all_steps() == [1]
        (tmp_path / "1/default/save-1/arrays/0.bin").write_bytes(bytes(8))
        with pytest.raises(jembed.CheckpointError, match="is damaged"):
            manager.restore(1, args=Restore(model))
        with pytest.raises(ValueError, match=r"jembed\.orbax\.Restore.*'model'"):
            manager.restore(1)


@on_cpu_only
@pytest.mark.skipif(sys.platform == "win32", reason="stops a process")
@pytest.mark.filterwarnings("ignore::jembed.RecoveryWarning")
@pytest.mark.large
def test_a_run_that_is_killed_during_a_save_goes_on_to_the_same_bits(tmp_path):
    """The files of a process that is stopped are those that killing it would leave."""
    live, stride = tmp_path / "live", 1 if "JEMBED_KILLS" in os.environ else 5
    command = [sys.executable, managed_trainer.__file__, live]
    trainer, remains = subprocess.Popen(command, env=script_environment()), []
    try:
        for moment in itertools.count():
            assert os.WIFSTOPPED(os.waitpid(trainer.pid, os.WUNTRACED)[1])
            if any(live.glob("steps/3*/*")):
                break
            if moment % stride == 0:
                remains.append(shutil.copytree(live, tmp_path / str(moment)))
            os.kill(trainer.pid, signal.SIGCONT)
    finally:
        trainer.kill()
    assert trainer.wait() == -signal.SIGKILL

    _, expected = managed_trainer.run(tmp_path / "undisturbed")
    runs = [managed_trainer.run(each / "steps", each / "store") for each in [*remains, live]]
    assert {start for start, _ in runs} == {1, 2}
    assert all(found == expected for _, found in runs)


@on_cpu_only
@pytest.mark.host_only
@pytest.mark.parametrize(("scheme", "server"), [("s3", "moto"), ("gs", "gcp_storage_emulator")])
def test_an_object_store_serves_as_a_folder(tmp_path, scheme, server):
    if importlib.util.find_spec(server) is None:
        pytest.skip("needs the extra `buckets`")
    # The job gets none of this user's settings or credentials.
    environment = {
        "HOME": str(tmp_path),
        "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
    }
    environment |= {k: v for k, v in os.environ.items() if k.startswith(("JAX_", "PYTHONPYCACHE"))}
    command = [sys.executable, Path(__file__).with_name("bucket_job.py"), scheme]
    job = subprocess.run(
        command, env=environment, cwd=tmp_path, capture_output=True, text=True, timeout=120
    )
    assert job.returncode == 0, job.stderr[-4000:]
    assert os.listdir(tmp_path) == ["local"]
