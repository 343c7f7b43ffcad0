"""Ctrl-C ends a command, wherever it is.

Python handles a signal only between bytecodes, so not during one long kernel or a call of LLVM, and it drops a
`KeyboardInterrupt` that is raised in a finalizer. So a thread hears the signal too. It gives the command a moment to
unwind, and then removes the unfinished files and ends the process.
"""

import os
import select
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NoReturn

_GRACE_SECONDS = 0.5
_SHOW_CURSOR = b"\x1b[?25h\n"  # a spinner hides it

_raised = threading.Event()
_may_be_caught = threading.Event()


def let_interrupts_be_caught() -> None:
    """A chat or a script may catch the `KeyboardInterrupt` and go on. It is ended only if none could be raised."""
    _may_be_caught.set()


@contextmanager
def interruptible() -> Iterator[None]:
    """A command that sets its own handler, as a server does, is left to it."""
    is_main = threading.current_thread() is threading.main_thread()
    if not is_main or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:  # a background job ignores it
        yield
        return
    _raised.clear()
    _may_be_caught.clear()
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    threading.Thread(target=_watch, args=[reader], name="netkiln-interrupts", daemon=True).start()
    earlier = signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
    signal.signal(signal.SIGINT, _raise_interrupt)
    try:
        yield
    finally:
        # Whatever is being raised: ctypes and extension modules turn an interrupt into errors of their own.
        if _raised.is_set() and not _may_be_caught.is_set():
            _end()
        if signal.getsignal(signal.SIGINT) is _raise_interrupt:
            signal.signal(signal.SIGINT, signal.default_int_handler)
        signal.set_wakeup_fd(earlier)
        os.close(writer)


def _raise_interrupt(*_: object) -> NoReturn:
    _raised.set()
    if not _may_be_caught.is_set():
        sys.unraisablehook = lambda unraisable: None  # objects that were half made complain as they go
    raise KeyboardInterrupt


def _watch(reader: int) -> None:
    while numbers := os.read(reader, 256):
        if signal.SIGINT in numbers and signal.getsignal(signal.SIGINT) is _raise_interrupt:
            time.sleep(_GRACE_SECONDS)
            if not (_may_be_caught.is_set() and _raised.is_set()):
                _end()
            if select.select([reader], [], [], 0)[0]:  # more came meanwhile, which the script has heard too
                os.read(reader, 256)
            _raised.clear()
    os.close(reader)


def _after_fork() -> None:
    """A child's signals are its own."""
    if signal.getsignal(signal.SIGINT) is _raise_interrupt:
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGINT, signal.default_int_handler)


os.register_at_fork(after_in_child=_after_fork)


def _end() -> NoReturn:
    try:
        if files := sys.modules.get("netkiln.base.files"):  # the main thread may be stuck with the import lock
            files.discard_drafts()
        with suppress(OSError):
            if os.isatty(2):
                os.write(2, _SHOW_CURSOR)
    finally:
        os._exit(128 + signal.SIGINT)
