"""A model's calls on NumPy arrays, and the memory behind them."""

import math
import mmap
import weakref
from collections import deque
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from netkiln.base import system
from netkiln.base.dtypes import Array
from netkiln.base.errors import InputError
from netkiln.base.pages import fresh_pages, map_pages
from netkiln.formats.abi import ALIGNMENT
from netkiln.formats.kiln import Manifest
from netkiln.runtime.context import Context, buffer_table, shape_words
from netkiln.runtime.loader import Pool, address_of

_LARGE = 128 * 1024  # from here on malloc maps fresh pages, whose faults can cost more than the arithmetic


def _aligned(nbytes: int) -> Array:
    if nbytes >= _LARGE:
        return fresh_pages(nbytes)
    room = np.empty(nbytes + ALIGNMENT, np.uint8)
    start = -address_of(room) % ALIGNMENT
    return room[start : start + nbytes]


def _take_back(free: deque[mmap.mmap], lent: dict[int, Any], pages: mmap.mmap, _: object) -> None:
    del lent[id(pages)]
    free.append(pages)


class _OutputPool:
    """Memory for one output. Large pieces come back here when the user has dropped every view of them."""

    def __init__(self) -> None:
        self._free: deque[mmap.mmap] = deque(maxlen=2)
        self._lent: dict[int, weakref.ref[Array]] = {}

    def take(self, nbytes: int) -> Array:
        if nbytes < _LARGE:
            return np.empty(nbytes, np.uint8)
        pages = self._free.pop() if self._free else None
        if pages is None or not nbytes <= len(pages) <= 4 * nbytes:
            pages = map_pages(nbytes + nbytes // 4)  # with room for an output that grows, such as a key-value cache
        array = np.frombuffer(pages, np.uint8)
        self._lent[id(pages)] = weakref.ref(array, partial(_take_back, self._free, self._lent, pages))
        return array


class ArrayContext(Context):
    """Serves one model, and keeps its working memory for the next call."""

    def __init__(self, manifest: Manifest, pool: Pool) -> None:
        super().__init__(pool)
        self._outputs, self._first_output = manifest.outputs, len(manifest.inputs)
        self._output_pools = [_OutputPool() for _ in manifest.outputs]
        self._expected_bytes = [0] * len(manifest.outputs)
        self._growing = {each.output for each in manifest.state if each.update == "appends"}
        self._memory: list[Array | None] = [None] * manifest.buffers
        self._shapes = [shape_words(0 for _ in each.shape) for each in (*manifest.inputs, *manifest.outputs)]
        self.table = buffer_table(manifest.buffers, self._shapes)
        self.input_shapes: Sequence[tuple[int, ...] | None] | None = None

    def set_shapes(self, shapes: Sequence[tuple[int, ...] | None]) -> None:
        self.input_shapes = None  # until the table agrees, in case of Ctrl-C
        for buffer, shape in enumerate(shapes):
            if shape is not None:
                self._shapes[buffer] = shape_words(shape)
            self.set_shape(buffer, None if shape is None else self._shapes[buffer])
        self._expected_bytes = [0] * len(self._outputs)
        self.input_shapes = shapes

    def prepare(self, arrays: Sequence[Array | None], reused: Mapping[str, Array]) -> None:
        """Points at the inputs, and supplies outputs as large as the last, which saves asking for them."""
        for position, array in enumerate(arrays):
            if array is not None:
                self.install(position, address_of(array))
        for position, nbytes in enumerate(self._expected_bytes):
            if reused and (earlier := reused.get(self._outputs[position].name)) is not None:
                self._reuse(position, earlier)
                continue
            try:
                memory = self._output_pools[position].take(nbytes)
            except OSError:  # this call may need far less, and will ask
                memory = np.empty(0, np.uint8)
            self._keep(self._first_output + position, memory)

    def _reuse(self, position: int, array: Array) -> None:
        """Offers an output the memory that `array`, one of its earlier values, starts."""
        memory = array.base if isinstance(array.base, np.ndarray) else array
        self._keep(self._first_output + position, memory.reshape(-1).view(np.uint8))

    def take_outputs(self) -> dict[str, Array]:
        results = {}
        for position, (name, dtype, declared, _) in enumerate(self._outputs):
            buffer = self._first_output + position
            memory, self._memory[buffer] = self._memory[buffer], None
            assert memory is not None
            shape = tuple(self._shapes[buffer][: len(declared)])
            self._expected_bytes[position] = math.prod(shape) * dtype.itemsize
            try:
                results[name] = np.ndarray(shape, dtype, memory)
            except ValueError:  # it is empty, but its other axes overflow
                raise InputError(f"output '{name}' would have the shape {shape}, which is too large") from None
        return results

    def release_working_memory(self) -> None:
        for buffer in range(self._first_output, len(self._memory)):
            self.install(buffer, 0)
            self._memory[buffer] = None

    def _keep(self, buffer: int, memory: Array) -> None:
        if self._memory[buffer] is not None:
            self.install(buffer, 0)  # or Ctrl-C could leave the table pointing at memory that was freed
        self._memory[buffer] = memory
        self.install(buffer, address_of(memory), memory.nbytes)

    def reserve(self, buffer: int, nbytes: int, keep: int) -> int:
        old, output = self._memory[buffer], buffer - self._first_output
        is_output = output < len(self._outputs)
        # The system would grant more than it has, and kill the process when the pages are touched.
        room = system.memory_bytes() - keep
        if nbytes >= _LARGE:
            room -= sum(each.nbytes for each in self._memory if each is not None and each is not old)
        if nbytes > room:
            return 1
        will_grow = keep or (is_output and self._outputs[output].name in self._growing)
        wanted = min(nbytes * 2, room) if will_grow else nbytes
        with suppress(MemoryError, OSError):
            memory = self._output_pools[output].take(wanted) if is_output else _aligned(wanted)
            if keep and old is not None:
                memory[:keep] = old[:keep]
            self._keep(buffer, memory)
            return 0
        return 1
