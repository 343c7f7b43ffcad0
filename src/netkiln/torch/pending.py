"""The device's kernels that have been queued, and may not have run.

Generating a token, Python takes as long to issue the operators as they take to run, so the two go on side by side.
Only the main thread queues, and whatever else touches the device's memory calls `finish` first.
"""

import atexit
import ctypes
import os
import threading
from array import array
from collections import deque
from collections.abc import Callable
from functools import partial

import numpy as np

from netkiln.base.pages import fresh_pages
from netkiln.compiler.emit.call_queue import DEPTH, FINISH, SUBMIT, Call, Queue, queue_object
from netkiln.lang import targets
from netkiln.runtime.context import WORD, Context, Words
from netkiln.runtime.loader import Code, Library, address_of

# For each call that may be waiting, what keeps its code and its memory alive.
owners: deque[object] = deque(maxlen=DEPTH + 1)
submitter = threading.main_thread().ident
submit: Callable[[int, bytes], None]
_queue: "_Queue | None" = None


class _Queue:
    def __init__(self, context: Context) -> None:
        global submit
        library, self._context = Library(queue_object(targets.resolve("host")), SUBMIT, FINISH), context
        self._words = fresh_pages(Queue.SIZE).view(np.intp)
        # Its thread outlives the interpreter, so the code and the memory must too.
        library.keep_forever()
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))
        submit, self.finish = (
            partial(ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * count)(library.address(name)), address_of(self._words))
            for name, count in ((SUBMIT, 3), (FINISH, 1))
        )
        self.reset()

    def reset(self) -> None:
        self._words[:] = 0
        self._words[Queue.CONTEXT // self._words.itemsize] = self._context.words_address

    def check(self) -> None:
        """Kernels that data can make fail are not queued, so it is memory that ran out, or Ctrl-C as it was found."""
        if self._words[flag := Queue.HAS_FAILED // self._words.itemsize]:
            self._words[flag] = 0
            raise self._context.failure(lambda check, details: RuntimeError("an earlier operator on the device failed"))


def prepare(code: Code, table: Words, first: int, count: int, context: Context) -> Words:
    """The record of a call that is given `count` buffers from `first`. All calls share the first one's `context`."""
    global _queue
    _queue = _queue or _Queue(context)
    entry = ctypes.cast(code.entry, ctypes.c_void_p).value or 0  # type: ignore[arg-type]
    return array(WORD, [entry, code.weights_address, Call.BUFFERS + len(table), first, count, 0, *table])


def finish() -> None:
    if owners and _queue:
        _queue.finish()
        if threading.get_ident() == submitter:
            owners.clear()
        _queue.check()


def _close() -> None:
    global submitter
    finish()
    submitter = None


def _after_fork() -> None:
    global submitter
    submitter = threading.get_ident()
    owners.clear()
    if _queue:
        _queue.reset()


atexit.register(_close)
os.register_at_fork(before=finish, after_in_child=_after_fork)
