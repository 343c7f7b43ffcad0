"""An artifact, loaded and ready to call."""

import ctypes
import itertools
import os
import secrets
from collections.abc import Mapping
from typing import Any

import numpy as np

from netkiln.base.dtypes import Array
from netkiln.base.errors import CancelledError
from netkiln.formats import abi
from netkiln.formats.kiln import Artifact
from netkiln.runtime.cancellation import Cancellation
from netkiln.runtime.context import Context, address_of
from netkiln.runtime.inputs import as_native, check_names, check_shapes, failed_check
from netkiln.runtime.loader import Library, check_runs_here, shared_pool

_FAILED, _TIMERS, _POLL = int(abi.Context.FAILED), int(abi.Context.TIMERS), int(abi.Context.POLL)
_WAS_CANCELLED = "the run was cancelled"

_seed = secrets.randbits(64)


def _reseed() -> None:
    global _seed
    _seed = secrets.randbits(64)


os.register_at_fork(after_in_child=_reseed)


class Executable:
    """Calls may run at once, from any threads."""

    def __init__(self, artifact: Artifact, threads: int) -> None:
        check_runs_here(artifact.manifest)
        self._artifact, self._threads = artifact, threads
        self._inputs = artifact.manifest.inputs
        self._names = {each.name for each in self._inputs}
        self._pool = shared_pool(artifact.pool_code)
        self._library = Library(artifact.code, abi.ENTRY)
        self._entry = ctypes.CFUNCTYPE(ctypes.c_ssize_t, ctypes.c_void_p)(self._library.address(abi.ENTRY))
        self._idle: list[Context] = []
        self._calls, self._salt = itertools.count(), secrets.randbits(64)

    def run(
        self,
        inputs: Mapping[str, Any],
        timers: Array | None = None,
        seed: int | None = None,
        cancellation: Cancellation | None = None,
    ) -> dict[str, Array]:
        """Adds each kernel's nanoseconds and operations to `timers`. `seed` draws as the reference does."""
        if type(inputs) is not dict or inputs.keys() != self._names:
            check_names(self._inputs, inputs)
        arrays: list[Array | None] = []
        for each in self._inputs:
            array = inputs.get(each.name)
            is_ready = type(array) is np.ndarray and array.dtype == each.dtype and array.flags.carray
            arrays.append(array if is_ready or each.name not in inputs else as_native(each, array))
        shapes = [None if array is None else array.shape for array in arrays]
        try:
            context = self._idle.pop()
        except IndexError:
            context = Context(self._artifact, self._pool, self._threads)
        try:
            if not context.has_shapes(shapes):
                check_shapes(self._inputs, shapes)
                context.set_shapes(shapes)
            context.prepare(arrays)
            context.random[:] = [_seed ^ self._salt, next(self._calls) << 32] if seed is None else [seed, 0]
            words = context.words
            words[_TIMERS] = 0 if timers is None else address_of(timers)
            words[_POLL] = context.callbacks.poll()
            words[_FAILED] = 0
            if self._entry(words) if cancellation is None else self._call_until(cancellation, context):
                raise self._failure(context, shapes)
            return context.take_outputs()
        finally:
            self._idle.append(context)

    def _call_until(self, cancellation: Cancellation, context: Context) -> int:
        with cancellation.watching(context):
            if cancellation.is_cancelled:
                raise CancelledError(_WAS_CANCELLED)
            return int(self._entry(context.words))

    def _failure(self, context: Context, shapes: list[tuple[int, ...] | None]) -> BaseException:
        context.release_working_memory()
        interruption, context.interruption = context.interruption, None
        check = context.words[_FAILED]
        if check == abi.CANCELLED:
            return interruption or CancelledError(_WAS_CANCELLED)
        return interruption or failed_check(self._artifact.manifest, check, list(context.details), shapes)
