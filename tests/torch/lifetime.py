"""The device from a process's start to its end. `test_device.py` runs this."""

import atexit
import gc
import itertools
import os
import signal
import sys
import threading
import warnings

import torch


def pytorchs_state():
    patched = torch.UntypedStorage.__new__, torch.autograd._engine_run_backward
    return torch._C._get_privateuse1_backend_name(), set(torch._C._dispatch_get_all_op_names()), dir(torch), patched


before = pytorchs_state()
import netkiln.torch  # noqa: E402

assert pytorchs_state() == before
torch.ones(1, requires_grad=True).sum().backward()  # this fixes autograd's threads, with none for the device
atexit.register(lambda: print("at exit", torch.full([3], 2.0).to("board").sum().item()))
netkiln.torch.register("board")
torch.set_num_threads(2)

large = torch.ones(500_000, requires_grad=True)
large.to("board").sum().backward()
assert large.grad.equal(large)

small = torch.ones(3, requires_grad=True)


def is_interrupted_at(place):
    """Ctrl-C may come at any moment. Python notices it as a function starts or a native one returns: count those."""
    places, heard = itertools.count(), []

    def count(frame, event, argument):
        if event in ("call", "c_return") and next(places) == place:
            signal.raise_signal(signal.SIGINT)

    sys.unraisablehook = lambda dropped: heard.append(dropped.exc_type)  # Python drops what a finalizer raises
    gc.disable()  # or the places would depend on when it runs
    try:
        sys.setprofile(count)
        small.to("board").sum().backward()
        sys.setprofile(None)
    except KeyboardInterrupt:
        heard.append(KeyboardInterrupt)
    gc.enable()
    sys.unraisablehook = sys.__unraisablehook__
    assert heard == [KeyboardInterrupt] * (next(places) > place), (place, heard)
    return bool(heard)


signal.signal(signal.SIGINT, signal.default_int_handler)
for _ in range(2):  # as the caches fill, and when they are full
    assert len(list(itertools.takewhile(is_interrupted_at, itertools.count()))) > 100
    small.grad = None
    small.to("board").sum().backward()
    assert small.grad.tolist() == [1, 1, 1]

x, started, stop = large.detach().to("board"), threading.Event(), threading.Event()


def keep_computing():
    while not stop.is_set():
        x + x
        started.set()


threading.Thread(target=keep_computing).start()
started.wait()
warnings.simplefilter("ignore", DeprecationWarning)  # of forking with threads
statuses = []
for _ in range(5):
    if not (child := os.fork()):
        os._exit(x.add_(x).sum().item() != 1_000_000)
    statuses.append(os.waitpid(child, 0)[1])
stop.set()
assert statuses == [0] * 5
assert x.sum().item() == 500_000
print("done")
