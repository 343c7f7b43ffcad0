"""What fusion decides."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from netkiln.ir import Graph, Node, Value
from netkiln.ir.printer import labels_of


@dataclass(eq=False)
class Group:
    """What one kernel computes."""

    anchor: Node | None = None  # the node that needs a kernel of its own kind, such as a GEMM or a reduction
    moves: tuple[Node, ...] = ()  # the reshapes and transpositions from the anchor's result to the group's
    size: int = 0
    has_gather: bool = False


class Block(NamedTuple):
    """The stored results of a sliding window, and of the GEMM before it, after it, or both."""

    first: Node | None
    window: Node
    last: Node | None

    @property
    def members(self) -> list[Node]:
        return [node for node in self if node]


@dataclass
class Fused:
    graph: Graph
    stored: set[Value]
    groups: dict[Node, list[Group]] = field(default_factory=dict)  # by stored result; a concatenation has one a part
    sources: dict[Node, list[Value]] = field(default_factory=dict)  # where a GEMM's operands are stored
    blocks: list[Block] = field(default_factory=list)
    bodies: dict[Node, list["Fused"]] = field(default_factory=dict)  # of branches and loops

    def __str__(self) -> str:
        return "\n".join(self._lines(labels_of(self.graph)))

    def _lines(self, labels: Mapping[Value, str]) -> Iterator[str]:
        for node in self.graph.nodes:
            if node in self.groups:
                yield from self._group_lines(node, labels)
            for body in self.bodies.get(node, ()):
                yield f"{node.op.name}:"
                yield from ("  " + line for line in body._lines(labels))
        for block in self.blocks:
            yield "one block computes " + ", ".join(labels[node.output] for node in block.members)

    def _group_lines(self, result: Node, labels: Mapping[Value, str]) -> Iterator[str]:
        members, read, pending = {result}, set(), list(result.inputs)
        while pending:
            value = pending.pop()
            if value in self.stored:
                read.add(value)
            elif value.node not in members:
                members.add(value.node)
                pending += value.node.inputs
        anchors = {group.anchor for group in self.groups[result]}
        sources = ", ".join(labels[value] for value in sorted(read, key=lambda value: value.node.serial))
        yield f"store {labels[result.outputs[0]]}: {result.outputs[0].type}, from {sources or 'nothing'}"
        for node in sorted(members, key=lambda node: node.serial):
            yield f"  {'anchor ' if node in anchors else 'formula'} {labels[node.outputs[0]]} = {node.op.name}"
