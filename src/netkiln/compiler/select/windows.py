"""Describes pooling and depthwise convolution to their kernels."""

import numpy as np

from netkiln.compiler.fuse.blocks import slides_along_channels
from netkiln.compiler.fuse.views import indices_for, position_of
from netkiln.compiler.lower.operators import DEPTHWISE_CONV
from netkiln.compiler.select.builder import StepBuilder, under_window
from netkiln.compiler.select.tracing import Tracer
from netkiln.ir import Node, dim
from netkiln.kernels.conv.depthwise import Depthwise, Pool
from netkiln.kernels.core.formula import Apply, index
from netkiln.kernels.reduce import Reduce
from netkiln.kernels.sweep import Sweep
from netkiln.ops.reduction import identity_of


def sliding_window(step: StepBuilder, node: Node) -> Depthwise | Reduce | Sweep:
    if node.op is DEPTHWISE_CONV:
        step.flops = 2 * node.output.size * dim.product(node.inputs[1].shape[:-1])
    if not slides_along_channels(step.fused, node, step.target):
        return _as_reduction(step, node)
    (x, *weights), window = node.inputs, node.attrs["window"]
    *lines, across, channel = kept = indices_for(node.output.shape, "i")
    under, taps = indices_for(x.shape[1:-1], "under"), indices_for(window.kernel, "tap")
    member = index("member", weights[0].shape[-2] if weights else 1)
    kernel = (Depthwise if weights else Pool)(
        lines=tuple(lines),
        across=across,
        channel=channel,
        under=under,
        taps=taps,
        member=member,
        window=window,
        combine=node.attrs.get("combine", "add"),
        dtype=x.dtype,
        source=step.source(x, position_of((lines[0], *under, channel))),
        weight=step.source(weights[0], (*position_of(taps), member.at, channel.at)) if weights else None,
        epilogue=step.epilogue(position_of(kept)),
        target=step.target,
    )
    step.overwritable = ()  # its epilogue may run twice for a result
    return kernel


def _as_reduction(step: StepBuilder, node: Node) -> Reduce | Sweep:
    """For any layout and any window, at some cost in speed."""
    x, window, combine = node.inputs[0], node.attrs["window"], node.attrs.get("combine", "add")
    kept, taps = indices_for(node.output.shape, "i"), indices_for(window.kernel, "tap")
    batch, *pixel, channel = position_of(kept)
    under, guards = under_window(x, window, tuple(pixel), taps)
    outputs_per_group = node.output.shape[-1] // node.attrs["groups"] if node.op is DEPTHWISE_CONV else 1
    tracer = Tracer(step.operands)
    member = index("member", node.inputs[1].shape[-2] if node.op is DEPTHWISE_CONV else 1)
    source = channel // dim.maximum(outputs_per_group, 1) * member.extent + member.at
    term = tracer.read(x, (batch, *under, source), guards)
    if guards:
        term = tracer.or_else(guards, term, tracer.literal(np.array(identity_of(combine, x.dtype), x.dtype)), x.dtype)
    if node.op is DEPTHWISE_CONV:
        weight = tracer.read(node.inputs[1], (*position_of(taps), member.at, channel))
        term = tracer.add(Apply("multiply", (term, weight), x.dtype))
    formulas = [tracer.formula(term), step.epilogue(position_of(kept))]
    return Reduce.plan(kept, (*taps, member), combine, x.dtype, formulas, step.target)
