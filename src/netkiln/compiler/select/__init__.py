"""Chooses the kernel for each fused group."""

from collections.abc import Callable, Iterator

import numpy as np

from netkiln.compiler.fuse.groups import Fusion, Group
from netkiln.compiler.fuse.views import indices_for, position_of, unflatten
from netkiln.compiler.lower import operators as lowered
from netkiln.compiler.select import gemm as product_steps
from netkiln.compiler.select.builder import Bands, Step, StepBuilder, under_window
from netkiln.compiler.select.tracing import Tracer
from netkiln.ir import Node, Op, Size, dim
from netkiln.kernels import rows
from netkiln.kernels.conv.depthwise import Depthwise
from netkiln.kernels.core.formula import Apply, index
from netkiln.kernels.core.launch import KernelSpec
from netkiln.kernels.core.loops import count_of
from netkiln.kernels.custom import Custom
from netkiln.kernels.elements import Compact, DrawRandomState, Map, Scatter
from netkiln.kernels.reduce import Reduce
from netkiln.lang import Target
from netkiln.ops import nn
from netkiln.ops.custom import CustomOp
from netkiln.ops.dynamic import RANDOM_STATE, TRUE_POSITIONS
from netkiln.ops.indexing import SCATTER
from netkiln.ops.linear import CONV, POOL
from netkiln.ops.movement import CONCAT
from netkiln.ops.reduction import CUMULATIVE, REDUCE, TOP_INDICES, identity_of


def steps_for(node: Node, fusion: Fusion, target: Target) -> Iterator[Step | Bands]:
    """The steps that compute the stored result of `node`."""
    result = node.outputs[0]
    if result.size == 0:
        return
    if node.op is CONCAT:
        start: Size = 0
        for part, group in zip(node.inputs, fusion.groups[node], strict=True):
            if part.size != 0:
                yield _compute(StepBuilder(result, part, group, fusion, target, start))
            start += part.shape[node.attrs["axis"]]
    elif node.op is SCATTER:
        yield _compute(StepBuilder(result, node.inputs[0], Group(), fusion, target))
        if node.inputs[1].size != 0:
            yield _scatter(StepBuilder(result, result, Group(), fusion, target), node)
    else:
        yield _compute(StepBuilder(result, result, fusion.groups[node][0], fusion, target))


def _compute(step: StepBuilder) -> Step | Bands:
    if step.result.op is RANDOM_STATE:
        step.operands.place(step.result, 0)
        return step.build(DrawRandomState())
    if isinstance(op := step.result.op, CustomOp):
        return step.build(_custom(step, op, step.result.node))
    if anchor := step.group.anchor:
        if anchor.op is lowered.WINOGRAD_CONV:
            return product_steps.winograd(step, anchor)
        return step.build(_KERNELS.get(anchor.op, _row_kernel)(step, anchor))
    indices = indices_for(step.part.shape, "i")
    return step.build(Map.plan(indices, step.epilogue(position_of(indices)), step.part.dtype, step.target))


def _custom(step: StepBuilder, op: CustomOp, node: Node) -> Custom:
    operands = tuple((step.operands.place(value, 0)[0], value.type) for value in (node.output, *node.inputs))
    units = op.units(*(value.type for value in node.inputs), **node.attrs)
    return Custom(op, operands, tuple(node.attrs.items()), units)


def _scatter(step: StepBuilder, node: Node) -> Step:
    (x, updates, *selectors), tracer = node.inputs, Tracer(step.operands)
    indices = indices_for(updates.shape, "i")
    position = position_of(indices)
    destination = tracer.indexed(node, x, selectors, updates, position)
    formula = tracer.store(step.result, destination, tracer.read(updates, position), node.attrs["combine"])
    return step.build(Scatter.plan(indices, formula, step.target))


def _sliding(step: StepBuilder, node: Node) -> Depthwise | Reduce:
    """Pooling, or a convolution in which each output channel has one input channel."""
    (x, *weights), window, combine = node.inputs, node.attrs["window"], node.attrs.get("combine", "add")
    *lines, across, channel = kept = indices_for(node.output.shape, "i")
    under, taps = indices_for(x.shape[1:-1], "under"), indices_for(window.kernel, "tap")
    step.flops = 2 * node.output.size * count_of(taps) if weights else 0
    suits = x.shape[-1] == channel.extent and Depthwise.suits(x.shape, window, step.target)
    source = step.source(x, position_of((lines[0], *under, channel))) if suits else None
    if source is None or source.scattered_accesses(channel):
        step.start_again()
        return _sliding_reduction(step, node)
    weight = step.source(weights[0], (*position_of(taps), 0, channel.at)) if weights else None
    epilogue, step.overwritable = step.epilogue(position_of(kept)), ()
    return Depthwise(tuple(lines), across, channel, under, taps, window, combine, x.dtype, source, weight, epilogue)


def _sliding_reduction(step: StepBuilder, node: Node) -> Reduce:
    """For any layout and any window, at some cost in speed."""
    x, window, combine = node.inputs[0], node.attrs["window"], node.attrs.get("combine", "add")
    kept, taps = indices_for(node.output.shape, "i"), indices_for(window.kernel, "tap")
    batch, *pixel, channel = position_of(kept)
    under, guards = under_window(x, window, tuple(pixel), taps)
    outputs_per_input = node.output.shape[-1] // node.attrs["groups"] if node.op is CONV else 1
    tracer = Tracer(step.operands)
    term = tracer.read(x, (batch, *under, channel // dim.maximum(outputs_per_input, 1)), guards)
    if guards:
        term = tracer.or_else(guards, term, tracer.literal(np.array(identity_of(combine, x.dtype), x.dtype)), x.dtype)
    if node.op is CONV:
        weight = tracer.read(node.inputs[1], (*position_of(taps), 0, channel))
        term = tracer.add(Apply("multiply", (term, weight), x.dtype))
    formulas = [tracer.formula(term), step.epilogue(position_of(kept))]
    return Reduce.plan(kept, taps, combine, x.dtype, formulas, step.target)


def _reduction(step: StepBuilder, node: Node) -> Reduce:
    (x,), axes = node.inputs, node.attrs["axes"]
    indices = indices_for(x.shape, "i")
    kept = tuple(each for axis, each in enumerate(indices) if axis not in axes)
    reduced = tuple(indices[axis] for axis in axes)
    source = step.source(x, position_of(indices))
    epilogue = step.epilogue(tuple(0 if axis in axes else each.at for axis, each in enumerate(indices)))
    return Reduce.plan(kept, reduced, node.attrs["combine"], x.dtype, [source, epilogue], step.target)


def _true_positions(step: StepBuilder, node: Node) -> Compact:
    (flags,) = node.inputs
    along, rank = index("along", flags.size), index("rank", node.output.size)
    return Compact(along, rank, source=step.source(flags, (along.at,)), epilogue=step.epilogue((rank.at,)))


def _row_kernel(step: StepBuilder, node: Node) -> rows.RowKernel:
    (x,), attrs = node.inputs, node.attrs
    first = attrs["axes"][0] if "axes" in attrs else x.rank - 1
    outer, along = indices_for(x.shape[:first], "i"), index("along", dim.product(x.shape[first:]))
    position = (*position_of(outer), *unflatten(along.at, x.shape[first:]))
    common = outer, along, x.dtype, step.source(x, position)
    if node.op is TOP_INDICES:
        rank = index("rank", attrs["count"])
        return rows.TopIndices(*common, step.epilogue((*position[:-1], rank.at)), rank, attrs["largest"])
    of_row = (*position_of(outer), *[0] * (x.rank - first))
    statistics = tuple(step.statistic(value, of_row) for value in node.outputs[1:])
    epilogue = step.epilogue(position)
    if node.op is CUMULATIVE:
        return rows.Cumulative(*common, epilogue, attrs["combine"])
    if node.op is nn.softmax_over:
        return rows.Softmax(*common, epilogue)
    centres = node.op in (nn.standardize, nn.standardize_and_measure)
    return (rows.Standardize if centres else rows.RmsNormalize)(*common, epilogue, attrs["epsilon"], statistics)


_KERNELS: dict[Op, Callable[[StepBuilder, Node], KernelSpec]] = {
    lowered.PACKED_MATMUL: product_steps.matmul,
    lowered.PACKED_CONV: product_steps.conv,
    TRUE_POSITIONS: _true_positions,
    lowered.ATTENTION: product_steps.attention,
    CONV: _sliding,
    POOL: _sliding,
    REDUCE: _reduction,
}
