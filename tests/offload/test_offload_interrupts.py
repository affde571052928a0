"""Ctrl-C at any moment of a training loop leaves the last whole step."""

import gc
import signal
import sys

import pytest
from flax import nnx
from offload_models import CACHE_ROWS, batches, make, rows_of, train, train_step

import jembed

STEPS = 300


@pytest.mark.parametrize("memory", [None, jembed.Offload("dram", cache_rows=CACHE_ROWS)], ids=str)
def test_ctrl_c_waits_for_the_step(memory, interruptible, tmp_path):
    everything, (model, optimizer) = list(batches(STEPS)), make(memory)
    train(model, optimizer, everything[:2])

    def interrupt_after(calls):
        """A real signal, at a place that does not depend on the clock."""

        def count(*_):
            nonlocal calls
            if (calls := calls - 1) == 0:
                signal.raise_signal(signal.SIGINT)

        sys.settrace(count)

    gc.disable()  # What it would run depends on the tests before this one.
    try:
        for calls in range(1, 9000, 149):
            with pytest.raises(KeyboardInterrupt):
                fed = jembed.prefetch(everything[int(optimizer.step[...]) :], model, optimizer)
                interrupt_after(calls)
                for batch in fed:
                    train_step(model, optimizer, batch)
            sys.settrace(None)
            fed.close()
            assert memory is None or model.item.flush().batches == optimizer.step[...]
    finally:
        sys.settrace(None)
        gc.enable()

    jembed.save(tmp_path, model, optimizer)
    jembed.restore(tmp_path, *(restored := make(None)))
    train(*(whole := make(None)), everything[: int(optimizer.step[...])])
    assert optimizer.step[...] > 30
    assert rows_of(restored[0].item) == rows_of(whole[0].item)


def test_a_second_ctrl_c_does_not_wait(interruptible):
    model, optimizer = make(jembed.Offload("dram", cache_rows=CACHE_ROWS))
    fed = jembed.prefetch(batches(2), model, optimizer)
    next(fed)
    signal.raise_signal(signal.SIGINT)
    with pytest.raises(KeyboardInterrupt):
        signal.raise_signal(signal.SIGINT)
    assert sys.getprofile() is None


def test_ctrl_c_does_not_wait_for_a_compilation(interruptible):
    model, optimizer = make(None)
    with pytest.raises(KeyboardInterrupt):
        nnx.jit(lambda *_: (signal.raise_signal(signal.SIGINT), pytest.fail("it went on")))(
            model, optimizer
        )


def test_ctrl_c_is_not_lost_in_a_finalizer(interruptible):
    class Interrupting:
        def __del__(self):
            signal.raise_signal(signal.SIGINT)

    make(None)
    with pytest.raises(KeyboardInterrupt):
        Interrupting()
        pytest.fail("it went on")


def test_a_programs_own_handler_stays(interruptible):
    signal.signal(signal.SIGINT, handler := lambda *_: None)
    train(*make(jembed.Offload("dram", cache_rows=CACHE_ROWS)), batches(1))
    assert signal.getsignal(signal.SIGINT) is handler
