"""A step while it is being built: its operands, and the formulas that lead into its kernel and out of it."""

from collections.abc import Iterator

from netkiln.compiler.fuse.fused import Fused, Group
from netkiln.compiler.fuse.views import Position, behind_view, position_of, through_view
from netkiln.compiler.select.steps import Step
from netkiln.compiler.select.tracing import Operands, Tracer, padding_guards
from netkiln.ir import Node, Size, Value
from netkiln.kernels.core.formula import Formula, Guards, Load, Store
from netkiln.kernels.core.launch import KernelSpec
from netkiln.kernels.core.loops import Indices
from netkiln.lang import Target
from netkiln.ops.core import with_size
from netkiln.ops.indexing import SCATTER
from netkiln.ops.linear import Window
from netkiln.ops.movement import CONCAT


class StepBuilder:
    """Builds the step that writes `part` into `result`, from `start` on the axis of a concatenation."""

    def __init__(self, result: Value, part: Value, group: Group, fused: Fused, target: Target, start: Size = 0):
        self.result, self.part, self.group, self.start = result, part, group, start
        self.fused, self.target = fused, target
        self.flops: Size = 0
        self.overwritable: tuple[Value, ...] = ()
        self.operands = Operands(self.fused.stored)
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
            return tracer.store(self.result, with_size(position, axis, position[axis] + self.start), term)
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
        """The formula that gives an element of one of the anchor's inputs."""
        tracer = Tracer(self.operands)
        return tracer.formula(tracer.as_last(tracer.read(x, position), x.dtype))

    def address(self, node: Node, which: int, position: Position, guards: Guards = ()) -> Load:
        """Where an element of a GEMM's input `which` is stored."""
        value = node.inputs[which]
        while value is not self.fused.sources[node][which]:
            value, position = value.node.inputs[0], behind_view(value.node, position)
        return self.operands.load(value, position, guards)


def under_window(x: Value, window: Window, pixel: Position, taps: Indices) -> tuple[Position, Guards]:
    axes = zip(pixel, window.strides, position_of(taps), window.dilations, window.pads, strict=True)
    under = tuple(at * stride + tap * dilation - before for at, stride, tap, dilation, (before, _) in axes)
    return under, padding_guards(under, x.shape[1:-1], window.pads)
