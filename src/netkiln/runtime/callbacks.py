"""How compiled code calls back into Python: for memory, and to let the handlers of signals run.

No exception can pass through native code, so a callback keeps it in its owner's `interruption` and returns 1.

The handler of a signal that came during the call, such as Ctrl-C, runs at the first bytecode that Python reaches.
In a function that is before any `try`, but a generator resumes inside one. So only built-ins lead up to it:
ctypes calls a `_Request` class with the arguments, and converts the result with `__index__`, which sends it on.
"""

import ctypes
import weakref
from collections.abc import Generator
from functools import partial
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from netkiln.runtime.context import Context

_WORD = ctypes.c_ssize_t
_RESERVE = ctypes.CFUNCTYPE(_WORD, _WORD, _WORD, _WORD, _WORD)
_POLL = ctypes.CFUNCTYPE(_WORD, _WORD)


class _Request(ctypes.Structure):
    """A poll gives only the context, and so asks for no bytes."""

    _fields_ = tuple((name, _WORD) for name in ("context", "buffer", "nbytes", "keep"))


def callbacks_for(owner: "Context") -> tuple[Any, Any]:
    """The C functions for the context's words `RESERVE` and `POLL`."""
    server = _serve(weakref.proxy(owner))  # a cycle would keep the memory until the next collection
    next(server)
    bind_send = partial(partial, server.send)  # request -> a function that sends it
    request = type("Request", (_Request,), {"__index__": property(bind_send)})
    return _RESERVE(request), _POLL(request)


def _serve(owner: "Context") -> Generator[int, _Request, None]:
    while True:
        try:
            request = yield 1  # the answer to the request that raised, if one did
            while True:
                status = owner.reserve(request.buffer, request.nbytes, request.keep) if request.nbytes else 0
                request = yield status
        except GeneratorExit:
            return
        except BaseException as error:
            owner.interruption = error
