"""Stage 3: a kernel for each group, with the group's other nodes as its formulas."""

from netkiln.compiler.fuse.fused import Fused
from netkiln.compiler.select.blocks import block_step
from netkiln.compiler.select.kernels import steps_for
from netkiln.compiler.select.steps import Control, Selected, Work
from netkiln.lang import Target


def select(fused: Fused, target: Target) -> Selected:
    blocks = {node: block for block in fused.blocks for node in block.members}
    work: list[Work] = []
    for node in fused.graph.nodes:
        if node in blocks:
            if node is blocks[node].members[-1]:  # by now every member's operands are there
                work.append(block_step(blocks[node], fused, target))
        elif node in fused.groups:
            work += steps_for(node, fused, target)
        elif node.binds or node.subgraphs:
            work.append(Control(node, tuple(select(body, target) for body in fused.bodies.get(node, ()))))
    return Selected(fused.graph, tuple(work))
