"""Keeps Python out of the device's guard, which autograd calls from C++ functions where an exception aborts.

PyTorch's guard for Python devices calls Python only to learn the device's type. That call fails while a hook's
exception is pending, and also runs the handlers of signals, so Ctrl-C would kill the process.
"""

import ctypes
import functools
from collections.abc import Callable
from typing import Any

import torch

from netkiln.lang import pair
from netkiln.runtime.loader import Library

_TYPE = int(torch._C._autograd.DeviceType.PrivateUse1.value)
_REGISTRY = "_ZN3c104impl26device_guard_impl_registryE"  # c10::impl::device_guard_impl_registry
# Among the virtual methods in c10/core/impl/DeviceGuardImplInterface.h, the places of those that ask for the type.
_METHODS = {"type": 0, "exchangeDevice": 1, "getDevice": 2, "getStream": 5, "getNewStream": 8, "exchangeStream": 9}
_HEADER, _MOST_METHODS = 2, 32  # words of a virtual table


def answer_natively() -> None:
    """Gives the registered guard a copy of its virtual table, in which those methods return a constant.

    One function serves them all: in registers, the type, the device 0 and its stream 0 are all the words (type, 0).
    """
    registry = (ctypes.c_size_t * (_TYPE + 1)).in_dll(ctypes.CDLL(torch._C.__file__), _REGISTRY)
    pointer, word = ctypes.c_size_t.from_address(registry[_TYPE]), ctypes.sizeof(ctypes.c_size_t)
    table = (ctypes.c_size_t * (_HEADER + _MOST_METHODS))()
    ctypes.memmove(table, pointer.value - _HEADER * word, ctypes.sizeof(table))
    library = Library(pair.pair_object(_TYPE, 0), pair.NAME)
    for place in _METHODS.values():
        table[_HEADER + place] = library.address(pair.NAME)
    library.keep_forever()
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(table))  # the guard outlives the interpreter
    pointer.value = ctypes.addressof(table) + _HEADER * word


def on_this_thread(run_backward: Callable[..., Any]) -> Callable[..., Any]:
    """PyTorch makes its threads for devices at the first backward pass, and never for one that is added later."""

    @functools.wraps(run_backward)
    def run(*args: Any, **kwargs: Any) -> Any:
        with torch.autograd.set_multithreading_enabled(False):
            return run_backward(*args, **kwargs)

    return run
