"""Calls a kernel on tensors of known sizes. Every eager operator comes through `Launch.run`, so it does little."""

import ctypes
import math
import struct
from array import array
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from threading import get_ident
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from netkiln import ops
from netkiln.base.errors import CheckKind
from netkiln.base.limits import MAX_SIZE, MAX_THREADS
from netkiln.base.pages import fresh_pages
from netkiln.compiler.emit.call_queue import MOST_BUFFERS
from netkiln.formats.abi import Context as Word
from netkiln.formats.kiln import Artifact
from netkiln.frontends.aten.complex_numbers import from_pairs, part_type, to_pairs
from netkiln.frontends.aten.dtypes import converted, tensor_of, to_torch
from netkiln.frontends.aten.errors import Invalid, OutOfRange
from netkiln.ir import Graph, Size, Symbol, Value, dim
from netkiln.ir.types import fill_message
from netkiln.ops.dynamic import RANDOM_STATE, READ_SIZES
from netkiln.ops.fourier import Complex
from netkiln.ops.indexing import OUT_OF_RANGE
from netkiln.runtime.context import WORD, Context, Words, buffer_table, data_words, shape_words
from netkiln.runtime.loader import Code, Pool
from netkiln.torch import pending, random
from netkiln.torch.layouts import Ints, dense_strides
from netkiln.torch.memory import allocate
from netkiln.torch.tensors import Blank, blank

_PAGED_BYTES = 16 * 1024
_ARENA_BYTES = 256 * 1024  # that a frame keeps. A call that needs more borrows it from the pool
# A queued kernel has a thread less. One that takes longer than this would lose more by that than Python gains.
_QUEUED_SECONDS = 0.0005


class IndexOutOfRange(OutOfRange, RuntimeError):
    """PyTorch raises an IndexError for some operators and a RuntimeError for others."""


_ERRORS = {CheckKind.MEMORY: torch.OutOfMemoryError, CheckKind.INDEX: IndexOutOfRange, CheckKind.OTHER: Invalid}


class Result(NamedTuple):
    dtype: torch.dtype
    shape: tuple[Size, ...]
    order: Ints
    computed_as: torch.dtype

    @property
    def stored_rank(self) -> int:
        """The parts of a complex number are a last axis."""
        return len(self.shape) + self.dtype.is_complex


@dataclass(frozen=True)
class Kernel:
    code: Code | None  # None if there is nothing to compute
    extra_sizes: int  # the first inputs only give values to the symbols that no tensor has
    input_shapes: tuple[tuple[Size, ...], ...]
    results: tuple[Result | None, ...]
    is_random: bool
    overwrites: bool = False  # whether its result may be given its first operand's memory, most of which stays
    checks_data: bool = True  # whether its operands' values can make it fail


def operand_in(stored: Value, dtype: torch.dtype, view: Callable[[Value], Value]) -> Any:
    """The `view` of an input that holds a tensor of `dtype`."""
    return from_pairs(stored).map(view) if dtype.is_complex else view(stored)


def stored_input(name: str, shape: Sequence[Any], dtype: torch.dtype) -> Value:
    return ops.placeholder(name, [*shape, *[2] * dtype.is_complex], part_type(dtype))


def stored_output(result: Any, order: Ints | None, dtype: torch.dtype | None = None) -> tuple[Value, Result]:
    """What an operator gave, with its axes in `order` if that fits it, and converted to `dtype`."""
    parts = result if isinstance(result, Complex) else Complex(tensor_of(result))
    shape, own = parts.real.shape, to_torch(parts.real.dtype)
    own = torch.promote_types(own, torch.chalf) if isinstance(result, Complex) else own
    order, dtype = order if order and len(order) == len(shape) else tuple(range(len(shape))), dtype or own
    parts = parts.map(lambda part: ops.transpose(converted(part, part_type(dtype)), order))
    return to_pairs(parts) if dtype.is_complex else parts.real, Result(dtype, shape, order, own)


def draws(graph: Graph) -> bool:
    """Whether it needs random numbers."""
    return any(node.op is RANDOM_STATE or any(map(draws, node.subgraphs)) for node in graph.nodes)


def checks_data(graph: Graph, artifact: Artifact) -> bool:
    has_indices = any(check.endswith(OUT_OF_RANGE) for check in artifact.manifest.checks)
    return has_indices or any(node.op is READ_SIZES or node.subgraphs for node in graph.nodes)


def load(artifact: Artifact) -> Code:
    # A mapped file would hold a descriptor for each kernel. Packed weights are read faster from whole pages.
    is_large = artifact.weights.nbytes >= _PAGED_BYTES
    weights = fresh_pages(artifact.weights.nbytes) if is_large else np.empty_like(artifact.weights)
    weights[:] = artifact.weights
    return Code(replace(artifact, weights=weights))


class _Frame(Context):
    """Serves any kernel, with memory from the tensors' pool."""

    def __init__(self, pool: Pool) -> None:
        super().__init__(pool)
        self.arena, self._arena_owner = allocate(_ARENA_BYTES)
        self.borrowed: dict[int, object] = {}

    def reserve(self, buffer: int, nbytes: int, keep: int) -> int:
        capacity = nbytes * 2 if keep else nbytes
        address, owner = allocate(capacity)
        ctypes.memmove(address, self.address(buffer), keep)
        self.install(buffer, address, capacity)
        self.borrowed[buffer] = owner
        return 0


class _QueueFrame(_Frame):
    def reserve(self, buffer: int, nbytes: int, keep: int) -> int:
        """The queue has its own copy of each call's table."""
        self.table = _Table.from_address(self._words[Word.BUFFERS])  # type: ignore[assignment]
        return super().reserve(buffer, nbytes, keep)


_Table = ctypes.c_ssize_t * (MAX_SIZE // 8)
_idle: list[_Frame] = []
_queued: list[_Frame] = []  # the queue's one


def _queue_frame(code: Code) -> _Frame:
    if not _queued:
        _queued.append(_QueueFrame(code.pool))
    return _queued[0]


class Output(NamedTuple):
    result: Result
    shape: Ints | None  # None if it depends on data


class Launch:
    """`values` are in the order of the blanks that their symbols leave in the checks' messages, if they leave any."""

    def __init__(self, kernel: Kernel, values: Mapping[Symbol, int], device: torch.device) -> None:
        self.kernel, self._values, self._device, self._code = kernel, values, device, kernel.code
        self.outputs = [Output(each, self._evaluate(each.shape)) for each in kernel.results if each]
        self.is_sized = all(output.shape is not None for output in self.outputs)
        self._record: Words | None = None  # for the queue, once a run has been quick
        if self._code is None:
            return
        self._has_steps = len(self._code.manifest.kernels) > 1  # between which Ctrl-C can end it
        self._input_shapes = [shape_words(self._evaluate(shape) or ()) for shape in kernel.input_shapes]
        sizes = [0 if shape is None else math.prod(shape) * each.dtype.itemsize for each, shape in self.outputs]
        self._table, self._output_shapes = self._new_table(self._code, sizes)  # the table points into them
        arena = len(kernel.input_shapes) + len(self.outputs)
        self._addresses = data_words(kernel.extra_sizes, arena + 1)

    def _new_table(self, code: Code, output_bytes: Sequence[int]) -> tuple[Words, list[Words]]:
        """The buffers, and the words in which the code leaves the outputs' shapes."""
        shapes = [shape_words([0] * each.result.stored_rank) for each in self.outputs]
        capacities = [*(0 for _ in self._input_shapes), *output_bytes, _ARENA_BYTES]
        return buffer_table(code.manifest.buffers, [*self._input_shapes, *shapes], capacities), shapes

    def _evaluate(self, shape: Sequence[Any]) -> Ints | None:
        is_known = dim.symbols_of(*shape) <= self._values.keys()
        return tuple(dim.evaluate(size, self._values) for size in shape) if is_known else None

    def blank_for(self, result: Result, shape: Ints, device: torch.device | None = None) -> Blank:
        return blank(shape, dense_strides(shape, result.order), result.dtype, device or self._device)

    def compute(self, addresses: list[int], blanks: Sequence[Blank], generator: torch.Generator | None) -> list[Tensor]:
        """Runs into new tensors, which `blanks` make unless their sizes depend on data."""
        tensors: list[Tensor] = []
        for make in blanks:
            tensor, address = make()
            tensors.append(tensor)
            addresses.append(address)
        if self.is_sized:
            self.run(addresses, generator)
        else:
            self.run(addresses + [0] * len(self.outputs), generator, tensors)
        return tensors

    def start(self, addresses: list[int], owners: list[Any], leads: bool) -> None:
        """Queues the kernel if it `leads` or others are waiting, and otherwise runs it. `owners` hold its memory."""
        threads = torch.get_num_threads()
        if not ((leads or pending.owners) and 1 < threads <= MAX_THREADS and get_ident() == pending.submitter):
            self.run(addresses, None)
        elif self._record:
            try:
                pending.submit(self._record_address, self._pack(threads, *addresses))
            finally:  # even after Ctrl-C
                pending.owners.append((self, owners))
        else:
            pending.finish()
            count, began = len(addresses), perf_counter()
            self.run(addresses, None)
            if perf_counter() - began < _QUEUED_SECONDS:
                self._prepare_record(count)

    def _prepare_record(self, count: int) -> None:
        code = self._code
        if code and not self.kernel.checks_data and code.manifest.buffers <= MOST_BUFFERS:
            frame, table, first = _queue_frame(code), self._table[:], self.kernel.extra_sizes
            table[data_words(first + count, first + count + 1)] = array(WORD, [frame.arena])
            record = pending.prepare(code, table, first, count, frame)
            self._record_address, self._pack = record.buffer_info()[0], struct.Struct(f"{count + 1}N").pack
            self._record = record

    def run(self, addresses: list[int], generator: torch.Generator | None, found: list[Tensor] | None = None) -> None:
        """`addresses` has the inputs', then the outputs'. With `found`, the outputs are allocated and put there."""
        code = self._code
        if code is None:
            return
        if pending.owners:
            pending.finish()
        try:
            frame = _idle.pop()
        except IndexError:
            frame = _Frame(code.pool)
        if found is None:
            frame.table = self._table[:]
        else:
            frame.table, shapes = self._new_table(code, [0] * len(self.outputs))
        addresses.append(frame.arena)
        frame.table[self._addresses] = array(WORD, addresses)
        if self.kernel.is_random:
            frame.random[0], frame.random[1] = random.STATE.draw(generator)
        threads = torch.get_num_threads()
        try:
            if frame.call(code, threads if threads < MAX_THREADS else MAX_THREADS, self._has_steps):
                raise frame.failure(self._explain)
            if found is not None:
                found += self._collect(frame, shapes)
        finally:
            if frame.borrowed:
                frame.borrowed.clear()
            _idle.append(frame)

    def _collect(self, frame: _Frame, shapes: Sequence[Words]) -> list[Tensor]:
        tensors = []
        for position, (result, _) in enumerate(self.outputs):
            shape = tuple(shapes[position][result.order.index(axis)] for axis in range(len(result.order)))
            tensor, address = self.blank_for(result, shape)()
            ctypes.memmove(address, frame.address(len(self._input_shapes) + position), tensor.nbytes)
            tensors.append(tensor)
        return tensors

    def _explain(self, check: int, details: Sequence[int]) -> Exception:
        assert self._code
        manifest = self._code.manifest
        message = fill_message(manifest.checks[check - 1], *details, *self._values.values())
        return _ERRORS[manifest.check_kinds[check - 1]](message)
