"""Calls a kernel on tensors of known sizes. Every eager operator comes through `Launch.run`, so it does little."""

import ctypes
import math
from array import array
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from netkiln.base.limits import MAX_THREADS
from netkiln.compiler.plan.memory import TOO_LARGE
from netkiln.formats.abi import Buffer
from netkiln.formats.abi import Context as Word
from netkiln.frontends.aten.errors import Invalid, OutOfRange
from netkiln.ir import Symbol, dim
from netkiln.ir.types import fill_message
from netkiln.runtime.callbacks import Callbacks
from netkiln.runtime.context import address_of
from netkiln.runtime.loader import Pool
from netkiln.torch import random
from netkiln.torch.kernels import Kernel, Result, with_numbers
from netkiln.torch.layouts import Ints, dense_strides
from netkiln.torch.memory import allocate
from netkiln.torch.tensors import Blank, blank

_STRIDE = len(Buffer)
_DATA, _CAPACITY, _SHAPE = map(int, Buffer)
_WEIGHTS, _BUFFERS, _THREADS = int(Word.WEIGHTS), int(Word.BUFFERS), int(Word.THREADS)
_POLL = int(Word.POLL)
_ARENA_BYTES = 256 * 1024  # that a frame keeps. A call that needs more borrows it from the pool


class IndexOutOfRange(OutOfRange, RuntimeError):
    """PyTorch raises an IndexError for some operators and a RuntimeError for others."""


class _Frame:
    """The context of one call at a time, for any kernel."""

    def __init__(self, pool: Pool) -> None:
        self.arena, self._arena_owner = allocate(_ARENA_BYTES)
        self.buffers = array("q")
        self.borrowed: dict[int, object] = {}
        self.interruption: BaseException | None = None
        self.details, self.random = (ctypes.c_int64 * 2)(), (ctypes.c_uint64 * 2)()
        self.callbacks = Callbacks(self)
        self.words = array("q", [0] * len(Word))
        self.words[Word.RESERVE] = self.callbacks.reserve
        self.words[Word.POOL], self.words[Word.PARALLEL] = address_of(pool.memory), pool.parallel
        self.words[Word.CLOCK] = pool.clock
        self.words[Word.DETAILS] = ctypes.addressof(self.details)
        self.words[Word.RANDOM] = ctypes.addressof(self.random)
        self.address = self.words.buffer_info()[0]

    def reserve(self, buffer: int, nbytes: int, keep: int) -> int:
        at, capacity = _STRIDE * buffer, nbytes * 2 if keep else nbytes
        address, owner = allocate(capacity)
        ctypes.memmove(address, self.buffers[at + _DATA], keep)
        self.buffers[at + _DATA], self.buffers[at + _CAPACITY], self.borrowed[buffer] = address, capacity, owner
        return 0


_idle: list[_Frame] = []


class Output(NamedTuple):
    result: Result
    shape: Ints | None  # None if it depends on data


class Launch:
    def __init__(self, kernel: Kernel, values: Mapping[Symbol, int], device: torch.device) -> None:
        self.kernel, self._values, self._device, self._code = kernel, values, device, kernel.code
        self.outputs = [Output(each, self._evaluate(each.shape)) for each in kernel.results if each]
        self.is_sized = all(output.shape is not None for output in self.outputs)
        if self._code is None:
            return
        shapes = [*map(self._evaluate, kernel.input_shapes), *(len(each.result.shape) * (0,) for each in self.outputs)]
        self._has_steps = len(self._code.manifest.kernels) > 1  # between which Ctrl-C can end it
        self._shapes = [array("q", [*(shape or ()), 0]) for shape in shapes]
        self._first_output, self._weights = len(kernel.input_shapes), address_of(self._code.weights)
        self._buffers = array("q", [0] * (_STRIDE * self._code.manifest.buffers))
        for position, shape in enumerate(self._shapes):
            self._buffers[_STRIDE * position + _SHAPE] = shape.buffer_info()[0]
        capacities = [0 if shape is None else math.prod(shape) * each.dtype.itemsize for each, shape in self.outputs]
        for position, capacity in enumerate([*capacities, _ARENA_BYTES], self._first_output):
            self._buffers[_STRIDE * position + _CAPACITY] = capacity
        self._addresses = slice(_STRIDE * kernel.extra_sizes, _STRIDE * (len(shapes) + 1), _STRIDE)

    def _evaluate(self, shape: Sequence[Any]) -> Ints | None:
        is_known = dim.symbols_of(*shape) <= self._values.keys()
        return tuple(dim.evaluate(size, self._values) for size in shape) if is_known else None

    def blank_for(self, result: Result, shape: Ints) -> Blank:
        return blank(shape, dense_strides(shape, result.order), result.dtype, self._device)

    def run(self, addresses: list[int], generator: torch.Generator | None, found: list[Tensor] | None = None) -> None:
        """`addresses` has the inputs', then the outputs'. With `found`, the outputs are allocated and put there."""
        code = self._code
        if code is None:
            return
        try:
            frame = _idle.pop()
        except IndexError:
            frame = _Frame(code.pool)
        addresses.append(frame.arena)
        buffers = frame.buffers = self._buffers[:]
        buffers[self._addresses] = array("q", addresses)
        shapes = None if found is None else self._leave_outputs_open(buffers)
        words, threads = frame.words, torch.get_num_threads()
        words[_WEIGHTS], words[_BUFFERS] = self._weights, buffers.buffer_info()[0]
        words[_THREADS] = threads if threads < MAX_THREADS else MAX_THREADS
        words[_POLL] = frame.callbacks.poll() if self._has_steps else 0
        if self.kernel.is_random:
            frame.random[0], frame.random[1] = random.STATE.draw(generator)
        try:
            if code.entry(frame.address):
                raise self._failure(frame)
            if found is not None and shapes is not None:
                found += self._collect(buffers, shapes)
        finally:
            if frame.borrowed:
                frame.borrowed.clear()
            _idle.append(frame)

    def _leave_outputs_open(self, buffers: "array[int]") -> "list[array[int]]":
        shapes = [each[:] for each in self._shapes[self._first_output :]]
        for position, shape in enumerate(shapes, self._first_output):
            buffers[_STRIDE * position + _CAPACITY], buffers[_STRIDE * position + _SHAPE] = 0, shape.buffer_info()[0]
        return shapes

    def _collect(self, buffers: "array[int]", shapes: "list[array[int]]") -> list[Tensor]:
        tensors = []
        for position, ((result, _), stored) in enumerate(zip(self.outputs, shapes, strict=True), self._first_output):
            shape = tuple(stored[result.order.index(axis)] for axis in range(len(result.order)))
            tensor, address = self.blank_for(result, shape)()
            ctypes.memmove(address, buffers[_STRIDE * position + _DATA], tensor.nbytes)
            tensors.append(tensor)
        return tensors

    def _failure(self, frame: _Frame) -> BaseException:
        interruption, frame.interruption = frame.interruption, None
        if interruption:
            frame.words[Word.FAILED] = 0
            return interruption
        assert self._code
        check = self._code.manifest.checks[frame.words[Word.FAILED] - 1]
        message = with_numbers(fill_message(check, *frame.details), self._values)
        kind = (
            torch.OutOfMemoryError if TOO_LARGE in check else IndexOutOfRange if "index" in check.lower() else Invalid
        )
        return kind(message)
