"""A step while it is being built: its operands, and the formulas that lead into its kernel and out of it."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TypeAlias

from netkiln.compiler.fuse.groups import Fusion, Group
from netkiln.compiler.fuse.views import Position, behind_view, position_of, through_view
from netkiln.compiler.select.tracing import Operands, Tracer, padding_guards
from netkiln.ir import Node, Size, Value
from netkiln.kernels.core.formula import Formula, Guards, Load, Store
from netkiln.kernels.core.launch import KernelSpec
from netkiln.kernels.core.loops import Indices
from netkiln.lang import Target
from netkiln.ops.indexing import SCATTER
from netkiln.ops.linear import Window
from netkiln.ops.movement import CONCAT


@dataclass(frozen=True)
class Step:
    """One launch of a kernel."""

    kernel: KernelSpec
    operands: Operands
    result: Value
    flops: Size
    overwritable: tuple[Value, ...]  # each element of these is read only just before that of the result is written
    statistics: tuple[Value, ...] = ()  # what it stores beside the result


@dataclass(frozen=True)
class Bands:
    """Steps that take turns, for each of at least one band of a picture."""

    count: Size
    steps: tuple[Step, ...]


Work: TypeAlias = Step | Bands | Node


def touched(item: Work) -> list[Value]:
    if isinstance(item, Bands):
        return list(dict.fromkeys(value for step in item.steps for value in touched(step)))
    if isinstance(item, Step):
        return list(dict.fromkeys(value for value, _ in item.operands.addresses))
    return list(dict.fromkeys([*item.inputs, *item.outputs]))


class StepBuilder:
    """Builds the step that writes `part` into `result`, from `start` on the axis of a concatenation."""

    def __init__(self, result: Value, part: Value, group: Group, fusion: Fusion, target: Target, start: Size = 0):
        self.result, self.part, self.group, self.start = result, part, group, start
        self.fusion, self.target = fusion, target
        self.flops: Size = 0
        self.overwritable: tuple[Value, ...] = ()
        self.start_again()

    def start_again(self) -> None:
        """Forgets the operands of the formulas so far."""
        self.operands = Operands(self.fusion.stored)
        self.operands.nodes.update(dict.fromkeys(filter(None, (self.result.node, self.group.anchor))))

    def build(self, kernel: KernelSpec) -> Step:
        statistics = self.group.anchor.outputs[1:] if self.group.anchor else ()
        return Step(kernel, self.operands, self.result, self.flops, self.overwritable, statistics)

    def epilogue(self, position: Position) -> Formula:
        """The formula that stores the result for the anchor's element at `position`. It must be traced last."""
        anchor, read_before = self.group.anchor, {value for value, _ in self.operands.addresses}
        for view in self.group.moves:
            position = through_view(view, position)
        tracer = Tracer(self.operands, anchor.outputs[0] if anchor else None)
        term = (tracer.compute if self.part is self.result else tracer.read)(self.part, position)
        if self.result.op is CONCAT:
            axis = self.result.node.attrs["axis"]
            return tracer.store(
                self.result, (*position[:axis], position[axis] + self.start, *position[axis + 1 :]), term
            )
        formula = tracer.store(self.result, position, term)
        if self.result.op is not SCATTER:
            self.overwritable = tuple(value for value in self._read_in_place(formula) if value not in read_before)
        return formula

    def _read_in_place(self, formula: Formula) -> Iterator[Value]:
        store, addresses = formula.terms[-1], self.operands.addresses
        assert isinstance(store, Store)
        loads = [term for term in formula.terms if isinstance(term, Load)]
        for load in loads:
            value, start = addresses[load.operand]
            is_only = sum(addresses[other.operand][0] is value for other in loads) == 1
            is_alike = (value.dtype, value.size) == (self.result.dtype, self.result.size)
            if is_only and is_alike and (load.offset, start) == (store.offset, addresses[store.operand][1]):
                yield value

    def statistic(self, value: Value, position: Position) -> Formula:
        """The formula that stores one of the anchor's further results."""
        tracer = Tracer(self.operands, value)
        return tracer.store(value, position, tracer.read(value, position))

    def source(self, x: Value, position: Position) -> Formula:
        tracer = Tracer(self.operands)
        return tracer.formula(tracer.as_last(tracer.read(x, position), x.dtype))

    def address(self, node: Node, which: int, position: Position, guards: Guards = ()) -> Load:
        value = node.inputs[which]
        while value is not self.fusion.sources[node][which]:
            value, position = value.node.inputs[0], behind_view(value.node, position)
        return self.operands.load(value, position, guards)


def under_window(x: Value, window: Window, pixel: Position, taps: Indices) -> tuple[Position, Guards]:
    axes = zip(pixel, window.strides, position_of(taps), window.dilations, window.pads, strict=True)
    under = tuple(at * stride + tap * dilation - before for at, stride, tap, dilation, (before, _) in axes)
    return under, padding_guards(under, x.shape[1:-1], window.pads)
