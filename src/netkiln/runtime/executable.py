"""An artifact, loaded and ready to call."""

import ctypes
import itertools
import os
import secrets
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from netkiln.base import system
from netkiln.base.dtypes import Array
from netkiln.base.errors import InputError
from netkiln.base.pages import fresh_pages
from netkiln.formats.kiln import Artifact
from netkiln.runtime.arrays import ArrayContext
from netkiln.runtime.cancellation import Cancellation
from netkiln.runtime.inputs import as_native, check_names, check_shapes, failed_check
from netkiln.runtime.loader import Code, address_of, check_runs_here
from netkiln.runtime.pages import Memory
from netkiln.runtime.session import Session, step_sessions

_DRAW_BITS = 32  # of the random counter, which one call's draws have to themselves
_NOTHING: Mapping[str, Array] = {}

_seed = secrets.randbits(64)


def _reseed() -> None:
    global _seed
    _seed = secrets.randbits(64)


os.register_at_fork(after_in_child=_reseed)


class _Allocated(NamedTuple):
    address: int
    pages: Array


class Executable:
    """Calls may run at once, from any threads."""

    bound = _NOTHING

    def __init__(self, artifact: Artifact, threads: int) -> None:
        check_runs_here(artifact.manifest)
        self._code, self._threads = Code(artifact), threads
        self.manifest, self._inputs = artifact.manifest, artifact.manifest.inputs
        self._names = {each.name for each in self._inputs}
        self._idle: list[ArrayContext] = []
        self._calls, self._salt = itertools.count(), secrets.randbits(64)

    def run(
        self,
        inputs: Mapping[str, Any],
        timers: Array | None = None,
        seed: int | None = None,
        cancellation: Cancellation | None = None,
    ) -> dict[str, Array]:
        """Adds each kernel's nanoseconds and operations to `timers`. `seed` draws as the reference does."""
        if self.manifest.has_state:
            options = {"timers": timers, "seed": seed, "cancellation": cancellation}
            return step_sessions(self, [Session(self)], [inputs], **options)[0]
        return self.call(inputs, _NOTHING, timers=timers, seed=seed, cancellation=cancellation)

    def call(
        self,
        inputs: Mapping[str, Any],
        reused: Mapping[str, Array],
        *,
        timers: Array | None = None,
        seed: int | None = None,
        cancellation: Cancellation | None = None,
    ) -> dict[str, Array]:
        """As `Callee` describes it. The state's inputs hold addresses, so they must not come from a user."""
        if type(inputs) is not dict or inputs.keys() != self._names:
            check_names(self._inputs, inputs)
        arrays = [as_native(each, inputs[each.name]) if each.name in inputs else None for each in self._inputs]
        shapes = [None if array is None else array.shape for array in arrays]
        try:
            context = self._idle.pop()
        except IndexError:
            context = ArrayContext(self._code.manifest, self._code.pool)
        try:
            if shapes != context.input_shapes:
                check_shapes(self._inputs, shapes)
                context.set_shapes(shapes)
            context.prepare(arrays, reused)
            if seed is None:
                context.random[:] = [_seed ^ self._salt, next(self._calls) << _DRAW_BITS]
            else:
                context.random[:] = [seed, 0]
            context.set_timers(0 if timers is None else address_of(timers))
            if self._call(context, cancellation):
                context.release_working_memory()
                raise context.failure(lambda check, details: failed_check(self._code.manifest, check, details, shapes))
            return context.take_outputs()
        finally:
            self._idle.append(context)

    def allocate(self, nbytes: int) -> Memory:
        if nbytes <= system.memory_bytes():
            with suppress(OSError):
                pages = fresh_pages(nbytes)
                return _Allocated(address_of(pages), pages)
        raise InputError(f"{nbytes:,} more bytes of a session's KV cache do not fit in memory")

    def copy_memory(self, destination: int, source: int, nbytes: int) -> None:
        ctypes.memmove(destination, source, nbytes)

    def _call(self, context: ArrayContext, cancellation: Cancellation | None) -> int:
        context.set_cancelled(False)  # the last call may have been cancelled as it ended
        if cancellation is None:
            return context.call(self._code, self._threads, polls=True)
        with cancellation.watching(context):
            return context.call(self._code, self._threads, polls=True)
