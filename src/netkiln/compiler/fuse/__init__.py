"""Stage 2: which values are stored, and which kernels run as one block. The other values become formulas."""

from netkiln.compiler.fuse.blocks import find_blocks
from netkiln.compiler.fuse.fused import Fused
from netkiln.compiler.fuse.groups import find_groups
from netkiln.ir import Graph
from netkiln.lang import Target


def fuse(graph: Graph, target: Target) -> Fused:
    fused = find_groups(graph)
    fused.blocks = list(find_blocks(fused, target))
    fused.bodies = {node: [fuse(body, target) for body in node.subgraphs] for node in graph.nodes if node.subgraphs}
    return fused
