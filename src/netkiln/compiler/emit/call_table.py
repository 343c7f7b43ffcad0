"""Emits each kernel once, and the loop that launches them from a table.

A call is a row of that table and no code, so the time that LLVM takes does not grow with the number of layers.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from netkiln.base.dtypes import BOOL, INT64
from netkiln.compiler.emit.registers import Registers
from netkiln.compiler.plan.program import CONTEXT, ZERO, Action, Assign, Branch, Call, Location, Plan, Read, Repeat
from netkiln.formats import abi
from netkiln.formats.abi import Context
from netkiln.ir import Size, Symbol
from netkiln.kernels.core.launch import Argument, KernelSpec, Task, emit_task, has_failed
from netkiln.lang import Expr, Function, Kernel, Module, Pointer, PointerTo

_REGISTERS = PointerTo(INT64)


class Compute(NamedTuple):
    """Sets a register to a size that calls take as an argument."""

    register: int
    size: Size


class Run(NamedTuple):
    """Launches the rows from `first` up to `stop`."""

    first: int
    stop: int


class _Row(NamedTuple):
    function: Function
    flops: Location
    arguments: tuple[Location, ...]


class CallTable:
    def __init__(self, module: Module, plan: Plan, registers: Registers) -> None:
        self._module, self._registers = module, registers
        self._tasks: dict[KernelSpec, Task] = {}
        self.rows: list[_Row] = []
        self._numbers: dict[Call, int] = {}
        self._needs: dict[Call, list[Compute]] = {}  # the sizes that a call is the first to take
        self._tabulate(plan.actions)
        registers.share_nested_sizes(plan, (each.size for needs in self._needs.values() for each in needs))

    def with_runs(self, actions: Sequence[Action]) -> Iterator[Action | Compute | Run]:
        """The actions, with each stretch of calls as its sizes and then one run."""
        for is_call, stretch in itertools.groupby(actions, lambda action: isinstance(action, Call)):
            if not is_call:
                yield from stretch
                continue
            calls = [each for each in stretch if isinstance(each, Call)]
            yield from (size for call in calls for size in self._needs[call])
            yield Run(self._numbers[calls[0]], self._numbers[calls[-1]] + 1)

    def _tabulate(self, actions: Sequence[Action]) -> None:
        """Also gives a register to each symbol that the actions set."""
        computed: dict[Size, int] = {}
        for action in actions:
            match action:
                case Call():
                    self._add_row(action, computed)
                case Assign(sizes):
                    for symbol, _ in sizes:
                        self._registers.of(symbol)
                case Read(symbol):
                    self._registers.of(symbol)
                case Branch(_, if_nonzero, if_zero):
                    self._tabulate(if_nonzero)
                    self._tabulate(if_zero)
                case Repeat(_, body):
                    self._tabulate(body)

    def _add_row(self, call: Call, computed: dict[Size, int]) -> None:
        kernel, registers = call.step.kernel, self._registers
        if kernel not in self._tasks:
            self._tasks[kernel] = emit_task(self._module, kernel, len(call.operands), len(self._tasks))
        task = self._tasks[kernel]
        self._numbers[call], self._needs[call] = len(self.rows), []

        def locate(size: Size) -> Location:
            if isinstance(size, int):
                return Location(ZERO, min(size, 2**63 - 1))
            if size not in computed:
                computed[size] = registers.new()
                self._needs[call].append(Compute(computed[size], size))
            return Location(computed[size])

        fixed = locate(call.tasks), Location(CONTEXT), Location(ZERO, call.first_check), call.scratch  # as `Argument`
        sizes = [Location(registers.of(atom)) if isinstance(atom, Symbol) else locate(atom.dim) for atom in task.sizes]
        self.rows.append(_Row(task.function, locate(call.step.flops), (*fixed, *call.operands, *sizes)))


def must_stop_function(module: Module, next_poll: int) -> Function:
    """`must_stop(registers)` polls the caller if it is time to, and tells whether the call failed or is cancelled."""

    def write(k: Kernel, registers: Pointer) -> None:
        word = k.target.word
        context = k.pointer(registers[CONTEXT], word)
        with k.when(context[Context.POLL].differs(0)):
            now, due = k.call(k.pointer(context[Context.CLOCK]), returns=INT64), registers[next_poll]
            with k.when(now >= due, likely=False):
                registers[next_poll] = now + abi.POLL_NANOSECONDS
                with k.when(due.differs(0)):  # the first look only starts the wait
                    answer = k.call(k.pointer(context[Context.POLL]), context, returns=word)
                    with k.when(answer.differs(0)):
                        context[Context.FAILED] = abi.CANCELLED
        k.leave(has_failed(context))

    return module.function("must_stop", [_REGISTERS], write, returns=BOOL)


def runner_function(module: Module, rows: Sequence[_Row], next_poll: int) -> Function:
    """`run(registers, first, stop)` launches those rows, and returns whether the call must stop."""

    def write(k: Kernel, registers: Pointer, first: Expr, stop: Expr) -> None:
        word = k.target.word
        locations = [location for row in rows for location in (row.flops, *row.arguments)]
        starts = np.cumsum([0, *(1 + len(row.arguments) for row in rows)], dtype=np.int64)
        location_table = k.global_pointer(module.table(np.array(locations, np.int64)), INT64)
        start_table = k.global_pointer(module.table(starts), INT64)
        functions = k.global_pointer(module.function_table([row.function for row in rows]), word)
        values = k.stack(INT64, int(np.diff(starts).max()))
        context, arguments = k.pointer(registers[CONTEXT], word), values + 1
        timers, clock = k.pointer(context[Context.TIMERS], INT64), k.pointer(context[Context.CLOCK])
        is_timed, threads = context[Context.TIMERS].differs(0), context[Context.THREADS]
        with k.loop(stop, first) as call:
            start = start_table[call]
            with k.loop(start_table[call + 1], start) as entry:
                values[entry - start] = registers[location_table[2 * entry]] + location_table[2 * entry + 1]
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
            with k.when(k.call(must_stop_function(module, next_poll), registers, returns=BOOL), likely=False):
                k.leave(k.constant(True, BOOL))
        k.leave(k.constant(False, BOOL))

    return module.function("run", [_REGISTERS, INT64, INT64], write, returns=BOOL)
