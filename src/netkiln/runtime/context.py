"""The context of a call: the words that the entry function reads, and the memory behind them."""

import ctypes
import math
import mmap
import weakref
from collections import deque
from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from netkiln.base import system
from netkiln.base.dtypes import Array
from netkiln.base.errors import InputError
from netkiln.base.pages import fresh_pages, map_pages
from netkiln.formats.abi import ALIGNMENT, Buffer
from netkiln.formats.abi import Context as Word
from netkiln.formats.kiln import Artifact
from netkiln.runtime.callbacks import Callbacks
from netkiln.runtime.loader import Pool

_LARGE = 128 * 1024  # from here on malloc maps fresh pages, whose faults can cost more than the arithmetic
_STRIDE = len(Buffer)
_DATA, _CAPACITY, _SHAPE = map(int, Buffer)


def address_of(array: Array) -> int:
    return int(array.ctypes.data)


def _aligned(nbytes: int) -> Array:
    if nbytes >= _LARGE:
        return fresh_pages(nbytes)
    room = np.empty(nbytes + ALIGNMENT, np.uint8)
    return room[-address_of(room) % ALIGNMENT :][:nbytes]


class _OutputPool:
    """Memory for one output. Large pieces come back here when the user has dropped every view of them."""

    def __init__(self) -> None:
        self._free: deque[mmap.mmap] = deque(maxlen=2)

    def take(self, nbytes: int) -> Array:
        if nbytes < _LARGE:
            return np.empty(nbytes, np.uint8)
        pages = self._free.pop() if self._free else None
        if pages is None or not nbytes <= len(pages) <= 4 * nbytes:
            pages = map_pages(nbytes + nbytes // 4)  # with room for an output that grows, such as a key-value cache
        array = np.frombuffer(pages, np.uint8)
        weakref.finalize(array, self._free.append, pages).atexit = False
        return array


class Context:
    """Serves one call at a time, and keeps its working memory for the next."""

    def __init__(self, artifact: Artifact, pool: Pool, threads: int) -> None:
        manifest = artifact.manifest
        self._outputs = manifest.outputs
        self._first_output, tensors = len(manifest.inputs), (*manifest.inputs, *manifest.outputs)
        self._output_pools = [_OutputPool() for _ in manifest.outputs]
        self._expected_bytes = [0] * len(manifest.outputs)
        self._memory: list[Array | None] = [None] * manifest.buffers
        self._shapes = [(ctypes.c_ssize_t * (len(tensor.shape) + 1))() for tensor in tensors]
        self._buffers = (ctypes.c_ssize_t * (_STRIDE * manifest.buffers))()
        self._input_shapes: Sequence[tuple[int, ...] | None] | None = None
        for position, shape in enumerate(self._shapes):
            self._buffers[_STRIDE * position + _SHAPE] = ctypes.addressof(shape)
        self.details, self.random = (ctypes.c_int64 * 2)(), (ctypes.c_uint64 * 2)()
        self.interruption: BaseException | None = None
        self.callbacks = Callbacks(self)
        self.words = (ctypes.c_ssize_t * len(Word))()
        self.words[Word.WEIGHTS] = address_of(artifact.weights)
        self.words[Word.BUFFERS] = ctypes.addressof(self._buffers)
        self.words[Word.RESERVE] = self.callbacks.reserve
        self.words[Word.THREADS] = threads
        self.words[Word.POOL] = address_of(pool.memory)
        self.words[Word.PARALLEL] = pool.parallel
        self.words[Word.DETAILS] = ctypes.addressof(self.details)
        self.words[Word.RANDOM] = ctypes.addressof(self.random)
        self.words[Word.CLOCK] = pool.clock

    def has_shapes(self, shapes: Sequence[tuple[int, ...] | None]) -> bool:
        return shapes == self._input_shapes

    def set_shapes(self, shapes: Sequence[tuple[int, ...] | None]) -> None:
        self._input_shapes = None
        for position, (shape, words) in enumerate(zip(shapes, self._shapes, strict=False)):
            self._buffers[_STRIDE * position + _SHAPE] = 0 if shape is None else ctypes.addressof(words)
            words[: len(shape or ())] = [*(shape or ())]
        self._expected_bytes = [0] * len(self._outputs)
        self._input_shapes = shapes

    def prepare(self, arrays: Sequence[Array | None]) -> None:
        """Points at the inputs, and supplies outputs as large as the last, which saves asking for them."""
        for position, array in enumerate(arrays):
            if array is not None:
                self._buffers[_STRIDE * position + _DATA] = address_of(array)
        for position, nbytes in enumerate(self._expected_bytes):
            try:
                memory = self._output_pools[position].take(nbytes)
            except OSError:  # this call may need far less, and will ask
                memory = np.empty(0, np.uint8)
            self._install(self._first_output + position, memory)

    def take_outputs(self) -> dict[str, Array]:
        results = {}
        for position, (name, dtype, declared, _) in enumerate(self._outputs):
            buffer = self._first_output + position
            memory, self._memory[buffer] = self._memory[buffer], None
            assert memory is not None
            shape = self._shapes[buffer][: len(declared)]
            self._expected_bytes[position] = math.prod(shape) * dtype.itemsize
            try:
                results[name] = np.ndarray(shape, dtype, memory)
            except ValueError:  # it is empty, but its other axes overflow
                raise InputError(f"output '{name}' would have the shape {tuple(shape)}, which is too large") from None
        return results

    def release_working_memory(self) -> None:
        for buffer in range(self._first_output, len(self._memory)):
            self._memory[buffer], self._buffers[_STRIDE * buffer + _CAPACITY] = None, 0

    def _install(self, buffer: int, memory: Array) -> None:
        self._buffers[_STRIDE * buffer + _CAPACITY] = 0
        self._memory[buffer] = memory
        self._buffers[_STRIDE * buffer + _DATA] = address_of(memory)
        self._buffers[_STRIDE * buffer + _CAPACITY] = memory.nbytes

    def reserve(self, buffer: int, nbytes: int, keep: int) -> int:
        old, output = self._memory[buffer], buffer - self._first_output
        # The system would grant more than it has, and kill the process when the pages are touched.
        room = system.memory_bytes() - keep
        if nbytes >= _LARGE:
            room -= sum(each.nbytes for each in self._memory if each is not None and each is not old)
        if nbytes > room:
            return 1
        wanted = min(nbytes * 2, room) if keep else nbytes
        with suppress(MemoryError, OSError):
            memory = self._output_pools[output].take(wanted) if output < len(self._outputs) else _aligned(wanted)
            if keep and old is not None:
                memory[:keep] = old[:keep]
            self._install(buffer, memory)
            return 0
        return 1
