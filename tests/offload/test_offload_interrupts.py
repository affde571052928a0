"""Ctrl-C at any moment of a training loop leaves the last whole step."""

import asyncio
import contextlib
import gc
import signal
import sys
import threading

import pytest
from offload_models import CACHE_ROWS, batches, make, rows_of, train, train_step

import jembed

STEPS = 300


@pytest.mark.parametrize("memory", [None, jembed.Offload("dram", cache_rows=CACHE_ROWS)], ids=str)
def test_ctrl_c_waits_for_the_step(memory, interruptible, tmp_path):
    everything, (model, optimizer) = list(batches(STEPS)), make(memory)
    train(model, optimizer, everything[:2])

    def interrupt_after(calls):
        """A real signal, at a place that does not depend on the clock."""

        def count(frame, *_):
            nonlocal calls
            # Unlike a signal's handler, a tracer also runs while a generator is thrown away.
            if frame.f_code.co_name != "<genexpr>" and (calls := calls - 1) == 0:
                signal.raise_signal(signal.SIGINT)

        sys.settrace(count)

    gc.disable()  # What it would run depends on the tests before this one.
    try:
        for calls in range(1, 9000, 149):
            with pytest.raises(KeyboardInterrupt):
                fed = jembed.prefetch(everything[int(optimizer.step[...]) :], model, optimizer)
                interrupt_after(calls)
                for batch in fed:
                    with jembed.uninterrupted() if memory is None else contextlib.nullcontext():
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


@pytest.mark.parametrize("trains", [True, False])
def test_ctrl_c_does_not_come_within_a_call_to_the_stores_thread(trains, interruptible):
    model, optimizer = make(jembed.Offload("dram", cache_rows=CACHE_ROWS))
    fed, sent = jembed.prefetch(batches(2), model, optimizer, train=trains), []

    def before_a_lock_is_released(frame, *_):
        if frame.f_code is threading.Condition.__exit__.__code__ and not sent:
            sent.append(True)
            signal.raise_signal(signal.SIGINT)

    sys.settrace(before_a_lock_is_released)
    try:
        with pytest.raises(KeyboardInterrupt) as raised:
            list(fed)
    finally:
        sys.settrace(None)
    assert not any(entry.name == "before_a_lock_is_released" for entry in raised.traceback)
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    model.item.flush()


def test_a_second_ctrl_c_does_not_wait(interruptible):
    model, optimizer = make(jembed.Offload("dram", cache_rows=CACHE_ROWS))
    fed = jembed.prefetch(batches(2), model, optimizer)
    next(fed)
    signal.raise_signal(signal.SIGINT)
    with pytest.raises(KeyboardInterrupt):
        signal.raise_signal(signal.SIGINT)
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_ctrl_c_does_not_wait_for_a_loop_that_sleeps(interruptible, monkeypatch):
    monkeypatch.setattr("jembed._system._interrupts.PATIENCE_SECONDS", 0.01)
    model, optimizer = make(jembed.Offload("dram", cache_rows=CACHE_ROWS))
    with pytest.raises(KeyboardInterrupt):
        for _ in jembed.prefetch(batches(2), model, optimizer):
            signal.raise_signal(signal.SIGINT)
            threading.Event().wait(60)
            pytest.fail("it slept on")


def test_no_handler_outlasts_the_loop(interruptible):
    model, optimizer = make(jembed.Offload("dram", cache_rows=CACHE_ROWS))
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    train(model, optimizer, batches(2))
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    for _ in jembed.prefetch(batches(2), model, optimizer):
        break
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_asyncio_still_cancels_its_task(interruptible):
    events = []

    async def serve():
        try:
            signal.raise_signal(signal.SIGINT)
            await asyncio.sleep(60)
        except asyncio.CancelledError:
            events.append("cancelled")

    make(None)
    asyncio.run(serve())
    assert events == ["cancelled"]


@pytest.mark.parametrize("may_hang", [False, True])
def test_a_block_puts_ctrl_c_off_until_its_end(interruptible, may_hang):
    signals = 0
    with pytest.raises(KeyboardInterrupt), jembed.uninterrupted(may_hang=may_hang):
        for _ in range(3):
            signal.raise_signal(signal.SIGINT)
            signals += 1
    assert signals == (1 if may_hang else 3)
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_a_programs_own_handler_stays(interruptible):
    signal.signal(signal.SIGINT, handler := lambda *_: None)
    train(*make(jembed.Offload("dram", cache_rows=CACHE_ROWS)), batches(1))
    assert signal.getsignal(signal.SIGINT) is handler
