"""What selection decides: the kernels to launch, in order."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import TypeAlias

from netkiln.compiler.select.tracing import Operands
from netkiln.ir import Graph, Node, Size, Value
from netkiln.ir.printer import labels_of
from netkiln.kernels.core.launch import KernelSpec
from netkiln.kernels.core.printing import kernel_lines


@dataclass(frozen=True)
class Step:
    """One launch of a kernel."""

    kernel: KernelSpec
    operands: Operands
    result: Value
    flops: Size
    overwritable: tuple[Value, ...] = ()  # each element of these is read only just before the result's is written
    statistics: tuple[Value, ...] = ()  # what it stores beside the result

    @property
    def kind(self) -> str:
        return type(self.kernel).__name__

    @property
    def touched(self) -> list[Value]:
        return list(dict.fromkeys(value for value, _ in self.operands.addresses))


@dataclass(frozen=True)
class Bands:
    """Steps that take turns, for each of at least one band of a picture."""

    count: Size
    steps: tuple[Step, ...]

    @property
    def touched(self) -> list[Value]:
        return list(dict.fromkeys(value for step in self.steps for value in step.touched))


@dataclass(frozen=True)
class Control:
    """A node that the entry function runs itself: a branch, a loop, or the reading of sizes."""

    node: Node
    bodies: tuple["Selected", ...]

    @property
    def touched(self) -> list[Value]:
        return list(dict.fromkeys([*self.node.inputs, *self.node.outputs]))


@dataclass(frozen=True)
class Carry:
    """Copies a state's input to the start of its output, unless a session has given both one place."""

    past: Value
    present: Value

    @property
    def touched(self) -> list[Value]:
        return [self.past, self.present]


Work: TypeAlias = Step | Bands | Control | Carry


@dataclass(frozen=True)
class Selected:
    graph: Graph
    work: tuple[Work, ...]

    def __str__(self) -> str:
        labels = labels_of(self.graph)
        return "\n".join(line for item in self.work for line in _lines(item, labels))


def _lines(item: Work, labels: Mapping[Value, str]) -> Iterator[str]:
    if isinstance(item, Step):
        addresses = item.operands.addresses
        places = [labels.get(value, "workspace") + (f"{start:+}" if start else "") for value, start in addresses]
        yield f"{item.kind}({', '.join(f'op{number}={place}' for number, place in enumerate(places))})"
        yield from ("  " + line for line in kernel_lines(item.kernel))
    elif isinstance(item, Carry):
        yield f"carry {labels[item.past]} into {labels[item.present]}"
    elif isinstance(item, Bands):
        yield f"for each of {item.count} bands:"
        yield from ("  " + line for step in item.steps for line in _lines(step, labels))
    else:
        for body in item.bodies or [None]:
            yield f"{item.node.op.name}({', '.join(labels[value] for value in item.node.inputs)})"
            yield from ("  " + line for each in (body.work if body else ()) for line in _lines(each, labels))
