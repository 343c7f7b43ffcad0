"""Lays one graph's work out as actions: its steps in order, their memory, and the checks between them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence

from netkiln.base.dtypes import INT64
from netkiln.base.errors import CheckKind
from netkiln.compiler.lower.operators import PACKED_WEIGHTS
from netkiln.compiler.plan.control import add_cond, add_loop
from netkiln.compiler.plan.memory import Allocation, Memory, byte_factors
from netkiln.compiler.plan.program import ZERO, Action, Assign, Call, Copy, Location, Plan, Read, Repeat, Require
from netkiln.compiler.select.steps import Bands, Carry, Control, Selected, Step
from netkiln.ir import Node, Requirement, Shape, Size, Symbol, Value, dim
from netkiln.kernels.core.launch import BAND, THREADS, scratch_stride, task_count
from netkiln.ops.control import COND, LOOP
from netkiln.ops.core import as_array
from netkiln.ops.dynamic import NEGATIVE_SIZE
from netkiln.ops.indexing import OUT_OF_RANGE
from netkiln.ops.movement import CONCAT

_NOWHERE = Allocation(Location(ZERO))
_LEAST_OVERWRITTEN = 64 * 1024  # bytes of state. Copying less costs little, and lets a failed call change nothing


class Region:
    """The model, a branch or a loop's body. A value goes in the arena if `arena_symbols` decide its size."""

    def __init__(self, plan: Plan, memory: Memory, arena_symbols: frozenset[Symbol] | None = None) -> None:
        self.plan, self.memory, self._arena_symbols = plan, memory, arena_symbols
        self.actions: list[Action] = []
        self._live: dict[Value, Allocation] = {}
        self._promised: dict[Value, Allocation] = {}  # where the graph's outputs are wanted
        self._unbound: set[Symbol] = set()
        self._waiting: dict[Symbol, list[Requirement]] = defaultdict(list)

    def add_graph(self, selected: Selected, inputs: Sequence[Allocation], outputs: Sequence[Allocation]) -> None:
        """Leaves the graph's outputs in `outputs`, unless that is where they were given."""
        graph = selected.graph
        self._live.update(zip(graph.inputs, inputs, strict=True))
        self._promised.update(zip(reversed(graph.outputs.values()), reversed(outputs), strict=True))
        self._unbound.update(graph.binders)
        self._require(graph.requirements)

        last_use = {value: item for item in selected.work for value in item.touched}
        last_read = dict(last_use)
        for value in [*graph.inputs, *graph.outputs.values()]:
            last_use.pop(value, None)
        for item in selected.work:
            dying = [value for value in item.touched if last_use.get(value) is item]
            match item:
                case Step():
                    self._add_step(item, dying)
                case Bands():
                    self._add_bands(item, dying)
                case Control():
                    self._add_control(item)
                case Carry():
                    self._add_carry(item, is_last_read=last_read[item.past] is item and item.past not in self._promised)
            for value in dying:
                if value in self._live:
                    self.memory.release(self._live.pop(value))
        for value, wanted in zip(graph.outputs.values(), outputs, strict=True):
            if self.allocation(value) is not wanted:
                self.copy(wanted, self.allocation(value), value, value.node.origin)

    def nested(self, body: Selected, inputs: Sequence[Allocation], outputs: Sequence[Allocation]) -> Region:
        region = Region(self.plan, self.memory)
        region.add_graph(body, inputs, outputs)
        return region

    def allocation(self, value: Value) -> Allocation:
        """Where a value that has been computed is."""
        if (array := as_array(value)) is not None:
            return self.memory.weight(array)
        if value.op is PACKED_WEIGHTS:
            return self.memory.weight(value.node.attrs["panels"])
        return _NOWHERE if value.size == 0 and value not in self._live else self._live[value]

    def buffer_for(self, value: Value) -> Allocation:
        """Gives `value` a buffer that is not yet reserved."""
        self._live[value] = self._promised.get(value) or self.memory.take_buffer()
        return self._live[value]

    def copy(self, destination: Allocation, source: Allocation, like: Value, origin: str) -> None:
        self.actions.append(self.memory.reserve(destination, byte_factors(like.shape, like.dtype.itemsize), origin))
        self.actions.append(Copy(destination.location, source.location, like.type.nbytes))

    def assign(self, sizes: Iterable[tuple[Symbol, Size]]) -> None:
        self.actions.append(Assign(tuple(sizes)))

    def read(self, symbol: Symbol, source: Location, like: Value) -> None:
        self.actions.append(Read(symbol, source, like.dtype))

    def require(self, requirement: Requirement) -> None:
        check = self.plan.checks.add(requirement.origin, requirement.message, requirement.kind)
        self.actions.append(Require(requirement.margin, requirement.sizes, check))

    def _require(self, requirements: Iterable[Requirement]) -> None:
        """Each is checked as soon as its symbols have values."""
        for each in requirements:
            if missing := self._unbound & each.symbols:
                self._waiting[next(iter(missing))].append(each)
            else:
                self.require(each)

    def _add_control(self, control: Control) -> None:
        node = control.node
        if node.op is COND:
            add_cond(self, node, control.bodies)
        elif node.op is LOOP:
            add_loop(self, node, control.bodies[0])
        else:
            self._read_sizes(node)
        self._unbound.difference_update(node.binds)
        self._require([each for symbol in node.binds for each in self._waiting.pop(symbol, ())])

    def _read_sizes(self, node: Node) -> None:
        register, offset = self.allocation(node.inputs[0]).location
        for position, symbol in enumerate(node.binds):
            self.read(symbol, Location(register, offset + position * INT64.itemsize), node.inputs[0])
            if symbol.low == 0:
                self.require(Requirement(symbol.dim, NEGATIVE_SIZE, (symbol.dim, 0), node.origin))

    def _add_carry(self, carry: Carry, *, is_last_read: bool) -> None:
        past, present = carry.past, carry.present
        if present not in self._live:
            factors = byte_factors(present.shape, present.dtype.itemsize)
            self._live[present] = self._allocate(factors, present.node.origin, self._promised[present])
        self.actions.append(Copy(self._live[present].location, self.allocation(past).location, past.type.nbytes))
        if present.op is CONCAT:
            self.plan.in_place.add(str(past.name))
        elif is_last_read and dim.bounds(past.type.nbytes)[1] >= _LEAST_OVERWRITTEN:
            self.plan.in_place.add(str(past.name))
            if self.plan.first_late_check is None:
                self.plan.first_late_check = len(self.plan.checks)

    def _add_bands(self, bands: Bands, dying: list[Value]) -> None:
        start = len(self.actions)
        for step in bands.steps:
            self._add_step(step, dying)
        if bands.count != 1:
            body = [*self.actions[start:], Assign(((BAND, BAND.dim + 1),))]
            self.actions[start:] = [Assign(((BAND, 0),)), Repeat(bands.count - BAND.dim, body)]

    def _add_step(self, step: Step, dying: list[Value]) -> None:
        result, origin = step.result, step.result.node.origin
        # A concatenation's later parts find their result in place.
        overwritten = None if result in self._live else self._overwritten_by(step, dying)
        if overwritten is not None:
            self._live[result] = self._live[overwritten]
        for value in (result, *step.statistics):
            if value not in self._live:
                factors = byte_factors(value.shape, value.dtype.itemsize)
                self._live[value] = self._allocate(factors, origin, self._promised.get(value))
        stride = scratch_stride(step.kernel)
        scratch = _NOWHERE if stride == 0 else self._allocate((THREADS.dim, stride), origin)
        self._call(step, scratch)
        self.memory.release(scratch)
        if overwritten is not None:
            del self._live[overwritten]

    def _overwritten_by(self, step: Step, dying: list[Value]) -> Value | None:
        """An operand whose memory the result can take over."""
        if step.result in self._promised:
            return None
        return next((each for each in step.overwritable if each in dying and self.allocation(each).is_shared), None)

    def _allocate(self, factors: Shape, origin: str, promised: Allocation | None = None) -> Allocation:
        if promised is None and self._arena_symbols and dim.symbols_of(*factors) <= self._arena_symbols:
            return self.memory.take_slot(factors, origin)
        buffer = promised or self.memory.take_buffer()
        self.actions.append(self.memory.reserve(buffer, factors, origin))
        return buffer

    def _call(self, step: Step, scratch: Allocation) -> None:
        first_check = len(self.plan.checks)
        for node in step.operands.checks:
            self.plan.checks.add(node.origin, OUT_OF_RANGE, CheckKind.INDEX)
        operands = []
        for value, start in step.operands.addresses:
            register, offset = self.allocation(value).location
            operands.append(Location(register, offset + start * value.dtype.itemsize))
        call = Call(step, task_count(step.kernel, self.plan.target), tuple(operands), scratch.location, first_check)
        self.plan.calls.append(call)
        self.actions.append(call)
