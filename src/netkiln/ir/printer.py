"""Graphs as text for people."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from netkiln.ir.node import Node, Value
from netkiln.ir.types import fill_message

if TYPE_CHECKING:
    from netkiln.ir.graph import Graph


def format_graph(graph: Graph) -> str:
    return "\n".join(_lines(graph, {}))


def labels_of(graph: Graph) -> dict[Value, str]:
    """What `format_graph` calls each value, those of subgraphs too."""
    labels: dict[Value, str] = {}
    for _ in _lines(graph, labels):
        pass
    return labels


def _lines(graph: Graph, labels: dict[Value, str]) -> Iterator[str]:
    def declare(value: Value) -> str:
        labels[value] = f"%{value.name or len(labels)}"
        return f"{labels[value]}: {value.type}"

    yield f"graph({', '.join(map(declare, graph.inputs))}):"
    for requirement in graph.requirements:
        yield f"  require {requirement.margin} >= 0  # else: {fill_message(requirement.message, *requirement.sizes)}"
    for node in graph.nodes:
        if node.outputs and node.outputs[0] in labels:
            continue
        arguments = [*(labels[value] for value in node.inputs), *_attributes(node)]
        results = ", ".join(map(declare, node.outputs))
        yield f"  {results}{' = ' if results else ''}{node.op.name}({', '.join(arguments)})"
        if why := node.attrs.get("why"):
            yield f"    # {why}"
        for subgraph in node.subgraphs:
            yield from ("    " + line for line in _lines(subgraph, labels))
    yield "  return " + ", ".join(f"{name}={labels[value]}" for name, value in graph.outputs.items())


def _attributes(node: Node) -> Iterator[str]:
    for name, attribute in node.attrs.items():
        if isinstance(attribute, np.ndarray):
            yield str(attribute.tolist()) if attribute.size <= 8 else "..."
        elif name not in ("subgraphs", "type", "why"):  # which are shown elsewhere
            yield f"{name}={attribute}"
