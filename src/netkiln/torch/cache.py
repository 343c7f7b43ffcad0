"""Keeps the code for whole graphs in the compile cache, under a digest of the graph itself."""

import hashlib
import re
from collections.abc import Iterator

import numpy as np

from netkiln.api import cache
from netkiln.compiler import Build
from netkiln.formats.kiln import Artifact
from netkiln.ir import Graph, Node
from netkiln.ir.printer import format_graph
from netkiln.lang import Target, targets

_FRESH_SYMBOL = re.compile(r"\bn\d+\b")  # numbered by a counter that the whole process shares


def host_target() -> Target:
    """The instructions for bfloat16 then serve the products whose operands have that type."""
    return targets.with_bfloat16(targets.resolve("host"))


def artifact_for(graph: Graph) -> Artifact:
    target = host_target()
    key = cache.key(_digest(graph), target) if cache.capacity() else None
    return cache.fetch_or_build(key, lambda: Build(graph, target).artifact())


def _digest(graph: Graph) -> str:
    numbers: dict[str, int] = {}
    text = _FRESH_SYMBOL.sub(lambda name: f"n{numbers.setdefault(name[0], len(numbers))}", format_graph(graph))
    digest = hashlib.sha256(text.encode())
    for node in _all_nodes(graph):
        digest.update(repr(node.origin).encode())  # errors name it
        for attribute in node.attrs.values():
            if isinstance(attribute, np.ndarray):
                digest.update(attribute.tobytes())
    return digest.hexdigest()


def _all_nodes(graph: Graph) -> Iterator[Node]:
    for node in graph.nodes:
        yield node
        for subgraph in node.subgraphs:
            yield from _all_nodes(subgraph)
