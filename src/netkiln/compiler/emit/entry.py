"""Emits the entry function: it checks the inputs' shapes, lays out the arena and runs the program.

Calls of kernels are rows of a table, and other actions come in functions of bounded size. So the time that LLVM
takes stays linear in the size of the model.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import numpy as np

from netkiln.base.dtypes import BOOL, INT64, UINT64
from netkiln.base.limits import MAX_SIZE
from netkiln.compiler.plan.memory import TOO_LARGE
from netkiln.compiler.plan.program import (
    CONTEXT,
    NEXT_POLL,
    WEIGHTS,
    ZERO,
    Action,
    Assign,
    Branch,
    Copy,
    Input,
    Location,
    Program,
    Read,
    Repeat,
    Require,
    Reserve,
    Run,
    Write,
)
from netkiln.formats import abi
from netkiln.formats.abi import Buffer, Context
from netkiln.ir import Shape, Size, Symbol, dim
from netkiln.kernels.core.launch import THREADS, Argument, has_failed, report_failure
from netkiln.lang import Expr, Function, Kernel, Module, Pointer, PointerTo, greater_of, lesser_of, select
from netkiln.lang.sizes import CheckedSizeEmitter

_ACTIONS_PER_FUNCTION = 32
_OVERFLOW = "a size overflows 64 bits"
_REGISTERS = PointerTo(INT64)


def emit_entry(module: Module, program: Program) -> None:
    overflow = program.add_check("", _OVERFLOW)

    def write(k: Kernel, context: Pointer) -> None:
        registers = k.stack(INT64, program.registers + 1)
        registers[ZERO], registers[CONTEXT] = 0, context.address
        registers[WEIGHTS] = k.pointer(context[Context.WEIGHTS]).address
        registers[NEXT_POLL] = 0
        failed = context + Context.FAILED
        earlier = failed.atomic_load()
        with k.when(earlier > 0, likely=False):
            failed.replace_if(earlier, 0)
        frame = _Frame(k, program, registers, overflow)
        frame.set_symbol(THREADS, context[Context.THREADS].to(INT64))
        seen: set[Symbol] = set()
        frame.in_parts(lambda part, each: part.take_input(each[0], each[1], seen), list(enumerate(program.inputs)))
        frame.in_parts(_Frame.share, list(program.shared))
        frame.run(program.actions[:checks])
        frame.lay_out_arena()
        frame.run(program.actions[checks:])
        outputs = list(enumerate(program.output_shapes, len(program.inputs)))
        frame.in_parts(lambda part, each: part.give_shape(*each), outputs)
        k.leave(k.constant(0, context.dtype))

    # The checks of the inputs' sizes come first: the arena's sizes mean nothing unless they hold.
    checks = next((n for n, action in enumerate(program.actions) if not isinstance(action, Require)), 0)
    for symbol in (THREADS, *(symbol for each in program.inputs for symbol in dim.symbols_of(*each.shape))):
        program.register_of(symbol)
    program.share_nested_sizes(dim.symbols_of(THREADS.dim, *(size for each in program.inputs for size in each.shape)))
    word = module.target.word
    module.function(abi.ENTRY, [PointerTo(word)], write, returns=word, exported=True)


class _Frame:
    """Emits actions into one function, which returns 1 as soon as the call has failed."""

    def __init__(self, k: Kernel, program: Program, registers: Pointer, overflow: int) -> None:
        self.k, self.program, self.registers, self.overflow = k, program, registers, overflow
        self.word = k.target.word
        self.context = k.pointer(registers[CONTEXT], self.word)
        k.find_symbol = lambda symbol: registers[program.symbols[symbol]]

    def emitter(self, computing: dim.Call | None = None) -> CheckedSizeEmitter:
        def known(call: dim.Call) -> tuple[Expr, Expr] | None:
            if call is computing or call not in self.program.shared:
                return None
            value, overflowed = self.program.shared[call]
            return self.registers[value], self.registers[overflowed].differs(0)

        return CheckedSizeEmitter(self.k, known)

    def share(self, call: dim.Call) -> None:
        """An overflow is an error only where the size is used."""
        emitter, (value, overflowed) = self.emitter(call), self.program.shared[call]
        self.registers[value] = emitter.emit(call.dim)
        self.registers[overflowed] = emitter.overflowed.to(INT64)

    def set_symbol(self, symbol: Symbol, value: Expr) -> None:
        self.registers[self.program.symbols[symbol]] = value

    def buffer(self, position: int) -> Pointer:
        return self.k.pointer(self.context[Context.BUFFERS], self.word) + position * len(Buffer)

    def address(self, location: Location) -> Expr:
        return self.registers[location.register] + location.offset

    def leave_if(self, failed: Expr) -> None:
        with self.k.when(failed, likely=False):
            self.k.leave(self.k.constant(1, self.word))

    def fail_if(self, condition: Expr, check: int | Expr, *details: Expr | Size) -> None:
        def write(k: Kernel, context: Pointer, *arguments: Expr) -> None:
            report_failure(k, context, *arguments)

        k, fail = self.k, self.k.module.function("fail", [PointerTo(self.word), *[INT64] * 3], write)
        with k.when(condition, likely=False):
            k.call(fail, self.context, *map(k.size, (check, *details, 0, 0)[:3]))
            k.leave(k.constant(1, self.word))

    def size(self, size: Size) -> Expr:
        emitter = self.emitter()
        result = emitter.emit(size)
        if not isinstance(size, int) and not dim.as_symbol(size):
            self.fail_if(emitter.overflowed, self.overflow)
        return result

    def byte_count(self, factors: Shape, check: int) -> Expr:
        emitter = self.emitter()
        nbytes = reduce(emitter.multiply, map(emitter.emit, factors))
        self.fail_if(emitter.overflowed, self.overflow)
        self.fail_if(nbytes.to(UINT64) > self.largest, check, nbytes)
        return nbytes

    @property
    def largest(self) -> int:
        return min(MAX_SIZE, 2 ** (self.k.target.pointer_bits - 1) - 1)

    def take_input(self, position: int, input: Input, seen: set[Symbol]) -> None:
        k, buffer = self.k, self.buffer(position)
        data, sizes = k.pointer(buffer[Buffer.DATA]).address, k.pointer(buffer[Buffer.SHAPE], self.word)
        is_given = buffer[Buffer.SHAPE].differs(0)
        if input.default:
            location, shape = input.default
            data = select(is_given, data, self.address(location))
            sizes = sizes.only_if(is_given, k.global_pointer(k.module.table(np.array(shape, self.word))))
        else:
            self.fail_if(~is_given, self.program.add_check("", f"input '{input.name}' is missing"))
        self.registers[input.register] = data
        for axis, size in enumerate(input.shape):
            given, symbol = sizes[axis].to(INT64), dim.as_symbol(size)
            if symbol and symbol not in seen:
                seen.add(symbol)
                self.set_symbol(symbol, lesser_of(greater_of(given, 0), MAX_SIZE))
            check = self.program.add_check("", f"input '{input.name}' has size {{0}} on axis {axis}, not {{1}}")
            self.fail_if(given.differs(k.size(size)), check, given, size)

    def give_shape(self, position: int, shape: Shape) -> None:
        sizes = self.k.pointer(self.buffer(position)[Buffer.SHAPE], self.word)
        for axis, size in enumerate(shape):
            sizes[axis] = self.size(size).to(self.word)

    def lay_out_arena(self) -> None:
        """Gives each slot its offset, reserves the total, and then turns the offsets into addresses."""
        k, slots, total = self.k, list(self.program.slots.items()), self.program.registers
        self.registers[total] = 0
        for start in range(0, len(slots), _ACTIONS_PER_FUNCTION):
            self.call_part(_Frame.place_slots, slots[start : start + _ACTIONS_PER_FUNCTION])
        arena = len(self.program.inputs) + len(self.program.output_shapes)
        base = self.reserve(arena, self.registers[total], k.constant(0), self.program.add_check("", TOO_LARGE))
        table = k.global_pointer(k.module.table(np.array(list(self.program.slots), np.int64)), INT64)
        with k.loop(len(slots)) as slot:
            self.registers[table[slot]] += base

    def place_slots(self, slots: Sequence[tuple[int, dict[Shape, int]]]) -> None:
        total = self.program.registers  # one more register than the program knows of
        for register, sizes in slots:
            nbytes = reduce(greater_of, [self.byte_count(factors, check) for factors, check in sizes.items()])
            self.registers[register] = self.registers[total]
            self.registers[total] += (nbytes + (abi.ALIGNMENT - 1)) & -abi.ALIGNMENT

    def reserve(self, buffer: int, nbytes: Expr, keep: Expr, check: int) -> Expr:
        k, word = self.k, self.word
        with k.when(nbytes > self.buffer(buffer)[Buffer.CAPACITY].to(INT64), likely=False):
            self.fail_if(nbytes > self.largest, check, nbytes)
            arguments = k.constant(buffer, word), nbytes.to(word), keep.to(word)
            status = k.call(k.pointer(self.context[Context.RESERVE]), self.context, *arguments, returns=word)
            self.fail_if(status.differs(0), check, nbytes)
        return k.pointer(self.buffer(buffer)[Buffer.DATA]).address

    def call_part(self, method: Callable[[_Frame, Any], None], items: Sequence[object]) -> None:
        def write(k: Kernel, registers: Pointer) -> None:
            method(_Frame(k, self.program, registers, self.overflow), items)
            k.leave(k.constant(0, self.word))

        part = self.k.module.function("part", [_REGISTERS], write, returns=self.word, key=object())
        self.leave_if(self.k.call(part, self.registers, returns=self.word).differs(0))

    def in_parts(self, emit: Callable[[_Frame, Any], None], items: Sequence[object]) -> None:
        if len(items) <= _ACTIONS_PER_FUNCTION:
            for item in items:
                emit(self, item)
            return
        share = max(_ACTIONS_PER_FUNCTION, -(-len(items) // _ACTIONS_PER_FUNCTION))
        for start in range(0, len(items), share):
            self.call_part(lambda part, some: part.in_parts(emit, some), items[start : start + share])

    def run(self, actions: Sequence[Action]) -> None:
        self.in_parts(_Frame.emit, actions)

    def emit(self, action: Action) -> None:
        k, registers = self.k, self.registers
        match action:
            case Assign(sizes):
                for register, value in [(register, self.size(size)) for register, size in sizes]:
                    registers[register] = value
            case Read(register, source, dtype):
                value = k.pointer(self.address(source), dtype).load().to(INT64)
                registers[register] = lesser_of(greater_of(value, -MAX_SIZE), MAX_SIZE)
            case Write(destination, size):
                k.pointer(self.address(destination), INT64).store(self.size(size))
            case Require(margin, sizes, check):
                self.fail_if(self.size(margin) < 0, check, *sizes)
            case Reserve(register, buffer, factors, check, keep):
                registers[register] = self.reserve(buffer, self.byte_count(factors, check), k.size(keep), check)
            case Copy(destination, source, nbytes, skip):
                place = k.pointer(self.address(destination) + k.size(skip))
                place.copy_from(k.pointer(self.address(source)), k.size(nbytes))
            case Run(first, stop):
                runner = _call_runner(k.module, self.program)
                self.leave_if(k.call(runner, registers, k.constant(first), k.constant(stop), returns=BOOL))
            case Branch(condition, if_nonzero, if_zero):
                for block, actions in zip(
                    k.branch(self.size(condition).differs(0)), (if_nonzero, if_zero), strict=True
                ):
                    with block:
                        self.call_part(_Frame.run, actions)
            case Repeat(condition, body):
                with k.loop_while(lambda: self.size(condition).differs(0)):
                    self.call_part(_Frame.run, body)
                    if not any(isinstance(each, Run) for each in body):
                        self.leave_if(k.call(_must_stop(k.module), registers, returns=BOOL))


def _must_stop(module: Module) -> Function:
    """`must_stop(registers)` polls the caller if it is time to, and tells whether the call failed or is cancelled."""

    def write(k: Kernel, registers: Pointer) -> None:
        word = k.target.word
        context = k.pointer(registers[CONTEXT], word)
        with k.when(context[Context.POLL].differs(0)):
            now, due = k.call(k.pointer(context[Context.CLOCK]), returns=INT64), registers[NEXT_POLL]
            with k.when(now >= due, likely=False):
                registers[NEXT_POLL] = now + abi.POLL_NANOSECONDS
                with k.when(due.differs(0)):  # the first look only starts the wait
                    answer = k.call(k.pointer(context[Context.POLL]), context, returns=word)
                    with k.when(answer.differs(0)):
                        context[Context.FAILED] = abi.CANCELLED
        k.leave(has_failed(context))

    return module.function("must_stop", [_REGISTERS], write, returns=BOOL)


def _call_runner(module: Module, program: Program) -> Function:
    """`run(registers, first, stop)` launches those calls, and returns whether one failed."""

    def write(k: Kernel, registers: Pointer, first: Expr, stop: Expr) -> None:
        word, calls = k.target.word, program.calls
        locations = [location for call in calls for location in (call.flops, *call.arguments)]
        starts = np.cumsum([0, *(1 + len(call.arguments) for call in calls)], dtype=np.int64)
        location_table = k.global_pointer(module.table(np.array(locations, np.int64)), INT64)
        start_table = k.global_pointer(module.table(starts), INT64)
        functions = k.global_pointer(module.function_table([call.function for call in calls]), word)
        values = k.stack(INT64, int(np.diff(starts).max()))
        context, arguments = k.pointer(registers[CONTEXT], word), values + 1
        timers, clock = k.pointer(context[Context.TIMERS], INT64), k.pointer(context[Context.CLOCK])
        is_timed, threads = context[Context.TIMERS].differs(0), context[Context.THREADS]
        with k.loop(stop, first) as call:
            start = start_table[call]
            with k.loop(start_table[call + 1], start) as row:
                values[row - start] = registers[location_table[2 * row]] + location_table[2 * row + 1]
            with k.when(is_timed):
                timers[2 * call] -= k.call(clock, returns=INT64)
            function, tasks = k.pointer(functions[call]), arguments[Argument.TASKS]
            shared, inline = k.branch((tasks > 1) & (threads > 1))
            with shared:
                pool = k.pointer(context[Context.POOL])
                k.call(k.pointer(context[Context.PARALLEL]), pool, function, arguments, tasks.to(word), threads)
            with inline, k.loop(tasks) as task:
                k.call(function, arguments, task.to(word), k.constant(0, word))
            with k.when(is_timed):
                timers[2 * call] += k.call(clock, returns=INT64)
                timers[2 * call + 1] += values[0]
            with k.when(k.call(_must_stop(module), registers, returns=BOOL), likely=False):
                k.leave(k.constant(True, BOOL))
        k.leave(k.constant(False, BOOL))

    return module.function("run", [_REGISTERS, INT64, INT64], write, returns=BOOL)
