"""The `training.Checkpointer` of Orbax's v1, with `jembed.orbax`."""

import asyncio
import errno

import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx
from saved_models import bits, make, one_table

import jembed
from jembed.orbax import Restore, Save, resume
from jembed.storage.checkpoints import _dense

from support import normal

pytestmark = pytest.mark.standard_promotion
training = ocp.v1.training


def checkpointer_in(folder):
    return training.Checkpointer(
        folder,
        save_decision_policy=training.save_decision_policies.FixedIntervalPolicy(1),
        preservation_policy=training.preservation_policies.LatestN(2),
    )


@pytest.mark.parametrize(
    ("method", "name"), [("save_checkpointables", "model"), ("save_checkpointables_async", "state")]
)
def test_the_last_steps_are_kept_beside_other_items(tmp_path, method, name):
    (model, optimizer), expected = make(), {}
    with checkpointer_in(tmp_path) as checkpointer:
        for step in range(3):
            items = {"a": [np.full(2, step)], name: Save(model, optimizer, extra={"at": step})}
            getattr(checkpointer, method)(step, items)
            expected[step] = bits(model, optimizer)
            model.users.write([step], normal(1, 8))  # The save under way must not see these.
            model.head.bias[...] += 1
    assert sorted(path.name for path in tmp_path.iterdir()) == ["1", "2"]
    with checkpointer_in(tmp_path) as checkpointer:
        loaded = checkpointer.load_checkpointables(1, {name: Restore(model, optimizer), "a": None})
    assert loaded[name].extra == {"at": 1} and loaded["a"][0].tolist() == [1, 1]
    assert bits(model, optimizer) == expected[1]
    jembed.restore(tmp_path / "2" / name, model, optimizer)
    assert bits(model, optimizer) == expected[2]


@pytest.mark.parametrize("in_a_notebook", [False, True])
def test_a_run_resumes_with_its_store_rolled_back(tmp_path, in_a_notebook):
    @nnx.jit(donate_argnums=(0, 1))
    def train_step(model, optimizer, batch):
        optimizer.update(model, jembed.grad(lambda model: (model(batch) ** 2).sum())(model))

    def run(folder, last_saved, last):
        memory = jembed.Offload("ssd", path=folder / "store", cache_rows=4)
        placement = jembed.Placement(memory=memory)
        model = jembed.Embed(None, 4, placement=placement, rngs=nnx.Rngs(0))
        optimizer = jembed.Optimizer(model, optax.sgd(1), sparse=jembed.optim.adagrad(0.1))
        with checkpointer_in(folder / "steps") as checkpointer:
            done = resume(checkpointer, model, optimizer, item="model")
            batches = (jembed.Keys([2**40 + step, step, 7]) for step in range(done, last))
            for step, batch in enumerate(jembed.prefetch(batches, model, optimizer), done + 1):
                train_step(model, optimizer, batch)
                if step <= last_saved:
                    checkpointer.save_checkpointables_async(step, {"model": Save(model, optimizer)})
        found = np.asarray(model.read([7, *range(4), *range(2**40, 2**40 + 4)])).tolist()
        model.close()
        return done, found

    async def runs_in_a_loop():
        return runs()

    def runs():
        return [run(tmp_path / "stopped", *ends) for ends in [(0, 2), (2, 3), (0, 4)]]

    starts, found = zip(*asyncio.run(runs_in_a_loop()) if in_a_notebook else runs(), strict=True)
    assert starts == (0, 0, 2)
    assert found[-1] == run(tmp_path / "undisturbed", 0, 4)[1] != found[-2]


def test_each_manager_reads_the_others_steps(tmp_path):
    first, second, copy = (one_table(normal(3, 2, seed=seed)) for seed in range(3))
    with ocp.CheckpointManager(tmp_path) as manager:
        manager.save(1, args=Save(first))
    with checkpointer_in(tmp_path) as checkpointer:
        assert resume(checkpointer, copy, item="default") == 1 and bits(copy) == bits(first)
        checkpointer.save_checkpointables(2, {"default": Save(second)})
    with ocp.CheckpointManager(tmp_path) as manager:
        assert resume(manager, copy) == 2 and bits(copy) == bits(second)


def test_the_functions_need_no_checkpointer(tmp_path):
    model, copy = one_table(normal(3, 2)), one_table(-normal(3, 2))
    ocp.v1.save_checkpointables(tmp_path / "saved", {"model": Save(model)})
    ocp.v1.load_checkpointables(tmp_path / "saved", {"model": Restore(copy)})
    assert bits(copy) == bits(model)


def test_a_failure_keeps_its_cause(tmp_path, monkeypatch):
    def fail(array):
        raise OSError(errno.ENOSPC, "No space left on device")

    model = nnx.Dict(table=one_table(normal(3, 2)), bias=nnx.Param(jnp.ones(2)))
    with checkpointer_in(tmp_path) as checkpointer:
        with pytest.raises(TypeError, match='item="model"'):
            resume(checkpointer, model)
        checkpointer.save_checkpointables(1, {"model": Save(model)})
    monkeypatch.setattr(_dense, "bytes_of", fail)
    with pytest.raises(OSError, match="No space"), checkpointer_in(tmp_path) as checkpointer:
        checkpointer.save_checkpointables_async(2, {"model": Save(model)})
    with checkpointer_in(tmp_path) as checkpointer:
        assert checkpointer.latest.step == 1
        (tmp_path / "1/model/save-1/arrays/0.bin").write_bytes(bytes(8))
        with pytest.raises(jembed.CheckpointError, match="is damaged"):
            resume(checkpointer, model, item="model")
        with pytest.raises(TypeError, match=r"Use jembed\.orbax\.Restore"):
            checkpointer.load_checkpointables(1, {"model": Save(model)})
        with pytest.raises(TypeError, match=r"Use jembed\.orbax\.Save"):
            checkpointer.save_checkpointables(3, {"model": Restore(model)})
