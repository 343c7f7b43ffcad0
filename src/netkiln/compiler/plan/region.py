"""Lays a lowered graph out as a program: its steps in order, their memory, and the checks between them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence

from netkiln.base.dtypes import INT64
from netkiln.compiler.fuse.groups import fuse
from netkiln.compiler.plan.control import schedule_cond, schedule_loop
from netkiln.compiler.plan.memory import Home, Memory, byte_factors
from netkiln.compiler.plan.program import (
    CONTEXT,
    ZERO,
    Action,
    Assign,
    Call,
    Copy,
    Input,
    Location,
    Program,
    Read,
    Repeat,
    Require,
    Run,
)
from netkiln.compiler.select import steps_for
from netkiln.compiler.select.blocks import chain_steps
from netkiln.compiler.select.builder import Bands, Step, Work, touched
from netkiln.ir import Graph, Node, Requirement, Shape, Size, Symbol, Value, dim
from netkiln.kernels.core.launch import BAND, THREADS, KernelSpec, Task, emit_task, scratch_stride, task_count
from netkiln.lang import Module
from netkiln.ops.control import COND, LOOP
from netkiln.ops.core import as_array
from netkiln.ops.dynamic import NEGATIVE_SIZE
from netkiln.ops.indexing import OUT_OF_RANGE


class Schedule:
    """The program for a graph, with its kernels written into `module`."""

    def __init__(self, graph: Graph, module: Module) -> None:
        self.module, self.program = module, Program(buffers=len(graph.inputs))
        self.memory = Memory(self.program)
        self.tasks: dict[KernelSpec, Task] = {}
        self.steps: list[Step] = []
        self.early_symbols = graph.input_symbols | {THREADS}
        for value in graph.inputs:
            name = str(value.name)
            default = graph.defaults.get(name)
            fallback = None if default is None else (self.memory.weight(default).location, default.shape)
            self.program.inputs.append(Input(name, value.shape, self.program.new_register(), fallback))
        outputs = [self.memory.new_buffer() for _ in graph.outputs]
        self.program.buffers += 1  # the arena
        self.program.output_shapes = [value.shape for value in graph.outputs.values()]
        inputs = [Home(Location(each.register)) for each in self.program.inputs]
        self.program.actions = Region(self, graph, inputs, outputs, is_top=True).actions

    def task(self, step: Step) -> Task:
        if step.kernel not in self.tasks:
            task = emit_task(self.module, step.kernel, len(step.operands.addresses), len(self.tasks))
            self.tasks[step.kernel] = task
        return self.tasks[step.kernel]


class Region:
    """The actions of one graph. They leave its outputs in `outputs`, unless that is where they were given."""

    def __init__(
        self, schedule: Schedule, graph: Graph, inputs: Sequence[Home], outputs: Sequence[Home], is_top: bool = False
    ) -> None:
        self.schedule, self.program, self.memory = schedule, schedule.program, schedule.memory
        self.actions: list[Action] = []
        self.homes: dict[Value, Home] = dict(zip(graph.inputs, inputs, strict=True))
        self._is_top, self._unbound = is_top, set(graph.binders)
        self._promised = dict(zip(reversed(graph.outputs.values()), reversed(outputs), strict=True))
        self._size_registers: dict[Size, int] = {}
        self._waiting: dict[Symbol, list[Requirement]] = defaultdict(list)
        self._require(graph.requirements)

        fusion = fuse(graph)
        work: list[Work] = []
        for node in graph.nodes:
            if node in fusion.groups:
                work += steps_for(node, fusion, schedule.module.target)
            elif node.binds or node.subgraphs:
                work.append(node)
        work = chain_steps(work, graph.outputs.values(), schedule.module.target)
        last_use = {value: item for item in work for value in touched(item)}
        for value in [*graph.inputs, *graph.outputs.values()]:
            last_use.pop(value, None)
        for item in work:
            dying = [value for value in touched(item) if last_use.get(value) is item]
            if isinstance(item, Step):
                self._add_step(item, dying)
            elif isinstance(item, Bands):
                self._add_bands(item, dying)
            else:
                self._add_node(item)
            for value in dying:
                if value in self.homes:
                    self.memory.release(self.homes.pop(value))
        for value, home in zip(graph.outputs.values(), outputs, strict=True):
            if self.home(value) is not home:
                self.copy(home, self.home(value), value, value.node.origin)

    def nested(self, graph: Graph, inputs: Sequence[Home], outputs: Sequence[Home]) -> Region:
        return Region(self.schedule, graph, inputs, outputs)

    def home(self, value: Value) -> Home:
        """Where a value that has been computed is."""
        if (array := as_array(value)) is not None:
            return self.memory.weight(array)
        return Home(Location(ZERO)) if value.size == 0 and value not in self.homes else self.homes[value]

    def buffer_for(self, value: Value) -> Home:
        """Gives `value` a buffer that is not yet reserved."""
        self.homes[value] = self._promised.get(value) or self.memory.take_buffer()
        return self.homes[value]

    def copy(self, destination: Home, source: Home, like: Value, origin: str) -> None:
        self.actions.append(self.memory.reserve(destination, byte_factors(like.shape, like.dtype.itemsize), origin))
        self.actions.append(Copy(destination.location, source.location, like.type.nbytes))

    def assign(self, sizes: Iterable[tuple[Symbol, Size]]) -> None:
        self.actions.append(Assign(tuple((self.program.register_of(symbol), size) for symbol, size in sizes)))

    def read(self, symbol: Symbol, source: Location, like: Value) -> None:
        self.actions.append(Read(self.program.register_of(symbol), source, like.dtype))

    def require(self, margin: Size, origin: str, message: str, first: Size, second: Size) -> None:
        self.actions.append(Require(margin, (first, second), self.program.add_check(origin, message)))

    def _require(self, requirements: Iterable[Requirement]) -> None:
        """Each is checked as soon as its symbols have values."""
        for each in requirements:
            if missing := self._unbound & each.symbols:
                self._waiting[next(iter(missing))].append(each)
            else:
                self.require(each.margin, each.origin, each.message, *each.sizes)

    def _add_node(self, node: Node) -> None:
        if node.op is COND:
            schedule_cond(self, node)
        elif node.op is LOOP:
            schedule_loop(self, node)
        else:
            register, offset = self.home(node.inputs[0]).location
            for position, symbol in enumerate(node.binds):
                self.read(symbol, Location(register, offset + position * INT64.itemsize), node.inputs[0])
                if symbol.low == 0:
                    self.require(symbol.dim, node.origin, NEGATIVE_SIZE, symbol.dim, 0)
        self._unbound.difference_update(node.binds)
        self._require([each for symbol in node.binds for each in self._waiting.pop(symbol, ())])

    def _allocate(self, factors: Shape, origin: str, promised: Home | None = None) -> Home:
        if promised is None and self._is_top and dim.symbols_of(*factors) <= self.schedule.early_symbols:
            return self.memory.take_slot(factors, origin)
        home = promised or self.memory.take_buffer()
        self.actions.append(self.memory.reserve(home, factors, origin))
        return home

    def _add_step(self, step: Step, dying: list[Value]) -> None:
        result, origin = step.result, step.result.node.origin
        if result not in self.homes:
            reusable = [value for value in step.overwritable if value in dying and self.home(value).is_shared]
            overwritten = reusable[0] if reusable and result not in self._promised else None
            factors = byte_factors(result.shape, result.dtype.itemsize)
            self.homes[result] = (
                self._allocate(factors, origin, self._promised.get(result))
                if overwritten is None
                else self.homes[overwritten]
            )
        else:
            overwritten = None
        for value in step.statistics:
            factors = byte_factors(value.shape, value.dtype.itemsize)
            self.homes[value] = self._allocate(factors, origin, self._promised.get(value))
        stride = scratch_stride(step.kernel)
        scratch = Home(Location(ZERO)) if stride == 0 else self._allocate((THREADS.dim, stride), origin)
        self._call(step, scratch)
        self.memory.release(scratch)
        if overwritten is not None:
            del self.homes[overwritten]

    def _add_bands(self, bands: Bands, dying: list[Value]) -> None:
        outer = self.actions
        if bands.count != 1:
            self.assign([(BAND, 0)])
            self.actions = []
        for step in bands.steps:
            self._add_step(step, dying)
        if bands.count != 1:
            self.assign([(BAND, BAND.dim + 1)])
            outer.append(Repeat(bands.count - BAND.dim, self.actions))
            self.actions = outer

    def _call(self, step: Step, scratch: Home) -> None:
        program, task = self.program, self.schedule.task(step)
        first_check = len(program.messages)
        for node in step.operands.checks:
            program.add_check(node.origin, OUT_OF_RANGE)
        arguments = [self._size(task_count(step.kernel)), Location(CONTEXT), Location(ZERO, first_check)]
        arguments.append(scratch.location)
        for value, start in step.operands.addresses:
            register, offset = self.home(value).location
            arguments.append(Location(register, offset + start * value.dtype.itemsize))
        for atom in task.sizes:
            arguments.append(Location(program.register_of(atom)) if isinstance(atom, Symbol) else self._size(atom.dim))
        program.calls.append(Call(task.function, self._size(step.flops), tuple(arguments)))
        self.schedule.steps.append(step)
        previous = self.actions[-1] if self.actions else None
        if isinstance(previous, Run):
            self.actions[-1] = Run(previous.first, len(program.calls))
        else:
            self.actions.append(Run(len(program.calls) - 1, len(program.calls)))

    def _size(self, size: Size) -> Location:
        if isinstance(size, int):
            return Location(ZERO, min(size, 2**63 - 1))
        if size not in self._size_registers:
            self._size_registers[size] = self.program.new_register()
            # Before the latest run of calls, which can then go on.
            position = len(self.actions) - (bool(self.actions) and isinstance(self.actions[-1], Run))
            self.actions.insert(position, Assign(((self._size_registers[size], size),)))
        return Location(self._size_registers[size])
