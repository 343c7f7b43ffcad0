"""Runs that would take years end when they are told to, and leave the model usable."""

import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest

import netkiln as nk
from netkiln import ops
from netkiln.base.errors import CancelledError
from netkiln.runtime.cancellation import Cancellation

FOREVER = 2**62
SQUARE = np.eye(128, dtype=np.float32)

BODIES = {
    "one kernel": lambda x: -x,
    "shared among threads": lambda x: x @ SQUARE,
    "no kernel": lambda x: x,
    "nested": lambda x: ops.loop(3, [x], lambda trip, y: (True, [-y], []))[0][0],
}


@pytest.fixture(scope="module", params=BODIES)
def model(request):
    trips, x = ops.placeholder("trips", [], "int64"), ops.placeholder("x", [128, 128])
    (y,), _ = ops.loop(trips, [x], lambda trip, y: (True, [BODIES[request.param](y)], []))
    return nk.compile(nk.Graph([trips, x], {"y": y}), threads=2)


def feed(trips):
    return {"trips": np.array(trips), "x": SQUARE}


def assert_usable(model):
    np.testing.assert_array_equal(model.run(feed(2))["y"], SQUARE)


@contextmanager
def signals_to(handler):
    """They count the process's own time, so they come however busy the machine is."""
    before = signal.signal(signal.SIGVTALRM, handler)
    signal.setitimer(signal.ITIMER_VIRTUAL, 0.02, 0.02)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, before)


def test_handlers_run_during_a_call_and_one_that_raises_ends_it(model):
    heard = []

    def handler(*_):
        heard.append(True)
        if len(heard) == 3:
            raise KeyboardInterrupt

    assert_usable(model)
    with pytest.raises(KeyboardInterrupt), signals_to(handler):
        model.run(feed(FOREVER))
    assert_usable(model)


def test_one_cancellation_ends_its_own_runs_and_no_others(model):
    first, second = Cancellation(), Cancellation()
    with ThreadPoolExecutor(3) as threads:
        runs = [threads.submit(model.executable.run, feed(FOREVER), cancellation=c) for c in (first, first, second)]
        try:
            threading.Timer(0.05, first.cancel).start()
            assert [type(run.exception(60)) for run in runs[:2]] == [CancelledError] * 2
            assert not runs[2].done()
        finally:
            second.cancel()
        assert isinstance(runs[2].exception(60), CancelledError)
    assert_usable(model)


def test_a_run_that_was_cancelled_beforehand_does_not_start(model):
    cancellation = Cancellation()
    cancellation.cancel()
    with pytest.raises(nk.Error, match="cancelled"):
        model.executable.run(feed(FOREVER), cancellation=cancellation)
    assert_usable(model)
