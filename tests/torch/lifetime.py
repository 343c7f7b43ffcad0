"""The device from a process's start to its end. `test_device.py` runs this."""

import atexit
import os
import signal
import threading
import warnings
from contextlib import suppress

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

signal.signal(signal.SIGALRM, signal.default_int_handler)  # as Ctrl-C, which may come at any moment
small = torch.ones(3, requires_grad=True)
for microseconds in range(1, 1000, 10):
    with suppress(KeyboardInterrupt):
        signal.setitimer(signal.ITIMER_REAL, microseconds / 1e6)
        for _ in range(1000):
            small.to("board").sum().backward()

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
