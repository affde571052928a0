"""Checkpoints, deltas and files of offloaded tables, and moves between the tiers."""

import json
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from flax import nnx
from offload_models import ADAGRAD, ADAM, CACHE_ROWS, batch_of, make, rows_of, train, train_step
from offload_support import server  # noqa: F401
from resumed_training import HUGE_KEYS, build, outcome, source
from safetensors.numpy import load_file

import jembed

from support import assert_equal, normal, on_cpu_only, script_environment

pytestmark = pytest.mark.standard_promotion
HERE = Path(__file__).parent


@on_cpu_only
@pytest.mark.large
def test_a_new_process_goes_on_bit_for_bit(tmp_path, server):
    """The save is in the middle of prefetch, and the stores that last are newer than it."""
    cases, expected = [], []
    for options in [
        {"tier": "resident"},
        {"tier": "sharded"},
        {"tier": "dram", "is_virtual": True},
        {"tier": "ssd", "path": str(tmp_path / "ssd")},
        {"tier": "dram_ssd", "path": str(tmp_path / "both"), "dram_bytes": 5000},
        {"tier": "ps", "url": server.url, "prefix": "resumed"},
    ]:
        path, (model, optimizer), losses = tmp_path / str(len(cases)), build(**options), []
        for batch in jembed.prefetch(source(model, 0, 20), model, optimizer, depth=4):
            losses.append(float(train_step(model, optimizer, batch)))
            if len(losses) == 10:
                saved = jembed.save(path, model, optimizer, extra=10, background=True)
        saved.wait()
        is_offloaded = options["tier"] not in ("resident", "sharded")
        assert saved.batches == jembed.Checkpoint(path).batches == (10 if is_offloaded else None)
        expected.append(outcome(model, losses[10:]))
        cases.append((str(path), options))
        model.item.close()
    assert expected[0] == expected[3] == expected[4] == expected[5]
    command = [sys.executable, HERE / "resumed_training.py", json.dumps(cases)]
    environment = script_environment()
    assert json.loads(subprocess.check_output(command, env=environment, timeout=300)) == expected
    assert jembed.Checkpoint(f"{path}-at-exit").batches == 10


@on_cpu_only
def test_from_eight_devices_to_dram_and_ssd_and_on_to_one_device(tmp_path):
    model, optimizer = build("resident")
    train(model, optimizer, source(model, 0, 5))
    jembed.save(tmp_path / "a", model, optimizer)
    mesh = jax.sharding.Mesh(jax.devices()[:8], ("x",))
    row_wise = {"device": mesh, "sharding": jembed.sharding.RowWise("x")}
    sharded = nnx.eval_shape(lambda: make(None, ADAM, placed=row_wise))
    offloaded = build("dram_ssd", seed=1, dram_bytes=5000)
    train(*offloaded, source(model, 5, 9))
    alone = nnx.eval_shape(lambda: build("resident"))
    for moved in (sharded, offloaded, alone):
        jembed.restore(tmp_path / "a", *moved)
        jembed.save(tmp_path / "a", *moved)
    assert rows_of(offloaded[0].item) == rows_of(model.item)
    expected = outcome(model, train(model, optimizer, source(model, 5, 9)))
    for moved in (offloaded, alone):
        assert outcome(moved[0], train(*moved, source(model, 5, 9))) == expected


def test_a_virtual_table_with_no_keys_empties_another(tmp_path):
    empty, used = build("dram", is_virtual=True), build("dram", is_virtual=True)
    train(*used, source(used[0], 0, 5))
    assert jembed.save(tmp_path, *empty).tables == {"item": 0}
    jembed.restore(tmp_path, *used)
    assert rows_of(used[0].item) == {}


def test_errors_leave_the_store_as_it_was(tmp_path):
    model, optimizer = build("dram")
    jembed.save(tmp_path / "whole", model, optimizer)
    jembed.save(tmp_path / "adagrad", *make(None, ADAGRAD))
    jembed.save(tmp_path / "virtual", *build("dram", is_virtual=True))
    train(model, optimizer, source(model, 0, 3))
    before = rows_of(model.item)
    next((tmp_path / "whole").rglob("*.safetensors")).write_bytes(b"")
    for name, message in [("whole", "cut short"), ("adagrad", "same rule"), ("virtual", "virtual")]:
        with pytest.raises(jembed.CheckpointError, match=message):
            jembed.restore(tmp_path / name, model, optimizer)
    assert rows_of(model.item) == before


def test_a_table_that_no_device_could_hold_saves_what_it_stores(tmp_path):
    def huge(seed):
        return make(jembed.Offload("dram", cache_rows=CACHE_ROWS), seed=seed, rows=1 << 40)[0]

    saved, restored, keys = huge(0), huge(1), [5, 1 << 39]
    saved.item.write(keys[1:], normal(1, 6))
    assert jembed.save(tmp_path, saved).tables == {"item": 1}
    jembed.restore(tmp_path, restored)
    assert_equal(restored.item.read(keys), saved.item.read(keys))
    with pytest.raises(ValueError, match="a frozen one has at most"):
        jembed.for_serving(saved)


def test_deltas_carry_new_changed_and_evicted_keys(tmp_path):
    model, optimizer = build("dram", is_virtual=True)
    train(model, optimizer, source(model, 0, 5))
    chain = [tmp_path / "whole"]
    jembed.save(chain[0], model)
    frozen = jembed.for_serving(nnx.eval_shape(lambda: build("dram", is_virtual=True)[0]))
    copies = [frozen, build("dram", is_virtual=True)[0]]
    for copy in copies:
        jembed.restore(chain[0], copy)

    def evict_and_train():
        assert model.item.evict(unseen_for=2) > 0
        train(model, optimizer, [batch_of([[7, 7, HUGE_KEYS[0]]])] * 2)

    def outgrow_the_frozen_copy():
        model.item.write(HUGE_KEYS[:300], normal(300, 6))

    for change in (evict_and_train, outgrow_the_frozen_copy):
        before = rows_of(model.item)
        change()
        chain.append(tmp_path / change.__name__)
        delta, rows = jembed.save_delta(chain[-1], model, since=chain[:-1]), rows_of(model.item)
        assert delta.tables == {"item": len(rows.items() - before.items())}
        for copy in copies:
            jembed.apply_delta(chain[-1], copy)
            assert rows_of(copy.item) == rows


def test_a_virtual_table_is_written_with_its_keys(tmp_path):
    saved, loaded = (build("dram", is_virtual=True)[0] for _ in range(2))
    saved.item.write(HUGE_KEYS[:9], normal(9, 6))
    loaded.item.write([3], normal(1, 6))
    jembed.save_tables(path := tmp_path / "a.safetensors", saved)
    arrays = load_file(path)
    assert_equal(saved.item.read(arrays["item.weight_id"][:, 0]), arrays["item.weight"])
    jembed.load_tables(path, loaded)
    assert rows_of(loaded.item) == rows_of(saved.item)
    with pytest.raises(ValueError, match="more than once"):
        jembed.load_tables({**arrays, "item.weight_id": np.zeros(9, int)}, loaded)
    with pytest.raises(ValueError, match="is not virtual"):
        jembed.load_tables(path, make(rows=9)[0])
