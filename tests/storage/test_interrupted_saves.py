"""Ctrl-C, failures and forks in the middle of saving and restoring."""

import contextlib
import inspect
import itertools
import os
import signal
import subprocess
import sys

import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from saved_models import bits, one_table

import jembed
from jembed import CheckpointError
from jembed._blocks import _table_rows

from support import normal, script_environment


@pytest.fixture(autouse=True)
def several_blocks(monkeypatch):
    monkeypatch.setattr(_table_rows, "BLOCK_BYTES", 64)


@pytest.fixture(autouse=True)
def ctrl_c_raises():
    """A job that a shell starts in the background ignores it."""
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, handler)


def build(seed, dense=False):
    tables = {name: one_table(normal(6, 4, seed=seed) + n) for n, name in enumerate("ab")}
    return nnx.Dict(**tables, bias=nnx.Param(jnp.full(2 if dense else (), seed + 1.0)))


@contextlib.contextmanager
def ctrl_c(*moments, function=None):
    """Sends the signal as the storage code makes these of its calls. Yields a counter of them."""
    calls, folder = itertools.count(), os.path.dirname(_table_rows.__file__)

    def on_call(frame, event, _):
        # Python drops what is raised while a generator is collected.
        is_plain = not frame.f_code.co_flags & inspect.CO_GENERATOR
        is_counted = is_plain and function in (None, frame.f_code.co_name)
        if is_counted and frame.f_code.co_filename.startswith(folder) and next(calls) in moments:
            signal.raise_signal(signal.SIGINT)

    tracer = sys.gettrace()
    sys.settrace(on_call)
    try:
        yield calls
    finally:
        sys.settrace(tracer)


def moments_in(call, count):
    with ctrl_c() as calls:
        call()
    return np.linspace(0, next(calls) - 1, count).astype(int).tolist()


@pytest.fixture(scope="module")
def saves(tmp_path_factory):
    folder = tmp_path_factory.mktemp("saves")
    jembed.save(folder / "first", build(0))
    jembed.save(folder / "second", build(1))
    jembed.save_delta(folder / "delta", build(1), since=folder / "first")
    return folder


READERS = {"second": jembed.restore, "delta": jembed.apply_delta}


@pytest.mark.parametrize("name", READERS)
def test_after_ctrl_c_a_model_is_the_old_one_or_the_new_one(saves, name):
    read, first, outcomes = READERS[name], build(0), set()
    known = [bits(first), bits(build(1))]
    for moment in moments_in(lambda: read(saves / name, nnx.clone(first)), 25):
        model = build(0)
        with pytest.raises(KeyboardInterrupt), ctrl_c(moment):
            read(saves / name, model)
        outcomes.add(known.index(bits(model)))
    assert outcomes == {0, 1}


@pytest.mark.parametrize("name", READERS)
def test_a_model_that_a_second_ctrl_c_left_half_changed_is_refused(saves, tmp_path, name):
    read, model = READERS[name], build(0)
    with pytest.raises(KeyboardInterrupt) as caught, ctrl_c(0, 1, function="_put_local"):
        read(saves / name, model)
    assert bits(model) not in (bits(build(0)), bits(build(1)))
    assert "half changed" in caught.value.__notes__[0]
    for use in (
        lambda: jembed.save(tmp_path / "saved", model),
        lambda: jembed.save_delta(tmp_path / "saved", model, since=saves / "first"),
        lambda: jembed.save_tables(tmp_path / "saved.npz", model),
        lambda: jembed.for_serving(model),
    ):
        with pytest.raises(CheckpointError, match="half changed"):
            use()
    read(saves / name, model)
    assert bits(model) == bits(build(1))
    assert jembed.save(tmp_path / "saved", model).tables == {"a": 6, "b": 6}


@pytest.mark.parametrize("dense", [False, True])
def test_after_ctrl_c_a_checkpoint_is_the_old_one_or_the_new_one(tmp_path, dense):
    models, model, outcomes = [build(0, dense), build(1, dense)], build(2, dense), set()
    jembed.save(tmp_path, models[0], extra=0)
    moments = moments_in(lambda: jembed.save(tmp_path, models[0], extra=0), 5 if dense else 20)
    old, errors = 0, []  # As in a notebook, the tracebacks keep everything alive.
    for moment in moments:
        with pytest.raises(KeyboardInterrupt) as caught, ctrl_c(moment):
            jembed.save(tmp_path, models[1 - old], extra=1 - old)
        errors.append(caught)
        found = jembed.restore(tmp_path, model)
        assert bits(model) == bits(models[found])
        outcomes.add(found == old)
        old = found
    assert outcomes == {True, False}


FORKING = """
import os, sys
import numpy as np
import jembed
from saved_models import one_table

path, model = sys.argv[1], one_table(np.ones((1 << 18, 8), "f4"))
jembed.save(path, model)
(wait, release), children = os.pipe(), []
for number in range(3):
    checkpoint = jembed.save(path, model, extra=number, background=True)
    if (child := os.fork()) == 0:
        os.close(release)
        os.read(wait, 1)
        os._exit(jembed.Checkpoint(path).extra != "last")
    children.append(child)
    checkpoint.wait()
jembed.save(path, model, extra="last")
os.close(release)
print([os.waitpid(child, 0)[1] for child in children])
"""


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
def test_a_child_that_is_forked_during_a_save_has_no_part_in_it(tmp_path):
    environment = script_environment()
    command = [sys.executable, "-W", "ignore", "-c", FORKING, tmp_path]
    run = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)
    assert run.stdout == "[0, 0, 0]\n", run.stderr
