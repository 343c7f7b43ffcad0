"""Emits the entry function: it checks the inputs' shapes, lays out the arena and runs the plan.

Actions come in functions of bounded size, so the time that LLVM takes stays linear in the size of the model.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from netkiln.base.dtypes import BOOL, INT64, UINT64
from netkiln.base.errors import CheckKind
from netkiln.base.limits import MAX_SIZE
from netkiln.compiler.emit.call_table import CallTable, Compute, Run, must_stop_function, runner_function
from netkiln.compiler.emit.registers import Registers
from netkiln.compiler.plan import program
from netkiln.compiler.plan.memory import TOO_LARGE
from netkiln.compiler.plan.program import CONTEXT, WEIGHTS, ZERO, Action, Checks, Input, Location, Plan
from netkiln.formats import abi
from netkiln.formats.abi import Buffer, Context
from netkiln.ir import Shape, Size, Symbol, dim
from netkiln.kernels.core.launch import THREADS, report_failure
from netkiln.lang import Expr, Kernel, Module, Pointer, PointerTo, greater_of, lesser_of, select
from netkiln.lang.sizes import CheckedSizeEmitter

_ACTIONS_PER_FUNCTION = 32
_OVERFLOW = "a size overflows 64 bits"
_REGISTERS = PointerTo(INT64)


class _Entry(NamedTuple):
    """What all of the entry's functions share."""

    plan: Plan
    layout: Registers
    table: CallTable
    checks: Checks
    overflow: int  # the check


def emit_entry(module: Module, plan: Plan, *, registers: Registers, table: CallTable, checks: Checks) -> None:
    entry = _Entry(plan, registers, table, checks, overflow=checks.add("", _OVERFLOW))
    # The checks of the inputs' sizes come first: the arena's sizes mean nothing unless they hold.
    leading = next((n for n, action in enumerate(plan.actions) if not isinstance(action, program.Require)), 0)

    def write(k: Kernel, context: Pointer) -> None:
        values = k.stack(INT64, registers.count)
        values[ZERO], values[CONTEXT], values[registers.next_poll] = 0, context.address, 0
        values[WEIGHTS] = k.pointer(context[Context.WEIGHTS]).address
        _forget_failure(k, context)
        frame = _Frame(k, entry, values)
        frame.set_symbol(THREADS, context[Context.THREADS].to(INT64))
        seen: set[Symbol] = set()
        frame.in_parts(lambda part, each: part.take_input(each[0], each[1], seen), list(enumerate(plan.inputs)))
        frame.in_parts(_Frame.share, list(registers.shared))
        frame.run(plan.actions[:leading])
        frame.lay_out_arena()
        frame.run(plan.actions[leading:])
        outputs = list(enumerate((value.shape for value in plan.graph.outputs.values()), len(plan.inputs)))
        frame.in_parts(lambda part, each: part.give_shape(*each), outputs)
        k.leave(k.constant(0, context.dtype))

    word = module.target.word
    module.function(abi.ENTRY, [PointerTo(word)], write, returns=word, exported=True)


def _forget_failure(k: Kernel, context: Pointer) -> None:
    """That of an earlier call. A cancellation, which may come at any moment, stays."""
    failed = context + Context.FAILED
    earlier = failed.atomic_load()
    with k.when(earlier > 0, likely=False):
        failed.replace_if(earlier, 0)


class _Frame:
    """Emits actions into one function, which returns 1 as soon as the call has failed."""

    def __init__(self, k: Kernel, entry: _Entry, registers: Pointer) -> None:
        self.k, self.entry, self.registers = k, entry, registers
        self.plan, self.layout, self.table, self.checks, self.overflow = entry
        self.word = k.target.word
        self.most_bytes = min(MAX_SIZE, 2 ** (k.target.pointer_bits - 1) - 1)
        self.context = k.pointer(registers[CONTEXT], self.word)
        k.find_symbol = lambda symbol: registers[entry.layout.symbols[symbol]]

    def emitter(self, computing: dim.Call | None = None) -> CheckedSizeEmitter:
        def known(call: dim.Call) -> tuple[Expr, Expr] | None:
            if call is computing or call not in self.layout.shared:
                return None
            value, overflowed = self.layout.shared[call]
            return self.registers[value], self.registers[overflowed].differs(0)

        return CheckedSizeEmitter(self.k, known)

    def share(self, call: dim.Call) -> None:
        """An overflow is an error only where the size is used."""
        emitter, (value, overflowed) = self.emitter(call), self.layout.shared[call]
        self.registers[value] = emitter.emit(call.dim)
        self.registers[overflowed] = emitter.overflowed.to(INT64)

    def set_symbol(self, symbol: Symbol, value: Expr) -> None:
        self.registers[self.layout.symbols[symbol]] = value

    def buffer(self, position: int) -> Pointer:
        return self.k.pointer(self.context[Context.BUFFERS], self.word) + position * len(Buffer)

    def address(self, location: Location) -> Expr:
        return self.registers[location.register] + location.offset

    def leave_if(self, failed: Expr) -> None:
        with self.k.when(failed, likely=False):
            self.k.leave(self.k.constant(1, self.word))

    def fail_if(self, condition: Expr, check: int | Expr, *details: Expr | Size) -> None:
        k, fail = self.k, self.k.module.function("fail", [PointerTo(self.word), *[INT64] * 3], report_failure)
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
        nbytes = emitter.combine("mul", map(emitter.emit, factors))
        self.fail_if(emitter.overflowed, self.overflow)
        self.fail_if(nbytes.to(UINT64) > self.most_bytes, check, nbytes)
        return nbytes

    def take_input(self, position: int, input: Input, seen: set[Symbol]) -> None:
        k, buffer = self.k, self.buffer(position)
        data, sizes = k.pointer(buffer[Buffer.DATA]).address, k.pointer(buffer[Buffer.SHAPE], self.word)
        is_given = buffer[Buffer.SHAPE].differs(0)
        if input.default:
            location, shape = input.default
            data = select(is_given, data, self.address(location))
            sizes = sizes.only_if(is_given, k.global_pointer(k.module.table(np.array(shape, self.word))))
        else:
            self.fail_if(~is_given, self.checks.add("", f"input '{input.name}' is missing"))
        self.registers[input.register] = data
        for axis, size in enumerate(input.shape):
            given, symbol = sizes[axis].to(INT64), dim.as_symbol(size)
            if symbol and symbol not in seen:
                seen.add(symbol)
                self.set_symbol(symbol, lesser_of(greater_of(given, 0), MAX_SIZE))
            check = self.checks.add("", f"input '{input.name}' has size {{0}} on axis {axis}, not {{1}}")
            self.fail_if(given.differs(k.size(size)), check, given, size)

    def give_shape(self, position: int, shape: Shape) -> None:
        sizes = self.k.pointer(self.buffer(position)[Buffer.SHAPE], self.word)
        for axis, size in enumerate(shape):
            sizes[axis] = self.size(size).to(self.word)

    def lay_out_arena(self) -> None:
        """Gives each slot its offset, reserves the total, and then turns the offsets into addresses."""
        k, slots, total = self.k, list(self.plan.slots.items()), self.layout.arena_bytes
        self.registers[total] = 0
        for start in range(0, len(slots), _ACTIONS_PER_FUNCTION):
            self.call_part(_Frame.place_slots, slots[start : start + _ACTIONS_PER_FUNCTION])
        arena = len(self.plan.inputs) + len(self.plan.graph.outputs)
        check = self.checks.add("", TOO_LARGE, CheckKind.MEMORY)
        base = self.reserve(arena, self.registers[total], k.constant(0), check)
        table = k.global_pointer(k.module.table(np.array(list(self.plan.slots), np.int64)), INT64)
        with k.loop(len(slots)) as slot:
            self.registers[table[slot]] += base

    def place_slots(self, slots: Sequence[tuple[int, dict[Shape, int]]]) -> None:
        total = self.layout.arena_bytes
        for register, sizes in slots:
            nbytes = reduce(greater_of, [self.byte_count(factors, check) for factors, check in sizes.items()])
            self.registers[register] = self.registers[total]
            self.registers[total] += (nbytes + (abi.ALIGNMENT - 1)) & -abi.ALIGNMENT

    def reserve(self, buffer: int, nbytes: Expr, keep: Expr, check: int) -> Expr:
        k, word = self.k, self.word
        with k.when(nbytes > self.buffer(buffer)[Buffer.CAPACITY].to(INT64), likely=False):
            self.fail_if(nbytes > self.most_bytes, check, nbytes)
            arguments = k.constant(buffer, word), nbytes.to(word), keep.to(word)
            status = k.call(k.pointer(self.context[Context.RESERVE]), self.context, *arguments, returns=word)
            self.fail_if(status.differs(0), check, nbytes)
        return k.pointer(self.buffer(buffer)[Buffer.DATA]).address

    def call_part(self, method: Callable[[_Frame, Any], None], items: Sequence[object]) -> None:
        def write(k: Kernel, registers: Pointer) -> None:
            method(_Frame(k, self.entry, registers), items)
            k.leave(k.constant(0, self.word))

        part = self.k.module.function("part", [_REGISTERS], write, returns=self.word, key=object(), is_cold=True)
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
        self.in_parts(_Frame.emit, list(self.table.with_runs(actions)))

    def emit(self, action: Action | Compute | Run) -> None:
        k, registers = self.k, self.registers
        match action:
            case program.Assign(sizes):
                for symbol, value in [(symbol, self.size(size)) for symbol, size in sizes]:
                    self.set_symbol(symbol, value)
            case Compute(register, size):
                registers[register] = self.size(size)
            case program.Read(symbol, source, dtype):
                value = k.pointer(self.address(source), dtype).load().to(INT64)
                self.set_symbol(symbol, lesser_of(greater_of(value, -MAX_SIZE), MAX_SIZE))
            case program.Write(destination, size):
                k.pointer(self.address(destination), INT64).store(self.size(size))
            case program.Require(margin, sizes, check):
                self.fail_if(self.size(margin) < 0, check, *sizes)
            case program.Reserve(register, buffer, factors, check, keep):
                registers[register] = self.reserve(buffer, self.byte_count(factors, check), k.size(keep), check)
            case program.Copy(destination, source, nbytes, skip):
                place, origin = self.address(destination) + k.size(skip), self.address(source)
                with k.when(place.differs(origin)):
                    k.pointer(place).copy_from(k.pointer(origin), k.size(nbytes))
            case Run(first, stop):
                runner = runner_function(k.module, self.table.rows, self.layout.next_poll)
                self.leave_if(k.call(runner, registers, k.constant(first), k.constant(stop), returns=BOOL))
            case program.Branch(condition, if_nonzero, if_zero):
                blocks = k.branch(self.size(condition).differs(0))
                for block, actions in zip(blocks, (if_nonzero, if_zero), strict=True):
                    with block:
                        self.call_part(_Frame.run, actions)
            case program.Repeat(condition, body):
                with k.loop_while(lambda: self.size(condition).differs(0)):
                    self.call_part(_Frame.run, body)
                    if not any(isinstance(each, program.Call) for each in body):
                        must_stop = must_stop_function(k.module, self.layout.next_poll)
                        self.leave_if(k.call(must_stop, registers, returns=BOOL))
