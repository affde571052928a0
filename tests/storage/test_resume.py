"""A run that stops anywhere, and is started again, ends with the bits of an unbroken run."""

import managed_trainer
import numpy as np
import orbax.checkpoint as ocp
import pytest
from flax import nnx
from saved_models import bits, one_table

import jembed
from jembed.orbax import Restore, Save, resume

from support import normal

pytestmark = pytest.mark.standard_promotion


def by_hand(manager, model, optimizer):
    if done := manager.latest_step() or 0:
        manager.restore(done, args=Restore(model, optimizer))
    return done


def run(folder, last_step, start=resume):
    """The first save after step 0 is that of step 10."""
    model, optimizer = managed_trainer.build(folder / "store")
    options = ocp.CheckpointManagerOptions(should_save_fn=lambda step, _: step % 10 == 0)
    with model.user, ocp.CheckpointManager(folder / "steps", options=options) as manager:
        done = start(manager, model, optimizer)
        batches = map(managed_trainer.batch_at, range(done, last_step))
        for step, batch in enumerate(jembed.prefetch(batches, model, optimizer), done + 1):
            nnx.update((model, optimizer), managed_trainer.stepped(model, optimizer, batch))
            manager.save(step, args=Save(model, optimizer))
        rows = np.asarray(model.user.read(np.arange(9) << 40))
        return done, rows.tobytes(), bits(model.film, model.head, model.dropout)


def test_a_run_that_stops_before_its_first_save_starts_again_from_its_first_rows(tmp_path):
    _, *expected = run(tmp_path / "unbroken", 12)
    run(tmp_path, 5)
    assert run(tmp_path, 12) == (0, *expected)


def test_a_loop_that_would_put_fresh_weights_on_trained_rows_is_refused(tmp_path):
    run(tmp_path, 5, by_hand)
    with pytest.raises(jembed.CheckpointError, match=r"earlier run trained.*jembed\.orbax\.resume"):
        run(tmp_path, 12, by_hand)


@pytest.mark.large
def test_such_a_loop_goes_on_once_it_has_a_step(tmp_path):
    _, *expected = run(tmp_path / "unbroken", 14, by_hand)
    run(tmp_path, 12, by_hand)
    assert run(tmp_path, 14, by_hand) == (10, *expected)


def test_the_rows_of_a_store_are_part_of_step_0(tmp_path):
    def table():
        placement = jembed.Placement(memory=jembed.Offload("ssd", path=tmp_path / "store"))
        return jembed.Embed(None, 2, placement=placement, rngs=nnx.Rngs(0))

    with table() as filled:
        filled.write([7], [[1, 2]])
    for _ in range(2):
        with table() as model, ocp.CheckpointManager(tmp_path / "steps") as manager:
            assert resume(manager, model) == 0
            assert model.read([7, 8]).tolist() == [[1, 2], [0, 0]]
            model.write([7, 8], [[9, 9]] * 2)


def test_a_model_that_is_one_item_of_several(tmp_path):
    model, copy = one_table(normal(3, 2)), one_table(-normal(3, 2))
    with ocp.CheckpointManager(tmp_path) as manager:
        assert resume(manager, model, item="model") == 0
        model.write([1], [[9, 9]])
        manager.save(3, args=ocp.args.Composite(model=Save(model), at=ocp.args.JsonSave({})))
        assert resume(manager, copy, item="model") == 3
    assert bits(copy) == bits(model)


def test_what_cannot_be_saved_as_step_0_is_refused(tmp_path):
    options = ocp.CheckpointManagerOptions(read_only=True)
    with (
        ocp.CheckpointManager(tmp_path, options=options) as manager,
        pytest.raises(ValueError, match="not read-only"),
    ):
        resume(manager, one_table(normal(3, 2)))
    with ocp.CheckpointManager(tmp_path) as manager, pytest.raises(TypeError, match="no values"):
        resume(manager, nnx.eval_shape(lambda: one_table(normal(3, 2))))
