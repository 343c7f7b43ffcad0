"""Joins the kernels of a fused block into one."""

from netkiln.compiler.fuse.fused import Block, Fused
from netkiln.compiler.select.kernels import steps_for
from netkiln.compiler.select.steps import Step
from netkiln.compiler.select.tracing import Operands
from netkiln.ir import Node
from netkiln.kernels.conv.block import AFTER, BEFORE, FusedBlock, KernelType, Part
from netkiln.kernels.conv.depthwise import Depthwise
from netkiln.kernels.gemm.driver import MatMul
from netkiln.lang import Target


def block_step(block: Block, fused: Fused, target: Target) -> Step:
    operands, steps = Operands(fused.stored), list[Step]()
    # The pictures that stay within the block stand in each thread's own memory.
    inner = {block.first.output: BEFORE} if block.first else {}
    inner |= {block.window.output: AFTER} if block.last else {}

    def part(node: Node, kind: type[KernelType]) -> Part[KernelType]:
        (step,) = steps_for(node, fused, target)
        assert isinstance(step, Step) and isinstance(step.kernel, kind)
        steps.append(step)
        operands.nodes.update(step.operands.nodes)
        places = [inner.get(value) or operands.place(value, start)[0] for value, start in step.operands.addresses]
        return Part(step.kernel, tuple(places))

    first = part(block.first, MatMul) if block.first else None
    window = part(block.window, Depthwise)
    last = part(block.last, MatMul) if block.last else None
    channels = window.kernel.channel.extent
    before = block.first.output.dtype.itemsize * window.kernel.under[1].extent * channels if block.first else 0
    after = block.window.output.dtype.itemsize * window.kernel.across.extent * channels if block.last else 0
    kernel = FusedBlock(first, window, last, line_bytes=(before, after), target=target)
    return Step(kernel, operands, steps[-1].result, flops=sum(step.flops for step in steps))
