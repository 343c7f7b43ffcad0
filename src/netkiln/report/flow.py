"""The fused graph: which kernels feed which, and how much each computes for a byte that it touches."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

from netkiln.ir import Graph, Size, Value, dim

if TYPE_CHECKING:
    from netkiln.compiler import Build


class Port(NamedTuple):
    side: str  # "input" or "output"
    name: str


Vertex: TypeAlias = int | Port  # a number is a kernel's position in the manifest


@dataclass(frozen=True)
class Flow:
    sources: Mapping[Vertex, Sequence[Vertex]]  # in an order that can run
    intensities: Mapping[int, float]  # operations for each byte of operands and result, where that is known


def flow_of(build: "Build", shapes: Mapping[str, Sequence[int]]) -> Flow:
    """`shapes` are the inputs' in the run that was measured, if one was."""
    return Flow(_sources(build), _intensities(build, shapes))


def _sources(build: "Build") -> dict[Vertex, list[Vertex]]:
    """An input comes just before its first reader and an output just after its last writer, to keep edges short."""
    graph, passed = build.lowered, dict(_passed_on(build.lowered))
    writers: dict[Value, list[Vertex]] = {value: [Port("input", str(value.name))] for value in graph.inputs}

    def writers_of(value: Value) -> list[Vertex]:
        return writers.get(value) or [each for source in passed.get(value, ()) for each in writers_of(source)]

    reads: list[list[Vertex]] = []
    for position, step in enumerate(call.step for call in build.planned.calls):
        written = (step.result, *step.statistics)
        reads.append(
            [each for value, _ in step.operands.addresses if value not in written for each in writers_of(value)]
        )
        for value in written:
            writers.setdefault(value, []).append(position)
    outputs_after: dict[int, list[str]] = defaultdict(list)
    for name, value in graph.outputs.items():
        kernels = (each for each in writers_of(value) if isinstance(each, int))
        outputs_after[max(kernels, default=-1)].append(name)

    sources: dict[Vertex, list[Vertex]] = {}

    def add(vertex: Vertex, feeders: list[Vertex]) -> None:
        sources.update({each: [] for each in feeders if each not in sources})
        sources[vertex] = list(dict.fromkeys(feeders))

    for position in range(-1, len(reads)):
        if position >= 0:
            add(position, reads[position])
        for name in outputs_after[position]:
            add(Port("output", name), writers_of(graph.outputs[name]))
    sources.update({port: [] for value in graph.inputs for port in writers[value] if port not in sources})
    return sources


def _passed_on(graph: Graph) -> Iterator[tuple[Value, list[Value]]]:
    """The values that enter and leave branches and loops, each with those that it stands for."""
    for node in graph.nodes:
        for inner in node.subgraphs:
            yield from _passed_on(inner)
            yield from ((value, [outer]) for value, outer in zip(inner.inputs[::-1], node.inputs[::-1], strict=False))
        if node.subgraphs:
            results = zip(*(reversed(inner.outputs.values()) for inner in node.subgraphs), strict=True)
            yield from ((value, list(each)) for value, each in zip(node.outputs[::-1], results, strict=False))


def _intensities(build: "Build", shapes: Mapping[str, Sequence[int]]) -> dict[int, float]:
    sizes = {
        symbol: actual
        for value in build.lowered.inputs
        for size, actual in zip(value.shape, shapes.get(str(value.name), ()), strict=False)
        if (symbol := dim.as_symbol(size))
    }
    intensities = {}
    for position, step in enumerate(call.step for call in build.planned.calls):
        touched: Size = sum(value.type.nbytes for value in step.touched)
        flops, nbytes = dim.substitute(step.flops, sizes), dim.substitute(touched, sizes)
        if isinstance(flops, int) and isinstance(nbytes, int) and flops and nbytes:
            intensities[position] = flops / nbytes
    return intensities
