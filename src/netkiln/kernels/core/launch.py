"""What a kernel is to the compiler, and what it is given when it runs."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from enum import IntEnum
from typing import Protocol

from netkiln.base.dtypes import INT64, DType
from netkiln.base.limits import MAX_THREADS
from netkiln.formats.abi import ALIGNMENT, Context
from netkiln.ir import Size, Symbol, dim
from netkiln.ir.dim import Atom, Call
from netkiln.kernels.core.formula import Index
from netkiln.lang import Expr, Function, Kernel, Module, Pointer, PointerTo, Target

THREADS = Symbol("threads", 1, MAX_THREADS)
BAND = Symbol("band")  # which it is, for kernels that take a picture a band at a time


class KernelSpec(Protocol):
    """A kernel with everything decided but its symbolic sizes. Equal ones compile once.

    Its work comes in `units` that may run in any order and at once, each of which `emit` takes from `launch.units()`.
    """

    @property
    def units(self) -> Size: ...

    @property
    def work(self) -> Size:
        """Roughly the number of operations on single elements."""
        ...

    @property
    def scratch_bytes(self) -> Size:
        """Of the memory that each thread needs for itself."""
        ...

    def emit(self, k: Kernel, launch: "Launch") -> None: ...


def task_count(kernel: KernelSpec, target: Target) -> Size:
    """The same number for each thread or, if the work repays fewer, one each for some of them."""
    threads, repaid = THREADS.dim, kernel.work // target.tuning.work_per_task
    for_all = dim.minimum(repaid // threads, target.tuning.tasks_per_thread) * threads
    return dim.minimum(kernel.units, dim.maximum(for_all, dim.clamp(repaid, 1, threads)))


def scratch_stride(kernel: KernelSpec) -> Size:
    return dim.ceil_div(kernel.scratch_bytes, ALIGNMENT) * ALIGNMENT


class Argument(IntEnum):
    """The arguments of every task, all int64. The operands' addresses follow, then the sizes' values."""

    TASKS = 0
    CONTEXT = 1
    FIRST_CHECK = 2
    SCRATCH = 3


def report_failure(k: Kernel, context: Pointer, check: Expr, first: Expr, second: Expr) -> None:
    """Only a call's first failure is kept."""
    with k.when((context + Context.FAILED).replace_if(0, (check + 1).to(context.dtype))):
        details = k.pointer(context[Context.DETAILS], INT64)
        details[0], details[1] = first, second


def has_failed(context: Pointer) -> Expr:
    return (context + Context.FAILED).atomic_load().differs(0)


class Launch:
    """One task's view of its arguments."""

    def __init__(self, k: Kernel, kernel: KernelSpec, operands: int, arguments: Pointer, task: Expr, worker: Expr):
        self._k, self._kernel, self._arguments = k, kernel, arguments
        self._task, self._worker = task.to(INT64), worker.to(INT64)
        self._first_size = len(Argument) + operands
        self.sizes: dict[Atom, Expr] = {}
        self._stand_ins: Sequence[int | Pointer] | None = None
        k.find_symbol, k.find_call = self._size_argument, self._find_call

    def _argument(self, position: int) -> Expr:
        with self._k.at_start():
            return self._arguments[position]

    def _size_argument(self, atom: Atom) -> Expr:
        if atom not in self.sizes:
            self.sizes[atom] = self._argument(self._first_size + len(self.sizes))
        return self.sizes[atom]

    def _find_call(self, call: Call) -> Expr | None:
        """The entry function computes a deeply nested size once, where kernels would repeat it at each use."""
        is_passed = call.depth > 2 and not any(isinstance(symbol, Index) for symbol in call.symbols)
        return self._size_argument(call) if is_passed else None

    def operand(self, position: int, dtype: DType) -> Pointer:
        found = position if self._stand_ins is None else self._stand_ins[position]
        if isinstance(found, Pointer):
            return found.to(dtype)
        return self._k.pointer(self._argument(len(Argument) + found), dtype)

    def is_given(self, position: int) -> bool:
        """Whether the operand comes from outside this kernel, which writes the others before it reads them."""
        return self._stand_ins is None or not isinstance(self._stand_ins[position], Pointer)

    def for_part(self, operands: Sequence[int | Pointer]) -> "Launch":
        """For a kernel within this one, each of whose operands is one of this one's, or other memory."""
        part = copy.copy(self)
        part._stand_ins = operands
        return part

    def scratch(self, dtype: DType) -> Pointer:
        offset = self._worker * self._k.size(scratch_stride(self._kernel))
        return self._k.pointer(self._argument(Argument.SCRATCH) + offset, dtype)

    @property
    def context(self) -> Pointer:
        return self._k.pointer(self._argument(Argument.CONTEXT), self._k.target.word)

    def fail(self, check: int, first: Expr, second: Expr) -> None:
        """Makes the call fail once this kernel is done. The kernel goes on, and must stay within its memory."""
        report_failure(self._k, self.context, self._argument(Argument.FIRST_CHECK) + check, first, second)

    @contextmanager
    def units(self) -> Iterator[Expr]:
        """A parallel loop: this task takes its even share of the kernel's units."""
        k, tasks = self._k, self._argument(Argument.TASKS)
        if self._kernel.units == 1:
            yield k.constant(0)
            return
        total = k.size(self._kernel.units)
        with k.loop(total * (self._task + 1) // tasks, start=total * self._task // tasks) as unit:
            yield unit


@dataclass(frozen=True)
class Task:
    function: Function
    sizes: tuple[Atom, ...]


def emit_task(module: Module, kernel: KernelSpec, operands: int, number: int) -> Task:
    launches: list[Launch] = []

    def write(k: Kernel, arguments: Pointer, task: Expr, worker: Expr) -> None:
        launches.append(Launch(k, kernel, operands, arguments, task, worker))
        with k.when(has_failed(launches[0].context), likely=False):
            k.leave()
        kernel.emit(k, launches[0])

    word = module.target.word
    function = module.function(type(kernel).__name__, [PointerTo(INT64), word, word], write, key=number)
    return Task(function, tuple(launches[0].sizes))
