"""The host's side of the warnings that a GPU leaves in pinned memory."""

import ctypes
import functools
import pickle
import subprocess
import sys
import warnings
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax._src import xla_bridge

import jembed
from jembed._core import _fault_log
from jembed._ids._bad_ids import FaultKind, FaultReader

USERS, ITEMS = (FaultReader(FaultKind.ID, f"table {name!r}", 9, 0) for name in ("users", "items"))


def write(log, reader, *words):
    ctypes.memmove(log.address_of(reader), np.int32(words).tobytes(), 16)


def test_a_record_is_read_once_and_names_its_table_and_id():
    log = _fault_log.FaultLog()
    write(log, ITEMS, 4, -1, 2, 1)
    log.address_of(USERS)
    with warnings.catch_warnings(record=True, action="always") as caught:
        log.deliver()
        log.deliver()
    (warning,) = caught
    assert warning.category is jembed.BadIdWarning
    assert f"'items' has 9 rows, but ids[3] (in bag 1) is {3 * 2**32 - 1:,}" in str(warning.message)


def test_a_warning_that_raises_loses_no_other():
    log = _fault_log.FaultLog()
    write(log, USERS, 1, 9, 0, -1)
    write(log, ITEMS, 1, 9, 0, -1)
    for name in ("users", "items"):
        with pytest.raises(jembed.BadIdWarning, match=name):
            log.deliver()


def test_readers_never_share_a_slot(monkeypatch):
    monkeypatch.setattr(_fault_log, "_NUM_SLOTS", 4)
    log, readers = _fault_log.FaultLog(), [FaultReader(FaultKind.ID, "t", n, 0) for n in range(5)]
    assert len({log.address_of(reader) for reader in readers[:4] * 2}) == 4
    with pytest.raises(RuntimeError, match="different checks of ids"):
        log.address_of(readers[4])
    with pytest.raises(TypeError, match="cannot be serialized"):
        pickle.dumps(log)


@pytest.mark.host_only
def test_records_arrive_unasked_and_at_exit():
    program = """
import ctypes, struct, threading, warnings
from jembed._core import _fault_log
from jembed._ids._bad_ids import FaultKind, FaultReader

log, arrived = _fault_log.FaultLog(), threading.Event()
address = log.address_of(FaultReader(FaultKind.ID, "the table", 9, 0))
warnings.showwarning = lambda text, *_: print(text) or arrived.set()
log.keep_delivering()
ctypes.memmove(address, struct.pack("4i", 1, 11, 0, -1), 16)
assert arrived.wait(60)
ctypes.memmove(address, struct.pack("4i", 1, 12, 0, -1), 16)
"""
    run = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    assert "ids[0] is 11" in run.stdout and "ids[0] is 12" in run.stdout


def test_without_the_driver_the_wait_is_announced(pytestconfig):
    if jax.default_backend() == "gpu" or pytestconfig.getoption("simulate_gpu"):
        pytest.skip("needs a machine without a GPU")
    with pytest.warns(jembed.PerformanceWarning, match="waits for the GPU"):
        assert _fault_log.for_gpus() is None


@pytest.mark.gpu
@pytest.mark.skipif(jax.default_backend() != "gpu", reason="needs a GPU")
def test_a_gpu_warns_without_a_callback():
    table, ids = jnp.ones((3, 2)), jnp.array([2, 7])
    compiled = jax.jit(jembed.embedding).lower(table, ids).compile()
    assert "callback" not in compiled.as_text().split("ENTRY")[1]
    with pytest.warns(jembed.BadIdWarning, match=r"ids\[1\] is 7"):
        compiled(table, ids).block_until_ready()
        jembed.flush_warnings()


def test_a_callback_needs_no_cpu_device():
    """With JAX_PLATFORMS=cuda there is none."""
    look_up = functools.partial(jembed.embedding, out_of_range="error", implementation="xla")
    table, ids = jnp.ones((3, 2)), jnp.array([2, 7])
    compiled = jax.jit(look_up).lower(table, ids).compile()
    no_device = mock.patch.object(xla_bridge, "local_devices", side_effect=RuntimeError)
    with no_device, pytest.raises(Exception, match=r"ids\[1\] is 7"):
        compiled(table, ids).block_until_ready()
